"""The job queue against schedulers that reject, lag, or run on another cluster."""

import os
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sigmatune._support.errors import InputError, Interrupted
from sigmatune.campaign.members import Attempt, Member
from sigmatune.driver.core_hours import AdmissionControl, BudgetExhaustedError, CoreHourAccount
from sigmatune.execution.jobs import JobRunner
from sigmatune.execution.machine import Machine, complete_site
from sigmatune.execution.queue import JobQueue, create_job_queue
from sigmatune.execution.schedulers.base import Job, JobRequest, SchedulerUnavailableError
from sigmatune.execution.schedulers.slurm import Slurm
from sigmatune.execution.sites import Site
from sigmatune.execution.tasks import Task
from sigmatune.execution.usage import UsageMeter, read_overhead_core_hours
from support.clusters import Cluster, select_clusters
from support.commands import wait_until

TAG = "tag"


class InMemoryScheduler(Slurm):
    """Keeps its jobs in a list, and counts the listings."""

    def __init__(self, poll="0.01 s"):
        super().__init__(Site(scheduler="slurm", poll=poll, walltime="1 hour"))
        self.jobs, self.listing_count = [], 0

    def submit(self, request):
        self.jobs.append(Job(str(len(self.jobs)), request.name, "running"))
        return self.jobs[-1]

    def list_jobs(self):
        self.listing_count += 1
        return list(self.jobs)


class LostReplyScheduler(InMemoryScheduler):
    def submit(self, request):
        super().submit(request)
        raise SchedulerUnavailableError("Socket timed out")


def create_queue(cluster, directory, monkeypatch, settings=""):
    """Return a queue on `cluster` with the site `settings` and its ledger in `directory`."""
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    site = complete_site(Site.load(cluster.write_site(directory, settings)))
    return create_job_queue(site, TAG, threading.Event(), directory)


def build_request(queue, directory, label="m", command="sleep 600"):
    """Return a one-core request for `command` that logs to `directory`."""
    return JobRequest(queue.build_job_name(label), command, 1, 600, directory / "job.log")


def build_task(directory, label):
    """Return a task whose files are in `directory` and named by `label`."""
    paths = (directory, directory / label, directory / f"{label}.json")
    return Task(print, {}, label, 1, None, *paths)


@pytest.fixture
def mock_commands(monkeypatch):
    """Return a cluster with no scheduler, on which a test defines each command."""
    cluster = Cluster()
    monkeypatch.setenv("PATH", cluster.environment["PATH"])
    yield cluster
    cluster.remove_directory()


def test_submit_does_not_repeat_job_whose_reply_was_lost():
    scheduler = LostReplyScheduler()
    queue = JobQueue(scheduler, TAG, threading.Event())
    assert queue.submit(build_request(queue, Path())).id == "0"
    assert len(scheduler.jobs) == 1


@select_clusters("slurm", "pbs")
def test_submit_retries_until_drained_queue_reopens(cluster, tmp_path, monkeypatch):
    queue = create_queue(cluster, tmp_path, monkeypatch)
    with ThreadPoolExecutor() as threads:
        with cluster.drain_queue():
            future = threads.submit(queue.submit, build_request(queue, tmp_path, command="true"))
            message = wait_until(lambda: future.done() or queue.last_error)
        assert "inactive or drain" in message or "not enabled" in message
        assert future.result().state == "queued"
    assert not queue.last_error


@pytest.mark.parametrize(
    ("message", "is_permanent"),
    [
        ("Requested operation is presently disabled", False),
        ("Protocol authentication error", False),
        ("AssocGrpSubmitJobsLimit: Job violates accounting/QOS policy", False),
        ("a message from a site's own plug-in", False),
        ("QOSMaxWallDurationPerJobLimit: Job violates accounting/QOS policy", True),
        ("Invalid account or account/partition combination specified", True),
    ],
)
def test_submit_backs_off_until_timeout_unless_rejection_is_permanent(
    mock_commands, tmp_path, message, is_permanent
):
    mock_commands.write_command("squeue", "")
    mock_commands.write_command("sbatch", f'echo >>{tmp_path}/calls; echo "{message}" >&2; exit 1')
    site = Site(scheduler="slurm", poll="0.05 s", outage_timeout="0.6 s")
    queue = create_job_queue(site, TAG, threading.Event())
    with pytest.raises(InputError if is_permanent else Interrupted, match=message):
        queue.submit(build_request(queue, tmp_path))
    assert len((tmp_path / "calls").read_text()) <= (1 if is_permanent else 4)


@select_clusters("slurm", "pbs")
def test_queue_finds_and_cancels_jobs_that_listing_omits(cluster, tmp_path, monkeypatch):
    settings = 'listing_delay = "0.1 s"'
    with cluster.freeze_listing(is_empty=True):
        queue = create_queue(cluster, tmp_path, monkeypatch, settings)
        jobs = [queue.submit(build_request(queue, tmp_path, label)) for label in ("m1", "m2")]
        time.sleep(0.2)
        later_queue = create_queue(cluster, tmp_path, monkeypatch, settings)
        assert [job.id for job in later_queue.get_live_jobs("m")] == [job.id for job in jobs]
        assert later_queue.cancel(lambda _: True)
    wait_until(lambda: not cluster.list_jobs(), 10)


@pytest.mark.skipif(os.getuid() != 0, reason="switching to an unprivileged user requires root")
def test_queue_finds_job_in_hidden_partition(slurm, monkeypatch):
    (directory := slurm.directory / "unprivileged").mkdir()
    directory.chmod(0o777)
    slurm.run_command("scontrol", "create", "partition=secret", "nodes=n1", "hidden=yes")
    script = 'exec setpriv --reuid=nobody --regid=nogroup --clear-groups $original "$@"'
    with ExitStack() as stack:
        for command in ("sbatch", "squeue", "sinfo", "scancel"):
            stack.enter_context(slurm.wrap_command(command, script))
        queue = create_queue(slurm, directory, monkeypatch, 'queue = "secret"')
        job = queue.submit(build_request(queue, directory))
        assert not slurm.run_command("squeue", "--noheader")
        wait_until(lambda: queue.is_listed_as_live(job.name), 10)
        assert queue.cancel(lambda _: True)
    assert not slurm.list_jobs()


def test_cancel_fails_if_scheduler_does_not_acknowledge(mock_commands, tmp_path):
    mock_commands.write_command("sbatch", "echo 7")
    mock_commands.write_command("squeue", "")
    mock_commands.write_command("scancel", "echo 'Unable to contact controller' >&2; exit 1")
    queue = create_job_queue(Site(scheduler="slurm"), TAG, threading.Event(), tmp_path)
    queue.submit(build_request(queue, tmp_path))
    assert not queue.cancel(lambda _: True, timeout_seconds=0.1)
    assert "Unable to contact" in queue.last_error


@pytest.mark.parametrize("option", ["--clusters=far", "-M far", "-Mfar", "--clusters=near,far"])
def test_queue_lists_and_cancels_jobs_on_another_cluster(mock_commands, tmp_path, option):
    job_file = tmp_path / "job"
    require_cluster = 'case "$*" in *--clusters=*far*) ;; *) exit 0;; esac'
    scripts = {
        "sbatch": f"echo '7 PENDING 0:00 tagm' >{job_file}; echo 'A banner'; echo '7;far'",
        "squeue": f"{require_cluster}; echo 'CLUSTER: far'; cat {job_file} || true",
        "scancel": f'[ "$2 $3" = "--clusters=far 7" ] && rm {job_file}',
    }
    for name, script in scripts.items():
        mock_commands.write_command(name, script)
    site = Site(scheduler="slurm", options=[option], poll="0.01 s")
    queue = create_job_queue(site, TAG, threading.Event())
    queue.submit(build_request(queue, tmp_path))
    assert create_job_queue(site, TAG, threading.Event()).cancel(lambda _: True)
    assert not job_file.exists()


def test_site_overrides_sbatch_variables_and_keeps_user_defaults(slurm, tmp_path, monkeypatch):
    queue = create_queue(slurm, tmp_path, monkeypatch, 'queue = "main"')
    user_variables = {"SBATCH_PARTITION": "none", "SBATCH_TIMELIMIT": "1", "SBATCH_EXPORT": "NONE"}
    user_variables |= {"SBATCH_ACCOUNT": "project", "SLURM_MPI_TYPE": "pmi2"}
    for name, value in user_variables.items():
        monkeypatch.setenv(name, value)
    job = queue.submit(build_request(queue, tmp_path, command="printenv SLURM_MPI_TYPE"))
    wait_until(lambda: queue.update_job(job).state == "ended")
    fields = set(slurm.run_command("scontrol", "show", "job", job.id).split())
    assert {"Partition=main", "TimeLimit=00:10:00", "Account=project"} <= fields
    assert (tmp_path / "job.log").read_text() == "pmi2\n"


@select_clusters("pbs")
def test_job_has_submitters_path_and_one_openmp_thread(cluster, tmp_path, monkeypatch):
    queue = create_queue(cluster, tmp_path, monkeypatch)
    request = build_request(queue, tmp_path, command="printenv OMP_NUM_THREADS PATH")
    job = queue.submit(replace(request, core_count=4))
    wait_until(lambda: queue.update_job(job).state == "ended")
    assert request.log.read_text().startswith(f"1\n{cluster.directory}/bin:")


@select_clusters("pbs")
def test_update_job_reports_timeout_code(cluster, tmp_path, monkeypatch):
    queue = create_queue(cluster, tmp_path, monkeypatch, 'listing_delay = "1 s"')
    job = queue.submit(replace(build_request(queue, tmp_path), walltime_seconds=1))
    wait_until(lambda: queue.update_job(job).state == "ended", 200)
    assert queue.update_job(job).failure_code == "timeout"


@pytest.mark.parametrize(
    ("state", "code"), [("OUT_OF_MEMORY", "out_of_memory"), ("TIMEOUT", "timeout")]
)
def test_run_task_returns_scheduler_state_as_code(mock_commands, tmp_path, state, code):
    mock_commands.write_command("squeue", f"echo 7 {state} 1:00 tagm1")
    task = build_task(tmp_path, "1")
    task.claim_path.mkdir()
    queue = create_job_queue(Site(scheduler="slurm", walltime="1 hour"), TAG, threading.Event())
    assert JobRunner(queue, threading.Event()).run_task(task).code == code


def test_500_jobs_stay_within_query_and_file_operation_limits(tmp_path, monkeypatch):
    scheduler, stop, check_times = InMemoryScheduler(poll="1 s"), threading.Event(), []
    runner = JobRunner(JobQueue(scheduler, TAG, stop), stop)
    monkeypatch.setattr(Path, "exists", lambda _: check_times.append(time.monotonic()))
    monkeypatch.setattr("sigmatune.execution.jobs.write_json", lambda *_, **__: None)
    with ThreadPoolExecutor(500) as threads:
        for index in range(500):
            threads.submit(runner.run_task, build_task(tmp_path, str(index)))
        wait_until(lambda: len(scheduler.jobs) == 500)
        start_time, listing_count = time.monotonic(), scheduler.listing_count
        time.sleep(3)
        stop.set()
    seconds = time.monotonic() - start_time
    assert 1 <= scheduler.listing_count - listing_count <= seconds + 1
    assert 1 <= sum(check_time > start_time for check_time in check_times) <= 20 * seconds


def test_job_stops_its_task_before_its_walltime(tmp_path):
    (tmp_path / "waiting.py").write_text("def wait(context): assert context.stop.wait(60)")
    function = SimpleNamespace(__module__="waiting", __qualname__="wait")
    task = replace(build_task(tmp_path, "1"), function=function)
    command = task.build_job_command(Site(), walltime_seconds=0.2)
    subprocess.run(command, shell=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)


def test_large_ensemble_is_submitted_at_an_interval(tmp_path, monkeypatch):
    scheduler, stop = InMemoryScheduler(), threading.Event()
    runner, start_time = JobRunner(JobQueue(scheduler, TAG, stop), stop), time.monotonic()
    monkeypatch.setattr("sigmatune.execution.jobs.SUBMISSION_INTERVAL_SECONDS", 0.1)
    with ThreadPoolExecutor(5) as threads:
        for index in range(5):
            threads.submit(runner.run_task, build_task(tmp_path, str(index)), ensemble_size=500)
        wait_until(lambda: len(scheduler.jobs) == 5)
        stop.set()
    assert time.monotonic() - start_time >= 0.4


def test_enforce_limit_reads_queued_members_in_turn_without_bursts(tmp_path, monkeypatch):
    site = Site(scheduler="slurm", walltime="1 hour", cores_per_node=1, max_nodes=1)
    account = CoreHourAccount(1, lambda: 0, expected_run_cost=0.01)
    admission, read_paths = AdmissionControl(account, Machine(site, "queue"), 1, 9), []
    for index in range(9):
        member = Member(tmp_path / str(index))
        assert admission.admit_attempt(member, Attempt(member.path, 1))

    def read_start_time(attempt):
        read_paths.append(attempt.path)
        return time.time() - 2 * 3600 if attempt.path.parent.name == "8" else None

    monkeypatch.setattr(Attempt, "read_start_time", read_start_time)
    monkeypatch.setattr("sigmatune.driver.core_hours._QUEUE_CHECK_INTERVAL_SECONDS", 0)
    for expected_count in (3, 6):
        admission.enforce_limit()
        assert len(set(read_paths)) == len(read_paths) == expected_count
    with pytest.raises(BudgetExhaustedError):
        admission.enforce_limit()


def test_enforce_limit_stops_many_jobs_early_enough_to_end_within_one_member(tmp_path, monkeypatch):
    site = Site(scheduler="slurm", walltime="1 hour", cores_per_node=1, max_nodes=1)
    account = CoreHourAccount(60 / 3600, lambda: 0, expected_run_cost=10 / 3600)
    admission, now = AdmissionControl(account, Machine(site, "queue"), 1, 3), time.time()
    monkeypatch.setattr(Attempt, "read_start_time", lambda _: now)
    monkeypatch.setattr("sigmatune.driver.core_hours._STOP_SECONDS", 3)
    for index in range(3):
        member = Member(tmp_path / str(index))
        assert admission.admit_attempt(member, Attempt(member.path, 1))
    monkeypatch.setattr(time, "time", lambda: now + 20)
    admission.enforce_limit()
    # No file is read again so soon. Jobs that end 3 s from now would use 70.5 core-seconds.
    monkeypatch.setattr(time, "time", lambda: now + 20.5)
    with pytest.raises(BudgetExhaustedError):
        admission.enforce_limit()


def test_usage_meter_accumulates_charge_not_attributed_to_tasks(tmp_path):
    for expected_core_hours in (3, 6):
        with UsageMeter(tmp_path) as meter:
            meter.add_shared_jobs(lambda: 4 * 3600)
            meter.add_task(future := Future(), billed_cores=1)
            future.set_result(3600)
        assert read_overhead_core_hours(tmp_path) == expected_core_hours
