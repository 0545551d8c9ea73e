"""The points and the posterior draws in a campaign's stored runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy import xarray as xr

from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.posterior import read_posterior
from sigmatune.campaign.run_store import RunTable
from sigmatune.campaign.summary import Summary
from sigmatune.inference.mcmc.convergence import discard_warm_up
from sigmatune.inference.parameter_space import ParameterSpace

_GAUSSIAN_DRAW_COUNT, _MIN_DRAW_COUNT = 20_000, 200
"""Fewer draws than the minimum within the bounds would not show a distribution."""


@dataclass(frozen=True)
class PosteriorDraws:
    draws: Array
    """With shape (draw, parameter)."""
    kind: Literal["posterior", "gaussian", "region"] = "posterior"
    """The method's own posterior, a Gaussian with its covariance, or history matching's region."""

    def find_most_correlated(self, count: int) -> NDArray[np.intp]:
        """Return, in order, the `count` parameters with the largest correlation to any other."""
        with np.errstate(invalid="ignore"):  # an integer parameter may have a single value
            correlations = np.nan_to_num(np.abs(np.corrcoef(self.draws.T)))
        np.fill_diagonal(correlations, 0)
        return np.sort(np.argsort(-correlations.max(axis=1), kind="stable")[:count])


def find_point_rows(runs: RunTable) -> NDArray[np.intp]:
    """Return the index of the first run of each point in `runs`."""
    is_new_round = np.diff(runs.columns["run_round"], prepend=-1) != 0
    return np.flatnonzero(is_new_round | (np.diff(runs.columns["point_index"], prepend=-1) != 0))


def get_diagnostic_values(summary: Summary, code: str) -> Mapping[str, Any]:
    """Return the values of the diagnostic `code` in `summary`, or nothing if it has none."""
    return next((item["values"] for item in summary.diagnostics if item["code"] == code), {})


def read_draws(campaign: Campaign, summary: Summary, runs: RunTable) -> Array | None:
    """Return the method's draws (draw, chain, parameter) after any warm-up, if it made any."""
    if "draws" in runs.columns:
        return discard_warm_up(runs.columns["draws"])
    return read_posterior(campaign, summary)


def draw_posterior(
    campaign: Campaign, summary: Summary, runs: RunTable, space: ParameterSpace
) -> PosteriorDraws | None:
    """Return the method's draws or else those of a Gaussian, truncated to the bounds of `space`."""
    if get_diagnostic_values(summary, "not_ruled_out"):
        samples = read_posterior(campaign, summary)
        return None if samples is None else PosteriorDraws(samples[:, 0], "region")
    if not summary.sd:
        return None
    if (chains := read_draws(campaign, summary, runs)) is not None:
        return PosteriorDraws(chains.reshape(-1, len(summary.estimate)))
    if not summary.correlation:
        return None
    mean, sd = np.array([*summary.estimate.values()]), np.array([*summary.sd.values()])
    random = np.random.default_rng(0)
    draws = mean + sd * random.multivariate_normal(
        0 * sd, summary.correlation, _GAUSSIAN_DRAW_COUNT
    )
    draws = draws[space.compute_prior_cost(draws) < np.inf]
    return PosteriorDraws(draws, "gaussian") if len(draws) >= _MIN_DRAW_COUNT else None


def build_chains_dataset(draws: Array, names: Sequence[str]) -> xr.Dataset:
    """Return `draws`, of shape (step, chain, parameter), laid out as ArviZ expects a posterior."""
    variables = {name: (("chain", "draw"), draws[..., index].T) for index, name in enumerate(names)}
    return xr.Dataset(variables, {"chain": range(draws.shape[1]), "draw": range(len(draws))})
