"""Progress of an ensemble as log records, from which a terminal draws a progress bar."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

logger = logging.getLogger(__name__)


class ProgressEvent(NamedTuple):
    """The `progress` attribute of a log record."""

    label: str
    completed_count: int
    total_count: int
    is_final: bool = False


@contextmanager
def track_progress(label: str, member_count: int) -> Iterator[Callable[[], None]]:
    """Log the start of the ensemble `label`, and yield the function to call as each member ends."""
    event = ProgressEvent(label, 0, member_count)

    def log_completion() -> None:
        nonlocal event
        event = event._replace(completed_count=event.completed_count + 1)
        logger.debug("%s: %d of %d members ended", *event[:3], extra={"progress": event})

    noun = "member" if member_count == 1 else "members"
    logger.info("running %s: %d %s", label, member_count, noun, extra={"progress": event})
    try:
        yield log_completion
    finally:
        logger.debug("%s ended", label, extra={"progress": event._replace(is_final=True)})
