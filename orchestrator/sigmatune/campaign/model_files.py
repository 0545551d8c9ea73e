"""`inputs.json`: fingerprints that keep a campaign to one model and one target."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.errors import InputError
from sigmatune._support.output_directories import create_relocator

MAX_CHECKSUM_BYTES = 200_000_000
"""Enough for an executable. A larger file is compared by its size and modification time alone."""
_BLOCK_BYTES = 2**20


class _Fingerprint(NamedTuple):
    size_and_time: list[int]
    checksum: str | None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(_get_size_and_time(path), _compute_checksum(path))

    def matches_file(self, path: Path, is_relocated: bool) -> bool:
        """Return whether `path` has these contents. If it `is_relocated`, its time may be new."""
        size_and_time = _get_size_and_time(path)
        if size_and_time[0] != self.size_and_time[0]:
            return False
        if size_and_time == self.size_and_time:
            return True
        return _compute_checksum(path) == self.checksum if self.checksum else is_relocated


class ModelFiles:
    """The fingerprints that are stored in `campaign_directory`."""

    def __init__(self, campaign_directory: Path) -> None:
        self._path = campaign_directory / "inputs.json"
        self._relocate_path = create_relocator(campaign_directory)
        content = read_json(self._path) or {}
        self._model, self._target = (
            {name: _Fingerprint(*values) for name, values in content.get(key, {}).items()}
            for key in ("files", "targets")
        )

    def record_files(self, model_paths: Iterable[Path], target_paths: Iterable[Path] = ()) -> None:
        """Store the fingerprints of the regular files among `model_paths` and `target_paths`."""
        self._model = _update_fingerprints(self._model, model_paths)
        self._target = _update_fingerprints(self._target, target_paths) or self._target
        write_json(self._path, {"files": self._model, "targets": self._target})

    def find_changed_file(self, current_paths: Iterable[Path] = ()) -> Path | None:
        """Return the first of the model's files that has changed, or None.

        An absent file may be on another machine. One of the model's `current_paths` has also
        changed if it takes the place of another of its name, as a program does on a new PATH.
        """
        if path := self._find_change(self._model):
            return path
        if not (current := set(current_paths)):
            return None
        recorded = {self._locate_file(name): value for name, value in self._model.items()}
        dropped = {old.name: old for old in recorded.keys() - current if old.is_file()}
        for path in sorted(current - recorded.keys()):
            if (old := dropped.get(path.name)) and not recorded[old].matches_file(path, True):
                return path
        return None

    def find_changed_target(self, current_paths: Iterable[Path]) -> Path | None:
        """Return a target file that has changed or that `current_paths` add or omit."""
        recorded = {self._locate_file(name) for name in self._target}
        directories, current = {path.parent for path in recorded}, set(current_paths)
        shared_directories = directories & {path.parent for path in current}
        differences = (path for path in recorded ^ current if path.parent in shared_directories)
        return self._find_change(self._target) or min(differences, default=None)

    def require_unchanged(self, current_paths: Iterable[Path] = ()) -> None:
        """Raise `InputError` if `find_changed_file` finds one, given `current_paths`."""
        if path := self.find_changed_file(current_paths):
            raise InputError(
                f"{path} has changed since the campaign began, so new runs would be of another "
                "model. Restore it and resume, or name a new --out. If the change cannot affect "
                f"results, delete {self._path} and resume."
            )

    def _find_change(self, fingerprints: Mapping[str, _Fingerprint]) -> Path | None:
        """Return the first existing file that differs from its entry in `fingerprints`."""
        for name, fingerprint in fingerprints.items():
            path = self._locate_file(name)
            with suppress(OSError):
                if not fingerprint.matches_file(path, is_relocated=str(path) != name):
                    return path
        return None

    def _locate_file(self, name: str) -> Path:
        return Path(self._relocate_path(name))


def _update_fingerprints(
    previous: Mapping[str, _Fingerprint], paths: Iterable[Path]
) -> dict[str, _Fingerprint]:
    """Return the fingerprints of `paths`, reading only files that differ from `previous`."""
    fingerprints = {}
    for path in filter(Path.is_file, paths):
        stored = previous.get(str(path))
        if not stored or stored.size_and_time != _get_size_and_time(path):
            stored = _Fingerprint.from_file(path)
        fingerprints[str(path)] = stored
    return fingerprints


def _get_size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _compute_checksum(path: Path) -> str | None:
    """Return the CRC-32 of the file `path`, or None if it exceeds `MAX_CHECKSUM_BYTES`."""
    if path.stat().st_size > MAX_CHECKSUM_BYTES:
        return None
    checksum = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, _BLOCK_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
