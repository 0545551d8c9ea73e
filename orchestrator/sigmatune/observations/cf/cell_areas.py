"""The areas of cells, as fractions of the sphere: stated by a file, or computed from positions."""

import numpy as np
lazy from scipy.spatial import KDTree, SphericalVoronoi

from sigmatune._support.types import Array
from sigmatune.observations.grids import COORDINATE_TOLERANCE, to_unit_vectors
from sigmatune.observations.units import convert_values, has_dimension

EARTH_RADIUS = 6.371e6
"""In metres."""

_SPHERE_STERADIANS = 4 * np.pi
_HALO_ALLOWANCE = 1.1
"""Stated areas exceed the sphere by up to this factor when they include halo cells."""
_CHUNK_SIZE = 100_000
"""Polygons are processed this many at a time, which bounds the memory."""
_NEIGHBOUR_COUNT = 8
"""An inner Voronoi cell is smaller than the square of the distance to this many neighbours."""
_MIN_VORONOI_COUNT = 12
_SUSPECT_AREA_RATIO = 5
"""Polygons are checked only if one is this many times the median, as that takes time."""
_MAX_AREA_ERROR = 2
_MAX_HALO_COPY_COUNT = 4


def normalize_areas(areas: Array, units: str) -> Array:
    """Return stated `areas` as fractions of the sphere, with zero where one is missing."""
    areas = np.nan_to_num(areas)
    if areas.sum() <= _HALO_ALLOWANCE * _SPHERE_STERADIANS:  # MPAS labels these m^2.
        return areas / _SPHERE_STERADIANS
    if has_dimension(units, "m2"):
        fractions = convert_values(areas, units, "m2") / (_SPHERE_STERADIANS * EARTH_RADIUS**2)
        if fractions.sum() <= _HALO_ALLOWANCE:
            return fractions
    return areas / areas.sum()


def compute_polygon_areas(vertex_lat: Array, vertex_lon: Array) -> Array:
    """Return the areas of convex cells from (cell, vertex) positions. Unused vertices are NaN."""
    areas = []
    for start in range(0, len(vertex_lat), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        vertices = to_unit_vectors(vertex_lat[chunk], vertex_lon[chunk])
        a, b, c = vertices[:, :1], vertices[:, 1:-1], vertices[:, 2:]
        # Van Oosterom and Strackee's solid angle, for a fan of triangles.
        triple_product = np.abs(np.vecdot(a, np.cross(b, c)))
        denominator = 1 + np.vecdot(a, b) + np.vecdot(b, c) + np.vecdot(c, a)
        areas.append(np.nansum(2 * np.arctan2(triple_product, denominator), axis=1))
    return np.concatenate(areas) / _SPHERE_STERADIANS


def compute_curvilinear_areas(lat: Array, lon: Array) -> Array:
    """Return the areas of a logically rectangular grid, from the spacing of its last two axes."""
    positions = to_unit_vectors(lat, lon)
    row_steps, column_steps = (_compute_steps(positions, axis) for axis in (-3, -2))
    areas = np.linalg.norm(np.cross(row_steps, column_steps), axis=-1)
    return np.nan_to_num(areas).ravel() / _SPHERE_STERADIANS


def _compute_steps(positions: Array, axis: int) -> Array:
    """Return centred differences along `axis`, or one-sided ones beside a missing position."""
    before = np.diff(positions, axis=axis, prepend=np.nan)
    after = np.diff(positions, axis=axis, append=np.nan)
    return np.where(
        np.isnan(before), after, np.where(np.isnan(after), before, (before + after) / 2)
    )


def repair_polygon_areas(areas: Array, lat: Array, lon: Array) -> Array:
    """Replace the `areas` that a misplaced vertex inflates by those from the cells' spacing.

    If they exceed the sphere, others may be too small, and all are replaced.
    """
    if lat.ndim < 2 or areas.max() < _SUSPECT_AREA_RATIO * np.median(areas[areas > 0]):
        return areas
    estimates = compute_curvilinear_areas(lat, lon)
    if areas.sum() > _HALO_ALLOWANCE:
        return estimates
    return np.where(areas > _MAX_AREA_ERROR * estimates, estimates, areas)


def mask_placeholders(lat: Array, lon: Array) -> Array:
    """Return `lat` with NaN for cells without a position, such as NEMO's unallocated land."""
    is_placeholder = (lat == lon) & np.isin(lat, (0, -1))
    is_placeholder &= np.count_nonzero(is_placeholder) > _MAX_HALO_COPY_COUNT
    return np.where(is_placeholder | (np.abs(lat) > 360), np.nan, lat)


def compute_voronoi_areas(lat: Array, lon: Array) -> Array:
    """Return the areas nearest to distinct points. Those at a mesh's edge get their neighbours'."""
    equal_areas = np.full(len(lat), 1 / len(lat))
    if len(lat) < _MIN_VORONOI_COUNT:
        return equal_areas
    positions = to_unit_vectors(lat, lon)
    try:
        areas = SphericalVoronoi(positions).calculate_areas()
    except ValueError, RuntimeError:  # The points lie in one plane.
        return equal_areas
    distances, neighbours = KDTree(positions).query(positions, _NEIGHBOUR_COUNT + 1)
    is_inner = areas <= distances[:, -1] ** 2
    inner_counts = is_inner[neighbours].sum(axis=1)
    neighbour_areas = (areas * is_inner)[neighbours].sum(axis=1) / np.maximum(inner_counts, 1)
    edge_areas = np.where(inner_counts, neighbour_areas, np.minimum(areas, distances[:, -1] ** 2))
    return np.where(is_inner, areas, edge_areas) / _SPHERE_STERADIANS


def find_distinct_cells(lat: Array, lon: Array) -> np.ndarray:
    """Return a flat mask of one cell at each position. Of a halo and its source, keep the inner."""
    rows, columns = (np.rint(x.ravel() / COORDINATE_TOLERANCE) for x in (lat, lon % 360))
    full_turn = round(360 / COORDINATE_TOLERANCE)
    keys = rows * full_turn + columns % full_turn
    margins = np.zeros(lat.shape, np.int32)
    for indices in np.ix_(*map(np.arange, lat.shape)):
        margins += np.minimum(indices, indices.size - 1 - indices)
    order = np.argsort(-margins.ravel(), kind="stable")
    is_distinct = np.zeros(lat.size, bool)
    is_distinct[order[np.unique(keys[order], return_index=True)[1]]] = True
    return is_distinct & np.isfinite(keys)
