"""The table that describes an ensemble run elsewhere: one row for each run."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from sigmatune._support.errors import InputError, format_suggestion, resolve_name
from sigmatune._support.names import LONG
from sigmatune._support.toml_io import (
    PathPattern,
    add_error_context,
    find_files,
    resolve_paths_from,
)
from sigmatune.config.experiment import Experiment
from sigmatune.observations.readers.table_text import TextTable, read_text_table

logger = logging.getLogger(__name__)
MAX_ROW_COUNT = 10_000
_CONFIGURATION_HEADING = "configuration"
_FILE_HEADINGS = (
    "files",
    "file",
    "output",
    "outputs",
    "path",
    "paths",
    "history",
    "directory",
    "dir",
    "folder",
)
_FILE_HEADING_PATTERN = re.compile(
    r"(?:(?:output|history|run|case|archive)[ _-]?)?"
    rf"(?:{'|'.join(_FILE_HEADINGS)})(?:[ _-]?(?:names?|\d+))?",
    re.IGNORECASE,
)
_PATH_SEPARATOR_PATTERN = re.compile(r"\s*[;|]\s*")
_NO_OUTPUT_PATTERN = re.compile(r"|-+|#?n/?a|nan|none|null|failed|crashed", re.IGNORECASE)
_MAX_REPORTED_FAULTS = 5
_DEFAULT_TOLERANCE = 1e-5
"""The relative round-off of a number that a script printed with six digits."""
_PATTERNS = TypeAdapter(list[PathPattern])


@dataclass(frozen=True)
class TableRow:
    line_number: int
    parameters: Mapping[str, float]
    paths: Sequence[Path]
    """The run's output files, or its directory. Empty if the run failed."""
    configuration: str

    @property
    def is_directory(self) -> bool:
        return any(path.is_dir() for path in self.paths)


@dataclass(frozen=True)
class EnsembleTable:
    path: Path
    rows: Sequence[TableRow]

    @classmethod
    def read(cls, path: Path, experiment: Experiment, site_paths: Mapping[str, str]) -> Self:
        """Read the table `path`, which has a column for each parameter of `experiment`.

        Its paths are relative to the table, or begin with a key of `site_paths`.
        """
        with add_error_context(path), resolve_paths_from(path.parent):
            return cls(path, _read_rows(path, experiment, site_paths))


class RowFaults:
    """Collects the faults of rows' output, so that the user can fix several of them at once."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    @contextmanager
    def collect_fault(self, line_number: int) -> Iterator[None]:
        """Record an `InputError` in this context as a fault of the row on `line_number`."""
        try:
            yield
        except InputError as error:
            self._messages.append(f"line {line_number}: {error}")
            if len(self._messages) == _MAX_REPORTED_FAULTS:
                self._messages.append("Later lines were not checked.")
                self.raise_faults()

    def raise_faults(self) -> None:
        """Raise `InputError` with the recorded faults, if there are any."""
        if self._messages:
            advice = "If a run failed, leave its files empty or delete its row."
            raise InputError("\n".join([*self._messages, advice]))


def _read_rows(path: Path, experiment: Experiment, site_paths: Mapping[str, str]) -> list[TableRow]:
    table = read_text_table(path, experiment.parameters, _FILE_HEADINGS)
    if len(table.rows) > MAX_ROW_COUNT:
        raise InputError(f"it has more than the limit of {MAX_ROW_COUNT:,} rows.")
    indices = {name: _find_parameter_column(table, name) for name in experiment.parameters}
    other_indices = [i for i in range(len(table.headings)) if i not in indices.values()]
    file_indices = [
        i for i in other_indices if _FILE_HEADING_PATTERN.fullmatch(table.headings[i].name)
    ]
    if not file_indices:
        raise InputError("it has no column named 'files', with each run's output files.")
    other_indices = [i for i in other_indices if i not in file_indices]
    configuration_indices = [
        i for i in other_indices if table.headings[i].name.casefold() == _CONFIGURATION_HEADING
    ]
    configurations = _read_configurations(table, configuration_indices, experiment)
    if ignored_indices := [i for i in other_indices if i not in configuration_indices]:
        for index in ignored_indices:
            _require_default_value(table, index, experiment, site_paths)
        listing = ", ".join(repr(table.headings[index].text) for index in ignored_indices)
        logger.warning("%s: ignoring the columns %s", path, listing)
    columns = {name: table.parse_numbers(index) for name, index in indices.items()}
    rows, faults = [], RowFaults()
    for index, (cells, line_number) in enumerate(zip(table.rows, table.line_numbers, strict=True)):
        with add_error_context(f"line {line_number}"):
            values = {name: column[index] for name, column in columns.items()}
            _validate_values(values, experiment)
        with faults.collect_fault(line_number):
            paths = _find_paths([cells[i] for i in file_indices], site_paths)
            rows.append(TableRow(line_number, values, paths, configurations[index]))
    faults.raise_faults()
    _require_distinct_paths(rows)
    return rows


def _find_parameter_column(table: TextTable, name: str) -> int:
    """Return the index of the column `name`, ignoring letter case if there is no exact match."""
    for normalize in (str, str.casefold):
        indices = [
            index
            for index, heading in enumerate(table.headings)
            if normalize(name) in (normalize(heading.name), normalize(heading.text))
        ]
        if len(indices) > 1:
            raise InputError(f"it has two columns for the parameter {name!r}.")
        if indices:
            return indices[0]
    suggestion = format_suggestion(name, (heading.name for heading in table.headings))
    raise InputError(
        f"it has no column for the parameter {name!r}. {suggestion} If the runs did not vary it, "
        "add a column with the value that they used."
    )


def _require_default_value(
    table: TextTable, index: int, experiment: Experiment, site_paths: Mapping[str, str]
) -> None:
    """Refuse to ignore the column `index` if it gives a setting of the model another value.

    Its effect would be attributed to the parameters, or to noise.
    """
    name, default, values = table.headings[index].name, None, []
    with suppress(InputError):  # it is not numeric, or names no single setting
        values = table.parse_numbers(index)
        default = experiment.adapter.read_default(name, site_paths)
    if default is None or name == "seed":
        return
    for value, line_number in zip(values, table.line_numbers, strict=True):
        if not (math.isnan(value) or math.isclose(value, default, rel_tol=_DEFAULT_TOLERANCE)):
            raise InputError(
                f"line {line_number}: {name} is {value:g}, but it is not in [parameters], so new "
                f"runs would use the model's {default:g}. Add it to [parameters]; --from can "
                "remove it later. If it cannot affect the output, delete the column."
            )


def _read_configurations(
    table: TextTable, column_indices: Sequence[int], experiment: Experiment
) -> list[str]:
    """Return each row's configuration, from the first of `column_indices` if there is one."""
    parts = experiment.configurations[LONG].runnable_parts
    if not column_indices and len(parts) > 1:
        raise InputError("it has no column named 'configuration', and the experiment has several.")
    cells = [row[column_indices[0]] if column_indices else parts[0].name for row in table.rows]
    if not experiment.overrides and len(set(cells)) == 1:  # the user's own name for the only one
        return [LONG] * len(cells)
    choices, names = [LONG, *(experiment.overrides or {})], []
    for cell, line_number in zip(cells, table.line_numbers, strict=True):
        with add_error_context(f"line {line_number}"):
            names.append(resolve_name(cell or LONG, choices, "configuration"))
    return names


def _validate_values(values: Mapping[str, float], experiment: Experiment) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise InputError(f"{name} has no finite value.")
        if experiment.parameters[name].type == "integer" and not value.is_integer():
            raise InputError(f'{name} is {value:g}, but it has type = "integer".')


def _find_paths(cells: Sequence[str], site_paths: Mapping[str, str]) -> list[Path]:
    """Return the paths that match the patterns in `cells`."""
    texts = [*_PATH_SEPARATOR_PATTERN.split(cell) for cell in cells]
    patterns = [text for text in texts if not _NO_OUTPUT_PATTERN.fullmatch(text)]
    paths = [*find_files(pattern, site_paths) for pattern in _PATTERNS.validate_python(patterns)]
    if len(paths) > 1 and any(path.is_dir() for path in paths):
        raise InputError("expected output files or one directory, but got a directory and more.")
    return list(dict.fromkeys(paths))


def _require_distinct_paths(rows: Sequence[TableRow]) -> None:
    """Refuse a row that has all of another's output, as the pattern run1* has that of run10."""
    paths_by_line = {row.line_number: {*map(Path.resolve, row.paths)} for row in rows if row.paths}
    lines_by_path = defaultdict(set)
    for line_number, paths in paths_by_line.items():
        for path in paths:
            lines_by_path[path].add(line_number)
    for line_number, paths in paths_by_line.items():
        candidates = sorted((lines_by_path[path] for path in paths), key=len)
        if others := set.intersection(*candidates) - {line_number}:
            first, second = sorted([line_number, min(others)])
            raise InputError(f"lines {first} and {second} name the same output, {min(paths)}.")
