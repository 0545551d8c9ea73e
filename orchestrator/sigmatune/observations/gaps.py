"""The masks that format 1 campaigns store in place of their targets' fields."""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sigmatune._support.types import Array
lazy from sigmatune.observations.fields import Field
lazy from sigmatune.observations.grids import VectorGrid


@dataclass(frozen=True)
class MissingDataMask:
    """Where a target has no data, so that the model's values there are left out too."""

    coords: Mapping[str, list[float]]
    shape: Sequence[int]
    """(month group, lev, lat, lon)"""
    packed: str
    """One bit for each point, compressed and in Base64."""

    def apply_to(self, field: Field) -> Field:
        """Return `field` without the points whose nearest point of the target is missing."""
        if isinstance(field.grid, VectorGrid):
            return field
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.packed)), np.uint8)
        is_missing = np.unpackbits(bits, count=math.prod(self.shape)).reshape(self.shape) > 0
        lat, lon = field.grid.centres
        levels = self._find_nearest("lev", field.levels.values if field.levels else np.zeros(1))
        is_missing = is_missing[: field.shape[0], levels]
        return field.apply_mask(
            ~is_missing[..., self._find_nearest("lat", lat), self._find_nearest("lon", lon)]
        )

    def _find_nearest(self, axis: str, points: Array) -> Any:
        distinct, inverse = np.unique(points, return_inverse=True)
        positions = np.array(self.coords.get(axis, [0]))
        offsets = (positions - point for point in distinct)
        distances = (np.abs((x + 180) % 360 - 180 if axis == "lon" else x) for x in offsets)
        return np.array([row.argmin() for row in distances])[inverse]
