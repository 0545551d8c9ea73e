"""The rounds that `auto` plans: from poor starts, around failures and at the end of a search."""

from itertools import count

import numpy as np
import pytest
from scipy.linalg import null_space

from sigmatune import Calibrator
from sigmatune.inference.auto.long_fit import LongFit
from support.calibrations import (
    TWO_PARAMETERS,
    calibrate_function,
)
from support.trials import get_codes

FILL_VALUE = 9.97e36


@pytest.mark.parametrize("seed", range(2))
def test_prior_does_not_slow_the_search_from_a_distant_start(seed):
    def evaluate(a, b):
        return [np.exp(a), np.exp(b), a * b, a + b] * 4

    parameters = dict.fromkeys("ab", {"start": 0, "sd": 2, "prior": "normal"})  # noqa: RUF024
    target = np.array(evaluate(1.5, -1)) + np.repeat([0.5, -0.5], 8)
    result, _ = calibrate_function(evaluate, parameters, target, 0.002, max_runs=21, seed=seed)
    assert result.estimate == pytest.approx([1.5, -1], abs=0.03)


@pytest.mark.parametrize("value", [np.nan, FILL_VALUE])
def test_fill_values_do_not_bias_the_estimate(value):
    def evaluate(a):
        return [value if a < 0.45 else 250 + 9 * a] * 3

    result, _ = calibrate_function(evaluate, {"a": {"start": 0.5, "lower": 0}}, [257] * 3, 0.5)
    assert (result.stop_reason, result.estimate[0]) == ("converged", pytest.approx(7 / 9, abs=0.01))


@pytest.mark.parametrize(
    ("value", "limit", "settings"),
    [
        (np.nan, 0.55, {}),
        (FILL_VALUE, 0.55, {}),
        (np.nan, 0.7, {"method": "etki", "schedule": "ergodic", "members": 10}),
        (1e19, 0.7, {"method": "etki", "schedule": "ergodic", "members": 10}),
    ],
)
def test_search_converges_beside_a_region_of_unusable_outputs(value, limit, settings):
    def evaluate(a, b):
        return [value] * 6 if b > limit else [a + b, a - b, 2 * a] * 2

    result, _ = calibrate_function(evaluate, TWO_PARAMETERS, [1.3, 0.7, 2] * 2, 0.05, **settings)
    assert result.stop_reason == "converged"
    assert result.estimate == pytest.approx([1, 0.3], abs=0.03 if settings else 0.01)


@pytest.mark.parametrize("parameter_count", [1, 3])
@pytest.mark.parametrize(("first_run", "run_count"), [(2, 1), (2, 4), (2, 7), (2, 10), (5, 7)])
def test_search_crosses_the_failures_of_an_outage(parameter_count, first_run, run_count):
    """`run_count` consecutive runs fail, whatever their parameters."""
    parameters = {f"a{index}": {"start": 0.5, "lower": 0} for index in range(parameter_count)}
    calibrator, indices = Calibrator.from_target(parameters, [260] * parameter_count, 0.5), count()
    for proposal in calibrator:
        outputs = 250 + 9 * proposal.points
        outputs[[0 <= next(indices) - first_run < run_count for _ in outputs]] = np.nan
        calibrator.tell(outputs)
    assert calibrator.result.estimate == pytest.approx(10 / 9, abs=0.02)
    assert get_codes(calibrator.result) == ["misfit_at_noise_level"]


def test_verdict_reports_a_better_fit_where_runs_fail():
    def evaluate(a):
        return [np.nan if a > 0.9 else 250 + 9 * a]

    result, _ = calibrate_function(evaluate, {"a": {"start": 0.5, "lower": 0}}, [260], 0.2)
    assert 0.8 < result.estimate[0] <= 0.9
    assert "limited_by_failures" in get_codes(result)


def test_best_run_has_full_length_although_a_shortened_run_fits_better():
    calibrator = Calibrator.from_target(TWO_PARAMETERS, [0.6, 0.4], 0.01)
    method, points = calibrator.method, np.array([[0.6, 0.4], [0.1, 0.9], [0.5, 0.5], [0.9, 0.9]])
    state = method.add_shortened_runs(calibrator.state, points[:1], points[:1], 0.5)
    state = method.add_evaluations(state, points[1:], points[1:])
    assert LongFit(method.problem, state.long).best_run_index == 2


def test_sufficient_earlier_ensemble_needs_one_round_and_a_confirmation():
    random = np.random.default_rng(0)
    jacobian, points = random.normal(size=(6, 50)), random.uniform(-1, 1, (40, 6))
    parameters = {f"p{index}": {"start": 0, "lower": -1, "upper": 1} for index in range(6)}
    calibrator = Calibrator.from_target(parameters, np.full(6, 0.4) @ jacobian, 0.1)
    calibrator.state = calibrator.method.add_evaluations(
        calibrator.state, points, points @ jacobian
    )
    run_count = 0
    for proposal in calibrator:
        run_count += len(proposal.points)
        calibrator.tell(proposal.points @ jacobian)
    assert run_count <= 4 + 1
    assert calibrator.result.estimate == pytest.approx([0.4] * 6, abs=0.01)


def test_members_sets_the_size_of_long_rounds():
    _, rounds = calibrate_function(
        lambda a, b: [a, b, a * b], TWO_PARAMETERS, [1, 0.3, 0.3], 0.01, members=12
    )
    assert [len(points) for points in rounds[:2]] == [12, 12]


def test_integer_and_ordered_parameters_are_run_at_valid_values():
    parameters = {
        "count": {"start": 3, "lower": 1, "type": "integer", "scale": "linear"},
        "a": {"start": 1, "upper": "b"},
        "b": {"start": 2},
    }
    result, rounds = calibrate_function(lambda *values: values, parameters, [6.2, 3, 1], 0.1)
    counts, lesser, greater = np.vstack(rounds).T
    assert (counts == counts.round()).all()
    assert (lesser <= greater).all()
    assert result.estimate == pytest.approx([6, 2, 2], abs=0.02)


def test_search_continues_after_a_confirmation_whose_misfit_is_above_the_noise():
    random = np.random.default_rng(3)
    jacobian = random.normal(0, 20, (2, 40))
    target = random.normal([0.7, 0.3] @ jacobian, 0.7)
    calibrator, round_sizes = Calibrator.from_target(TWO_PARAMETERS, target, 1, seed=3), []
    for proposal in calibrator:
        outputs = random.normal(proposal.points @ jacobian, 0.7)
        if len(outputs) == 1 and 1 not in round_sizes:
            outputs += random.choice([-1, 1], 40)
        round_sizes.append(len(outputs))
        calibrator.tell(outputs)
    assert round_sizes.index(1) < len(round_sizes) - 1
    assert get_codes(calibrator.result) == ["misfit_at_noise_level"]


def test_search_that_diverges_on_a_kink_does_not_end_on_a_worse_point_than_its_best_run():
    random, x = np.random.default_rng(2), np.linspace(0, 1, 12)

    def evaluate(a, b):
        return max(0, a - 2) * (1 + x) + b * x**2

    target, parameters = (
        random.normal(evaluate(4, 1.5), 0.02),
        {name: {"start": 1} for name in "ab"},
    )
    result, rounds = calibrate_function(
        lambda *values: random.normal(evaluate(*values), 0.02), parameters, target, 0.03, seed=2
    )
    estimate_misfit, *run_misfits = (
        np.mean((evaluate(*values) - target) ** 2) / 0.03**2
        for values in [result.estimate, *np.vstack(rounds)]
    )
    assert estimate_misfit < min(run_misfits) + 1


def test_poor_fit_that_ends_on_its_budget_keeps_its_estimate_and_not_its_luckiest_run():
    random = np.random.default_rng(0)
    jacobian = random.normal(0, 20, (2, 40))
    bias = null_space(jacobian) @ random.normal(0, 6, 38)
    calibrator = Calibrator.from_target(TWO_PARAMETERS, [0.5, 0.5] @ jacobian + bias, 1)
    points = np.vstack([[0.53, 0.47], random.normal(0.5, 0.1, (19, 2))])
    outputs = random.normal(points @ jacobian, 0.7)
    outputs[0] += 0.15 * bias
    calibrator.state = calibrator.method.add_evaluations(calibrator.state, points, outputs)
    result = calibrator.conclude()
    assert result.estimate == pytest.approx([0.5, 0.5], abs=0.02)
    assert get_codes(result) == ["estimate_unconfirmed", "not_converged"]
