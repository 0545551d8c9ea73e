"""Executes runs of any model: in this process, or as members on a site."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sigmatune._support.errors import InputError
from sigmatune._support.progress import track_progress
from sigmatune.campaign.directory import compute_job_tag
from sigmatune.campaign.manifest import MANIFEST_FILE, EnsembleManifest
from sigmatune.config.experiment import Experiment
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.core_hours import CoreHourAccount
from sigmatune.driver.results import RunResult
from sigmatune.execution.machine import Machine, complete_site
from sigmatune.execution.parsl_imports import minimize_parsl_imports
from sigmatune.execution.queue import MEMBER_JOB, JobQueue, create_job_queue
from sigmatune.execution.schedulers.base import SchedulerUnavailableError
from sigmatune.execution.sites import Site
from sigmatune.execution.usage import UsageMeter
from sigmatune.model import ExternalModel, InProcessModel, Model, Run
from sigmatune.observations.vectors import is_finite
lazy from sigmatune.driver.ensemble import EnsembleSupervisor
lazy from sigmatune.driver.installation import install_model
lazy from sigmatune.execution.pool import TaskPool

logger = logging.getLogger(__name__)


class Runner(ExitStack):
    """Puts members under `directory`/members, and begins the names of jobs with `job_tag`.

    `short_ensemble_size` is the usual number of runs in a short round, so that one pilot job
    serves them all. `queue` is the campaign's job queue, if the caller already has one.
    """

    def __init__(
        self,
        directory: Path,
        machine: Machine,
        job_tag: str,
        token: CancellationToken,
        short_ensemble_size: int = 1,
        queue: JobQueue | None = None,
    ) -> None:
        super().__init__()
        self.directory, self.machine = directory, machine
        self.queue = queue or create_job_queue(machine.site, job_tag, token.event, directory)
        self._token, self._short_ensemble_size = token, short_ensemble_size
        self._logged_error = ""
        self._deferring_supervisors: dict[str, EnsembleSupervisor] = {}
        self.meter = self.enter_context(UsageMeter(directory))
        self.meter.add_shared_jobs(machine.compute_driver_charge)
        self.account: CoreHourAccount | None = None
        """Limits the round under way, if the campaign has a budget of core-hours."""

    @cached_property
    def pool(self) -> TaskPool:
        with minimize_parsl_imports():  # this first use of TaskPool imports Parsl
            pool_type = TaskPool
        scratch_directory, stop = self.directory / "parsl", self._token.event
        pool = pool_type(self.machine, self.queue, scratch_directory, stop, self.meter)
        return self.enter_context(pool)

    def run_ensemble(
        self,
        name: str,
        model: Model[Any],
        runs: Sequence[Run],
        is_long: bool,
        max_deferred_count: int = 0,
    ) -> list[RunResult]:
        """Return the results of `runs`, reusing those of an earlier call with the same `name`.

        Under a scheduler, each member of a long ensemble gets a job, and others share a pilot job.
        Up to `max_deferred_count` members may be left queued, for `collect_deferred_runs`.
        """
        self._token.raise_if_cancelled()
        if isinstance(model, InProcessModel):
            results = _run_in_process(model, runs)
            self.meter.add_core_seconds(3600 * sum(result.core_hours for result in results))
            return results
        supervisor = self._create_supervisor(name, model, runs, is_long)
        if self.account or self.machine.site.wait_for_queued_members:
            max_deferred_count = 0
        self._deferring_supervisors.pop(name, None)
        with track_progress(f"{name}, {'long' if is_long else 'short'}", len(runs)) as advance:
            results = supervisor.run_members(advance, self.poll, max_deferred_count)
        if not supervisor.is_complete:
            self._deferring_supervisors[name] = supervisor
        return results

    def run_ensembles(
        self, ensembles: Mapping[str, tuple[Model[Any], Sequence[Run]]], is_long: bool
    ) -> list[list[RunResult]]:
        """Do as `run_ensemble` does for the model and runs of each of `ensembles`, by name.

        They run at the same time, unless `account` must admit their members one ensemble at a time.
        """
        if self.account or any(
            isinstance(model, InProcessModel) for model, _ in ensembles.values()
        ):
            return [self.run_ensemble(name, *pair, is_long) for name, pair in ensembles.items()]
        self._token.raise_if_cancelled()
        for name, pair in ensembles.items():  # `poll` advances those that are not yet awaited
            self._deferring_supervisors[name] = self._create_supervisor(name, *pair, is_long)
        results = []
        for name in ensembles:
            supervisor = self._deferring_supervisors.pop(name)
            with track_progress(name, len(supervisor.runs) - len(supervisor.results)) as advance:
                results.append(supervisor.run_members(advance, self.poll))
        return results

    def _create_supervisor(
        self, name: str, model: Model[Any], runs: Sequence[Run], is_long: bool
    ) -> EnsembleSupervisor:
        assert isinstance(model, ExternalModel)
        runs = _resolve_observation_paths(runs, self.machine.site)
        typical_size = len(runs) if is_long else max(len(runs), self._short_ensemble_size)
        directory = self.directory / "members" / name
        return EnsembleSupervisor(
            self.pool, model, directory, runs, is_long, typical_size, self.account
        )

    def collect_deferred_runs(
        self, name: str, model: Model[Any], indices: Sequence[int]
    ) -> dict[int, tuple[float, RunResult]]:
        """Return the length and result of each member `indices` of ensemble `name` that is done.

        Members of `model` that an earlier driver deferred are adopted.
        """
        if not (supervisor := self._deferring_supervisors.get(name)):
            directory = self.directory / "members" / name
            manifest = EnsembleManifest.read(directory)
            if not (manifest and isinstance(model, ExternalModel)):
                raise InputError(f"{directory / MANIFEST_FILE} is missing.")
            supervisor = self._deferring_supervisors[name] = EnsembleSupervisor(
                self.pool, model, directory, manifest.runs, True, len(manifest.runs), None, indices
            )
        supervisor.advance_members(self._token.raise_if_cancelled)
        return {
            index: (supervisor.runs[index].length, supervisor.results[index])
            for index in indices
            if index in supervisor.results
        }

    def stop_members(self) -> None:
        """Stop all members. The end of the campaign confirms that their jobs have ended."""
        self._token.event.set()
        if self.queue and (jobs := self.queue.get_live_jobs(MEMBER_JOB)):
            self.queue.request_cancellation(jobs)

    def poll(self) -> None:
        """Raise `Interrupted` if the driver must stop; supervise deferred runs; log new errors."""
        self._token.raise_if_cancelled()
        for supervisor in self._deferring_supervisors.values():
            supervisor.advance_members(self._token.raise_if_cancelled)
        if self.queue and self.queue.last_error not in ("", self._logged_error):
            self._logged_error = self.queue.last_error
            logger.info("waiting for the scheduler: %s", self._logged_error)


def prepare_site(site: Site, experiment: Experiment, token: CancellationToken) -> Site:
    """Return `site` with the scheduler's limits, after installing `experiment`'s models on it."""
    site = _wait_for_site_limits(site, token)
    models: list[tuple[Model[Any], Collection[str]]] = []
    for variant in (experiment, *experiment.variants.values()):
        models.append((variant.adapter, variant.parameters))
        if variant.truth:
            models.append((variant.truth_adapter, variant.truth.parameters))
    for model, parameter_names in models:
        if isinstance(model, ExternalModel):
            model.installation = install_model(model, parameter_names, site, token)
    return site


@contextmanager
def open_runner(
    directory: Path, site: Site, token: CancellationToken | None = None
) -> Iterator[Runner]:
    """Yield a runner that works in `directory`, outside any campaign, on the prepared `site`."""
    directory = directory.resolve()
    job_tag = compute_job_tag(str(directory))
    with Runner(directory, Machine(site), job_tag, token or CancellationToken()) as runner:
        yield runner


def _wait_for_site_limits(site: Site, token: CancellationToken) -> Site:
    """Return `site` completed from the scheduler, retrying for as long as that is unavailable."""
    logged_error = ""
    while True:
        try:
            return complete_site(site)
        except SchedulerUnavailableError as error:
            if str(error) != logged_error:
                logged_error = str(error)
                logger.info("waiting for the scheduler: %s", logged_error)
            token.sleep(site.poll)


def _resolve_observation_paths(runs: Sequence[Run], site: Site) -> list[Run]:
    """Return `runs` with the files that their observations name located on `site`."""
    if not any(spec.function or spec.static_files for spec in runs[0].observe):
        return list(runs)
    return [
        replace(run, observe=[spec.resolve_paths(site.paths) for spec in run.observe])
        for run in runs
    ]


def _run_in_process(model: InProcessModel[Any], runs: Sequence[Run]) -> list[RunResult]:
    """Simulate `runs` as one batch, whose time they share equally."""
    start_time = time.perf_counter()
    outputs = model.simulate(runs)
    core_hours = (time.perf_counter() - start_time) / 3600 / len(runs)
    failure = RunResult(None, core_hours, "it became numerically unstable")
    return [
        RunResult(output, core_hours) if is_finite(output.observed) else failure
        for output in outputs
    ]
