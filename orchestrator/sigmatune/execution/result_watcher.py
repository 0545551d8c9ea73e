"""Rate-limited checks for the result files of all live jobs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

MISS_INTERVAL_SECONDS = 0.1
"""The delay after a check that finds no file, which limits the load on a shared filesystem."""


class ResultWatcher:
    """Checks for files in turn, in one thread that runs while any is watched.

    A check that finds its file is followed by the next at once. The last of any number of files
    is therefore found within `MISS_INTERVAL_SECONDS`.
    """

    def __init__(self, stop: threading.Event, is_paused: Callable[[], bool]) -> None:
        """Make no checks while `is_paused()`. Setting `stop` ends every watch."""
        self._stop, self._is_paused = stop, is_paused
        self._files: dict[threading.Event, Path] = {}
        """By the event of each watch, in the order of their next checks."""
        self._lock, self._is_running = threading.Lock(), False

    @contextmanager
    def watch_file(self, file: Path) -> Iterator[threading.Event]:
        """Yield an event that is set once `file` exists, or on a stop."""
        event = threading.Event()
        with self._lock:
            self._files[event] = file
            if not self._is_running:
                threading.Thread(target=self._check_files, name="results", daemon=True).start()
                self._is_running = True
        try:
            yield event
        finally:
            self._remove_watch(event)

    def _check_files(self) -> None:
        """Check the watched files until none is left."""
        while watch := self._rotate_watches():
            event, file = watch
            if self._stop.is_set() or (not self._is_paused() and file.exists()):
                self._remove_watch(event)
                event.set()
            else:
                self._stop.wait(MISS_INTERVAL_SECONDS)

    def _rotate_watches(self) -> tuple[threading.Event, Path] | None:
        """Move the first watch to the end and return it. If there is none, the thread must end."""
        with self._lock:
            self._is_running = bool(self._files)
            if not self._files:
                return None
            event = next(iter(self._files))
            self._files[event] = self._files.pop(event)
            return event, self._files[event]

    def _remove_watch(self, event: threading.Event) -> None:
        with self._lock:
            self._files.pop(event, None)
