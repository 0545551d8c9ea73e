"""The campaign loop for a sampler, whose result is its draws."""

import logging
import time
from typing import Any

import numpy as np

from sigmatune._support.durations import format_clock_time
from sigmatune._support.names import LONG
from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import read_runs
from sigmatune.driver.likelihoods import Likelihood
from sigmatune.driver.loop import COMMIT_INTERVAL_SECONDS, CampaignLoop
from sigmatune.driver.results import RoundResults, build_round_error
from sigmatune.driver.run_import import KnownRuns, get_imported_posterior
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.mcmc.convergence import ChainConvergence, discard_warm_up
from sigmatune.inference.mcmc.sampler import Density, Sampler
from sigmatune.inference.method import Proposal
from sigmatune.problem.registry import SamplerSpec

logger = logging.getLogger(__name__)
_DIAGNOSIS_GROWTH = 1.25
"""The factor by which the chains grow before their convergence is diagnosed again."""
_COMMIT_INTERVAL_FRACTION = 0.01
"""Of the time so far, so that the number of run files grows as its logarithm."""
_MAX_FAILED_ROUNDS = 10
"""In a row, after which a program that always fails counts as broken, not as badly tuned."""


class SamplingLoop(CampaignLoop):
    def __init__(self, campaign: Campaign, likelihood: Likelihood, spec: SamplerSpec) -> None:
        self._likelihood, self._spec = likelihood, spec
        super().__init__(campaign, likelihood)
        stored = read_runs(campaign, self.summary).columns
        self._draws: list[Array] = [stored["draws"]] if "draws" in stored else []
        self._lowest_cost = stored["cost"].min() if "cost" in stored else np.inf
        self._statistics = self.summary.sampling or {"steps": 0, "stopped_early": 0.0}
        self.summary.sampling = self._statistics
        self._start_time, self._first_step = time.monotonic(), self._statistics["steps"]
        self._diagnosed_step_count = self._failed_round_count = 0
        self._is_converged = False

    def create_method(self) -> Sampler[Any]:
        space, likelihood = self.experiment.space, self._likelihood
        self._start, imported_sqrt = get_imported_posterior(self.summary, space)
        covariance_sqrt = self._spec.get_initial_covariance_sqrt(space.constrained_scales)
        if imported_sqrt is not None and self._spec.has_chains:
            covariance_sqrt = imported_sqrt
        self._density = Density(
            space.compute_prior_cost,
            covariance_sqrt,
            likelihood.output_kind,
            likelihood.target_share,
        )
        self._sampler = self._spec.create(self.experiment.method, self._density)
        return self._sampler

    def create_state(self, known_runs: KnownRuns | None) -> Any:
        state = self._sampler.create_state(self._start)
        if (
            not known_runs
            or (outputs := self._likelihood.convert_means(known_runs.outputs)) is None
        ):
            return state
        return self._sampler.add_evaluations(state, known_runs.points, outputs)

    @property
    def commit_interval_seconds(self) -> float:
        elapsed_seconds = time.monotonic() - self._start_time
        return max(COMMIT_INTERVAL_SECONDS, _COMMIT_INTERVAL_FRACTION * elapsed_seconds)

    @property
    def has_enough_steps(self) -> bool:
        return self._statistics["steps"] >= self.experiment.budget.steps

    def evaluate_proposal(self, proposal: Proposal, ensemble_name: str) -> RoundResults:
        if not len(proposal.points):
            self.evaluator.runner.poll()
            return RoundResults([], np.zeros((0, 1, 1)))
        results = super().evaluate_proposal(proposal, ensemble_name)
        has_failed = all(run.member and not run.output for run in results.runs)
        self._failed_round_count = self._failed_round_count + 1 if has_failed else 0
        if self._failed_round_count >= _MAX_FAILED_ROUNDS:
            raise build_round_error(ensemble_name, results.runs)
        return results

    def record_round(self, proposal: Proposal, results: RoundResults) -> None:
        draws, outputs = self._sampler.get_draws(self.calibrator.state), results.method_outputs
        self._draws.append(draws)
        self._statistics["steps"] += len(draws)
        if results.saved_lengths is not None:
            self._statistics["stopped_early"] += float(results.saved_lengths.sum())
        costs = self._density.compute_costs(outputs[:, 0])
        columns = {"cost": costs, "draws": draws}
        if results.stored_outputs is not None:
            columns["misfit"] = np.where(costs < np.inf, costs / outputs.shape[2], np.nan)
        elif self._likelihood.output_kind == "residuals":
            lowest_cost = costs.min(initial=np.inf)
            if lowest_cost < self._lowest_cost:
                self._lowest_cost, columns["best_residuals"] = lowest_cost, outputs[costs.argmin()]
        self.recorder.add_round(proposal, results, columns)

    def update_summary(self) -> None:
        if not self._statistics["steps"]:
            self.recorder.set_posterior(self._start, None)
        elif self._statistics["steps"] > self._diagnosed_step_count * _DIAGNOSIS_GROWTH:
            self._diagnose_draws()

    def finish_campaign(self) -> str:
        if self._statistics["steps"] > self._diagnosed_step_count:
            self._diagnose_draws()
        return "converged" if self._is_converged and self.has_enough_steps else "budget"

    def _diagnose_draws(self) -> None:
        """Update the summary's estimate and diagnostics from all draws so far."""
        draws = np.concatenate(self._draws)
        self._draws, self._diagnosed_step_count = [draws], self._statistics["steps"]
        summarize = self._summarize_chains if self._spec.has_chains else self._summarize_path
        convergence = summarize(draws)
        estimate = np.array([*self.summary.estimate.values()])
        diagnostics = [*self._likelihood.diagnose(estimate), convergence]
        if saved_run_count := self._statistics["stopped_early"]:
            fraction = saved_run_count / self.summary.run_counts[LONG]
            message = f"Early rejection saved {fraction:.0%} of the model time."
            diagnostics.append(Diagnostic("early_rejection", message, {"saved_fraction": fraction}))
        self.recorder.set_diagnostics(diagnostics)
        self._log_progress()

    def _summarize_chains(self, draws: Array) -> Diagnostic:
        """Set the posterior from Markov chains `draws`, and return whether they have converged."""
        names, kept_draws = self.experiment.space.names, discard_warm_up(draws)
        convergence = ChainConvergence.from_draws(kept_draws)
        pooled, self._is_converged = kept_draws.reshape(-1, len(names)), convergence.is_converged
        covariance = np.atleast_2d(np.cov(pooled.T)) if self._is_converged else None
        self.recorder.set_posterior(pooled.mean(0), covariance)
        self._statistics["acceptance"] = convergence.acceptance
        for key, values in (("r_hat", convergence.r_hat), ("ess", convergence.ess)):
            named_values = self.experiment.name_values(values).items()
            self._statistics[key] = {name: x for name, x in named_values if np.isfinite(x)}
        return convergence.diagnose(names)

    def _summarize_path(self, draws: Array) -> Diagnostic:
        """Set the estimate to the last of `draws`, and return the spread between forecasts."""
        self.recorder.set_posterior(draws[-1, 0], None)
        sd = self._sampler.get_parameter_spread(self.calibrator.state)
        assert sd is not None
        spread = self.experiment.name_values(sd)
        listing = ", ".join(f"{name} {value:.2g}" for name, value in spread.items())
        message = f"From one forecast to the next, the best values vary by: {listing}."
        return Diagnostic("parameter_spread", message, {"sd": spread})

    def _log_progress(self) -> None:
        step_count, elapsed_seconds = self._statistics["steps"], time.monotonic() - self._start_time
        seconds_per_step = elapsed_seconds / max(1, step_count - self._first_step)
        total = max(step_count, self.experiment.budget.steps)  # a round may take many steps
        remaining = format_clock_time(seconds_per_step * (total - step_count))
        logger.info(
            "step %d of %d, %s left -> %s", step_count, total, remaining, self.format_estimate()
        )
