"""Walking, copying and fingerprinting the user's files and directories."""

import hashlib
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from sigmatune.model import is_output_directory


def walk_tree(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `path` and all below it, except campaigns, caches, and dangling or cyclic links."""
    if path.is_file():
        yield path
    elif path.name == "__pycache__" or is_output_directory(path):
        return
    elif path.is_dir() and path.resolve() not in ancestors:
        yield path
        for child in path.iterdir():
            yield from walk_tree(child, ancestors | {path.resolve()})


def copy_writable(source: Path, destination: Path) -> None:
    """Copy the file `source` with its modification time, and let its owner write the copy."""
    destination.unlink(missing_ok=True)  # it may be a link to the user's file
    shutil.copy2(source, destination)
    destination.chmod(source.stat().st_mode | stat.S_IWUSR)


def copy_tree(source: Path, destination: Path) -> None:
    """Copy the file or directory `source` to `destination`, as writable files with no links."""
    for path in walk_tree(source):
        if path.is_dir():
            (destination / path.relative_to(source)).mkdir(exist_ok=True)
        else:
            copy_writable(path, destination / path.relative_to(source))


def compute_tree_digest(root: Path) -> str:
    """Return a digest of the name, size and modification time of each file at or below `root`."""
    statuses = {path: path.stat() for path in walk_tree(root) if path.is_file()}
    rows = sorted(
        (str(path.relative_to(root)), status.st_size, status.st_mtime_ns)
        for path, status in statuses.items()
    )
    return hashlib.sha256(repr(rows).encode()).hexdigest()
