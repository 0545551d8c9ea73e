"""Running the commands of one segment under the limits on inactivity and log size."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from sigmatune._support.atomic_io import read_tail
from sigmatune.campaign.members import Attempt, AttemptResult
from sigmatune.execution.placement import TaskContext
from sigmatune.execution.processes import Process
from sigmatune.model import Command, ExternalModel, Failure
from sigmatune.worker.failures import classify_exit, classify_stop

DEFAULT_INACTIVITY_TIMEOUT_SECONDS = 2 * 3600
"""Longer than a slow model with buffered logging takes between monthly files."""
MAX_LOG_BYTES = 2_000_000_000
"""Far above a verbose model's log. A model that passes it would go on to fill the disk."""
_CHECK_INTERVAL_SECONDS = 2
"""Each check costs two metadata operations on a shared filesystem."""
_LOG_TAIL_BYTES = 20_000


class _StopCondition(threading.Event):
    """An event that reads as set if `stop` is, or if the log of `attempt` is too large.

    Polling it also dates the attempt's directory, from which a lost attempt's cost is derived.
    """

    def __init__(self, stop: threading.Event, attempt: Attempt) -> None:
        super().__init__()
        self._stop, self._attempt = stop, attempt
        self._check_time = time.monotonic()

    @override
    def is_set(self) -> bool:
        if time.monotonic() - self._check_time >= _CHECK_INTERVAL_SECONDS:
            self._check_time = time.monotonic()
            with suppress(OSError):
                os.utime(self._attempt.path)
            if _is_oversized(self._attempt.model_log):
                self.set()
        return self._stop.is_set() or super().is_set()


@dataclass(frozen=True)
class CommandRunner:
    """Runs the `command` that `model` prepared in the run directory of `attempt`."""

    context: TaskContext
    attempt: Attempt
    model: ExternalModel[Any]
    command: Command

    def run_steps(self, on_start: Callable[[], AttemptResult | None]) -> AttemptResult | None:
        """Run `pre_run`, the model and `post_run`. Return None, or why the run is not complete.

        `on_start` is called once the cores are held, and may return a reason not to start.
        """
        context, command = self.context, self.command
        steps = {"pre_run": command.pre_run, "run": command.argv, "post_run": command.post_run}
        with ExitStack() as stack:
            processes = {
                name: stack.enter_context(
                    context.create_process(
                        argv,
                        self.attempt.run_directory,
                        self.attempt.model_log,
                        command.environment,
                        use_launcher=name == "run" and not command.launches_itself,
                    )
                )
                for name, argv in steps.items()
                if argv
            }
            with context.reservation:
                result = classify_stop(context) if context.stop.is_set() else on_start()
                for name, process in processes.items():
                    result = result or self._run_step(name, process)
                    if name == "pre_run" and command.after_pre_run:
                        command.after_pre_run()
        if _is_oversized(log := self.attempt.model_log):
            log.write_text(read_tail(log, _LOG_TAIL_BYTES))
            cause = f"its log exceeded the limit of {MAX_LOG_BYTES:,} bytes"
            return AttemptResult("failed", "log_overflow", cause)
        return result

    def _run_step(self, name: str, process: Process) -> AttemptResult | None:
        """Run `process` as the step `name`. Return None if it succeeded, or else why it did not."""
        context, log = self.context, self.attempt.model_log
        timeout_seconds = (
            context.site.hang_timeout
            or self.command.inactivity_timeout_seconds
            or DEFAULT_INACTIVITY_TIMEOUT_SECONDS
        )
        process.start()
        stop = _StopCondition(context.stop, self.attempt)
        exit_status = process.wait(stop, self.command.stop_signal, timeout_seconds)
        log_tail = read_tail(log, _LOG_TAIL_BYTES)
        if name == "run":
            failure = self.model.diagnose(self.attempt.run_directory, exit_status, log_tail)
        else:
            cause = f"{name} exited with status {exit_status}"
            failure = Failure("failed", cause) if exit_status else None
        if failure and failure.kind == "unstable":
            return AttemptResult("unstable", "numerical_instability", failure.cause)
        # A launcher that is told to stop may report success for ranks that it has killed.
        if process.termination == "stopped" or context.stop.is_set():
            return classify_stop(context)
        if failure and not process.has_launched:
            launcher = context.site.launcher[0]
            cause = f"{launcher} started nothing: {' '.join(log_tail.split())[-300:]}"
            return AttemptResult("interrupted", "launcher_error", cause)
        if process.termination == "inactive":
            cause = f"it wrote nothing for {timeout_seconds:g} s (hang_timeout), and was killed"
            return AttemptResult("failed", "inactivity_timeout", cause)
        return classify_exit(context, exit_status, failure) if failure else None


def _is_oversized(log: Path) -> bool:
    """Return whether the file `log` exceeds `MAX_LOG_BYTES`."""
    with suppress(OSError):
        return log.stat().st_size > MAX_LOG_BYTES
    return False
