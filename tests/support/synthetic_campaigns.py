"""Finished campaigns of a known linear model, written straight to the run store."""

import numpy as np

from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import RunTable, read_runs, write_runs
from sigmatune.campaign.summary import Summary, read_summary, write_summary
from sigmatune.campaign.target import Target
from sigmatune.observations.vectors import Series
from sigmatune.problem.findings import analyze_campaign
from sigmatune.problem.loading import build_experiment, load_experiment

RUN_LENGTH = 100


def build_series(values, units="K", **coords):
    """Return `values` as a target on `coords`, with areas in proportion to cos(lat)."""
    values, areas = np.asarray(values, float), None
    if "lat" in coords:
        shape = [-1 if name == "lat" else 1 for name in coords]
        areas = np.cos(np.radians(coords["lat"])).reshape(shape) * np.ones(values.shape)
    coords = {name: [*map(float, points)] for name, points in coords.items()}
    return Series(values[None], coords, units, areas)


def write_campaign(path, layout, points, outputs, estimate, lengths=RUN_LENGTH, **tables):
    """Write one round of long runs at `points`, whose parameters start at 0 within [-2, 2].

    `layout` is the target, and `tables` replace those of the experiment.
    """
    points, names = np.array(points, float), [f"p{index}" for index in range(len(estimate))]
    table = {
        "model": {"adapter": "python-inline", "file": str(path / "model.py")},
        "parameters": {name: {"start": 0, "lower": -2, "upper": 2} for name in names},
        "observe": [
            {"variable": "x", "name": label, "target": {"value": 0}, "noise": 1} for label in layout
        ],
        "long": {"length": RUN_LENGTH},
    }
    path.mkdir(parents=True)
    (path / "model.py").write_text("def run(parameters): ...")
    experiment, campaign, run_count = build_experiment(table | tables), Campaign(path), len(points)
    columns = {
        "run_round": np.ones(run_count, int),
        "point_index": np.arange(run_count),
        "configuration": np.full(run_count, "long"),
        "length": np.full(run_count, lengths, float),
        "status": np.full(run_count, "finished"),
        "parameters": points,
        "core_hours": np.ones(run_count),
        "note": np.full(run_count, ""),
    }
    write_runs(campaign, 1, RunTable(columns, {"long": np.array(outputs)}), {"long": layout})
    Target({"long": layout, "short": {}}).write(campaign.target_file)
    summary = Summary(round_count=1, run_files=[1], final_state="finished", stop_reason="converged")
    summary.estimate = experiment.name_values(np.array(estimate, float))
    write_summary(campaign, summary)
    campaign.write_configuration(experiment.to_toml(), "")
    campaign.write_identity()
    return path


def read_findings(path):
    """Return what the report of the campaign at `path` would show."""
    campaign = Campaign.open(path)
    target, summary = Target.read(campaign.target_file), read_summary(campaign)
    runs = read_runs(campaign, summary, target.observations)
    return analyze_campaign(
        campaign, load_experiment(campaign.experiment_file), target, summary, runs
    )
