"""One command whose processes never outlive their parent and have exited on return."""

import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Literal, Self

import psutil

from sigmatune._support.atomic_io import get_last_modified_time
from sigmatune.execution.shell import build_export_lines
from sigmatune.execution.watchdog import KILL_DELAY_SECONDS, TOKEN_VARIABLE, WATCHDOG

_SUPERVISION_INTERVAL_SECONDS = 0.1
_ACTIVITY_CHECKS_PER_TIMEOUT = 4
_EXIT_TIMEOUT_SECONDS = 2
_LAST_PID_FILE = Path("/proc/sys/kernel/ns_last_pid")
_MAX_PROBED_PID_COUNT, _MIN_PID_REUSE_SECONDS = 100, 2
"""A host with the default 32,768 ids cannot start enough processes to reuse one any sooner."""
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")

# The parent writes one line to start the command. If it has died, the read fails.
_START_SCRIPT = 'read -r _ && exec "$@" </dev/null'


class Process:
    """A command that is forked on creation, so that `start` is fast, and is killed on exit."""

    _last_listed_pids: ClassVar[frozenset[int]] = frozenset()
    """Those of the latest scan of the host, which cannot descend from a later command."""

    def __init__(
        self, argv: Sequence[str], directory: Path, log: Path, environment: Mapping[str, str]
    ) -> None:
        """Prepare `argv` to run in `directory` with `environment`, appending output to `log`."""
        self.termination: Literal["exited", "stopped", "inactive"] = "exited"
        """Whether the command exited unprompted, or why `wait` signalled it."""
        self.has_launched = True
        """False after `wait` if a launcher started no rank."""
        self._directory, self._log, self._token = directory, log, WATCHDOG.create_token()
        self._earlier_pids = Process._last_listed_pids or self._list_pids()
        self._fork_time = time.monotonic()
        with log.open("ab", buffering=0) as output:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _START_SCRIPT, "sh", *argv],
                bufsize=0,
                cwd=directory,
                env={**environment, TOKEN_VARIABLE: self._token},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        WATCHDOG.add_group(self._child.pid)

    def start(self) -> None:
        """Start the command."""
        assert self._child.stdin
        with suppress(BrokenPipeError):  # it was killed before starting, as its status will show
            self._child.stdin.write(b"\n")

    def wait(
        self,
        stop: threading.Event,
        stop_signal: signal.Signals = signal.SIGTERM,
        inactivity_timeout_seconds: float | None = None,
    ) -> int:
        """Wait for the command and return its exit status.

        Send it `stop_signal`, then SIGTERM, then SIGKILL if `stop` is set, or if it writes
        neither to its log nor to its directory for `inactivity_timeout_seconds`.
        """
        # Polling for the exit would delay the next run.
        waiter = threading.Thread(target=self._wait_for_exit, daemon=True)
        waiter.start()
        self._supervise_command(waiter, stop, inactivity_timeout_seconds)
        if self.termination != "exited":
            # Signal the launcher before its group, because killing it leaves remote ranks running.
            self._send_stop_signal(stop_signal)
            for signal_number in (signal.SIGTERM, signal.SIGKILL):
                waiter.join(KILL_DELAY_SECONDS)
                os.kill(self._child.pid, signal_number)  # does nothing once the command has exited
        exit_status = self._wait_for_exit()
        waiter.join()
        return exit_status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._child:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
            while self._kill_descendants() and time.monotonic() < deadline:
                time.sleep(0.01)
            WATCHDOG.remove_group(self._child.pid)

    def _wait_for_exit(self) -> int:
        """Return the exit status. The command stays a zombie, so that its id is not reused."""
        result = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOWAIT)
        assert result
        return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status

    def _supervise_command(
        self, waiter: threading.Thread, stop: threading.Event, timeout_seconds: float | None
    ) -> None:
        """Wait for `waiter` to end with the command, or set `termination` to why it must stop."""
        activity_time = check_time = time.monotonic()
        last_write: tuple[float, int] | None = None
        while self.termination == "exited":
            waiter.join(_SUPERVISION_INTERVAL_SECONDS)
            if not waiter.is_alive():
                return
            now = time.monotonic()
            if stop.is_set():
                self.termination = "stopped"
            elif timeout_seconds and (
                now - check_time >= timeout_seconds / _ACTIVITY_CHECKS_PER_TIMEOUT
            ):
                check_time = now
                if last_write != (last_write := self._get_last_write()):
                    activity_time = now
                elif now - activity_time >= timeout_seconds:
                    self.termination = "inactive"

    def _get_last_write(self) -> tuple[float, int]:
        """Return the newest modification time in the directory, and the size of the log."""
        log_size = 0
        with suppress(OSError):
            log_size = self._log.stat().st_size
        return get_last_modified_time(self._directory), log_size

    def _send_stop_signal(self, stop_signal: signal.Signals) -> None:
        """Send `stop_signal` to the command."""
        os.kill(self._child.pid, stop_signal)

    @staticmethod
    def _list_pids() -> frozenset[int]:
        """Return the processes on this host, and keep them for the next command."""
        pids = Process._last_listed_pids = frozenset(psutil.pids())
        return pids

    def _list_new_pids(self) -> Iterable[int]:
        """Return the ids that may have been assigned since the command was forked.

        Listing a busy host takes longer than a brief command, and Linux assigns ids in sequence.
        """
        if time.monotonic() - self._fork_time < _MIN_PID_REUSE_SECONDS:
            with suppress(OSError):
                pids = range(self._child.pid, int(_LAST_PID_FILE.read_bytes()) + 1)
                if 0 < len(pids) <= _MAX_PROBED_PID_COUNT:
                    return pids
        return self._list_pids() - self._earlier_pids

    def _kill_descendants(self) -> bool:
        """Kill the processes on this host that have the command's token; return whether any had."""
        other_groups = {os.getpgrp(), *WATCHDOG.groups} - {self._child.pid}
        has_descendants = False
        for pid in self._list_new_pids():
            with suppress(psutil.Error, OSError):
                if pid == self._child.pid or os.getpgid(pid) in other_groups:
                    continue
                process = psutil.Process(pid)
                if process.environ().get(TOKEN_VARIABLE) == self._token:
                    has_descendants = True
                    process.kill()
        return has_descendants


class LaunchedProcess(Process):
    """A command that an MPI launcher starts on every rank.

    The launcher receives `/bin/sh` and the path of a script, so that a wrapper that splits its
    arguments or drops environment variables still starts the command unchanged.
    """

    def __init__(
        self,
        launcher: Sequence[str],
        argv: Sequence[str],
        directory: Path,
        log: Path,
        environment: Mapping[str, str],
        rank_variables: Mapping[str, str],
    ) -> None:
        """Prepare `launcher` as `Process` does, to run `argv` with `rank_variables` exported."""
        self._script, self._marker = log.with_suffix(".launch.sh"), log.with_suffix(".launched")
        lines = [
            f"true >{shlex.quote(str(self._marker))}",
            f"cd {shlex.quote(str(directory))} || exit",
            *build_export_lines(rank_variables),
            f"exec {shlex.join(argv)}",
        ]
        self._script.write_text("\n".join(lines) + "\n")
        script_path = str(self._script)
        if shlex.quote(script_path) != script_path:
            script_path = os.path.relpath(script_path, directory)
        super().__init__([*launcher, "/bin/sh", script_path], directory, log, environment)

    def wait(
        self,
        stop: threading.Event,
        stop_signal: signal.Signals = signal.SIGTERM,
        inactivity_timeout_seconds: float | None = None,
    ) -> int:
        """Wait as `Process.wait` does, and set `has_launched`."""
        exit_status = super().wait(stop, stop_signal, inactivity_timeout_seconds)
        self.has_launched = self._marker.exists()
        return exit_status

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for path in (self._script, self._marker):
            with suppress(OSError):
                path.unlink()

    def _send_stop_signal(self, stop_signal: signal.Signals) -> None:
        """Send `stop_signal` past any wrapper script, which would die without forwarding it."""
        with suppress(psutil.Error):
            if launchers := _find_wrapped_programs(psutil.Process(self._child.pid)):
                for launcher in launchers:
                    launcher.send_signal(stop_signal)
                return
        super()._send_stop_signal(stop_signal)


def _find_wrapped_programs(process: psutil.Process) -> list[psutil.Process]:
    """Return `process` unless it is a shell, or else its nearest descendants that are not."""
    if Path(process.exe()).name not in _SHELLS:
        return [process]
    return [program for child in process.children() for program in _find_wrapped_programs(child)]
