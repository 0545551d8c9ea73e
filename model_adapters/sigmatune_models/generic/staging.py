"""Populating a member's run directory so that no write in it can reach the user's own files."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Literal

from sigmatune.model import InputError, add_error_context, find_files
from sigmatune_models.generic.command_settings import CommandSettings, EditedFile
from sigmatune_models.generic.file_trees import copy_tree, copy_writable, walk_tree
from sigmatune_models.generic.shared_copies import SharedCopy

MAX_COPIED_LINK_BYTES = 1_000_000
"""Each member gets its own copy of a smaller data file among `links`, which takes a millisecond."""
MAX_MIRRORED_ENTRY_COUNT = 1000
"""A directory among `links` that has more entries, such as an archive, is linked as a whole."""
MAX_SHARED_BYTES, MAX_SHARED_ENTRY_COUNT = 50 * 10**9, 100_000
"""Of all shared copies. More would take many minutes of a member's job, and much of a quota."""
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".csh", ".ksh", ".pl", ".r", ".jl", ".ncl")
_PROGRAM_SIGNATURES = (b"#!", b"\x7fELF")

type StagingMode = Literal["copy", "link", "shared"]
"""A private copy, a link to the original, or a link to a `SharedCopy` of it."""


@dataclass(frozen=True)
class Entry:
    """The user's file or directory `source`, and how it enters the run directory."""

    source: Path
    mode: StagingMode = "copy"
    is_in_linked_directory: bool = False


class StagingPlan:
    """The contents of a new run directory, by path relative to it.

    `paths` is the site's [paths] table. `command_words` are the words of the model's commands: a
    script among them stays a link, since it may locate other files through its real path.
    """

    def __init__(
        self, settings: CommandSettings, paths: Mapping[str, str], command_words: Sequence[str]
    ) -> None:
        self._settings, self._paths = settings, paths
        self._program_paths = {Path(word) for word in command_words}
        self.entries: dict[Path, Entry] = {}
        for key, patterns in (("files", settings.files), ("links", settings.links)):
            with add_error_context(key):
                for pattern in patterns:
                    self._add_pattern(pattern, is_link=key == "links")
        with add_error_context("templates"):
            self.templates = self._locate_edited_files(settings.templates)
        with add_error_context("namelist"):
            self.namelists = self._locate_edited_files(settings.namelist)
        self.edited_files = self.templates | self.namelists
        for path in self.edited_files:
            self.entries.pop(path, None)
        self._refuse_writes_through_links()

    def list_sources(self) -> list[Path]:
        """Return the user's files, without those in linked directories, which may be archives."""
        entries = [entry for entry in self.entries.values() if not entry.is_in_linked_directory]
        return [*(entry.source for entry in entries), *self.edited_files.values()]

    def get_source(self, path: Path) -> Path | None:
        """Return the user's file that `path` in the run directory is made from, if any."""
        for parent in (path, *path.parents):
            if entry := self.entries.get(parent):
                source = entry.source / path.relative_to(parent)
                if source.is_file():
                    return source
        return self.edited_files.get(path)

    def validate_shared_size(self) -> None:
        """Raise InputError if the shared copies would exceed their limits."""
        byte_count = entry_count = 0
        for entry in (entry for entry in self.entries.values() if entry.mode == "shared"):
            for source in walk_tree(entry.source):
                byte_count, entry_count = byte_count + source.stat().st_size, entry_count + 1
                if byte_count > MAX_SHARED_BYTES or entry_count > MAX_SHARED_ENTRY_COUNT:
                    raise InputError(
                        "links: inputs that the model could overwrite are copied once, but with "
                        f"{entry.source} they exceed the limit of {MAX_SHARED_BYTES / 1e9:g} GB or "
                        f"{MAX_SHARED_ENTRY_COUNT:,} files. Make it read-only (chmod -R a-w), so "
                        "that it needs no copy, or give the model its absolute path instead."
                    )

    def stage_files(self, run_directory: Path, shared_directory: Path) -> dict[Path, SharedCopy]:
        """Copy or link each of `entries` into `run_directory`, and return the shared copies."""
        for path, entry in self.entries.items():
            if entry.mode != "copy":
                continue
            if entry.source.is_dir():
                (run_directory / path).mkdir()
            else:
                copy_writable(entry.source, run_directory / path)
        paths = [path for path, entry in self.entries.items() if entry.mode != "copy"]
        return self._create_links(paths, run_directory, shared_directory)

    def renew_links(self, run_directory: Path, shared_directory: Path) -> dict[Path, SharedCopy]:
        """Link again as `stage_files` does, since the sources may have been moved."""
        paths = [path for path in self.entries if (run_directory / path).is_symlink()]
        paths = [path for path in paths if self.entries[path].mode != "copy"]
        for path in paths:
            (run_directory / path).unlink()
        return self._create_links(paths, run_directory, shared_directory)

    def _create_links(
        self, paths: Sequence[Path], run_directory: Path, shared_directory: Path
    ) -> dict[Path, SharedCopy]:
        """Link the entries at `paths`, or copy those whose shared copy a member has modified."""
        shared_copies = {}
        for path in paths:
            entry, destination = self.entries[path], run_directory / path
            if entry.mode == "link":
                destination.symlink_to(entry.source)
                continue
            shared_copy = SharedCopy.from_source(entry.source, shared_directory)
            if shared_copy.is_modified:
                copy_tree(entry.source, destination)
            else:
                destination.symlink_to(shared_copy.path)
                shared_copies[path] = shared_copy
        return shared_copies

    def _add_pattern(self, pattern: str, is_link: bool) -> None:
        """Add the entries for one `pattern` of `files` or `links`."""
        outputs = {Path(name) for name in self._settings.output}
        for root in find_files(pattern, self._paths):
            tree = list(islice(walk_tree(root), MAX_MIRRORED_ENTRY_COUNT + 1 if is_link else None))
            if is_link and len(tree) > MAX_MIRRORED_ENTRY_COUNT:
                self._add_entry(Path(root.name), Entry(root, _select_link_mode(tree)))
                continue
            for source in tree:
                path = source.relative_to(root.parent)
                if path in outputs and source.name != Path(pattern).name:
                    continue  # the output of an earlier run, which `pattern` matched by accident
                mode = self._select_mode(path, source) if is_link and source.is_file() else "copy"
                self._add_entry(path, Entry(source, mode, is_link and source != root))

    def _select_mode(self, path: Path, source: Path) -> StagingMode:
        """Return how to stage at `path` the file `source`, which is among `links`."""
        is_large = source.stat().st_size > MAX_COPIED_LINK_BYTES
        is_script = path in self._program_paths and path.suffix.lower() in _SCRIPT_SUFFIXES
        if is_script or _is_executable(source):
            return "link" if is_large or not self._find_written_pattern(path) else "copy"
        return _select_link_mode([source]) if is_large else "copy"

    def _add_entry(self, path: Path, entry: Entry) -> None:
        _require_one_source(path, self.entries.setdefault(path, entry).source, entry.source)

    def _locate_edited_files(self, files: Sequence[EditedFile]) -> dict[Path, Path]:
        """Return the source of each of `files` by its path in the run directory.

        A file that `files` or `links` already place there is edited where they place it.
        """
        located: dict[Path, Path] = {}
        for file in files:
            for source in find_files(file.source, self._paths):
                if not source.is_file():
                    raise InputError(f"{source} is a directory. Name the files in it.")
                destination = Path(file.destination)
                if {"*", "?"} & set(file.destination):
                    destination = Path(*source.parts[-len(destination.parts) :])
                staged = [path for path, entry in self.entries.items() if entry.source == source]
                for path in [destination, *staged]:
                    _require_one_source(path, located.setdefault(path, source), source)
        return located

    def _find_written_pattern(self, path: Path) -> str | None:
        """Return the pattern of a written file that matches `path` or leads through it."""
        patterns = filter(None, (*self._settings.output, self._settings.restart))
        return next((pattern for pattern in patterns if _leads_to_pattern(path, pattern)), None)

    def _refuse_writes_through_links(self) -> None:
        """Raise InputError if an output, restart or edited file would be written through a link."""
        written = [*self.edited_files, Path(self._settings.start or "")]
        for path, entry in self.entries.items():
            if entry.mode == "copy":
                continue
            inside = (str(file) for file in written if path in file.parents)
            if name := self._find_written_pattern(path) or next(inside, None):
                raise InputError(
                    f"links: {name} would be written through the link to {entry.source}. Move "
                    f"that to model.files, or make sure that {name} does not match {path}."
                )


@lru_cache(MAX_MIRRORED_ENTRY_COUNT)  # every member stages the same paths
def _leads_to_pattern(path: Path, pattern: str) -> bool:
    """Return whether `path` matches `pattern` or one of the directories in it."""
    return any(path.full_match(part) for part in (Path(pattern), *Path(pattern).parents))


def _select_link_mode(sources: Sequence[Path]) -> StagingMode:
    """Return "link" only if the model, which runs as this user, can write none of `sources`."""
    return "shared" if any(os.access(source, os.W_OK) for source in sources) else "link"


def _is_executable(path: Path) -> bool:
    """Return whether the file `path` is a program. Data files often have its permission too."""
    if not path.stat().st_mode & stat.S_IXUSR:
        return False
    with path.open("rb") as file:
        return file.read(max(map(len, _PROGRAM_SIGNATURES))).startswith(_PROGRAM_SIGNATURES)


def _require_one_source(path: Path, first: Path, second: Path) -> None:
    """Raise InputError if the different files `first` and `second` would both become `path`."""
    if first != second and not (first.is_dir() and second.is_dir()):
        raise InputError(f"{first} and {second} would both be {path} in the run directory.")
