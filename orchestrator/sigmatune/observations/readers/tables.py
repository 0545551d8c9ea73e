"""Tables with one row for each value, arranged into variables on their coordinate columns."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.calendars import DAY_UNITS
from sigmatune.observations.readers.dataset import Dataset, Variable
from sigmatune.observations.readers.missing_codes import find_missing_code
from sigmatune.observations.readers.table_dates import (
    merge_date_columns,
    read_date_column,
    translate_month,
)
from sigmatune.observations.readers.table_text import Heading, TextTable, read_text_table
from sigmatune.observations.units import has_dimension

MAX_CELLS_PER_ROW = 100
"""Rows that fill less of their grid than this allows are scattered points."""
_SMALL_GRID_SIZE = 1_000_000
"""A grid of this size is accepted however sparse it is."""

_COORDINATE_HEADINGS = {
    "lat": ("lat", "latitude"),
    "lon": ("lon", "long", "longitude"),
    "pressure": ("lev", "level", "plev", "pres", "pressure"),
    "depth": ("depth",),
    "time": ("time", "date", "datetime"),
    "year": ("year", "yr"),
    "month": ("month", "mon"),
    "day": ("day",),
    "k": ("k", "index"),
}
_COORDINATE_NAMES = {text: key for key, texts in _COORDINATE_HEADINGS.items() for text in texts}
_DATE_KEYS = ("time", "year", "month", "day")
_DEFAULT_UNITS = {"pressure": "hPa", "depth": "m"}

_HEMISPHERE_PATTERN = re.compile(r"([\d.,]+) ?°? ?([NSEW])", re.IGNORECASE)
_STATION_RADIUS = 0.05
"""In degrees: half the width of the cell of a station, which is less than any model's."""

type Column = tuple[Array, dict[str, str]]
"""The values and attributes of a column. Values of shape (row, 2) are intervals."""
type Columns = dict[str, Column]


def read_table(path: Path, names: Collection[str]) -> Dataset:
    """Read the columns `names` of the table at `path`, with its coordinate columns."""
    table = read_text_table(path, names, _COORDINATE_NAMES)
    folded_names = {name.casefold() for name in names}
    value_indices, key_indices = dict[str, int](), dict[str, int]()
    for index, heading in enumerate(table.headings):
        if texts := [
            text for text in (heading.name, heading.text) if text.casefold() in folded_names
        ]:
            indices, name = value_indices, texts[0]
        elif key := _identify_coordinate(heading):
            indices, name = key_indices, key
        else:
            continue
        if indices.setdefault(name, index) != index:
            raise InputError(f"the table has two columns for {name!r}.")
    values = {name: _read_values(table, index) for name, index in value_indices.items()}
    return _arrange_on_grid(_read_coordinates(table, key_indices), values, table)


def _identify_coordinate(heading: Heading) -> str | None:
    name = heading.name.casefold()
    if name == "p" and has_dimension(heading.units, "Pa"):
        return "pressure"
    return _COORDINATE_NAMES.get(name)


def _read_values(table: TextTable, index: int) -> Column:
    values = np.array(table.parse_numbers(index))
    if code := find_missing_code(values):
        values[values == code] = np.nan
    return values, {"units": table.headings[index].units}


def _read_coordinate(table: TextTable, key: str, index: int) -> Column:
    values = table.parse_numbers(index, _CELL_TRANSLATORS.get(key, str))
    return np.array(values), {"units": table.headings[index].units or _DEFAULT_UNITS.get(key, "")}


def _translate_degrees(cell: str) -> str:
    """Return a position such as 35°S as a signed number, or else `cell`."""
    if not (match := _HEMISPHERE_PATTERN.fullmatch(cell)):
        return cell.removesuffix("°")
    return f"-{match[1]}" if match[2].upper() in "SW" else match[1]


_CELL_TRANSLATORS = {
    "month": translate_month,
    "lat": _translate_degrees,
    "lon": _translate_degrees,
}


def _read_coordinates(table: TextTable, indices: Mapping[str, int]) -> Columns:
    """Return the coordinate columns, with those of the date merged into one."""
    candidates = (read_date_column(table, indices[key]) for key in _DATE_KEYS if key in indices)
    dates = next(filter(None, candidates), None)
    skipped = _DATE_KEYS if dates else ()
    columns = {
        key: _read_coordinate(table, key, index)
        for key, index in indices.items()
        if key not in skipped
    }
    for key, (column, _) in columns.items():
        if not (is_valid := np.isfinite(column)).all():
            raise InputError(f"line {table.line_numbers[int(is_valid.argmin())]} has no {key}.")
    if "month" in columns and not np.isin(columns["month"][0], range(1, 13)).all():
        raise InputError("a month must be a number from 1 to 12.")
    if "year" in columns:
        dates = merge_date_columns(
            {key: columns.pop(key)[0] for key in _DATE_KEYS if key in columns}
        )
    elif "day" in columns and columns.keys().isdisjoint({"time", "month"}):
        columns["time"] = columns.pop("day")[0], {"units": "days"}
    if not (columns or dates) and len(table.rows) > 1:
        return {"k": (np.arange(len(table.rows), dtype=float), {})}
    if dates:
        return {"time": (dates[0], {"units": DAY_UNITS, "calendar": dates[1]}), **columns}
    return columns


def _arrange_on_grid(coordinates: Columns, values: Columns, table: TextTable) -> Dataset:
    axes = {
        key: np.unique(column, axis=0, return_inverse=True)
        for key, (column, _) in coordinates.items()
    }
    shape = tuple(len(labels) for labels, _ in axes.values())
    if math.prod(shape) > MAX_CELLS_PER_ROW * len(table.rows) + _SMALL_GRID_SIZE:
        raise InputError("the rows are scattered points, not the points of a grid.")
    indices = (
        np.ravel_multi_index([row_indices for _, row_indices in axes.values()], shape)
        if axes
        else [0]
    )
    if len(first_rows := np.unique(indices, return_index=True)[1]) < len(indices):
        repeats = np.setdiff1d(np.arange(len(indices)), first_rows)
        raise InputError(
            f"line {table.line_numbers[repeats[0]]} repeats an earlier row's {', '.join(axes)}."
        )
    variables = []
    for key, (labels, _) in axes.items():
        if labels.ndim == 2:
            variables.append(Variable.from_array(f"{key}_bnds", (key, "bnds"), labels, {}))
            labels = labels.mean(axis=1)
        variables.append(Variable.from_array(key, (key,), labels, coordinates[key][1]))
    if _is_station_list(coordinates):
        variables += [_create_station_bounds(key, axes[key][0]) for key in ("lat", "lon")]
    for name, (column, attributes) in values.items():
        grid = np.full(shape, np.nan)
        grid.flat[indices] = column
        variables.append(Variable.from_array(name, tuple(axes), grid, attributes))
    return Dataset({variable.name: variable for variable in variables})


def _is_station_list(coordinates: Columns) -> bool:
    """Return whether the rows are at separate sites, and not in the cells of a masked grid."""
    if not coordinates.keys() >= {"lat", "lon"}:
        return False
    lat, lon = (coordinates[key][0].tolist() for key in ("lat", "lon"))
    site_count, axis_sizes = len(set(zip(lat, lon, strict=True))), (len(set(lat)), len(set(lon)))
    return site_count <= min(math.prod(axis_sizes) / 2, sum(axis_sizes))


def _create_station_bounds(key: str, positions: Array) -> Variable:
    """Return narrow cells around the increasing `positions`, none of which overlap."""
    half_gaps = np.diff(positions, prepend=-np.inf, append=np.inf) / 2
    extents = np.minimum(half_gaps, _STATION_RADIUS)
    bounds = np.column_stack([positions - extents[:-1], positions + extents[1:]])
    return Variable.from_array(f"{key}_bnds", (key, "bnds"), bounds, {})
