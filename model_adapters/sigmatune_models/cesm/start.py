"""The initial state of a run: its date, its files and the effect of its seed."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import netCDF4
import numpy as np

from sigmatune.model import NETCDF_LOCK, InputError, Run, create_relative_symlink
from sigmatune_models.cesm.base import BaseCase
from sigmatune_models.cesm.dates import read_initial_timestamp
from sigmatune_models.cesm.restarts import RestartSet

_INITIAL_FILE = "start.nc"
_MIN_PERTLIM = 1e-10
"""For a case that sets none. It is well above rounding error, and physically negligible."""
_PERTURBED_VARIABLES = ("T", "PT", "VTheta_dp", "theta_m", "U")
"""The temperature in the restarts of the EUL or SE, FV, EAM and MPAS cores, or else the wind."""


@dataclass(frozen=True)
class Start:
    """How one run begins, apart from the segments that continue it."""

    timestamp: str
    xml: dict[str, str]
    atmosphere_settings: dict[str, str] = field(default_factory=dict)

    @property
    def is_branch(self) -> bool:
        return self.xml["RUN_TYPE"] == "branch"


def plan_start(run: Run, base: BaseCase) -> Start:
    """Return the start of `run`: its restart set or initial file, or else the case's own."""
    xml = dict(base.start_xml)
    if isinstance(run.start, Path) and run.start.is_dir():
        restart = RestartSet.from_directory(run.start)
        xml |= {"RUN_TYPE": "branch", "GET_REFCASE": "FALSE", "RUN_REFCASE": restart.case_name}
        xml |= {"RUN_REFDATE": restart.date, "RUN_REFTOD": f"{restart.second_of_day:05}"}
        return Start(restart.timestamp, xml)
    if not isinstance(run.start, Path):
        return Start(base.start_timestamp, xml, _build_seed_settings(run.seed, base))
    if not base.atmosphere:
        raise InputError(f"{run.start} is an atmosphere's initial file, and the case has none.")
    timestamp = read_initial_timestamp(run.start) or base.start_timestamp
    date, _, second = timestamp.rpartition("-")
    xml |= {"RUN_STARTDATE": date, "START_TOD": str(int(second))}
    if xml["RUN_TYPE"] == "branch":  # which ignores ncdata and the start date
        xml["RUN_TYPE"] = "hybrid"
    return Start(timestamp, xml, {"ncdata": f"'{_INITIAL_FILE}'", "pertlim": "0.0"})


def stage_start(
    run: Run, base: BaseCase, run_directory: Path, is_continued: bool
) -> dict[str, str]:
    """Put the files that `run` starts from in `run_directory`, and return the XML they need.

    A segment that `is_continued` needs them too: MPAS's scripts check that they exist.
    """
    if isinstance(run.start, Path) and run.start.is_dir():
        return RestartSet.from_directory(run.start).stage(run_directory)
    if isinstance(run.start, Path):
        create_relative_symlink(run.start, run_directory / _INITIAL_FILE)
    if not (reference := base.reference_restart):
        return {}
    # With GET_REFCASE=TRUE, CIME adds the reference directory's other files.
    xml = reference.stage(run_directory, base.name)
    needs_noise = base.start_xml["RUN_TYPE"] == "branch" and not (run.start or is_continued)
    if base.atmosphere and needs_noise:
        name = f"{reference.case_name}.{base.atmosphere.label}.r.{reference.timestamp}.nc"
        _perturb_restart(reference.directory / name, run_directory / name, run.seed, base)
    return xml


def _build_seed_settings(seed: int, base: BaseCase) -> dict[str, str]:
    """Return the atmosphere's settings that make an initial run depend on `seed`."""
    # CAM seeds its noise by column, so only another amplitude gives another trajectory.
    factor = np.random.default_rng(seed).uniform(1, 2)
    return {"pertlim": repr((base.pertlim or _MIN_PERTLIM) * factor)}


def _perturb_restart(source: Path, copy: Path, seed: int, base: BaseCase) -> None:
    """Write `source` to `copy` with the noise that pertlim, which a branch ignores, would add."""
    copy.unlink(missing_ok=True)
    shutil.copyfile(source, copy)
    with NETCDF_LOCK, netCDF4.Dataset(copy, "a") as dataset:
        name = next((name for name in _PERTURBED_VARIABLES if name in dataset.variables), None)
        if name is None:
            raise InputError(
                f"{source} has none of {', '.join(_PERTURBED_VARIABLES)}, so a seed cannot "
                "perturb it. Make the case a hybrid run."
            )
        variable = dataset[name]
        noise = np.random.default_rng(seed).uniform(-1, 1, variable.shape)
        variable[...] = variable[...] * (1 + (base.pertlim or _MIN_PERTLIM) * noise)
