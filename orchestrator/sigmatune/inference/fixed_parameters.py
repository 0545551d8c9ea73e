"""Correcting the outputs of runs for parameters that varied in them and are now fixed."""

import numpy as np

from sigmatune._support.types import Array

MAX_RELATIVE_ERROR = 0.7
"""The largest standard error of a run's correction, as a root mean square in units of the noise.

It adds at most half to the variance of the difference between a run and the target.
"""
_MIN_DEGREES_OF_FREEDOM = 3
"""Of the regression's residuals, whose size gives that standard error."""
_RANK_TOLERANCE = 1e-8


def predict_at_fixed_values(
    points: Array, fixed_points: Array, outputs: Array, noise_sd: Array
) -> Array:
    """Return the `outputs` (run, output) of runs at `points` as if made at `fixed_points`.

    The correction is that of a linear, additive quadratic or full quadratic regression, whichever
    has the smallest standard error. A run is NaN if that exceeds `MAX_RELATIVE_ERROR`.
    """
    is_unchanged = (points == fixed_points).all(axis=1)
    corrected = np.where(is_unchanged[:, None], outputs, np.nan)
    is_varied = np.ptp(np.vstack([points, fixed_points]), axis=0) > 0
    points, fixed_points = points[:, is_varied], fixed_points[:, is_varied]
    center, width = points.mean(axis=0), np.ptp(np.vstack([points, fixed_points]), axis=0)
    fits = [
        _fit_correction(
            _build_features((points - center) / width, degree),
            _build_features((fixed_points - center) / width, degree),
            outputs / noise_sd,
        )
        for degree in range(3)
        if _count_features(len(center), degree) + _MIN_DEGREES_OF_FREEDOM <= len(points)
    ]
    if not fits:
        return corrected
    corrections, errors = min(fits, key=lambda fit: np.median(fit[1]))
    is_precise = errors <= MAX_RELATIVE_ERROR
    corrected[is_precise] = (outputs + corrections * noise_sd)[is_precise]
    return corrected


def _count_features(parameter_count: int, degree: int) -> int:
    """Return the number of columns that `_build_features` gives."""
    pair_count = parameter_count * (parameter_count - 1) // 2
    return 1 + sum([parameter_count, parameter_count, pair_count][: degree + 1])


def _build_features(points: Array, degree: int) -> Array:
    """Return a constant and `points`, with their squares from `degree` 1 and products from 2."""
    features = [np.ones((len(points), 1)), points]
    if degree >= 1:
        features.append(points**2)
    if degree >= 2:
        first, second = np.triu_indices(points.shape[1], 1)
        features.append(points[:, first] * points[:, second])
    return np.hstack(features)


def _fit_correction(features: Array, fixed_features: Array, outputs: Array) -> tuple[Array, Array]:
    """Return each run's correction of `outputs`, and its root mean square error, in noise units.

    The error is infinite where the runs do not determine the correction.
    """
    inverse = np.linalg.pinv(features, rtol=_RANK_TOLERANCE)
    coefficients, steps = inverse @ outputs, fixed_features - features
    degrees_of_freedom = len(features) - np.linalg.matrix_rank(features, rtol=_RANK_TOLERANCE)
    squares = np.sum((outputs - features @ coefficients) ** 2) / outputs.shape[1]
    variance, influences = float(squares / degrees_of_freedom), steps @ inverse
    is_determined = np.isclose(influences @ features, steps, atol=1e-6).all(axis=1)
    # Residual variance beyond the noise is nonlinearity, which may belong to the fixed parameters.
    errors = np.sqrt(variance * np.sum(influences**2, axis=1) + max(0, variance - 1))
    return steps @ coefficients, np.where(is_determined, errors, np.inf)
