"""Arithmetic on arrays with units: the operators and functions of expressions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy import cf_units

from sigmatune._support.errors import InputError
from sigmatune.observations.units import (
    convert_values,
    get_absolute_units,
    has_dimension,
    normalize_units,
)


@dataclass(frozen=True)
class Quantity:
    values: Any
    units: str = ""
    """Empty if unknown."""
    is_bare_number: bool = False
    """Whether it is a literal without a unit, which counts as dimensionless."""

    def convert_to(self, units: str) -> Quantity:
        """Return the same quantity in `units`."""
        return Quantity(convert_values(self.values, self.units, units), units)

    def to_absolute(self) -> Quantity:
        """Return a temperature in kelvin, and any other quantity unchanged."""
        units = get_absolute_units(self.units)
        return self if units == self.units else self.convert_to(units)


def _apply_in_common_units(operation: np.ufunc, left: Quantity, right: Quantity) -> Quantity:
    """Apply an `operation` such as addition, whose operands must have one unit."""
    if left.is_bare_number and right.is_bare_number:
        return Quantity(operation(left.values, right.values), is_bare_number=True)
    units = ""
    if left.units and right.units:
        units = get_absolute_units(left.units)
    elif left.is_bare_number or right.is_bare_number:
        if operation in (np.minimum, np.maximum):
            units = left.units or right.units
        elif has_dimension(left.units or right.units, "1"):
            units = "1"
    operands = left.convert_to(units).values, right.convert_to(units).values
    return Quantity(operation(*operands, dtype=float), units)


def _apply_product(symbol: str, operation: np.ufunc, left: Quantity, right: Quantity) -> Quantity:
    """Multiply or divide. `symbol` joins the two units in UDUNITS' syntax."""
    left, right = left.to_absolute(), right.to_absolute()
    values = operation(left.values, right.values, dtype=float)
    if right.is_bare_number:
        return Quantity(values, left.units, left.is_bare_number)
    if left.is_bare_number and symbol == " ":
        return Quantity(values, right.units)
    first, second = (
        normalize_units("1" if left.is_bare_number else left.units),
        normalize_units(right.units),
    )
    if not (first and second):
        return Quantity(values)
    return Quantity(
        values, "1" if (symbol, first) == ("/", second) else f"({first}){symbol}({second})"
    )


def raise_to_power(base: Quantity, exponent: Quantity) -> Quantity:
    """Return `base` to the power of the bare number `exponent`."""
    if not exponent.is_bare_number:
        raise InputError("an exponent must be a number without a unit.")
    base = base.to_absolute()
    values = np.power(base.values, exponent.values, dtype=float)
    if not base.units:
        return Quantity(values, is_bare_number=base.is_bare_number)
    units = normalize_units(base.units)
    if float(exponent.values).is_integer():
        return Quantity(values, f"({units}){exponent.values:.0f}")
    try:
        with cf_units.suppress_errors():
            return Quantity(values, str(cf_units.Unit(units) ** exponent.values))
    except ValueError:  # UDUNITS has no fractional powers.
        return Quantity(values)


def _apply_dimensionless(operation: np.ufunc, operand: Quantity) -> Quantity:
    """Apply a transcendental `operation`. The result of a dimensional `operand` has no unit."""
    if has_dimension(operand.units, "1"):
        return Quantity(operation(operand.convert_to("1").values, dtype=float), "1")
    return Quantity(operation(operand.values, dtype=float), is_bare_number=operand.is_bare_number)


def _apply_unary(operation: np.ufunc, operand: Quantity) -> Quantity:
    return Quantity(operation(operand.values, dtype=float), operand.units, operand.is_bare_number)


OPERATIONS: frozendict[tuple[str, int], Callable[..., Quantity]] = frozendict(
    {
        ("+", 1): partial(_apply_unary, np.positive),
        ("-", 1): partial(_apply_unary, np.negative),
        ("+", 2): partial(_apply_in_common_units, np.add),
        ("-", 2): partial(_apply_in_common_units, np.subtract),
        ("*", 2): partial(_apply_product, " ", np.multiply),
        ("/", 2): partial(_apply_product, "/", np.divide),
        ("**", 2): raise_to_power,
        ("abs", 1): partial(_apply_unary, np.absolute),
        ("sqrt", 1): lambda operand: raise_to_power(operand, Quantity(0.5, is_bare_number=True)),
        ("exp", 1): partial(_apply_dimensionless, np.exp),
        ("log", 1): partial(_apply_dimensionless, np.log),
        ("log10", 1): partial(_apply_dimensionless, np.log10),
        ("min", 2): partial(_apply_in_common_units, np.minimum),
        ("max", 2): partial(_apply_in_common_units, np.maximum),
    }
)
"""Each operator or function, by its name and its number of operands."""
