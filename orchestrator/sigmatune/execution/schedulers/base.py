"""The interface and the job script that Slurm and PBS Pro share."""

import math
import os
import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from sigmatune._support.errors import InputError
from sigmatune.execution.shell import build_setup_lines, needs_login_shell
from sigmatune.execution.sites import Site

COMMAND_TIMEOUT_SECONDS = 60

JOB_THREADS_VARIABLE = "SIGMATUNE_JOB_THREADS"
"""Set by our job scripts to the cores of each task. A user's own allocation does not have it."""

FailureCode = Literal[
    "out_of_memory", "timeout", "cancelled", "node_failure", "preempted", "failed", "lost"
]
"""Why a job ended early. "lost" means that the scheduler reported no reason."""


class SchedulerUnavailableError(Exception):
    """A scheduler command failed and may succeed later. The request may have taken effect."""


@dataclass(frozen=True)
class JobRequest:
    """A batch job to submit."""

    name: str
    command: str
    """One line of shell, already quoted."""
    core_count: int
    walltime_seconds: float
    log: Path
    dependencies: Sequence[str] = ()
    """Ids of jobs that must end first, with any exit status. Each depends on the one before it."""
    threads: int = 1
    """Cores of each MPI task; it divides `core_count`."""
    delay_seconds: float = 0
    """The minimum time until it starts. Only PBS implements it."""


@dataclass(frozen=True)
class JobShape:
    """The nodes and tasks that a job requests."""

    node_count: int
    tasks_per_node: int
    threads: int
    billed_core_count: int


@dataclass(frozen=True)
class Job:
    """A submitted job and its last known state."""

    id: str
    name: str
    state: Literal["queued", "running", "ended"]
    native_state: str = ""
    """The scheduler's own name for the state, such as "COMPLETING"."""
    server: str | None = None
    """The Slurm cluster or PBS server, if it is not the default one."""
    elapsed_seconds: float = 0
    failure_code: FailureCode | None = None
    is_held: bool = False
    """Whether PBS keeps it from starting, as it does until a dependency is released."""


@dataclass(frozen=True)
class Allocation:
    """The resources granted to the job that this process runs in."""

    cores_per_node: tuple[int, ...]
    """Physical cores on each node."""
    includes_this_process: bool = True
    """Whether a child process can use the cores of the first node without a launcher."""
    has_hardware_threads: bool = False
    """Whether the scheduler counts more than one CPU for each core."""


_allocation_cache: dict[tuple[str, str | None], Allocation] = {}


class Scheduler(ABC):
    """The commands of one batch scheduler, configured by a site."""

    directive_prefix: ClassVar[str]
    permanent_error_pattern: ClassVar[re.Pattern[str]]
    """Matches the rejections that only a change of the site file can fix."""
    has_durable_dependencies: ClassVar[bool] = True
    """Whether a chain of jobs outlasts the cancellation of one and a restart of the server."""

    def __init__(self, site: Site) -> None:
        self.site = site

    @abstractmethod
    def build_directives(self, request: JobRequest, site: Site, shape: JobShape) -> list[str]:
        """Return the directives for `request`, given the `site` settings of its queue."""

    @abstractmethod
    def build_command_environment(self) -> dict[str, str]:
        """Return the environment of scheduler commands, without variables that alter a request."""

    @abstractmethod
    def submit(self, request: JobRequest) -> Job:
        """Submit `request` once and return the queued job."""

    @abstractmethod
    def test_submit(self, request: JobRequest) -> str:
        """Validate `request` without running it, and return the scheduler's response."""

    @abstractmethod
    def list_jobs(self) -> list[Job]:
        """Return this user's jobs. The listing may be stale."""

    @abstractmethod
    def query_job(self, job: Job) -> Job:
        """Return the current state of `job`, looked up by id. An unknown job has ended."""

    @abstractmethod
    def cancel_jobs(self, jobs: Sequence[Job]) -> set[str]:
        """Request the cancellation of `jobs`, and return the ids of those that had ended."""

    @abstractmethod
    def get_current_job_id(self) -> str | None:
        """Return the id of the job that this process runs in, if any."""

    @abstractmethod
    def get_allocation(self) -> Allocation:
        """Return the resources of the current job."""

    @abstractmethod
    def list_hosts(self) -> list[str]:
        """Return the host names of the current job, in the order of `get_allocation`."""

    def get_cached_allocation(self) -> Allocation:
        """Return the result of `get_allocation`, which runs once for each job and process."""
        key = self.site.scheduler, self.get_current_job_id()
        if key not in _allocation_cache:
            _allocation_cache[key] = self.get_allocation()
        return _allocation_cache[key]

    def query_limits(self) -> dict[str, float]:
        """Return the values that the scheduler reports for the site's keys, by key."""
        return {}

    def postpone_job(self, job: Job, delay_seconds: float) -> None:
        """Keep the queued `job` from starting for `delay_seconds` from now.

        Only a scheduler without `has_durable_dependencies` implements it.
        """
        raise NotImplementedError

    def enable_requeue(self, job_id: str) -> None:  # noqa: B027
        """Have the job `job_id` requeued after a node failure or preemption, where users can."""

    def requeue_job(self, job_id: str) -> None:  # noqa: B027
        """Stop the running job `job_id` and queue it again, where users can."""

    def build_job_name(self, tag: str, label: str) -> str:
        """Return a job name that starts with `tag` and the first letter of `label`."""
        return f"{tag}{label}"

    def adapt_launcher(
        self, launcher: Sequence[str], threads: int, node_indices: Sequence[int]
    ) -> list[str]:
        """Return `launcher` for ranks of `threads` cores on the job's nodes `node_indices`."""
        return list(launcher)

    def adapt_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return `environment` without the variables that would misconfigure a launcher."""
        return dict(environment)

    def compute_job_shape(self, core_count: int, threads: int = 1) -> JobShape:
        """Spread `core_count` cores, `threads` for each task, evenly over the fewest nodes."""
        node_size = self.site.cores_per_node or core_count
        if threads > node_size:
            raise InputError(
                f"A rank with threads = {threads} does not fit cores_per_node = {node_size}."
            )
        task_count, max_tasks_per_node = core_count // threads, node_size // threads
        node_count = math.ceil(task_count / max_tasks_per_node)
        if self.site.apply_queue_settings(core_count).exclusive:
            return JobShape(node_count, max_tasks_per_node, threads, node_count * node_size)
        tasks_per_node = math.ceil(task_count / node_count)
        return JobShape(node_count, tasks_per_node, threads, node_count * tasks_per_node * threads)

    def build_script(self, request: JobRequest) -> str:
        """Return the job script of `request`. Directives hold no path, as they have no quoting."""
        site = self.site.apply_queue_settings(request.core_count)
        shape = self.compute_job_shape(request.core_count, request.threads)
        directives = [*self.build_directives(request, site, shape), *site.options]
        lines = [
            "#!/bin/bash -l" if needs_login_shell(site) else "#!/bin/bash",
            *(f"{self.directive_prefix} {directive}" for directive in directives),
            f"exec >>{shlex.quote(str(request.log))} 2>&1",
            *build_setup_lines(site),
            f"export {JOB_THREADS_VARIABLE}={request.threads}",
            f"cd {shlex.quote(str(request.log.parent))}",
            f"exec {request.command}",
        ]
        return "\n".join(lines) + "\n"

    def run_command(
        self, *argv: str, script: str = "", expected_errors: re.Pattern[str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run the scheduler command `argv` with `script` as its standard input.

        Raise `SchedulerUnavailableError` if it times out, or if it fails with any line of
        standard error that does not match `expected_errors`.
        """
        try:
            reply = subprocess.run(
                argv,
                input=script,
                capture_output=True,
                text=True,
                errors="replace",
                env=self.build_command_environment(),
                cwd="/",
                timeout=COMMAND_TIMEOUT_SECONDS,
                process_group=0,
            )
        except FileNotFoundError:
            raise InputError(
                f'The site has scheduler = "{self.site.scheduler}", but {argv[0]} is not on PATH. '
                "Run on the cluster's login node, or choose --site local."
            ) from None
        except subprocess.TimeoutExpired:
            raise SchedulerUnavailableError(
                f"{argv[0]} timed out after {COMMAND_TIMEOUT_SECONDS} s"
            ) from None
        if reply.returncode:
            lines = reply.stderr.strip().splitlines()
            if not (lines and expected_errors and all(map(expected_errors.search, lines))):
                message = " ".join(reply.stderr.split())
                raise SchedulerUnavailableError(
                    message or f"{argv[0]} exited with status {reply.returncode}"
                )
        return reply

    def submit_script(self, *argv: str, request: JobRequest) -> subprocess.CompletedProcess[str]:
        """Pass the script of `request` to the command `argv`.

        Raise `InputError` for a rejection that is known to be permanent, and
        `SchedulerUnavailableError` for any other.
        """
        try:
            return self.run_command(*argv, script=self.build_script(request))
        except SchedulerUnavailableError as error:
            if not self.permanent_error_pattern.search(str(error)):
                raise
            raise InputError(
                f"The scheduler rejected a job of {request.core_count} cores: {error}. "
                "Check the site's account, queue, qos, options and walltime."
            ) from None


def parse_job_id(output: str, pattern: str) -> re.Match[str]:
    """Return the last line of `output` that matches `pattern`; sites may add banner lines."""
    matches = list(re.finditer(rf"^\s*{pattern}\s*$", output, re.MULTILINE))
    if not matches:
        raise SchedulerUnavailableError(f"the submission returned no job id: {output[-200:]!r}")
    return matches[-1]


def get_job_threads() -> int | None:
    """Return the cores of each task of the current job, or None if a user submitted the job."""
    threads = os.environ.get(JOB_THREADS_VARIABLE)
    return int(threads) if threads else None
