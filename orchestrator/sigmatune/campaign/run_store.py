"""`runs/`: one row for each run, with its parameters, configuration, length, status and outputs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.names import LONG
from sigmatune._support.types import Array
from sigmatune.campaign import format1
from sigmatune.campaign.array_files import Arrays, read_arrays, write_arrays
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import Summary
from sigmatune.observations.vectors import (
    Observations,
    deserialize_observations,
    flatten_observations,
    serialize_observations,
    unflatten_observations,
)

IMPORTED_RUNS = 0
"""The file number, and the round, of the runs that were taken from another campaign."""
NO_START_STATE = -1
"""The `start_index` of a run that the model initialised itself."""
DIMENSIONS = frozendict(
    # One row for each run. A point is run once, or once from each start state.
    run_round=("run",),
    point_index=("run",),
    start_index=("run",),
    configuration=("run",),
    length=("run",),
    status=("run",),  # finished, failed, or stopped by early rejection
    parameters=("run", "parameter"),
    core_hours=("run",),
    note=("run",),
    time_means=("run",),  # JSON: by observation, the name of a file in means/
    origin=("run",),  # imported runs only: the same text in every campaign that has the run
    misfit=("run",),
    cost=("run",),  # samplers only
    # One row for each attempt of an external model.
    attempt_round=("attempt",),
    began=("attempt",),
    seconds=("attempt",),
    ending=("attempt",),
    # The method's progress.
    round=("round",),
    estimate=("round", "parameter"),
    draws=("step", "chain", "parameter"),
    best_residuals=("improvement", "residual"),
)
"""The schema: the dimensions of each column. Rounds are concatenated along the first."""
_OUTPUTS, _LAYOUT = "outputs_", "layout_"


@dataclass(frozen=True)
class RunTable:
    """The records of some consecutive rounds."""

    columns: Arrays = field(default_factory=dict)
    """By name in `DIMENSIONS`. A column with no rows may be absent."""
    outputs: dict[str, Array] = field(default_factory=dict)
    """By configuration, with shape (run of that configuration, output). NaN for a failed run."""

    @classmethod
    def concatenate(cls, tables: Sequence[RunTable]) -> Self:
        """Return the rows of all `tables`, in order."""
        return cls(
            _concatenate_arrays([table.columns for table in tables]),
            _concatenate_arrays([table.outputs for table in tables]),
        )

    def get_column(self, name: str, configuration: str) -> NDArray[Any]:
        """Return the per-run column `name` for the runs of `configuration`, aligned to outputs."""
        return self.columns[name][self.columns["configuration"] == configuration]


def write_runs(
    campaign: Campaign, number: int, table: RunTable, layouts: Mapping[str, Observations]
) -> None:
    """Write `table` as the file `number`.

    `layouts` gives, by configuration, the labels, coordinates and units of the outputs.
    """
    variables: dict[str, tuple[Sequence[str], Any]] = {
        name: (DIMENSIONS[name], values) for name, values in table.columns.items()
    }
    for name, outputs in table.outputs.items():
        variables[_OUTPUTS + name] = ((f"run_{name}", f"output_{name}"), outputs)
        variables[_LAYOUT + name] = ((), _encode_layout(layouts[name]))
    write_arrays(_get_path(campaign, number), variables)


def read_runs(
    campaign: Campaign,
    summary: Summary,
    layouts: Mapping[str, Observations] = frozendict(),
    numbers: Sequence[int] | None = None,
) -> RunTable:
    """Return the run files `numbers`, by default all the rounds that `summary` commits.

    Outputs are read only for the configurations in `layouts`, and are matched to those layouts by
    label, coordinate and unit.
    """
    tables = []
    for number in summary.run_files if numbers is None else numbers:
        if summary.format == 1:
            tables.append(RunTable(*format1.read_runs(campaign, number, layouts)))
        else:
            tables.append(_read_file(_get_path(campaign, number), layouts))
        if "configuration" in (columns := tables[-1].columns):  # format 1 kept no time means
            columns.setdefault("time_means", np.full(len(columns["configuration"]), "{}"))
    return RunTable.concatenate(tables)


def read_imported_runs(
    campaign: Campaign, summary: Summary, layouts: Mapping[str, Observations]
) -> RunTable:
    """Return the runs that `campaign` took from others, with outputs matched to `layouts`."""
    return read_runs(campaign, summary, layouts, [IMPORTED_RUNS] if summary.imported_result else [])


def read_imported_layout(campaign: Campaign) -> Observations:
    """Return the labels, coordinates and units with which `campaign` stores its imported runs."""
    arrays = read_arrays(_get_path(campaign, IMPORTED_RUNS), (_LAYOUT + LONG).__eq__)
    return deserialize_observations(json.loads(arrays[_LAYOUT + LONG].item())) if arrays else {}


def encode_time_means(observed: Observations) -> str:
    """Return the `time_means` column of a run that `observed` these."""
    return json.dumps({label: s.time_mean for label, s in observed.items() if s.time_mean})


def _get_path(campaign: Campaign, number: int) -> Path:
    return campaign.runs_directory / f"{number:06}.nc"


def _encode_layout(layout: Observations) -> str:
    """Return JSON for the first window of `layout`, whose NaN mark the values with no output."""
    first_window = flatten_observations(layout, layout)[:1]
    return json.dumps(serialize_observations(unflatten_observations(first_window, layout)))


def _read_file(path: Path, layouts: Mapping[str, Observations]) -> RunTable:
    """Return the table in the file `path`, with the outputs of the configurations in `layouts`."""
    selected = {*DIMENSIONS, *(prefix + name for prefix in (_OUTPUTS, _LAYOUT) for name in layouts)}
    arrays, outputs = read_arrays(path, selected.__contains__), {}
    for name, layout in layouts.items():
        if _OUTPUTS + name in arrays:
            values, encoded_layout = arrays.pop(_OUTPUTS + name), arrays.pop(_LAYOUT + name).item()
            if encoded_layout != _encode_layout(layout):
                stored_layout = deserialize_observations(json.loads(encoded_layout))
                values = flatten_observations(unflatten_observations(values, stored_layout), layout)
            outputs[name] = values
    return RunTable(arrays, outputs)


def _concatenate_arrays(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate the non-empty arrays of each name in `parts` along their first axis."""
    grouped: dict[str, list[NDArray[Any]]] = {}
    for part in parts:
        for name, values in part.items():
            if len(values):
                grouped.setdefault(name, []).append(values)
    return {name: np.concatenate(arrays) for name, arrays in grouped.items()}
