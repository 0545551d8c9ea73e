"""A table of shaded cells, with one for each observation and parameter."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from sigmatune._support.types import Array
from sigmatune.reporting.plots.layout import create_panels

_MAX_ANNOTATED_COLUMNS, _MAX_ANNOTATED_CELLS = 12, 480
_MAX_UPRIGHT_CHARACTERS = 80
"""Column labels are rotated if, each as long as the longest, they have more characters in all."""
_ROW_INCHES, _MARGIN_INCHES, _CHARACTER_INCHES = 0.21, 0.3, 0.04
_DARK_SHADE, _DARKEST_SHADE = 0.6, 1.15


def draw_matrix(
    shades: Array,
    cell_texts: Sequence[Sequence[str]],
    observation_labels: Sequence[str],
    parameter_labels: Sequence[str],
) -> Figure:
    """Draw `shades` (observation, parameter), from 0 to 1, with `cell_texts` if those fit.

    The longer axis runs down the page, where there is room for any number of labels.
    """
    texts, row_labels, column_labels = np.array(cell_texts), observation_labels, parameter_labels
    if len(column_labels) > len(row_labels):
        shades, texts, row_labels, column_labels = shades.T, texts.T, column_labels, row_labels
    label_width = max(len(line) for label in column_labels for line in label.splitlines() or [""])
    is_crowded = len(column_labels) * label_width > _MAX_UPRIGHT_CHARACTERS
    margin_inches = _MARGIN_INCHES + (_CHARACTER_INCHES * label_width if is_crowded else 0)
    figure, (panel,) = create_panels(1, row_inches=margin_inches + _ROW_INCHES * len(row_labels))
    panel.pcolormesh(shades, cmap="Blues", vmin=0, vmax=_DARKEST_SHADE, edgecolors="white", lw=1)
    panel.xaxis.tick_top()
    rotation = {"rotation": 40, "ha": "left", "rotation_mode": "anchor"} if is_crowded else {}
    panel.set_xticks(np.arange(len(column_labels)) + 0.5, column_labels, **rotation)  # type: ignore[arg-type]
    panel.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels)
    panel.invert_yaxis()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    if len(column_labels) <= _MAX_ANNOTATED_COLUMNS and shades.size <= _MAX_ANNOTATED_CELLS:
        for (row, column), shade in np.ndenumerate(shades):
            colour = "white" if shade > _DARK_SHADE else "black"
            text = str(texts[row, column])
            label = panel.text(column + 0.5, row + 0.5, text, ha="center", va="center", c=colour)
            label.set(in_layout=False, fontsize=7)
    return figure
