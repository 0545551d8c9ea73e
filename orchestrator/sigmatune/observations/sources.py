"""One variable across the files that hold it: its records, geometry and units."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune.observations.calendars import MINUTE
from sigmatune.observations.cf.axes import Layout, Selection, find_dimension, find_other_dimensions
from sigmatune.observations.cf.horizontal import read_grid
from sigmatune.observations.cf.time_axis import Record, read_records
from sigmatune.observations.cf.vertical import (
    find_level_coordinate,
    get_surface_pressure_name,
    read_levels,
)
from sigmatune.observations.grids import Grid
from sigmatune.observations.levels import Levels, count_levels
from sigmatune.observations.periods import get_interval, infer_bounds, sort_records
from sigmatune.observations.readers.dataset import MAX_RECORD_VALUE_COUNT, Dataset, Variable
from sigmatune.observations.units import has_dimension

_GEOMETRY_NAMES = ("lat", "lon", "hybm", "b")
"""With the dimensions' coordinates, the variables that must be equal in all files."""
_ACCUMULATED_UNITS = ("m", "kg m-2", "J m-2")
_TIME_METHOD_PATTERN = re.compile(r"time: (\w+) ?((?:within|over) \w+)?")
_SALINITY_PATTERN = re.compile(r"salinity|^(salt|so|sos|sss)$", re.IGNORECASE)
_SALINITY_UNITS = ("1", "ppt")
"""On a salinity these mean parts per thousand. To UDUNITS, ppt is parts per trillion."""
_TIME_KEY_DIGITS = 5
"""Records of two variables match if their times, in days, agree to this many decimals."""


@dataclass(frozen=True)
class Geometry:
    layout: Layout
    grid: Grid
    levels: Levels | None
    scalar_level: Levels | None
    """The scalar vertical coordinate of a variable that has no levels."""
    surface_pressure_name: str
    """As the levels' `formula_terms` name it, or empty."""

    @property
    def record_size(self) -> int:
        return math.prod(self.grid.shape) * count_levels(self.levels)


def validate_record_size(dataset: Dataset, variable: Variable) -> None:
    """Refuse a `variable` with more than `MAX_RECORD_VALUE_COUNT` values at one time."""
    sizes = dict(zip(variable.dimensions, variable.shape, strict=True))
    time = find_dimension(dataset, variable, "time")
    if (size := math.prod(sizes[name] for name in sizes if name != time)) > MAX_RECORD_VALUE_COUNT:
        raise InputError(
            f"a record of {variable.name} has {size:,} values, over the limit of "
            f"{MAX_RECORD_VALUE_COUNT:,}. Extract a region or fewer levels first."
        )


def read_geometry(dataset: Dataset, variable: Variable, selection: Selection) -> Geometry:
    """Interpret the dimensions of `variable`, fixing those that `selection` names."""
    validate_record_size(dataset, variable)
    sizes = dict(zip(variable.dimensions, variable.shape, strict=True))
    time = find_dimension(dataset, variable, "time")
    indices = {
        name: selection.find_index(dataset, name, sizes[name]) for name in sizes if name != time
    }
    selected = {name: index for name, index in indices.items() if index is not None}
    level = find_dimension(dataset, variable, "lev")
    coordinate = None if level in selected else find_level_coordinate(dataset, variable, level)
    level = None if level in selected else level
    others = find_other_dimensions(variable, (time, level, *selected))
    grid, horizontal = read_grid(dataset, variable, others)
    fixed_indices = selected | {name: 0 for name in others if name not in horizontal}
    levels = read_levels(dataset, coordinate) if coordinate else None
    if level and not levels:
        levels = Levels.from_values("other", np.arange(sizes[level], dtype=float))
    return Geometry(
        Layout(time, level, horizontal, fixed_indices),
        grid,
        levels if level else None,
        None if level else levels,
        get_surface_pressure_name(dataset, coordinate) if coordinate else "",
    )


def add_companion_variables(
    dataset: Dataset, variable: Variable, companions: Iterable[Dataset]
) -> Dataset:
    """Return `dataset` with the coordinates and areas of other files that fit `variable`."""
    variables = dict(dataset.variables)
    for companion in companions:
        for name, candidate in companion.variables.items():
            if name not in variables and (adopted := _adopt_dimensions(candidate, variable)):
                variables[name] = adopted
    return Dataset(variables, dataset.attributes)


def _adopt_dimensions(candidate: Variable, variable: Variable) -> Variable | None:
    """Return `candidate` on the dimensions of `variable`, if it starts with their sizes."""
    if candidate.name in candidate.dimensions:
        return None
    sizes = dict(zip(variable.dimensions, variable.shape, strict=True))
    pairs = list(zip(candidate.dimensions, candidate.shape, strict=True))
    if any(name in sizes and size > 1 for name, size in pairs):
        return (
            candidate if all(size in (1, sizes.get(name, size)) for name, size in pairs) else None
        )
    for count in (2, 1):
        if len(variable.shape) >= count and candidate.shape[:count] == variable.shape[-count:]:
            return replace(
                candidate, dimensions=variable.dimensions[-count:] + candidate.dimensions[count:]
            )
    return None


class Source:
    """The records of one variable, which `add_file` collects."""

    def __init__(self, path: Path, dataset: Dataset, variable: Variable, units: str | None) -> None:
        """Start from `variable` in the file at `path`. `units` overrides its unit."""
        self.path, self.dimensions = path, variable.dimensions
        self.has_units_override = bool(units)
        self.file_units = units or get_units(variable)
        self.has_numeric_fill = _has_numeric_fill(variable)
        self.is_from_land_model = dataset.is_from_land_model
        self._time_methods = _TIME_METHOD_PATTERN.findall(variable.get_text("cell_methods"))
        self._time_dimension = find_dimension(dataset, variable, "time")
        self._signature = self._read_signature(dataset, variable)
        self._unsorted_records = read_records(path, dataset, variable, self._time_dimension)

    def add_file(self, path: Path, dataset: Dataset, variable: Variable) -> None:
        """Add the records of `variable` in the file at `path`, which must have the same grid."""
        signature = self._read_signature(dataset, variable)
        if set(variable.dimensions) != set(self.dimensions) or not _is_same_signature(
            signature, self._signature
        ):
            raise InputError(f"{variable.name} is on another grid than in {self.path}.")
        self._unsorted_records += read_records(path, dataset, variable, self._time_dimension)

    def _read_signature(self, dataset: Dataset, variable: Variable) -> dict[str, np.ndarray]:
        """Return the sizes and one-dimensional coordinates of `variable`, apart from time."""
        sizes = find_other_dimensions(variable, (self._time_dimension,))
        signature = {f"size of {name}": np.array([size]) for name, size in sizes.items()}
        for name in dict.fromkeys([*sizes, *_GEOMETRY_NAMES]):
            coordinate = dataset.variables.get(name)
            if coordinate and len(coordinate.shape) == 1 and coordinate.dimensions[0] in sizes:
                signature[name] = np.asarray(coordinate.read(slice(None)))
        return signature

    @cached_property
    def records(self) -> Sequence[Record]:
        if not self._unsorted_records:
            raise InputError(f"{self.path} has no records.")
        if len({record.calendar for record in self._unsorted_records}) > 1:
            raise InputError(f"{self.path} and the other files have different calendars.")
        return sort_records(self._unsorted_records)

    def find_record(self, other: Record) -> Record | None:
        """Return the record at the time of `other`, which belongs to any variable."""
        if self.records[0].is_static:
            return next(
                (record for record in self.records if record.path == other.path), self.records[0]
            )
        record = self._records_by_position.get((other.path, other.index))
        if record and abs(record.middle - other.middle) <= other.duration / 2 + MINUTE:
            return record
        if record := self._records_by_time.get(round(other.middle, _TIME_KEY_DIGITS)):
            return record
        # One archive stamps monthly means at the start of the month, and another mid-month.
        matches = self._records_by_month.get(other.month_number, ()) if other.calendar else ()
        return matches[0] if len(matches) == 1 else None

    @cached_property
    def _records_by_position(self) -> dict[tuple[Path, int], Record]:
        return {(record.path, record.index): record for record in self.records}

    @cached_property
    def _records_by_time(self) -> dict[float, Record]:
        return {round(record.middle, _TIME_KEY_DIGITS): record for record in self.records}

    @cached_property
    def _records_by_month(self) -> dict[int, list[Record]]:
        groups: dict[int, list[Record]] = {}
        for record in self.records if self.records[0].calendar else ():
            groups.setdefault(record.month_number, []).append(record)
        return groups

    @cached_property
    def accumulation_days(self) -> Mapping[Record, float]:
        """The period of each record if its values are totals over that period, else empty."""
        is_monthly_total = self.file_units.endswith("/month")
        methods = [pair for pair in self._time_methods if pair[1] != "over years"]
        is_total = any(method == "sum" for method, _ in methods) and any(
            has_dimension(self.file_units, units) for units in _ACCUMULATED_UNITS
        )
        if is_total and methods[-1][0] != "sum":  # A mean or an extreme of shorter totals.
            return dict.fromkeys(self.records, 1) if ("sum", "within days") in methods else {}
        if not (is_total or is_monthly_total) or not (interval := get_interval(self.records)):
            return {}
        durations = [
            record.duration or interval for record in infer_bounds(self.records, [1, 3, 12])
        ]
        if is_monthly_total and not all(28 <= days <= 31 for days in durations):
            return {}
        return dict(zip(self.records, durations, strict=True))

    @cached_property
    def units(self) -> str:
        """The unit of the values that are read: totals become rates."""
        if self.accumulation_days:
            return f"{self.file_units.removesuffix('/month')} day-1"
        return self.file_units


def _has_numeric_fill(variable: Variable) -> bool:
    """Return whether `variable` declares missing data by something other than NaN."""
    keys = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")
    return any(variable.get_text(key).lower() not in ("", "nan") for key in keys)


def get_units(variable: Variable) -> str:
    """Return the unit of `variable`, in a spelling that converts correctly."""
    units = variable.get_text("units")
    names = variable.name, variable.get_text("standard_name"), variable.get_text("long_name")
    is_salinity = any(_SALINITY_PATTERN.search(name) for name in names)
    return "psu" if is_salinity and units.lower() in _SALINITY_UNITS else units


def _is_same_signature(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    for name in first.keys() & second.keys():
        a, b = first[name], second[name]
        if a.tobytes() == b.tobytes():
            continue
        if a.shape != b.shape:
            return False
        if not (
            np.allclose(a, b, atol=1e-4, equal_nan=True)
            if a.dtype.kind in "fiu"
            else (a == b).all()
        ):
            return False
    return True
