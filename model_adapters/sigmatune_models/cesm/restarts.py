"""Restart sets: the files of all components that share a case name and a timestamp."""

import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sigmatune.model import InputError, create_relative_symlink
from sigmatune_models.cesm.dates import TIMESTAMP_PATTERN

_COUPLER_FILE_PATTERN = re.compile(rf"([\w.+-]+)\.cpl\.r\.({TIMESTAMP_PATTERN})\.nc")
_MPAS_POINTER_PATTERN = re.compile(r"\d{4,6}-\d\d-\d\d_\d\d:\d\d:\d\d")
_HISTORY_PATTERN = re.compile(r"(?P<stream>.*\.h\w*(?:\.\D\w*)*)\.(?P<date>\d{4}[\d_-]*)\.nc")
_COMPONENT_LOG_PATTERN = re.compile(r"(atm|lnd|ocn|ice)\.log\.")
_REOPENED_FILE_COUNT = 2
"""Of each stream. The last file may be named for the month that begins at the restart."""


@dataclass(frozen=True)
class RestartSet:
    directory: Path
    case_name: str
    timestamp: str
    """YYYY-MM-DD-SSSSS"""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return the only set in `directory`, such as an archive's rest/DATE."""
        restart_sets = cls.find_all(directory)
        if len(restart_sets) != 1:
            raise InputError(
                f"{directory} must hold one CASE.cpl.r.DATE.nc, and has {len(restart_sets)}."
            )
        return restart_sets[0]

    @classmethod
    def find_all(cls, directory: Path) -> list[Self]:
        """Return the sets that have a coupler restart in `directory`."""
        matches = (_COUPLER_FILE_PATTERN.fullmatch(file.name) for file in directory.iterdir())
        return [cls(directory, *match.groups()) for match in matches if match]

    @property
    def date(self) -> str:
        return self.timestamp.rpartition("-")[0]

    @property
    def second_of_day(self) -> int:
        return int(self.timestamp.rpartition("-")[2])

    @property
    def files(self) -> list[Path]:
        """Its files, without history. MPAS writes DATE_SSSSS, and in E3SM 1 no case name."""
        dated = self.directory.glob(f"*.{self.date}[-_]{self.second_of_day:05}*")
        return [
            file
            for file in dated
            if file.name.startswith((f"{self.case_name}.", "mpas", "mali"))
            and not _HISTORY_PATTERN.fullmatch(file.name.removeprefix(self.case_name))
        ]

    def is_complete(self, labels: Collection[str]) -> bool:
        """Return whether the components `labels` all wrote their files, and then went on.

        The driver's logs are no evidence of that: it writes to them during a restart, and when
        it is killed.
        """
        files = self.files
        if not all(any(f".{label}." in file.name for file in files) for label in labels):
            return False
        write_time = max(file.lstat().st_mtime_ns for file in files)
        return any(
            file.lstat().st_mtime_ns > write_time
            for file in self.directory.iterdir()
            if _COMPONENT_LOG_PATTERN.match(file.name) or file.name.startswith(self.case_name)
        )

    def stage(self, destination: Path, pointer_case_name: str | None = None) -> dict[str, str]:
        """Link the set into `destination`, write its pointers, and return the XML that they need.

        An undated pointer names the latest set in the directory, which may have been written
        by the case `pointer_case_name`.
        """
        for file in self.files:
            create_relative_symlink(file, destination / file.name)
        minutes, second = divmod(self.second_of_day, 60)
        mpas_timestamp = f"{self.date}_{minutes // 60:02}:{minutes % 60:02}:{second:02}"
        for pointer in self.directory.glob("rpointer.*"):
            if self.timestamp in pointer.name or not re.search(TIMESTAMP_PATTERN, pointer.name):
                text = re.sub(TIMESTAMP_PATTERN, self.timestamp, pointer.read_text("latin-1"))
                text = _MPAS_POINTER_PATTERN.sub(mpas_timestamp, text)
                if pointer_case_name:
                    name_pattern = rf"(?<![^\s/]){re.escape(pointer_case_name)}(?=\.\w+\.r)"
                    text = re.sub(name_pattern, self.case_name, text)
                (destination / pointer.name).write_text(text, "latin-1")
        dated_pointer = destination / f"rpointer.cpl.{self.timestamp}"
        return {"DRV_RESTART_POINTER": dated_pointer.name} if dated_pointer.exists() else {}

    def copy_open_history(self, destination: Path) -> None:
        """Copy the history files that a continued run may reopen for writing to `destination`."""
        streams: dict[str, list[Path]] = {}
        for file in sorted(self.directory.glob(f"{self.case_name}.*.nc")):
            match = _HISTORY_PATTERN.fullmatch(file.name.removeprefix(self.case_name))
            if match and match["date"].replace("_", "-") <= self.timestamp:
                streams.setdefault(match["stream"], []).append(file)
        for files in streams.values():
            for file in files[-_REOPENED_FILE_COUNT:]:
                shutil.copy(file, destination)
