"""What the emulator expects of further runs: the next estimate, its gain, and better regions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.special import chdtri

from sigmatune._support.types import Array
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.emulator import design
from sigmatune.inference.emulator.failures import is_nearer_to_failure
from sigmatune.inference.emulator.posterior import Posterior
from sigmatune.inference.emulator.profiles import Profiles
from sigmatune.inference.emulator.surrogate import Surrogate
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class Outlook:
    """Its points are in search coordinates, and its costs are those of `surrogate`."""

    fit: LongFit
    random: np.random.Generator

    @property
    def surrogate(self) -> Surrogate:
        return self.fit.optimum.surrogate

    @cached_property
    def estimate(self) -> Array:
        """The new estimate, in physical units."""
        return self.fit.coordinates.to_valid_values(self._avoid_failures(self.fit.optimum.point))

    @cached_property
    def point(self) -> Array:
        """The new estimate."""
        return self.fit.coordinates.to_points(self.estimate)

    @cached_property
    def cost(self) -> float:
        """At `point`."""
        return self.surrogate.compute_cost(self.point, self.fit.variance_weight)

    @cached_property
    def resolution(self) -> float:
        """The least difference of cost that neither the target's nor a run's noise explains."""
        run_sd = np.sqrt(2 * max(0, self.cost))
        return max(self._statistical_resolution, OPTIONS.resolution_sd * run_sd)

    @property
    def tolerance(self) -> float:
        """The gain or regret below which the search counts as settled."""
        return OPTIONS.convergence_fraction * self.resolution

    @cached_property
    def is_resolved(self) -> bool:
        """Whether neither the gain in sight nor the emulator's error is worth further runs."""
        state, regret = self.fit.state, design.compute_regret(self.surrogate, self.point)
        # Runs that were made elsewhere have no earlier estimate to compare with.
        gain = self.gain if state.round_count else self.possible_gain
        is_overdetermined = len(state.runs.values) > len(self.point) + 1
        return is_overdetermined and gain < self.tolerance and regret < self._max_regret

    @cached_property
    def achieved_gain(self) -> float:
        """By how much the new estimate is better than the last."""
        previous = self.fit.coordinates.to_points(self.fit.state.estimate)
        return self.surrogate.compute_cost(previous, self.fit.variance_weight) - self.cost

    @cached_property
    def possible_gain(self) -> float:
        """By how much `optimistic_fit` may be better, unless a failed estimate is near it."""
        point, cost = self.optimistic_fit
        return self.cost - cost if np.array_equal(self._avoid_failures(point), point) else 0

    @property
    def gain(self) -> float:
        """The achieved and the possible gain together."""
        return self.achieved_gain + self.possible_gain

    @cached_property
    def optimistic_fit(self) -> tuple[Array, float]:
        """The minimum with little penalty on uncertainty, also searched for from distant points."""
        candidates, costs, _ = self.candidates
        is_distant = np.abs(candidates - self.point).max(1) > OPTIONS.initial_offset
        restarts = candidates[is_distant][np.argsort(costs[is_distant])[: OPTIONS.restart_count]]
        starts = [self.point, *restarts, *self.rivals[: OPTIONS.restart_count]]
        return self.surrogate.minimize(starts, OPTIONS.optimistic_variance_weight)

    @cached_property
    def candidates(self) -> tuple[Array, Array, Array]:
        """Points across the search box, their predicted costs, and lower bounds of their costs."""
        points = design.draw_global_candidates(self.surrogate, self.point, self.random)
        is_doubtful = self.is_poor and not self.fit.residual_split.is_unreachable
        overconfidence = self.fit.emulator.measure_overconfidence() if is_doubtful else 0
        bound_sd = OPTIONS.exploration_sd * max(1, overconfidence / OPTIONS.max_overconfidence)
        return points, *design.predict_costs(self.surrogate, points, bound_sd)

    @property
    def may_have_better_region(self) -> bool:
        """Whether a candidate, the residual, an inert parameter or a kink leaves that open."""
        fit = self.fit
        return (
            self.promising_count > 0
            or fit.residual_split.suggests_local_minimum
            or (self.is_poor and fit.has_inert_parameter)
            or (fit.is_rough and not fit.residual_split.is_unreachable)
        )

    @cached_property
    def promising_count(self) -> int:
        """The candidates at which the emulator cannot exclude a resolved gain."""
        return int(np.sum(self.candidates[2] < self.cost - self.resolution))

    @cached_property
    def profiles(self) -> Profiles:
        return Profiles.compute(self.surrogate, self.point)

    @cached_property
    def rivals(self) -> list[Array]:
        """Other minima that may be better, once the descent into this one has slowed."""
        is_slow = self.achieved_gain < max(self.cost, self.resolution)
        return self.profiles.find_rivals(0, OPTIONS.rival_variance_weight) if is_slow else []

    @property
    def is_near_answer(self) -> bool:
        """Whether so little is left to gain that the bias of shortened runs would decide it.

        A model with a long relaxation time stays near a warm start's state, and so seems to fit.
        """
        is_slow = self.gain < OPTIONS.near_gain * self.resolution
        return self.is_resolved or (is_slow and self.fit.optimum.analysis.is_within_noise)

    @property
    def is_poor(self) -> bool:
        """Whether the fit is far above the noise."""
        return self.cost > OPTIONS.poor_misfit * self.fit.emulator.output_count

    @property
    def is_stuck(self) -> bool:
        """Whether the fit is poor and has hardly improved, as in a local minimum."""
        return self.is_poor and self.gain < OPTIONS.max_stuck_gain * self.cost

    @property
    def is_posterior_known(self) -> bool:
        """Whether the emulator's errors hardly widen the posterior, in its bulk or in its tails."""
        analysis, (draws, variances) = self.fit.optimum.analysis, self._posterior_draws
        limit = OPTIONS.max_posterior_variance * analysis.error_variance
        if analysis.gradient_share > OPTIONS.max_gradient_share or variances.mean() >= limit:
            return False
        known_sd = draws[variances < limit].std(0)
        return bool(np.all(draws.std(0) <= OPTIONS.max_tail_widening * known_sd))

    @property
    def posterior_points(self) -> Array:
        """(draw, parameter): from the posterior, with those where the emulator is least certain."""
        draws, variances = self._posterior_draws
        tail = np.argsort(-variances)[: OPTIONS.tail_draw_count]
        return np.vstack([draws[: OPTIONS.planning_draw_count], draws[tail]])

    @property
    def _max_regret(self) -> float:
        """`tolerance`, or more if the target's error is wider than stated.

        The regret grows with the misfit of an imperfect model, but so do the error bars.
        """
        analysis = self.fit.optimum.analysis
        variance = analysis.error_variance * (1 - analysis.emulator_share)
        widened = OPTIONS.convergence_fraction * self._statistical_resolution * variance
        return max(self.tolerance, min(widened, OPTIONS.max_regret_fraction * self.cost))

    @cached_property
    def _statistical_resolution(self) -> float:
        """The least difference of cost that the target's stated noise does not explain."""
        return float(chdtri(len(self.point), OPTIONS.resolution_probability))

    @cached_property
    def _posterior_draws(self) -> tuple[Array, Array]:
        """Points, sampled in full if the search may stop, and the emulator's variance at each."""
        analysis, may_stop = self.fit.optimum.analysis, self.fit.state.settled_round_count > 0
        step_count = OPTIONS.max_sampling_steps if may_stop else OPTIONS.planning_steps
        surrogate = self.fit.build_posterior_objective(analysis)
        draws = Posterior(surrogate, analysis).draw_points(self.random, step_count)[-1]
        return draws, self.fit.emulator.predict(draws)[1]

    def _avoid_failures(self, point: Array) -> Array:
        """Move `point` towards the best run until its nearest run is not a failed estimate."""
        emulator = self.fit.emulator
        failed = self.fit.coordinates.to_points(self.fit.state.runs.failed_estimates)
        best = emulator.runs.points[emulator.best_index]
        for _ in range(OPTIONS.max_descent_steps):
            if not is_nearer_to_failure(point, emulator.runs.points, failed):
                break
            point = best + OPTIONS.retreat_factor * (point - best)
        return point
