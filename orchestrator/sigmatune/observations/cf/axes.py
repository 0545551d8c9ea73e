"""Which dimension of a variable is time, level, latitude or longitude."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sigmatune._support.errors import InputError, format_suggestion
from sigmatune.observations.readers.dataset import Dataset, Variable
from sigmatune.observations.units import has_dimension

type Axis = Literal["time", "lev", "lat", "lon"]

_STANDARD_NAMES: dict[str, Axis] = {
    "latitude": "lat",
    "longitude": "lon",
    "time": "time",
    "air_pressure": "lev",
    "depth": "lev",
    "height": "lev",
    "altitude": "lev",
}
_UNITS_PATTERNS: dict[Axis, re.Pattern[str]] = {
    "lat": re.compile(r"deg(rees?)?[ _]?(n|north)"),
    "lon": re.compile(r"deg(rees?)?[ _]?(e|east)"),
    "time": re.compile(r".+ (since|as) .+"),
}
_NAME_PATTERNS: dict[Axis, re.Pattern[str]] = {
    "lat": re.compile(r"(nav_|geo|[tuxc])?lat(itude)?s?(_\w+|cell|edge|vertex|\d)?"),
    "lon": re.compile(r"(nav_|geo|[tuxc])?lon(g|gitude)?s?(_\w+|cell|edge|vertex|\d)?"),
    "lev": re.compile(
        r"[ip]?lev(el)?s?\d*|pressure(_level)?|sigma|pfull|depth[tuvw]?|lev(grnd|soi|lak|dcmp)"
        r"|z(_\w+)?|nz1?|nvertlevels(p1)?|bottom_top(_stag)?"
    ),
    "time": re.compile(r"(valid_|x)?times?(_counter)?|month"),
}
"""The names that models use for coordinates without CF attributes."""
_AXIS_LETTERS: dict[str, Axis] = {"Z": "lev", "T": "time"}
_VERSION_DIMENSION = "expver"
"""ERA5 stores each record under one of several versions, and leaves the others missing."""


def identify_axis(name: str, variable: Variable | None) -> Axis | None:
    """Return the axis of the dimension or coordinate `name`, by attributes and then by name."""
    if variable:
        standard_name = variable.get_text("standard_name")
        if standard_name.startswith(("grid_", "projection_", "forecast_")):
            return None
        if standard_name in _STANDARD_NAMES:
            return _STANDARD_NAMES[standard_name]
        if axis := _match_pattern(_UNITS_PATTERNS, variable.get_text("units")):
            return axis
        letter = variable.get_text("axis") or variable.get_text("cartesian_axis")
        if letter.upper() in _AXIS_LETTERS:
            return _AXIS_LETTERS[letter.upper()]
        if variable.attributes.keys() & {"positive", "formula_terms"}:
            return "lev"
    axis = _match_pattern(_NAME_PATTERNS, name)
    is_pressure_axis = (
        variable
        and variable.dimensions == (name,)
        and has_dimension(variable.get_text("units"), "Pa")
    )
    return axis or ("lev" if is_pressure_axis else None)


def _match_pattern(patterns: Mapping[Axis, re.Pattern[str]], text: str) -> Axis | None:
    return next((axis for axis in patterns if patterns[axis].fullmatch(text.lower())), None)


def find_coordinate(dataset: Dataset, variable: Variable, axis: Axis) -> Variable | None:
    """Return the coordinate of `variable` for `axis`, which may have any number of dimensions.

    One that `variable` lists is preferred, then a dimension's own, then any other.
    """
    listed = variable.get_text("coordinates").split()
    for name in dict.fromkeys([*listed, *variable.dimensions, *dataset.variables]):
        candidate = dataset.variables.get(name)
        if not candidate or candidate is variable or identify_axis(name, candidate) != axis:
            continue
        if not candidate.dimensions and name not in listed and name.lower() != axis:
            continue
        if set(candidate.dimensions) <= set(variable.dimensions):
            return candidate
    return None


def find_dimension(
    dataset: Dataset, variable: Variable, axis: Literal["time", "lev"]
) -> str | None:
    """Return the dimension of `variable` along `axis`, if it has one."""
    matches = [
        (size > 1, name)
        for name, size in zip(variable.dimensions, variable.shape, strict=True)
        if identify_axis(name, dataset.variables.get(name)) == axis
    ]
    if matches:
        return max(matches, key=lambda match: match[0])[1]
    for name in variable.get_text("coordinates").split():
        coordinate = dataset.variables.get(name)
        if not coordinate or identify_axis(name, coordinate) != axis:
            continue
        if len(coordinate.dimensions) == 1 and coordinate.dimensions[0] in variable.dimensions:
            return coordinate.dimensions[0]
    return None


@dataclass(frozen=True)
class Selection:
    """The one position to read along each further dimension, by dimension name."""

    values: Mapping[str, float | str]
    indices: Mapping[str, int]

    def find_index(self, dataset: Dataset, dimension: str, size: int) -> int | None:
        """Return the selected index along `dimension`, which has `size` positions, or None."""
        if dimension in self.indices:
            if not -size <= (index := self.indices[dimension]) < size:
                raise InputError(f"select_index.{dimension} = {index}, but its size is {size}.")
            return index
        if dimension not in self.values:
            return None
        labels, value = _read_dimension_labels(dataset, dimension), self.values[dimension]
        for index, label in enumerate(labels):
            if isinstance(label, str) or isinstance(value, str):
                if str(label).casefold() == str(value).casefold():
                    return index
            elif np.isclose(label, value, rtol=1e-6, atol=0):
                return index
        suggestion = format_suggestion(str(value), map(str, labels[:20]))
        raise InputError(f"select.{dimension}: there is no {value!r}. {suggestion}")


def _read_dimension_labels(dataset: Dataset, dimension: str) -> list[Any]:
    """Return the coordinate of `dimension`, or else the strings that label it, as CMIP's basins."""
    if dimension in dataset.variables:
        return dataset.variables[dimension].read_labels()
    for variable in dataset.variables.values():
        is_labelled = variable.dimensions[:1] == (dimension,) and len(variable.dimensions) <= 2
        if is_labelled and isinstance((labels := variable.read_labels())[0], str):
            return labels
    raise InputError(f"{dimension} has no coordinate values. Use select_index.{dimension}.")


@dataclass(frozen=True)
class Layout:
    """The role of each dimension of a variable, whose records are read as (level, cell)."""

    time: str | None
    level: str | None
    horizontal: tuple[str, ...]
    fixed_indices: Mapping[str, int]
    """Of the selected dimensions, and of other dimensions of size 1."""

    def read_records(self, variable: Variable, records: slice) -> Any:
        """Return `records` of `variable` as (time, level, cell), in the file's own precision."""
        index = tuple(
            records if name == self.time else self.fixed_indices.get(name, slice(None))
            for name in variable.dimensions
        )
        values = np.asarray(variable.read(index))
        if values.dtype.kind not in "fiub":
            raise InputError(f"{variable.name} is not numeric.")
        dimensions = [name for name in variable.dimensions if name not in self.fixed_indices]
        if _VERSION_DIMENSION in dimensions:
            values = _merge_versions(np.moveaxis(values, dimensions.index(_VERSION_DIMENSION), 0))
            dimensions.remove(_VERSION_DIMENSION)
        order = (self.time, self.level, *self.horizontal)
        values = values.transpose([dimensions.index(name) for name in order if name])
        values = np.expand_dims(values, tuple(axis for axis in (0, 1) if not order[axis]))
        return values.reshape(*values.shape[:2], -1)


def _merge_versions(versions: Any) -> Any:
    """Return the first value along axis 0 of `versions` that is not missing."""
    merged = versions[0]
    for version in versions[1:]:
        merged = np.where(np.isnan(merged), version, merged)
    return merged


def find_other_dimensions(variable: Variable, known: tuple[str | None, ...]) -> dict[str, int]:
    """Return the size of each dimension of `variable` that is not `known` and is not merged."""
    sizes = zip(variable.dimensions, variable.shape, strict=True)
    return {name: size for name, size in sizes if name not in (*known, _VERSION_DIMENSION)}
