"""The intersection of a model's grid, a target's grid and the bins of the result.

Each *piece* of the sphere lies in one cell of each grid and in one bin. Averaging both sides over
the same pieces compares them over exactly the same area.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.grids import (
    COORDINATE_TOLERANCE,
    OUTSIDE,
    CellAxis,
    Grid,
    IndexArray,
    MeshGrid,
    RectilinearGrid,
    SphericalGrid,
    VectorGrid,
    compute_band_areas,
    is_global_mean,
    is_same_grid,
)
from sigmatune.observations.specs import ObservationSpec, Region

MESH_RESOLUTION = 10
"""In degrees: the default size of the bins for a grid that has no rows and columns."""

_CHUNK_SIZE = 1_000_000
"""Pieces are generated about this many at a time, which bounds the memory."""
_COARSER_RATIO = 1.001
"""The model's axis must be coarser by this factor, so that equal spacings give the target's."""


@dataclass(frozen=True)
class Pieces:
    model_cells: IndexArray
    target_cells: IndexArray
    bins: IndexArray
    areas: Array
    """Fractions of the sphere."""


_FIRST_CELL = np.zeros(1, np.intp)
_WHOLE_SPHERE = Pieces(_FIRST_CELL, _FIRST_CELL, _FIRST_CELL, np.ones(1))


class Overlay:
    """The bins of an observation, and the pieces that make them up."""

    def __init__(self, spec: ObservationSpec, model: Grid, target: Grid | None = None) -> None:
        """Choose the bins for `spec` on the coarser of the `model` and `target` grids."""
        self.coords: dict[str, list[float]] = {}
        self._pieces: Pieces | None = None
        if isinstance(model, VectorGrid):
            self._set_vector_bins(spec, model, target)
            return
        if is_global_mean(model) and not spec.region and (not target or is_global_mean(target)):
            self._pieces = _WHOLE_SPHERE
            return
        if isinstance(target, VectorGrid):
            raise InputError(
                f"the target is a list of {len(target.labels)} values without latitudes, "
                "and the model is on a grid."
            )
        self._grids = _widen_points(model, target or RectilinearGrid())
        compared = self._grids if target else self._grids[:1]
        self._bins = [_choose_bins(spec, name, compared) for name in ("lat", "lon")]
        for name, bins in zip(("lat", "lon"), self._bins, strict=True):
            if name not in spec.mean and _has_axis(model, name):
                self.coords[name] = bins.centres.tolist()
        self._region = [_get_region_axis(spec, name) for name in ("lat", "lon")]

    @property
    def bin_count(self) -> int:
        return math.prod(map(len, self.coords.values()))

    def iterate_pieces(self) -> Iterator[Pieces]:
        """Yield all the pieces, in chunks. A single chunk is kept for later calls."""
        if not self._pieces:
            model, target = self._grids
            if isinstance(model, RectilinearGrid) and isinstance(target, RectilinearGrid):
                yield from self._iterate_rectilinear_pieces(model, target)
                return
            self._pieces = self._compute_mesh_pieces(model, target)
        yield self._pieces

    def _set_vector_bins(
        self, spec: ObservationSpec, model: VectorGrid, target: Grid | None
    ) -> None:
        if target or spec.region or spec.resolution or {"lat", "lon"} & set(spec.mean):
            raise InputError(
                "it has no latitude, so it cannot be averaged or compared in space. Add the file "
                "that has the grid's latitudes and longitudes."
            )
        order = np.argsort(model.labels)
        self.coords["k"] = model.labels[order].tolist()
        bins = np.arange(len(order))
        self._pieces = Pieces(order, np.zeros_like(order), bins, np.ones(len(order)))

    def _iterate_rectilinear_pieces(
        self, model: RectilinearGrid, target: RectilinearGrid
    ) -> Iterator[Pieces]:
        (row_indices, row_areas), (column_indices, column_areas) = (
            intersect_axes(*axes)
            for axes in zip(model.axes, target.axes, self._bins, self._region, strict=True)
        )
        column_counts = model.shape[1], target.shape[1], len(self._bins[1].centres)
        step = max(1, _CHUNK_SIZE // max(1, len(column_areas)))
        for start in range(0, len(row_areas), step):
            rows = slice(start, start + step)
            model_cells, target_cells, bins = (
                (row_indices[index, rows, None] * count + column_indices[index]).ravel()
                for index, count in enumerate(column_counts)
            )
            areas = np.outer(row_areas[rows], column_areas).ravel()
            if model.area_factors is not None:
                areas *= model.area_factors[model_cells]
            elif target.area_factors is not None:
                areas *= target.area_factors[target_cells]
            pieces = Pieces(model_cells, target_cells, bins, areas)
            if step >= len(row_areas):
                self._pieces = pieces
            yield pieces

    def _compute_mesh_pieces(self, model: SphericalGrid, target: SphericalGrid) -> Pieces:
        """Return the cells of the finer grid, each assigned by its centre."""
        fine = min(model, target, key=_get_typical_area)
        coarse = target if fine is model else model
        lat, lon = fine.centres
        fine_cells = np.arange(len(lat))
        coarse_cells = fine_cells if is_same_grid(fine, coarse) else coarse.locate_points(lat, lon)
        bins = RectilinearGrid(self._bins[0], self._bins[1]).locate_points(lat, lon)
        is_used = (coarse_cells != OUTSIDE) & (bins != OUTSIDE) & (fine.areas > 0)
        is_used &= (
            RectilinearGrid(self._region[0], self._region[1]).locate_points(lat, lon) != OUTSIDE
        )
        cells = (fine_cells, coarse_cells) if fine is model else (coarse_cells, fine_cells)
        return Pieces(cells[0][is_used], cells[1][is_used], bins[is_used], fine.areas[is_used])


def intersect_axes(*axes: CellAxis) -> tuple[IndexArray, Array]:
    """Return the (axis, segment) cell indices of the segments that are in all `axes`.

    Also return each segment's share of the sphere's latitudes, by area, or of its longitudes.
    """
    edges = np.concatenate([edge for axis in axes for edge in (axis.lower, axis.upper)])
    edges = np.unique(np.append(edges % 360, [0, 360]) if axes[0].is_longitude else edges)
    lower, upper = edges[:-1], edges[1:]
    indices = np.array([axis.locate_points((lower + upper) / 2) for axis in axes])
    is_used = (indices != OUTSIDE).all(axis=0) & (upper - lower > COORDINATE_TOLERANCE)
    shares = (upper - lower) / 360 if axes[0].is_longitude else compute_band_areas(lower, upper)
    return indices[:, is_used], shares[is_used]


def is_coarser(model: CellAxis, target: CellAxis) -> bool:
    """Return whether the `model` axis is coarser than the `target` axis."""
    return model.spacing > _COARSER_RATIO * target.spacing


def _has_axis(grid: SphericalGrid, name: str) -> bool:
    return (grid.lat if name == "lat" else grid.lon) is not None


def _get_typical_area(grid: SphericalGrid) -> float:
    """Return the median area of a cell. A zonal or global mean is coarser than any mesh."""
    if isinstance(grid, RectilinearGrid) and not (grid.lat and grid.lon):
        return math.inf
    return float(np.median(grid.areas[grid.areas > 0]))


def _widen_points(
    model: SphericalGrid, target: SphericalGrid
) -> tuple[SphericalGrid, SphericalGrid]:
    """Give a single point the other grid's spacing, so that overlaps interpolate linearly."""
    if isinstance(model, MeshGrid) or isinstance(target, MeshGrid):
        return model, target

    def widen_axis(axis: CellAxis | None, other: CellAxis | None) -> CellAxis | None:
        if not (axis and axis.is_point and other):
            return axis
        return replace(
            axis, lower=axis.centres - other.spacing / 2, upper=axis.centres + other.spacing / 2
        )

    def widen_grid(grid: RectilinearGrid, other: RectilinearGrid) -> RectilinearGrid:
        return replace(
            grid, lat=widen_axis(grid.lat, other.lat), lon=widen_axis(grid.lon, other.lon)
        )

    return widen_grid(model, target), widen_grid(target, model)


def _get_region_axis(spec: ObservationSpec, name: str, bin_size: float = 360) -> CellAxis:
    """Divide the region along the axis `name` into bins of about `bin_size` degrees."""
    region = spec.region or Region()
    start, end = sorted(region.lat) if name == "lat" else region.lon
    span = end - start if name == "lat" else (end - start) % 360 or 360
    edges = np.linspace(start, start + span, max(1, round(span / bin_size)) + 1)
    return CellAxis.from_edges(edges, is_longitude=name == "lon")


def _choose_bins(spec: ObservationSpec, name: str, grids: tuple[SphericalGrid, ...]) -> CellAxis:
    """Return the bins along the axis `name`. `grids` are the model's and perhaps the target's."""
    has_axis = [_has_axis(grid, name) for grid in grids]
    if name in spec.mean or not any(has_axis):
        return _get_region_axis(spec, name)
    if not all(has_axis):
        sides = ("model", "target") if has_axis[0] else ("target", "model")
        raise InputError(
            f"the {sides[0]} varies along {name} and the {sides[1]} does not. Add {name!r} to mean."
        )
    if spec.resolution:
        return _get_region_axis(spec, name, spec.resolution)
    axes = [
        _get_region_axis(spec, name, MESH_RESOLUTION)
        if isinstance(grid, MeshGrid)
        else grid.axes[name == "lon"]
        for grid in grids
    ]
    return _select_cells(
        axes[0] if is_coarser(axes[0], axes[-1]) else axes[-1], _get_region_axis(spec, name)
    )


def _select_cells(axis: CellAxis, region: CellAxis) -> CellAxis:
    """Return the cells of `axis` whose centres are in `region`, in increasing order."""
    start = region.lower[0]
    centres = (axis.centres - start) % 360 + start if axis.is_longitude else axis.centres
    cells = np.flatnonzero(
        (centres >= start) & (centres <= region.upper[0]) & (axis.upper > axis.lower)
    )
    if not cells.size:
        raise InputError("the region contains none of its points.")
    cells = cells[np.argsort(centres[cells])]
    return CellAxis(centres[cells], axis.lower[cells], axis.upper[cells], axis.is_longitude)
