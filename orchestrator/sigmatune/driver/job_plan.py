"""Where `submit` runs the driver, and the size of its jobs."""

import math
from typing import Literal, NamedTuple

from sigmatune._support.names import LONG
from sigmatune.config.experiment import Experiment
from sigmatune.driver.ensemble import choose_rank_count
from sigmatune.execution.machine import Machine
from sigmatune.execution.sites import Site
from sigmatune.model import ExternalModel
from sigmatune.problem.registry import get_ensemble_size

_BASE_WALLTIME_SECONDS = 3600.0
_WALLTIME_SAFETY_FACTOR = 2
_EXTRA_WAVE_COUNT = 2
"""Waves of members beyond the budget of long runs, for truth runs and retries."""


class DriverPlan(NamedTuple):
    location: Literal["job", "allocation", "login"]
    """A value of the site's `driver` key."""
    core_count: int = 1
    threads: int = 1
    """Cores of each MPI task of the job."""
    walltime_seconds: float = math.inf


def plan_driver(experiment: Experiment, site: Site) -> DriverPlan:
    """Return the location and resources of the driver of `experiment` on the prepared `site`."""
    machine, model = Machine(site, "queue"), experiment.adapter
    if not isinstance(model, ExternalModel):  # its runs are too heavy for a login node
        return _limit_walltime(DriverPlan("allocation", 1, 1, _BASE_WALLTIME_SECONDS), site)
    if site.driver == "login":
        return DriverPlan("login")
    run, size = experiment.configurations[LONG].build_run(), get_ensemble_size(experiment)
    ranks = choose_rank_count(machine, model, run, size, own_jobs=False)
    run_seconds = model.seconds(run, ranks) or math.inf
    prefers_allocation = (
        run_seconds < site.worth_queueing
        or not site.submit_from_jobs
        or site.apply_queue_settings(1).exclusive  # a one-core job would be billed as a node
    )
    if site.driver == "job" or (site.driver is None and not prefers_allocation):
        return _limit_walltime(DriverPlan("job"), site)
    concurrency, core_count = machine.plan_allocation(size, ranks, model.threads)
    wave_count = experiment.budget.long_runs / concurrency + _EXTRA_WAVE_COUNT
    seconds = _BASE_WALLTIME_SECONDS + _WALLTIME_SAFETY_FACTOR * wave_count * run_seconds
    plan = DriverPlan("allocation", core_count, model.threads, seconds)
    return _limit_walltime(plan, site)


def _limit_walltime(plan: DriverPlan, site: Site) -> DriverPlan:
    """Return `plan` within the wall time of `site`; a fixed chain always requests all of it."""
    limit = site.get_walltime_limit(plan.core_count)
    seconds = min(limit, plan.walltime_seconds) if site.submit_from_jobs else limit
    return plan._replace(walltime_seconds=seconds)
