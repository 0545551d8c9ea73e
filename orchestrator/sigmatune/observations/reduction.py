"""Reducing a run's output files to its observations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import add_error_context
from sigmatune.observations.auxiliary import validate_cell_weights
from sigmatune.observations.averaging import get_piece_weights
from sigmatune.observations.comparison import compare_fields, reduce_field, validate_output_count
from sigmatune.observations.field_reader import FieldReader, drop_implied_pressure, get_geometry
from sigmatune.observations.fields import Field, read_field
from sigmatune.observations.gaps import MissingDataMask
from sigmatune.observations.history import History
from sigmatune.observations.inputs import group_by_input, open_history
from sigmatune.observations.overlay import Overlay
from sigmatune.observations.periods import MAX_MONTH_LENGTH, get_calendar_months
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.time_means import TimeMeanWriter
from sigmatune.observations.vectors import Observations, Series, stack_series
from sigmatune.observations.windows import Window, WindowSelector, select_all_records
lazy from sigmatune.observations.functions import apply_function

MAX_UNDECLARED_NAN_FRACTION = 0.5
"""NaN over more of the compared area than this is a failure of the model, not a land mask."""


def reduce_output(
    files: Sequence[Path],
    specs: Sequence[ObservationSpec],
    selector: WindowSelector,
    references: Mapping[str, Path] = frozendict(),
    gaps: Mapping[str, MissingDataMask] = frozendict(),
    means_directory: Path | None = None,
) -> Observations:
    """Return the observations `specs` in `files`, with one row for each window of `selector`.

    `references` has the stored field of each target to align with, by the observation's label.
    The time mean of each gridded observation is stored in `means_directory`, if that is given.
    """
    observed = {}
    for group in group_by_input(specs):
        first = group[0]
        if first.function:
            with apply_function(files, first, selector) as (windows, spec):
                parts = [
                    reduce_output(paths, [spec], select_all_records, references)
                    for paths in windows
                ]
            observed[first.label] = stack_series([part[first.label] for part in parts])
            continue
        with open_history(files, group) as history:
            for spec in group:
                target = read_field(references[spec.label]) if spec.label in references else None
                observed[spec.label] = _reduce_history(
                    history, spec, selector, target, gaps.get(spec.label), means_directory
                )
    return {spec.label: observed[spec.label] for spec in specs}


def _reduce_history(
    history: History,
    spec: ObservationSpec,
    selector: WindowSelector,
    target: Field | None,
    gaps: MissingDataMask | None,
    means_directory: Path | None,
) -> Series:
    validate_selection(history, spec)
    reader = FieldReader(history, _adapt_levels(history, spec, target), skips_empty_records=False)
    windows = reader.select_windows(selector)
    if target and _exceeds_target_months(windows, spec, target):
        reader = FieldReader(
            history,
            reader.spec.model_copy(update={"months": target.months}),
            skips_empty_records=False,
        )
    writer = TimeMeanWriter(means_directory)
    if target:
        series = _compare_windows(reader, windows, target, writer)
    else:
        series = _reduce_windows(reader, windows, gaps, writer)
    return replace(series, time_mean=writer.write_mean(), run_start=windows[0].run_start)


def _reduce_windows(
    reader: FieldReader,
    windows: Sequence[Window],
    gaps: MissingDataMask | None,
    writer: TimeMeanWriter,
) -> Series:
    """Return the means of `windows` on the model's own grid."""
    spec, parts = reader.spec, []
    with add_error_context(reader.context):
        validate_cell_weights(spec, reader.cell_weights)
        overlay = Overlay(spec, reader.geometry.grid)
        validate_output_count(spec, overlay, reader.level_count)
    for window in windows:
        field = reader.read_field(window)
        _validate_nan_fraction(reader, overlay, field, None)
        writer.add_window(field)
        parts.append(reduce_field(spec, overlay, gaps.apply_to(field) if gaps else field))
    return stack_series(parts)


def _compare_windows(
    reader: FieldReader, windows: Sequence[Window], target: Field, writer: TimeMeanWriter
) -> Series:
    """Return the means of `windows` aligned with `target`, or the reason why they cannot be.

    A mismatch is returned and not raised, because it is the experiment's fault and not the run's.
    """
    spec, parts = reader.spec, []
    try:
        overlay = Overlay(spec, reader.geometry.grid, target.grid)
        validate_output_count(spec, overlay, reader.level_count)
        validate_cell_weights(spec, reader.cell_weights, target.cell_weights)
    except InputError as error:
        return Series(np.zeros(len(windows)), mismatch=str(error))
    for window in windows:
        field = reader.read_field(window)
        _validate_nan_fraction(reader, overlay, field, target)
        writer.add_window(field)
        try:
            parts.append(compare_fields(spec, overlay, field, target))
        except InputError as error:
            return Series(np.zeros(len(windows)), mismatch=str(error))
    return stack_series(parts)


def validate_selection(history: History, spec: ObservationSpec) -> None:
    """Refuse a key of `spec.select` or `spec.select_index` that is not a dimension."""
    dimensions = {
        name
        for variable in spec.variable_names
        if history.has_variable(variable)
        for name in history.get_source(variable).dimensions
    }
    for name in [*(spec.select or ()), *(spec.select_index or ())]:
        if dimensions and name not in dimensions:
            raise InputError(
                f"{spec.label} has no dimension {name!r} to select. "
                f"It has {', '.join(sorted(dimensions))}."
            )


def _adapt_levels(history: History, spec: ObservationSpec, target: Field | None) -> ObservationSpec:
    """Return the spec that puts the model on the pressure levels of `target`, if it has any."""
    if not target or not target.levels or target.levels.kind != "pressure":
        return spec
    geometry = get_geometry(history, spec)
    if geometry.levels and geometry.levels.kind == "hybrid":
        return spec.model_copy(update={"pressure": spec.pressure or target.levels.values.tolist()})
    return drop_implied_pressure(spec, geometry)


def _exceeds_target_months(windows: Sequence[Window], spec: ObservationSpec, target: Field) -> bool:
    """Return whether every window has the months of `target`, and others that can be omitted."""
    if not spec.seasonal or spec.months or spec.by != "period" or len(target.months) in (0, 12):
        return False
    return all(
        set(target.months) < set(get_calendar_months(window.records))
        and all(record.duration <= MAX_MONTH_LENGTH for record in window.records)
        for window in windows
    )


def _validate_nan_fraction(
    reader: FieldReader, overlay: Overlay, field: Field, target: Field | None
) -> None:
    """Refuse a `field` that is NaN at every level over most of the area where `target` has data."""
    spec, has_data = reader.spec, field.valid_mask.any(axis=(0, 1))
    is_declared = all(source.has_numeric_fill for source in reader.sources.values())
    if not spec.target or is_declared or spec.pressure or spec.depth or has_data.all():
        return
    target_has_data = target.valid_mask.any(axis=(0, 1)) if target else None
    expected_area = covered_area = 0.0
    for pieces in overlay.iterate_pieces():
        areas = pieces.areas * get_piece_weights(pieces, field, target)
        if target_has_data is not None:
            areas = areas * target_has_data[pieces.target_cells]
        expected_area += areas.sum()
        covered_area += areas[has_data[pieces.model_cells]].sum()
    if covered_area < (1 - MAX_UNDECLARED_NAN_FRACTION) * expected_area:
        raise InputError(
            f"{reader.context} is NaN over {1 - covered_area / expected_area:.0%} of the area "
            "where the target has data. If that is a mask and not a failure of the model, write "
            "it with a numeric _FillValue, or set surface, mask or region."
        )
