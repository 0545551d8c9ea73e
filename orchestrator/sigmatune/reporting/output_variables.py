"""The campaign dataset's variables for each run's outputs and for the targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sigmatune._support.names import SHORT
from sigmatune.campaign.run_store import IMPORTED_RUNS, RunTable
from sigmatune.observations.vectors import Observations, Series, unflatten_observations

type Variables = dict[str, tuple[Any, ...]]
"""By name: dimensions, values and perhaps attributes, as xarray takes them."""

_RUN_COLUMNS = ("parameters", "length", "status")


def build_output_variables(
    layouts: Mapping[str, Observations], imported: RunTable, own: RunTable, has_target: bool
) -> Variables:
    """Return the outputs of the `imported` and `own` runs, labelled as in `layouts`.

    `layouts` holds the targets by configuration, if `has_target`.
    """
    variables: Variables = {}
    axes = _name_axes(layouts)
    for name, layout in layouts.items():
        if not (tables := [table for table in (imported, own) if name in table.outputs]):
            continue
        variables |= _build_run_variables(name, tables)
        outputs = unflatten_observations(np.vstack([t.outputs[name] for t in tables]), layout)
        for label, series in layout.items():
            dimensions, suffix = axes[name, label], _format_suffix(label)
            attributes = {"long_name": label} | ({"units": series.units} if series.units else {})
            for dimension, points in zip(dimensions, series.coords.values(), strict=True):
                variables[dimension] = (dimension, points)
            by_run = ((f"{name}_run", *dimensions), outputs[label].values, attributes)
            variables[f"{name}_output_{suffix}"] = by_run
            if series.areas is not None:
                variables[f"{name}_area_{suffix}"] = (dimensions, series.areas)
            if has_target:
                target = _build_target(name, series, dimensions)
                variables[f"{name}_target_{suffix}"] = (*target, attributes)
    return variables


def _build_run_variables(name: str, tables: Sequence[RunTable]) -> Variables:
    """Return what identifies each run of the configuration `name` in `tables`."""

    def concatenate(key: str) -> Any:
        return np.concatenate([table.get_column(key, name) for table in tables])

    run = f"{name}_run"
    variables: Variables = {
        f"{name}_{key}": ((run, "parameter") if key == "parameters" else run, concatenate(key))
        for key in _RUN_COLUMNS
    }
    rounds = [
        table.get_column("run_round", name)
        if "run_round" in table.columns
        else np.full(len(table.outputs[name]), IMPORTED_RUNS)
        for table in tables
    ]
    variables[f"{name}_round"] = (run, np.concatenate(rounds))
    if name == SHORT:
        variables[f"{name}_start_state"] = (run, concatenate("start_index"))
    return variables


def _build_target(name: str, series: Series, dimensions: Sequence[str]) -> tuple[Any, ...]:
    """Return the dimensions and values of the target `series` of the configuration `name`."""
    if name == SHORT:
        return ("start_state", *dimensions), series.values
    return dimensions, series.values.mean(axis=0)


def _name_axes(layouts: Mapping[str, Observations]) -> dict[tuple[str, str], tuple[str, ...]]:
    """Return the dimensions of each observation, by configuration and label.

    An axis keeps its plain name, such as `lat`, only if all observations agree on its points.
    """
    all_series = {
        (name, label): series
        for name, layout in layouts.items()
        for label, series in layout.items()
    }
    variants: dict[str, set[tuple[float, ...]]] = {}
    for series in all_series.values():
        for axis, points in series.coords.items():
            variants.setdefault(axis, set()).add(tuple(points))
    return {
        (name, label): tuple(
            axis if len(variants[axis]) == 1 else f"{name}_{axis}_{_format_suffix(label)}"
            for axis in series.coords
        )
        for (name, label), series in all_series.items()
    }


def _format_suffix(label: str) -> str:
    """Return `label` as the end of a NetCDF name, which cannot hold a slash or end in a space."""
    return label.replace("/", "\N{DIVISION SLASH}").strip()
