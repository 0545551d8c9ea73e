"""The interval of time that each record of a variable covers."""

import re
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
lazy import cftime

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.calendars import (
    DAY_UNITS,
    MINUTE,
    add_months,
    format_date,
    get_day_number,
    get_month_number,
    get_month_start,
    parse_iso_period,
)
from sigmatune.observations.cf.axes import identify_axis
from sigmatune.observations.readers.dataset import Dataset, Variable
from sigmatune.observations.units import get_conversion, has_dimension

MAX_RECORD_COUNT = 2_000_000
"""Over 200 years of hourly records."""
MAX_YEAR_LENGTH = 366

_CALENDAR_NAMES = {
    "": "standard",
    "gregorian": "standard",
    "365_day": "noleap",
    "365_days": "noleap",
    "no_leap": "noleap",
    "360": "360_day",
    "360_days": "360_day",
    "thirty_day": "360_day",
    "thirty_day_months": "360_day",
    "none": "",
    "no_calendar": "",
}
_MONTHS_PER_UNIT = {"month": 1, "year": 12}
_ABSOLUTE_DIGIT_SHIFTS = {
    "day as %y%m%d.%f": 1,
    "yyyymmdd": 1,
    "month as %y%m.%f": 100,
    "yyyymm": 100,
    "year as %y.%f": 10_000,
    "yyyy": 10_000,
}
"""The factor that pads each kind of absolute time stamp to YYYYMMDD."""
_CAM_SOURCES = ("CAM", "CCM", "E3SM")
_MAX_LAND_TIME_STEP = 3 / 24
"""In days."""
_TEXT_TIME_NAMES = ("Times", "xtime", "xtime_startMonthly", "xtime_startDaily")
"""WRF and MPAS store dates as text."""


@dataclass(frozen=True, slots=True)
class Record:
    """One time step of a variable. Times are day numbers, or elapsed time without a calendar."""

    path: Path
    index: int
    start: float = 0
    end: float = 0
    """Equal to `start` for a snapshot, and for a mean without bounds."""
    calendar: str = ""
    origin: float = 0
    """The time from which the file counts."""
    is_static: bool = False
    """Whether the variable has no time axis."""
    is_climatology: bool = False
    """Whether it is a mean over many years, so that only its time of year has a meaning."""
    is_mean: bool = False
    """Whether its `cell_methods` state a mean over time."""
    is_end_stamped: bool = False
    """Whether it has no bounds, and its model stamps a mean with the end of its interval."""

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def month_number(self) -> int:
        return get_month_number(self.middle - (MINUTE if self.is_end_stamped else 0), self.calendar)

    def __str__(self) -> str:
        return format_date(self.start, self.calendar)


def read_records(
    path: Path, dataset: Dataset, variable: Variable, dimension: str | None
) -> list[Record]:
    """Return the records of `variable`, whose time is along `dimension`, in the file at `path`."""
    count = variable.shape[variable.dimensions.index(dimension)] if dimension else 1
    if count > MAX_RECORD_COUNT:
        raise InputError(f"{variable.name} has over the limit of {MAX_RECORD_COUNT:,} records.")
    if not count:
        return []
    if not (time := _find_time_coordinate(dataset, variable, dimension)):
        return [Record(path, index, index, index, is_static=count == 1) for index in range(count)]
    is_from_cam = str(dataset.attributes.get("source", "")).startswith(_CAM_SOURCES)
    calendar = _get_calendar(time, "noleap" if is_from_cam else "")
    if time.name in _TEXT_TIME_NAMES:
        periods = [parse_iso_period(label, calendar) for label in time.read_labels()]
        return [Record(path, index, *period, calendar) for index, period in enumerate(periods)]
    if (months := _read_climatology_months(time)) is not None:
        periods = [(get_month_start(m, "noleap"), get_month_start(m + 1, "noleap")) for m in months]
        return [
            Record(path, index, *period, "noleap", is_climatology=True)
            for index, period in enumerate(periods)
        ]
    bounds = _read_time_bounds(dataset, variable, time)
    times = time.read_numbers().reshape(count, 1).repeat(2, axis=1) if bounds is None else bounds
    if not np.isfinite(times).all():
        raise InputError("a record has no time, as when a model is killed while writing.")
    try:
        days, origin, calendar = _decode_times(times, time.get_text("units"), calendar)
        if dataset.is_from_land_model and origin - _MAX_LAND_TIME_STEP <= days[0, 0] < origin:
            days[0, 0] = origin  # CLM's first interval includes the step that ends at the start.
        is_climatology = bool(calendar) and _is_climatological(time, days)
        if is_climatology:
            days = _fold_into_one_year(days, calendar)
    except (ValueError, OverflowError) as error:
        raise InputError(f"the time axis {time.name} cannot be decoded: {error}.") from None
    create_record = partial(
        Record,
        calendar=calendar,
        origin=origin,
        is_climatology=is_climatology,
        is_mean="time: mean" in variable.get_text("cell_methods"),
        is_end_stamped=is_from_cam and bounds is None,
    )
    return [
        create_record(path, index, start, end) for index, (start, end) in enumerate(days.tolist())
    ]


def _find_time_coordinate(
    dataset: Dataset, variable: Variable, dimension: str | None
) -> Variable | None:
    """Return the coordinate along `dimension`, or a scalar one. One with units is preferred."""
    names = variable.get_text("coordinates").split()
    if dimension:
        names = [dimension, *names, *dataset.variables]
    candidates = [
        coordinate
        for name in names
        if (coordinate := dataset.variables.get(name))
        and coordinate.dimensions == ((dimension,) if dimension else ())
        and identify_axis(name, coordinate) == "time"
    ]
    candidates.sort(key=lambda coordinate: not coordinate.get_text("units"))
    if dimension:
        candidates += [
            dataset.variables[name] for name in _TEXT_TIME_NAMES if name in dataset.variables
        ]
    return next(iter(candidates), None)


def _get_calendar(time: Variable, default: str) -> str:
    name = (time.get_text("calendar") or time.get_text("calendar_type") or default).lower()
    return "noleap" if "exactly" in name and "365" in name else _CALENDAR_NAMES.get(name, name)


def _read_climatology_months(time: Variable) -> list[int] | None:
    """Return month numbers in year 1 if the values of `time` are months of the year, else None."""
    units = time.get_text("units").lower()
    if " since " in units:
        return None
    stamps = time.read_numbers().ravel()
    is_whole_year = len(stamps) == 12 and units.startswith("month")
    if is_whole_year and np.array_equal(np.floor(stamps), np.arange(12)):
        return list(range(12, 24))
    if (is_whole_year or time.name.lower() == "month") and np.isin(stamps // 1, range(1, 13)).all():
        return [11 + int(stamp) for stamp in stamps]
    return None


def _read_time_bounds(dataset: Dataset, variable: Variable, time: Variable) -> Array | None:
    """Return the (record, 2) bounds, unless `variable` is a snapshot or they are not filled in."""
    bounds = dataset.find_bounds(time)
    if not bounds or bounds.shape[-1] != 2 or "time: point" in variable.get_text("cell_methods"):
        return None
    values = np.sort(bounds.read_numbers().reshape(-1, 2))
    is_declared = bounds.name in (time.get_text("bounds"), time.get_text("climatology"))
    if is_declared:
        return values
    stamps = time.read_numbers().ravel()
    return values if ((values[:, 0] <= stamps) & (stamps <= values[:, 1])).all() else None


def _decode_times(times: Array, units: str, calendar: str) -> tuple[Array, float, str]:
    """Return `times` as day numbers, their origin, and their calendar ("" for elapsed time)."""
    pattern = re.search(r"\by{4}(mm(dd)?)?\b", units.lower())
    if shift := _ABSOLUTE_DIGIT_SHIFTS.get(pattern[0] if pattern else units.lower()):
        calendar = calendar or "standard"
        return np.vectorize(_decode_absolute_time)(times, shift, calendar), 0, calendar
    unit, _, reference = (part.strip() for part in units.partition(" since "))
    if not reference or not calendar:
        return (
            times * (get_conversion(unit, "days")[0] if has_dimension(unit, "days") else 1),
            0,
            "",
        )
    origin = _parse_origin(reference, calendar)
    if month_count := _MONTHS_PER_UNIT.get(unit.lower().removesuffix("s")):
        return np.vectorize(add_months)(origin, month_count * times, calendar), origin, calendar
    days = origin + times / _count_units_per_day(unit.lower())
    format_date(np.abs(days).max(), calendar)  # Raises OverflowError beyond the calendar's range.
    return days, origin, calendar


def _decode_absolute_time(stamp: float, shift: int, calendar: str) -> float:
    """Return the day number of a `stamp` such as 20010115.5, which `shift` pads to YYYYMMDD."""
    digits, fraction = divmod(stamp, 1)
    year, month_and_day = divmod(int(digits) * shift, 10_000)
    month, day = divmod(month_and_day, 100)
    start = get_day_number(year, month or 1, day or 1, calendar)
    if day:
        return start + fraction
    return add_months(start, fraction if month else 12 * fraction, calendar)


@lru_cache
def _parse_origin(reference: str, calendar: str) -> float:
    """Return the day number of the date that follows "since" in a time unit."""
    reference = re.sub(r"^0+-0+-0+", "0000-01-01", reference)
    if match := re.fullmatch(r"(\d+)(-\d+)?", reference):
        reference = f"{match[1]}{match[2] or '-01'}-01"
    date = cftime.num2date(0, f"days since {reference}", calendar, has_year_zero=True)
    return float(cftime.date2num(date, DAY_UNITS, calendar, has_year_zero=True))


@lru_cache
def _count_units_per_day(unit: str) -> float:
    start, end = cftime.num2date([0, 1], f"{unit} since 2000-01-01")
    return timedelta(days=1) / (end - start)


def _is_climatological(time: Variable, days: Array) -> bool:
    """Return whether the bounds `days` span several years and stand for one season of each."""
    starts, ends = days.T
    overlaps = len(days) > 1 and (starts[1:] < ends[:-1] - MAX_YEAR_LENGTH / 2).all()
    is_multi_year = (ends - starts > MAX_YEAR_LENGTH).all()
    return "climatology" in time.attributes or bool(overlaps and is_multi_year)


def _fold_into_one_year(days: Array, calendar: str) -> Array:
    """Shorten each interval in `days` by whole years, to at most one year."""
    folded = []
    for start, end in days.tolist():
        month_count = get_month_number(end - MINUTE, calendar) - get_month_number(start, calendar)
        folded.append((start, add_months(end, -12 * max(0, month_count // 12), calendar)))
    return np.array(folded)
