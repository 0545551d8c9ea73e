"""Atomic, checksummed file I/O and related file system utilities."""

import json
import os
import threading
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from sigmatune._support.errors import InputError

NETCDF_LOCK = threading.RLock()
"""Held around every use of the NetCDF library, which is not thread-safe."""
_PROCESS_TOKEN = uuid.uuid4().hex
"""Tells apart the threads of different hosts, which may have the same id."""
_COMMENT_TRAILER = b"\n# crc32 %08x\n"
_JSON_TRAILER = b', "crc32": "%08x"}'

type SyncLevel = Literal["directory", "file", "none"]
"""What is flushed to disk. A power failure may undo the rename after "file", until the directory
is next synced, and may leave a truncated file after "none"."""


def write_atomically(
    path: Path, *content: bytes | memoryview, sync: SyncLevel = "directory"
) -> None:
    """Write the concatenation of `content` to `path` by write, fsync and rename."""
    writer = f"{_PROCESS_TOKEN}-{threading.get_native_id()}"
    temporary_path = path.with_name(f".{path.name}.{writer}.part")
    try:
        with temporary_path.open("wb") as file:
            file.writelines(content)
            if sync != "none":
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    if sync == "directory":
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_with_checksum(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path` with a CRC-32 trailer, which TOML and NetCDF readers ignore."""
    write_atomically(path, content, _COMMENT_TRAILER % zlib.crc32(content))


def read_with_checksum(path: Path, trailer_format: bytes = _COMMENT_TRAILER) -> bytes:
    """Return the bytes of `path`, trailer included, after verifying its CRC-32."""
    content, size = path.read_bytes(), len(trailer_format % 0)
    if content[-size:] != trailer_format % zlib.crc32(memoryview(content)[:-size]):
        raise InputError(f"{path} is corrupt or was edited: its checksum does not match.")
    return content


def write_json(path: Path, content: Mapping[str, Any], sync: SyncLevel = "directory") -> None:
    """Write `content` to `path` atomically as a JSON object whose last key is its CRC-32."""
    unterminated_json = json.dumps(content).encode()[:-1]
    write_atomically(
        path, unterminated_json, _JSON_TRAILER % zlib.crc32(unterminated_json), sync=sync
    )


def read_json(path: Path) -> Any:
    """Return the object that `write_json` wrote to `path`, or None if `path` does not exist."""
    try:
        content = json.loads(read_with_checksum(path, _JSON_TRAILER))
    except FileNotFoundError, NotADirectoryError:
        return None
    del content["crc32"]
    return content


def create_relative_symlink(target: Path, link: Path) -> None:
    """Create or replace the symlink `link` to `target`. It is relative, so both can be moved."""
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))


def to_portable_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory` if it is inside it, and unchanged otherwise."""
    return str(path.relative_to(directory) if path.is_relative_to(directory) else path)


def read_tail(path: Path, size: int = 4000) -> str:
    """Return the last `size` bytes of `path` as text, or "" if it cannot be read."""
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def get_last_modified_time(directory: Path) -> float:
    """Return the latest modification time under `directory`, in seconds since the epoch."""
    latest_time = 0.0
    for parent, _, names in os.walk(directory):
        for path in (Path(parent), *(Path(parent, name) for name in names)):
            try:
                latest_time = max(latest_time, path.lstat().st_mtime)
            except FileNotFoundError:
                continue
    return latest_time
