"""Estimates, error bars and verdicts of `auto`, on problems with exact answers."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import sigmatune
from sigmatune.inference.auto.conclusion import compute_error_covariance
from sigmatune.inference.emulator.hyperparameters import create_prior_kernel
from sigmatune.inference.emulator.kernel import Kernel, TrainingRuns
from sigmatune.inference.emulator.proposals import ValleyShear
from sigmatune.inference.objective import ErrorModel, ObservationErrors
from support.calibrations import (
    UNIT_WIDTH,
    calibrate_function,
    calibrate_linear_model,
    run_campaign,
    run_linear_twin,
)
from support.trials import get_codes, get_sd


def run_scalar_outputs(directory, expressions, targets, parameter, errors, **overrides):
    """Return the status of fitting `expressions` in the parameter a, each as an observation."""
    outputs = ", ".join(f'"y{index}": {text}' for index, text in enumerate(expressions))
    model = f'def run(parameters):\n    a = parameters["a"]\n    return {{{outputs}}}'
    tables = [
        f'[[observe]]\nvariable = "y{index}"\ntarget.value = {value}\n{errors}'
        for index, value in enumerate(targets)
    ]
    experiment = "\n".join(["long.length = 1", f"parameters.a = {{ {parameter} }}", *tables])
    return run_campaign(directory, model, experiment, **overrides)


def test_kernel_likelihood_gradient_matches_finite_differences():
    random = np.random.default_rng(0)
    runs = TrainingRuns(random.random((9, 2)), *random.uniform(0.2, 1, (4, 9)))
    gram, kernel = np.cov(random.normal(size=(9, 5))), create_prior_kernel(np.zeros(2), 3, 0.5)
    features, logs = kernel.compute_features(runs.points), kernel.log_hyperparameters

    def compute_cost(values):
        return Kernel(values, kernel.center).compute_likelihood(runs, gram, features)[0]

    steps = 1e-5 * np.eye(len(logs))
    expected = [(compute_cost(logs + step) - compute_cost(logs - step)) / 2e-5 for step in steps]
    assert kernel.compute_likelihood(runs, gram, features)[1] == pytest.approx(expected, abs=1e-6)


def test_deterministic_linear_model_has_exact_estimate_and_sd():
    parameters = dict.fromkeys("abcd", UNIT_WIDTH)
    result, _ = calibrate_function(lambda *values: values * 9, parameters, [1, 2, 3, 4] * 9)
    assert result.stop_reason == "converged"
    assert result.estimate == pytest.approx([1, 2, 3, 4], abs=0.02)
    assert get_sd(result) == pytest.approx([1 / 3] * 4, rel=0.05)


def calibrate_noisy_linear_model(seed, **options):
    """Return what `calibrate_linear_model` does. The target's noise alone gives each sd as 0.1."""
    random = np.random.default_rng(seed)
    jacobian = np.linalg.qr(random.normal(size=(20, 3)))[0].T * 50**0.5
    target_error = random.normal(0, 0.5**0.5, 20)
    return calibrate_linear_model(jacobian, target_error, 0.5**0.5, random, **options)


def test_noisy_linear_model_has_nearly_the_sd_of_infinitely_many_runs():
    results, _, run_counts = zip(*map(calibrate_noisy_linear_model, range(5)), strict=True)
    assert np.median([get_sd(result) for result in results]) == pytest.approx(0.1, rel=0.15)
    assert max(run_counts) <= 21


def test_budget_that_ends_the_refinement_is_not_reported_as_a_failure_to_converge():
    result, *_ = calibrate_noisy_linear_model(0, max_runs=15)
    assert (result.stop_reason, get_codes(result)) == ("converged", ["misfit_at_noise_level"])


def test_normal_prior_and_model_error_give_the_exact_posterior(tmp_path):
    parameter = 'start = 0, sd = 1, prior = "normal"'
    status = run_scalar_outputs(tmp_path, ["a"], [2], parameter, "noise = 0.001\nmodel_error = 1")
    assert (status["estimate"]["a"], status["sd"]["a"]) == pytest.approx((1, 0.5**0.5), rel=0.03)
    draws = sigmatune.open_chains(tmp_path / "campaign").a
    assert (draws.mean(), draws.std()) == pytest.approx((1, 0.5**0.5), abs=0.08)


@pytest.mark.parametrize(("pattern_count", "is_pooled"), [(40, True), (10, False)])
def test_windows_are_pooled_only_if_members_have_the_targets_patterns(pattern_count, is_pooled):
    random = np.random.default_rng(0)
    patterns = np.linalg.qr(random.normal(size=(40, 40)))[0]
    patterns *= np.where(np.arange(40) < 10, 1, 0.2)[:, None]
    target = random.normal(size=(20, 40)) @ patterns
    members = random.normal(size=(10, 20, pattern_count)) @ patterns[:pattern_count]
    errors = ErrorModel([ObservationErrors("y", None, np.zeros(40), np.ones(40), target)])
    assert (errors.build_covariance(list(members)).window_count > 20) == is_pooled


def test_misfit_of_six_is_reported_as_structural_error():
    result, _ = calibrate_function(lambda a: [a] * 36, {"a": UNIT_WIDTH}, [4.45, -0.45] * 18)
    assert get_codes(result) == ["structural_error"]
    assert result.diagnostics[0].values["misfit"] == pytest.approx(6, rel=0.05)


def test_verdict_names_the_observation_that_is_not_fitted(tmp_path):
    status = run_scalar_outputs(
        tmp_path, ["a"] * 7 + ["0 * a"], [1] * 7 + [6], "start = 0", "noise = 1"
    )
    findings = {diagnostic["code"]: diagnostic["values"] for diagnostic in status["diagnostics"]}
    assert list(findings["observations_not_fitted"]["misfits"]) == ["y7"]


@pytest.mark.parametrize("jump", [0, 30])
def test_verdict_uses_the_run_at_the_estimate(jump):
    def evaluate(a):
        return [250 + 9 * a + (jump if abs(a - 7 / 9) < 0.002 else 0)] * 3

    result, _ = calibrate_function(evaluate, {"a": {"start": 0.5, "lower": 0}}, [257] * 3, 0.5)
    is_at_jump = abs(result.estimate[0] - 7 / 9) < 0.002
    assert (is_at_jump and "misfit_at_noise_level" in get_codes(result)) == (jump == 0)


def test_unfinished_search_has_a_posterior_and_does_not_blame_the_model():
    parameters = {"a": {"start": -1.2, "lower": -2, "upper": 2}, "b": {"start": 1}}
    result, _ = calibrate_function(
        lambda a, b: [10 * (b - a**2), 1 - a], parameters, [0, 0], 0.01, max_runs=4
    )
    assert {"estimate_unconfirmed", "not_converged"} <= set(get_codes(result))
    assert "structural_error" not in get_codes(result)
    assert np.abs(result.draws[..., 0]).max() <= 2


@pytest.mark.parametrize(("output_count", "slope_sd"), [(200, 3), (20_000, 0.3)])
def test_linear_twin_covers_the_truth(tmp_path, output_count, slope_sd):
    truth = {"a": 1.3, "b": 0.8, "c": 1.1, "d": 0.6}
    status = run_linear_twin(tmp_path, truth, output_count, slope_sd, seed=1)
    for name, value in truth.items():
        assert abs(status["estimate"][name] - value) < 4 * status["sd"][name] < 0.4


def test_finer_grid_does_not_shrink_the_error_bars():
    random = np.random.default_rng(0)
    response, error = gaussian_filter(random.normal(size=(2, 64, 128)), (0, 5, 5), mode="wrap")
    widths = []
    for stride in (4, 1):
        pattern, target = (
            field[::stride, ::stride].ravel() / field.std() for field in (response, error)
        )
        result, _ = calibrate_function(pattern.__mul__, {"a": {"start": 0.5, "sd": 0.5}}, target)
        widths.append(get_sd(result)[0])
    assert widths[1] > 0.8 * widths[0]
    assert widths[0] > 2 / np.sqrt(response[::4, ::4].size)  # twice that for independent cells


def test_single_value_near_its_noise_does_not_blame_the_model(tmp_path):
    """The fit is expected to absorb nearly all of y0's error, but 1.4 sd is still no evidence."""
    status = run_scalar_outputs(
        tmp_path, ["a", "a / 9"], [3.4, 0.2], "start = 0, upper = 2", "noise = 1"
    )
    assert next(item["code"] for item in status["diagnostics"]) == "misfit_at_noise_level"


def test_correlated_bias_above_the_noise_is_not_described_as_noise():
    bias = np.sqrt(2 * 1.9) * np.sin(np.linspace(0, 6 * np.pi, 400))
    result, _ = calibrate_function(lambda a: np.full(400, a), {"a": UNIT_WIDTH}, 1 + bias)
    assert get_codes(result)[0] in ("misfit_inconclusive", "structural_error")


@pytest.mark.parametrize("seed", range(2))
def test_misfit_that_only_the_scatter_of_runs_excuses_is_not_described_as_noise(seed):
    random = np.random.default_rng(seed)
    jacobian = random.normal(0, 30, (2, 30))

    def evaluate(*values):
        return random.normal(values @ jacobian, 1.5)

    parameters = {name: {"start": 0.5, "lower": 0, "upper": 1} for name in "ab"}
    result, _ = calibrate_function(evaluate, parameters, evaluate(0.3, 0.6), seed=seed)
    assert get_codes(result) == ["misfit_inconclusive", "scatter_above_noise"]


def test_posterior_spans_two_equal_minima():
    parameters = {"a": {"start": 1.5, "lower": -2, "upper": 2}}
    result, _ = calibrate_function(lambda a: [a**2] * 9, parameters, [1] * 9, 0.1)
    (finding,) = [item for item in result.diagnostics if item.code == "other_minimum"]
    assert finding.values["point"]["a"] == pytest.approx(-result.estimate[0], abs=0.05)
    assert get_sd(result)[0] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(("valley_count", "other_count"), [(1, 0), (4, 0), (1, 18)])
def test_posterior_follows_thin_curved_valleys(valley_count, other_count):
    """In each valley a ~ N(0, 0.5) and b = a**2. The other parameters are N(0, 0.2)."""

    def evaluate_model(*values):
        a, b, others = np.split(np.array(values), [valley_count, 2 * valley_count])
        return np.concatenate([300 * (b - a**2), 2 * a, 5 * others])

    expected = np.repeat([0.5, 2**0.5 / 4, 0.2], [valley_count, valley_count, other_count])
    bounded = {"start": 0.5, "lower": -4, "upper": 4}
    parameters = {f"p{index}": bounded for index in range(len(expected))}
    result, _ = calibrate_function(evaluate_model, parameters, np.zeros(len(expected)))
    assert get_sd(result) == pytest.approx(expected, rel=0.25)


def test_posterior_spans_the_bounds_if_only_a_product_is_determined():
    """Given a b = 1, each is log-uniform from 1/4 to 4."""
    parameters = {name: {"start": 2, "lower": 0.25, "upper": 4} for name in "ab"}
    result, _ = calibrate_function(lambda a, b: [a * b] * 2, parameters, [1, 1], 0.01)
    assert get_sd(result) == pytest.approx([np.geomspace(0.25, 4, 1000).std()] * 2, rel=0.25)


@pytest.mark.parametrize("distinct_count", [2, 256])
def test_valley_shear_is_invertible_despite_outliers_and_repeated_walkers(distinct_count):
    random = np.random.default_rng(0)
    walkers = np.resize(random.normal(size=(distinct_count, 3)), (256, 3))
    walkers[0] = 100
    (shear, _), points = ValleyShear.fit(walkers), random.normal(0, 3, (20, 3))
    if distinct_count == 2:  # such walkers span only a plane
        points = walkers[:3]
    assert shear.restore_points(shear.straighten_points(points)) == pytest.approx(points, abs=1e-6)


def test_error_bar_of_an_estimate_at_a_bound_reaches_the_posterior_mean():
    parameters = {"a": {"start": 3, "lower": 0, "upper": 10}}
    result, _ = calibrate_function(lambda a: [a] * 4, parameters, [0] * 4)
    half_normal_mean = 0.5 * (2 / np.pi) ** 0.5
    assert get_sd(result)[0] == pytest.approx(half_normal_mean, rel=0.1)


def test_error_bar_reaches_draws_that_are_all_equal():
    samples = np.column_stack([np.full(100, 3), np.tile([-1, 1], 50)])
    covariance = compute_error_covariance(samples, np.array([2, 0]), np.full(2, np.inf))
    assert covariance == pytest.approx(np.eye(2), abs=0.02)


def test_posterior_of_an_unused_parameter_is_its_prior():
    parameters = {"a": UNIT_WIDTH, "unused": {"start": 3, "lower": 0, "upper": 12}}
    result, _ = calibrate_function(lambda a, _: [a] * 9, parameters, [1] * 9)
    assert 0.9 * 12**0.5 < get_sd(result)[1] <= 12**0.5
    assert result.diagnostics[-1].values == {"parameters": ["unused"]}
