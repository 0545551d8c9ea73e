"""How `auto` looks for a better region, before it attributes a misfit to the model."""

import numpy as np
import pytest
from scipy.linalg import null_space

from sigmatune.inference.emulator.gaussian_process import Emulator
from sigmatune.inference.options import OPTIONS
from support.calibrations import calibrate_folded_model, calibrate_function
from support.trials import get_codes, get_sd


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_the_better_minimum_beyond_a_turning_point(seed):
    """The strong response to a is even about 0.5, and only a weak one tells 0.2 from 0.8."""

    def evaluate(a, b):
        return [200 * (a - 0.5) ** 2] * 8 + [20 * b] * 8 + [3 * a] * 8

    parameters = dict.fromkeys("ab", {"start": 0.1, "lower": 0, "upper": 1})  # noqa: RUF024
    result, _ = calibrate_function(evaluate, parameters, evaluate(0.8, 0.4), seed=seed)
    assert result.estimate == pytest.approx([0.8, 0.4], abs=0.02)
    assert "other_minimum" not in get_codes(result)


@pytest.mark.parametrize("slope", [100, 10_000])
def test_search_leaves_a_start_at_which_the_parameter_has_no_effect(slope):
    parameters = {"a": {"start": 0.2, "lower": 0, "upper": 1}}
    result, _ = calibrate_function(lambda a: [slope * max(a - 0.6, 0)], parameters, [0.2 * slope])
    assert result.estimate == pytest.approx([0.8], abs=1 / slope)
    assert get_sd(result) == pytest.approx([1 / slope], rel=0.3)


def test_model_is_not_blamed_while_an_unbounded_parameter_has_shown_no_effect():
    parameters = {name: {"start": 1} for name in "ab"}
    result, _ = calibrate_function(lambda a, b: [max(0, a - 1e9), b, b], parameters, [9, 2, 2], 0.1)
    assert {"search_incomplete", "unidentifiable"} <= set(get_codes(result))


def test_search_reaches_a_hundred_times_its_start_on_a_response_that_flattens():
    result, _ = calibrate_function(
        lambda a: [10 * np.log((a + 1e-4) / 0.1)], {"a": {"start": 1e-3, "lower": 0}}, [0], 1, 45
    )
    assert result.stop_reason == "converged"
    assert result.estimate == pytest.approx([0.1], abs=0.01)


def test_search_does_not_settle_on_a_jump_that_crosses_the_target():
    """The first output jumps from -5 to 5 at a = 0, and reaches its target only at a = 1."""

    def evaluate(a, b):
        return [5 * (1 - a) if a > 0 else a - 5, b]

    parameters = dict.fromkeys("ab", {"start": -0.3, "lower": -2, "upper": 2})  # noqa: RUF024
    result, _ = calibrate_function(evaluate, parameters, [0, 0.5], 0.05, max_runs=60)
    assert result.estimate == pytest.approx([1, 0.5], abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_imperfect_model_with_unbounded_parameters_is_recognised_near_its_fit(seed):
    """Exploration must not chase the emulator's uncertainty to ever larger values."""
    random, modes = np.random.default_rng(seed), np.cos(np.outer(range(5), np.arange(32) / 10))

    def evaluate(a, b, c):
        amplitudes = [10 * (a + np.tanh(b) * c), b + np.sin(a * c), c + 0.3 * a**2, 0.1 * a * b, 0]
        return random.normal(amplitudes @ modes, 0.02)

    parameters = {name: {"start": 1} for name in "abc"}
    target = evaluate(1.5, 0.7, 1.2) + 0.15 * modes[4]
    result, rounds = calibrate_function(evaluate, parameters, target, 0.03, seed=seed)
    assert (result.stop_reason, get_codes(result)[0]) == ("converged", "structural_error")
    assert len(points := np.vstack(rounds)) <= 40
    assert np.abs(points).max() < 5


@pytest.mark.parametrize("seed", range(2))
def test_large_misfit_that_no_parameter_changes_does_not_prolong_the_search(seed):
    random = np.random.default_rng(seed)
    slopes, curvatures = random.normal(size=(2, 12, 60))

    def evaluate(*values):
        return random.normal(values @ slopes + np.sin(3 * np.array(values)) @ curvatures / 9, 0.2)

    parameters = {f"p{index}": {"start": 0, "lower": -1, "upper": 1} for index in range(12)}
    unreachable = null_space(np.vstack([slopes, curvatures]))
    bias = unreachable @ random.normal(0, 20, unreachable.shape[1])
    target = evaluate(*random.uniform(-0.5, 0.5, 12)) + bias
    result, _ = calibrate_function(evaluate, parameters, target, 0.3, max_runs=78, seed=seed)
    assert (result.stop_reason, get_codes(result)[0]) == ("converged", "structural_error")


@pytest.mark.parametrize("slope_sd", [5, 50])
def test_fit_beyond_a_turning_point_is_found_before_the_model_is_blamed(slope_sd):
    """The runs from the start see a linear model, whose minimum mirrors the truth."""
    random = np.random.default_rng(0)
    slopes, folds = random.normal(0, slope_sd, (2, 2, 20))

    def evaluate(*values):
        return random.normal(values @ slopes + 8 * np.abs(np.array(values) - 0.7) @ folds, 0.7)

    parameters = {name: {"start": 0.3, "lower": 0, "upper": 1} for name in "ab"}
    result, _ = calibrate_function(evaluate, parameters, evaluate(0.9, 0.85))
    assert result.estimate[0] == pytest.approx(0.9, abs=0.03)
    assert get_codes(result)[0] == "misfit_at_noise_level"


def test_unreachable_residual_is_reported_although_a_run_surprised_the_emulator():
    random = np.random.default_rng(0)
    jacobian = random.normal(0, 50, (2, 40))
    bias, spike = random.normal(size=(2, 38)) @ null_space(jacobian).T

    def evaluate(*values):
        return random.normal(values @ jacobian + 100 * (min(values) < 0.1) * spike, 0.7)

    parameters = {name: {"start": 0.5, "lower": 0, "upper": 1} for name in "ab"}
    result, _ = calibrate_function(evaluate, parameters, [0.6, 0.6] @ jacobian + 6 * bias)
    assert result.estimate == pytest.approx([0.6, 0.6], abs=0.01)
    assert get_codes(result)[0] == "structural_error"


@pytest.mark.parametrize("spike", [0, 30])
def test_emulator_is_overconfident_only_if_a_run_departs_from_a_smooth_response(spike):
    random = np.random.default_rng(0)
    points = np.linspace(0, 1, 21)[:, None]
    residuals = random.normal(5 + 20 * points * random.normal(size=10), 0.7)
    residuals[10] += spike
    emulator = Emulator.fit(
        points,
        residuals,
        10,
        expected_noise=0.5,
        length_fractions=np.ones(21),
        transients=np.zeros(21),
        log_hyperparameters=np.zeros(0),
    )
    assert (emulator.measure_overconfidence() > OPTIONS.max_overconfidence) == bool(spike)


def build_notched_model(random):
    """Return a model whose second pattern is 1 near a = 0.8 alone, and elsewhere at most 0."""
    slopes, pattern = random.normal(0, 30, (2, 30)), random.normal(0, 3, 30)

    def evaluate(a, b):
        amplitude = 1 if abs(a - 0.8) < 1e-6 else -10 * (b - 0.5) ** 2
        return random.normal([a, b] @ slopes + amplitude * pattern, 0.7)

    return evaluate


@pytest.mark.parametrize("seed", range(3))
def test_perfect_model_is_not_blamed_for_a_minimum_that_the_search_cannot_find(seed):
    evaluate = build_notched_model(np.random.default_rng(seed))
    parameters = {name: {"start": 0.4, "lower": 0, "upper": 1} for name in "ab"}
    result, _ = calibrate_function(evaluate, parameters, evaluate(0.8, 0.5), seed=seed)
    assert result.stop_reason == "stalled"
    assert get_codes(result)[:2] == ["search_incomplete", "local_minimum"]


@pytest.mark.parametrize("seed", [7201, 7214])  # on which the smooth kernel takes a kink for noise
def test_kink_is_not_taken_for_the_noise_of_runs(seed):
    result, errors = calibrate_folded_model(3, np.random.default_rng(seed), output_count=30)
    assert (result.stop_reason, get_codes(result)) == ("converged", ["misfit_at_noise_level"])
    assert np.abs(errors).max() < 0.02


def test_residual_that_a_bound_holds_is_not_taken_for_a_local_minimum():
    random = np.random.default_rng(0)
    slopes, curvatures = random.normal(0, 30, (2, 2, 30))

    def evaluate(*values):
        return random.normal(values @ slopes + np.square(values) @ curvatures / 3, 0.7)

    parameters = {name: {"start": 0.5, "lower": 0, "upper": 1} for name in "ab"}
    result, rounds = calibrate_function(evaluate, parameters, evaluate(1.3, 0.5))
    assert get_codes(result) == ["structural_error", "at_bound"]
    assert sum(map(len, rounds)) <= 30


def test_unreachable_residual_is_reported_although_a_jump_keeps_the_search_from_settling():
    random = np.random.default_rng(0)
    slopes, jump = random.normal(0, 30, (3, 30)), random.normal(0, 300, 30)
    bias = null_space(np.vstack([slopes, jump])) @ random.normal(0, 10, 26)

    def evaluate(*values):
        return random.normal(values @ slopes + (sum(values) < 1.45) * jump, 0.7)

    parameters = {name: {"start": 0.6, "lower": 0, "upper": 1} for name in "abc"}
    result, _ = calibrate_function(evaluate, parameters, evaluate(0.5, 0.5, 0.5) + bias)
    assert (result.stop_reason, get_codes(result)[0]) == ("stalled", "structural_error")
