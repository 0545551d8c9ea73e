"""Parameters in physical units: their bounds, their prior, and unconstrained coordinates."""

from collections.abc import Callable, Mapping
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.types import Array
from sigmatune.inference.options import OPTIONS

type Bound = float | int
"""A float is a numeric bound, and an int is the index of the parameter that is the bound."""

MAX_EXPONENT = 700
"""The largest argument of `exp` that is passed on, which is below its overflow at 709."""
_MIN_POSITIVE = 1e-300
_SCALES_PER_RANGE = 4
"""A default scale is a quarter of the range or of the start."""
_MAX_RANGE_RATIO = 100
"""Bounds that are wider than this many starts do not set the default scale."""


class ParameterSpec(Protocol):
    """One parameter's start, bounds and prior, as in an experiment's `[parameters]` table."""

    @property
    def start(self) -> float: ...
    @property
    def lower(self) -> float | str | None: ...
    @property
    def upper(self) -> float | str | None: ...
    @property
    def sd(self) -> float | None: ...
    @property
    def prior(self) -> str: ...
    @property
    def scale(self) -> str | None: ...
    @property
    def type(self) -> str: ...


class ParameterSpace:
    """Maps any real vector to parameters within their bounds.

    Away from its bounds an unconstrained coordinate is the parameter itself, or its logarithm under
    a log-normal prior or `scale = "log"`. Near a bound a softplus keeps the value inside.
    """

    SOFTNESS = 0.1
    """The extent of the softplus, in initial scales."""

    def __init__(self, parameters: Mapping[str, ParameterSpec]) -> None:
        self.names = list(parameters)
        self.parameters = specs = list(parameters.values())
        self.is_integer = np.array([spec.type == "integer" for spec in specs])
        self._is_lognormal = np.array([spec.prior == "lognormal" for spec in specs])
        self._is_logarithm = self._is_lognormal | [spec.scale == "log" for spec in specs]
        self._lower, self._upper = (self._resolve_bounds(side) for side in ("lower", "upper"))
        self._order = self._sort_by_dependency()
        self.start_values = np.array([spec.start for spec in specs], float)
        self._validate_starts()
        self._initial_scales = np.array([self._get_initial_scale(i) for i in range(len(specs))])
        self._softness = self.SOFTNESS * self._initial_scales
        self.start = self.to_unconstrained(self.start_values)
        self.prior_sd = np.array([self._get_prior_sd(index) for index in range(len(specs))])
        """Of each value, or of its logarithm under a log-normal prior. Infinite if it is flat."""

    @cached_property
    def fixed_bounds(self) -> Array:
        """(2, parameter): the numeric lower and upper bounds, or infinities."""
        unknown = np.full(len(self.names), np.nan)
        bounds = np.array([self._get_bounds(index, unknown) for index in range(len(unknown))]).T
        bounds = np.where(np.isnan(bounds), [[-np.inf], [np.inf]], bounds)
        bounds[0, self._is_logarithm] = np.maximum(bounds[0, self._is_logarithm], 0)
        return bounds

    @cached_property
    def _support_bounds(self) -> tuple[Array, Array]:
        """`fixed_bounds`, but excluding zero where the coordinate is a logarithm."""
        lower, upper = self.fixed_bounds
        return np.where(self._is_logarithm, np.maximum(lower, _MIN_POSITIVE), lower), upper

    @cached_property
    def _gaussian_prior_indices(self) -> list[int]:
        """The parameters with a normal or log-normal prior."""
        return [index for index, sd in enumerate(self.prior_sd) if sd < np.inf]

    @cached_property
    def ordered_pairs(self) -> list[tuple[int, int]]:
        """The indices (lesser, greater) for each bound that names a parameter."""
        pairs = [(bound, i) for i, bound in enumerate(self._lower) if isinstance(bound, int)]
        return pairs + [(i, bound) for i, bound in enumerate(self._upper) if isinstance(bound, int)]

    @cached_property
    def is_log_scale(self) -> NDArray[np.bool_]:
        """Which parameters `auto` searches in their logarithm: `scale`, or its default."""
        lower, upper = self.fixed_bounds
        is_wide = (lower > 0) & (upper > OPTIONS.log_scale_ratio * lower)
        is_unset = np.array([spec.scale is None for spec in self.parameters])
        is_log = np.array([spec.scale == "log" for spec in self.parameters])
        return is_log | (is_unset & (is_wide | self._is_lognormal))

    @property
    def constrained_scales(self) -> Array:
        """The initial scales in physical units."""
        factors = np.where(self._is_logarithm, self.to_constrained(self.start), 1)
        return self._initial_scales * factors

    def to_constrained(self, points: Array) -> Array:
        """Convert unconstrained `points`, whose last axis is the parameter, to physical values."""
        values = np.array(points, dtype=float)
        for index in self._order:
            lower, upper = self._get_scaled_bounds(index, values)
            point, softness = points[..., index], self._softness[index]
            below, above = (np.logaddexp(0, x / softness) for x in (lower - point, point - upper))
            value = point + softness * (below - above)
            if self._is_logarithm[index]:
                value = np.exp(np.minimum(value, MAX_EXPONENT))
            values[..., index] = np.clip(value, *self._get_bounds(index, values))  # round-off
        return values

    def to_unconstrained(self, values: Array) -> Array:
        """Invert `to_constrained` for one point. A value on a bound is moved just inside."""
        values, point = values.copy(), np.zeros(len(values))
        for index in self._order:
            lower, upper = self._get_scaled_bounds(index, values)
            softness = self._softness[index]
            value = np.log(values[index]) if self._is_logarithm[index] else values[index]
            if not lower < value < upper:
                margin = min(softness, upper - lower) / _SCALES_PER_RANGE
                value = np.clip(value, lower + margin, upper - margin)
            gaps = np.maximum([value - lower, upper - value], OPTIONS.jitter * softness)
            below, above = np.log(-np.expm1(-gaps / softness))
            point[index] = value + softness * (below - above)
            values[index] = np.exp(value) if self._is_logarithm[index] else value
        return point

    def clip_values(self, values: Array) -> Array:
        """Return physical `values`, whose last axis is the parameter, moved within their bounds."""
        values = np.clip(values, *self.fixed_bounds)
        for index in self._order if self.ordered_pairs else ():
            values[..., index] = np.clip(values[..., index], *self._get_bounds(index, values))
        return values

    def round_integers(self, values: Array) -> Array:
        """Return physical `values` with each integer parameter rounded, within its bounds."""
        if not self.is_integer.any():
            return values
        values = np.array(values)
        for index in self._order:
            lower, upper = self._get_bounds(index, values)
            if self.is_integer[index]:
                values[..., index] = np.round(values[..., index])
                lower, upper = np.ceil(lower), np.floor(upper)
            values[..., index] = np.clip(values[..., index], lower, upper)
        return values

    def contains(self, values: Array) -> bool:
        """Return whether the physical `values` of one point have a positive prior density."""
        return bool(self.compute_prior_cost(values[None])[0] < np.inf)

    def compute_prior_cost(self, values: Array) -> Array:
        """Return -2 log of the prior density of each row of physical `values`, up to a constant."""
        lower, upper = self._support_bounds
        is_inside = np.logical_and.reduce((values >= lower) & (values <= upper), 1)
        for lesser, greater in self.ordered_pairs:
            is_inside &= values[:, lesser] <= values[:, greater]
        costs = np.where(is_inside, 0.0, np.inf)
        for index in self._gaussian_prior_indices:
            value, center = values[:, index], self.start_values[index]
            if self._is_lognormal[index]:
                value, center = np.log(np.maximum(value, _MIN_POSITIVE)), np.log(center)
                costs += 2 * value
            costs += ((value - center) / self.prior_sd[index]) ** 2
        return costs

    def compute_prior_sd(self) -> Array:
        """Return an upper bound of each parameter's prior standard deviation, in physical units."""
        lower, upper = self.fixed_bounds
        log_variances = np.where(self._is_lognormal, self.prior_sd, 0) ** 2
        lognormal = self.start_values * np.sqrt(np.exp(log_variances) * np.expm1(log_variances))
        stated = np.where(self._is_lognormal, lognormal, self.prior_sd)
        return np.minimum(stated, (upper - lower + self.is_integer) / np.sqrt(12))

    def find_active_bounds(self, values: Array, tolerances: Array) -> NDArray[np.bool_]:
        """Return which of the physical `values` are within `tolerances` of a bound."""
        lower, upper = np.array([self._get_bounds(index, values) for index in range(len(values))]).T
        return np.minimum(values - lower, upper - values) <= tolerances

    def linearize_prior(self, values: Array) -> tuple[Array, Array]:
        """Return the prior's standardised residuals at physical `values`, and their derivatives.

        Both are zero for a flat prior.
        """
        residuals, derivatives = values - self.start_values, np.ones(values.shape)
        is_lognormal = self._is_lognormal
        positive = np.maximum(values[..., is_lognormal], _MIN_POSITIVE)
        residuals[..., is_lognormal] = np.log(positive / self.start_values[is_lognormal])
        derivatives[..., is_lognormal] = 1 / positive
        return residuals / self.prior_sd, derivatives / self.prior_sd

    def get_scales(self, point: Array) -> Array:
        """Return the search scales at the unconstrained `point`. A default grows with the value."""
        magnitudes = np.minimum(np.abs(self.to_constrained(point)), self._ranges)
        grown = np.maximum(self._initial_scales, magnitudes / _SCALES_PER_RANGE)
        is_stated = [spec.sd is not None for spec in self.parameters]
        return np.where(self._is_logarithm | is_stated, self._initial_scales, grown)

    def get_step_bounds(self, point: Array) -> tuple[Array, Array]:
        """Return the box in which one step from the unconstrained `point` must end.

        Far beyond a bound a coordinate has no effect, so a search could not return from there.
        """
        values = self.to_constrained(point)
        lower, upper = np.array([self._get_scaled_bounds(i, values) for i in range(len(point))]).T
        return np.minimum(lower, point) - self._softness, np.maximum(upper, point) + self._softness

    def _resolve_bounds(self, side: str) -> list[Bound]:
        """Return each parameter's bound on `side`, "lower" or "upper"."""
        bounds: list[Bound] = []
        for name, spec in zip(self.names, self.parameters, strict=True):
            match getattr(spec, side):
                case None:
                    bounds.append(-np.inf if side == "lower" else np.inf)
                case str(other):
                    try:
                        other = resolve_name(other, self.names, "parameter")
                    except InputError as error:
                        raise InputError(f"parameters.{name}.{side}: {error}") from None
                    bounds.append(self.names.index(other))
                case number:
                    bounds.append(float(number))
        return bounds

    def _sort_by_dependency(self) -> list[int]:
        """Return each parameter's index after those that bound it, which inherit its bounds.

        If a < b and a > 1 then b > 1, or no value of a would be valid.
        """
        dependencies = {
            index: [bound for bound in pair if isinstance(bound, int)]
            for index, pair in enumerate(zip(self._lower, self._upper, strict=True))
        }
        try:
            order = list(TopologicalSorter(dependencies).static_order())
        except CycleError as error:
            names = " and ".join(dict.fromkeys(self.names[index] for index in error.args[1]))
            raise InputError(f"parameters: the bounds of {names} form a cycle.") from None
        for index in order:
            self._propagate_bound(index, self._lower, self._upper, max)
            self._propagate_bound(index, self._upper, self._lower, min)
        return order

    def _propagate_bound(
        self,
        index: int,
        near: list[Bound],
        far: list[Bound],
        select_tighter: Callable[[float, float], float],
    ) -> None:
        """Keep the parameter that is `far[index]` from crossing the bound `near[index]`."""
        bound, other = near[index], far[index]
        if not isinstance(other, int):
            return
        while isinstance(following := near[other], int):
            if isinstance(bound, int) and following == bound:
                return
            other = following
        if isinstance(bound, float):
            near[other] = select_tighter(near[other], bound)
        elif near is self._lower and not (isinstance(far[bound], int) and far[bound] == far[index]):
            raise InputError(
                f"parameters.{self.names[index]}: its two bounds could cross. "
                f"Give {self.names[other]} the lower bound {self.names[bound]!r}."
            )

    def _validate_starts(self) -> None:
        """Raise `InputError` for the parameter whose start is out of bounds.

        Numeric bounds are checked first, so that a bad start is not attributed to a parameter
        that it bounds.
        """
        starts = self.start_values
        for bound_values in (np.full(len(starts), np.nan), starts):
            for index in reversed(self._order):
                name, start = self.names[index], starts[index]
                lower, upper = self._get_bounds(index, bound_values)
                if not self._has_named_bound(index) and lower >= upper:
                    raise InputError(
                        f"parameters.{name}: lower ({lower:g}) must be below upper ({upper:g})."
                    )
                if start < lower or start > upper:
                    lower, upper = self._get_bounds(index, starts)
                    raise InputError(
                        f"parameters.{name}: start ({start:g}) is outside its bounds, "
                        f"{lower:g} to {upper:g}."
                    )

    def _has_named_bound(self, index: int) -> bool:
        return isinstance(self._lower[index], int) or isinstance(self._upper[index], int)

    @cached_property
    def _ranges(self) -> Array:
        """Each upper minus lower bound, or infinity if either names a parameter."""
        is_named = [self._has_named_bound(index) for index in range(len(self.names))]
        return np.where(is_named, np.inf, np.subtract(self._upper, self._lower))

    def _get_initial_scale(self, index: int) -> float:
        """Return the first search scale of the unconstrained coordinate `index`."""
        spec, extent = self.parameters[index], self._ranges[index]
        if self._is_logarithm[index] and spec.sd is None:
            lower, upper = self._get_scaled_bounds(index, np.full(len(self.names), np.nan))
            extent = upper - lower
            return (
                extent if np.isfinite(extent) else OPTIONS.default_log_width
            ) / _SCALES_PER_RANGE
        if spec.sd is not None:
            return _convert_to_log_sd(spec.sd, spec.start) if self._is_logarithm[index] else spec.sd
        magnitude = abs(spec.start) or _SCALES_PER_RANGE
        return (extent if extent < _MAX_RANGE_RATIO * magnitude else magnitude) / _SCALES_PER_RANGE

    def _get_prior_sd(self, index: int) -> float:
        spec = self.parameters[index]
        if spec.prior == "bounded" or spec.sd is None:
            return np.inf
        return _convert_to_log_sd(spec.sd, spec.start) if self._is_lognormal[index] else spec.sd

    def _get_bounds(self, index: int, values: Array) -> tuple[Any, Any]:
        """Return the physical bounds of parameter `index`, given the others' `values`."""
        lower, upper = self._lower[index], self._upper[index]
        return (
            values[..., lower] if isinstance(lower, int) else lower,
            values[..., upper] if isinstance(upper, int) else upper,
        )

    def _get_scaled_bounds(self, index: int, values: Array) -> tuple[Any, Any]:
        """Return those bounds on the scale of the unconstrained coordinate."""
        lower, upper = self._get_bounds(index, values)
        if not self._is_logarithm[index]:
            return lower, upper
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(lower, 0)), np.log(np.maximum(upper, _MIN_POSITIVE))


def _convert_to_log_sd(sd: float, value: float) -> float:
    """Return the sd of the logarithm of a log-normal variable whose relative sd is `sd / value`."""
    return np.sqrt(np.log1p((sd / value) ** 2))
