"""One campaign that `--from` names: its long runs, as observations of a changed experiment."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune._support.toml_io import add_error_context
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import RunTable, read_imported_layout
from sigmatune.campaign.summary import Summary, read_summary
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.driver.run_import import read_finished_long_runs
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Observations, Series, unflatten_observations
from sigmatune.problem.loading import load_experiment
lazy from sigmatune.observations.comparison import GROUND_AREA_TOLERANCE
lazy from sigmatune.observations.coverage import has_same_coverage
lazy from sigmatune.observations.fields import Field, read_field
lazy from sigmatune.observations.time_means import has_same_time_mean, reduce_time_mean


@dataclass(frozen=True)
class SourceCampaign:
    campaign: Campaign
    experiment: Experiment
    summary: Summary
    target: Target

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return the campaign at `path`. Raise `InputError` if it has no runs."""
        campaign = Campaign.open(path)
        summary = read_summary(campaign)
        if not (summary.round_count or summary.imported_result):
            raise InputError("it has not finished a round.")
        has_target = campaign.target_file.exists()  # an imported twin's truth has yet to run
        target = Target.read(campaign.target_file) if has_target else Target({})
        return cls(campaign, load_experiment(campaign.experiment_file), summary, target)

    @cached_property
    def layout(self) -> Observations:
        """The labels, coordinates and units of the outputs in `runs`."""
        return self.target.observations.get(LONG) or read_imported_layout(self.campaign)

    @cached_property
    def runs(self) -> RunTable:
        """The finished long runs, including those that it imported."""
        return read_finished_long_runs(self.campaign, self.summary, self.experiment, self.layout)

    def observe_runs(
        self, specs: Sequence[ObservationSpec], references: Mapping[str, Path]
    ) -> list[Observations | None]:
        """Return `specs` for each of `runs`, or None for a run whose time mean was not kept.

        `references` has the new targets' fields by label. Raises `InputError` if no run has them.
        """
        columns = {
            spec.label: self._observe_spec(spec, references.get(spec.label)) for spec in specs
        }
        return [
            dict(zip(columns, filter(None, row), strict=True)) if all(row) else None
            for row in zip(*columns.values(), strict=True)
        ]

    def _has_same_reference(self, label: str, reference: Path | None) -> bool:
        """Return whether the runs' observation `label` was aligned with the field `reference`."""
        previous = self.target.get_references(LONG).get(label)
        is_same_file = (previous and previous.name) == (reference and reference.name)
        return is_same_file and label not in self.target.masks

    @cached_property
    def _mean_names(self) -> list[dict[str, str]]:
        """For each of `runs`, the file name of each observation's time mean that still exists."""
        return [
            {
                label: name
                for label, name in json.loads(text or "{}").items()
                if (self.campaign.means_directory / name).exists()
            }
            for text in self.runs.columns["time_means"]
        ]

    def _observe_spec(self, spec: ObservationSpec, reference: Path | None) -> list[Series | None]:
        """Return the stored outputs if they are exactly `spec`'s, or else reduce the time means."""
        previous_specs = sorted(
            self.experiment.configurations[LONG].observe, key=lambda old: old.label != spec.label
        )
        matches = [old for old in previous_specs if _has_same_reduction(old, spec, reference)]
        if same := [old for old in matches if self._has_same_reference(old.label, reference)]:
            return self._read_outputs(same[0], is_aligned=True)
        for old in previous_specs:
            has_means = any(old.label in names for names in self._mean_names)
            if has_means and has_same_time_mean(_adopt_season(old, spec, reference), spec):
                with add_error_context(f"{spec.label!r} cannot be reduced again"):
                    return self._reduce_means(old, spec, reference)
        if missing := {*spec.configuration_names} - {
            name for old in previous_specs for name in old.configuration_names
        }:
            raise InputError(f"they were not run in the configuration {min(missing)!r}.")
        if not matches:
            raise InputError(f"they did not observe {spec.label!r} in this way.")
        old = matches[0]
        field, previous_field = self._read_targets(old, reference)
        if not has_same_coverage(field, previous_field, self.target.masks.get(old.label)):
            raise InputError(
                f"the runs were masked for a target of {spec.label!r} with other gaps."
            )
        return self._read_outputs(old, is_aligned=False)

    def _read_targets(self, old: ObservationSpec, reference: Path | None) -> list[Field | None]:
        """Return the field `reference`, and the one with which `old` was aligned."""
        paths = reference, self.target.get_references(LONG).get(old.label)
        return [read_field(path) if path else None for path in paths]

    def _read_outputs(self, old: ObservationSpec, is_aligned: bool) -> list[Series | None]:
        """Return each run's stored `old`. If it `is_aligned`, it has the new target's field."""
        series = unflatten_observations(self.runs.outputs[LONG], self.layout)[old.label]
        series = replace(
            series,
            alignment=self.layout[old.label].alignment if is_aligned else None,
            area_tolerance=GROUND_AREA_TOLERANCE if old.pressure or "lev" in series.coords else 0,
        )
        return [
            replace(series, values=values, time_mean=names.get(old.label, ""))
            for values, names in zip(series.values[:, np.newaxis], self._mean_names, strict=True)
        ]

    def _reduce_means(
        self, old: ObservationSpec, spec: ObservationSpec, reference: Path | None
    ) -> list[Series | None]:
        """Return `spec` from each run's time mean of `old`, aligned with the field `reference`."""
        field, previous_field = self._read_targets(old, reference)

        def reduce_file(name: str) -> Series:
            mean = read_field(self.campaign.means_directory / name)
            return replace(reduce_time_mean(spec, mean, field, previous_field), time_mean=name)

        names = (names.get(old.label) for names in self._mean_names)
        return [reduce_file(name) if name else None for name in names]


def _adopt_season(
    old: ObservationSpec, spec: ObservationSpec, reference: Path | None
) -> ObservationSpec:
    """Return `old` with the `seasonal` of `spec`, unless the target covers only some months."""
    if old.seasonal == spec.seasonal or (reference and 0 < len(read_field(reference).months) < 12):
        return old
    return old.model_copy(update={"seasonal": spec.seasonal})


def _has_same_reduction(
    old: ObservationSpec, spec: ObservationSpec, reference: Path | None
) -> bool:
    return _adopt_season(old, spec, reference).reduction_settings == spec.reduction_settings
