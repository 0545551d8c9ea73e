"""The helper process that kills this process's commands when it dies, even by SIGKILL."""

import os
import subprocess
import threading
import uuid
from contextlib import suppress

KILL_DELAY_SECONDS = 8
"""Seconds between the stop signal, SIGTERM and SIGKILL."""
TOKEN_VARIABLE = "SIGMATUNE_PROCESS_TOKEN"
"""Identifies the descendants of a command, even those that leave its process group."""

# Each line of standard input lists the current process groups, as arguments of `kill`. The input
# ends only when the parent has died. $1 is the prefix of its tokens.
_SCRIPT = f"""trap '' HUP INT TERM
exec 3<&0
(
    groups=$(tail -n 1 <&3) && [ "$groups" ] || exit
    kill -TERM $groups
    seconds=0
    for group in $groups; do
        while kill -0 $group && [ $((seconds += 1)) -le {KILL_DELAY_SECONDS} ]; do sleep 1; done
    done
    kill -KILL $groups $(grep -lz "^{TOKEN_VARIABLE}=$1" /proc/[0-9]*/environ | cut -d/ -f3)
) &"""


class Watchdog:
    """Kills `groups` and the processes that have one of its tokens, once this process has died."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._reset_state()
        os.register_at_fork(after_in_child=self._reset_state)

    def create_token(self) -> str:
        """Return a new value for `TOKEN_VARIABLE`."""
        return self._token_prefix + uuid.uuid4().hex

    def add_group(self, group: int) -> None:
        """Add the process group `group`."""
        with self._lock:
            self._send_groups(self.groups | {group})

    def remove_group(self, group: int) -> None:
        """Remove the process group `group`, before its id can be reused."""
        with self._lock:
            self._send_groups(self.groups - {group})

    def _reset_state(self) -> None:
        """Begin with no groups and no helper. A forked process must not share its parent's."""
        self.groups: frozenset[int] = frozenset()
        """The process group of each current command."""
        self._token_prefix, self._lock = uuid.uuid4().hex, threading.Lock()
        self._close_pipe()

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
        self._pipe = None

    def _send_groups(self, groups: frozenset[int]) -> None:
        """Send `groups` to the helper, which is started if there is none or it has been killed."""
        self.groups = groups
        line = " ".join(f"-{group}" for group in groups).encode() + b"\n"
        if self._pipe is not None:
            with suppress(BrokenPipeError):
                os.write(self._pipe, line)
                return
        self._close_pipe()
        self._pipe = self._start_helper()
        os.write(self._pipe, line)

    def _start_helper(self) -> int:
        """Start the helper as no child of this process, and return the descriptor of its input."""
        read_end, write_end = os.pipe()
        with os.fdopen(read_end) as source:
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "sh", self._token_prefix],
                stdin=source,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
                process_group=0,
                check=True,
            )
        return write_end


WATCHDOG = Watchdog()
