"""Lorenz (1963), and with the parameter `noise` its stochastic form."""

from collections.abc import Mapping, Sequence

import numpy as np

from sigmatune.model import Array, ObservationSpec, jit_compile, jit_inline
from sigmatune_models.idealized.systems import Batch, System, SystemSettings, integrate_rk4

_MOMENTS = ["x", "y", "z", "xx", "yy", "zz"]


class Lorenz63(System[SystemSettings]):
    settings_type = SystemSettings

    @property
    def default_parameters(self) -> Mapping[str, float]:
        return {"sigma": 10, "rho": 28, "beta": 8 / 3, "noise": 0}

    @property
    def statistic_sizes(self) -> Mapping[str, int]:
        return dict.fromkeys(_MOMENTS, 1) | {"state": 3, "velocity": 3}

    @property
    def default_observe(self) -> Sequence[ObservationSpec]:
        return [ObservationSpec(variable=name) for name in _MOMENTS]

    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        return rng.normal([0, 0, 25], 5)

    def integrate_batch(self, batch: Batch) -> None:
        _integrate_batch(batch)


@jit_inline
def _compute_tendency(state: Array, p: Array, out: Array) -> None:
    """Write d`state`/dt to the last three elements of `out`, for `p` = (sigma, rho, beta)."""
    x, y, z, last = state[0], state[1], state[2], len(out) - 1
    out[last - 2] = p[0] * (y - x)
    out[last - 1] = x * (p[1] - z) - y
    out[last] = x * y - p[2] * z


@jit_inline
def _compute_statistics(state: Array, p: Array, out: Array) -> None:
    """Write the moments of `state`, `state` itself and its tendency to `out`."""
    for i in range(3):
        out[i] = out[i + 6] = state[i]
        out[i + 3] = state[i] ** 2
    _compute_tendency(state, p, out)


@jit_compile
def _integrate_batch(batch: Batch) -> None:
    integrate_rk4(_compute_tendency, _compute_statistics, batch)
