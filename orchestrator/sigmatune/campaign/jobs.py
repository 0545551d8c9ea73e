"""Queries about a campaign's batch jobs, on the site that it last ran on."""

import threading
from contextlib import suppress

from sigmatune._support.errors import InputError
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.lease import LeaseOwner
lazy from sigmatune.execution.queue import DRIVER_JOB, JobQueue, create_job_queue
lazy from sigmatune.execution.sites import Site


def get_job_queue(campaign: Campaign) -> JobQueue | None:
    """Return the queue of `campaign`'s jobs, or None if its site has no scheduler."""
    if not campaign.exists():
        return None
    site = Site.load(campaign.site_file)
    return create_job_queue(site, campaign.job_tag, threading.Event(), campaign.path)


def has_job_ended(campaign: Campaign, job_id: str) -> bool:
    """Return whether the job `job_id` is known to have ended. No reply counts as not ended."""
    with suppress(InputError):
        if queue := get_job_queue(campaign):
            return queue.has_job_ended(job_id)
    return False


def find_driver(campaign: Campaign) -> LeaseOwner | None:
    """Return the live driver of `campaign`, if there is one."""
    return campaign.lease.find_owner(lambda job_id: has_job_ended(campaign, job_id))


def list_driver_jobs(campaign: Campaign) -> list[str] | None:
    """Return the ids of the live driver jobs, or None if the scheduler does not reply.

    A chain in which every job is held has lost its dependencies, and counts as having none.
    """
    if not campaign.submission_file.exists():
        return []
    with suppress(InputError):  # its scheduler is on another machine
        if queue := get_job_queue(campaign):
            jobs = queue.get_live_jobs(DRIVER_JOB)
            if queue.last_error:
                return None
            return [] if all(job.is_held for job in jobs) else [job.id for job in jobs]
    return []


def cancel_held_driver_jobs(campaign: Campaign) -> None:
    """Cancel the held jobs that an earlier chain of `campaign` has left."""
    with suppress(InputError):  # its scheduler is on another machine
        if campaign.submission_file.exists() and (queue := get_job_queue(campaign)):
            held_ids = {job.id for job in queue.get_live_jobs(DRIVER_JOB) if job.is_held}
            if held_ids:
                queue.cancel(lambda job: job.id in held_ids)
