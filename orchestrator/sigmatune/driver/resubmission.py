"""`submit`: the driver as a chain of batch jobs, each starting when the previous one has ended.

A job takes the lease and queues its successors before it imports the numerical libraries, so that
few faults can end it first. Only the holder of the lease submits or cancels driver jobs.
"""

import logging
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.errors import CampaignError, InputError, SigmatuneError
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.lease import LEASE_TIMEOUT_SECONDS
from sigmatune.campaign.summary import read_summary
from sigmatune.driver.cancellation import CancellationToken, cancel_on_signals
from sigmatune.driver.heartbeat import acquire_lease
from sigmatune.driver.spare_jobs import (
    SPARE_JOB_COUNT,
    build_driver_command,
    build_driver_request,
    build_fallback_request,
    create_maintainer,
)
from sigmatune.execution.queue import DRIVER_JOB, JobQueue, create_job_queue, get_current_job_id
from sigmatune.execution.schedulers.base import SchedulerUnavailableError
from sigmatune.execution.sites import Site
from sigmatune.execution.tasks import schedule_walltime_alarm
lazy from sigmatune.campaign.model_files import ModelFiles
lazy from sigmatune.config.experiment import Experiment
lazy from sigmatune.driver.job_plan import plan_driver
lazy from sigmatune.driver.lifecycle import run_campaign
lazy from sigmatune.driver.runner import prepare_site
lazy from sigmatune.problem.loading import load_experiment

logger = logging.getLogger(__name__)
_MAX_CONSECUTIVE_FAILURES = 3
"""Driver jobs that stop on a machine fault in the same round, after which the chain ends."""
MAX_CONSECUTIVE_KILLS = 20
"""The same for those that die without warning. Preemption and node failures cause far fewer."""
_LEASE_WAIT_SECONDS = LEASE_TIMEOUT_SECONDS + 30
_DISK_FAULT_BACKOFF_POLLS = 30
"""A job waits this long before it exits, or a brief disk fault would count as several."""
_SUBMIT_TIMEOUT_SECONDS = 60
"""How long `submit` retries its first job, while the user waits."""
_CANCEL_TIMEOUT_SECONDS = 30


def submit_driver(
    campaign: Campaign, experiment: Experiment, site: Site, token: CancellationToken
) -> list[str]:
    """Queue the first driver jobs and return their ids, or detach a driver on this host."""
    queue = create_job_queue(site, campaign.job_tag, token.event, campaign.path)
    if not queue or (plan := plan_driver(experiment, site)).location == "login":
        write_json(campaign.submission_file, {"shared": not queue})
        _detach_driver(campaign)
        return []
    submission = {
        "shared": plan.location == "allocation",
        "cores": plan.core_count,
        "threads": plan.threads,
        "seconds": plan.walltime_seconds,
    }
    write_json(campaign.submission_file, submission)
    try:
        first_request = build_driver_request(campaign, queue, [])
        job_ids = [queue.submit(first_request, _SUBMIT_TIMEOUT_SECONDS).id]
    except SigmatuneError:
        campaign.submission_file.unlink()
        raise
    job_count = 1 + SPARE_JOB_COUNT if site.submit_from_jobs else site.chain
    try:
        if site.submit_from_jobs and not queue.scheduler.has_durable_dependencies:
            job_count = 2  # the first job submits its own successor
            job_ids.append(queue.submit_once(build_fallback_request(campaign, queue)).id)
        while len(job_ids) < job_count:
            job_ids.append(queue.submit_once(build_driver_request(campaign, queue, job_ids)).id)
    except SchedulerUnavailableError as error:
        logger.info("the scheduler accepted %d of %d jobs: %s", len(job_ids), job_count, error)
    return job_ids


def _detach_driver(campaign: Campaign) -> None:
    """Start a driver for `campaign` in a session of its own."""
    with campaign.log_file.open("ab") as log:
        subprocess.Popen(
            build_driver_command(campaign),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def run_driver(campaign: Campaign, token: CancellationToken) -> None:
    """Continue `campaign` as `submit` has arranged, unless another driver keeps its lease."""
    if not (submission := read_json(campaign.submission_file)):  # `run` has taken over
        return
    site, is_shared = Site.load(campaign.site_file), submission["shared"]
    job_id = get_current_job_id(site) if "seconds" in submission else None
    deadline = schedule_walltime_alarm(submission["seconds"]) if job_id else math.inf
    # An allocation is too expensive to keep idle for as long as a one-core job.
    disk_timeout = _DISK_FAULT_BACKOFF_POLLS * site.poll if is_shared else site.outage_timeout
    if not (lease := _wait_for_lease(campaign, site, token, disk_timeout)):
        return
    with lease:
        # The queue loads the jobs that the previous holder of the lease has recorded.
        queue = create_job_queue(site, campaign.job_tag, token.event, campaign.path)
        if queue and job_id:
            _run_driver_job(campaign, queue, job_id, token, is_shared, deadline)
        elif _has_work(campaign):
            _continue_campaign(campaign, site, token, is_shared, queue)


def _wait_for_lease(
    campaign: Campaign, site: Site, token: CancellationToken, disk_timeout_seconds: float
) -> ExitStack | None:
    """Return a context that holds the lease of `campaign`, or None if a live driver keeps it.

    Wait for a dead owner's lease to expire, and for up to `disk_timeout_seconds` for a full disk.
    """
    start_time, lease = time.monotonic(), ExitStack()
    while True:
        try:
            lease.enter_context(acquire_lease(campaign, site, token, clears_cancellation=False))
            return lease
        except InputError:
            if time.monotonic() - start_time > _LEASE_WAIT_SECONDS:
                return None
        except OSError:
            if time.monotonic() - start_time > disk_timeout_seconds:
                raise
        # Each check of an owner in a job costs a query. A detached driver waits for `submit`.
        token.sleep(site.poll if get_current_job_id(site) else min(1, site.poll))


def _run_driver_job(
    campaign: Campaign,
    queue: JobQueue,
    job_id: str,
    token: CancellationToken,
    is_shared: bool,
    deadline: float,
) -> None:
    """Continue `campaign` in the job `job_id`, and cancel the chain unless it has more to do.

    The monotonic `deadline` is when the job's wall time cancels `token`.
    """
    site, keeps_chain = queue.scheduler.site, False
    maintainer = site.submit_from_jobs and create_maintainer(campaign, queue, job_id, token)
    try:
        if _has_work(campaign):
            with _limit_kills(campaign), maintainer or nullcontext():
                _continue_campaign(campaign, site, token, is_shared, queue)
    except Exception as error:
        # A signal also ends the compiler or the site's set-up, which then looks like bad input.
        if isinstance(error, InputError | CampaignError) and not token.is_cancelled:
            raise
        keeps_chain = not campaign.cancel_file.exists() and _should_resubmit(campaign, token)
        if keeps_chain and isinstance(error, OSError):
            token.sleep_unless_cancelled(_DISK_FAULT_BACKOFF_POLLS * site.poll)
        # Any other cancellation may be the user's, of every job.
        if keeps_chain and maintainer and (not token.is_cancelled or time.monotonic() >= deadline):
            maintainer.ensure_successor()
        raise
    finally:
        if not keeps_chain:
            queue.cancel(
                lambda job: queue.has_kind(DRIVER_JOB, job) and job.id != job_id,
                _CANCEL_TIMEOUT_SECONDS,
            )


def _has_work(campaign: Campaign) -> bool:
    """Return whether `campaign` has neither ended nor been cancelled."""
    return not (campaign.cancel_file.exists() or read_summary(campaign).final_state)


def _continue_campaign(
    campaign: Campaign,
    site: Site,
    token: CancellationToken,
    is_shared: bool,
    queue: JobQueue | None,
) -> None:
    """Run `campaign`, whose members use this process's cores if `is_shared`, or else `queue`."""
    experiment = load_experiment(campaign.experiment_file)
    ModelFiles(campaign.path).require_unchanged()  # the job may have queued for days
    prepare_site(site, experiment, token)
    run_campaign(campaign, experiment, site, token, "here" if is_shared else "queue", queue)


def _should_resubmit(campaign: Campaign, token: CancellationToken) -> bool:
    """Count a driver that stopped on a machine fault, and return whether another may follow."""
    return token.is_cancelled or _count_event(campaign, "faults") < _MAX_CONSECUTIVE_FAILURES


@contextmanager
def _limit_kills(campaign: Campaign) -> Iterator[None]:
    """Count this driver as killed until it leaves the context. Refuse it after too many."""
    if _count_event(campaign, "kills") > MAX_CONSECUTIVE_KILLS:
        raise CampaignError(
            f"{MAX_CONSECUTIVE_KILLS} driver jobs in a row were killed in one round, perhaps for "
            "lack of memory. Correct the cause, and submit the campaign again."
        )
    try:
        yield
    finally:
        with suppress(OSError):
            if submission := read_json(campaign.submission_file):
                write_json(campaign.submission_file, submission | {"kills": {}})


def _count_event(campaign: Campaign, key: str) -> int:
    """Record one more event under `key`, and return their number in the current round.

    It is 0 if the disk is full.
    """
    with suppress(OSError):
        if submission := read_json(campaign.submission_file):
            round_key = str(read_summary(campaign).round_count)
            count = submission.get(key, {}).get(round_key, 0) + 1
            write_json(campaign.submission_file, submission | {key: {round_key: count}})
            return count
    return 0


if __name__ == "__main__":
    try:
        with cancel_on_signals() as signal_token:
            run_driver(Campaign.open(Path(sys.argv[1])), signal_token)
    except (SigmatuneError, OSError) as error:
        sys.exit(f"Error: {error}")
