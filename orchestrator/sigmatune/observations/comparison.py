"""From a field, and perhaps its target's field, to the values of an observation."""

import math
from dataclasses import replace

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.averaging import compute_bin_means
from sigmatune.observations.fields import Field
from sigmatune.observations.grids import VectorGrid
from sigmatune.observations.level_matching import match_levels
from sigmatune.observations.overlay import Overlay
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.units import convert_values, validate_comparable_units
from sigmatune.observations.vectors import Alignment, Series

MAX_OUTPUT_COUNT = 2_000_000
GROUND_AREA_TOLERANCE = 0.1
"""The share of the compared area by which the part above ground may differ between runs."""

_MAX_RECORD_LENGTH_RATIO = 1.5


def validate_output_count(spec: ObservationSpec, overlay: Overlay, level_count: int) -> None:
    """Refuse an observation with more values than `MAX_OUTPUT_COUNT`."""
    count = len(spec.month_groups) * (1 if "lev" in spec.mean else level_count) * overlay.bin_count
    if count > MAX_OUTPUT_COUNT:
        raise InputError(
            f"it has {count:,} values, over the limit of {MAX_OUTPUT_COUNT:,}. "
            "Set mean or resolution."
        )


def reduce_field(spec: ObservationSpec, overlay: Overlay, field: Field) -> Series:
    """Return the spatial means of `field` alone, as one window."""
    means = compute_bin_means(overlay, field, None, "lev" in spec.mean)
    return _create_series(spec, overlay, field, means.model.values, means.model.units, means.areas)


def compare_fields(spec: ObservationSpec, overlay: Overlay, model: Field, target: Field) -> Series:
    """Return the means of `model` and of `target` over the points that both have."""
    if target.shape[0] > model.shape[0]:  # The trial run of `check` has no separate months.
        target = target.replace_values([component.values[:1] for component in target.components])
    _validate_record_lengths(model, target)
    model, target = match_levels(spec, model, target)
    means = compute_bin_means(overlay, model, target, "lev" in spec.mean)
    assert means.target
    validate_comparable_units(means.model.units, means.target.units)
    series = _create_series(
        spec, overlay, model, means.model.values, means.model.units, means.areas
    )

    def arrange_like_series(values: Array) -> Array:
        assert means.target
        converted = convert_values(values, means.target.units, series.units)
        return converted.reshape(series.values.shape)

    target_values = arrange_like_series(means.target.values)
    unmasked_values = target_values
    if model.level_weights.shape[-1] > 1 or not model.valid_mask.all():
        unmasked_values = arrange_like_series(_compute_unmasked_means(spec, overlay, model, target))
    months = model.months if spec.seasonal else ()
    alignment = Alignment(target_values, target_values - unmasked_values, months)
    return replace(series, alignment=alignment)


def _validate_record_lengths(model: Field, target: Field) -> None:
    """Refuse variances of means over different times, such as days and months."""
    if not (model.averaging_range and target.averaging_range):
        return
    (model_least, model_most), (target_least, target_most) = (
        model.averaging_range,
        target.averaging_range,
    )
    if max(model_least, target_least) > _MAX_RECORD_LENGTH_RATIO * min(model_most, target_most):
        raise InputError(
            f"the model's records are {model_most:.3g} days long and the target's "
            f"{target_most:.3g}, so their variances are not comparable. Average both alike."
        )


def _compute_unmasked_means(
    spec: ObservationSpec, overlay: Overlay, model: Field, target: Field
) -> Array:
    """Return the means of `target` that depend on the model's grid, but not on its state."""
    has_fixed_weights = model.level_weights.shape[-1] == 1
    unmasked = model.replace_values(
        [np.broadcast_to(0.0, model.shape) for _ in model.components],
        level_weights=model.level_weights if has_fixed_weights else np.ones((1, 1, 1)),
    )
    means = compute_bin_means(overlay, unmasked, target, "lev" in spec.mean).target
    assert means
    return means.values


def _create_series(
    spec: ObservationSpec, overlay: Overlay, field: Field, values: Array, units: str, areas: Array
) -> Series:
    """Label the (month group, level, bin) `values` and `areas` of `field`."""
    coords: dict[str, list[float]] = {}
    if spec.by != "period":
        coords[spec.by] = [float(number) for number in spec.month_groups]
    if field.levels and "lev" not in spec.mean:
        order = np.argsort(field.levels.values)
        coords["lev"], values, areas = (
            field.levels.values[order].tolist(),
            values[:, order],
            areas[:, order],
        )
    coords |= overlay.coords
    shape = tuple(map(len, coords.values()))
    assert math.prod(shape) == values.size
    has_ground = field.levels is not None and field.levels.kind == "pressure"
    return Series(
        values.reshape(1, *shape),
        coords,
        units,
        None if isinstance(field.grid, VectorGrid) else areas.reshape(shape),
        GROUND_AREA_TOLERANCE if has_ground or spec.pressure else 0,
    )
