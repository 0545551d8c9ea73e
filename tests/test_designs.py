"""Designs of experiments, and campaigns that run one."""

import numpy as np
import pytest
from scipy import stats

import sigmatune
from sigmatune import InputError
from sigmatune.config.parameters import Parameter
from sigmatune.inference.designs import draw_design
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.problem.loading import load_experiment
from support import map_model

MIXED = {
    "linear": {"start": 0, "lower": -1, "upper": 3},
    "wide": {"start": 1, "lower": 1e-3, "upper": 10},
    "forced_linear": {"start": 1, "lower": 1e-3, "upper": 10, "scale": "linear"},
    "count": {"start": 2, "lower": 1, "upper": 4, "type": "integer"},
    "normal": {"start": 5, "sd": 2, "prior": "normal", "lower": 5},
    "unbounded": {"start": 10, "lower": 0},
}


def draw_points(parameters, kind, size):
    space = ParameterSpace({name: Parameter.parse(table) for name, table in parameters.items()})
    return draw_design(space, kind, size, np.random.default_rng(1))


@pytest.mark.parametrize("kind", ["latin-hypercube", "sobol"])
def test_space_filling_design_has_one_point_in_each_stratum_of_each_scale(kind):
    start, *points = draw_points(MIXED, kind, 17)
    linear, wide, forced_linear, count, normal, unbounded = np.transpose(points)
    assert start.tolist() == [table["start"] for table in MIXED.values()]
    quantiles = [
        (linear + 1) / 4,
        (np.log10(wide) + 3) / 4,
        (forced_linear - 1e-3) / (10 - 1e-3),
        stats.halfnorm(5, 2).cdf(normal),
        unbounded / 15,
    ]
    assert (np.sort(np.floor(16 * np.array(quantiles))) == np.arange(16)).all()
    assert sorted(count) == [1] * 4 + [2] * 4 + [3] * 4 + [4] * 4


@pytest.mark.parametrize("kind", ["latin-hypercube", "sobol", "one-at-a-time"])
def test_design_keeps_parameters_that_bound_each_other_in_order(kind):
    parameters = {
        "low": {"start": 1, "lower": 0, "upper": "high"},
        "high": {"start": 1.5, "upper": 9},
    }
    low, high = draw_points(parameters, kind, 21).T
    assert len(set(zip(low, high, strict=True))) == 21
    assert ((low >= 0) & (low <= high) & (high <= 9)).all()


def test_one_at_a_time_design_varies_each_parameter_on_both_sides_of_its_start():
    points = draw_points(MIXED, "one-at-a-time", 13)
    changes = points[1:] - points[0]
    assert (np.count_nonzero(changes, axis=1) == 1).all()
    assert np.sign(changes.sum(axis=1)).tolist() == [-1, 1] * 4 + [1, 1] + [-1, 1]


def test_design_without_targets_stores_every_run_and_continues_after_its_budget(tmp_path):
    tables = {"observe": [{"variable": "y"}], "method": {"name": "design", "members": 6}}
    experiment, out = map_model.write_experiment(tmp_path, **tables), tmp_path / "out"
    partial = sigmatune.run(experiment, out, overrides={"budget.long_runs": 4})
    assert (partial.stop_reason, partial.long_runs) == ("budget", 4)
    result = sigmatune.resume(out, overrides={"budget.long_runs": 50})
    assert (result.stop_reason, result.long_runs) == ("completed", 6)
    points, outputs = map_model.read_stored_runs(out)
    assert (np.arange(5) == np.sort(np.floor(points[1:] * 5 / 3), axis=0).T).all()
    np.testing.assert_allclose(outputs, [map_model.compute_map(*row).ravel() for row in points])
    status = sigmatune.status(out)
    assert (status["estimate"], status["misfit"], status["sd"]) == (map_model.DEFAULTS, None, None)
    assert [item["code"] for item in status["diagnostics"]] == ["not_fitted"]
    assert not [name for name in result if "target" in name]


def test_design_with_a_target_reports_its_best_run(tmp_path):
    method = {"name": "design", "design": "one-at-a-time"}
    result = sigmatune.run(map_model.write_experiment(tmp_path, method=method), tmp_path / "out")
    target = map_model.compute_map(**map_model.TRUTH)
    errors = [
        np.abs(map_model.compute_map(*row) - target).sum() for row in result.parameters.values
    ]
    assert (result.stop_reason, result.long_runs) == ("completed", 7)
    assert result.final_misfit == result.misfit.min()
    assert (result.estimate == result.parameters[np.argmin(errors)]).all()


def test_default_budget_covers_a_large_design(tmp_path):
    path = map_model.write_experiment(tmp_path, method={"name": "design", "members": 250})
    assert load_experiment(path).budget.long_runs == 250
    assert load_experiment(path, {"budget.long_runs": 100}).budget.long_runs == 100


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"method": {"design": "sobol"}}, 'method.design: it is for name = "design"'),
        (
            {"method": {"name": "design", "design": "one-at-a-time", "members": 8}},
            "method.members: .* such as 7 or 10",
        ),
        ({"observe": [{"variable": "y"}]}, r"observe\[1\]: it needs a target"),
        (
            {
                "method": {"name": "design"},
                "observe": [map_model.build_observation(), {"variable": "y", "name": "z"}],
            },
            r"observe\[2\]: it needs a target",
        ),
    ],
)
def test_inconsistent_design_settings_are_refused(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        sigmatune.run(map_model.write_experiment(tmp_path, **tables), tmp_path / "out")
