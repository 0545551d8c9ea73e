"""Ensemble transform Kalman inversion: a fixed number of members, however many parameters."""

from dataclasses import dataclass

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.kalman.uki import MAX_SQUARED_RADIUS


@dataclass(frozen=True)
class RandomSubspaceDesign:
    member_count: int

    def draw_points(self, parameter_count: int, random: np.random.Generator) -> Array:
        """Return a control member, and others with exact moments in a subspace drawn by `random`.

        A new subspace in each round frees the search from the span of the first ensemble.
        """
        perturbed_count = self.member_count - 1
        rank = min(perturbed_count - 1, parameter_count)
        draws = random.standard_normal((perturbed_count, rank))
        mixing = np.linalg.qr(draws - draws.mean(0))[0]
        subspace = np.linalg.qr(random.standard_normal((parameter_count, rank)))[0]
        spread = np.sqrt(perturbed_count * min(1, MAX_SQUARED_RADIUS / rank))  # as for sigma points
        return np.concatenate([np.zeros((1, parameter_count)), spread * mixing @ subspace.T])
