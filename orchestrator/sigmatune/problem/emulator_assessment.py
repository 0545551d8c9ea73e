"""The emulator's validation and Sobol indices, for as much of a campaign as a report has time."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
lazy import xarray as xr

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.observations.vectors import Observations, Series
from sigmatune.problem.emulation import CampaignEmulator
from sigmatune.problem.linear_response import compute_area_weights, split_outputs
from sigmatune.problem.stored_runs import StoredRuns

type SobolIndices = xr.Dataset
"""An alias, because a dataclass evaluates its annotations, which would import xarray."""

_MAX_RUNS = 150
"""The time of a fit grows with the cube of its runs."""
_MAX_SCREENED_OBSERVATIONS, _MAX_VALIDATED_OBSERVATIONS = 12, 6
"""With and without Sobol indices. Each observation takes six fits."""
_SOBOL_SAMPLE_COUNT = 256
"""Enough for the two digits that a report shows, to about 0.02."""
_MIN_RANKING_WEIGHT = 1e-6
"""Orders the parameters even if no observation has skill."""
_MAX_VALUES = 2000
"""Of one observation. A random sample of this size gives its skill and indices to about 0.02."""


@dataclass(frozen=True)
class Validation:
    """Of one observation. Arrays have shape (run, value), less the mean over the runs."""

    actual: Array
    predicted: Array
    """Each run by an emulator that was fitted without it."""
    units: str
    skill: float
    """The share of the area-weighted variance of `actual` that `predicted` explains."""


@dataclass(frozen=True)
class EmulatorAssessment:
    validations: Mapping[str, Validation]
    """By label, for the first of `observation_count` observations."""
    observation_count: int
    run_count: int
    sobol_indices: SobolIndices | None
    """As `CampaignEmulator` gives them, with the parameters in the order of `rank_parameters`."""


def assess_emulator(
    space: ParameterSpace, layout: Observations, runs: StoredRuns, is_screening: bool
) -> EmulatorAssessment | None:
    """Cross-validate the emulator of the full-length `runs`, or return None if they are too few.

    Sobol indices are computed only if `is_screening`, which says that the runs fill their ranges.
    """
    rows = np.flatnonzero(runs.length_fractions >= 1)
    if len(rows) > _MAX_RUNS:
        rows = rows[np.linspace(0, len(rows) - 1, _MAX_RUNS).astype(int)]
    max_count = _MAX_SCREENED_OBSERVATIONS if is_screening else _MAX_VALIDATED_OBSERVATIONS
    blocks, selected, columns = split_outputs(runs.outputs, layout), {}, []
    for label, series in islice(layout.items(), max_count):
        selected[label], indices = _sample_values(series)
        columns.append(blocks[label][np.ix_(rows, indices)])
    outputs = np.hstack(columns)
    try:
        emulator = CampaignEmulator(space, selected, runs.points[rows], outputs)
    except InputError:
        return None
    validations = {}
    for label, series in selected.items():
        actual, predicted = emulator.cross_validate(label)
        mean, skill = actual.mean(axis=0), emulator.skills[label]
        validations[label] = Validation(actual - mean, predicted - mean, series.units, skill)
    sobol_indices = None
    if is_screening:
        sobol_indices = rank_parameters(emulator.estimate_sobol_indices(_SOBOL_SAMPLE_COUNT))
    return EmulatorAssessment(validations, len(layout), emulator.run_count, sobol_indices)


def rank_parameters(indices: xr.Dataset) -> xr.Dataset:
    """Return the Sobol `indices`, most influential parameter first.

    An observation counts by its skill, since an emulator of noise has large indices too.
    """
    weights = indices.skill.fillna(0).clip(min=_MIN_RANKING_WEIGHT)
    return indices.sortby(-(indices.total * weights).sum("observation"))


def _sample_values(series: Series) -> tuple[Series, NDArray[np.intp]]:
    """Return a layout for a sample of the valid values of `series`, and their indices."""
    indices = np.sort(np.random.default_rng(0).permutation(series.size)[:_MAX_VALUES])
    areas = compute_area_weights(series)[indices]
    coords = {"k": indices.astype(float).tolist()}
    return Series(np.zeros((1, len(indices))), coords, series.units, areas=areas), indices
