"""How a target and its stated or estimated errors become an `InverseProblem`."""

from dataclasses import replace

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.config.sections import MIN_WINDOWS
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.objective import ErrorModel, ObservationErrors
from sigmatune.observations.noise import NOISE_KEYS, NoiseKey, compute_stated_sd
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import flatten_observations, get_observation_indices
from sigmatune.problem.held_out import select_fitted_target
from sigmatune.problem.run_lengths import SECONDS_PER_YEAR, find_run_lengths

_MIN_RELATIVE_AREA = 1e-6
"""Keeps the variance of a point at a pole finite."""


def build_problem(experiment: Experiment, target: Target) -> InverseProblem:
    """Return `build_objective`'s problem with the run lengths that the installed model allows."""
    problem = build_objective(experiment, target)
    return replace(problem, run_lengths=find_run_lengths(experiment, len(problem.target)))


def build_objective(experiment: Experiment, target: Target) -> InverseProblem:
    """Return the problem of fitting `experiment`'s model, which need not be installed, to `target`.

    Its outputs are those of the fitted observations alone.
    """
    target = select_fitted_target(experiment, target)
    long, short = target.observations[LONG], target.observations[SHORT]
    windows = flatten_observations(long, long)
    return InverseProblem(
        experiment.space,
        windows.mean(0),
        _build_error_model(experiment, target, windows),
        flatten_observations(short, short),
        get_observation_indices(short) if short else np.zeros(0, np.intp),
    )


def compute_noise_by_label(experiment: Experiment, target: Target) -> dict[str, Array]:
    """Return the unweighted sd of a long run minus `target`, for each valid value of each label.

    It includes the model error. A held-out observation has one only if its `noise` is stated.
    """
    errors = build_objective(experiment, target).error_model
    sd = errors.covariance.sd * np.sqrt(errors.weights)
    by_label = {
        item.label: sd[part] for item, part in zip(errors.observations, errors.slices, strict=True)
    }
    for spec in experiment.configurations[LONG].observe:
        if spec.is_held_out and spec.noise is not None:
            by_label[spec.label] = np.hypot(
                *(_get_stated_sd(spec, target, key) for key in NOISE_KEYS)
            )
    return by_label


def get_stated_errors(experiment: Experiment, target: Target, key: NoiseKey) -> Array:
    """Return each fitted long output's `noise` or `model_error`, by `key`. 0 if it is unset."""
    specs = experiment.configurations[LONG].fitted_observe
    return np.concatenate([_get_stated_sd(spec, target, key) for spec in specs])


def _get_stated_sd(spec: ObservationSpec, target: Target, key: NoiseKey) -> Array:
    with add_error_context(f"the {key} of {spec.label!r}"):
        field = target.noise_fields.get(key, {}).get(spec.label)
        return compute_stated_sd(spec, key, target.observations[LONG][spec.label], field)


def _build_error_model(experiment: Experiment, target: Target, windows: Array) -> ErrorModel:
    """Return the errors of each long observation, given the target's `windows` (window, output)."""
    long, configuration = target.observations[LONG], experiment.configurations[LONG]
    noise, model_error = (
        get_stated_errors(experiment, target, key) for key in ("noise", "model_error")
    )
    observations, first = [], 0
    for spec in configuration.fitted_observe:
        series = long[spec.label]
        part, first = slice(first, first + series.size), first + series.size
        weights, mask = np.full(series.size, spec.weight), series.valid_mask.ravel()
        errors = ObservationErrors(
            spec.label,
            noise[part],
            model_error[part],
            weights,
            grid_mask=None if mask.all() else mask,
        )
        if spec.noise is None:  # a run's noise is taken to be the target's, scaled for its length
            means, length = windows[:, part], experiment.truth_configuration.averaging_length
            if not experiment.truth:
                means = np.array(target.yearly_means[spec.label])
                length = len(means) * SECONDS_PER_YEAR
                _require_years(spec.label, len(means))
            relative_length = length / configuration.averaging_length
            errors = replace(
                errors, noise=None, target_windows=means, target_length=relative_length
            )
        elif series.areas is not None:  # an estimated covariance already knows what is redundant
            areas = series.areas[series.valid_mask].ravel()
            relative_areas = np.maximum(areas / areas.mean(), _MIN_RELATIVE_AREA)
            errors = replace(errors, weights=weights * relative_areas)
        observations.append(errors)
    return ErrorModel(observations, has_common_windows=bool(experiment.truth) and not noise.any())


def _require_years(label: str, year_count: int) -> None:
    """Raise `InputError` if `year_count` years of the target of `label` cannot give its noise."""
    if year_count < MIN_WINDOWS:
        raise InputError(
            f"the target of {label!r}: noise is not set, and estimating it requires at least "
            f"{MIN_WINDOWS} complete years of target data, but there are {year_count}. Set noise "
            '(for example "0.5 K") or extend target.period.'
        )
