"""`--from`: starting a changed experiment from the runs of earlier campaigns."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sigmatune._support.atomic_io import write_atomically
from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.campaign.directory import TRUTH_LONG, TRUTH_STATES, Campaign
from sigmatune.campaign.model_files import ModelFiles
from sigmatune.campaign.summary import Summary
from sigmatune.campaign.target import Target
from sigmatune.config.changes import find_changes
from sigmatune.config.compatibility import find_stated_constants, validate_compatibility
from sigmatune.config.experiment import Experiment
from sigmatune.driver.imported_runs import ImportedRun, fix_layout, write_imported_runs
from sigmatune.driver.source_campaign import SourceCampaign
from sigmatune.inference.fixed_parameters import predict_at_fixed_values
from sigmatune.observations.vectors import Observations, flatten_observations
from sigmatune.problem.held_out import find_fitted_outputs
from sigmatune.problem.objective import build_objective
from sigmatune.problem.registry import SamplerSpec, count_start_states, get_method_spec

logger = logging.getLogger(__name__)
_DUPLICATE_TOLERANCE = 1e-6
"""The relative difference between two reductions of one run, one of them in single precision."""


class CampaignImporter:
    """Collects in `campaign` the runs of others that apply to its `experiment`."""

    def __init__(
        self, campaign: Campaign, experiment: Experiment, site_paths: Mapping[str, str]
    ) -> None:
        self._campaign, self._experiment, self._site_paths = campaign, experiment, site_paths
        self._layout: Observations = {}
        self._rows: dict[tuple[float, ...], list[tuple[ImportedRun, Array]]] = {}
        """The runs so far, each with its outputs, by parameter values."""

    def import_campaigns(self, paths: Sequence[Path]) -> Summary:
        """Store the runs of the campaigns at `paths`, each run once.

        Returns the first summary, which starts from the result of the last of them.
        """
        sources = []
        for path in paths:
            with add_error_context(f"--from {path}"):
                sources.append(SourceCampaign.open(path))
        if twins := [source for source in sources if _has_same_truth(source, self._experiment)]:
            _copy_truth(twins[0].campaign, self._campaign)
        for path, source in zip(paths, sources, strict=True):
            try:
                self._import_runs(source)
            except InputError as error:
                message = f"--from: the runs of {path} do not apply, since {error}"
                if not self._can_use_estimate_alone(source):
                    raise InputError(message) from None
                logger.info("%s Only its estimate is used.", message)
        rows = [*rows for rows in self._rows.values()]
        runs, outputs = [run for run, _ in rows], np.array([outputs for _, outputs in rows])
        write_imported_runs(self._campaign, self._experiment, runs, outputs, self._layout)
        result = self._adapt_result(sources[-1])
        return Summary(imported_result=result, imported_run_count=len(runs))

    def _can_use_estimate_alone(self, source: SourceCampaign) -> bool:
        """Return whether the method is a sampler, whose chains can start at `source`'s estimate."""
        has_same_names = source.experiment.parameters.keys() == self._experiment.parameters.keys()
        return has_same_names and isinstance(get_method_spec(self._experiment.method), SamplerSpec)

    def _import_runs(self, source: SourceCampaign) -> None:
        """Add the runs of `source`, or raise `InputError` if they do not apply."""
        experiment, configuration = self._experiment, self._experiment.configurations[LONG]
        validate_compatibility(source.experiment, experiment)
        if path := ModelFiles(source.campaign.path).find_changed_file():
            raise InputError(f"{path} has changed.")
        if not source.runs.columns:
            return
        target = self._read_target()
        observed = source.observe_runs(
            configuration.observe, target.get_references(LONG) if target else {}
        )
        rows = [index for index, run in enumerate(observed) if run]
        observations = [*filter(None, observed)]
        if len(rows) < len(observed):
            message = "%s: %d of its runs kept no time mean, and are left out"
            logger.warning(message, source.campaign.path, len(observed) - len(rows))
        if not rows:
            raise InputError("no run has every observation.")
        layout = self._layout or fix_layout(
            self._campaign, experiment, observations, self._site_paths
        )
        outputs = np.vstack([flatten_observations(run, layout) for run in observations])
        if np.isnan(outputs).any():
            raise InputError("they lack values that the target has.")
        columns = {name: column[rows] for name, column in source.runs.columns.items()}
        points, corrected = self._adapt_parameters(source, columns["parameters"], outputs)
        self._layout = layout
        old_discard = source.experiment.configurations[LONG].discard or 0
        lengths = columns["length"] - old_discard + (configuration.discard or 0)
        for index in np.flatnonzero(np.isfinite(corrected).all(axis=1)):
            observed_run = observations[index]
            if not np.array_equal(corrected[index], outputs[index]):  # the means are uncorrected
                observed_run = {k: replace(v, time_mean="") for k, v in observed_run.items()}
            run = ImportedRun(columns["origin"][index], points[index], lengths[index], observed_run)
            self._add_run(source.campaign, run, corrected[index])

    def _read_target(self) -> Target | None:
        path = self._campaign.target_file
        return Target.read(path) if path.exists() else None

    def _add_run(self, source: Campaign, run: ImportedRun, outputs: Array) -> None:
        """Add `run` and copy its time means from `source`, unless it is there already."""
        same_point = self._rows.setdefault(tuple(run.values), [])
        for other, other_outputs in same_point:
            is_close = np.allclose(outputs, other_outputs, _DUPLICATE_TOLERANCE, 0)
            if other.origin == run.origin or is_close:
                return
        same_point.append((run, outputs))
        for name in filter(None, (series.time_mean for series in run.observed.values())):
            _link_or_copy(source.means_directory / name, self._campaign.means_directory / name)

    def _adapt_parameters(
        self, source: SourceCampaign, points: Array, outputs: Array
    ) -> tuple[Array, Array]:
        """Return `points` in the new parameters, and `outputs` with the removed ones fixed."""
        previous, names = source.experiment, self._experiment.parameters
        columns = dict(zip(previous.parameters, points.T, strict=True))
        constants = {
            name: np.full(len(points), self._find_constant(source, name))
            for name in sorted(names.keys() ^ columns.keys())
        }
        adapted = np.column_stack([(constants | columns)[name] for name in names])
        if columns.keys() <= names.keys():
            return adapted, outputs
        fixed = np.column_stack([(columns | constants)[name] for name in previous.parameters])
        is_unchanged = (fixed == points).all(axis=1)
        corrected = np.where(is_unchanged[:, np.newaxis], outputs, np.nan)
        if self._experiment.has_target and (target := self._read_target()):
            is_log = previous.space.is_log_scale & (np.vstack([points, fixed]) > 0).all(axis=0)
            coordinates = np.array([points, fixed])
            coordinates[..., is_log] = np.log(coordinates[..., is_log])
            is_fitted = find_fitted_outputs(self._experiment, target, LONG)
            noise_sd = np.ptp(outputs, axis=0) + np.finfo(float).eps  # where it is held out
            noise_sd[is_fitted] = build_objective(self._experiment, target).noise.sd
            for mask in filter(np.any, (is_fitted, ~is_fitted)):
                corrected[:, mask] = predict_at_fixed_values(
                    coordinates[0], coordinates[1], outputs[:, mask], noise_sd[mask]
                )
        is_kept = np.isfinite(corrected).all(axis=1)
        logger.warning(
            "%s: of its %d runs, %d are corrected for the removed parameters by regression, and "
            "%d are left out because that correction is too uncertain",
            *(source.campaign.path, len(points), np.sum(is_kept & ~is_unchanged), np.sum(~is_kept)),
        )
        return adapted, corrected

    def _find_constant(self, source: SourceCampaign, name: str) -> float:
        """Return the value of the parameter `name` in the one experiment that does not tune it."""
        previous, current = source.experiment, self._experiment
        tuning = current if name in current.parameters else previous
        value = find_stated_constants(previous, current).get(name)
        if value is None:
            value = tuning.adapter.read_default(name, self._site_paths)
        if value is None:
            value = tuning.parameters[name].start
            message = "%s: the model's default of %s is taken to be its start value, %g"
            logger.warning(message, source.campaign.path, name, value)
        return value

    def _adapt_result(self, source: SourceCampaign) -> dict[str, Any]:
        """Return the result of `source`, with no uncertainty if it has other parameters."""
        parameters, summary = self._experiment.parameters, source.summary
        result: dict[str, Any] = {
            "estimate": summary.estimate,
            "sd": summary.sd,
            "correlation": summary.correlation,
        }
        if not summary.round_count:
            result = summary.imported_result or result
        if result["estimate"].keys() == parameters.keys():
            return result
        estimate = {
            name: result["estimate"].get(name, parameters[name].start) for name in parameters
        }
        return {"estimate": estimate, "sd": None, "correlation": None}


def _link_or_copy(source: Path, destination: Path) -> None:
    """Give the immutable file `source` the further name `destination`, or else copy it."""
    destination.parent.mkdir(exist_ok=True)
    with suppress(OSError):  # another filesystem, or another user's file
        destination.hardlink_to(source)
    if not destination.exists():
        write_atomically(destination, source.read_bytes())


def _has_same_truth(source: SourceCampaign, experiment: Experiment) -> bool:
    """Return whether `experiment` is a twin whose truth runs would repeat those of `source`."""
    previous = source.experiment
    if not (experiment.truth and source.campaign.target_file.exists()):
        return False
    sections = {change.key.partition(".")[0] for change in find_changes(previous, experiment)}
    return (
        sections.isdisjoint({"model", "long", "configurations"})
        and _describe_truth(previous) == _describe_truth(experiment)
        and not ModelFiles(source.campaign.path).find_changed_file()
    )


def _describe_truth(experiment: Experiment) -> object:
    """Return all but the model and length that the target of the twin `experiment` depends on."""
    uses_snapshots = not experiment.likelihood.uses_time_means
    observations = [
        (spec.label, spec.reduction_settings, spec.runs, uses_snapshots and spec.noise)
        for spec in experiment.observe
    ]
    state_count = count_start_states(experiment)
    forecasts = (state_count, experiment.configurations[SHORT].length) if state_count else None
    likelihood = experiment.likelihood if uses_snapshots else None
    return experiment.seed, experiment.truth, observations, forecasts, likelihood


def _copy_truth(source: Campaign, campaign: Campaign) -> None:
    """Copy the target of `source`, with the truth runs that hold its start states."""
    for name in (TRUTH_LONG, TRUTH_STATES):
        if (directory := source.members_directory / name).is_dir():
            ignore = shutil.ignore_patterns("start.*")
            destination = campaign.members_directory / name
            shutil.copytree(directory, destination, dirs_exist_ok=True, ignore=ignore)
    write_atomically(campaign.target_file, source.target_file.read_bytes())
