"""Vertical levels: their pressures and thicknesses, and interpolation between them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sigmatune._support.types import Array

PASCALS_PER_HECTOPASCAL = 100

_LEVEL_TOLERANCE = 1e-6
"""The relative difference below which two levels are the same, as after single precision."""

type LevelKind = Literal["pressure", "hybrid", "depth", "other"]


@dataclass(frozen=True)
class HybridCoefficients:
    """Pressures `a + b * surface_pressure`, in Pa. Sigma levels are a special case."""

    a: Array
    b: Array


@dataclass(frozen=True)
class Levels:
    kind: LevelKind
    values: Array
    """In hPa for pressure, nominal hPa for hybrid, metres for depth, else as in the file."""
    bounds: Array
    """Of shape (level, 2), increasing along the last axis, in the unit of `values`."""
    midpoints: HybridCoefficients | None = None
    interfaces: HybridCoefficients | None = None
    """Of shape (level, 2)."""

    @classmethod
    def from_values(cls, kind: LevelKind, values: Array) -> Levels:
        """Create levels whose bounds are halfway between `values`."""
        return cls(kind, values, infer_level_bounds(values))

    def compute_pressures(self, surface_pressure: Any) -> Array:
        """Return the (level, cell) pressures in hPa, for a `surface_pressure` in Pa."""
        if not self.midpoints:
            return self.values[:, None]
        a, b = self.midpoints.a[:, None], self.midpoints.b[:, None]
        return (a + b * surface_pressure) / PASCALS_PER_HECTOPASCAL

    def compute_thicknesses(self, surface_pressure: Any = None) -> Array:
        """Return the (level, cell) thicknesses. Hybrid levels need `surface_pressure`, in Pa."""
        if not self.interfaces:
            return np.diff(self.bounds)
        return np.abs(np.diff(self.interfaces.a) + np.diff(self.interfaces.b) * surface_pressure)

    def has_same_values(self, other: Levels) -> bool:
        """Return whether `other` is the same kind of level at the same values, in any order."""
        return (self.kind, len(self.values)) == (other.kind, len(other.values)) and np.allclose(
            np.sort(self.values), np.sort(other.values), rtol=10 * _LEVEL_TOLERANCE
        )


def count_levels(levels: Levels | None) -> int:
    """Return the number of `levels`. A field without levels has one."""
    return len(levels.values) if levels else 1


def infer_level_bounds(values: Array) -> Array:
    """Return (level, 2) bounds halfway between `values`. Those of positive values stop at zero."""
    order = np.argsort(values)
    ordered = values[order]
    if len(values) == 1:
        return values[:, None] + [-0.5, 0.5]
    inner = (ordered[1:] + ordered[:-1]) / 2
    edges = np.concatenate([[2 * ordered[0] - inner[0]], inner, [2 * ordered[-1] - inner[-1]]])
    if ordered[0] >= 0:
        edges = np.maximum(edges, 0)
    return np.column_stack([edges[:-1], edges[1:]])[np.argsort(order)]


def interpolate_levels(values: Any, positions: Array, targets: Array, logarithmic: bool) -> Array:
    """Interpolate (level, cell) `values` to `targets`, with NaN outside the range of the levels.

    `positions` has shape (level, cell) or (level, 1), and one order of levels in every cell.
    """
    order = np.argsort(np.nanmax(positions, axis=1))
    if (np.diff(order) != 1).any():
        values, positions = values[order], positions[order]
    rows = []
    for target in targets:
        tolerance = _LEVEL_TOLERANCE * abs(target)
        count_above = (positions <= target + tolerance).sum(axis=0, keepdims=True)
        neighbours = np.clip(np.concatenate([count_above - 1, count_above]), 0, len(values) - 1)
        above, below = np.take_along_axis(values, neighbours, axis=0).astype(float)
        start, end = np.take_along_axis(positions, neighbours, axis=0)
        with np.errstate(all="ignore"):
            if logarithmic:
                fraction = np.log(target / start) / np.log(end / start)
            else:
                fraction = (target - start) / (end - start)
            row = np.where(end > start, above + fraction * (below - above), np.nan)
        rows.append(np.where(np.abs(target - start) <= tolerance, above, row))
    return np.array(rows)
