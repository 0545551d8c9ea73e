"""Run the Fortran core directly, and write its initial files."""

import subprocess
from functools import cache

import f90nml
import numpy as np
import xarray as xr

from sigmatune._support.atomic_io import NETCDF_LOCK
from sigmatune.execution.shell import build_environment
from sigmatune.execution.sites import Site
from sigmatune.worker.attempt import create_toolchain
from sigmatune_models.held_suarez import build

EARTH_RADIUS, ROTATION_RATE, GRAVITY = 6.37122e6, 2 * np.pi / 86164, 9.80616
GAS_CONSTANT, SPECIFIC_HEAT = 287.042, 1004.64
ENVIRONMENT = build_environment(Site.load("local"))
UNFORCED = {"forced": False, "eul_dif2_coef": 0.0, "eul_hdif_kmnhdn": 1}
"""Namelist entries that turn off the forcing and the del-2 sponge."""
DINOSAUR_WAVE_MINIMA = (997.00, 994.34, 988.41, 975.92, 953.38)
"""What `simulate_baroclinic_wave` returns, as computed by Dinosaur 1.5.1."""


@cache
def build_executables():
    """Return the core's executable for each precision, compiling it if necessary."""
    toolchain = create_toolchain(Site.load("local"))
    directory = build.install_core(toolchain)
    return {name: build.ensure_executable(directory, name, toolchain) for name in build.PRECISIONS}


def start_core(executable, directory, **namelist):
    """Start `executable` in `directory` with `namelist`, under mpiexec if it has several ranks."""
    directory.mkdir(exist_ok=True, parents=True)
    f90nml.write({"held_suarez_nl": namelist}, directory / "atm_in", force=True)
    rank_count = namelist.get("groups", 1) * namelist.get("team", 1)
    launcher = ["mpiexec", "-n", str(rank_count)] if rank_count > 1 else []
    return subprocess.Popen(
        [*launcher, executable],
        cwd=directory,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_core(executable, directory, expected_status=0, **namelist):
    """Run `executable` in `directory` with `namelist`, check its status, and return its log."""
    process = start_core(executable, directory, **namelist)
    log = process.communicate()[0]
    assert process.returncode == expected_status, log
    return log


def read_history(directory, stream="h1"):
    """Return the records of `stream` ("h0" for means, "h1" for snapshots) in `directory`."""
    with NETCDF_LOCK:
        files = sorted(directory.glob(f"{stream}.*.nc"))
        records = [xr.load_dataset(file, decode_cf=False) for file in files]
    return xr.concat(records, "time", data_vars="minimal")


def compute_coordinates(nlat, level_count):
    """Return longitude, latitude (radians) and sigma, which broadcast to (lev, lat, lon)."""
    lat = np.arcsin(np.polynomial.legendre.leggauss(nlat)[0])
    lon = np.arange(2 * nlat) * np.pi / nlat
    return lon, lat[:, None], (np.arange(level_count)[:, None, None] + 0.5) / level_count


def write_initial_file(path, shape, **fields):
    """Write `fields`, broadcast to `shape` (lev, lat, lon), to `path`, and return it as text."""
    variables = {}
    for name, values in fields.items():
        dimensions = ("lat", "lon") if name in ("PS", "PHIS") else ("lev", "lat", "lon")
        variables[name] = (dimensions, np.broadcast_to(values, shape[-len(dimensions) :]))
    xr.Dataset(variables).to_netcdf(path)
    return str(path)


def write_baroclinic_jet(path, nlat, level_count, perturbation=0.0):
    """Write the balanced jet of Jablonowski and Williamson (2006) to `path`.

    `perturbation` is the amplitude of the paper's zonal wind perturbation, in m/s.
    """
    lon, lat, sigma = compute_coordinates(nlat, level_count)
    sin, cos, u0 = np.sin(lat), np.cos(lat), 35
    metric_term = -2 * sin**6 * (cos**2 + 1 / 3) + 10 / 63
    coriolis_term = (8 / 5 * cos**3 * (sin**2 + 2 / 3) - np.pi / 4) * EARTH_RADIUS * ROTATION_RATE
    eta_v, surface_factor = (sigma - 0.252) * np.pi / 2, np.cos((1 - 0.252) * np.pi / 2) ** 1.5
    mean_t = 288 * sigma ** (GAS_CONSTANT * 0.005 / GRAVITY)
    mean_t += 4.8e5 * np.maximum(0.2 - sigma, 0) ** 5
    t_factor = 0.75 * sigma * np.pi * u0 / GAS_CONSTANT * np.sin(eta_v) * np.cos(eta_v) ** 0.5
    center_lat, center_lon = np.radians(40), np.pi / 9
    distance = np.arccos(
        np.sin(center_lat) * sin + np.cos(center_lat) * cos * np.cos(lon - center_lon)
    )
    jet = u0 * np.cos(eta_v) ** 1.5 * np.sin(2 * lat) ** 2
    return write_initial_file(
        path,
        (level_count, nlat, 2 * nlat),
        U=jet + perturbation * np.exp(-((10 * distance) ** 2)),
        V=0.0,
        T=mean_t + t_factor * (2 * u0 * np.cos(eta_v) ** 1.5 * metric_term + coriolis_term),
        PS=1e5,
        PHIS=u0 * surface_factor * (u0 * surface_factor * metric_term + coriolis_term),
    )


def simulate_baroclinic_wave(executable, directory):
    """Return the minimum surface pressure, in hPa, on days 5 to 9 of the wave at T42 L26."""
    directory.mkdir(parents=True, exist_ok=True)
    initial = write_baroclinic_jet(directory / "initial.nc", 64, 26, perturbation=1)
    namelist = {"levels": 26, "stop_step": 9 * 72, "snapshot_steps": 72, "eul_hdif_coef": 1e16}
    run_core(executable, directory, ncdata=initial, **namelist, **UNFORCED)
    return read_history(directory).PS.min(["lat", "lon"]).values[4:] / 100
