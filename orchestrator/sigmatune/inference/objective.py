"""The objective and its error model, which `docs/methods.md` derives.

    cost(parameters) = r' C^-1 r + prior(parameters),    r = model mean - target
    C = (observation error + model discrepancy + one run's internal variability) / weight

A stated `noise` is the sum of the first and the last. Otherwise both are estimated from time
windows. Only a run's internal variability averages out over runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.inference.covariance import Covariance
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class ObservationErrors:
    """What is known about the errors of one observation. Arrays have one element per value."""

    label: str
    noise: Array | None
    """The stated standard deviation of a run minus the target. None if it is to be estimated."""
    model_error: Array
    """The standard deviation of the model discrepancy."""
    weights: Array
    """The observation's weight times each value's area relative to the mean area."""
    target_windows: Array | None = None
    """(window, value): consecutive time means of the target, from which to estimate the noise."""
    target_length: float = 1
    """The period that `target_windows` span, relative to a full-length run's averaging period."""
    grid_mask: NDArray[np.bool_] | None = None
    """Which points of the flattened grid have a value. None if all do."""

    @property
    def max_run_share(self) -> float:
        """The largest fraction of the noise variance that may be attributed to a run."""
        if self.noise is not None:
            return OPTIONS.max_stated_run_share
        return self.target_length / (1 + self.target_length)


@dataclass(frozen=True)
class ErrorModel:
    """The three covariances of all observations."""

    observations: Sequence[ObservationErrors]
    has_common_windows: bool = False
    """Whether all noise is estimated from the same windows, which then correlate observations."""

    @cached_property
    def slices(self) -> list[slice]:
        """The outputs of each observation."""
        ends = np.cumsum([len(errors.weights) for errors in self.observations])
        return [
            slice(end - len(errors.weights), end)
            for errors, end in zip(self.observations, ends, strict=True)
        ]

    @cached_property
    def weights(self) -> Array:
        """(output,)"""
        return np.concatenate([errors.weights for errors in self.observations])

    @cached_property
    def covariance(self) -> Covariance:
        """C, with the internal variability that the target's windows alone show."""
        return self.build_covariance(())

    @cached_property
    def max_run_shares(self) -> Array:
        """(output,): the most of the unweighted C that may be a run's, and so average out."""
        shares = [
            np.full(len(errors.weights), errors.max_run_share) for errors in self.observations
        ]
        discrepancy_shares = self._model_error**2 / (self.covariance.sd**2 * self.weights)
        return np.concatenate(shares) * np.maximum(1 - discrepancy_shares, 0)

    @property
    def estimates_noise(self) -> bool:
        """Whether any observation has no stated noise."""
        return any(errors.noise is None for errors in self.observations)

    def build_covariance(self, member_windows: Sequence[Array]) -> Covariance:
        """Return C, pooling the target's windows with `member_windows`, each (window, output)."""
        groups = [
            ([errors], part) for errors, part in zip(self.observations, self.slices, strict=True)
        ]
        if self.has_common_windows:
            groups = [(list(self.observations), slice(None))]
        member_windows = [*filter(self._has_all_windows, member_windows)]
        blocks = [
            _build_noise(group, [series[:, part] for series in member_windows])
            for group, part in groups
        ]
        covariance = Covariance.build_block_diagonal(blocks).add_independent(self._model_error)
        return covariance.scale_variance(1 / self.weights)

    def _has_all_windows(self, windows: Array) -> bool:
        """Return whether no observation of estimated noise repeats one mean in all `windows`."""
        pairs = zip(self.observations, self.slices, strict=True)
        return all(np.ptp(windows[:, part], 0).any() for item, part in pairs if item.noise is None)

    @cached_property
    def _model_error(self) -> Array:
        return np.concatenate([errors.model_error for errors in self.observations])


def _build_noise(group: Sequence[ObservationErrors], member_windows: Sequence[Array]) -> Covariance:
    """Return the covariance of a run minus the target for `group`: as stated, or from windows."""
    if (noise := group[0].noise) is not None:
        return Covariance.from_sd(noise)
    windows = np.hstack([np.asarray(errors.target_windows) for errors in group])
    pooled = [series for series in member_windows if _has_similar_variability(series, windows)]
    covariance = Covariance.from_windows(windows)
    if pooled:
        # A coarser model lacks the target's small scales. Pooling would take their variance for
        # nearly zero, and the residual there, which no parameter changes, would swamp the rest.
        candidate = Covariance.from_windows(windows, pooled)
        residual = pooled[0].mean(0) - windows.mean(0)
        before, after = (np.sum(each.whiten(residual) ** 2) for each in (covariance, candidate))
        if after <= OPTIONS.max_pooled_misfit_ratio * before:
            covariance = candidate
    return covariance.scale_variance(1 + group[0].target_length)


def _has_similar_variability(member_windows: Array, target_windows: Array) -> bool:
    """Return whether `member_windows` vary as much as `target_windows`, in the median output.

    At other parameter values, or in a model without weather, they say little about the target.
    """
    variances = target_windows.var(0)
    if not (is_variable := variances > 0).any():
        return False
    ratio = np.median(member_windows.var(0)[is_variable] / variances[is_variable])
    return bool(1 / OPTIONS.max_pooled_variance_ratio < ratio < OPTIONS.max_pooled_variance_ratio)
