"""Calendars, time bounds, months and periods."""

import numpy as np
import pytest
import xarray as xr

import sigmatune
from sigmatune import InputError
from support.observations import (
    DAYS_SINCE_2001,
    KELVIN,
    MONTH_EDGES,
    MONTH_NUMBERS,
    add_time_axis,
    build_axes,
    build_dataset,
    observe_value,
    read_target,
    save_datasets,
    write_dataset,
    write_series,
)


def test_observe_splits_a_mean_across_a_month_boundary(control):
    """10-day means of 270, 270, 270 and 301 K from 1 January: January has 1 day of 301, so 271."""
    edges = np.array([0.0, 10, 20, 30, 31, 40] if control else [0.0, 10, 20, 30, 40])
    bounds = np.column_stack([edges[:-1], edges[1:]])
    values = np.where(edges[:-1] < 30, 270.0, 301.0)
    write_series(bounds.mean(1), DAYS_SINCE_2001, values, bounds)
    assert observe_value(months=[1]) == pytest.approx(271)


def test_observe_merges_the_expver_dimension(control):
    """Records of 280 and 282 K under expver 1 and 290 K under expver 5, else missing: mean 284."""
    values = np.array([[280.0, 1e20], [282, 1e20], [1e20, 290]])
    attributes = KELVIN | {"_FillValue": 1e20}
    field = np.broadcast_to(values[..., None, None], (3, 2, 18, 36))
    variables = {
        "expver": ("expver", np.int32([1, 5]), {}),
        "T": ("time expver lat lon", field, attributes),
    }
    if control:
        variables = {"T": ("time lat lon", field.min(1), attributes)}
    time = ("time", [0.0, 1, 2], DAYS_SINCE_2001)
    write_dataset("input.nc", **build_axes(), time=time, **variables)
    assert observe_value() == pytest.approx(284)


def test_observe_decodes_months_since_a_date(control):
    """Values 1 to 12 at 0 to 11 "months since 2001-01-01", standard calendar: February is 2."""
    units = {} if control else {"units": "months since 2001-01-01"}
    time = MONTH_EDGES[:-1] if control else MONTH_NUMBERS - 1
    write_series(time, DAYS_SINCE_2001 | units, MONTH_NUMBERS)
    assert observe_value(months=[2]) == pytest.approx(2)


def test_observe_decodes_an_absolute_time_axis(control):
    """Values 1 to 12 on the 15th of each month in "day as %Y%m%d.%f": JJA is 7."""
    units = {} if control else {"units": "day as %Y%m%d.%f"}
    time = MONTH_EDGES[:-1] + 14.5 if control else 20010015.5 + 100 * MONTH_NUMBERS
    write_series(time, DAYS_SINCE_2001 | units, MONTH_NUMBERS)
    assert observe_value(months="JJA") == pytest.approx(7, abs=0.02)


def test_observe_reads_a_climatology_with_month_numbers(control):
    """A 12-record climatology with time = 1 to 12 and values 1 to 12: JJA is 7."""
    name = "month" if control else "time"
    axis = {name: (name, MONTH_NUMBERS, {"units": "month"})}
    write_dataset("input.nc", **axis, T=(name, MONTH_NUMBERS, KELVIN))
    assert observe_value(months="JJA") == pytest.approx(7, abs=0.02)


def test_observe_reads_bounds_that_end_on_the_last_day_of_the_month(control):
    """Monthly values 1 to 12 with bounds such as 1 to 31 January: the day-weighted mean, 6.526."""
    bounds = np.column_stack([MONTH_EDGES[:-1], MONTH_EDGES[1:] - (not control)])
    write_series(bounds.mean(1), DAYS_SINCE_2001, MONTH_NUMBERS, bounds)
    assert observe_value() == pytest.approx(6.526, abs=0.005)


def test_observe_selects_months_of_a_360_day_calendar():
    attributes = {"units": "days since 2001-01-01", "calendar": "360_day"}
    write_series(30 * MONTH_NUMBERS - 15, attributes, MONTH_NUMBERS)
    assert observe_value(months="DJF") == pytest.approx(5)


def test_observe_reads_climatology_bounds_that_span_many_years():
    bounds = np.column_stack([MONTH_EDGES[:-1], MONTH_EDGES[1:] + 29 * 365])
    time_attributes = {
        "units": "days since 1981-01-01",
        "calendar": "noleap",
        "climatology": "clim",
    }
    write_dataset(
        "input.nc",
        time=("time", MONTH_EDGES[:-1] + 15, time_attributes),
        clim=("time bnds", bounds, {}),
        T=("time", MONTH_NUMBERS, KELVIN),
    )
    assert observe_value(months="JJA") == pytest.approx(np.average([6, 7, 8], weights=[30, 31, 31]))


@pytest.mark.parametrize("has_bounds", [True, False])
def test_observe_selects_whole_seasons_of_a_seasonal_series(has_bounds):
    edges = np.array([-31.0, 59, 151, 243, 334])
    bounds = np.column_stack([edges[:-1], edges[1:]])
    write_series(bounds.mean(1), DAYS_SINCE_2001, [1.0, 2, 3, 4], bounds if has_bounds else None)
    assert observe_value(months="JJA") == pytest.approx(3)
    with pytest.raises(InputError, match="include other months"):
        observe_value(months=[7])


def test_observe_averages_a_series_of_summers():
    bounds = np.array([[151.0, 243], [516, 608], [881, 973]])
    write_series(bounds.mean(1), DAYS_SINCE_2001, [1.0, 2, 6], bounds)
    assert observe_value() == pytest.approx(3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([slice(0, 3), slice(4, 12)], "no record between 2001-04-01 and 2001-05-01"),
        ([slice(0, 4), slice(3, 12)], "two records for 2001-04-01"),
    ],
)
def test_observe_names_a_missing_or_repeated_month(parts, message):
    year = add_time_axis(build_dataset(280.0), MONTH_EDGES)
    with pytest.raises(InputError, match=message):
        sigmatune.observe(save_datasets(*(year.isel(time=part) for part in parts)), "T")


def test_observe_refuses_a_season_of_which_a_month_is_absent():
    (path,) = save_datasets(add_time_axis(build_dataset(280.0), MONTH_EDGES[:8]))
    with pytest.raises(InputError, match="no record in month 8"):
        observe_value(path, months="JJA")


def build_reanalysis():
    """Return the months of 1999 to 2010, stamped on the first, whose value is their year."""
    months = np.arange("1999-01", "2011-01", dtype="datetime64[M]").astype("datetime64[s]")
    return xr.Dataset(
        {"T": ("time", np.repeat(np.arange(1999.0, 2011), 12), KELVIN)}, {"time": months}
    )


@pytest.mark.parametrize("day_offset", [0, 14])
def test_read_target_returns_the_whole_years_of_its_period(day_offset):
    data = build_reanalysis()
    paths = save_datasets(data.assign_coords(time=data.time + np.timedelta64(day_offset, "D")))
    target = read_target(paths, {"period": [2003, "2005-06"]})
    assert target.years.tolist() == [[pytest.approx(2003)], [pytest.approx(2004)]]
    weights = [181 / 3 + 184 / 2, 182 / 3 + 184 / 2, 181 / 3]  # January to June occur three times.
    expected = np.average([2003, 2004, 2005], weights=weights)
    assert target.mean.values == pytest.approx(expected, abs=1e-9)
    with pytest.raises(InputError, match="1999-01 to 2010-12"):
        read_target(paths, {"period": [2001, 2020]})
