"""What one job of a `submit` chain does to the others, on a scheduler that runs nothing."""

import errno
import math
import threading
from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import pytest

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.errors import CampaignError, InputError, Interrupted
from sigmatune.campaign import lease
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import Summary, write_summary
from sigmatune.driver import resubmission, spare_jobs
from sigmatune.driver.cancellation import CancellationToken, cancel_on_signals
from sigmatune.execution.queue import DRIVER_JOB
from sigmatune.execution.schedulers.base import Job, SchedulerUnavailableError
from sigmatune.execution.schedulers.slurm import Slurm
from sigmatune.execution.sites import Site
from support.commands import wait_until

RUNNING_ID = "1"
DISK_ERROR = OSError(errno.ENOSPC, "No space left on device")


class RecordingScheduler(Slurm):
    """Keeps its jobs by id, and records the other requests in `commands`."""

    def __init__(self, site):
        super().__init__(site)
        self.jobs, self.commands, self.is_rejecting = {}, [], False
        self._ids = map(str, count(int(RUNNING_ID) + 1))

    def submit(self, request):
        if self.is_rejecting:
            raise SchedulerUnavailableError("the partition is drained")
        job = Job(next(self._ids), request.name, "queued", is_held=bool(request.dependencies))
        self.jobs[job.id] = job
        return job

    def list_jobs(self):
        return list(self.jobs.copy().values())

    def query_job(self, job):
        return self.jobs.get(job.id) or replace(job, state="ended")

    def cancel_jobs(self, jobs):
        return {job.id for job in jobs if not self.jobs.pop(job.id, None)}

    def postpone_job(self, job, delay_seconds):
        self.run_command("postpone", job.id)

    def run_command(self, *argv):
        self.commands.append(" ".join(argv))


class DriverJob:
    """The only job of the campaign in `directory`."""

    def __init__(self, directory, monkeypatch):
        self.campaign, self.token = Campaign(directory), CancellationToken()
        site = Site(scheduler="slurm", poll="0.01 s", listing_delay="0.01 s", walltime="1 hour")
        self.scheduler, self._monkeypatch = RecordingScheduler(site), monkeypatch
        self.campaign.write_identity()
        name = self.campaign.job_tag + DRIVER_JOB
        self.scheduler.jobs[RUNNING_ID] = Job(RUNNING_ID, name, "running")
        self.campaign.write_configuration("", site.to_toml())
        write_summary(self.campaign, Summary())
        write_json(self.campaign.submission_file, {"shared": False, "cores": 1, "seconds": 60})
        monkeypatch.setenv("SLURM_JOB_ID", RUNNING_ID)
        monkeypatch.setattr("sigmatune.execution.queue.create_scheduler", lambda _: self.scheduler)
        monkeypatch.setattr(resubmission, "_DISK_FAULT_BACKOFF_POLLS", 1)

    @property
    def spare_ids(self):
        return sorted(self.scheduler.jobs.copy().keys() - {RUNNING_ID})

    def wait_for_spare_jobs(self):
        """Return the ids of the spare jobs once all are queued."""
        return wait_until(lambda: len(ids := self.spare_ids) == 2 and ids, 30)

    def run_driver(self, action, error=None, deadline=math.inf):
        """Run the driver with `action` in place of its campaign, which then raises `error`."""

        def continue_campaign(*_):
            action()
            if error:
                raise error

        self._monkeypatch.setattr(resubmission, "_continue_campaign", continue_campaign)
        self._monkeypatch.setattr(resubmission, "schedule_walltime_alarm", lambda _: deadline)
        with pytest.raises(type(error)) if error else nullcontext():
            resubmission.run_driver(self.campaign, self.token)


@pytest.fixture
def job(tmp_path, monkeypatch):
    return DriverJob(tmp_path, monkeypatch)


def acquire_lease_for_other_job(campaign):
    """Take the lease of `campaign` as a second job would, and return it."""
    other_lease = lease.Lease(campaign.path)
    other_lease.acquire("9", lambda _: False)
    return other_lease


def test_driver_holds_lease_and_has_spare_jobs_before_it_loads_experiment(job):
    def check_chain():
        job.wait_for_spare_jobs()
        with pytest.raises(InputError, match=f"job {RUNNING_ID}"):
            acquire_lease_for_other_job(job.campaign)

    job.run_driver(check_chain, Interrupted())
    assert len(job.spare_ids) == 2


@pytest.mark.parametrize("has_ended", [False, True])
def test_driver_leaves_chain_alone_if_other_job_wins_the_lease(job, monkeypatch, has_ended):
    job.run_driver(job.wait_for_spare_jobs, Interrupted())
    spare_ids, acquire = job.spare_ids, lease.Lease.acquire

    def acquire_second(self, *arguments):
        monkeypatch.setattr(lease.Lease, "acquire", acquire)
        acquire_lease_for_other_job(job.campaign)
        acquire(self, *arguments)

    monkeypatch.setattr(lease.Lease, "acquire", acquire_second)
    monkeypatch.setattr(resubmission, "_LEASE_WAIT_SECONDS", 0.02)
    write_summary(job.campaign, Summary(final_state="finished" if has_ended else None))
    job.run_driver(lambda: pytest.fail("two drivers ran"))
    assert job.spare_ids == spare_ids


@pytest.mark.parametrize(
    ("error", "is_signalled", "expected_spare_count"),
    [
        (None, False, 0),
        (InputError("the set-up failed"), False, 0),
        (InputError("the set-up failed"), True, 2),
        (Interrupted(), True, 2),
        (SchedulerUnavailableError(), False, 2),
        (DISK_ERROR, False, 2),
        (RuntimeError(), False, 2),
    ],
)
def test_driver_cancels_chain_only_on_completion_or_bad_input(
    job, error, is_signalled, expected_spare_count
):
    def run_campaign():
        job.wait_for_spare_jobs()
        if is_signalled:
            job.token.cancel("SIGTERM")

    job.run_driver(run_campaign, error)
    assert len(job.spare_ids) == expected_spare_count


def test_driver_cancels_chain_after_three_failures_in_one_round(job):
    for expected_spare_count in (2, 2, 0):
        job.run_driver(lambda: None, DISK_ERROR)
        assert len(job.spare_ids) == expected_spare_count


def test_driver_cancels_chain_after_too_many_kills_in_one_round(job, monkeypatch):
    file, records = job.campaign.submission_file, []

    def run_killed_driver():
        job.run_driver(lambda: records.append(read_json(file)), Interrupted())
        write_json(file, records[-1])  # what SIGKILL would have left

    monkeypatch.setattr(resubmission, "MAX_CONSECUTIVE_KILLS", 2)
    for round_count in (0, 0, 1, 1):
        write_summary(job.campaign, Summary(round_count=round_count))
        run_killed_driver()
    with pytest.raises(CampaignError, match="2 driver jobs in a row were killed"):
        resubmission.run_driver(job.campaign, job.token)
    assert not job.spare_ids


def test_driver_waits_for_full_disk_without_ending_its_job(job, monkeypatch):
    errors = [DISK_ERROR] * 3

    def write_owner(*arguments):
        if errors:
            raise errors.pop()
        write_json(*arguments)

    monkeypatch.setattr(lease, "write_json", write_owner)
    job.run_driver(job.wait_for_spare_jobs, Interrupted())
    assert not errors
    assert [path.name for path in (job.campaign.path / "lease").iterdir()] == ["1"]


@pytest.mark.parametrize(("deadline", "expected_spare_count"), [(math.inf, 0), (0, 2)])
def test_stopping_driver_replaces_jobs_only_at_its_walltime(job, deadline, expected_spare_count):
    def cancel_all_jobs():
        spare_ids = job.wait_for_spare_jobs()
        job.token.cancel("SIGTERM or SIGALRM")
        wait_until(lambda: not any("replenish" in thread.name for thread in threading.enumerate()))
        job.scheduler.cancel_jobs([job.scheduler.jobs[job_id] for job_id in spare_ids])

    job.run_driver(cancel_all_jobs, Interrupted(), deadline)
    assert len(job.spare_ids) == expected_spare_count


def test_driver_is_cancelled_before_its_walltime(job, monkeypatch):
    write_json(job.campaign.submission_file, {"shared": False, "cores": 1, "seconds": 0.2})
    with cancel_on_signals() as token:
        monkeypatch.setattr(resubmission, "_continue_campaign", lambda *_: token.sleep(60))
        with pytest.raises(Interrupted, match="wall time"):
            resubmission.run_driver(job.campaign, token)
    assert len(job.spare_ids) == 2


def test_last_job_requeues_itself_until_outage_timeout(job):
    def reach_walltime():
        wait_until(lambda: "scontrol update JobId=1 Requeue=1" in job.scheduler.commands, 30)
        job.token.cancel("SIGALRM")

    job.scheduler.is_rejecting = True
    job.run_driver(reach_walltime, Interrupted(), deadline=0)
    assert job.scheduler.commands[-1] == "scontrol requeue 1"

    file = job.campaign.submission_file
    write_json(file, read_json(file) | {"requeue_time": 0})
    job.run_driver(reach_walltime, Interrupted(), deadline=0)
    assert job.scheduler.commands.count("scontrol requeue 1") == 1


def test_fallback_job_is_postponed_or_else_replaced(job, monkeypatch):
    def reject_command(*_):
        raise SchedulerUnavailableError("qalter is disabled")

    def check_fallback():
        successor_id, fallback_id = job.wait_for_spare_jobs()
        wait_until(lambda: job.scheduler.commands.count(f"postpone {fallback_id}") > 1, 30)
        monkeypatch.setattr(job.scheduler, "run_command", reject_command)
        wait_until(lambda: fallback_id not in job.spare_ids, 30)
        assert successor_id in job.wait_for_spare_jobs()

    job.scheduler.has_durable_dependencies = False
    monkeypatch.setattr(spare_jobs, "FALLBACK_DELAY_POLLS", 20)
    job.run_driver(check_fallback, Interrupted())
