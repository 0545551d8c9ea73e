"""Horizontal grids: where their cells are, and which cell contains a point."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from sigmatune._support.types import Array

type IndexArray = np.typing.NDArray[np.intp]

OUTSIDE = -1
"""The index of a point that is in no cell."""
COORDINATE_TOLERANCE = 1e-4
"""In degrees: a few times the round-off of a single-precision longitude."""

_GAP_RATIO = 1.75
"""A spacing this many times its neighbours' is a hole in the axis. One missing point gives 2."""
_POLE_GAP_RATIO = 0.4
"""A cell that ends within this share of its width from a pole, as Gaussian ones do, reaches it."""
_CELL_RADIUS_RATIO = 0.75
"""The corners of a square cell are 0.71 of the spacing from its centre."""
_NEIGHBOUR_COUNT = 4


@dataclass(frozen=True)
class CellAxis:
    """The cells along latitude or longitude, in degrees. A repeated cell has zero width."""

    centres: Array
    lower: Array
    upper: Array
    is_longitude: bool
    is_point: bool = False
    """Whether it is one position without bounds, so that its width is arbitrary."""

    @classmethod
    def from_edges(cls, edges: Array, is_longitude: bool) -> CellAxis:
        """Create contiguous cells between increasing `edges`."""
        return cls((edges[:-1] + edges[1:]) / 2, edges[:-1], edges[1:], is_longitude)

    @classmethod
    def from_centres(
        cls, centres: Array, is_longitude: bool, bounds: Array | None = None
    ) -> CellAxis:
        """Create cells around unsorted `centres`, with (cell, 2) `bounds` if they are valid."""
        positions = centres % 360 if is_longitude else centres
        order = np.argsort(positions, kind="stable")
        is_repeat = np.diff(positions[order], prepend=-np.inf) < COORDINATE_TOLERANCE
        if is_longitude and positions.max() - positions.min() > 360 - COORDINATE_TOLERANCE:
            is_repeat[-1] = True
        unique = order[~is_repeat]
        extents = np.zeros((len(centres), 2))
        stated = (
            None if bounds is None else _get_extents(centres[unique], bounds[unique], is_longitude)
        )
        extents[unique] = (
            _infer_extents(positions[unique], is_longitude) if stated is None else stated
        )
        edges = centres[:, None] + extents * [-1, 1]
        lower, upper = (edges if is_longitude else np.clip(edges, -90, 90)).T
        return cls(centres, lower, upper, is_longitude, len(unique) == 1 and stated is None)

    @property
    def spacing(self) -> float:
        """The median width of the cells."""
        widths = self.upper - self.lower
        return float(np.median(widths[widths > 0]))

    def locate_points(self, points: Array) -> IndexArray:
        """Return the index of the cell that contains each of `points`, or `OUTSIDE`."""
        cells = np.flatnonzero(self.upper > self.lower)
        start = self.lower[cells].min()
        lower, offsets = self.lower[cells] - start, points - start
        if self.is_longitude:
            lower, offsets = lower % 360, offsets % 360
        order = np.argsort(lower)
        previous = order[np.searchsorted(lower[order], offsets, side="right") - 1]
        widths = (self.upper - self.lower)[cells[previous]]
        is_inside = (offsets >= 0) & (offsets - lower[previous] <= widths)
        return np.where(is_inside, cells[previous], OUTSIDE)


WHOLE_LATITUDE = CellAxis.from_edges(np.array([-90.0, 90]), is_longitude=False)
WHOLE_LONGITUDE = CellAxis.from_edges(np.array([0.0, 360]), is_longitude=True)


def _get_extents(centres: Array, bounds: Array, is_longitude: bool) -> Array | None:
    """Return each centre's distances to its `bounds`, or None if they do not enclose it."""
    offsets = bounds - centres[:, None]
    if is_longitude:
        offsets = np.where(np.abs(offsets) > 180, (offsets + 180) % 360 - 180, offsets)
    extents = np.sort(offsets) * [-1, 1]
    is_valid = (extents > -COORDINATE_TOLERANCE).all() and (extents.sum(axis=1) > 0).all()
    return extents if is_valid else None


def _infer_extents(positions: Array, is_longitude: bool) -> Array:
    """Return the distances from increasing `positions` to edges halfway between them."""
    if len(positions) == 1:
        return np.full((1, 2), 0.5)
    closing = positions[0] + 360 - positions[-1] if is_longitude else np.nan
    after = np.append(np.diff(positions), closing)
    is_hole = after > _GAP_RATIO * np.fmax(np.roll(after, 1), np.roll(after, -1))
    after[is_hole] = np.nan
    spacings = np.column_stack([np.roll(after, 1), after])
    spacings = np.where(np.isnan(spacings), spacings[:, ::-1], spacings)
    extents = np.nan_to_num(spacings, nan=np.nanmin(after)) / 2
    if not is_longitude:
        for index, pole in ((0, -90), (-1, 90)):
            distance = abs(pole - positions[index])
            if distance - extents[index, index] < _POLE_GAP_RATIO * extents[index].sum():
                extents[index, index] = distance
    return extents


def compute_band_areas(lower: Array, upper: Array) -> Array:
    """Return the fraction of the sphere between each pair of latitudes."""
    return (np.sin(np.radians(upper)) - np.sin(np.radians(lower))) / 2


def to_unit_vectors(lat: Array, lon: Array) -> Array:
    """Return the Cartesian positions on the unit sphere, along a new last axis."""
    lat, lon = np.radians(lat), np.radians(lon)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


@dataclass(frozen=True)
class RectilinearGrid:
    """Cells in (lat, lon) order. An absent axis is one over which the data are a mean already."""

    lat: CellAxis | None = None
    lon: CellAxis | None = None
    area_factors: Array | None = None
    """For each cell, the area that its file states divided by that between its edges."""

    @property
    def axes(self) -> tuple[CellAxis, CellAxis]:
        return self.lat or WHOLE_LATITUDE, self.lon or WHOLE_LONGITUDE

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.axes[0].centres), len(self.axes[1].centres)

    @cached_property
    def areas(self) -> Array:
        """The fraction of the sphere in each cell."""
        lat, lon = self.axes
        areas = np.outer(compute_band_areas(lat.lower, lat.upper), (lon.upper - lon.lower) / 360)
        return areas.ravel() * (1 if self.area_factors is None else self.area_factors)

    @property
    def centres(self) -> tuple[Array, Array]:
        lat, lon = np.meshgrid(*(axis.centres for axis in self.axes), indexing="ij")
        return lat.ravel(), lon.ravel()

    def locate_points(self, lat: Array, lon: Array) -> IndexArray:
        """Return the index of the cell that contains each point, or `OUTSIDE`."""
        rows, columns = self.axes[0].locate_points(lat), self.axes[1].locate_points(lon)
        is_outside = (rows == OUTSIDE) | (columns == OUTSIDE)
        return np.where(is_outside, OUTSIDE, rows * self.shape[1] + columns)


@dataclass(frozen=True)
class MeshGrid:
    """A curvilinear, cubed-sphere or unstructured grid, as a list of cells."""

    lat: Array
    lon: Array | None
    areas: Array
    """The fraction of the sphere in each cell. It is zero for a halo's copy of a cell."""

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.lat)

    @property
    def centres(self) -> tuple[Array, Array]:
        return self.lat, np.zeros_like(self.lat) if self.lon is None else self.lon

    def locate_points(self, lat: Array, lon: Array) -> IndexArray:
        """Return the index of the nearest cell to each point, or `OUTSIDE` beyond that cell."""
        cells = np.flatnonzero(self.areas)
        tree, radii = self._search_tree
        distances, nearest = tree.query(to_unit_vectors(lat, lon), distance_upper_bound=radii.max())
        nearest = np.minimum(nearest, len(cells) - 1)
        return np.where(distances <= radii[nearest], cells[nearest], OUTSIDE)

    @cached_property
    def _search_tree(self) -> tuple[Any, Array]:
        """The tree of the cells that have an area, and the distance that each one reaches."""
        cells = np.flatnonzero(self.areas)
        tree = KDTree(to_unit_vectors(*self.centres)[cells])
        spacings = np.sqrt(4 * np.pi * self.areas[cells])
        if len(cells) > _NEIGHBOUR_COUNT:
            spacings = np.maximum(spacings, tree.query(tree.data, [_NEIGHBOUR_COUNT + 1])[0][:, 0])
        return tree, _CELL_RADIUS_RATIO * spacings


@dataclass(frozen=True)
class VectorGrid:
    """The components of a vector that has no position on the sphere."""

    labels: Array

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.labels)


type SphericalGrid = RectilinearGrid | MeshGrid
type Grid = SphericalGrid | VectorGrid


def is_global_mean(grid: Grid) -> bool:
    """Return whether `grid` is one value with neither a latitude nor a longitude."""
    return isinstance(grid, RectilinearGrid) and not (grid.lat or grid.lon)


def is_same_grid(first: Grid, second: Grid) -> bool:
    """Return whether two grids have the same cells in the same order."""
    if first is second or first.shape != second.shape:
        return first is second
    if isinstance(first, VectorGrid) or isinstance(second, VectorGrid):
        return True
    (first_lat, first_lon), (second_lat, second_lon) = first.centres, second.centres
    offsets = np.abs([first_lat - second_lat, (first_lon - second_lon + 180) % 360 - 180])
    return bool((offsets < 10 * COORDINATE_TOLERANCE).all())
