"""Reading an experiment's target from the user's files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.toml_io import add_error_context, find_file
from sigmatune.campaign.target import REFERENCES_DIRECTORY, Target
from sigmatune.config.experiment import Experiment
from sigmatune.config.sections import MIN_WINDOWS
from sigmatune.observations.noise import NOISE_KEYS, NoiseKey, read_noise_field
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.units import get_conversion, has_dimension
from sigmatune.observations.vectors import Observations, stack_windows
from sigmatune.problem.objective import compute_noise_by_label
from sigmatune.problem.registry import count_start_states
lazy from sigmatune.observations.fields import write_field
lazy from sigmatune.observations.functions import load_function
lazy from sigmatune.observations.targets import (
    TargetData,
    read_final_state,
    read_target_mean,
    read_target_snapshots,
)


def read_target(experiment: Experiment, site_paths: Mapping[str, str], directory: Path) -> Target:
    """Return the target that `experiment`'s files hold, given the site's `[paths]` table.

    Its fields are stored under the campaign's `directory`, once all have been read.
    """
    _validate_model_side_files(experiment, site_paths)
    if not experiment.has_target:  # the first runs will provide the layout
        return Target(
            {LONG: {}, SHORT: {}}, unaligned_configurations=frozenset({LONG}), has_values=False
        )
    if not experiment.likelihood.uses_time_means:
        return _read_snapshots(experiment, site_paths)
    specs = experiment.configurations[LONG].observe
    means = {spec.label: _read_time_mean(spec, site_paths) for spec in specs}
    start_states, final_states = _read_forecasts(experiment, site_paths)
    target = Target(
        {LONG: _get_series(means), SHORT: stack_windows([*map(_get_series, final_states)])},
        start_states,
        yearly_means={label: data.years.tolist() for label, data in means.items()},
        noise_fields={key: _read_noise_fields(specs, key, site_paths) for key in NOISE_KEYS},
        unaligned_configurations=frozenset({LONG, SHORT} if final_states else {LONG}),
    )
    compute_noise_by_label(experiment, target)  # so that a missing or unusable noise is refused now
    references = {
        name: [_write_references(data, directory / REFERENCES_DIRECTORY) for data in by_start]
        for name, by_start in ((LONG, [means]), (SHORT, final_states))
    }
    return replace(target, references=references)


def _validate_model_side_files(experiment: Experiment, site_paths: Mapping[str, str]) -> None:
    """Refuse a missing `function` or `static_files` now, and not after the first runs."""
    for spec in experiment.observe:
        with add_error_context(f"observe {spec.label!r}"):
            resolved = spec.resolve_paths(site_paths)
            if resolved.function:
                load_function(resolved.function)


def _read_time_mean(spec: ObservationSpec, site_paths: Mapping[str, str]) -> TargetData:
    """Return the target of `spec` in the long runs, with the yearly means that give its noise."""
    with add_error_context(f"the target of {spec.label!r}"):
        data = read_target_mean(spec.resolve_paths(site_paths), site_paths)
        units = data.mean.units
        if (
            spec.combines_configurations
            and has_dimension(units, "K")
            and get_conversion(units, "K")[1]
        ):
            raise InputError(
                f"it combines configurations, so {units!r} could be a temperature or a "
                'difference. Set target.units = "K" for a difference in kelvin or degC.'
            )
    return data


def _read_noise_fields(
    specs: Sequence[ObservationSpec], key: NoiseKey, site_paths: Mapping[str, str]
) -> Observations:
    fields = {}
    for spec in specs:
        with add_error_context(f"the {key} of {spec.label!r}"):
            if field := read_noise_field(spec, key, site_paths):
                fields[spec.label] = field
    return fields


def _read_forecasts(
    experiment: Experiment, site_paths: Mapping[str, str]
) -> tuple[list[Path], list[dict[str, TargetData]]]:
    """Return the start states and the final states in `short.forecasts`."""
    forecasts = experiment.short.forecasts if experiment.short else []
    start_states, final_states = [], []
    for number, forecast in enumerate(forecasts[: count_start_states(experiment)], 1):
        specs = [s.resolve_paths(site_paths) for s in experiment.configurations[SHORT].observe]
        with add_error_context(f"short.forecasts[{number}]"):
            start_states.append(find_file(forecast.start, site_paths))
            path = find_file(forecast.target, site_paths)
            final_states.append({spec.label: read_final_state(spec, path) for spec in specs})
    return start_states, final_states


def _get_series(targets: Mapping[str, TargetData]) -> Observations:
    return {label: data.mean for label, data in targets.items()}


def _write_references(targets: Mapping[str, TargetData], directory: Path) -> dict[str, Path]:
    return {
        label: write_field(data.field, directory) for label, data in targets.items() if data.field
    }


def _read_snapshots(experiment: Experiment, site_paths: Mapping[str, str]) -> Target:
    """Return a target of whole epochs of records, for the correlation and filter likelihoods."""
    likelihood, snapshots = experiment.likelihood, {}
    is_filter = likelihood.name == "filter"
    min_epochs, max_epochs = (1, 1) if is_filter else (MIN_WINDOWS, likelihood.epochs)
    for spec in experiment.configurations[LONG].observe:
        assert spec.target
        with add_error_context(f"the target of {spec.label!r}"):
            series = read_target_snapshots(spec, site_paths)
            if len(series.values) < min_epochs * likelihood.samples:
                raise InputError(
                    f"it has {len(series.values)} records, and needs {min_epochs} times "
                    f"likelihood.samples, which is {likelihood.samples}."
                )
        snapshots[spec.label] = series
    available_epochs = (len(series.values) // likelihood.samples for series in snapshots.values())
    record_count = min(max_epochs, *available_epochs) * likelihood.samples
    long = {label: replace(s, values=s.values[:record_count]) for label, s in snapshots.items()}
    return Target({LONG: long, SHORT: {}})
