"""The paper's fixed schedules of short and long rounds (its section 3.2)."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
lazy from scipy.special import fdtri

from sigmatune._support.names import LONG, SHORT
from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.emulator.failures import find_usable_runs
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.kalman.update import (
    DESIGN_RANK_TOLERANCE,
    EnsembleDesign,
    Linearization,
    compute_cholesky_factor,
    compute_kalman_update,
    compute_truncated_eigh,
)
from sigmatune.inference.method import CalibrationResult, Optimizer, Proposal, StopReason

MAX_SHORT_ROUNDS = 60
"""Ends `pretune`'s short rounds if the mean keeps moving."""
MAX_STALLED_ITERATIONS = 8
"""Long rounds without a lower misfit, after which the search has stalled."""
_IMPROVEMENT_FACTOR = 0.9
"""A misfit counts as lower if it is below this fraction of the lowest."""
_STEP_TOLERANCE = 1e-3
"""A short round's step, in initial scales, that counts as none."""
_STATIONARY_ROUND_COUNT = 2
"""Consecutive short rounds without a step that end `pretune`'s short rounds."""
_RESIDUAL_TOLERANCE = 0.01
"""A short round's residual that counts as none, relative to the effect of one initial scale."""
_MIN_SPREAD = 1e-6
"""The narrowest ensemble, in initial scales, whose differences stay above round-off."""
_MIN_SHORT_SIZE = 1e-100
_MAX_CONVERGED_MISFIT = 2
"""An ensemble that does not span all parameters may converge only below this misfit."""
_NOISE_TEST, _EXACT_FIT_TEST = (0.3, 10), (0.005, 3)
"""The significance level, and the noise's degrees of freedom, in the test for convergence. An exact
fit of short runs is far more precise than a long round, so it takes more evidence to leave it."""


@dataclass(frozen=True)
class ScheduleState:
    mean: Annotated[Array, Key("mean")]
    """In unconstrained coordinates."""
    covariance_sqrt: Annotated[Array, Key("root")]
    """Of the search covariance, which sets the ensemble's spread and is not an uncertainty."""
    long_round_count: Annotated[int, Key("long_rounds")] = 0
    short_round_count: Annotated[int, Key("short_rounds")] = 0
    stationary_round_count: Annotated[int, Key("settled")] = 0
    """Consecutive short rounds that have not moved the mean."""
    is_exact: Annotated[bool, Key("exact")] = False
    """Whether the last round was short, stationary, and left a negligible residual."""
    best_misfit: Annotated[float, Key("best_misfit")] = np.inf
    best_round: Annotated[int, Key("best_round")] = 0
    stop_reason: Annotated[StopReason, Key("stop_reason")] = ""


@dataclass(frozen=True)
class FixedSchedule(Optimizer[ScheduleState]):
    problem: InverseProblem
    design: EnsembleDesign
    schedule: Literal["ergodic", "alternating", "block", "pretune"]
    block_size: int
    process_noise: Literal["current", "prior"]
    short_noise: float
    """The noise of short runs, as a fraction of each observation's root mean square."""

    def create_state(self, start: Array) -> ScheduleState:
        """Return the state before any run, at the physical values `start`."""
        return ScheduleState(self.problem.space.to_unconstrained(start), np.diag(self._scales))

    def ask(self, state: ScheduleState, random: np.random.Generator) -> Proposal:
        """Return the ensemble of the predicted mean and covariance of `state`."""
        design = self.design.draw_points(len(state.mean), random)
        points = state.mean + design @ self._predict_covariance_sqrt(state).T
        return Proposal(self._choose_configuration(state), self._to_values(points), context=points)

    def tell(self, state: ScheduleState, proposal: Proposal, outputs: Array) -> ScheduleState:
        """Return `state` after the Kalman update with the `outputs` of `proposal`."""
        problem, sqrt = self.problem, self._predict_covariance_sqrt(state)
        design = np.linalg.solve(sqrt, (proposal.context - state.mean).T).T
        if proposal.configuration == LONG:
            is_usable = find_usable_runs(outputs[:, 0], problem.target, problem.noise.sd)
            outputs = (
                outputs if is_usable.all() else np.where(is_usable[:, None, None], outputs, np.nan)
            )
        else:
            outputs = problem.mask_unusable_forecasts(outputs)
        response = Linearization.fit(design, self._whiten_outputs(proposal.configuration, outputs))
        jacobian, residuals = (
            rows.reshape(len(rows), -1) for rows in (response.jacobian, response.residuals)
        )
        innovation = -np.nan_to_num(response.center).ravel()
        shift, contraction = compute_kalman_update(jacobian, residuals, innovation)
        mean = np.clip(state.mean + sqrt @ shift, *problem.space.get_step_bounds(state.mean))
        updated = replace(state, mean=mean, covariance_sqrt=sqrt @ contraction)
        if proposal.configuration == LONG:
            inflation = self._estimate_noise_inflation(design, outputs[:, 0])
            return self._finish_long_round(state, updated, jacobian, innovation, inflation)
        return self._finish_short_round(
            state, updated, np.linalg.solve(sqrt.T, jacobian), innovation
        )

    def get_result(self, state: ScheduleState) -> CalibrationResult:
        """Return the mean of `state`. The search covariance gives no posterior."""
        return CalibrationResult(self._to_values(state.mean), state.stop_reason)

    def is_finished(self, state: ScheduleState) -> bool:
        """Return whether `state` has converged or stalled."""
        return bool(state.stop_reason)

    @property
    def _scales(self) -> Array:
        return self.problem.space.get_scales(self.problem.space.start)

    def _to_values(self, points: Array) -> Array:
        return self.problem.space.round_integers(self.problem.space.to_constrained(points))

    def _choose_configuration(self, state: ScheduleState) -> str:
        """Return whether the round after `state` is long or short."""
        if self.schedule == "ergodic":
            return LONG
        if self.schedule == "pretune":
            is_pretuned = (
                state.long_round_count
                or state.stationary_round_count >= _STATIONARY_ROUND_COUNT
                or state.short_round_count >= MAX_SHORT_ROUNDS
            )
            return LONG if is_pretuned else SHORT
        block_size = self.block_size if self.schedule == "block" else 1
        round_count = state.long_round_count + state.short_round_count
        return LONG if round_count // block_size % 2 else SHORT

    def _predict_covariance_sqrt(self, state: ScheduleState) -> Array:
        """Add process noise to the covariance of `state` (eq. 5)."""
        scales = self._scales
        if self.process_noise == "prior":
            return compute_cholesky_factor(np.hstack([state.covariance_sqrt, np.diag(scales)]))
        # Doubling alone would diverge in unidentifiable directions, and underflow in precise ones.
        axes, spreads, _ = np.linalg.svd(state.covariance_sqrt / scales[:, None])
        return compute_cholesky_factor(
            scales[:, None] * axes * np.clip(spreads, _MIN_SPREAD, 1) * np.sqrt(2)
        )

    def _whiten_outputs(self, configuration: str, outputs: Array) -> Array:
        """Return the `outputs` of `configuration` minus the target, in units of the noise."""
        problem = self.problem
        if configuration == LONG:
            return problem.noise.whiten_compactly(outputs[:, 0], origin=problem.target)[:, None]
        sizes = np.maximum(problem.compute_short_rms(problem.short_target), _MIN_SHORT_SIZE)
        return (outputs - problem.short_target) / (self.short_noise * sizes)

    def _estimate_noise_inflation(self, design: Array, outputs: Array) -> float:
        """Return the factor by which the noise is understated along the ensemble's Jacobian."""
        is_finished = np.isfinite(outputs.sum(1))
        anomalies = design[is_finished] - design[is_finished].mean(0)
        weights = np.linalg.pinv(anomalies, DESIGN_RANK_TOLERANCE)
        finished = outputs if is_finished.all() else outputs[is_finished]
        return max(1, self.problem.noise.estimate_inflation(weights, finished))

    def _finish_short_round(
        self, old: ScheduleState, new: ScheduleState, jacobian: Array, innovation: Array
    ) -> ScheduleState:
        """Return `new` with the counts of a short round that began at `old`."""
        is_stationary = np.all(np.abs(new.mean - old.mean) < _STEP_TOLERANCE * self._scales)
        effect = np.mean((self._scales[:, None] * jacobian) ** 2)
        new = replace(
            new,
            short_round_count=old.short_round_count + 1,
            stationary_round_count=old.stationary_round_count + 1 if is_stationary else 0,
            is_exact=bool(
                is_stationary and np.mean(innovation**2) < _RESIDUAL_TOLERANCE**2 * effect
            ),
        )
        if self.schedule == "pretune" and self._choose_configuration(new) == LONG:
            return replace(new, covariance_sqrt=np.diag(self._scales))
        return new

    def _finish_long_round(
        self,
        old: ScheduleState,
        new: ScheduleState,
        jacobian: Array,
        innovation: Array,
        inflation: float,
    ) -> ScheduleState:
        """Return `new`, converged if the `jacobian` explains no more of `innovation` than noise."""
        new = replace(
            new, long_round_count=old.long_round_count + 1, stationary_round_count=0, is_exact=False
        )
        misfit = float(innovation @ innovation) / len(self.problem.target)
        if misfit < _IMPROVEMENT_FACTOR * old.best_misfit:
            new = replace(new, best_misfit=misfit, best_round=new.long_round_count)
        eigenvalues, eigenvectors = compute_truncated_eigh(jacobian @ jacobian.T)
        explained = np.sum((eigenvectors.T @ (jacobian @ innovation)) ** 2 / eigenvalues)
        has_full_rank = len(eigenvalues) == min(len(jacobian), len(self.problem.target))
        level, degrees_of_freedom = _EXACT_FIT_TEST if old.is_exact else _NOISE_TEST
        rank = max(1, len(eigenvalues))
        is_noise = explained / inflation <= rank * fdtri(rank, degrees_of_freedom, 1 - level)
        if is_noise and (has_full_rank or misfit < _MAX_CONVERGED_MISFIT):
            return replace(
                new, mean=old.mean if old.is_exact else new.mean, stop_reason="converged"
            )
        if new.long_round_count - new.best_round >= MAX_STALLED_ITERATIONS:
            return replace(new, stop_reason="stalled")
        return new
