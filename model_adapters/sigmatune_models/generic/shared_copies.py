"""Copies of large inputs that all members link to, so that none can write the user's original."""

import hashlib
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sigmatune_models.generic.file_trees import compute_tree_digest, copy_tree
from sigmatune_models.locking import create_once

_DIGEST_SUFFIX = ".digest"
_KEY_LENGTH = 16


@dataclass(frozen=True)
class SharedCopy:
    """The copied file or directory `path`, beside which is its digest from when it was made."""

    path: Path

    @classmethod
    def from_source(cls, source: Path, shared_directory: Path) -> Self:
        """Return the copy of `source` in `shared_directory`, making it if it does not exist."""
        key = hashlib.sha256(bytes(source) + compute_tree_digest(source).encode()).hexdigest()
        directory = shared_directory.absolute() / f"input-{key[:_KEY_LENGTH]}"
        shared_copy = cls(directory / source.name)
        create_once(directory, lambda: shared_copy._create_copy(source))
        return shared_copy

    @property
    def is_modified(self) -> bool:
        """Whether a member has written to it. False once the campaign has deleted it."""
        with suppress(FileNotFoundError):
            return self._digest_file.read_text() != compute_tree_digest(self.path)
        return False

    @property
    def _digest_file(self) -> Path:
        return self.path.with_name(self.path.name + _DIGEST_SUFFIX)

    def _create_copy(self, source: Path) -> None:
        """Copy `source` into a temporary directory, and rename that unless another member has."""
        directory = self.path.parent
        partial = SharedCopy(directory.with_suffix(f".{uuid.uuid4().hex}") / source.name)
        try:
            partial.path.parent.mkdir()
            copy_tree(source, partial.path)
            partial._digest_file.write_text(compute_tree_digest(partial.path))
            partial.path.parent.rename(directory)
        except OSError:
            shutil.rmtree(partial.path.parent, ignore_errors=True)
            if not directory.exists():
                raise
