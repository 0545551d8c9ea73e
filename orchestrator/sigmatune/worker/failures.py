"""Classifying how a model's process ended, by its status and never by a pattern in its log."""

import errno
import os
import signal
import tempfile
from pathlib import Path

from sigmatune._support.errors import InputError, Interrupted
from sigmatune.campaign.members import AttemptResult
from sigmatune.execution.placement import TaskContext
from sigmatune.model import Failure

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)
_DISK_PROBE_BYTES = 65536
_KILL_SIGNALS = frozendict(
    (status, number)
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1)
    for status in (-number, 128 + number)  # a shell or launcher reports the second form
)
_STOP_SIGNAL_LAG_SECONDS = 2
"""A scheduler that ends a job may signal the model this long before it signals the worker."""


def classify_stop(context: TaskContext) -> AttemptResult:
    """Return the result of an attempt that `context` was told to stop."""
    if context.has_timed_out:
        return AttemptResult("interrupted", "timeout", "it reached its job's wall time")
    return AttemptResult("interrupted", "stopped", "it was stopped")


def classify_exit(context: TaskContext, exit_status: int, failure: Failure) -> AttemptResult:
    """Return the result of a process that ended with `exit_status`, and `failure` as diagnosis."""
    if exit_status == os.EX_IOERR:
        return AttemptResult("interrupted", "disk_error", "it could not write its output")
    if context.job_id and context.stop.wait(_STOP_SIGNAL_LAG_SECONDS):
        return classify_stop(context)
    if exit_status not in _KILL_SIGNALS:
        return AttemptResult("failed", "model_error", failure.cause)
    cause = f"it was killed by {_KILL_SIGNALS[exit_status].name}"
    if _KILL_SIGNALS[exit_status] == signal.SIGKILL:
        cause += ", as when memory runs out"
    return AttemptResult("interrupted", "killed", cause)


def classify_exception(error: Exception, is_run_complete: bool) -> AttemptResult:
    """Return the result of an attempt whose adapter raised `error`."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return AttemptResult("interrupted", "disk_error", str(error.strerror))
    if isinstance(error, Interrupted):  # the scheduler's fault, not the model's
        return AttemptResult("interrupted", "lost", str(error))
    details = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    if is_run_complete:
        cause = f"its output could not be used: {details}"
        return AttemptResult("unreduced", "unreadable_output", cause)
    return AttemptResult("failed", "setup_error", f"it could not be set up: {details}")


def find_disk_fault(directory: Path) -> AttemptResult | None:
    """Return the fault that a test write to `directory` meets, such as a full disk, or None."""
    try:
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(os.urandom(_DISK_PROBE_BYTES))  # a filesystem may compress zeros
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno in _DISK_ERRORS:
            return classify_exception(error, is_run_complete=False)
    return None
