"""Horizontal grids, their cell areas and masks, and further dimensions."""

import numpy as np
import pytest
import xarray as xr

import sigmatune
from sigmatune import InputError
from sigmatune.observations.vectors import Series, to_dataset
from support.observations import (
    EAST,
    GLOBAL_MEAN,
    KELVIN,
    LAT,
    LON,
    NORTH,
    build_axes,
    build_dataset,
    estimate_offset,
    observe_value,
    save_datasets,
    write_dataset,
    write_field,
)


def test_observe_counts_a_repeated_meridian_once(control):
    """320 K at both 0E and 360E and 280 K at 90E, 180E and 270E: zonal mean 290."""
    count = 4 if control else 5
    write_field("input.nc", [320.0, 280, 280, 280, 320][:count], lon=90.0 * np.arange(count))
    assert observe_value() == pytest.approx(290)


def test_observe_weights_cells_by_cell_measures(control):
    """280 and 300 K in cells of areas 3 and 1, named by cell_measures: mean 285."""
    name = "area" if control else "cell_area"
    write_dataset(
        "input.nc",
        lat=("cell", [2.0, 4], NORTH),
        lon=("cell", [10.0, 20], EAST),
        T=("cell", [280.0, 300], KELVIN | {"cell_measures": f"area: {name}"}),
        **{name: ("cell", [3e10, 1e10], {"units": "m2"})},
    )
    assert observe_value() == pytest.approx(285)


def test_observe_reads_coordinates_in_radians(control):
    """300 K within 30 degrees of the equator, else 260 K, on axes in radians: global mean 280."""
    axes = {
        "lat": ("lat", np.radians(LAT), {"units": "radian", "standard_name": "latitude"}),
        "lon": ("lon", np.radians(LON), {"units": "radian", "standard_name": "longitude"}),
    }
    values = np.broadcast_to(np.where(np.abs(LAT[:, None]) < 30, 300.0, 260.0), (18, 36))
    write_dataset("input.nc", **(build_axes() if control else axes), T=("lat lon", values, KELVIN))
    assert observe_value() == pytest.approx(280, abs=0.05)


def test_observe_selects_a_region_of_a_curvilinear_grid(control):
    """POP's 2-D TLAT and TLONG, 280 K in the north and 290 K in the south: 280 over 30-90N."""
    lon, lat = np.meshgrid(LON, LAT)
    lat = lat + 4 * np.sin(np.radians(lon))
    values = np.where(lat > 0, 280.0, 290.0)
    arrays = {
        "TLAT": (lat, NORTH),
        "TLONG": (lon, EAST),
        "T": (values, KELVIN | {"coordinates": "TLONG TLAT"}),
    }
    variables = {
        name: ("ncol", array.ravel(), attributes) if control else ("nlat nlon", array, attributes)
        for name, (array, attributes) in arrays.items()
    }
    write_dataset("input.nc", **variables)
    assert observe_value(region={"lat": [30, 90]}) == pytest.approx(280)


def test_observe_finds_a_coordinate_named_unlike_its_dimension(control):
    """lat(latitude) and lon(longitude), with T = 280 + lat / 10: that profile on that axis."""
    lat_name, lon_name = ("lat", "lon") if control else ("latitude", "longitude")
    values = np.broadcast_to(280 + LAT[:, None] / 10, (18, 36))
    write_dataset(
        "input.nc",
        lat=(lat_name, LAT, NORTH),
        lon=(lon_name, LON, EAST),
        T=(f"{lat_name} {lon_name}", values, KELVIN),
    )
    profile = sigmatune.observe(["input.nc"], "T")
    assert profile["lat"].values == pytest.approx(LAT)
    assert profile.values == pytest.approx(280 + LAT / 10)


def test_calibration_aligns_land_masks_on_shifted_grids(control):
    """A land-masked model 1 K below a masked target on a grid shifted by 4 degrees: offset 1."""
    attributes = KELVIN | {"_FillValue": 1e20}
    for path, lon, value in (("base.nc", LON, 280), ("target.nc", LON + 4 * (not control), 281)):
        is_land = (lon > 90) & (lon < 180) & (np.abs(LAT[:, None]) < 40)
        write_field(path, np.where(is_land, 1e20, value), attributes, lon=lon)
    assert estimate_offset("") == pytest.approx(1, abs=0.05)


def build_curvilinear_dataset():
    """Return 300 K within 30 degrees of the equator and 260 K beyond, on two-dimensional axes."""
    lon, lat = np.meshgrid(LON, LAT)
    return xr.Dataset(
        {"T": (("y", "x"), np.where(np.abs(lat) < 30, 300.0, 260), KELVIN)},
        {"nav_lat": (("y", "x"), lat), "nav_lon": (("y", "x"), lon)},
    )


def add_vertices(dataset):
    for name, offsets in (("nav_lat", [-5, -5, 5, 5]), ("nav_lon", [-5, 5, 5, -5])):
        dataset[f"{name}_bnds"] = dataset[name] + xr.DataArray(offsets, dims="vertex")
    return dataset


def misplace_vertex(dataset):
    dataset = add_vertices(dataset)
    dataset["nav_lon_bnds"][8, 0, 0] -= 150
    return dataset


def misplace_many_vertices(dataset):
    """Four columns of cells exceed the sphere, and the other northern cells have no width."""
    dataset = add_vertices(dataset)
    dataset["nav_lon_bnds"][:, :4, 0::3] -= 160
    dataset["nav_lon_bnds"][-6:, 4:] = 0
    return dataset


def add_halo(dataset):
    padded = dataset.isel(x=[-1, *range(len(LON)), 0]).copy(deep=True)
    padded["T"][:, [0, -1]] = 0
    return padded


def flatten_cells(dataset):
    return dataset.stack(cell=("y", "x"), create_index=False)


MESH_FORMS = {
    "centres": lambda dataset: dataset,
    "vertices": add_vertices,
    "misplaced vertex": misplace_vertex,
    "many misplaced vertices": misplace_many_vertices,
    "halo": add_halo,
    "unstructured": flatten_cells,
    "tiles": lambda dataset: (
        dataset.coarsen(x=12).construct(x=("tile", "column")).transpose("tile", ...)
    ),
}


@pytest.mark.parametrize("form", MESH_FORMS)
def test_observe_computes_cell_areas_for_every_form_of_mesh(form):
    paths = save_datasets(MESH_FORMS[form](build_curvilinear_dataset()))
    mean = sigmatune.observe(paths, "T", mean=GLOBAL_MEAN)
    assert mean.item() == pytest.approx(280, abs=0.1)
    assert mean.area_fraction == pytest.approx(1, abs=0.02)


def test_observe_takes_coordinates_and_areas_from_another_file():
    data = xr.Dataset({"T": ("nCells", [280.0, 300, 290], KELVIN)})
    positions = {"latCell": [0.1, 0.2, 1.2], "lonCell": [0.0, 1, 2], "areaCell": [3e9, 1e9, 1e9]}
    mesh = xr.Dataset({name: ("nCells", values) for name, values in positions.items()})
    data_path, mesh_path = save_datasets(data, mesh)
    keys = {"region": {"lat": [0, 30]}, "static_files": str(mesh_path)}
    assert observe_value(data_path, **keys) == pytest.approx(285)


def test_observe_locates_a_rotated_pole_grid():
    """The origin of the rotated grid of EURO-CORDEX is at 50.75N, 18E."""
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    write_dataset(
        "input.nc",
        rlat=("rlat", [-5.0, 0, 5], {"standard_name": "grid_latitude"}),
        rlon=("rlon", [-5.0, 0, 5], {"standard_name": "grid_longitude"}),
        pole=("", 0, pole),
        T=("rlat rlon", np.arange(9.0).reshape(3, 3), KELVIN | {"grid_mapping": "pole"}),
    )
    assert observe_value(region={"lat": [50.7, 50.8], "lon": [17.9, 18.1]}) == pytest.approx(4)


def test_observe_does_not_bridge_a_hole_in_an_axis():
    lon = np.array([5.0, 15, 25, 345, 355])
    write_field("input.nc", [280.0, 280, 290, 280, 280], lon=lon)
    assert observe_value() == pytest.approx(282)


def test_observe_splits_cells_at_the_edges_of_regions_and_boxes():
    write_field("input.nc", LON)
    region = {"lat": [0, 10], "lon": [-10, 15]}
    assert observe_value(region=region) == pytest.approx(
        np.average([355, 5, 15], weights=[2, 2, 1])
    )
    boxes = sigmatune.observe(["input.nc"], "T", mean=[], resolution=90)
    assert boxes.values == pytest.approx(np.array([[45, 135, 225, 315]] * 2))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"surface": "land"}, 45), ({"surface": "ocean"}, 225), ({"mask": "1 - sftlf"}, 225)],
)
def test_observe_applies_a_mask_from_a_file_on_another_grid(keys, expected):
    lon = np.arange(-179.0, 180, 2)
    land = build_dataset(100 * ((lon > 0) & (lon < 90)), LAT[::-1], lon, "%").rename(T="sftlf")
    paths = save_datasets(build_dataset(LON), land)
    assert sigmatune.observe(paths, "T", mean=GLOBAL_MEAN, **keys) == pytest.approx(expected)
    with pytest.raises(InputError, match="static_files"):
        sigmatune.observe(paths[:1], "T", **keys)


def test_observe_selects_a_further_dimension_by_value_or_index():
    basins = xr.DataArray([1.0, 2], {"basin": ["Atlantic", "Pacific"]})
    (path,) = save_datasets(build_dataset(1.0) * basins)
    assert observe_value(path, select={"basin": "pacific"}) == pytest.approx(2)
    assert observe_value(path, select_index={"basin": 0}) == pytest.approx(1)
    for keys, message in [
        ({}, r"select\.basin"),
        ({"select": {"basin": "Pasific"}}, "Did you mean 'Pacific'"),
        ({"select_index": {"basin": 2}}, "its size is 2"),
        ({"select_index": {"basin": 0, "member": 0}}, "no dimension 'member'"),
    ]:
        with pytest.raises(InputError, match=message):
            observe_value(path, **keys)


def test_to_dataset_keeps_observations_on_different_grids_apart():
    coarse, fine = (Series(np.ones((1, len(lat))), {"lat": lat}) for lat in ([0.0], [-1.0, 1]))
    dataset = to_dataset({"coarse": coarse, "fine": fine})
    assert dict(dataset.sizes) == {"lat": 1, "lat_2": 2}
