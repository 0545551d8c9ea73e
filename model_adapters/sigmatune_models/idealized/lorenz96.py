"""Lorenz (1996): the two-scale system, and a reduced one with a closure for its fast scale.

Both provide the statistics of the slow variables X, so that either can be the other's truth.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from sigmatune.model import Array, ObservationSpec, jit_compile, jit_inline
from sigmatune_models.idealized.systems import Batch, System, SystemSettings, integrate_rk4

_MOMENTS = ["X", "XX", "XXX", "XX1", "XX2"]
"""Spatial means of X, its square and cube, and its products at distance 1 and 2."""
_FAST_MOMENTS = ["Y", "XY", "YY"]
_FIRST_SITE_INDEX = len(_MOMENTS)


class Lorenz96Settings(SystemSettings):
    slow: int = Field(36, ge=4, le=1000)
    """K, the number of slow variables."""


class TwoScaleSettings(Lorenz96Settings):
    step: float = Field(0.005, gt=0)
    fast: int = Field(10, ge=4, le=1000)
    """J, the number of fast variables for each slow one."""


class TwoScaleLorenz96(System[TwoScaleSettings]):
    settings_type = TwoScaleSettings

    @property
    def default_parameters(self) -> Mapping[str, float]:
        return {"F": 10, "h": 1, "c": 10, "b": 10}

    @property
    def statistic_sizes(self) -> Mapping[str, int]:
        sites = dict.fromkeys(["Xk", "XXk"], self.settings.slow)
        return dict.fromkeys(_MOMENTS, 1) | sites | dict.fromkeys(_FAST_MOMENTS, 1)

    @property
    def default_observe(self) -> Sequence[ObservationSpec]:
        return [ObservationSpec(variable=name) for name in ("X", "Y", "XX", "XY", "YY")]

    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        slow, fast = self.settings.slow, self.settings.fast
        return np.concatenate([rng.normal(2, 3, slow), rng.normal(0, 0.1, slow * fast)])

    def integrate_batch(self, batch: Batch) -> None:
        _integrate_two_scale(
            batch._replace(parameters=np.insert(batch.parameters, 4, self.settings.slow, axis=1))
        )


class ReducedLorenz96(System[Lorenz96Settings]):
    """dX/dt = advection - X + F(k) - (p0 + p1 X/3 + p2 tanh(X/3)), where F(k) = F + Fk."""

    settings_type = Lorenz96Settings

    @property
    def default_parameters(self) -> Mapping[str, float]:
        sites = {f"F{k + 1}": 0.0 for k in range(self.settings.slow)}
        return {"F": 10, "p0": 0, "p1": 0, "p2": 0} | sites

    @property
    def statistic_sizes(self) -> Mapping[str, int]:
        return dict.fromkeys(_MOMENTS, 1) | dict.fromkeys(["Xk", "XXk"], self.settings.slow)

    @property
    def default_observe(self) -> Sequence[ObservationSpec]:
        return [ObservationSpec(variable=name) for name in _MOMENTS]

    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        return rng.normal(2, 3, self.settings.slow)

    def integrate_batch(self, batch: Batch) -> None:
        _integrate_reduced(batch)


@jit_compile
def _compute_advection(x: Array, out: Array) -> None:
    """Write x(k-1) (x(k+1) - x(k-2)) - x(k) to `out`, with periodic indices."""
    for k in range(len(x)):
        out[k] = x[k - 1] * (x[k + 1 - len(x)] - x[k - 2]) - x[k]


@jit_compile
def _compute_slow_statistics(x: Array, out: Array) -> None:
    """Write the spatial moments of `x`, and then `x` and its square, to `out`."""
    size = len(x)
    mean = square = cube = lag1_product = lag2_product = 0.0
    for k in range(size):
        mean += x[k]
        square += x[k] ** 2
        cube += x[k] ** 3
        lag1_product += x[k] * x[k - 1]
        lag2_product += x[k] * x[k - 2]
        out[_FIRST_SITE_INDEX + k] = x[k]
        out[_FIRST_SITE_INDEX + size + k] = x[k] ** 2
    for i, total in enumerate((mean, square, cube, lag1_product, lag2_product)):
        out[i] = total / size


@jit_inline
def _compute_two_scale_tendency(state: Array, p: Array, out: Array) -> None:
    """Write d`state`/dt to `out`, for `p` = (F, h, c, b, number of slow variables)."""
    forcing, h, c, b, slow = p[0], p[1], p[2], p[3], int(p[4])
    x, y, dy = state[:slow], state[slow:], out[slow:]
    size, fast = len(y), len(y) // slow
    _compute_advection(x, out)
    for j in range(size - 3):
        dy[j + 1] = -c * (b * y[j + 2] * (y[j + 3] - y[j]) + y[j + 1])
    for j in (-2, -1, 0):
        dy[j] = -c * (b * y[j + 1] * (y[j + 2] - y[j - 1]) + y[j])
    for k in range(slow):
        total, coupling = 0.0, h * c / fast * x[k]
        for j in range(k * fast, (k + 1) * fast):
            total += y[j]
            dy[j] += coupling
        out[k] += forcing - h * c / fast * total


@jit_inline
def _compute_two_scale_statistics(state: Array, p: Array, out: Array) -> None:
    """Write the slow statistics of `state`, and then the means of Y, XY and YY, to `out`."""
    slow = int(p[4])
    x, y = state[:slow], state[slow:]
    fast = len(y) // slow
    _compute_slow_statistics(x, out)
    mean = product = square = 0.0
    for k in range(slow):
        for j in range(k * fast, (k + 1) * fast):
            mean += y[j]
            product += x[k] * y[j]
            square += y[j] ** 2
    out[-3], out[-2], out[-1] = mean / len(y), product / len(y), square / len(y)


@jit_inline
def _compute_reduced_tendency(x: Array, p: Array, out: Array) -> None:
    """Write d`x`/dt to `out`, for `p` = (F, p0, p1, p2, F1..FK)."""
    _compute_advection(x, out)
    for k in range(len(x)):
        out[k] += p[0] + p[4 + k] - p[1] - p[2] * x[k] / 3
        if p[3]:
            out[k] -= p[3] * np.tanh(x[k] / 3)


@jit_inline
def _compute_reduced_statistics(x: Array, p: Array, out: Array) -> None:
    _compute_slow_statistics(x, out)


@jit_compile
def _integrate_two_scale(batch: Batch) -> None:
    integrate_rk4(_compute_two_scale_tendency, _compute_two_scale_statistics, batch)


@jit_compile
def _integrate_reduced(batch: Batch) -> None:
    integrate_rk4(_compute_reduced_tendency, _compute_reduced_statistics, batch)
