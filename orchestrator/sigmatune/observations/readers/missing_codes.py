"""Numbers such as -999 that stand for a gap in a file that does not declare them."""

import math

import numpy as np

from sigmatune._support.types import Array

_CODES = (-99.9, -99.99, -999, -999.9, -9999, -99999, -32767, -32768, 999.9, 9999, 99999, 1e20)
_TOLERANCE = 1e-6
"""Relative: the round-off of single precision."""
_MIN_DISTANCE = 2
"""A code lies at least this many times the range of the other values outside that range, and
half its own magnitude."""


def find_missing_code(values: Array) -> float | None:
    """Return the extreme of `values` if it is a usual code for a gap and far from the others."""
    finite = values[np.isfinite(values)]
    for extreme in (finite.min(), finite.max()) if finite.size else ():
        if not any(math.isclose(extreme, code, rel_tol=_TOLERANCE) for code in _CODES):
            continue
        others = finite[~np.isclose(finite, extreme, _TOLERANCE, 0)]
        distance = np.abs(others - extreme).min(initial=np.inf)
        if others.size and distance > max(_MIN_DISTANCE * np.ptp(others), abs(extreme) / 2):
            return float(extreme)
    return None
