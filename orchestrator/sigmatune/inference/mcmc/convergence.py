"""Convergence diagnostics of Markov chains, from Vehtari and others (2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from arviz_stats.base import array_stats

from sigmatune._support.types import Array
from sigmatune.inference.diagnostics import Diagnostic

MAX_R_HAT, MIN_ESS = 1.05, 100
"""The limits on rank-normalized split R-hat and on the bulk effective sample size."""
_MIN_STEPS, _MAX_STEPS = 10, 50_000
"""Longer chains are thinned, which can only understate their effective size."""


def discard_warm_up(draws: Array) -> Array:
    """Return the second half of `draws` (step, chain, parameter)."""
    return draws[len(draws) // 2 :]


@dataclass(frozen=True)
class ChainConvergence:
    r_hat: Array
    ess: Array
    """Both have shape (parameter,), and are NaN if a chain is too short or has never moved."""
    acceptance: float

    @classmethod
    def from_draws(cls, draws: Array) -> Self:
        """Compute the diagnostics of `draws` (step, chain, parameter), which exclude warm-up."""
        is_accepted = (draws[1:] != draws[:-1]).any(2)
        if len(draws) < _MIN_STEPS or not is_accepted.any(0).all():
            undefined = np.full(draws.shape[2], np.nan)
            return cls(undefined, undefined, float(is_accepted.mean()) if is_accepted.size else 0)
        thinned = draws[:: math.ceil(len(draws) / _MAX_STEPS)]
        if draws.shape[1] == 1:
            thinned = np.hstack(np.split(thinned[len(thinned) % 2 :], 2))
        axes = {"chain_axis": 1, "draw_axis": 0}
        r_hat, ess = array_stats.rhat(thinned, **axes), array_stats.ess(thinned, **axes)
        return cls(r_hat, ess, float(is_accepted.mean()))

    @property
    def is_converged(self) -> bool:
        return bool((self.r_hat <= MAX_R_HAT).all() and (self.ess >= MIN_ESS).all())

    def diagnose(self, names: Sequence[str]) -> Diagnostic:
        """Return whether the chains have converged, quoting the worst of the parameters `names`."""
        if np.isnan(self.r_hat).any():
            message = "The chains have not converged: they have hardly moved."
            return Diagnostic("chains_not_converged", message)
        r_hat_index, ess_index = int(self.r_hat.argmax()), int(self.ess.argmin())
        summary = (
            f"R-hat is up to {self.r_hat[r_hat_index]:.2f} ({names[r_hat_index]}), and the "
            f"effective sample size down to {self.ess[ess_index]:.0f} ({names[ess_index]})"
        )
        values = {
            "max_r_hat": float(self.r_hat[r_hat_index]),
            "min_ess": float(self.ess[ess_index]),
        }
        if self.is_converged:
            return Diagnostic("chains_converged", f"The chains have mixed: {summary}.", values)
        message = (
            f"The chains have not converged: {summary}, where at most {MAX_R_HAT} and at "
            f"least {MIN_ESS} are needed."
        )
        return Diagnostic("chains_not_converged", message, values)
