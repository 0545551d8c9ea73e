"""A member's own copy of the NetCDF parameter file of CLM or ELM."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import netCDF4
import numpy as np

from sigmatune.model import NETCDF_LOCK, InputError, add_error_context, resolve_name
from sigmatune_models.cesm.parameters import Target

_PLANT_TYPE_DIMENSION, _PLANT_TYPE_NAMES = "pft", "pftname"
type _Index = tuple[slice, ...]


def validate_parameter_file(file: Path, targets: Iterable[Target]) -> None:
    """Raise InputError unless `file` has the variable and plant types of each of `targets`."""
    if not file.is_file():
        raise InputError(f"the case's paramfile, {file}, does not exist.")
    with add_error_context(file), NETCDF_LOCK, netCDF4.Dataset(file) as dataset:
        for target in targets:
            _resolve_target(dataset, target)


def write_parameter_file(source: Path, copy: Path, values: Mapping[Target, float]) -> None:
    """Copy `source` to `copy` and apply `values`: first whole variables, and factors last."""
    shutil.copyfile(source, copy)
    with NETCDF_LOCK, netCDF4.Dataset(copy, "a") as dataset:
        for target in sorted(values, key=lambda each: (each.is_factor, "(" in each.variable)):
            name, index = _resolve_target(dataset, target)
            variable = dataset[name]
            contents = np.ma.array(variable[...], dtype=float)
            contents[index] = values[target] * (contents[index] if target.is_factor else 1)
            if np.issubdtype(variable.dtype, np.integer) and np.ma.any(contents % 1):
                raise InputError(f'paramfile.{name} is an integer: use type = "integer".')
            variable[...] = contents


def _resolve_target(dataset: netCDF4.Dataset, target: Target) -> tuple[str, _Index]:
    """Return the variable name and index of NAME, NAME(TYPE) or NAME(FIRST:LAST).

    Plant types are names, or numbers that start at 0 (bare ground) as in CLM.
    """
    name, _, selection = target.variable.removesuffix(")").partition("(")
    name = resolve_name(name, dataset.variables, "variable")
    if not selection:
        return name, ()
    dimensions = dataset[name].dimensions
    if _PLANT_TYPE_DIMENSION not in dimensions:
        raise InputError(f"{name} does not depend on the plant type, so omit ({selection}).")
    if selection[0].isdecimal() and selection.replace(":", "").isdecimal():
        first, last = int(selection.partition(":")[0]), int(selection.rpartition(":")[2])
    else:
        plant_types = [
            str(text).strip() for text in netCDF4.chartostring(dataset[_PLANT_TYPE_NAMES][:])
        ]
        first = last = plant_types.index(resolve_name(selection, plant_types, "plant type"))
    count = dataset.dimensions[_PLANT_TYPE_DIMENSION].size
    if not first <= last < count:
        raise InputError(f"{target.variable}: the plant types are numbered 0 to {count - 1}.")
    return name, tuple(
        slice(first, last + 1) if dimension == _PLANT_TYPE_DIMENSION else slice(None)
        for dimension in dimensions
    )
