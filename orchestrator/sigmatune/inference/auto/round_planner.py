"""The decision after a long round: what runs next, or why to stop."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.auto.outlook import Outlook
from sigmatune.inference.auto.state import LongState
from sigmatune.inference.emulator import design
from sigmatune.inference.method import StopReason
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class RoundPlanner:
    """Plans one round of `batch_size` runs. Its first member is the estimate."""

    outlook: Outlook
    batch_size: int

    def plan_round(self) -> LongState:
        """Return the state with its next round, or with a stop reason."""
        fit, outlook, state = self._fit, self.outlook, self._count_progress()
        is_stalled = state.stalled_run_count >= max(
            self._scale_run_count(OPTIONS.stall_runs), OPTIONS.stall_rounds * self.batch_size
        )
        is_settled = state.settled_round_count >= OPTIONS.settled_round_count
        is_precise = is_settled and self._is_precise(state)
        is_converged = is_settled and (is_precise or is_stalled) and fit.is_estimate_confirmed
        if not (is_converged or is_stalled):
            is_ready = self._needs_only_confirmation(state)
            return self._plan_confirmation(state) if is_ready else self._plan_search(state)
        if fit.may_hide_kink:
            outlook = Outlook(fit.refit_with_rough_kernel(), outlook.random)
            return replace(self, outlook=outlook).plan_round()
        is_within_noise = fit.optimum.analysis.is_within_noise
        has_untested_failures = len(state.runs.failed_values) and not state.do_failures_recur
        if has_untested_failures and (fit.is_limited_by_failures or not is_within_noise):
            return self._plan_retry(state)
        if not is_within_noise:
            if self._needs_exploration:
                return self._plan_exploration(state)
            is_converged = is_converged and not outlook.may_have_better_region
        elif is_converged and self._needs_refinement(state):
            # The confirmed estimate stays, in case the budget ends the search here.
            return replace(self._plan_search(state), estimate=state.estimate, is_refining=True)
        # A step within the emulator's own error is not worth a round to confirm it.
        error = len(outlook.point) * fit.emulator.predict(outlook.point[None])[1][0]
        negligible_gain = OPTIONS.negligible_gain * error + OPTIONS.descent_tolerance
        if is_stalled or len(state.batch) == 1 or outlook.achieved_gain < negligible_gain:
            stop_reason: StopReason = "converged" if is_converged else "stalled"
            best_values = state.runs.values[fit.best_run_index]
            estimate = state.estimate if fit.is_estimate_confirmed else best_values
            # The hyperparameters stay as they were, so that the conclusion repeats this fit.
            return replace(fit.state, estimate=estimate, stop_reason=stop_reason)
        return self._plan_confirmation(state)

    def _count_progress(self) -> LongState:
        """Return the state with the new kernel, and with its counts of rounds and runs."""
        outlook, state = self.outlook, self._fit.state
        is_settled = outlook.is_resolved and not self._untested_rivals
        has_gained = outlook.achieved_gain > outlook.tolerance
        return replace(
            state,
            log_hyperparameters=self._fit.emulator.kernel.log_hyperparameters,
            settled_round_count=state.settled_round_count + 1 if is_settled else 0,
            min_length_fraction=1 if outlook.is_near_answer else state.min_length_fraction,
            stalled_run_count=0 if has_gained else state.stalled_run_count,
            is_refining=False,
        )

    def _needs_only_confirmation(self, state: LongState) -> bool:
        """Return whether the search has just settled, on a fit that one run can test."""
        return (
            state.settled_round_count == 1
            and state.length_fraction == 1
            and len(state.batch) > 1
            and len(state.runs.values) >= self._scale_run_count(OPTIONS.min_tested_runs)
            and self._fit.optimum.analysis.is_within_noise
            and self._is_precise(state)
        )

    def _is_precise(self, state: LongState) -> bool:
        """Return whether more runs would hardly narrow the error bars."""
        if self._fit.optimum.analysis.emulator_share >= OPTIONS.max_emulator_share:
            return False
        is_exhausted = state.settled_round_count >= OPTIONS.max_settled_round_count
        return is_exhausted or _was_settled_at_start(state) or self.outlook.is_posterior_known

    def _needs_refinement(self, state: LongState) -> bool:
        """Return whether the search took so few runs that their noise widens the error bars."""
        max_run_count = min(
            self._scale_run_count(1) + OPTIONS.spare_run_count,
            self._scale_run_count(OPTIONS.max_refined_runs),
        )
        has_other_evidence = len(state.short.precision_sqrt) or _was_settled_at_start(state)
        return (
            not has_other_evidence
            and len(state.runs.values) + self.batch_size <= max_run_count
            and self._fit.optimum.analysis.emulator_share > OPTIONS.max_refined_share
        )

    def _plan_search(self, state: LongState) -> LongState:
        """Plan the estimate, points that may be much better, and runs that improve the emulator."""
        outlook, optimistic = self.outlook, self.outlook.optimistic_fit[0]
        required = [outlook.point]
        is_distinct = np.abs(optimistic - outlook.point).max() > OPTIONS.min_optimistic_distance
        if is_distinct and outlook.possible_gain > outlook.resolution:
            required.append(optimistic)
        required += self._extrapolate_search()[: self.batch_size - len(required)]
        probe_count = ceil(OPTIONS.probe_fraction * self.batch_size)
        rivals = self._untested_rivals[: probe_count + 1 - len(required)]
        probe_count = min(probe_count, self.batch_size - len(required)) - len(rivals)
        probes = self._select_valley_probes([*required, *rivals], probe_count)
        # More runs at an estimate that is already resolved would not decide between two minima.
        favors_rival = bool(rivals) and outlook.is_resolved
        fraction = self._choose_length(state)
        points = design.select_batch(
            outlook.surrogate,
            rivals[0] if favors_rival else outlook.point,
            np.array([*required, *rivals, *probes]),
            self.batch_size,
            fraction,
            outlook.random,
            outlook.posterior_points if state.settled_round_count else None,
        )
        rival_count = self.batch_size - 1 if favors_rival else len(rivals)
        return replace(
            state,
            estimate=outlook.estimate,
            batch=np.vstack([outlook.estimate, self._fit.coordinates.to_valid_values(points[1:])]),
            length_fraction=fraction,
            rival_run_count=state.rival_run_count + rival_count,
            probe_run_count=state.probe_run_count + len(probes),
        )

    def _extrapolate_search(self) -> list[Array]:
        """Return a point twice as far from the start, if a poor fit keeps leaving the runs behind.

        A response that flattens makes the emulator's own steps much shorter than that.
        """
        fit, point = self._fit, self.outlook.point
        points = fit.emulator.runs.points
        is_outside = (point > points.max(0)) | (point < points.min(0))
        is_leading = is_outside & (fit.coordinates.expansions > OPTIONS.min_extrapolated_expansion)
        if not (self.outlook.is_poor and is_leading.any()):
            return []
        doubled = np.clip(point * (1 + is_leading), *self.outlook.surrogate.limits)
        return [fit.coordinates.clip_points(doubled)]

    def _select_valley_probes(self, planned: list[Array], count: int) -> list[Array]:
        """Return up to `count` points, far from all runs and `planned`, if the search is stuck."""
        if not (count > 0 and self._can_explore and self.outlook.is_stuck):
            return []
        valley = self.outlook.profiles.list_valley_points(self.outlook.cost)
        existing = np.vstack([self._tried_points, *planned])
        return [*design.select_dispersed_points(valley, existing, count)] if len(valley) else []

    def _plan_exploration(self, state: LongState) -> LongState:
        """Plan runs that are far from all others, where a better fit is least excluded.

        The first such round spans the whole box, as does any for which no candidate is promising.
        An emulator that has seen only one side of a turning point excludes all but its own valley.
        """
        candidates, _, bounds = self.outlook.candidates
        pool_size, promising_count = len(candidates), self.outlook.promising_count
        if state.exploration_run_count and promising_count:
            min_pool_size = int(OPTIONS.exploration_fraction * len(candidates))
            pool_size = max(promising_count, min_pool_size, self.batch_size)
        points = design.select_dispersed_points(
            candidates[np.argsort(bounds)[:pool_size]], self._tried_points, self.batch_size
        )
        return replace(
            state,
            batch=self._fit.coordinates.to_valid_values(points),
            length_fraction=1,
            exploration_run_count=state.exploration_run_count + len(points),
            stalled_run_count=max(0, state.stalled_run_count - len(points)),
        )

    def _plan_retry(self, state: LongState) -> LongState:
        """Plan the failed run nearest to the estimate, with the best run as a control."""
        fit, runs = self._fit, state.runs
        offsets = fit.coordinates.to_points(runs.failed_values) - self.outlook.point
        nearest = runs.failed_values[np.argmin(np.sum(offsets**2, axis=1))]
        batch = np.array([runs.values[fit.emulator.best_index], nearest])
        return replace(state, batch=batch, length_fraction=1)

    def _plan_confirmation(self, state: LongState) -> LongState:
        """Plan one full-length run at the estimate."""
        estimate = self.outlook.estimate
        return replace(state, estimate=estimate, batch=estimate[None], length_fraction=1)

    def _choose_length(self, state: LongState) -> float:
        """Return the shortest length at which the gain in sight far exceeds the runs' noise."""
        fit, lengths = self._fit, self._fit.problem.run_lengths
        anomalies = fit.window_anomalies
        lag_product, variance = np.sum(anomalies[1:] * anomalies[:-1]), np.sum(anomalies**2)
        has_no_trend = lag_product < OPTIONS.max_stationary_autocorrelation * variance
        if lengths.can_warm_start:  # such a run saves on its spin-up, however small the gain is
            shortest = OPTIONS.warm_length_fraction
        elif lengths.is_stationary or has_no_trend:
            noise_cost = len(self.outlook.point) * max(1, fit.emulator.kernel.noise_variance)
            gain = max(self.outlook.gain, OPTIONS.jitter)
            shortest = OPTIONS.min_gain_per_noise * noise_cost / gain
        else:
            return 1
        shortest = max(shortest, state.min_length_fraction)
        return next((fraction for fraction in lengths.fractions if fraction >= shortest), 1)

    def _scale_run_count(self, multiple: float) -> float:
        """Return `multiple` times the N + 1 runs that determine a linear model."""
        return multiple * (len(self.outlook.point) + 1)

    @property
    def _fit(self) -> LongFit:
        return self.outlook.fit

    @property
    def _distant_run_count(self) -> int:
        """The runs that have looked for a better region."""
        return self._fit.state.exploration_run_count + self._fit.state.probe_run_count

    @property
    def _can_explore(self) -> bool:
        return self._distant_run_count < self._scale_run_count(OPTIONS.max_exploration_runs)

    @property
    def _needs_exploration(self) -> bool:
        """Whether a fit above the noise may still be a local minimum."""
        outlook = self.outlook
        has_too_few_runs = self._distant_run_count < OPTIONS.min_exploration_run_count
        return not self._fit.state.exploration_run_count or (
            self._can_explore
            and ((outlook.is_poor and has_too_few_runs) or outlook.may_have_better_region)
        )

    @property
    def _untested_rivals(self) -> list[Array]:
        max_run_count = self._scale_run_count(OPTIONS.max_rival_runs)
        return self.outlook.rivals if self._fit.state.rival_run_count < max_run_count else []

    @property
    def _tried_points(self) -> Array:
        failed = self._fit.coordinates.to_points(self._fit.state.runs.failed_values)
        return np.vstack([self._fit.emulator.runs.points, failed])


def _was_settled_at_start(state: LongState) -> bool:
    """Return whether an earlier ensemble settled the fit, so that a few more runs add little."""
    return state.settled_round_count > state.round_count
