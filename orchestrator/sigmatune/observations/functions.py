"""`observe.function`: the user's Python function from the output to one quantity."""

import runpy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

lazy import xarray as xr

from sigmatune._support.atomic_io import NETCDF_LOCK
from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import add_error_context, find_file
from sigmatune.observations.cf.axes import Selection, find_dimension
from sigmatune.observations.cf.time_axis import Record
from sigmatune.observations.history import History, is_table
from sigmatune.observations.inputs import select_output_files
from sigmatune.observations.readers.netcdf import open_netcdf
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.target_specs import find_all_files
from sigmatune.observations.windows import WindowSelector

_RESULT_NAME = "function_result"


def load_function(reference: str) -> Callable[[xr.Dataset], Any]:
    """Return the function that `reference`, of the form "file.py:name", names."""
    pattern, _, name = reference.rpartition(":")
    path = find_file(pattern, {})
    try:
        namespace = runpy.run_path(str(path))
    except Exception as error:  # The file is the user's.
        raise InputError(f"{path}: {error!r}") from error
    if not callable(function := namespace.get(name)):
        raise InputError(f"{path} has no function {name!r}.")
    return function


@contextmanager
def apply_function(
    files: Sequence[Path], spec: ObservationSpec, selector: WindowSelector
) -> Iterator[tuple[list[list[Path]], ObservationSpec]]:
    """Call `spec.function` on each window of `files`, and store its results in temporary files.

    Yield the files of each window, and the spec that reduces the result in them.
    """
    assert spec.function
    files = select_output_files(files, spec)
    if table := next(filter(is_table, files), None):
        raise InputError(f"{spec.label}: function needs NetCDF files, and {table} is a table.")
    function = load_function(spec.function)
    static_files = find_all_files(spec.static_files or [], {})
    with tempfile.TemporaryDirectory() as directory, NETCDF_LOCK:
        windows = []
        for index, records in enumerate(_select_records(files, spec, selector)):
            dataset = _load_records(records, static_files, spec)
            path = Path(directory, f"{index}.nc")
            with add_error_context(spec.function):
                _call_function(function, dataset).to_netcdf(path)
            windows.append([path, *dict.fromkeys(record.path for record in records)])
        changes = {"variable": _RESULT_NAME, "name": spec.label, "function": None, "output": None}
        yield windows, spec.model_copy(update=changes)


def _select_records(
    files: Sequence[Path], spec: ObservationSpec, selector: WindowSelector
) -> list[list[Record]]:
    """Return the records of each window, of all the variables that the function is given."""
    names = spec.variable_names or [_find_main_variable(files[0])]
    with History(files, names, [], Selection({}, {})) as history:
        sources = [history.get_source(name) for name in names]
        timed = [source for source in sources if not source.records[0].is_static] or sources
        windows = [
            [record for record, _ in window.compute_weights(spec.months)]
            for window in selector(timed[0].records, spec.months)
        ]
        return [
            [
                match
                for source in sources
                for record in window
                if (match := source.find_record(record))
            ]
            for window in windows
        ]


def _find_main_variable(path: Path) -> str:
    """Return the name of the variable with most dimensions, preferring those that vary in time."""
    with add_error_context(path), open_netcdf(path) as dataset:
        ranks = {
            name: (
                bool(find_dimension(dataset, variable, "time")),
                name not in variable.dimensions,
                len(variable.shape),
            )
            for name, variable in dataset.variables.items()
        }
    return max(ranks, key=ranks.__getitem__, default="")


def _load_records(
    records: Sequence[Record], static_files: Sequence[Path], spec: ObservationSpec
) -> xr.Dataset:
    """Return `records` as one dataset, with the variables of `static_files`."""
    indices: dict[Path, set[int]] = {}
    for record in records:
        indices.setdefault(record.path, set()).add(record.index)
    with ExitStack() as stack:
        parts: dict[frozenset[Any], list[xr.Dataset]] = {}
        for path in [*indices, *static_files]:
            part = stack.enter_context(
                xr.open_dataset(path, decode_coords="all", decode_timedelta=False)
            )
            part = _select_variables(part, spec)
            if (time := _find_time_dimension(path)) in part.dims and path in indices:
                part = part.isel({time: sorted(indices[path])})
            parts.setdefault(frozenset(part.data_vars), []).append(part)
        series = [_concatenate_in_time(group) for group in parts.values()]
        return xr.merge(series, compat="override", join="override").load()


def _select_variables(dataset: xr.Dataset, spec: ObservationSpec) -> xr.Dataset:
    names = {name.casefold() for name in spec.variable_names}
    return dataset.drop_vars(
        [name for name in dataset.data_vars if names and str(name).casefold() not in names]
    )


def _find_time_dimension(path: Path) -> str | None:
    with open_netcdf(path) as dataset:
        dimensions = (
            find_dimension(dataset, variable, "time") for variable in dataset.variables.values()
        )
        return next(filter(None, dimensions), None)


def _concatenate_in_time(parts: Sequence[xr.Dataset]) -> xr.Dataset:
    if len(parts) == 1 or not (time := _find_time_dimension(Path(parts[0].encoding["source"]))):
        return parts[0]
    return xr.concat(
        parts, time, data_vars="minimal", coords="minimal", compat="override", join="override"
    )


def _call_function(function: Callable[[xr.Dataset], Any], dataset: xr.Dataset) -> xr.Dataset:
    """Return the function's result, with the bounds of the coordinates that it kept."""
    try:
        result = function(dataset)
    except Exception as error:  # The function is the user's.
        raise InputError(f"it raised {error!r}") from error
    if not isinstance(result, xr.DataArray):
        raise InputError(f"it must return an xarray DataArray, not {type(result).__name__}.")
    output = result.drop_encoding().to_dataset(name=_RESULT_NAME).assign_attrs(dataset.attrs)
    for name, coordinate in result.coords.items():
        if name not in dataset.coords or not coordinate.variable.equals(dataset[name].variable):
            continue
        if (bounds := dataset[name].encoding.get("bounds")) in dataset.variables:
            output[bounds] = dataset[bounds].variable
            output[name].encoding = dataset[name].encoding
    return output
