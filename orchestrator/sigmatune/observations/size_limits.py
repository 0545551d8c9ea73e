"""Refusing an oversize target from the coordinates of its first file, before any is indexed."""

from pathlib import Path

import numpy as np

from sigmatune._support.atomic_io import NETCDF_LOCK
from sigmatune._support.toml_io import add_error_context
from sigmatune.observations.cf.axes import find_coordinate, find_dimension
from sigmatune.observations.cf.horizontal import read_axis
from sigmatune.observations.comparison import validate_output_count
from sigmatune.observations.grids import Grid, MeshGrid, RectilinearGrid
from sigmatune.observations.history import is_table
from sigmatune.observations.overlay import Overlay
from sigmatune.observations.readers.dataset import Dataset, Variable
from sigmatune.observations.sources import validate_record_size
from sigmatune.observations.specs import ObservationSpec
lazy from sigmatune.observations.readers.netcdf import open_netcdf

_ANY_MESH = MeshGrid(np.zeros(1), np.zeros(1), np.ones(1))
"""The bins on a mesh do not depend on its cells, whose areas take long to compute."""


def validate_file_size(path: Path, spec: ObservationSpec) -> None:
    """Refuse `spec` if a lower bound on its size, from the file at `path`, is past a limit."""
    if is_table(path) or spec.function:
        return
    with NETCDF_LOCK, add_error_context(path), open_netcdf(path) as dataset:
        for variable in filter(None, map(dataset.find_variable, spec.variable_names)):
            validate_record_size(dataset, variable)
            if grid := _read_outline(dataset, variable):
                with add_error_context(spec.label):
                    level_count = _count_levels(dataset, variable, spec)
                    validate_output_count(spec, Overlay(spec, grid), level_count)


def _read_outline(dataset: Dataset, variable: Variable) -> Grid | None:
    """Return a grid with the bins of that of `variable`, or None if it is small or elsewhere."""
    lat, lon = find_coordinate(dataset, variable, "lat"), find_coordinate(dataset, variable, "lon")
    if not (lat and lon and np.prod(lat.shape) > 1 and np.prod(lon.shape) > 1):
        return None
    if set(lat.dimensions) & set(lon.dimensions):
        return _ANY_MESH
    return RectilinearGrid(read_axis(dataset, lat, False), read_axis(dataset, lon, True))


def _count_levels(dataset: Dataset, variable: Variable, spec: ObservationSpec) -> int:
    """Return the number of levels of the result, or 1 if that depends on their values."""
    dimension = find_dimension(dataset, variable, "lev")
    if not dimension or spec.depth or dimension in (spec.select or {}) | (spec.select_index or {}):
        return 1
    return len(set(spec.pressure)) or variable.shape[variable.dimensions.index(dimension)]
