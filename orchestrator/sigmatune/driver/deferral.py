"""Long runs that a round left in the queue, and that join a later round when they finish."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from sigmatune._support.names import LONG
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.members import Member
from sigmatune.campaign.summary import DeferredRun, Summary
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.results import RoundResults
from sigmatune.execution.queue import MEMBER_JOB
from sigmatune.inference.method import Proposal

logger = logging.getLogger(__name__)
type Batch = tuple[Proposal, RoundResults]
"""Points of one length, and their results."""


@dataclass(frozen=True)
class DeferredRuns:
    """Maintains `summary.deferred_runs`, which is committed with the round that changes it."""

    campaign: Campaign
    evaluator: Evaluator
    summary: Summary

    def collect_finished_runs(self) -> list[Batch]:
        """Return one batch for each deferred run that is done, without removing its record."""
        by_ensemble: dict[str, dict[int, DeferredRun]] = defaultdict(dict)
        for run in self.summary.deferred_runs:
            ensemble_name, _, member_name = run["member"].partition("/")
            by_ensemble[ensemble_name][int(member_name)] = run
        model, batches = self.evaluator.experiment.configurations[LONG].model, []
        for ensemble_name, runs in by_ensemble.items():
            finished = self.evaluator.runner.collect_deferred_runs(ensemble_name, model, [*runs])
            for index, (length, result) in finished.items():
                proposal = _build_proposal(runs[index])
                batches.append((proposal, self.evaluator.match_results(proposal, [result], length)))
        return batches

    def update_records(
        self, proposal: Proposal, results: RoundResults, late_batches: list[Batch]
    ) -> None:
        """Add the deferred runs among the `results` of `proposal`, and drop `late_batches`."""
        summary = self.summary
        late_members = [run.member for _, late in late_batches for run in late.runs]
        late_names = {member.name for member in late_members if member}
        records = [run for run in summary.deferred_runs if run["member"] not in late_names]
        is_warm_started = proposal.length_fraction < 1 and self.evaluator.warm_start is not None
        for index, run in enumerate(results.runs):
            if run.is_deferred and run.member:
                logger.info("member %s is still queued, and joins a later round", run.member.name)
                record = DeferredRun(
                    member=run.member.name,
                    point=proposal.points[index].tolist(),
                    length_fraction=proposal.length_fraction,
                    window_count=proposal.window_count,
                    start_member=summary.best_member if is_warm_started else None,
                )
                records.append(record)
        summary.deferred_runs = records

    def cancel_remaining_runs(self) -> None:
        """Cancel the deferred runs at the end of the campaign, and charge what they have used."""
        if not self.summary.deferred_runs:
            return
        runner = self.evaluator.runner
        runner.stop_members()
        if queue := runner.queue:
            queue.cancel(lambda job: queue.has_kind(MEMBER_JOB, job))
        for run in self.summary.deferred_runs:
            member = Member(self.campaign.members_directory / run["member"])
            self.summary.core_hours += member.read_status().core_hours
        self.summary.deferred_runs = []


def drop_deferred_runs(proposal: Proposal, results: RoundResults) -> Batch:
    """Return `proposal` and its `results` without the runs that are still queued."""
    is_done = np.array([not run.is_deferred for run in results.runs])
    if is_done.all():
        return proposal, results
    assert results.stored_outputs is not None
    return replace(proposal, points=proposal.points[is_done]), replace(
        results,
        by_row=[row for row in results.by_row if not row[0].is_deferred],
        method_outputs=results.method_outputs[is_done],
        stored_outputs=results.stored_outputs[is_done],
    )


def merge_batches(batches: list[Batch]) -> Batch:
    """Return the long `batches` as one round for the run store, with their time-mean outputs."""
    if len(batches) == 1:
        return batches[0]
    proposals, all_results = zip(*batches, strict=True)
    lengths = [[results.run_length] * len(results.by_row) for results in all_results]
    results = RoundResults(
        [row for results in all_results for row in results.by_row],
        np.concatenate([results.method_outputs.mean(1, keepdims=True) for results in all_results]),
        np.concatenate([results.stored_outputs for results in all_results]),
        run_length=np.concatenate(lengths),
    )
    points = np.concatenate([proposal.points for proposal in proposals])
    return replace(proposals[0], points=points), results


def _build_proposal(run: DeferredRun) -> Proposal:
    """Return the proposal that consists of the deferred `run` alone."""
    return Proposal(
        LONG,
        np.array([run["point"]]),
        length_fraction=run["length_fraction"],
        window_count=run["window_count"],
    )
