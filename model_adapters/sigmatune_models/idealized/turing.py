"""Turing patterns of the FitzHugh-Nagumo system on a periodic square, with grid spacing 1:

dv/dt = inhibitor Lap v + epsilon (w - alpha v),    dw/dt = activator Lap w - v + mu w - w^3
"""

from collections.abc import Mapping

import numpy as np
from pydantic import Field

from sigmatune.model import Array, jit_compile, jit_inline
from sigmatune_models.idealized.systems import Batch, System, SystemSettings, integrate_rk4


class TuringSettings(SystemSettings):
    step: float = Field(0.1, gt=0)
    side: int = Field(16, ge=4, le=512)


class Turing(System[TuringSettings]):
    settings_type = TuringSettings

    @property
    def default_parameters(self) -> Mapping[str, float]:
        return {"mu": 1, "epsilon": 2, "alpha": 0.9, "inhibitor": 2.5, "activator": 0.1}

    @property
    def statistic_sizes(self) -> Mapping[str, int]:
        return dict.fromkeys(["v", "w"], self.settings.side**2)

    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        return rng.uniform(-0.1, 0.1, 2 * self.settings.side**2)

    def integrate_batch(self, batch: Batch) -> None:
        _integrate_batch(batch)


@jit_compile
def _compute_diffusion(field: Array, rate: float, out: Array) -> None:
    """Write `rate` times the Laplacian of the flattened square `field` to `out`.

    The boundary is helical: each row continues into the next, so edges need no special case.
    """
    size, side = len(field), round(len(field) ** 0.5)
    for i in range(-side, side):
        out[i] = rate * (
            field[i - 1] + field[i + 1] + field[i - side] + field[i + side] - 4 * field[i]
        )
    up, left, center = field[: size - 2 * side], field[side - 1 :], field[side:]
    right, down, inner = field[side + 1 :], field[2 * side :], out[side:]
    for i in range(len(up)):
        inner[i] = rate * (left[i] + right[i] + up[i] + down[i] - 4 * center[i])


@jit_inline
def _compute_tendency(state: Array, p: Array, out: Array) -> None:
    """Write d`state`/dt to `out`, for `p` = (mu, epsilon, alpha, inhibitor, activator)."""
    size, mu, epsilon, alpha = len(state) // 2, p[0], p[1], p[2]
    v, w, dv, dw = state[:size], state[size:], out[:size], out[size:]
    _compute_diffusion(v, p[3], dv)
    _compute_diffusion(w, p[4], dw)
    for i in range(size):
        dv[i] += epsilon * (w[i] - alpha * v[i])
        dw[i] += w[i] * (mu - w[i] * w[i]) - v[i]


@jit_inline
def _compute_statistics(state: Array, p: Array, out: Array) -> None:
    out[:] = state


@jit_compile
def _integrate_batch(batch: Batch) -> None:
    integrate_rk4(_compute_tendency, _compute_statistics, batch)
