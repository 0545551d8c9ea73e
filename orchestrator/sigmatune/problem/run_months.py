"""The months of the year that the long runs will average, from the start date of a trial run."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune.campaign.target import Target
from sigmatune.config.configuration import Configuration
from sigmatune.config.experiment import Experiment
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Observations, Series
lazy from sigmatune.observations.fields import read_field
lazy from sigmatune.observations.periods import split_by_month

_SECONDS_PER_DAY = 86400
_YEAR_DAYS = 360
"""A period of this many days has every month in any calendar."""
_MARGIN_DAYS = 3
"""An adapter that runs whole calendar months may move either end of a period by this much."""


def covers_whole_year(seconds: float) -> bool:
    """Return whether a period of `seconds` has every month of the year."""
    return seconds >= _YEAR_DAYS * _SECONDS_PER_DAY


def validate_requested_months(experiment: Experiment, trial: Observations) -> None:
    """Refuse `months` or `by` if the long runs, which start as `trial` did, will lack a month."""
    for spec in experiment.configurations[LONG].observe:
        requested = {month for group in spec.month_groups.values() for month in group}
        months = _predict_months(experiment, spec, trial[spec.label], requested)
        if months and (missing := sorted(requested - months)):
            raise InputError(
                f"observe {spec.label!r} needs the months {missing}, but after their spin-up the "
                f"runs cover only {sorted(months)}. Change months, by, length or discard."
            )


def set_long_run_months(experiment: Experiment, target: Target, trial: Observations) -> Target:
    """Return `target`, which is aligned with `trial`, with the months of the long runs."""
    long, references = dict(target.observations[LONG]), target.get_references(LONG)
    for spec in experiment.configurations[LONG].observe:
        series = long[spec.label]
        if series.alignment:
            months = _predict_compared_months(
                experiment, spec, trial[spec.label], references[spec.label]
            )
            long[spec.label] = replace(series, alignment=replace(series.alignment, months=months))
    return replace(target, observations={**target.observations, LONG: long})


def _predict_compared_months(
    experiment: Experiment, spec: ObservationSpec, trial: Series, reference: Path
) -> list[int]:
    """Return the months over which a long run will be compared with the target `reference`."""
    assert trial.alignment
    target_months, trial_months = set(read_field(reference).months), set(trial.alignment.months)
    if target_months and target_months < trial_months:
        return sorted(trial_months)  # Its records are too long to select the target's months.
    months = _predict_months(experiment, spec, trial, target_months)
    return sorted(target_months if target_months <= months else months)


def _predict_months(
    experiment: Experiment, spec: ObservationSpec, trial: Series, needed: Collection[int]
) -> set[int]:
    """Return the months that a long run averages for `spec`, or none if `trial` has no dates.

    A month within `_MARGIN_DAYS` of either end of the period counts only if it is `needed`.
    """
    part = _find_configuration(experiment, spec)
    if not trial.run_start or part.discard is None:
        return set()
    if covers_whole_year(part.averaging_length):
        return set(range(1, 13))
    day_number, calendar = trial.run_start
    start, end = (day_number + time / _SECONDS_PER_DAY for time in (part.discard, part.length))
    inner_margin = min(_MARGIN_DAYS, (end - start) / 3)
    certain, possible = (
        {month % 12 + 1 for month in split_by_month(start + margin, end - margin, calendar)}
        for margin in (inner_margin, 0)
    )
    return certain | possible.intersection(needed)


def _find_configuration(experiment: Experiment, spec: ObservationSpec) -> Configuration:
    """Return the first configuration that `spec` reads, whose dates its values carry."""
    parts = experiment.configurations[LONG].runnable_parts
    return next(part for part in parts if part.name == spec.configuration_names[0])
