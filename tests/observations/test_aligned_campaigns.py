"""The aligned target through `check`, resuming, sampling and the reuse of runs."""

from pathlib import Path

import numpy as np
import pytest

import sigmatune
from sigmatune import InputError
from support.observations import (
    LAT,
    LON,
    calibrate_offset,
    run_offset_experiment,
    write_field,
)

FILL = {"units": "K", "_FillValue": 1e20}
ZONAL = 'mean = ["lon"]'


def write_masked_model_and_target(warming=1):
    """Write a model without 0-90E and the tropics, and a target that is `warming` K warmer."""
    field = 280 + 10 * np.sin(np.radians(LON)) + np.zeros((len(LAT), 1))
    write_field("base.nc", np.where((LON < 90) | (np.abs(LAT[:, None]) < 20), 1e20, field), FILL)
    write_field("target.nc", field + warming)


def test_check_reports_the_compared_area_and_refuses_a_mismatch(caplog):
    write_masked_model_and_target()
    with caplog.at_level("INFO"):
        run_offset_experiment(sigmatune.check, ZONAL)
    assert "14 values are compared, over 49.3% of the sphere" in caplog.text
    write_field("target.nc", 1.0, {"units": "Pa"})
    with pytest.raises(InputError, match="'K' cannot be converted to 'Pa'"):
        run_offset_experiment(sigmatune.check, ZONAL)


def test_resume_keeps_the_aligned_target():
    write_masked_model_and_target()
    calibrate_offset(ZONAL, out="campaign", overrides={"budget.rounds": 1})
    actual = calibrate_offset(ZONAL, out="campaign")
    assert actual["estimate"].item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("schedule", ["auto", "pretune"])
def test_short_runs_are_aligned_with_their_own_final_states(schedule):
    write_masked_model_and_target()
    Path("final.nc").write_bytes(Path("target.nc").read_bytes())
    forecasts = [{"start": "base.nc", "target": name} for name in ("target.nc", "final.nc")]
    overrides = {"short": {"length": "1 day", "forecasts": forecasts}, "method.schedule": schedule}
    result = calibrate_offset(ZONAL, overrides=overrides | {"budget.rounds": 8})
    assert result["estimate"].item() == pytest.approx(1, abs=0.02)


def test_sampler_uses_the_aligned_target():
    write_masked_model_and_target()
    overrides = {"method": {"name": "am", "chains": 1}, "budget": {"steps": 60, "long_runs": 100}}
    assert calibrate_offset(ZONAL, overrides=overrides)["estimate"].item() == pytest.approx(
        1, abs=0.5
    )


def test_reused_runs_apply_to_a_changed_target_with_the_same_gaps():
    write_masked_model_and_target()
    calibrate_offset(ZONAL, out="first")
    write_masked_model_and_target(warming=1.5)
    result = calibrate_offset(ZONAL, reuse="first")
    assert result["estimate"].item() == pytest.approx(1.5, abs=0.02)
    write_field("target.nc", 281.0, lon=LON[18:])
    with pytest.raises(InputError, match="other gaps"):
        calibrate_offset(ZONAL, reuse="first")
