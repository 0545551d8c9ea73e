"""Pilot jobs: Parsl workers that hold the cores on which short members are packed."""

import os
import shlex
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

import psutil
from parsl.executors import HighThroughputExecutor
from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD
from parsl.executors.status_handling import BlockProviderExecutor
from parsl.jobs.states import JobState, JobStatus
from parsl.providers.base import ExecutionProvider

from sigmatune._support.atomic_io import read_tail
from sigmatune._support.errors import InputError, Interrupted, SigmatuneError
from sigmatune.execution.parsl_imports import TYPEGUARD_VARIABLE
from sigmatune.execution.queue import PILOT_JOB, JobQueue
from sigmatune.execution.schedulers.base import Job, JobRequest
from sigmatune.execution.sites import Site

_PARSL_STATES = frozendict(
    queued=JobState.PENDING, running=JobState.RUNNING, ended=JobState.COMPLETED
)
_EXTERNAL_FAILURE_CODES = ("cancelled", "node_failure", "preempted", "timeout")
"""A pilot that ended for one of these reasons is no evidence of a misconfigured site."""
_MAX_UNCONNECTED_PILOTS = 4
_DRAIN_FRACTION = 0.8
"""A pilot accepts no new task after this share of its wall time."""
_WORKER_POOL_MODULE = "parsl.executors.high_throughput.process_worker_pool"
_INTERCHANGE_MODULE = "sigmatune.execution.interchange"


class PilotProvider(ExecutionProvider):
    """A Parsl provider that submits one pilot job at a time through the campaign's `JobQueue`.

    Parsl's Slurm and PBS providers quote no path, query the scheduler on their own, treat a job
    that is not yet listed as finished, and submit again when only the reply was lost.
    """

    def __init__(self, queue: JobQueue, template: JobRequest) -> None:
        """Submit pilots to `queue` with the size, wall time and log of `template`."""
        self.min_blocks, self.init_blocks, self.max_blocks = 0, 0, 1
        self.nodes_per_block, self.parallelism = 1, 1.0
        self.cores_per_node = self.mem_per_node = self.script_dir = None
        self._queue, self._template = queue, template
        self._jobs: dict[object, Job] = {}
        self._submit_error: SigmatuneError | None = None

    @property
    def label(self) -> str:
        return self._queue.scheduler.site.scheduler

    @property
    def status_polling_interval(self) -> int:
        return 1

    def submit(self, command: str, tasks_per_node: int, job_name: str = "") -> str:
        """Submit a pilot that runs `command`, and return its job id."""
        name = self._queue.build_job_name(f"{PILOT_JOB}{time.time_ns():x}")
        try:
            job = self._queue.submit(replace(self._template, name=name, command=command))
        except SigmatuneError as error:
            self._submit_error = error
            raise
        self._jobs[job.id] = job
        return job.id

    def status(self, job_ids: Sequence[object]) -> list[JobStatus]:
        """Return the state of each pilot in `job_ids`."""
        for job_id in job_ids:
            self._jobs[job_id] = self._queue.update_job(self._jobs[job_id])
        return [JobStatus(_PARSL_STATES[self._jobs[job_id].state]) for job_id in job_ids]

    def cancel(self, job_ids: Sequence[object]) -> list[bool]:
        """Request the cancellation of `job_ids`. The task pool confirms it on exit."""
        if job_ids:
            self._queue.request_cancellation([self._jobs[job_id] for job_id in job_ids])
        return [True for _ in job_ids]

    def compute_charge(self) -> float:
        """Return the core-seconds that the site has billed for all pilots so far."""
        scheduler, template = self._queue.scheduler, self._template
        shape = scheduler.compute_job_shape(template.core_count, template.threads)
        run_times = [self._queue.get_run_seconds(job.id) for job in list(self._jobs.values())]
        return shape.billed_core_count * sum(
            scheduler.site.compute_billed_seconds(seconds, is_whole_job=True)
            for seconds in run_times
            if seconds
        )

    def handle_errors(self, executor: BlockProviderExecutor, blocks: dict[str, JobStatus]) -> None:
        """Fail the tasks of `executor` if a pilot was rejected or its `blocks` never connect."""
        if executor.bad_state_is_set:
            return
        if self._submit_error:
            executor.set_bad_state_and_fail_all(self._submit_error)
            return
        states = [
            blocks[block_id].state
            for block_id in sorted(blocks, key=int)
            if (job := self._jobs.get(executor.blocks_to_job_id.get(block_id)))
            and job.failure_code not in _EXTERNAL_FAILURE_CODES
        ]
        if states[-_MAX_UNCONNECTED_PILOTS:] == [JobState.MISSING] * _MAX_UNCONNECTED_PILOTS:
            log = self._template.log
            executor.set_bad_state_and_fail_all(
                Interrupted(
                    f"{_MAX_UNCONNECTED_PILOTS} consecutive pilot jobs ended without connecting to "
                    f"the driver at {_resolve_address(self._queue.scheduler.site)}. Check the "
                    f"site's address and modules. {log} ends: {read_tail(log, 300)}"
                )
            )

    def create_executor(self, label: str, worker_count: int) -> HighThroughputExecutor:
        """Return the executor `label`, whose `worker_count` workers run on a pilot's first node."""
        site = self._queue.scheduler.site
        pool_command = shlex.join(
            ["env", f"{TYPEGUARD_VARIABLE}=1", sys.executable, "-P", "-m", _WORKER_POOL_MODULE]
        )
        pool_command = pool_command.replace("{", "{{{{").replace("}", "}}}}")  # formatted twice
        # The job starts in the log's directory, so Parsl's paths can be relative and unquoted.
        pool_arguments = DEFAULT_LAUNCH_CMD.partition(" ")[2]
        pool_arguments = pool_arguments.replace("{cert_dir}", f"{label}/certificates")
        pool_arguments = pool_arguments.replace("{logdir}", label)
        interchange_command = [sys.executable, "-P", "-m", _INTERCHANGE_MODULE, str(os.getpid())]
        return HighThroughputExecutor(
            label=label,
            provider=self,
            address=_resolve_address(site),
            encrypted=True,
            max_workers_per_node=worker_count,
            cores_per_worker=1e-3,  # a worker only waits for its member
            launch_cmd=f"{pool_command} {pool_arguments}",
            interchange_launch_cmd=interchange_command,
            heartbeat_period=max(1, round(site.poll)),
            heartbeat_threshold=max(15, round(6 * site.poll)),
            drain_period=max(1, round(_DRAIN_FRACTION * self._template.walltime_seconds)),
            address_probe_timeout=30,
            block_error_handler=self.handle_errors,
        )


def _resolve_address(site: Site) -> str:
    """Return the literal IPv4 address of `site`; without one, Parsl would probe the network."""
    if site.address and site.address[0].isdigit():
        return site.address
    if site.address:
        for interface_address in psutil.net_if_addrs().get(site.address, []):
            if interface_address.family == socket.AF_INET:
                return interface_address.address
        raise InputError(f"The site's address = {site.address!r} has no IPv4 address.")
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        raise InputError("This host's name does not resolve. Set address in the site.") from None
