"""`import`: reducing an ensemble that was run elsewhere to the runs of a new campaign."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune._support.progress import track_progress
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import Summary
from sigmatune.campaign.target import Target
from sigmatune.config.configuration import Configuration
from sigmatune.config.experiment import Experiment
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.ensemble_table import EnsembleTable, RowFaults, TableRow
from sigmatune.driver.imported_runs import ImportedRun, fix_layout, write_imported_runs
from sigmatune.model import ExternalModel
from sigmatune.observations.combination import combine_configurations
from sigmatune.observations.vectors import Observations, flatten_observations, is_finite

logger = logging.getLogger(__name__)
_DIGEST_LENGTH = 16
_POINT_DIGITS = 6
"""Rows of one point agree to this many digits, even if one is in single precision."""


@dataclass(frozen=True)
class TableImporter:
    """Reduces rows in this process, and stores them in `campaign` as runs of `experiment`."""

    campaign: Campaign
    experiment: Experiment
    site_paths: Mapping[str, str]
    token: CancellationToken

    def import_table(self, table: EnsembleTable) -> Summary:
        """Store the runs of `table`, and return the first summary of the campaign."""
        with add_error_context(table.path):
            runs = self._reduce_rows(table.rows)
            if not runs:
                raise InputError("no row has usable output.")
            observations = [run.observed for run in runs.values()]
            layout = fix_layout(self.campaign, self.experiment, observations, self.site_paths)
            outputs = _match_layout(runs, layout)
        write_imported_runs(self.campaign, self.experiment, [*runs.values()], outputs, layout)
        estimate = self.experiment.name_values(self.experiment.space.start_values)
        result = {"estimate": estimate, "sd": None, "correlation": None}
        return Summary(estimate=estimate, imported_result=result, imported_run_count=len(runs))

    def _reduce_rows(self, rows: Sequence[TableRow]) -> dict[int, ImportedRun]:
        """Return a run for each point of `rows` that has every configuration, by its first line."""
        whole, runs, faults = self.experiment.configurations[LONG], {}, RowFaults()
        parts = {part.name: part for part in whole.runnable_parts}
        points = _group_by_point(row for row in rows if row.configuration in parts)
        omissions = []
        with track_progress("import", len(points)) as advance:
            for point_rows in points:
                self.token.raise_if_cancelled()
                first, operands = point_rows[0], {}
                for row in (row for row in point_rows if row.paths):
                    with faults.collect_fault(row.line_number):
                        operands[row.configuration] = self._reduce_row(
                            row, parts[row.configuration]
                        )
                if missing := [n for n in parts if n not in operands or not is_finite(operands[n])]:
                    omissions.append((first.line_number, missing[0]))
                else:
                    runs[first.line_number] = ImportedRun(
                        _identify_run(point_rows),
                        np.array([*first.parameters.values()]),
                        whole.length,
                        combine_configurations(whole.observe, operands),
                    )
                advance()
        faults.raise_faults()
        for omission in omissions:
            logger.warning(
                "line %d is left out: its point has no finite output of a %s run", *omission
            )
        return runs

    def _reduce_row(self, row: TableRow, configuration: Configuration) -> Observations:
        """Return the observations of `configuration` in the files or the directory of `row`."""
        run = replace(
            configuration.build_run(row.parameters),
            observe=[spec.resolve_paths(self.site_paths) for spec in configuration.observe],
            references=self._references,
            means_directory=self.campaign.means_directory,
        )
        model = configuration.model
        if not row.is_directory:
            return run.reduce(row.paths, dated=isinstance(model.step, timedelta))
        if not isinstance(model, ExternalModel):
            raise InputError(f"{row.paths[0]} is a directory. Name the files in it.")
        return model.collect(run, row.paths).observed

    @cached_property
    def _references(self) -> Mapping[str, Path]:
        path = self.campaign.target_file
        return Target.read(path).get_references(LONG) if path.exists() else {}


def _group_by_point(rows: Iterable[TableRow]) -> list[list[TableRow]]:
    """Return `rows` in groups with equal parameters and different configurations."""
    groups: dict[object, list[TableRow]] = {}
    repeat_counts: Counter[object] = Counter()
    for row in rows:
        values = tuple(f"{value:.{_POINT_DIGITS}g}" for value in row.parameters.values())
        repeat_counts[values, row.configuration] += 1
        groups.setdefault((values, repeat_counts[values, row.configuration]), []).append(row)
    return list(groups.values())


def _identify_run(rows: Sequence[TableRow]) -> str:
    """Return a digest of the paths of `rows`, which is the same in every table that lists them."""
    paths = sorted(bytes(path.resolve()) for row in rows for path in row.paths)
    return hashlib.sha256(b"\0".join(paths)).hexdigest()[:_DIGEST_LENGTH]


def _match_layout(runs: Mapping[int, ImportedRun], layout: Observations) -> Array:
    """Return the outputs (run, output) of `runs`, whose keys are line numbers, like `layout`."""
    outputs, faults = [], RowFaults()
    for line_number, run in runs.items():
        with faults.collect_fault(line_number):
            outputs.append(flatten_observations(run.observed, layout))
            if not np.isfinite(outputs[-1]).all():
                raise InputError("the output lacks values that the target and the other runs have.")
    faults.raise_faults()
    return np.vstack(outputs)
