"""When a run ends, writes history and writes restarts, in the case's calendar."""

import math
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from itertools import pairwise

from sigmatune.model import InputError, Run
from sigmatune_models.cesm.dates import DAY, YEAR, Date, format_timestamp, get_second_of_day

_SECONDS_PER_OPTION = frozendict(ndays=DAY, nhours=3600, nseconds=1)
_RESTARTS_PER_RUN = 10
"""A killed run loses a tenth of its work at most, and never more than a year."""


@dataclass(frozen=True)
class Schedule:
    """Times are elapsed seconds since `start`."""

    run: Run
    start: Date
    coupling_interval: int
    """The longest of any component. Only at its multiples can they all write restarts."""
    is_branch: bool = False
    """A branch keeps its parent's step count, which history intervals are aligned to."""
    needs_monthly_history: bool = False
    """Whether a component is observed whose history interval is fixed at a month."""

    @cached_property
    def boundaries(self) -> list[int]:
        """The start of the first window, and the end of each.

        A spin-up or length of whole years counts calendar years, which include their leap days.
        """
        nominal = self._nominal_boundaries
        elapsed = [self._add_leap_days(time) for time in nominal]
        first, last = elapsed[0], elapsed[-1]
        if all(time % YEAR == 0 for time in nominal):
            return elapsed
        if (first, last) == (nominal[0], nominal[-1]):
            return nominal
        count = self.run.windows
        return [first + (last - first) * index // count // DAY * DAY for index in range(count)] + [
            last
        ]

    @property
    def length(self) -> int:
        return self.boundaries[-1]

    @property
    def elapsed_run(self) -> Run:
        """The run with its leap days, as its history files record it."""
        discard = None if self.run.discard is None else self.boundaries[0]
        return replace(self.run, length=self.length, discard=discard)

    @property
    def is_monthly(self) -> bool:
        """Whether history is written as the means of calendar months."""
        if self.run.instantaneous or self._month_offsets is None or self._needs_daily_history:
            return False
        return self.needs_monthly_history or self._uses_months or self._has_leap_days

    @property
    def history_interval(self) -> int:
        """The time between records, unless the history `is_monthly`."""
        intervals = [*self.boundaries]
        if self.is_branch:
            intervals += [DAY, get_second_of_day(self.start)]
        if not self.run.instantaneous and (
            self._needs_daily_history or self._uses_months or self._has_leap_days
        ):
            intervals.append(DAY)
        return math.gcd(*intervals)

    def get_date(self, time: int) -> Date:
        return self.start + timedelta(seconds=time)

    def get_time(self, date: Date) -> int:
        return round((date - self.start).total_seconds())

    def get_restart_xml(self) -> dict[str, str]:
        """Return REST_OPTION and REST_N."""
        if self.run.discard is None and not self.run.keep_states:
            return format_interval_xml("REST", 0)
        # MOM6 and CICE do not save a partial month's means in their restarts.
        if (self.is_monthly or self.needs_monthly_history) and (offsets := self._month_offsets):
            longest = max(1, min(offsets[-1] // _RESTARTS_PER_RUN, 12))
            month_count = (
                _find_divisor(math.gcd(*offsets), 1, longest) if self.run.keep_states else 0
            )
            return {"REST_OPTION": "nmonths", "REST_N": str(month_count or longest)}
        return format_interval_xml("REST", self._get_restart_interval())

    def validate(self) -> None:
        """Raise InputError if the run's windows cannot give its observations."""
        if self.needs_monthly_history and (self.run.instantaneous or not self._month_offsets):
            raise InputError(
                "ocean and sea ice are observed from monthly means, so every averaging window must "
                "start and end on the first of a month, and short runs cannot observe them. Use "
                'whole years for long.discard and long.length, and runs = "long".'
            )
        for start, end in () if self.run.instantaneous else pairwise(self.boundaries):
            days = range(start, min(end, start + YEAR), DAY)
            covered = {self.get_date(time).month for time in days}
            for spec in self.run.observe:
                if missing := sorted(set(spec.months) - covered):
                    raise InputError(
                        f"{spec.label} uses month {missing[0]}, which is not in the averaging "
                        f"window from {format_timestamp(self.get_date(start))} to "
                        f"{format_timestamp(self.get_date(end))}. Make every window a whole "
                        "number of years."
                    )

    def _get_restart_interval(self) -> int:
        """Return the time between restarts, or 0 for none."""
        unit = self.coupling_interval
        whole_days = math.lcm(unit, DAY)
        longest = min(self.length // _RESTARTS_PER_RUN, YEAR)
        longest = max(whole_days, longest // whole_days * whole_days)
        if not self.run.keep_states:
            return longest if longest < self.length else 0
        if unit > self.length:
            raise InputError(
                f"a run of {self.length} s cannot save a state: some component writes restarts "
                f"only every {unit} s."
            )
        exact = (
            0 if self._has_leap_days else _find_divisor(math.gcd(*self.boundaries), unit, longest)
        )
        window = self.boundaries[1] - self.boundaries[0]
        return exact or max(unit, min(longest, window) // unit * unit)

    def _add_leap_days(self, time: int) -> int:
        year_count, remainder = divmod(time, YEAR)
        if remainder or (self.start.month, self.start.day) == (2, 29):
            return time
        return self.get_time(self.start.replace(year=self.start.year + year_count))

    @property
    def _nominal_boundaries(self) -> list[int]:
        return [round(time) for time in (self.run.discard or 0, *self.run.window_ends)]

    @property
    def _has_leap_days(self) -> bool:
        return self.boundaries != self._nominal_boundaries

    @property
    def _uses_months(self) -> bool:
        return any(spec.months or spec.by != "period" for spec in self.run.observe)

    @property
    def _needs_daily_history(self) -> bool:
        return any(spec.statistic == "variance" for spec in self.run.observe)

    @cached_property
    def _month_offsets(self) -> list[int] | None:
        """The boundaries in months, or None unless they and the start all begin a month."""
        start, *dates = map(self.get_date, (0, *self.boundaries))
        if any(date.day != 1 or get_second_of_day(date) for date in (start, *dates)):
            return None
        return [12 * (date.year - start.year) + date.month - start.month for date in dates]


def format_interval_xml(prefix: str, seconds: int) -> dict[str, str]:
    """Return `seconds` as the XML variables `prefix`_OPTION and `prefix`_N. 0 means never."""
    option = next(name for name, size in _SECONDS_PER_OPTION.items() if seconds % size == 0)
    count = seconds // _SECONDS_PER_OPTION[option]
    return {f"{prefix}_OPTION": option if count else "never", f"{prefix}_N": str(count or 1)}


def _find_divisor(number: int, unit: int, limit: int) -> int:
    """Return the largest multiple of `unit` up to `limit` that divides `number`, or 0."""
    candidates = range(limit // unit * unit, 0, -unit)
    return next((candidate for candidate in candidates if number % candidate == 0), 0)
