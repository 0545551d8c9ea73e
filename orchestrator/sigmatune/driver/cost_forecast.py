"""Predicting the cost of a campaign from the runs that `check` made."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sigmatune._support.names import LONG
from sigmatune.config.experiment import Experiment
from sigmatune.driver.job_plan import DriverPlan, plan_driver
from sigmatune.driver.results import RunResult
from sigmatune.execution.machine import PILOT_IDLE_TIMEOUT_SECONDS, Machine
from sigmatune.model import ExternalModel
from sigmatune.problem.registry import (
    DesignSpec,
    SamplerSpec,
    count_start_states,
    get_ensemble_size,
    get_method_spec,
)

_TYPICAL_SHORT_ROUNDS = 10


@dataclass(frozen=True)
class CostForecast:
    """For a campaign that exhausts its budget of long runs. Time in the queue is excluded."""

    ranks: int
    long_run_seconds: float
    core_hours: float
    """As the site bills them, under `run` or `submit`, whichever costs more."""
    wall_hours: float
    disk_bytes: float
    truth_core_hours: float


def forecast_cost(
    experiment: Experiment,
    machine: Machine,
    ranks: int,
    long_run_seconds: float,
    trial_runs: Sequence[RunResult],
) -> CostForecast:
    """Return the cost of `experiment`, whose long runs take `long_run_seconds` on `ranks` ranks.

    `trial_runs` holds a shortened long run and then, if the experiment has any, a short run.
    """
    pooled_count = experiment.likelihood.members
    ensemble_size = get_ensemble_size(experiment) * pooled_count
    long_count = _count_long_runs(experiment) * pooled_count
    short_count = _TYPICAL_SHORT_ROUNDS * ensemble_size * count_start_states(experiment)
    model, site = experiment.adapter, machine.site
    threads = model.threads if isinstance(model, ExternalModel) else 1
    core_count = machine.count_charged_cores(ranks, True, threads)
    is_external = trial_runs[0].member is not None
    concurrency = machine.plan_allocation(ensemble_size, core_count)[0] if is_external else 1
    round_count = math.ceil(long_count / ensemble_size)
    wave_count = round_count * math.ceil(ensemble_size / concurrency)
    short_core_hours = short_count * trial_runs[-1].core_hours
    truth_length = experiment.truth_configuration.length if experiment.truth else 0
    truth_seconds = long_run_seconds * truth_length / experiment.configurations[LONG].length
    keeps_all = experiment.budget.keep == "all"
    kept_long = (long_count if keeps_all else ensemble_size + 1) + experiment.truth_window_count
    kept_short = short_count if keeps_all else short_count / _TYPICAL_SHORT_ROUNDS
    wall_seconds = wave_count * long_run_seconds + truth_seconds
    wall_seconds += 3600 * short_core_hours / concurrency
    has_own_jobs = is_external and machine.mode == "queue"
    run_core_hours = core_count * site.compute_billed_seconds(long_run_seconds, has_own_jobs) / 3600
    truth_core_hours = core_count * site.compute_billed_seconds(truth_seconds, has_own_jobs) / 3600
    truth_core_hours = truth_core_hours if experiment.truth else 0
    core_hours = long_count * run_core_hours + short_core_hours
    if has_own_jobs and short_count:
        core_hours += _forecast_pilot_overhead(machine, short_count, short_core_hours, threads)
    if machine.mode == "queue":
        plan = plan_driver(experiment, site)
        driver_core_hours = _forecast_driver_jobs(plan, machine, wall_seconds)
        if plan.location == "allocation":  # it includes the members, which `run` bills separately
            core_hours = max(core_hours, driver_core_hours - truth_core_hours)
        else:
            core_hours += driver_core_hours
    return CostForecast(
        ranks,
        long_run_seconds,
        core_hours=core_hours,
        wall_hours=wall_seconds / 3600,
        disk_bytes=_measure_bytes(trial_runs[0]) * kept_long
        + _measure_bytes(trial_runs[-1]) * kept_short,
        truth_core_hours=truth_core_hours,
    )


def _forecast_driver_jobs(plan: DriverPlan, machine: Machine, wall_seconds: float) -> float:
    """Return the core-hours billed for the driver jobs of `plan` over `wall_seconds`."""
    if plan.location == "login":
        return 0
    core_count = machine.count_charged_cores(plan.core_count // plan.threads, True, plan.threads)
    job_count = max(1, math.ceil(wall_seconds / plan.walltime_seconds))
    job_seconds = machine.site.compute_billed_seconds(wall_seconds / job_count, is_whole_job=True)
    return core_count * job_count * job_seconds / 3600


def _forecast_pilot_overhead(
    machine: Machine, run_count: int, core_hours: float, threads: int
) -> float:
    """Return the core-hours that pilots bill beyond the `core_hours` of `run_count` short runs.

    Each short round is assumed to need a new pilot, with one rank of `threads` cores for each run.
    """
    slot_count, _ = machine.plan_allocation(run_count // _TYPICAL_SHORT_ROUNDS, 1, threads)
    round_seconds = 3600 * core_hours / (_TYPICAL_SHORT_ROUNDS * slot_count * threads)
    seconds = round_seconds / machine.site.charge_factor + PILOT_IDLE_TIMEOUT_SECONDS
    core_count = machine.count_charged_cores(slot_count, True, threads)
    billed_seconds = machine.site.compute_billed_seconds(seconds, is_whole_job=True)
    return _TYPICAL_SHORT_ROUNDS * core_count * billed_seconds / 3600 - core_hours


def _count_long_runs(experiment: Experiment) -> int:
    """Return the most long runs that the budget of `experiment` allows."""
    spec, budget = get_method_spec(experiment.method), experiment.budget
    if isinstance(spec, SamplerSpec) and spec.rounds_per_step:
        round_count = spec.rounds_per_step * budget.steps
        return min(budget.long_runs, round_count * get_ensemble_size(experiment))
    if isinstance(spec, DesignSpec):
        part_count = len(experiment.configurations[LONG].runnable_parts)
        return min(budget.long_runs, get_ensemble_size(experiment) * part_count)
    return budget.long_runs


def _measure_bytes(run: RunResult) -> int:
    """Return the size of `run`'s member directory, or 0 if it ran in process."""
    return sum(path.lstat().st_size for path in run.member.path.rglob("*")) if run.member else 0
