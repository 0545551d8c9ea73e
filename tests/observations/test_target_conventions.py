"""Targets whose meaning depends on a convention: single points, gap codes, salinity and size."""

from pathlib import Path

import numpy as np
import pytest

from sigmatune import InputError
from support.observations import (
    GLOBAL_MEAN,
    LAT,
    LON,
    add_time_axis,
    build_dataset,
    compute_residuals,
    read_target,
    save_datasets,
)


@pytest.mark.parametrize(
    ("lat", "lon", "cell_methods", "value"),
    [
        ([51.5], 0.0, "", 1),
        ([0.0], 180.0, "", -1),
        (LAT, 180.0, "", -1),
        (LAT, 0.0, "", 0),
        ([0.0], 0.0, "", 0),
        (LAT, 178.75, "time: mean lon: mean", 0),
        ([1e-15], 180.0, "lat, lon: mean", 0),
    ],
)
def test_one_longitude_is_a_site_unless_cdo_or_nco_left_it(lat, lon, cell_methods, value):
    target = build_dataset(value, lat, [lon])
    target["T"].attrs["cell_methods"] = cell_methods
    model = build_dataset(np.cos(np.radians(LON)))
    assert compute_residuals(model, target, mean=GLOBAL_MEAN) == pytest.approx([0], abs=0.01)


@pytest.mark.parametrize("code", [-999, -9999, 1e20])
def test_read_target_refuses_an_undeclared_code_for_a_gap(code):
    files = save_datasets(build_dataset(np.where(LON < 90, code, 200 + LON / 4)))
    with pytest.raises(InputError, match="must be a fill value"):
        read_target(files)


@pytest.mark.parametrize("units", ["1", "ppt", "psu", "1e-3"])
def test_salinity_is_in_parts_per_thousand(units):
    model, target = (build_dataset(35, units=text).rename(T="SALT") for text in ("g/kg", units))
    assert compute_residuals(model, target, variable="SALT", mean=GLOBAL_MEAN) == pytest.approx([0])


def test_read_target_refuses_an_oversize_mesh_before_it_opens_a_second_file():
    mesh = build_dataset(0).stack(cell=["lat", "lon"]).reset_index("cell")
    Path("unreadable.nc").touch()
    with pytest.raises(InputError, match="6,480,000 values, over the limit"):
        read_target([*save_datasets(mesh), "unreadable.nc"], resolution=0.1)


@pytest.mark.parametrize(
    ("cell_methods", "rate"),
    [
        ("time: sum", 2),
        ("time: sum within days time: sum over days", 2),
        ("time: sum within years time: mean over years", 2),
        ("time: sum within days time: mean over days", 62),
        ("time: sum within days time: maximum over days", 62),
    ],
)
def test_total_is_divided_by_the_period_that_cell_methods_sum_over(cell_methods, rate):
    january = add_time_axis(build_dataset(62.0, units="mm"), [0, 31])
    january["T"].attrs["cell_methods"] = cell_methods
    mean = read_target(save_datasets(january), mean=GLOBAL_MEAN, noise=1).mean
    assert (mean.values.item(), mean.units) == (pytest.approx(rate), "mm day-1")
