"""Chua's circuit with seven scrolls."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from sigmatune.model import Array, jit_compile, jit_inline
from sigmatune_models.idealized.systems import Batch, System, SystemSettings, integrate_rk4

# The piecewise linear characteristic of the diode: m0 to m7, and c1 to c7.
_SLOPES = (0.9 / 7, -3 / 7, 0.5, -0.3429, 0.36, -0.24, 0.36, -0.24)
_BREAKPOINTS = (1, 2.15, 3.6, 6.2, 9, 14, 25)


class ChuaSettings(SystemSettings):
    step: float = Field(0.04, gt=0)


class Chua7(System[ChuaSettings]):
    settings_type = ChuaSettings

    @property
    def default_parameters(self) -> Mapping[str, float]:
        slopes = {f"m{i}": slope for i, slope in enumerate(_SLOPES)}
        breakpoints = {f"c{i}": value for i, value in enumerate(_BREAKPOINTS, 1)}
        return {"alpha": 14, "beta": 20} | slopes | breakpoints

    @property
    def statistic_sizes(self) -> Mapping[str, int]:
        return {"state": 3, "velocity": 3}

    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        return rng.normal(0.1, 0.01, 3)

    def integrate_batch(self, batch: Batch) -> None:
        _integrate_batch(batch)


@jit_inline
def _compute_tendency(state: Array, p: Array, out: Array) -> None:
    """Write d`state`/dt to `out`, for `p` = (alpha, beta, m0..m7, c1..c7)."""
    x, y, z = state[0], state[1], state[2]
    h = p[9] * x
    for i in range(7):  # (|x + c| - |x - c|) / 2 is x clipped to [-c, c]
        h += (p[2 + i] - p[3 + i]) * min(max(x, -p[10 + i]), p[10 + i])
    out[0] = p[0] * (y - h)
    out[1] = x - y + z
    out[2] = -p[1] * y


@jit_inline
def _compute_statistics(state: Array, p: Array, out: Array) -> None:
    """Write `state` and then its tendency to `out`."""
    out[:3] = state
    _compute_tendency(state, p, out[3:])


@jit_compile
def _integrate_batch(batch: Batch) -> None:
    integrate_rk4(_compute_tendency, _compute_statistics, batch)
