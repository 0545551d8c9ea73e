"""Shortened runs, time windows and drift."""

from dataclasses import replace

import numpy as np
import pytest

import sigmatune
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import read_summary
from sigmatune.model import ObservationSpec, Run, load_model
from support.calibrations import (
    run_campaign,
    run_linear_twin,
)


@pytest.mark.parametrize(("discard", "has_drift"), [(20, True), (300, False)])
def test_verdict_reports_an_incomplete_spin_up(tmp_path, discard, has_drift):
    """The output relaxes from 0 towards a over 40 steps."""
    model = """import numpy as np
def run(parameters, length, seed):
    noise = np.random.default_rng(seed).normal(0, 0.1, round(length))
    return {"y": parameters["a"] * (1 - np.exp(-np.arange(length) / 40)) + noise}
"""
    experiment = f"""long = {{ length = {discard + 40}, discard = {discard} }}
parameters.a = 2
observe = {{ variable = "y", target.value = 3, noise = 0.03 }}"""
    status = run_campaign(tmp_path, model, experiment)
    assert (abs(status["estimate"]["a"] - 3) > 1) == has_drift
    assert ("runs_drift" in [item["code"] for item in status["diagnostics"]]) == has_drift


def test_runs_that_were_shortened_by_whole_years_are_dropped_if_they_drift(tmp_path):
    """The output relaxes from 0 towards a over 500 days, so years 2 to 4 have a mean of 0.8 a."""
    (tmp_path / "model.awk").write_text("""BEGIN {
  print "time (days),y" > "out.csv"
  for (day = 5; day <= ARGV[2]; day += 5) print day "," ARGV[1] * (1 - exp(-day / 500)) > "out.csv"
}""")
    (tmp_path / "experiment.toml").write_text("""parameters.a = 2
observe = { variable = "y", target.value = 3, noise = 0.02 }
long = { length = "4 years", discard = "1 year" }
[model]
adapter = "command"
run = "awk -f model.awk {{a}} {{days}}"
files = "model.awk"
output = "out.csv"
step = "5 days"
""")
    sigmatune.run(tmp_path / "experiment.toml", tmp_path / "campaign")
    status = sigmatune.status(tmp_path / "campaign")
    slope = np.mean(1 - np.exp(-np.arange(370, 1461, 5) / 500))
    assert status["estimate"]["a"] == pytest.approx(3 / slope, abs=0.02)
    assert status["sd"]["a"] == pytest.approx(0.02 / slope, rel=0.3)


@pytest.mark.parametrize(
    ("adapter", "observation", "is_twin"),
    [
        ("python-inline", 'variable = "mean(y * y) - mean(y) ** 2"', False),
        ("python", 'variable = "y", statistic = "variance"', True),
    ],
)
def test_variance_is_that_of_the_period_and_not_of_its_windows(
    tmp_path, adapter, observation, is_twin
):
    """The output oscillates over five of the 20 windows, with a variance of a^2 / 2."""
    model = """import math
def run(parameters):
    return {"y": [parameters["a"] * math.sin(math.tau * step / 100) for step in range(400)]}
"""
    target = "" if is_twin else ", target.value = 2"
    experiment = f"""long.length = 400
parameters.a = {{ start = 1.5, lower = 0 }}
observe = {{ name = "v", noise = 0.02, {observation}{target} }}
{"truth.parameters.a = 2" * is_twin}"""
    status = run_campaign(tmp_path, model, experiment, model__adapter=adapter, model__step=1)
    assert status["estimate"]["a"] == pytest.approx(2, abs=0.02)


def test_small_system_applies_an_expression_to_the_mean_of_all_windows():
    model, spec = load_model({"adapter": "lorenz63"}), ObservationSpec(variable="xx - x * x")
    run = Run({}, 20, 0, [spec], seed=1)
    whole, windows = (model.simulate([replace(run, windows=n)])[0] for n in (1, 20))
    assert windows.observed[spec.label].values.mean() == pytest.approx(
        whole.observed[spec.label].values.item()
    )


def test_runs_are_shortened_while_far_from_the_answer(tmp_path):
    status = run_linear_twin(tmp_path, {"a": 9, "b": -6}, 30, 3)
    assert status["stop_reason"] == "converged"
    assert status["model_time"] < status["runs"]["long"] - 2


def test_core_is_warm_started_and_budgeted_at_half_length(tiny_experiment):
    """A quarter of the spin-up and of the period is run, and then half of both from a state."""
    observe = '[[observe]]\nvariable = "T"\nmean = ["lon", "lev"]\nnoise = 0.01'
    tiny_experiment.write_text(tiny_experiment.read_text().partition("[short]")[0] + observe)
    campaign = tiny_experiment.with_name("campaign")
    overrides = {"budget.rounds": 2, "budget.long_runs": 7, "budget.keep": "all"}
    sigmatune.run(tiny_experiment, campaign, overrides=overrides)
    assert sigmatune.status(campaign)["model_time"] == pytest.approx((4 * 15 + 3 * 30) / 60)
    namelists = sorted(campaign.glob("members/[0-9]*/*/*/run/atm_in"))
    assert ["state_file" in path.read_text() for path in namelists] == [False] * 4 + [True] * 3
    last_core_hours = float(sigmatune.open_campaign(campaign).core_hours[-3:].mean())
    summary = read_summary(Campaign(campaign))
    assert summary.core_hours_per_run["long"] == pytest.approx(2 * last_core_hours)
