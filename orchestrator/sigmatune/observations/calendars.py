"""Dates in any CF calendar.

A day number counts from 0001-01-01, and a month number from January of year 0.
"""

import re
from datetime import timedelta
from functools import lru_cache
from typing import Any

lazy import cftime

from sigmatune._support.errors import InputError

DAY_UNITS = "days since 0001-01-01"
MINUTE = 1 / 1440
"""In days: the tolerance of time stamps, which files often store in single precision."""

_LEAP_CYCLE = (2000, 2400)
"""The years between which the Gregorian calendar repeats."""
_ISO_DATE_PATTERN = re.compile(
    r"(\d{4})[-/](\d\d?)(?:[-/](\d\d?)(?:[T _](\d\d?):(\d\d)(?::(\d\d)(?:\.\d*)?)?)?)?"
    r"(?:Z| ?UTC|\+00:?00)?"
)


def get_day_number(year: int, month: int, day: int, calendar: str) -> float:
    """Return the day number of a date. Raise `ValueError` if `calendar` has no such date."""
    date = cftime.datetime(year, month, day, calendar=calendar, has_year_zero=True)
    return (date - _get_epoch(calendar)) / timedelta(days=1)


@lru_cache(maxsize=100_000)
def get_month_start(month_number: int, calendar: str) -> float:
    """Return the day number at which the month `month_number` starts."""
    year, month_index = divmod(month_number, 12)
    return get_day_number(year, month_index + 1, 1, calendar)


def get_year_length(calendar: str) -> float:
    """Return the mean number of days in a year of `calendar`."""
    start, end = (get_month_start(12 * year, calendar) for year in _LEAP_CYCLE)
    return (end - start) / (_LEAP_CYCLE[1] - _LEAP_CYCLE[0])


def get_month_number(day_number: float, calendar: str) -> int:
    """Return the number of the month that contains `day_number`."""
    date = _get_date(day_number, calendar)
    return 12 * date.year + date.month - 1


def add_months(day_number: float, month_count: float, calendar: str) -> float:
    """Return the day number `month_count` calendar months after `day_number`.

    The position within a month is kept as a fraction, so `month_count` need not be whole.
    """
    month_number = get_month_number(day_number, calendar)
    start, end = (get_month_start(month_number + step, calendar) for step in (0, 1))
    whole_count, fraction = divmod((day_number - start) / (end - start) + month_count, 1)
    start, end = (
        get_month_start(month_number + int(whole_count) + step, calendar) for step in (0, 1)
    )
    return start + fraction * (end - start)


def parse_iso_period(text: str, calendar: str) -> tuple[float, float]:
    """Return the day numbers that bound "2001-03". They are equal for a day or a time."""
    try:
        if not (match := _ISO_DATE_PATTERN.fullmatch(text.strip())):
            raise ValueError
        year, month, day, hour, minute, second = (int(part or 0) for part in match.groups())
        start = get_day_number(year, month, day if match[3] else 1, calendar)
    except ValueError:
        raise InputError(f"{text!r} is not an ISO 8601 date such as 2001-03-15.") from None
    if not match[3]:
        return start, add_months(start, 1, calendar)
    start += timedelta(hours=hour, minutes=minute, seconds=second) / timedelta(days=1)
    return start, start


def format_date(day_number: float, calendar: str) -> str:
    """Return `day_number` as an ISO date, or as a bare time if `calendar` is empty."""
    if not calendar:
        return f"time {day_number:g}"
    return _get_date(day_number, calendar).isoformat(" ", "minutes").removesuffix(" 00:00")


def format_month(month_number: int) -> str:
    """Return `month_number` as in "2001-03"."""
    return f"{month_number // 12:04}-{month_number % 12 + 1:02}"


@lru_cache
def _get_epoch(calendar: str) -> Any:
    return cftime.datetime(1, 1, 1, calendar=calendar, has_year_zero=True)


def _get_date(day_number: float, calendar: str) -> Any:
    return _get_epoch(calendar) + timedelta(seconds=round(day_number * 86400))
