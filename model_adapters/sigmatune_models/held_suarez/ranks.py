"""Select the core's domain decomposition for a rank count, from a model of its step time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

MAX_IMBALANCE = 2.0
"""Largest accepted ratio of the busiest rank's work to the mean."""
_MIN_LONGITUDES = 16
_CACHE_LINE_VALUES = frozendict(single=16, double=8)
_T42_SECONDS_PER_VECTOR = 0.7e-3
"""One rank's step time at T42 for each vector of a column, on a recent server core."""
_TRUNCATION_EXPONENT = 1.8
"""Of the work per latitude: between the FFT's 1 and the Legendre transform's 2."""
_SYNCHRONIZATION_SECONDS = 10e-6
_GRID_WORK_FRACTION = 0.5
"""Of one rank's step time. The rest is in spectral space."""
_TEAM_OVERHEAD_PER_RANK = 0.3
"""Relative to a rank's work, for each other rank of its group: they exchange halos, and each solves
the implicit system of whole columns."""
_TEAM_BARRIERS_PER_BATCH = 3
_MAX_PAIRS_PER_BATCH = 4


class Decomposition(NamedTuple):
    """The namelist's `groups` of `team` ranks."""

    groups: int
    team: int


@dataclass(frozen=True)
class Grid:
    """The array dimensions that fortran/src/layout.f90 derives from these settings."""

    truncation: int
    levels: int
    precision: str

    @property
    def pair_count(self) -> int:
        """The number of latitudes in one hemisphere."""
        return max(_MIN_LONGITUDES, 1 << (3 * self.truncation).bit_length()) // 4

    @property
    def vector_count(self) -> int:
        """The number of cache lines in a column, which also holds one surface value."""
        return self.levels // _CACHE_LINE_VALUES[self.precision] + 1

    def select_decomposition(self, rank_count: int) -> Decomposition:
        """Return the fastest decomposition of `rank_count` ranks, a balanced one if any is."""
        candidates = [
            Decomposition(rank_count // team, team)
            for team in range(1, self.vector_count + 1)
            if rank_count % team == 0
        ]
        balanced = [candidate for candidate in candidates if self.is_balanced(candidate)]
        return min(balanced or candidates, key=self.estimate_step_seconds)

    def is_balanced(self, decomposition: Decomposition) -> bool:
        """Return whether `decomposition` divides the work within `MAX_IMBALANCE`."""
        rank_count = decomposition.groups * decomposition.team
        return rank_count * self._compute_work_fraction(decomposition) <= MAX_IMBALANCE

    def estimate_step_seconds(self, decomposition: Decomposition) -> float:
        """Estimate the wall time of one step on `decomposition`. Only ratios need be accurate."""
        groups, team = decomposition
        t42 = Grid(42, self.levels, self.precision)
        serial_seconds = (
            _T42_SECONDS_PER_VECTOR
            * self.vector_count
            * (self.pair_count / t42.pair_count)
            * ((self.truncation + 2) / (t42.truncation + 2)) ** _TRUNCATION_EXPONENT
        )
        work_seconds = serial_seconds * self._compute_work_fraction(decomposition)
        overhead_factor = 1 + _TEAM_OVERHEAD_PER_RANK * (team - 1)
        synchronization_count = math.log2(groups * team)
        if team > 1:
            synchronization_count += _TEAM_BARRIERS_PER_BATCH * self._count_batches(groups)
        return work_seconds * overhead_factor + _SYNCHRONIZATION_SECONDS * synchronization_count

    def _count_batches(self, group_count: int) -> int:
        """Return the equal batches of latitude pairs in the largest of `group_count` groups."""
        count = math.ceil(self.pair_count / group_count)
        return min(count // size for size in range(1, _MAX_PAIRS_PER_BATCH + 1) if not count % size)

    def _compute_work_fraction(self, decomposition: Decomposition) -> float:
        """Return the busiest rank's share of a step's work on `decomposition`."""
        groups, team = decomposition
        latitude_fraction = _compute_largest_fraction(self.pair_count, groups)
        wavenumber_fraction = max(1 / groups, 2 / (self.truncation + 3))  # at least that of m = 0
        return _compute_largest_fraction(self.vector_count, team) * (
            _GRID_WORK_FRACTION * latitude_fraction
            + (1 - _GRID_WORK_FRACTION) * wavenumber_fraction
        )


def _compute_largest_fraction(item_count: int, block_count: int) -> float:
    """Return the largest block's share when `item_count` items form `block_count` blocks."""
    return math.ceil(item_count / block_count) / item_count
