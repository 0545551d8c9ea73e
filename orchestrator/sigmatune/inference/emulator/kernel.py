"""The covariance function that all outputs share, and its likelihood.

The kernel is a sum of three parts, each with one relevance for each parameter: a linear part,
smooth main effects (a square and a Fourier series in each parameter), and a squared-exponential
interaction.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.linalg import lapack

from sigmatune._support.types import Array
from sigmatune.inference.options import OPTIONS

SCALAR_COUNT = 6
"""The hyperparameters after the three groups of relevances, in the order of the indices below."""
QUADRATIC, INTERACTION, ROUGHNESS, NOISE, DISTANCE_NOISE, TRANSIENT = range(-SCALAR_COUNT, 0)


@dataclass(frozen=True)
class TrainingRuns:
    """What the kernel knows about each run, apart from its outputs."""

    points: Array
    """(run, parameter), in search coordinates."""
    length_fractions: Array
    """(run,): the averaging period, relative to that of a full-length run."""
    transients: Array
    """(run,): the squared bias if a shortened spin-up had left the start state's climate intact."""
    output_distances: Array
    """(run,): the mean squared whitened difference from the outputs of the best run."""
    outlier_variances: Array
    """(run,): further noise, which is zero except for runs that are far from all others."""

    def select(self, indices: NDArray[np.intp]) -> Self:
        """Return the runs at `indices`."""
        return type(self)(**{name: array[indices] for name, array in vars(self).items()})


@dataclass(frozen=True)
class Kernel:
    """A prior covariance of one whitened output between points."""

    log_hyperparameters: Array
    """The linear, main-effect and interaction relevances, and then `SCALAR_COUNT` scalars."""
    center: Array
    """(parameter,): the point at which the linear part vanishes."""
    harmonic_count: int = OPTIONS.harmonic_count
    """The Fourier terms in each main effect."""

    @property
    def noise_variance(self) -> float:
        """The variance of one whitened output of a full-length run near the best run."""
        return float(self._values[NOISE])

    @property
    def relative_resolution(self) -> float:
        """By what factor the finest scale of a main effect is below the default kernel's."""
        return self.harmonic_count / OPTIONS.harmonic_count

    @property
    def signal_variance(self) -> float:
        """The prior variance of one whitened output's expected value at `center`."""
        return float(self.compute_variances(self.compute_features(self.center[None]))[0])

    def compute_noise(self, output_distances: Array, length_fractions: Array | float = 1) -> Array:
        """Return each run's noise variance. Distant runs count less, so the fit is local."""
        distant = self._values[DISTANCE_NOISE] * output_distances
        return self.noise_variance / length_fractions + distant

    def compute_training_noise(self, runs: TrainingRuns) -> Array:
        """Return the noise variance of each of `runs`."""
        noise = self.compute_noise(runs.output_distances, runs.length_fractions)
        return noise + self._values[TRANSIENT] * runs.transients + runs.outlier_variances

    def compute_matrix(self, first: Array, second: Array) -> Array:
        """Return the covariance between the rows of `first` and the rows of `second`."""
        weighted = self.compute_features(first) * self.feature_variances
        return weighted @ self.compute_features(second).T + self.compute_interaction(first, second)

    def compute_variances(self, features: Array) -> Array:
        """Return the prior variance at the points that have `features` (point, feature)."""
        return features**2 @ self.feature_variances + self._values[INTERACTION]

    def compute_features(self, points: Array) -> Array:
        """Return (point, feature): 1, the offsets from `center`, squares, cosines and sines."""
        offsets = points - self.center
        phases = (offsets[:, :, None] * self._frequencies).reshape(len(points), -1)
        return np.hstack(
            [np.ones((len(points), 1)), offsets, offsets**2, np.cos(phases), np.sin(phases)]
        )

    @cached_property
    def feature_variances(self) -> Array:
        """(feature,): the prior variance of each feature's coefficient."""
        linear, main, _ = self._relevances
        harmonics = np.outer(main, self._spectrum).ravel()
        return np.concatenate(
            [[linear.sum()], linear, self._values[QUADRATIC] * main, harmonics, harmonics]
        )

    def compute_interaction(self, first: Array, second: Array) -> Array:
        """Return the squared-exponential part between the rows of `first` and of `second`."""
        first, second = (
            (rows - self.center) * np.sqrt(self._relevances[2]) for rows in (first, second)
        )
        exponent = first @ second.T - np.sum(first**2, 1)[:, None] / 2 - np.sum(second**2, 1) / 2
        return self._values[INTERACTION] * np.exp(exponent)

    def linearize(self, point: Array, others: Array, other_features: Array) -> tuple[Array, Array]:
        """Return covariances of the value and the gradient at `point`.

        The first, (1 + parameter, other), is with the values at `others`, whose features are
        `other_features`. The second, (1 + parameter, 1 + parameter), is among themselves.
        """
        count, precisions = len(point), self._relevances[2]
        values = self.compute_features(point[None])[0]
        cosines, sines = values[1 + 2 * count :].reshape(2, count, -1)
        derivatives = np.concatenate(
            [
                np.ones(count),
                2 * (point - self.center),
                *(-sines * self._frequencies),
                *(cosines * self._frequencies),
            ]
        )
        features = np.zeros((1 + count, len(values)))
        features[0] = values
        features[1 + _get_feature_owners(count, self.harmonic_count), np.arange(1, len(values))] = (
            derivatives
        )
        weighted = features * self.feature_variances
        interaction = self.compute_interaction(point[None], others)
        slopes = ((others - point) * precisions).T
        cross = weighted @ other_features.T + np.vstack([interaction, interaction * slopes])
        own = np.diag(self._values[INTERACTION] * np.append(1, precisions))
        return cross, weighted @ features.T + own

    def compute_likelihood(
        self, runs: TrainingRuns, gram: Array, features: Array
    ) -> tuple[float, Array]:
        """Return -2 log likelihood for each output, and its gradient in the hyperparameters.

        `gram` (run, run) is the mean product of the runs' output anomalies, and `features` are
        those of `runs.points`.
        """
        interaction = self.compute_interaction(runs.points, runs.points)
        signal = (features * self.feature_variances) @ features.T + interaction
        noise = self.compute_training_noise(runs)
        matrix = signal + np.diag(noise + OPTIONS.jitter * np.diag(signal))
        factor, status = lapack.dpotrf(matrix, lower=True)
        if status:
            return np.inf, np.zeros(len(self.log_hyperparameters))
        inverse_factor = lapack.dtrtri(factor, lower=True)[0]
        whitened_gram = inverse_factor @ gram @ inverse_factor.T
        sensitivity = inverse_factor.T @ (np.eye(len(gram)) - whitened_gram) @ inverse_factor

        count = len(self.center)
        by_feature = self.feature_variances * np.sum(features * (sensitivity @ features), 0)
        by_square = by_feature[1 + count : 1 + 2 * count]
        by_harmonic = by_feature[1 + 2 * count :].reshape(2, count, -1).sum(0)
        linear, _, precisions = self._relevances
        weighted, offsets = sensitivity * interaction, runs.points - self.center
        spreads = weighted.sum(1) @ offsets**2 - np.sum(offsets * (weighted @ offsets), 0)
        spectrum_slopes = np.log(self._harmonics) - self._spectrum @ np.log(self._harmonics)
        gradient = np.concatenate([
            by_feature[1 : 1 + count] + by_feature[0] * linear / linear.sum(),
            by_square + by_harmonic.sum(1),
            -precisions * spreads,
            np.zeros(SCALAR_COUNT),
        ])  # fmt: skip
        gradient[QUADRATIC] = by_square.sum()
        gradient[INTERACTION] = weighted.sum()
        gradient[ROUGHNESS] = by_harmonic.sum(0) @ spectrum_slopes
        gradient[NOISE] = self.noise_variance * np.diag(sensitivity) @ (1 / runs.length_fractions)
        gradient[DISTANCE_NOISE] = (
            self._values[DISTANCE_NOISE] * np.diag(sensitivity) @ runs.output_distances
        )
        gradient[TRANSIENT] = self._values[TRANSIENT] * np.diag(sensitivity) @ runs.transients
        return np.trace(whitened_gram) + 2 * np.log(np.diag(factor)).sum(), gradient

    @cached_property
    def _values(self) -> Array:
        return np.exp(self.log_hyperparameters)

    @cached_property
    def _relevances(self) -> Array:
        return self._values[:-SCALAR_COUNT].reshape(3, -1)

    @cached_property
    def _harmonics(self) -> Array:
        return np.arange(1.0, self.harmonic_count + 1)

    @cached_property
    def _frequencies(self) -> Array:
        return 2 * np.pi * self._harmonics / OPTIONS.main_effect_period

    @cached_property
    def _spectrum(self) -> Array:
        """(harmonic,): each harmonic's share of a main effect's variance, a power law."""
        powers = self._harmonics ** self.log_hyperparameters[ROUGHNESS]
        return powers / powers.sum()


@cache
def _get_feature_owners(parameter_count: int, harmonic_count: int) -> NDArray[np.intp]:
    """Return the index of the parameter on which each feature after the constant depends."""
    indices = np.arange(parameter_count)
    return np.concatenate([indices, indices, np.tile(np.repeat(indices, harmonic_count), 2)])
