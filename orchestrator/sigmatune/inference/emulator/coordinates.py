"""The coordinates in which `auto` searches: linear or logarithmic, in units of a search width."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.linalg import solve_triangular
lazy from scipy.optimize import lsq_linear

from sigmatune._support.types import Array
from sigmatune.inference.options import OPTIONS
from sigmatune.inference.parameter_space import MAX_EXPONENT, ParameterSpace


@dataclass(frozen=True)
class SearchCoordinates:
    """Maps physical values to points: (value or its logarithm - that of the start) / width.

    Unlike the coordinates of `ParameterSpace`, these are not deformed near a bound. A model
    that is linear in its parameters stays linear, and bounds are handled as constraints.
    """

    space: ParameterSpace
    widths: Array
    """(parameter,): the range of a bounded parameter, or else a plausible range."""

    @classmethod
    def from_space(cls, space: ParameterSpace) -> Self:
        """Return the coordinates for the bounds, starts and `sd` of `space`."""
        lower, upper = _apply_logarithm(space.fixed_bounds, space.is_log_scale)
        ranges, starts = upper - lower, space.start_values
        stated = np.array([parameter.sd or np.nan for parameter in space.parameters])
        magnitudes = np.where(starts == 0, OPTIONS.width_in_sd, np.abs(starts))
        linear = np.where(np.isnan(stated), magnitudes, OPTIONS.width_in_sd * stated)
        logarithmic = OPTIONS.width_in_sd * np.sqrt(np.log1p((stated / magnitudes) ** 2))
        logarithmic = np.nan_to_num(logarithmic, nan=OPTIONS.default_log_width)
        widths = np.where(space.is_log_scale, logarithmic, linear)
        is_plausible = np.isnan(stated) & (ranges < OPTIONS.max_range_ratio * widths)
        widths = np.where(is_plausible, ranges, np.minimum(widths, ranges))
        unit_steps = np.where(space.is_log_scale, np.log1p(1 / magnitudes), 1) * space.is_integer
        return cls(space, np.maximum(widths, unit_steps / OPTIONS.initial_offset))

    def expand_to(self, values: Array) -> Self:
        """Return coordinates whose widths span the physical `values` (run, parameter)."""
        extents = np.ptp(_apply_logarithm(values, self.space.is_log_scale), axis=0)
        return replace(self, widths=np.maximum(self.widths, extents))

    @cached_property
    def bounds(self) -> Array:
        """(2, parameter): the fixed lower and upper bounds, which may be infinite."""
        return self.to_points(self.space.fixed_bounds)

    @cached_property
    def reaches(self) -> Array:
        """(parameter,): how far the search may go beyond the runs.

        A logarithm's width grows with the runs' extent, so a whole width would square their range.
        """
        log_reaches = np.minimum(OPTIONS.max_extrapolation, OPTIONS.max_log_reach / self.widths)
        is_open = self.space.is_log_scale & ~np.isfinite(self.bounds).all(0)
        return np.where(is_open, log_reaches, OPTIONS.max_extrapolation)

    @cached_property
    def expansions(self) -> Array:
        """(parameter,): `widths` over the initial ones."""
        return self.widths / self.from_space(self.space).widths

    def compute_plausible_widths(self, point: Array) -> Array:
        """Return, in units of `widths`, the initial ones or the distance of `point` from the start.

        Unlike `widths`, these do not grow with runs along a direction that nothing constrains.
        """
        return np.minimum(1, np.maximum(1 / self.expansions, np.abs(point)))

    def to_points(self, values: Array) -> Array:
        """Convert physical `values`, whose last axis is the parameter, to points."""
        return (_apply_logarithm(values, self.space.is_log_scale) - self._origin) / self.widths

    def to_values(self, points: Array) -> Array:
        """Convert `points` to physical values, without applying bounds or rounding."""
        scaled = self._origin + points * self.widths
        exponentials = np.exp(np.clip(scaled, -MAX_EXPONENT, MAX_EXPONENT))
        return np.where(self.space.is_log_scale, exponentials, scaled)

    def to_valid_values(self, points: Array) -> Array:
        """Convert `points` to values that a model can run: within bounds, and rounded."""
        return self.space.round_integers(self.space.clip_values(self.to_values(points)))

    def clip_points(self, points: Array) -> Array:
        """Move `points` within the fixed bounds and the bounds that name a parameter."""
        if not self.space.ordered_pairs:
            return np.clip(points, *self.bounds)
        return self.to_points(self.space.clip_values(self.to_values(points)))

    def compute_derivatives(self, points: Array) -> Array:
        """Return the derivative of each physical value with respect to its coordinate."""
        return self.widths * np.where(self.space.is_log_scale, self.to_values(points), 1)

    def solve_step(self, point: Array, hessian: Array, gradient: Array, limits: Array) -> Array:
        """Return the step from `point` that minimises 2 gradient' step + step' hessian step.

        The step ends within `limits` (2, parameter), and an order between two parameters that
        it would violate becomes a linearised equality.
        """
        scale = np.sqrt(np.diag(hessian))
        correlation = hessian / np.outer(scale, scale) + OPTIONS.jitter * np.eye(len(point))
        matrix = np.linalg.cholesky(correlation).T
        right = -solve_triangular(matrix, gradient / scale, trans="T", check_finite=False)
        lower, upper = (limits - point) * scale
        upper = np.maximum(upper, np.nextafter(lower, np.inf))  # the solver rejects equal bounds
        step = solve_triangular(matrix, right, check_finite=False)
        if ((step < lower) | (step > upper)).any():
            step = lsq_linear(matrix, right, (lower, upper), method="bvls").x
        inactive_pairs = list(self.space.ordered_pairs)
        while pair := self._find_violated_pair(point + step / scale, inactive_pairs):
            inactive_pairs.remove(pair)
            row, gap = self._linearize_order(point, *pair)
            weight = OPTIONS.constraint_weight / np.linalg.norm(row / scale)
            matrix, right = (
                np.vstack([matrix, weight * row / scale]),
                np.append(right, weight * gap),
            )
            step = lsq_linear(matrix, right, (lower, upper), method="bvls").x
        return self.clip_points(point + step / scale) - point

    @cached_property
    def _origin(self) -> Array:
        return _apply_logarithm(self.space.start_values, self.space.is_log_scale)

    def _find_violated_pair(
        self, point: Array, pairs: list[tuple[int, int]]
    ) -> tuple[int, int] | None:
        """Return the first (lesser, greater) of `pairs` whose order `point` violates."""
        values = self.to_values(point) if pairs else point
        return next((pair for pair in pairs if values[pair[0]] > values[pair[1]]), None)

    def _linearize_order(self, point: Array, lesser: int, greater: int) -> tuple[Array, float]:
        """Return (row, gap) such that `row @ step = gap` makes the two parameters equal."""
        values, derivatives = self.to_values(point), self.compute_derivatives(point)
        row = np.zeros(len(point))
        row[lesser], row[greater] = derivatives[lesser], -derivatives[greater]
        return row, values[greater] - values[lesser]


def _apply_logarithm(values: Array, is_logarithmic: NDArray[np.bool_]) -> Array:
    """Return `values` with the logarithm applied where `is_logarithmic`; it maps 0 to -inf."""
    with np.errstate(divide="ignore"):
        return np.where(is_logarithmic, np.log(np.maximum(values, 0)), values)
