"""All that an optimizer may know about a calibration, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.inference.covariance import Covariance
from sigmatune.inference.emulator.failures import find_usable_runs
from sigmatune.inference.objective import ErrorModel
from sigmatune.inference.options import OPTIONS
from sigmatune.inference.parameter_space import ParameterSpace

_MAX_TARGET_SHARE = 0.99
"""Leaves a sampler's approximation some noise to smooth."""


@dataclass(frozen=True)
class RunLengths:
    """The ways in which a long run may be made cheaper, or more informative."""

    fractions: Sequence[float] = (1.0,)
    """The possible averaging periods relative to the full one, in increasing order."""
    can_warm_start: bool = False
    """Whether a shortened run can begin at an earlier end state, with less spin-up."""
    is_stationary: bool = False
    """Whether shortened runs are known to have the same mean, without evidence from windows."""
    window_count: int = 1
    """The equal parts of a full-length run whose means can be returned."""

    def count_windows(self, fraction: float) -> int:
        """Return the windows of a run over `fraction` of the period, or 1 if too few are of use."""
        count = round(fraction * self.window_count)
        return count if fraction == 1 or count >= OPTIONS.min_window_count else 1


@dataclass(frozen=True)
class InverseProblem:
    """A twin experiment's true parameters are not part of it."""

    space: ParameterSpace
    target: Array
    """The expected outputs of a long run, with shape (output,)."""
    error_model: ErrorModel
    short_target: Array = field(default_factory=lambda: np.zeros((0, 0)))
    """The expected outputs of short runs, with shape (start state, output). It may be empty."""
    short_observation_indices: NDArray[np.intp] = field(
        default_factory=lambda: np.zeros(0, np.intp)
    )
    """The observation to which each short output belongs."""
    run_lengths: RunLengths = RunLengths()

    @property
    def noise(self) -> Covariance:
        """The covariance of the difference between a long run and the target."""
        return self.error_model.covariance

    @property
    def target_share(self) -> float:
        """The least fraction of that variance which does not average out over runs."""
        return min(_MAX_TARGET_SHARE, float(1 - self.error_model.max_run_shares.mean()))

    def compute_misfit(self, outputs: Array) -> Array:
        """Return the mean squared whitened residual of each row of long `outputs`."""
        with np.errstate(over="ignore"):
            squares = [np.sum(self.noise.whiten(row - self.target) ** 2) for row in outputs]
        return np.array(squares) / len(self.target)

    def compute_short_rms(self, values: Array) -> Array:
        """Return for each short output the root mean square of `values` over its observation."""
        indices = self.short_observation_indices
        squares = np.bincount(indices, np.nanmean(values**2, axis=0))
        return np.sqrt(squares / np.bincount(indices))[indices]

    def mask_unusable_forecasts(self, outputs: Array) -> Array:
        """Return short `outputs` (point, start state, output) with NaN for runs of fill values."""
        sizes, masked = self.compute_short_rms(self.short_target), outputs.copy()
        for index, target in enumerate(self.short_target[: outputs.shape[1]]):
            is_usable = find_usable_runs(outputs[:, index], target, np.where(sizes > 0, sizes, 1))
            masked[~is_usable, index] = np.nan
        return masked
