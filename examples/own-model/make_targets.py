"""Write synthetic targets to obs/, laid out as ERA5's and CERES EBAF's monthly files are.

They come from the toy model with diffusivity 0.6 and albedo 0.3.
"""

from pathlib import Path

import numpy as np
import xarray as xr
from model import simulate_climate

output_directory = Path(__file__).parent / "obs"
output_directory.mkdir(exist_ok=True)
months = np.arange("2001-01", "2021-01", dtype="datetime64[M]").astype("datetime64[s]")

# North to south, a file a year, stamped at the start of each month.
lat, lon = np.linspace(90, -90, 73), np.arange(0, 360, 10.0)
temperature = simulate_climate(0.6, 0.3, 20, 2001, lat, lon)[0].astype("f4")
era5 = xr.Dataset(
    {"t2m": (("valid_time", "latitude", "longitude"), temperature, {"units": "K"})},
    {"valid_time": months, "latitude": lat, "longitude": lon},
)
for year, part in era5.groupby("valid_time.year"):
    encoding = {"valid_time": {"units": "seconds since 1970-01-01"}}
    part.to_netcdf(output_directory / f"era5_{year}.nc", encoding=encoding)

# Cell centres, one file, stamped in mid-month, with a gap.
lat, lon = np.arange(-88.5, 90, 3), np.arange(5, 360, 10.0)
_, sunlight, emission = simulate_climate(0.6, 0.3, 20, 2001, lat, lon)
net = (sunlight - emission).astype("f4")
net[:, -3:, :9] = np.nan
xr.Dataset(
    {"toa_net_all_mon": (("time", "lat", "lon"), net, {"units": "W m-2"})},
    {"time": months + np.timedelta64(14, "D"), "lat": lat, "lon": lon},
).to_netcdf(output_directory / "ceres.nc", encoding={"toa_net_all_mon": {"_FillValue": -999.0}})
