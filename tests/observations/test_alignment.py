"""Model and target are compared over the same points, levels and months."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from sigmatune import InputError
from support.observations import (
    GLOBAL_MEAN,
    KELVIN,
    LAT,
    LON,
    MONTH_EDGES,
    MONTH_NUMBERS,
    add_time_axis,
    build_axes,
    build_cam_levels,
    build_dataset,
    calibrate_offset,
    check_refusal,
    compare_files,
    compute_residuals,
    compute_temperature,
    estimate_offset,
    save_datasets,
    write_columns,
    write_dataset,
    write_field,
)


def test_calibration_compares_only_the_longitudes_of_a_regional_target(control):
    """A perfect global model against a target on 0-90E with mean = ["lon"]: offset 0."""
    field = np.where((LON < 120) | (LON > 330), 292.0, 278.0)
    covered = np.less(LON, 360 if control else 90)
    write_field("base.nc", field)
    write_field("target.nc", field[covered], lon=LON[covered])
    assert estimate_offset('mean = ["lon"]') == pytest.approx(0, abs=0.05)


def test_calibration_omits_target_points_that_the_model_masks(control):
    """A perfect model masked below ground at 850 hPa against an unmasked target: offset 0."""
    below_ground = LON < 90
    field = np.broadcast_to(np.where(below_ground, 300.0, 280.0), (1, 18, 36))
    masked = np.where(below_ground, 1e20, field)
    axes = build_axes() | {"plev": ("plev", [850.0], {"units": "hPa"})}
    for path, values in (("base.nc", masked), ("target.nc", masked if control else field)):
        write_dataset(path, **axes, T=("plev lat lon", values, KELVIN | {"_FillValue": 1e20}))
    assert estimate_offset('mean = ["lon"]\npressure = [850]') == pytest.approx(0, abs=0.05)


def test_calibration_does_not_extrapolate_a_regional_model(control):
    """A perfect model on 30S-30N against a global target: offset 0, or a refusal."""
    field = 300 - np.abs(LAT[:, None]) / 2
    covered = np.abs(LAT) < (90 if control else 30)
    write_field("base.nc", field[covered], lat=LAT[covered])
    write_field("target.nc", field)
    with check_refusal(r"\blat|cover", control=control):
        assert estimate_offset('mean = ["lon"]') == pytest.approx(0, abs=0.05)


def test_calibration_sd_does_not_shrink_with_a_fine_target(control):
    """A 721-latitude target against 3 model latitudes, noise 0.5 K: sd near 0.5 / sqrt(3)."""
    write_field("base.nc", 280.0, lat=[-60.0, 0, 60])
    write_field("target.nc", 281.0, lat=np.linspace(-90, 90, 3 if control else 721))
    sd = calibrate_offset('mean = ["lon"]')["sd"].item()
    assert 0.5 < sd / (0.5 / np.sqrt(3)) < 2


def test_calibration_weights_bands_by_area(control):
    """A target 10 K warmer only poleward of 80 degrees: offset 10 * (1 - sin 80) = 0.152."""
    write_field("base.nc", 280.0)
    write_field("target.nc", np.where(np.abs(LAT[:, None]) > 80, 290.0, 280.0))
    keys = f"mean = {GLOBAL_MEAN if control else ['lon']}"
    assert estimate_offset(keys) == pytest.approx(0.152, abs=0.05)


def compute_pattern(lat=LAT, lon=LON):
    return 280 + 20 * np.cos(np.radians(lat))[:, None] + 5 * np.sin(np.radians(lon))


def test_alignment_takes_the_coarser_axis_of_each_side_and_reports_the_area():
    model = build_dataset(280.0, np.arange(-75.0, 90, 30), LON)
    target = build_dataset(280.0, LAT[9:], np.arange(45.0, 360, 90))
    _, aligned = compare_files(save_datasets(model), save_datasets(target))
    assert aligned.coords == {"lat": model.lat.values.tolist(), "lon": [45, 135, 225, 315]}
    assert (aligned.size, aligned.area_fraction) == (12, pytest.approx(0.5))


@pytest.mark.parametrize("mesh_side", ["model", "target", "both"])
def test_alignment_matches_masks_between_meshes_and_rectilinear_grids(mesh_side):
    sides = {
        "model": build_dataset(np.where(LON < 90, np.nan, compute_pattern() + 1)),
        "target": build_dataset(np.where(LAT[:, None] > 40, np.nan, compute_pattern())),
    }
    for name in sides if mesh_side == "both" else [mesh_side]:
        cells = sides[name].stack(cell=("lat", "lon")).reset_index("cell")
        sides[name] = cells.isel(
            cell=np.random.default_rng(len(name)).permutation(cells.sizes["cell"])
        )
    assert compute_residuals(*sides.values(), mean=["lon"]) == pytest.approx([1] * 13)


def test_alignment_applies_the_land_mask_of_the_model_to_the_target():
    model = build_dataset(compute_pattern()).assign(
        LANDFRAC=build_dataset(LON < 90, units="1")["T"]
    )
    residuals = compute_residuals(
        model, build_dataset(compute_pattern()), mean=GLOBAL_MEAN, surface="land"
    )
    assert residuals == pytest.approx([0], abs=1e-9)


def test_alignment_interpolates_the_model_to_a_single_latitude():
    Path("target.csv").write_text("lat,T (K)\n42,42\n")
    run, _ = compare_files(save_datasets(build_dataset(LAT[:, None])), ["target.csv"], mean=["lon"])
    assert run.values == pytest.approx(42, abs=0.25)


def write_sigma_model(path, surface_pressure):
    """Write a model whose temperature depends on pressure and longitude alone."""
    sigma = np.array([0.1, 0.5, 0.9, 0.99])
    levels = build_cam_levels(0 * sigma, sigma, surface_pressure)
    anomalies = np.arange(len(surface_pressure))
    write_columns(compute_temperature(sigma[:, None] * surface_pressure) + anomalies, **levels)
    return Path("input.nc").rename(path)


def write_pressure_target(column_count):
    pressure = np.array([1000.0, 850, 500, 10])
    values = compute_temperature(100 * pressure)[:, None] + np.arange(column_count)
    write_columns(values, lev=("lev", pressure, {"units": "hPa"}))
    return Path("input.nc").rename("target.nc")


@pytest.mark.parametrize("mean", [["lon"], []])
def test_alignment_keeps_residuals_exact_when_the_ground_masks_other_points(mean):
    surface_pressure, targets = np.full(20, 9.5e4), [write_pressure_target(20)]
    surface_pressure[:3] = 7e4
    _, aligned = compare_files(
        [write_sigma_model("first.nc", surface_pressure)], targets, mean=mean
    )
    assert np.array(aligned.coords["lev"])[aligned.valid_mask.reshape(4, -1).any(1)].tolist() == [
        500,
        850,
    ]
    surface_pressure[3] = 7e4
    run, _ = compare_files([write_sigma_model("second.nc", surface_pressure)], targets, mean=mean)
    assert (run.match_template(aligned) - aligned.values)[0][aligned.valid_mask] == pytest.approx(
        0, abs=1e-9
    )


def test_alignment_averages_different_depth_layers_over_their_overlap():
    def build_ocean(edges, values):
        bounds = np.column_stack([edges[:-1], edges[1:]]).astype(float)
        depth = ("depth", bounds.mean(1), {"units": "m"})
        variables = {"T": ("depth", values, KELVIN), "depth_bnds": (("depth", "bnds"), bounds)}
        return xr.Dataset(variables, {"depth": depth})

    model, target = (
        build_ocean([0, 10, 100, 900], [291.0, 281, 0]),
        build_ocean([0, 50, 100], [282.0, 280]),
    )
    assert compute_residuals(model, target, mean=["lev"], vertical="mass") == pytest.approx([1])


def test_match_template_refuses_a_run_that_lacks_one_point_of_the_others():
    targets, damaged = save_datasets(build_dataset(280.0)), build_dataset(280.0)
    damaged["T"][3, 4] = np.nan
    _, aligned = compare_files(targets, targets, mean=["lon"])
    run, _ = compare_files(save_datasets(damaged), targets, mean=["lon"])
    with pytest.raises(InputError, match="missing or NaN over"):
        run.match_template(aligned)


def test_reduce_refuses_nan_over_most_of_the_target_unless_it_is_a_declared_fill():
    model, targets = (
        build_dataset(np.where(LON < 270, np.nan, 280)),
        save_datasets(build_dataset(280.0)),
    )
    with pytest.raises(InputError, match="NaN over 75%"):
        compare_files(save_datasets(model), targets, mean=["lon"])
    declared = save_datasets(model, encoding={"T": {"_FillValue": 1e20}})
    assert compare_files(declared, targets, mean=["lon"])[1].area_fraction == pytest.approx(0.25)


def test_alignment_restricts_the_model_to_the_months_of_the_target():
    year = add_time_axis(build_dataset(280.0), MONTH_EDGES, MONTH_NUMBERS)
    summer = year.isel(time=slice(5, 8))
    assert compute_residuals(
        year, summer, length=365, discard=0, mean=GLOBAL_MEAN
    ) == pytest.approx([0])


@pytest.mark.parametrize(
    ("amplitude", "keys", "is_refused"),
    [(1, "", True), (0.01, "", False), (1, "seasonal = false", False)],
)
def test_calibration_refuses_a_run_that_covers_part_of_a_seasonal_cycle(
    amplitude, keys, is_refused
):
    model = build_dataset(280.0, [0.0], [0.0])
    add_time_axis(model, [0, 1, 2]).to_netcdf("base.nc")
    add_time_axis(model, MONTH_EDGES, amplitude * MONTH_NUMBERS).to_netcdf("target.nc")
    with check_refusal(r"runs cover the months \[1\]", control=not is_refused, required=True):
        offset = estimate_offset(keys)
    assert is_refused or offset == pytest.approx(6.526 * amplitude, abs=0.05)


@pytest.mark.parametrize(
    ("target", "keys", "message"),
    [
        (build_dataset(280.0, units="Pa"), {}, "cannot be converted"),
        (build_dataset(280.0).mean("lon"), {}, "Add 'lon' to mean"),
        (build_dataset(280.0, LAT[:4]), {"mean": ["lon"]}, "no common point"),
        (build_dataset(280.0).expand_dims(lev=[1.0, 2]), {}, "target has levels"),
    ],
)
def test_alignment_names_a_mismatch(target, keys, message):
    with pytest.raises(InputError, match=message):
        compute_residuals(build_dataset(280.0, LAT[9:]), target, **keys)
