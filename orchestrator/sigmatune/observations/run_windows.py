"""A run's averaging period, and the refusal of output that does not cover the run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from sigmatune._support.errors import InputError
from sigmatune.observations.calendars import MINUTE, add_months
from sigmatune.observations.cf.time_axis import Record
from sigmatune.observations.periods import (
    get_calendar_months,
    get_interval,
    infer_bounds,
    validate_time_axis,
)
from sigmatune.observations.windows import Window, select_all_records, select_last_record

_DAYS_PER_YEAR = 365
"""The year of a run's `length`."""
_ROUND_OFF = 1e-6
"""Relative to a run's length: the error of its single-precision time stamps."""
_NEGLIGIBLE_FRACTION = 0.05
"""Of the averaging period. One interval this short may be missing after records stamped from 0."""
_MONTH_LENGTH_RATIO = 31 / 28
"""The first interval between snapshots may exceed the shortest by this factor."""
_MIN_UNEQUAL_WINDOW_SIZE = 50
"""Windows of this many records have nearly equal weights, even if some have one more."""


@dataclass(frozen=True)
class RunWindowSelector:
    """Selects a run's averaging period, and refuses output that does not cover the run.

    Times are in days, or in the files' own numbers if their time has no unit.
    """

    length: float
    discard: float | None
    """None selects the final record."""
    window_count: int = 1
    is_sampled: bool = False
    """Whether only the last record of each window counts."""
    has_optional_windows: bool = False
    """Whether records that do not divide into equal windows form one window instead."""

    def __call__(self, records: Sequence[Record], months: Collection[int]) -> list[Window]:
        is_whole_climatology = records[0].is_climatology and len(get_calendar_months(records)) == 12
        allows_one_window = self.window_count == 1 or self.has_optional_windows
        if allows_one_window and (records[0].is_static or is_whole_climatology):
            return select_all_records(records, months)  # The model has done the averaging.
        if self.discard is None:
            self._validate_final_record(records)
            return select_last_record(records, months)
        records = self._add_missing_bounds(records)
        run_start = self._find_run_start(records)
        self._validate_end(records, run_start)
        start = self._add_duration(run_start, self.discard, records)
        margin = _ROUND_OFF * self.length
        kept = [record for record in records if record.end > start + margin]
        self._validate_start(kept, start, get_interval(records))
        validate_time_axis(kept, months)
        date = (run_start, kept[0].calendar) if kept[0].calendar else None
        return [Window(part, start, run_start=date) for part in self._split_records(kept)]

    def _counts_from_origin(self, records: Sequence[Record]) -> bool:
        """Return whether the time axis counts from the start of the run, and not from an epoch."""
        first, last = records[0], records[-1]
        run_end = self._add_duration(first.origin, self.length, records)
        return first.origin <= first.start and last.end <= run_end + self._get_tolerance(records)

    def _find_run_start(self, records: Sequence[Record]) -> float:
        """Return the origin of the time axis if it counts from there, else the output's start."""
        first = records[0]
        if self._counts_from_origin(records):
            return first.origin
        if first.duration or self._is_complete(records, first.start):
            return first.start
        return first.start - get_interval(records)  # The initial state was not written.

    def _add_missing_bounds(self, records: Sequence[Record]) -> Sequence[Record]:
        """Give bounds to means that are stamped before the end of their intervals."""
        first, interval = records[0], get_interval(records)
        if first.duration or self.is_sampled:
            return records
        is_end_stamped = self._is_complete(records, first.origin, tolerance=MINUTE)
        if first.is_end_stamped or not (is_end_stamped or self._is_complete(records, first.start)):
            records = infer_bounds(records, month_counts=[1, 3, 12])
        is_negligible = interval <= _NEGLIGIBLE_FRACTION * (self.length - (self.discard or 0))
        if records[0].duration or is_end_stamped or first.start != first.origin:
            return records
        if is_negligible or first.is_mean:
            return [replace(record, end=record.start + interval) for record in records]
        return records

    def _add_duration(self, time: float, duration: float, records: Sequence[Record]) -> float:
        """Add `duration` to `time`. Whole years are the calendar's if the output ends on one."""
        calendar, end = records[0].calendar, records[-1].end
        if not calendar or self.length % _DAYS_PER_YEAR or duration % _DAYS_PER_YEAR:
            return time + duration
        if abs(time + self.length - end) < MINUTE:
            return time + duration
        return add_months(time, 12 * duration / _DAYS_PER_YEAR, calendar)

    def _get_tolerance(self, records: Sequence[Record]) -> float:
        """Return the time that may be missing, since an unfinished interval is never written."""
        interval = get_interval(records) if len(records) > 1 else 0
        return interval / 2 + _ROUND_OFF * self.length

    def _is_complete(
        self, records: Sequence[Record], run_start: float, tolerance: float | None = None
    ) -> bool:
        run_end = self._add_duration(run_start, self.length, records)
        return abs(records[-1].end - run_end) <= (tolerance or self._get_tolerance(records))

    def _validate_end(self, records: Sequence[Record], run_start: float) -> None:
        first, last = records[0], records[-1]
        # Snapshots that count from an epoch might begin with the initial state.
        may_end_in_spin_up = not self._counts_from_origin(records) and last.end - first.start <= (
            self.discard or 0
        )
        if not self._is_complete(records, run_start) or may_end_in_spin_up:
            covered = last.end - (first.start if run_start != first.origin else run_start)
            unit = "days" if first.calendar else "days or time units"
            if covered > self.length:
                raise InputError(
                    f"the output covers {covered:g} {unit} up to {last.path}, which is more than "
                    f"the run's {self.length:g}. The model's own length must equal long.length."
                )
            raise InputError(
                f"the output ends in {last.path} after {covered:g} of the run's {self.length:g} "
                f"{unit}. Unless the model stopped early, count time from the run's start, and "
                "stamp a mean without bounds with the end of its interval."
            )

    def _validate_final_record(self, records: Sequence[Record]) -> None:
        """Refuse a final state that is too early. A single one on an epoch cannot be checked."""
        if not records[0].is_static and (len(records) > 1 or self._counts_from_origin(records)):
            self._validate_end(records, self._find_run_start(records))

    def _validate_start(self, kept: Sequence[Record], start: float, interval: float) -> None:
        if not kept:
            raise InputError(f"the output has no record after the spin-up of {self.discard:g}.")
        first, margin = kept[0], _ROUND_OFF * self.length + MINUTE
        allowed_delay = (
            margin if first.duration else (interval or self.length) * _MONTH_LENGTH_RATIO + margin
        )
        if first.start > start + allowed_delay:
            raise InputError(f"the output lacks the start of the averaging period, before {first}.")
        if len(kept) == 1 and first.start < start - margin:
            raise InputError(
                f"the only record after the spin-up, of {first} in {first.path}, includes part "
                "of the spin-up."
            )

    def _split_records(self, records: Sequence[Record]) -> list[Sequence[Record]]:
        window_size, remainder = divmod(len(records), self.window_count)
        if self.has_optional_windows and remainder and window_size < _MIN_UNEQUAL_WINDOW_SIZE:
            return [records]
        if not window_size:
            raise InputError(
                f"the run needs {self.window_count} records after the spin-up, and there are "
                f"{len(records)}. Write output more often, or ask for fewer windows or samples."
            )
        ends = [len(records) * index // self.window_count for index in range(self.window_count + 1)]
        return [
            records[end - 1 if self.is_sampled else begin : end] for begin, end in pairwise(ends)
        ]
