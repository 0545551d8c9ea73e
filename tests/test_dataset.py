"""The runs' outputs and the targets in the campaign dataset."""

import numpy as np
import xarray as xr

import sigmatune
from sigmatune._support.resources import get_resource_path
from support.synthetic_campaigns import build_series, write_campaign


def test_dataset_labels_outputs_on_each_grid_and_round_trips_through_netcdf(tmp_path):
    layout = {
        "T": build_series([[1, 2], [np.nan, 4]], lev=[500, 850], lat=[-30, 30]),
        "U/V": build_series([5, 6, 7], "1", lat=[-60, 0, 60]),
    }
    outputs = [[10, 20, 40, 50, 60, 70], [np.nan] * 6]
    dataset = sigmatune.open_campaign(
        write_campaign(tmp_path / "out", layout, [[0], [1]], outputs, [0], lengths=[100, 25])
    )
    bias = dataset.long_output_T - dataset.long_target_T
    assert bias.sel(long_run=0, lev=850, long_lat_T=30) == 36
    assert bias.isnull().sum(["lev", "long_lat_T"]).values.tolist() == [1, 4]
    ratio = dataset["long_output_U\N{DIVISION SLASH}V"]
    assert ratio.attrs == {"long_name": "U/V", "units": "1"}
    assert ratio[0].values.tolist() == [50, 60, 70]
    assert dataset.long_parameters.sel(parameter="p0").values.tolist() == [0, 1]
    assert dataset.long_length.values.tolist() == [100, 25]
    dataset.to_netcdf(tmp_path / "saved.nc")
    assert xr.load_dataset(tmp_path / "saved.nc").equals(dataset)


def test_dataset_has_short_runs_by_start_state_and_imported_runs_as_round_zero(tmp_path):
    example = get_resource_path("examples") / "lorenz63"
    overrides = {"method.schedule": "alternating", "short.states": 2, "budget.rounds": 2}
    first = sigmatune.run(example, tmp_path / "first", overrides=overrides)
    assert first.sizes["short_run"] == first.short_runs == 14
    assert first.short_start_state.values.tolist() == [0, 1] * 7
    assert first.short_target_x.sizes == {"start_state": 2}
    second = sigmatune.run(
        example, tmp_path / "second", overrides=overrides, reuse=tmp_path / "first"
    )
    assert second.sizes["long_run"] == first.long_runs + second.long_runs
    imported = second.isel(long_run=second.long_round.values == 0)
    assert imported.long_output_x.equals(first.long_output_x)
