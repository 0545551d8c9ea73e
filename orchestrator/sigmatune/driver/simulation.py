"""`simulate`: one run of the model, outside any calibration."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.durations import parse_duration, to_model_time
from sigmatune._support.errors import InputError
from sigmatune._support.output_directories import MARKER_NAME, mark_output_directory
from sigmatune._support.toml_io import add_error_context
from sigmatune.campaign.directory import SIMULATION_FILE, Campaign
from sigmatune.campaign.model_files import ModelFiles
from sigmatune.config.experiment import Experiment
from sigmatune.config.validation import validate_length
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.configurations import run_configuration
from sigmatune.driver.input_files import list_model_files
from sigmatune.driver.results import require_outputs
from sigmatune.driver.runner import open_runner
from sigmatune.driver.truth import TRUTH_ROUND
from sigmatune.execution.sites import Site
from sigmatune.model import Run
from sigmatune.observations.vectors import Observations, serialize_observations

_ENSEMBLE_NAME = "simulation"


def run_simulation(
    experiment: Experiment,
    site: Site,
    length: str | float | None,
    directory: Path,
    token: CancellationToken,
) -> Observations:
    """Run the truth's model for `length` in `directory`. The same call again resumes it."""
    run, directory = _build_run(experiment, length), directory.resolve()
    _prepare_directory(directory, {"experiment": experiment.to_table(), "length": run.length})
    _discard_obsolete_run(directory, list_model_files(experiment, site))
    with open_runner(directory, site, token) as runner:
        results = run_configuration(
            runner, _ENSEMBLE_NAME, experiment.truth_configuration, [run], is_long=True
        )
        (output,) = require_outputs(results, "The run")
    write_json(directory / "observed.json", serialize_observations(output.observed))
    return output.observed


def _prepare_directory(directory: Path, request: Mapping[str, Any]) -> None:
    """Store `request` in `directory`, which must be empty or hold the same request."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--out: {directory} is a file, not a directory.")
    is_empty = all(path.name == MARKER_NAME for path in directory.glob("*"))
    if not is_empty and read_json(directory / SIMULATION_FILE) != request:
        raise InputError(f"--out: {directory} holds other files. Name a new or empty directory.")
    mark_output_directory(directory)
    write_json(directory / SIMULATION_FILE, request)


def _discard_obsolete_run(directory: Path, model_paths: Sequence[Path]) -> None:
    """Let a failed run in `directory` start again, and delete it if `model_paths` have changed."""
    model_files = ModelFiles(directory)
    for member in Campaign(directory).list_members(_ENSEMBLE_NAME):
        status = member.read_status()
        has_failed = status.results and status.results[-1].ending not in ("finished", "interrupted")
        if not has_failed:
            model_files.require_unchanged(model_paths)
        elif model_files.find_changed_file(model_paths):
            shutil.rmtree(member.path)
        else:
            member.reset_retry_count()
    model_files.record_files(model_paths)


def _build_run(experiment: Experiment, length: str | float | None) -> Run:
    """Return a run at the true or start values. Within the spin-up, its final state is observed."""
    configuration = experiment.truth_configuration
    with add_error_context("--length"):
        try:
            duration = experiment.long.length
            if length is not None:
                duration = parse_duration(configuration.model.convert_length(length))
        except ValueError as error:
            raise InputError(f"{error}.") from None
        validate_length(duration, configuration.model)
    start_values = experiment.name_values(experiment.space.start_values)
    parameters = experiment.truth.parameters if experiment.truth else start_values
    run = configuration.build_run(parameters, experiment.derive_seed(TRUTH_ROUND, 0))
    run_length = to_model_time(duration)
    is_averaged = run_length > (run.discard or 0)
    return replace(run, length=run_length, discard=run.discard if is_averaged else None)
