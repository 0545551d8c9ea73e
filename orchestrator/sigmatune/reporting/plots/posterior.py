"""Figures of the posterior: its marginals within the bounds, and its pairs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from sigmatune._support.types import Array
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.problem.analysis import PosteriorDraws
from sigmatune.reporting.formatting import format_number
from sigmatune.reporting.plots.layout import (
    BLUE,
    GREY,
    MAX_LABELS,
    ORANGE,
    RED,
    WIDTH_INCHES,
    Chart,
    add_legend,
    compute_stride,
    create_panels,
    describe_truncation,
    shorten_label,
)

_MAX_MARKERS, _BIN_COUNT = 2000, 30
_MAX_CORNER_PARAMETERS, _CORRELATED_PARAMETER_COUNT = 5, 3
_MARGINAL_HEIGHT = 0.8
"""As a fraction of a row."""
_MAX_PAIR_LABEL_CHARACTERS = 16
"""A longer name in the usual font would overlap that of the next row."""
_MARK_STYLES = {
    "default": (ORANGE, "o", "-"),
    "estimate": ("black", "d", "-"),
    "truth": (RED, "x", "--"),
}
"""The colour, marker and line style."""
_DESCRIPTIONS = {
    "posterior": ("Posterior", "Draws from the posterior."),
    "gaussian": ("Posterior", "Draws within the bounds from a Gaussian approximation of it."),
    "region": ("Region not ruled out", "Uniform samples of the region, which is not a posterior."),
}


@dataclass(frozen=True)
class _Marginal:
    """One parameter's draws, and the values to mark beside them."""

    name: str
    draws: Array
    bounds: Array
    is_log_scale: bool
    marks: Mapping[str, float]
    """By key of `_MARK_STYLES`."""


def plot_posterior(
    posterior: PosteriorDraws,
    space: ParameterSpace,
    estimate: Mapping[str, float],
    truth: Mapping[str, float],
) -> Iterator[Chart]:
    """Yield all pairs of `posterior` if they are few, or else its marginals and a few pairs."""
    title, source = _DESCRIPTIONS[posterior.kind]
    start = dict(zip(space.names, space.start_values, strict=True))
    points = {"default": start, "estimate": estimate, "truth": truth}
    marginals = [
        _Marginal(
            shorten_label(name),
            posterior.draws[:, index],
            space.fixed_bounds[:, index],
            space.is_log_scale[index],
            {key: point[name] for key, point in points.items() if name in point},
        )
        for index, name in enumerate(space.names)
    ]
    if len(marginals) <= _MAX_CORNER_PARAMETERS:
        yield Chart("posterior", title, source, _draw_pairs(marginals))
        return
    caption = f"{source} Each axis spans the parameter's bounds, where it has them."
    caption += describe_truncation(len(marginals), MAX_LABELS, "parameters")
    yield Chart("posterior", title, caption, _draw_marginals(marginals[:MAX_LABELS]))
    indices = posterior.find_most_correlated(_CORRELATED_PARAMETER_COUNT)
    figure = _draw_pairs([marginals[index] for index in indices])
    yield Chart("correlations", "The most correlated parameters", source, figure)


def _draw_marginals(marginals: Sequence[_Marginal]) -> Figure:
    """Draw each of `marginals` on its own range, in one row of a single panel."""
    figure, (panel,) = create_panels(1, row_inches=0.1 + 0.3 * len(marginals))
    labels, marks = [], defaultdict(list)
    for row, marginal in enumerate(marginals):
        values = np.append(marginal.draws, [*marginal.marks.values()])
        limits = np.where(
            np.isfinite(marginal.bounds), marginal.bounds, np.quantile(values, [0, 1])
        )
        is_log = marginal.is_log_scale and limits[0] > 0
        normalize = (LogNorm if is_log else Normalize)(*limits)
        counts, edges = np.histogram(normalize(marginal.draws), _BIN_COUNT)
        heights = _MARGINAL_HEIGHT * counts / counts.max() - row
        panel.stairs(heights, edges, baseline=-row, fill=True, color=BLUE, alpha=0.6)
        for key, value in marginal.marks.items():
            marks[key].append((normalize(value), -row))
        for position, limit, alignment in zip(
            (-0.012, 1.012), limits, ("right", "left"), strict=True
        ):
            panel.text(position, -row, format_number(limit, 3), ha=alignment, va="center", c=GREY)
        labels.append(f"{marginal.name} (log)" if is_log else marginal.name)
    rows = -np.arange(len(marginals))
    panel.hlines(rows, 0, 1, GREY, lw=0.5)
    for key, positions in marks.items():
        colour, marker, _ = _MARK_STYLES[key]
        panel.plot(*np.transpose(positions), marker, color=colour, label=key)
    panel.set_yticks(rows, labels)
    panel.set(xticks=[], xlim=(-0.15, 1.15), ylim=(0.6 - len(marginals), 1))
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    add_legend(figure)
    return figure


def _draw_pairs(marginals: Sequence[_Marginal]) -> Figure:
    """Draw each of `marginals`, and each pair of them, over the range of their draws."""
    count = len(marginals)
    figure = Figure((WIDTH_INCHES, 0.9 + 1.1 * count), layout="constrained")
    thinned = slice(None, None, compute_stride(len(marginals[0].draws), _MAX_MARKERS))
    has_long_name = any(len(item.name) > _MAX_PAIR_LABEL_CHARACTERS for item in marginals)
    font_size = "small" if has_long_name else "medium"
    grid = figure.add_gridspec(count, count)
    diagonal: dict[int, Axes] = {}
    for row, y in enumerate(marginals):
        for column, x in enumerate(marginals[: row + 1]):
            panel = figure.add_subplot(grid[row, column], sharex=diagonal.get(column))
            if row == column:
                diagonal[column] = panel
                panel.stairs(*np.histogram(x.draws, _BIN_COUNT), fill=True, color=BLUE, alpha=0.6)
            else:
                x_draws, y_draws = x.draws[thinned], y.draws[thinned]
                panel.plot(x_draws, y_draws, ".", c=BLUE, ms=1.5, alpha=0.4, rasterized=True)
                _draw_marks(panel.axhline, y)
            _draw_marks(panel.axvline, x)
            panel.locator_params(nbins=3)
            is_bottom, is_left = row == count - 1, row > 0 and column == 0
            panel.set_xlabel(x.name if is_bottom else "", size=font_size)
            panel.set_ylabel(y.name if is_left else "", size=font_size)
            panel.tick_params(labelbottom=is_bottom, labelleft=is_left, left=row != column)
            panel.tick_params("x", labelrotation=30)  # a narrow posterior has long tick labels
    add_legend(figure)
    return figure


def _draw_marks(draw_line: Callable[..., object], marginal: _Marginal) -> None:
    """Call `draw_line` for each mark of `marginal`, except a default that is beyond its draws."""
    for key, value in marginal.marks.items():
        if key != "default" or marginal.draws.min() <= value <= marginal.draws.max():
            colour, _, style = _MARK_STYLES[key]
            draw_line(value, color=colour, ls=style, lw=0.8, label=key)
