"""The estimate and its sd do not depend on how the target is stored."""

import tomllib

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.observations import build_dataset, calibrate_offset, compare_files, save_datasets

MODEL_LAT, MODEL_LON = np.arange(-75.0, 90, 30), np.arange(30.0, 360, 60)


def build_field(seed):
    """Return multiples of 1/8 K, which packing keeps exactly, with two missing cells."""
    random = np.random.default_rng(seed)
    values = 280 + random.integers(-16, 16, (6, 6)) / 8
    values.flat[random.choice(values.size, 2)] = np.nan
    return build_dataset(values, MODEL_LAT, MODEL_LON)


def reorder_axes(target, seed):
    order = np.random.default_rng(seed).permutation(target.sizes["lon"])
    return target.isel(lat=slice(None, None, -1), lon=order).transpose("lon", "lat")


def shift_longitudes(target, start):
    return target.assign_coords(lon=(target.lon - start) % 360 + start).sortby("lon")


def convert_units(target, units):
    factor, offset = {"degC": (1, -273.15), "degF": (1.8, -459.67), "mK": (1000, 0)}[units]
    return target.assign(T=(target["T"] * factor + offset).assign_attrs(units=units))


def refine_grid(target, factor):
    lat, lon = (
        start + span * (np.arange(6 * factor) + 0.5) / (6 * factor)
        for start, span in ((-90, 180), (0, 360))
    )
    return build_dataset(np.kron(target["T"].values, np.ones((factor, factor))), lat, lon)


def pack_values(target, dtype):
    target = target.copy()
    target["T"].encoding = {
        "dtype": dtype,
        "scale_factor": 1 / 8,
        "add_offset": 280.0,
        "_FillValue": -99,
    }
    return target


def fit_target(target, keys):
    target.to_netcdf("target.nc")
    result = calibrate_offset(keys)
    return result["estimate"].item(), result["sd"].item()


TRANSFORMS = {
    reorder_axes: st.integers(0, 1000),
    pack_values: st.sampled_from(["int8", "int16", "int32"]),
    shift_longitudes: st.integers(-360, 360),
    convert_units: st.sampled_from(["degC", "degF", "mK"]),
    refine_grid: st.integers(2, 7),
}
KEYS = st.sampled_from(["", 'mean = ["lon"]', 'mean = ["lat", "lon"]', "resolution = 90"])


@settings(max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 1000), KEYS, st.fixed_dictionaries(TRANSFORMS))
def test_calibration_is_invariant_to_all_changes_of_form_together(seed, keys, arguments):
    build_field(seed).to_netcdf("base.nc")
    target = build_field(seed + 1)
    expected = fit_target(target, keys)
    for transform in (refine_grid, shift_longitudes, reorder_axes):
        target = transform(target, arguments[transform])
    for transform in (pack_values, convert_units):
        actual = fit_target(transform(target, arguments[transform]), keys)
        # Round-off alone moves the point where the search stops by a few percent of the sd.
        assert actual == pytest.approx(expected, abs=0.1 * expected[1])


@pytest.mark.parametrize("transform", TRANSFORMS)
@settings(max_examples=10)
@given(seed=st.integers(0, 1000), keys=KEYS, data=st.data())
def test_alignment_is_invariant_to_each_change_of_form(transform, seed, keys, data):
    """The residuals and areas are all that the objective takes from a target."""
    models, target = save_datasets(build_field(seed)), build_field(seed + 1)
    results = []
    for form in (target, transform(target, data.draw(TRANSFORMS[transform]))):
        run, aligned = compare_files(models, save_datasets(form), **tomllib.loads(keys))
        aligned = aligned.convert_to("K")
        results.append([run.match_template(aligned)[0] - aligned.values[0], aligned.areas])
    np.testing.assert_allclose(*results, atol=1e-9)
