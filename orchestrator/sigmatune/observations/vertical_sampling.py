"""The vertical part of an observation: pressure levels, depth ranges and mass weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.levels import PASCALS_PER_HECTOPASCAL, Levels, interpolate_levels
from sigmatune.observations.sources import Geometry
from sigmatune.observations.specs import ObservationSpec

_PRESSURE_TOLERANCE = 1e-3
"""In hPa."""


@dataclass(frozen=True)
class VerticalSampler:
    """Takes each record from its file's levels to those of the observation."""

    spec: ObservationSpec
    source_levels: Levels | None
    levels: Levels | None
    indices: Any = None
    """Of the source levels within `spec.depth`."""

    @classmethod
    def from_geometry(cls, spec: ObservationSpec, geometry: Geometry) -> VerticalSampler:
        """Create the sampler, or raise `InputError` if the levels cannot serve `spec`."""
        levels = geometry.levels
        if spec.pressure:
            levels = levels or geometry.scalar_level
            _validate_pressures(spec.pressure, levels)
            return cls(spec, levels, Levels.from_values("pressure", np.unique(spec.pressure)))
        if spec.depth:
            levels = levels or geometry.scalar_level
            return cls(spec, levels, *_select_depths(spec.depth, levels))
        if spec.is_mass_weighted and levels and levels.kind == "other":
            raise InputError(
                'vertical = "mass" needs pressure, sigma or depth levels, or hybrid levels with '
                "their coefficients (formula_terms, or hyam and hybm)."
            )
        return cls(spec, levels, levels)

    @property
    def uses_surface_pressure(self) -> bool:
        """Whether a surface pressure affects the result, if only by masking points below ground."""
        has_pressures = self.source_levels and self.source_levels.kind in ("pressure", "hybrid")
        return bool(has_pressures and (self.spec.pressure or self.spec.is_mass_weighted))

    @property
    def needs_surface_pressure(self) -> bool:
        return self.uses_surface_pressure and bool(
            self.source_levels and self.source_levels.midpoints
        )

    def sample_record(self, values: Any, surface_pressure: Any) -> Any:
        """Return (level, cell) `values` on `levels`. `surface_pressure` is in Pa, or None."""
        if not self.levels or not self.source_levels:
            return values
        if self.indices is not None:
            return values[self.indices]
        if self.spec.pressure:
            pressures = self.source_levels.compute_pressures(surface_pressure)
            values = interpolate_levels(values, pressures, self.levels.values, logarithmic=True)
        if self.levels.kind != "pressure" or surface_pressure is None:
            return values
        ground = surface_pressure / PASCALS_PER_HECTOPASCAL + _PRESSURE_TOLERANCE
        return np.where(self.levels.values[:, None] > ground, np.nan, values)

    def compute_level_weights(self, surface_pressure: Any) -> Array | None:
        """Return the (level, cell) weights of a mean over levels, or None if they are equal."""
        if not self.levels or not self.spec.is_mass_weighted:
            return None
        return self.levels.compute_thicknesses(surface_pressure)


def _validate_pressures(pressures: list[float], levels: Levels | None) -> None:
    if not levels or levels.kind not in ("pressure", "hybrid"):
        raise InputError(
            "it has no levels whose pressure is known. Hybrid levels need their coefficients "
            "(formula_terms, or hyam and hybm)."
        )
    top, bottom = levels.values.min(), levels.values.max()
    is_inside = (
        top - _PRESSURE_TOLERANCE <= min(pressures)
        and max(pressures) <= bottom + _PRESSURE_TOLERANCE
    )
    if levels.kind == "pressure" and not is_inside:
        raise InputError(f"pressure = {pressures}, but its levels span {top:g} to {bottom:g} hPa.")


def _select_depths(depth: tuple[float, float], levels: Levels | None) -> tuple[Levels, Any]:
    """Return the layers that overlap the range `depth`, clipped to it, and their indices."""
    if not levels or levels.kind != "depth":
        raise InputError("depth is set, but it has no depth levels in a unit of length.")
    bounds = np.clip(levels.bounds, *depth)
    indices = np.flatnonzero(bounds[:, 1] > bounds[:, 0])
    if not indices.size:
        raise InputError(
            f"depth = {list(depth)}, but its levels span {levels.bounds.min():g} to "
            f"{levels.bounds.max():g} m."
        )
    return Levels("depth", levels.values[indices], bounds[indices]), indices
