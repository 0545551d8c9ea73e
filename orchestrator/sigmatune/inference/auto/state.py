"""What `auto` stores between rounds. Parameter values are physical."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.method import StopReason
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class LongRuns:
    """Every long run so far."""

    values: Annotated[Array, Key("values")]
    """(run, parameter): of the runs that gave usable outputs."""
    outputs: Annotated[Array, Key("outputs")]
    """(run, output)"""
    length_fractions: Annotated[Array, Key("length_fractions")]
    """(run,): the averaging period, relative to that of a full-length run."""
    transients: Annotated[Array, Key("transients")]
    """(run,): the omitted fraction of the spin-up times the distance from the start, squared."""
    failed_values: Annotated[Array, Key("failed_values")]
    """(run, parameter)"""
    failed_estimates: Annotated[Array, Key("failed_estimates")]
    """(run, parameter): those of `failed_values` that were the estimate at the time."""
    windows: Annotated[Array, Key("windows")]
    """(window, output): the time windows of the best few runs, best first."""
    window_counts: Annotated[Array, Key("window_counts")]
    """How many of `windows` each of those runs has."""

    @classmethod
    def create_empty(cls, parameter_count: int) -> Self:
        """Return the record of no runs."""
        values, scalars = np.zeros((0, parameter_count)), np.zeros(0)
        outputs = np.zeros((0, 0))
        return cls(values, outputs, scalars, scalars, values, values, outputs, scalars)

    @property
    def window_series(self) -> list[Array]:
        """The rows of `windows` of each run."""
        return np.split(self.windows, np.cumsum(self.window_counts, dtype=int))[:-1]

    def replace_windows(self, series: Sequence[Array]) -> Self:
        """Return the record with the time windows `series`, each (window, output)."""
        windows = np.vstack([self.outputs[:0], *series])
        return replace(self, windows=windows, window_counts=np.array([*map(len, series)], float))

    def append(
        self, values: Array, outputs: Array, length_fraction: float, transients: Array
    ) -> Self:
        """Return the record with runs at `values` that gave `outputs`, usable or not."""
        return replace(
            self,
            values=np.vstack([self.values, values]),
            outputs=np.vstack([self.outputs.reshape(-1, outputs.shape[1]), outputs]),
            length_fractions=np.append(self.length_fractions, [length_fraction] * len(values)),
            transients=np.append(self.transients, transients),
        )

    def mark_failed(self, is_failed: NDArray[np.bool_]) -> Self:
        """Return the record with the runs where `is_failed` moved to `failed_values`."""
        if not is_failed.any():
            return self
        failed_values = np.vstack([self.failed_values, self.values[is_failed]])
        return replace(self.select(~is_failed), failed_values=failed_values)

    def select(self, is_kept: NDArray[np.bool_]) -> Self:
        """Return the record with only those usable runs where `is_kept`."""
        return replace(
            self,
            values=self.values[is_kept],
            outputs=self.outputs[is_kept],
            length_fractions=self.length_fractions[is_kept],
            transients=self.transients[is_kept],
        )

    def find_full_length_run(self, values: Array) -> int | None:
        """Return the index of the latest full-length run at exactly `values`, if there is one."""
        matches = np.flatnonzero((self.values == values).all(1) & (self.length_fractions == 1))
        return int(matches[-1]) if len(matches) else None


@dataclass(frozen=True)
class ShortEstimate:
    """The result of the short runs, as a Gaussian in each parameter's linear or log scale."""

    values: Annotated[Array, Key("values")]
    precision_sqrt: Annotated[Array, Key("precision_sqrt")]
    """(direction, parameter), per initial search width. No rows if short runs identify nothing."""
    is_exact: Annotated[bool, Key("exact")] = False
    """Whether the model matches the short targets to numerical precision."""
    start_count: Annotated[int, Key("start_count")] = 0
    """The number of start states that were fitted."""

    @property
    def is_conclusive(self) -> bool:
        """Whether the fit is exact and identifies every parameter."""
        return self.is_exact and len(self.precision_sqrt) == len(self.values)


@dataclass(frozen=True)
class LongState:
    """The search on long runs."""

    runs: Annotated[LongRuns, Key("runs")]
    short: Annotated[ShortEstimate, Key("short")]
    estimate: Annotated[Array, Key("estimate")]
    batch: Annotated[Array, Key("batch")]
    """(member, parameter): the next round. Empty if it is the initial design."""
    log_hyperparameters: Annotated[Array, Key("log_hyperparameters")]
    """Of the emulator's kernel. Empty before the first fit."""
    harmonic_count: Annotated[int, Key("harmonic_count")] = OPTIONS.harmonic_count
    """Of the kernel. It is raised once, if a kink may have passed for noise."""
    length_fraction: Annotated[float, Key("length_fraction")] = 1.0
    """Of the next round."""
    min_length_fraction: Annotated[float, Key("min_length_fraction")] = 0.0
    """1 once the search is near the answer, or shortened runs have all failed or are biased."""
    round_count: Annotated[int, Key("round_count")] = 0
    settled_round_count: Annotated[int, Key("settled_round_count")] = 0
    """Consecutive rounds after which no resolved gain was in sight."""
    failed_round_count: Annotated[int, Key("failed_round_count")] = 0
    """Consecutive rounds without a usable run."""
    do_failures_recur: Annotated[bool, Key("failures_recur")] = False
    """Whether a failed run has failed again, in a round in which others succeeded."""
    stalled_run_count: Annotated[int, Key("stalled_run_count")] = 0
    """Runs since the last resolved gain."""
    exploration_run_count: Annotated[int, Key("exploration_run_count")] = 0
    probe_run_count: Annotated[int, Key("probe_run_count")] = 0
    """Runs along the valley of a stuck fit. They do not replace a round of exploration."""
    rival_run_count: Annotated[int, Key("rival_run_count")] = 0
    """Runs that tested another minimum of the emulator."""
    is_refining: Annotated[bool, Key("refining")] = False
    """Whether the search has converged, and the next round would only narrow the error bars."""
    stop_reason: Annotated[StopReason, Key("stop_reason")] = ""


@dataclass(frozen=True)
class ShortState:
    """The search on short runs. Its points are in the initial search coordinates."""

    origin: Annotated[Array, Key("origin")]
    mean: Annotated[Array, Key("mean")]
    """The center of the next ensemble."""
    best: Annotated[Array, Key("best")]
    """The center of the last ensemble that was accepted."""
    jacobian: Annotated[Array, Key("jacobian")]
    """(parameter, start state, output), at `best`."""
    residual: Annotated[Array, Key("residual")]
    """(start state, output): the target minus the outputs at `best`. NaN where all runs failed."""
    estimate: Annotated[ShortEstimate, Key("estimate")]
    best_cost: Annotated[float, Key("best_cost")] = np.inf
    """The mean logarithm of the observations' squared residuals at `best`."""
    distance: Annotated[float, Key("distance")] = 0.0
    """The length of the undamped step from `best`."""
    radius: Annotated[float, Key("radius")] = OPTIONS.initial_short_radius
    spread: Annotated[float, Key("spread")] = OPTIONS.short_spread[1]
    """The standard deviation of the next ensemble."""
    start_count: Annotated[int, Key("start_count")] = 1
    """The number of start states from which the next ensemble is run."""
    round_count: Annotated[int, Key("round_count")] = 0
    difference_count: Annotated[int, Key("difference_count")] = 0
    """The sum of the ranks of the ensembles that `jacobian` is made of."""
    is_finished: Annotated[bool, Key("finished")] = False


@dataclass(frozen=True)
class AutoState:
    short: Annotated[ShortState, Key("short")]
    long: Annotated[LongState, Key("long")]
