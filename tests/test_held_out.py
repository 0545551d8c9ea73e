"""Observations with `weight = 0` are stored and reported, and have no effect on the fit."""

import tomllib

import numpy as np
import pytest
import tomli_w

import sigmatune
from sigmatune import InputError
from sigmatune.problem.loading import build_experiment
from sigmatune.reporting.comparison_text import build_score_table
from support.synthetic_campaigns import read_findings

EXPERIMENT = """
model = { adapter = "lorenz63" }
parameters = { rho = { start = 26, lower = 24, upper = 34 } }
truth = { parameters = { rho = 28 } }
observe = [{ variable = "z", noise = 0.2 }, { variable = "zz", noise = 10 }]
long = { length = 25, discard = 5 }
"""
FITTED = tomllib.loads(EXPERIMENT)["observe"]
HELD_OUT = {"variable": "xx", "weight": 0}
SHORT = {"short": {"length": 0.1, "states": 2}}


def run_campaign(tmp_path, name, overrides, reuse=None):
    (tmp_path / "experiment.toml").write_text(EXPERIMENT)
    file = tmp_path / "experiment.toml"
    return sigmatune.run(file, tmp_path / name, overrides=overrides, reuse=reuse)


@pytest.mark.parametrize(
    "overrides",
    [
        {"budget.long_runs": 6},
        {"budget.long_runs": 4, **SHORT},
        {"method.schedule": "alternating", "budget.rounds": 3, **SHORT},
        {"method": {"name": "etki", "schedule": "ergodic", "members": 4}, "budget.rounds": 2},
        {"method": {"name": "design", "members": 4}},
        {"method": {"name": "history-matching", "members": 5}, "budget.rounds": 1},
        {"method.name": "dram", "budget.steps": 8},
        {"method.name": "am", "likelihood.parts": 2, "budget.steps": 8},
        {"method": {"name": "eppes", "members": 5}, "budget.steps": 3, **SHORT},
    ],
    ids=[
        "auto",
        "auto-short",
        "alternating",
        "etki",
        "design",
        "waves",
        "dram",
        "am-parts",
        "eppes",
    ],
)
def test_held_out_observation_changes_no_run_of_any_method(tmp_path, overrides):
    overrides = overrides | {"budget.default_run": False}
    expected = run_campaign(tmp_path, "without", overrides)
    actual = run_campaign(tmp_path, "with", overrides | {"observe": [HELD_OUT, *FITTED]})
    assert actual[["parameters", "estimate", "sd"]].equals(
        expected[["parameters", "estimate", "sd"]]
    )
    assert ("long_output_xx" in actual) == ("long_output_z" in expected)


def test_held_out_observation_gets_a_default_run_and_is_marked_in_the_report(tmp_path):
    dataset = run_campaign(tmp_path, "out", {"observe": [HELD_OUT, *FITTED], **SHORT})
    default = dataset.isel(long_run=-1)
    assert (default.long_parameters.item(), default.long_length.item()) == (26, 25)
    scores = build_score_table(read_findings(tmp_path / "out").comparison)
    assert scores["observation"] == ["xx (held out)", "z", "zz"]
    bias = (default.long_output_xx - default.long_target_xx).item()
    assert scores["bias, default"][0] == f"{bias:+.3g}"


def test_resume_with_default_run_adds_only_that_run(tmp_path):
    before = run_campaign(tmp_path, "out", SHORT)
    assert 26 not in before.long_parameters
    after = sigmatune.resume(tmp_path / "out", overrides={"budget.default_run": True})
    assert after.long_parameters.values.tolist() == [*before.long_parameters.values.tolist(), [26]]
    assert after[["estimate", "sd"]].equals(before[["estimate", "sd"]])


def test_reuse_holds_out_an_observation_that_was_fitted(tmp_path):
    first = run_campaign(tmp_path, "first", {"budget.long_runs": 6})
    overrides = {"observe.1.weight": 0, "budget.long_runs": 3}
    second = run_campaign(tmp_path, "second", overrides, reuse=tmp_path / "first")
    assert second.sizes["long_run"] > second.long_runs
    assert np.isin(second.long_output_z[second.long_round == 0], first.long_output_z).all()


def test_refit_fits_a_held_out_observation_only_if_it_has_noise(tmp_path):
    observe = [{"variable": "z", "target": {"value": 23.5}, "noise": 0.2}]
    observe.append(HELD_OUT | {"target": {"value": 70}})
    table = tomllib.loads(EXPERIMENT) | {"observe": observe, "method": {"name": "design"}}
    del table["truth"]
    (tmp_path / "experiment.toml").write_text(tomli_w.dumps(table))
    sigmatune.run(tmp_path, tmp_path / "out")
    assert [*sigmatune.refit(tmp_path / "out")["misfits"]] == ["z"]
    with pytest.raises(InputError, match="'xx': noise is not set"):
        sigmatune.refit(tmp_path / "out", overrides={"observe.2.weight": 1})
    overrides = {"observe.1.weight": 0, "observe.2.weight": 1, "observe.2.noise": 2}
    assert [*sigmatune.refit(tmp_path / "out", overrides=overrides)["misfits"]] == ["xx"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"observe": [HELD_OUT]}, "every observation of the long runs has weight = 0"),
        (
            {"observe": [HELD_OUT, FITTED[0] | {"runs": "long"}], **SHORT},
            "every observation of the short runs has weight = 0",
        ),
        (
            {
                "observe": [HELD_OUT, *FITTED],
                "method": {"name": "am"},
                "likelihood": {"name": "correlation"},
            },
            "weight = 0 holds out a time mean",
        ),
    ],
)
def test_load_refuses_an_experiment_that_cannot_hold_out_its_observation(tables, message):
    with pytest.raises(InputError, match=message):
        build_experiment(tomllib.loads(EXPERIMENT) | tables)
