"""`target.json`: the values that the model is tuned towards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from sigmatune._support.atomic_io import read_json, to_portable_path, write_json
from sigmatune._support.errors import InputError
from sigmatune.campaign import format1
from sigmatune.model import State
from sigmatune.observations.gaps import MissingDataMask
from sigmatune.observations.vectors import (
    Observations,
    deserialize_observations,
    serialize_observations,
)

REFERENCES_DIRECTORY = "targets"
"""Beside `target.json`: the targets' fields, on their own grids."""


@dataclass(frozen=True)
class Target:
    observations: Mapping[str, Observations]
    """By configuration. A forecast has one row for each start state; a time mean has one for each
    window of the truth run, or a single row if it was read from files."""
    start_states: Sequence[State] = ()
    truth_core_hours: float = 0
    """The cost of the long truth run."""
    yearly_means: Mapping[str, list[list[float]]] = field(default_factory=dict)
    """By label, with shape (year, valid value), for a target that was read from files."""
    masks: Mapping[str, MissingDataMask] = field(default_factory=dict)
    """By label, where the target of a format 1 campaign has no data."""
    references: Mapping[str, Sequence[Mapping[str, Path]]] = field(default_factory=dict)
    """By configuration, start state and label: the file of the field that runs are aligned with."""
    noise_fields: Mapping[str, Observations] = field(default_factory=dict)
    """By key (`noise` or `model_error`) and label, those that are stated as fields."""
    unaligned_configurations: frozenset[str] = frozenset()
    """Those whose observations are still on the target's own grid, because none has run yet."""
    has_values: bool = True
    """If not, as in a design without targets, `observations` only label the runs' outputs."""

    def get_references(self, configuration: str, start_index: int = 0) -> Mapping[str, Path]:
        """Return the references of the runs of `configuration` from the state `start_index`."""
        by_start = self.references.get(configuration)
        return by_start[start_index] if by_start else {}

    def write(self, path: Path) -> None:
        """Write the file `path`. Start states within its directory are stored as relative paths."""
        observations = self.observations.items()
        content = {
            "observations": {name: serialize_observations(rows) for name, rows in observations},
            "states": [
                to_portable_path(state, path.parent) if isinstance(state, Path) else state
                for state in self.start_states
            ],
            "core_hours": self.truth_core_hours,
            "years": self.yearly_means,
            "gaps": serialize_masks(self.masks),
            "references": {
                name: [serialize_references(paths, path.parent) for paths in by_start]
                for name, by_start in self.references.items()
            },
            "noise_fields": {
                key: serialize_observations(fields) for key, fields in self.noise_fields.items()
            },
            "has_values": self.has_values,
            "unaligned": sorted(self.unaligned_configurations),
        }
        write_json(path, content)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file `path`, of any format."""
        if not (content := read_json(path)):
            raise InputError(f"{path} is missing.")
        if "observations" not in content:
            content = format1.upgrade_target(content)
        observations = content["observations"].items()
        return cls(
            {name: deserialize_observations(rows) for name, rows in observations},
            [path.parent / item if isinstance(item, str) else item for item in content["states"]],
            content["core_hours"],
            content["years"],
            deserialize_masks(content["gaps"]),
            {
                name: [deserialize_references(paths, path.parent) for paths in by_start]
                for name, by_start in content.get("references", {}).items()
            },
            {
                key: deserialize_observations(fields)
                for key, fields in content.get("noise_fields", {}).items()
            },
            frozenset(content.get("unaligned", ())),
            content.get("has_values", True),
        )


def serialize_references(references: Mapping[str, Path], directory: Path) -> dict[str, str]:
    """Return `references`, by label, relative to the campaign's `directory`."""
    return {label: to_portable_path(path, directory) for label, path in references.items()}


def deserialize_references(content: Mapping[str, str], directory: Path) -> dict[str, Path]:
    """Return the paths that `serialize_references` turned into `content`."""
    return {label: directory / path for label, path in content.items()}


def serialize_masks(masks: Mapping[str, MissingDataMask]) -> dict[str, Any]:
    """Return `masks`, by label, as JSON values."""
    return {
        label: {"coords": mask.coords, "shape": mask.shape, "packed": mask.packed}
        for label, mask in masks.items()
    }


def deserialize_masks(content: Mapping[str, Any]) -> dict[str, MissingDataMask]:
    """Return the masks that `serialize_masks` turned into `content`."""
    return {
        label: MissingDataMask(mask["coords"], mask["shape"], mask["packed"])
        for label, mask in content.items()
    }
