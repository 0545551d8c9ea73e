"""Time statistics of one observation, on the grid of its files."""

import logging
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.observations.auxiliary import find_surface_pressure, read_cell_weights
from sigmatune.observations.cf.time_axis import Record
from sigmatune.observations.expressions import Call, parse_expression
from sigmatune.observations.fields import Field
from sigmatune.observations.grids import is_same_grid
from sigmatune.observations.history import History
from sigmatune.observations.levels import count_levels
from sigmatune.observations.moments import Moments
from sigmatune.observations.periods import (
    get_averaging_range,
    get_calendar_months,
    get_month_numbers,
)
from sigmatune.observations.quantities import Quantity
from sigmatune.observations.readers.dataset import MAX_RECORD_VALUE_COUNT
from sigmatune.observations.sources import Geometry
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vertical_sampling import VerticalSampler
from sigmatune.observations.windows import (
    WeightedRecord,
    Window,
    WindowSelector,
    redistribute_weights,
)

logger = logging.getLogger(__name__)


def get_formula(history: History, spec: ObservationSpec) -> str:
    """Return `spec.variable`, quoted as one name if the files have a variable such as J-D."""
    is_literal = not spec.variable.isidentifier() and history.has_variable(spec.variable)
    return f"`{spec.variable}`" if is_literal else spec.variable


def get_geometry(history: History, spec: ObservationSpec) -> Geometry:
    """Return the geometry of the variables of `spec`. Those without levels apply at every level."""
    names = parse_expression(get_formula(history, spec)).variable_names
    geometries = {name: history.get_geometry(name) for name in names}
    main_name = max(names, key=lambda name: geometries[name].record_size)
    main = geometries[main_name]
    for name, geometry in geometries.items():
        has_other_levels = (
            geometry.levels and main.levels and len(geometry.levels.values) > 1
        ) and not np.array_equal(geometry.levels.values, main.levels.values)
        if has_other_levels or not is_same_grid(geometry.grid, main.grid):
            raise InputError(
                f"{history.get_source(name).path}: {name} is not on the grid and levels of "
                f"{main_name}."
            )
    return main


def drop_implied_pressure(spec: ObservationSpec, geometry: Geometry) -> ObservationSpec:
    """Return `spec` without its one `pressure` if the variable, such as Z500, has no level."""
    if len(spec.pressure) == 1 and not geometry.levels and not geometry.scalar_level:
        return spec.model_copy(update={"pressure": []})
    return spec


class FieldReader:
    """Computes the `Field` of an observation for each window of time."""

    def __init__(self, history: History, spec: ObservationSpec, skips_empty_records: bool) -> None:
        """Check that `history` can serve `spec`, without reading its data.

        With `skips_empty_records`, a record that has no value at all is left out of the mean.
        """
        self._history, self.spec, self._skips_empty_records = history, spec, skips_empty_records
        self._empty_records: set[tuple[Path, int]] = set()
        self._formula = get_formula(history, spec)
        self._expression = parse_expression(self._formula)
        self.geometry = get_geometry(history, spec)
        self.sources = {name: history.get_source(name) for name in self._expression.variable_names}
        self.context = f"{next(iter(self.sources.values())).path}: {spec.label}"
        with add_error_context(self.context):
            self._sampler = VerticalSampler.from_geometry(spec, self.geometry)
            self.levels = self._sampler.levels
            self.level_count = count_levels(self.levels)
            self._validate_size()
            self._read_surface_pressure = self._find_surface_pressure()
            self.cell_weights = read_cell_weights(history, spec, self.geometry.grid)

    def select_windows(self, selector: WindowSelector) -> Sequence[Window]:
        """Return the windows of the first variable that has a time axis, after checking all."""
        sources = self.sources.items()
        timed = [(name, source) for name, source in sources if not source.records[0].is_static]
        for name, source in reversed(timed or sources):
            with add_error_context(name):
                windows = selector(source.records, self.spec.months)
        return windows

    def read_field(self, window: Window) -> Field:
        """Return the statistic over `window`, for each group of months."""
        groups = [self._compute_group(window, months) for months in self.spec.month_groups.values()]
        components = [
            Quantity(np.array([part.values for part in parts]), parts[0].units)
            for parts in zip(*(components for components, _ in groups), strict=True)
        ]
        return Field(
            self._formula,
            components,
            self.geometry.grid,
            self.levels,
            np.array([np.atleast_2d(weights) for _, weights in groups]),
            self.cell_weights,
            self.spec.months or self._list_months(window),
            (self.spec.units or "") if self._expression.has_means else "",
            get_averaging_range(window.records) if self.spec.statistic == "variance" else (),
        )

    def has_empty_records(self, window: Window) -> bool:
        """Return whether a record of `window` was found to have no data."""
        return any(map(self._is_known_empty, window.records))

    def _is_known_empty(self, record: Record) -> bool:
        return (record.path, record.index) in self._empty_records

    def _list_months(self, window: Window) -> list[int]:
        """Return the months of the year in which `window`, which has been read, has data."""
        months = get_calendar_months(window.records)
        if not (months and self._empty_records):
            return months
        kept = filterfalse(self._is_known_empty, window.records)
        return sorted({month % 12 + 1 for record in kept for month in get_month_numbers(record)})

    def _validate_size(self) -> None:
        size = (
            len(self.spec.month_groups) * self.level_count * int(np.prod(self.geometry.grid.shape))
        )
        if size > MAX_RECORD_VALUE_COUNT:
            raise InputError(
                f"its time means have {size:,} values, over the limit of "
                f"{MAX_RECORD_VALUE_COUNT:,}. Select fewer levels or months."
            )

    def _find_surface_pressure(self) -> Any:
        if not self._sampler.uses_surface_pressure:
            return None
        reader = find_surface_pressure(self._history, self.spec, self.geometry)
        if not reader and self._sampler.needs_surface_pressure:
            raise InputError(
                "its levels need the surface pressure, and the files have no PS on its grid. Add "
                'the files that have it, or set surface_pressure to a variable or to "1000 hPa".'
            )
        return reader

    def _compute_group(self, window: Window, months: Sequence[int]) -> tuple[list[Quantity], Any]:
        """Return the statistic of each component over `months`, and the weights of its levels."""
        weighted_records: Sequence[WeightedRecord] = window.compute_weights(months)
        self._validate_months(weighted_records, months)
        is_balanced = self.spec.seasonal and self.spec.target and window.records[0].calendar
        if is_balanced:
            weighted_records = window.balance_seasons(weighted_records)
        moments = self._sum_records(weighted_records)
        if is_balanced and any(self._is_known_empty(record) for record, _ in weighted_records):
            weighted_records = redistribute_weights(weighted_records, self._is_known_empty)
            self._validate_months(weighted_records, months)
            moments = self._sum_records(weighted_records)
        statistics = moments.compute_statistics()
        units = [
            f"({units})2" if units and moments.has_variance else units
            for units in self._component_units
        ]
        return [Quantity(*pair) for pair in zip(statistics, units, strict=True)], moments.weight_sum

    def _validate_months(
        self, weighted_records: Sequence[WeightedRecord], months: Sequence[int]
    ) -> None:
        """Refuse `weighted_records` that are known to lack one of `months`."""
        records = [record for record, _ in weighted_records]
        present = get_calendar_months(records) if records else ()
        if (present or not records) and (missing := set(months) - set(present)):
            raise InputError(f"{self.context} has no record in month {min(missing)}.")

    def _sum_records(self, weighted_records: Sequence[WeightedRecord]) -> Moments:
        moments = Moments(self.spec.statistic == "variance")
        moments.add_records(self._read_weighted_records(weighted_records))
        if not moments.has_records:
            raise InputError(f"{self.context} has only missing values.")
        return moments

    def _read_weighted_records(
        self, weighted_records: Sequence[WeightedRecord]
    ) -> Iterator[tuple[list[Any], Any]]:
        """Yield each record's components on the observation's levels, and their weights."""
        for record, weight in weighted_records:
            components = self._read_components(record)
            self._component_units = [component.units for component in components]
            if self._skips_empty_records and _is_empty(components[0].values):
                logger.warning("%s has no data for %s, which is left out.", self.context, record)
                self._empty_records.add((record.path, record.index))
                continue
            pressure = self._read_surface_pressure and self._read_surface_pressure(record)
            arrays = [self._sampler.sample_record(c.values, pressure) for c in components]
            yield arrays, weight / weighted_records[0][1] * self._compute_mass_weights(pressure)

    def _read_components(self, record: Record) -> list[Quantity]:
        values = {name: self._history.read_record(name, record) for name in self.sources}
        with add_error_context(self.context):
            components = self._expression.evaluate_components(values.__getitem__)
        if len(components) > 1:
            arrays = np.broadcast_arrays(*(component.values for component in components))
            components = [Quantity(a, c.units) for a, c in zip(arrays, components, strict=True)]
        if (
            self.spec.units
            and isinstance(self._expression.root, Call)
            and not self._expression.has_means
        ):
            components = [Quantity(components[0].values, self.spec.units)]
        if self.spec.statistic == "variance":
            components = [component.to_absolute() for component in components]
        return components

    def _compute_mass_weights(self, surface_pressure: Any) -> Array | float:
        """Return the weights of one record's points, scaled so that it counts by duration alone."""
        if (weights := self._sampler.compute_level_weights(surface_pressure)) is None:
            return 1
        if weights.shape[1] == 1:
            return weights / weights.sum()
        row_count = 1 if "lat" in self.spec.mean else self.geometry.grid.shape[0]
        rows = weights.reshape(len(weights), row_count, -1)
        column_masses = np.ma.masked_invalid(rows.sum(axis=0)).mean(axis=1, keepdims=True)
        return (rows / column_masses.filled(np.nan)).reshape(weights.shape)


def _is_empty(values: Any) -> bool:
    return bool(np.isnan(values[0, 0]) and np.isnan(values).all())
