"""The emulator beyond the best fit: prediction, Sobol indices, refit and history matching."""

import json

import numpy as np
import pytest

import sigmatune
from sigmatune import Calibrator, InputError
from sigmatune.inference.exploration.sobol import compute_sobol_indices
from sigmatune.inference.exploration.sublevel_set import sample_sublevel_set
from support.commands import run_sigmatune

MODEL = """
def run(parameters):
    a, b = parameters["a"], parameters["b"]
    return {"x": a, "y": a + b, "z": b}
"""
EXPERIMENT = """
model = { adapter = "python-inline", file = "model.py" }
parameters.a = { start = 4, lower = 0, upper = 10 }
parameters.b = { start = 4, lower = 0, upper = 10 }
observe = [
    { variable = "x", target.value = 2, noise = 0.5 },
    { variable = "y", target.value = 5.6, noise = 0.5 },
    { variable = "z", target.value = 3, noise = 0.5 },
]
long.length = 1
method.members = 6
"""
JACOBIAN = np.array([[1, 0], [1, 1], [0, 1]])


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    directory = tmp_path_factory.mktemp("linear")
    (directory / "model.py").write_text(MODEL)
    (directory / "experiment.toml").write_text(EXPERIMENT)
    sigmatune.run(directory, directory / "out")
    return directory / "out"


def solve_least_squares(target=(2, 5.6, 3), weights=(1, 1, 1)):
    scales = np.sqrt(weights)
    return np.linalg.lstsq(JACOBIAN * scales[:, None], np.array(target) * scales)[0]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, solve_least_squares()),
        ({"observe.2.weight": 4}, solve_least_squares(weights=(1, 4, 1))),
        ({"observe.1.noise": 0.25}, solve_least_squares(weights=(4, 1, 1))),
        ({"observe.3.target.value": 3.3}, solve_least_squares(target=(2, 5.6, 3.3))),
        ({"parameters.a.upper": 2}, [2, 3.3]),
    ],
    ids=str,
)
def test_refit_gives_the_least_squares_solution_and_writes_nothing(campaign, overrides, expected):
    before = {path: path.stat().st_mtime_ns for path in campaign.rglob("*")}
    result = sigmatune.refit(campaign, overrides=overrides)
    assert list(result["estimate"].values()) == pytest.approx(expected, abs=0.02)
    assert 0.1 < result["sd"]["b"] < 0.6
    assert {path: path.stat().st_mtime_ns for path in campaign.rglob("*")} == before


def test_refit_reports_an_estimate_beyond_the_stored_runs(campaign):
    assert sigmatune.refit(campaign)["is_trusted"]
    far_target = {"observe.1.target.value": 9.9, "observe.2.target.value": 12.9}
    result = sigmatune.refit(campaign, overrides=far_target)
    assert not result["is_trusted"]
    assert result["diagnostics"][0]["values"] == {"parameters": ["a"]}


def test_refit_rejects_a_change_that_needs_new_runs(campaign):
    with pytest.raises(InputError, match=r"long\.length was 1\.0 and is now 2\.0, which needs new"):
        sigmatune.refit(campaign, overrides={"long.length": 2})


def test_trade_off_lowers_one_misfit_as_it_raises_the_other(campaign):
    printed = run_sigmatune("refit", campaign, "--trade-off", "x", "Y", "--json")
    first, *_, last = json.loads(printed)["trade_off"]
    assert first["misfits"]["x"] > 100 * last["misfits"]["x"]
    assert last["misfits"]["y"] > 100 * first["misfits"]["y"]


def test_campaign_emulator_predicts_and_attributes_each_observation(campaign):
    emulator = sigmatune.open_emulator(campaign)
    prediction = emulator.predict({"a": [3, 9.9], "b": 3.5})["y"]
    assert prediction.value[0] == pytest.approx(6.5, abs=0.02)
    assert prediction.is_extrapolated.values.tolist() == [False, True]
    total = emulator.sobol_indices.total
    assert total.sel(observation=["x", "z"]).values == pytest.approx(np.eye(2), abs=0.02)
    with pytest.raises(InputError, match="within their bounds"):
        emulator.predict({"a": 11})


def test_sobol_indices_match_those_of_the_ishigami_function():
    def evaluate_ishigami(points):
        x, y, z = points.T
        return (np.sin(x) * (1 + 0.1 * z**4) + 7 * np.sin(y) ** 2)[:, None]

    first_order, total = compute_sobol_indices(evaluate_ishigami, np.outer([-1, 1], [np.pi] * 3))
    assert first_order == pytest.approx([0.314, 0.442, 0], abs=0.02)
    assert total == pytest.approx([0.558, 0.442, 0.244], abs=0.02)


def test_sublevel_sampler_finds_a_narrow_basin_beside_a_broad_one():
    def evaluate_basins(points):
        narrow = np.sum((points - 0.2) ** 2, axis=1) / 0.01**2
        return np.minimum(narrow, 2 + np.sum((points - 0.7) ** 2, axis=1))

    box, core = np.outer([0, 1], np.ones(4)), np.outer([0.17, 0.23], np.ones(4))
    points, fraction = sample_sublevel_set(evaluate_basins, 1, box, core, np.random.default_rng(0))
    assert fraction == pytest.approx(np.pi**2 / 2 * 0.01**4, rel=0.5)
    assert evaluate_basins(points).max() <= 1


def test_history_matching_keeps_the_ridge_that_the_target_cannot_resolve():
    """Only the product of the parameters is observed, so the region is a hyperbola."""
    random = np.random.default_rng(0)
    parameters = {name: {"start": 2, "lower": 1, "upper": 4} for name in "ab"}
    calibrator = Calibrator.from_target(parameters, [6, 12], 0.05, method="history-matching")
    for proposal in calibrator:
        calibrator.tell(random.normal(np.outer(proposal.points.prod(axis=1), [1, 2]), 0.02))
    region, tunings = (diagnostic.values for diagnostic in calibrator.result.diagnostics)
    assert region["volume_fraction"] < 0.05
    assert region["ranges"]["a"] == pytest.approx([1.5, 4], abs=0.06)
    assert [row["a"] * row["b"] for row in tunings["tunings"]] == pytest.approx([6] * 10, abs=0.3)
    predicted = sigmatune.open_emulator(calibrator).predict({"a": 3, "b": 2})["output"]
    assert (np.abs(predicted.value - [6, 12]) < 3 * predicted.sd).all()


def test_history_matching_campaign_resumes_exactly(campaign, tmp_path):
    experiment, overrides = campaign.parent, {"method.name": "history-matching"}
    sigmatune.run(experiment, tmp_path / "resumed", overrides=overrides | {"budget.rounds": 1})
    resumed = sigmatune.resume(tmp_path / "resumed", overrides={"budget.rounds": 2})
    whole = sigmatune.run(
        experiment, tmp_path / "whole", overrides=overrides | {"budget.rounds": 2}
    )
    assert resumed.parameters.equals(whole.parameters)
    assert resumed.verdict == whole.verdict
    lower, upper = sigmatune.status(tmp_path / "whole")["diagnostics"][0]["values"]["ranges"]["a"]
    assert 0 < lower < 2.2 < upper < 5
    assert sigmatune.open_chains(tmp_path / "whole").a.max() == upper
    with pytest.raises(InputError, match=r"parameters\.a: history-matching needs both"):
        sigmatune.run(experiment, tmp_path / "x", overrides=overrides | {"parameters.a": 1})
