"""Aligning a target from files with the model, whose grid and mask only its runs can show."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Observations, Series, unflatten_observations
from sigmatune.problem.objective import compute_noise_by_label
lazy from sigmatune.observations.alignment import align_series, transfer_samples
lazy from sigmatune.observations.coverage import has_same_coverage
lazy from sigmatune.observations.fields import read_field
lazy from sigmatune.observations.targets import read_target_mean

logger = logging.getLogger(__name__)


def align_with_first_runs(
    experiment: Experiment,
    target: Target,
    configuration: str,
    runs: Sequence[Observations],
    site_paths: Mapping[str, str],
    start_index: int = 0,
) -> Target:
    """Return `target` as `align_target` does, if `runs` are comparable with it.

    If `experiment` has no target, the result holds one of `runs`, as the layout of all outputs.
    """
    if not experiment.has_target:
        observations = {**target.observations, configuration: select_layout(runs)}
        return replace(target, observations=observations, unaligned_configurations=frozenset())
    aligned = align_target(target, configuration, runs, start_index)
    if configuration == LONG:
        validate_seasons(experiment, aligned, site_paths)
    log_compared_areas(aligned.observations[configuration])
    return aligned


def select_layout(runs: Sequence[Observations]) -> Observations:
    """Return each observation from the one of `runs` in which it is most complete."""
    layout = {}
    for label in runs[0]:
        series = [run[label] for run in runs]
        fullest = max(series, key=lambda item: (len(item.coords), item.size))
        if fullest.mismatch:
            raise InputError(f"observe {label!r}: {fullest.mismatch}")
        layout[label] = replace(fullest, time_mean="", run_start=None)
    return layout


def align_target(
    target: Target, configuration: str, runs: Sequence[Observations], start_index: int = 0
) -> Target:
    """Return `target` on the grid and points that it shares with `runs` of `configuration`.

    The runs of a forecast all began at the start state `start_index`.
    """
    aligned, yearly_means = {}, dict(target.yearly_means)
    for label, series in target.observations[configuration].items():
        with add_error_context(f"observe {label!r}"):
            aligned[label] = align_series(series, [run[label] for run in runs], start_index)
        if configuration == LONG:
            yearly_means[label] = _transfer_years(yearly_means[label], series, aligned[label])
    return replace(
        target,
        observations={**target.observations, configuration: aligned},
        yearly_means=yearly_means,
        unaligned_configurations=target.unaligned_configurations - {configuration},
    )


def _transfer_years(years: list[list[float]], series: Series, aligned: Series) -> list[list[float]]:
    """Return the (year, valid value) `years` of `series` as those of its `aligned` form."""
    if not years:
        return years
    samples = unflatten_observations(np.array(years), {"": series})[""].values
    values = transfer_samples(samples, series, aligned)[:, aligned.valid_mask]
    return values.reshape(len(years), -1).tolist()


def log_compared_areas(observations: Observations) -> None:
    """Log the number of values and the fraction of the sphere that each observation compares."""
    for label, series in observations.items():
        if fraction := series.area_fraction:
            message = "%s: %d values are compared, over %.3g%% of the sphere"
            logger.info(message, label, series.size, 100 * fraction)
        if levels := _find_empty_levels(series):
            logger.warning("%s: the model and the target share no point at %s", label, levels)


def _find_empty_levels(series: Series) -> list[float]:
    if "lev" not in series.coords:
        return []
    by_level = np.moveaxis(series.valid_mask, [*series.coords].index("lev"), 0)
    pairs = zip(series.coords["lev"], by_level, strict=True)
    return [level for level, is_valid in pairs if not is_valid.any()]


def validate_seasons(experiment: Experiment, target: Target, site_paths: Mapping[str, str]) -> None:
    """Refuse an aligned `target` that differs from its mean over the months that the runs cover."""
    long = target.observations[LONG]
    noise = compute_noise_by_label(experiment, target)
    for spec in experiment.configurations[LONG].observe:
        series, reference = long[spec.label], target.get_references(LONG).get(spec.label)
        if not (series.alignment and reference and spec.seasonal and spec.by == "period"):
            continue
        run_months, months = set(series.alignment.months), set(read_field(reference).months)
        if not run_months or not months or run_months == months:
            continue
        sd = noise.get(spec.label)
        if not run_months < months or sd is None or _exceeds_noise(spec, series, sd, site_paths):
            raise InputError(
                f"observe {spec.label!r}: the runs cover the months {sorted(run_months)} and the "
                f"target {sorted(months)}, so they are not comparable. Set months to those of "
                "both, or seasonal = false if the model has no seasonal cycle."
            )


def _exceeds_noise(
    spec: ObservationSpec, aligned: Series, noise: Array, site_paths: Mapping[str, str]
) -> bool:
    """Return whether taking only the runs' months changes the target by more than `noise`."""
    assert aligned.alignment
    whole_spec = spec.model_copy(update={"noise": 1})
    partial_spec = whole_spec.model_copy(update={"months": list(aligned.alignment.months)})
    try:
        partial = read_target_mean(partial_spec, site_paths).mean
    except InputError:  # The target's records are longer than a month.
        logger.warning("%s: the runs cover only part of the target's year", spec.label)
        return False
    whole = read_target_mean(whole_spec, site_paths).mean
    change = transfer_samples(partial.values, whole, aligned) - aligned.values
    return bool(np.nanmean((change[:, aligned.valid_mask] / noise) ** 2) > 1)


def adopt_alignment(target: Target, source: Target) -> Target:
    """Return `target` on the layout of `source`, so that the long runs made for that one apply.

    Raises `InputError` if those runs were averaged over other points than `target` needs. The
    result is still aligned with the next runs.
    """
    references, source_references = target.get_references(LONG), source.get_references(LONG)
    for label in target.observations[LONG]:
        paths = references.get(label), source_references.get(label)
        field, source_field = (read_field(path) if path else None for path in paths)
        if not has_same_coverage(field, source_field, source.masks.get(label)):
            raise InputError(f"the runs were masked for a target of {label!r} with other gaps.")
    if LONG not in target.unaligned_configurations:
        return target
    layouts = {
        label: replace(series, values=series.values[:1], alignment=None)
        for label, series in source.observations[LONG].items()
    }
    adopted = align_target(target, LONG, [layouts])
    observations = {
        label: _add_mask_offsets(series, source.observations[LONG][label])
        for label, series in adopted.observations[LONG].items()
    }
    return replace(
        adopted,
        observations={**target.observations, LONG: observations},
        unaligned_configurations=target.unaligned_configurations,
    )


def _add_mask_offsets(series: Series, source: Series) -> Series:
    """Return `series` plus what the model's mask changed in the aligned target `source`."""
    if not source.alignment or (source.coords, source.units) != (series.coords, series.units):
        return series
    return replace(series, values=series.values + source.alignment.mask_offsets)
