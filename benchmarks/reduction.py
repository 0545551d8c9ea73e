"""Time `sigmatune.observe` against a tuned `xarray.open_mfdataset`, which needs dask.

python benchmarks/reduction.py DIRECTORY [GIGABYTES]

Each is a whole process, with the files in the page cache. The fastest of several tries counts.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import netCDF4
import numpy as np

RECORD_COUNT, LEVEL_COUNT, TRY_COUNT = 1000, 30, 3
SIGMATUNE_ARGUMENTS = ["-m", "sigmatune", "observe", "--variable=T", "--json"]
XARRAY_SOURCE = """
import json, sys
import xarray as xr

with xr.open_mfdataset(
    sys.argv[1:], combine="nested", concat_dim="time", data_vars="minimal", coords="minimal",
    compat="override", join="override", decode_times=False, chunks={"time": 10},
) as files:
    if "area" in files:
        field, area = files["T"].mean(("time", "lev")).load(), files["area"].load()
        bands = ((files["lat"].load() + 90) // 10).rename("band")
        profile = (field * area).groupby(bands).sum() / area.groupby(bands).sum()
    else:
        profile = files["T"].mean(("time", "lev", "lon"))
    print(json.dumps({"values": profile.values.tolist()}))
"""


@dataclass(frozen=True)
class FileLayout:
    name: str
    file_format: str
    compression: str | None = None
    is_curvilinear: bool = False


LAYOUTS = (
    FileLayout("classic", "NETCDF3_64BIT_OFFSET"),
    FileLayout("compressed NetCDF-4", "NETCDF4", compression="zlib"),
    FileLayout("classic, curvilinear", "NETCDF3_64BIT_OFFSET", is_curvilinear=True),
)


@dataclass(frozen=True, order=True)
class Measurement:
    cpu_seconds: float
    megabytes: float
    values: list[float]

    def __str__(self):
        return f"{self.cpu_seconds:.2f} s, {self.megabytes:.0f} MB"


def write_grid(dataset, shape, is_curvilinear):
    """Write the coordinates of a (lat, lon) `shape`, and return the names of its dimensions."""
    lat, lon = np.linspace(-87, 87, shape[0]), np.linspace(0, 360, shape[1], endpoint=False)
    dimensions = ("y", "x") if is_curvilinear else ("lat", "lon")
    for name, size in zip(dimensions, shape, strict=True):
        dataset.createDimension(name, size)
    if not is_curvilinear:
        dataset.createVariable("lat", "f8", "lat")[:] = lat
        dataset.createVariable("lon", "f8", "lon")[:] = lon
        return dimensions
    lon, lat = np.meshgrid(lon, lat)
    lat = lat + 2 * np.sin(np.radians(lon))
    for name, values in (("lat", lat), ("lon", lon), ("area", np.cos(np.radians(lat)))):
        dataset.createVariable(name, "f8", dimensions)[:] = values
    return dimensions


def write_history(path, layout, days, field):
    """Write daily means for `days`, each the (lev, lat, lon) `field` plus a constant."""
    with netCDF4.Dataset(path, "w", format=layout.file_format) as dataset:
        for name, size in (("time", None), ("lev", LEVEL_COUNT), ("nbnd", 2)):
            dataset.createDimension(name, size)
        dimensions = "time", "lev", *write_grid(dataset, field.shape[1:], layout.is_curvilinear)
        dataset.createVariable("lev", "f8", "lev")[:] = np.linspace(10, 990, LEVEL_COUNT)
        time = dataset.createVariable("time", "f8", "time")
        time.setncatts(
            {"units": "days since 0001-01-01", "calendar": "noleap", "bounds": "time_bnds"}
        )
        bounds = dataset.createVariable("time_bnds", "f8", ("time", "nbnd"))
        temperature = dataset.createVariable(
            "T", "f4", dimensions, compression=layout.compression, complevel=1
        )
        temperature.units = "K"
        for index, day in enumerate(days):
            time[index], bounds[index], temperature[index] = (
                day + 1,
                [day, day + 1],
                field + day % 7,
            )


def write_files(directory, layout, file_count, gigabytes):
    """Write `gigabytes` of records, before compression, into `file_count` files."""
    lat_count = round((gigabytes * 1e9 / RECORD_COUNT / LEVEL_COUNT / 8) ** 0.5)
    shape = LEVEL_COUNT, lat_count, 2 * lat_count
    field = np.random.default_rng(0).normal(250, 10, shape).astype("f4")
    directory.mkdir()
    paths = [directory / f"{index:04}.nc" for index in range(file_count)]
    for path, days in zip(paths, np.split(np.arange(RECORD_COUNT), file_count), strict=True):
        write_history(path, layout, days, field)
    return paths


def measure_process(arguments, environment=None):
    """Run Python with `arguments`, and return its CPU time, peak memory and printed values."""
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, env=environment
    )
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return Measurement(
        usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, json.loads(output)["values"]
    )


def compare_programs(paths):
    """Return the best measurements of sigmatune and xarray, after checking that they agree."""
    commands = [*SIGMATUNE_ARGUMENTS, *paths], ["-c", XARRAY_SOURCE, *paths]
    tries = [[measure_process(command) for command in commands] for _ in range(TRY_COUNT)]
    ours, peer = map(min, zip(*tries, strict=True))
    np.testing.assert_allclose(ours.values, peer.values, rtol=1e-4)
    return ours, peer


def main(directory, gigabytes=1):
    print("| Layout | Files | sigmatune | xarray, tuned | Ratio |")
    for layout in LAYOUTS:
        for file_count in (1, RECORD_COUNT):
            paths = write_files(Path(directory), layout, file_count, float(gigabytes))
            ours, peer = compare_programs(paths)
            shutil.rmtree(directory)
            ratio = peer.cpu_seconds / ours.cpu_seconds
            print(f"| {layout.name} | {file_count} | {ours} | {peer} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
