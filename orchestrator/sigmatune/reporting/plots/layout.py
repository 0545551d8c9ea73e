"""What the figures share: their style, their panels, and how they are saved."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from sigmatune._support.atomic_io import write_atomically
from sigmatune.observations.specs import SEASONS
from sigmatune.problem.field_views import FieldView

BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#777777"
WIDTH_INCHES = 7
"""Two columns of a journal."""
MAX_PANELS, MAX_LABELS = 9, 40
_MAX_LABEL_CHARACTERS, _MAX_LABELLED_LEVELS = 32, 6
_DOTS_PER_INCH = 180
_AXIS_LABELS = {"lat": "latitude", "lon": "longitude", "k": "component"}
_LEVEL_LABELS = {"pressure": "pressure (hPa)", "hybrid": "hybrid level", "depth": "depth (m)"}
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titley": 1,  # an automatic position measures every tick label again
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 5),
    "axes.unicode_minus": False,  # a PDF would embed a second font subset for it
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "text.parse_math": False,  # names come from the user
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    figure: Figure
    is_raster: bool = False
    """Whether the page gets it as PNG, whose size does not depend on how much is drawn."""

    def save(self, directory: Path) -> str:
        """Write the figure as NAME.pdf in `directory`, and return it as a data URL."""
        page_format, media_type = ("png", "png") if self.is_raster else ("svg", "svg+xml")
        buffers = {file_format: io.BytesIO() for file_format in ("pdf", page_format)}
        for text in self.figure.findobj(Text):
            text.set_fontfeatures(["-liga"])  # a PDF would embed a second font subset for "fi"
        for file_format, buffer in buffers.items():
            self.figure.savefig(buffer, format=file_format, dpi=_DOTS_PER_INCH)
            self.figure.set_layout_engine(None)  # the second format reuses the layout
        write_atomically(directory / f"{self.name}.pdf", buffers["pdf"].getbuffer())
        content = base64.b64encode(buffers[page_format].getvalue()).decode()
        return f"data:image/{media_type};base64,{content}"


@contextmanager
def apply_style() -> Iterator[None]:
    """Use the report's style for the figures that are created and saved in this context."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        yield


def create_panels(
    count: int, row_inches: float = 1.9, column_count: int | None = None
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels, in rows of height `row_inches`."""
    column_count = column_count or (2 if count == 4 else min(count, 3))
    row_count = math.ceil(count / column_count)
    figure = Figure((WIDTH_INCHES, 0.3 + row_count * row_inches), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    if column_count > 2:
        for panel in panels:
            panel.locator_params(nbins=4)
    return figure, panels


def add_legend(figure: Figure) -> None:
    """Add to `figure` one legend of everything that is labelled in any of its panels."""
    entries = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
    handles = {label: handle for panel_entries in entries for handle, label in panel_entries}
    figure.legend([*handles.values()], [*handles], loc="outside upper right", ncols=5)


def label_axis(axis: Axis, name: str, view: FieldView) -> None:
    """Label `axis` as the axis `name` of `view`. Levels increase downwards."""
    axis.set_label_text(_AXIS_LABELS.get(name, name))
    if name == "lev":
        axis.set_label_text(_LEVEL_LABELS.get(view.observation.level_kind, "level"))
        if len(levels := view.coords[name]) <= _MAX_LABELLED_LEVELS:
            axis.set_ticks(levels, [f"{level:.4g}" for level in levels])
        axis.set_inverted(True)
    elif name in ("lat", "lon"):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 3, 6, 10]))
    elif name == "season":
        axis.set_ticks(range(1, len(SEASONS) + 1), [*SEASONS])
    else:
        axis.set_major_locator(MaxNLocator("auto", integer=True))


def shorten_label(label: str) -> str:
    """Return `label` with its middle elided, if it is too long for an axis."""
    half = _MAX_LABEL_CHARACTERS // 2
    return f"{label[:half]}…{label[1 - half :]}" if len(label) > _MAX_LABEL_CHARACTERS else label


def describe_truncation(total_count: int, shown_count: int, noun: str) -> str:
    """Return a sentence for a caption if only `shown_count` of `total_count` `noun` are shown."""
    sentence = f" These are the first {shown_count} of {total_count} {noun}."
    return sentence if total_count > shown_count else ""


def compute_stride(total_count: int, max_count: int) -> int:
    """Return the stride that thins `total_count` items to at most `max_count`."""
    return math.ceil(total_count / max_count)
