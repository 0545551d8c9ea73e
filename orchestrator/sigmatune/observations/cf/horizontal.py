"""The horizontal grid of a variable, from its coordinates, bounds and cell measures."""

import re
from collections.abc import Mapping

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.cf import cell_areas
from sigmatune.observations.cf.axes import find_coordinate
from sigmatune.observations.grids import (
    COORDINATE_TOLERANCE,
    CellAxis,
    Grid,
    MeshGrid,
    RectilinearGrid,
    VectorGrid,
)
from sigmatune.observations.readers.dataset import Dataset, Variable

_AREA_NAMES = ("area", "area_d", "areaCell", "cell_area", "areacello", "areacella", "area_t")
"""The names of cell areas in files that have no `cell_measures`."""
_AREA_NAMES_BY_LATITUDE = {"TLAT": "TAREA", "ULAT": "UAREA", "lat": "nod_area"}
"""Those of POP and FESOM, which depend on the position of a variable in the cell."""
_RADIAN_NAMES = ("latCell", "lonCell", "latEdge", "lonEdge", "latVertex", "lonVertex")
"""MPAS writes these in radians, often without a unit."""
_MEAN_AXES_PATTERN = re.compile(r"((?:\w+[:,] *)+)mean")
"""The axes in `cell_methods` such as "lat: lon: mean", or NCO's "lat, lon: mean"."""


def read_grid(
    dataset: Dataset, variable: Variable, sizes: Mapping[str, int]
) -> tuple[Grid, tuple[str, ...]]:
    """Return the grid of `variable`, and its dimensions in the order of the grid's cells.

    `sizes` has the dimensions that are not time, level or selected.
    """
    lat, lon = find_coordinate(dataset, variable, "lat"), find_coordinate(dataset, variable, "lon")
    if not lat and (rotated := _compute_rotated_coordinates(dataset, variable)):
        lat, lon = rotated
    if not lat and not lon:
        return _read_vector_grid(dataset, variable, sizes)
    lat_dimensions, lon_dimensions = (
        tuple(
            name for name in (coordinate.dimensions if coordinate else ()) if sizes.get(name, 1) > 1
        )
        for coordinate in (lat, lon)
    )
    dimensions = tuple(dict.fromkeys(lat_dimensions + lon_dimensions))
    _validate_dimensions(variable, sizes, dimensions)
    if lat and lon and not set(lat_dimensions).isdisjoint(lon_dimensions):
        return _read_mesh(dataset, variable, lat, lon, dimensions), dimensions
    if lat and not lon and len(np.unique(lat.read_numbers())) < lat.read_numbers().size:
        latitudes = _read_degrees(lat, _read_along(lat, dimensions))
        areas = _read_stated_areas(dataset, variable, lat, dimensions)
        areas = np.full(latitudes.size, 1 / latitudes.size) if areas is None else areas
        return MeshGrid(latitudes.ravel(), None, areas), dimensions
    grid = RectilinearGrid(read_axis(dataset, lat, False), read_axis(dataset, lon, True))
    return _add_area_factors(
        _drop_averaged_axes(grid, dataset, variable, lon), dataset, variable, lat, dimensions
    ), dimensions


def _validate_dimensions(
    variable: Variable, sizes: Mapping[str, int], horizontal: tuple[str, ...]
) -> None:
    for name, size in sizes.items():
        if size != 1 and name not in horizontal:
            raise InputError(
                f"{variable.name} has the dimension {name}, of size {size}, for which there is no "
                f"latitude, level or time. Set select.{name} or select_index.{name}, or add the "
                "file that has the grid's latitudes and longitudes."
            )


def _read_vector_grid(
    dataset: Dataset, variable: Variable, sizes: Mapping[str, int]
) -> tuple[Grid, tuple[str, ...]]:
    dimensions = tuple(name for name, size in sizes.items() if size > 1)[-1:]
    _validate_dimensions(variable, sizes, dimensions)
    if not dimensions:
        return RectilinearGrid(), ()
    coordinate = dataset.variables.get(dimensions[0])
    labels = np.array(coordinate.read_labels()) if coordinate else None
    if labels is None or labels.dtype.kind not in "fiu":
        labels = np.arange(sizes[dimensions[0]])
    return VectorGrid(labels.astype(float)), dimensions


def _read_along(variable: Variable, dimensions: tuple[str, ...]) -> Array:
    """Return `variable` along those of `dimensions` that it has, at the start of any other."""
    index = tuple(slice(None) if name in dimensions else 0 for name in variable.dimensions)
    kept = [name for name in variable.dimensions if name in dimensions]
    values = np.asarray(variable.read(index), float)
    values = values.transpose([kept.index(name) for name in dimensions if name in kept])
    return np.expand_dims(
        values, tuple(axis for axis, name in enumerate(dimensions) if name not in kept)
    )


def _read_degrees(coordinate: Variable, values: Array) -> Array:
    """Convert `values`, which are in the unit of `coordinate`, to degrees."""
    units = coordinate.get_text("units").lower()
    is_radian = units.startswith("rad") or (not units and coordinate.name in _RADIAN_NAMES)
    return np.degrees(values) if is_radian else values


def _validate_latitudes(name: str, latitudes: Array) -> None:
    if (extreme := np.nanmax(np.abs(latitudes), initial=0)) > 90 + 10 * COORDINATE_TOLERANCE:
        raise InputError(f"the latitude {name} reaches {extreme:g} degrees.")


def read_axis(dataset: Dataset, coordinate: Variable | None, is_longitude: bool) -> CellAxis | None:
    """Return the cells of a one-dimensional latitude or longitude `coordinate`, if there is one."""
    if not coordinate:
        return None
    centres = _read_degrees(coordinate, coordinate.read_numbers()).ravel()
    if not centres.size or not np.isfinite(centres).all():
        raise InputError(f"the coordinate {coordinate.name} has missing values.")
    if not is_longitude:
        _validate_latitudes(coordinate.name, centres)
    bounds = dataset.find_bounds(coordinate)
    if not bounds or bounds.shape[-1] != 2:
        return CellAxis.from_centres(centres, is_longitude)
    edges = _read_degrees(coordinate, bounds.read_numbers()).reshape(-1, 2)
    return CellAxis.from_centres(centres, is_longitude, edges)


def _drop_averaged_axes(
    grid: RectilinearGrid, dataset: Dataset, variable: Variable, lon: Variable | None
) -> RectilinearGrid:
    """Remove the single points that CDO and NCO leave where they have averaged over an axis.

    NCO states the mean in `cell_methods`, and CDO puts it at 0. Any other point is a site.
    """
    if not (lon and grid.lon and len(grid.lon.centres) == 1):
        return grid
    if bounds := dataset.find_bounds(lon):
        return grid if np.ptp(bounds.read_numbers()) < 359 else RectilinearGrid(grid.lat)
    averaged = " ".join(_MEAN_AXES_PATTERN.findall(variable.get_text("cell_methods").lower()))
    latitudes = grid.axes[0].centres.tolist()
    if "lon" in averaged:
        return RectilinearGrid(None if "lat" in averaged and len(latitudes) == 1 else grid.lat)
    if grid.lon.centres[0] != 0 or (len(latitudes) == 1 and latitudes != [0]):
        return grid
    return RectilinearGrid(None if latitudes == [0] else grid.lat)


def _add_area_factors(
    grid: RectilinearGrid,
    dataset: Dataset,
    variable: Variable,
    lat: Variable | None,
    dimensions: tuple[str, ...],
) -> RectilinearGrid:
    """Return `grid` with its cells weighted by the file's areas, or by CAM's Gaussian weights."""
    if not lat or not dimensions:
        return grid
    stated = _read_stated_areas(dataset, variable, lat, dimensions)
    gaussian_weights = dataset.variables.get("gw")
    if stated is None and gaussian_weights and gaussian_weights.dimensions == lat.dimensions:
        lon = grid.axes[1]
        stated = np.outer(gaussian_weights.read_numbers(), lon.upper - lon.lower).ravel()
    if stated is None or not (is_used := (stated > 0) & (grid.areas > 0)).any():
        return grid
    factors = np.divide(stated, grid.areas, out=np.zeros_like(stated), where=is_used)
    factors *= grid.areas[is_used].sum() / stated[is_used].sum()
    return RectilinearGrid(grid.lat, grid.lon, factors)


def _read_stated_areas(
    dataset: Dataset, variable: Variable, lat: Variable, dimensions: tuple[str, ...]
) -> Array | None:
    measure = re.search(r"area:\s*(\S+)", variable.get_text("cell_measures"))
    names = (measure[1] if measure else "", _AREA_NAMES_BY_LATITUDE.get(lat.name, ""), *_AREA_NAMES)
    for name in names:
        area = dataset.find_variable(name)
        if area and set(dimensions) <= set(area.dimensions):
            values = _read_along(area, dimensions).ravel()
            return cell_areas.normalize_areas(values, area.get_text("units"))
    return None


def _read_mesh(
    dataset: Dataset, variable: Variable, lat: Variable, lon: Variable, dimensions: tuple[str, ...]
) -> MeshGrid:
    latitudes, longitudes = np.broadcast_arrays(
        *(
            _read_degrees(coordinate, _read_along(coordinate, dimensions))
            for coordinate in (lat, lon)
        )
    )
    latitudes = cell_areas.mask_placeholders(latitudes, longitudes)
    _validate_latitudes(lat.name, latitudes)
    is_distinct = cell_areas.find_distinct_cells(latitudes, longitudes)
    if not is_distinct.any():
        raise InputError(f"the coordinates {lat.name} and {lon.name} have no valid values.")
    areas = _read_stated_areas(dataset, variable, lat, dimensions)
    if (
        areas is None
        and (polygons := _read_polygon_areas(dataset, lat, lon, dimensions)) is not None
    ):
        areas = cell_areas.repair_polygon_areas(polygons, latitudes, longitudes)
    if areas is None and len(dimensions) > 1:
        areas = cell_areas.compute_curvilinear_areas(latitudes, longitudes)
    if areas is None:
        areas = np.zeros(len(latitudes))
        areas[is_distinct] = cell_areas.compute_voronoi_areas(
            latitudes[is_distinct], longitudes[is_distinct]
        )
    return MeshGrid(
        np.clip(np.nan_to_num(latitudes), -90, 90).ravel(),
        np.nan_to_num(longitudes).ravel(),
        np.where(is_distinct, areas, 0),
    )


def _read_polygon_areas(
    dataset: Dataset, lat: Variable, lon: Variable, dimensions: tuple[str, ...]
) -> Array | None:
    vertices = []
    for coordinate in (lat, lon):
        bounds = dataset.find_bounds(coordinate)
        if not bounds or bounds.shape[-1] < 3:
            return None
        positions = _read_degrees(
            coordinate, _read_along(bounds, (*dimensions, bounds.dimensions[-1]))
        )
        vertices.append(positions.reshape(-1, bounds.shape[-1]))
    areas = cell_areas.compute_polygon_areas(*vertices)
    return areas if areas.any() else None


def _compute_rotated_coordinates(
    dataset: Dataset, variable: Variable
) -> tuple[Variable, Variable] | None:
    """Return the true latitudes and longitudes of a rotated-pole grid that does not store them."""
    mapping = dataset.variables.get(variable.get_text("grid_mapping"))
    axes = {
        coordinate.get_text("standard_name"): coordinate
        for name in variable.dimensions
        if (coordinate := dataset.variables.get(name))
    }
    if not mapping or "grid_north_pole_latitude" not in mapping.attributes:
        return None
    if not axes.keys() >= {"grid_latitude", "grid_longitude"}:
        return None
    pole_lat = np.radians(float(mapping.attributes["grid_north_pole_latitude"]))
    pole_lon = float(mapping.attributes["grid_north_pole_longitude"])
    shift = float(mapping.attributes.get("north_pole_grid_longitude", 0))
    y = np.radians(axes["grid_latitude"].read_numbers())[:, None]
    x = np.radians(axes["grid_longitude"].read_numbers() - shift)
    lat = np.arcsin(np.sin(y) * np.sin(pole_lat) + np.cos(y) * np.cos(x) * np.cos(pole_lat))
    lon = np.arctan2(
        np.cos(y) * np.sin(x),
        np.cos(y) * np.cos(x) * np.sin(pole_lat) - np.sin(y) * np.cos(pole_lat),
    )
    dimensions = axes["grid_latitude"].name, axes["grid_longitude"].name
    return (
        Variable.from_array("lat", dimensions, np.degrees(lat), {}),
        Variable.from_array("lon", dimensions, np.degrees(lon) + pole_lon + 180, {}),
    )
