"""A set of files, read one record at a time so that memory is bounded whatever their number."""

import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sigmatune._support.atomic_io import NETCDF_LOCK
from sigmatune._support.errors import InputError, format_suggestion
from sigmatune._support.toml_io import add_error_context
from sigmatune.observations.cf.axes import Selection
from sigmatune.observations.cf.time_axis import Record
from sigmatune.observations.cf.vertical import parse_formula_terms
from sigmatune.observations.quantities import Quantity
from sigmatune.observations.readers.dataset import Dataset, Variable
from sigmatune.observations.sources import (
    Geometry,
    Source,
    add_companion_variables,
    get_units,
    read_geometry,
)
from sigmatune.observations.units import convert_values
lazy from sigmatune.observations.readers.netcdf import open_netcdf
lazy from sigmatune.observations.readers.tables import read_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_LAND_MODEL_FRACTION = "LANDFRAC"
"""In any letter case."""
_BLOCK_VALUE_COUNT = 2_000_000
"""Small records are read this many values at a time."""
_MAX_PRELOADED_BYTES = 128_000_000
"""Variables of at most one block are read while their files are indexed, up to this total, because
opening a file again takes longer than reading them."""
_MAX_COMPANION_COUNT = 8
"""The most kinds of other file that are searched for coordinates and areas."""


@dataclass(frozen=True)
class _Block:
    """Consecutive records of one file, as (time, level, cell)."""

    path: Path
    first_index: int
    values: Any


class History(ExitStack):
    """Variables that are stored together or in files of their own, matched by time."""

    def __init__(
        self,
        paths: Sequence[Path],
        names: Collection[str],
        auxiliary_names: Collection[str],
        selection: Selection,
        units: str | None = None,
    ) -> None:
        """Index the variables `names` and `auxiliary_names` in `paths`, where they exist.

        `units` overrides the unit of `names`.
        """
        super().__init__()
        self.paths, self.selection = paths, selection
        self._names = dict.fromkeys([*names, *auxiliary_names])
        self._units_overrides = dict.fromkeys(names, units)
        self._sources: dict[str, Source] = {}
        self._geometries: dict[str, Geometry] = {}
        self._blocks: dict[str, _Block] = {}
        self._preloaded: dict[tuple[Path, str], Variable] = {}
        self._preloaded_bytes = 0
        self._open_files: dict[Path, tuple[ExitStack, Dataset]] = {}
        self._companion_paths: dict[frozenset[str], Path] = {}
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self.enter_context(NETCDF_LOCK)
            self.callback(self._close_files, keep_count=0)
            for path in paths:
                with add_error_context(path):
                    self._index_file(path)
            cleanup.pop_all()

    def has_variable(self, name: str) -> bool:
        """Return whether any file has the variable `name`."""
        return name in self._sources

    def get_source(self, name: str) -> Source:
        """Return the records of the variable `name`, or raise `InputError` with a suggestion."""
        if name not in self._sources:
            others = " and the other files" if len(self.paths) > 1 else ""
            choices = sorted(frozenset().union(*self._companion_paths))
            suggestion = format_suggestion(name, choices)
            raise InputError(f"{self.paths[0]}{others}: there is no {name!r}. {suggestion}")
        return self._sources[name]

    def get_geometry(self, name: str) -> Geometry:
        """Return the grid and levels of the variable `name`, reading them on first use."""
        if name not in self._geometries:
            path = self.get_source(name).path
            with add_error_context(path), ExitStack() as stack:
                dataset = self._open_file(path)
                variable = _get_variable(dataset, name)
                companions = [
                    stack.enter_context(open_netcdf(p)) for p in self._list_companions(path)
                ]
                dataset = add_companion_variables(dataset, variable, companions)
                self._geometries[name] = read_geometry(dataset, variable, self.selection)
        return self._geometries[name]

    def read_record(self, name: str, time: Record) -> Quantity:
        """Return the (level, cell) values of the variable `name` at the time of `time`."""
        source = self.get_source(name)
        if not (record := source.find_record(time)):
            raise InputError(f"{name} has no record for {time}, which {time.path} has.")
        block = self._blocks.get(name)
        if (
            not block
            or block.path != record.path
            or not 0 <= record.index - block.first_index < len(block.values)
        ):
            block = self._blocks[name] = self._read_block(name, record)
        values = block.values[record.index - block.first_index]
        if source.accumulation_days:
            values = values / source.accumulation_days[record]
        return Quantity(values, source.units)

    def _read_block(self, name: str, record: Record) -> _Block:
        source, geometry = self._sources[name], self.get_geometry(name)
        record_count = max(1, _BLOCK_VALUE_COUNT // geometry.record_size)
        with add_error_context(record.path):
            variable = self._preloaded.get((record.path, name)) or _get_variable(
                self._open_file(record.path), name
            )
            values = geometry.layout.read_records(
                variable, slice(record.index, record.index + record_count)
            )
            if not source.has_units_override:
                values = convert_values(values, get_units(variable), source.file_units)
        return _Block(record.path, record.index, values)

    def _index_file(self, path: Path) -> None:
        dataset = self._open_file(path)
        if (kind := frozenset(dataset.variables)) not in self._companion_paths:
            self._companion_paths[kind] = path
            terms = (parse_formula_terms(variable) for variable in dataset.variables.values())
            self._names |= dict.fromkeys(term["ps"] for term in terms if "ps" in term)
            if dataset.is_from_land_model:
                self._names[_LAND_MODEL_FRACTION] = None
        for name in self._names:
            if not (variable := dataset.find_variable(name)):
                continue
            if name in self._sources:
                self._sources[name].add_file(path, dataset, variable)
            else:
                self._sources[name] = Source(
                    path, dataset, variable, self._units_overrides.get(name)
                )
            if len(self.paths) > 1:
                self._preload_variable(path, name, variable)

    def _preload_variable(self, path: Path, name: str, variable: Variable) -> None:
        is_small = 0 < math.prod(variable.shape) <= _BLOCK_VALUE_COUNT
        if is_small and self._preloaded_bytes < _MAX_PRELOADED_BYTES:
            values, attributes = variable.read(...), dict(variable.attributes)
            self._preloaded[path, name] = Variable.from_array(
                variable.name, variable.dimensions, values, attributes
            )
            self._preloaded_bytes += values.nbytes

    def _list_companions(self, path: Path) -> list[Path]:
        """Return one NetCDF file of each other kind, which may hold the grid of that at `path`."""
        kind = frozenset(self._open_file(path).variables)
        paths = [other for names, other in self._companion_paths.items() if names != kind]
        return (
            [] if is_table(path) else [p for p in paths if not is_table(p)][-_MAX_COMPANION_COUNT:]
        )

    def _open_file(self, path: Path) -> Dataset:
        if path not in self._open_files:
            self._close_files(keep_count=len(self._sources) - 1)
            stack = ExitStack()
            if is_table(path):
                dataset = read_table(path, self._names)
            else:
                dataset = stack.enter_context(open_netcdf(path))
            self._open_files[path] = stack, dataset
        return self._open_files[path][1]

    def _close_files(self, keep_count: int) -> None:
        """Close the files that were opened first, leaving `keep_count` open."""
        while len(self._open_files) > max(keep_count, 0):
            self._open_files.pop(next(iter(self._open_files)))[0].close()


def is_table(path: Path) -> bool:
    """Return whether the file at `path` is read as a table."""
    return path.suffix.lower() in _TABLE_SUFFIXES


def _get_variable(dataset: Dataset, name: str) -> Variable:
    if not (variable := dataset.find_variable(name)):
        raise InputError(f"{name} was removed while the file was being read.")
    return variable
