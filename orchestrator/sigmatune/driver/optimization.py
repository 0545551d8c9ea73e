"""The campaign loop for an optimizer, which seeks the best fit."""

import logging
from typing import Any

import numpy as np

from sigmatune._support.names import LONG
from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign, format_ensemble_name
from sigmatune.campaign.members import Member
from sigmatune.campaign.posterior import write_posterior
from sigmatune.campaign.run_store import read_imported_runs, read_runs
from sigmatune.driver.deferral import DeferredRuns, drop_deferred_runs, merge_batches
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.loop import COMMIT_INTERVAL_SECONDS, CampaignLoop
from sigmatune.driver.results import RoundResults, read_end_state
from sigmatune.driver.run_import import KnownRuns
from sigmatune.inference.method import NoUsableRunsError, Optimizer, Proposal
from sigmatune.model import InProcessModel
from sigmatune.problem.objective import build_problem
from sigmatune.problem.registry import OptimizerSpec
from sigmatune.problem.stored_runs import StoredRuns

logger = logging.getLogger(__name__)


class OptimizationLoop(CampaignLoop):
    def __init__(self, campaign: Campaign, evaluator: Evaluator, spec: OptimizerSpec) -> None:
        experiment = evaluator.experiment
        self._problem = build_problem(experiment, evaluator.target)
        self._optimizer = spec.create(experiment.method, self._problem, experiment.short)
        super().__init__(campaign, evaluator)
        self._deferred_runs = DeferredRuns(campaign, evaluator, self.summary)

    def create_method(self) -> Optimizer[Any]:
        return self._optimizer

    def create_state(self, known_runs: KnownRuns | None) -> Any:
        if not known_runs:
            return self._optimizer.create_state(self.experiment.space.start_values)
        state = self._optimizer.create_state(known_runs.estimate)
        for points, outputs in known_runs.short_rounds:
            state = self._optimizer.add_short_round(state, points, outputs)
        for shortened_runs in known_runs.shortened_runs:
            state = self._optimizer.add_shortened_runs(state, *shortened_runs)
        return self._optimizer.add_evaluations(state, known_runs.points, known_runs.outputs)

    @property
    def commit_interval_seconds(self) -> float:
        is_cheap = isinstance(self.experiment.adapter, InProcessModel)
        return COMMIT_INTERVAL_SECONDS if is_cheap else 0

    def evaluate_proposal(self, proposal: Proposal, ensemble_name: str) -> RoundResults:
        """Run `proposal` as the next round. A warm start is the best member's end state."""
        can_warm_start = self._problem.run_lengths.can_warm_start
        if can_warm_start and proposal.length_fraction < 1 and self.summary.best_member:
            member = Member(self.campaign.members_directory / self.summary.best_member)
            self.evaluator.warm_start = read_end_state(member)
        return super().evaluate_proposal(proposal, ensemble_name)

    def tell_round(self, proposal: Proposal, results: RoundResults) -> None:
        """Tell and record the runs of `proposal` that are done, with deferred ones that now are."""
        calibrator, deferred_runs = self.calibrator, self._deferred_runs
        late_batches, state = deferred_runs.collect_finished_runs(), calibrator.state
        for late_proposal, late_results in late_batches:
            state = self._optimizer.add_late_runs(state, late_proposal, late_results.method_outputs)
        done_proposal, done_results = drop_deferred_runs(proposal, results)
        previous_state, calibrator.state = calibrator.state, state
        try:
            calibrator.tell(done_results.method_outputs, done_proposal)
        except NoUsableRunsError:
            calibrator.state = previous_state  # the late runs are still deferred
            raise
        deferred_runs.update_records(proposal, results, late_batches)
        self.record_round(*merge_batches([(done_proposal, done_results), *late_batches]))

    def record_round(self, proposal: Proposal, results: RoundResults) -> None:
        self.update_summary()
        estimate = np.array([*self.summary.estimate.values()])
        misfits = np.full(len(results.by_row), np.nan)
        if proposal.configuration == LONG:
            misfits = self._problem.compute_misfit(results.method_outputs.mean(1))
            self._track_best_fit(proposal, misfits, results, estimate)
        round_numbers = np.array([self.summary.round_count + 1])
        columns = {"round": round_numbers, "estimate": estimate[None], "misfit": misfits}
        self.recorder.add_round(proposal, results, columns)
        self._log_round(proposal, results, misfits)

    def update_summary(self) -> None:
        result, previous_estimate = self.calibrator.result, self.summary.estimate
        self.recorder.set_posterior(result.estimate, result.covariance)
        self.recorder.set_diagnostics(result.diagnostics)
        if self.summary.estimate != previous_estimate:
            self.summary.misfit = None
        if result.misfit is not None:
            self.summary.misfit = result.misfit

    def finish_campaign(self) -> str:
        """Run the estimate and the start if that is needed and allowed, and store the posterior."""
        self.update_summary()
        needs_check = self.summary.misfit is None
        points = [self.calibrator.result.estimate] if needs_check else []
        if self.experiment.needs_default_run and not self._has_default_run():
            points.append(self.experiment.space.start_values)
        proposal = Proposal(LONG, np.array(points), is_truncatable=True)
        proposal, outputs = self.budget.truncate_proposal(proposal), None
        if len(proposal.points):
            ensemble_name = format_ensemble_name(self.summary.round_count + 1, "check")
            results = self.evaluate_proposal(proposal, ensemble_name)
            self.record_round(proposal, results)
            outputs = results.method_outputs[0, 0] if needs_check else None
        self._deferred_runs.cancel_remaining_runs()
        result = self.calibrator.conclude(outputs)
        if result.draws is not None:
            write_posterior(self.campaign, result.draws)
        return result.stop_reason or "budget"

    def _has_default_run(self) -> bool:
        """Commit the rounds so far, and return whether a full-length run is at the start."""
        self._commit_rounds()
        experiment, layouts = self.experiment, {LONG: self.evaluator.target.observations[LONG]}
        tables = (
            read(self.campaign, self.summary, layouts) for read in (read_imported_runs, read_runs)
        )
        runs = StoredRuns.from_tables(experiment.configurations[LONG], *tables)
        return bool(
            runs and runs.select_run(experiment.space.start_values, experiment.space).is_exact
        )

    def _track_best_fit(
        self, proposal: Proposal, misfits: Array, results: RoundResults, estimate: Array
    ) -> None:
        """Update the summary's misfit at `estimate` and its best member from one long round."""
        summary = self.summary
        for point, misfit, run in zip(proposal.points, misfits.tolist(), results.runs, strict=True):
            if not np.isfinite(misfit):
                continue
            if proposal.length_fraction == 1 and np.array_equal(point, estimate):
                summary.misfit = misfit
            if run.member and (summary.best_misfit is None or misfit < summary.best_misfit):
                summary.best_member, summary.best_misfit = run.member.name, misfit

    def _log_round(self, proposal: Proposal, results: RoundResults, misfits: Array) -> None:
        details = [f"{len(results.by_row)} {proposal.configuration}"]
        if proposal.length_fraction < 1:
            details[0] += f" over {proposal.length_fraction:.0%} of the period"
        if failure_count := sum(not run.output for run in results.runs):
            details.append(f"{failure_count} failed")
        if np.isfinite(misfits).any():
            details.append(f"lowest misfit {np.nanmin(misfits):.3g}")
        round_number = self.summary.round_count
        logger.info("round %d: %s -> %s", round_number, ", ".join(details), self.format_estimate())
