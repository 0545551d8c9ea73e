"""A run's time mean on its own grid, from which another spatial reduction needs no new run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune.observations.auxiliary import validate_cell_weights
from sigmatune.observations.comparison import compare_fields, reduce_field, validate_output_count
from sigmatune.observations.fields import Field, write_field
from sigmatune.observations.grids import VectorGrid
from sigmatune.observations.overlay import Overlay
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Series

_MAX_DOUBLE_COUNT = 10_000
"""A field with more values than this is stored in single precision."""
_SPATIAL_KEYS = frozenset({"region", "resolution", "mean"})
"""The keys of `[[observe]]` that apply after the time mean."""


class TimeMeanWriter:
    """Averages the fields of a run's equal windows, and stores the result in `directory`."""

    def __init__(self, directory: Path | None) -> None:
        self._directory, self._count = directory, 0
        self._sum: Field | None = None

    def add_window(self, field: Field) -> None:
        """Add the mean of one window, unless there is no directory or `field` has no grid."""
        if not self._directory or field.is_scalar or isinstance(field.grid, VectorGrid):
            return
        self._count += 1
        if total := self._sum:
            pairs = zip(total.components, field.components, strict=True)
            field = field.replace_values(
                [first.values + second.values for first, second in pairs],
                level_weights=total.level_weights + field.level_weights,
                months=sorted({*total.months, *field.months}),
            )
        self._sum = field

    def write_mean(self) -> str:
        """Store the mean of the windows, and return its file name, or "" if there is none."""
        if not (self._directory and (total := self._sum)):
            return ""
        dtype = np.float32 if total.components[0].values.size > _MAX_DOUBLE_COUNT else np.float64
        mean = total.replace_values(
            [(component.values / self._count).astype(dtype) for component in total.components],
            level_weights=(total.level_weights / self._count).astype(dtype),
        )
        return write_field(mean, self._directory).name


def has_same_time_mean(first: ObservationSpec, second: ObservationSpec) -> bool:
    """Return whether the two observations differ at most in how they reduce one time mean."""

    def describe_time_mean(spec: ObservationSpec) -> object:
        settings = {k: v for k, v in spec.reduction_settings.items() if k not in _SPATIAL_KEYS}
        return settings, spec.is_mass_weighted and ("lat" in spec.mean, "lev" in spec.mean)

    return not first.function and describe_time_mean(first) == describe_time_mean(second)


def reduce_time_mean(
    spec: ObservationSpec, mean: Field, target: Field | None, previous_target: Field | None
) -> Series:
    """Return the observation `spec` of a run's time `mean`, aligned with any `target`.

    `previous_target` is the one for which the mean was taken, and may have set its levels and
    months. Raises `InputError` if `target` needs others.
    """
    _validate_levels(spec, mean, target, previous_target)
    _validate_months(spec, mean, target, previous_target)
    mean = mean.replace_values([component.values.astype(float) for component in mean.components])
    overlay = Overlay(spec, mean.grid, target.grid if target else None)
    validate_output_count(spec, overlay, mean.shape[1])
    validate_cell_weights(spec, mean.cell_weights, target.cell_weights if target else None)
    if target:
        return compare_fields(spec, overlay, mean, target)
    return reduce_field(spec, overlay, mean)


def _validate_levels(
    spec: ObservationSpec, mean: Field, target: Field | None, previous_target: Field | None
) -> None:
    """Refuse a `mean` on other levels than a new run would be interpolated to for `target`."""
    levels, previous_levels = _list_pressures(target), _list_pressures(previous_target)
    if spec.pressure or levels == previous_levels or not mean.levels:
        return
    if mean.levels.kind == "hybrid" or _list_pressures(mean) == previous_levels != []:
        raise InputError("their time means are not on the pressure levels of the target.")


def _validate_months(
    spec: ObservationSpec, mean: Field, target: Field | None, previous_target: Field | None
) -> None:
    """Refuse a `mean` over other months than a new run would be averaged over for `target`."""
    months, previous_months = _list_selected_months(target), _list_selected_months(previous_target)
    if spec.months or spec.by != "period" or not spec.seasonal or months == previous_months:
        return
    if previous_months or set(months) < set(mean.months):
        raise InputError("their time means are not over the months of the target.")


def _list_pressures(field: Field | None) -> Sequence[float]:
    if not field or not field.levels or field.levels.kind != "pressure":
        return []
    return sorted(field.levels.values.tolist())


def _list_selected_months(field: Field | None) -> Sequence[int]:
    """Return the months of a `field` that covers part of the year, or else none."""
    return list(field.months) if field and len(field.months) < 12 else []
