"""Fill values, packing and truncation of NetCDF files."""

import time
from pathlib import Path

import netCDF4
import numpy as np
import pytest

from sigmatune import InputError
from support.observations import (
    KELVIN,
    LAT,
    add_time_axis,
    build_axes,
    build_dataset,
    check_refusal,
    observe_value,
    read_target,
    save_datasets,
    write_dataset,
    write_row,
)


def write_many_variables(file_format, missing_byte_count):
    """Write 300 small variables and then T = 280 K, and truncate by `missing_byte_count`."""
    attributes = {"units": "K", "actual_range": [200.0, 300.0]}
    others = {f"FIELD{index:04}": ("lat", 250 + LAT / 2, attributes) for index in range(300)}
    field = ("lat lon", np.full((18, 36), 280.0), KELVIN)
    write_dataset("input.nc", file_format, **build_axes(), **others, T=field)
    content = Path("input.nc").read_bytes()
    Path("input.nc").write_bytes(content[: len(content) - missing_byte_count])


def test_observe_masks_the_default_fill_value(control):
    """280, 290 and the NetCDF default fill value, with no _FillValue attribute: mean 285."""
    fill_value = np.float32(netCDF4.default_fillvals["f4"])
    attributes = KELVIN | ({"_FillValue": fill_value} if control else {})
    write_row(np.float32([280, 290, fill_value]), attributes)
    assert observe_value() == pytest.approx(285)


def test_observe_masks_values_outside_the_valid_range(control):
    """280, 290, -999 and 9999 with valid_range = [150, 350]: mean 285."""
    attributes = {"missing_value": [-999.0, 9999.0]} if control else {"valid_range": [150.0, 350.0]}
    write_row([280.0, 290, -999, 9999], KELVIN | attributes)
    assert observe_value() == pytest.approx(285)


def test_observe_decodes_unsigned_bytes(control):
    """100 and 200 stored as int8 with _Unsigned = "true" and add_offset = 100: mean 250."""
    values, attributes = np.uint8([100, 200]), KELVIN | {"add_offset": 100.0}
    if not control:
        values, attributes = values.view(np.int8), attributes | {"_Unsigned": "true"}
    write_row(values, attributes)
    assert observe_value() == pytest.approx(250)


def test_observe_keeps_zeros_of_packed_integers_with_a_nan_fill_value(control):
    """Packed int16 values 0, 0 and 30 with add_offset = 270 and _FillValue = NaN: mean 280."""
    attributes = KELVIN | {"add_offset": 270.0, "PLACEHOLDR": np.nan}
    write_row(np.int16([0, 0, 30]), attributes, "NETCDF3_CLASSIC")
    if not control:  # The library refuses to write a _FillValue of another type than the variable.
        path = Path("input.nc")
        path.write_bytes(path.read_bytes().replace(b"PLACEHOLDR", b"_FillValue"))
    assert observe_value() == pytest.approx(280)


def test_observe_refuses_a_truncated_classic_file(control):
    """A classic file of 300 variables that lacks the last 2,000 bytes of T: a refusal."""
    write_many_variables("NETCDF3_CLASSIC", 0 if control else 2000)
    with check_refusal("truncat|cut short|incomplete", control=control, required=True):
        value = observe_value()
    assert not control or value == pytest.approx(280)


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        pytest.param(np.float32([280, 290, 1e20]), {"missing_value": 1e20}, id="double on single"),
        pytest.param(np.float32([280, 290, -99.9]), {"missing_value": "-99.9"}, id="text"),
        pytest.param(np.float32([280, 290]), {"valid_min": 1e20, "valid_max": -1e20}, id="NEMO"),
        pytest.param(
            np.int16([-2000, -1000, 9000]),
            {"scale_factor": 0.01, "add_offset": 300.0, "valid_range": [150.0, 350.0]},
            id="unpacked range",
        ),
        pytest.param(
            np.int16([-2000, -1000, 9000]),
            {"scale_factor": 0.01, "add_offset": 300.0, "valid_range": np.int16([-3000, 3000])},
            id="packed range",
        ),
    ],
)
def test_observe_masks_by_nonconforming_attributes(values, attributes):
    write_row(values, KELVIN | attributes)
    assert observe_value() == pytest.approx(285)


def test_observe_refuses_an_undeclared_fill_value():
    write_row([280.0, 1e36], KELVIN)
    with pytest.raises(InputError, match="_FillValue"):
        observe_value()


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.parametrize("unlimited_dims", [(), ("time",)])
def test_observe_refuses_a_file_truncated_at_any_byte(file_format, unlimited_dims):
    dataset = add_time_axis(build_dataset(280.0, [0.0, 10], [0.0, 180]), [0, 1, 2])
    (path,) = save_datasets(
        dataset, format=file_format, engine="netcdf4", unlimited_dims=unlimited_dims
    )
    content = path.read_bytes()
    assert observe_value(path) == pytest.approx(280)
    for size in [*range(0, len(content), len(content) // 25), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=f"{path.name}.*truncated"):
            observe_value(path)


@pytest.mark.parametrize(
    ("level_count", "mean", "message"),
    [(1, [], "over the limit of 2,000,000"), (50, ["lon"], "over the limit of 150,000,000")],
)
def test_read_target_refuses_a_size_past_the_limit_before_loading(level_count, mean, message):
    axes = build_axes(np.linspace(-89, 89, 2000), np.linspace(0, 359, 4000))
    write_dataset("large.nc", **axes, lev=("lev", np.arange(level_count), {}))
    with netCDF4.Dataset("large.nc", "a") as dataset:
        dataset.createVariable("T", "f8", ("lev", "lat", "lon"), chunksizes=(1, 100, 100))
    start_time = time.process_time()
    with pytest.raises(InputError, match=message):
        read_target(["large.nc"], mean=mean, noise=1)
    assert time.process_time() - start_time < 1
