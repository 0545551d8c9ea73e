"""The Slurm scheduler."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sigmatune._support.errors import InputError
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

_QUEUED_STATES = frozenset(
    {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
)
_FAILURE_CODES: Mapping[str, FailureCode] = frozendict(
    BOOT_FAIL="node_failure",
    CANCELLED="cancelled",
    DEADLINE="cancelled",
    FAILED="failed",
    NODE_FAIL="node_failure",
    OUT_OF_MEMORY="out_of_memory",
    PREEMPTED="preempted",
    REVOKED="cancelled",
    SPECIAL_EXIT="failed",
    TIMEOUT="timeout",
)

_COMMAND_PREFIXES = ("SLURM_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
"""Variables that override directives, filter listings, or describe an enclosing job."""
_CONFIGURATION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE")
_DEFAULT_VARIABLES = frozendict(
    SBATCH_ACCOUNT=("--account", "-A"),
    SBATCH_CONSTRAINT=("--constraint", "-C"),
    SBATCH_PARTITION=("--partition", "-p"),
    SBATCH_QOS=("--qos", "-q"),
    SBATCH_RESERVATION=("--reservation",),
    SBATCH_WCKEY=("--wckey",),
)
"""A user's defaults, which apply unless the job script has one of these options."""
_STEP_VARIABLE = re.compile(
    r"SLURM_(CPUS_PER_TASK|TRES_PER_TASK|NTASKS_PER_\w+|THREADS_PER_CORE|HINT|DISTRIBUTION"
    r"|(CPU|MEM)_BIND\w*|EXCLUSIVE|OVERLAP|LABELIO|STD(IN|OUT|ERR)MODE|STEP_?ID|STEP_\w+)"
    r"|SRUN_(CPUS_PER_TASK|EXPORT_ENV)"
)
"""Variables through which `srun` would inherit the layout of the job or of an enclosing step."""
_CPU_OPTIONS = ("--cpus-per-task", "-c")
_HARDWARE_THREAD_OPTIONS = ("--threads-per-core", "--hint", "--ntasks-per-core", *_CPU_OPTIONS)
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_MIN_SPECIAL_STEP_ID = 0xFFFFFFF0
"""Ids from here on denote the batch, extern and interactive steps, which reserve no CPUs."""
_ENDED_JOB_ERROR = re.compile(r"job id (\d+): (?:Job/step already compl|Invalid job id)")


class Slurm(Scheduler):
    directive_prefix = "#SBATCH"
    permanent_error_pattern = re.compile(
        r"invalid (partition|account|qos|feature|generic resource|wckey|license|directive)"
        r"|no partition specified|not permitted to use this partition|unrecognized option"
        r"|node configuration is not available|more processors requested than permitted"
        r"|(node|cpu|task) count specification invalid|memory specification can not be satisfied"
        r"|time limit is invalid|reservation is invalid|access denied to requested reservation"
        r"|(qos|assoc)(max\w+per(job|node)|min)|invalid (numeric value|--\S+ (spec|arg))"
        r"|no cluster '\S+' known",
        re.IGNORECASE,
    )

    def build_directives(self, request: JobRequest, site: Site, shape: JobShape) -> list[str]:
        values = {
            "job-name": request.name,
            "nodes": shape.node_count,
            "ntasks": shape.node_count * shape.tasks_per_node,
            "time": math.ceil(request.walltime_seconds / 60),
            "output": "/dev/null",
            "account": site.account,
            "partition": site.queue,
            "qos": site.qos,
        }
        if shape.node_count > 1:
            values["ntasks-per-node"] = shape.tasks_per_node
        if shape.threads > 1:
            values["cpus-per-task"] = shape.threads
        if find_option(site.options, _HARDWARE_THREAD_OPTIONS) is None:
            values["threads-per-core"] = 1
        if site.memory_per_core and find_option(site.options, _MEMORY_OPTIONS) is None:
            values["mem-per-cpu"] = f"{math.ceil(site.memory_per_core.to('MiB'))}M"
        if request.dependencies:
            values["dependency"] = ":".join(["afterany", *request.dependencies])
        flags = ["--no-requeue", "--exclusive"] if site.exclusive else ["--no-requeue"]
        return [*(f"--{key}={value}" for key, value in values.items() if value), *flags]

    def build_command_environment(self) -> dict[str, str]:
        return {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_COMMAND_PREFIXES) or name in _CONFIGURATION_VARIABLES
        }

    def submit(self, request: JobRequest) -> Job:
        options = self._build_submit_options(request)
        reply = self.submit_script("sbatch", "--parsable", *options, request=request)
        job_id, cluster = parse_job_id(reply.stdout, r"(\d+)(?:;(\S+))?").groups()
        return Job(job_id, request.name, "queued", server=cluster if self._clusters else None)

    def test_submit(self, request: JobRequest) -> str:
        options = self._build_submit_options(request)
        return self.submit_script("sbatch", "--test-only", *options, request=request).stderr.strip()

    def list_jobs(self) -> list[Job]:
        options = ["--me", "--all", "--noheader", "--states=all", "--format=%i %T %M %j"]
        reply = self.run_command("squeue", *options, *_select_cluster(self._clusters))
        jobs, cluster = [], self._clusters
        for line in reply.stdout.splitlines():
            match line.split(maxsplit=3):
                case ["CLUSTER:", name]:
                    cluster = name
                case [job_id, state, elapsed, name]:
                    job = Job(job_id, name, "queued", server=cluster)
                    jobs.append(_update_state(job, state, elapsed))
        return jobs

    def query_job(self, job: Job) -> Job:
        argv = ["scontrol", *_select_cluster(job.server), "--oneliner", "show", "job", job.id]
        reply = self.run_command(*argv, expected_errors=re.compile("Invalid job id"))
        fields = dict(re.findall(r"\b(JobName|JobState|RunTime)=(\S+)", reply.stdout))
        if "JobState" not in fields:
            return replace(job, state="ended")
        return _update_state(job, fields["JobState"], fields.get("RunTime", ""))

    def cancel_jobs(self, jobs: Sequence[Job]) -> set[str]:
        ended_ids: set[str] = set()
        expected_errors = re.compile(f"{_ENDED_JOB_ERROR.pattern}|Terminating job")
        for cluster in {job.server for job in jobs}:
            job_ids = [job.id for job in jobs if job.server == cluster]
            argv = ["scancel", "--verbose", *_select_cluster(cluster), *job_ids]
            reply = self.run_command(*argv, expected_errors=expected_errors)
            ended_ids.update(_ENDED_JOB_ERROR.findall(reply.stderr))
        return ended_ids

    def enable_requeue(self, job_id: str) -> None:
        self.run_command("scontrol", "update", f"JobId={job_id}", "Requeue=1")

    def requeue_job(self, job_id: str) -> None:
        self.enable_requeue(job_id)
        self.run_command("scontrol", "requeue", job_id)

    def get_current_job_id(self) -> str | None:
        return os.environ.get("SLURM_JOB_ID")

    def get_allocation(self) -> Allocation:
        if (threads := get_job_threads()) and not _is_inside_step():
            task_counts = _expand_counts(os.environ["SLURM_TASKS_PER_NODE"])
            return Allocation(tuple(count * threads for count in task_counts))
        cpu_counts = _expand_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"])
        cpus_per_core = self._query_cpus_per_core()
        return Allocation(
            tuple(max(1, count // cpus_per_core) for count in cpu_counts),
            # The shell of `salloc` may be on a login node, and a step is bound to its own CPUs.
            includes_this_process="SLURMD_NODENAME" in os.environ and not _is_inside_step(),
            has_hardware_threads=cpus_per_core > 1,
        )

    def list_hosts(self) -> list[str]:
        node_list = os.environ["SLURM_JOB_NODELIST"]
        return self.run_command("scontrol", "show", "hostnames", node_list).stdout.split()

    def query_limits(self) -> dict[str, float]:
        options = ["--all", "--noheader", "--exact", "--format=%P %X %Y %D %l %h"]
        reply = self.run_command("sinfo", *options, *_select_cluster(self._clusters))
        all_rows = [row for line in reply.stdout.splitlines() if len(row := line.split()) == 6]
        partition = (
            find_option(self.site.options, _DEFAULT_VARIABLES["SBATCH_PARTITION"])
            or self.site.queue
            or os.environ.get("SBATCH_PARTITION")
            or os.environ.get("SLURM_JOB_PARTITION")
        )
        if partition:
            rows = [row for row in all_rows if row[0].rstrip("*") in partition.split(",")]
        else:
            rows = [row for row in all_rows if row[0].endswith("*")]
        if not rows:
            names = ", ".join(dict.fromkeys(row[0].rstrip("*") for row in all_rows))
            missing = f"partition {partition!r}" if partition else "default partition"
            raise InputError(f"Slurm has no {missing}. Set the site's queue to one of {names}.")
        _, sockets, cores, node_counts, time_limits, sharing = zip(*rows, strict=True)
        limits: dict[str, float] = {
            "cores_per_node": min(map(_count_cores, sockets, cores, strict=True)),
            "max_nodes": sum(map(int, node_counts)),
            "exclusive": "EXCLUSIVE" in sharing,
        }
        if walltime := _parse_clock_time(time_limits[0]):
            limits["walltime"] = walltime
        return limits

    def adapt_launcher(
        self, launcher: Sequence[str], threads: int, node_indices: Sequence[int]
    ) -> list[str]:
        program, *arguments = launcher
        if Path(program).name != "srun":
            return list(launcher)
        options = []
        if threads > 1 and find_option(arguments, _CPU_OPTIONS) is None:
            options.append(f"--cpus-per-task={threads}")
        has_own_layout = find_option(arguments, _HARDWARE_THREAD_OPTIONS) is not None
        if self.get_cached_allocation().has_hardware_threads and not has_own_layout:
            options.append("--threads-per-core=1")
        if _is_inside_step():
            # Slurm does not separate overlapping steps, so select the nodes and bind to no CPU.
            hosts = self.list_hosts()
            node_list = ",".join(hosts[index] for index in node_indices)
            options += ["--whole", "--cpu-bind=none", f"--nodelist={node_list}"]
            arguments = [word for word in arguments if not word.startswith(("--exact", "--cpu-b"))]
        return [program, *options, *arguments]

    def adapt_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        adapted = {
            name: value for name, value in environment.items() if not _STEP_VARIABLE.fullmatch(name)
        }
        adapted["SLURM_EXPORT_ENV"] = "ALL"
        if _is_inside_step():  # the enclosing step holds the CPUs and has its own PMI server
            adapted = {
                name: value
                for name, value in adapted.items()
                if not re.match("PMIX?_(?!MCA_)", name)
            }
            adapted["SLURM_OVERLAP"] = "1"
        return adapted

    @property
    def _clusters(self) -> str | None:
        """The comma-separated clusters that receive jobs, or None for the local cluster."""
        return (
            find_option(self.site.options, ("--clusters", "--cluster", "-M"))
            or os.environ.get("SBATCH_CLUSTERS")
            or os.environ.get("SLURM_CLUSTERS")
        )

    def _build_submit_options(self, request: JobRequest) -> list[str]:
        """Return the user's SBATCH_* defaults for the options that `request` does not set."""
        site = self.site.apply_queue_settings(request.core_count)
        shape = self.compute_job_shape(request.core_count, request.threads)
        directives = [*self.build_directives(request, site, shape), *site.options]
        defaults = [
            f"{flags[0]}={os.environ[name]}"
            for name, flags in _DEFAULT_VARIABLES.items()
            if os.environ.get(name) and find_option(directives, flags) is None
        ]
        return [*defaults, *_select_cluster(self._clusters)]

    def _query_cpus_per_core(self) -> int:
        """Return how many of the CPUs in SLURM_JOB_CPUS_PER_NODE make one physical core."""
        if threads_per_core := os.environ.get("SLURM_THREADS_PER_CORE"):
            return int(threads_per_core)
        nodes = f"--nodes={os.environ['SLURM_JOB_NODELIST']}"
        reply = self.run_command("sinfo", "--all", "--noheader", "--Node", nodes, "-o", "%c %X %Y")
        rows = map(str.split, reply.stdout.splitlines())
        ratios = [round(int(cpus) / _count_cores(sockets, cores)) for cpus, sockets, cores in rows]
        return max([1, *ratios])


def find_option(options: Sequence[str], flags: Sequence[str]) -> str | None:
    """Return the value of the last of `flags` in `options`, "" if it has none, or else None."""
    patterns = [rf"{flag}(?![\w-])" if flag.startswith("--") else flag for flag in flags]
    values = re.findall(rf"(?<!\S)(?:{'|'.join(patterns)})[= ]*(\S*)", " ".join(options))
    return values[-1] if values else None


def _select_cluster(cluster: str | None) -> list[str]:
    """Return the option that directs a Slurm command to `cluster`."""
    return [f"--clusters={cluster}"] if cluster else []


def _is_inside_step() -> bool:
    """Return whether `srun` started this process."""
    step_id = os.environ.get("SLURM_STEP_ID", "")
    return step_id.isdecimal() and int(step_id) < _MIN_SPECIAL_STEP_ID


def _update_state(job: Job, native_state: str, elapsed: str) -> Job:
    """Return `job` in Slurm's `native_state`, after running for the clock time `elapsed`."""
    failure_code = _FAILURE_CODES.get(native_state)
    has_ended = bool(failure_code) or native_state == "COMPLETED"
    return replace(
        job,
        state="ended" if has_ended else "queued" if native_state in _QUEUED_STATES else "running",
        native_state=native_state,
        elapsed_seconds=_parse_clock_time(elapsed),
        failure_code=failure_code,
    )


def _parse_clock_time(text: str) -> int:
    """Return the seconds in `text`, "[[days-]hours:]minutes:seconds", or 0 for other text."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return 0
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _count_cores(sockets: str, cores_per_socket: str) -> int:
    """Return the cores of a node from the `sinfo` fields `sockets` and `cores_per_socket`."""
    return int(sockets.rstrip("+")) * int(cores_per_socket.rstrip("+"))


def _expand_counts(text: str) -> list[int]:
    """Expand the run-length list `text`: "48(x2),3" gives [48, 48, 3]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
