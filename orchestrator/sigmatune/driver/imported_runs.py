"""Storing runs that were made outside a campaign, whether by `import` or by `--from`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sigmatune._support.names import LONG
from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import IMPORTED_RUNS, RunTable, encode_time_means, write_runs
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.observations.vectors import Observations
from sigmatune.problem.target_alignment import align_with_first_runs, select_layout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportedRun:
    origin: str
    """Identifies the run in every campaign that imports it."""
    values: Array
    """With shape (parameter,)."""
    length: float
    """Its averaging period plus the importing experiment's spin-up."""
    observed: Observations


def fix_layout(
    campaign: Campaign,
    experiment: Experiment,
    runs: Sequence[Observations],
    site_paths: Mapping[str, str],
) -> Observations:
    """Align the target of `campaign` with the first `runs`, and return its outputs' layout."""
    if not campaign.target_file.exists():  # a twin's truth has yet to run
        return select_layout(runs)
    target = Target.read(campaign.target_file)
    if LONG not in target.unaligned_configurations:
        return target.observations[LONG]
    aligned = align_with_first_runs(experiment, target, LONG, runs, site_paths)
    if not all(runs[0][label].alignment for label in target.get_references(LONG)):
        # These runs were not averaged beside the targets, so new ones may refine the alignment.
        aligned = replace(aligned, unaligned_configurations=target.unaligned_configurations)
    aligned.write(campaign.target_file)
    return aligned.observations[LONG]


def write_imported_runs(
    campaign: Campaign,
    experiment: Experiment,
    runs: Sequence[ImportedRun],
    outputs: Array,
    layout: Observations,
) -> None:
    """Store `runs` with their `outputs` (run, output), which are labelled like `layout`."""
    points = np.reshape([run.values for run in runs], (len(runs), len(experiment.parameters)))
    columns = {
        "configuration": np.array([LONG] * len(runs)),
        "length": np.array([run.length for run in runs]),
        "status": np.array(["finished"] * len(runs)),
        "parameters": points,
        "origin": np.array([run.origin for run in runs]),
        "time_means": np.array([encode_time_means(run.observed) for run in runs]),
    }
    table = RunTable(columns, {LONG: outputs}) if runs else RunTable()
    write_runs(campaign, IMPORTED_RUNS, table, {LONG: layout})
    logger.info("imported %d runs", len(runs))
    _warn_outside_bounds(points, experiment.space)


def _warn_outside_bounds(points: Array, space: ParameterSpace) -> None:
    """Log how many of `points` (run, parameter) are outside `space`, and in which parameters."""
    if not (outside_count := int(np.sum(space.compute_prior_cost(points) == np.inf))):
        return
    logger.warning("%d of them are outside the bounds, and will not be fitted", outside_count)
    for name, values, bounds in zip(space.names, points.T, space.fixed_bounds.T, strict=True):
        if values.min() < bounds[0] or values.max() > bounds[1]:
            message = "%s is from %g to %g in the runs, and its bounds are %g and %g"
            logger.warning(message, name, values.min(), values.max(), *bounds)
