"""The `python` adapter: a Python function, called in a process of its own for each run."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import netCDF4

from sigmatune.model import (
    NETCDF_LOCK,
    Command,
    Duration,
    Failure,
    InputError,
    PathPattern,
    Result,
    Run,
    Segment,
    Toolchain,
    add_error_context,
    find_file,
    format_suggestion,
    to_model_time,
)
from sigmatune_models.generic import python_runner
from sigmatune_models.generic.base import ProcessModel, ProcessSettings
from sigmatune_models.generic.dependencies import find_imported_files
from sigmatune_models.generic.placeholders import SECONDS_PER_UNIT
from sigmatune_models.generic.python_runner import ARRAYS_NAME, DATASET_NAME, ERROR_NAME

_INACTIVITY_TIMEOUT_SECONDS = 12 * 3600
"""Longer than the default, because a function need not write anything until it returns."""


class PythonSettings(ProcessSettings):
    file: PathPattern
    function: str = "run"
    """It takes `parameters`, and whichever of `length`, `seed` and `comm` it names."""
    step: Duration = 1.0


class PythonModel(ProcessModel[PythonSettings]):
    """`installation` is the path of the user's file."""

    settings_type = PythonSettings

    def install(self, toolchain: Toolchain, parameters: Collection[str]) -> str:
        """Compile the file without running it: a driver that has started MPI cannot launch."""
        with add_error_context("model"):
            file = find_file(self.settings.file, toolchain.paths)
            try:
                code = compile(file.read_bytes(), file, "exec")
            except (SyntaxError, ValueError) as error:
                raise InputError(f"{file}: {error}.") from None
            if (name := self.settings.function) not in code.co_names:
                raise InputError(
                    f"{file} has no function {name!r}. {format_suggestion(name, code.co_names)}"
                )
        return str(file)

    def inputs(self, paths: Mapping[str, str]) -> Sequence[Path]:
        return find_imported_files(Path(self.installation))

    def prepare(self, segment: Segment) -> Command:
        run = segment.run
        keywords = {"length": self._get_length(run), "seed": run.seed}
        function = [self.installation, self.settings.function]
        arguments = json.dumps([*function, dict(run.parameters), keywords, segment.ranks])
        # mpi4py's runner aborts all ranks if one raises, where the others would deadlock.
        mpi_runner = ["-m", "mpi4py"] if segment.ranks > 1 else []
        options = ["-P", "-u", *mpi_runner]  # unbuffered, so that printing counts as activity
        return Command(
            [sys.executable, *options, "-m", python_runner.__name__, arguments],
            inactivity_timeout_seconds=_INACTIVITY_TIMEOUT_SECONDS,
        )

    def diagnose(self, folder: Path, status: int, log: str) -> Failure | None:
        if (folder / ERROR_NAME).exists():
            return Failure("failed", (folder / ERROR_NAME).read_text())
        return super().diagnose(folder, status, log)

    def collect(self, run: Run, folders: Sequence[Path]) -> Result:
        dataset_file, arrays_file = folders[-1] / DATASET_NAME, folders[-1] / ARRAYS_NAME
        if arrays_file.exists():
            record_count = round(run.length / to_model_time(self.step))
            arrays = json.loads(arrays_file.read_text())
            _write_dataset(dataset_file, arrays, self._get_length(run), record_count)
        elif not dataset_file.exists():
            raise InputError(f"the function {self.settings.function} exited without returning.")
        return Result(run.reduce([dataset_file], dated=self.has_calendar))

    def _get_length(self, run: Run) -> float:
        """Return the length of `run` in days, or in the model's own units."""
        return run.length / SECONDS_PER_UNIT["days"] if self.has_calendar else run.length


def _write_dataset(path: Path, arrays: Mapping[str, Any], length: float, record_count: int) -> None:
    """Write `arrays` to the NetCDF file `path`, with `record_count` records up to time `length`.

    Each array is one number for the whole run, or has shape (record_count,).
    """
    with NETCDF_LOCK, netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("time", record_count)
        times = length * np.arange(1, record_count + 1) / record_count
        dataset.createVariable("time", "f8", ("time",))[:] = times
        for name, values in arrays.items():
            array = np.asarray(values)
            if array.dtype.kind == "U":
                continue  # a label, which cannot be observed
            if array.shape not in ((), (record_count,)):
                raise InputError(
                    f"{name} has shape {array.shape}. Expected a number, or one value for each "
                    f"step: shape ({record_count},)."
                )
            dataset.createVariable(name, "f8", ("time",) * array.ndim)[...] = array.astype(float)
