"""Draws from the posterior on the emulator, by an ensemble of Metropolis walkers.

The walkers start from the Gaussian approximation at the estimate, truncated to the bounds, which
is already exact for a linear model. Otherwise they are bent along the valley of the objective, and
Metropolis steps adapt them to the real shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
lazy from scipy.special import chdtri, log_ndtr, ndtri_exp

from sigmatune._support.types import Array
from sigmatune.inference.emulator.proposals import propose_moves
from sigmatune.inference.emulator.residuals import ResidualAnalysis
from sigmatune.inference.emulator.surrogate import Surrogate
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class Posterior:
    """The posterior density in search coordinates."""

    surrogate: Surrogate
    """The objective, with the transform of `analysis`."""
    analysis: ResidualAnalysis
    """The errors at the estimate."""
    rivals: Sequence[Array] = ()
    """Other minima, at which some of the walkers start."""

    @property
    def estimate(self) -> Array:
        return self.analysis.point

    @cached_property
    def limits(self) -> Array:
        """(2, parameter): the bounds. They make a flat prior proper where there are none."""
        coordinates = self.surrogate.coordinates
        lower, upper = coordinates.bounds
        widths = np.minimum(
            coordinates.reaches, coordinates.compute_plausible_widths(self.estimate)
        )
        has_prior = np.isfinite(coordinates.space.prior_sd)
        reach = np.where(has_prior, np.inf, OPTIONS.max_posterior_reach * widths)
        lower = np.where(np.isfinite(lower), lower, self.estimate - reach)
        return np.array([lower, np.where(np.isfinite(upper), upper, self.estimate + reach)])

    def compute_costs(self, points: Array) -> Array:
        """Return -2 log density at `points` (point, parameter), up to a constant."""
        surrogate, coordinates = self.surrogate, self.surrogate.coordinates
        costs = coordinates.space.compute_prior_cost(coordinates.to_values(points))
        is_inside = ((points >= self.limits[0]) & (points <= self.limits[1])).all(1) & (
            costs < np.inf
        )
        points = points[is_inside]
        likelihood = self._compute_likelihood_costs(points)
        short = np.sum(((points - surrogate.short_term.mean) @ surrogate.short_term.rows.T) ** 2, 1)
        volume = np.log(coordinates.compute_derivatives(points)).sum(1)
        failure = np.logaddexp(0, surrogate.failures.compute_log_odds(points))
        costs[is_inside] += likelihood + short - 2 * volume + 2 * failure
        return np.where(is_inside, costs, np.inf)

    def draw_points(self, random: np.random.Generator, max_step_count: int) -> Array:
        """Return (snapshot, walker, parameter): the walkers at intervals after the warm-up."""
        run_count, count = self.surrogate.emulator.runs.points.shape
        operations = run_count * (run_count + OPTIONS.operations_per_parameter * count)
        affordable_count = int(OPTIONS.sampling_operations / operations / OPTIONS.walker_count)
        step_count = max(OPTIONS.min_sampling_steps, min(affordable_count, max_step_count))
        sweeps = islice(self._sweep_gaussian_approximation(random), OPTIONS.gibbs_sweeps - 1, None)
        walkers = next(sweeps)
        if self._is_gaussian(walkers):
            return np.array([*islice(sweeps, step_count // 2 // OPTIONS.snapshot_interval + 1)])
        walkers = self._project_onto_valley(walkers)
        for index, rival in enumerate(self.rivals, 1):
            walkers[index :: len(self.rivals) + 1] = rival
        return self._run_metropolis(walkers, step_count, random)

    def _project_onto_valley(self, walkers: Array) -> Array:
        """Move `walkers` until their residuals are those that the linearisation gives them.

        Draws from the Gaussian approximation lie along the tangent of a curved valley, where all
        but the nearest would be stray. Each takes damped Newton steps with the estimate's Jacobian.
        """
        surrogate, rows = self.surrogate, self.surrogate.linearize_residuals(self.estimate)
        jacobian, expected = rows[1:], rows[0] + (walkers - self.estimate) @ rows[1:]
        hessian = jacobian @ jacobian.T + OPTIONS.uniform_precision * np.eye(len(jacobian))
        gain = np.linalg.solve(hessian, jacobian).T
        errors, sizes = surrogate.predict_residuals(walkers) - expected, np.ones((len(walkers), 1))
        for _ in range(OPTIONS.projection_steps):
            moved = np.clip(walkers - sizes * errors @ gain, *self.limits)
            moved = surrogate.coordinates.clip_points(moved)
            moved_errors = surrogate.predict_residuals(moved) - expected
            is_better = np.sum(moved_errors**2 - errors**2, axis=1, keepdims=True) < 0
            walkers = np.where(is_better, moved, walkers)
            errors = np.where(is_better, moved_errors, errors)
            sizes = np.where(is_better, sizes, sizes / 2)
        return walkers

    def _run_metropolis(
        self, walkers: Array, step_count: int, random: np.random.Generator
    ) -> Array:
        """Move `walkers` for `step_count` steps, and return snapshots of the second half."""
        costs, snapshots = self.compute_costs(walkers), []
        halves = np.split(np.arange(len(walkers)), 2)
        warm_up_count = step_count // 2
        for step in range(step_count):
            if step < warm_up_count and step % OPTIONS.snapshot_interval == 0:
                self._replace_stray_walkers(walkers, costs, random)
            for moving, others in (halves, halves[::-1]):
                proposed, correction = propose_moves(walkers[moving], walkers[others], step, random)
                proposed_costs = self.compute_costs(proposed)
                allowances = 2 * random.exponential(size=len(moving)) - correction
                is_accepted = proposed_costs < costs[moving] + allowances
                walkers[moving[is_accepted]] = proposed[is_accepted]
                costs[moving[is_accepted]] = proposed_costs[is_accepted]
            if step >= warm_up_count and (step_count - 1 - step) % OPTIONS.snapshot_interval == 0:
                snapshots.append(walkers.copy())
        return np.array(snapshots)

    def _compute_likelihood_costs(self, points: Array) -> Array:
        """Return -2 log likelihood at `points`, allowing for the emulator's errors there.

        The errors at the estimate are already in the transform. A change from the estimate that
        the further errors could explain is discounted, because noise in the emulator would
        otherwise pass for information. Errors that exceed the target's widen the likelihood.
        """
        means, variances = self.surrogate.emulator.predict_components(
            np.vstack([self.estimate, points])
        )
        residuals = means @ self._to_components
        changes = residuals[1:] - residuals[0]
        errors = np.maximum(variances[1:] - variances[0], 0) / self.analysis.error_variance
        discounts = np.minimum(errors, 1) / (changes**2 + OPTIONS.jitter)
        squares = (residuals[0] + changes * np.maximum(1 - discounts, 0)) ** 2
        ratios = np.maximum(errors, 1)
        return np.sum(squares / ratios + np.log(ratios), axis=1)

    @cached_property
    def _to_components(self) -> Array:
        assert self.surrogate.transform is not None
        return self.surrogate.transform @ self.surrogate.emulator.patterns.T

    @cached_property
    def _gaussian(self) -> tuple[Array, Array]:
        """Half of the gradient and of the Hessian of the cost at the estimate."""
        coordinates, moments = (
            self.surrogate.coordinates,
            self.surrogate.compute_moments(self.estimate),
        )
        is_flat_in_value = coordinates.space.is_log_scale & np.isinf(coordinates.space.prior_sd)
        hessian = moments[1:, 1:] + OPTIONS.min_damping * np.eye(len(self.estimate))
        return moments[0, 1:] - coordinates.widths * is_flat_in_value, hessian

    def _is_gaussian(self, walkers: Array) -> bool:
        """Return whether the cost at `walkers` is that of `_gaussian`, up to a constant."""
        if self.rivals or self.surrogate.coordinates.space.ordered_pairs:
            return False  # the approximation has neither other minima nor bounds between parameters
        (gradient, hessian), offsets = self._gaussian, walkers - self.estimate
        quadratic = np.sum(offsets * (2 * gradient + offsets @ hessian), axis=1)
        errors = self.compute_costs(walkers) - quadratic
        return bool(errors.max() < errors.min() + OPTIONS.max_gaussian_error)

    def _sweep_gaussian_approximation(self, random: np.random.Generator) -> Iterator[Array]:
        """Yield walkers from the truncated Gaussian, after each sweep of Gibbs sampling.

        Moves along its principal axes mix a correlated Gaussian, and those along the coordinates
        leave the corners of the bounds.
        """
        (gradient, hessian), (lower, upper) = self._gaussian, self.limits
        offsets = np.zeros((OPTIONS.walker_count, len(lower)))
        axes = np.vstack([np.eye(len(lower)), np.linalg.eigh(hessian)[1].T])
        while True:
            for axis in axes:
                moving = axis != 0
                ends = (self.limits[:, None] - self.estimate - offsets)[..., moving] / axis[moving]
                precision = max(axis @ hessian @ axis, OPTIONS.min_damping)
                means = -(offsets @ (hessian @ axis) + gradient @ axis) / precision
                sd = precision**-0.5
                low, high = (ends.min(0).max(1) - means) / sd, (ends.max(0).min(1) - means) / sd
                offsets += np.outer(means + sd * _draw_truncated_normal(low, high, random), axis)
            points = np.clip(self.estimate + offsets, lower, upper)
            yield self.surrogate.coordinates.clip_points(points)

    def _replace_stray_walkers(
        self, walkers: Array, costs: Array, random: np.random.Generator
    ) -> None:
        """Move the walkers whose cost is implausibly high onto others, in place."""
        excess = chdtri(len(self.estimate), OPTIONS.stray_probability)
        is_stray = ~(costs <= np.quantile(costs, OPTIONS.stray_quantile, method="lower") + excess)
        sources = random.choice(np.flatnonzero(~is_stray), is_stray.sum())
        walkers[is_stray], costs[is_stray] = walkers[sources], costs[sources]


def _draw_truncated_normal(lower: Array, upper: Array, random: np.random.Generator) -> Array:
    """Draw standard normal values between `lower` and `upper`, accurately in either tail."""
    signs = np.where(lower > -upper, -1, 1)  # mirrors each interval into the left tail
    log_lower, log_upper = log_ndtr(np.sort([signs * lower, signs * upper], axis=0))
    uniform = 1 - random.random(len(lower))
    log_probability = log_upper + np.log(uniform + (1 - uniform) * np.exp(log_lower - log_upper))
    return signs * ndtri_exp(log_probability)
