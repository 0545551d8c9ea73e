"""Model dates in CIME's calendars and formats."""

from pathlib import Path

import cftime
import netCDF4

from sigmatune.model import NETCDF_LOCK, InputError

DAY = 86400
YEAR = 365 * DAY
"""The length that sigmatune parses "1 year" to, in seconds."""
TIMESTAMP_PATTERN = r"\d{4,6}-\d\d-\d\d-\d{5}"
"""YYYY-MM-DD-SSSSS, with the second of the day."""
_CF_CALENDARS = frozendict(NO_LEAP="noleap", GREGORIAN="proleptic_gregorian")
type Date = cftime.datetime


def parse_timestamp(timestamp: str, calendar: str) -> Date:
    """Return the date of YYYY-MM-DD-SSSSS in `calendar`, a value of CIME's CALENDAR."""
    year, month, day, second = map(int, timestamp.split("-"))
    time_of_day = second // 3600, second // 60 % 60, second % 60
    try:
        return cftime.datetime(
            year, month, day, *time_of_day, calendar=_CF_CALENDARS[calendar], has_year_zero=True
        )
    except ValueError:
        raise InputError(f"{timestamp} is not a date in the case's calendar, {calendar}.") from None


def format_timestamp(date: Date) -> str:
    """Return `date` as YYYY-MM-DD-SSSSS."""
    return f"{date.year:04}-{date.month:02}-{date.day:02}-{get_second_of_day(date):05}"


def get_second_of_day(date: Date) -> int:
    return int(date.hour * 3600 + date.minute * 60 + date.second)


def get_next_month(date: Date) -> Date:
    """Return the first day of the month after `date`, at the same time of day."""
    return date.replace(year=date.year + date.month // 12, month=date.month % 12 + 1, day=1)


def read_initial_timestamp(file: Path) -> str | None:
    """Return the timestamp of the state in the initial `file`, or None if it has no date.

    CAM's `date` and `datesec` take precedence over a CF `time`.
    """
    with NETCDF_LOCK, netCDF4.Dataset(file) as dataset:
        variables = dataset.variables
        if "date" in variables:
            date = int(variables["date"][...].flat[0])
            second = int(variables["datesec"][...].flat[0]) if "datesec" in variables else 0
            return f"{date // 10000:04}-{date // 100 % 100:02}-{date % 100:02}-{second:05}"
        time = variables.get("time")
        if time is None or "since" not in getattr(time, "units", ""):
            return None
        calendar = getattr(time, "calendar", "standard")
        return format_timestamp(cftime.num2date(time[...].flat[0], time.units, calendar))
