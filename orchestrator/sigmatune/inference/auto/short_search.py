"""The fit of short runs: regularised unscented Kalman updates on the model's real output.

The error of a short forecast is unknown, so the residual stands in for it, with one size for each
observation. The fit begins with one start state, and takes more only if they can change it.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.auto.state import ShortEstimate, ShortState
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.kalman.update import (
    EnsembleDesign,
    Linearization,
    compute_kalman_update,
    compute_truncated_eigh,
)
from sigmatune.inference.method import NoUsableRunsError
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class ShortSearch:
    """Plans short rounds with the sigma points or ensembles of `design`."""

    problem: InverseProblem
    design: EnsembleDesign

    def create_state(self, start: Array) -> ShortState:
        """Return the state before any short run, at the physical values `start`."""
        point, count = self._coordinates.to_points(start), len(start)
        estimate = ShortEstimate(start, np.zeros((0, count)))
        is_finished = not len(self.problem.short_target)
        return ShortState(
            point,
            point,
            point,
            np.zeros((count, 0, 0)),
            np.zeros((0, 0)),
            estimate,
            is_finished=is_finished,
        )

    def propose_values(self, state: ShortState, random: np.random.Generator) -> Array:
        """Return the physical values of the next ensemble, whose first member is the mean."""
        coordinates, space = self._coordinates, self.problem.space
        unit_steps = space.is_integer / coordinates.compute_derivatives(state.mean)
        offsets = self.design.draw_points(len(state.mean), random) * np.maximum(
            state.spread, unit_steps / 2
        )
        return coordinates.to_valid_values(state.mean + offsets)

    def tell(self, state: ShortState, values: Array, outputs: Array) -> ShortState:
        """Take the `outputs` (member, start state, output) of the ensemble at `values`."""
        points, target = (
            self._coordinates.to_points(values),
            self.problem.short_target[: outputs.shape[1]],
        )
        # Costs of different start states do not compare.
        if state.jacobian.shape[1:] != target.shape:
            state = replace(
                state,
                jacobian=np.zeros((len(state.mean), *target.shape)),
                best_cost=np.inf,
                difference_count=0,
            )
        offsets, step_norm = points - points[0], float(np.linalg.norm(points[0] - state.best))
        can_retreat = state.best_cost < np.inf and step_norm > OPTIONS.short_tolerance
        state = replace(state, round_count=state.round_count + 1, start_count=len(target))
        try:
            # The last Jacobian remains in the directions that this ensemble does not span.
            response = Linearization.fit(
                offsets,
                self.problem.mask_unusable_forecasts(outputs)
                - np.tensordot(offsets, state.jacobian, 1),
            )
        except NoUsableRunsError:
            if can_retreat:
                return self._reject_step(state, step_norm)
            if len(target) < len(self.problem.short_target):  # the start state may be the cause
                return replace(state, start_count=len(self.problem.short_target))
            raise
        residual = target - response.center
        cost = 2 * np.mean(np.log(self._estimate_noise(residual)))
        is_run = np.isfinite(outputs).all(2).any(1)
        moved = replace(
            state,
            best=points[0],
            best_cost=cost,
            residual=residual,
            jacobian=state.jacobian + response.jacobian,
            radius=max(state.radius, OPTIONS.radius_growth * step_norm),
            difference_count=state.difference_count + int(np.linalg.matrix_rank(offsets[is_run])),
        )
        # A step along a curved valley fits worse, yet is nearer to the minimum. That shows in a
        # shorter undamped step from its end, which is Deuflhard's natural monotonicity test.
        undamped = self._update_mean(
            replace(moved, radius=OPTIONS.undamped_radius), response.residuals
        )
        distance = float(np.linalg.norm(undamped.mean - moved.best))
        is_worse = cost > state.best_cost + OPTIONS.short_cost_allowance / residual.size
        if can_retreat and is_worse and distance >= state.distance:
            return self._reject_step(state, step_norm)
        state = replace(moved, distance=distance)
        return self._assess_convergence(self._update_mean(state, response.residuals))

    @cached_property
    def _coordinates(self) -> SearchCoordinates:
        return SearchCoordinates.from_space(self.problem.space)

    def _estimate_noise(self, residual: Array) -> Array:
        """Return for each output the size of its observation's `residual`, above round-off."""
        floor = OPTIONS.short_round_off * self.problem.compute_short_rms(self.problem.short_target)
        return np.maximum(self.problem.compute_short_rms(residual), floor + OPTIONS.min_short_noise)

    def _whiten_outputs(self, state: ShortState, array: Array) -> Array:
        """Return `array` (..., start state, output) over the noise, without failed start states."""
        is_known = np.isfinite(state.residual).all(1)
        return array[..., is_known, :] / self._estimate_noise(state.residual)

    def _measure_noise(self, state: ShortState) -> float:
        """Return the variance along the Jacobian of the residual that no step can remove."""
        jacobian = self._whiten_outputs(state, state.jacobian)
        residual = self._whiten_outputs(state, state.residual)
        step = np.linalg.lstsq(jacobian.reshape(len(jacobian), -1).T, residual.ravel())[0]
        return _estimate_score_variance(jacobian, residual - np.tensordot(step, jacobian, 1))

    def _reject_step(self, state: ShortState, step_norm: float) -> ShortState:
        """Return to the best point, and take a step that is shorter than `step_norm`."""
        state = replace(state, radius=step_norm / OPTIONS.radius_reduction)
        state = self._update_mean(state, np.zeros((0, *state.residual.shape)))
        return replace(state, is_finished=state.round_count >= OPTIONS.max_short_rounds)

    def _update_mean(self, state: ShortState, linearization_residuals: Array) -> ShortState:
        """Apply the Kalman update at the best point, with a prior that keeps it in the radius."""
        count, coordinates = len(state.best), self._coordinates
        residual = self._whiten_outputs(state, state.residual).ravel()
        jacobian = self._whiten_outputs(state, state.jacobian).reshape(count, -1)
        curvature = self._whiten_outputs(state, linearization_residuals).reshape(-1, len(residual))
        # The noise is the part of the residual that no step can remove.
        scale = np.sqrt(max(self._measure_noise(state), OPTIONS.min_unexplained_variance))
        # The start enters as a further observation, which loosens as the mean moves away.
        offsets = state.origin - state.best
        weights = 1 / (OPTIONS.short_prior_sd * np.maximum(1, np.abs(offsets)))
        jacobian = np.hstack([jacobian / scale, np.diag(weights)])
        residual = np.concatenate([residual / scale, weights * offsets])
        curvature = np.pad(curvature / scale, ((0, 0), (0, count)))
        sd = OPTIONS.short_search_sd * state.radius
        for _ in range(OPTIONS.max_short_halvings):
            step = sd * compute_kalman_update(sd * jacobian, curvature, residual)[0]
            hessian = jacobian @ jacobian.T + np.eye(count) / sd**2
            step = coordinates.solve_step(state.best, hessian, -hessian @ step, coordinates.bounds)
            if np.linalg.norm(step) <= state.radius:
                break
            sd /= 2
        values = coordinates.to_valid_values(state.best + step)
        spread = np.clip(np.linalg.norm(step) / OPTIONS.short_spread_ratio, *OPTIONS.short_spread)
        estimate = replace(state.estimate, values=values)
        return replace(
            state, mean=coordinates.to_points(values), spread=float(spread), estimate=estimate
        )

    def _assess_convergence(self, state: ShortState) -> ShortState:
        """Record the precision of the mean, and finish or add start states if it has converged."""
        step, count = state.mean - state.best, len(state.mean)
        jacobian, residual = (
            self._whiten_outputs(state, state.jacobian),
            self._whiten_outputs(state, state.residual),
        )
        change = np.tensordot(step, jacobian, 1)
        precision_sqrt = _estimate_precision_sqrt(
            jacobian, residual - change, float(np.linalg.norm(step))
        )
        norms = np.linalg.norm(precision_sqrt, axis=1)
        is_exact = bool(len(norms) and norms.min() > 1 / OPTIONS.short_tolerance)
        estimate = ShortEstimate(state.estimate.values, precision_sqrt, is_exact, len(residual))
        state = replace(state, estimate=estimate, is_finished=False)
        gain = np.sum(change**2) / max(1, self._measure_noise(state))
        is_negligible = np.linalg.norm(step) < OPTIONS.short_tolerance
        is_converged = is_negligible or gain < OPTIONS.short_step_cost
        available, is_identified = len(self.problem.short_target), is_exact and len(norms) == count
        if state.round_count >= OPTIONS.max_short_rounds:
            return replace(state, is_finished=True)
        if state.start_count == 1 < available and (
            is_converged or state.round_count >= OPTIONS.max_short_rounds / 2
        ):
            return replace(state, start_count=2 if is_identified else available)
        if state.start_count < available and not is_identified and state.start_count > 1:
            return replace(state, start_count=available)
        return replace(
            state,
            is_finished=bool(
                is_converged and state.difference_count >= self._count_required_differences(count)
            ),
        )

    def _count_required_differences(self, parameter_count: int) -> int:
        """Return how many directions must have been differenced before the Jacobian is trusted."""
        points = self.design.draw_points(parameter_count, np.random.default_rng(0))
        is_complete = np.linalg.matrix_rank(points) == parameter_count
        return parameter_count * (1 if is_complete else OPTIONS.short_coverage)


def _decompose_jacobian(jacobian: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of the information that `jacobian` holds."""
    flat = jacobian.reshape(len(jacobian), -1)
    return compute_truncated_eigh(flat @ flat.T, OPTIONS.min_sensitivity**2)


def _estimate_score_variance(jacobian: Array, residual: Array) -> float:
    """Return the variance along `jacobian` of the errors that a fit has left as `residual`.

    `jacobian` (parameter, start state, output) and `residual` are whitened. The outputs of one
    forecast share their errors, so the start states are the independent cases.
    """
    eigenvalues, eigenvectors = _decompose_jacobian(jacobian)
    scores = np.einsum("pso,so->sp", jacobian, residual) @ eigenvectors / np.sqrt(eigenvalues)
    start_count, rank = len(residual), max(1, len(eigenvalues))
    between_starts = np.sum(scores**2) / rank * start_count / max(1, start_count - 1)
    within_starts = np.sum(residual**2) / max(1, residual.size - rank)
    return float(max(between_starts, within_starts)) + _estimate_bias_variance(residual)


def _estimate_bias_variance(residual: Array) -> float:
    """Return what an error that all start states share adds to that variance.

    It neither averages out over the start states of `residual` nor shows in their scatter. Its
    part along the Jacobian has been fitted, and is taken to be like the rest, however smooth.
    """
    start_count, bias = len(residual), residual.mean(0)
    if start_count < 2 or len(bias) < OPTIONS.min_spectrum_size or not bias.any():
        return 0
    excess = float(start_count * np.mean(bias**2) - np.mean(residual.var(0, ddof=1)))
    correlation = np.clip(bias[1:] @ bias[:-1] / (bias @ bias), 0, OPTIONS.max_bias_correlation)
    return float(max(0, excess) * (1 + correlation) / (1 - correlation))


def _estimate_precision_sqrt(jacobian: Array, residual: Array, step_norm: float) -> Array:
    """Return (direction, parameter): a square root of the fit's precision where it identifies."""
    eigenvalues, eigenvectors = _decompose_jacobian(jacobian)
    small_sample_factor = 1 + 2 / len(residual)  # as for Student's t
    noise = small_sample_factor * _estimate_score_variance(jacobian, residual)
    linearization_error = OPTIONS.short_linearization_error * min(
        step_norm, OPTIONS.short_tolerance
    )
    sd = np.sqrt(noise / eigenvalues + linearization_error**2 + OPTIONS.jitter)
    return (eigenvectors / sd).T[sd < OPTIONS.identifiable_sd]
