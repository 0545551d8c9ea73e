"""Where the model fails: runs with unusable outputs, and the probability that a run succeeds."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import expit

from sigmatune._support.types import Array
from sigmatune.inference.options import OPTIONS


def find_usable_runs(outputs: Array, target: Array, sd: Array) -> NDArray[np.bool_]:
    """Return which rows of `outputs` are finite and hold no fill value or numerical overflow.

    The runs are ordered by their largest distance from `target`, in units of `sd`. One that is
    `fill_value_ratio` times both the preceding run and the target is unusable, as are all after it.
    """
    with np.errstate(over="ignore"):
        distances = np.array([np.max(np.abs(row - target) / sd) for row in outputs])
    ordered = np.sort(distances[distances < OPTIONS.max_whitened_residual])
    references = np.maximum(ordered[:-1], max(1, np.max(np.abs(target) / sd)))
    jumps = ordered[1:][ordered[1:] > OPTIONS.fill_value_ratio * references]
    return distances < jumps.min(initial=OPTIONS.max_whitened_residual)


def is_nearer_to_failure(point: Array, succeeded: Array, failed: Array) -> bool:
    """Return whether the nearest run to `point` is a row of `failed`, not one of `succeeded`."""
    to_failed, to_succeeded = (
        np.sum((rows - point) ** 2, axis=1).min(initial=np.inf) for rows in (failed, succeeded)
    )
    return bool(to_failed < to_succeeded)


@dataclass(frozen=True)
class FailureModel:
    """A logistic regression of failure on the search coordinates.

    Each coefficient has its own prior variance, fitted to the evidence. Failures that do not
    depend on the parameters, such as lost nodes, therefore leave every coefficient at zero.
    """

    intercept: float
    coefficients: Array
    """(parameter,)"""

    @classmethod
    def fit(cls, succeeded: Array, failed: Array) -> Self:
        """Fit the points (run, parameter) at which runs `succeeded` and `failed`."""
        count = succeeded.shape[1]
        if not len(failed):
            return cls(-np.inf, np.zeros(count))
        points = np.vstack([succeeded, failed])
        labels = np.arange(len(points)) >= len(succeeded)
        center, spread = points.mean(0), np.maximum(points.std(0), OPTIONS.jitter)
        features = np.column_stack([np.ones(len(points)), (points - center) / spread])
        weights, precisions = np.zeros(count + 1), np.ones(count + 1)
        precisions[0] = OPTIONS.min_failure_precision
        for _ in range(OPTIONS.failure_iterations):
            probabilities = expit(features @ weights)
            hessian = features.T * (probabilities * (1 - probabilities)) @ features
            covariance = np.linalg.inv(hessian + np.diag(precisions))
            step = covariance @ (features.T @ (labels - probabilities) - precisions * weights)
            weights += step / max(1, np.abs(step).max())
            determined = 1 - precisions * np.diag(covariance)  # MacKay's update
            updated = determined / (weights**2 + OPTIONS.jitter)
            precisions[1:] = np.clip(updated[1:], OPTIONS.min_failure_precision, 1 / OPTIONS.jitter)
        coefficients = weights[1:] / spread
        return cls(float(weights[0] - coefficients @ center), coefficients)

    def compute_log_odds(self, points: Array) -> Array:
        """Return the log odds that a run at each of `points` fails."""
        return self.intercept + points @ self.coefficients

    def predict_success(self, points: Array) -> Array:
        """Return the probability that a run at each of `points` succeeds."""
        return expit(-self.compute_log_odds(points))
