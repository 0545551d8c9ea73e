"""Asking a driver to stop, from a signal handler or another thread."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sigmatune._support.errors import Interrupted

_SIGNAL_REASONS = {
    signal.SIGINT: "Interrupted from the keyboard.",
    signal.SIGTERM: "The driver received SIGTERM.",
    signal.SIGHUP: "The terminal was closed.",
    signal.SIGALRM: "The job's wall time is nearly over.",
}


class CancellationToken:
    def __init__(self) -> None:
        self.event = threading.Event()
        """Set by `cancel`, and also when only the members must stop."""
        self._cancelled = threading.Event()
        self._reason = ""

    @property
    def is_cancelled(self) -> bool:
        return bool(self._reason)

    def cancel(self, reason: str) -> None:
        """Ask the driver to stop. The first `reason` is the one that is reported."""
        self._reason = self._reason or reason
        self._cancelled.set()
        self.event.set()

    def raise_if_cancelled(self) -> None:
        """Raise `Interrupted` if `cancel` has been called."""
        if self.is_cancelled:
            raise Interrupted(self._reason)

    def sleep(self, seconds: float) -> None:
        """Wait for `seconds`, or raise `Interrupted` as soon as `cancel` is called."""
        self.sleep_unless_cancelled(seconds)
        self.raise_if_cancelled()

    def sleep_unless_cancelled(self, seconds: float) -> None:
        """Wait for `seconds`, or until `cancel` is called."""
        self._cancelled.wait(seconds)


@contextmanager
def cancel_on_signals() -> Iterator[CancellationToken]:
    """Yield a token that termination signals cancel.

    Ignored signals, as under nohup, stay ignored, except SIGCHLD: the system would discard the
    exit status of every model. A second Ctrl-C raises `KeyboardInterrupt`.
    """
    token, previous_handlers = CancellationToken(), {}

    def handle_signal(number: int, _: object) -> None:
        token.cancel(_SIGNAL_REASONS[signal.Signals(number)])
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    if threading.current_thread() is threading.main_thread():
        for number in _SIGNAL_REASONS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous_handlers[number] = signal.signal(number, handle_signal)
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
            previous_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield token
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
