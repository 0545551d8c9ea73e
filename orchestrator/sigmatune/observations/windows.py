"""Windows of records that are averaged together, and those of a target's period and years."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from sigmatune._support.errors import InputError
from sigmatune.observations.calendars import MINUTE, format_month, get_month_start, get_year_length
from sigmatune.observations.cf.time_axis import MAX_YEAR_LENGTH, Record
from sigmatune.observations.periods import (
    MAX_MONTH_LENGTH,
    get_calendar_months,
    get_interval,
    get_month_numbers,
    infer_bounds,
    split_by_month,
    validate_time_axis,
)

_MAX_SEASON_OVERHANG = 2
"""In days. A seasonal mean may reach this far outside the selected months."""
_MAX_SEASON_LENGTH = 93
"""In days. Longer records do not resolve the seasonal cycle."""
_MAX_YEAR_DRIFT = 4
"""In days. A period this close to whole years is whole years, as months differ in length."""

type WeightedRecord = tuple[Record, float]


@dataclass(frozen=True)
class Window:
    """Records that are averaged together. Only their part from `start` to `end` counts."""

    records: Sequence[Record]
    start: float = -math.inf
    end: float = math.inf
    run_start: tuple[float, str] | None = None
    """The day number and calendar at which a run with dated records began."""

    def compute_weights(self, months: Collection[int]) -> list[WeightedRecord]:
        """Return the records in `months` of the year (all if empty), each with its weight."""
        weights = ((record, self._compute_weight(record, months)) for record in self.records)
        return [(record, weight) for record, weight in weights if weight > 0]

    def balance_seasons(self, weighted: Sequence[WeightedRecord]) -> Sequence[WeightedRecord]:
        """Rescale the result of `compute_weights` so that each time of year counts once.

        In 15 months from January, January to March occur twice, and so get half the weight.
        """
        first, last = self.records[0], self.records[-1]
        interval = get_interval(self.records)
        if not first.calendar or max(interval, first.duration) > _MAX_SEASON_LENGTH:
            return weighted
        start = max(first.start, self.start)
        end = min(last.end if last.duration else last.start + interval, self.end)
        year_length = get_year_length(first.calendar)
        year_count, remainder = divmod(end - start, year_length)
        if not year_count or not _MAX_YEAR_DRIFT < remainder < year_length - _MAX_YEAR_DRIFT:
            return weighted

        def count_occurrences(record: Record) -> float:
            record_end = record.end if record.duration else record.start + interval
            middle = (max(record.start, start) + record_end) / 2
            return year_count + ((middle - start) % year_length < remainder)

        return [(record, weight / count_occurrences(record)) for record, weight in weighted]

    def _compute_weight(self, record: Record, months: Collection[int]) -> float:
        start, end = max(record.start, self.start), min(record.end, self.end)
        if len(months) in (0, 12):
            return end - start if record.duration else 1
        if not record.calendar:
            raise InputError(f"{record.path} has no dates, so months cannot be selected.")
        if not record.duration:
            return float(record.month_number % 12 + 1 in months)
        overlaps = split_by_month(start, end, record.calendar)
        weight = sum(days for month, days in overlaps.items() if month % 12 + 1 in months)
        if record.duration > MAX_MONTH_LENGTH and 0 < weight < end - start - _MAX_SEASON_OVERHANG:
            raise InputError(
                f"the record of {record} in {record.path} covers {record.duration:g} days, which "
                f"include other months than {sorted(months)}."
            )
        return weight


def redistribute_weights(
    weighted: Sequence[WeightedRecord], is_empty: Callable[[Record], bool]
) -> list[WeightedRecord]:
    """Give the weight of each empty record to the others in the same month of the year."""
    totals, kept_totals = defaultdict[int, float](float), defaultdict[int, float](float)
    months = [record.month_number % 12 for record, _ in weighted]
    for month, (record, weight) in zip(months, weighted, strict=True):
        totals[month] += weight
        kept_totals[month] += 0 if is_empty(record) else weight
    return [
        (record, weight * totals[month] / kept_totals[month])
        for month, (record, weight) in zip(months, weighted, strict=True)
        if not is_empty(record)
    ]


type WindowSelector = Callable[[Sequence[Record], Collection[int]], Sequence[Window]]
"""Divides a variable's sorted records into windows, given the months of the year in use."""


def select_all_records(records: Sequence[Record], months: Collection[int]) -> list[Window]:
    """Return one window. Monthly records without bounds count equally."""
    records = infer_bounds(records, month_counts=[3])
    validate_time_axis(records, months or _get_recurring_months(records))
    return [Window(records)]


def select_each_record(records: Sequence[Record], months: Collection[int]) -> list[Window]:
    """Return one window for each record."""
    validate_time_axis(records, months)
    return [Window([record]) for record in records]


def select_last_record(records: Sequence[Record], months: Collection[int]) -> list[Window]:
    """Return one window of the last record."""
    return [Window(records[-1:])]


def _get_recurring_months(records: Sequence[Record]) -> list[int]:
    """Return the months of the year of a series of several years, such as one of summers alone."""
    is_multi_year = records[-1].end - records[0].start > MAX_YEAR_LENGTH
    return get_calendar_months(records) if is_multi_year else []


@dataclass(frozen=True)
class TargetPeriodSelector:
    """Selects a target's period as one window, or each of its whole years."""

    period: range | None
    """Month numbers. None selects all the records."""
    is_yearly: bool = False

    def __call__(self, records: Sequence[Record], months: Collection[int]) -> list[Window]:
        if not records[0].calendar or records[0].is_climatology:
            if self.period:
                raise InputError(
                    f"{records[0].path} has no years, so target.period cannot be used."
                )
            return [] if self.is_yearly else select_all_records(records, months)
        # With `months`, records that are a year apart are means of those months.
        records = infer_bounds(records, month_counts=[1, 3] if months else [1, 3, 12])
        months = months or _get_recurring_months(records)
        available = _get_month_range(records)
        if self.period and not _covers_period(available, self.period, months, records):
            raise InputError(
                f"target.period is not within that of the files, {format_month(available[0])} to "
                f"{format_month(available[-1])}."
            )
        period = self.period or available
        window = _select_months(records, period)
        _validate_window(window, period, months)
        if not self.is_yearly:
            return [window]
        years = (range(first, first + 12) for first in period[::12])
        return [
            _select_months(window.records, year)
            for year in years
            if _covers_period(period, year, months, records)
        ]


def _get_month_range(records: Sequence[Record]) -> range:
    return range(get_month_numbers(records[0])[0], get_month_numbers(records[-1])[-1] + 1)


def _covers_period(
    available: range, period: range, months: Collection[int], records: Sequence[Record]
) -> bool:
    """Return whether `available` has all the `months` of the year that are in `period`."""
    needed = [month for month in period if not months or month % 12 + 1 in months]
    # One stamp stands for all the months of a seasonal mean without bounds.
    is_sparse = not records[0].duration and get_interval(records) > MAX_MONTH_LENGTH
    margin = len(months) - 1 if is_sparse and months else 0
    return not needed or (
        available[0] - margin <= needed[0] and needed[-1] <= available[-1] + margin
    )


def _select_months(records: Sequence[Record], period: range) -> Window:
    start, end = (
        get_month_start(month, records[0].calendar) for month in (period.start, period.stop)
    )
    if records[0].duration:
        selected = [r for r in records if r.end > start + MINUTE and r.start < end - MINUTE]
    else:
        shift = MINUTE if records[0].is_end_stamped else -MINUTE / 100
        selected = [record for record in records if start <= record.start - shift < end]
    return Window(selected, start, end)


def _validate_window(window: Window, period: range, months: Collection[int]) -> None:
    """Refuse a `window` with a gap, at either end of `period` or inside it."""
    records = window.records
    if not records or not _covers_period(_get_month_range(records), period, months, records):
        raise InputError(
            f"records are missing between {format_month(period[0])} and {format_month(period[-1])}."
        )
    validate_time_axis(records, months)
