"""Units, their equivalences, and stated noise."""

import json
from pathlib import Path

import numpy as np
import pytest

from sigmatune import InputError
from sigmatune.model import ObservationSpec, Series
from sigmatune.observations.noise import compute_stated_sd
from sigmatune.observations.targets import read_target_mean
from sigmatune.observations.units import get_conversion
from support.commands import run_sigmatune
from support.observations import (
    DAY,
    GLOBAL_MEAN,
    LAT,
    MONTH_EDGES,
    add_offset,
    add_time_axis,
    build_dataset,
    check_refusal,
    compute_residuals,
    estimate_offset,
    write_field,
)


def test_calibration_never_converts_one_side_of_a_value_without_a_unit(control):
    """A model table of 9 * offset with no unit against 7 degC: offset 0.778, or a refusal."""
    heading = "T (degC)" if control else "T"

    def write_table(offset):
        rows = [f"{lat},{9 * offset}" for lat in (-60, 0, 60)]
        Path("output.csv").write_text("\n".join([f"lat,{heading}", *rows]))
        return Path("output.csv")

    Path("target.csv").write_text("lat,T (degC)\n-60,7\n0,7\n60,7\n")
    with check_refusal("unit", control=control):
        offset = estimate_offset('mean = ["lon"]', 'file = "target.csv"', write_output=write_table)
        assert offset == pytest.approx(7 / 9, abs=0.01)


def test_calibration_lets_target_units_override_the_file(control):
    """A target of 281 labelled degC, with target.units = "K", against 280 K: offset 1."""
    write_field("base.nc", 280.0)
    write_field("target.nc", 281.0, {} if control else {"units": "degC"})
    offset = estimate_offset('mean = ["lon"]', 'file = "target.nc", units = "K"')
    assert offset == pytest.approx(1, abs=0.05)


def test_calibration_equates_precipitation_flux_and_rate(control):
    """A model with 2 mm/day in kg m-2 s-1 against a target of 3 mm/day: offset 1 mm/day."""
    write_field("base.nc", 2 / 86400, {"units": "mm s-1" if control else "kg m-2 s-1"})
    write_field("target.nc", 3.0, {"units": "mm/day"})
    offset = estimate_offset(
        'mean = ["lon"]', noise="0.1 mm/day", write_output=lambda offset: add_offset(offset / 86400)
    )
    assert offset == pytest.approx(1, abs=0.02)


def test_calibration_equates_geopotential_and_height(control):
    """A model height of 5500 m against a geopotential of 5510 * 9.80665 m2 s-2: offset 10 m."""
    write_field("base.nc", 5500.0, {"units": "m", "standard_name": "geopotential_height"})
    geopotential = 5510 * 9.80665, {"units": "m**2 s**-2", "standard_name": "geopotential"}
    write_field("target.nc", *((5510.0, {"units": "m"}) if control else geopotential))
    assert estimate_offset('mean = ["lon"]', noise="1 m") == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize(("units", "equivalent"), [("psu", "0.001"), ("unitless", "1")])
def test_calibration_accepts_unit_spellings(control, units, equivalent):
    """A model value of 34 in `equivalent` against a target of 35 in `units`: offset 1."""
    write_field("base.nc", 34.0, {"units": equivalent})
    write_field("target.nc", 35.0, {"units": equivalent if control else units})
    assert estimate_offset('mean = ["lon"]', noise=0.5) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("daily_total", "attributes", "target"),
    [
        (0.003, {"units": "m", "cell_methods": "time: sum"}, {}),
        (3, {"units": "kg m-2", "cell_methods": "time: sum"}, {}),
        (3, {"units": "mm/month"}, {}),
        (3, {"units": "m"}, {"units": "mm/month"}),
    ],
)
def test_alignment_divides_accumulations_by_their_periods(daily_total, attributes, target):
    totals = add_time_axis(build_dataset(0.0), MONTH_EDGES, daily_total * np.diff(MONTH_EDGES))
    totals["T"].attrs = attributes
    model = add_time_axis(build_dataset(3e-3 / DAY, units="m/s"), MONTH_EDGES)
    residuals = compute_residuals(model, totals, target, 365, 0, mean=GLOBAL_MEAN, by="month")
    assert residuals == pytest.approx([0] * 12, abs=1e-9)


def test_alignment_refuses_a_depth_against_a_rate_without_a_period():
    with pytest.raises(InputError, match='"m/day"'):
        compute_residuals(build_dataset(1.0, units="m/s"), build_dataset(1.0, units="m"))


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ((35, "1"), (35, "PSU")),
        ((0.035, "kg/kg"), (35, "psu")),
        ((1, "Pa/s"), (864, "mb/day")),
        ((0.5, "fraction"), (50, "percent")),
    ],
)
def test_alignment_equates_units_that_modellers_equate(model, target):
    datasets = (build_dataset(value, units=units) for value, units in (model, target))
    assert compute_residuals(*datasets, mean=GLOBAL_MEAN) == pytest.approx([0], abs=1e-9)


def test_observe_command_prints_the_unit():
    write_field("input.nc", 7.0, {"units": "degC"})
    arguments = "observe", "input.nc", "--variable", "T", "--set", 'mean=["lat", "lon"]', "--json"
    assert json.loads(run_sigmatune(*arguments)) == {"values": pytest.approx(280.15), "units": "K"}


@pytest.mark.parametrize(
    ("noise", "units", "expected"),
    [
        (2, "K", [2, 2]),
        ("1.8 degF", "K", [1, 1]),
        ("10%", "mm/day", [1, 4]),
        ("10%", "%", [10, 10]),
        ("10% of target", "%", [1, 4]),
        ([1, "500 mK"], "K", [1, 0.5]),
    ],
)
def test_compute_stated_sd_returns_one_value_for_each_target_value(noise, units, expected):
    target = Series(np.array([[10.0, -40]]), {"lat": [0.0, 10]}, units)
    spec = ObservationSpec(variable="T", noise=noise)
    assert compute_stated_sd(spec, "noise", target) == pytest.approx(expected)


def test_calibration_weights_values_by_a_noise_field():
    lat = np.array([-45.0, 45])
    build_dataset(280.0, lat).to_netcdf("base.nc")
    errors = build_dataset(np.where(LAT < 0, 100, 1e6)[:, None], units="mK")["T"]
    build_dataset(np.where(LAT < 0, 281, 285)[:, None]).assign(error=errors).to_netcdf("target.nc")
    assert estimate_offset('mean = ["lon"]', noise={"variable": "error"}) == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize("value", ['"7.85 degC"', "281", '281000, units = "mK"'])
def test_calibration_fits_a_target_value(value):
    write_field("base.nc", 280.0)
    assert estimate_offset(f"mean = {GLOBAL_MEAN}", f"value = {value}") == pytest.approx(
        1, abs=0.05
    )


def test_target_value_follows_the_order_of_the_pressure_levels():
    spec = ObservationSpec.parse(
        {"variable": "T", "pressure": [850, 500], "target": {"value": [280, 250]}}
    )
    target = read_target_mean(spec, {}).mean
    assert (target.coords, target.values.tolist()) == ({"lev": [500, 850]}, [[250, 280]])


@pytest.mark.parametrize(
    ("source", "target", "factor"),
    [
        ("gC/m^2/s", "kg m-2 s-1", 1e-3),
        ("gC/m^2/s", "g C m-2 d-1", 86400),
        ("mm H2O/s", "kg m-2 s-1", 1),
        ("s^{-1}", "day-1", 86400),
        ("deg C", "K", 1),
    ],
)
def test_conversion_reads_the_spellings_of_land_models_and_mpas(source, target, factor):
    assert get_conversion(source, target)[0] == pytest.approx(factor)
