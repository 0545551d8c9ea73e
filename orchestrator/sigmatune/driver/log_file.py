"""Copying the package's log records to a campaign's `driver.log`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write: a full disk must not flood the terminal or end the campaign."""


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append this thread's records, from level INFO up, to the file `path`."""
    logger, thread_id = logging.getLogger("sigmatune"), threading.get_ident()
    handler = _LogFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.setLevel(logging.INFO)
    handler.addFilter(lambda record: record.thread == thread_id)  # not another campaign's
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
