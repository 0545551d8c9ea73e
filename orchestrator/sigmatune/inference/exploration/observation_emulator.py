"""An emulator of one observation in its own units, with cross-validated errors."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.emulator.gaussian_process import Emulator

FOLD_COUNT = 5
_SIGNAL_TO_NOISE = 10.0
"""The initial guess of the runs' spread over one run's noise. The kernel's fit corrects it."""


class _Fit(NamedTuple):
    emulator: Emulator
    origin: Array
    """(value,)"""
    basis: Array
    """(column, value): maps the emulator's columns to anomalies in the observation's units."""

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the means (point, value), and a run's variance (point,) relative to the others."""
        means, variances = self.emulator.predict(points)
        noise = self.emulator.kernel.compute_noise(np.sum(means**2, axis=1) / len(self.origin))
        column_scale = np.sum(self.basis**2) / len(self.basis)
        return self.origin + means @ self.basis, (variances + noise) * column_scale


@dataclass(frozen=True)
class ObservationEmulator:
    """Needs no target. `points` are in search coordinates."""

    points: Array
    """(run, parameter)"""
    outputs: Array
    """(run, value)"""
    weights: Array
    """(value,): each value's share of a squared distance, such as its area."""

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the mean and standard deviation of a run at each of `points`: (point, value).

        The Gaussian process says how the error varies between points, and cross-validation sets
        its size for each value.
        """
        means, variances = self._fit.predict(points)
        held_out_means, held_out_variances = self._held_out
        ratios = np.mean((self.outputs - held_out_means) ** 2 / held_out_variances[:, None], axis=0)
        return means, np.sqrt(np.outer(variances, ratios))

    def predict_components(self, points: Array) -> Array:
        """Return (point, component), whose distances are proportional to the weighted outputs'."""
        return self._fit.emulator.predict(points)[0]

    @property
    def held_out_predictions(self) -> Array:
        """(run, value): each run as predicted by an emulator that was fitted without its fold."""
        return self._held_out[0]

    @property
    def skill(self) -> float:
        """The fraction of the runs' weighted variance that held-out predictions explain."""
        error = np.mean((self.outputs - self.held_out_predictions) ** 2, axis=0) @ self.weights
        variance = np.ptp(self.outputs, axis=0).any() and self.outputs.var(0) @ self.weights
        return float(1 - error / variance) if variance else np.nan

    @cached_property
    def _fit(self) -> _Fit:
        return _fit_emulator(self.points, self.outputs, self.weights)

    @cached_property
    def _held_out(self) -> tuple[Array, Array]:
        """The means (run, value) and relative variances (run,) of the held-out predictions."""
        means, variances = np.empty_like(self.outputs), np.empty(len(self.outputs))
        folds = np.random.default_rng(0).permutation(len(self.outputs)) % FOLD_COUNT
        for fold in np.unique(folds):
            is_held_out = folds == fold
            fit = _fit_emulator(self.points[~is_held_out], self.outputs[~is_held_out], self.weights)
            means[is_held_out], variances[is_held_out] = fit.predict(self.points[is_held_out])
        return means, variances


def _fit_emulator(points: Array, outputs: Array, weights: Array) -> _Fit:
    """Fit a Gaussian process to the anomalies of `outputs` (run, value), scaled by `weights`."""
    origin = np.median(outputs, axis=0)
    weighted = (outputs - origin) * np.sqrt(weights)
    unit = np.sqrt(np.mean(weighted**2)) / _SIGNAL_TO_NOISE or 1
    basis, triangle = np.linalg.qr(weighted.T / unit)
    emulator = Emulator.fit(
        points,
        triangle.T,
        len(origin),
        expected_noise=1,
        length_fractions=np.ones(len(points)),
        transients=np.zeros(len(points)),
        log_hyperparameters=np.zeros(0),
    )
    return _Fit(emulator, origin, basis.T * unit / np.sqrt(weights))
