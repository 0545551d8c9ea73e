"""The campaign loop for a design, which runs a fixed set of points and fits nothing."""

import logging

import numpy as np

from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.loop import CampaignLoop
from sigmatune.driver.results import RoundResults
from sigmatune.driver.run_import import KnownRuns
from sigmatune.inference.designs import Design, DesignState
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.method import Proposal
from sigmatune.problem.objective import build_objective
from sigmatune.problem.registry import DesignSpec

logger = logging.getLogger(__name__)
_DESIGN_ROUND = 1
"""Keys the design's random numbers, so that it is the same however the budget divides it."""


class DesignLoop(CampaignLoop):
    """Its estimate is the run of lowest misfit or, without targets, the start values."""

    def __init__(self, campaign: Campaign, evaluator: Evaluator, spec: DesignSpec) -> None:
        experiment = evaluator.experiment
        random = experiment.create_random(_DESIGN_ROUND)
        self._design = spec.create(experiment.method, experiment.space, random)
        super().__init__(campaign, evaluator)

    def create_method(self) -> Design:
        return self._design

    def create_state(self, known_runs: KnownRuns | None) -> DesignState:
        state = self._design.create_state(self.experiment.space.start_values)
        if not known_runs:
            return state
        self._track_best_run(known_runs.points, self._compute_misfits(known_runs.outputs))
        return self._design.add_evaluations(state, known_runs.points, known_runs.outputs)

    @property
    def commit_interval_seconds(self) -> float:
        return 0

    def record_round(self, proposal: Proposal, results: RoundResults) -> None:
        misfits = self._compute_misfits(results.method_outputs[:, 0])
        if (index := self._track_best_run(proposal.points, misfits)) is not None:
            member = results.runs[index].member
            self.summary.best_member = member.name if member else None
        self.recorder.add_round(proposal, results, {"misfit": misfits})
        failure_count = sum(not run.output for run in results.runs)
        details = (self.summary.round_count, len(proposal.points), failure_count)
        logger.info("round %d: %d points of the design, of which %d failed", *details)

    def update_summary(self) -> None:
        summary, experiment = self.summary, self.experiment
        summary.estimate = summary.estimate or experiment.name_values(experiment.space.start_values)
        estimate = "the start values" if summary.misfit is None else "its run of lowest misfit"
        message = f"A design fits nothing: the estimate is {estimate}."
        diagnostics = [Diagnostic("not_fitted", message)]
        if count := self.calibrator.state.failure_count:
            message = f"{count} of the design's {len(self._design.points)} points failed."
            diagnostics.append(Diagnostic("failed_design_points", message, {"count": count}))
        self.recorder.set_diagnostics(diagnostics)

    def finish_campaign(self) -> str:
        return "completed" if self.calibrator.is_finished else "budget"

    def _compute_misfits(self, outputs: Array) -> Array:
        """Return the misfit of each row of `outputs`, or NaN if there is no target."""
        if not self.experiment.has_target:
            return np.full(len(outputs), np.nan)
        return build_objective(self.experiment, self.evaluator.target).compute_misfit(outputs)

    def _track_best_run(self, points: Array, misfits: Array) -> int | None:
        """Make the best of `points` the estimate and return its index, if it is the best so far."""
        summary = self.summary
        if not np.isfinite(misfits).any():
            return None
        index = int(np.nanargmin(misfits))
        if summary.misfit is not None and summary.misfit <= misfits[index]:
            return None
        summary.estimate = self.experiment.name_values(points[index])
        summary.misfit = summary.best_misfit = float(misfits[index])
        return index
