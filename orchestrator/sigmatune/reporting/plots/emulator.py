"""Figures of the emulator: its Sobol indices and its cross-validation."""

import numpy as np
lazy import xarray as xr

from sigmatune.problem.emulator_assessment import EmulatorAssessment
from sigmatune.reporting.formatting import append_units
from sigmatune.reporting.plots.layout import (
    BLUE,
    GREY,
    Chart,
    compute_stride,
    create_panels,
    describe_truncation,
    shorten_label,
)
from sigmatune.reporting.plots.matrix import draw_matrix

_MAX_PANELS, _MAX_MARKERS, _MAX_PARAMETERS = 6, 1000, 60
_MIN_SKILL = 0.2
"""Below this, the indices describe mostly the noise that the emulator has fitted."""
_PANELS_INCHES = 6
"""The width of a row of panels, which makes each about square."""


def plot_sobol_indices(indices: xr.Dataset, observation_count: int) -> Chart:
    """Plot the total `indices` of the first of `observation_count` observations."""
    shown = indices.isel(parameter=slice(_MAX_PARAMETERS))
    totals, labels = shown.total.values, shown.observation.values
    has_skill = shown.skill.values >= _MIN_SKILL
    shades = totals * has_skill[:, None]
    figure = draw_matrix(
        shades / (shades.max() or 1),
        [
            [f"{total:.2f}" if is_reliable else f"({total:.2f})" for total in row]
            for row, is_reliable in zip(totals, has_skill, strict=True)
        ],
        [
            f"{shorten_label(label)} ({_format_skill(skill)})"
            for label, skill in zip(labels, shown.skill.values, strict=True)
        ],
        [*map(shorten_label, shown.parameter.values)],
    )
    caption = (
        "The share of each observation's variance over the runs' ranges that involves each "
        "parameter, interactions included. The most influential parameter is first. Indices in "
        f"parentheses mean little, as the emulator's skill is below {_MIN_SKILL}."
    )
    caption += describe_truncation(observation_count, len(labels), "observations")
    caption += describe_truncation(indices.sizes["parameter"], totals.shape[1], "parameters")
    return Chart("sobol", "Sobol indices", caption, figure)


def plot_validation(assessment: EmulatorAssessment) -> Chart:
    """Plot each observation's cross-validated predictions in `assessment` against the runs."""
    shown = [*assessment.validations.items()][:_MAX_PANELS]
    column_count = 4 if len(shown) == 4 else 3
    figure, panels = create_panels(len(shown), _PANELS_INCHES / column_count, column_count)
    for (label, validation), panel in zip(shown, panels, strict=True):
        size = validation.actual.size
        # A random sample, because a stride could pick the same grid point from every run.
        count = size // compute_stride(size, _MAX_MARKERS)
        indices = np.random.default_rng(0).choice(size, count, replace=False)
        actual, predicted = validation.actual.flat[indices], validation.predicted.flat[indices]
        panel.axline((0, 0), slope=1, color=GREY, lw=0.6)
        panel.plot(actual, predicted, ".", color=BLUE, ms=3, alpha=0.6, rasterized=True)
        title = f"{shorten_label(label)}\n{_format_skill(validation.skill)}"
        panel.set(title=title, xlabel=append_units("model", validation.units), ylabel="emulator")
    caption = (
        f"Each of {assessment.run_count} full-length runs, as predicted by an emulator that was "
        "fitted without it. Values are anomalies from the runs' mean, and skill is the share of "
        "their variance that is predicted."
    )
    caption += describe_truncation(assessment.observation_count, len(shown), "observations")
    return Chart("emulator", "Emulator validation", caption, figure)


def _format_skill(skill: float) -> str:
    return "constant" if np.isnan(skill) else f"skill {skill:z.2f}"
