"""Mutual exclusion between drivers.

The lease is the highest-numbered directory in `lease/`. Acquiring it means creating the next
number, which only one contender can do. Cluster filesystems do not reliably support `flock`.
"""

import getpass
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

lazy import psutil

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.errors import InputError
from sigmatune._support.records import Key, deserialize_record, serialize_record

HEARTBEAT_SECONDS = 5
LEASE_TIMEOUT_SECONDS = 120
"""An owner on another host counts as dead after this long without a heartbeat."""
_OWNER_FILE = "owner.json"


@dataclass(frozen=True)
class LeaseOwner:
    user: Annotated[str, Key("user")]
    host: Annotated[str, Key("host")]
    pid: Annotated[int, Key("pid")]
    process_start_time: Annotated[float, Key("born")]
    """Seconds since boot. It distinguishes the process from a later one with the same pid."""
    job_id: Annotated[str | None, Key("job")]
    location: Annotated[tuple[str, int], Key("place")]
    """The path and inode of `lease/`. Both differ in a copy of the campaign."""

    def __str__(self) -> str:
        job = f", job {self.job_id}" if self.job_id else ""
        return f"{self.user} on {self.host} (process {self.pid}{job})"


class Lease:
    """The lease of `campaign_directory`. `has_job_ended` arguments take a scheduler's job id."""

    def __init__(self, campaign_directory: Path) -> None:
        self._directory = campaign_directory / "lease"
        self._held_directory: Path | None = None

    def find_owner(
        self, has_job_ended: Callable[[str], bool] = lambda _: False
    ) -> LeaseOwner | None:
        """Return the live driver, or None if the lease is free."""
        return self._find_owner_of(self._get_latest_number(), has_job_ended)

    def acquire(self, job_id: str | None, has_job_ended: Callable[[str], bool]) -> None:
        """Take the lease for this process, in job `job_id`. Raise `InputError` if it is held."""
        self._directory.mkdir(exist_ok=True)
        while not self._held_directory:
            latest_number = self._get_latest_number()
            if owner := self._find_owner_of(latest_number, has_job_ended):
                raise InputError(
                    f"{self._directory.parent} is being driven by {owner}. "
                    "Follow it with `sigmatune status`, or stop it with `sigmatune cancel`."
                )
            staging_directory = self._directory / f".{uuid.uuid4().hex}"
            staging_directory.mkdir()
            try:
                record = serialize_record(self._build_owner(job_id))
                write_json(staging_directory / _OWNER_FILE, record)
                next_directory = self._directory / str(latest_number + 1)
                self._held_directory = staging_directory.rename(next_directory)
            except OSError:
                shutil.rmtree(staging_directory)
                if self._get_latest_number() == latest_number:  # no contender explains the error
                    raise

    def renew(self) -> bool:
        """Record a heartbeat, and return whether this process still holds the lease."""
        assert self._held_directory
        os.utime(self._held_directory / _OWNER_FILE)
        return self._get_latest_number() == int(self._held_directory.name)

    def release(self) -> None:
        """Free the lease by a rename, which succeeds on a full disk too."""
        if self._held_directory:
            (self._held_directory / _OWNER_FILE).rename(self._held_directory / "released.json")
            self._held_directory = None

    def _get_latest_number(self) -> int:
        return max((int(path.name) for path in self._directory.glob("[0-9]*")), default=0)

    def _get_location(self) -> tuple[str, int]:
        return str(self._directory), self._directory.stat().st_ino

    def _build_owner(self, job_id: str | None) -> LeaseOwner:
        pid, user, host = os.getpid(), getpass.getuser(), socket.gethostname()
        start_time = _get_process_start_time(pid) or 0
        return LeaseOwner(user, host, pid, start_time, job_id, self._get_location())

    def _find_owner_of(
        self, number: int, has_job_ended: Callable[[str], bool]
    ) -> LeaseOwner | None:
        """Return the live owner of lease `number`. An unreadable record is free only if expired."""
        path = self._directory / str(number) / _OWNER_FILE
        try:
            is_expired = time.time() - path.stat().st_mtime > LEASE_TIMEOUT_SECONDS
        except FileNotFoundError:
            return None
        try:
            if (content := read_json(path)) is None:  # released just now
                return None
            owner = deserialize_record(LeaseOwner, content, path)
        except InputError:
            if is_expired:
                return None
            raise
        locations = zip(owner.location, self._get_location(), strict=True)
        if all(stored != actual for stored, actual in locations):
            return None
        if owner.host == socket.gethostname():
            start_time = _get_process_start_time(owner.pid)
            is_alive = start_time is not None and abs(start_time - owner.process_start_time) < 1
        else:
            is_alive = not is_expired and not (owner.job_id and has_job_ended(owner.job_id))
        return owner if is_alive else None


def _get_process_start_time(pid: int) -> float | None:
    """Return when the live process `pid` started, counted from boot so that no clock moves it."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None
