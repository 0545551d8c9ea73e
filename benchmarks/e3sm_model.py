"""QuadTune's quadratic emulator of E3SM, as a program with a namelist and NetCDF output.

    python e3sm_model.py DATA_DIRECTORY present-day|plus-4k

reads `input.nml` and writes `history.nc`. The fields are relative changes from E3SM's defaults.
"""

import sys
from pathlib import Path

import f90nml
import netCDF4
import numpy as np

NOISE_SD = {"SWCF": 0.08, "LWCF": 0.08, "PRECT": 0.15, "TMQ": 0.03}
"""Of a run minus the target, as a fraction of each field's global mean. It is assumed."""
RUN_NOISE_FRACTION = 0.5
"""The share of that variance which is the run's own."""
LATITUDES, LONGITUDES = np.arange(-82.5, 90, 15), np.arange(7.5, 360, 15)
_MATRIX_SUFFIXES = {"present-day": "", "plus-4k": "SST4K"}


def compute_terms(directory, climate, values, defaults):
    """Return each parameter's effect at `values`, with shape (parameter, field, lat, lon)."""
    jacobian, curvatures = (
        np.load(Path(directory, f"{name}Matrix{_MATRIX_SUFFIXES[climate]}.npy"))
        for name in ("Sens", "Curv")
    )
    changes = (values - defaults) / np.abs(defaults)
    terms = jacobian * changes + curvatures * changes**2 / 2
    return terms.T.reshape(-1, len(NOISE_SD), len(LATITUDES), len(LONGITUDES))


def write_history(path, fields, random):
    """Write `fields` (field, lat, lon) to `path`, with one run's noise from `random`."""
    with netCDF4.Dataset(path, "w") as dataset:
        for name, points, units in (
            ("lat", LATITUDES, "degrees_north"),
            ("lon", LONGITUDES, "degrees_east"),
        ):
            dataset.createDimension(name, len(points))
            dataset.createVariable(name, "f8", (name,))[:] = points
            dataset[name].units = units
        for (name, sd), field in zip(NOISE_SD.items(), fields, strict=True):
            noisy = random.normal(field, sd * np.sqrt(RUN_NOISE_FRACTION))
            dataset.createVariable(name, "f4", ("lat", "lon"))[:] = noisy
            dataset[name].units = "1"


def main(directory, climate):
    namelist = f90nml.read("input.nml")
    values, defaults = np.array([*namelist["physics"].values()]), namelist["run"]["defaults"]
    fields = compute_terms(directory, climate, values, np.array(defaults)).sum(axis=0)
    write_history("history.nc", fields, np.random.default_rng(namelist["run"]["seed"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
