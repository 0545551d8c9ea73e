"""When a member gets another attempt, and how long the driver waits before it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from sigmatune._support.errors import Interrupted
from sigmatune.campaign.members import NO_PROGRESS, Attempt, AttemptResult, MemberStatus
from sigmatune.execution.machine import Machine
from sigmatune.model import ExternalModel

MAX_CONSECUTIVE_FAULTS = 12
"""Machine faults in a row that leave no newer restart, after which the driver stops."""
MAX_STALLED_ATTEMPTS = 2
"""Kills or wall-time limits with no newer restart, after which a member has failed."""
MAX_KILL_COUNT = 20
"""Kills even with newer restarts, which may differ only in a time stamp."""
MAX_ATTEMPT_COUNT = 200
"""Of any kind. At a wall time of 12 hours, this is a run of 100 days."""
_FAULTS_WITHOUT_BACKOFF = 2
_KILL_CODES = ("killed", "out_of_memory")
_WALLTIME_FRACTION = 0.5
"""An attempt that ends with a shared job has reached the wall time if it had this share of it."""


@dataclass
class RetryPolicy:
    """The policy for members of `model` that occupy `core_count` cores each on `machine`."""

    machine: Machine
    model: ExternalModel[Any]
    core_count: int
    _fault_counts: Counter[int] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._get_progress = cache(self.model.progress)

    def is_member_done(self, status: MemberStatus) -> bool:
        """Return whether the member with `status` has finished or exhausted its retries."""
        return (
            status.finished_attempt is not None
            or status.has_final_failure
            or status.count_endings("failed", "unreduced") > self.machine.site.retries
            or status.count_endings("unstable") > len(self.model.fallbacks)
        )

    def abandon_if_stalled(self, status: MemberStatus) -> bool:
        """Record a final failure if the interruptions in `status` lead nowhere; return whether."""
        attempts = status.counted_attempts
        if not attempts or attempts[-1][1].ending != "interrupted":
            return False
        attempt, result = attempts[-1]
        if self._count_stalled_attempts(status) >= MAX_STALLED_ATTEMPTS:
            reason = f"{MAX_STALLED_ATTEMPTS} attempts ended without a newer restart"
        elif sum(other.code in _KILL_CODES for _, other in attempts) >= MAX_KILL_COUNT:
            reason = f"it was killed {MAX_KILL_COUNT} times"
        elif len(attempts) >= MAX_ATTEMPT_COUNT:
            reason = f"it did not finish in {MAX_ATTEMPT_COUNT} attempts"
        else:
            return False
        last_cause = "it reached the wall time" if self._has_timed_out(result) else result.cause
        failure = replace(
            result,
            ending="failed",
            code=NO_PROGRESS,
            cause=f"{reason}. The last time, {last_cause}",
            last_lines=attempt.read_last_lines(),
        )
        attempt.write_result(failure)
        return True

    def compute_backoff(self, member_index: int, status: MemberStatus) -> float:
        """Count the last attempt in `status`, and return the seconds to wait before the next.

        Raises `Interrupted` after `MAX_CONSECUTIVE_FAULTS` faults of the machine.
        """
        attempt, result = status.ended_attempts[-1]
        is_fault = result.ending == "interrupted" and not self._has_advanced(status, attempt)
        fault_count = self._fault_counts[member_index] + 1 if is_fault else 0
        self._fault_counts[member_index] = fault_count
        if fault_count >= MAX_CONSECUTIVE_FAULTS:
            raise Interrupted(
                f"The machine failed {MAX_CONSECUTIVE_FAULTS} consecutive attempts at one member. "
                f"The last time, {result.cause}. See {attempt.find_log()}."
            )
        poll_seconds = self.machine.site.poll
        unit_seconds = poll_seconds if self.machine.scheduler else min(1, poll_seconds)
        return unit_seconds * max(0, fault_count - _FAULTS_WITHOUT_BACKOFF)

    def _count_stalled_attempts(self, status: MemberStatus) -> int:
        """Return the kills and timeouts in `status` since a restart last advanced."""
        stalled_count = 0
        for attempt, result in status.counted_attempts:
            if result.ending == "unstable" or self._has_advanced(status, attempt):
                stalled_count = 0
            elif result.code in _KILL_CODES or self._has_timed_out(result):
                stalled_count += 1
        return stalled_count

    def _has_timed_out(self, result: AttemptResult) -> bool:
        """Return whether `result` ended at the wall time of its own job or of a shared one."""
        if result.code not in ("stopped", "lost") or not self.machine.scheduler:
            return result.code == "timeout"
        walltime_seconds = self.machine.site.get_walltime_limit(self.core_count)
        return result.seconds >= _WALLTIME_FRACTION * walltime_seconds

    def _has_advanced(self, status: MemberStatus, attempt: Attempt) -> bool:
        """Return whether `attempt` left a newer restart than the one that it continued from."""
        earlier = status.list_resumable_attempts(attempt.number)
        previous = max((self._get_progress(other.run_directory) for other in earlier), default=0)
        return self._get_progress(attempt.run_directory) > previous
