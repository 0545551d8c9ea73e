"""`observe`: one quantity of history files, by default as a zonal mean."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sigmatune._support.errors import InputError
from sigmatune.observations.auxiliary import validate_cell_weights
from sigmatune.observations.reduction import validate_selection
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.targets import open_data
from sigmatune.observations.units import get_absolute_units
from sigmatune.observations.vectors import Series
from sigmatune.observations.windows import select_all_records


def compute_profile(files: Sequence[Path], variable: str, **settings: Any) -> Series:
    """Return the time mean of `variable` in `files`. `settings` are keys of `[[observe]]`."""
    spec = ObservationSpec.parse({"variable": variable, "mean": ["lon", "lev"]} | settings)
    with open_data(files, spec, select_all_records) as data:
        validate_selection(data.history, data.reader.spec)
        validate_cell_weights(spec, data.reader.cell_weights)
        if "mean" not in settings and "lat" not in data.overlay.coords:
            raise InputError(f"{files[0]}: {variable} has no latitude, so it has no zonal mean.")
        series = data.reduce_field(data.read_field())
    return series.convert_to(get_absolute_units(series.units))
