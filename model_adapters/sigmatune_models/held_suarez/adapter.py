"""The adapter of the core: write its namelist, and reduce its history files."""

import re
import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import f90nml
import numpy as np
from pydantic import Field
lazy import netCDF4
lazy import xarray as xr

from sigmatune.model import (
    NETCDF_LOCK,
    Command,
    ExternalModel,
    Failure,
    InputError,
    ObservationSpec,
    Result,
    Run,
    Segment,
    Settings,
    Toolchain,
    WallTime,
    create_relative_symlink,
)
from sigmatune_models.held_suarez import build
from sigmatune_models.held_suarez.ranks import Grid
lazy from sigmatune.model import reduce_output

_DEFAULTS = frozendict(
    efolda=40, efolds=4, delta_T_y=60, delta_theta_z=10, efoldf=1, sigmab=0.7, t00=200
)
"""Held and Suarez's values, which the core uses for the parameters that a run does not set."""
_MAX_RANKS = 4096
_T42_STEP_SECONDS, _T42_PAIR_COUNT, _MAX_STEP_SECONDS = 1200, 32, 1800
"""CAM's time step at T42. The default scales with the grid spacing, up to the maximum."""
_SERIAL_STARTUP_SECONDS, _MPI_STARTUP_SECONDS = 0.1, 0.4
_MIN_INACTIVITY_SECONDS, _MISSED_CHECKPOINT_COUNT = 300, 10
"""The core has hung if it writes nothing for this long plus this many checkpoint intervals."""
_SIGMA_TOLERANCE = 1e-4
"""Between the levels of an initial file and the core's, which allows for rounded coefficients."""
_START_FILE = "start.nc"
_ERROR_RECORD = re.compile(r"^ERROR\[(?P<code>\w+)\]: (?P<message>.*)", re.MULTILINE)
"""What `abort_run` in fortran/src/parallel.f90 logs."""


class CoreSettings(Settings):
    truncation: int = Field(42, ge=5, le=341)
    levels: int = Field(30, ge=2, le=255)
    step: WallTime | None = None
    """By default 20 minutes at T42, and halved with each doubling of the grid."""
    precision: Literal["mixed", "single", "double"] = "mixed"
    """Mixed is single for runs that are averaged, and double for the others."""
    ranks: int | None = Field(None, ge=1, le=_MAX_RANKS)
    """Rounded down to a count that divides the work well."""
    snapshots: Literal["state", "cam"] = "state"
    """CAM's instantaneous history is the step before, with two steps of forcing added."""


class HeldSuarez(ExternalModel[CoreSettings]):
    settings_type = CoreSettings
    can_warm_start = True
    fallbacks = ("half the step", "a quarter of the step")
    unsupported_observe_keys = ("months", "by", "statistic", "surface")

    @property
    def step(self) -> timedelta:
        pair_count = Grid(self.settings.truncation, self.settings.levels, "double").pair_count
        default_seconds = min(_MAX_STEP_SECONDS, _T42_STEP_SECONDS * _T42_PAIR_COUNT / pair_count)
        return timedelta(seconds=self.settings.step or default_seconds)

    @property
    def parameter_names(self) -> Sequence[str]:
        return list(_DEFAULTS)

    @property
    def variables(self) -> Sequence[str]:
        return ("T", "U", "V", "PS", "TT", "UU", "VV", "VT", "VU")

    @property
    def default_observe(self) -> Sequence[ObservationSpec]:
        return [ObservationSpec(variable="T", mean=("lev", "lon"))]

    def places(self, parameters: Collection[str]) -> Mapping[tuple[str, str], str]:
        return {("atm_in or user_nl_cam", f"held_suarez_{name}"): name for name in parameters}

    def read_default(self, name: str, paths: Mapping[str, str]) -> float | None:
        return _DEFAULTS.get(name)

    def install(self, toolchain: Toolchain, parameters: Collection[str]) -> str:
        _ = reduce_output  # imports the readers now, so that no member is charged for that
        return str(build.install_core(toolchain))

    def rank_counts(self, cores: int) -> Sequence[int]:
        settings = self.settings
        grids = [Grid(settings.truncation, settings.levels, name) for name in build.PRECISIONS]
        limit = settings.ranks or min(cores, _MAX_RANKS)
        counts = [
            count
            for count in range(1, limit + 1)
            if all(grid.is_balanced(grid.select_decomposition(count)) for grid in grids)
        ]
        return counts[-1:] if settings.ranks else counts

    def seconds(self, run: Run, ranks: int) -> float:
        startup_seconds = _SERIAL_STARTUP_SECONDS if ranks == 1 else _MPI_STARTUP_SECONDS
        grid = self._get_grid(run)
        step_seconds = grid.estimate_step_seconds(grid.select_decomposition(ranks))
        return startup_seconds + run.length / self.step.total_seconds() * step_seconds

    def prepare(self, segment: Segment) -> Command:
        run = segment.run
        step = self.step.total_seconds() / 2**segment.fallback
        step_count = round(run.length / step)
        groups, team = self._get_grid(run).select_decomposition(segment.ranks)
        namelist: dict[str, Any] = {
            "truncation": self.settings.truncation,
            "levels": self.settings.levels,
            "dtime": step,
            "stop_step": step_count,
            "seed": run.seed % 2**31,
            "fincl": sorted({name for spec in run.observe for name in spec.variable_names}),
            "groups": groups,
            "team": team,
            "cam_snapshots": self.settings.snapshots == "cam",
            "restart_seconds": segment.checkpoint_seconds,
        }
        for (_, variable), name in self.places(run.parameters).items():
            namelist[variable] = float(run.parameters[name])
        mean_start = namelist["mean_start"] = round((run.discard or 0) / step)
        window_steps = (step_count - mean_start) // run.windows
        namelist["snapshot_steps" if run.instantaneous else "mean_steps"] = window_steps
        if run.keep_states:
            namelist["state_steps"] = window_steps
        if segment.resume:
            namelist["restart_file"] = _link_start_file(
                segment.resume / "restart.nc", segment.folder
            )
        elif isinstance(run.start, Path):
            namelist |= _prepare_initial_state(run.start, segment.folder)
        f90nml.write({"held_suarez_nl": namelist}, segment.folder / "atm_in")
        precision = self._get_grid(run).precision
        executable = build.ensure_executable(Path(self.installation), precision, segment.toolchain)
        timeout_seconds = (
            _MIN_INACTIVITY_SECONDS + _MISSED_CHECKPOINT_COUNT * segment.checkpoint_seconds
        )
        # An MPI that links UCX spends 0.3 s on loading its memory hooks, which one rank never uses.
        environment = {"UCX_MEM_EVENTS": "no"} if segment.ranks == 1 else {}
        return Command([str(executable)], environment, signal.SIGUSR1, timeout_seconds)

    def diagnose(self, folder: Path, status: int, log: str) -> Failure | None:
        if status and (error := _ERROR_RECORD.search(log)):
            is_unstable = error["code"] == "unstable"
            return Failure("unstable" if is_unstable else "failed", error["message"])
        return super().diagnose(folder, status, log)

    def progress(self, folder: Path) -> float:
        if not (folder / "restart.nc").exists():
            return 0
        with NETCDF_LOCK, netCDF4.Dataset(folder / "restart.nc") as restart:
            return float(restart["nstep"][...] * restart["mdt"][...])

    def collect(self, run: Run, folders: Sequence[Path]) -> Result:
        files = _find_output_files(
            folders, "h1.*.nc" if run.instantaneous else "h0.*.nc", run.windows
        )
        states = _find_output_files(folders, "state.*.nc", run.windows) if run.keep_states else []
        observe = [spec.model_copy(update={"seasonal": False}) for spec in run.observe]
        return Result(replace(run, observe=observe).reduce_windows(files), states)

    def _get_grid(self, run: Run) -> Grid:
        """Return the grid of `run`, with "mixed" resolved to its precision."""
        precision = self.settings.precision
        if precision == "mixed":
            precision = "double" if run.discard is None else "single"
        return Grid(self.settings.truncation, self.settings.levels, precision)


def _find_output_files(
    directories: Sequence[Path], pattern: str, expected_count: int
) -> list[Path]:
    """Return the `expected_count` files that match `pattern` in `directories`, sorted by name.

    Of two files with the same name, the one in the later directory is used.
    """
    files = {file.name: file for directory in directories for file in directory.glob(pattern)}
    if len(files) != expected_count:
        raise FileNotFoundError(f"{len(files)} files match {pattern}; expected {expected_count}")
    return [files[name] for name in sorted(files)]


def _prepare_initial_state(file: Path, run_directory: Path) -> dict[str, str]:
    """Make `file` readable by the core in `run_directory`, and return the namelist entry for it.

    `file` is a state file of the core, or has fields on its grid, like CAM's initial files.
    """
    with NETCDF_LOCK:
        with netCDF4.Dataset(file) as dataset:
            if "PS" not in dataset.variables:
                return {"state_file": _link_start_file(file, run_directory)}
        with xr.open_dataset(file, decode_cf=False) as initial:
            sigma = initial.get("hybm", np.zeros(0))
            expected_sigma = (np.arange(len(sigma)) + 0.5) / len(sigma)
            if not np.allclose(sigma, expected_sigma, atol=_SIGMA_TOLERANCE):
                raise InputError(f"{file}: the core requires equal sigma layers in hybm.")
            names = ["U", "V", "T", "PS", *({"PHIS"} & initial.variables.keys())]
            fields = initial[names].isel(time=-1, missing_dims="ignore")
            fields = fields.sortby("lat").transpose("lev", "lat", "lon")
            fields.to_netcdf(run_directory / _START_FILE, unlimited_dims=())
    return {"ncdata": _START_FILE}


def _link_start_file(target: Path, run_directory: Path) -> str:
    """Link `target` into `run_directory`, so that no user path enters the namelist."""
    create_relative_symlink(target, run_directory / _START_FILE)
    return _START_FILE
