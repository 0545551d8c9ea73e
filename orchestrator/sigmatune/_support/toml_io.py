"""Reading and validation of users' TOML files, with errors that name the file, key and cause."""

import glob
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from sigmatune._support.errors import InputError, format_suggestion, resolve_name
from sigmatune._support.output_directories import create_relocator

MAX_BYTES = 1_000_000
"""Far above any real experiment or site file."""
_MAX_KEY_DEPTH = 10
"""Of an override's dotted key. No real key has more than four parts."""
_MAX_REPORTED_ERRORS = 3
"""More validation errors than this make a message hard to read."""

_BASE_DIRECTORY: ContextVar[Path] = ContextVar("base_directory", default=Path())
_NAMED_PATH_PATTERN = re.compile(r"\{(\w+)\}")


@contextmanager
def resolve_paths_from(directory: Path) -> Iterator[None]:
    """Resolve relative `PathPattern` values against `directory` inside this context.

    If `directory` is a campaign that has moved with its project, absolute ones follow it.
    """
    token = _BASE_DIRECTORY.set(directory)
    try:
        yield
    finally:
        _BASE_DIRECTORY.reset(token)


def _resolve_path(path: str) -> str:
    if _NAMED_PATH_PATTERN.match(path):
        return path
    directory = _BASE_DIRECTORY.get().absolute()
    return os.path.normpath(directory / Path(create_relocator(directory)(path)).expanduser())


PathPattern = Annotated[str, AfterValidator(_resolve_path)]
"""A path or glob pattern. It may begin with a key of the site's [paths], as in {obs}/ceres.nc."""


def find_files(location: str, paths: Mapping[str, str]) -> list[Path]:
    """Return the sorted paths that match `location`, a `PathPattern` with optional * and ?.

    `paths` is the site's [paths] table. Raises InputError if nothing matches.
    """
    if named := _NAMED_PATH_PATTERN.match(location):
        if named[1] not in paths:
            raise InputError(f"{location}: the site's [paths] table has no {named[1]!r}.")
        directory = Path(os.path.expandvars(paths[named[1]])).expanduser().absolute()
        location = f"{directory}{location[named.end() :]}"
    pattern = location.replace("[", "[[]")
    if matches := sorted(glob.glob(pattern)):  # noqa: PTH207  (Path.glob takes no absolute pattern)
        return [Path(name) for name in matches]
    raise InputError(f"{location}: there is no such file.")


def find_file(location: str, paths: Mapping[str, str]) -> Path:
    """Return the only path that matches `location`. See `find_files`."""
    first, *others = find_files(location, paths)
    if others:
        raise InputError(f"{location} must name one file, and matches {len(others) + 1}.")
    return first


def ensure_list(value: Any) -> Any:
    """Wrap `value` in a list unless it is already a list or tuple."""
    return value if isinstance(value, list | tuple) else [value]


class ConfigModel(BaseModel):
    """An immutable TOML table whose keys and enumerated values are case-insensitive."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )
    key_suggestions: ClassVar[Mapping[str, str]] = {}
    """Maps other tools' key names to this table's, for the suggestion in an error message."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_case(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        normalized: dict[str, Any] = {}
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key, value in table.items():
            name = key.lower().replace("-", "_")
            if name in normalized:
                raise ValueError(f"{name!r} is given twice, in different spellings")
            if field := fields.get(name):
                if get_origin(field.annotation) is Literal and isinstance(value, str):
                    value = value.lower()
                elif isinstance(value, bool) and {int, float} & {
                    field.annotation,
                    *get_args(field.annotation),
                }:
                    raise ValueError(f"{name} must be a number, not {str(value).lower()}")
            elif cls.model_config["extra"] == "forbid":
                hint = format_suggestion(cls.key_suggestions.get(name, key), fields)
                raise ValueError(f"unknown key {key!r}. {hint}")
            normalized[name] = value
        return normalized

    @classmethod
    def parse(cls, table: Mapping[str, Any], key: str = "") -> Self:
        """Validate `table`, or raise InputError. `key` is the table's dotted path in its file."""
        try:
            return cls.model_validate(dict(table))
        except ValidationError as errors:
            reported = errors.errors()[:_MAX_REPORTED_ERRORS]
            raise InputError(" ".join(_format_error(key, error) for error in reported)) from None

    def to_table(self) -> dict[str, Any]:
        """Return the fields that are not None as JSON-compatible values."""
        return self.model_dump(mode="json", exclude_none=True)

    def to_toml(self) -> str:
        """Serialize the table as TOML."""
        return tomli_w.dumps(self.to_table())


def _format_error(key: str, error: Mapping[str, Any]) -> str:
    """Format a pydantic `error` from the table at `key` as a sentence that names its key path."""
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    key_path = (key + "".join(parts)).lstrip(".")
    if error["type"] == "missing":
        return f"{key_path} is missing."
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "model_type":
        cause = f"expected a table, but got {error['input']!r:.80}"
    else:
        cause = f"{error['msg'].replace('Input should', 'should')}, but got {error['input']!r:.80}"
    return f"{key_path}: {cause}".removeprefix(": ") + ("" if cause.endswith((".", "?")) else ".")


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix `context`, a file or key, to the message of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the UTF-8 TOML file `path`, or raise an InputError that names it."""
    with add_error_context(path):
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise InputError(f"the file is larger than the limit of {MAX_BYTES:,} bytes.")
            return tomllib.loads(text)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise InputError("the file is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}.") from None


def _match_key(key: str, table: Mapping[str, Any]) -> str:
    """Return the key of `table` that equals `key` ignoring case, or `key` if there is none."""
    if key in table:
        return key
    return next((name for name in table if name.lower() == key.lower()), key)


def merge_tables(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `changes`, merging nested tables and ignoring key case."""
    result = dict(base)
    for key, value in changes.items():
        name = _match_key(key, base)
        previous = result.get(name)
        if isinstance(value, Mapping) and isinstance(previous, Mapping):
            value = merge_tables(previous, value)
        result[name] = value
    return result


def apply_override(table: dict[str, Any], dotted_key: str, value: Any) -> dict[str, Any]:
    """Return a copy of `table` with `dotted_key` set to `value`. `_find_item` indexes lists."""

    def replace_value(node: Any, path: list[str]) -> Any:
        if not path:
            return value
        key, *remaining_path = path
        if isinstance(node, list):
            with add_error_context(f"--set {dotted_key}"):
                index = _find_item(key, node)
            return [*node[:index], replace_value(node[index], remaining_path), *node[index + 1 :]]
        node = node if isinstance(node, dict) else {}
        key = _match_key(key, node)
        return {**node, key: replace_value(node.get(key), remaining_path)}

    if dotted_key.count(".") > _MAX_KEY_DEPTH:
        raise InputError(f"--set {dotted_key:.80}: the key is nested too deeply.")
    return replace_value(table, dotted_key.strip().split("."))


def _find_item(key: str, items: list[Any]) -> int:
    """Return the index of the item that `key` numbers from 1 or, if it is an observation, names."""
    if key.isdecimal() and 1 <= int(key) <= len(items):
        return int(key) - 1
    tables = [item if isinstance(item, dict) else {} for item in items]
    names = [str(table.get("name") or table.get("variable") or "") for table in tables]
    if key.isdecimal() or not any(names):
        raise InputError(f"{key!r} is not a number from 1 to {len(items)}.")
    return names.index(resolve_name(key, filter(None, names), "observation"))


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `text` of the form key=value. The value is parsed as TOML, or else kept as a string."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text}: expected dotted.key=value.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except ValueError, RecursionError:
        return key, value.strip()
