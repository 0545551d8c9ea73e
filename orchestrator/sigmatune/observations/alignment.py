"""Fixing a target's values once the first runs have shown the model's grid and mask."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.grids import CellAxis, compute_band_areas
from sigmatune.observations.interpolation import (
    Coordinates,
    interpolate_values,
    is_matched_by_position,
)
from sigmatune.observations.overlay import intersect_axes, is_coarser
from sigmatune.observations.units import validate_comparable_units
from sigmatune.observations.vectors import Alignment, Series


def align_series(target: Series, runs: Sequence[Series], window_index: int = 0) -> Series:
    """Return `target` on the coarser of the two grids, over the points that the model has.

    The most complete of `runs` defines those points. They belong to the window `window_index`.
    """
    errors = []
    for run in sorted(
        runs, key=lambda run: (-len(run.coords), -(run.area_fraction or 0), -run.size)
    ):
        try:
            return _align_with_run(target, run, window_index)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _align_with_run(target: Series, run: Series, window_index: int) -> Series:
    if run.mismatch:
        raise InputError(run.mismatch)
    validate_comparable_units(run.units, target.units)
    run = run.convert_to(target.units)
    aligned = (
        _adopt_alignment(target, run, window_index)
        if run.alignment
        else _coarsen_target(target, run)
    )
    if not aligned.size:
        raise InputError("the model and the target cover no common point.")
    return aligned


def _adopt_alignment(target: Series, run: Series, window_index: int) -> Series:
    """Return the target's values that the run's reduction computed beside its own."""
    assert run.alignment
    first_window = np.where(run.valid_mask, run.alignment.target_values[:1], np.nan)
    alignment = Alignment(first_window, run.alignment.mask_offsets[:1], run.alignment.months)
    aligned = Series(first_window, run.coords, target.units, run.areas, alignment=alignment)
    own_window = replace(target, values=target.values[window_index : window_index + 1])
    return replace(aligned, values=transfer_samples(target.values, own_window, aligned))


def _coarsen_target(target: Series, run: Series) -> Series:
    """Align with a run that was reduced without the target's field, as an in-process one is."""
    if is_matched_by_position(run.coords, target.coords):
        target = replace(target, coords=run.coords)
    elif list(run.coords) == list(target.coords):
        coords = {
            name: _choose_points(name, run.coords[name], points)
            for name, points in target.coords.items()
        }
        if coords != target.coords:
            target = Series(
                remap_values(target.values, target, coords),
                coords,
                target.units,
                _compute_cell_areas(coords),
            )
    is_covered = np.isfinite(run.interpolate_to(target)).all(axis=0)
    areas = run.areas if run.coords == target.coords and run.areas is not None else target.areas
    return replace(target, values=np.where(is_covered, target.values, np.nan), areas=areas)


def _create_axis(name: str, points: Sequence[float]) -> CellAxis:
    return CellAxis.from_centres(np.array(points), is_longitude=name == "lon")


def _choose_points(name: str, model: list[float], target: list[float]) -> list[float]:
    """Return the coarser of two latitude or longitude axes. Any other axis is the target's."""
    if name not in ("lat", "lon") or len(target) == 1:
        return target
    return model if is_coarser(_create_axis(name, model), _create_axis(name, target)) else target


def _compute_cell_areas(coords: Coordinates) -> Array:
    """Return the fraction of the sphere in each cell of `coords`."""
    areas = np.ones(())
    for name, points in coords.items():
        shares: Array = np.ones(len(points))
        if name in ("lat", "lon"):
            axis = _create_axis(name, points)
            shares = (
                compute_band_areas(axis.lower, axis.upper)
                if name == "lat"
                else (axis.upper - axis.lower) / 360
            )
        areas = np.multiply.outer(areas, shares)
    return areas


def transfer_samples(samples: Array, target: Series, aligned: Series) -> Array:
    """Return `samples` of `target`, such as its years, as samples of the `aligned` target.

    Their departures from the first window of `target` are averaged into the new bins.
    """
    departures = samples - target.values[:1]
    if not np.nan_to_num(departures).any():
        return np.repeat(aligned.values[:1], len(samples), axis=0)
    return aligned.values[:1] + np.nan_to_num(remap_values(departures, target, aligned.coords))


def remap_values(values: Array, source: Series, coords: Coordinates) -> Array:
    """Average (window, ...) `values`, which are labelled like `source`, into the cells `coords`."""
    if source.coords == coords or is_matched_by_position(source.coords, coords):
        return values
    densities = 1.0 if source.areas is None else source.areas / _compute_cell_areas(source.coords)
    weights = np.where(np.isfinite(values), densities, 0)
    sums = np.stack([weights * np.nan_to_num(values), weights])
    kept = [name for name in source.coords if name in coords]
    sums = sums.sum(
        axis=tuple(axis for axis, name in enumerate(source.coords, 2) if name not in kept)
    )
    for axis, name in enumerate(kept, 2):
        matrix = _build_axis_matrix(name, source.coords[name], coords[name])
        sums = np.moveaxis(np.moveaxis(sums, axis, -1) @ matrix, -1, axis)
    sums = np.expand_dims(
        sums, tuple(axis for axis, name in enumerate(coords, 2) if name not in kept)
    )
    with np.errstate(invalid="ignore"):
        return np.broadcast_to(sums[0] / sums[1], (len(values), *map(len, coords.values())))


def _build_axis_matrix(name: str, source: list[float], target: list[float]) -> Array:
    """Return the (source, target) weights along the axis `name`: overlaps, or else linear."""
    if name not in ("lat", "lon"):
        return np.nan_to_num(
            interpolate_values(np.eye(len(source)), {name: source}, {name: target})
        )
    indices, shares = intersect_axes(_create_axis(name, source), _create_axis(name, target))
    matrix = np.zeros((len(source), len(target)))
    np.add.at(matrix, tuple(indices), shares)
    return matrix
