"""`order.json`: the runs of one ensemble, in a form that survives moving the campaign."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from sigmatune._support.atomic_io import read_json, to_portable_path, write_json
from sigmatune.campaign.target import (
    deserialize_masks,
    deserialize_references,
    serialize_masks,
    serialize_references,
)
from sigmatune.model import ExternalModel, ObservationSpec, Run, load_model

MANIFEST_FILE = "order.json"
_PARAMETER_TOLERANCE = 1e-6
"""The relative difference that another machine's round-off may cause in a proposal."""


@dataclass(frozen=True)
class EnsembleManifest:
    """One file serves all members, because a parallel filesystem is slow to create files."""

    model: ExternalModel[Any]
    runs: Sequence[Run]
    ranks: int

    def write(self, ensemble_directory: Path) -> None:
        """Write the first run whole, and of each other run the keys in which it differs."""
        campaign_directory, first = ensemble_directory.parents[1], self.runs[0]
        shared = _serialize_observation_keys(first)
        base = shared | _serialize_member_keys(first, campaign_directory)
        runs = [base]
        for run in self.runs[1:]:
            content = _serialize_member_keys(run, campaign_directory)
            if (run.observe, run.gaps) != (first.observe, first.gaps):
                content |= _serialize_observation_keys(run)
            runs.append({key: value for key, value in content.items() if value != base[key]})
        ensemble_directory.mkdir(parents=True, exist_ok=True)
        manifest = {"model": self.model.settings.to_table(), "runs": runs, "ranks": self.ranks}
        write_json(ensemble_directory / MANIFEST_FILE, manifest)

    @classmethod
    def read(cls, ensemble_directory: Path) -> Self | None:
        """Return the manifest in `ensemble_directory`, or None if it has none."""
        if not (manifest := read_json(ensemble_directory / MANIFEST_FILE)):
            return None
        campaign_directory = ensemble_directory.parents[1]
        decoded = [_decode_values(content, campaign_directory) for content in manifest["runs"]]
        runs = [_build_run(decoded[0] | values) for values in decoded]
        model = load_model(manifest["model"])
        assert isinstance(model, ExternalModel)
        return cls(model, runs, manifest["ranks"])

    def has_run(self, member_index: int, run: Run) -> bool:
        """Return whether member `member_index` is `run`, up to round-off in its parameters."""
        if member_index >= len(self.runs):
            return False
        stored = self.runs[member_index]
        get_settings = attrgetter("length", "discard", "seed", "start", "windows", "keep_states")
        return get_settings(stored) == get_settings(run) and all(
            math.isclose(
                stored.parameters[name], value, rel_tol=_PARAMETER_TOLERANCE, abs_tol=1e-300
            )
            for name, value in run.parameters.items()
        )


def _serialize_observation_keys(run: Run) -> dict[str, Any]:
    """Return the keys of `run` that are large and usually the same for all members."""
    return {"observe": [spec.to_table() for spec in run.observe], "gaps": serialize_masks(run.gaps)}


def _serialize_member_keys(run: Run, campaign_directory: Path) -> dict[str, Any]:
    """Return the other keys of `run`, with its start state relative to `campaign_directory`."""
    start = run.start
    return {
        "parameters": dict(run.parameters),
        "length": run.length,
        "discard": run.discard,
        "seed": run.seed,
        "start": to_portable_path(start, campaign_directory) if isinstance(start, Path) else None,
        "windows": run.windows,
        "optional_windows": run.has_optional_windows,
        "keep_states": run.keep_states,
        "sampled": run.sampled,
        "references": serialize_references(run.references, campaign_directory),
    }


def _decode_values(content: Mapping[str, Any], campaign_directory: Path) -> dict[str, Any]:
    """Return `content` with its JSON values converted to the types that `Run` holds."""
    values = dict(content)
    if "observe" in content:
        values["observe"] = [ObservationSpec.parse(table) for table in content["observe"]]
    if "gaps" in content:
        values["gaps"] = deserialize_masks(content["gaps"])
    if "references" in content:
        values["references"] = deserialize_references(content["references"], campaign_directory)
    if content.get("start"):
        values["start"] = campaign_directory / content["start"]
    return values


def _build_run(values: Mapping[str, Any]) -> Run:
    return Run(
        parameters=values["parameters"],
        length=values["length"],
        discard=values["discard"],
        observe=values["observe"],
        seed=values["seed"],
        start=values["start"],
        windows=values["windows"],
        keep_states=values["keep_states"],
        gaps=values["gaps"],
        sampled=values["sampled"],
        references=values.get("references", {}),
        has_optional_windows=values.get("optional_windows", False),
    )
