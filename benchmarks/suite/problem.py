"""One instance of a problem, and the measure by which an answer counts as solving it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import chdtri

type Array = NDArray[np.float64]
type Function = Callable[[Array], Array]

DATA_DIRECTORY = Path(
    os.environ.get(
        "LEAST_SQUARES_DATA", Path(__file__).resolve().parents[3] / "shared/data/least-squares"
    )
)
"""Holds `nist/*.dat` from NIST's StRD, and `quadtune/*.npy` from QuadTune's E3SM example."""
RUN_VARIANCE = 0.5
"""The variance of one run's output, in units of the stated variance."""


@dataclass(frozen=True)
class Problem:
    function: Function
    """The noise-free outputs at physical parameter values."""
    target: Array
    lower: Array
    upper: Array
    start: Array
    reference: Array
    """The generating parameters or the published minimiser."""
    has_truth: bool
    """Whether `target` is `function(reference)` plus noise, and `reference` is identifiable."""
    log_scale: NDArray[np.bool_]
    """The parameters whose ranges span decades."""
    noise_root: Array | None = None
    """A square root of the noise correlation matrix. None means independent noise."""
    is_crash: Callable[[Array], bool] | None = None
    stochastic_function: Callable[[Array, np.random.Generator], Array] | None = None
    """Replaces `function` plus Gaussian noise if the model generates its own noise."""

    @property
    def parameter_count(self) -> int:
        return len(self.start)

    @property
    def run_budget(self) -> int:
        return 20 * (self.parameter_count + 1)

    def simulate(self, values: Array, generator: np.random.Generator) -> Array:
        """Return one noisy run, which is NaN if the model crashes."""
        if self.is_crash and self.is_crash(values):
            return np.full(len(self.target), np.nan)
        if self.stochastic_function:
            return self.stochastic_function(values, generator)
        return self.function(values) + draw_noise(len(self.target), self.noise_root, generator)

    def compute_misfit(self, values: Array) -> float:
        """Return the noise-free sum of squares, which is infinite if the model crashes."""
        if self.is_crash and self.is_crash(values):
            return np.inf
        misfit = float(np.sum((self.function(values) - self.target) ** 2))
        return misfit if np.isfinite(misfit) else np.inf

    def convert_to_unit(self, values: Array) -> Array:
        """Map physical values to the unit box, logarithmically where `log_scale` is set."""
        lower, upper = self._scaled_bounds
        return (self._apply_log(values) - lower) / (upper - lower)

    def convert_to_physical(self, point: Array) -> Array:
        lower, upper = self._scaled_bounds
        values = lower + point * (upper - lower)
        values[self.log_scale] = np.exp(values[self.log_scale])
        return values

    @cached_property
    def best_values(self) -> Array:
        """The better of the bounded minimisers from `reference` and `start`.

        A stochastic model has no smooth noise-free function, so its best point is `reference`.
        """
        if self.stochastic_function:
            return self.reference
        fits = [
            least_squares(
                lambda point: self.function(self.convert_to_physical(point)) - self.target,
                np.clip(self.convert_to_unit(values), 1e-6, 1 - 1e-6),
                bounds=(0, 1),
                ftol=1e-5,
                max_nfev=60,
            )
            for values in (self.reference, self.start)
        ]
        return self.convert_to_physical(min(fits, key=lambda fit: fit.cost).x)

    @cached_property
    def best_misfit(self) -> float:
        return float(np.sum((self.function(self.best_values) - self.target) ** 2))

    @cached_property
    def tolerance(self) -> float:
        """The excess over `best_misfit` that counts as within noise.

        It is the larger of the 95% point of chi-square with `parameter_count` degrees of freedom,
        and two standard deviations of one run's sum of squares at `best_values`.
        """
        residual = self.function(self.best_values) - self.target
        root = np.eye(len(residual)) if self.noise_root is None else self.noise_root
        variance = 4 * RUN_VARIANCE * np.sum((residual @ root) ** 2)
        gram = root if self.noise_root is None else root.T @ root
        variance += 2 * RUN_VARIANCE**2 * np.sum(gram**2)
        return float(max(chdtri(self.parameter_count, 0.05), 2 * np.sqrt(variance)))

    @cached_property
    def _scaled_bounds(self) -> tuple[Array, Array]:
        return self._apply_log(self.lower), self._apply_log(self.upper)

    def _apply_log(self, values: Array) -> Array:
        scaled = np.array(values, float)
        scaled[self.log_scale] = np.log(scaled[self.log_scale])
        return scaled


def draw_noise(output_count: int, root: Array | None, generator: np.random.Generator) -> Array:
    """Return the noise of one run or of the target."""
    if root is None:
        return np.sqrt(RUN_VARIANCE) * generator.standard_normal(output_count)
    return np.sqrt(RUN_VARIANCE) * root @ generator.standard_normal(root.shape[1])
