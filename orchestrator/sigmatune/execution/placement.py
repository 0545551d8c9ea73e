"""The assignment of an allocation's cores to tasks, and the launcher command that applies it."""

import math
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil

from sigmatune._support.errors import Interrupted
from sigmatune.execution.processes import LaunchedProcess, Process
from sigmatune.execution.queue import create_scheduler, get_current_job_id
from sigmatune.execution.schedulers.base import Allocation, SchedulerUnavailableError
from sigmatune.execution.shell import build_environment
from sigmatune.execution.sites import Site


def get_allocation(site: Site) -> Allocation:
    """Return the resources that this process may use on `site`: its job's, or this host's."""
    scheduler = create_scheduler(site)
    if not (scheduler and scheduler.get_current_job_id()):
        return Allocation((site.cores_per_node or _count_local_cores(),))
    with _interrupt_on_scheduler_error():
        return scheduler.get_cached_allocation()


@contextmanager
def _interrupt_on_scheduler_error() -> Iterator[None]:
    """Raise `Interrupted` if a query fails, or if PBS has removed the node file of an ended job."""
    try:
        yield
    except (SchedulerUnavailableError, OSError) as error:
        raise Interrupted(f"The resources of the current job could not be read: {error}") from None


def get_available_cores_per_node(site: Site) -> list[int]:
    """Return the number of cores on each node that this process may use on `site`."""
    return list(get_allocation(site).cores_per_node)


@cache
def _count_local_cores() -> int:
    """Return the physical cores of this host, limited by this process's CPU affinity."""
    allowed_cpus: list[int] = getattr(psutil.Process(), "cpu_affinity", list)()
    physical_count = psutil.cpu_count(logical=False) or 1
    return min(physical_count, len(allowed_cpus) or physical_count)


def find_slots(cores_per_node: Sequence[int], ranks: int, threads: int = 1) -> list[range]:
    """Return disjoint ranges of core indices that each fit `ranks` ranks of `threads` cores.

    Cores are numbered through the nodes of `cores_per_node`. A slot lies within one node if any
    node is large enough, and is made of whole nodes otherwise. If nothing fits, the only slot is
    the whole allocation.
    """
    core_count = ranks * threads
    node_offsets = [0, *accumulate(cores_per_node)]
    if core_count <= max(cores_per_node):
        return [
            range(start, start + core_count)
            for offset, node_size in zip(node_offsets, cores_per_node, strict=False)
            for start in range(offset, offset + node_size - core_count + 1, core_count)
        ]
    slots, start, rank_capacity = [], 0, 0
    for node_size, end in zip(cores_per_node, node_offsets[1:], strict=True):
        rank_capacity += node_size // threads
        if rank_capacity >= ranks:
            slots.append(range(start, end))
            start, rank_capacity = end, 0
    return slots or [range(node_offsets[-1])]


def needs_launcher(allocation: Allocation, ranks: int) -> bool:
    """Return whether a command of `ranks` ranks needs a launcher to use `allocation`."""
    return ranks > 1 or len(allocation.cores_per_node) > 1 or not allocation.includes_this_process


class CorePool:
    """Reserves the cores of an allocation for concurrent threads."""

    def __init__(self, cores_per_node: Sequence[int]) -> None:
        self._cores_per_node = cores_per_node
        self._busy_cores: set[int] = set()
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, ranks: int, threads: int = 1) -> Iterator[int]:
        """Wait for a free slot of `ranks` ranks of `threads` cores, and yield its first core."""
        slots = find_slots(self._cores_per_node, ranks, threads)

        def find_free_slot() -> range:
            return next(filter(self._busy_cores.isdisjoint, slots), range(0))

        with self._released:
            slot = self._released.wait_for(find_free_slot)
            self._busy_cores.update(slot)
        try:
            yield slot.start
        finally:
            with self._released:
                self._busy_cores.difference_update(slot)
                self._released.notify_all()


class CoreReservation:
    """The interval during which a task holds its cores. It is entered once, around the command."""

    def __init__(
        self, lock: AbstractContextManager[Any] | None = None, start_time: float | None = None
    ) -> None:
        """Hold shared cores only while `lock` is entered, or others from `start_time` on."""
        self.start_time = start_time or time.time()
        self._lock, self._end_time = lock, 0.0

    @property
    def seconds(self) -> float:
        return (self._end_time or time.time()) - self.start_time

    def __enter__(self) -> None:
        if self._lock:
            self._lock.__enter__()
            self.start_time = time.time()

    def __exit__(self, *error: Any) -> None:
        if self._lock:
            self._end_time = time.time()
            self._lock.__exit__(*error)


@dataclass(frozen=True)
class TaskContext:
    """The resources of a task on the compute side."""

    site: Site
    offset: int
    """The index of its first core, counted through the nodes of the allocation."""
    stop: threading.Event
    reservation: CoreReservation = field(default_factory=CoreReservation)
    ranks: int = 1
    threads: int = 1
    """Cores of each rank."""
    deadline: float | None = None
    """If it has a job of its own, the monotonic time at which the wall-time alarm sets `stop`."""

    @cached_property
    def environment(self) -> Mapping[str, str]:
        """The environment variables of builds and models on the site."""
        return build_environment(self.site)

    @property
    def job_id(self) -> str | None:
        return get_current_job_id(self.site)

    @property
    def has_own_job(self) -> bool:
        """Whether the task is the only one in its batch job."""
        return self.deadline is not None

    @property
    def has_timed_out(self) -> bool:
        """Whether its own job has reached the wall-time alarm."""
        return self.deadline is not None and time.monotonic() >= self.deadline

    @property
    def billed_seconds(self) -> float:
        """The time for which the site bills its cores."""
        return self.site.compute_billed_seconds(self.reservation.seconds, self.has_own_job)

    def create_process(
        self,
        argv: Sequence[str],
        directory: Path,
        log: Path,
        variables: Mapping[str, str] = frozendict(),
        use_launcher: bool = True,
    ) -> Process:
        """Prepare `argv` to run in `directory` on the task's cores, with output to `log`.

        `variables` are added to the site's environment. With `use_launcher`, the site's
        launcher starts every rank, unless the task is one rank that can be a child process.
        """
        environment = self.environment
        if self.job_id and (scheduler := create_scheduler(self.site)):
            environment = scheduler.adapt_environment(environment)
        rank_variables = {"OMP_NUM_THREADS": str(self.threads), **self.site.environment}
        if self.threads > 1:
            rank_variables["OMP_NUM_THREADS"] = str(self.threads)
        rank_variables |= variables
        environment = {**environment, **rank_variables}
        if use_launcher and (launcher := self.build_launcher(self.ranks)):
            return LaunchedProcess(launcher, argv, directory, log, environment, rank_variables)
        return Process(argv, directory, log, environment)

    def build_launcher(self, ranks: int) -> list[str]:
        """Return the command prefix that starts `ranks` ranks on the task's cores, if needed."""
        allocation, threads = get_allocation(self.site), self.threads
        if not needs_launcher(allocation, ranks):
            return []
        node_offsets = [0, *accumulate(allocation.cores_per_node)]
        rank_offsets = [0, *accumulate(size // threads for size in allocation.cores_per_node)]
        first_node = bisect_right(node_offsets, self.offset) - 1
        first_core = self.offset - node_offsets[first_node]
        first_rank = rank_offsets[first_node] + first_core // threads
        end_node = min(bisect_right(rank_offsets, first_rank + ranks - 1), len(rank_offsets) - 1)
        node_indices = range(first_node, max(end_node, first_node + 1))
        ranks_per_node = math.ceil(ranks / len(node_indices))
        rank_cores = range(first_core, first_core + ranks_per_node * threads, threads)
        values = {
            "ranks": ranks,
            "threads": threads,
            "nodes": len(node_indices),
            "ranks_per_node": ranks_per_node,
            "offset": first_rank,
            "cpus": ":".join(_format_core_range(core, threads) for core in rank_cores),
            "hosts": "localhost",
        }
        program, *arguments = self.site.launcher
        options = self.site.single_node_options if len(node_indices) == 1 else []
        words = [program, *options, *arguments]
        if not (self.job_id and (scheduler := create_scheduler(self.site))):
            return [word.format(**values) for word in words]
        with _interrupt_on_scheduler_error():
            if any("{hosts}" in word for word in words):
                hosts = scheduler.list_hosts()
                values["hosts"] = ",".join(hosts[index] for index in node_indices)
            launcher = [word.format(**values) for word in words]
            return scheduler.adapt_launcher(launcher, threads, node_indices)


def _format_core_range(first_core: int, core_count: int) -> str:
    """Return `core_count` cores from `first_core` as a binding list does: "4" or "4-7"."""
    return f"{first_core}-{first_core + core_count - 1}" if core_count > 1 else str(first_core)
