"""A campaign never mixes runs from before and after a change to the model's files."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import sigmatune as api
from sigmatune import CampaignError, InputError
from sigmatune._support.atomic_io import write_json
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import read_summary, write_summary

MODEL = """#!/bin/sh
. ./tables/factor
echo $factor >>../../../../../factors
printf 'y\\n%s\\n' $(awk "BEGIN { print $factor * $1 }") >out.csv
"""
EXPERIMENT = """
parameters.a = 1
observe = { variable = "y", target.file = "target.csv", noise = 0.01 }
long.length = "1 day"
budget.rounds = 1
[model]
adapter = "command"
run = "./model.sh {{a}}"
links = ["model.sh", "large"]
files = "tables"
output = "out.csv"
"""
LARGER_BUDGET = {"budget.rounds": 20}


@pytest.fixture
def factor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"model.sh": MODEL, "experiment.toml": EXPERIMENT, "target.csv": "y\n6"}
    Path("tables").mkdir()
    for name, text in (files | {"tables/factor": "factor=2", "large": "0" * 2**20}).items():
        Path(name).write_text(text)
    Path("model.sh").chmod(0o755)
    return tmp_path / "tables/factor"


def test_file_change_during_a_run_interrupts_until_it_is_reverted(factor):
    Path("site.toml").write_text('extends = "local"\ncores_per_node = 1')
    Path("model.sh").write_text(f"{MODEL}[ -e {factor}.once ] || echo factor=3 >{factor}")
    with pytest.raises(InputError, match=f"{factor} has changed"):
        api.run(".", "out", site="site.toml", overrides=LARGER_BUDGET)
    assert api.status("out")["state"] == "interrupted"
    factor.write_text("factor=2")
    factor.with_suffix(".once").touch()
    assert api.resume("out").estimate.item() == pytest.approx(3, abs=0.01)
    assert set(Path("out/factors").read_text().split()) == {"2"}


def test_campaign_converges_when_the_model_overwrites_a_linked_input(factor):
    Path("model.sh").write_text(f"{MODEL}grep -q 000 large && echo overwritten >large")
    result = api.run(".", "out", overrides=LARGER_BUDGET)
    assert result.estimate.item() == pytest.approx(3, abs=0.01)
    assert api.status("out")["members"] == []
    assert Path("large").read_text() == "0" * 2**20


@pytest.mark.parametrize("name", ["model.sh", "tables/factor", "large"])
def test_resume_rejects_a_changed_file_unless_fingerprints_are_deleted(factor, name):
    api.run(".", "out")
    with Path(name).open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match=f"{name} has changed.*delete .*out/inputs.json"):
        api.resume("out", overrides=LARGER_BUDGET)
    with pytest.raises(InputError, match=f"do not apply, since .*{name} has changed"):
        api.run(".", "new", reuse="out")
    Path("out/inputs.json").unlink()
    assert api.resume("out", overrides=LARGER_BUDGET).stop_reason == "converged"


def test_modification_time_is_compared_only_for_large_files(factor, monkeypatch):
    monkeypatch.setattr("sigmatune.campaign.model_files.MAX_CHECKSUM_BYTES", 1000)
    api.run(".", "out")
    os.utime(factor, (0, 0))
    assert api.resume("out", overrides=LARGER_BUDGET).stop_reason == "converged"
    os.utime("large", (0, 0))
    with pytest.raises(InputError, match="large has changed"):
        api.resume("out")


def test_failed_campaign_accepts_changed_model_files(factor):
    factor.write_text("exit 1")
    with pytest.raises(CampaignError):
        api.run(".", "out")
    factor.write_text("factor=2")
    assert api.resume("out", overrides=LARGER_BUDGET).estimate.item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("adapter", ["python", "python-inline"])
def test_resume_rejects_a_changed_python_model(factor, adapter):
    Path("model.py").write_text("def run(parameters):\n    return {'y': parameters['a']}\n")
    model = f'[model]\nadapter = "{adapter}"\nfile = "model.py"'
    Path("experiment.toml").write_text(
        EXPERIMENT.split("[model]")[0].replace('"1 day"', "1") + model
    )
    api.run(".", "out")
    Path("model.py").write_text("def run(parameters):\n    return {'y': 0}\n")
    with pytest.raises(InputError, match=r"model\.py has changed"):
        api.resume("out")


def test_driver_job_checks_model_files_at_start(factor):
    api.run(".", "out")
    campaign = Campaign(Path("out"))
    write_summary(campaign, replace(read_summary(campaign), final_state=None))
    write_json(campaign.submission_file, {"shared": True})
    factor.write_text("factor=3")
    driver = subprocess.run(
        [sys.executable, "-m", "sigmatune.driver.resubmission", "out"], capture_output=True
    )
    assert f"{factor} has changed since the campaign began" in driver.stderr.decode()
    assert not Path("out/members/0002").exists()
