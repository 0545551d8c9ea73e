"""Counting finished rounds, and committing them to the campaign."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor
from copy import deepcopy
from typing import Any

import numpy as np

from sigmatune._support.names import LONG
from sigmatune._support.records import serialize_record
from sigmatune._support.types import Array
from sigmatune.campaign.array_files import Arrays
from sigmatune.campaign.checkpoints import Checkpoint, delete_old_checkpoints, write_checkpoint
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.retention import prune_members
from sigmatune.campaign.run_store import RunTable, encode_time_means, write_runs
from sigmatune.campaign.status import describe_member
from sigmatune.campaign.summary import read_summary, write_summary
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.results import RoundResults, RunResult
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.method import Proposal

_START_TOLERANCE = 1e-9
"""The relative round-off of a point that a method has converted to its own coordinates."""
MAX_LISTED_FAILURES = 50
MAX_CORRELATED_PARAMETERS = 100
"""Beyond this, the correlation matrix would make the summary slow to read."""


class Recorder:
    """Keeps `summary` current, and buffers rounds until `commit`. Pruning runs on `executor`."""

    def __init__(self, campaign: Campaign, evaluator: Evaluator, executor: Executor) -> None:
        self.summary = read_summary(campaign)
        self.commit_time = time.monotonic()
        self._campaign, self._evaluator, self._executor = campaign, evaluator, executor
        self._experiment = evaluator.experiment
        self._uncommitted: list[RunTable] = []

    def add_round(self, proposal: Proposal, results: RoundResults, method_columns: Arrays) -> None:
        """Count the round that ran `proposal`, and buffer its rows with `method_columns`."""
        summary, name = self.summary, proposal.configuration
        summary.round_count += 1
        if not results.by_row:
            self._uncommitted.append(RunTable(method_columns))
            return
        columns = self._build_run_columns(proposal, results)
        run_count, core_hours = len(results.by_row), float(columns["core_hours"].sum())
        configurations = self._experiment.configurations
        parts = configurations[name].runnable_parts
        for part in parts:
            summary.round_counts[part.name] = summary.round_counts.get(part.name, 0) + 1
            summary.run_counts[part.name] = summary.run_counts.get(part.name, 0) + run_count
            length = float(columns["length"].sum()) * (part.length / configurations[name].length)
            summary.model_time += length / configurations[LONG].length
        summary.core_hours += core_hours
        run_lengths = (
            configurations[name].length if results.run_length is None else results.run_length
        )
        full_length_count = run_count * float(np.mean(run_lengths)) / configurations[name].length
        summary.core_hours_per_run[name] = core_hours / full_length_count / len(parts)
        if results.by_row[0][0].member:
            columns |= self._record_attempts(results.runs)
            self._record_kept_members(columns, results)
        outputs = {} if results.stored_outputs is None else {name: results.stored_outputs}
        self._uncommitted.append(RunTable(columns | method_columns, outputs))

    def set_posterior(self, estimate: Array, covariance: Array | None) -> None:
        """Put `estimate`, and the uncertainty in `covariance`, in the summary."""
        summary = self.summary
        if (values := self._experiment.name_values(estimate)) != summary.estimate:
            summary.estimate, summary.tuned_member = values, None
        summary.sd = summary.correlation = None
        if covariance is not None:
            sd = np.sqrt(np.diag(covariance))
            summary.sd = self._experiment.name_values(sd)
            if len(sd) <= MAX_CORRELATED_PARAMETERS and sd.all():
                summary.correlation = (covariance / np.outer(sd, sd)).tolist()

    def set_diagnostics(self, diagnostics: Sequence[Diagnostic]) -> None:
        """Replace the summary's diagnostics with `diagnostics`."""
        self.summary.diagnostics = [serialize_record(diagnostic) for diagnostic in diagnostics]

    def commit(self, state: Any, state_version: int) -> None:
        """Write the buffered rounds, the method's `state` after them, and last the summary."""
        campaign, summary = self._campaign, self.summary
        if self._uncommitted:
            first_round = summary.round_count - len(self._uncommitted) + 1
            table = RunTable.concatenate(self._uncommitted)
            write_runs(campaign, first_round, table, self._evaluator.target.observations)
            write_checkpoint(campaign, first_round, Checkpoint.from_state(state, state_version))
            summary.run_files.append(first_round)
            self._uncommitted = []
        write_summary(campaign, summary)
        self.commit_time, committed = time.monotonic(), deepcopy(summary)
        self._executor.submit(delete_old_checkpoints, campaign, committed)
        if self._experiment.budget.keep == "best":
            self._executor.submit(prune_members, campaign, committed)

    def _build_run_columns(self, proposal: Proposal, results: RoundResults) -> Arrays:
        """Return the run store's columns for the runs of `proposal`."""
        start_indices, rows = self._evaluator.get_start_indices(proposal), results.by_row
        point_indices = np.arange(len(rows)) // len(start_indices)
        lengths = np.full(
            len(rows),
            self._experiment.configurations[proposal.configuration].length
            if results.run_length is None
            else results.run_length,
        )
        statuses = ["finished" if all(run.output for run in row) else "failed" for row in rows]
        if results.saved_lengths is not None:
            lengths *= 1 - results.saved_lengths
            for index in np.flatnonzero(results.saved_lengths):
                statuses[index] = "stopped"
        notes = (dict.fromkeys(run.note for run in row if run.note) for row in rows)
        return {
            "run_round": np.full(len(rows), self.summary.round_count),
            "point_index": point_indices,
            "start_index": np.array([*start_indices] * len(proposal.points)),
            "configuration": np.array([proposal.configuration] * len(rows)),
            "length": lengths,
            "status": np.array(statuses),
            "parameters": proposal.points[point_indices],
            "core_hours": np.array([sum(run.core_hours for run in row) for row in rows]),
            "time_means": np.array([_encode_time_means(row) for row in rows]),
            "note": np.array(["; ".join(note) for note in notes]),
        }

    def _record_kept_members(self, columns: Arrays, results: RoundResults) -> None:
        """Name in the summary the long members of `results` at the start and at the estimate."""
        if columns["configuration"][0] != LONG:
            return
        summary, start_values = self.summary, self._experiment.space.start_values
        are_full_length = columns["length"] >= self._experiment.configurations[LONG].length
        points = columns["parameters"]
        are_default = np.isclose(points, start_values, _START_TOLERANCE, 0).all(1)
        rows = zip(points, are_default, are_full_length, results.by_row, strict=True)
        for point, is_default, is_full_length, (run, *_) in rows:
            if not (run.output and run.member):
                continue
            if is_default and (is_full_length or not summary.default_member):
                summary.default_member = run.member.name
            if is_full_length and self._experiment.name_values(point) == summary.estimate:
                summary.tuned_member = run.member.name

    def _record_attempts(self, runs: Sequence[RunResult]) -> Arrays:
        """List the failed members among `runs` in the summary, and return the attempts' columns."""
        summary, attempts = self.summary, [*run.attempts for run in runs]
        failed = (run.member for run in runs if run.member and not run.output)
        described = [describe_member(self._campaign, member.read_status()) for member in failed]
        summary.failed_members = [*summary.failed_members, *described][-MAX_LISTED_FAILURES:]
        return {
            "attempt_round": np.full(len(attempts), summary.round_count),
            "began": np.array([attempt.start_time for attempt in attempts], float),
            "seconds": np.array([attempt.seconds for attempt in attempts], float),
            "ending": np.array([attempt.ending for attempt in attempts]),
        }


def _encode_time_means(row: Sequence[RunResult]) -> str:
    """Return the `time_means` of `row`, which has none if it is made of several runs."""
    output = row[0].output if len(row) == 1 else None
    return encode_time_means(output.observed if output else {})
