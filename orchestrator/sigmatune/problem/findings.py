"""All the statistics that a report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sigmatune._support.names import LONG
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import RunTable, read_imported_runs
from sigmatune.campaign.summary import Summary
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.problem.analysis import PosteriorDraws, draw_posterior, get_diagnostic_values
from sigmatune.problem.comparison import Comparison, compare_runs
from sigmatune.problem.emulator_assessment import EmulatorAssessment, assess_emulator
from sigmatune.problem.linear_response import Sensitivities
from sigmatune.problem.registry import DesignSpec, SamplerSpec, get_method_spec
from sigmatune.problem.stored_runs import StoredRuns


@dataclass(frozen=True)
class Findings:
    """Each is None if the stored runs do not support it."""

    expects_comparison: bool = False
    """Whether the campaign has begun to fit time means, so that a missing comparison is news."""
    comparison: Comparison | None = None
    sensitivities: Sensitivities | None = None
    posterior: PosteriorDraws | None = None
    emulator: EmulatorAssessment | None = None
    tunings: Sequence[Mapping[str, float]] = ()
    """The diverse points that history matching has not ruled out."""
    region_ranges: Mapping[str, Sequence[float]] = frozendict()
    """Each parameter's least and greatest value that history matching has not ruled out."""


def analyze_campaign(
    campaign: Campaign, experiment: Experiment, target: Target, summary: Summary, table: RunTable
) -> Findings:
    """Return the findings from `campaign`'s own runs, in `table`, and from its imported runs."""
    if not target.observations:
        return Findings()
    space, imported = experiment.space, read_imported_runs(campaign, summary, target.observations)
    runs = {
        name: stored
        for name, configuration in experiment.configurations.items()
        if (stored := StoredRuns.from_tables(configuration, imported, table))
    }
    estimate = space.start_values
    if summary.estimate:
        estimate = np.array([summary.estimate[name] for name in space.names])
    candidates = (
        Sensitivities.from_runs(name, target.observations[name], stored, space, estimate)
        for name, stored in runs.items()
    )
    sensitivities = next(filter(None, candidates), None)
    method_spec = get_method_spec(experiment.method)
    is_design = isinstance(method_spec, DesignSpec)
    expects_comparison = bool(
        summary.round_count and target.has_values and experiment.likelihood.uses_time_means
    )
    tunings = get_diagnostic_values(summary, "diverse_tunings").get("tunings", ())
    comparison = emulator = None
    if expects_comparison and LONG in runs:
        comparison = compare_runs(experiment, target, runs[LONG], estimate, sensitivities)
        comparison = replace(comparison, is_fitted=not is_design)
    if LONG in runs and not (isinstance(method_spec, SamplerSpec) and summary.round_count):
        is_screening = is_design or bool(tunings) or not summary.round_count
        emulator = assess_emulator(space, target.observations[LONG], runs[LONG], is_screening)
    posterior = draw_posterior(campaign, summary, table, space)
    ranges = get_diagnostic_values(summary, "not_ruled_out").get("ranges", {})
    return Findings(
        expects_comparison, comparison, sensitivities, posterior, emulator, tunings, ranges
    )
