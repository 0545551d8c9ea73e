"""Creating something that all members share, without each of them repeating the work."""

import fcntl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def create_once(path: Path, create: Callable[[], None]) -> None:
    """Call `create` unless `path` exists, or another process creates it in the meantime.

    `create` must make `path` appear atomically, because not all filesystems have locks.
    """
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        with suppress(OSError):  # the lock only saves work
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            create()
