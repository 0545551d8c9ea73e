"""The interface of a method: a pure function of its saved state, which asks for runs and is told.

Every point that crosses this interface is in physical units.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.diagnostics import Diagnostic

type StopReason = Literal["", "converged", "stalled"]
_METHOD_STREAM = 1
"""Separates a round's random numbers from its members' seeds."""


@dataclass(frozen=True)
class Proposal:
    """The runs of one round."""

    configuration: str
    points: Array
    """With shape (point, parameter)."""
    start_index: int | None = None
    """The one start state to forecast from, counted cyclically. By default, every start state."""
    start_count: int | None = None
    """How many of the first start states to forecast from, if not all."""
    length_fraction: float = 1
    """The averaging period of a long run, relative to the experiment's. Below 1, a model that can
    be warm-started also has that fraction of its spin-up, from the best run's end state."""
    window_count: int = 1
    """Into how many equal time windows the outputs of a long run are divided."""
    cost_limits: Array | None = None
    """For each point, a cost above which its run may be stopped early."""
    is_truncatable: bool = False
    """Whether the method can proceed with as many of the first points as the budget allows."""
    max_deferred_count: int = 0
    """How many runs `tell` can do without, if they follow later through `add_late_runs`."""
    min_point_count: int = 0
    """The fewest points to which it may be truncated."""
    context: Any = None
    """Private to the method, which gets it back in `tell`."""


@dataclass(frozen=True)
class CalibrationResult:
    estimate: Array
    """With shape (parameter,)."""
    stop_reason: StopReason = ""
    covariance: Array | None = None
    """Of the posterior, never of the search, with shape (parameter, parameter)."""
    diagnostics: Sequence[Diagnostic] = ()
    draws: Array | None = None
    """From the posterior, with shape (draw, chain, parameter)."""
    misfit: float | None = None
    """Of the run at the estimate, under the noise as the method has estimated it."""


class NoUsableRunsError(Exception):
    """Too few members of a round gave a result."""


class Method[State](ABC):
    """`State` is a frozen dataclass of arrays, numbers, text and more such dataclasses.

    Each of its fields declares its stored `Key`.
    """

    state_version: ClassVar[int] = 1
    """Raise it when the stored keys change. A campaign with an older checkpoint is then continued
    from its stored runs, through `add_evaluations`."""

    @abstractmethod
    def create_state(self, start: Array) -> State:
        """Return the state before any run, given the initial point `start`."""

    def add_evaluations(self, state: State, points: Array, outputs: Array) -> State:
        """Return `state` with long runs that it did not ask for, if the method can use them.

        `points` has shape (run, parameter), and `outputs` has shape (run, output).
        """
        return state

    def add_late_runs(self, state: State, proposal: Proposal, outputs: Array) -> State:
        """Return `state` with the points of an earlier `proposal` that were deferred.

        `outputs` is as for `tell`, which is called next with the current round.
        """
        return state

    @abstractmethod
    def ask(self, state: State, random: np.random.Generator) -> Proposal:
        """Return the next round. It depends on `state` and `random` alone, so it can be redone."""

    @abstractmethod
    def tell(self, state: State, proposal: Proposal, outputs: Array) -> State:
        """Return the state after `proposal`'s runs.

        `outputs` has shape (point, start state or window, output), with NaN for failed runs.
        """

    def is_finished(self, state: State) -> bool:
        """Return whether the method needs no more runs. A sampler never finishes by itself."""
        return False


class Optimizer[State](Method[State]):
    @abstractmethod
    def get_result(self, state: State) -> CalibrationResult:
        """Return the estimate in `state`, with its uncertainty if that is known."""

    def add_shortened_runs(
        self, state: State, points: Array, outputs: Array, length_fraction: float
    ) -> State:
        """Do as `add_evaluations` does, for runs over `length_fraction` of the averaging period."""
        return state

    def add_short_round(self, state: State, points: Array, outputs: Array) -> State:
        """Return `state` with a short round that it did not ask for, if the method can use it.

        `outputs` has shape (point, start state, output).
        """
        return state

    def conclude(self, state: State, outputs: Array | None = None) -> CalibrationResult:
        """Return the final result of `state`, even if the method has not finished.

        `outputs` are those of a further long run at the estimate, if one was made.
        """
        return self.get_result(state)


def create_random(seed: int, round_number: int, *substream: int) -> np.random.Generator:
    """Return the generator for round `round_number` of the calibration with `seed`."""
    return np.random.default_rng([seed, _METHOD_STREAM, round_number, *substream])
