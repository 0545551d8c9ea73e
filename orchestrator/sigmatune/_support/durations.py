"""Parsing and formatting of durations: "400 days", "3 h", "12:00:00", or a bare number."""

import math
import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

_SECONDS_PER_UNIT = {"year": 365 * 86400, "week": 7 * 86400, "day": 86400}
_SECONDS_PER_UNIT |= {"hour": 3600, "minute": 60, "second": 1}
_ABBREVIATIONS = {"y": "year", "yr": "year", "w": "week", "d": "day", "h": "hour", "hr": "hour"}
_ABBREVIATIONS |= {"min": "minute", "s": "second", "sec": "second"}
_QUANTITY_PATTERN = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")
_CLOCK_PATTERN = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")
_MAX_SECONDS = 1e12
"""About 30,000 years: beyond any model run, and within the range of `timedelta`."""


def parse_duration(value: Any) -> timedelta | float:
    """Parse `value` as a timedelta, or as a float in model time units if it has no unit.

    A year has 365 days. Raises ValueError if `value` is not a duration.
    """
    if isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    if clock := _CLOCK_PATTERN.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return parse_duration(f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds} s")
    if not (quantity := _QUANTITY_PATTERN.fullmatch(text)):
        raise ValueError(f'expected a duration such as "400 days", but got {value!r}')
    number, unit = quantity.groups()
    singular = unit.removesuffix("s")
    name = _ABBREVIATIONS.get(unit) or _ABBREVIATIONS.get(singular, singular)
    if unit and name not in _SECONDS_PER_UNIT:
        raise ValueError(
            f"{unit!r} is not a fixed unit of time; use {', '.join(_SECONDS_PER_UNIT)}"
        )
    amount = float(number) * _SECONDS_PER_UNIT.get(name, 1)
    if amount > _MAX_SECONDS:
        raise ValueError(f"{value!r} is longer than the limit of {_MAX_SECONDS:g} seconds")
    return timedelta(seconds=amount) if unit else amount


def format_duration(duration: timedelta | float) -> str | float:
    """Format `duration` in the largest unit, up to days, that divides it. A float is unchanged."""
    if not isinstance(duration, timedelta):
        return duration
    seconds = duration.total_seconds()
    divisors = (
        name for name in ("day", "hour", "minute") if seconds % _SECONDS_PER_UNIT[name] == 0
    )
    unit = next(divisors, "second")
    amount = seconds / _SECONDS_PER_UNIT[unit]
    return f"{amount:.15g} {unit}{'' if amount == 1 else 's'}"


def to_model_time(duration: timedelta | float) -> float:
    """Return `duration` in seconds, or unchanged if it is already in model time units."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def _parse_wall_time(value: Any) -> float:
    duration = parse_duration(value)
    if not isinstance(duration, timedelta) or not duration:
        raise ValueError(
            f'expected a positive duration with a unit, as in "2 hours", not {value!r}'
        )
    return duration.total_seconds()


def format_clock_time(seconds: float) -> str:
    """Format `seconds` as HH:MM:SS, rounded up."""
    minutes, remainder = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{remainder:02}"


Duration = Annotated[
    timedelta | float,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": ["string", "number"]}),
]
"""A duration of model time."""

WallTime = Annotated[
    float,
    PlainValidator(_parse_wall_time),
    PlainSerializer(lambda seconds: format_duration(timedelta(seconds=seconds))),
    WithJsonSchema({"type": "string"}),
]
"""A duration of wall-clock time, stored in seconds."""
