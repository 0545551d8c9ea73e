"""Which figures a report has, and in what order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest

from sigmatune.campaign.run_store import RunTable
from sigmatune.config.experiment import Experiment
from sigmatune.problem.field_views import FieldView, list_views
from sigmatune.problem.findings import Findings
from sigmatune.reporting.comparison_text import name_stages
from sigmatune.reporting.plots.emulator import plot_sobol_indices, plot_validation
from sigmatune.reporting.plots.fields import plot_field
from sigmatune.reporting.plots.fit import plot_profiles, plot_residuals, plot_scalars
from sigmatune.reporting.plots.layout import Chart
from sigmatune.reporting.plots.posterior import plot_posterior
from sigmatune.reporting.plots.progress import plot_parameters
from sigmatune.reporting.plots.sensitivities import plot_sensitivities

_MAX_FIELD_CHARTS, _MAX_SCREENING_FIELD_CHARTS = 6, 3
"""Without and with Sobol indices. Each takes half a second, and a report should take under ten."""


def plot_comparison(findings: Findings) -> Iterator[Chart]:
    """Yield the maps and sections, the profiles and the single values in `findings`."""
    if not (comparison := findings.comparison):
        return
    is_screening = findings.emulator and findings.emulator.sobol_indices is not None
    max_count = _MAX_SCREENING_FIELD_CHARTS if is_screening else _MAX_FIELD_CHARTS
    stage_names = name_stages(comparison)
    views = [list_views(observation) for observation in comparison.observations]
    fields = [[view for view in group if len(view.coords) == 2] for group in views]
    shown, field_count = _select_fields(fields, max_count), sum(map(len, fields))
    for number, view in enumerate(shown, 1):
        chart = plot_field(view, stage_names, f"field-{number}")
        if number == len(shown) < field_count:
            note = f" Of {field_count} maps and sections, {number} are shown."
            chart = replace(chart, caption=chart.caption + note)
        yield chart
    if profiles := [view for group in views for view in group if len(view.coords) == 1]:
        yield plot_profiles(profiles, stage_names)
    with_noise = (item for item in comparison.observations if item.noise is not None)
    if scalars := [item for item in with_noise if item.layout.valid_mask.size == 1]:
        yield plot_scalars(scalars, stage_names)


def plot_inference(
    experiment: Experiment, findings: Findings, runs: RunTable, estimate: Mapping[str, float]
) -> Iterator[Chart]:
    """Yield the figures of the emulator, the sensitivities, the posterior and the search."""
    space, columns = experiment.space, runs.columns
    truth = experiment.truth.parameters if experiment.truth else {}
    if "best_residuals" in columns and not findings.comparison:
        yield plot_residuals(columns["best_residuals"][-1])
    if assessment := findings.emulator:
        if assessment.sobol_indices is not None:
            yield plot_sobol_indices(assessment.sobol_indices, assessment.observation_count)
        yield plot_validation(assessment)
    if findings.sensitivities:
        yield plot_sensitivities(findings.sensitivities, space.names)
    if findings.posterior:
        yield from plot_posterior(findings.posterior, space, estimate, truth)
    if "estimate" in columns or "draws" in columns:
        yield plot_parameters(columns, experiment.name_values(space.start_values), truth)


def _select_fields(views_by_observation: list[list[FieldView]], max_count: int) -> list[FieldView]:
    """Return up to `max_count` views, in order. No observation gets two before all have one."""
    by_priority = [view for rank in zip_longest(*views_by_observation) for view in rank if view]
    selected = {id(view) for view in by_priority[:max_count]}
    return [view for views in views_by_observation for view in views if id(view) in selected]
