"""The marker of a directory that `run`, `simulate` or `check` writes, and where that has been."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sigmatune._support.atomic_io import write_atomically

MARKER_NAME = ".sigmatune"
"""The first file of an output directory. A campaign's holds the path at which it last ran."""


def mark_output_directory(path: Path) -> None:
    """Create the directory `path` with its marker, unless they exist."""
    path.mkdir(parents=True, exist_ok=True)
    (path / MARKER_NAME).touch()


def is_output_directory(path: Path) -> bool:
    """Return whether `path` is a campaign, or the directory of a simulation or a check."""
    return (path / MARKER_NAME).is_file() or (path / "campaign.json").is_file()


def record_location(directory: Path) -> None:
    """Record that the absolute paths stored in `directory` are valid at its present location."""
    write_atomically(directory / MARKER_NAME, os.fsencode(directory.resolve()))


def create_relocator(directory: Path) -> Callable[[str], str]:
    """Return a function from a path that is stored in the campaign `directory` to its present one.

    If the campaign was moved or copied, that is the path with the same position relative to it,
    provided that it exists. A path may hold * and ?, or end in ".py:function".
    """
    location, previous_location = directory.resolve(), ""
    with suppress(OSError):
        previous_location = os.fsdecode((directory / MARKER_NAME).read_bytes())

    def relocate_path(path: str) -> str:
        if previous_location in ("", str(location)) or not Path(path).is_absolute():
            return path
        candidate = os.path.normpath(location / os.path.relpath(path, previous_location))
        pattern = re.sub(r"(?<=\.py):\w+$", "", candidate).replace("[", "[[]")
        return candidate if glob.glob(pattern) else path  # noqa: PTH207  (it is absolute)

    return relocate_path
