"""The stored runs with which a method starts: imported ones, and those before a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.names import LONG, SHORT
from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import (
    RunTable,
    read_imported_runs,
    read_runs,
)
from sigmatune.campaign.summary import Summary
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.observations.vectors import Observations

_IMPORTED_COLUMNS = ("configuration", "length", "status", "parameters", "origin", "time_means")
_DIGITS = 9
"""Of a length fraction, so that round-off does not make a run seem shortened."""
_CORRELATION_JITTER = 1e-9
"""Added to the diagonal, so that a singular correlation matrix can be factorised."""


@dataclass(frozen=True)
class KnownRuns:
    """Finished long runs within the bounds, which the method's state does not hold yet."""

    estimate: Array
    points: Array
    """With shape (run, parameter)."""
    outputs: Array
    """With shape (run, output)."""
    short_rounds: Sequence[tuple[Array, Array]] = ()
    """The points, and the outputs (point, start state, output), of each committed short round."""
    shortened_runs: Sequence[tuple[Array, Array, float]] = ()
    """The points, outputs and length fraction of the runs of each shorter period."""


def get_imported_posterior(summary: Summary, space: ParameterSpace) -> tuple[Array, Array | None]:
    """Return the initial point within `space`, and a square root of the imported covariance."""
    if not (imported := summary.imported_result):
        return space.to_constrained(space.start), None
    estimate, names = _move_within_bounds(imported["estimate"], space), space.names
    if not imported["correlation"]:
        return estimate, None
    order = [[*imported["estimate"]].index(name) for name in names]
    correlation = np.array(imported["correlation"])[np.ix_(order, order)]
    correlation_sqrt = np.linalg.cholesky(correlation + _CORRELATION_JITTER * np.eye(len(names)))
    return estimate, correlation_sqrt * [[imported["sd"][name]] for name in names]


def read_known_runs(
    campaign: Campaign, summary: Summary, experiment: Experiment, target: Target
) -> KnownRuns | None:
    """Return the imported and committed long runs, matched to `target`, with the last estimate."""
    if summary.round_count:
        estimate = summary.estimate
    elif summary.imported_result:
        estimate = summary.imported_result["estimate"]
    else:
        return None
    space, layout = experiment.space, target.observations[LONG]
    table = read_finished_long_runs(campaign, summary, experiment, layout)
    points = table.columns.get("parameters", np.zeros((0, len(space.names))))
    outputs = table.outputs.get(LONG, np.zeros((0, sum(s.size for s in layout.values()))))
    is_within_bounds = space.compute_prior_cost(points) < np.inf
    configuration = experiment.configurations[LONG]
    shortfalls = configuration.length - table.columns.get("length", np.zeros(0))
    fractions = np.minimum(1, np.round(1 - shortfalls / configuration.averaging_length, _DIGITS))
    rows = {float(value): is_within_bounds & (fractions == value) for value in {1, *fractions}}
    full_rows = rows.pop(1)
    return KnownRuns(
        _move_within_bounds(estimate, space),
        points[full_rows],
        outputs[full_rows],
        _read_short_rounds(campaign, summary, target),
        [(points[row], outputs[row], fraction) for fraction, row in sorted(rows.items())],
    )


def _read_short_rounds(
    campaign: Campaign, summary: Summary, target: Target
) -> list[tuple[Array, Array]]:
    """Return the points and outputs of each short round that `summary` commits, in order."""
    table = read_runs(campaign, summary, {SHORT: target.observations[SHORT]})
    if SHORT not in table.outputs:
        return []
    numbers, points, starts = (
        table.get_column(key, SHORT) for key in ("run_round", "parameters", "start_index")
    )
    rounds = []
    for number in np.unique(numbers):
        rows = numbers == number
        start_count, outputs = len(np.unique(starts[rows])), table.outputs[SHORT][rows]
        rounds.append(
            (points[rows][::start_count], outputs.reshape(-1, start_count, outputs.shape[1]))
        )
    return rounds


def _move_within_bounds(estimate: Mapping[str, float], space: ParameterSpace) -> Array:
    values = np.array([estimate[name] for name in space.names])
    return space.round_integers(space.to_constrained(space.to_unconstrained(values)))


def read_finished_long_runs(
    campaign: Campaign, summary: Summary, experiment: Experiment, layout: Observations
) -> RunTable:
    """Return the imported and own long runs of `campaign` that have every output in `layout`.

    A shortened run of its own is left out if it may have been warm-started, with less spin-up.
    """
    parts, configuration = [], experiment.configurations[LONG]
    min_own_length = configuration.length if configuration.model.can_warm_start else 0
    for read_table, min_length in ((read_imported_runs, 0), (read_runs, min_own_length)):
        table = read_table(campaign, summary, {LONG: layout})
        if LONG in table.outputs:
            if "origin" not in table.columns:
                table.columns["origin"] = _identify_runs(campaign, table)
            is_usable = np.isfinite(table.outputs[LONG]).all(axis=1)
            is_usable &= table.get_column("length", LONG) >= min_length
            columns = {key: table.get_column(key, LONG)[is_usable] for key in _IMPORTED_COLUMNS}
            parts.append(RunTable(columns, {LONG: table.outputs[LONG][is_usable]}))
    return RunTable.concatenate(parts)


def _identify_runs(campaign: Campaign, table: RunTable) -> NDArray[np.str_]:
    """Return a text for each row of `table` that no other run has, in any campaign."""
    identity, run_count = campaign.read_identity()["id"], len(table.columns["configuration"])
    kind = "own" if "run_round" in table.columns else "imported"
    return np.array([f"{identity}/{kind}/{index}" for index in range(run_count)])
