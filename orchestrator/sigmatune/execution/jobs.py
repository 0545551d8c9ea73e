"""One batch job for one task, submitted or adopted."""

import math
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from sigmatune._support.atomic_io import write_json
from sigmatune._support.errors import InputError
from sigmatune.execution.queue import MEMBER_JOB, JobQueue
from sigmatune.execution.result_watcher import ResultWatcher
from sigmatune.execution.schedulers.base import JobRequest, SchedulerUnavailableError
from sigmatune.execution.tasks import Task, TaskFailure

MAX_UNPACED_JOB_COUNT, SUBMISSION_INTERVAL_SECONDS = 50, 0.6
"""More jobs than this are submitted at this interval. Each takes six file operations."""
GRACE_POLLS, GRACE_RUN_FRACTION = 10, 0.25
"""A queued job is always given this many poll intervals to start, and this share of a run."""
_STUCK_WAIT_FACTOR = 4
"""A job is stuck once it has also waited this many times the median wait of recent jobs."""
_RECENT_JOB_COUNT = 20
_MAX_STATE_INTERVAL_SECONDS = 1
"""The longest interval between a job's lookups in the cached listing."""
_CHECK_PAUSE_SECONDS = 1
"""For how long a paced submission suspends checks for results, so the rates do not add up."""
_WALLTIME_SAFETY_FACTOR, _WALLTIME_MARGIN_SECONDS = 3, 600


def compute_grace_seconds(poll_seconds: float, run_seconds: float) -> float:
    """Return how long a queued job is waited for in any case, if a run takes `run_seconds`."""
    return max(GRACE_POLLS * poll_seconds, GRACE_RUN_FRACTION * run_seconds)


def build_job_request(task: Task, queue: JobQueue, kind: str = MEMBER_JOB) -> JobRequest:
    """Return the request for a job of `kind` that runs `task`.

    It asks for less than the wall-time limit where it can, because short jobs start sooner.
    """
    site = queue.scheduler.site
    walltime_seconds = site.get_walltime_limit(task.core_count)
    if task.estimated_seconds:
        required_seconds = (
            _WALLTIME_SAFETY_FACTOR * task.estimated_seconds + _WALLTIME_MARGIN_SECONDS
        )
        walltime_seconds = min(walltime_seconds, required_seconds)
    return JobRequest(
        name=queue.build_job_name(kind + task.label),
        command=task.build_job_command(site, walltime_seconds),
        core_count=task.core_count,
        walltime_seconds=walltime_seconds,
        log=task.log_directory / f"{task.claim_path.name}.job.log",
        threads=task.threads,
    )


@dataclass
class _Submission:
    """The job of an active task. Times are monotonic."""

    request: JobRequest
    submit_time: float | None = None
    """None until it is submitted, and if it had started under an earlier driver."""
    wait_seconds: float = 0
    """For how long it has been seen to be queued."""
    may_be_duplicated: bool = True


class JobRunner:
    """Runs tasks as batch jobs, one calling thread for each."""

    def __init__(self, queue: JobQueue, stop: threading.Event, kind: str = MEMBER_JOB) -> None:
        """Submit jobs of `kind` to `queue`. Setting `stop` ends the wait, not the jobs."""
        self._queue, self._stop, self._kind = queue, stop, kind
        self._watcher = ResultWatcher(stop, self._is_pacing_submissions)
        self._paced_submit_time, self._pacing_lock = -math.inf, threading.Lock()
        self._submissions: dict[str, _Submission] = {}
        """By the label of the task."""
        self._recent_durations: deque[tuple[float, float]] = deque(maxlen=_RECENT_JOB_COUNT)
        """The seconds that each job waited and ran."""

    def run_task(self, task: Task, ensemble_size: int = 1) -> TaskFailure | None:
        """Submit or adopt the job of `task`, and wait until it has a result or has failed.

        `ensemble_size` tasks are being submitted together.
        """
        request = build_job_request(task, self._queue, self._kind)
        job_file = task.log_directory / f"{task.claim_path.name}.job.json"
        self._submissions[task.label] = submission = _Submission(request)
        try:
            if not task.claim_path.exists():
                job_id = self._submit_job(request, ensemble_size > MAX_UNPACED_JOB_COUNT)
                submission.submit_time = time.monotonic()
                write_json(job_file, {"job": job_id}, sync="file")
            with self._watcher.watch_file(task.result_file) as finished:
                failure = self._wait_for_result(task, submission, finished)
        finally:
            del self._submissions[task.label]
        if not failure and not self._stop.is_set():
            self._record_durations(submission)
            self._cancel_duplicates(request.name)
            self._queue.forget_job(request.name)
            with suppress(OSError):  # inode quotas are tight, and the result names the job
                job_file.unlink()
                if not request.log.stat().st_size:
                    request.log.unlink()
        return failure

    def is_queued(self, task: Task) -> bool:
        """Return whether the job of `task` is submitted and has not started."""
        job = self._queue.find_job(self._queue.build_job_name(self._kind + task.label))
        return job is not None and job.state == "queued"

    def duplicate_stuck_job(self, task: Task) -> bool:
        """Submit a second job for `task` if its first is stuck in the queue; return whether.

        The first job to claim the task runs it, so the result is the same either way.
        """
        submission, queue = self._submissions.get(task.label), self._queue
        if not (submission and submission.may_be_duplicated and self._is_stuck(submission)):
            return False
        submission.may_be_duplicated = False
        if len(queue.get_known_jobs(submission.request.name)) > 1 or task.claim_path.exists():
            return False
        with suppress(SchedulerUnavailableError, InputError):
            queue.submit_once(submission.request)
            return True
        return False

    def _is_stuck(self, submission: _Submission) -> bool:
        """Return whether the job of `submission` has been queued far longer than recent ones."""
        if not (durations := self._recent_durations.copy()):
            return False
        wait_seconds, run_seconds = map(median, zip(*durations, strict=True))
        grace_seconds = compute_grace_seconds(self._queue.scheduler.site.poll, run_seconds)
        return submission.wait_seconds > max(grace_seconds, _STUCK_WAIT_FACTOR * wait_seconds)

    def _record_durations(self, submission: _Submission) -> None:
        """Record how long the job of `submission`, which has just finished, waited and ran."""
        if submission.submit_time is not None:
            run_seconds = time.monotonic() - submission.submit_time - submission.wait_seconds
            self._recent_durations.append((submission.wait_seconds, run_seconds))

    def _cancel_duplicates(self, job_name: str) -> None:
        """Cancel the queued jobs called `job_name`, if another of that name has started."""
        jobs = self._queue.get_known_jobs(job_name)
        queued_jobs = [job for job in jobs if job.state == "queued"]
        if len(jobs) > 1 and queued_jobs:
            self._queue.request_cancellation(queued_jobs)

    def _submit_job(self, request: JobRequest, is_paced: bool) -> str:
        """Submit `request`, after the submission interval if `is_paced`; return the job's id."""
        if not is_paced:
            return self._queue.submit(request).id
        with self._pacing_lock:
            self._stop.wait(
                self._paced_submit_time + SUBMISSION_INTERVAL_SECONDS - time.monotonic()
            )
            job_id = self._queue.submit(request).id
            self._paced_submit_time = time.monotonic()
        return job_id

    def _is_pacing_submissions(self) -> bool:
        """Return whether a paced submission is in progress, or has just ended."""
        elapsed_seconds = time.monotonic() - self._paced_submit_time
        return self._pacing_lock.locked() or elapsed_seconds < _CHECK_PAUSE_SECONDS

    def _wait_for_result(
        self, task: Task, submission: _Submission, finished: threading.Event
    ) -> TaskFailure | None:
        """Return None once `task` has a result or `finished` is set, or else why its job ended."""
        queue, job_name = self._queue, submission.request.name
        interval_seconds = min(queue.scheduler.site.poll, _MAX_STATE_INTERVAL_SECONDS)
        live_time, is_listed, has_started = time.monotonic(), False, False
        while True:
            now = time.monotonic()
            was_listed, is_listed = is_listed, queue.is_listed_as_live(job_name)
            if was_listed and not is_listed and task.result_file.exists():
                return None
            job = queue.find_job(job_name)
            if job and job.state == "queued" and submission.submit_time is not None:
                submission.wait_seconds = now - submission.submit_time
            if job and job.state == "running" and not has_started:
                has_started = True
                self._cancel_duplicates(job_name)
            if job and job.state != "ended":
                live_time = now
            elif task.result_file.exists():
                return None
            elif job and job.failure_code:
                return TaskFailure(job.failure_code, f"job {job.id} ended as {job.native_state}")
            elif now - live_time > queue.listing_delay_seconds:
                # The delay also lets the result reach this host's view of the filesystem.
                return TaskFailure("lost", "its job left the queue with no result")
            if finished.wait(interval_seconds):
                return None
