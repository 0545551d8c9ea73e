"""An observation that combines several configurations, such as a warmed minus a control climate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from sigmatune.observations.quantities import Quantity
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.units import has_dimension
from sigmatune.observations.vectors import Observations, Series


def select_operands(specs: Sequence[ObservationSpec], name: str) -> list[ObservationSpec]:
    """Return what a run of the configuration `name` must observe for `specs`."""
    return [
        spec.model_copy(update={"configuration": None})
        for spec in specs
        if name in spec.configuration_names
    ]


def combine_configurations(
    specs: Sequence[ObservationSpec], parts: Mapping[str, Observations]
) -> Observations:
    """Return `specs`, given in `parts` what the run of each configuration observed."""
    return {
        spec.label: _evaluate_expression(
            spec, {name: parts[name][spec.label] for name in spec.configuration_names}
        )
        for spec in specs
    }


def _evaluate_expression(spec: ObservationSpec, operands: Mapping[str, Series]) -> Series:
    """Return `spec.configuration` for each value and window of `operands`, by configuration."""
    first = next(iter(operands.values()))
    if not spec.combines_configurations:
        return first
    if mismatched := [series for series in operands.values() if series.mismatch]:
        return mismatched[0]
    if any(series.coords != first.coords for series in operands.values()):
        message = f"the configurations {', '.join(operands)} have different grids. Set resolution."
        return replace(first, mismatch=message)
    (result,) = spec.configuration_expression.evaluate_components(
        lambda name: Quantity(operands[name].values, operands[name].units)
    )
    if has_dimension(first.units, result.units):
        first = first.convert_to(result.units)  # and with it the target's values beside the run's
    areas = [series.areas for series in operands.values() if series.areas is not None]
    return replace(
        first,
        values=result.values,
        units=result.units,
        areas=reduce(np.minimum, areas) if areas else None,
        time_mean="",
    )
