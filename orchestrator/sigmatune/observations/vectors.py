"""Observations as labelled arrays, and as the flat vectors that methods see."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import xarray as xr

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.observations.interpolation import interpolate_values
from sigmatune.observations.units import convert_values, get_conversion

MAX_MAGNITUDE = 1e100
"""A larger value is the result of a numerical instability."""

_AREA_ROUND_OFF = 1e-7
_MAX_DECIMAL_COUNT = 10_000
"""More values than this are stored as the bytes of little-endian doubles."""


@dataclass(frozen=True)
class Alignment:
    """The target as it was averaged beside a run. Arrays have the shape and unit of its values."""

    target_values: Array
    """Over the points where both the run and the target have data."""
    mask_offsets: Array
    """`target_values` minus the target's mean over all its own points in the same bins."""
    months: Sequence[int] = ()
    """The months of the year that the run averages. Empty if they are unknown."""


@dataclass(frozen=True)
class Series:
    """One observed quantity. The first axis of its values counts windows of time."""

    values: Array
    coords: Mapping[str, list[float]] = field(default_factory=dict)
    """The other axes, in order, each increasing."""
    units: str = ""
    areas: Array | None = None
    """For each value of a window, the fraction of the sphere that it averages, if known."""
    area_tolerance: float = 0
    """The share of a template's area that it may lack, as the ground moves with the weather."""
    alignment: Alignment | None = None
    mismatch: str = ""
    """Why a run's output could not be aligned with its target, if it could not."""
    time_mean: str = ""
    """The name of the file in `Run.means_directory` that has the field which was reduced."""
    run_start: tuple[float, str] | None = None
    """The day number and calendar at which the run began, if its output has dates."""

    @cached_property
    def valid_mask(self) -> NDArray[np.bool_]:
        """Which values of a window exist. A target can have gaps."""
        return np.isfinite(self.values[0])

    @cached_property
    def size(self) -> int:
        return int(self.valid_mask.sum())

    @property
    def area_fraction(self) -> float | None:
        """The fraction of the sphere that the values cover, averaged over levels and months."""
        if self.areas is None:
            return None
        horizontal = tuple(axis for axis, name in enumerate(self.coords) if name in ("lat", "lon"))
        return float(np.where(self.valid_mask, self.areas, 0).sum(axis=horizontal).mean())

    def interpolate_to(self, template: Series) -> Array:
        """Return the values in the unit and at the coordinates of `template`."""
        values = convert_values(self.values, self.units, template.units)
        return interpolate_values(values, self.coords, template.coords)

    def match_template(self, template: Series) -> Array:
        """Return the values whose differences from those of `template` are the run's residuals.

        Where the run's ground masks other points than the template's, the values are corrected by
        what that changes in the target, and one that is wholly below ground has no residual.
        """
        if self.mismatch:
            raise InputError(self.mismatch)
        if self.areas is None or template.areas is None or self.coords != template.coords:
            return self.interpolate_to(template)
        expected_areas = np.where(template.valid_mask, template.areas, 0)
        lost_fraction = np.maximum(expected_areas - self.areas, 0).sum() / expected_areas.sum()
        if lost_fraction > max(self.area_tolerance, _AREA_ROUND_OFF):
            raise InputError(
                f"the output is missing or NaN over {100 * lost_fraction:.3g}% of the area where "
                "the target and the other runs have data."
            )
        run = self.convert_to(template.units)
        values = run.values
        if run.alignment and template.alignment:
            values = values - run.alignment.mask_offsets + template.alignment.mask_offsets[:1]
        if self.area_tolerance:
            values = np.where(self.areas > 0, values, template.values.mean(axis=0))
        return values

    def convert_to(self, units: str) -> Series:
        """Return the same series in `units`."""
        alignment = self.alignment and Alignment(
            convert_values(self.alignment.target_values, self.units, units),
            self.alignment.mask_offsets * get_conversion(self.units, units)[0],
            self.alignment.months,
        )
        values = convert_values(self.values, self.units, units)
        return replace(self, values=values, units=units, alignment=alignment)


Observations = dict[str, Series]


def flatten_observations(observed: Observations, template: Observations) -> Array:
    """Return `observed` as (window, output), matched to `template` by name and coordinate."""
    parts = []
    for name, series in template.items():
        with add_error_context(f"observe {name!r}"):
            part = observed[name].match_template(series)[:, series.valid_mask]
        parts.append(part.reshape(len(part), -1))
    if not parts:
        return np.zeros((0, 0))
    window_count = max(map(len, parts))  # an observation may have only its mean over all windows
    return np.hstack([np.broadcast_to(part, (window_count, part.shape[1])) for part in parts])


def unflatten_observations(vectors: Array, template: Observations) -> Observations:
    """Return (window, output) `vectors` with the labels and gaps of `template`."""
    ends, observed = np.cumsum([series.size for series in template.values()]), {}
    for (name, series), part in zip(template.items(), np.split(vectors, ends[:-1], 1), strict=True):
        values = np.full((len(part), series.valid_mask.size), np.nan)
        values[:, series.valid_mask.ravel()] = part
        values = values.reshape(len(part), *series.valid_mask.shape)
        observed[name] = Series(values, series.coords, series.units, series.areas)
    return observed


def stack_windows(parts: Sequence[Observations]) -> Observations:
    """Return the windows of `parts` one after another, on the coordinates of the first."""
    return {
        name: stack_series([part[name] for part in parts]) for name in (parts[0] if parts else ())
    }


def stack_series(parts: Sequence[Series]) -> Series:
    """Return the windows of `parts` in one series. A value that any of them lacks is missing."""
    first = parts[0]
    values = np.concatenate([part.interpolate_to(first) for part in parts])
    values = np.where(np.isnan(values).any(axis=0), np.nan, values)
    known_areas = [p.areas for p in parts if p.areas is not None and p.coords == first.coords]
    areas = np.min(known_areas, axis=0) if len(known_areas) == len(parts) else None
    alignments = [part.alignment for part in parts if part.alignment]
    alignment = None
    if len(alignments) == len(parts):
        alignment = Alignment(
            np.concatenate([item.target_values for item in alignments]),
            np.concatenate([item.mask_offsets for item in alignments]),
            sorted({month for item in alignments for month in item.months}),
        )
    return Series(
        values, first.coords, first.units, areas, first.area_tolerance, alignment, first.mismatch
    )


def center_windows(windows: Series, period: Series) -> Series:
    """Return `windows`, shifted so that their mean is the value over the whole `period`."""
    values = windows.values - windows.values.mean(0) + period.values
    return replace(windows, values=values, time_mean=period.time_mean)


def has_same_values(first: Observations, second: Observations) -> bool:
    """Return whether the two have the same coordinates, values and areas."""

    def is_equal(a: Array | None, b: Array | None) -> bool:
        if a is None or b is None:
            return a is b
        return np.array_equal(a, b, equal_nan=True)

    return all(
        series.coords == second[name].coords
        and is_equal(series.values, second[name].values)
        and is_equal(series.areas, second[name].areas)
        for name, series in first.items()
    )


def get_observation_indices(observed: Observations) -> NDArray[np.intp]:
    """Return the index of the observation that each output belongs to."""
    return np.repeat(np.arange(len(observed)), [series.size for series in observed.values()])


def is_finite(observed: Observations) -> bool:
    """Return whether no series has diverged. Some values may be NaN, as in a band without land."""
    magnitudes = (np.abs(series.values) for series in observed.values())
    return all((x[-1] >= 0).any() and not (x > MAX_MAGNITUDE).any() for x in magnitudes)


def serialize_observations(observed: Observations) -> dict[str, Any]:
    """Return `observed` as JSON data."""
    return {name: _serialize_series(series) for name, series in observed.items()}


def deserialize_observations(content: Mapping[str, Any]) -> Observations:
    """Return the observations that `serialize_observations` stored as `content`."""
    return {name: _deserialize_series(stored) for name, stored in content.items()}


def _serialize_series(series: Series) -> dict[str, Any]:
    stored = {
        "values": _serialize_array(series.values),
        "coords": series.coords,
        "units": series.units,
    }
    if series.areas is not None:
        stored["areas"] = _serialize_array(series.areas)
    if series.area_tolerance:
        stored["area_tolerance"] = series.area_tolerance
    if series.mismatch:
        stored["mismatch"] = series.mismatch
    if series.time_mean:
        stored["time_mean"] = series.time_mean
    if series.run_start:
        stored["run_start"] = list(series.run_start)
    if series.alignment:
        stored["alignment"] = {
            "target_values": _serialize_array(series.alignment.target_values),
            "mask_offsets": _serialize_array(series.alignment.mask_offsets),
            "months": list(series.alignment.months),
        }
    return stored


def _deserialize_series(stored: Mapping[str, Any]) -> Series:
    alignment = None
    if "alignment" in stored:
        alignment = Alignment(
            _deserialize_array(stored["alignment"]["target_values"]),
            _deserialize_array(stored["alignment"]["mask_offsets"]),
            stored["alignment"]["months"],
        )
    areas = _deserialize_array(stored["areas"]) if "areas" in stored else None
    return Series(
        _deserialize_array(stored["values"]),
        stored["coords"],
        stored["units"],
        areas,
        stored.get("area_tolerance", 0),
        alignment,
        stored.get("mismatch", ""),
        stored.get("time_mean", ""),
        tuple(stored.get("run_start", ())) or None,
    )


def _serialize_array(values: Array) -> Any:
    if values.size <= _MAX_DECIMAL_COUNT:
        return values.tolist()
    return {
        "shape": values.shape,
        "base64": base64.b64encode(values.astype("<f8").tobytes()).decode(),
    }


def _deserialize_array(stored: Any) -> Array:
    if isinstance(stored, dict):
        return np.frombuffer(base64.b64decode(stored["base64"]), "<f8").reshape(stored["shape"])
    return np.array(stored, float)


def to_dataset(observed: Observations) -> xr.Dataset:
    """Return the mean of each series over its windows. A second, different `lat` is `lat_2`."""
    variables, axes = {}, dict[str, list[list[float]]]()
    for name, series in observed.items():
        coords = {}
        for axis, points in series.coords.items():
            if points not in (known := axes.setdefault(axis, [])):
                known.append(points)
            number = known.index(points) + 1
            coords[axis if number == 1 else f"{axis}_{number}"] = points
        attributes = {"units": series.units, "area_fraction": series.area_fraction}
        attributes = {key: value for key, value in attributes.items() if value}
        variables[name] = xr.DataArray(series.values.mean(0), coords, [*coords], attrs=attributes)
    return xr.Dataset(variables)
