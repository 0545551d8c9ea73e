"""The file that records which submitted jobs have not been seen to end."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.errors import InputError
from sigmatune.execution.schedulers.base import Job

LEDGER_FILE = "jobs.json"
_MAX_ENTRY_AGE_SECONDS = 30 * 86400
"""Older entries are ignored, because schedulers eventually reuse job ids."""


@dataclass(frozen=True)
class LedgerEntry:
    job: Job
    submit_time: float
    """Seconds since the epoch."""


class JobLedger:
    """Lets a later process find and cancel jobs that a stale listing omits. Not thread-safe."""

    def __init__(self, directory: Path | None, scheduler_name: str) -> None:
        """Load the jobs of `scheduler_name` recorded in `directory`; None keeps no file."""
        self._path = directory and directory / LEDGER_FILE
        self._scheduler_name = scheduler_name
        self._removed_ids: set[str] = set()
        self.entries: dict[str, LedgerEntry] = {}
        """By job id."""
        self.load()

    def load(self) -> None:
        """Add the entries that other processes have recorded."""
        with suppress(InputError, OSError):  # without the file, the listing still finds the jobs
            content = self._path and read_json(self._path)
            if not content or content["scheduler"] != self._scheduler_name:
                return
            for row in content["jobs"]:
                is_recent = time.time() - row["submit_time"] < _MAX_ENTRY_AGE_SECONDS
                if is_recent and row["id"] not in self._removed_ids:
                    job = Job(row["id"], row["name"], "queued", server=row["server"])
                    self.entries.setdefault(job.id, LedgerEntry(job, row["submit_time"]))

    def add_job(self, job: Job) -> None:
        """Record that `job` was submitted now. Only the holder of the lease adds to the file."""
        self.entries[job.id] = LedgerEntry(job, time.time())
        self._write_file()

    def save(self) -> None:
        """Merge the entries with those in the file, and write it."""
        self.load()
        self._write_file()

    def remove_job(self, job_id: str) -> None:
        """Drop the ended job `job_id`. The file changes at the next `add` or `save`."""
        if self.entries.pop(job_id, None):
            self._removed_ids.add(job_id)

    def _write_file(self) -> None:
        rows = [
            {
                "id": entry.job.id,
                "name": entry.job.name,
                "server": entry.job.server,
                "submit_time": entry.submit_time,
            }
            for entry in self.entries.values()
        ]
        if self._path and (rows or self._removed_ids):
            with suppress(OSError):  # a full disk must not hide a submission from the caller
                content = {"scheduler": self._scheduler_name, "jobs": rows}
                write_json(self._path, content, sync="file")
