"""Two-dimensional views of an observation that has two or more axes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Self

import numpy as np

from sigmatune._support.types import Array
from sigmatune.observations.vectors import unflatten_observations
from sigmatune.problem.comparison import ObservationComparison, Stage

_MAX_SLICES = 4
"""Up to this many levels or seasons get a view each. More are averaged."""


@dataclass(frozen=True)
class FieldView:
    """Arrays have an axis for each of `coords`, with NaN where the target has no data."""

    observation: ObservationComparison
    coords: Mapping[str, list[float]]
    target: Array
    biases: Mapping[Stage, Array]
    weights: Array
    """By area, with zeros where the target has no data."""
    selection: Mapping[str, float | None] = frozendict()
    """The coordinate value of each removed axis, or None if it was averaged over."""

    @classmethod
    def from_observation(cls, observation: ObservationComparison) -> Self:
        """Return all of `observation`, on its own axes."""
        rows = np.array([observation.target, observation.weights, *observation.biases.values()])
        target, weights, *biases = unflatten_observations(rows, {"": observation.layout})[""].values
        by_stage = dict(zip(observation.biases, biases, strict=True))
        return cls(observation, observation.layout.coords, target, by_stage, np.nan_to_num(weights))

    def compute_rmse(self, stage: Stage) -> float:
        """Return the area-weighted root mean square of the bias of `stage` in this view."""
        return float(np.nansum(self.weights * self.biases[stage] ** 2) / self.weights.sum()) ** 0.5

    def reduce_axis(self, name: str, index: int | None = None) -> Self:
        """Return the view at `index` of the axis `name`, or else its weighted mean over that."""
        axis, indices = [*self.coords].index(name), slice(None) if index is None else [index]
        weights = np.moveaxis(self.weights, axis, 0)[indices]

        def compute_mean(values: Array) -> Array:
            with np.errstate(invalid="ignore"):  # a point with no data becomes NaN
                terms = weights * np.moveaxis(values, axis, 0)[indices]
                return np.nansum(terms, axis=0) / weights.sum(axis=0)

        return replace(
            self,
            coords={key: points for key, points in self.coords.items() if key != name},
            target=compute_mean(self.target),
            biases={stage: compute_mean(values) for stage, values in self.biases.items()},
            weights=weights.sum(axis=0),
            selection={**self.selection, name: None if index is None else self.coords[name][index]},
        )


def list_views(observation: ObservationComparison) -> list[FieldView]:
    """Return the views of `observation`, most informative first.

    Axes of one point are dropped, so that a view has two axes only if the observation needs them.
    """
    whole = FieldView.from_observation(observation)
    for name, points in observation.layout.coords.items():
        if len(points) == 1:
            whole = whole.reduce_axis(name, 0)
    names = [*whole.coords]
    views = _remove_axes(whole, names[:-2])
    if {"lev", "lat", "lon"} <= {*names} and len(whole.coords["lev"]) > _MAX_SLICES:
        sections = _remove_axes(whole.reduce_axis("lon"), names[:-3])
        views = sections + views
    return [view for view in views if view.weights.any()]


def _remove_axes(view: FieldView, names: list[str]) -> list[FieldView]:
    """Remove the axes `names` from `view`: by slicing if that gives few views, or by averaging."""
    sizes = [len(view.coords[name]) for name in names]
    selections = (
        product(*map(range, sizes)) if prod(sizes) <= _MAX_SLICES else [[None] * len(names)]
    )
    views = []
    for indices in selections:
        reduced = view
        for name, index in zip(names, indices, strict=True):
            reduced = reduced.reduce_axis(name, index)
        views.append(reduced)
    return views
