"""The interface of the samplers. Points are in physical units; a cost is -2 log of a density."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.method import Method

_OVERSAMPLING_FACTOR, _MAX_DRAW_ATTEMPTS, _SHRINK_FACTOR = 4, 200, 0.9
"""Rejection sampling within the bounds draws extra points, and contracts after each attempt."""


@dataclass(frozen=True)
class Density:
    """The prior, and how the outputs that a sampler is told define the likelihood."""

    compute_prior_cost: Callable[[Array], Array]
    """Maps (point, parameter) to (point,). The cost is infinite outside the bounds."""
    covariance_sqrt: Array
    """Of an initial estimate of the posterior covariance, with shape (parameter, parameter)."""
    output_kind: Literal["cost", "residuals"] = "cost"
    """Whether a point's output is its cost, or whitened residuals whose squares sum to it."""
    target_share: float | None = None
    """The target's fraction of the residuals' variance, if the runs' fraction is a nuisance.
    If None, the posterior is that of the likelihood averaged over the runs' noise."""

    def compute_costs(self, outputs: Array) -> Array:
        """Return the cost of each row of `outputs` (point, output), or infinity if it has NaN."""
        costs = outputs[:, 0] if self.output_kind == "cost" else np.vecdot(outputs, outputs)
        return np.fmin(costs, np.inf)

    def draw_feasible_points(
        self, mean: Array, covariance_sqrt: Array, count: int, random: np.random.Generator
    ) -> Array:
        """Draw `count` points within the bounds from N(`mean`, L L'), with L `covariance_sqrt`.

        The result has shape (count, parameter). It repeats `mean` if too few draws are feasible.
        """
        points, scale = np.zeros((0, len(mean))), 1.0
        for _ in range(_MAX_DRAW_ATTEMPTS):
            normal = random.standard_normal((_OVERSAMPLING_FACTOR * count, len(mean)))
            draws = mean + scale * normal @ covariance_sqrt.T
            points = np.vstack([points, draws[self.compute_prior_cost(draws) < np.inf]])
            if len(points) >= count:
                return points[:count]
            scale *= _SHRINK_FACTOR
        return np.tile(mean, (count, 1))


class Sampler[State](Method[State]):
    @abstractmethod
    def get_draws(self, state: State) -> Array:
        """Return the draws that the last `tell` added to `state`, as (step, chain, parameter)."""

    def get_parameter_spread(self, state: State) -> Array | None:
        """Return the parameters' standard deviations in `state`, if it has no posterior."""
        return None
