"""A campaign as a labelled dataset. docs/api.md lists its variables."""

from html import escape
from typing import Any

import numpy as np
import xarray as xr

from sigmatune._support.errors import InputError
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import DIMENSIONS, RunTable, read_imported_runs, read_runs
from sigmatune.campaign.status import get_status
from sigmatune.campaign.summary import read_summary
from sigmatune.campaign.target import Target
from sigmatune.problem.analysis import build_chains_dataset, find_point_rows, read_draws
from sigmatune.reporting.formatting import build_estimate_table, format_summary, format_table
from sigmatune.reporting.output_variables import build_output_variables

_PUBLIC_NAMES = {"estimate": "path", "run_round": "point_round", "configuration": "kind"}


class CampaignDataset(xr.Dataset):  # type: ignore[no-untyped-call]
    """A dataset that a notebook shows with the result first."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self.attrs.get('summary', ''))}</pre>{super()._repr_html_()}"


def read_campaign_dataset(campaign: Campaign) -> xr.Dataset:
    """Return the result so far of `campaign`, and every run with its outputs, and the targets."""
    status, summary = get_status(campaign), read_summary(campaign)
    target = Target.read(campaign.target_file) if campaign.target_file.exists() else Target({})
    layouts = target.observations
    runs = read_runs(campaign, summary, layouts)
    names, sd = list(status["estimate"]), status["sd"] or {}
    variables = _build_point_variables(runs) | {
        name: (DIMENSIONS[name], values)
        for name, values in runs.columns.items()
        if DIMENSIONS[name][0] != "run"
    }
    variables = {_PUBLIC_NAMES.get(name, name): variable for name, variable in variables.items()}
    variables["estimate"] = ("parameter", list(status["estimate"].values()))
    variables["sd"] = ("parameter", [sd.get(name, np.nan) for name in names])
    imported_runs = read_imported_runs(campaign, summary, layouts)
    variables |= build_output_variables(layouts, imported_runs, runs, target.has_values)
    lines = [*format_summary(status), "", *format_table(build_estimate_table(status, {}))]
    return CampaignDataset(variables, {"parameter": names}).assign_attrs(
        summary="\n".join(lines),
        state=status["state"],
        stop_reason=status["stop_reason"] or "",
        final_misfit=np.nan if status["misfit"] is None else status["misfit"],
        verdict=" ".join(status["verdict"]),
        total_core_hours=status["core_hours"],
        **{f"{name}_runs": count for name, count in status["runs"].items()},
    )


def read_chains_dataset(campaign: Campaign) -> xr.Dataset:
    """Return the chains of `campaign` without their warm-up, as ArviZ expects a posterior."""
    summary = read_summary(campaign)
    if (draws := read_draws(campaign, summary, read_runs(campaign, summary))) is None:
        raise InputError(f"{campaign.path} has no chains.")
    return build_chains_dataset(draws, list(summary.estimate))


def _build_point_variables(runs: RunTable) -> dict[str, Any]:
    """Return the per-run columns of `runs`, aggregated over each point's start states."""
    if "run_round" not in (columns := runs.columns):
        return {}
    first_rows = find_point_rows(runs)
    is_sampler = "cost" in columns
    names = ("run_round", "parameters", "misfit", "cost" if is_sampler else "configuration")
    variables: dict[str, Any] = {
        name: (("point", *DIMENSIONS[name][1:]), columns[name][first_rows])
        for name in names
        if name in columns
    }
    variables["core_hours"] = ("point", np.add.reduceat(columns["core_hours"], first_rows))
    if not is_sampler:
        by_point = np.split(columns["note"], first_rows[1:])
        variables["note"] = ("point", ["; ".join(filter(None, dict.fromkeys(n))) for n in by_point])
    return variables
