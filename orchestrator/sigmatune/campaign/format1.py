"""Readers of format 1, which return its content in the current schemas and write nothing.

Format 1 kept runs and the method's state together in `rounds/`, with one row for each point, and
imported runs in `reused.json`. Its member, lease and model-file records are still current.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import numpy as np

from sigmatune._support.atomic_io import read_json
from sigmatune._support.names import LONG, SHORT
from sigmatune.campaign.directory import Campaign
lazy from sigmatune._support.durations import parse_duration, to_model_time
lazy from sigmatune.campaign.array_files import Arrays, read_arrays
lazy from sigmatune.observations.vectors import (
    Observations,
    deserialize_observations,
    flatten_observations,
)

ROUNDS_DIRECTORY, IMPORTED_RUNS_FILE = "rounds", "reused.json"
_DEFAULT_MEMBERS = ("members", 30)
_STATE_PREFIX = "state_"
_UNCHANGED_COLUMNS = (
    *("attempt_round", "began", "seconds", "ending"),
    *("round", "estimate", "draws", "best_residuals"),
)


def upgrade_summary(campaign: Campaign, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `content` of a format 1 `state.json` with the keys of the current schema.

    `content` is empty if no round was committed.
    """
    imported = read_json(campaign.path / IMPORTED_RUNS_FILE)
    upgraded = {
        **content,
        "format": 1,
        "imported": imported and {key: imported[key] for key in ("estimate", "sd", "correlation")},
    }
    if not content:
        return upgraded
    best_member, best_misfit = content["best"] or (None, None)
    lengths = _read_lengths(campaign)
    simulated_time = sum(count * lengths[name] for name, count in content["runs"].items() if count)
    stopped_early = (content["sampling"] or {}).get("stopped_early", 0)
    return upgraded | {
        "run_files": content["saved"],
        "diagnostics": [
            {"code": "format_1_verdict", "message": message, "values": {}}
            for message in content["verdict"]
        ],
        "model_time": simulated_time / lengths[LONG] - stopped_early,
        "best_member": best_member,
        "best_misfit": best_misfit,
    }


def upgrade_experiment(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    """Return `table`, which was read from `path`, upgraded if a format 1 campaign stores it there.

    Format 1 stored the default of `method.members`, which now sets the size of `auto`'s rounds.
    """
    campaign = Campaign(path.parent)
    is_stored = path.name == campaign.experiment_file.name and campaign.identity_file.exists()
    if not is_stored or campaign.read_identity().get("format") != 1:
        return table
    method = {
        key: value for key, value in table["method"].items() if (key, value) != _DEFAULT_MEMBERS
    }
    return table | {"method": method}


def upgrade_target(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `content` of a format 1 `target.json` with the keys of the current schema."""
    return {**content, "observations": {LONG: content["long"], SHORT: content["short"]}}


def read_state(campaign: Campaign, number: int) -> Arrays:
    """Return the method's state in the round file `number`, by stored key."""
    arrays = read_arrays(_get_path(campaign, number), lambda name: name.startswith(_STATE_PREFIX))
    return {name.removeprefix(_STATE_PREFIX): values for name, values in arrays.items()}


def read_runs(
    campaign: Campaign, number: int, layouts: Mapping[str, Observations]
) -> tuple[Arrays, Arrays]:
    """Return the columns of the round file `number`, and the outputs of `layouts`' configurations.

    File 0 holds the imported runs. A point's core-hours and note go to the first of its runs.
    """
    if number == 0:
        return _read_imported_runs(campaign, layouts)
    stored = read_arrays(_get_path(campaign, number), lambda n: not n.startswith(_STATE_PREFIX))
    columns = {name: stored[name] for name in _UNCHANGED_COLUMNS if name in stored}
    if "parameters" not in stored:
        return columns, {}
    experiment, lengths = _read_experiment(campaign), _read_lengths(campaign)
    rounds, is_eppes = stored["point_round"], experiment["method"]["name"] == "eppes"
    configurations = stored.get("kind", np.full(len(rounds), SHORT if is_eppes else LONG))
    start_count = stored["short_outputs"].shape[1] if "short_outputs" in stored else 1
    point_of_run = np.repeat(range(len(rounds)), np.where(configurations == SHORT, start_count, 1))
    start_indices = np.arange(len(point_of_run)) - np.searchsorted(point_of_run, point_of_run)
    is_first = start_indices == 0
    if is_eppes:  # round r forecast from start state r - 1, cyclically
        start_indices = (rounds - 1) % len(read_json(campaign.target_file)["states"])
    configurations = configurations[point_of_run]
    outputs = {
        name: values.reshape(-1, values.shape[2])
        for name in (LONG, SHORT)
        if (values := stored.get(f"{name}_outputs")) is not None
    }
    has_result = np.isfinite(stored.get("cost", rounds))[point_of_run]
    for name, values in outputs.items():
        has_result[configurations == name] = np.isfinite(values).all(axis=1)
    other_status = "stopped" if experiment["likelihood"]["parts"] > 1 else "failed"
    columns |= {
        "run_round": rounds[point_of_run],
        "point_index": (np.arange(len(rounds)) - np.searchsorted(rounds, rounds))[point_of_run],
        "start_index": np.where(configurations == SHORT, start_indices, -1),
        "configuration": configurations,
        "length": np.array([lengths[name] for name in configurations]),
        "status": np.where(has_result, "finished", other_status),
        "core_hours": np.where(is_first, stored["core_hours"][point_of_run], 0),
        "note": np.where(is_first, stored.get("note", np.full(len(rounds), ""))[point_of_run], ""),
    }
    for name in ("parameters", "misfit", "cost"):
        if name in stored:
            columns[name] = stored[name][point_of_run]
    return columns, {name: values for name, values in outputs.items() if name in layouts}


def read_imported_layout(campaign: Campaign) -> Observations:
    """Return the observations of the last run in `reused.json`, or nothing if it has no runs."""
    observed = read_json(campaign.path / IMPORTED_RUNS_FILE)["observed"]
    return deserialize_observations(observed[-1]) if observed else {}


def _read_imported_runs(
    campaign: Campaign, layouts: Mapping[str, Observations]
) -> tuple[Arrays, Arrays]:
    """Return the long runs in `reused.json`, with their outputs matched to `layouts`."""
    content = read_json(campaign.path / IMPORTED_RUNS_FILE)
    names, run_count = _read_experiment(campaign)["parameters"], len(content["points"])
    columns: Arrays = {
        "parameters": np.array([[point[name] for name in names] for point in content["points"]]),
        "configuration": np.full(run_count, LONG),
        "length": np.full(run_count, _read_lengths(campaign)[LONG]),
        "status": np.full(run_count, "finished"),
    }
    if LONG not in layouts:
        return columns, {}
    observations = map(deserialize_observations, content["observed"])
    rows = [flatten_observations(observed, layouts[LONG])[0] for observed in observations]
    return columns, {LONG: np.array(rows)}


def _get_path(campaign: Campaign, number: int) -> Path:
    return campaign.path / ROUNDS_DIRECTORY / f"{number:06}.nc"


def _read_experiment(campaign: Campaign) -> dict[str, Any]:
    """Return the stored experiment as plain tables, which need no adapter to be installed."""
    return tomllib.loads(campaign.experiment_file.read_text(encoding="utf-8"))


def _read_lengths(campaign: Campaign) -> dict[str, float]:
    """Return the run length of each configuration, in model time."""
    experiment = _read_experiment(campaign)
    return {
        name: to_model_time(parse_duration(experiment[name]["length"]))
        for name in (LONG, SHORT)
        if name in experiment
    }
