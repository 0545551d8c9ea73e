"""Sequences of records: their order, their gaps, and the calendar months that they cover."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from sigmatune._support.errors import InputError
from sigmatune.observations.calendars import MINUTE, format_date, get_month_number, get_month_start
from sigmatune.observations.cf.time_axis import Record

MAX_MONTH_LENGTH = 32
"""In days, with a margin. A longer record cannot be assigned to calendar months by its overlap."""

_MIN_MONTH_LENGTH = 27
_MAX_BOUNDS_GAP = 1 + MINUTE
"""In days. Inclusive bounds such as 1 to 31 January leave this much between records."""
_MAX_INTERVAL_RATIO = 1.5
"""Snapshots further apart than this many usual intervals have one missing between them."""


def sort_records(records: Iterable[Record]) -> list[Record]:
    """Return `records` in order of time, without the snapshot that begins CAM's files of means."""
    ordered = sorted(records, key=lambda record: (record.end, record.start))
    means = [record for record in ordered if record.duration]
    if _has_daily_bounds_on_months(means):
        return [replace(record, start=record.middle, end=record.middle) for record in means]
    return _close_inclusive_bounds(means) if means else ordered


def _has_daily_bounds_on_months(records: Sequence[Record]) -> bool:
    """Return whether `records` are a month apart, but their bounds span only the stamp's day."""
    return len(records) > 2 and all(
        earlier.duration == 1 and _MIN_MONTH_LENGTH < later.end - earlier.end < MAX_MONTH_LENGTH
        for earlier, later in pairwise(records)
    )


def _close_inclusive_bounds(records: list[Record]) -> list[Record]:
    """Extend bounds that name the first and last sample of each mean, and not its interval."""
    gaps = [later.start - earlier.end for earlier, later in pairwise(records)]
    if not gaps or not MINUTE / 100 < (gap := min(gaps)) <= _MAX_BOUNDS_GAP:
        return records
    if records[0].calendar and all(
        _MIN_MONTH_LENGTH <= r.duration <= MAX_MONTH_LENGTH for r in records
    ):
        return [_set_month_bounds(record, record.month_number, 1) for record in records]
    if gap <= min(record.duration for record in records) / 2:
        return [replace(record, end=record.end + gap) for record in records]
    return records


def _set_month_bounds(record: Record, first_month: int, month_count: int) -> Record:
    start, end = (get_month_start(first_month + step, record.calendar) for step in (0, month_count))
    return replace(record, start=start, end=end, is_end_stamped=False)


def infer_bounds(records: Sequence[Record], month_counts: Collection[int]) -> Sequence[Record]:
    """Give bounds to means that have none, if they are one of `month_counts` months apart."""
    if records[0].duration or not records[0].calendar or get_interval(records) < _MIN_MONTH_LENGTH:
        return records
    months = [record.month_number for record in records]
    month_count = min(later - earlier for earlier, later in pairwise(months))
    if month_count not in month_counts:
        return records
    return [
        _set_month_bounds(record, _get_first_month(record, month_count), month_count)
        for record in records
    ]


def _get_first_month(record: Record, month_count: int) -> int:
    """Return the first month of a mean over `month_count` months that `record` stamps."""
    month = record.month_number
    if record.is_end_stamped:
        return month + 1 - month_count
    if month_count == 12:
        return month - month % 12
    day_of_month = record.start - get_month_start(month, record.calendar) + 1
    if day_of_month < 2:
        return month
    return month + 1 - month_count if day_of_month >= 28 else month - month_count // 2


def get_interval(records: Sequence[Record]) -> float:
    """Return the shortest time between `records`, or the duration of a single one."""
    intervals = (later.end - earlier.end for earlier, later in pairwise(records))
    return min((interval for interval in intervals if interval), default=records[0].duration)


def split_by_month(start: float, end: float, calendar: str) -> dict[int, float]:
    """Return the days from `start` to `end` that lie in each month, by month number."""
    margin = min(MINUTE, (end - start) / 2)
    months = range(
        get_month_number(start + margin, calendar), get_month_number(end - margin, calendar) + 1
    )
    return {
        month: min(end, get_month_start(month + 1, calendar))
        - max(start, get_month_start(month, calendar))
        for month in months
    }


def get_month_numbers(record: Record) -> list[int]:
    """Return the numbers of the months that the dated `record` covers."""
    if not record.duration:
        return [record.month_number]
    return list(split_by_month(record.start, record.end, record.calendar))


def get_averaging_range(records: Sequence[Record]) -> Sequence[float]:
    """Return the least and the most days that each of `records` may average, or () if unknown."""
    first, interval = records[0], get_interval(records)
    if len(records) == 1 or not first.calendar:
        return ()
    if records[-1].end - first.start < 1:
        return 0, 1  # A trial run of a few hours may write more often than the daily long runs.
    is_mean = first.is_mean or interval >= _MIN_MONTH_LENGTH
    return first.duration or (interval if is_mean else 0), first.duration or interval


def get_calendar_months(records: Sequence[Record]) -> list[int]:
    """Return the months of the year, from 1, that `records` cover. Empty if that is unknown."""
    if not records[0].calendar:
        return []
    if not records[0].duration and not 0 < get_interval(records) <= MAX_MONTH_LENGTH:
        return []
    months: set[int] = set()
    for record in records:
        months.update(month % 12 + 1 for month in get_month_numbers(record))
        if len(months) == 12:
            break
    return sorted(months)


def validate_time_axis(records: Sequence[Record], months: Collection[int] = ()) -> None:
    """Refuse a duplicate, an overlap or a gap. Only `months`, if there are any, must be present."""
    if len(records) > 1 and records[0].is_static:
        raise InputError(
            f"it has no time axis, and is in both {records[0].path} and {records[1].path}."
        )
    max_interval = _MAX_INTERVAL_RATIO * get_interval(records)
    for earlier, later in pairwise(records):
        tolerance = min(MINUTE, max_interval / 100) if not earlier.calendar else MINUTE
        if later.start < earlier.end - tolerance or later.end == earlier.end:
            raise InputError(
                f"there are two records for {later}, in {earlier.path} and {later.path}."
            )
        is_gap = later.start - earlier.end > (tolerance if earlier.duration else max_interval)
        if (
            is_gap
            and not earlier.is_climatology
            and not _skips_other_months(earlier, later, months)
        ):
            raise InputError(
                f"there is no record between {format_date(earlier.end, earlier.calendar)} and "
                f"{later}, after {earlier.path}."
            )


def _skips_other_months(earlier: Record, later: Record, months: Collection[int]) -> bool:
    if not months or not earlier.calendar:
        return False
    skipped = range(get_month_numbers(earlier)[-1] + 1, get_month_numbers(later)[0])
    return bool(skipped) and all(month % 12 + 1 not in months for month in skipped)
