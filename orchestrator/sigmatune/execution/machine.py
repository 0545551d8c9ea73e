"""A site with its limits completed, and the sizing of tasks and allocations on it."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Literal

from sigmatune._support.errors import InputError
from sigmatune.execution.placement import find_slots, get_available_cores_per_node
from sigmatune.execution.queue import create_scheduler
from sigmatune.execution.schedulers.base import Scheduler, get_job_threads
from sigmatune.execution.sites import Site
from sigmatune.execution.tasks import get_job_start_time

ExecutionMode = Literal["here", "queue"]
"""Tasks run on the cores that this process has, or are submitted to the scheduler."""

PILOT_IDLE_TIMEOUT_SECONDS = 20
"""A pilot job that has had no task for this long is cancelled."""
_DEFAULT_MAX_NODES = 8
_DEFAULT_WALLTIME_SECONDS, _MAX_DEFAULT_WALLTIME_SECONDS = 12 * 3600, 2 * 86400
_MAX_OVERSUBSCRIBED_CORES = 128
"""Without a scheduler, a member may exceed the host's cores by this many, as in a trial run."""
_MIN_PARALLEL_EFFICIENCY = 0.6
_MAKESPAN_TOLERANCE = 1.15
"""Fewer ranks are preferred if they lengthen a round by at most this factor."""


def complete_site(site: Site) -> Site:
    """Return `site` with its omitted limits queried from the scheduler.

    May raise `SchedulerUnavailableError`.
    """
    scheduler = create_scheduler(site)
    if not scheduler:
        return site
    if site.needs_account and not site.account:
        raise InputError(
            "This site charges jobs to an account. Write a file with the two lines "
            'extends = "SITE" and account = "PROJECT", and pass that file to --site.'
        )
    limits = {} if site.cores_per_node and site.walltime else scheduler.query_limits()
    cores_per_node = site.cores_per_node or limits.get("cores_per_node")
    if not cores_per_node:
        raise InputError("PBS does not report a queue's node size: set cores_per_node in the site.")
    max_nodes = min(_DEFAULT_MAX_NODES, limits.get("max_nodes", math.inf))
    walltime = min(limits.get("walltime", _DEFAULT_WALLTIME_SECONDS), _MAX_DEFAULT_WALLTIME_SECONDS)
    return site.model_copy(
        update={
            "cores_per_node": cores_per_node,
            "max_nodes": site.max_nodes or max_nodes,
            "walltime": site.walltime or walltime,
            "exclusive": site.exclusive or bool(limits.get("exclusive")),
        }
    )


class Machine:
    """The cores that a driver can use, and what they cost."""

    def __init__(self, site: Site, mode: ExecutionMode | None = None) -> None:
        """Use the completed `site` in `mode`: by default "queue", unless this is inside a job."""
        self.site = site
        self.scheduler: Scheduler | None = create_scheduler(site)
        is_outside_job = self.scheduler and not self.scheduler.get_current_job_id()
        self.mode = mode or ("queue" if is_outside_job else "here")
        self._own_job_core_count = 0  # read now, as PBS removes the node file of a deleted job
        if self.scheduler and not is_outside_job and (threads := get_job_threads()):
            core_count = sum(get_available_cores_per_node(site))
            shape = self.scheduler.compute_job_shape(core_count, threads)
            self._own_job_core_count = shape.billed_core_count

    @property
    def nodes(self) -> list[int]:
        """The number of cores on each node that the campaign may use."""
        if self.mode == "here":
            return get_available_cores_per_node(self.site)
        assert self.site.cores_per_node
        assert self.site.max_nodes
        return [self.site.cores_per_node] * self.site.max_nodes

    def count_charged_cores(self, ranks: int, own_job: bool, threads: int = 1) -> int:
        """Return the cores billed for `ranks` ranks of `threads` cores, in an `own_job` or not."""
        if self.scheduler and own_job and self.mode == "queue":
            return self.scheduler.compute_job_shape(ranks * threads, threads).billed_core_count
        return ranks * threads

    def compute_driver_charge(self) -> float:
        """Return the core-seconds billed so far for this process's job, if `submit` queued it."""
        if not self._own_job_core_count:
            return 0
        seconds = self.site.compute_billed_seconds(time.time() - get_job_start_time(), True)
        return self._own_job_core_count * seconds

    def choose_ranks(
        self,
        rank_counts: Sequence[int],
        estimate_seconds: Callable[[int], float | None],
        member_count: int,
        own_jobs: bool,
        threads: int = 1,
    ) -> int:
        """Return the efficient entry of `rank_counts` that completes `member_count` runs soonest.

        `estimate_seconds` gives the wall time of a run for a rank count. `own_jobs` is whether
        each run is billed as a job, and `threads` is the number of cores of each rank.
        """
        nodes = self.nodes
        wall_times = {
            ranks: seconds for ranks in rank_counts if (seconds := estimate_seconds(ranks))
        }
        if len(wall_times) < 2:
            ranks = rank_counts[-1]
            self._validate_size(ranks, threads)
            return ranks
        cores = {ranks: self.count_charged_cores(ranks, own_jobs, threads) for ranks in wall_times}
        costs = {ranks: seconds * cores[ranks] for ranks, seconds in wall_times.items()}
        makespans = {
            ranks: seconds * math.ceil(member_count / len(find_slots(nodes, cores[ranks])))
            for ranks, seconds in wall_times.items()
            if costs[ranks] * _MIN_PARALLEL_EFFICIENCY <= min(costs.values())
        }
        max_makespan = _MAKESPAN_TOLERANCE * min(makespans.values())
        return min(ranks for ranks, makespan in makespans.items() if makespan <= max_makespan)

    def plan_allocation(self, member_count: int, ranks: int, threads: int = 1) -> tuple[int, int]:
        """Return how many of `member_count` members run at once, and the cores to request.

        Each member has `ranks` ranks of `threads` cores. An allocation that exceeds one node is
        made of whole nodes, so that the scheduler cannot split a slot between nodes.
        """
        slots = find_slots(self.nodes, ranks, threads)[:member_count]
        core_count, node_size = slots[-1].stop, self.nodes[0]
        if core_count > node_size:
            core_count = math.ceil(core_count / node_size) * (node_size - node_size % threads)
        return len(slots), core_count

    def _validate_size(self, ranks: int, threads: int) -> None:
        """Raise `InputError` if a member of `ranks` ranks of `threads` cores cannot run."""
        nodes = self.nodes
        if self.scheduler:
            fits = ranks <= sum(node_size // threads for node_size in nodes)
            advice = "Increase the site's max_nodes, or request a larger allocation."
        else:
            fits = ranks * threads <= sum(nodes) + _MAX_OVERSUBSCRIBED_CORES
            advice = "Reduce model.ranks or model.threads, or choose a cluster with --site."
        if not fits:
            raise InputError(
                f"A member needs {ranks * threads} cores (ranks = {ranks}, threads = {threads}), "
                f"but only {sum(nodes)} are available. {advice}"
            )
