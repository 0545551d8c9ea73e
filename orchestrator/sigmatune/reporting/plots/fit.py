"""Figures of profiles and single values beside their targets."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from sigmatune._support.types import Array
from sigmatune.problem.comparison import ObservationComparison, Stage
from sigmatune.problem.field_views import FieldView
from sigmatune.reporting.comparison_text import describe_view, mark_held_out
from sigmatune.reporting.formatting import append_units
from sigmatune.reporting.plots.layout import (
    BLUE,
    GREY,
    MAX_LABELS,
    ORANGE,
    Chart,
    add_legend,
    compute_stride,
    create_panels,
    describe_truncation,
    label_axis,
    shorten_label,
)

_MAX_VALUES, _MAX_MARKED_VALUES = 1000, 12
_MAX_PROFILES, _MAX_PAIRED_PROFILES = 12, 3
_NOISE_COLOUR, _NOISE_BAND_SD = "#e4e4e4", 2
_STAGE_STYLES: Mapping[Stage, tuple[str, str]] = {
    "default": (ORANGE, "-"),
    "tuned": (BLUE, "-"),
    "irreducible": ("black", ":"),
}
_NOISE_CAPTION = "The band is two standard deviations of the noise."


def plot_residuals(residuals: Array) -> Chart:
    """Plot the whitened `residuals` of the best run, for a likelihood with no time means."""
    figure, (panel,) = create_panels(1)
    indices = np.arange(0, len(residuals), compute_stride(len(residuals), _MAX_VALUES))
    panel.axhspan(-_NOISE_BAND_SD, _NOISE_BAND_SD, color=_NOISE_COLOUR)
    panel.axhline(0, color=GREY)
    panel.plot(indices, residuals[indices], ".", color=BLUE)
    panel.set(xlabel="output", ylabel="(model - target) / noise")
    caption = "The whitened residuals of the run that fitted best."
    return Chart("fit", "Model against target", caption, figure)


def plot_profiles(views: Sequence[FieldView], stage_names: Mapping[Stage, str]) -> Chart:
    """Plot the bias of each one-dimensional view in `views` and, if they are few, its values."""
    shown, is_paired = views[:_MAX_PROFILES], len(views) <= _MAX_PAIRED_PROFILES
    if is_paired:
        figure, panels = create_panels(2 * len(shown), column_count=2)
        for view, panel in zip(shown, panels[::2], strict=True):
            _draw_profile(panel, view, stage_names, is_difference=False)
        panels = panels[1::2]
    else:
        figure, panels = create_panels(len(shown))
    for view, panel in zip(shown, panels, strict=True):
        _draw_profile(panel, view, stage_names, is_difference=True)
    add_legend(figure)
    caption = f"Bias is model minus target. {_NOISE_CAPTION}"
    return Chart(
        "profiles",
        "Profiles",
        caption + describe_truncation(len(views), len(shown), "profiles"),
        figure,
    )


def plot_scalars(
    observations: Sequence[ObservationComparison], stage_names: Mapping[Stage, str]
) -> Chart:
    """Plot the bias of each of the single-valued `observations`, relative to its noise."""
    shown = observations[:MAX_LABELS]
    figure, (panel,) = create_panels(1, row_inches=0.7 + 0.2 * len(shown))
    panel.axvspan(-_NOISE_BAND_SD, _NOISE_BAND_SD, color=_NOISE_COLOUR, label="noise")
    panel.axvline(0, color=GREY, label="target")
    for stage in ("default", "tuned"):
        if stage in shown[0].biases:
            residuals = [
                item.biases[stage] / item.noise for item in shown if item.noise is not None
            ]
            colour, _ = _STAGE_STYLES[stage]
            panel.plot(residuals, range(len(shown)), "o", color=colour, label=stage_names[stage])
    panel.set_yticks(
        range(len(shown)), [mark_held_out(shorten_label(item.label), item) for item in shown]
    )
    panel.set(xlabel="(model - target) / noise", ylim=(len(shown) - 0.5, -0.5))
    add_legend(figure)
    caption = _NOISE_CAPTION + describe_truncation(len(observations), len(shown), "values")
    return Chart("fit", "Single values", caption, figure)


def _draw_profile(
    panel: Axes, view: FieldView, stage_names: Mapping[Stage, str], is_difference: bool
) -> None:
    """Draw the biases in `view`, or else its values. Levels run down the vertical axis."""
    ((axis_name, all_points),) = view.coords.items()
    thinned = slice(None, None, compute_stride(len(all_points), _MAX_VALUES))
    points, is_vertical = np.array(all_points)[thinned], axis_name == "lev"
    marker = "." if len(points) <= _MAX_MARKED_VALUES else ""
    baseline = 0 * view.target if is_difference else view.target

    def draw_line(values: Array, colour: str, style: str, label: str) -> None:
        x, y = (values[thinned], points) if is_vertical else (points, values[thinned])
        panel.plot(x, y, color=colour, ls=style, marker=marker, label=label)

    if is_difference and view.observation.noise is not None:
        band = np.full(view.target.shape, np.nan)
        band[np.isfinite(view.target)] = _NOISE_BAND_SD * view.observation.noise
        fill = panel.fill_betweenx if is_vertical else panel.fill_between
        fill(points, -band[thinned], band[thinned], color=_NOISE_COLOUR, label="noise")
    draw_line(baseline, GREY, "-", "target")
    for stage, bias in view.biases.items():
        if is_difference or stage != "irreducible":
            draw_line(baseline + bias, *_STAGE_STYLES[stage], stage_names[stage])
    axis, value_axis = (panel.yaxis, panel.xaxis) if is_vertical else (panel.xaxis, panel.yaxis)
    label_axis(axis, axis_name, view)
    units = view.observation.layout.units
    value_axis.set_label_text(append_units("bias" if is_difference else "value", units))
    panel.set_title(describe_view(view, shorten_label(view.observation.label)))
