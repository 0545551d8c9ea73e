"""The `auto` schedule as a method: short rounds if there are short targets, then long rounds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from sigmatune._support.names import LONG, SHORT
from sigmatune._support.types import Array
from sigmatune.inference.auto.conclusion import conclude_search
from sigmatune.inference.auto.long_search import LongSearch
from sigmatune.inference.auto.short_search import ShortSearch
from sigmatune.inference.auto.state import AutoState, LongRuns, LongState, ShortState
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.kalman.update import EnsembleDesign
from sigmatune.inference.method import CalibrationResult, Optimizer, Proposal


@dataclass(frozen=True)
class AutoSchedule(Optimizer[AutoState]):
    """Finds the best fit and its posterior in as few long runs as it can."""

    state_version: ClassVar[int] = 6

    problem: InverseProblem
    design: EnsembleDesign
    """Of the short rounds."""
    member_count: int | None = None
    """The runs in a long round, or None for the fewest runs in all."""

    def create_state(self, start: Array) -> AutoState:
        """Return the state before any run, at the physical values `start`."""
        return self._restart_long_search(
            self._short.create_state(start), LongRuns.create_empty(len(start))
        )

    def add_evaluations(self, state: AutoState, points: Array, outputs: Array) -> AutoState:
        """Return `state` with full-length runs at `points` that gave `outputs` (run, output)."""
        return self.add_shortened_runs(state, points, outputs, 1)

    def add_shortened_runs(
        self, state: AutoState, points: Array, outputs: Array, length_fraction: float
    ) -> AutoState:
        """Return `state` with runs at `points` over `length_fraction` of the averaging period."""
        if not len(points):
            return state
        runs = self._long.add_runs(
            state.long.runs, points, outputs[:, None], length_fraction, is_imported=True
        )
        return self._restart_long_search(state.short, runs)

    def add_short_round(self, state: AutoState, points: Array, outputs: Array) -> AutoState:
        """Return `state` after the ensemble at `points`, with `outputs` as for `tell`."""
        return self._restart_long_search(
            self._short.tell(state.short, points, outputs), state.long.runs
        )

    def ask(self, state: AutoState, random: np.random.Generator) -> Proposal:
        """Return the next short ensemble or, once that fit has finished, the next long round."""
        if not state.short.is_finished:
            values = self._short.propose_values(state.short, random)
            return Proposal(SHORT, values, start_count=state.short.start_count)
        long, lengths = state.long, self.problem.run_lengths
        values = self._long.propose_values(long, random)
        return Proposal(
            LONG,
            values,
            length_fraction=long.length_fraction,
            window_count=lengths.count_windows(long.length_fraction),
            is_truncatable=not len(long.batch),  # the initial design, down to a linear model
            min_point_count=values.shape[1] + 1,
            max_deferred_count=(len(values) - 1) // 2,
            context=int(random.integers(np.iinfo(np.int32).max)),
        )

    def tell(self, state: AutoState, proposal: Proposal, outputs: Array) -> AutoState:
        """Return `state` after `proposal` gave `outputs` (point, start state or window, output)."""
        if proposal.configuration == SHORT:
            return self.add_short_round(state, proposal.points, outputs)
        random = np.random.default_rng(proposal.context)
        return replace(state, long=self._long.tell(state.long, proposal.points, outputs, random))

    def add_late_runs(self, state: AutoState, proposal: Proposal, outputs: Array) -> AutoState:
        """Return `state` with the long runs of `proposal` and their `outputs`, not replanned."""
        runs = self._long.add_runs(
            state.long.runs, proposal.points, outputs, proposal.length_fraction
        )
        return replace(state, long=replace(state.long, runs=runs))

    def is_finished(self, state: AutoState) -> bool:
        """Return whether the search has converged or stalled."""
        return bool(state.long.stop_reason)

    def get_result(self, state: AutoState) -> CalibrationResult:
        """Return the estimate, with the posterior and the verdict if the search has finished."""
        return (
            self.conclude(state)
            if self.is_finished(state)
            else CalibrationResult(state.long.estimate)
        )

    def conclude(self, state: AutoState, outputs: Array | None = None) -> CalibrationResult:
        """Return the posterior and verdict, given any `outputs` of a run at the estimate."""
        long = state.long
        if outputs is not None:
            long = replace(
                long, runs=self._long.add_runs(long.runs, long.estimate[None], outputs[None, None])
            )
        return conclude_search(self.problem, long)

    @cached_property
    def _short(self) -> ShortSearch:
        return ShortSearch(self.problem, self.design)

    @cached_property
    def _long(self) -> LongSearch:
        return LongSearch(self.problem, self.member_count)

    def _restart_long_search(self, short: ShortState, runs: LongRuns) -> AutoState:
        """Return the state whose long search begins at the estimate of `short`, with `runs`."""
        estimate = short.estimate.values
        if not short.is_finished:
            return AutoState(
                short, LongState(runs, short.estimate, estimate, estimate[None], np.zeros(0))
            )
        return AutoState(short, self._long.create_state(short.estimate, runs))
