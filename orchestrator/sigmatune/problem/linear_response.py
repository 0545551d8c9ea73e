"""How the observations respond to the parameters near the estimate, by linear regression."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.optimize import lsq_linear

from sigmatune._support.types import Array
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.observations.vectors import Observations, Series
from sigmatune.problem.stored_runs import StoredRuns

_NEIGHBOURS_PER_PARAMETER = 4
"""The regression uses two ensembles of sigma points' worth of the runs nearest the estimate."""
_STEPS_PER_RANGE = 4
"""As for the scale of a linear parameter."""
_RANK_TOLERANCE = 1e-6
"""In parameter scales. Runs that are closer than this in some direction do not determine it."""
MIN_SIGNAL_TO_NOISE = 2
"""A response is resolved if it is this many times its standard error."""


@dataclass(frozen=True)
class ParameterSteps:
    """The unit of each parameter's offset: its scale, which is a factor on a logarithmic one."""

    sizes: Array
    """Of the value or, where `is_logarithmic`, of its logarithm."""
    is_logarithmic: NDArray[np.bool_]

    @classmethod
    def from_space(cls, space: ParameterSpace, points: Array) -> Self:
        """Return the steps in `space` for runs at `points` (run, parameter)."""
        is_logarithmic = space.is_log_scale & (points > 0).all(axis=0)
        sizes = space.constrained_scales.copy()
        for index in np.flatnonzero(is_logarithmic):
            lower, upper = space.fixed_bounds[:, index]
            sizes[index] /= space.start_values[index]
            if 0 < lower < upper < np.inf:
                sizes[index] = np.log(upper / lower) / _STEPS_PER_RANGE
        return cls(sizes, is_logarithmic)

    def compute_offsets(self, values: Array, origin: Array) -> Array:
        """Return the steps from `origin` to `values`, whose last axis is the parameter."""
        with np.errstate(divide="ignore", invalid="ignore"):  # a bound of zero, or a linear scale
            logarithms = np.log(values / origin)
        return np.where(self.is_logarithmic, logarithms, values - origin) / self.sizes


@dataclass(frozen=True)
class LinearResponse:
    """Of one observation. Parameter offsets are in units of their `ParameterSteps`."""

    jacobian: Array
    """With shape (parameter, valid value)."""
    weights: Array
    """The area weight of each valid value. They sum to 1."""
    standard_errors: Array
    """Of each row of `jacobian`, as a root mean square. NaN if no run is left to estimate it."""
    signal_to_noise: float
    """The root of the regression's F statistic. NaN if no run is left to estimate it."""

    @property
    def magnitudes(self) -> Array:
        """The area-weighted root mean square of each parameter's effect."""
        return np.sqrt(self.jacobian**2 @ self.weights)

    @property
    def is_resolved(self) -> NDArray[np.bool_]:
        """Whether each parameter's effect exceeds the scatter of the runs about the regression."""
        return self.magnitudes > MIN_SIGNAL_TO_NOISE * self.standard_errors

    def minimize_bias(self, bias: Array, offset_bounds: Array) -> Array | None:
        """Return what is left of `bias` after the step that minimises its root mean square.

        `offset_bounds`, of shape (2, parameter), limits the step. Returns None if the response is
        not resolved, because a Jacobian of noise would make any bias look irreducible.
        """
        if not self.signal_to_noise > MIN_SIGNAL_TO_NOISE:
            return None
        system = np.column_stack([self.jacobian.T, -bias]) * np.sqrt(self.weights)[:, None]
        triangle = np.linalg.qr(system / np.abs(system).max(), mode="r")
        step = lsq_linear(triangle[:, :-1], triangle[:, -1], offset_bounds, method="bvls").x
        return bias + step @ self.jacobian


@dataclass(frozen=True)
class Sensitivities:
    configuration: str
    layout: Observations
    responses: Mapping[str, LinearResponse]
    """By label."""
    run_count: int
    steps: ParameterSteps

    @classmethod
    def from_runs(
        cls,
        configuration: str,
        layout: Observations,
        runs: StoredRuns,
        space: ParameterSpace,
        estimate: Array,
    ) -> Self | None:
        """Regress the `runs` nearest `estimate`. Return None if they do not span `space`."""
        steps = ParameterSteps.from_space(space, runs.points)
        offsets = steps.compute_offsets(runs.points, estimate)
        if (rows := _select_neighbours(offsets)) is None:
            return None
        run_weights = runs.length_fractions[rows] / runs.length_fractions[rows].sum()
        design, anomalies = (
            np.sqrt(run_weights)[:, None] * (values - run_weights @ values)
            for values in (offsets[rows], runs.outputs[rows])
        )
        blocks = split_outputs(anomalies, layout)
        responses = {
            label: _fit_regression(design, blocks[label], compute_area_weights(series))
            for label, series in layout.items()
        }
        return cls(configuration, layout, responses, len(rows), steps)


def compute_area_weights(series: Series) -> Array:
    """Return a weight for each valid value of `series`, in proportion to its area, summing to 1."""
    areas = series.areas
    if areas is None:
        areas = np.ones(series.valid_mask.shape)
        if "lat" in series.coords:
            shape = [-1 if name == "lat" else 1 for name in series.coords]
            areas = areas * np.cos(np.radians(series.coords["lat"])).reshape(shape)
    weights = np.asarray(areas)[series.valid_mask].ravel()
    return weights / weights.sum()


def split_outputs(outputs: Array, layout: Observations) -> dict[str, Array]:
    """Split the last axis of `outputs` into the valid values of each observation in `layout`."""
    ends = np.cumsum([series.size for series in layout.values()])
    return dict(zip(layout, np.split(outputs, ends[:-1], axis=-1), strict=True))


def _select_neighbours(offsets: Array) -> NDArray[np.intp] | None:
    """Return the indices of the smallest `offsets`, with more of them if those lack a direction."""
    parameter_count = offsets.shape[1]
    by_distance = np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")
    for rows in (by_distance[: _NEIGHBOURS_PER_PARAMETER * parameter_count + 2], by_distance):
        centred = offsets[rows] - offsets[rows].mean(axis=0)
        if np.linalg.matrix_rank(centred, _RANK_TOLERANCE) == parameter_count:
            return rows
    return None


def _fit_regression(design: Array, anomalies: Array, weights: Array) -> LinearResponse:
    """Regress `anomalies` (run, value) on `design` (run, parameter). Both have zero mean."""
    run_count, parameter_count = design.shape
    inverse = np.linalg.pinv(design)
    jacobian = inverse @ anomalies
    fitted = design @ jacobian
    degrees_of_freedom = run_count - parameter_count - 1
    variance = np.sum((anomalies - fitted) ** 2 @ weights) / (degrees_of_freedom or np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):  # a model without noise
        f_statistic = np.sum(fitted**2 @ weights) / parameter_count / variance
    standard_errors = np.sqrt(variance) * np.linalg.norm(inverse, axis=1)
    return LinearResponse(jacobian, weights, standard_errors, float(np.sqrt(f_statistic)))
