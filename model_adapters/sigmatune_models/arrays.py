"""Observations of a model whose output is plain arrays, with no grid or calendar."""

from collections.abc import Callable, Mapping

import numpy as np

from sigmatune.model import Array, ObservationSpec

UNSUPPORTED_OBSERVE_KEYS = (
    "mean",
    "pressure",
    "region",
    "surface",
    "resolution",
    "months",
    "by",
    "statistic",
    "function",
    "depth",
    "mask",
    "select",
    "select_index",
    "static_files",
    "surface_pressure",
)


def evaluate_observation(
    variables: Mapping[str, Array],
    spec: ObservationSpec,
    average: Callable[[Array], Array] = np.asarray,
    period_variables: Mapping[str, Array] | None = None,
) -> tuple[Array, dict[str, list[float]]]:
    """Return the values of `spec`'s expression of `variables`, and their coordinates.

    The last axis of each variable indexes its components, and is dropped if its size is 1.
    `average` takes values to their time means, unless `variables` are time means already.
    The windows, along the axis before the components, are shifted so that their mean is the value
    of any `period_variables`, which have one window.
    """
    values = spec.expression.evaluate_arrays(variables, average)
    if period_variables and spec.variable not in variables:
        period = spec.expression.evaluate_arrays(period_variables, average)
        values = values - values.mean(-2, keepdims=True) + period
    component_count = values.shape[-1]
    if component_count == 1:
        return values[..., 0], {}
    return values, {"k": [float(index) for index in range(component_count)]}
