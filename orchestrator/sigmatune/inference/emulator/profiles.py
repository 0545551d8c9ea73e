"""The objective's profile along each parameter, and the other minima that it reveals.

A response that turns within a parameter's range, as a parabola does, gives a second minimum on the
far side of the turn. A descent does not find it, and the error bars of the first do not show it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.inference.emulator.surrogate import Surrogate
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class Profiles:
    """A grid of values of each parameter, with the others adjusted by one Gauss-Newton step."""

    surrogate: Surrogate
    center: Array
    """(parameter,): the minimum through which every profile passes."""
    points: Array
    """(profiled parameter, grid value, parameter)"""
    costs: Array
    """(profiled parameter, grid value): relative to that at `center`."""
    variances: Array
    """The same shape: the emulator's variance, summed over outputs, beyond that at `center`."""

    @classmethod
    def compute(cls, surrogate: Surrogate, center: Array) -> Self:
        """Return the profiles of `surrogate` within its bounds, through the point `center`."""
        emulator, count = surrogate.emulator, len(center)
        is_profiled = np.eye(count, dtype=bool)[:, None]
        # Where no bound is near, extrapolating would let the runs' extent grow without limit.
        known = np.vstack([emulator.runs.points, center])
        is_bounded = surrogate.limits == surrogate.coordinates.bounds
        limits = np.where(is_bounded, surrogate.limits, [known.min(0), known.max(0)])
        interval_count = round((OPTIONS.profile_size - 1) * emulator.kernel.relative_resolution)
        grid = np.linspace(limits[0], limits[1], interval_count + 1)
        points = np.where(is_profiled, grid, center)
        flat_points = points.reshape(-1, count)
        residuals = surrogate.predict_residuals(flat_points).reshape(count, len(grid), -1)
        jacobian = surrogate.linearize_residuals(center)[1:]
        hessian = jacobian @ jacobian.T + OPTIONS.profile_damping * np.eye(count)
        inverse, gradients = np.linalg.inv(hessian), residuals @ jacobian.T
        steps = -gradients @ inverse
        # Conditioning on a zero step in the profiled parameter leaves the best step of the others.
        own_steps = np.sum(steps * is_profiled, axis=2, keepdims=True)
        steps -= own_steps * (inverse / np.diag(inverse)[:, None])[:, None]
        costs = np.sum(residuals**2, axis=2) + np.sum(steps * gradients, axis=2)
        return cls(
            surrogate,
            center,
            surrogate.coordinates.clip_points(np.clip(points + steps, *limits)),
            costs - surrogate.compute_cost(center),
            _compute_further_variances(surrogate, flat_points, center).reshape(costs.shape),
        )

    def list_valley_points(self, max_excess: float) -> Array:
        """Return (point, parameter): those whose cost is within `max_excess` of the center's."""
        return self.points[self.costs < max_excess]

    def find_rivals(self, max_excess: float, variance_weight: float) -> list[Array]:
        """Return the other minima whose cost is within `max_excess` of the center's, best first.

        Each cost is lowered by `variance_weight` times the emulator's further variance there.
        """
        surrogate = self.surrogate
        rivals: list[Array] = []
        min_distance = OPTIONS.min_rival_distance / surrogate.emulator.kernel.relative_resolution
        center_cost = surrogate.compute_cost(self.center)
        excesses = self.costs - variance_weight * self.variances
        is_candidate = self._find_separate_minima() & (excesses < max_excess + OPTIONS.min_barrier)
        starts = self.points[is_candidate][np.argsort(excesses[is_candidate])]
        for start in starts[: OPTIONS.max_rival_count]:
            point, cost = surrogate.minimize([start])
            variance = _compute_further_variances(surrogate, point[None], self.center)[0]
            distances = np.abs(np.array([self.center, *rivals]) - point).max(1)
            is_distinct = distances.min() > min_distance
            path = surrogate.predict_residuals(
                np.linspace(self.center, point, OPTIONS.profile_size)
            )
            has_barrier = (
                np.sum(path**2, axis=1).max() > max(cost, center_cost) + OPTIONS.min_barrier
            )
            is_competitive = cost - variance_weight * variance < center_cost + max_excess
            if is_distinct and has_barrier and is_competitive:
                rivals.append(point)
        return rivals

    def _find_separate_minima(self) -> NDArray[np.bool_]:
        """Return which grid values are local minima with a barrier between them and the center."""
        padded = np.pad(self.costs, ((0, 0), (1, 1)), constant_values=np.inf)
        is_minimum = (self.costs < padded[:, :-2]) & (self.costs < padded[:, 2:])
        offsets = np.diagonal(self.points - self.center, axis1=0, axis2=2).T
        # Element [parameter, i, j] says whether grid value j lies between the center and i.
        is_between = offsets[:, None] * (offsets[:, :, None] - offsets[:, None]) > 0
        barriers = np.max(np.where(is_between, self.costs[:, None], -np.inf), axis=2)
        return is_minimum & (barriers > np.maximum(self.costs, 0) + OPTIONS.min_barrier)


def _compute_further_variances(surrogate: Surrogate, points: Array, center: Array) -> Array:
    """Return the emulator's variance at `points` beyond that at `center`, summed over outputs."""
    variances = surrogate.emulator.predict(np.vstack([center, points]))[1]
    return surrogate.emulator.output_count * np.maximum(variances[1:] - variances[0], 0)
