"""NetCDF files for the tests of observations, and a calibration against them in this process."""

import re
import tomllib
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import netCDF4
import numpy as np
import tomli_w
import xarray as xr

import sigmatune
from sigmatune.model import InProcessModel, ObservationSpec, Result, Run, Settings, adapter
from sigmatune.observations.alignment import align_series
from sigmatune.observations.fields import write_field as store_field
from sigmatune.observations.targets import read_target_mean

DAY = 86400
LAT = np.arange(-85.0, 90, 10)
LON = np.arange(5.0, 360, 10)
NORTH = {"units": "degrees_north"}
EAST = {"units": "degrees_east"}
KELVIN = {"units": "K"}
HYBRID = {"standard_name": "atmosphere_hybrid_sigma_pressure_coordinate", "positive": "down"}
GLOBAL_MEAN = ["lat", "lon"]
MONTH_EDGES = np.cumsum([0.0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
MONTH_NUMBERS = np.arange(1.0, 13)

DAYS_SINCE_2001 = {"units": "days since 2001-01-01", "calendar": "standard"}


def write_dataset(path, file_format="NETCDF4", **variables):
    """Store each `name=(dimensions, values, attributes)` as given, without masking or packing."""
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        for name, (dimension_names, values, attributes) in variables.items():
            dimensions, values = dimension_names.split(), np.asarray(values)
            for dimension, size in zip(dimensions, values.shape, strict=True):
                if dimension not in dataset.dimensions:
                    dataset.createDimension(dimension, size)
            fill_value = attributes.get("_FillValue")
            variable = dataset.createVariable(name, values.dtype, dimensions, fill_value=fill_value)
            variable.set_auto_maskandscale(False)
            variable.setncatts({k: v for k, v in attributes.items() if k != "_FillValue"})
            variable[...] = values


def build_axes(lat=LAT, lon=LON):
    return {"lat": ("lat", lat, NORTH), "lon": ("lon", lon, EAST)}


def write_field(path, values, attributes=KELVIN, lat=LAT, lon=LON):
    """Write `values`, broadcast to the grid, as T(lat, lon)."""
    values = np.broadcast_to(values, (len(lat), len(lon)))
    write_dataset(path, **build_axes(lat, lon), T=("lat lon", values, attributes))


def write_row(values, attributes, file_format="NETCDF4"):
    """Write `values` as T at equally spaced longitudes on the equator, in input.nc."""
    axes = build_axes([0.0], np.linspace(0, 360, len(values), endpoint=False))
    write_dataset("input.nc", file_format, **axes, T=("lat lon", [values], attributes))


def write_series(time, attributes, values, bounds=None):
    """Write `values` as T(time) in input.nc."""
    variables = {"T": ("time", values, KELVIN)}
    if bounds is not None:
        attributes = attributes | {"bounds": "time_bnds"}
        variables["time_bnds"] = ("time bnds", bounds, {})
    write_dataset("input.nc", time=("time", time, attributes), **variables)


def write_columns(values, **variables):
    """Write (lev, lon) `values` as T on the equator in input.nc, with the vertical `variables`."""
    axes = build_axes([0.0], np.linspace(0, 360, values.shape[1], endpoint=False))
    write_dataset("input.nc", **axes, **variables, T=("lev lat lon", values[:, None], KELVIN))


def build_cam_levels(a, b, surface_pressure):
    """CAM's variables for levels at `a + b * surface_pressure`, with both pressures in Pa."""
    return {
        "lev": ("lev", a / 100 + 1000 * b, HYBRID | {"units": "hPa"}),
        "hyam": ("lev", a / 1e5, {}),
        "hybm": ("lev", b, {}),
        "P0": ("", 1e5, {"units": "Pa"}),
        "PS": ("lat lon", [surface_pressure], {"units": "Pa"}),
    }


def compute_temperature(pressure):
    """250 K at 50,000 Pa and linear in log pressure, so that interpolation is exact."""
    return 250 + 40 * np.log(pressure / 5e4)


def observe_value(path="input.nc", variable="T", mean=GLOBAL_MEAN, **keys):
    return sigmatune.observe([path], variable, mean=mean, **keys).item()


@contextmanager
def check_refusal(pattern, *, control, required=False):
    """Accept an InputError whose message matches `pattern`, except from the control."""
    try:
        yield
    except sigmatune.InputError as error:
        message = str(error).replace(str(Path.cwd()), "")
        if control or not re.search(pattern, message, re.IGNORECASE):
            raise
    else:
        assert control or not required, f"expected an InputError matching {pattern!r}"


def build_dataset(values, lat=LAT, lon=LON, units="K"):
    """Return `values`, broadcast to the grid, as T(lat, lon)."""
    field = np.broadcast_to(values, (len(lat), len(lon))).astype(float)
    return xr.Dataset({"T": (("lat", "lon"), field, {"units": units})}, {"lat": lat, "lon": lon})


def add_time_axis(dataset, edges, anomalies=0, attributes=DAYS_SINCE_2001):
    """Return `dataset` with one mean between each pair of `edges`, and `anomalies` added to T."""
    bounds = np.column_stack([edges[:-1], edges[1:]]).astype(float)
    time = xr.DataArray(np.zeros(len(bounds)) + anomalies, dims="time")
    timed = dataset.assign(T=(time + dataset["T"]).assign_attrs(dataset["T"].attrs))
    timed["time"] = "time", bounds.mean(1), attributes | {"bounds": "time_bnds"}
    return timed.assign(time_bnds=(("time", "bnds"), bounds))


def save_datasets(*datasets, **options):
    """Write each of `datasets` to a new file in the working directory, and return the paths."""
    directory = Path(mkdtemp(dir=Path.cwd()))
    paths = [directory / f"{index:03}.nc" for index in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        dataset.to_netcdf(path, **options)
    return paths


def reduce_run(files, length=2, discard=1, windows=1, references=(), **keys):
    """Return the `Series` of T in the `files` of a run whose times are in days."""
    spec = ObservationSpec.parse({"variable": "T"} | keys)
    discard = None if discard is None else discard * DAY
    run = Run({}, length * DAY, discard, [spec], 0, windows=windows, references=dict(references))
    return run.reduce([Path(file) for file in files])[spec.label]


def read_target(files, target=(), **keys):
    """Return the `TargetData` of T in `files`."""
    table = {"variable": "T", "target": {"file": [*map(str, files)], **dict(target)}}
    return read_target_mean(ObservationSpec.parse(table | keys), {})


def compare_files(model_files, target_files, target=(), length=2, discard=1, **keys):
    """Return the run's `Series`, and the target's after alignment with it."""
    data = read_target(target_files, target, noise=1, **keys)
    table = {"file": [*map(str, target_files)], **dict(target)}
    label = keys.get("variable", "T")
    references = {label: store_field(data.field, Path.cwd())} if data.field else {}
    run = reduce_run(model_files, length, discard, references=references, target=table, **keys)
    return run, align_series(data.mean, [run])


def compute_residuals(model, target, *arguments, **keys):
    """Return model minus target at each value that the datasets `model` and `target` share."""
    run, aligned = compare_files(save_datasets(model), save_datasets(target), *arguments, **keys)
    return (run.match_template(aligned) - aligned.values)[0][aligned.valid_mask]


class OffsetModel(InProcessModel):
    """Writes output with the test's `write_output(offset)`, and reduces it as an adapter does."""

    settings_type = Settings
    saves_states = False
    takes_states = True
    step = timedelta(days=1)
    write_output = None

    def simulate(self, runs):
        return [
            Result(run.reduce([type(self).write_output(run.parameters["offset"])])) for run in runs
        ]


def add_offset(offset):
    """Write base.nc with `offset` added to T, and return the new file's path."""
    path = Path("output.nc")
    path.write_bytes(Path("base.nc").read_bytes())
    with netCDF4.Dataset(path, "a") as dataset:
        dataset["T"][:] += offset
    return path


def run_offset_experiment(
    command, keys="", target='file = "target.nc"', noise="0.5 K", write_output=add_offset, **options
):
    """Call `command` on an experiment with `OffsetModel`. `keys` and `target` are in TOML."""
    observe = {"variable": "T", "noise": noise} | tomllib.loads(f"target = {{{target}}}\n{keys}")
    experiment = {
        "model": {"adapter": "offset"},
        "parameters": {"offset": {"start": 2, "sd": 5}},
        "long": {"length": "2 days", "discard": "1 day"},
        "observe": [observe],
    }
    Path("experiment.toml").write_text(tomli_w.dumps(experiment))
    with (
        patch.object(adapter, "_load_adapter", lambda name: (name, OffsetModel)),
        patch.object(OffsetModel, "write_output", write_output),
    ):
        return command("experiment.toml", **options)


def calibrate_offset(*arguments, out=None, **options):
    return run_offset_experiment(sigmatune.run, *arguments, out=out or mkdtemp(dir="."), **options)


def estimate_offset(*arguments, **options):
    return calibrate_offset(*arguments, **options)["estimate"].item()
