"""The samplers' evaluators, which turn runs into a cost or into whitened residuals."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.target import Target
from sigmatune.campaign.training import read_training_features, write_training_features
from sigmatune.config.experiment import Experiment
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.results import RoundResults, RunResult, extract_outputs, require_outputs
from sigmatune.driver.runner import Runner
from sigmatune.driver.truth import TRUTH_ROUND, add_measurement_noise, build_snapshot_run
from sigmatune.execution.placement import get_available_cores_per_node
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.likelihoods.filtering import KalmanFilter
from sigmatune.inference.method import Proposal
from sigmatune.model import InProcessModel, Result, State
from sigmatune.observations.vectors import (
    Observations,
    flatten_observations,
    get_observation_indices,
)
from sigmatune.problem.held_out import select_fitted_outputs, select_fitted_target
from sigmatune.problem.objective import build_problem, get_stated_errors
from sigmatune.problem.registry import SamplerSpec
lazy from sigmatune.inference.likelihoods.correlation import CorrelationIntegral

_FILTER_TOLERANCE_SD = 4
"""The filter is overconfident if its mean squared innovation exceeds 1 by this many sd."""
_FILTER_REFERENCE_MEMBER = 2
"""Keys the seed of the filter's reference run, apart from those of the truth runs."""


class Likelihood(Evaluator):
    """Its `evaluate` gives method outputs of shape (point, 1, output)."""

    output_kind: ClassVar[Literal["cost", "residuals"]] = "residuals"

    @property
    def target_share(self) -> float | None:
        """The target's fraction of the residuals' variance, if the rest is a nuisance."""
        return None

    def diagnose(self, estimate: Array) -> Sequence[Diagnostic]:
        """Return whether the likelihood's own assumptions hold at `estimate`."""
        return ()

    def convert_means(self, means: Array) -> Array | None:
        """Return the method outputs for long runs with the time `means`, if those suffice."""
        return None


class GaussianLikelihood(Likelihood):
    """Compares time means. With several parts, the cost is the mean of their costs."""

    @cached_property
    def problem(self) -> InverseProblem:
        return build_problem(self.experiment, self.target)

    @property
    def target_share(self) -> float:
        return self.problem.target_share

    def convert_means(self, means: Array) -> Array | None:
        return self._compute_residuals(means) if self.experiment.likelihood.parts == 1 else None

    def evaluate(self, proposal: Proposal, round_number: int, ensemble_name: str) -> RoundResults:
        experiment, point_count = self.experiment, len(proposal.points)
        configuration, part_count = experiment.configurations[LONG], experiment.likelihood.parts
        template, part_length = (
            self.build_template(LONG),
            configuration.averaging_length / part_count,
        )
        residuals = np.full((point_count, part_count, len(self.problem.target)), np.nan)
        by_point: list[list[RunResult]] = [[] for _ in range(point_count)]
        start_states: list[list[State | None]] = [[None] for _ in range(point_count)]
        active_indices, saved_lengths = list(range(point_count)), np.zeros(point_count)
        for part in range(part_count):
            spin_up, parts_left = 0 if part else configuration.discard or 0, part_count - 1 - part
            part_template = replace(
                template, length=spin_up + part_length, discard=spin_up, keep_states=parts_left > 0
            )
            runs = experiment.build_runs(
                part_template, proposal.points, round_number, start_states, part * point_count
            )
            name = f"{ensemble_name}-{part + 1}" if part_count > 1 else ensemble_name
            active_runs = [runs[index] for index in active_indices]
            results = self.runner.run_ensemble(name, configuration.model, active_runs, is_long=True)
            self.align_target(LONG, results)
            means = extract_outputs(results, self.target.observations[LONG])[:, 0]
            fitted = select_fitted_outputs(experiment, self.target, LONG, means)
            residuals[active_indices, part] = self._compute_residuals(fitted) / part_count**0.5
            for index, result in zip(active_indices, results, strict=True):
                by_point[index].append(result)
                if result.output and result.output.states:
                    start_states[index] = [result.output.states[-1]]
            active_indices = [index for index in active_indices if by_point[index][-1].output]
            if proposal.cost_limits is not None:
                costs = np.sum(residuals[:, : part + 1] ** 2, axis=(1, 2))
                rejected = [i for i in active_indices if costs[i] > proposal.cost_limits[i]]
                saved_lengths[rejected] = parts_left * part_length / configuration.length
                active_indices = [index for index in active_indices if index not in rejected]
            if not active_indices:
                break
        method_outputs = residuals.reshape(point_count, 1, -1)
        stored_outputs = means if part_count == 1 else None
        return RoundResults(by_point, method_outputs, stored_outputs, saved_lengths)

    def _compute_residuals(self, means: Array) -> Array:
        return self.problem.noise.whiten(means - self.problem.target)


class CorrelationLikelihood(Likelihood):
    """Compares the shape of the attractor, by the correlation integral."""

    @cached_property
    def integral(self) -> CorrelationIntegral:
        """Trained on the target's epochs once for each campaign."""
        settings, layout = self.experiment.likelihood, self.target.observations[LONG]
        snapshots, machine = flatten_observations(layout, layout), self.runner.machine
        epochs = self._split_spaces(snapshots.reshape(-1, settings.samples, snapshots.shape[1]))
        owns_cores = machine.mode == "here"  # a login node's cores are shared
        thread_count = get_available_cores_per_node(machine.site)[0] if owns_cores else 1
        integral = CorrelationIntegral(epochs, settings.radii, thread_count)
        path = Campaign(self.runner.directory).training_file
        if (features := read_training_features(path, integral.input_digest)) is not None:
            return replace(integral, stored_training=features)
        write_training_features(path, integral.input_digest, integral.training)
        return integral

    def diagnose(self, estimate: Array) -> Sequence[Diagnostic]:
        gap, max_gap = self.integral.normality
        check = f"chi-square check (largest gap {gap:.2f}, allowed {max_gap:.2f})"
        values = {"gap": gap, "max_gap": max_gap}
        if gap <= max_gap:
            return [
                Diagnostic("normality_passed", f"The training vectors pass the {check}.", values)
            ]
        message = f"The training vectors fail the {check}: take longer runs or more samples."
        return [Diagnostic("normality_failed", message, values)]

    def evaluate(self, proposal: Proposal, round_number: int, ensemble_name: str) -> RoundResults:
        experiment, states, point_count = (
            self.experiment,
            self.target.start_states,
            len(proposal.points),
        )
        random, settings = experiment.create_random(round_number, 1), experiment.likelihood
        start_states = [
            [states[index] for index in random.permutation(len(states))[: settings.members]]
            or [None] * settings.members
            for _ in range(point_count)
        ]
        template = build_snapshot_run(experiment)
        runs = experiment.build_runs(template, proposal.points, round_number, start_states)
        results = self.runner.run_ensemble(ensemble_name, experiment.adapter, runs, is_long=True)
        values = extract_outputs(results, self.target.observations[LONG], settings.window_count)
        samples = add_measurement_noise(values, settings.noise, random)
        samples = samples.reshape(point_count, -1, values.shape[2])
        residuals = np.full((point_count, 1, self.integral.size), np.nan)
        for index in np.flatnonzero(np.isfinite(samples).all(axis=(1, 2))):
            residuals[index] = self.integral.residuals(self._split_spaces(samples[index]), random)
        return RoundResults.from_runs(results, residuals)

    def _split_spaces(self, values: Array) -> list[Array]:
        """Split the last axis of `values` into one array for each observation."""
        ends = np.cumsum([series.size for series in self.target.observations[LONG].values()])
        return np.split(values, ends[:-1], axis=-1)


class FilterLikelihood(Likelihood):
    """Compares one noisy trajectory, by an extended Kalman filter."""

    output_kind = "cost"

    @cached_property
    def kalman_filter(self) -> KalmanFilter:
        """Built from one run, which shows the observed state variables and the states' range."""
        experiment, layout = self.experiment, self.target.observations[LONG]
        template = replace(build_snapshot_run(experiment), keep_states=True)
        points = experiment.space.to_constrained(experiment.space.start)[None]
        runs = experiment.build_runs(
            template, points, TRUTH_ROUND, [[None]], _FILTER_REFERENCE_MEMBER
        )
        results = self.runner.run_ensemble("start", experiment.adapter, runs, is_long=True)
        (output,) = require_outputs(results, "A run at the start values")
        states, observed = np.array(output.states), flatten_observations(output.observed, layout)
        is_same = (observed[:, :, None] == states[:, None]).all(axis=0)  # (output, state variable)
        if not (is_state_variable := is_same.any(axis=1)).all():
            label = [*layout][get_observation_indices(layout)[is_state_variable.argmin()]]
            raise InputError(f"observe {label!r}: the filter can only observe state variables.")
        indices, series = is_same.argmax(axis=1), flatten_observations(layout, layout)
        noise = get_stated_errors(experiment, self.target, "noise")
        initial_mean, initial_sd = states.mean(0), states.std(0) + noise.max()
        initial_mean[indices], initial_sd[indices] = series[0], noise
        model_error = np.full(len(initial_mean), experiment.likelihood.model_error)
        return KalmanFilter(series[1:], indices, noise, model_error, initial_mean, initial_sd)

    def diagnose(self, estimate: Array) -> Sequence[Diagnostic]:
        misfit = self.kalman_filter.misfit(self._create_stepper(estimate[None]))
        if misfit < 1 + _FILTER_TOLERANCE_SD * (2 / self.kalman_filter.series.size) ** 0.5:
            message = "The filter's errors are of the size that it expects."
            return [Diagnostic("filter_consistent", message, {"misfit": misfit})]
        message = (
            f"The filter's squared errors are {misfit:.2g} times what it expects, so the posterior "
            "is too narrow: raise likelihood.model_error."
        )
        return [Diagnostic("filter_overconfident", message, {"misfit": misfit})]

    def evaluate(self, proposal: Proposal, round_number: int, ensemble_name: str) -> RoundResults:
        self.runner.poll()
        start_time, point_count = time.perf_counter(), len(proposal.points)
        costs = self.kalman_filter.costs(self._create_stepper(proposal.points), point_count)
        result = RunResult(Result({}), (time.perf_counter() - start_time) / 3600 / point_count)
        return RoundResults([[result]] * point_count, costs[:, None, None])

    def _create_stepper(self, points: Array) -> Callable[[Array], Array]:
        """Return the function that advances states by one sample, for each row of `points`."""
        experiment, configuration = self.experiment, self.experiment.configurations[LONG]
        assert isinstance(configuration.model, InProcessModel)
        interval = configuration.averaging_length / experiment.likelihood.window_count
        return configuration.model.stepper([*map(experiment.name_values, points)], interval)


class ForecastLikelihood(Likelihood):
    """Scores one forecast, taking each observation's noise to be its own mean squared error."""

    output_kind = "cost"

    @cached_property
    def _layout(self) -> Observations:
        return select_fitted_target(self.experiment, self.target).observations[SHORT]

    @cached_property
    def _final_states(self) -> Array:
        return flatten_observations(self._layout, self._layout)

    def evaluate(self, proposal: Proposal, round_number: int, ensemble_name: str) -> RoundResults:
        results = super().evaluate(proposal, round_number, ensemble_name)
        (start_index,) = self.get_start_indices(proposal)
        indices = get_observation_indices(self._layout)
        errors = results.method_outputs[:, 0] - self._final_states[start_index]
        sums_of_squares = errors**2 @ (indices[:, None] == np.unique(indices))
        costs = np.log(sums_of_squares + 1e-300) @ np.bincount(indices)
        return RoundResults(results.by_row, costs[:, None, None])


_LIKELIHOODS = {
    "gaussian": GaussianLikelihood,
    "correlation": CorrelationLikelihood,
    "filter": FilterLikelihood,
}


def create_likelihood(
    spec: SamplerSpec, experiment: Experiment, target: Target, runner: Runner
) -> Likelihood:
    """Return the evaluator that the sampler `spec` needs for `experiment`."""
    if not spec.has_chains:
        return ForecastLikelihood(experiment, target, runner)
    return _LIKELIHOODS[experiment.likelihood.name](experiment, target, runner)
