"""What all long runs together show: the emulator, and the objective evaluated on it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
lazy from scipy.special import chdtri

from sigmatune._support.types import Array
from sigmatune.inference.auto.state import LongState
from sigmatune.inference.covariance import Covariance
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.emulator.failures import FailureModel, is_nearer_to_failure
from sigmatune.inference.emulator.gaussian_process import Emulator
from sigmatune.inference.emulator.kernel import NOISE
from sigmatune.inference.emulator.residual_split import ResidualSplit
from sigmatune.inference.emulator.residuals import ResidualAnalysis
from sigmatune.inference.emulator.surrogate import GaussianTerm, Surrogate
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class Optimum:
    """The minimum of the objective on the emulator."""

    point: Array
    surrogate: Surrogate
    """The objective that `point` minimises."""
    analysis: ResidualAnalysis
    short_runs_agree: bool


@dataclass(frozen=True)
class LongFit:
    """The emulator of the long runs in `state`, of which at least one must be usable."""

    problem: InverseProblem
    state: LongState

    @cached_property
    def coordinates(self) -> SearchCoordinates:
        return self._initial_coordinates.expand_to(self.state.runs.values)

    @cached_property
    def covariance(self) -> Covariance:
        """That of a run minus the target, estimated with the members' windows if not stated."""
        errors = self.problem.error_model
        if errors.estimates_noise and self._noise_series:
            return errors.build_covariance(self._noise_series)
        return errors.covariance

    @cached_property
    def window_anomalies(self) -> Array:
        """(window, output): the best run's whitened windows about their mean, if it has any."""
        if not (series := self._noise_series):
            return np.zeros((0, len(self.problem.target)))
        anomalies = self.covariance.whiten(series[0] - series[0].mean(0))
        is_variable = np.mean(anomalies**2) > OPTIONS.min_window_noise_share * self._stated_noise
        return anomalies if is_variable else anomalies[:0]

    @cached_property
    def emulator(self) -> Emulator:
        runs, target = self.state.runs, self.problem.target
        residuals = self.covariance.whiten_compactly(runs.outputs, origin=target)
        if residuals.shape[1] > len(residuals):
            residuals = np.linalg.qr(residuals.T, mode="r").T
        return Emulator.fit(
            self.coordinates.to_points(runs.values),
            residuals,
            len(target),
            expected_noise=self._expected_noise,
            length_fractions=runs.length_fractions,
            transients=runs.transients,
            log_hyperparameters=self.state.log_hyperparameters,
            harmonic_count=self.state.harmonic_count,
        )

    @property
    def is_rough(self) -> bool:
        """Whether the kernel is the one that resolves kinks."""
        return self.state.harmonic_count == OPTIONS.rough_harmonic_count

    @property
    def may_hide_kink(self) -> bool:
        """Whether the smooth kernel has more noise than is stated, or leaves a local minimum."""
        if self.is_rough:
            return False
        max_noise = OPTIONS.max_smooth_noise_ratio * max(self._stated_noise, self._expected_noise)
        is_noise_stated = not self.problem.error_model.estimates_noise
        return (is_noise_stated and self.emulator.kernel.noise_variance > max_noise) or (
            not self.optimum.analysis.is_within_noise and self.residual_split.suggests_local_minimum
        )

    def refit_with_rough_kernel(self) -> LongFit:
        """Return the fit whose kernel resolves a kink. Further runs must then test it."""
        logs = self.emulator.kernel.log_hyperparameters.copy()
        logs[NOISE] = np.log(self._expected_noise)
        state = replace(
            self.state,
            log_hyperparameters=logs,
            harmonic_count=OPTIONS.rough_harmonic_count,
            settled_round_count=0,
            rival_run_count=0,
        )
        return LongFit(self.problem, state)

    @cached_property
    def surrogate(self) -> Surrogate:
        """The objective with the errors as stated, and the short runs at their own precision."""
        coordinates, short = self.coordinates, self.state.short
        failed = coordinates.to_points(self.state.runs.failed_values)
        failures = FailureModel.fit(self.emulator.runs.points, failed)
        rows = short.precision_sqrt * coordinates.widths / self._initial_coordinates.widths
        term = GaussianTerm(coordinates.to_points(short.values), rows)
        return Surrogate(self.emulator, coordinates, failures, term)

    @cached_property
    def variance_weight(self) -> float:
        """The multiple of the emulator's variance in the cost: the best run's misfit, limited.

        If the runs vary in no more directions than there are parameters, a wrong gradient cannot
        take an unreachable part of the residual for a response, and the least multiple serves.
        """
        emulator = self.emulator
        best = emulator.residuals[emulator.best_index]
        rank = np.linalg.matrix_rank(emulator.residuals - best, rtol=OPTIONS.rank_tolerance)
        misfit = best @ best / emulator.output_count if rank > len(self.state.estimate) else 0
        return float(np.clip(misfit, *OPTIONS.variance_weights))

    @cached_property
    def optimum(self) -> Optimum:
        """The best point, searched for from the last estimate and from the best run."""
        emulator, weight = self.emulator, self.variance_weight
        starts = [
            self.coordinates.to_points(self.state.estimate),
            emulator.runs.points[emulator.best_index],
        ]
        surrogate = self.surrogate.drop_short_term()
        point, _ = surrogate.minimize(starts, weight)
        analysis = self.analyze_point(point)
        if not self.surrogate.has_prior_terms:
            return Optimum(point, surrogate, analysis, short_runs_agree=True)
        # The balance between the runs and the prior depends on the size of the runs' errors.
        scale = analysis.error_variance
        surrogate = replace(surrogate, transform=analysis.build_transform(), cost_scale=scale)
        point, _ = surrogate.minimize([point], weight)
        short_runs_agree = True
        if rank := len((term := self.surrogate.short_term).rows):
            joint = replace(surrogate, short_term=term)
            joint_point, _ = joint.minimize([term.mean, point], weight)
            excess = joint.compute_cost(joint_point) - surrogate.compute_cost(point)
            # Errors that are inflated for a persistently poor fit would excuse any disagreement.
            is_early = len(emulator.residuals) < OPTIONS.min_overruling_runs * (len(point) + 1)
            if is_early or analysis.is_within_noise:
                excess /= scale
            short_runs_agree = bool(excess < chdtri(rank, OPTIONS.agreement_probability))
            if not short_runs_agree:
                joint = replace(joint, short_term=_allow_bias(term, point))
                joint_point, _ = joint.minimize([point], weight)
            point, surrogate = joint_point, joint
        return Optimum(point, surrogate, self.analyze_point(point), short_runs_agree)

    @cached_property
    def residual_split(self) -> ResidualSplit:
        """That at `optimum`."""
        return ResidualSplit.compute(self.optimum.analysis)

    @cached_property
    def has_inert_parameter(self) -> bool:
        """Whether an unbounded parameter has shown no effect, which may begin beyond the runs."""
        responses = np.sum(self.emulator.linearize(self.optimum.point)[0][1:] ** 2, axis=1)
        is_unbounded = np.isinf(self.coordinates.bounds).any(0)
        return bool(np.any(is_unbounded & (responses < self.emulator.output_count)))

    @cached_property
    def is_limited_by_failures(self) -> bool:
        """Whether a better fit than the estimate's is predicted where runs have failed."""
        runs, start = self.emulator.runs.points, self.coordinates.to_points(self.state.estimate)
        if not len(failed := self.coordinates.to_points(self.state.runs.failed_values)):
            return False
        unlimited = replace(self.optimum.surrogate, failures=FailureModel.fit(runs, failed[:0]))
        point, cost = unlimited.minimize([start], self.variance_weight)
        gain = unlimited.compute_cost(start, self.variance_weight) - cost
        is_excluded = bool(self.surrogate.failures.compute_log_odds(point) > 0)
        return gain > OPTIONS.min_excluded_gain and (
            is_excluded or is_nearer_to_failure(point, runs, failed)
        )

    @cached_property
    def best_run_index(self) -> int:
        """The run of lowest cost, among those of full length if there are any.

        A shortened run may seem to fit only because of its noise or its warm start.
        """
        emulator = self.emulator
        terms = self.optimum.surrogate.build_residuals(emulator.runs.points, emulator.residuals)
        return int(np.lexsort([np.sum(terms**2, axis=1), emulator.runs.length_fractions < 1])[0])

    @cached_property
    def is_estimate_confirmed(self) -> bool:
        """Whether a full-length run at the estimate fits as well as the emulator says."""
        runs, analysis = self.state.runs, self.optimum.analysis
        index = runs.find_full_length_run(self.state.estimate)
        if index is None or self.contradicts_emulator(index):
            return False
        is_rejected = any(test.is_rejected for test in analysis.test_run(runs.outputs[index]))
        return not (is_rejected and analysis.is_within_noise)

    def build_posterior_objective(self, analysis: ResidualAnalysis) -> Surrogate:
        """Return the objective as -2 log density, with the errors that `analysis` has measured."""
        return replace(self.optimum.surrogate, transform=analysis.build_transform(), cost_scale=1)

    def analyze_point(self, point: Array) -> ResidualAnalysis:
        """Return the errors of the fit at `point`."""
        problem, outputs = self.problem, self.state.runs.outputs
        return ResidualAnalysis(
            self.emulator, point, outputs, problem.target, problem.error_model, self.covariance
        )

    def contradicts_emulator(self, index: int) -> bool:
        """Return whether run `index` fits worse than the other runs predict, beyond noise."""
        emulator, count = self.emulator, self.emulator.output_count
        if len(emulator.residuals) == 1:
            return False
        predicted, variance = (array[index] for array in emulator.predict_left_out())
        noise = emulator.kernel.compute_noise(np.zeros(()), emulator.runs.length_fractions[index])
        variance = min(variance, 1 + float(noise))  # an uncertain prediction is no excuse
        squares, correlation = predicted @ predicted, count / emulator.independent_output_count
        sd = np.sqrt(correlation * variance * (4 * squares + 2 * count * variance))
        excess = np.sum(emulator.residuals[index] ** 2) - squares - count * variance
        return bool(excess > OPTIONS.contradiction_sd * sd + 1)

    @cached_property
    def _noise_series(self) -> list[Array]:
        """The windows of those of the best runs that have enough to measure their noise."""
        series = self.state.runs.window_series
        return [windows for windows in series if len(windows) >= OPTIONS.min_window_count]

    @cached_property
    def _initial_coordinates(self) -> SearchCoordinates:
        return SearchCoordinates.from_space(self.problem.space)

    @cached_property
    def _expected_noise(self) -> float:
        """The whitened variance of a run: from the best run's windows, or else as stated."""
        anomalies = self.window_anomalies
        if not len(anomalies) or self.problem.error_model.estimates_noise:
            return self._stated_noise
        return float(anomalies.var(0, ddof=1).mean()) / self.problem.run_lengths.window_count

    @cached_property
    def _stated_noise(self) -> float:
        """The whitened variance of a run, if it has the largest share that it may have."""
        errors = self.problem.error_model
        return max(float(np.mean(errors.max_run_shares * errors.weights)), OPTIONS.jitter)


def _allow_bias(term: GaussianTerm, point: Array) -> GaussianTerm:
    """Return `term` with its squared distance from `point` added to each direction's variance."""
    _, singular_values, directions = np.linalg.svd(term.rows, full_matrices=False)
    bias = np.sum((directions @ (point - term.mean)) ** 2)
    return replace(term, rows=directions / np.sqrt(singular_values**-2 + bias)[:, None])
