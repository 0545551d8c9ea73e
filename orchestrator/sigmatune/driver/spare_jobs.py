"""The driver jobs that are queued behind the running one."""

import math
import shlex
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.errors import InputError, Interrupted
from sigmatune.campaign.directory import Campaign
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.execution.queue import DRIVER_JOB, JobQueue
from sigmatune.execution.schedulers.base import Job, JobRequest, SchedulerUnavailableError

SPARE_JOB_COUNT = 2
"""More than one, so that the chain survives a job that dies before it resubmits."""
FALLBACK_DELAY_POLLS = 120
"""A fallback job starts at most this many poll intervals after the last driver has died."""
_POSTPONEMENTS_PER_DELAY = 4
"""So that the fallback job does not start because of an outage of half the delay."""
_DRIVER_MODULE = "sigmatune.driver.resubmission"
_SUBMISSION_ERRORS = (SchedulerUnavailableError, InputError, OSError, Interrupted)


def build_driver_command(campaign: Campaign) -> list[str]:
    """Return the command that runs a driver for `campaign`."""
    return [sys.executable, "-P", "-m", _DRIVER_MODULE, str(campaign.path)]


def build_driver_request(
    campaign: Campaign, queue: JobQueue, chain_ids: Sequence[str]
) -> JobRequest:
    """Return the request for a driver job of `campaign` that follows the jobs `chain_ids`."""
    submission = read_json(campaign.submission_file)
    return JobRequest(
        name=queue.build_job_name(f"{DRIVER_JOB}{time.time_ns():x}"),
        command=shlex.join(build_driver_command(campaign)),
        core_count=submission["cores"],
        walltime_seconds=submission["seconds"],
        log=campaign.log_file,
        # With one dependency, cancelling a spare job would start the next beside the running one.
        dependencies=chain_ids[-SPARE_JOB_COUNT:],
        threads=submission.get("threads", 1),
    )


def build_fallback_request(campaign: Campaign, queue: JobQueue) -> JobRequest:
    """Return the request for a driver job of `campaign` that waits for a time, not for a job."""
    delay_seconds = FALLBACK_DELAY_POLLS * queue.scheduler.site.poll
    return replace(build_driver_request(campaign, queue, []), delay_seconds=delay_seconds)


def create_maintainer(
    campaign: Campaign, queue: JobQueue, job_id: str, token: CancellationToken
) -> SpareJobMaintainer:
    """Return the maintainer that suits the scheduler of `queue`, for the running job `job_id`."""
    is_durable = queue.scheduler.has_durable_dependencies
    return (ChainMaintainer if is_durable else FallbackMaintainer)(campaign, queue, job_id, token)


class SpareJobMaintainer(ABC):
    """Keeps `SPARE_JOB_COUNT` jobs queued behind the job `job_id`, while it is entered.

    It works in a background thread, so a rejected submission does not delay the members. The
    thread ends once `token` is cancelled, so that it does not undo the cancellation of every job.
    """

    def __init__(
        self, campaign: Campaign, queue: JobQueue, job_id: str, token: CancellationToken
    ) -> None:
        self._campaign, self._queue, self._job_id, self._token = campaign, queue, job_id, token
        self._is_requeue_enabled = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._replenish_periodically, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()

    def ensure_successor(self) -> None:
        """Submit the missing jobs before this one ends, or requeue it if none would follow."""
        with suppress(*_SUBMISSION_ERRORS):
            self._replenish_jobs()
        with suppress(*_SUBMISSION_ERRORS):
            if not self._list_spare_jobs():
                self._requeue_job()

    @abstractmethod
    def _replenish_jobs(self) -> None:
        """Submit the jobs that are missing. May raise any of `_SUBMISSION_ERRORS`."""

    def _replenish_periodically(self) -> None:
        """Replenish the jobs once in each poll interval, with backoff only while one is left."""
        interval_seconds, poll_seconds = 0.0, self._queue.scheduler.site.poll
        while not self._closed.wait(interval_seconds) and not self._token.is_cancelled:
            try:
                self._replenish_jobs()
                interval_seconds = poll_seconds
            except _SUBMISSION_ERRORS:
                interval_seconds = self._queue.increase_backoff(interval_seconds)
                with suppress(*_SUBMISSION_ERRORS):
                    if not self._list_spare_jobs():
                        interval_seconds = poll_seconds
                        self._enable_requeue()

    def _requeue_job(self) -> None:
        """Requeue this job, unless it was first requeued more than `outage_timeout` ago."""
        scheduler, file = self._queue.scheduler, self._campaign.submission_file
        submission = read_json(file)
        if submission.get("requeued_job") != self._job_id:
            submission |= {"requeued_job": self._job_id, "requeue_time": time.time()}
            write_json(file, submission)
        if time.time() - submission["requeue_time"] < scheduler.site.outage_timeout:
            scheduler.requeue_job(self._job_id)

    def _enable_requeue(self) -> None:
        """Let this job outlast its node.

        Only the last job needs that. Slurm holds a requeued job whose launch has failed, which
        would block the jobs behind it.
        """
        if not self._is_requeue_enabled:
            self._queue.scheduler.enable_requeue(self._job_id)
            self._is_requeue_enabled = True

    def _list_spare_jobs(self) -> list[Job]:
        """Return the campaign's queued driver jobs, oldest first."""
        jobs = self._queue.get_live_jobs(DRIVER_JOB)
        return [job for job in jobs if job.state == "queued" and job.id != self._job_id]

    def _submit_job(self, request: JobRequest) -> Job:
        """Submit `request` once, unless the campaign has been cancelled."""
        if self._campaign.cancel_file.exists():
            raise Interrupted("The campaign was cancelled.")
        return self._queue.submit_once(request)


class ChainMaintainer(SpareJobMaintainer):
    """Each spare job depends on the jobs before it."""

    def _replenish_jobs(self) -> None:
        chain_ids = [self._job_id, *(job.id for job in self._list_spare_jobs())]
        while len(chain_ids) <= SPARE_JOB_COUNT:
            request = build_driver_request(self._campaign, self._queue, chain_ids)
            chain_ids.append(self._submit_job(request).id)


class FallbackMaintainer(SpareJobMaintainer):
    """For a scheduler that may lose a dependency, or delete the dependants of a deleted job.

    One spare job, the successor, depends on the running job. The other, the fallback, depends on
    no job, and its start time is postponed for as long as a driver runs.
    """

    _successor_id: str | None = None
    _fallback_id: str | None = None
    _postponement_time = -math.inf

    def _replenish_jobs(self) -> None:
        """Keep both jobs queued, and then cancel any others that earlier drivers have left."""
        campaign, queue, jobs = self._campaign, self._queue, self._list_spare_jobs()
        independent_jobs = [job for job in jobs if not job.is_held and job.id != self._successor_id]
        fallback = max(independent_jobs, key=lambda job: job.id == self._fallback_id, default=None)
        has_fallback = fallback and self._postpone_fallback(fallback)
        if self._successor_id not in {job.id for job in jobs}:
            request = build_driver_request(campaign, queue, [self._job_id])
            self._successor_id = self._submit_job(request).id
        if not has_fallback:
            self._fallback_id = self._submit_job(build_fallback_request(campaign, queue)).id
            self._postponement_time = time.monotonic()
        spare_ids = (self._successor_id, self._fallback_id)
        if surplus_jobs := [job for job in jobs if job.id not in spare_ids]:
            queue.request_cancellation(surplus_jobs)

    def _postpone_fallback(self, job: Job) -> bool:
        """Make `job` the fallback, and return whether its start time is far enough ahead."""
        delay_seconds = FALLBACK_DELAY_POLLS * self._queue.scheduler.site.poll
        age_seconds = time.monotonic() - self._postponement_time
        if job.id != self._fallback_id or age_seconds > delay_seconds / _POSTPONEMENTS_PER_DELAY:
            try:
                self._queue.scheduler.postpone_job(job, delay_seconds)
            except SchedulerUnavailableError, InputError:  # the site may not allow it
                return False
            self._fallback_id, self._postponement_time = job.id, time.monotonic()
        return True
