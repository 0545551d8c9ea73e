"""Kuramoto-Sivashinsky on a periodic domain: du/dt = -u u_x - eta u_xx - gamma u_xxxx."""

from collections.abc import Mapping

import numpy as np
from pydantic import Field
from scipy.fft import irfft, rfft, rfftfreq

from sigmatune.model import Array
from sigmatune_models.idealized.systems import Batch, System, SystemSettings

_CONTOUR_POINTS = np.exp(1j * np.pi * (np.arange(16) + 0.5) / 16)


class KuramotoSivashinskySettings(SystemSettings):
    step: float = Field(0.5, gt=0)
    points: int = Field(256, ge=16, le=65536)
    size: float = Field(200, gt=0)
    """The length of the periodic domain."""


class KuramotoSivashinsky(System[KuramotoSivashinskySettings]):
    settings_type = KuramotoSivashinskySettings

    @property
    def default_parameters(self) -> Mapping[str, float]:
        return {"eta": 1, "gamma": 1}

    @property
    def statistic_sizes(self) -> Mapping[str, int]:
        return dict.fromkeys(["state", "velocity"], self.settings.points)

    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        u = rng.standard_normal(self.settings.points)
        return u - u.mean()

    @np.errstate(over="ignore", invalid="ignore")
    def integrate_batch(self, batch: Batch) -> None:
        """Advance `batch` by ETDRK4 (Cox and Matthews 2002; Kassam and Trefethen 2005)."""
        points, dt = self.settings.points, batch.time_step
        k = 2 * np.pi * rfftfreq(points, self.settings.size / points)
        linear = batch.parameters[:, :1] * k**2 - batch.parameters[:, 1:] * k**4
        derivative = -0.5j * np.where(np.arange(len(k)) < points / 2, k, 0)

        def compute_advection(v: Array) -> Array:
            return derivative * rfft(np.square(irfft(v, points)))

        # Contour integrals avoid the cancellation in these formulas near z = 0.
        z = dt * linear[..., None] + _CONTOUR_POINTS
        exp_z, half_step_factor = np.exp(z), np.exp(dt * linear / 2)
        q, f1, f2, f3 = (
            dt * formula.mean(-1).real
            for formula in (
                (np.exp(z / 2) - 1) / z,
                (-4 - z + exp_z * (4 - 3 * z + z**2)) / z**3,
                2 * (2 + z + exp_z * (z - 2)) / z**3,
                (-4 - 3 * z - z**2 + exp_z * (4 - z)) / z**3,
            )
        )
        v = rfft(batch.states)
        first_sampled_step = batch.window_steps - 1 if batch.is_instantaneous else 0
        nonlinear_v = compute_advection(v)
        for window in range(batch.statistics.shape[1]):
            for step in range(-batch.spin_up_steps if window == 0 else 0, batch.window_steps):
                half_step_v = half_step_factor * v
                nonlinear_a = compute_advection(a := half_step_v + q * nonlinear_v)
                nonlinear_b = compute_advection(half_step_v + q * nonlinear_a)
                nonlinear_c = compute_advection(
                    half_step_factor * a + q * (2 * nonlinear_b - nonlinear_v)
                )
                v = (
                    half_step_factor * half_step_v
                    + f1 * nonlinear_v
                    + f2 * (nonlinear_a + nonlinear_b)
                    + f3 * nonlinear_c
                )
                nonlinear_v = compute_advection(v)
                if step >= first_sampled_step:
                    velocity = irfft(linear * v + nonlinear_v, points)
                    sample = np.hstack([irfft(v, points), velocity])
                    batch.statistics[:, window] += sample / (
                        batch.window_steps - first_sampled_step
                    )
            batch.states[:] = irfft(v, points)
            batch.window_end_states[:, window : window + 1] = batch.states[:, None]
