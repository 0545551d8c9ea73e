"""A time statistic on its native grid and levels, and the file in which a target's is stored."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from sigmatune._support.atomic_io import write_atomically
from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.expressions import parse_expression
from sigmatune.observations.grids import (
    CellAxis,
    Grid,
    MeshGrid,
    RectilinearGrid,
    VectorGrid,
    is_global_mean,
)
from sigmatune.observations.levels import Levels
from sigmatune.observations.quantities import Quantity

_FORMAT_VERSION = 1
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class Field:
    formula: str
    components: Sequence[Quantity]
    """The statistic of each component of `formula`, as (month group, level, cell)."""
    grid: Grid
    levels: Levels | None
    level_weights: Array
    """Broadcasts to (month group, level, cell): the weights of a mean over levels."""
    cell_weights: Array | None = None
    """From 0 to 1, by `surface` and `mask`. None if the files do not provide them."""
    months: Sequence[int] = ()
    """The months of the year that it averages. Empty if they are unknown."""
    result_units: str = ""
    """Overrides the unit of a formula with `mean(...)`."""
    averaging_range: Sequence[float] = ()
    """For a variance, the least and the most days over which each record may be a mean."""

    @cached_property
    def valid_mask(self) -> np.ndarray:
        return reduce(
            np.logical_and, (np.isfinite(component.values) for component in self.components)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.components[0].values.shape

    @property
    def is_scalar(self) -> bool:
        """Whether it has neither a grid nor levels, so that no spatial reduction changes it."""
        return is_global_mean(self.grid) and not self.levels

    def replace_values(self, arrays: Sequence[Array], **changes: Any) -> Field:
        """Return a copy whose components have the values `arrays`, with other `changes`."""
        pairs = zip(arrays, self.components, strict=True)
        return replace(
            self, components=[Quantity(array, old.units) for array, old in pairs], **changes
        )

    def apply_mask(self, is_valid: np.ndarray) -> Field:
        """Return a copy that is missing wherever `is_valid` is false."""
        return self.replace_values([np.where(is_valid, c.values, np.nan) for c in self.components])

    def combine_means(self, means: Sequence[Array]) -> Quantity:
        """Return the value of the formula, given the spatial `means` of the components."""
        components = self.replace_values(means).components
        result = parse_expression(self.formula).combine_means(components)
        values = np.where(np.isinf(result.values), np.nan, result.values)
        return Quantity(values, self.result_units or result.units)


def write_field(field: Field, directory: Path) -> Path:
    """Store a target's `field` in `directory`, under a name that is a digest of its content."""
    header = {
        "version": _FORMAT_VERSION,
        "formula": field.formula,
        "units": [component.units for component in field.components],
        "result_units": field.result_units,
        "level_kind": field.levels and field.levels.kind,
        "months": list(field.months),
    }
    if field.averaging_range:
        header["averaging_range"] = list(field.averaging_range)
    arrays: dict[str, Any] = _serialize_grid(field.grid) | {
        "header": np.array(json.dumps(header)),
        "values": np.array([component.values for component in field.components]),
        "level_weights": field.level_weights,
        "cell_weights": field.cell_weights,
        "level_values": field.levels and field.levels.values,
        "level_bounds": field.levels and field.levels.bounds,
    }
    arrays = {key: array for key, array in arrays.items() if array is not None}
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(np.asarray(array).tobytes())
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    path = directory / f"{digest.hexdigest()[:_DIGEST_LENGTH]}.npz"
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
    return path


def read_field(path: Path) -> Field:
    """Return the field that `write_field` stored at `path`."""
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (OSError, BadZipFile, ValueError, EOFError) as error:
        raise InputError(f"the stored target {path} is missing or corrupt ({error}).") from None
    header = json.loads(arrays["header"].item())
    kind = header["level_kind"]
    return Field(
        header["formula"],
        [Quantity(*pair) for pair in zip(arrays["values"], header["units"], strict=True)],
        _deserialize_grid(arrays),
        Levels(kind, arrays["level_values"], arrays["level_bounds"]) if kind else None,
        arrays["level_weights"],
        arrays.get("cell_weights"),
        header["months"],
        header["result_units"],
        header.get("averaging_range", ()),
    )


def _serialize_grid(grid: Grid) -> dict[str, Any]:
    if isinstance(grid, VectorGrid):
        return {"labels": grid.labels}
    if isinstance(grid, MeshGrid):
        return {"cell_lat": grid.lat, "cell_lon": grid.lon, "cell_areas": grid.areas}
    arrays: dict[str, Any] = {"area_factors": grid.area_factors}
    for name, axis in (("lat", grid.lat), ("lon", grid.lon)):
        if axis:
            arrays[name] = np.array([axis.centres, axis.lower, axis.upper])
            arrays[f"{name}_is_point"] = np.array(axis.is_point)
    return arrays


def _deserialize_grid(arrays: Mapping[str, Any]) -> Grid:
    if "labels" in arrays:
        return VectorGrid(arrays["labels"])
    if "cell_lat" in arrays:
        return MeshGrid(arrays["cell_lat"], arrays.get("cell_lon"), arrays["cell_areas"])

    def deserialize_axis(name: str) -> CellAxis | None:
        if name not in arrays:
            return None
        centres, lower, upper = arrays[name]
        return CellAxis(centres, lower, upper, name == "lon", bool(arrays[f"{name}_is_point"]))

    return RectilinearGrid(
        deserialize_axis("lat"), deserialize_axis("lon"), arrays.get("area_factors")
    )
