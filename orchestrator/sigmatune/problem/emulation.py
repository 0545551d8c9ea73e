"""`open_emulator`: predictions, sensitivities and validation from a campaign's long runs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import xarray as xr

from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.types import Array
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.emulator.failures import find_usable_runs
from sigmatune.inference.exploration.observation_emulator import FOLD_COUNT, ObservationEmulator
from sigmatune.inference.exploration.sobol import SAMPLE_COUNT, compute_sobol_indices
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.observations.vectors import (
    Observations,
    Series,
    get_observation_indices,
    unflatten_observations,
)
lazy from sigmatune.problem.calibrator import Calibrator

_ROUND_OFF = 1e-9


class CampaignEmulator:
    """Emulates each observation of `layout` from runs at `values` (run, parameter).

    `outputs` has shape (run, output). `weights` gives each output's share of its observation,
    by default its area. Runs with non-finite outputs or fill values are left out.
    """

    def __init__(
        self,
        space: ParameterSpace,
        layout: Observations,
        values: Array,
        outputs: Array,
        weights: Array | None = None,
    ) -> None:
        is_usable = _find_regular_runs(outputs)
        min_count = max(FOLD_COUNT, len(space.names) + 2)
        if is_usable.sum() < min_count:
            raise InputError(
                f"An emulator of {len(space.names)} parameters needs at least {min_count} finished "
                f"full-length long runs, but there are {is_usable.sum()}."
            )
        self._space, self._layout = space, layout
        self._coordinates = SearchCoordinates.from_space(space).expand_to(values[is_usable])
        self._points = self._coordinates.to_points(values[is_usable])
        weights = _get_areas(layout) if weights is None else weights
        indices = get_observation_indices(layout)
        self._emulators = {
            label: ObservationEmulator(
                self._points, outputs[is_usable][:, indices == index], weights[indices == index]
            )
            for index, label in enumerate(layout)
        }

    @classmethod
    def from_calibrator(cls, calibrator: Calibrator) -> Self:
        """Return the emulator of `calibrator`'s runs, whose one observation is `output`."""
        if not (problem := calibrator.problem) or not calibrator.evaluations:
            raise InputError("The calibrator has not been told any run yet.")
        values, outputs = map(np.vstack, zip(*calibrator.evaluations, strict=True))
        series = Series(problem.target[None], {"k": [*map(float, range(len(problem.target)))]})
        return cls(problem.space, {"output": series}, values, outputs, problem.noise.sd**-2)

    @property
    def run_count(self) -> int:
        return len(self._points)

    @property
    def skills(self) -> dict[str, float]:
        """By observation, the share of the runs' variance that held-out predictions explain."""
        return {label: emulator.skill for label, emulator in self._emulators.items()}

    def predict(self, parameters: Mapping[str, ArrayLike]) -> dict[str, xr.Dataset]:
        """Return, by observation, the `value` of a run at `parameters` and its `sd`.

        A parameter that is left out is at its start. Sequences give the results a dimension
        `point`. `is_extrapolated` says whether a parameter is outside the range of the runs.
        """
        values = self._build_values(parameters)
        points, (lower, upper) = self._coordinates.to_points(np.atleast_2d(values)), self._box
        is_outside = ((points < lower - _ROUND_OFF) | (points > upper + _ROUND_OFF)).any(axis=1)
        datasets = {}
        for label, emulator in self._emulators.items():
            layout = self._layout[label]
            dataset = xr.Dataset({"is_extrapolated": ("point", is_outside)}, layout.coords)
            for name, rows in zip(("value", "sd"), emulator.predict(points), strict=True):
                array = unflatten_observations(rows, {label: layout})[label].values
                dataset[name] = (("point", *layout.coords), array, {"units": layout.units})
            datasets[label] = dataset if values.ndim == 2 else dataset.isel(point=0)
        return datasets

    @cached_property
    def sobol_indices(self) -> xr.Dataset:
        """`first_order` and `total` by (observation, parameter), and the cross-validated `skill`.

        They divide the variance over the ranges `lower` to `upper` that the runs span.
        """
        return self.estimate_sobol_indices(SAMPLE_COUNT)

    def estimate_sobol_indices(self, sample_count: int) -> xr.Dataset:
        """Return `sobol_indices` from `sample_count` quasi-random points, a power of two."""
        indices = [
            compute_sobol_indices(emulator.predict_components, self._box, sample_count)
            for emulator in self._emulators.values()
        ]
        first_order, total = np.swapaxes(indices, 0, 1)
        lower, upper = self._coordinates.to_values(self._box)
        variables = {
            "first_order": (("observation", "parameter"), first_order),
            "total": (("observation", "parameter"), total),
            "skill": ("observation", [*self.skills.values()]),
            "lower": ("parameter", lower),
            "upper": ("parameter", upper),
        }
        return xr.Dataset(
            variables, {"observation": [*self._layout], "parameter": self._space.names}
        )

    def cross_validate(self, label: str) -> tuple[Array, Array]:
        """Return the runs' values of observation `label`, and their held-out predictions.

        Both have shape (run, value).
        """
        emulator = self._emulators[resolve_name(label, self._emulators, "observation")]
        return emulator.outputs, emulator.held_out_predictions

    @property
    def _box(self) -> Array:
        """(2, parameter): the range of the runs, in search coordinates."""
        return np.array([self._points.min(axis=0), self._points.max(axis=0)])

    def _build_values(self, parameters: Mapping[str, ArrayLike]) -> Array:
        """Return `parameters` as (parameter,), or as (point, parameter) if any is a sequence."""
        if not hasattr(parameters, "items"):  # a pandas DataFrame has them too
            raise InputError("parameters: expected a mapping from names to values.")
        space = self._space
        columns: dict[str, ArrayLike] = dict(zip(space.names, space.start_values, strict=True))
        columns |= {resolve_name(key, space.names, "parameter"): x for key, x in parameters.items()}
        try:
            values = np.stack(np.broadcast_arrays(*columns.values()), axis=-1).astype(float)
        except ValueError:
            raise InputError("parameters: expected numbers, or sequences of one length.") from None
        if values.ndim > 2 or not (space.compute_prior_cost(np.atleast_2d(values)) < np.inf).all():
            raise InputError("parameters: expected numbers or sequences within their bounds.")
        return values


def _find_regular_runs(outputs: Array) -> NDArray[np.bool_]:
    """Return which rows of `outputs` are finite and hold no fill value."""
    if not (is_finite := np.isfinite(outputs).all(axis=1)).any():
        return is_finite
    median = np.median(outputs[is_finite], axis=0)
    spread = np.median(np.abs(outputs[is_finite] - median), axis=0)
    return find_usable_runs(outputs, median, np.maximum(spread, spread.mean() or 1))


def _get_areas(layout: Observations) -> Array:
    """Return the area of each output of `layout`, or 1 where its observation has no areas."""
    return np.concatenate(
        [
            np.ones(series.size)
            if series.areas is None
            else series.areas[series.valid_mask].ravel()
            for series in layout.values()
        ]
    )
