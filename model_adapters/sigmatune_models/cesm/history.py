"""The history streams that a run's observations need: their settings and their files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sigmatune.model import InputError, ObservationSpec, format_suggestion
from sigmatune_models.cesm.base import BaseCase
from sigmatune_models.cesm.components import Component
from sigmatune_models.cesm.dates import format_timestamp
from sigmatune_models.cesm.member import CASE_NAME
from sigmatune_models.cesm.schedule import Schedule

_REALM_SETTINGS = frozendict(ATM={"inithist": "'NONE'"}, LND={"dov2xy": ".true."})
"""No initial files are written, and land output is on the grid rather than on subgrid units."""


@dataclass(frozen=True)
class Stream:
    """The history files CASE.LABEL.`name`.DATE.nc of `component`."""

    component: Component
    name: str

    @property
    def is_configured(self) -> bool:
        """Whether the adapter sets its fields and interval, rather than the case."""
        return self.component.history_prefix is not None

    def find_files(self, directories: Sequence[Path], schedule: Schedule) -> list[Path]:
        """Return the run's files in time order. A later segment's replace an earlier one's."""
        run = schedule.run
        suffix = "i" if run.instantaneous else "a"  # CESM3 splits h0 into h0i and h0a
        prefix = f"{CASE_NAME}.{self.component.label}.{self.name}"
        pattern = re.compile(rf"{re.escape(prefix)}{suffix}?\.([\d-]+)\.nc")
        files = {
            match[1]: file
            for directory in directories
            for file in directory.iterdir()
            if (match := pattern.fullmatch(file.name))
        }
        end = format_timestamp(schedule.get_date(schedule.length))
        if not files or (run.instantaneous and end not in files):
            raise InputError(f"{directories[-1]} has no {prefix} history for the run's end, {end}.")
        if run.discard is None:
            return [files[end]]
        # MOM6 keeps its grid in a file of its own.
        grid_name = f"{CASE_NAME}.{self.component.label}.h.static.nc"
        grid_files = [path / grid_name for path in directories if (path / grid_name).exists()]
        return [files[date] for date in sorted(files)] + grid_files[-1:]


def group_by_stream(
    specs: Sequence[ObservationSpec], base: BaseCase
) -> dict[Stream, list[ObservationSpec]]:
    """Return `specs` by the stream that their `output` names, with that key removed."""
    groups: dict[Stream, list[ObservationSpec]] = {}
    for spec in specs:
        stream = _resolve_stream(spec, base)
        groups.setdefault(stream, []).append(spec.model_copy(update={"output": None}))
    return groups


def build_history_settings(
    schedule: Schedule, base: BaseCase, function_inputs: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, str]]:
    """Return the namelist literals, by component, that write only what is observed.

    `function_inputs` has the fields that each observation with a `function` reads, by label.
    """
    groups = group_by_stream(schedule.run.observe, base)
    observed = {stream.component: specs for stream, specs in groups.items() if stream.is_configured}
    if base.atmosphere:
        observed.setdefault(base.atmosphere, [])
    return {
        component.name: _build_component_settings(
            component, _list_fields(component, specs, function_inputs), schedule, base
        )
        for component, specs in observed.items()
    }


def _list_fields(
    component: Component,
    specs: Sequence[ObservationSpec],
    function_inputs: Mapping[str, Sequence[str]],
) -> list[str]:
    """Return the history fields of `component` that `specs` need, sorted."""
    fields: set[str] = set()
    for spec in specs:
        names = function_inputs.get(spec.label) if spec.function else spec.variable_names
        if not names:
            raise InputError(
                f"{spec.label}: list the history fields that its function reads, as in "
                f'model.function_inputs = {{ {spec.label} = ["T", "PS"] }}.'
            )
        fields.update(names)
    if component.realm == "ATM":
        if not specs or any(spec.pressure or spec.is_mass_weighted for spec in specs):
            fields.add("PS")
        if any(spec.surface != "all" for spec in specs):
            fields.add("LANDFRAC")
    return sorted(fields)


def _build_component_settings(
    component: Component, fields: Sequence[str], schedule: Schedule, base: BaseCase
) -> dict[str, str]:
    settings = dict(_REALM_SETTINGS[component.realm])
    flag = "I" if schedule.run.instantaneous else "A"
    step_count = schedule.history_interval // base.coupling_intervals[component.realm]
    settings |= {
        "empty_htapes": ".true.",
        "fincl1": ", ".join(f"'{name}:{flag}'" for name in fields),
        **{f"fincl{number}": "' '" for number in base.extra_streams[component.name]},
        "nhtfrq": str(0 if schedule.is_monthly else step_count),
        "mfilt": "1",
        "ndens": "1",
    }
    return {f"{component.history_prefix}{name}": value for name, value in settings.items()}


def _resolve_stream(spec: ObservationSpec, base: BaseCase) -> Stream:
    """Return the stream that `spec.output` names, as "clm", "ocn" or "mom6.h.z"."""
    text, *others = spec.output or [base.components[0].name]
    if others:
        raise InputError(f"{spec.label}: output must name one component or history stream.")
    name, _, stream_name = text.removesuffix(".nc").strip("*.").partition(".")
    for component in base.components:
        if name.lower() in (component.name, component.label, component.realm.lower()):
            break
    else:
        suggestion = format_suggestion(name, (component.name for component in base.components))
        raise InputError(f"{spec.label}: output: the case has no component {name!r}. {suggestion}")
    if component.default_stream is None:
        raise InputError(
            f"{spec.label}: output: the history of {component.name} cannot be observed, since it "
            "has neither a CF time axis nor its grid."
        )
    stream = Stream(component, stream_name or component.default_stream)
    if stream.is_configured and stream.name != component.default_stream:
        raise InputError(
            f'{spec.label}: set output = "{component.name}". The adapter chooses its stream.'
        )
    return stream
