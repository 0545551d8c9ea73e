"""Deciding whether `[budget]` allows a round."""

from dataclasses import dataclass, replace

from sigmatune._support.names import LONG
from sigmatune.campaign.summary import Summary
from sigmatune.driver.core_hours import CoreHourAccount
from sigmatune.driver.evaluator import Evaluator
from sigmatune.inference.method import Proposal
from sigmatune.model import ExternalModel
from sigmatune.problem.run_lengths import shorten_run

_COST_MARGIN = 1.1
"""A round's predicted cost is raised by this factor before it is compared with the budget."""


@dataclass
class BudgetTracker:
    """Compares the totals in `summary`, which the caller keeps current, with the budget."""

    evaluator: Evaluator
    summary: Summary
    is_exhausted: bool = False
    """Whether `budget.core_hours` ran out within a round."""

    def find_exceeded_limit(self, proposal: Proposal) -> str | None:
        """Return the key of `[budget]` that forbids `proposal`, or None if it is allowed."""
        experiment, summary = self.evaluator.experiment, self.summary
        budget, run_count = experiment.budget, self.evaluator.count_runs(proposal)
        if budget.rounds is not None and summary.round_count >= budget.rounds:
            return "rounds"
        if self.is_exhausted:
            return "core_hours"
        if not run_count:
            return None
        long_names = [part.name for part in experiment.configurations[LONG].runnable_parts]
        long_run_count = sum(summary.run_counts.get(name, 0) for name in long_names)
        long_run_count += len(summary.deferred_runs)
        if proposal.configuration == LONG and long_run_count + run_count > budget.long_runs:
            return "long_runs"
        if budget.core_hours is None:
            return None
        core_hours = _COST_MARGIN * run_count * self._estimate_core_hours(proposal)
        return (
            "core_hours" if self._get_spent_core_hours() + core_hours > budget.core_hours else None
        )

    def truncate_proposal(self, proposal: Proposal) -> Proposal:
        """Return as many of `proposal`'s points as the budget allows, if it may be truncated."""
        while proposal.is_truncatable and len(proposal.points) > proposal.min_point_count:
            if not self.find_exceeded_limit(proposal):
                break
            proposal = replace(proposal, points=proposal.points[:-1])
        return proposal

    def open_account(self, proposal: Proposal) -> CoreHourAccount | None:
        """Return the account for the round of `proposal`, or None if core-hours are unlimited."""
        if (limit := self.evaluator.experiment.budget.core_hours) is None:
            return None
        run_cost = self._estimate_core_hours(proposal)
        member_count = self.evaluator.experiment.likelihood.members
        return CoreHourAccount(limit, self._get_spent_core_hours, run_cost / member_count)

    def _get_spent_core_hours(self) -> float:
        """Return the core-hours of the recorded rounds, of driver jobs and of idle cores."""
        return self.summary.core_hours + self.evaluator.runner.meter.overhead_core_hours

    def _estimate_core_hours(self, proposal: Proposal) -> float:
        """Return the cost of one of `proposal`'s runs, which may be shortened."""
        configuration = self.evaluator.experiment.configurations[proposal.configuration]
        core_hours = self._estimate_full_length_core_hours(configuration.name)
        if proposal.length_fraction == 1:
            return core_hours
        run = shorten_run(configuration, configuration.build_run(), proposal.length_fraction)
        return core_hours * run.length / configuration.length

    def _estimate_full_length_core_hours(self, configuration_name: str) -> float:
        """Return the cost of one run: as last measured, else from the truth run or the adapter."""
        if configuration_name in self.summary.core_hours_per_run:
            return self.summary.core_hours_per_run[configuration_name]
        experiment, target = self.evaluator.experiment, self.evaluator.target
        configuration = experiment.configurations[configuration_name]
        relative_length = configuration.length / experiment.truth_configuration.length
        relative_length /= len(experiment.truth_configuration.runnable_parts)
        core_hours, model = target.truth_core_hours * relative_length, configuration.model
        if not core_hours and isinstance(model, ExternalModel):
            ranks = model.rank_counts(1)[0]
            core_count = ranks * model.threads
            core_hours = core_count * (model.seconds(configuration.build_run(), ranks) or 0) / 3600
        return core_hours * experiment.likelihood.members
