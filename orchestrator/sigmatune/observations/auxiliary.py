"""The variables that an observation needs beside its own: surface pressure, land and masks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.cf.time_axis import Record
from sigmatune.observations.expressions import parse_expression
from sigmatune.observations.grids import OUTSIDE, Grid, RectilinearGrid, VectorGrid, is_same_grid
from sigmatune.observations.history import History
from sigmatune.observations.quantities import Quantity
from sigmatune.observations.sources import Geometry
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.units import convert_amount, has_dimension

SURFACE_PRESSURE_NAMES = ("PS", "sp", "aps")
LAND_FRACTION_NAMES = ("LANDFRAC", "lsm", "sftlf")


def list_auxiliary_names(spec: ObservationSpec) -> list[str]:
    """Return the names of the variables that `spec` uses if the files have them."""
    names = list(LAND_FRACTION_NAMES) if spec.surface != "all" else []
    if spec.pressure or spec.is_mass_weighted or spec.target:
        names += SURFACE_PRESSURE_NAMES
    for text in (spec.mask, spec.surface_pressure):
        if text and not (text is spec.surface_pressure and _is_constant(text)):
            names += parse_expression(text).variable_names
    return names


def _is_constant(text: str) -> bool:
    return text.strip()[:1].isdigit()


def _has_variables(history: History, text: str) -> bool:
    return all(map(history.has_variable, parse_expression(text).variable_names))


def find_surface_pressure(
    history: History, spec: ObservationSpec, geometry: Geometry
) -> Callable[[Record], Any] | None:
    """Return a function from a record to its (1, cell) surface pressure in Pa, if there is one."""
    if (stated := spec.surface_pressure) and _is_constant(stated):
        constant = np.full((1, 1), convert_amount(stated, "Pa"))
        return lambda record: constant
    for text in filter(None, (stated, geometry.surface_pressure_name, *SURFACE_PRESSURE_NAMES)):
        expression = parse_expression(text)
        if _has_variables(history, text) and all(
            is_same_grid(history.get_geometry(name).grid, geometry.grid)
            for name in expression.variable_names
        ):
            break
    else:
        return None

    def read_surface_pressure(record: Record) -> Any:
        pressure = expression.evaluate_components(lambda name: history.read_record(name, record))[0]
        return pressure.convert_to("Pa").values[:1].astype(float)

    return read_surface_pressure


def read_cell_weights(history: History, spec: ObservationSpec, grid: Grid) -> Array | None:
    """Return the weight of each cell of `grid` by `spec.surface` and `spec.mask`.

    A land model's surface is land. Return None if there are no weights, or if the files lack a
    variable that they need.
    """
    factors = []
    name = next(filter(history.has_variable, LAND_FRACTION_NAMES), None)
    if spec.surface != "all" and not name:
        return None
    if name and (spec.surface != "all" or _is_from_land_model(history, spec)):
        land = _read_fraction(history, name, grid)
        factors.append(1 - land if spec.surface == "ocean" else land)
    if spec.mask:
        if not _has_variables(history, spec.mask):
            return None
        factors.append(_read_fraction(history, spec.mask, grid))
    return np.nan_to_num(np.prod(factors, axis=0)) if factors else None


def _is_from_land_model(history: History, spec: ObservationSpec) -> bool:
    names = filter(history.has_variable, spec.variable_names)
    return any(history.get_source(name).is_from_land_model for name in names)


def validate_cell_weights(spec: ObservationSpec, *cell_weights: Array | None) -> None:
    """Refuse `spec.surface` or `spec.mask` if none of `cell_weights` could be read."""
    if any(weights is not None for weights in cell_weights):
        return
    advice = "Add the file that has it to static_files."
    if spec.mask:
        raise InputError(f"the files lack a variable of mask = {spec.mask!r} or surface. {advice}")
    if spec.surface != "all":
        names = ", ".join(LAND_FRACTION_NAMES)
        raise InputError(f"a mean over {spec.surface} needs one of {names}. {advice}")


def _read_fraction(history: History, text: str, grid: Grid) -> Array:
    """Return the first record and level of the expression `text` on `grid`, from 0 to 1."""

    def read_variable(name: str) -> Quantity:
        quantity = history.read_record(name, history.get_source(name).records[0])
        return Quantity(
            _sample_cells(quantity.values[0], history.get_geometry(name).grid, grid), quantity.units
        )

    fraction = parse_expression(text).evaluate_components(read_variable)[0]
    if has_dimension(fraction.units, "1"):
        fraction = fraction.convert_to("1")
    return np.clip(fraction.values, 0, 1)


def _sample_cells(values: Any, source: Grid, target: Grid) -> Array:
    """Return `values`, which are on `source`, at the centres of the cells of `target`."""
    if is_same_grid(source, target):
        return values.astype(float)
    if isinstance(source, VectorGrid) or isinstance(target, VectorGrid):
        raise InputError("the mask is on another grid, and one of the two has no latitudes.")
    if isinstance(target, RectilinearGrid) and not (target.lat and target.lon):
        raise InputError("it is a zonal or global mean already, so no mask can be applied to it.")
    cells = source.locate_points(*target.centres)
    return np.where(cells == OUTSIDE, np.nan, values[cells])
