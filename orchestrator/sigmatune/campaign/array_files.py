"""Named arrays in checksummed NetCDF files, without xarray, whose import would slow the driver."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
from numpy.typing import NDArray

from sigmatune._support.atomic_io import NETCDF_LOCK, read_with_checksum, write_with_checksum
from sigmatune._support.errors import InputError

type Arrays = dict[str, NDArray[Any]]


def write_arrays(path: Path, variables: Mapping[str, tuple[Sequence[str], Any]]) -> None:
    """Write `variables`, which maps each name to its dimension names and values, atomically."""
    with NETCDF_LOCK:
        dataset = netCDF4.Dataset(path.name, "w", memory=0)
        for name, (dimensions, values) in variables.items():
            _write_variable(dataset, name, dimensions, np.asarray(values))
        content = dataset.close()
    path.parent.mkdir(exist_ok=True)
    write_with_checksum(path, content)


def read_arrays(path: Path, is_selected: Callable[[str], bool] = lambda _: True) -> Arrays:
    """Return the variables in the file `path` whose names satisfy `is_selected`."""
    try:
        content = read_with_checksum(path)
        with NETCDF_LOCK, netCDF4.Dataset(path.name, memory=content) as dataset:
            dataset.set_auto_mask(False)
            return {
                name: _read_variable(variable)
                for name, variable in dataset.variables.items()
                if is_selected(name)
            }
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is corrupt or missing: {error}.") from None


def _write_variable(
    dataset: netCDF4.Dataset, name: str, dimensions: Sequence[str], values: NDArray[Any]
) -> None:
    """Add `values` to `dataset`. Arrays of text are stored as indices into their categories."""
    for dimension, size in zip(dimensions, values.shape, strict=True):
        if dimension not in dataset.dimensions:
            dataset.createDimension(dimension, size)
    attributes = {}
    if values.dtype == bool:
        values, attributes = values.astype("i1"), {"dtype": "bool"}  # xarray's convention
    elif values.dtype.kind in "UO" and values.ndim:
        categories, indices = np.unique(values, return_inverse=True)
        values, attributes = indices.astype("i4"), {"categories": json.dumps(categories.tolist())}
    variable = dataset.createVariable(name, values.dtype, dimensions)
    variable.setncatts(attributes)
    variable[...] = values


def _read_variable(variable: netCDF4.Variable[Any]) -> NDArray[Any]:
    """Return the values of `variable`, undoing the encodings of `_write_variable`."""
    values, attributes = np.asarray(variable[...]), variable.__dict__
    if "categories" in attributes:
        return np.array(json.loads(attributes["categories"]), dtype=object)[values]
    return values.astype(bool) if attributes.get("dtype") == "bool" else values
