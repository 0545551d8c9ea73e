"""A member's directory, which has a numbered subdirectory for each attempt.

1/started.json        where, when and with which parameters the model started
1/model.log, 1/run/   the model's output
1/observed.json       the reduced result
1/result.json         how the attempt ended. It is written last, and alone means "finished"
1/lost.json           written by the driver if the attempt vanished without a result
"""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from sigmatune._support.atomic_io import get_last_modified_time, read_json, read_tail, write_json
from sigmatune._support.errors import InputError
from sigmatune._support.records import Key, deserialize_record, serialize_record

_START_FILE, OBSERVATIONS_FILE = "started.json", "observed.json"
SHARED_DIRECTORY = "shared"
"""The campaign's subdirectory in which an adapter passes data from run to run."""
MEANS_DIRECTORY = "means"
"""The campaign's subdirectory with the long runs' time means, each named by its digest."""
NO_PROGRESS, INVALID_OUTPUT, OBSOLETE_OUTPUT = "no_progress", "invalid_output", "obsolete_output"
"""Codes of `AttemptResult` that decide on the next attempt. The first two allow none."""
_RETRY_RESET_FILE = "pardon.json"
_LAST_LINE_COUNT, _MAX_LINE_LENGTH = 5, 200
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f-\x9f]")

type Ending = Literal["finished", "interrupted", "failed", "unstable", "unreduced"]
"""`interrupted` is a fault of the machine. `unreduced` is a complete run with unreadable output."""


@dataclass(frozen=True)
class AttemptResult:
    ending: Annotated[Ending, Key("ending")]
    code: Annotated[str, Key("code")] = ""
    """Identifies the cause for programs. docs/campaigns.md lists the codes."""
    cause: Annotated[str, Key("cause")] = ""
    """Describes the cause for people."""
    note: Annotated[str, Key("note")] = ""
    """What was unusual about a finished run."""
    start_time: Annotated[float, Key("began")] = 0
    seconds: Annotated[float, Key("seconds")] = 0
    core_seconds: Annotated[float, Key("core_seconds")] = 0
    job_id: Annotated[str | None, Key("job")] = None
    last_lines: Annotated[str, Key("last_lines")] = ""
    """The end of the model's log, if the attempt failed."""

    def format_last_lines(self) -> str:
        """Return `last_lines` as an indented paragraph to append to a message, or ""."""
        indented = "".join(f"\n    {line}" for line in self.last_lines.splitlines())
        return indented and f" It ends with:{indented}"


class Attempt:
    """Attempt `number`, counted from 1, of the member in `member_directory`."""

    def __init__(self, member_directory: Path, number: int) -> None:
        self.number = number
        self.path = member_directory / str(number)

    @cached_property
    def run_directory(self) -> Path:
        return self.path / "run"

    @cached_property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @cached_property
    def model_log(self) -> Path:
        return self.path / "model.log"

    def find_log(self) -> Path:
        """Return the model's log, or the job's if the model never started."""
        job_log = self.path.with_suffix(".job.log")
        return job_log if not self.model_log.exists() and job_log.exists() else self.model_log

    def read_last_lines(self) -> str:
        """Return the last few non-empty lines of the log, shortened and without control codes."""
        text = _CONTROL_CHARACTERS.sub("", read_tail(self.find_log()))
        lines = [line[:_MAX_LINE_LENGTH] for line in text.splitlines() if line.strip()]
        return "\n".join(lines[-_LAST_LINE_COUNT:])

    def read_job_id(self) -> str | None:
        """Return the id of the batch job that runs the attempt, if there is one."""
        content = self._read_start_record() or read_json(self.path.with_suffix(".job.json"))
        return content.get("job") if content else None

    def read_start_time(self) -> float | None:
        """Return when the model started, in seconds since the epoch, or None if it has not."""
        content = self._read_start_record()
        return content["time"] if content else None

    def has_started(self) -> bool:
        """Return whether it is running. If claimed with no job, it may be waiting for a core."""
        if not self.path.exists():
            return False
        return (self.path / _START_FILE).exists() or bool(self.read_job_id())

    def read_result(self) -> AttemptResult | None:
        """Return how the attempt ended, or None if it has not."""
        content = read_json(self.result_file) or read_json(self.path / "lost.json")
        return deserialize_record(AttemptResult, content, self.path) if content else None

    def claim(self) -> bool:
        """Create the attempt's directory, and return True for exactly one caller."""
        try:
            self.path.mkdir()
        except FileExistsError, FileNotFoundError:
            return False
        return True

    def write_start_record(self, content: Mapping[str, Any]) -> None:
        """Write `content`, on how the model starts, without fsync, as the model waits for it."""
        write_json(self.path / _START_FILE, content, sync="none")

    def write_observations(self, content: Mapping[str, Any]) -> None:
        """Write `content`, the reduced output. It becomes durable with the attempt's result."""
        write_json(self.path / OBSERVATIONS_FILE, content, sync="file")

    def write_result(self, result: AttemptResult) -> None:
        """End the attempt with `result`."""
        write_json(self.result_file, serialize_record(result))

    def mark_lost(self, cause: str, code: str = "lost") -> AttemptResult:
        """Record that it vanished because of `cause`. The claim keeps a late job from starting."""
        self.claim()
        start_time, seconds, core_count = time.time(), 0.0, 0
        if start := self._read_start_record():
            start_time, core_count = start["time"], start["cores"]
            seconds = max(0, get_last_modified_time(self.path) - start_time)
        result = AttemptResult(
            "interrupted",
            code,
            cause,
            start_time=start_time,
            seconds=seconds,
            core_seconds=core_count * seconds,
            job_id=self.read_job_id(),
        )
        write_json(self.path / "lost.json", serialize_record(result))
        return result

    def _read_start_record(self) -> dict[str, Any] | None:
        """Return it, or None if it is absent or a node's failure has truncated it."""
        with suppress(InputError):
            return read_json(self.path / _START_FILE)
        return None


@dataclass(frozen=True)
class MemberStatus:
    """A snapshot of a member's attempts."""

    ended_attempts: list[tuple[Attempt, AttemptResult]]
    next_attempt: Attempt
    """The attempt that is running, or that would run next."""
    last_reset_number: int
    """Attempts up to this number do not count against the retry limits."""

    @property
    def results(self) -> list[AttemptResult]:
        return [result for _, result in self.ended_attempts]

    @property
    def finished_attempt(self) -> tuple[Attempt, AttemptResult] | None:
        return next((pair for pair in self.ended_attempts if pair[1].ending == "finished"), None)

    @property
    def core_hours(self) -> float:
        return sum(result.core_seconds for result in self.results) / 3600

    @property
    def counted_attempts(self) -> list[tuple[Attempt, AttemptResult]]:
        """The ended attempts since the retry count was last reset."""
        return [pair for pair in self.ended_attempts if pair[0].number > self.last_reset_number]

    @property
    def has_final_failure(self) -> bool:
        """Whether the driver has ruled out further attempts."""
        return any(pair[1].code in (NO_PROGRESS, INVALID_OUTPUT) for pair in self.counted_attempts)

    def add_result(self, result: AttemptResult) -> MemberStatus:
        """Return the status after `next_attempt` has ended with `result`."""
        attempt = self.next_attempt
        next_attempt = Attempt(attempt.path.parent, attempt.number + 1)
        ended_attempts = [*self.ended_attempts, (attempt, result)]
        return MemberStatus(ended_attempts, next_attempt, self.last_reset_number)

    def count_endings(self, *endings: Ending) -> int:
        """Return how many of the `counted_attempts` have one of `endings`."""
        return sum(result.ending in endings for _, result in self.counted_attempts)

    def list_resumable_attempts(self, number: int) -> list[Attempt]:
        """Return the earlier attempts whose output attempt `number` can continue."""
        attempts: list[Attempt] = []
        for attempt, result in self.ended_attempts:
            if attempt.number >= number:
                break
            if result.ending == "unstable" or result.code in (INVALID_OUTPUT, OBSOLETE_OUTPUT):
                attempts.clear()
            elif result.ending != "failed":
                attempts.append(attempt)
        return attempts


class Member:
    """The member whose directory is `path`, which is CAMPAIGN/members/ENSEMBLE/INDEX."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def name(self) -> str:
        """ENSEMBLE/INDEX."""
        return "/".join(self.path.parts[-2:])

    @cached_property
    def campaign_directory(self) -> Path:
        return self.path.parents[2]

    @property
    def initial_status(self) -> MemberStatus:
        """Its status before its directory exists."""
        return MemberStatus([], Attempt(self.path, 1), 0)

    def read_status(self) -> MemberStatus:
        """Read the results of all attempts."""
        names: list[str] = []
        with suppress(FileNotFoundError):
            names = os.listdir(self.path)  # noqa: PTH208  (`status` lists thousands of members)
        numbers = sorted(int(name) for name in names if name.isdecimal())
        attempts = (Attempt(self.path, number) for number in numbers)
        ended = [(attempt, result) for attempt in attempts if (result := attempt.read_result())]
        next_attempt = Attempt(self.path, ended[-1][0].number + 1 if ended else 1)
        was_reset = _RETRY_RESET_FILE in names
        last_reset_number = read_json(self.path / _RETRY_RESET_FILE)["last"] if was_reset else 0
        return MemberStatus(ended, next_attempt, last_reset_number)

    def reject_result(self, cause: str) -> None:
        """Turn the finished attempt into a final failure, because of `cause` in its output."""
        if finished := self.read_status().finished_attempt:
            attempt, result = finished
            last_lines = attempt.read_last_lines()
            failure = replace(result, ending="failed", code=INVALID_OUTPUT, cause=cause)
            attempt.write_result(replace(failure, last_lines=last_lines))

    def reset_retry_count(self) -> None:
        """Stop counting the failures so far, whose cause the user may have fixed."""
        last_number = self.read_status().next_attempt.number - 1
        write_json(self.path / _RETRY_RESET_FILE, {"last": last_number})
