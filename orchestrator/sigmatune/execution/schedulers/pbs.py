"""The PBS Pro and OpenPBS schedulers."""

import base64
import getpass
import hashlib
import math
import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sigmatune._support.durations import format_clock_time
from sigmatune.execution.schedulers.base import (
    Allocation,
    FailureCode,
    Job,
    JobRequest,
    JobShape,
    Scheduler,
    get_job_threads,
    parse_job_id,
)
from sigmatune.execution.sites import Site

_MAX_NAME_LENGTH = 15
"""`qstat -w` truncates longer job names."""
_LISTING_COLUMN_COUNT = 11
"""Id, user, queue, name, session, nodes, tasks, memory, wall time, state, elapsed time."""
_CONFIGURATION_VARIABLES = ("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_EXEC", "PBS_SERVER")
_ENDED_JOB_ERROR = re.compile(r"Unknown Job Id|Job has finished")
_FAILURE_CODES: Mapping[int, FailureCode | None] = frozendict(
    {0: None, -26: "out_of_memory", -27: "out_of_memory", -28: "timeout", -29: "timeout"}
    | {-14: "node_failure", -20: "node_failure", 256 + 9: "cancelled", 256 + 15: "cancelled"}
)
"""By Exit_status: negative values are PBS's own, and 256 + N is termination by signal N."""


class PBS(Scheduler):
    directive_prefix = "#PBS"
    permanent_error_pattern = re.compile(
        r"unknown (queue|resource)|no default queue|access to queue is denied|bad uid"
        r"|violates queue and/or server resource limits|resource limit exceeds allowable"
        r"|illegal (attribute or resource|-\w) value|invalid account|directive error"
        r'|resource invalid in "select"|cannot be used with "?select',
        re.IGNORECASE,
    )
    # Deleting a held job deletes its dependants. OpenPBS saves only a job's first dependant, so
    # that a restart of the server leaves any other held forever.
    has_durable_dependencies = False

    def build_directives(self, request: JobRequest, site: Site, shape: JobShape) -> list[str]:
        cores_per_node = shape.billed_core_count // shape.node_count
        chunk = [
            str(shape.node_count),
            f"ncpus={cores_per_node}",
            f"mpiprocs={shape.tasks_per_node}",
            f"ompthreads={shape.threads}",
            *site.chunk_resources,
        ]
        if site.memory_per_core:
            chunk.append(f"mem={math.ceil(cores_per_node * site.memory_per_core.to('MiB'))}mb")
        directives = [
            f"-N {request.name}",
            f"-l select={':'.join(chunk)}",
            f"-l walltime={format_clock_time(request.walltime_seconds)}",
            *("-S /bin/bash", "-o /dev/null", "-j oe", "-m n", "-r n", "-V"),
        ]
        if site.exclusive:
            directives.append("-l place=scatter:excl")
        if site.account:
            directives.append(f"-A {site.account}")
        if site.queue:
            directives.append(f"-q {site.queue}")
        if request.dependencies:  # only the last, so that no job has a second dependant
            directives.append(f"-W depend=afterany:{request.dependencies[-1]}")
        if request.delay_seconds:
            directives.append(f"-a {_format_start_time(request.delay_seconds)}")
        return directives

    def build_command_environment(self) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PBS_") or name in _CONFIGURATION_VARIABLES
        }

    def submit(self, request: JobRequest) -> Job:
        return self._run_qsub(request)

    def test_submit(self, request: JobRequest) -> str:
        """Submit `request` on hold and delete it, because PBS has no dry run."""
        job = self._run_qsub(request, "-h")
        self.cancel_jobs([job])
        return f"accepted on hold as {job.id}, and deleted"

    def list_jobs(self) -> list[Job]:
        """Return this user's unfinished jobs, with one query for each server of the site."""
        queues = [self.site.queue, *(entry.queue or self.site.queue for entry in self.site.queues)]
        jobs = []
        for server in dict.fromkeys(map(_get_server, queues)):
            destination = [f"@{server}"] if server else []
            reply = self.run_command("qstat", "-w", "-u", getpass.getuser(), *destination)
            for row in map(str.split, reply.stdout.splitlines()):
                if len(row) >= _LISTING_COLUMN_COUNT and row[0][0].isdigit():
                    job = Job(_strip_server(row[0]), row[3], "queued", server=server)
                    jobs.append(_update_state(job, row[-2], row[-1]))
        return jobs

    def query_job(self, job: Job) -> Job:
        attributes = self._query_attributes(_qualify_id(job))
        if "job_state" not in attributes:
            return replace(job, state="ended")
        elapsed = attributes.get("resources_used.walltime", "")
        job = _update_state(job, attributes["job_state"], elapsed)
        if job.state != "ended":
            return job
        if "Exit_status" not in attributes:  # it was deleted before it started
            return replace(job, native_state="deleted", failure_code="cancelled")
        exit_status = int(attributes["Exit_status"])
        failure_code = _FAILURE_CODES.get(exit_status, "failed")
        return replace(job, native_state=f"Exit_status={exit_status}", failure_code=failure_code)

    def cancel_jobs(self, jobs: Sequence[Job]) -> set[str]:
        expected_errors = re.compile(f"{_ENDED_JOB_ERROR.pattern}|invalid for state of job")
        reply = self.run_command("qdel", *map(_qualify_id, jobs), expected_errors=expected_errors)
        return set(re.findall(rf"(?:{_ENDED_JOB_ERROR.pattern}) (\d+)", reply.stderr))

    def postpone_job(self, job: Job, delay_seconds: float) -> None:
        self.run_command("qalter", "-a", _format_start_time(delay_seconds), _qualify_id(job))

    def get_current_job_id(self) -> str | None:
        return _strip_server(os.environ["PBS_JOBID"]) if "PBS_JOBID" in os.environ else None

    def get_allocation(self) -> Allocation:
        task_counts = _count_tasks_per_host()
        if threads := get_job_threads():
            return Allocation(tuple(count * threads for count in task_counts.values()))
        # The node file counts `mpiprocs`, which a user's job need not set; this counts `ncpus`.
        exec_host = self._query_attributes(os.environ["PBS_JOBID"]).get("exec_host", "")
        core_counts: Counter[str] = Counter()
        for host, core_count in re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", exec_host):
            core_counts[host] += int(core_count or 1)
        has_all_hosts = len(core_counts) == len(task_counts)
        return Allocation(tuple((core_counts if has_all_hosts else task_counts).values()))

    def list_hosts(self) -> list[str]:
        return list(_count_tasks_per_host())

    def build_job_name(self, tag: str, label: str) -> str:
        digest = base64.b32encode(hashlib.sha256(label.encode()).digest()).decode().lower()
        return f"{tag}{label[0]}{digest}"[:_MAX_NAME_LENGTH]

    def _run_qsub(self, request: JobRequest, *options: str) -> Job:
        """Submit `request` with the command-line `options`."""
        reply = self.submit_script("qsub", *options, request=request)
        job_id = parse_job_id(reply.stdout, r"(\d+)(?:\.\S+)?")[1]
        server = _get_server(self.site.apply_queue_settings(request.core_count).queue)
        return Job(job_id, request.name, "queued", server=server)

    def _query_attributes(self, job_id: str) -> dict[str, str]:
        """Return the attributes of the job `job_id`, or none if the server does not know it."""
        reply = self.run_command("qstat", "-f", "-w", job_id, expected_errors=_ENDED_JOB_ERROR)
        if "has finished" in reply.stderr:  # -x is an error on a server that keeps no history
            argv = ["qstat", "-x", "-f", "-w", job_id]
            reply = self.run_command(*argv, expected_errors=_ENDED_JOB_ERROR)
        return dict(re.findall(r"^    (\S+) = (.*)$", reply.stdout, re.MULTILINE))


def _update_state(job: Job, native_state: str, elapsed: str) -> Job:
    """Return `job` in the PBS state `native_state`, after `elapsed` "hours:minutes[:seconds]"."""
    has_ended, is_running = native_state in "FX", native_state in "BERSU"
    fields = zip(re.findall(r"\d+", elapsed), (3600, 60, 1), strict=False)
    return replace(
        job,
        state="ended" if has_ended else "running" if is_running else "queued",
        native_state=native_state,
        is_held=native_state == "H",
        elapsed_seconds=sum(int(count) * unit_seconds for count, unit_seconds in fields),
    )


def _format_start_time(delay_seconds: float) -> str:
    """Return the local time `delay_seconds` from now, in the format of `qsub -a`."""
    return time.strftime("%Y%m%d%H%M.%S", time.localtime(time.time() + delay_seconds))


def _get_server(queue: str | None) -> str | None:
    """Return the server that `queue` names, as in "main@server"."""
    return (queue or "").partition("@")[2] or None


def _qualify_id(job: Job) -> str:
    """Return the id by which PBS commands find `job` on its server."""
    return f"{job.id}@{job.server}" if job.server else job.id


def _strip_server(job_id: str) -> str:
    """Return the sequence number of `job_id`; listings may truncate the server name."""
    return job_id.partition(".")[0]


def _count_tasks_per_host() -> Counter[str]:
    """Count the lines of each host in the current job's node file, which has one per rank."""
    return Counter(Path(os.environ["PBS_NODEFILE"]).read_text().split())
