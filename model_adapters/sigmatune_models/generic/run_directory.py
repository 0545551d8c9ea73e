"""Telling the files that the model wrote in a run directory from those that it was given."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from sigmatune.model import InputError, read_json, write_json
from sigmatune_models.generic.shared_copies import SharedCopy

_RECORD_NAME = ".sigmatune-run.json"


class RunDirectory:
    """The directory `path`, with a record of its contents from before the model started."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = read_json(path / _RECORD_NAME) or {}

    def record_staged_files(self, patterns: Sequence[str]) -> None:
        """Record the files that match `patterns`, which then count only once they are rewritten."""
        files = [file for pattern in patterns for file in self.find_new_files(pattern)]
        if files:
            stamps = {self._get_key(file): _get_stamp(file) for file in files}
            self._update_record(staged=self._record.get("staged", {}) | stamps)

    def record_restart(self, pattern: str) -> None:
        """Record the restart that matches `pattern`, from which a segment is about to continue."""
        self._update_record(digests=self._hash_files(pattern), progress=self.get_progress(pattern))

    def record_shared_copies(self, shared_copies: Mapping[Path, SharedCopy]) -> None:
        """Record the `shared_copies` to which it links, by their paths in it."""
        paths = {str(path): str(shared_copy.path) for path, shared_copy in shared_copies.items()}
        if paths != self._record.get("shared", {}):
            self._update_record(shared=paths)

    def describe_modified_input(self) -> str | None:
        """Return why the run is invalid if a shared copy that it may have read was modified."""
        for name, path in self._record.get("shared", {}).items():
            if SharedCopy(Path(path)).is_modified:
                return (
                    f"a member wrote to the copy of {name} that members share. The original is "
                    "intact, and later runs get their own copy. Move it from model.links to "
                    "model.files."
                )
        return None

    def find_new_files(self, pattern: str) -> list[Path]:
        """Return the sorted files that match `pattern` and that the model wrote."""
        staged = {self.path / key: stamp for key, stamp in self._record.get("staged", {}).items()}
        files = (file for file in self.path.glob(pattern) if file.name != _RECORD_NAME)
        return sorted(
            file
            for file in files
            if file.exists() and (file not in staged or staged[file] != _get_stamp(file))
        )

    def find_output_files(self, patterns: Sequence[str], own_patterns: Sequence[str]) -> list[Path]:
        """Return the new files of the model's `patterns` and an observation's `own_patterns`.

        Raise InputError if a pattern has none. One of `own_patterns` may omit the directory.
        """
        files: list[Path] = []
        for pattern in (*patterns, *own_patterns):
            matches = self.find_new_files(pattern)
            is_covered = pattern in own_patterns and any(file.match(pattern) for file in files)
            if not matches and not is_covered:
                raise InputError(f"the model wrote no {pattern} in {self.path}.")
            files += matches
        return list(dict.fromkeys(files))

    def get_progress(self, pattern: str) -> float:
        """Return when a restart that matches `pattern` was last written with new contents, or 0."""
        if self.describe_modified_input():
            return 0
        if "digests" in self._record and self._hash_files(pattern) == self._record["digests"]:
            return self._record["progress"]
        return max((file.stat().st_mtime for file in self.find_new_files(pattern)), default=0)

    def _hash_files(self, pattern: str) -> dict[str, str]:
        """Return the digest of each new file at or below a path that matches `pattern`."""
        digests = {}
        for match in self.find_new_files(pattern):
            for file in filter(Path.is_file, (match, *match.rglob("*"))):
                with file.open("rb") as stream:
                    digests[self._get_key(file)] = hashlib.file_digest(stream, "sha256").hexdigest()
        return digests

    def _get_key(self, file: Path) -> str:
        return str(file.relative_to(self.path))

    def _update_record(self, **entries: object) -> None:
        self._record |= entries
        write_json(self.path / _RECORD_NAME, self._record)


def _get_stamp(file: Path) -> list[int]:
    """Return the size and modification time of `file`."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
