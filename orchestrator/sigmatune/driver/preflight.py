"""`check`: exercise everything that a campaign will need, and forecast its cost."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shutil import rmtree

import numpy as np

from sigmatune._support.errors import CampaignError
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.output_directories import mark_output_directory
from sigmatune.campaign.target import Target
from sigmatune.config.configuration import round_integers
from sigmatune.config.experiment import Experiment
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.configurations import run_configuration
from sigmatune.driver.cost_forecast import CostForecast, forecast_cost
from sigmatune.driver.ensemble import choose_rank_count
from sigmatune.driver.results import RunResult, require_outputs
from sigmatune.driver.runner import Runner, open_runner
from sigmatune.driver.site_checks import check_site
from sigmatune.execution.sites import Site
from sigmatune.model import ExternalModel, Result, Run
from sigmatune.observations.vectors import flatten_observations
from sigmatune.problem.registry import count_start_states, get_ensemble_size
from sigmatune.problem.run_months import (
    covers_whole_year,
    set_long_run_months,
    validate_requested_months,
)
from sigmatune.problem.target_alignment import align_target, log_compared_areas, validate_seasons
from sigmatune.problem.target_files import read_target

logger = logging.getLogger(__name__)


def run_preflight_checks(
    experiment: Experiment, site: Site, parent_directory: Path, token: CancellationToken
) -> CostForecast:
    """Check `experiment` on the prepared `site`, and return its cost.

    The runs are made in a new directory under `parent_directory`, which is kept only if one fails.
    """
    directory = Path(tempfile.mkdtemp(prefix="sigmatune-check-", dir=parent_directory))
    mark_output_directory(directory)
    keeps_directory = False
    try:
        with open_runner(directory, site, token) as runner:
            return _run_checks(experiment, runner)
    except CampaignError:
        keeps_directory = True
        raise
    finally:
        if not keeps_directory:
            rmtree(directory, ignore_errors=True)


def _run_checks(experiment: Experiment, runner: Runner) -> CostForecast:
    model, space = experiment.adapter, experiment.space
    start_values = experiment.name_values(space.to_constrained(space.start))
    configuration = experiment.configurations[LONG]
    long_run = configuration.build_run(start_values)
    target = None
    if not experiment.truth:
        target = read_target(experiment, runner.machine.site.paths, runner.directory)
        long_run = replace(long_run, references=target.get_references(LONG))
    ranks, seconds = 1, None
    if isinstance(model, ExternalModel):
        configuration.validate_runs(start_values)
        size = get_ensemble_size(experiment)
        ranks = choose_rank_count(runner.machine, model, long_run, size, own_jobs=True)
        seconds = model.seconds(long_run, ranks)
        check_site(runner, model, ranks, seconds)
    else:  # so that compilation is not timed
        run_configuration(runner, "warm-up", configuration, [long_run], is_long=False)
    trial_run, results = _run_trial(experiment, runner, long_run)
    (output,) = require_outputs(results, "A trial run")
    results += _check_short_run(experiment, runner, trial_run, target, output)
    output_count = sum(series.size for series in output.observed.values())
    logger.info("ok: a trial run at the start values gave %d observations", output_count)
    validate_requested_months(experiment, output.observed)
    if target and experiment.has_target:
        _check_target(experiment, target, output, runner.machine.site.paths)
    _check_parameter_effects(experiment, runner, trial_run, output)
    core_hours = results[0].core_hours / len(configuration.runnable_parts)
    seconds = seconds or 3600 * core_hours / ranks * long_run.length / trial_run.length
    return forecast_cost(experiment, runner.machine, ranks, seconds, results)


def _run_trial(
    experiment: Experiment, runner: Runner, long_run: Run
) -> tuple[Run, list[RunResult]]:
    """Return the shortest version of `long_run` that gives output, or the last, with its result."""
    model = experiment.adapter
    needs_state = count_start_states(experiment) > 0 and experiment.truth is not None
    template = replace(long_run, keep_states=needs_state and model.saves_states)
    candidates = [template]
    if isinstance(model, ExternalModel):
        lengths = model.list_trial_lengths(long_run)
        candidates = [replace(template, length=length, discard=0) for length in lengths]
    for number, trial_run in enumerate(map(_drop_uncovered_months, candidates), 1):
        name = "trial" if number == 1 else f"trial-{number}"
        results = run_configuration(
            runner, name, experiment.configurations[LONG], [trial_run], is_long=False
        )
        if not any(attempt.ending == "unreduced" for attempt in results[0].attempts[-1:]):
            break
    return trial_run, results


def _drop_uncovered_months(run: Run) -> Run:
    """Return `run` without its observations' `months` and `by`, unless it covers every month."""
    if covers_whole_year(run.length - (run.discard or 0)):
        return run
    changes = {"months": [], "by": "period"}
    return replace(run, observe=[spec.model_copy(update=changes) for spec in run.observe])


def _check_short_run(
    experiment: Experiment, runner: Runner, trial_run: Run, target: Target | None, output: Result
) -> list[RunResult]:
    """Make one short run, from `target`'s first state or `output`'s, if there is one."""
    if not (states := target.start_states if target else output.states):
        return []
    run = experiment.configurations[SHORT].build_run(trial_run.parameters, start=states[0])
    run = replace(run, references=target.get_references(SHORT)) if target else run
    results = runner.run_ensemble("short", experiment.adapter, [run], is_long=False)
    (short_output,) = require_outputs(results, "A short run from a saved state")
    if target:
        align_target(target, SHORT, [short_output.observed])
    return results


def _check_target(
    experiment: Experiment, target: Target, output: Result, site_paths: Mapping[str, str]
) -> None:
    """Raise `InputError` unless long runs like `output` match `target` in axes, units, months."""
    layout = {
        label: series
        for label, series in target.observations[LONG].items()
        if series.coords.keys() & {"month", "season"} <= output.observed[label].coords.keys()
        or output.observed[label].mismatch
    }
    aligned = align_target(replace(target, observations={LONG: layout}), LONG, [output.observed])
    if experiment.likelihood.uses_time_means:
        long = target.observations[LONG] | aligned.observations[LONG]
        complete = replace(aligned, observations={**target.observations, LONG: long})
        validate_seasons(
            experiment, set_long_run_months(experiment, complete, output.observed), site_paths
        )
    logger.info("ok: they match the targets in their axes, units and months")
    log_compared_areas(aligned.observations[LONG])


def _check_parameter_effects(
    experiment: Experiment, runner: Runner, trial_run: Run, baseline: Result
) -> None:
    """Raise `CampaignError` if perturbing a parameter of `trial_run` reproduces `baseline`."""
    space, layout = experiment.space, baseline.observed
    perturbed = space.to_constrained(space.start + np.diag(space.get_scales(space.start)) / 2)
    above, below = (space.round_integers(space.start_values + step) for step in (1, -1))
    neighbours = np.where(above == space.start_values, below, above)
    values = experiment.name_values(np.where(space.is_integer, neighbours, np.diag(perturbed)))
    runs = [
        replace(trial_run, parameters={**trial_run.parameters, name: value}, keep_states=False)
        for name, value in round_integers(values, experiment.integer_names).items()
    ]
    results = run_configuration(
        runner, "effects", experiment.configurations[LONG], runs, is_long=False
    )
    baseline_values = flatten_observations(layout, layout)
    if ignored_names := [
        name
        for name, result in zip(space.names, results, strict=True)
        if result.output
        and np.array_equal(flatten_observations(result.output.observed, layout), baseline_values)
    ]:
        raise CampaignError(
            f"Changing {', '.join(ignored_names)} left a trial run's observations exactly as they "
            f"were. See whether the model reads it, in {runner.directory}."
        )
    logger.info("ok: every parameter changes the output")
