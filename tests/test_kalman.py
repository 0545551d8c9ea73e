"""The update that UKI and ETKI share, against closed forms."""

import numpy as np
import pytest

from sigmatune.inference.covariance import Covariance
from sigmatune.inference.kalman.etki import RandomSubspaceDesign
from sigmatune.inference.kalman.uki import SigmaPointDesign
from sigmatune.inference.kalman.update import Linearization, compute_kalman_update
from sigmatune.inference.method import NoUsableRunsError


def apply_update(design, mean, sqrt, compute_outputs, target, failed=()):
    outputs = compute_outputs(mean + design @ sqrt.T)
    outputs[list(failed)] = np.nan
    response = Linearization.fit(design, outputs[:, None])
    shift, contraction = compute_kalman_update(
        response.jacobian[:, 0], response.residuals[:, 0], target - response.center[0]
    )
    return mean + sqrt @ shift, sqrt @ contraction @ (sqrt @ contraction).T


def build_linear_problem(size, outputs=9):
    random = np.random.default_rng(size)
    matrix, target = random.normal(size=(outputs, size)), random.normal(size=outputs)
    mean, sqrt = (
        random.normal(size=size),
        np.tril(random.normal(size=(size, size))) + 3 * np.eye(size),
    )
    precision = np.linalg.inv(sqrt @ sqrt.T)
    covariance = np.linalg.inv(precision + matrix.T @ matrix)
    expected_mean = covariance @ (precision @ mean + matrix.T @ target)
    return (mean, sqrt, lambda x: x @ matrix.T, target), expected_mean, covariance


@pytest.mark.parametrize(
    "design", [SigmaPointDesign(), RandomSubspaceDesign(20)], ids=["uki", "etki"]
)
@pytest.mark.parametrize("size", [1, 3, 4, 12])
@pytest.mark.parametrize(
    "failed", [(), (1,), (0,)], ids=["complete", "one failed", "center failed"]
)
def test_update_matches_closed_form_for_linear_gaussian_problem(design, size, failed):
    problem, expected_mean, covariance = build_linear_problem(size)
    mean, actual = apply_update(
        design.draw_points(size, np.random.default_rng(0)), *problem, failed
    )
    assert mean == pytest.approx(expected_mean, abs=1e-9)
    assert actual == pytest.approx(covariance, abs=1e-9)


@pytest.mark.parametrize("size", [2, 7])
def test_update_matches_equation_7_for_nonlinear_model(size):
    (mean, sqrt, linear, target), _, _ = build_linear_problem(size)

    def compute_outputs(x):
        return np.sin(linear(x) / 5) * 4

    a = min(np.sqrt(4 / size), 1)
    offsets = a * np.sqrt(size) * np.vstack([sqrt.T, -sqrt.T])
    weight, center = 1 / (2 * a**2 * size), compute_outputs(mean)
    anomalies = compute_outputs(mean + offsets) - center
    cross = weight * offsets.T @ anomalies
    gain = cross @ np.linalg.inv(weight * anomalies.T @ anomalies + np.eye(len(target)))
    actual = apply_update(
        SigmaPointDesign().draw_points(size, None), mean, sqrt, compute_outputs, target
    )
    assert actual[0] == pytest.approx(mean + gain @ (target - center))
    assert actual[1] == pytest.approx(sqrt @ sqrt.T - gain @ cross.T)


def test_update_keeps_predicted_variance_when_a_pair_fails():
    design = SigmaPointDesign().draw_points(2, None)
    mean, covariance = apply_update(
        design, np.zeros(2), np.eye(2), lambda x: 3 * x, np.ones(2), (1, 3)
    )
    assert mean == pytest.approx([0, 0.3])
    assert covariance == pytest.approx(np.diag([1, 0.1]))


def test_linearization_raises_with_one_finished_member():
    with pytest.raises(NoUsableRunsError):
        apply_update(
            SigmaPointDesign().draw_points(1, None),
            np.zeros(1),
            np.eye(1),
            np.copy,
            np.ones(1),
            (0, 1),
        )


def test_whiten_compactly_preserves_inner_products_of_many_outputs():
    random = np.random.default_rng(0)
    noise = Covariance.from_windows(random.normal(size=(10, 3)) @ random.normal(size=(3, 100_000)))
    rows = random.normal(size=(5, 100_000))
    rows[2] = np.nan
    compact, full = (
        noise.whiten_compactly(rows[:2], rows[2:], origin=rows[0] / 2),
        noise.whiten(rows - rows[0] / 2),
    )
    assert compact.shape == (5, 5)
    assert compact @ compact.T == pytest.approx(full @ full.T, rel=1e-7, nan_ok=True)


@pytest.mark.parametrize("unit", [1, 1e-9])
@pytest.mark.parametrize("autocorrelation", [0, 0.5])
def test_covariance_from_windows_whitens_the_error_of_their_mean(autocorrelation, unit):
    random, misfits = np.random.default_rng(1), []
    smooth = np.exp(-np.abs(np.subtract.outer(np.arange(64), np.arange(64))) / 4)
    for _ in range(60):
        windows = random.normal(size=(40, 64)) @ smooth * unit
        for i in range(1, 40):
            windows[i] += autocorrelation * windows[i - 1]
        misfits.append(
            np.mean(Covariance.from_windows(windows[20:]).whiten(windows[20:].mean(0)) ** 2)
        )
    assert 0.6 < np.median(misfits) < 1.5


def test_covariance_from_windows_has_the_right_sd_for_a_smooth_field():
    random, ratios = np.random.default_rng(2), []
    smooth = np.exp(-((np.subtract.outer(np.arange(64), np.arange(64)) / 3) ** 2))
    for _ in range(20):
        noise = Covariance.from_windows(random.normal(size=(20, 64)) @ smooth)
        ratios.append(np.median(noise.sd * np.sqrt(20) / np.linalg.norm(smooth, axis=0)))
    assert 0.8 < np.median(ratios) < 1.3


def test_covariance_from_windows_gives_a_constant_output_a_finite_weight():
    windows = np.column_stack([np.random.default_rng(0).normal(size=20), np.full(20, 3.0)])
    assert np.abs(Covariance.from_windows(windows).whiten(np.array([0, 1e-7]))).max() < 1


def test_covariance_from_windows_is_more_accurate_with_pooled_series():
    random, errors = np.random.default_rng(3), []
    for _ in range(10):
        target, *members = random.normal(size=(11, 20, 6))
        estimates = Covariance.from_windows(target), Covariance.from_windows(target, members)
        errors.append([np.abs(np.log(noise.sd * np.sqrt(20))).mean() for noise in estimates])
    alone, pooled = np.mean(errors, axis=0)
    assert pooled < 0.6 * alone
