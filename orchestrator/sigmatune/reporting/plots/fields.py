"""Maps and sections of the target and of the model's bias."""

from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from sigmatune._support.types import Array
from sigmatune.problem.comparison import Stage
from sigmatune.problem.field_views import FieldView
from sigmatune.reporting.comparison_text import describe_view
from sigmatune.reporting.formatting import append_units, format_number, format_units
from sigmatune.reporting.plots.coastlines import FULL_CIRCLE, select_coastlines
from sigmatune.reporting.plots.layout import WIDTH_INCHES, Chart, label_axis

_PANEL_INCHES = (2.6, 1.4)
_LEFT_INCHES, _BOTTOM_INCHES, _TOP_INCHES = 0.55, 0.42, 0.28
_COLUMN_INCHES, _ROW_INCHES = 3.2, 1.72
_COLOUR_BAR_INCHES, _COLOUR_BAR_GAP_INCHES = 0.09, 0.06
"""The layout is fixed, because a layout engine would double the time of a report."""
_COLOUR_QUANTILE = 0.99
"""A few extreme cells, as over mountains, must not wash out the pattern."""
_MISSING_COLOUR = "#bbbbbb"


def plot_field(view: FieldView, stage_names: Mapping[Stage, str], name: str) -> Chart:
    """Plot the biases in the two-dimensional `view` on one colour scale, and then its target."""
    units, panel_count = format_units(view.observation.layout.units), len(view.biases) + 1
    row_count = (panel_count + 1) // 2
    height = _BOTTOM_INCHES + (row_count - 1) * _ROW_INCHES + _PANEL_INCHES[1] + _TOP_INCHES
    figure = Figure((WIDTH_INCHES, height))
    limit = max(np.nanquantile(np.abs(bias), _COLOUR_QUANTILE) for bias in view.biases.values())
    bias_colours = _create_colours("RdBu_r", -(limit or 1), limit or 1)
    panels = [
        (
            f"{stage_names[stage]}: RMSE {format_number(view.compute_rmse(stage), 3, '#')} {units}",
            bias,
            bias_colours,
        )
        for stage, bias in view.biases.items()
    ]
    target_colours = _create_colours("viridis", *np.nanquantile(view.target, [0, 1]))
    for index, (title, values, colours) in enumerate(
        [*panels, (append_units("target", units), view.target, target_colours)]
    ):
        row, column = divmod(index, 2)
        left = _LEFT_INCHES + column * _COLUMN_INCHES
        bottom = _BOTTOM_INCHES + (row_count - 1 - row) * _ROW_INCHES
        panel = _add_panel(figure, left, bottom, *_PANEL_INCHES)
        _draw_values(panel, view, values, colours)
        panel.set_title(title, pad=4)
        panel.yaxis.set_visible(column == 0)
        panel.xaxis.set_visible(index + 2 >= panel_count)
        if colours is target_colours or index == min(1, len(view.biases) - 1):
            left += _PANEL_INCHES[0] + _COLOUR_BAR_GAP_INCHES
            bar = _add_panel(figure, left, bottom, _COLOUR_BAR_INCHES, _PANEL_INCHES[1])
            figure.colorbar(colours, bar, extend="both" if colours is bias_colours else "neither")
            bar.locator_params(nbins=5)
    caption = f"Model minus target, on one colour scale{units and f' in {units}'}."
    if np.isnan(view.target).any():
        caption += " Grey cells are not compared."
    return Chart(name, describe_view(view), caption, figure, is_raster=True)


def _create_colours(name: str, lower: float, upper: float) -> ScalarMappable:
    colour_map = matplotlib.colormaps[name].with_extremes(bad=_MISSING_COLOUR)
    return ScalarMappable(Normalize(lower, upper), colour_map)


def _add_panel(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Add to `figure` axes whose position and size are in inches."""
    x_inches, y_inches = figure.get_size_inches()
    return figure.add_axes(
        (left / x_inches, bottom / y_inches, width / x_inches, height / y_inches)
    )


def _draw_values(panel: Axes, view: FieldView, values: Array, colours: ScalarMappable) -> None:
    """Draw `values`, which has the two axes of `view`, with any levels on the vertical axis."""
    (y_name, y), (x_name, x) = ((name, np.array(points)) for name, points in view.coords.items())
    if x_name == "lev":
        x_name, x, y_name, y, values = y_name, y, x_name, x, values.T
    if x_name == "lon":
        x, values = _unwrap_longitudes(x, values)
    x_edges, y_edges = _compute_edges(x_name, x), _compute_edges(y_name, y)
    lower, upper = colours.get_clim()
    panel.pcolorfast(x_edges, y_edges, values, cmap=colours.cmap, vmin=lower, vmax=upper)
    if (y_name, x_name) == ("lat", "lon"):
        panel.plot(*select_coastlines(x_edges[0], x_edges[-1]).T, color="#222", lw=0.4)
    panel.set(xlim=x_edges[[0, -1]], ylim=y_edges[[0, -1]])
    panel.spines[:].set_visible(True)
    label_axis(panel.xaxis, x_name, view)
    label_axis(panel.yaxis, y_name, view)


def _unwrap_longitudes(longitudes: Array, values: Array) -> tuple[Array, Array]:
    """Reorder `longitudes` and the columns of `values` to join a region that crosses their seam."""
    gaps = np.diff(longitudes, prepend=longitudes[-1] - FULL_CIRCLE)
    first = int(gaps.argmax()) if gaps.max() > 2 * gaps[0] else 0
    if not first:
        return longitudes, values
    unwrapped = np.concatenate([longitudes[first:] - FULL_CIRCLE, longitudes[:first]])
    return unwrapped, np.roll(values, -first, axis=1)


def _compute_edges(name: str, centres: Array) -> Array:
    """Return the edges of the cells at `centres` on the axis `name`."""
    padded = np.pad(centres, 1, mode="reflect", reflect_type="odd")
    edges = (padded[1:] + padded[:-1]) / 2
    return np.clip(edges, -90, 90) if name == "lat" else edges
