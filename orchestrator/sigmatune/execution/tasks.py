"""Tasks, and their entry points in a thread, a pilot job and a job of their own."""

import json
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil

from sigmatune.execution.parsl_imports import TYPEGUARD_VARIABLE
from sigmatune.execution.placement import (
    CorePool,
    CoreReservation,
    TaskContext,
    find_slots,
    get_allocation,
    needs_launcher,
)
from sigmatune.execution.schedulers.base import FailureCode
from sigmatune.execution.sites import Site

_MAX_WALLTIME_MARGIN_SECONDS = 120
_WALLTIME_MARGIN_FRACTION = 0.1
"""The share of a job's wall time that is reserved for writing restarts."""


@dataclass(frozen=True)
class Task:
    """An idempotent call of `function(context, **arguments)` on the compute side."""

    function: Callable[..., None]
    """A module-level function, which the compute side imports by name."""
    arguments: Mapping[str, Any]
    """JSON-serializable."""
    label: str
    """Unique within the campaign."""
    ranks: int
    estimated_seconds: float | None
    """The estimated wall time, if there is an estimate."""
    log_directory: Path
    """The directory for the log of its job."""
    claim_path: Path
    """Exists once the task has started."""
    result_file: Path
    """Exists once the task has ended."""
    threads: int = 1
    """Cores of each rank."""

    @property
    def core_count(self) -> int:
        return self.ranks * self.threads

    def build_job_command(self, site: Site, walltime_seconds: float) -> str:
        """Return the shell command that runs the task in a job of `walltime_seconds` on `site`."""
        payload = {
            "function": f"{self.function.__module__}:{self.function.__qualname__}",
            "arguments": self.arguments,
            "site": site.to_table(),
            "walltime_seconds": walltime_seconds,
            "ranks": self.ranks,
            "threads": self.threads,
        }
        return shlex.join([sys.executable, "-P", "-m", __name__, json.dumps(payload)])


@dataclass(frozen=True)
class TaskFailure:
    """Why a task ended without writing its result."""

    code: FailureCode
    message: str


def run_in_thread(task: Task, site: Site, cores: CorePool, stop: threading.Event) -> float:
    """Run `task` on a slot of `cores` unless `stop` is set; return its billed core-seconds.

    A launcher command names its cores, so they are reserved first. A task without a launcher
    prepares its inputs while it waits for them.
    """
    with ExitStack() as stack:
        slot = cores.reserve(task.ranks, task.threads)
        if needs_launcher(get_allocation(site), task.ranks):
            offset, reservation = stack.enter_context(slot), CoreReservation(stack)
        else:
            offset, reservation = 0, CoreReservation(slot)
        if stop.is_set():
            return 0
        return _run_task(
            task, TaskContext(site, offset, stop, reservation, task.ranks, task.threads)
        )


def run_in_pilot(task: Task, site: Site) -> float:
    """Run `task` on the slot of this Parsl worker; return its billed core-seconds."""
    os.environ.pop(TYPEGUARD_VARIABLE, None)
    slots = find_slots(get_allocation(site).cores_per_node, task.ranks, task.threads)
    offset = slots[int(os.environ["PARSL_WORKER_RANK"]) % len(slots)].start
    stop = threading.Event()
    return _run_task(task, TaskContext(site, offset, stop, ranks=task.ranks, threads=task.threads))


def schedule_walltime_alarm(walltime_seconds: float) -> float:
    """Schedule SIGALRM shortly before a job's `walltime_seconds`; return its monotonic time."""
    margin = min(_MAX_WALLTIME_MARGIN_SECONDS, _WALLTIME_MARGIN_FRACTION * walltime_seconds)
    deadline = time.monotonic() + walltime_seconds - margin
    signal.setitimer(signal.ITIMER_REAL, walltime_seconds - margin)
    return deadline


def get_job_start_time() -> float:
    """Return when the job script, which this process replaced, started (seconds since epoch)."""
    return min(psutil.Process().create_time(), time.time())


def _run_task(task: Task, context: TaskContext) -> float:
    """Call the function of `task` with `context`, and return its billed core-seconds."""
    task.function(context, **task.arguments)
    return task.core_count * context.billed_seconds


def _run_in_job(payload: Mapping[str, Any]) -> None:
    """Run the task that `Task.build_job_command` encoded as `payload`."""
    stop = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGALRM):
        signal.signal(signal_number, lambda *_: stop.set())
    context = TaskContext(
        Site.parse(payload["site"]),
        offset=0,
        stop=stop,
        reservation=CoreReservation(start_time=get_job_start_time()),
        ranks=payload["ranks"],
        threads=payload["threads"],
        deadline=schedule_walltime_alarm(payload["walltime_seconds"]),
    )
    resolve_name(payload["function"])(context, **payload["arguments"])


if __name__ == "__main__":
    _run_in_job(json.loads(sys.argv[1]))
