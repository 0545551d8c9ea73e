"""A twin experiment's target, produced by runs at the true parameters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sigmatune._support.names import LONG, SHORT
from sigmatune._support.types import Array
from sigmatune.campaign.directory import TRUTH_LONG, TRUTH_SHORT, TRUTH_STATES
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.config.sections import TruthSettings
from sigmatune.driver.configurations import run_configuration
from sigmatune.driver.results import require_outputs
from sigmatune.driver.runner import Runner
from sigmatune.model import Run, State
from sigmatune.observations.noise import compute_stated_sd
from sigmatune.observations.vectors import Observations, stack_windows
from sigmatune.problem.registry import count_start_states

TRUTH_ROUND = 0
"""Keys the truth's random streams. A method's rounds count from 1."""
_FIRST_TRAINING_MEMBER = 3
"""Keys the seeds of the training runs, apart from those of other runs in the truth's round."""
_START_STATES_PER_MEMBER = 4


def generate_target(experiment: Experiment, runner: Runner) -> Target:
    """Return the target of the twin `experiment`, running with `runner` what is not yet done."""
    assert experiment.truth
    generate = _generate_means if experiment.likelihood.uses_time_means else _generate_snapshots
    return generate(experiment, experiment.truth, runner)


def build_snapshot_run(experiment: Experiment) -> Run:
    """Return a long run that gives snapshots at the likelihood's sample times."""
    run = experiment.configurations[LONG].build_run()
    return replace(run, windows=experiment.likelihood.window_count, sampled=True)


def add_measurement_noise(values: Array, relative_sd: float, random: np.random.Generator) -> Array:
    """Return `values` with independent relative errors of standard deviation `relative_sd`."""
    return values * random.normal(1, relative_sd, values.shape) if relative_sd else values


def _generate_means(experiment: Experiment, truth: TruthSettings, runner: Runner) -> Target:
    """Return the truth run's window means, and forecasts from evenly spaced states of it."""
    configuration, state_count = experiment.truth_configuration, count_start_states(experiment)
    run = configuration.build_run(truth.parameters, experiment.derive_seed(TRUTH_ROUND, 0))
    run = replace(run, windows=experiment.truth_window_count, keep_states=state_count > 0)
    results = run_configuration(runner, TRUTH_LONG, configuration, [run], is_long=True)
    (output,) = require_outputs(results, "The truth run")
    positions = np.linspace(len(output.states) - 1, 0, state_count, endpoint=False)
    states = [output.states[int(np.ceil(position))] for position in positions]
    short, states = _generate_forecasts(experiment, truth, runner, states) if states else ({}, [])
    return Target({LONG: output.observed, SHORT: short}, states, results[0].core_hours)


def _generate_forecasts(
    experiment: Experiment, truth: TruthSettings, runner: Runner, start_states: Sequence[State]
) -> tuple[Observations, list[State]]:
    """Return the short targets from `start_states`, and those states, with `truth`'s noise."""
    configuration = experiment.configurations[SHORT]
    parameters = truth.parameters | truth.short_parameters
    runs = [
        configuration.build_run(parameters, experiment.derive_seed(TRUTH_ROUND, index), state)
        for index, state in enumerate(start_states, 1)
    ]
    results = runner.run_ensemble(TRUTH_SHORT, experiment.truth_adapter, runs, is_long=False)
    outputs = require_outputs(results, "A short truth run")
    random, targets = experiment.create_random(TRUTH_ROUND), {}
    for label, series in stack_windows([output.observed for output in outputs]).items():
        sd = truth.short_noise * np.sqrt(np.mean(series.values**2))
        targets[label] = replace(series, values=random.normal(series.values, sd))
    return targets, [
        random.normal(state, truth.start_noise).tolist() if isinstance(state, list) else state
        for state in start_states
    ]


def _generate_snapshots(experiment: Experiment, truth: TruthSettings, runner: Runner) -> Target:
    """Return training epochs for the correlation likelihood, or the filter's one trajectory."""
    settings, model = experiment.likelihood, experiment.truth_adapter
    epoch_count = 1 if settings.name == "filter" else settings.epochs
    member_count = epoch_count * settings.members
    run_count = {"series": 1, "ensemble": epoch_count, "members": member_count}[settings.training]
    members_per_run, template = member_count // run_count, build_snapshot_run(experiment)
    spin_up, member_length = template.discard or 0, experiment.configurations[LONG].averaging_length
    template = replace(
        template,
        parameters=truth.parameters,
        length=spin_up + members_per_run * member_length,
        windows=members_per_run * template.windows,
    )
    runs = [
        replace(template, seed=experiment.derive_seed(TRUTH_ROUND, _FIRST_TRAINING_MEMBER + index))
        for index in range(run_count)
    ]
    results = runner.run_ensemble(TRUTH_LONG, model, runs, is_long=True)
    snapshots = stack_windows([out.observed for out in require_outputs(results, "A truth run")])
    observations = {LONG: _add_observation_noise(experiment, snapshots), SHORT: {}}
    can_pass_states = model.saves_states and experiment.adapter.takes_states
    if settings.members == 1 or settings.training == "members" or not can_pass_states:
        return Target(observations)
    # The beginning of the first training run is repeated, to save its states.
    state_count = min(members_per_run, _START_STATES_PER_MEMBER * settings.members)
    length = spin_up + state_count * member_length
    run = replace(runs[0], length=length, windows=state_count, keep_states=True)
    results = runner.run_ensemble(TRUTH_STATES, model, [run], is_long=True)
    return Target(observations, require_outputs(results, "A truth run")[0].states)


def _add_observation_noise(experiment: Experiment, snapshots: Observations) -> Observations:
    """Return `snapshots` with `likelihood.noise` and, for the filter, each observation's noise."""
    settings, random, noisy = experiment.likelihood, experiment.create_random(TRUTH_ROUND), {}
    for spec in experiment.configurations[LONG].observe:
        series = snapshots[spec.label]
        values = add_measurement_noise(series.values, settings.noise, random)
        if settings.name == "filter":
            sd = compute_stated_sd(spec, "noise", series)
            values = random.normal(values, sd.reshape(values.shape[1:]))
        noisy[spec.label] = replace(series, values=values)
    return noisy
