"""A campaign's main loop: ask the method, run what is missing, tell it, commit."""

import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sigmatune._support.errors import SigmatuneError
from sigmatune.campaign.checkpoints import read_checkpoint
from sigmatune.campaign.directory import Campaign, format_ensemble_name
from sigmatune.driver.budget import BudgetTracker
from sigmatune.driver.core_hours import BudgetExhaustedError
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.recorder import Recorder
from sigmatune.driver.results import RoundResults, build_round_error
from sigmatune.driver.run_import import KnownRuns, read_known_runs
from sigmatune.inference.method import Method, NoUsableRunsError, Proposal
from sigmatune.problem.calibrator import Calibrator
from sigmatune.problem.held_out import select_fitted_target

COMMIT_INTERVAL_SECONDS = 3
"""Where rounds are many and brief. The rounds that a crash loses are replayed."""
_MAX_LOGGED_PARAMETERS = 6


class CampaignLoop(ABC):
    """Continues `campaign` from its last commit. A subclass adapts it to a family of methods."""

    def __init__(self, campaign: Campaign, evaluator: Evaluator) -> None:
        self.campaign, self.evaluator, self.experiment = campaign, evaluator, evaluator.experiment
        cleanup_executor = evaluator.runner.enter_context(ThreadPoolExecutor(1))
        self.recorder = Recorder(campaign, evaluator, cleanup_executor)
        self.summary = self.recorder.summary
        self.budget = BudgetTracker(evaluator, self.summary)
        self.calibrator = self._create_calibrator()

    @abstractmethod
    def create_method(self) -> Method[Any]:
        """Return the experiment's method."""

    @abstractmethod
    def create_state(self, known_runs: KnownRuns | None) -> Any:
        """Return the method's first state, given the `known_runs` that it did not ask for."""

    @abstractmethod
    def record_round(self, proposal: Proposal, results: RoundResults) -> None:
        """Give the recorder the round that ran `proposal`, after the method has been told."""

    @abstractmethod
    def update_summary(self) -> None:
        """Bring the summary's estimate and diagnostics up to date."""

    @abstractmethod
    def finish_campaign(self) -> str:
        """Complete the summary after the last round, and return the stop reason."""

    @property
    @abstractmethod
    def commit_interval_seconds(self) -> float: ...

    @property
    def has_enough_steps(self) -> bool:
        """Whether a method that never finishes by itself has done what was asked."""
        return False

    def evaluate_proposal(self, proposal: Proposal, ensemble_name: str) -> RoundResults:
        """Run `proposal` as the next round."""
        self.evaluator.runner.account = self.budget.open_account(proposal)
        return self.evaluator.evaluate(proposal, self.summary.round_count + 1, ensemble_name)

    def tell_round(self, proposal: Proposal, results: RoundResults) -> None:
        """Tell the method the `results` of `proposal`, and record the round."""
        self.calibrator.tell(results.method_outputs, proposal)
        self.record_round(proposal, results)

    def run_rounds(self) -> None:
        """Run rounds until the method finishes or the budget is exhausted."""
        summary = self.summary
        try:
            try:
                exceeded_limit = self._run_affordable_rounds()
                summary.stop_reason = self.finish_campaign()
            except BudgetExhaustedError:
                self.evaluator.runner.stop_members()
                self.budget.is_exhausted, exceeded_limit = True, "core_hours"
                summary.stop_reason = self.finish_campaign()
            summary.final_state = "finished"
            if summary.stop_reason == "budget":
                command = f"resume --set budget.{exceeded_limit or 'steps'}=N"
                summary.message = f"its budget is exhausted; to continue, raise it with `{command}`"
        except SigmatuneError:  # these are raised between rounds, where the state is consistent
            self._commit_rounds()
            raise
        self._commit_rounds()

    def format_estimate(self) -> str:
        """Return the first few parameters of the estimate, for the log."""
        values = [*self.summary.estimate.items()][:_MAX_LOGGED_PARAMETERS]
        return ", ".join(f"{name} {value:.5g}" for name, value in values)

    def _create_calibrator(self) -> Calibrator:
        """Restore the checkpoint or, if there is no usable one, start from the stored runs."""
        method, checkpoint = self.create_method(), read_checkpoint(self.campaign, self.summary)
        if checkpoint and checkpoint.state_version == method.state_version:
            state = checkpoint.restore_state(self.create_state(None))
        else:
            target = select_fitted_target(self.experiment, self.evaluator.target)
            known_runs = read_known_runs(self.campaign, self.summary, self.experiment, target)
            state = self.create_state(known_runs)
        return Calibrator(method, state, self.experiment.create_random, self.summary.round_count)

    def _run_affordable_rounds(self) -> str | None:
        """Run rounds until the method ends, or return the key of `[budget]` that forbids one."""
        for requested in self.calibrator:
            if self.has_enough_steps:
                break
            proposal = self.budget.truncate_proposal(requested)
            if exceeded_limit := self.budget.find_exceeded_limit(proposal):
                return exceeded_limit
            self._run_round(proposal)
        return None

    def _run_round(self, proposal: Proposal) -> None:
        ensemble_name = format_ensemble_name(self.summary.round_count + 1)
        results = self.evaluate_proposal(proposal, ensemble_name)
        try:
            self.tell_round(proposal, results)
        except NoUsableRunsError:
            raise build_round_error(ensemble_name, results.runs) from None
        if time.monotonic() - self.recorder.commit_time >= self.commit_interval_seconds:
            self._commit_rounds()

    def _commit_rounds(self) -> None:
        self.update_summary()
        self.recorder.commit(self.calibrator.state, self.calibrator.method.state_version)
