"""Status, log messages and progress bars in a terminal."""

import logging
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

lazy from rich import progress
lazy from rich.console import Console

from sigmatune._support.progress import ProgressEvent
from sigmatune.reporting.formatting import (
    build_estimate_table,
    format_member_counts,
    format_summary,
    format_table,
)

_MAX_LISTED_MEMBERS = 30
_STATES_BY_URGENCY = ("failed", "interrupted", "running", "queued", "waiting", "finished")


class TerminalHandler(logging.Handler):
    """Prints records to standard error, with a progress bar if that is a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: progress.Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        """Show `record`, unless it is an error, which `main` prints as it exits."""
        if not sys.stderr:  # the command was started with it closed
            return
        event: ProgressEvent | None = getattr(record, "progress", None)
        with suppress(OSError):  # a closed terminal or a full disk must not end a calibration
            if event and sys.stderr.isatty():
                self._update_bar(event)
            elif logging.INFO <= record.levelno < logging.ERROR:
                print(record.getMessage(), file=sys.stderr)  # a bar redirects it above itself

    def _update_bar(self, event: ProgressEvent) -> None:
        """Start, advance or remove the progress bar, according to `event`."""
        if not (bar := self._bar):
            bar = self._bar = progress.Progress(
                progress.SpinnerColumn(),
                *progress.Progress.get_default_columns()[:2],
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True, markup=False, highlight=False, emoji=False),
                transient=True,
                speed_estimate_period=math.inf,
            )
            bar.add_task(event.label, total=event.total_count)
            bar.start()
        bar.update(bar.task_ids[0], completed=event.completed_count)
        if event.is_final:
            self._bar = None
            bar.stop()


def log_to_terminal() -> None:
    """Show the package's log messages and progress on standard error from now on."""
    logger = logging.getLogger("sigmatune")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(TerminalHandler())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` under `headings`. A cell that is None is left empty."""
    columns = {
        heading: ["" if row[index] is None else str(row[index]) for row in rows]
        for index, heading in enumerate(headings)
    }
    print(*format_table(columns), sep="\n")


def print_status(status: Mapping[str, Any], truth: Mapping[str, float]) -> None:
    """Print the summary, members and estimate in `status`, the last beside any `truth`."""
    print(*format_summary(status), sep="\n")
    if status["members"]:
        _print_members(status["members"])
    if status["estimate"] and status["state"] != "imported":  # nothing has been estimated yet
        print("", *format_table(build_estimate_table(status, truth)), sep="\n")


def print_refit(result: Mapping[str, Any]) -> None:
    """Print the findings, estimate, misfits and any trade-off in the `result` of `refit`."""
    for diagnostic in result["diagnostics"]:
        print(diagnostic["message"])
    print(*format_table(build_estimate_table({**result, "sampling": None}, {})), "", sep="\n")
    misfits = [(label, f"{misfit:.3g}") for label, misfit in result["misfits"].items()]
    print_table(("observation", "predicted misfit"), misfits)
    if not (trade_off := result["trade_off"]):
        return
    first, second = trade_off[0]["misfits"]
    headings = (f"weight of {first} over {second}", f"misfit of {first}", f"misfit of {second}")
    rows = [
        (
            f"x {row['factor']:.3g}",
            *(f"{value:.4g}" for value in (*row["misfits"].values(), *row["estimate"].values())),
            "" if row["is_trusted"] else "needs new runs",
        )
        for row in trade_off
    ]
    print()
    print_table((*headings, *result["estimate"], "emulator"), rows)


def _print_members(members: Sequence[Mapping[str, Any]]) -> None:
    """Print the most urgent of `members`."""
    print(format_member_counts(members))
    by_urgency = sorted(members, key=lambda member: _STATES_BY_URGENCY.index(member["state"]))
    keys = ("member", "state", "job", "cause", "log")
    print_table(keys, [[row[key] for key in keys] for row in by_urgency[:_MAX_LISTED_MEMBERS]])
    if len(members) > _MAX_LISTED_MEMBERS:
        print(f"... and {len(members) - _MAX_LISTED_MEMBERS} more, which --json lists.")
