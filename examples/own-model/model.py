"""A mock of a user's program: it reads input.nml and writes monthly means to history.nc."""

import f90nml
import numpy as np
import xarray as xr

MONTHS = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]


def simulate_climate(diffusivity, albedo, years, seed, lat, lon):
    """Return monthly TS, FSNT and FLNT (time, lat, lon) of a noisy diffusive energy balance."""
    rng, x = np.random.default_rng(seed), np.sin(np.radians(lat))[:, None] + 0 * lon
    modes = np.array([np.polynomial.Legendre.basis(n)(x) for n in range(6)])
    sunlight = 340 * (1 - albedo) * np.array([1, 0, -0.48, 0, 0, 0])
    forcing = sunlight - [210, 0, 0, 0, 0, 0] + rng.normal(0, 2, (12 * years, 6))
    celsius = np.tensordot(forcing / (2 + diffusivity * np.arange(6) * np.arange(1, 7)), modes, 1)
    return 273.15 + celsius, np.tensordot(sunlight, modes, 1) + 0 * celsius, 210 + 2 * celsius


if __name__ == "__main__":
    settings = f90nml.read("input.nml")
    lat, lon = np.linspace(-88, 88, 45), np.arange(0, 360, 30.0)
    fields = simulate_climate(**settings["physics_nml"], **settings["run_nml"], lat=lat, lon=lon)
    edges = np.cumsum([0, *MONTHS * settings["run_nml"]["years"]]).astype(float)
    time = {"units": "days since 0001-01-01", "calendar": "noleap", "bounds": "time_bnds"}
    history = xr.Dataset(coords={"time": ("time", edges[1:], time), "lat": lat, "lon": lon})
    history["time_bnds"] = ("time", "nbnd"), np.column_stack([edges[:-1], edges[1:]])
    for name, units, values in zip(
        ["TS", "FSNT", "FLNT"], ["K", "W/m2", "W/m2"], fields, strict=True
    ):
        history[name] = ("time", "lat", "lon"), values, {"units": units}
    history.to_netcdf("history.nc")
