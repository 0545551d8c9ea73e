"""The objective evaluated on the emulator, and its minimisation by Gauss-Newton."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.emulator.failures import FailureModel
from sigmatune.inference.emulator.gaussian_process import Emulator
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class GaussianTerm:
    """The cost |rows (point - mean)|^2, which is how the fit of short runs enters."""

    mean: Array
    rows: Array
    """(direction, parameter): a square root of the precision. It may have no rows."""


@dataclass(frozen=True)
class Surrogate:
    """The objective as a function of search coordinates, with the emulator for the model."""

    emulator: Emulator
    coordinates: SearchCoordinates
    failures: FailureModel
    short_term: GaussianTerm
    transform: Array | None = None
    """(column, column): whitens the emulator's residuals by their measured error covariance."""
    cost_scale: float = 1
    """The factor on the misfit and the priors that returns them to the units of the emulator's
    variance, after `transform` has divided them by the errors' variance."""

    @cached_property
    def limits(self) -> Array:
        """(2, parameter): the bounds, narrowed to where the emulator may extrapolate."""
        points, (lower, upper) = self.emulator.runs.points, self.coordinates.bounds
        margin = self.coordinates.reaches
        return np.array(
            [np.maximum(lower, points.min(0) - margin), np.minimum(upper, points.max(0) + margin)]
        )

    @property
    def has_prior_terms(self) -> bool:
        """Whether the objective has terms other than the misfit of the long runs."""
        return bool(len(self.short_term.rows) or np.isfinite(self.coordinates.space.prior_sd).any())

    def drop_short_term(self) -> Self:
        """Return the objective of the long runs and the prior alone."""
        return replace(self, short_term=replace(self.short_term, rows=self.short_term.rows[:0]))

    def compute_moments(self, point: Array, variance_weight: float = 0) -> Array:
        """Return the Gauss-Newton expansion at `point`, (1 + parameter, 1 + parameter).

        Element [0, 0] is the cost, the rest of row 0 is half of its gradient, and the remainder is
        half of its Hessian. `variance_weight` times the emulator's variance is part of the cost.
        """
        rows, covariance = self.emulator.linearize(point)
        rows = np.hstack([self._append_prior_terms(rows, point), self._linearize_barrier(point)])
        return rows @ rows.T + variance_weight * covariance

    def predict_residuals(self, points: Array) -> Array:
        """Return (point, term): the terms at `points` whose squares sum to the cost."""
        return self.build_residuals(points, self.emulator.predict(points)[0])

    def build_residuals(self, points: Array, means: Array) -> Array:
        """Return those terms, given the emulator's `means` (point, column) at `points`."""
        prior, _ = self.coordinates.space.linearize_prior(self.coordinates.to_values(points))
        short = (points - self.short_term.mean) @ self.short_term.rows.T
        return np.sqrt(self.cost_scale) * np.hstack([self._apply_transform(means), prior, short])

    def linearize_residuals(self, point: Array) -> Array:
        """Return (1 + parameter, term): those terms at `point`, and their gradients."""
        return self._append_prior_terms(self.emulator.linearize(point)[0], point)

    def compute_cost(self, point: Array, variance_weight: float = 0) -> float:
        """Return the objective at `point`, plus `variance_weight` times the emulator's variance."""
        return float(self.compute_moments(point, variance_weight)[0, 0])

    def _append_prior_terms(self, rows: Array, point: Array) -> Array:
        """Return the emulator's `rows` at `point` with those of the prior and the short runs."""
        term, coordinates = self.short_term, self.coordinates
        residuals, derivatives = coordinates.space.linearize_prior(coordinates.to_values(point))
        prior = np.vstack(
            [residuals, np.diag(derivatives * coordinates.compute_derivatives(point))]
        )
        short = np.vstack([term.rows @ (point - term.mean), term.rows.T])
        return np.sqrt(self.cost_scale) * np.hstack([self._apply_transform(rows), prior, short])

    def minimize(self, starts: Iterable[Array], variance_weight: float = 0) -> tuple[Array, float]:
        """Return the lowest minimum that is reached from `starts`, and its cost."""
        starts = map(self.coordinates.clip_points, starts)
        fits = (self._find_local_minimum(start, variance_weight, self.limits) for start in starts)
        point, cost = min(fits, key=lambda fit: fit[1])
        limits = self.limits.copy()
        for index in np.flatnonzero(self.coordinates.space.is_integer):
            # One at a time, so that the parameters that are still free can compensate.
            rounded = self.coordinates.to_points(self.coordinates.to_valid_values(point))
            limits[:, index] = rounded[index]
            point, cost = self._find_local_minimum(np.clip(point, *limits), variance_weight, limits)
        return point, cost

    def _apply_transform(self, residuals: Array) -> Array:
        return residuals if self.transform is None else residuals @ self.transform

    def _find_local_minimum(
        self, point: Array, variance_weight: float, limits: Array
    ) -> tuple[Array, float]:
        """Run Levenberg-Marquardt from `point` within `limits`; return the end and its cost."""
        moments, damping = self.compute_moments(point, variance_weight), OPTIONS.min_damping
        for _ in range(OPTIONS.max_descent_steps):
            cost, gradient, hessian = moments[0, 0], moments[0, 1:], moments[1:, 1:]
            floor = OPTIONS.jitter * np.abs(moments).max()
            damped = hessian + (damping + floor) * np.eye(len(point))
            step = self.coordinates.solve_step(point, damped, gradient, limits)
            curvature = step @ hessian @ step
            tolerance = OPTIONS.descent_tolerance * (1 + np.sqrt(abs(cost)))
            if -2 * step @ gradient - curvature < tolerance:
                break
            proposed = self.compute_moments(point + step, variance_weight)
            if proposed[0, 0] < cost:
                point, moments = point + step, proposed
                damping = max(OPTIONS.min_damping, damping / OPTIONS.damping_factor)
            else:
                factor = OPTIONS.damping_factor
                damping = max(factor * damping, float(curvature / (step @ step)) / factor)
        return point, float(moments[0, 0])

    def _linearize_barrier(self, point: Array) -> Array:
        """Return (1 + parameter, 0 or 1): a residual that is active where failure is likely."""
        excess = self.failures.compute_log_odds(point) - self._max_log_odds
        if not excess > 0:
            return np.zeros((1 + len(point), 0))
        return self._barrier_weight * np.append(excess, self.failures.coefficients)[:, None]

    @cached_property
    def _max_log_odds(self) -> float:
        """Even odds, or those of the best run if that succeeded against worse odds."""
        best_point = self.emulator.runs.points[self.emulator.best_index]
        return max(0, float(self.failures.compute_log_odds(best_point)))

    @cached_property
    def _barrier_weight(self) -> float:
        """A unit of log odds costs the best run's whole misfit, which no step can gain."""
        return 1 + float(np.linalg.norm(self.emulator.residuals[self.emulator.best_index]))
