"""Linear interpolation of reduced values between two sets of labelled axes."""

from collections.abc import Mapping

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
lazy from sigmatune.observations.grids import OUTSIDE, CellAxis
lazy from sigmatune.observations.levels import infer_level_bounds

type Coordinates = Mapping[str, list[float]]

VECTOR_AXIS = "k"

_MEAN_AXES = ("lat", "lon", "lev")


def interpolate_values(values: Array, source: Coordinates, target: Coordinates) -> Array:
    """Interpolate (window, ...) `values` from the `source` coordinates to the `target` ones.

    A point in the outer half of the last cell takes that cell's value, and one beyond it is NaN.
    """
    if source == target and list(source) == list(target):
        return values
    if is_matched_by_position(source, target):
        return values
    if list(source) != list(target):
        model_axes, target_axes = (_describe_axes(coords) for coords in (source, target))
        message = f"the model gives it along {model_axes}, but the target along {target_axes}."
        if unshared := [name for name in _MEAN_AXES if (name in source) != (name in target)]:
            message += f" Add {' and '.join(map(repr, unshared))} to mean."
        raise InputError(message)
    for axis, (name, points) in enumerate(source.items(), 1):
        if points != target[name]:
            values = _interpolate_axis(
                np.moveaxis(values, axis, -1), name, np.array(points), np.array(target[name])
            )
            values = np.moveaxis(values, -1, axis)
    return values


def is_matched_by_position(source: Coordinates, target: Coordinates) -> bool:
    """Return whether one side is an unlabelled vector, and the other has as many values."""
    if len(source) != 1 or len(target) != 1:
        return False
    (first,), (second,) = source.values(), target.values()
    unlabelled = list(range(len(first)))
    return len(first) == len(second) and unlabelled in (
        source.get(VECTOR_AXIS),
        target.get(VECTOR_AXIS),
    )


def _describe_axes(coords: Coordinates) -> str:
    return (
        ", ".join(f"{name} ({len(points)} values)" for name, points in coords.items()) or "no axis"
    )


def _interpolate_axis(rows: Array, name: str, points: Array, new_points: Array) -> Array:
    """Interpolate along the last axis of `rows`, which is the axis `name`."""
    if (
        name in ("month", "season", VECTOR_AXIS)
        and (missing := np.setdiff1d(new_points, points)).size
    ):
        raise InputError(
            f"the model has {len(points)} values along {name}, and none at {missing[0]:g}."
        )
    if name in ("lat", "lon"):
        cells = CellAxis.from_centres(points, name == "lon")
        is_inside = cells.locate_points(new_points) != OUTSIDE
    else:
        bounds = infer_level_bounds(points)
        is_inside = (new_points >= bounds.min()) & (new_points <= bounds.max())
    if name == "lon":
        is_cyclic = np.isclose((cells.upper - cells.lower).sum(), 360)
        start = points[0] if is_cyclic else cells.lower[0]
        new_points = (new_points - start) % 360 + start
        if is_cyclic:
            rows, points = (
                np.concatenate([rows, rows[..., :1]], -1),
                np.append(points, points[0] + 360),
            )
    positions = np.interp(new_points, points, np.arange(len(points)))
    below, above = np.floor(positions).astype(int), np.ceil(positions).astype(int)
    interpolated = rows[..., below] + (positions - below) * (rows[..., above] - rows[..., below])
    return np.where(is_inside, interpolated, np.nan)
