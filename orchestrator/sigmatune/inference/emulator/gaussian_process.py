"""The emulator: a Gaussian process through the whitened residuals of all runs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.emulator.hyperparameters import create_prior_kernel, fit_kernel
from sigmatune.inference.emulator.kernel import Kernel, TrainingRuns
from sigmatune.inference.options import OPTIONS


class _Components(NamedTuple):
    """The principal components of the runs."""

    scores: Array
    """(mode, component)"""
    patterns: Array
    """(component, column)"""
    amplitudes: Array
    """(component,): each one's ratio of signal to noise, relative to the kernel's."""


@dataclass(frozen=True)
class Emulator:
    """Predicts a full-length run's expected residual, with its uncertainty.

    All outputs share one kernel, and each principal component of the runs has its own amplitude.
    The emulator needs only the inner products of the residuals, and `compute_run_weights` maps its
    predictions back to the outputs.
    """

    kernel: Kernel
    runs: TrainingRuns
    residuals: Array
    """(run, column): rows with the inner products of the whitened residuals."""
    output_count: int
    best_index: int
    """The run of lowest misfit."""

    @classmethod
    def fit(
        cls,
        points: Array,
        residuals: Array,
        output_count: int,
        *,
        expected_noise: float,
        length_fractions: Array,
        transients: Array,
        log_hyperparameters: Array,
        harmonic_count: int = OPTIONS.harmonic_count,
    ) -> Self:
        """Fit the kernel to the `residuals` at `points` (run, parameter).

        `expected_noise` is a guess of a full-length run's whitened variance. The fit starts from
        `log_hyperparameters`, if they are given. `TrainingRuns` and `Kernel` describe the rest.
        """
        misfits = _compute_mean_squares(residuals, output_count)
        best_index = int(np.argmin(misfits))
        anomalies, center = residuals - residuals[best_index], points[best_index]
        distances = _compute_mean_squares(anomalies, output_count)
        # A run far beyond the others and the target would dominate the likelihood, so it is noise.
        scale = max(1, np.sort(distances)[len(points) // 2], misfits[best_index])
        limit = OPTIONS.outlier_distance_ratio * scale
        outlier_noise = distances * np.clip(distances / limit - 1, 0, 1)
        runs = TrainingRuns(points, length_fractions, transients, distances, outlier_noise)
        kernel = Kernel(log_hyperparameters, center)
        # Where the signal is below the noise the likelihood is flat, and no later run can raise it.
        if not len(log_hyperparameters) or kernel.signal_variance < kernel.noise_variance:
            is_inlier = distances <= limit
            spread = np.mean((points[is_inlier] - center) ** 2) or 1
            signal = float((distances[is_inlier].mean() + expected_noise) / spread)
            kernel = create_prior_kernel(center, signal, expected_noise)
        kernel = replace(kernel, harmonic_count=harmonic_count)
        emulator = cls(kernel, runs, residuals, output_count, best_index)
        if len(points) == 1:
            return emulator
        gram = anomalies @ anomalies.T / output_count
        kernel = fit_kernel(kernel, runs, gram, emulator.independent_output_count, expected_noise)
        return replace(emulator, kernel=kernel)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the mean residuals (point, column) and the outputs' mean variance (point,)."""
        features = self.kernel.compute_features(points)
        projected = self.project_points(points, features)
        variances = self.kernel.compute_variances(features) - np.sum(projected**2, axis=1)
        means = self._mean + projected @ self._coefficients
        return means, np.maximum(variances, 0)

    def predict_components(self, points: Array) -> tuple[Array, Array]:
        """Return the mean residuals (point, column), and the variance along each of `patterns`."""
        features = self.kernel.compute_features(points)
        projected = self.project_points(points, features)
        ratios, amplitudes = self._modes[0][:, None], self._components.amplitudes
        explained = projected**2 @ (amplitudes * (1 + ratios) / (1 + amplitudes * ratios))
        variances = amplitudes * (self.kernel.compute_variances(features)[:, None] - explained)
        return self._mean + projected @ self._coefficients, np.maximum(variances, 0)

    @property
    def misfits(self) -> Array:
        """(run,): the mean squared residual."""
        return _compute_mean_squares(self.residuals, self.output_count)

    @property
    def patterns(self) -> Array:
        """(component, column): the orthonormal principal components of the runs."""
        return self._components.patterns

    def project_points(self, points: Array, features: Array) -> Array:
        """Return the covariance of `points`, which have `features`, with the whitened runs."""
        interaction = self.kernel.compute_interaction(points, self.runs.points)
        return (features @ self._weighted_features.T + interaction) @ self._whitening

    def project_linearization(self, point: Array) -> tuple[Array, Array]:
        """Return the value and gradient's covariance with the whitened runs, and their prior."""
        cross, prior = self.kernel.linearize(point, self.runs.points, self._features)
        return cross @ self._whitening, prior

    def linearize(self, point: Array) -> tuple[Array, Array]:
        """Return the residual and its gradient at `point`, and their covariance for one output.

        The shapes are (1 + parameter, column) and (1 + parameter, 1 + parameter).
        """
        projected, prior = self.project_linearization(point)
        rows = projected @ self._coefficients
        rows[0] += self._mean
        return rows, prior - projected @ projected.T

    def compute_run_weights(self, rows: Array) -> Array:
        """Return (row, run): the combinations of the runs' residuals that equal `rows`."""
        return rows @ self._pseudoinverse

    def predict_left_out(self) -> tuple[Array, Array]:
        """Return each run's residual as the other runs predict it, and its variance (run,)."""
        variances = 1 / np.sum(self._whitening**2, axis=1)
        return self.residuals - variances[:, None] * self._whitening @ self._innovations, variances

    def measure_overconfidence(self) -> float:
        """Return the largest ratio of a left-out run's squared error to its predicted variance.

        Only errors above the best run's misfit count, as smaller ones could not hide a good fit.
        """
        means, variances = self.predict_left_out()
        errors = _compute_mean_squares(means - self.residuals, self.output_count)
        return float((errors / variances)[errors > self.misfits.min()].max(initial=0))

    def build_noise_contrasts(self, for_every_component: bool) -> tuple[Array, Array]:
        """Return combinations (contrast, run) that cancel the signal, and their shares of noise.

        Applied to the runs, each has the covariance of one full-length run times its share, so
        the shares, which increase, sum to the degrees of freedom. They cancel the signal in the
        average output or, if `for_every_component`, also in the strongest principal component.
        """
        amplitude = self._components.amplitudes.max(initial=1) if for_every_component else 1
        noise = self.kernel.noise_variance / self.runs.length_fractions
        others = self._signal + np.diag(self._noise - noise)
        scaled = amplitude * others / np.sqrt(np.outer(noise, noise))
        eigenvalues, eigenvectors = np.linalg.eigh(scaled)
        shares = 1 / (1 + np.maximum(eigenvalues[::-1], 0))
        contrasts = eigenvectors.T[::-1] * np.sqrt(self.runs.length_fractions) * shares[:, None]
        contrasts[:, self.best_index] -= contrasts.sum(1)
        is_kept = shares > OPTIONS.min_noise_share
        return contrasts[is_kept], shares[is_kept]

    @cached_property
    def independent_output_count(self) -> float:
        """The number of independent outputs that the emulator's errors are equivalent to."""
        return count_independent_outputs(self._innovations, self.output_count)

    @cached_property
    def _features(self) -> Array:
        return self.kernel.compute_features(self.runs.points)

    @cached_property
    def _weighted_features(self) -> Array:
        return self._features * self.kernel.feature_variances

    @cached_property
    def _signal(self) -> Array:
        return self.kernel.compute_matrix(self.runs.points, self.runs.points)

    @cached_property
    def _noise(self) -> Array:
        return self.kernel.compute_training_noise(self.runs) + OPTIONS.jitter * np.diag(
            self._signal
        )

    @cached_property
    def _mean(self) -> Array:
        """The prior mean: that of the residuals, weighted by their precision."""
        return np.average(self.residuals, axis=0, weights=1 / self._noise)

    @cached_property
    def _pseudoinverse(self) -> Array:
        return np.linalg.pinv(self.residuals, OPTIONS.jitter)

    @cached_property
    def _modes(self) -> tuple[Array, Array]:
        """Independent combinations of the runs: their ratios of signal to noise, and weights."""
        scales = self._noise**-0.5
        eigenvalues, eigenvectors = np.linalg.eigh(self._signal * np.outer(scales, scales))
        return np.maximum(eigenvalues, 0), scales[:, None] * eigenvectors

    @cached_property
    def _whitening(self) -> Array:
        """(run, mode): W such that W W' is the inverse of the runs' covariance."""
        ratios, modes = self._modes
        return modes / np.sqrt(1 + ratios)

    @cached_property
    def _components(self) -> _Components:
        ratios, modes = self._modes
        left, singular_values, patterns = np.linalg.svd(
            modes.T @ (self.residuals - self._mean), full_matrices=False
        )
        # With many outputs, noise inflates a pattern's norm without roughening its scores.
        noise = self.output_count * np.mean(
            self.kernel.noise_variance / self.runs.length_fractions / self._noise
        )
        shrinkage = np.maximum(1 - noise / np.maximum(singular_values**2, OPTIONS.jitter), 0)
        scores = left * singular_values
        return _Components(
            scores * shrinkage,
            patterns,
            _fit_amplitudes(scores, ratios, self.output_count, len(self.kernel.center)),
        )

    @cached_property
    def _coefficients(self) -> Array:
        """(mode, column): what maps `project_points` to the predicted anomalies."""
        scores, patterns, amplitudes = self._components
        ratios = self._modes[0][:, None]
        return (scores * amplitudes * np.sqrt(1 + ratios) / (1 + amplitudes * ratios)) @ patterns

    @cached_property
    def _innovations(self) -> Array:
        """(run, column): the anomalies after whitening across runs."""
        return self._whitening.T @ (self.residuals - self.residuals[self.best_index])


def _compute_mean_squares(rows: Array, output_count: int) -> Array:
    """Return (row,): the mean square over the `output_count` outputs that `rows` stand for."""
    return np.sum(rows**2, axis=1) / output_count


def _fit_amplitudes(scores: Array, ratios: Array, output_count: int, parameter_count: int) -> Array:
    """Return the most probable factor on the signal-to-noise `ratios` for each column of `scores`.

    Each column also has its own noise variance, at most that of all `output_count` outputs
    together. Both are found by a search over a grid.
    """
    log_amplitudes = np.arange(*OPTIONS.log_amplitude_grid)[:, None]
    log_noises = np.arange(*OPTIONS.log_component_noise_grid)
    log_noises = log_noises[log_noises <= np.log(output_count), None, None]
    variances = np.exp(log_noises) * (1 + np.exp(log_amplitudes) * ratios)
    costs = (1 / variances) @ scores**2 + np.log(variances).sum(2, keepdims=True)
    costs += OPTIONS.log_component_noise_penalty * log_noises
    costs += OPTIONS.log_amplitude_penalty * (parameter_count + 1) * np.abs(log_amplitudes)
    return np.exp(log_amplitudes[costs.min(0).argmin(0), 0])


def count_independent_outputs(samples: Array, output_count: int) -> float:
    """Return the dimension in which random vectors are as orthogonal as the rows of `samples`.

    It is `output_count` for independent outputs of equal variance, and smaller otherwise.
    """
    gram = samples @ samples.T
    products = np.outer(np.diag(gram), np.diag(gram))
    is_pair = ~np.eye(len(gram), dtype=bool) & (products > 0)
    if not is_pair.any():
        return 1
    return float(1 / max(np.mean(gram[is_pair] ** 2 / products[is_pair]), 1 / output_count))
