"""Designs of experiments over the parameters' ranges, and the method that runs one."""

import warnings
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtr, ndtri
lazy from scipy.stats import qmc

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.method import Method, NoUsableRunsError, Proposal
from sigmatune.inference.parameter_space import ParameterSpace

type DesignKind = Literal["latin-hypercube", "sobol", "one-at-a-time"]

DEFAULT_DESIGN: DesignKind = "latin-hypercube"
RUNS_PER_PARAMETER = 10
"""The usual size of a space-filling design (Loeppky, Sacks and Welch, 2009)."""
_UNBOUNDED_SCALE_COUNT = 2
"""A flat prior without a bound is sampled up to this many search scales from its start."""
_MAX_BATCH_COUNT = 2000
"""Of the designs that are drawn to find enough points that keep ordered parameters in order."""
_MIN_QUANTILE = 1e-9
"""Keeps the ends of the unit interval finite under a normal prior."""


class UnitCube:
    """Maps the unit cube to the ranges of the parameters of `space`.

    A flat prior is covered uniformly in the parameter's `scale`, and any other by its quantiles.
    """

    def __init__(self, space: ParameterSpace) -> None:
        priors = np.array([spec.prior for spec in space.parameters])
        self._space, self._is_normal = space, priors != "bounded"
        self._is_log = np.where(self._is_normal, priors == "lognormal", space.is_log_scale)
        self._centers = self._to_coordinates(space.start_values)
        self._sd = np.where(self._is_normal, space.prior_sd, 1)
        lower, upper = space.fixed_bounds
        whole_bounds = [np.ceil(lower) - 0.5, np.floor(upper) + 0.5]
        bounds = self._to_coordinates(np.where(space.is_integer, whole_bounds, [lower, upper]))
        scales = space.constrained_scales / np.where(self._is_log, space.start_values, 1)
        defaults = self._centers + _UNBOUNDED_SCALE_COUNT * np.array([-scales, scales])
        self._limits = self._to_quantiles(
            np.where(np.isfinite(bounds) | self._is_normal, bounds, defaults)
        )

    def to_values(self, points: Array) -> Array:
        """Return the physical values of `points` of the cube, whose last axis is the parameter.

        They may violate a bound that names another parameter.
        """
        lower, upper = self._limits
        values = lower + points * (upper - lower)
        normal = self._centers + self._sd * ndtri(np.clip(values, _MIN_QUANTILE, 1 - _MIN_QUANTILE))
        values = np.where(self._is_normal, normal, values)
        values[..., self._is_log] = np.exp(values[..., self._is_log])
        lower, upper = self._space.fixed_bounds
        whole = np.clip(np.round(values), np.ceil(lower), np.floor(upper))
        return np.where(self._space.is_integer, whole, np.clip(values, lower, upper))

    def to_points(self, values: Array) -> Array:
        """Invert `to_values`. A value outside its range is mapped outside the cube."""
        lower, upper = self._limits
        return (self._to_quantiles(self._to_coordinates(values)) - lower) / (upper - lower)

    def _to_coordinates(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.where(self._is_log, np.log(np.maximum(values, 0)), values)

    def _to_quantiles(self, coordinates: Array) -> Array:
        return np.where(
            self._is_normal, ndtr((coordinates - self._centers) / self._sd), coordinates
        )


def get_default_size(kind: DesignKind, parameter_count: int) -> int:
    """Return the number of runs in a design of `kind`, including that at the start values."""
    if kind == "one-at-a-time":
        return 2 * parameter_count + 1
    return RUNS_PER_PARAMETER * parameter_count


def draw_design(
    space: ParameterSpace, kind: DesignKind, size: int, random: np.random.Generator
) -> Array:
    """Return `size` physical points (point, parameter), the first of which is the start values.

    A one-at-a-time design is smaller if an integer parameter has too few values.
    """
    if kind == "one-at-a-time":
        points = _vary_each_parameter(space, (size - 1) // len(space.names))
    else:
        points = draw_space_filling_points(space, kind, size - 1, random)
    return np.vstack([space.start_values, points])


def draw_space_filling_points(
    space: ParameterSpace, kind: DesignKind, count: int, random: np.random.Generator
) -> Array:
    """Return `count` physical points of a Latin hypercube or a Sobol sequence.

    A point that violates a bound which names another parameter is replaced by a further draw.
    """
    engine_type = qmc.Sobol if kind == "sobol" else qmc.LatinHypercube
    cube, engine = UnitCube(space), engine_type(len(space.names), rng=random)
    points = np.zeros((0, len(space.names)))
    for _ in range(_MAX_BATCH_COUNT):
        with warnings.catch_warnings(action="ignore"):  # Sobol warns unless count is a power of 2
            batch = cube.to_values(engine.random(count))
        points = np.vstack([points, batch[space.compute_prior_cost(batch) < np.inf]])
        if len(points) >= count:
            return points[:count]
    raise InputError(
        f"parameters: fewer than 1 in {_MAX_BATCH_COUNT} points of a design satisfy the bounds "
        "that name other parameters. Give those parameters numeric bounds."
    )


def _vary_each_parameter(space: ParameterSpace, level_count: int) -> Array:
    """Return, for each parameter, the start values with that one at `level_count` other levels."""
    cube, start = UnitCube(space), space.start_values
    lower, upper = np.full((2, len(start)), [[-np.inf], [np.inf]])
    for lesser, greater in space.ordered_pairs:
        lower[greater] = max(lower[greater], start[lesser])
        upper[lesser] = min(upper[lesser], start[greater])
    limits = np.clip(cube.to_points(np.array([lower, start, upper])), 0, 1)
    levels = cube.to_values(np.array([_space_levels(row, level_count) for row in limits.T]).T)
    points = []
    for index, column in enumerate(levels.T):
        for value in np.setdiff1d(column, start[index]):
            points.append(np.where(np.arange(len(start)) == index, value, start))
    return np.reshape(points, (-1, len(start)))


def _space_levels(limits: Array, count: int) -> Array:
    """Return `count` levels inside `limits` (lower, start, upper), on both sides of start."""
    lower, start, upper = limits
    below_count = (count + (start - lower > upper - start)) // 2
    if start <= lower or start >= upper:
        below_count = count if start >= upper else 0
    below = np.linspace(lower, start, below_count + 2)
    above = np.linspace(start, upper, count - below_count + 2)
    return np.concatenate([below[1:-1], above[1:-1]])


@dataclass(frozen=True)
class DesignState:
    is_pending: Annotated[NDArray[np.bool_], Key("pending")]
    """For each point of the design, whether it has yet to be run."""
    failure_count: Annotated[int, Key("failures")] = 0


@dataclass(frozen=True)
class Design(Method[DesignState]):
    """Runs each of `points`, which has shape (point, parameter), once."""

    points: Array

    def create_state(self, start: Array) -> DesignState:
        """Return the state in which every point is pending."""
        return DesignState(np.ones(len(self.points), bool))

    def add_evaluations(self, state: DesignState, points: Array, outputs: Array) -> DesignState:
        """Return `state` without the pending points that are among `points`."""
        known = set(map(tuple, points))
        is_new = [tuple(point) not in known for point in self.points]
        return replace(state, is_pending=state.is_pending & is_new)

    def ask(self, state: DesignState, random: np.random.Generator) -> Proposal:
        """Return all pending points as one round."""
        return Proposal(LONG, self.points[state.is_pending], is_truncatable=True, min_point_count=1)

    def tell(self, state: DesignState, proposal: Proposal, outputs: Array) -> DesignState:
        """Return `state` after the first pending points, which `proposal` ran."""
        has_failed = np.isnan(outputs).any(axis=(1, 2))
        if not outputs.size or (has_failed.all() and state.is_pending.all()):
            raise NoUsableRunsError
        is_pending = state.is_pending.copy()
        is_pending[np.flatnonzero(is_pending)[: len(outputs)]] = False
        return DesignState(is_pending, state.failure_count + int(has_failed.sum()))

    def is_finished(self, state: DesignState) -> bool:
        """Return whether every point has been run."""
        return not state.is_pending.any()
