"""Sobol indices of a vector-valued function, aggregated over its outputs by their variance."""

from collections.abc import Callable

import numpy as np
lazy from scipy.stats import qmc

from sigmatune._support.types import Array

SAMPLE_COUNT = 1024
"""A power of two, which gives the indices to about 0.01."""


def compute_sobol_indices(
    function: Callable[[Array], Array], box: Array, sample_count: int = SAMPLE_COUNT
) -> tuple[Array, Array]:
    """Return the first-order and total indices (parameter,) of `function`, uniformly over `box`.

    `function` maps (point, parameter) to (point, output), and `box` has shape (2, parameter).
    The estimators are Saltelli's (2010) and Jansen's (1999). A constant function gives zeros.
    """
    lower, upper = box
    unit_points = qmc.Sobol(2 * len(lower), rng=0).random(sample_count)
    first, second = (lower + (upper - lower) * half for half in np.hsplit(unit_points, 2))
    first_values, second_values = function(first), function(second)
    mean = (first_values.mean(0) + second_values.mean(0)) / 2
    variance = (np.sum((first_values - mean) ** 2) + np.sum((second_values - mean) ** 2)) / 2
    sums = np.zeros((2, len(lower)))
    for index, is_replaced in enumerate(np.eye(len(lower), dtype=bool)):
        differences = function(np.where(is_replaced, second, first)) - first_values
        sums[:, index] = np.sum((second_values - mean) * differences), np.sum(differences**2) / 2
    first_order, total = np.clip(sums / (variance or np.inf), 0, 1)
    return np.minimum(first_order, total), total
