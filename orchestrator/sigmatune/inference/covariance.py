"""Covariances of outputs in low-rank form, and their estimation from time windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from scipy.linalg import block_diag

from sigmatune._support.types import Array

_FOLD_COUNT = 4
"""Blocks of windows in the cross-validation."""
_CHUNK_SIZE = 4096
"""Outputs that are whitened at once, which bounds the temporary memory."""
_MAX_AUTOCORRELATION = 0.8
"""The largest lag-1 autocorrelation that a short series of windows can support."""
_RANK_TOLERANCE = 1e-12
"""Relative eigenvalues below this are round-off."""
_MIN_VARIANCE = 1e-6
"""The least variance of any direction, relative to that of single outputs."""


@dataclass(frozen=True)
class Covariance:
    """The covariance D (1 + U' diag(excess_variances) U) D, which is never formed."""

    scale: Array
    """(output,): the diagonal of D."""
    eigenvectors: Array
    """(rank, output): U, whose rows are orthonormal."""
    excess_variances: Array
    """(rank,)"""
    window_count: int = 0
    """The number of windows from which it was estimated, or 0 if it was stated."""
    windows: Array | None = None
    """(window, output): the anomalies of those windows, in units of D."""

    @classmethod
    def from_sd(cls, sd: Array) -> Self:
        """Return the covariance of independent outputs with standard deviations `sd`."""
        return cls(sd, np.zeros((0, len(sd))), np.zeros(0))

    @classmethod
    def from_windows(cls, windows: Array, pooled: Sequence[Array] = ()) -> Self:
        """Estimate the covariance of `windows.mean(0)`.

        The rows of `windows` are consecutive means over equal periods. `pooled` holds further
        series of such means, with the same variability. Windows are too few to span the outputs
        and are not independent, so the variance along each eigenvector is measured on held-out
        windows, and corrected for its autocorrelation.
        """
        anomalies = np.vstack([series - series.mean(0) for series in (windows, *pooled)])
        lengths = [len(series) for series in (windows, *pooled)]
        sd = anomalies.std(0, ddof=len(lengths))
        floor = _RANK_TOLERANCE * np.abs(windows).max() or 1.0
        sd = np.maximum(sd, np.where(sd > floor, 0, max(sd.max(), floor)))  # constant outputs
        standardized = np.divide(anomalies, sd, out=anomalies)
        eigenvalues, axes = np.linalg.eigh(standardized @ standardized.T)
        kept = np.flatnonzero(eigenvalues > _RANK_TOLERANCE * eigenvalues[-1])[::-1]
        if not len(kept):
            return cls.from_sd(sd)
        scores = axes[:, kept] * np.sqrt(eigenvalues[kept])
        eigenvectors = (scores / eigenvalues[kept]).T @ standardized
        *leading, background = _cross_validate_variances(scores, windows.shape[1])
        shares, rank = _compute_variance_of_mean(scores, lengths), len(leading)
        background *= shares.mean()
        excess = np.maximum(leading * shares[:rank] / background - 1, 0)
        scale = np.sqrt(background)
        return cls(sd * scale, eigenvectors[:rank], excess, len(scores), standardized / scale)

    @classmethod
    def build_block_diagonal(cls, blocks: Sequence[Self]) -> Self:
        """Return the covariance of groups of outputs that are independent of each other."""
        if len(blocks) == 1:
            return blocks[0]
        scale = np.concatenate([block.scale for block in blocks])
        excess = np.concatenate([block.excess_variances for block in blocks])
        eigenvectors = block_diag(*(block.eigenvectors for block in blocks))
        counts = [block.window_count for block in blocks if block.window_count]
        return cls(
            scale, eigenvectors.reshape(len(excess), len(scale)), excess, min(counts, default=0)
        )

    @property
    def sd(self) -> Array:
        """(output,): the square root of the diagonal."""
        return self.scale * np.sqrt(1 + self.excess_variances @ self.eigenvectors**2)

    def add_independent(self, sd: Array) -> Self:
        """Return the sum with independent errors of standard deviations `sd`."""
        if not sd.any():
            return self
        scale = np.hypot(self.scale, sd)
        rows = np.sqrt(self.excess_variances)[:, None] * self.eigenvectors * (self.scale / scale)
        _, singular_values, eigenvectors = np.linalg.svd(rows, full_matrices=False)
        return type(self)(scale, eigenvectors, singular_values**2, self.window_count)

    def scale_variance(self, factor: Array | float) -> Self:
        """Return the covariance with each output's variance multiplied by `factor`."""
        return replace(self, scale=self.scale * np.sqrt(factor))

    def whiten(self, residuals: Array) -> Array:
        """Return `residuals`, whose last axis is the output, transformed to unit covariance."""
        scaled = residuals / self.scale
        if len(self.excess_variances):
            shrinkage = 1 / np.sqrt(1 + self.excess_variances) - 1
            scaled += (scaled @ self.eigenvectors.T * shrinkage) @ self.eigenvectors
        return scaled

    def whiten_compactly(self, *blocks: Array, origin: Array | float = 0) -> Array:
        """Return rows with the inner products of `whiten(vstack(blocks) - origin)`.

        For many outputs they have only as many columns as rows. A row with a NaN stays NaN.
        """
        if len(self.scale) <= _CHUNK_SIZE:
            return self.whiten(np.vstack(blocks) - origin)
        origin, count = np.broadcast_to(origin, self.scale.shape), sum(map(len, blocks))
        gram, scores = np.zeros((count, count)), np.zeros((count, len(self.eigenvectors)))
        for first in range(0, len(origin), _CHUNK_SIZE):
            chunk = slice(first, first + _CHUNK_SIZE)
            scaled = np.vstack([block[:, chunk] for block in blocks])
            scaled -= origin[chunk]
            scaled /= self.scale[chunk]
            gram += scaled @ scaled.T
            scores += scaled @ self.eigenvectors[:, chunk].T
        gram -= scores * (self.excess_variances / (1 + self.excess_variances)) @ scores.T
        eigenvalues, axes = np.linalg.eigh(np.nan_to_num(gram))
        rows = axes * np.sqrt(np.abs(eigenvalues))
        return np.where(np.isnan(np.diag(gram))[:, None], np.nan, rows)

    def estimate_inflation(self, regression_weights: Array, outputs: Array) -> float:
        """Return how far the variance along `regression_weights @ outputs` is understated.

        A fit gives most weight to the directions in which the windows happened to vary little, and
        a model's responses tend to be slower than its weather. So held-out windows are projected
        on that Jacobian, and the variance of their mean is measured there.
        """
        if self.windows is None:
            return 1.0
        count, series, jacobian = len(self.windows), [], regression_weights @ outputs
        jacobian /= self.scale
        for held_out in np.array_split(np.arange(count), _FOLD_COUNT):
            training = Covariance.from_windows(np.delete(self.windows, held_out, axis=0))
            training = training.scale_variance(1 - len(held_out) / count)
            rows = training.whiten_compactly(jacobian, self.windows)
            whitened, windows = rows[: len(jacobian)], rows[len(jacobian) :]
            eigenvalues, axes = np.linalg.eigh(whitened @ whitened.T)
            is_kept = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
            normalizer = axes[:, is_kept] / np.sqrt(eigenvalues[is_kept]) @ axes[:, is_kept].T
            series.append(windows[held_out] @ whitened.T @ normalizer)
        projected = np.concatenate(series)
        projected = (projected - projected.mean(0))[:, projected.std(0) > 0]
        if not projected.size:
            return 1.0
        variance = projected.var(0, ddof=1) * _compute_variance_of_mean(projected, [count])
        return variance.sum() / is_kept.sum()


def _cross_validate_variances(scores: Array, output_count: int) -> Array:
    """Return the variances along the leading eigenvectors, and last that of all other directions.

    Eigenvectors overfit their own windows, `scores` (window, component). So they are computed from
    some blocks of windows and measured on the remaining block. The result never increases.
    """
    blocks = np.array_split(np.arange(len(scores)), _FOLD_COUNT)
    rank = min(len(scores) - len(blocks[0]) - 1, scores.shape[1], output_count - 1)
    squares = np.zeros(scores.shape[1])
    for held_out in blocks:
        training = np.delete(scores, held_out, axis=0)
        axes = np.linalg.svd(training - training.mean(0))[2]
        squares += np.sum(((scores[held_out] - training.mean(0)) @ axes.T) ** 2, axis=0)
    dimensions = np.append(np.ones(rank), output_count - rank)
    variances = np.append(squares[:rank], squares[rank:].sum()) / dimensions / len(scores)
    return np.maximum.accumulate(np.maximum(variances, _MIN_VARIANCE)[::-1])[::-1]


def _estimate_autocorrelation(scores: Array, lengths: Sequence[int]) -> Array:
    """Return each column's lag-1 autocorrelation, corrected for bias and shrunk to the mean.

    The rows of `scores` are consecutive series of `lengths`, each with mean zero.
    """
    products = scores[1:] * scores[:-1]
    products[np.cumsum(lengths[:-1], dtype=int) - 1] = 0
    length = np.mean(lengths)
    sample = np.sum(products, axis=0) / np.sum(scores**2, axis=0)
    corrected = (length * sample + 1) / (length - 4)  # Kendall's bias, -(1 + 4 rho) / length
    mean = np.clip(np.average(corrected, weights=scores.std(0)), 0, _MAX_AUTOCORRELATION)
    # The mean of a time derivative varies far less than its windows, which a negative value shows.
    shrunk = np.where(corrected < 0, corrected + mean, (corrected + mean) / 2)
    return np.clip(shrunk, -_MAX_AUTOCORRELATION, _MAX_AUTOCORRELATION)


def _compute_variance_of_mean(scores: Array, lengths: Sequence[int]) -> Array:
    """Return the variance of the first series' mean over each column's sample variance.

    The rows of `scores` are first-order autoregressions of `lengths`.
    """
    autocorrelation = _estimate_autocorrelation(scores, lengths)

    def compute_share(length: int) -> Array:
        lags = np.arange(1, length)
        return (1 + 2 * np.power.outer(autocorrelation, lags) @ (1 - lags / length)) / length

    length = round(np.mean(lengths))
    return compute_share(lengths[0]) * (length - 1) / (length * (1 - compute_share(length)))
