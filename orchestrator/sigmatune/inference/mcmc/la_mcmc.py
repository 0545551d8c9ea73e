"""Local-approximation MCMC for noisy likelihoods (Davis and others; Springer and others 2021).

The chains sample a local regression on the runs so far, in levels of increasing length. After each
level, a batch of runs refines the design where the chains went and it is sparser than the level's
threshold. Residuals are regressed if available, since they are smoother than their squares.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from sigmatune._support.names import LONG
from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.mcmc.approximation import SurrogateCost
from sigmatune.inference.mcmc.local_fit import compute_distances, count_terms
from sigmatune.inference.mcmc.metropolis import Metropolis, MetropolisState
from sigmatune.inference.mcmc.sampler import Density, Sampler
from sigmatune.inference.method import NoUsableRunsError, Proposal

_RUNS_PER_TERM = 2
"""In the initial design, and in the neighborhood whose radius decides refinement."""
_MIN_DEGREES_OF_FREEDOM = 2
"""Runs beyond a quadratic's terms that cross-validation needs before the chains can start."""
_INITIAL_DESIGN_SCALE = 2
"""In standard deviations of the initial covariance."""
_PERTURBATION_SCALES = np.array([0.7, 2.5])[:, None, None]
"""Of near and far candidates. A design wider than the posterior resolves gradients above noise."""
_CANDIDATE_COUNT = 200
_MIN_BATCH_SIZE = 10
_PREVIOUS_COVARIANCE_WEIGHT = 0.2
"""Keeps the scale of the distances from collapsing while the chains are in their transient."""
_FIRST_LEVEL_STEPS, _STEP_INCREMENT = 100, 50
"""Levels lengthen linearly, so the number of runs grows as the square root of the steps."""
_WARM_UP_DIVISOR = 3
"""The first third of a level is left out of its statistics."""
_TAIL_LENGTH_SCALE = 6
"""The standardized radius over which the allowed spacing of the runs grows by a factor e."""
_SEED_LIMIT = 2**63


@dataclass(frozen=True)
class LocalApproximationState:
    points: Annotated[Array, Key("points")]
    """Of the successful runs, with shape (run, parameter)."""
    outputs: Annotated[Array, Key("outputs")]
    """With shape (run, output)."""
    failed_points: Annotated[Array, Key("failed")]
    mean: Annotated[Array, Key("centre")]
    covariance_sqrt: Annotated[Array, Key("root")]
    """With `mean`, estimated from the last level. They define the standardized coordinates."""
    draws: Annotated[Array, Key("draws")]
    """Of the last level, with shape (step, chain, parameter)."""
    level: Annotated[int, Key("level")] = 0

    def standardize_points(self, points: Array) -> Array:
        """Return `points` (point, parameter) in coordinates where the posterior is near N(0, I)."""
        return np.linalg.solve(self.covariance_sqrt, (points - self.mean).T).T

    def build_surrogate(self, density: Density) -> SurrogateCost:
        """Return the regression of the cost of `density` on this state's runs."""
        points, failed_points = map(self.standardize_points, (self.points, self.failed_points))
        return SurrogateCost(density, points, self.outputs, failed_points)


@dataclass(frozen=True)
class LocalApproximation(Sampler[LocalApproximationState]):
    density: Density
    chain_count: int = 4
    batch_size: int | None = None
    """The maximum number of runs in one refinement."""

    def create_state(self, start: Array) -> LocalApproximationState:
        empty, draws = np.zeros((0, len(start))), np.zeros((0, self.chain_count, len(start)))
        return LocalApproximationState(
            empty, empty, empty, start, self.density.covariance_sqrt, draws
        )

    def add_evaluations(
        self, state: LocalApproximationState, points: Array, outputs: Array
    ) -> LocalApproximationState:
        has_succeeded = np.isfinite(outputs).all(1)
        previous_outputs = [state.outputs] if len(state.outputs) else []
        return replace(
            state,
            points=np.vstack([state.points, points[has_succeeded]]),
            outputs=np.vstack([*previous_outputs, outputs[has_succeeded]]),
            failed_points=np.vstack([state.failed_points, points[~has_succeeded]]),
        )

    def ask(self, state: LocalApproximationState, random: np.random.Generator) -> Proposal:
        chain_seed = random.integers(_SEED_LIMIT)
        if state.level:
            points = self._select_refinements(state, random)
            return Proposal(LONG, points, is_truncatable=True, context=chain_seed)
        term_count = count_terms(len(state.mean))
        run_count = max(_RUNS_PER_TERM * term_count - len(state.points), term_count)
        design_sqrt = _INITIAL_DESIGN_SCALE * state.covariance_sqrt
        points = self.density.draw_feasible_points(state.mean, design_sqrt, run_count, random)
        return Proposal(LONG, points, context=chain_seed)

    def tell(
        self, state: LocalApproximationState, proposal: Proposal, outputs: Array
    ) -> LocalApproximationState:
        if len(outputs):
            state = self.add_evaluations(state, proposal.points, outputs[:, 0])
        if len(state.points) < count_terms(len(state.mean)) + _MIN_DEGREES_OF_FREEDOM:
            if not np.isfinite(outputs).any():
                raise NoUsableRunsError
            return state
        draws = self._sample_level(state, np.random.default_rng(proposal.context))
        pooled = _pool_draws(draws)
        mean = pooled.mean(0)
        previous_sqrt = np.column_stack([state.covariance_sqrt, mean - state.mean])
        covariance = (
            np.cov(pooled.T) + _PREVIOUS_COVARIANCE_WEIGHT * previous_sqrt @ previous_sqrt.T
        )
        covariance_sqrt = np.linalg.cholesky(covariance)
        return replace(
            state, mean=mean, covariance_sqrt=covariance_sqrt, draws=draws, level=state.level + 1
        )

    def get_draws(self, state: LocalApproximationState) -> Array:
        return state.draws

    def _sample_level(self, state: LocalApproximationState, random: np.random.Generator) -> Array:
        """Return one level of draws (step, chain, parameter) from the surrogate of `state`."""
        surrogate = state.build_surrogate(self.density)

        def predict_costs(points: Array) -> Array:
            return surrogate.predict_costs(state.standardize_points(points))

        points = state.draws[-1] if state.level else random.choice(state.points, self.chain_count)
        if (is_rejected := predict_costs(points) == np.inf).any():
            best_point = state.points[predict_costs(state.points).argmin()]
            points = np.where(is_rejected[:, None], best_point, points)
        metropolis = Metropolis(replace(self.density, output_kind="cost"), self.chain_count)
        costs = predict_costs(points) + self.density.compute_prior_cost(points)
        chains = MetropolisState.from_points(points, costs, state.covariance_sqrt)
        draws = np.empty((_FIRST_LEVEL_STEPS + _STEP_INCREMENT * state.level, *points.shape))
        for draw in draws:
            proposal = metropolis.ask(chains, random)
            chains = metropolis.tell(
                chains, proposal, predict_costs(proposal.points)[:, None, None]
            )
            draw[:] = chains.points
        return draws

    def _draw_candidates(
        self, state: LocalApproximationState, surrogate: SurrogateCost, random: np.random.Generator
    ) -> Array:
        """Return feasible points (candidate, parameter) at and around the draws of `state`.

        The far ones, kept if `surrogate` finds them plausible, let a narrow design expand.
        """
        visited = random.choice(_pool_draws(state.draws), _CANDIDATE_COUNT)
        normal = random.standard_normal((len(_PERTURBATION_SCALES), *visited.shape))
        near, far = visited + _PERTURBATION_SCALES * normal @ state.covariance_sqrt.T
        typical_cost = float(np.median(surrogate.predict_costs(state.standardize_points(visited))))
        is_plausible = surrogate.is_plausible(state.standardize_points(far), typical_cost)
        candidates = np.vstack([visited, near, far[is_plausible]])
        return candidates[self.density.compute_prior_cost(candidates) < np.inf]

    def _select_refinements(
        self, state: LocalApproximationState, random: np.random.Generator
    ) -> Array:
        """Return the next runs (run, parameter) for `state`, by greedy maximin distance.

        The error of a quadratic fit grows as the cube of its radius. A candidate is eligible if
        that exceeds a threshold, which decreases with the level and is relaxed in the tails.
        """
        parameter_count, surrogate = len(state.mean), state.build_surrogate(self.density)
        candidates = self._draw_candidates(state, surrogate, random)
        standardized = state.standardize_points(candidates)
        design = np.vstack([surrogate.points, surrogate.failed_points])
        distances = np.sort(compute_distances(standardized, design))
        tail_relaxation = np.exp(np.linalg.norm(standardized, axis=1) / _TAIL_LENGTH_SCALE)
        neighbor_count = min(_RUNS_PER_TERM * count_terms(parameter_count), len(design))
        error_indicators = (distances[:, neighbor_count - 1] / tail_relaxation) ** 3
        min_distances = np.where(error_indicators > 1 / state.level, distances[:, 0], 0)
        batch_size = self.batch_size or get_default_batch_size(parameter_count)
        indices: list[int] = []
        while len(indices) < batch_size and min_distances.any():
            indices.append(int(np.argmax(min_distances / tail_relaxation)))
            new_distances = np.linalg.norm(standardized - standardized[indices[-1]], axis=1)
            min_distances = np.minimum(min_distances, new_distances)
        return candidates[indices]


def get_default_batch_size(parameter_count: int) -> int:
    """Return the runs in one refinement: about the terms of a quadratic in `parameter_count`."""
    return max(_MIN_BATCH_SIZE, count_terms(parameter_count))


def _pool_draws(draws: Array) -> Array:
    """Return `draws` (step, chain, parameter) after a level's warm-up, as (draw, parameter)."""
    return draws[len(draws) // _WARM_UP_DIVISOR :].reshape(-1, draws.shape[2])
