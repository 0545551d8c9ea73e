"""Default against tuned, as a table and sentences."""

from calendar import month_abbr
from collections.abc import Mapping

from sigmatune.observations.specs import SEASONS
from sigmatune.problem.comparison import Comparison, ObservationComparison, Stage
from sigmatune.problem.field_views import FieldView
from sigmatune.reporting.formatting import format_number, format_units

_HELD_OUT = " (held out)"
_MEAN_NAMES = {"lon": "zonal mean", "lev": "mean over levels"}
_ROUND_OFF = 1e-9
"""Relative to the tuned RMSE, an irreducible RMSE below this is zero."""


def name_stages(comparison: Comparison) -> dict[Stage, str]:
    """Return what to call each stage. Only a full-length run at the estimate is "tuned"."""
    names: dict[Stage, str] = {}
    for stage, run in comparison.runs.items():
        name: str = stage
        if run.distance:
            name = "nearest run"
        elif stage == "tuned" and not comparison.is_fitted:
            name = "best run"
        names[stage] = f"{name}, shortened" if run.length_fraction < 1 else name
    return names | {"irreducible": "irreducible"}


def describe_comparison(comparison: Comparison | None) -> list[str]:
    """Return the sentences that say which runs `comparison` shows, and which are missing."""
    if not comparison:
        return ["No long run's time means are stored, so there is no default or tuned run to show."]
    default, tuned, sentences = comparison.runs.get("default"), comparison.runs["tuned"], []
    if comparison.is_exact:
        misfits = comparison.misfits
        ending = "run at the estimate (tuned)" if comparison.is_fitted else "best run"
        return [
            f"The misfit went from {misfits['default']:.3g} in the run at the start (default) to "
            f"{misfits['tuned']:.3g} in the {ending}."
        ]
    if not default:
        sentences.append(
            "There is no long run at the start, so the default is not shown. To make one, resume "
            "with --set budget.default_run=true."
        )
    elif not default.is_exact:
        sentences.append(_describe_shortened_run("start", default.length_fraction))
    if tuned.distance:
        sentences.append(
            "There is no long run at the estimate. The nearest run is shown instead, at a distance "
            f"of {tuned.distance:.2g} parameter scales."
        )
    elif not tuned.is_exact:
        sentences.append(_describe_shortened_run("estimate", tuned.length_fraction))
    return sentences


def build_score_table(comparison: Comparison) -> dict[str, list[str]]:
    """Return the columns of each observation's RMSE and mean bias in `comparison`."""
    observations, names = comparison.observations, name_stages(comparison)
    columns = {
        "observation": [mark_held_out(item.label, item) for item in observations],
        "units": [format_units(item.layout.units) for item in observations],
    }
    for stage in comparison.runs:
        columns[f"RMSE, {names[stage]}"] = [
            format_number(item.compute_rms(item.biases[stage]), 3, "#") for item in observations
        ]
    if comparison.is_exact:
        columns["change"] = [*map(_format_change, observations)]
    columns["RMSE, irreducible"] = [*map(_format_irreducible_rmse, observations)]
    columns["noise"] = [
        "" if item.noise is None else format_number(item.compute_rms(item.noise), 2)
        for item in observations
    ]
    for stage in comparison.runs:
        columns[f"bias, {names[stage]}"] = [
            format_number(item.compute_mean(item.biases[stage]), 3, "+z#") for item in observations
        ]
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def describe_view(view: FieldView, label: str | None = None) -> str:
    """Return a title for `view`, with `label` in place of its observation's."""
    parts = [label or view.observation.label]
    parts += [_describe_selection(name, value) for name, value in view.selection.items()]
    return mark_held_out(", ".join(parts), view.observation)


def _describe_selection(axis_name: str, value: float | None) -> str:
    """Return a phrase for `value` on the axis `axis_name`, or for the mean if it is None."""
    if value is None:
        return _MEAN_NAMES.get(axis_name, f"mean over {axis_name}s")
    names: Mapping[str, list[str]] = {"season": ["", *SEASONS], "month": [*month_abbr]}
    return names[axis_name][round(value)] if axis_name in names else f"{axis_name} {value:g}"


def _describe_shortened_run(point_name: str, length_fraction: float) -> str:
    return (
        f"There is no full-length run at the {point_name}. The run shown has {length_fraction:.0%} "
        "of that length, so its RMSE includes more noise and may include spin-up."
    )


def mark_held_out(text: str, observation: ObservationComparison) -> str:
    """Return `text`, with a note if `observation` is held out."""
    return text + _HELD_OUT if observation.is_held_out else text


def _format_change(item: ObservationComparison) -> str:
    default, tuned = (item.compute_rms(item.biases[stage]) for stage in ("default", "tuned"))
    return f"{tuned / default - 1:+z.0%}" if default else ""


def _format_irreducible_rmse(item: ObservationComparison) -> str:
    if "irreducible" not in item.biases:
        return ""
    rmse, tuned = (item.compute_rms(item.biases[stage]) for stage in ("irreducible", "tuned"))
    return format_number(rmse, 3, "#") if rmse > _ROUND_OFF * tuned else "0"
