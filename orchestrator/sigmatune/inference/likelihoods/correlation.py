"""The correlation-integral likelihood (Haario, Kalachev and Hakkarainen 2015).

An epoch is a sample of points from the attractor. The feature vector of two epochs is the fraction
of their pairs of points within each of several radii, and is approximately Gaussian. Its mean and
covariance are estimated from all pairs of training epochs. A new sample is scored by its feature
vector with a random training epoch.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
lazy from scipy.spatial.distance import cdist
lazy from scipy.special import chdtr

from sigmatune._support.types import Array
from sigmatune.inference.likelihoods.distances import PointCloud

_MAX_RADIUS_SAMPLE_SIZE = 1000
"""Points per epoch from whose distances the radii are chosen."""
_MAX_RADIUS_QUANTILE = 0.9
"""The fraction of pairs within the largest radius."""
_MIN_RADIUS_PAIR_COUNT, _MIN_RADIUS_MAX_QUANTILE = 100, 0.1
"""The smallest radius has enough pairs for a Gaussian count, but at most this fraction."""
_RANK_TOLERANCE = 1e-12
"""Eigenvalues of the features' correlation matrix below this fraction of the largest are zero."""
_KOLMOGOROV_CRITICAL_VALUE = 1.36
"""At the 5% significance level."""


@dataclass(frozen=True)
class CorrelationIntegral:
    """A likelihood trained on `epochs`. Each space, such as s or ds/dt, has its own radii."""

    epochs: Sequence[Array]
    """For each space, an array with shape (epoch, point, dimension)."""
    radii: int = 10
    """The number of radii in each space."""
    threads: int = 1
    comm: Any = None
    """An mpi4py communicator, all of whose ranks make the same calls."""
    stored_training: Array | None = field(default=None, kw_only=True)
    """The `training` of an instance with the same `input_digest`, which saves computing it."""

    @cached_property
    def input_digest(self) -> str:
        """A digest of `epochs` and `radii`, which determine `training`."""
        digest = hashlib.sha256(repr([self.radii, *map(np.shape, self.epochs)]).encode())
        for space in self.epochs:
            digest.update(np.ascontiguousarray(space, dtype=float))
        return digest.hexdigest()

    def residuals(self, sample: Sequence[Array], random: np.random.Generator) -> Array:
        """Return the whitened feature vector of `sample`, whose squares sum to its cost.

        `sample` has a (point, dimension) array for each space. `random` selects the epoch.
        """
        clouds = [
            PointCloud(points / scale) for points, scale in zip(sample, self._scales, strict=True)
        ]
        training_clouds = self._clouds[random.integers(len(self._clouds))]
        return self._whiten_features(self._compute_features(clouds, training_clouds))

    def log_likelihood(self, sample: Sequence[Array], random: np.random.Generator) -> float:
        """Return the log likelihood, up to a constant, of `residuals(sample, random)`."""
        return -0.5 * float(np.sum(self.residuals(sample, random) ** 2))

    @cached_property
    def training(self) -> Array:
        """The feature vectors of all pairs of epochs, with shape (pair, feature)."""
        if self.stored_training is not None:
            return self.stored_training
        return np.array([self._compute_features(*pair) for pair in combinations(self._clouds, 2)])

    @property
    def size(self) -> int:
        """The number of residuals."""
        return self._whitening[1].shape[1]

    @property
    def normality(self) -> tuple[float, float]:
        """The Kolmogorov-Smirnov distance of the training costs from chi-square, and its limit.

        The pairs are not independent, so the limit uses the number of epochs as the sample size.
        """
        residuals = self._whiten_features(self.training)
        expected_cdf = chdtr(residuals.shape[1], np.sort(np.sum(residuals**2, axis=1)))
        empirical_cdf = (np.arange(len(expected_cdf)) + 0.5) / len(expected_cdf)
        distance = np.abs(expected_cdf - empirical_cdf).max()
        return float(distance), _KOLMOGOROV_CRITICAL_VALUE / len(self._clouds) ** 0.5

    def _compute_features(self, first: Sequence[PointCloud], second: Sequence[PointCloud]) -> Array:
        """Return eq. 1 for the epochs `first` and `second`, concatenated over the spaces."""
        fractions = [
            a.count_pairs(b, radii, self.threads, self.comm) / (len(a.points) * len(b.points))
            for a, b, radii in zip(first, second, self._radius_values, strict=True)
        ]
        return np.concatenate(fractions)

    def _whiten_features(self, features: Array) -> Array:
        """Map `features` (..., feature) to residuals, which are N(0, I) for the training data."""
        mean, whitening_matrix = self._whitening
        return (features - mean) @ whitening_matrix

    @cached_property
    def _whitening(self) -> tuple[Array, Array]:
        """The mean of the training features, and their whitening matrix (feature, residual)."""
        sd = self.training.std(0)
        sd[sd == 0] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov((self.training / sd).T)))
        is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
        matrix = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]) / sd[:, None]
        return self.training.mean(0), matrix

    @cached_property
    def _scales(self) -> list[Array]:
        """For each space, the standard deviation of each dimension, or 1 if it is constant."""
        return [np.where(sd > 0, sd, 1) for sd in (space.std((0, 1)) for space in self.epochs)]

    @cached_property
    def _clouds(self) -> list[list[PointCloud]]:
        """The scaled training points, indexed by epoch and space."""
        scaled = [space / scale for space, scale in zip(self.epochs, self._scales, strict=True)]
        return [[PointCloud(points) for points in epoch] for epoch in zip(*scaled, strict=True)]

    @cached_property
    def _radius_values(self) -> list[Array]:
        """For each space, a geometric sequence between two quantiles of the distances."""
        values: list[Array] = []
        for a, b in zip(self._clouds[0], self._clouds[-1], strict=True):
            stride = math.ceil(len(a.points) / _MAX_RADIUS_SAMPLE_SIZE)
            distances = cdist(a.points[::stride], b.points[::stride])
            min_quantile = min(_MIN_RADIUS_MAX_QUANTILE, _MIN_RADIUS_PAIR_COUNT / distances.size)
            limits = np.quantile(distances[distances > 0], [min_quantile, _MAX_RADIUS_QUANTILE])
            values.append(np.geomspace(limits[0], limits[1], self.radii))
        return values
