"""`posterior.nc`: an optimizer's draws from the posterior. A sampler's are in the run store."""

from pathlib import Path

from sigmatune._support.types import Array
from sigmatune.campaign.array_files import read_arrays, write_arrays
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import Summary


def write_posterior(campaign: Campaign, draws: Array) -> None:
    """Write `draws` (draw, chain, parameter), before the summary that reports their `sd`."""
    write_arrays(_get_path(campaign), {"draws": (("draw", "chain", "parameter"), draws)})


def read_posterior(campaign: Campaign, summary: Summary) -> Array | None:
    """Return the draws (draw, chain, parameter) of the result in `summary`, if there are any."""
    path, is_current = _get_path(campaign), summary.sd or summary.final_state == "finished"
    return read_arrays(path)["draws"] if is_current and path.exists() else None


def _get_path(campaign: Campaign) -> Path:
    return campaign.path / "posterior.nc"
