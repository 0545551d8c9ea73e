"""`refit`: the estimate for other weights, noise, targets or bounds, with no run and no write."""

import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.names import LONG
from sigmatune._support.records import serialize_record
from sigmatune._support.toml_io import add_error_context, apply_override
from sigmatune.campaign.checkpoints import Checkpoint, read_checkpoint
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import read_summary
from sigmatune.campaign.target import Target
from sigmatune.config.changes import find_changes
from sigmatune.config.experiment import Experiment
from sigmatune.driver.run_import import read_known_runs
from sigmatune.execution.sites import Site
from sigmatune.inference.auto.long_search import LongSearch
from sigmatune.inference.auto.schedule import AutoSchedule
from sigmatune.inference.auto.state import LongState
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.exploration.refitting import Refit
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.kalman.uki import SigmaPointDesign
from sigmatune.problem.held_out import select_fitted_target
from sigmatune.problem.loading import build_experiment, load_experiment
from sigmatune.problem.objective import build_objective
from sigmatune.problem.target_alignment import adopt_alignment
from sigmatune.problem.target_files import read_target

TRADE_OFF_FACTORS = (1 / 100, 1 / 10, 1 / 3, 1, 3, 10, 100)
"""By which the ratio of two observations' weights is multiplied."""
_CHANGEABLE_KEY = re.compile(
    r"observe\[\d+\]\.(weight|noise|model_error|target)\b"
    r"|parameters\..+\.(start|lower|upper|sd|prior|scale)$"
)
_FILE_KEY = re.compile(r"observe\[\d+\]\.(target|noise|model_error)\.")
"""The changeable keys after which the target must be read again."""


def refit_campaign(
    campaign: Campaign, overrides: Mapping[str, Any], trade_off_labels: tuple[str, str] | None
) -> dict[str, Any]:
    """Return what `refit --json` prints for `campaign` under `overrides`."""
    refitter = _Refitter(campaign, overrides)
    trade_off = _compute_trade_off(refitter, trade_off_labels) if trade_off_labels else []
    refit, name_values = refitter.build_refit(), refitter.experiment.name_values
    result = refit.compute_result()
    assert result.covariance is not None
    return {
        "estimate": name_values(result.estimate),
        "sd": name_values(np.sqrt(np.diag(result.covariance))),
        "misfits": refit.misfits,
        "is_trusted": not refit.assess_emulator(),
        "diagnostics": [serialize_record(diagnostic) for diagnostic in result.diagnostics],
        "trade_off": trade_off,
    }


def _compute_trade_off(refitter: _Refitter, labels: tuple[str, str]) -> list[dict[str, Any]]:
    """Return a refit for each of `TRADE_OFF_FACTORS` on the weight ratio of the two `labels`."""
    fitted_labels = [spec.label for spec in refitter.experiment.observe if spec.weight]
    with add_error_context("--trade-off"):
        first, second = (resolve_name(label, fitted_labels, "observation") for label in labels)
        if first == second:
            raise InputError(f"expected two different observations, but got {first!r} twice.")
    rows = []
    for factor in TRADE_OFF_FACTORS:
        refit = refitter.build_refit({first: factor**0.5, second: factor**-0.5})
        rows.append(
            {
                "factor": factor,
                "estimate": refitter.experiment.name_values(refit.estimate),
                "misfits": {label: refit.misfits[label] for label in (first, second)},
                "is_trusted": not refit.assess_emulator(),
            }
        )
    return rows


class _Refitter:
    """The runs of `campaign`, with its experiment and target as `overrides` change them."""

    def __init__(self, campaign: Campaign, overrides: Mapping[str, Any]) -> None:
        self._campaign, self._summary = campaign, read_summary(campaign)
        self._stored = load_experiment(campaign.experiment_file)
        self.experiment = _apply_overrides(self._stored, overrides)
        if not self.experiment.likelihood.uses_time_means:
            raise InputError(f"{campaign.path} has no time-mean targets to refit to.")
        if not self._stored.has_target:
            raise InputError(f"{campaign.path} has no targets. Add them, and use `run --from`.")
        if not campaign.target_file.exists():
            raise InputError(f"{campaign.path} has no runs to refit to yet.")
        self._stored_target = Target.read(campaign.target_file)
        self._target = self._read_target()

    def build_refit(self, weight_factors: Mapping[str, float] = frozendict()) -> Refit:
        """Return the refit with the weights of some observations multiplied by `weight_factors`."""
        table = self.experiment.to_table()
        for spec, entry in zip(self.experiment.observe, table["observe"], strict=True):
            entry["weight"] = spec.weight * weight_factors.get(spec.label, 1)
        problem = build_objective(Experiment.parse(table), self._target)
        return Refit(problem, self._build_state(problem))

    def _read_target(self) -> Target:
        """Return the stored target or, if its keys have changed, the new one on its layout."""
        keys = [change.key for change in find_changes(self._stored, self.experiment)]
        if not any(map(_FILE_KEY.match, keys)):
            return self._stored_target
        site_paths = Site.load(self._campaign.site_file).paths
        with TemporaryDirectory() as directory:
            target = read_target(self.experiment, site_paths, Path(directory))
            return adopt_alignment(target, self._stored_target)

    def _build_state(self, problem: InverseProblem) -> LongState:
        """Return the stored runs as `auto` holds them, with the short runs fitted again."""
        campaign, summary, space = self._campaign, self._summary, problem.space
        method = AutoSchedule(problem, SigmaPointDesign())
        target = select_fitted_target(self.experiment, self._target)
        known_runs = read_known_runs(campaign, summary, self._stored, target)
        start = space.clip_values(known_runs.estimate if known_runs else space.start_values)
        state = method.create_state(start)
        for points, outputs in known_runs.short_rounds if known_runs else ():
            state = method.add_short_round(state, points, outputs)
        runs, harmonic_count = state.long.runs, state.long.harmonic_count
        checkpoint = read_checkpoint(campaign, summary)
        if checkpoint and self._holds_auto_runs(checkpoint):  # with shortened runs and failures
            stored = checkpoint.restore_state(state).long
            runs, harmonic_count = stored.runs, stored.harmonic_count
        elif known_runs:
            search = LongSearch(problem, None)
            full_runs = (known_runs.points, known_runs.outputs, 1)
            for points, outputs, fraction in (full_runs, *known_runs.shortened_runs):
                if len(points):
                    runs = search.add_runs(runs, points, outputs[:, None], fraction)
        is_representable = np.isfinite(SearchCoordinates.from_space(space).to_points(runs.values))
        if not is_representable.all():
            raise InputError(
                'A stored run is not positive in a log-scaled parameter: set scale = "linear".'
            )
        if len(runs.values) <= len(start) and not state.short.estimate.is_conclusive:
            raise InputError(
                f"A refit of {len(start)} parameters needs at least {len(start) + 1} finished long "
                f"runs, but {campaign.path} has {len(runs.values)}."
            )
        return LongState(
            runs, state.short.estimate, start, runs.values[:0], np.zeros(0), harmonic_count
        )

    def _holds_auto_runs(self, checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` is `auto`'s, with the outputs that are now fitted."""
        before = _describe_fitted_outputs(self._stored, self._stored_target)
        after = _describe_fitted_outputs(self.experiment, self._target)
        is_auto = checkpoint.state_version == AutoSchedule.state_version
        return is_auto and "long__runs__outputs" in checkpoint.values and before == after


def _describe_fitted_outputs(experiment: Experiment, target: Target) -> list[object]:
    """Return the label, points and units of each observation of `target` that is fitted."""
    return [
        (label, series.coords, series.valid_mask.tobytes(), series.units)
        for label, series in select_fitted_target(experiment, target).observations[LONG].items()
    ]


def _apply_overrides(stored: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """Return `stored` with `overrides`. Raise `InputError` if a change would need new runs."""
    table = stored.to_table()
    for key, value in overrides.items():
        table = apply_override(table, key, value)
    with add_error_context("--set"):
        _move_starts_within_bounds(table := Experiment.parse(table).to_table())
        experiment = build_experiment(table)
        for change in find_changes(stored, experiment):
            if not _CHANGEABLE_KEY.match(change.key):
                raise InputError(
                    f"{change}, which needs new runs: use `run --from`. A refit can change an "
                    "observation's weight, noise, model_error and target, and a parameter's "
                    "bounds and prior."
                )
    return experiment


def _move_starts_within_bounds(table: dict[str, Any]) -> None:
    """Clip in `table` each start that only began the search, and so does not affect a refit."""
    for parameter in table["parameters"].values():
        for key, select in (("lower", max), ("upper", min)):
            if parameter["prior"] == "bounded" and isinstance(parameter.get(key), float):
                parameter["start"] = select(parameter["start"], parameter[key])
