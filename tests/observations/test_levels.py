"""Hybrid, sigma, pressure and depth levels."""

import numpy as np
import pytest

from sigmatune import InputError
from support.observations import (
    HYBRID,
    KELVIN,
    build_axes,
    build_cam_levels,
    check_refusal,
    compute_temperature,
    observe_value,
    write_columns,
    write_dataset,
)

A_MIDPOINTS = np.array([10000.0, 15000, 8000, 2000, 0])
B_MIDPOINTS = np.array([0.0, 0.2, 0.55, 0.8, 0.99])


def compute_hybrid_temperature(surface_pressure):
    return compute_temperature(A_MIDPOINTS[:, None] + B_MIDPOINTS[:, None] * surface_pressure)


def test_observe_reads_hyam_in_pascals(control):
    """Hybrid levels whose hyam has units = "Pa", with no P0: 250 K at 500 hPa."""
    surface_pressure = np.array([1e5, 9e4])
    levels = build_cam_levels(A_MIDPOINTS, B_MIDPOINTS, surface_pressure)
    if not control:
        levels["hyam"] = ("lev", A_MIDPOINTS, {"units": "Pa"})
        del levels["P0"]
    write_columns(compute_hybrid_temperature(surface_pressure), **levels)
    assert observe_value(pressure=[500]) == pytest.approx(250, abs=0.01)


def test_observe_refuses_pressure_on_hybrid_levels_without_coefficients(control):
    """A hybrid axis in nominal hPa, no hyam or hybm, PS 700 hPa: 250 K at 500 hPa, or a refusal."""
    surface_pressure = np.array([7e4, 7e4])
    levels = build_cam_levels(0 * B_MIDPOINTS[1:], B_MIDPOINTS[1:], surface_pressure)
    if not control:
        del levels["hyam"], levels["hybm"]
    write_columns(compute_temperature(B_MIDPOINTS[1:, None] * surface_pressure), **levels)
    with check_refusal("hyam|hybrid|coefficient|formula_terms|pressure", control=control):
        assert observe_value(pressure=[500]) == pytest.approx(250, abs=0.01)


def test_observe_refuses_a_mass_mean_without_surface_pressure(control):
    """vertical = "mass" on hybrid levels in a file without PS: a refusal that names PS."""
    levels = build_cam_levels(np.array([1e4, 1e4]), np.array([0, 0.5]), [8e4, 8e4])
    levels |= {"hyai": ("ilev", [0, 0.2, 0], {}), "hybi": ("ilev", [0.0, 0, 1], {})}
    if not control:
        del levels["PS"]
    write_columns(np.array([[220.0, 220], [260, 260]]), **levels)
    with check_refusal(r"\bPS\b|surface pressure", control=control, required=True):
        value = observe_value(mean=["lat", "lon", "lev"], vertical="mass")
    assert not control or value == pytest.approx(250)


def test_observe_masks_pressure_levels_below_ground(control):
    """850 hPa in two columns with PS of 1000 and 600 hPa: the value of the first column alone."""
    surface_pressure = np.array([1e5, 9.5e4 if control else 6e4])
    levels = build_cam_levels(A_MIDPOINTS, B_MIDPOINTS, surface_pressure)
    write_columns(compute_hybrid_temperature(surface_pressure), **levels)
    assert observe_value(pressure=[850]) == pytest.approx(compute_temperature(8.5e4), abs=0.01)


def test_observe_weights_depth_levels_by_their_bounds(control):
    """290, 285 and 275 K in layers 10, 40 and 450 m thick: the thickness-weighted mean, 276.1."""
    edges = np.array([0.0, 100, 200, 300] if control else [0.0, 10, 50, 500])
    values = np.array([290.0, 285, 275])
    attributes = {"units": "m", "standard_name": "depth", "positive": "down", "bounds": "lev_bnds"}
    write_columns(
        np.column_stack([values, values]),
        lev=("lev", (edges[:-1] + edges[1:]) / 2, attributes),
        lev_bnds=("lev bnds", np.column_stack([edges[:-1], edges[1:]]), {}),
    )
    expected = np.average(values, weights=np.diff(edges))
    assert observe_value(mean=["lat", "lon", "lev"], vertical="mass") == pytest.approx(expected)


def test_observe_reads_a_second_pressure_axis(control):
    """T on `lev2` in millibars, in a file that also has `lev`: 250 K at 500 hPa."""
    pressure = np.array([1000.0, 700, 300])
    own_axis, other_axis = ("lev", "lev2") if control else ("lev2", "lev")
    axes = {
        own_axis: (own_axis, pressure, {"units": "millibars"}),
        other_axis: (other_axis, [1000.0, 500, 100, 10], {"units": "millibars"}),
    }
    values = np.broadcast_to(compute_temperature(100 * pressure)[:, None, None], (3, 18, 36))
    write_dataset("input.nc", **build_axes(), **axes, T=(f"{own_axis} lat lon", values, KELVIN))
    assert observe_value(pressure=[500]) == pytest.approx(250, abs=0.01)


def test_observe_reads_formula_terms_with_ap_and_b(control):
    """CMIP hybrid levels with formula_terms = "ap: ap b: b ps: ps": 250 K at 500 hPa."""
    surface_pressure = np.array([1e5, 8e4])
    attributes = HYBRID | {"units": "1", "formula_terms": "ap: ap b: b ps: ps"}
    levels = {
        "lev": ("lev", A_MIDPOINTS / 1e5 + B_MIDPOINTS, attributes),
        "ap": ("lev", A_MIDPOINTS, {"units": "Pa"}),
        "b": ("lev", B_MIDPOINTS, {}),
        "ps": ("lat lon", [surface_pressure], {"units": "Pa"}),
    }
    if control:
        levels = build_cam_levels(A_MIDPOINTS, B_MIDPOINTS, surface_pressure)
    write_columns(compute_hybrid_temperature(surface_pressure), **levels)
    assert observe_value(pressure=[500]) == pytest.approx(250, abs=0.01)


SURFACE_PRESSURE = np.array([1e5, 8e4])
A_INTERFACES, B_INTERFACES = np.array([0.0, 2e4, 1e4, 0]), np.array([0.0, 0.1, 0.6, 1])
A_LAYERS, B_LAYERS = ((x[1:] + x[:-1]) / 2 for x in (A_INTERFACES, B_INTERFACES))


def pair_edges(edges):
    return np.column_stack([edges[:-1], edges[1:]])


HYBRID_FORMS = {
    "CAM": build_cam_levels(A_LAYERS, B_LAYERS, SURFACE_PRESSURE)
    | {"hyai": ("ilev", A_INTERFACES / 1e5, {}), "hybi": ("ilev", B_INTERFACES, {})},
    "ECHAM": {
        "lev": (
            "lev",
            [1.0, 2, 3],
            {"units": "level", "formula_terms": "ap: hyam b: hybm ps: aps"},
        ),
        "hyam": ("nhym", A_LAYERS, {"units": "Pa"}),
        "hybm": ("nhym", B_LAYERS, {}),
        "hyai": ("nhyi", A_INTERFACES, {"units": "Pa"}),
        "hybi": ("nhyi", B_INTERFACES, {}),
        "aps": ("lat lon", [SURFACE_PRESSURE], {"units": "Pa"}),
    },
    "CMIP, terms on the bounds": {
        "lev": ("lev", A_LAYERS / 1e5 + B_LAYERS, HYBRID | {"bounds": "lev_bnds"}),
        "lev_bnds": (
            "lev bnds",
            pair_edges(A_INTERFACES / 1e5 + B_INTERFACES),
            {"formula_terms": "p0: p0 a: a_bnds b: b_bnds ps: psurf"},
        ),
        "a_bnds": ("lev bnds", pair_edges(A_INTERFACES / 1e5), {}),
        "b_bnds": ("lev bnds", pair_edges(B_INTERFACES), {}),
        "p0": ("", 1000.0, {"units": "hPa"}),
        "psurf": ("lat lon", [SURFACE_PRESSURE / 100], {"units": "hPa"}),
    },
}


@pytest.mark.parametrize("form", HYBRID_FORMS)
def test_observe_interpolates_and_weights_every_form_of_hybrid_levels(form):
    values = compute_temperature(A_LAYERS[:, None] + B_LAYERS[:, None] * SURFACE_PRESSURE)
    masses = np.diff(A_INTERFACES)[:, None] + np.diff(B_INTERFACES)[:, None] * SURFACE_PRESSURE
    write_columns(values, **HYBRID_FORMS[form])
    assert observe_value(pressure=[500]) == pytest.approx(250)
    mass_mean = observe_value(mean=["lat", "lon", "lev"], vertical="mass")
    assert mass_mean == pytest.approx(np.average(values, weights=masses))


@pytest.mark.parametrize("surface_pressure", [None, "900 hPa", "exp(lnsp)"])
def test_observe_interpolates_sigma_levels_with_any_surface_pressure(surface_pressure):
    sigma = np.array([0.95, 0.7, 0.4, 0.1])
    variables = {"lev": ("lev", sigma, {"long_name": "atmosphere_sigma_coordinate"})}
    variables["lnsp"] = "lat lon", np.log([[9e4, 9e4]]), {}
    if not surface_pressure:
        variables["ps"] = "lat lon", [[9e4, 9e4]], {"units": "Pa"}
    write_columns(compute_temperature(sigma[:, None] * [9e4, 9e4]), **variables)
    assert observe_value(pressure=[500], surface_pressure=surface_pressure) == pytest.approx(250)


@pytest.mark.parametrize("pressure", [10, 999])
def test_observe_does_not_extrapolate_beyond_the_outer_levels(pressure):
    write_columns(np.full((3, 2), 250.0), **HYBRID_FORMS["CAM"])
    with pytest.raises(InputError, match="no data"):
        observe_value(pressure=[pressure])


def test_observe_masks_pressure_level_data_below_ground():
    write_columns(
        np.array([[280.0, 300], [250, 250]]),
        lev=("lev", [850.0, 500], {"units": "hPa"}),
        PS=("lat lon", [[1000.0, 700]], {"units": "millibars"}),
    )
    assert observe_value(pressure=[850]) == pytest.approx(280)


@pytest.mark.parametrize(("scale", "units"), [(1, "m"), (100, "centimeters"), (-1, "m")])
def test_observe_clips_layers_to_a_depth_range_above_the_sea_floor(scale, units):
    edges = scale * np.array([0.0, 10, 50, 500])
    write_columns(
        np.array([[290.0, 290], [285, 285], [275, np.nan]]),
        lev=("lev", pair_edges(edges).mean(1), {"units": units, "bounds": "lev_bnds"}),
        lev_bnds=("lev bnds", pair_edges(edges), {}),
    )
    expected = np.average([290, 285, 275], weights=[2 * 5, 2 * 40, 50])
    assert observe_value(mean=["lat", "lon", "depth"], depth=[5, 100]) == pytest.approx(expected)
