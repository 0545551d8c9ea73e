"""Enforcing `budget.core_hours` within a round, member by member."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from sigmatune._support.errors import SigmatuneError
from sigmatune.campaign.members import Attempt, Member, MemberStatus
from sigmatune.execution.machine import Machine

_OVERSHOOT_FRACTION = 0.5
"""The share of one member's cost by which a round may pass the limit in order to finish."""
_STOP_SECONDS = 2
"""For how long a batch job is billed after the driver has decided to cancel it."""
_CHECK_INTERVAL_SECONDS, _QUEUE_CHECK_INTERVAL_SECONDS = 0.05, 1
_MAX_READS_PER_QUEUE_CHECK = 3
"""The limit on reads of queued members' files, which spares a parallel filesystem."""


class BudgetExhaustedError(SigmatuneError):
    """The round under way cannot be finished within `budget.core_hours`."""


@dataclass
class CoreHourAccount:
    """The `limit` of one round, which starts after `get_other_charges()` core-hours are spent."""

    limit: float
    get_other_charges: Callable[[], float]
    """Returns the core-hours of earlier rounds, of driver jobs and of idle cores."""
    expected_run_cost: float = 0
    """The core-hours of one run before any has been measured in this round, or 0 if unknown."""
    member_costs: dict[str, float] = field(default_factory=dict)
    """The core-hours of the ended attempts of each member of this round, by its name."""

    @property
    def total(self) -> float:
        """All core-hours but those of running attempts."""
        return self.get_other_charges() + sum(self.member_costs.values())


class AdmissionControl:
    """Decides which members of an ensemble, on `charged_cores` each, `account` can pay for."""

    def __init__(
        self, account: CoreHourAccount, machine: Machine, charged_cores: int, member_count: int
    ) -> None:
        self._account, self._machine, self._charged_cores = account, machine, charged_cores
        self._unfinished_count = member_count
        self._finished_costs: list[float] = []
        self._active_attempts: dict[str, Attempt] = {}
        self._start_times: dict[str, float] = {}
        self._check_time = 0.0

    def record_status(self, member: Member, status: MemberStatus, is_done: bool) -> None:
        """Charge the ended attempts in the `status` of `member`, which has no active one."""
        self._account.member_costs[member.name] = status.core_hours
        self._active_attempts.pop(member.name, None)
        self._start_times.pop(member.name, None)
        self._unfinished_count -= is_done
        if status.finished_attempt:
            self._finished_costs.append(status.core_hours)

    def admit_attempt(self, member: Member, attempt: Attempt) -> bool:
        """Return whether `attempt` of `member` may start now, and if so count it as active.

        Raises `BudgetExhaustedError` if it may not and no active attempt can change that.
        """
        remaining = self._ceiling - self._account.total
        if run_cost := self._run_cost:
            is_affordable = run_cost * self._unfinished_count <= remaining
        else:
            is_affordable = len(self._active_attempts) < self._count_safe_members(remaining)
        if is_affordable or attempt.read_job_id():  # an earlier driver submitted it
            self._active_attempts[member.name] = attempt
            return True
        if not self._active_attempts:
            raise BudgetExhaustedError
        return False

    def enforce_limit(self) -> None:
        """Raise `BudgetExhaustedError` if the active attempts take the total past the limit."""
        self._read_start_times()
        seconds = sum(time.time() - start_time for start_time in self._start_times.values())
        if self._account.total + self._convert_seconds(seconds) > self._ceiling:
            raise BudgetExhaustedError

    def _read_start_times(self) -> None:
        """Find out which active attempts have started, within the limits on reads."""
        is_queued = self._machine.mode == "queue"
        interval = _QUEUE_CHECK_INTERVAL_SECONDS if is_queued else _CHECK_INTERVAL_SECONDS
        if time.monotonic() - self._check_time < interval:
            return
        self._check_time = time.monotonic()
        unstarted_names = [name for name in self._active_attempts if name not in self._start_times]
        for name in unstarted_names[: _MAX_READS_PER_QUEUE_CHECK if is_queued else None]:
            attempt = self._active_attempts.pop(name)
            self._active_attempts[name] = attempt  # moved last, so that all are read in turn
            if start_time := attempt.read_start_time():
                self._start_times[name] = start_time

    @property
    def _run_cost(self) -> float:
        """The core-hours of one member, or 0 while they are unknown."""
        costs = self._finished_costs
        return fmean(costs) if costs else self._account.expected_run_cost

    @property
    def _ceiling(self) -> float:
        """The total at which members are stopped, so that it ends within one member's cost."""
        job_count = len(self._active_attempts) if self._machine.mode == "queue" else 0
        stop_cost, run_cost = self._convert_seconds(job_count * _STOP_SECONDS), self._run_cost
        return self._account.limit + min(_OVERSHOOT_FRACTION * run_cost, run_cost - stop_cost)

    def _count_safe_members(self, remaining: float) -> int:
        """Return how many members of unknown cost may be active with `remaining` core-hours."""
        machine = self._machine
        if remaining <= 0:
            return 0
        if machine.mode == "here":
            return max(1, sum(machine.nodes) // self._charged_cores)
        worst_cost = self._convert_seconds(machine.site.get_walltime_limit(self._charged_cores))
        return max(1, int(remaining / worst_cost))

    def _convert_seconds(self, seconds: float) -> float:
        """Return the core-hours that one member is billed for `seconds` of wall time."""
        return self._machine.site.charge_factor * self._charged_cores * seconds / 3600
