"""The spatial correlation of a residual, as a smoothed spectrum.

Stationary errors on a grid are nearly uncorrelated in the cosine transform of the flattened grid.
The power at each wavenumber therefore gives the error of any projection, and a finer grid only
adds wavenumbers at which a smooth error has no power.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.fft import dct
lazy from scipy.ndimage import convolve1d

from sigmatune._support.types import Array
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class ResidualSpectrum:
    """The variance of one observation's error at each wavenumber."""

    power: Array
    grid_mask: NDArray[np.bool_] | None
    """Which points of the flattened grid have a value. None if all do."""

    @classmethod
    def estimate(
        cls, residual: Array, directions: Array, grid_mask: NDArray[np.bool_] | None
    ) -> Self | None:
        """Return the spectrum of `residual`, or None if it cannot be told from white noise.

        The fit has removed the error along `directions` (direction, value). The power there is
        inferred from the neighbouring wavenumbers.
        """
        if len(residual) < OPTIONS.min_spectrum_size or not residual.any():
            return None
        lag_product = residual[1:] @ residual[:-1] + np.sum(
            directions[:, 1:] * directions[:, :-1]
        ) * np.mean(residual**2)
        if (
            lag_product / (residual @ residual) * np.sqrt(len(residual))
            < OPTIONS.autocorrelation_score
        ):
            return None
        squares = _compute_cosine_transform(residual, grid_mask) ** 2
        leverages = np.sum(_compute_cosine_transform(directions, grid_mask) ** 2, axis=0)
        freedom = np.maximum(len(residual) / len(squares) - leverages, 0)
        offsets = np.arange(-OPTIONS.spectrum_reach, OPTIONS.spectrum_reach + 1)
        window = 1 / (1 + (offsets / OPTIONS.spectrum_bandwidth) ** 2) ** 2
        smoothed = convolve1d(np.array([squares, freedom]), window, mode="constant")
        return cls(smoothed[0] / np.maximum(smoothed[1], OPTIONS.jitter), grid_mask)

    @property
    def correlation(self) -> float:
        """How many values are equivalent to one that is independent."""
        return float(np.mean(self.power**2) / np.mean(self.power) ** 2)

    def project(self, directions: Array, variance: float, min_power: float) -> Array:
        """Return the covariance of the error along `directions` (direction, value).

        What the residual leaves unexplained of each value's `variance` counts as independent,
        and no wavenumber has less than `min_power`.
        """
        power = np.maximum(self.power + max(0, variance - float(self.power.mean())), min_power)
        transformed = _compute_cosine_transform(directions, self.grid_mask)
        return transformed * power @ transformed.T


def _compute_cosine_transform(values: Array, grid_mask: NDArray[np.bool_] | None) -> Array:
    """Return the orthonormal cosine transform of the last axis, with zeros at masked points."""
    if grid_mask is not None:
        filled = np.zeros((*values.shape[:-1], len(grid_mask)))
        filled[..., grid_mask] = values
        values = filled
    return dct(values, norm="ortho")
