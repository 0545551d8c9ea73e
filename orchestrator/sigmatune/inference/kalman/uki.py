"""Unscented Kalman inversion (Huang, Schneider and Stuart 2022): 2N + 1 sigma points."""

import numpy as np

from sigmatune._support.types import Array

MAX_SQUARED_RADIUS = 4
"""Sigma points lie at most two standard deviations from the mean."""


class SigmaPointDesign:
    def draw_points(self, parameter_count: int, random: np.random.Generator) -> Array:
        """Return the points of eqs. 4 and 6 of the multi-time paper, for N = `parameter_count`.

        They lie at c = a sqrt(N) with a = min(sqrt(4 / N), 1), and each has weight 1 / (2 c^2).
        """
        axes = np.sqrt(min(MAX_SQUARED_RADIUS, parameter_count)) * np.eye(parameter_count)
        return np.concatenate([np.zeros((1, parameter_count)), axes, -axes])
