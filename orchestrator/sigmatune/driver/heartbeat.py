"""Holding a campaign's lease, with a thread that renews it and watches for cancellation."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.jobs import has_job_ended
from sigmatune.campaign.lease import HEARTBEAT_SECONDS
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.execution.queue import get_current_job_id
from sigmatune.execution.sites import Site

_CANCEL_POLL_SECONDS = 0.5


@contextmanager
def acquire_lease(
    campaign: Campaign, site: Site, token: CancellationToken, clears_cancellation: bool = True
) -> Iterator[None]:
    """Hold the lease of `campaign`. Losing it, or `sigmatune cancel`, cancels `token`.

    With `clears_cancellation`, an earlier `sigmatune cancel` no longer applies.
    """
    campaign.lease.acquire(get_current_job_id(site), partial(has_job_ended, campaign))
    is_released = threading.Event()

    def keep_lease_alive() -> None:
        renewal_time = time.monotonic()
        while not is_released.wait(_CANCEL_POLL_SECONDS):
            with suppress(OSError):
                if campaign.cancel_file.exists():
                    token.cancel("The campaign was cancelled.")
                if time.monotonic() - renewal_time > HEARTBEAT_SECONDS:
                    renewal_time = time.monotonic()
                    if not campaign.lease.renew():
                        token.cancel("Another driver has taken over the campaign.")

    heartbeat_thread = threading.Thread(target=keep_lease_alive, daemon=True)
    try:
        if clears_cancellation:
            campaign.cancel_file.unlink(missing_ok=True)
        heartbeat_thread.start()
        yield
    finally:
        is_released.set()
        with suppress(RuntimeError):  # the thread may never have started
            heartbeat_thread.join()
        campaign.lease.release()
