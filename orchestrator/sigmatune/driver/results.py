"""The results of runs, as the driver sees them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np

from sigmatune._support.atomic_io import read_json
from sigmatune._support.errors import CampaignError, InputError
from sigmatune._support.types import Array
from sigmatune.campaign.members import OBSERVATIONS_FILE, AttemptResult, Member
from sigmatune.model import Result
from sigmatune.observations.vectors import Observations, flatten_observations

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    output: Result | None
    """None if the run failed."""
    core_hours: float
    note: str = ""
    """The cause of a failure, or what was unusual about a success."""
    member: Member | None = None
    """None for a model that runs in the driver's process."""
    attempts: Sequence[AttemptResult] = ()
    is_deferred: bool = False
    """Whether it has no output because it is still queued."""

    def reject_output(self, cause: str) -> Self:
        """Return this run as failed because of `cause`, and record that with its member."""
        if not self.member:
            return replace(self, output=None, note=cause)
        self.member.reject_result(cause)
        attempts = self.member.read_status().results
        failed = replace(self, output=None, note=cause, attempts=attempts)
        logger.info("member %s has failed: %s", self.member.name, failed.format_error())
        return failed

    def format_error(self) -> str:
        """Return the cause of the failure, with the path and the end of the last attempt's log."""
        message = f"{self.note.rstrip('.')}."
        if ended := self.member.read_status().ended_attempts if self.member else []:
            attempt, result = ended[-1]
            message += f" See {attempt.find_log()}.{result.format_last_lines()}"
        return message


@dataclass(frozen=True)
class RoundResults:
    by_row: Sequence[Sequence[RunResult]]
    """For each row of the run store, its run, or the parts or members that make it up."""
    method_outputs: Array
    """What the method is told, with shape (point, start state or window, output), or NaN."""
    stored_outputs: Array | None = None
    """The observations to store, with shape (row, output), if there are any."""
    saved_lengths: Array | None = None
    """For each row, the fraction of its length that early rejection saved."""
    run_length: float | Array | None = None
    """The length of each run, if it may differ from its configuration's."""

    @classmethod
    def from_runs(
        cls, runs: Sequence[RunResult], method_outputs: Array, stored_outputs: Array | None = None
    ) -> Self:
        """Share `runs` equally, in order, among the points and start states of `method_outputs`."""
        row_count = method_outputs.shape[0] * method_outputs.shape[1]
        by_row = list(batched(runs, len(runs) // row_count, strict=True))
        return cls(by_row, method_outputs, stored_outputs)

    @property
    def runs(self) -> list[RunResult]:
        return [*row for row in self.by_row]


def extract_outputs(runs: list[RunResult], layout: Observations, window_count: int = 1) -> Array:
    """Return the outputs of `runs` matched to `layout`, with shape (run, window, output).

    A run that lacks some of the values is replaced in `runs` by a failed one.
    """
    output_count = sum(series.size for series in layout.values())
    outputs = np.full((len(runs), window_count, output_count), np.nan)
    for index, run in enumerate(runs):
        if not run.output:
            continue
        try:
            values = flatten_observations(run.output.observed, layout)
            if np.isnan(values).any():
                raise InputError("it lacks values that the target has")
            outputs[index] = values
        except InputError as error:
            runs[index] = run.reject_output(str(error))
    return outputs


def read_end_state(member: Member) -> Path | None:
    """Return the last state that the finished `member` kept, if it is still on disk."""
    if not (finished := member.read_status().finished_attempt):
        return None
    states = read_json(finished[0].path / OBSERVATIONS_FILE)["states"]
    return member.path / states[-1] if states else None


def require_outputs(runs: Sequence[RunResult], description: str) -> list[Result]:
    """Return the outputs of `runs`. If one failed, raise `CampaignError` with `description`."""
    for run in runs:
        if not run.output:
            raise CampaignError(f"{description} failed: {run.format_error()}")
    return [run.output for run in runs if run.output]


def build_round_error(ensemble_name: str, runs: Sequence[RunResult]) -> CampaignError:
    """Return the error for the round `ensemble_name`, of whose `runs` too few were usable."""
    failures = [run for run in runs if not run.output]
    if not failures:
        return CampaignError(f"Round {ensemble_name} gave nothing usable: no cost was finite.")
    return CampaignError(
        f"Round {ensemble_name} gave nothing usable: {len(failures)} of {len(runs)} members "
        f"failed. The first: {failures[0].format_error()}"
    )
