"""The surrogate cost of LA-MCMC: a local regression on the runs, penalized away from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.inference.covariance import Covariance
from sigmatune.inference.mcmc.local_fit import LocalFit, compute_distances
from sigmatune.inference.mcmc.sampler import Density

_INTERPOLATION_OFFSET, _INTERPOLATION_SLOPE = 0.5, 0.6
"""Within offset + slope * sqrt(parameter count) of a run, the fit is not penalized."""
_EXTRAPOLATION_PENALTY = 4
"""The cost per squared unit of distance beyond that."""
_MAX_EXTRAPOLATION_DISTANCE = 2.5
"""Farther points are rejected."""
_MAX_CORRECTED_VARIANCE = 0.2
"""The largest variance of the fit, relative to a run's, that is subtracted from the squares."""
_CONFIDENCE_FACTOR = 2
"""Multiplies the fit's error in the lower confidence bound of the cost."""
_BASE_COST_RANGE = 8
"""The dimension-independent part of the cost's range over the bulk of the posterior."""
_REFERENCE_COST_QUANTILE = 0.25
"""Runs with a cost above this quantile are down-weighted in the fit."""
_COST_FLOOR_FRACTION = 0.25
"""The fraction of the nearest run's excess cost that a prediction must retain."""


@dataclass(frozen=True)
class SurrogateCost:
    """All points are standardized so that the posterior is about N(0, I)."""

    density: Density
    points: Array
    """With shape (run, parameter)."""
    outputs: Array
    """With shape (run, output)."""
    failed_points: Array
    """With shape (failed run, parameter)."""

    def predict_costs(self, queries: Array) -> Array:
        """Return the cost at `queries` (query, parameter), or infinity where they are rejected.

        The bias from the fit's error is corrected. An error of variance v in a cost raises the
        expected likelihood by exp(v / 8), and an error in residuals adds v to their squares.
        """
        distances = compute_distances(queries, self.points)
        means, variances = self._fit.predict_outputs(queries, distances)
        if self._fits_cost:
            correction = variances / 4
        else:
            correction = -np.minimum(variances, _MAX_CORRECTED_VARIANCE)
        costs = self._convert_to_costs(means) + self._noise_variance * correction
        costs = np.maximum(costs, self._cost_floors[distances.argmin(1)])
        # The tail correction keeps the chains near the runs, and vanishes as the design grows.
        nearest = distances.min(1)
        excess = nearest - _INTERPOLATION_OFFSET - _INTERPOLATION_SLOPE * queries.shape[1] ** 0.5
        excess = np.maximum(excess, 0)
        is_near_failure = (compute_distances(queries, self.failed_points) < nearest[:, None]).any(1)
        is_rejected = (excess > _MAX_EXTRAPOLATION_DISTANCE) | is_near_failure
        return np.where(is_rejected, np.inf, costs + _EXTRAPOLATION_PENALTY * excess**2)

    def is_plausible(self, queries: Array, typical_cost: float) -> NDArray[np.bool_]:
        """Return whether the cost's lower bound at each of `queries` is near `typical_cost`."""
        distances = compute_distances(queries, self.points)
        means, variances = self._fit.predict_outputs(queries, distances)
        variances = self._noise_variance * variances
        errors = np.sqrt(variances) if self._fits_cost else variances
        lower_bounds = self._convert_to_costs(means) - _CONFIDENCE_FACTOR * errors
        return lower_bounds < typical_cost + self._cost_range

    @property
    def _fits_cost(self) -> bool:
        return self.density.output_kind == "cost"

    @property
    def _cost_range(self) -> float:
        """The increase in cost that the noise and the width of the posterior can explain."""
        return _BASE_COST_RANGE + self.points.shape[1] + 2 * self.outputs.shape[1] ** 0.5

    @cached_property
    def _fit(self) -> LocalFit:
        """The regression. Runs with a high cost need less accuracy, and get less weight."""
        costs = self.density.compute_costs(self.outputs)
        excess_costs = np.maximum(costs - np.quantile(costs, _REFERENCE_COST_QUANTILE), 0)
        # For a linear model the cost is quadratic and the residuals are linear.
        degree = 2 if self._fits_cost else 1
        weights = 1 / (1 + excess_costs / self._cost_range) ** degree
        return LocalFit.from_cross_validation(self.points, self.outputs, weights, degree)

    @cached_property
    def _cost_floors(self) -> Array:
        """A lower limit near each run, which excludes spurious minima beside runs of high cost."""
        costs = self._convert_to_costs(self.outputs)
        floors = costs.min() + _COST_FLOOR_FRACTION * (costs - costs.min())
        return floors - self._cost_range - self._noise_variance

    @cached_property
    def _noise_variance(self) -> float:
        """The variance of a run's cost, or the total variance of its whitened residuals."""
        factor = self._fit.noise_factor
        return float(np.sum(factor**2 if self._fits_cost else self._convert_to_costs(factor)))

    def _convert_to_costs(self, means: Array) -> Array:
        """Return the cost of each row of the noise-free outputs `means` (point, output)."""
        if self._fits_cost:
            return means[:, 0]
        whitened = self._residual_covariance.whiten(means)
        return np.vecdot(whitened, whitened)

    @cached_property
    def _residual_covariance(self) -> Covariance:
        """The covariance of the noise-free residuals in the likelihood.

        If runs have covariance S, the likelihood averaged over them has I + S. If only the
        target's noise counts, it is `target_share` times I, inflated as under UKI if S along the
        Jacobian's range is larger than assumed.
        """
        factor, target_share = self._fit.noise_factor, self.density.target_share
        unit_sd = np.ones(factor.shape[1])
        if target_share is None:
            _, singular_values, eigenvectors = np.linalg.svd(factor, full_matrices=False)
            return Covariance(unit_sd, eigenvectors, singular_values**2)
        sqrt_weights = self._fit.weights[:, None] ** 0.5
        design_matrix = sqrt_weights * np.insert(self.points, 0, 1, axis=1)
        jacobian = np.linalg.lstsq(design_matrix, sqrt_weights * self.outputs)[0][1:]
        directions = np.linalg.svd(jacobian, full_matrices=False)[2]
        inflation = np.sum((factor @ directions.T) ** 2) / len(directions) / (1 - target_share)
        return Covariance.from_sd(unit_sd).scale_variance(target_share * max(1, inflation))
