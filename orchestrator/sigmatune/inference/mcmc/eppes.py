"""EPPES (Laine, Solonen, Haario and Järvinen 2012): estimation from successive forecast ensembles.

The optimal parameters of each forecast window are modelled as drawn from N(mean, S). S describes
their variation between windows: it is neither a posterior nor the uncertainty of the mean.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.names import SHORT
from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.mcmc.sampler import Density, Sampler
from sigmatune.inference.method import NoUsableRunsError, Proposal

_INITIAL_MEAN_VARIANCE_RATIO = 100
"""The initial W over the initial S. It is large so that the start barely constrains the mean."""


@dataclass(frozen=True)
class EppesState:
    mean: Annotated[Array, Key("mean")]
    mean_covariance: Annotated[Array, Key("doubt")]
    """The paper's W, with shape (parameter, parameter)."""
    parameter_covariance: Annotated[Array, Key("spread")]
    """The paper's S, with shape (parameter, parameter)."""
    window_count: Annotated[int, Key("weight")] = 1
    """The paper's n: the weight of S, which is 1 plus the number of windows so far."""


@dataclass(frozen=True)
class Eppes(Sampler[EppesState]):
    density: Density
    member_count: int = 30

    def create_state(self, start: Array) -> EppesState:
        covariance = self.density.covariance_sqrt @ self.density.covariance_sqrt.T
        return EppesState(start, _INITIAL_MEAN_VARIANCE_RATIO * covariance, covariance)

    def ask(self, state: EppesState, random: np.random.Generator) -> Proposal:
        covariance_sqrt = np.linalg.cholesky(state.parameter_covariance)
        points = self.density.draw_feasible_points(
            state.mean, covariance_sqrt, self.member_count, random
        )
        return Proposal(SHORT, points, start_index=state.window_count - 1, context=random.random())

    def tell(self, state: EppesState, proposal: Proposal, outputs: Array) -> EppesState:
        costs = self.density.compute_costs(outputs[:, 0])
        if not (costs < np.inf).any():
            raise NoUsableRunsError
        resampled = proposal.points[_resample_systematically(costs, proposal.context)]
        w, s, n = state.mean_covariance, state.parameter_covariance, state.window_count
        gain = np.linalg.solve(w + s, w).T
        mean = state.mean + gain @ (resampled.mean(0) - state.mean)
        sample_covariance = (resampled - mean).T @ (resampled - mean) / self.member_count
        return EppesState(mean, w - gain @ w, (n * s + sample_covariance) / (n + 1), n + 1)

    def get_draws(self, state: EppesState) -> Array:
        return state.mean[None, None]

    def get_parameter_spread(self, state: EppesState) -> Array:
        return np.sqrt(np.diag(state.parameter_covariance))


def _resample_systematically(costs: Array, offset: float) -> NDArray[np.intp]:
    """Return one index per member, weighted by exp(-`costs` / 2), for `offset` in [0, 1)."""
    cumulative_weights = np.cumsum(np.exp((costs.min() - costs) / 2))
    quantiles = (np.arange(len(costs)) + offset) / len(costs)
    return np.searchsorted(cumulative_weights / cumulative_weights[-1], quantiles, side="right")
