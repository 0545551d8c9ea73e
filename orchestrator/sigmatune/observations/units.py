"""Unit conversion by UDUNITS, with the equivalences that climate modellers assume."""

import re
from functools import cache
from typing import Any

lazy import cf_units

from sigmatune._support.errors import InputError

WATER_DENSITY = 1000.0
"""In kg m-3. It converts a depth of water to a mass per area."""
STANDARD_GRAVITY = 9.80665
"""In m s-2. It converts geopotential height to geopotential."""

_EQUIVALENCES = (
    ("m s-1", "kg m-2 s-1", WATER_DENSITY),
    ("m", "kg m-2", WATER_DENSITY),
    ("m", "m2 s-2", STANDARD_GRAVITY),
)
"""Each `(first, second, factor)` states that 1 `first` equals `factor` `second`."""

_SPELLINGS = {
    "hPa": ("mb", "hpa"),
    "Pa": ("pa",),
    "1": ("(0 - 1)", "0-1", "fraction", "frac", "unitless", "dimensionless", "none", "-"),
    "degC": ("c", "degc", "deg c", "deg. c", "degree c", "degrees c", "degrees celsius", "celsius"),
    "degF": ("f", "degf", "deg f", "degrees f"),
    "K": ("k", "degk", "deg k", "degrees k", "degrees kelvin", "kelvin"),
    "psu": ("psu", "pss", "pss-78", "pss78", "practical salinity units"),
    "m": ("gpm", "m of water equivalent", "m of water"),
    "W m-2": ("w/m2", "w/m^2", "w m-2", "wm-2"),
}
"""Lower-case spellings in real files that UDUNITS rejects or misreads (C is a coulomb)."""
_STANDARD_SPELLING = {text: unit for unit, texts in _SPELLINGS.items() for text in texts}
_SYMBOLS = {"mb": "hPa", "psu": "(0.001)", "PSU": "(0.001)", "gpm": "m"}
"""Replacements inside a compound unit such as mb/day. To UDUNITS, mb is a millibarn."""
_SYMBOL_PATTERN = re.compile(rf"\b({'|'.join(_SYMBOLS)})\b")
_SUBSTANCE_PATTERN = re.compile(r"\b([kmTP]?g|mm) ?(?:C|N|H2O)\b")
"""Land models name the substance, as in gC/m^2/s. To UDUNITS, g C is a gram times a coulomb."""
_QUANTITY_PATTERN = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)(?![\d.,])(.*)")
_PROBE_VALUE = 1e6
"""Large enough that subtracting an offset from its conversion loses no precision."""


def normalize_units(units: str) -> str:
    """Return the standard spelling of `units`, or `units` itself if it has none."""
    return _STANDARD_SPELLING.get(units.strip().lower(), units.strip())


@cache
def get_conversion(source: str, target: str) -> tuple[float, float]:
    """Return the factor and offset that convert values in `source` units to `target` units.

    Values without a unit are taken to be in the other side's unit.
    """
    names = {normalize_units(source), normalize_units(target)}
    # CF gives practical salinity the unit 1, with the same numbers as psu.
    if len(names) == 1 or "" in names or names == {"psu", "1"}:
        return 1.0, 0.0
    source_unit, target_unit = _parse_units(source), _parse_units(target)
    if source_unit.is_convertible(target_unit):
        offset = float(source_unit.convert(0.0, target_unit))
        return float(source_unit.convert(_PROBE_VALUE, target_unit) - offset) / _PROBE_VALUE, offset
    for first, second, factor in _EQUIVALENCES:
        constant = cf_units.Unit(f"{factor} ({second})/({first})")
        for exponent in (1, -1, 2, -2):  # The squares serve variances.
            is_listed = any(
                source_unit.is_convertible(cf_units.Unit(unit) ** abs(exponent))
                for unit in (first, second)
            )
            if is_listed and (product := source_unit * constant**exponent).is_convertible(
                target_unit
            ):
                return float(product.convert(1.0, target_unit)), 0.0
    raise InputError(f"{source!r} cannot be converted to {target!r}.")


def convert_values(values: Any, source: str, target: str) -> Any:
    """Return `values` converted from `source` units to `target` units."""
    factor, offset = get_conversion(source, target)
    return values if (factor, offset) == (1, 0) else values * factor + offset


@cache
def has_dimension(units: str, reference: str) -> bool:
    """Return whether `units` is a valid unit of the same physical dimension as `reference`."""
    if not units or units == reference:
        return bool(units)
    try:
        # UDUNITS also converts a unit to its reciprocal, so the ratio is tested instead.
        first, second = _parse_units(units), _parse_units(reference)
        return bool(first.is_convertible(second) and (first / second).is_dimensionless())
    except InputError, ValueError:
        return False


def get_absolute_units(units: str) -> str:
    """Return "K" for any temperature unit, so that arithmetic needs no offset, else `units`."""
    return "K" if has_dimension(units, "K") else units


def validate_comparable_units(model_units: str, target_units: str) -> None:
    """Raise `InputError` unless values in `model_units` can be compared with `target_units`."""
    stated = model_units or target_units
    if not (model_units and target_units):
        if has_dimension(stated, "K") and get_conversion(stated, "K")[1]:
            side, key = ("target", "target.units") if model_units else ("model output", "units")
            raise InputError(
                f"the {side} has no unit and the other side is in {stated!r}, so it could be in "
                f"either {stated!r} or 'K'. Set observe.{key}."
            )
        return
    try:
        get_conversion(model_units, target_units)
    except InputError as error:
        raise InputError(
            f"{error} Set observe.units or observe.target.units if a file's label is wrong, or "
            'to give the period of an accumulation, as in "m/day".'
        ) from None


def parse_quantity(quantity: float | str) -> tuple[float, str]:
    """Return the number and the unit, which may be empty, of a `quantity` such as "2 W m-2"."""
    if not (match := _QUANTITY_PATTERN.fullmatch(str(quantity))):
        raise InputError(f'expected a number and a unit, as in "0.5 K", not {quantity!r}.')
    return float(match[1]), match[2].strip()


def convert_amount(quantity: float | str, units: str) -> float:
    """Return a difference such as "0.5 degC" in `units`. A bare number is in `units` already."""
    number, quantity_units = parse_quantity(quantity)
    return number * get_conversion(quantity_units, units)[0]


def _parse_units(units: str) -> Any:
    text = _SYMBOL_PATTERN.sub(lambda match: _SYMBOLS[match[1]], normalize_units(units))
    text = _SUBSTANCE_PATTERN.sub(r"\1", text).replace("{", "").replace("}", "")  # MPAS's s^{-1}
    try:
        with cf_units.suppress_errors():
            unit = cf_units.Unit(text)
    except ValueError:
        unit = None
    if unit is None or not unit.is_udunits():
        raise InputError(f"{units!r} is not a unit that UDUNITS recognises.")
    return unit
