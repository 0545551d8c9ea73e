"""The vertical levels of a variable, from its coordinate, bounds and formula terms."""

import re
from collections.abc import Mapping

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.cf.axes import identify_axis
from sigmatune.observations.levels import (
    PASCALS_PER_HECTOPASCAL,
    HybridCoefficients,
    LevelKind,
    Levels,
    infer_level_bounds,
)
from sigmatune.observations.readers.dataset import Dataset, Variable
from sigmatune.observations.units import convert_values, has_dimension

REFERENCE_PRESSURE = 1e5
"""In Pa: CAM's P0 where a file omits it, and the surface pressure of nominal hybrid levels."""

_MIDPOINT_TERMS = ({"a": "hyam", "b": "hybm"}, {"a": "hyai", "b": "hybi"})
_INTERFACE_TERMS = ({"a": "hyai", "b": "hybi"}, {"ap": "pk", "b": "bk"})
"""The coefficients of CAM, ECHAM and FMS, for files whose `formula_terms` do not name them."""
_THICKNESS_NAMES = ("dz", "drF")
"""The layer thicknesses of POP and MITgcm."""
_SIGMA_UNITS = ("", "1", "level", "layer", "sigma", "sigma_level")


def parse_formula_terms(variable: Variable | None) -> dict[str, str]:
    """Return the name of the variable for each term in the `formula_terms` of `variable`."""
    text = variable.get_text("formula_terms") if variable else ""
    return {term.lower(): name for term, name in re.findall(r"(\w+):\s*(\S+)", text)}


def get_surface_pressure_name(dataset: Dataset, coordinate: Variable) -> str:
    """Return the surface pressure that the terms of `coordinate` or of its bounds name, or ""."""
    terms = parse_formula_terms(dataset.find_bounds(coordinate)) | parse_formula_terms(coordinate)
    return terms.get("ps", "")


def find_level_coordinate(
    dataset: Dataset, variable: Variable, dimension: str | None
) -> Variable | None:
    """Return the vertical coordinate along `dimension`, or a scalar one that `variable` lists."""
    names = variable.get_text("coordinates").split()
    for name in [dimension, *names] if dimension else names:
        coordinate = dataset.variables.get(name)
        is_along = coordinate and coordinate.dimensions == ((dimension,) if dimension else ())
        if is_along and (name == dimension or identify_axis(name, coordinate) == "lev"):
            return coordinate
    return None


def read_levels(dataset: Dataset, coordinate: Variable) -> Levels:
    """Return the levels that the vertical `coordinate` describes."""
    values = coordinate.read_numbers().ravel()
    if not values.size or not np.isfinite(values).all():
        raise InputError(f"the coordinate {coordinate.name} has missing values.")
    units = coordinate.get_text("units")
    description = (
        f"{coordinate.get_text('standard_name')} {coordinate.get_text('long_name')}".lower()
    )
    if levels := _read_hybrid_levels(dataset, coordinate, values):
        return levels
    if re.search(r"hybrid|ocean_s|alevel", description):
        return Levels.from_values("other", values)
    if units.lower() in _SIGMA_UNITS and 0 < values.min() <= values.max() <= 1:
        return _read_sigma_levels(dataset, coordinate, values)
    if has_dimension(units, "Pa"):
        return _read_fixed_levels(
            dataset, coordinate, "pressure", convert_values(1.0, units, "hPa")
        )
    if has_dimension(units, "m"):
        is_upward = coordinate.get_text("positive").lower() == "up" or re.search(
            r"height|altitude", description
        )
        if values.max() <= 0 and values.min() < 0:
            return _read_fixed_levels(
                dataset, coordinate, "depth", -convert_values(1.0, units, "m")
            )
        if not is_upward or coordinate.get_text("positive").lower() == "down":
            return _read_fixed_levels(dataset, coordinate, "depth", convert_values(1.0, units, "m"))
    return Levels.from_values("other", values)


def _read_fixed_levels(
    dataset: Dataset, coordinate: Variable, kind: LevelKind, scale: float
) -> Levels:
    values = scale * coordinate.read_numbers().ravel()
    bounds = _read_level_bounds(dataset, coordinate)
    return Levels(
        kind, values, infer_level_bounds(values) if bounds is None else np.sort(scale * bounds)
    )


def _read_level_bounds(dataset: Dataset, coordinate: Variable) -> Array | None:
    """Return (level, 2) bounds from CF's bounds, FMS's edges or a list of thicknesses."""
    if (bounds := dataset.find_bounds(coordinate)) and bounds.shape[-1] == 2:
        values = bounds.read_numbers().reshape(-1, 2)
        return values if np.isfinite(values).all() else None
    edges = dataset.variables.get(coordinate.get_text("edges"))
    if edges and coordinate.shape and edges.shape == (coordinate.shape[0] + 1,):
        return _pair_edges(edges.read_numbers())
    thickness = dataset.find_variable(*_THICKNESS_NAMES)
    if thickness and coordinate.dimensions and thickness.dimensions == coordinate.dimensions:
        centres = coordinate.read_numbers()[:, None]
        scale = convert_values(1.0, thickness.get_text("units"), coordinate.get_text("units"))
        return centres + scale * thickness.read_numbers()[:, None] * [-0.5, 0.5]
    return None


def _pair_edges(edges: Array) -> Array:
    return np.column_stack([edges[:-1], edges[1:]])


def _read_sigma_levels(dataset: Dataset, coordinate: Variable, sigma: Array) -> Levels:
    top = dataset.variables.get(parse_formula_terms(coordinate).get("ptop", ""))
    top_pressure = _read_pascals(top).item() if top else 0.0
    bounds = _read_level_bounds(dataset, coordinate)
    if bounds is None:
        bounds = np.minimum(infer_level_bounds(sigma), 1)
    midpoints, interfaces = (HybridCoefficients(top_pressure * (1 - b), b) for b in (sigma, bounds))
    return _create_hybrid_levels(_compute_nominal_levels(midpoints), midpoints, interfaces)


def _read_hybrid_levels(dataset: Dataset, coordinate: Variable, values: Array) -> Levels | None:
    """Return hybrid sigma-pressure levels, or None if `coordinate` has no coefficients."""
    terms = parse_formula_terms(coordinate)
    if "orog" in terms or not coordinate.dimensions:
        return None
    is_pressure = has_dimension(coordinate.get_text("units"), "Pa")
    # ECHAM and the IFS number their levels, and store the coefficients on other dimensions.
    is_numbered = not is_pressure and values.min() >= 1 and not (values % 1).any()
    indices = values.astype(int) - 1 if is_numbered else None
    midpoints = _find_midpoints(dataset, coordinate, indices)
    interfaces = _find_interfaces(dataset, coordinate, midpoints)
    if interfaces and not midpoints:
        midpoints = HybridCoefficients(interfaces.a.mean(axis=1), interfaces.b.mean(axis=1))
    if not midpoints:
        return None
    interfaces = interfaces or _infer_interfaces(midpoints)
    if is_pressure and values.min() > 0:
        nominal = convert_values(values, coordinate.get_text("units"), "hPa")
        return _create_hybrid_levels(nominal, midpoints, interfaces)
    return _create_hybrid_levels(_compute_nominal_levels(midpoints), midpoints, interfaces)


def _find_midpoints(
    dataset: Dataset, coordinate: Variable, indices: np.ndarray | None
) -> HybridCoefficients | None:
    for terms in (parse_formula_terms(coordinate), *_MIDPOINT_TERMS):
        if coefficients := _read_coefficients(dataset, terms):
            if dataset.variables[terms["b"]].dimensions == coordinate.dimensions:
                return coefficients
            is_half_level = terms["b"] == "hybi" and "hybm" in dataset.variables
            if indices is not None and indices.max() < len(coefficients.b) and not is_half_level:
                return HybridCoefficients(coefficients.a[indices], coefficients.b[indices])
    return None


def _find_interfaces(
    dataset: Dataset, coordinate: Variable, midpoints: HybridCoefficients | None
) -> HybridCoefficients | None:
    bounds_terms = parse_formula_terms(dataset.find_bounds(coordinate))
    if (bounds := _read_coefficients(dataset, bounds_terms)) and bounds.b.shape == (
        *coordinate.shape,
        2,
    ):
        return bounds
    for terms in _INTERFACE_TERMS:
        edges = _read_coefficients(dataset, terms)
        if not edges or not (midpoints or coordinate.name == "pfull"):
            continue
        a, b = _pair_edges(edges.a), _pair_edges(edges.b)
        if midpoints:  # This also serves a subset of the levels, in any order.
            upper_pressures = _compute_nominal_levels(HybridCoefficients(a, b)).min(axis=1)
            order = np.argsort(upper_pressures)
            indices = order[
                np.searchsorted(upper_pressures[order], _compute_nominal_levels(midpoints)) - 1
            ]
            return HybridCoefficients(a[indices], b[indices])
        if (len(b),) == coordinate.shape:
            return HybridCoefficients(a, b)
    return None


def _read_coefficients(dataset: Dataset, terms: Mapping[str, str]) -> HybridCoefficients | None:
    """Return the coefficients that `terms` names, with `a` in Pa, if the file has them."""
    a = dataset.variables.get(terms.get("ap") or terms.get("a", ""))
    b = dataset.variables.get(terms.get("b", ""))
    if not a or not b or a.shape != b.shape or not b.shape:
        return None
    a_values = a.read_numbers()
    if has_dimension(a.get_text("units"), "Pa") or "ap" in terms or a_values.max() > 1:
        return HybridCoefficients(_read_pascals(a), b.read_numbers())
    reference = dataset.find_variable(terms.get("p0", "P0"))
    reference_pressure = _read_pascals(reference).flat[0] if reference else REFERENCE_PRESSURE
    return HybridCoefficients(a_values * reference_pressure, b.read_numbers())


def _read_pascals(variable: Variable) -> Array:
    units = variable.get_text("units")
    return convert_values(
        variable.read_numbers(), units if has_dimension(units, "Pa") else "", "Pa"
    )


def _infer_interfaces(midpoints: HybridCoefficients) -> HybridCoefficients:
    """Return interfaces halfway between `midpoints`, from zero pressure down to the surface."""
    order = np.argsort(_compute_nominal_levels(midpoints))
    a, b = (
        _pair_edges(np.concatenate([[0], (x[1:] + x[:-1]) / 2, [surface]]))[np.argsort(order)]
        for x, surface in ((midpoints.a[order], 0), (midpoints.b[order], 1))
    )
    return HybridCoefficients(a, b)


def _compute_nominal_levels(coefficients: HybridCoefficients) -> Array:
    return (coefficients.a + coefficients.b * REFERENCE_PRESSURE) / PASCALS_PER_HECTOPASCAL


def _create_hybrid_levels(
    nominal: Array, midpoints: HybridCoefficients, interfaces: HybridCoefficients
) -> Levels:
    bounds = np.sort(_compute_nominal_levels(interfaces))
    return Levels("hybrid", nominal, bounds, midpoints, interfaces)
