"""Figures of a campaign's course: its parameters and its attempts."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from sigmatune._support.types import Array
from sigmatune.campaign.array_files import Arrays
from sigmatune.reporting.plots.layout import (
    BLUE,
    GREEN,
    GREY,
    MAX_PANELS,
    ORANGE,
    RED,
    Chart,
    add_legend,
    compute_stride,
    create_panels,
    describe_truncation,
)

_MAX_MARKERS, _MAX_TRACE_STEPS = 2000, 500
_ENDING_COLOURS = {"finished": GREEN, "interrupted": ORANGE, "failed": RED}
_CONFIGURATION_STYLES = ((BLUE, "s"), (ORANGE, "o"), (GREEN, "^"), (RED, "D"))


def plot_parameters(
    columns: Arrays, start: Mapping[str, float], truth: Mapping[str, float]
) -> Chart:
    """Plot each parameter's chains, or its path from `start`, from the run store's `columns`."""
    figure, panels = create_panels(min(len(start), MAX_PANELS))
    for index, (name, panel) in enumerate(zip(start, panels, strict=False)):
        panel.set_title(name)
        if name in truth:
            panel.axhline(truth[name], color="black", ls="--", lw=0.8, label="truth")
        if "draws" in columns:
            _draw_trace(panel, columns["draws"][..., index])
        else:
            _draw_path(panel, columns, start[name], columns["estimate"][:, index])
    add_legend(figure)
    caption = (
        "Each chain, step by step." if "draws" in columns else "From the start, round by round."
    )
    caption += describe_truncation(len(start), len(panels), "parameters")
    return Chart("parameters", "Parameters", caption, figure)


def plot_timeline(start_times: Array, durations: Array, endings: Sequence[str]) -> Chart:
    """Plot one bar for each attempt, given `start_times` and `durations` in seconds."""
    offsets = start_times - start_times.min()
    span, lanes = (offsets + durations).max(), _assign_lanes(offsets, durations)
    unit, unit_seconds = ("hours", 3600) if span > 7200 else ("minutes", 60)
    if span <= 120:
        unit, unit_seconds = "seconds", 1
    lane_count = int(lanes.max())
    figure, (panel,) = create_panels(1, row_inches=min(3, 1.1 + 0.1 * lane_count))
    categories = np.where(np.isin(endings, [*_ENDING_COLOURS]), endings, "failed")
    lengths = np.maximum(0.97 * durations, span / 1000)  # with a gap between consecutive attempts
    for ending, colour in _ENDING_COLOURS.items():
        if (is_selected := categories == ending).any():
            panel.hlines(
                lanes[is_selected],
                offsets[is_selected] / unit_seconds,
                (offsets + lengths)[is_selected] / unit_seconds,
                colour,
                lw=min(8, 120 / lane_count),
                label=ending,
                rasterized=is_selected.sum() > _MAX_MARKERS,
            )
    panel.set(xlabel=unit, ylabel="concurrent attempts", ylim=(0.4, lane_count + 0.6))
    panel.locator_params("y", integer=True)
    add_legend(figure)
    return Chart("timeline", "Members", "Every attempt, except those of truth runs.", figure)


def _draw_trace(panel: Axes, chains: Array) -> None:
    """Draw `chains`, of shape (step, chain), against the step."""
    steps = np.arange(0, len(chains), compute_stride(len(chains), _MAX_TRACE_STEPS))
    panel.plot(steps + 1, chains[steps], lw=0.6)
    panel.set_xlabel("step")


def _draw_path(panel: Axes, columns: Arrays, start: float, path: Array) -> None:
    """Draw `path`, one parameter's estimate after each round, against the cumulative cost."""
    last_rows = np.searchsorted(columns["run_round"], columns["round"], side="right") - 1
    cost, unit = np.cumsum(columns["core_hours"])[last_rows], "core-hours"
    if cost[-1] <= 0.1:
        cost, unit = 3600 * cost, "core-seconds"
    panel.plot([0, *cost], [start, *path], color=GREY)
    configurations = columns["configuration"][last_rows]
    for name, (colour, marker) in zip(sorted({*configurations}), cycle(_CONFIGURATION_STYLES)):
        is_selected = configurations == name
        panel.plot(cost[is_selected], path[is_selected], marker, c=colour, label=f"{name} round")
    panel.set(xlabel=unit, xlim=(0, None))


def _assign_lanes(start_times: Array, durations: Array) -> Array:
    """Return for each attempt the lowest lane, from 1, in which it overlaps no other."""
    end_times: list[float] = []
    lanes = np.zeros(len(start_times))
    for index in np.argsort(start_times):
        free_lanes = (lane for lane, end in enumerate(end_times) if end <= start_times[index])
        lane = next(free_lanes, len(end_times))
        end_times[lane : lane + 1] = [start_times[index] + durations[index]]
        lanes[index] = lane + 1
    return lanes
