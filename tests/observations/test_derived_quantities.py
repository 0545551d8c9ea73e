"""Expressions of variables, and `observe.function`."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sigmatune
from sigmatune import InputError
from sigmatune.observations.expressions import parse_expression
from sigmatune.observations.units import convert_values
from support.observations import (
    GLOBAL_MEAN,
    LAT,
    LON,
    MONTH_EDGES,
    MONTH_NUMBERS,
    add_time_axis,
    build_axes,
    build_dataset,
    compute_residuals,
    estimate_offset,
    reduce_run,
    save_datasets,
    write_dataset,
    write_field,
)

FUNCTION_SOURCE = """
def compute_range(dataset):
    return (dataset["T"].max("time") - dataset["T"].min("time")).assign_attrs(units="K")


def double(dataset):
    return 2 * dataset["T"]


def fail(dataset):
    return dataset["absent"]
"""


def write_fluxes():
    """Write two cells of equal area."""
    fields = {"up": ([10.0, 90], "W m-2"), "down": ([100.0, 300], "W/m2"), "T": ([7.0, 17], "degC")}
    fields |= {"skin": ([281.15, 291.15], "K"), "u": ([3.0, 3], "m/s"), "v": ([4.0, 4], "m s-1")}
    variables = {
        name: ("lat lon", [row], {"units": units}) for name, (row, units) in fields.items()
    }
    write_dataset("input.nc", **build_axes([0.0], [0.0, 180]), **variables)


@pytest.mark.parametrize(
    ("expression", "expected", "units"),
    [
        ("down - up", 150, "W m-2"),
        ("skin - T", 1, "K"),
        ("up / down", 0.2, "1"),
        ("mean(up) / mean(down)", 0.25, "1"),
        ("1 - mean(up) / mean(down)", 0.75, "1"),
        ("mean(up * up) - mean(up) ** 2", 1600, "W2 m-4"),
        ("sqrt(u**2 + v**2)", 5, "m s-1"),
        ("-(up + down) / 2 * 3", -375, "W m-2"),
        ("up / 2.5e6 [J kg-1]", 2e-5 * 86400, "mm/day"),
        ("max(T, 10 [degC])", 286.65, "K"),
        ("`up` + 1 [kW m-2]", 1050, "W m-2"),
        ("abs(-2**2 * u)", 12, "m s-1"),
    ],
)
def test_observe_evaluates_an_expression_with_its_units(expression, expected, units):
    write_fluxes()
    result = sigmatune.observe(["input.nc"], expression, mean=GLOBAL_MEAN)
    assert convert_values(result.item(), result.units, units) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("__import__('os').getcwd()", "not a valid expression"),
        ("exec(up)", "the functions are"),
        ("up -", "is missing"),
        ("max(*up, down)", "misplaced"),
        ("(" * 500 + "up" + ")" * 500, "limit of 200 tokens"),
        ("mean(up) / down", "every variable must be inside"),
        ("mean(mean(up))", "inside another"),
        ("2 * 3", "no variable"),
        ("up ** down", "exponent must be a number"),
        ("up + T", "cannot be converted"),
        ("up + dwon", "Did you mean 'down'"),
    ],
    ids=lambda text: text[:30],
)
def test_observe_refuses_an_invalid_expression_with_its_cause(expression, message):
    write_fluxes()
    with pytest.raises(InputError, match=message):
        sigmatune.observe(["input.nc"], expression)


@given(st.lists(st.sampled_from([*"+-*/(),`[] ", "**", "T", "2", "1e999", "mean", "max", "[K]"])))
def test_parse_expression_raises_only_input_errors(tokens):
    try:
        expression = parse_expression("".join(tokens))
    except InputError:
        return
    assert expression.variable_names


def test_alignment_applies_a_ratio_of_means_over_the_common_points():
    model = build_dataset(LON, units="W m-2").assign(
        down=build_dataset(400 - LON, units="W m-2")["T"]
    )
    residuals = compute_residuals(
        model, model.isel(lon=slice(9)), variable="mean(T) / mean(down)", mean=["lon"]
    )
    assert residuals == pytest.approx([0] * len(LAT))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("compute_range", 5),
        ("double", 2 * np.average(range(7, 13), weights=np.diff(MONTH_EDGES[6:]))),
    ],
)
def test_reduce_calls_a_function_on_the_records_after_the_spin_up(name, expected):
    Path("derived.py").write_text(FUNCTION_SOURCE)
    year = add_time_axis(build_dataset(0.0), MONTH_EDGES, MONTH_NUMBERS)
    paths = save_datasets(year.isel(time=slice(8)), year.isel(time=slice(8, 12)))
    series = reduce_run(
        paths, 365, 181, variable="", function=f"derived.py:{name}", mean=GLOBAL_MEAN
    )
    assert series.values == pytest.approx([expected])


def test_calibration_applies_a_function_to_the_model_and_the_target():
    Path("derived.py").write_text(FUNCTION_SOURCE)
    write_field("base.nc", 280.0)
    write_field("target.nc", 281.0)
    keys = 'function = "derived.py:double"\nmean = ["lon"]'
    assert estimate_offset(keys, noise=0.5) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "message"), [("fail", "raised KeyError"), ("other", "no function 'other'")]
)
def test_reduce_names_the_error_of_a_function(name, message):
    Path("derived.py").write_text(FUNCTION_SOURCE)
    write_field("input.nc", 280.0)
    with pytest.raises(InputError, match=f"derived.py.*{message}"):
        reduce_run(["input.nc"], function=f"derived.py:{name}")
