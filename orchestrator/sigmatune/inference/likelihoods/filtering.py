"""The likelihood of a time series, with the states marginalized by an extended Kalman filter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array

_FINITE_DIFFERENCE_STEP = 1e-5
"""For the model's Jacobian, in initial standard deviations."""
_DIVERGENCE_THRESHOLD = 1e8
"""A state beyond this many initial standard deviations is numerically unstable."""


@dataclass(frozen=True)
class KalmanFilter:
    series: Array
    """The observations, with shape (time, observation), from one step after the initial state."""
    seen: NDArray[np.intp]
    """The index of the state variable of each observation."""
    noise: Array
    """The standard deviation of each observation."""
    model_error: Array
    """The standard deviation of the process noise per step, for each state variable."""
    guess: Array
    """The mean of the initial state."""
    spread: Array
    """The standard deviation of the initial state."""

    def costs(self, advance: Callable[[Array], Array], cases: int = 1) -> Array:
        """Return -2 log likelihood for each of `cases` models, or NaN for one that is unstable.

        `advance` maps states with shape (case, member, variable) to those one step later.
        """
        innovation_sums, log_determinant_sums = self._run_filter(advance, cases)
        return innovation_sums + log_determinant_sums + self.series.size * np.log(2 * np.pi)

    def misfit(self, advance: Callable[[Array], Array]) -> float:
        """Return the mean squared normalized innovation of the one model `advance`.

        It is near 1 if the filter's covariances are consistent with the observations.
        """
        return float(self._run_filter(advance, 1)[0][0]) / self.series.size

    def _run_filter(
        self, advance: Callable[[Array], Array], case_count: int
    ) -> tuple[Array, Array]:
        """Filter the series with the `case_count` models of `advance`.

        Return each one's sums over time of the squared normalized innovations, and of the log
        determinants of the innovation covariance.
        """
        observed_indices, steps = self.seen, _FINITE_DIFFERENCE_STEP * self.spread
        perturbations = np.vstack([np.zeros(len(self.guess)), np.diag(steps)])
        mean = np.tile(self.guess, (case_count, 1))
        covariance = np.tile(np.diag(self.spread**2), (case_count, 1, 1))
        process_noise, observation_noise = np.diag(self.model_error**2), np.diag(self.noise**2)
        max_state = _DIVERGENCE_THRESHOLD * self.spread.max()
        innovation_sums, log_determinant_sums = np.zeros((2, case_count))
        for observation in self.series:
            forecasts = advance(mean[:, None] + perturbations)
            if (is_unstable := ~(np.abs(forecasts).max((1, 2)) < max_state)).any():
                innovation_sums[is_unstable], forecasts[is_unstable] = np.nan, self.guess
            jacobian = ((forecasts[:, 1:] - forecasts[:, :1]) / steps[:, None]).mT
            covariance = jacobian @ covariance @ jacobian.mT + process_noise
            innovation = observation - forecasts[:, 0, observed_indices]
            cross_covariance = covariance[:, observed_indices]
            innovation_covariance = cross_covariance[:, :, observed_indices] + observation_noise
            solution = np.linalg.solve(
                innovation_covariance, np.dstack([innovation, cross_covariance])
            )
            gain_transposed = solution[..., 1:]
            innovation_sums += np.vecdot(innovation, solution[..., 0])
            log_determinant_sums += np.linalg.slogdet(innovation_covariance)[1]
            mean = forecasts[:, 0] + (innovation[:, None] @ gain_transposed)[:, 0]
            covariance = covariance - cross_covariance.mT @ gain_transposed
            covariance = (covariance + covariance.mT) / 2
        return innovation_sums, log_determinant_sums
