"""History files of CAM and other models, real and synthetic."""

import json

import numpy as np
import pytest
import xarray as xr

import sigmatune
from sigmatune import InputError
from support.observations import (
    GLOBAL_MEAN,
    KELVIN,
    LAT,
    LON,
    MONTH_EDGES,
    add_time_axis,
    build_dataset,
    compute_temperature,
    observe_value,
    reduce_run,
    save_datasets,
)

MONTH_LENGTHS = np.diff(MONTH_EDGES)
HYAI, HYBI = np.array([0.01, 0.2, 0.1, 0]), np.array([0, 0, 0.5, 1])
REFERENCE_MASS = {"vertical": "mass", "surface_pressure": "1000 hPa"}


@pytest.mark.parametrize(
    ("name", "variable", "keys", "reduction", "period"),
    [
        ("cesm1_fv_T_L30_monthly.nc", "T", {}, "level_mean", "time_mean_by_bounds"),
        (
            "cesm1_fv_T_L30_monthly.nc",
            "T",
            REFERENCE_MASS,
            "mass_reference_ps",
            "time_mean_by_bounds",
        ),
        ("cesm1_fv_TS_daily_nstep0.nc", "TS", {}, "level_mean", "time_mean_by_bounds"),
        ("cesm1_se_ne30_TS_monthly.nc", "TS", {}, "bands_area_weighted", "time_mean_by_bounds"),
        ("csm_T42_TS_year0.nc", "TS", {}, "level_mean", "time_mean"),
        ("fms_held_suarez_snapshot.nc", "t", {}, "level_mean", "record0"),
    ],
)
def test_observe_gives_the_expected_means_of_real_files(
    shared_data, name, variable, keys, reduction, period
):
    expected = json.loads((shared_data / "history/expected.json").read_text())[name][reduction][
        period
    ]
    actual = sigmatune.observe([shared_data / "history" / name], variable, **keys).values
    assert len(actual) == expected["n"]
    assert [*actual[:5], actual[-1], actual.mean()] == pytest.approx(
        [*expected["first5"], expected["last"], expected["mean_over_lat"]], abs=1e-5
    )
    assert actual == pytest.approx(expected.get("all", actual), abs=1e-5)


def test_observe_names_a_real_file_without_latitudes(shared_data):
    path = shared_data / "history/cam_se_ne120_plev_no_coords.nc"
    with pytest.raises(InputError, match=f"{path.name}.*no latitude"):
        sigmatune.observe([path], "T")


def test_observe_reads_each_pressure_axis_of_a_real_reanalysis(shared_data):
    path = shared_data / "observations/ncep_june_climatology.nc"
    with xr.open_dataset(path, mask_and_scale=False) as data:
        is_above_ground = data.PS >= 850
        expected = data.SHUM.sel(lev2=850).where(is_above_ground).weighted(data.gw).mean().item()
    assert observe_value(path, "SHUM", pressure=[850]) == pytest.approx(expected)


def build_cam_history(is_end_stamped=True, bounds="time_bnds"):
    """Return 12 monthly means on hybrid levels. T is linear in log pressure and in the month."""
    month = np.arange(12)[:, None, None, None]
    surface_pressure = 9e4 + 50 * LAT[:, None] + 3e3 * np.cos(np.radians(LON)) + 100 * month[:, 0]
    hyam, hybm = ((x[1:] + x[:-1]) / 2 for x in (HYAI, HYBI))
    pressure = hyam[:, None, None] * 1e5 + hybm[:, None, None] * surface_pressure[:, None]
    edges = np.column_stack([MONTH_EDGES[:-1], MONTH_EDGES[1:]])
    attributes = {"units": "days since 0001-01-01 00:00:00", "calendar": "noleap", "bounds": bounds}
    stamps = edges[:, 1] if is_end_stamped else edges.mean(1)
    variables = {
        "T": (("time", "lev", "lat", "lon"), compute_temperature(pressure) + month, KELVIN),
        "PS": (("time", "lat", "lon"), surface_pressure, {"units": "Pa"}),
        bounds: (("time", "nbnd"), edges),
        "hyai": ("ilev", HYAI),
        "hybi": ("ilev", HYBI),
        "hyam": ("lev", hyam),
        "hybm": ("lev", hybm),
        "P0": 1e5,
    }
    coords = {
        "time": ("time", stamps, attributes),
        "lev": 1000 * (hyam + hybm),
        "lat": LAT,
        "lon": LON,
    }
    return xr.Dataset(variables, coords, {"source": "CAM"})


def prepend_initial_record(history):
    initial = history.isel(time=[0])
    return [initial.assign(T=initial["T"] * 0, time_bnds=initial.time_bnds * 0), history]


def convert_to_columns(history):
    columns = history.stack(ncol=("lat", "lon")).reset_index("ncol").reset_coords(["lat", "lon"])
    return [columns.assign(area=np.cos(np.radians(columns.lat))).drop_vars("P0")]


HISTORY_FORMS = {
    "one file": lambda history: [history],
    "monthly files in reverse": lambda history: [history.isel(time=[i]) for i in range(11, -1, -1)],
    "one file for each variable": lambda history: [history.drop_vars("PS"), history.drop_vars("T")],
    "CESM3": lambda history: [build_cam_history(is_end_stamped=False, bounds="time_bounds")],
    "other order of axes": lambda history: [history.transpose("time", "lat", "lev", "lon", ...)],
    "north to south": lambda history: [history.isel(lat=slice(None, None, -1))],
    "bottom to top": lambda history: [history.isel(lev=slice(None, None, -1))],
    "initial record": prepend_initial_record,
    "columns": convert_to_columns,
}


@pytest.mark.parametrize("form", HISTORY_FORMS)
def test_observe_gives_the_same_mass_mean_for_every_form_of_history(form):
    history = build_cam_history()
    masses = (
        np.diff(HYAI)[:, None, None] * 1e5
        + np.diff(HYBI)[:, None, None] * history.PS.values[:, None]
    )
    expected = np.average(np.average(history["T"], (1, 3), masses), 0, MONTH_LENGTHS)
    actual = sigmatune.observe(save_datasets(*HISTORY_FORMS[form](history)), "T", vertical="mass")
    assert actual.lat.values == pytest.approx(LAT)
    # Columns have no rows, so their records are weighted by the global mass and not the band's.
    assert actual.values == pytest.approx(expected, abs=1e-3 if form == "columns" else 1e-9)


def test_observe_counts_records_without_bounds_equally():
    snapshots = build_cam_history().drop_vars("time_bnds").isel(time=[0, 1])
    expected = snapshots["T"].mean(["time", "lev", "lon"]).values
    assert sigmatune.observe(save_datasets(snapshots), "T").values == pytest.approx(expected)


def test_observe_separates_seasons_months_and_variances_on_pressure_levels():
    paths, keys = save_datasets(build_cam_history()), {"mean": GLOBAL_MEAN, "pressure": [500, 300]}
    january = compute_temperature(np.array([3e4, 5e4]))
    winter = january + np.average([11, 0, 1], weights=[31, 31, 28])
    variance = np.cov(np.arange(12), fweights=MONTH_LENGTHS, ddof=0)
    assert sigmatune.observe(paths, "T", by="season", **keys).values[0] == pytest.approx(winter)
    assert sigmatune.observe(paths, "T", months="DJF", **keys).values == pytest.approx(winter)
    assert sigmatune.observe(paths, "T", by="month", **keys).values[0] == pytest.approx(january)
    actual = sigmatune.observe(paths, "T", statistic="variance", **keys)
    assert actual.values == pytest.approx(float(variance))


def test_observe_refuses_files_with_different_levels():
    history = build_cam_history()
    other = history.isel(time=slice(6, 12)).assign(hybm=history.hybm * 0.9)
    with pytest.raises(InputError, match="another grid"):
        sigmatune.observe(save_datasets(history.isel(time=slice(6)), other), "T")


def test_land_model_output_is_weighted_by_its_land_fraction_from_the_start_of_the_run():
    """CLM's values are per land area, and its first interval starts one step before the run."""
    field = build_dataset([[10.0, 20.0, np.nan]], [0.0], [0.0, 120.0, 240.0])
    history = add_time_axis(field, [-1 / 48, 31]).assign(
        landfrac=(("lat", "lon"), [[1.0, 0.25, np.nan]])
    )
    files = save_datasets(history.assign_attrs(source="Community Terrestrial Systems Model"))
    for surface in ("all", "land"):
        series = reduce_run(files, length=31, discard=0, mean=["lat", "lon"], surface=surface)
        assert series.values.item() == pytest.approx(12)
