"""Adaptive Metropolis and DRAM (Haario, Laine, Mira and Saksman 2006), in parallel chains with
shared adaptation and optional early rejection (Solonen and others 2012).

A point's cost is never re-evaluated, so a stochastic likelihood is sampled pseudo-marginally.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.names import LONG
from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.mcmc.sampler import Density, Sampler
from sigmatune.inference.method import NoUsableRunsError, Proposal

_OPTIMAL_SCALE = 2.38
"""Over the square root of the dimension, the optimal step for a Gaussian target, in its sd."""
_SECOND_STAGE_SCALE = 0.2
"""The step of the delayed-rejection stage, relative to the first stage."""
_ADAPTATION_INTERVAL = 20
"""Steps between updates of the proposal covariance."""
_MIN_ACCEPTED_COUNT, _CONTRACTION_FACTOR = 2, 3
"""With fewer accepted steps there is no sample covariance, and the proposal is too wide."""
_RELATIVE_JITTER = 1e-12
"""Added to the diagonal, so that round-off leaves the covariance positive definite."""


@dataclass(frozen=True)
class Adaptation:
    """The proposal covariance, estimated from the last half to three quarters of the steps."""

    covariance_sqrt: Annotated[Array, Key("root")]
    recent_draws: Annotated[Array, Key("recent")]
    """Since the last update, with shape (step, chain, parameter)."""
    origin: Annotated[Array, Key("origin")]
    moments: Annotated[Array, Key("moments")]
    """The sum of v v' over v = (1, point - origin), for the current and the previous window.
    The windows double in length, so the initial transient is discarded."""
    accepted_counts: Annotated[Array, Key("moves")]
    """For the same two windows."""
    update_count: Annotated[int, Key("rounds")] = 0

    @classmethod
    def from_points(cls, points: Array, covariance_sqrt: Array) -> Self:
        """Start from the proposal's `covariance_sqrt`, at `points` (chain, parameter)."""
        size = points.shape[1] + 1
        return cls(covariance_sqrt, points[None], points[0], np.zeros((2, size, size)), np.zeros(2))

    def add_step(self, points: Array) -> Adaptation:
        """Return the adaptation after the chains' step to `points` (chain, parameter)."""
        draws = np.concatenate([self.recent_draws, points[None]])
        if len(draws) <= _ADAPTATION_INTERVAL:
            return Adaptation(
                self.covariance_sqrt,
                draws,
                self.origin,
                self.moments,
                self.accepted_counts,
                self.update_count,
            )
        moments, accepted_counts = self.moments.copy(), self.accepted_counts.copy()
        update_count = self.update_count + 1
        if update_count.bit_count() == 1:  # a power of two starts a new window
            moments[1], accepted_counts[1] = moments[0], accepted_counts[0]
            moments[0] = accepted_counts[0] = 0
        vectors = np.insert((draws[1:] - self.origin).reshape(-1, len(self.origin)), 0, 1, axis=1)
        moments[0] += vectors.T @ vectors
        accepted_counts[0] += (draws[1:] != draws[:-1]).any(2).sum()
        covariance_sqrt = self._estimate_covariance_sqrt(
            moments.sum(0), float(accepted_counts.sum())
        )
        return Adaptation(
            covariance_sqrt, points[None], self.origin, moments, accepted_counts, update_count
        )

    def _estimate_covariance_sqrt(self, moments: Array, accepted_count: float) -> Array:
        """Return the Cholesky factor of the covariance in `moments`, shrunk to the previous one.

        The previous covariance has the weight of one accepted step per parameter, against the
        sample's `accepted_count`.
        """
        previous_sqrt = self.covariance_sqrt
        if accepted_count < _MIN_ACCEPTED_COUNT:
            return previous_sqrt / _CONTRACTION_FACTOR
        draw_count = moments[0, 0]
        mean = moments[0, 1:] / draw_count
        sample_covariance = moments[1:, 1:] / draw_count - np.outer(mean, mean)
        shrinkage = len(mean) / (len(mean) + accepted_count)
        covariance = (
            1 - shrinkage
        ) * sample_covariance + shrinkage * previous_sqrt @ previous_sqrt.T
        jitter = _RELATIVE_JITTER * np.diag(np.diag(moments)[1:]) / draw_count
        return np.linalg.cholesky(covariance + jitter)


@dataclass(frozen=True)
class MetropolisState:
    points: Annotated[Array, Key("points")]
    """With shape (chain, parameter)."""
    costs: Annotated[Array, Key("costs")]
    """Of the posterior, with shape (chain,). Empty until the first points are evaluated."""
    adaptation: Annotated[Adaptation, Key("adaptation")]
    first_stage_rejections: Annotated[Array, Key("refused")]
    """With shape (chain, 1 + parameter): the cost and the standardized step of each rejected
    first-stage proposal, and NaN for the other chains. Empty unless a second stage is pending."""
    step_count: Annotated[int, Key("step")] = 0

    @classmethod
    def from_points(cls, points: Array, costs: Array, covariance_sqrt: Array) -> Self:
        """Start chains at `points` with posterior `costs` and the proposal's `covariance_sqrt`."""
        return cls(points, costs, Adaptation.from_points(points, covariance_sqrt), points[:0])

    @property
    def is_second_stage(self) -> bool:
        return len(self.first_stage_rejections) > 0


class _Candidates(NamedTuple):
    """One for each chain, including those outside the bounds, which are not run."""

    standard_steps: Array
    points: Array
    prior_costs: Array
    is_feasible: NDArray[np.bool_]
    acceptance_thresholds: Array
    """-2 log u for a uniform u: a candidate is accepted if the cost increases by less."""


@dataclass(frozen=True)
class Metropolis(Sampler[MetropolisState]):
    density: Density
    chain_count: int = 4
    delays_rejection: bool = False
    """Whether a rejection is followed by a second stage with a smaller step."""
    rejects_early: bool = False
    """Whether a run may be stopped once its partial cost implies rejection."""

    def create_state(self, start: Array) -> MetropolisState:
        points = np.tile(start, (self.chain_count, 1))
        return MetropolisState.from_points(points, np.zeros(0), self.density.covariance_sqrt)

    def ask(self, state: MetropolisState, random: np.random.Generator) -> Proposal:
        covariance_sqrt, parameter_count = state.adaptation.covariance_sqrt, state.points.shape[1]
        steps, is_second_stage = random.standard_normal(state.points.shape), state.is_second_stage
        if is_second_stage:
            steps *= _SECOND_STAGE_SCALE
        if len(state.costs):
            scale = _OPTIMAL_SCALE / parameter_count**0.5
            points = state.points + steps @ covariance_sqrt.T * scale
        else:  # R-hat requires dispersed initial points
            points = self.density.draw_feasible_points(
                state.points[0], covariance_sqrt, self.chain_count, random
            )
        prior_costs = self.density.compute_prior_cost(points)
        if is_second_stage:
            prior_costs[np.isnan(state.first_stage_rejections[:, 0])] = np.inf
        thresholds = random.exponential(2, self.chain_count)
        is_feasible, cost_limits = prior_costs < np.inf, None
        if self.rejects_early and len(state.costs):
            cost_limits = (state.costs + thresholds)[is_feasible] - prior_costs[is_feasible]
        candidates = _Candidates(steps, points, prior_costs, is_feasible, thresholds)
        return Proposal(LONG, points[is_feasible], cost_limits=cost_limits, context=candidates)

    def tell(self, state: MetropolisState, proposal: Proposal, outputs: Array) -> MetropolisState:
        candidates: _Candidates = proposal.context
        costs = candidates.prior_costs.copy()
        costs[candidates.is_feasible] += self.density.compute_costs(outputs[:, 0])
        if not len(state.costs):
            if not (costs < np.inf).any():
                raise NoUsableRunsError
            # A chain whose initial point failed starts at the best one.
            indices = np.where(costs < np.inf, np.arange(self.chain_count), costs.argmin())
            return MetropolisState.from_points(
                candidates.points[indices], costs[indices], state.adaptation.covariance_sqrt
            )
        cost_increases, is_second_stage = costs - state.costs, state.is_second_stage
        if is_second_stage:
            cost_increases += _compute_second_stage_correction(
                state, candidates.standard_steps, costs
            )
        is_accepted = cost_increases < candidates.acceptance_thresholds
        points, new_costs, accepted_count = state.points, state.costs, np.count_nonzero(is_accepted)
        if accepted_count:
            points = np.where(is_accepted[:, None], candidates.points, points)
            new_costs = np.where(is_accepted, costs, new_costs)
        if self.delays_rejection and not is_second_stage and accepted_count < self.chain_count:
            rejected_costs = np.where(is_accepted, np.nan, costs)
            rejections = np.concatenate([rejected_costs[:, None], candidates.standard_steps], 1)
            return MetropolisState(
                points, new_costs, state.adaptation, rejections, state.step_count
            )
        adaptation = state.adaptation.add_step(points)
        return MetropolisState(points, new_costs, adaptation, points[:0], state.step_count + 1)

    def get_draws(self, state: MetropolisState) -> Array:
        draws = state.points[None]
        return draws if state.step_count and not state.is_second_stage else draws[:0]


@np.errstate(all="ignore")
def _compute_second_stage_correction(state: MetropolisState, steps: Array, costs: Array) -> Array:
    """Return each chain's cost term that keeps detailed balance in delayed rejection.

    The reverse move must propose and reject the first-stage point in `state`. `steps` (chain,
    parameter) and `costs` (chain,) are the second stage's standardized steps and posterior costs.
    """
    first_costs, forward = state.first_stage_rejections[:, 0], state.first_stage_rejections[:, 1:]
    reverse = forward - steps
    rejection_ratio = np.expm1(np.minimum(0, (costs - first_costs) / 2))
    rejection_ratio /= np.expm1((state.costs - first_costs) / 2)
    proposal_term = np.vecdot(reverse, reverse) - np.vecdot(forward, forward)
    return proposal_term - 2 * np.log(rejection_ratio)
