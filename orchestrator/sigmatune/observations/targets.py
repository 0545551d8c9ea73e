"""One observation's target, from its files or from `target.value`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import add_error_context, ensure_list
from sigmatune._support.types import Array
from sigmatune.observations.cf.axes import Selection
from sigmatune.observations.comparison import reduce_field, validate_output_count
from sigmatune.observations.expressions import quote_if_invalid
from sigmatune.observations.field_reader import FieldReader, drop_implied_pressure, get_geometry
from sigmatune.observations.fields import Field
from sigmatune.observations.grids import VectorGrid
from sigmatune.observations.history import History, is_table
from sigmatune.observations.inputs import open_history
from sigmatune.observations.interpolation import VECTOR_AXIS
from sigmatune.observations.overlay import Overlay
from sigmatune.observations.readers.missing_codes import find_missing_code
from sigmatune.observations.size_limits import validate_file_size
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.units import convert_values, parse_quantity
from sigmatune.observations.vectors import Series, stack_series
from sigmatune.observations.windows import (
    TargetPeriodSelector,
    Window,
    WindowSelector,
    select_all_records,
    select_last_record,
)
lazy from sigmatune.observations.functions import apply_function

MAX_PLAUSIBLE_MAGNITUDE = 1e30
"""A mean beyond this includes a fill value that its file does not declare."""


@dataclass(frozen=True)
class TargetData:
    """A target before it is aligned with the model."""

    mean: Series
    """On the target's own grid, as one window."""
    years: Array
    """Of shape (year, valid value). Empty if the noise is stated."""
    field: Field | None
    """What each run is aligned with. None for values that have no position."""


@dataclass(frozen=True)
class OpenData:
    """Files that are reduced on their own grid."""

    history: History
    reader: FieldReader
    overlay: Overlay
    selector: WindowSelector

    def read_field(self) -> Field:
        """Return the time statistic of the selector's only window."""
        (window,) = self.reader.select_windows(self.selector)
        field = self.reader.read_field(window)
        for component in field.components:
            magnitude = np.abs(component.values).max(initial=0, where=field.valid_mask)
            is_huge = magnitude > MAX_PLAUSIBLE_MAGNITUDE
            if fill_value := magnitude if is_huge else find_missing_code(component.values):
                raise InputError(
                    f"{self.reader.context} reaches {fill_value:.5g}, which must be a fill value. "
                    "Declare it as the variable's _FillValue or missing_value."
                )
        return field

    def reduce_field(self, field: Field) -> Series:
        """Return the spatial means of `field`, of which there must be at least one."""
        with add_error_context(self.reader.context):
            series = reduce_field(self.reader.spec, self.overlay, field)
        if not series.size:
            raise InputError(
                f"{self.reader.context} has no data in the selected region, levels and period."
            )
        return series


@contextmanager
def open_data(
    files: Sequence[Path], spec: ObservationSpec, selector: WindowSelector
) -> Iterator[OpenData]:
    """Open `files` for `spec`, refusing a result past the size limit before any data is read."""
    with ExitStack() as stack:
        if spec.function:
            (files,), spec = stack.enter_context(apply_function(files, spec, selector))
            selector = select_all_records
        history = stack.enter_context(open_history(files, [spec]))
        geometry = get_geometry(history, spec)
        if spec.target:
            spec = _adapt_variance(history, drop_implied_pressure(spec, geometry))
        reader = FieldReader(history, spec, skips_empty_records=True)
        with add_error_context(reader.context):
            overlay = Overlay(spec, geometry.grid)
            validate_output_count(spec, overlay, reader.level_count)
        yield OpenData(history, reader, overlay, selector)


def _adapt_variance(history: History, spec: ObservationSpec) -> ObservationSpec:
    """Return `spec` for a target that has one record, which is then the variance itself."""
    names = filter(history.has_variable, [*spec.variable_names, spec.variable])
    if spec.statistic == "variance" and all(len(history.get_source(n).records) == 1 for n in names):
        return spec.model_copy(update={"statistic": "mean"})
    return spec


def get_target_spec(spec: ObservationSpec, files: Sequence[Path]) -> ObservationSpec:
    """Return the spec that reads the target's `files` as `spec` reads the model's output."""
    changes: dict[str, object] = {"name": spec.label, "output": None, "static_files": None}
    if target := spec.target:
        changes["units"] = target.units
        if target.select or target.select_index:
            changes |= {"select": target.select, "select_index": target.select_index}
    if target and target.variable:
        changes |= {"variable": quote_if_invalid(target.variable), "function": None}
    elif spec.function and _has_derived_variable(spec, files):
        changes |= {"variable": f"`{spec.label}`", "function": None}
    return spec.model_copy(update=changes)


def _has_derived_variable(spec: ObservationSpec, files: Sequence[Path]) -> bool:
    """Return whether `files` hold the result of `spec.function`, and not its input."""
    if any(map(is_table, files)):
        return True
    with History(files[:1], [spec.label], [], Selection({}, {})) as history:
        return spec.label != spec.variable and history.has_variable(spec.label)


def read_target_mean(spec: ObservationSpec, paths: Mapping[str, str]) -> TargetData:
    """Return the target of a time mean. `paths` are the site's named paths."""
    assert spec.target
    if spec.target.value is not None:
        series = _parse_target_value(spec)
        return TargetData(series, np.zeros((0, series.size)), None)
    files, period = spec.target.find_files(paths), spec.target.month_numbers
    target_spec = get_target_spec(spec, files)
    validate_file_size(files[0], target_spec)
    with open_data(files, target_spec, TargetPeriodSelector(period)) as data:
        levels = data.reader.levels
        if (
            levels
            and levels.kind == "pressure"
            and len(levels.values) > 1
            and not spec.pressure
            and "lev" in spec.mean
        ):
            raise InputError(
                f"{files[0]} is on pressure levels, whose mean is not that of a model's levels. "
                "List the levels to use in pressure."
            )
        field = data.read_field()
        mean = data.reduce_field(field)
        windows = (
            data.reader.select_windows(TargetPeriodSelector(period, is_yearly=True))
            if spec.noise is None
            else ()
        )
        years = [_reduce_year(data, window, field) for window in windows]
    rows = [year[mean.valid_mask] for year in years if year is not None]
    return TargetData(mean, np.reshape(rows, (len(rows), mean.size)), _get_reference(field))


def _reduce_year(data: OpenData, window: Window, whole_period: Field) -> Array | None:
    """Return one year's values over the points of `whole_period`, or None if it has a gap."""
    if data.reader.has_empty_records(window):
        return None
    field = data.reader.read_field(window).apply_mask(whole_period.valid_mask)
    return data.reduce_field(field).values[0]


def _get_reference(field: Field) -> Field | None:
    """Return `field` if it has positions or months, with which each run must be aligned."""
    is_plain_value = field.is_scalar and not field.months and field.cell_weights is None
    return None if is_plain_value or isinstance(field.grid, VectorGrid) else field


def _parse_target_value(spec: ObservationSpec) -> Series:
    """Return `target.value`. A list follows `spec.pressure`, or else the model's axis."""
    assert spec.target
    quantities = [parse_quantity(item) for item in ensure_list(spec.target.value)]
    units = spec.target.units or next((units for _, units in quantities if units), "")
    values = np.array(
        [convert_values(number, own_units, units) for number, own_units in quantities]
    )
    if len(values) == len(spec.pressure) and "lev" not in spec.mean:
        return Series(
            values[None, np.argsort(spec.pressure)], {"lev": sorted(spec.pressure)}, units
        )
    if len(values) == 1:
        return Series(values, {}, units)
    return Series(
        values[None], {VECTOR_AXIS: [float(index) for index in range(len(values))]}, units
    )


def read_final_state(spec: ObservationSpec, file: Path) -> TargetData:
    """Return the last record of `file`, as the target of a short run."""
    with open_data([file], get_target_spec(spec, [file]), select_last_record) as data:
        field = data.read_field()
        series = data.reduce_field(field)
    return TargetData(series, np.zeros((0, series.size)), _get_reference(field))


def read_target_snapshots(spec: ObservationSpec, paths: Mapping[str, str]) -> Series:
    """Return each record of the target's period as a window of its own."""
    assert spec.target
    if spec.target.value is not None or spec.function:
        raise InputError("this likelihood needs a series in target.file, without function.")
    files = spec.target.find_files(paths)
    with open_data(
        files, get_target_spec(spec, files), TargetPeriodSelector(spec.target.month_numbers)
    ) as data:
        (period,) = data.reader.select_windows(data.selector)
        parts = [
            data.reduce_field(data.reader.read_field(Window([record]))) for record in period.records
        ]
    if any(not np.array_equal(part.valid_mask, parts[0].valid_mask) for part in parts):
        raise InputError("its missing values must be at the same points in every record.")
    return replace(stack_series(parts), areas=None)
