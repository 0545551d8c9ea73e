"""One configuration's finished runs, from the run store."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sigmatune._support.types import Array
from sigmatune.campaign.run_store import RunTable
from sigmatune.config.configuration import Configuration
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.observations.vectors import MAX_MAGNITUDE
from sigmatune.problem.analysis import find_point_rows

_LENGTH_TOLERANCE = 1e-9
"""The relative round-off in a stored length."""
_POINT_TOLERANCE = 1e-6
"""In parameter scales: the round-off of a point that a method has transformed and back."""


@dataclass(frozen=True)
class SelectedRun:
    """The stored run that represents a point."""

    point: Array
    outputs: Array
    length_fraction: float
    distance: float
    """From the point that it represents, in parameter scales. Zero if it is at that point."""

    @property
    def is_exact(self) -> bool:
        """Whether it is a full-length run at the point itself."""
        return self.length_fraction >= 1 and not self.distance


@dataclass(frozen=True)
class StoredRuns:
    """In the order in which they were run. A forecast is averaged over its start states."""

    points: Array
    """With shape (run, parameter)."""
    outputs: Array
    """With shape (run, output)."""
    length_fractions: Array
    """Each run's length, spin-up included, relative to the configuration's."""

    @classmethod
    def from_tables(cls, configuration: Configuration, *tables: RunTable) -> Self | None:
        """Return the runs of `configuration` in `tables` that have every output, or None."""
        parts = [
            _average_over_start_states(table, configuration)
            for table in tables
            if configuration.name in table.outputs
        ]
        if not parts:
            return None
        points, outputs, lengths = map(np.concatenate, zip(*parts, strict=True))
        is_usable = (np.abs(outputs) < MAX_MAGNITUDE).all(axis=1)
        if not is_usable.any():
            return None
        fractions = lengths[is_usable] / configuration.length
        fractions[np.abs(fractions - 1) < _LENGTH_TOLERANCE] = 1
        return cls(points[is_usable], outputs[is_usable], fractions)

    def select_run(self, point: Array, space: ParameterSpace) -> SelectedRun:
        """Return the longest and latest run at `point` or, if there is none, the nearest.

        The choice never depends on the misfit, which would select for favourable noise.
        """
        distances = np.linalg.norm((self.points - point) / space.constrained_scales, axis=1)
        distances[distances < _POINT_TOLERANCE] = 0
        index = np.lexsort((-np.arange(len(distances)), -self.length_fractions, distances))[0]
        return SelectedRun(
            self.points[index],
            self.outputs[index],
            float(self.length_fractions[index]),
            float(distances[index]),
        )


def _average_over_start_states(
    table: RunTable, configuration: Configuration
) -> tuple[Array, Array, Array]:
    """Return the points in `table` that ran from the most start states, their means and lengths."""
    name = configuration.name
    points, lengths = (table.get_column(key, name) for key in ("parameters", "length"))
    outputs = table.outputs[name]
    if not configuration.is_forecast:
        return points, outputs, lengths
    columns = {key: table.get_column(key, name) for key in ("run_round", "point_index")}
    first_rows = find_point_rows(RunTable(columns))
    counts = np.diff(first_rows, append=len(outputs))
    means = np.add.reduceat(outputs, first_rows) / counts[:, None]
    is_complete = counts == counts.max()
    return points[first_rows][is_complete], means[is_complete], lengths[first_rows][is_complete]
