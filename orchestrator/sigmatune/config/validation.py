"""Checks across the tables of an experiment that hold whatever its method."""

from datetime import timedelta
from typing import Any

from sigmatune._support.durations import format_duration, to_model_time
from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune._support.toml_io import add_error_context, merge_tables
from sigmatune.config.configuration import Configuration
from sigmatune.config.experiment import Experiment
from sigmatune.config.sections import MIN_WINDOWS
from sigmatune.model import InProcessModel, Model

MAX_SAMPLES = 10_000_000
MAX_STEPS = 2**31 - 1
_STEP_TOLERANCE = 1e-6
"""How far a length, in steps, may be from a whole number."""


def validate_experiment(experiment: Experiment, needs_target: bool) -> None:
    """Raise `InputError` if the tables of `experiment`, each valid alone, are inconsistent.

    Unless its method `needs_target`, it may have no target at all.
    """
    if needs_target or experiment.has_target:
        _validate_targets(experiment)
    _ = experiment.space  # building it checks the bounds and starts
    _validate_lengths(experiment)
    _validate_truth(experiment)
    validate_labels(experiment.configurations[LONG])
    for name, variant in experiment.variants.items():
        with add_error_context(f"configurations.{name}"):
            _validate_lengths(variant)
            _validate_variant_truth(experiment, name)
    _validate_configuration_noise(experiment)


def validate_length(length: timedelta | float, model: Model[Any]) -> None:
    """Raise `InputError` unless `length` is a positive whole number of `model`'s steps."""
    text, step_text = format_duration(length), format_duration(model.step)
    if isinstance(model.step, timedelta) and not isinstance(length, timedelta):
        raise InputError(f'{length:g} needs a unit, as in "{length:g} days".')
    if isinstance(length, timedelta) and not isinstance(model.step, timedelta):
        raise InputError(f"this model's time has no unit, so give a bare number, not {text!r}.")
    step_count = to_model_time(length) / to_model_time(model.step)
    if step_count > MAX_STEPS:
        raise InputError(f"{text} is more than the limit of {MAX_STEPS:,} steps.")
    if abs(step_count - round(step_count)) > _STEP_TOLERANCE or round(step_count) == 0:
        raise InputError(
            f"{text} is {step_count:.8g} steps of {step_text}, and must be a whole number."
        )


def validate_labels(configuration: Configuration) -> None:
    """Raise `InputError` unless `configuration` has observations, all with distinct labels."""
    labels = [spec.label for spec in configuration.observe]
    if not labels:
        raise InputError(f"observe: nothing is observed in {configuration.name} runs.")
    if not configuration.fitted_observe:
        raise InputError(
            f"observe: every observation of the {configuration.name} runs has weight = 0, so "
            "there is nothing to fit."
        )
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"observe: {duplicates[0]!r} occurs twice. Give each its own name.")


def validate_likelihood(experiment: Experiment) -> None:
    """Raise `InputError` if `[likelihood]` does not suit the model or the long run."""
    likelihood, model = experiment.likelihood, experiment.adapter
    if likelihood.parts > 1 and not (model.saves_states and likelihood.uses_time_means):
        raise InputError("likelihood.parts: needs `gaussian`, and an adapter that saves states.")
    if not likelihood.uses_time_means and any(spec.is_held_out for spec in experiment.observe):
        raise InputError(
            f"observe: weight = 0 holds out a time mean, and likelihood {likelihood.name!r} "
            "computes none. Omit that observation."
        )
    if likelihood.members > 1 and likelihood.name != "correlation":
        raise InputError("likelihood.members: only `correlation` pools several runs.")
    if likelihood.samples % likelihood.members:
        raise InputError("likelihood.samples: must be a multiple of likelihood.members.")
    if likelihood.name == "correlation" and likelihood.samples * likelihood.epochs > MAX_SAMPLES:
        raise InputError(f"likelihood.samples: the limit is {MAX_SAMPLES:,} in all epochs.")
    if likelihood.name == "filter":
        if not isinstance(model, InProcessModel) or not model.saves_states:
            raise InputError("likelihood.name: the filter is for the small systems.")
        if any(spec.noise is None for spec in experiment.observe):
            raise InputError("observe: the filter needs the `noise` of each observation.")
    step_count = experiment.configurations[LONG].averaging_length / to_model_time(model.step)
    if round(step_count) % likelihood.window_count:
        key = "parts" if likelihood.uses_time_means else "samples"
        raise InputError(
            f"likelihood.{key}: a run has {step_count:.0f} steps after long.discard, which do not "
            f"divide by {likelihood.window_count}."
        )


def _validate_targets(experiment: Experiment) -> None:
    """Require that each time mean has a target from either its own file or the truth run."""
    for number, spec in enumerate(experiment.observe, 1):
        with add_error_context(f"observe[{number}]"):
            if experiment.truth and spec.target:
                raise InputError("it has a target of its own, so there can be no [truth].")
            if not (experiment.truth or spec.target) and spec.runs != "short":
                raise InputError("it needs a target, unless the experiment has a [truth].")


def _validate_lengths(experiment: Experiment) -> None:
    """Check each length against the step of each model that runs for it."""
    long, short, truth = experiment.long, experiment.short, experiment.truth
    model, truth_model = experiment.adapter, experiment.truth_adapter
    lengths = (
        ("long.length", long.length, [model]),
        ("long.discard", long.discard, [model, truth_model]),
        ("short.length", short and short.length, [model, truth_model]),
        ("truth.length", (truth and truth.length) or long.length, [truth_model]),
    )
    for key, length, models in lengths:
        if length:
            with add_error_context(key):
                for checked_model in models:
                    validate_length(length, checked_model)
    if short and not short.length:
        raise InputError("short.length: must be longer than zero.")
    runs = (experiment.configurations[LONG], experiment.truth_configuration)
    if any(run.averaging_length <= 0 for run in runs):
        raise InputError("long.discard: must be shorter than the run, or nothing is averaged.")


def _validate_truth(experiment: Experiment) -> None:
    """Check that a truth run has no rival forecasts, and enough windows to estimate the noise."""
    if not experiment.truth:
        return
    if experiment.short and experiment.short.forecasts:
        raise InputError("short.forecasts: the truth run produces the start states, so omit these.")
    if experiment.truth_window_count < MIN_WINDOWS and experiment.likelihood.uses_time_means:
        unit = "years" if experiment.observes_months else "steps"
        raise InputError(
            f"long.length: the time after long.discard must divide into {MIN_WINDOWS} to "
            f"{experiment.truth.windows} windows of whole {unit}, to estimate the noise from."
        )


def _validate_variant_truth(experiment: Experiment, name: str) -> None:
    """Check that a twin's truth can be run in the configuration `name`, with the same windows."""
    if not (experiment.truth and experiment.overrides):
        return
    tables = experiment.truth.model, experiment.overrides[name].model
    if "adapter" in tables[0] or merge_tables(*tables) != merge_tables(*reversed(tables)):
        raise InputError("truth.model must not set the adapter, or a key that this model sets.")
    run, window_count = experiment.variants[name].truth_configuration, experiment.truth_window_count
    if round(run.averaging_length / to_model_time(run.model.step)) % window_count:
        raise InputError(f"the truth's averaging period must divide into {window_count} windows.")


def _validate_configuration_noise(experiment: Experiment) -> None:
    """Require `noise` where the target's variability does not give that of a run."""
    whole = experiment.configurations[LONG]
    lengths = {part.name: part.averaging_length for part in whole.runnable_parts}
    for number, spec in enumerate(experiment.observe, 1):
        needs_estimate = spec.noise is None and not spec.is_held_out and experiment.has_target
        if not (needs_estimate and spec.configuration):
            continue
        if any(lengths[name] != whole.averaging_length for name in spec.configuration_names):
            raise InputError(f"observe[{number}]: set noise, as its runs have their own length.")
        if spec.combines_configurations and not experiment.truth:
            raise InputError(f"observe[{number}]: set noise, as it combines configurations.")
