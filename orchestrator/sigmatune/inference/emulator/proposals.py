"""Metropolis proposals for one half of an ensemble of walkers, shaped by the other half.

Parameters that compensate for each other confine the posterior to a thin, curved valley. A
straight move leaves it, so the moves are made in coordinates in which it is straight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.inference.options import OPTIONS


def propose_moves(
    walkers: Array, others: Array, step: int, random: np.random.Generator
) -> tuple[Array, Array | float]:
    """Return proposals for `walkers`, and the term that they add to the Metropolis cost.

    Even steps are differential evolution along differences of `others`, at random scales. Odd
    steps are autoregressive proposals that leave a Gaussian fit to `others` invariant.
    """
    shear, others = ValleyShear.fit(others)
    walkers = shear.straighten_points(walkers)
    smallest, largest = np.log(OPTIONS.move_sizes)
    sizes = np.minimum(np.exp(random.uniform(smallest, largest, (len(walkers), 1))), 1)
    if step % 2 == 0:
        first, second = random.integers(len(others), size=(2, len(walkers)))
        return shear.restore_points(walkers + sizes * (others[first] - others[second])), 0
    mean, axes, sd = _compute_principal_axes(others)
    scores = (walkers - mean) @ axes.T / sd
    moved = np.sqrt(1 - sizes) * scores + np.sqrt(sizes) * random.standard_normal(scores.shape)
    return shear.restore_points(mean + (moved * sd) @ axes), np.sum(scores**2 - moved**2, axis=1)


@dataclass(frozen=True)
class ValleyShear:
    """Subtracts from each principal score a polynomial in the scores of wider axes.

    The map is triangular, so its Jacobian is constant and cancels in the Metropolis ratio.
    """

    mean: Array
    axes: Array
    """(axis, parameter): the principal axes, widest first."""
    sd: Array
    coefficients: Sequence[Array]
    """Item i, (monomial, axis), predicts the axes after the first i + 1 from those."""

    @classmethod
    def fit(cls, points: Array) -> tuple[Self, Array]:
        """Return the shear that best straightens `points` (point, parameter), and their scores."""
        mean, axes, sd = _compute_principal_axes(points)
        scores, coefficients = (points - mean) @ axes.T / sd, []
        for count in range(1, min(len(OPTIONS.valley_degrees) + 1, len(sd))):
            monomials = _compute_monomials(scores[:, :count])
            coefficients.append(np.linalg.lstsq(monomials, scores[:, count:])[0])
            scores[:, count:] -= monomials @ coefficients[-1]
        return cls(mean, axes, sd, coefficients), scores

    def straighten_points(self, points: Array) -> Array:
        """Return the sheared scores of `points`."""
        scores = (points - self.mean) @ self.axes.T / self.sd
        for count, coefficients in enumerate(self.coefficients, 1):
            scores[:, count:] -= _compute_monomials(scores[:, :count]) @ coefficients
        return scores

    def restore_points(self, scores: Array) -> Array:
        """Invert `straighten_points`."""
        restored = scores.copy()
        for count, coefficients in enumerate(self.coefficients, 1):
            restored[:, count:] += _compute_monomials(scores[:, :count]) @ coefficients
        return self.mean + (restored * self.sd) @ self.axes


def _compute_principal_axes(points: Array) -> tuple[Array, Array, Array]:
    """Return the mean of `points`, their axes (axis, parameter), and their sd along each."""
    mean = points.mean(0)
    _, singular_values, axes = np.linalg.svd(points - mean, full_matrices=False)
    return mean, axes, np.maximum(singular_values / np.sqrt(len(points)), np.finfo(float).eps)


def _compute_monomials(scores: Array) -> Array:
    """Return (point, monomial): the products of columns of `scores`, up to the valley's degree."""
    factors = np.vstack([np.ones(len(scores)), np.clip(scores.T / OPTIONS.max_valley_score, -1, 1)])
    return factors[_list_factor_indices(scores.shape[1])].prod(1).T


@cache
def _list_factor_indices(axis_count: int) -> NDArray[np.intp]:
    """Return (monomial, degree): indices into a constant followed by `axis_count` scores."""
    degree = OPTIONS.valley_degrees[axis_count - 1]
    return np.array([*combinations_with_replacement(range(axis_count + 1), degree)])
