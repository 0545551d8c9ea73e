"""What the commands print and return."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import sigmatune as api
from sigmatune.api import list_examples
from sigmatune.problem.loading import load_experiment
from sigmatune.reporting.formatting import format_significant
from support import core
from support.commands import COMMAND, get_status, run_sigmatune, start_sigmatune


@pytest.mark.parametrize("name", list_examples())
def test_bundled_example_is_valid(tmp_path, name):
    assert load_experiment(api.init(name, tmp_path)).parameters


def test_init_and_sites_list_bundled_names():
    assert "held-suarez-demo" in run_sigmatune("init")
    assert "perlmutter" in run_sigmatune("sites")
    assert 'queue = "skx"' in run_sigmatune("sites", "Stampede3")


def test_run_prints_the_estimate_and_the_truth(tmp_path):
    run_sigmatune("init", "lorenz63", tmp_path)
    *_, header, _, rho, _ = run_sigmatune("run", tmp_path, "--out", tmp_path / "out").splitlines()
    assert header.split() == ["parameter", "estimate", "sd", "truth", "error"]
    assert rho.split()[:2] == ["rho", "28.0000"]
    status = get_status(tmp_path / "out")
    assert (status["state"], status["stop_reason"]) == ("finished", "converged")
    assert status["runs"]["long"] == status["rounds"]["long"] == 1
    assert 0 < status["misfit"] < 5
    result = api.open_campaign(tmp_path / "out")
    assert result.estimate.sel(parameter="beta") == status["estimate"]["beta"]
    assert result.path.sizes["round"] == sum(status["rounds"].values())


def test_status_imports_no_large_library(tmp_path):
    api.run(api.init("lorenz63", tmp_path), tmp_path / "out")
    argv = [sys.executable, "-X", "importtime", "-m", "sigmatune", "status", tmp_path / "out"]
    imported = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    assert [
        name for name in ("numpy", "sigmatune._support.toml_io", "parsl") if name in imported
    ] == []


def test_progress_bar_is_shown_on_a_terminal(tiny_experiment, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = pty.openpty()
    process = start_sigmatune(
        "simulate", tiny_experiment, "--out", tiny_experiment.parent / "out", stderr=writer
    )
    assert process.wait(60) == 0
    displayed = os.read(reader, 100_000).decode()
    assert "1/1" in displayed
    assert "running" not in displayed


def test_command_runs_with_standard_error_closed(tiny_experiment):
    argv = [*COMMAND, "simulate", tiny_experiment, "--out", tiny_experiment.parent / "out"]
    assert (
        subprocess.run(["sh", "-c", '"$@" 2>&-', "sh", *argv], capture_output=True).returncode == 0
    )


@pytest.mark.parametrize(("length", "stream"), [("10 days", "h1"), ("30 days", "h0")])
def test_simulate_prints_the_final_state_or_the_mean(tiny_experiment, length, stream):
    out = tiny_experiment.parent / "out"
    printed = json.loads(
        run_sigmatune("simulate", tiny_experiment, "--length", length, "--out", out, "--json")
    )
    history = core.read_history(out / "members/simulation/000/1/run", stream)
    assert printed["lat"] == sorted(history.lat.values)
    assert printed["values"] == pytest.approx(history["T"].mean(["time", "lev", "lon"]).values)
    assert history.time_bnds.values.tolist() == [[10, 10] if stream == "h1" else [20, 30]]


def test_means_are_weighted_by_area_and_by_mass(tiny_experiment):
    observe = [{"variable": "T", "mean": ["lon", "lat", "lev"], "vertical": "mass"}]
    observed = api.simulate(
        tiny_experiment,
        tiny_experiment.parent / "out",
        length="9 days",
        overrides={"observe": observe},
    )
    history = core.read_history(tiny_experiment.parent / "out/members/simulation/000/1/run")
    weights = np.broadcast_to(history.PS.values * history.gw.values[:, None], history["T"].shape)
    assert float(observed["T"]) == pytest.approx(
        np.average(history["T"], weights=weights), abs=1e-9
    )


def test_run_matches_a_higher_resolution_truth_by_latitude(tiny_experiment):
    changes = {"truth.model.truncation": 21, "budget.rounds": 4}
    result = api.run(tiny_experiment, tiny_experiment.parent / "out", overrides=changes)
    assert result.short_runs > 0
    assert (
        len(
            json.loads((tiny_experiment.parent / "out/target.json").read_text())["observations"][
                "long"
            ]["T"]["coords"]["lat"]
        )
        == 32
    )
    assert np.isfinite(result.estimate).all()


def test_check_detects_a_launcher_that_splits_the_mpi_world(tiny_experiment, monkeypatch):
    monkeypatch.chdir(tiny_experiment.parent)
    assert api.check(tiny_experiment).core_hours > 0
    twice = """launcher = ["sh", "-c", '"$@"; "$@"', "sh"]"""
    (tiny_experiment.parent / "site.toml").write_text(f'extends = "local"\n{twice}')
    with pytest.raises(api.CampaignError, match=r"2 processes of \S+ into 2 separate worlds"):
        api.check(
            tiny_experiment, site=tiny_experiment.parent / "site.toml", overrides={"model.ranks": 2}
        )


@pytest.mark.parametrize(
    ("value", "sd", "displayed"),
    [(40.123, 1.2, "40.1"), (1234.5, 300, "1230"), (2 / 3, None, "0.6667")],
)
def test_format_significant_limits_digits_by_sd(value, sd, displayed):
    assert format_significant(value, sd) == displayed
