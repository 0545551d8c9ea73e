"""`checkpoints/`: the method's state after the last committed round."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sigmatune._support.records import get_stored_keys, serialize_record
from sigmatune.campaign import format1
from sigmatune.campaign.array_files import read_arrays, write_arrays
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import Summary

_VERSION_KEY = "state_version"
_SEPARATOR = "__"
"""Joins the keys of nested dataclasses."""


@dataclass(frozen=True)
class Checkpoint:
    state_version: int
    """The version of the method's state schema."""
    values: Mapping[str, Any]
    """Arrays, numbers and text, by stored key."""

    @classmethod
    def from_state(cls, state: Any, state_version: int) -> Self:
        """Flatten `state`, a dataclass whose fields declare their stored keys."""
        return cls(state_version, _flatten_state(state))

    def restore_state[S](self, template: S, prefix: str = "") -> S:
        """Return the stored state, given as `template` any state of the same method."""
        state: Any = template
        values = {}
        for name, key in get_stored_keys(state.__class__).items():
            if is_dataclass(nested := getattr(state, name)):
                values[name] = self.restore_state(nested, prefix + key + _SEPARATOR)
            else:
                values[name] = self.values[prefix + key]
        return replace(state, **values)


def write_checkpoint(campaign: Campaign, number: int, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to accompany the run file `number`."""
    values = {**checkpoint.values, _VERSION_KEY: checkpoint.state_version}
    variables = {
        key: ([f"{key}_{axis}" for axis in range(np.ndim(value))], value)
        for key, value in values.items()
    }
    write_arrays(_get_path(campaign, number), variables)


def read_checkpoint(campaign: Campaign, summary: Summary) -> Checkpoint | None:
    """Return the checkpoint that `summary` commits, or None before the first round."""
    if not summary.run_files:
        return None
    if summary.format == 1:
        arrays = format1.read_state(campaign, summary.run_files[-1])
    else:
        arrays = read_arrays(_get_path(campaign, summary.run_files[-1]))
    values = {key: array if array.ndim else array.item() for key, array in arrays.items()}
    return Checkpoint(int(values.pop(_VERSION_KEY, 1)), values)


def delete_old_checkpoints(campaign: Campaign, summary: Summary) -> None:
    """Delete the checkpoints before the one that `summary`, which is already written, commits."""
    for path in campaign.checkpoints_directory.glob("[0-9]*.nc"):
        if int(path.stem) < max(summary.run_files, default=0):
            path.unlink()


def _get_path(campaign: Campaign, number: int) -> Path:
    return campaign.checkpoints_directory / f"{number:06}.nc"


def _flatten_state(state: Any) -> dict[str, Any]:
    """Return the leaves of the nested dataclass `state`, by joined key."""
    leaves: dict[str, Any] = {}
    for key, value in serialize_record(state).items():
        if is_dataclass(value):
            nested = _flatten_state(value)
            leaves |= {key + _SEPARATOR + inner_key: leaf for inner_key, leaf in nested.items()}
        else:
            leaves[key] = value
    return leaves
