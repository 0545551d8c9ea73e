"""`report`: one self-contained HTML page, and its figures as PDF."""

import time
from collections.abc import Mapping, Sequence
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from sigmatune._support.atomic_io import read_tail, write_atomically
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import RunTable, read_runs
from sigmatune.campaign.status import get_status, read_uncommitted_members
from sigmatune.campaign.summary import Summary, read_summary
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.problem.findings import analyze_campaign
from sigmatune.problem.loading import load_experiment
from sigmatune.reporting.charts import plot_comparison, plot_inference
from sigmatune.reporting.comparison_text import build_score_table, describe_comparison
from sigmatune.reporting.formatting import (
    build_estimate_table,
    format_member_counts,
    format_number,
    format_summary,
)
from sigmatune.reporting.plots.layout import Chart, apply_style
from sigmatune.reporting.plots.progress import plot_timeline

_MAX_FAILURES, _LOG_TAIL_BYTES, _MAX_FILE_BYTES = 20, 1500, 10**6
_TUNINGS_PER_TABLE = 5


def write_report(campaign: Campaign, directory: Path) -> Path:
    """Write the page and the figures of `campaign` in `directory`, and return the page's path."""
    status, summary = get_status(campaign), read_summary(campaign)
    experiment = load_experiment(campaign.experiment_file)
    target = Target.read(campaign.target_file) if campaign.target_file.exists() else Target({})
    runs = read_runs(campaign, summary, target.observations)
    truth = experiment.truth.parameters if experiment.truth else {}
    findings = analyze_campaign(campaign, experiment, target, summary, runs)
    comparison, has_estimate = findings.comparison, summary.round_count and target.has_values
    directory.mkdir(parents=True, exist_ok=True)
    with apply_style():
        charts = [
            *plot_comparison(findings),
            *plot_inference(experiment, findings, runs, summary.estimate),
            *_plot_attempts(campaign, summary, runs),
        ]
        images = [(chart, chart.save(directory)) for chart in charts]
    failures = [row for row in status["members"] if row["state"] == "failed" or row["cause"]]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = templates.get_template("page.html").render(
        name="/".join(campaign.path.parts[-2:]),
        time=time.strftime("%Y-%m-%d %H:%M %Z"),
        state=status["state"],
        sentences=format_summary(status),
        comparison=describe_comparison(comparison) if findings.expects_comparison else [],
        scores=build_score_table(comparison) if comparison else {},
        parameters=_build_parameter_table(experiment, status, truth, findings.region_ranges)
        if has_estimate
        else {},
        assignments=_format_assignments(experiment, summary.estimate) if has_estimate else "",
        tunings=_build_tuning_tables(findings.tunings),
        charts=images,
        member_counts=format_member_counts(status["members"]),
        failures=[
            row | {"log": read_tail(Path(row["log"]), _LOG_TAIL_BYTES) if row["log"] else ""}
            for row in failures[-_MAX_FAILURES:]
        ],
        costs=_itemize_core_hours(runs, summary, target, status),
        seed=experiment.seed,
        versions=campaign.read_identity()["versions"],
        files={
            path.name: read_tail(path, _MAX_FILE_BYTES)
            for path in (campaign.experiment_file, campaign.site_file)
        },
    )
    write_atomically(directory / "index.html", page.encode(errors="replace"))
    return directory / "index.html"


def _plot_attempts(campaign: Campaign, summary: Summary, runs: RunTable) -> list[Chart]:
    """Return the timeline of the committed attempts in `runs` and of the current round's."""
    columns = (runs.columns.get(name, ()) for name in ("began", "seconds", "ending"))
    _, uncommitted = read_uncommitted_members(campaign, summary)
    attempts = [*zip(*columns, strict=True)]
    attempts += [(result.start_time, result.seconds, result.ending) for result in uncommitted]
    if not attempts:
        return []
    start_times, durations, endings = zip(*attempts, strict=True)
    return [plot_timeline(np.array(start_times), np.array(durations), endings)]


def _build_parameter_table(
    experiment: Experiment,
    status: Mapping[str, Any],
    truth: Mapping[str, float],
    region_ranges: Mapping[str, Sequence[float]],
) -> dict[str, list[str]]:
    """Return each parameter's default, bounds, estimate in `status` and any `region_ranges`."""
    columns = build_estimate_table(status, truth)
    if region_ranges:
        columns["not ruled out"] = [
            " to ".join(format_number(limit, 3) for limit in region_ranges[name])
            for name in columns["parameter"]
        ]
    specs = [experiment.parameters[name] for name in columns["parameter"]]
    stated = {
        heading: [_format_setting(getattr(spec, key)) for spec in specs]
        for heading, key in (("default", "start"), ("lower", "lower"), ("upper", "upper"))
    }
    stated = {heading: cells for heading, cells in stated.items() if any(cells)}
    return {"parameter": columns["parameter"]} | stated | columns


def _build_tuning_tables(tunings: Sequence[Mapping[str, float]]) -> list[dict[str, list[str]]]:
    """Return tables that fit the page, with a column for each of `tunings`."""
    columns = [
        (f"tuning {number}", [format_number(value, 4) for value in tuning.values()])
        for number, tuning in enumerate(tunings, 1)
    ]
    batches = batched(columns, _TUNINGS_PER_TABLE, strict=False)
    return [{"parameter": [*tunings[0]]} | dict(batch) for batch in batches]


def _format_setting(value: float | str | None) -> str:
    """Return a parameter's start or bound `value`, which may name another or be unset."""
    return f"{value:g}" if isinstance(value, int | float) else value or ""


def _format_assignments(experiment: Experiment, estimate: Mapping[str, float]) -> str:
    """Return `estimate` as namelist assignments, grouped by the file that they belong in."""
    lines = []
    assignments = sorted(experiment.adapter.places(estimate).items(), key=lambda item: item[0][0])
    for file_name, group in groupby(assignments, key=lambda item: item[0][0]):
        if file_name:
            lines.append(f"! {file_name}")
        for (_, variable), name in group:
            is_integer = experiment.parameters[name].type == "integer"  # Fortran would refuse 5.0
            value = round(estimate[name]) if is_integer else float(f"{estimate[name]:.7g}")
            lines.append(f"{variable} = {value}")
    return "\n".join(lines)


def _itemize_core_hours(
    runs: RunTable, summary: Summary, target: Target, status: Mapping[str, Any]
) -> dict[str, float]:
    """Return the non-zero core-hours of each configuration, the current round and the truth."""
    items = {
        f"{name} runs": float(runs.get_column("core_hours", name).sum())
        for name, run_count in summary.run_counts.items()
        if run_count
    }
    overhead = items["driver jobs and idle cores"] = status["overhead_core_hours"]
    items["the unfinished round"] = round(status["core_hours"] - overhead - summary.core_hours, 9)
    items["the long truth run"] = target.truth_core_hours
    return {label: core_hours for label, core_hours in items.items() if core_hours > 0}
