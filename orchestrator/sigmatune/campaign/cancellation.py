"""`cancel`: stopping a campaign's driver and jobs from another process."""

import time
from contextlib import suppress

from sigmatune._support.errors import InputError, Interrupted
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.jobs import find_driver, get_job_queue
from sigmatune.campaign.summary import read_summary

_DRIVER_TIMEOUT_SECONDS = 60
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.2, 5
"""The interval doubles between these, because each poll may query the scheduler."""


def cancel_campaign(campaign: Campaign) -> None:
    """Stop the driver and every job of `campaign`. Raise `Interrupted` if that is unconfirmed."""
    if not read_summary(campaign).final_state:
        campaign.cancel_file.touch()
    queue, deadline = get_job_queue(campaign), time.monotonic() + _DRIVER_TIMEOUT_SECONDS

    def cancel_jobs() -> None:
        with suppress(InputError):  # its scheduler is on another machine
            if queue and not queue.cancel(lambda _: True):
                raise Interrupted(f"Some jobs may still be running. {queue.last_error}")

    cancel_jobs()
    if find_driver(campaign):
        poll_seconds = _MIN_POLL_SECONDS
        while driver := find_driver(campaign):
            if time.monotonic() > deadline:
                raise Interrupted(f"The driver, {driver}, has not stopped yet.")
            time.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
        cancel_jobs()  # those that it submitted meanwhile
