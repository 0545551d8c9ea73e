"""Local polynomial regression of a model's outputs on the nearest evaluated points."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array

_NEIGHBORS_PER_TERM = (2, 4, 8, 16, 32)
"""The neighborhood sizes that cross-validation compares."""
_MAX_DEGREE, _MAX_TERM_COUNT = 4, 40
"""A degree above 2 is tried only up to this many terms, and with two runs for each term."""
_BANDWIDTH_FACTOR, _MIN_BANDWIDTH = 1.01, 1e-12
"""The kernel extends just past the farthest neighbor, so that its weight is positive."""
_RELATIVE_RIDGE = 1e-13
"""Keeps the normal equations solvable when the neighbors are degenerate."""
_VALIDATION_MARGIN = 2
"""Cross-validation uses the points within this many sd beyond the posterior's typical radius."""
_MIN_VALIDATION_COUNT, _MAX_VALIDATION_COUNT = 10, 200


def count_terms(parameter_count: int, degree: int = 2) -> int:
    """Return the number of monomials up to `degree` in `parameter_count` variables."""
    return math.comb(parameter_count + degree, degree)


def compute_distances(queries: Array, points: Array) -> Array:
    """Return the Euclidean distances between rows of `queries` and `points`, as (query, point)."""
    return np.linalg.norm(queries[:, None] - points, axis=2)


@dataclass(frozen=True)
class LocalFit:
    """A weighted regression with the Epanechnikov kernel."""

    points: Array
    """With shape (run, parameter), standardized so that the posterior is about N(0, I)."""
    outputs: Array
    """With shape (run, output)."""
    weights: Array
    """The relative precision of each run."""
    neighbor_count: int
    degree: int

    @classmethod
    def from_cross_validation(
        cls, points: Array, outputs: Array, weights: Array, min_degree: int
    ) -> Self:
        """Fit `outputs` at `points` with `weights`, minimizing the leave-one-out error.

        The degree, from `min_degree`, and the neighbor count are selected. A noisy model is thus
        averaged over more runs as they accumulate, and a deterministic one is fitted locally.
        """
        run_count, parameter_count = points.shape
        fits = []
        for degree in range(min_degree, _MAX_DEGREE + 1):
            term_count = count_terms(parameter_count, degree)
            if degree <= 2 or term_count <= min(run_count / 2, _MAX_TERM_COUNT):
                sizes = {min(ratio * term_count, run_count - 1) for ratio in _NEIGHBORS_PER_TERM}
                fits += [cls(points, outputs, weights, size, degree) for size in sorted(sizes)]
        return min(fits, key=lambda fit: np.linalg.norm(fit._leave_one_out[0], axis=1).sum())

    def predict_outputs(self, queries: Array, distances: Array) -> tuple[Array, Array]:
        """Return the means (query, output) at `queries`, and their variances relative to a run's.

        `queries` has shape (query, parameter), and `distances` has shape (query, run).
        """
        count = self.neighbor_count
        neighbors = np.argpartition(distances, count - 1, axis=1)[:, :count]
        neighbor_distances = np.take_along_axis(distances, neighbors, 1)
        bandwidth = _BANDWIDTH_FACTOR * neighbor_distances[:, -1:] + _MIN_BANDWIDTH
        offsets = (self.points[neighbors] - queries[:, None]) / bandwidth[..., None]
        factors = np.dstack([np.ones_like(neighbor_distances), offsets])
        first, *others = _list_monomial_factors(queries.shape[1], self.degree)
        basis = math.prod((factors[..., indices] for indices in others), start=factors[..., first])
        kernel = 1 - (neighbor_distances / bandwidth) ** 2
        weighted_basis = basis * (self.weights[neighbors] * kernel)[..., None]
        normal_matrix, identity = weighted_basis.mT @ basis, np.eye(len(first))
        ridge = _RELATIVE_RIDGE * normal_matrix[:, :1, :1] * identity
        intercept_row = np.linalg.solve(normal_matrix + ridge, identity[0])
        regression_weights = (weighted_basis @ intercept_row[..., None])[..., 0]
        means = (regression_weights[:, None] @ self.outputs[neighbors])[:, 0]
        return means, np.vecdot(regression_weights, regression_weights / self.weights[neighbors])

    @property
    def noise_factor(self) -> Array:
        """A matrix F with shape (row, output), such that F'F is the covariance of a run's noise."""
        errors, variance_ratios = self._leave_one_out
        return errors / np.sqrt(variance_ratios)[:, None]

    @cached_property
    def _leave_one_out(self) -> tuple[Array, Array]:
        """The weighted errors at the central runs, and their variances relative to a run's."""
        radii = np.linalg.norm(self.points, axis=1)
        central_count = np.sum(radii < _VALIDATION_MARGIN + self.points.shape[1] ** 0.5)
        central_count = np.clip(central_count, _MIN_VALIDATION_COUNT, _MAX_VALIDATION_COUNT)
        indices = np.argsort(radii)[:central_count]
        distances = compute_distances(self.points[indices], self.points)
        distances[np.arange(len(indices)), indices] = np.inf
        means, variances = self.predict_outputs(self.points[indices], distances)
        weights = self.weights[indices]
        errors = (self.outputs[indices] - means) * np.sqrt(weights / weights.sum())[:, None]
        return errors, 1 + weights * variances


@cache
def _list_monomial_factors(parameter_count: int, degree: int) -> NDArray[np.intp]:
    """Return each monomial's `degree` indices into (1, x1, ..., x`parameter_count`).

    The shape is (factor, term), and the constant term is first.
    """
    return np.array([*combinations_with_replacement(range(parameter_count + 1), degree)]).T
