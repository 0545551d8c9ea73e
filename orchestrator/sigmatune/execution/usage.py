"""The core-hours that are billed but belong to no member: driver jobs and idle shared cores."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from sigmatune._support.atomic_io import read_json, write_json

USAGE_FILE = "usage.json"
_SAVE_INTERVAL_SECONDS = 60
"""At most this much usage is not recorded if the driver is killed."""


def read_overhead_core_hours(directory: Path) -> float:
    """Return the overhead that the drivers of the campaign in `directory` have recorded."""
    content = read_json(directory / USAGE_FILE)
    return content["overhead_core_hours"] if content else 0.0


class UsageMeter:
    """Measures the charge of shared jobs minus that of the tasks in them. It is thread-safe.

    While it is entered as a context manager, it saves the total periodically and on exit.
    """

    def __init__(self, directory: Path) -> None:
        """Continue from the overhead that is recorded in `directory`."""
        self._directory = directory
        self._initial_core_hours = self._saved_core_hours = read_overhead_core_hours(directory)
        self._charge_functions: list[Callable[[], float]] = []
        self._task_core_seconds = 0.0
        self._active_tasks: dict[Future[Any], tuple[float, float]] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._saver = threading.Thread(target=self._save_periodically, daemon=True)

    @property
    def overhead_core_hours(self) -> float:
        """The campaign's total. Unfinished tasks count as using their cores since submission."""
        charge = sum(get_charge() for get_charge in self._charge_functions)
        with self._lock:
            used = self._task_core_seconds + sum(map(self._estimate_charge, self._active_tasks))
        return self._initial_core_hours + max(0, charge - used) / 3600

    def add_shared_jobs(self, get_charge: Callable[[], float]) -> None:
        """Count jobs for which `get_charge` returns the core-seconds billed so far."""
        self._charge_functions.append(get_charge)

    def add_task(self, future: Future[Any], billed_cores: float) -> None:
        """Count a task on `billed_cores` shared cores, whose `future` gives its core-seconds."""
        with self._lock:
            self._active_tasks[future] = billed_cores, time.monotonic()
        future.add_done_callback(self._finish_task)

    def add_core_seconds(self, core_seconds: float) -> None:
        """Count `core_seconds` that members have used in the driver's own process."""
        with self._lock:
            self._task_core_seconds += core_seconds

    def __enter__(self) -> Self:
        self._saver.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._saver.join()
        self._save_total()

    def _estimate_charge(self, future: Future[Any]) -> float:
        """Return an upper bound on the core-seconds that the task of `future` has used."""
        billed_cores, submit_time = self._active_tasks[future]
        return billed_cores * (time.monotonic() - submit_time)

    def _finish_task(self, future: Future[Any]) -> None:
        """Replace the estimate for the completed `future` by its result, if it has one."""
        with self._lock:
            has_failed = future.exception() is not None
            charge = self._estimate_charge(future) if has_failed else future.result()
            self._task_core_seconds += charge
            del self._active_tasks[future]

    def _save_periodically(self) -> None:
        """Save the total until the meter is closed."""
        while not self._closed.wait(_SAVE_INTERVAL_SECONDS):
            self._save_total()

    def _save_total(self) -> None:
        """Write the total if it has grown. A full disk only delays this."""
        if (core_hours := self.overhead_core_hours) > self._saved_core_hours:
            with suppress(OSError):
                write_json(self._directory / USAGE_FILE, {"overhead_core_hours": core_hours})
                self._saved_core_hours = core_hours
