"""Opening the files of observations, once for all those that read them in the same way."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sigmatune._support.errors import InputError
from sigmatune.observations.auxiliary import list_auxiliary_names
from sigmatune.observations.cf.axes import Selection
from sigmatune.observations.expressions import Call
from sigmatune.observations.history import History
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.target_specs import find_all_files


def group_by_input(specs: Sequence[ObservationSpec]) -> list[list[ObservationSpec]]:
    """Return `specs` in groups, each of which can share one `History`."""
    groups: dict[str, list[ObservationSpec]] = {}
    for spec in specs:
        is_separate = spec.function or spec.units
        key = (
            spec.output,
            spec.static_files,
            spec.select,
            spec.select_index,
            is_separate and spec.label,
        )
        groups.setdefault(repr(key), []).append(spec)
    return list(groups.values())


@contextmanager
def open_history(files: Sequence[Path], specs: Sequence[ObservationSpec]) -> Iterator[History]:
    """Open `files`, and the `static_files`, for one group of `specs` from `group_by_input`."""
    first = specs[0]
    names = [name for spec in specs for name in (*spec.variable_names, spec.variable)]
    auxiliary_names = [name for spec in specs for name in list_auxiliary_names(spec)]
    selection = Selection(first.select or {}, first.select_index or {})
    units = None if isinstance(first.expression.root, Call) else first.units
    paths = [*select_output_files(files, first), *find_all_files(first.static_files or [], {})]
    with History(paths, list(dict.fromkeys(names)), auxiliary_names, selection, units) as history:
        yield history


def select_output_files(files: Sequence[Path], spec: ObservationSpec) -> Sequence[Path]:
    """Return those of `files` that match `spec.output`, of which there must be one."""
    if not files:
        raise InputError(f"{spec.label}: there are no files to read.")
    if not spec.output:
        return files
    if not (matches := [file for file in files if any(map(file.match, spec.output))]):
        raise InputError(f"{spec.label}: no output file matches output = {spec.output}.")
    return matches
