"""The jobs of one campaign, tracked with one scheduler query per poll interval."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sigmatune._support.errors import Interrupted
from sigmatune.execution.ledger import JobLedger
from sigmatune.execution.schedulers.base import (
    Job,
    JobRequest,
    Scheduler,
    SchedulerUnavailableError,
)
from sigmatune.execution.schedulers.pbs import PBS
from sigmatune.execution.schedulers.slurm import Slurm
from sigmatune.execution.sites import Site

MEMBER_JOB, PILOT_JOB, DRIVER_JOB, BUILD_JOB = "m", "p", "d", "b"
"""The kinds of job. Each is the first letter of a job's label."""

_DEFAULT_LISTING_DELAY_POLLS = 6
_MAX_BACKOFF_POLLS = 16
"""The longest interval between retries of a rejected submission, in poll intervals."""
_MIN_WAIT_SECONDS = 0.2


def create_scheduler(site: Site) -> Scheduler | None:
    """Return the scheduler of `site`, or None if it has none."""
    scheduler_type = {"slurm": Slurm, "pbs": PBS}.get(site.scheduler)
    return scheduler_type(site) if scheduler_type else None


def get_current_job_id(site: Site) -> str | None:
    """Return the id of the job on `site` that this process runs in, if any."""
    scheduler = create_scheduler(site)
    return scheduler.get_current_job_id() if scheduler else None


def create_job_queue(
    site: Site, tag: str, stop: threading.Event, directory: Path | None = None
) -> JobQueue | None:
    """Return the `JobQueue` for `tag`, `stop` and `directory`, or None if `site` has no jobs."""
    scheduler = create_scheduler(site)
    return JobQueue(scheduler, tag, stop, directory) if scheduler else None


class JobQueue:
    """Submits, finds and cancels jobs. It is thread-safe.

    Jobs are identified by name, because an id is lost if the driver dies or the reply times out.
    A submitted job that the listing omits is looked up by id before it counts as ended.
    """

    def __init__(
        self, scheduler: Scheduler, tag: str, stop: threading.Event, directory: Path | None = None
    ) -> None:
        """Track the jobs whose names start with `tag`, and record their ids in `directory`.

        Setting `stop` makes the methods that wait for `scheduler` raise `Interrupted`.
        """
        site = scheduler.site
        self.scheduler = scheduler
        self.listing_delay_seconds = site.listing_delay or _DEFAULT_LISTING_DELAY_POLLS * site.poll
        self._tag, self._stop, self._poll_seconds = tag, stop, site.poll
        self._lock, self._submit_lock = threading.RLock(), threading.Lock()
        self._ledger = JobLedger(directory, site.scheduler)
        self._listing: dict[str, Job] = {}
        self._jobs_by_name: dict[str, dict[str, Job]] = defaultdict(dict)
        """Every job that was listed or submitted, by name and id, in its last known state."""
        self._next_lookup_times: dict[str, float] = {}
        self._start_times: dict[str, float] = {}
        self._run_seconds: dict[str, float] = {}
        self._listing_time = self._query_time = -math.inf
        self._listing_error = self._request_error = ""
        self._add_ledger_jobs()

    @property
    def last_error(self) -> str:
        """The scheduler's message while it is unavailable or rejects submissions, or else ""."""
        return self._listing_error or self._request_error

    def build_job_name(self, label: str) -> str:
        """Return the name of this campaign's job with `label`."""
        return self.scheduler.build_job_name(self._tag, label)

    def has_kind(self, kind: str, job: Job) -> bool:
        """Return whether `job` is of `kind`, such as `PILOT_JOB`."""
        return job.name.startswith(self._tag + kind)

    def get_cached_jobs(self) -> list[Job]:
        """Return the latest listing, and the submitted jobs that it omits and that may be live."""
        with self._lock:
            self._refresh_listing()
            return [*self._listing.values(), *self._get_unlisted_jobs()]

    def get_live_jobs(self, kind: str) -> list[Job]:
        """Return the jobs of `kind` that have not ended, oldest first."""
        jobs = (self.update_job(job) for job in self.get_cached_jobs() if self.has_kind(kind, job))
        return sorted((job for job in jobs if job.state != "ended"), key=_get_submission_order)

    def get_run_seconds(self, job_id: str) -> float:
        """Return the time for which the job `job_id` has been observed to run."""
        return self._run_seconds.get(job_id, 0)

    def is_listed_as_live(self, name: str) -> bool:
        """Return whether the latest listing has a queued or running job called `name`."""
        with self._lock:
            self._refresh_listing()
            jobs = self._jobs_by_name[name].values()
            return any(job.state != "ended" and job.id in self._listing for job in jobs)

    def get_known_jobs(self, name: str) -> list[Job]:
        """Return the jobs called `name` in their last known states, without a query."""
        with self._lock:
            return list(self._jobs_by_name[name].values())

    def find_job(self, name: str) -> Job | None:
        """Return the job called `name` that is running, or else queued, or else ran longest."""

        def get_rank(job: Job) -> tuple[int, float, tuple[int, str]]:
            state_rank = ("ended", "queued", "running").index(job.state)
            return state_rank, self.get_run_seconds(job.id), _get_submission_order(job)

        self._wait_for_listing(-math.inf)
        return max(map(self.update_job, self.get_known_jobs(name)), key=get_rank, default=None)

    def update_job(self, job: Job) -> Job:
        """Return the current state of `job`, from the listing or from a rate-limited lookup."""
        with self._lock:
            self._refresh_listing()
            job = self._jobs_by_name[job.name].get(job.id, job)
            if job.id in self._listing or job.state == "ended" or self._listing_error:
                return job
            if time.time() >= self._next_lookup_times.get(job.id, 0):
                self._next_lookup_times[job.id] = time.time() + self.listing_delay_seconds
                with suppress(SchedulerUnavailableError):
                    job = self.scheduler.query_job(job)
                    self._record_state(job)
            return job

    def has_job_ended(self, job_id: str) -> bool:
        """Return whether the scheduler confirms that `job_id`, which may be any job, has ended."""
        with self._lock:
            entry = self._ledger.entries.get(job_id)
            is_new = time.time() < self._next_lookup_times.get(job_id, 0)
        with suppress(SchedulerUnavailableError):
            job = self.scheduler.query_job(entry.job if entry else Job(job_id, "", "running"))
            # A cached reply does not know a new job, and then has no state for it.
            return job.state == "ended" and bool(job.native_state or not is_new)
        return False

    def submit(self, request: JobRequest, timeout_seconds: float | None = None) -> Job:
        """Submit `request` unless a job of its name is live, and return that job.

        A temporary rejection is retried with exponential backoff, while other submissions wait.
        Raise `Interrupted` after `timeout_seconds`, by default the site's `outage_timeout`.
        """
        if timeout_seconds is None:
            timeout_seconds = self.scheduler.site.outage_timeout
        with self._submit_lock:
            deadline = time.monotonic() + timeout_seconds
            failure_time, backoff_seconds = -math.inf, self._poll_seconds
            while True:
                self._wait_for_listing(failure_time, deadline)
                job = self.find_job(request.name)
                if job and job.state != "ended":
                    self._request_error = ""
                    return job
                self._sleep_unless_stopped(0)
                with suppress(SchedulerUnavailableError):
                    return self.submit_once(request)
                failure_time = time.monotonic()  # the job may be queued despite the error
                self._sleep_unless_stopped(backoff_seconds, deadline)
                backoff_seconds = self.increase_backoff(backoff_seconds)

    def increase_backoff(self, seconds: float) -> float:
        """Return the interval before a retry, given that the previous interval was `seconds`."""
        return min(max(2 * seconds, self._poll_seconds), _MAX_BACKOFF_POLLS * self._poll_seconds)

    def submit_once(self, request: JobRequest) -> Job:
        """Submit `request` without retrying. May raise `SchedulerUnavailableError`."""
        try:
            job = self.scheduler.submit(request)
        except SchedulerUnavailableError as error:
            self._request_error = str(error)
            raise
        with self._lock:
            self._request_error = ""
            self._ledger.add_job(job)
            self._add_ledger_jobs()
        return job

    def forget_job(self, name: str) -> None:
        """Stop tracking the jobs called `name`, whose task is complete."""
        with self._lock:
            for job_id in self._jobs_by_name.pop(name, {}):
                self._ledger.remove_job(job_id)

    def cancel(self, predicate: Callable[[Job], bool], timeout_seconds: float = 120) -> bool:
        """Cancel the jobs that satisfy `predicate`, including those that the listing omits.

        Return whether the scheduler confirmed within `timeout_seconds` that all have ended.
        """
        deadline = time.monotonic() + timeout_seconds
        interval_seconds = min(_MIN_WAIT_SECONDS, self._poll_seconds)
        acknowledged_ids: set[str] = set()
        ended_ids: set[str] = set()
        while time.monotonic() < deadline:
            with self._lock:
                self._ledger.load()
                self._add_ledger_jobs()
                self._query_listing()
                for job_id in acknowledged_ids - self._listing.keys():
                    self._ledger.remove_job(job_id)
                listed_jobs = [
                    job
                    for job in self._listing.values()
                    # A cached listing may show a job that has ended, but COMPLETING is accurate.
                    if job.id not in ended_ids or job.native_state == "COMPLETING"
                ]
                jobs = [*listed_jobs, *self._get_unlisted_jobs()]
            live_jobs = [job for job in jobs if job.state != "ended" and predicate(job)]
            if not live_jobs and not self._listing_error:
                with self._lock:
                    self._ledger.save()
                return True
            try:
                ended_ids |= self.scheduler.cancel_jobs(live_jobs) if live_jobs else set()
                acknowledged_ids |= {job.id for job in live_jobs}
                self._request_error = ""
            except SchedulerUnavailableError as error:
                self._request_error = str(error)
            time.sleep(interval_seconds)
            interval_seconds = min(1.5 * interval_seconds, self._poll_seconds)
        return False

    def request_cancellation(self, jobs: Sequence[Job]) -> None:
        """Ask the scheduler once to cancel `jobs`, without confirming the result."""
        with suppress(SchedulerUnavailableError):
            self.scheduler.cancel_jobs(jobs)

    def _get_unlisted_jobs(self) -> list[Job]:
        """Return the jobs of the ledger that the listing omits."""
        return [
            self._jobs_by_name[entry.job.name].get(job_id, entry.job)
            for job_id, entry in self._ledger.entries.items()
            if job_id not in self._listing and entry.job.name.startswith(self._tag)
        ]

    def _add_ledger_jobs(self) -> None:
        """Track the ledger's new jobs, which count as queued until the listing delay is over."""
        for job_id, entry in self._ledger.entries.items():
            if job_id not in self._jobs_by_name[entry.job.name]:
                self._jobs_by_name[entry.job.name][job_id] = entry.job
                self._next_lookup_times[job_id] = entry.submit_time + self.listing_delay_seconds

    def _record_state(self, job: Job) -> None:
        """Store the state that the scheduler has just reported for `job`."""
        self._jobs_by_name[job.name][job.id] = job
        run_seconds = max(job.elapsed_seconds, self.get_run_seconds(job.id))
        if job.state == "running":  # PBS updates the elapsed time only occasionally
            start_time = self._start_times.setdefault(job.id, time.monotonic() - run_seconds)
            run_seconds = max(run_seconds, time.monotonic() - start_time)
        self._run_seconds[job.id] = run_seconds
        if job.state == "ended":
            self._ledger.remove_job(job.id)

    def _wait_for_listing(self, since: float, deadline: float = math.inf) -> None:
        """Block until a listing is newer than `since`, or until `deadline` (monotonic times)."""
        deadline = min(deadline, time.monotonic() + self.scheduler.site.outage_timeout)
        while True:
            with self._lock:
                self._refresh_listing()
                if self._listing_time > since:
                    return
            self._sleep_unless_stopped(min(_MIN_WAIT_SECONDS, self._poll_seconds), deadline)

    def _refresh_listing(self) -> None:
        """Query the scheduler if the last query is older than the poll interval."""
        if time.monotonic() - self._query_time >= self._poll_seconds:
            self._query_listing()

    def _query_listing(self) -> None:
        """Replace the listing, or keep it and store the error if the scheduler is unavailable."""
        start_time = time.monotonic()
        try:
            jobs = self.scheduler.list_jobs()
        except SchedulerUnavailableError as error:
            self._listing_error = str(error)
            return
        finally:
            self._query_time = time.monotonic()
        self._listing = {job.id: job for job in jobs if job.name.startswith(self._tag)}
        self._listing_time, self._listing_error = start_time, ""
        for job in self._listing.values():
            self._record_state(job)
            self._next_lookup_times.pop(job.id, None)
        for job in jobs:
            if job.id not in self._listing:  # the id belongs to another job now
                self._ledger.remove_job(job.id)

    def _sleep_unless_stopped(self, seconds: float, deadline: float = math.inf) -> None:
        """Sleep for `seconds`; raise `Interrupted` on a stop or at the monotonic `deadline`."""
        if self._stop.wait(min(seconds, deadline - time.monotonic())):
            raise Interrupted("Stopped while waiting for the scheduler.")
        if time.monotonic() >= deadline:
            raise Interrupted(f"Timed out waiting for the scheduler: {self.last_error}")


def _get_submission_order(job: Job) -> tuple[int, str]:
    """Return a sort key that orders the id of `job` numerically."""
    return len(job.id), job.id
