"""The part of `check` that tests the site's scheduler and MPI launcher."""

import logging
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from sigmatune._support.atomic_io import read_json, read_tail
from sigmatune._support.errors import CampaignError
from sigmatune.driver.runner import Runner
from sigmatune.execution import probe
from sigmatune.execution.jobs import build_job_request
from sigmatune.execution.queue import JobQueue
from sigmatune.execution.schedulers.base import SchedulerUnavailableError
from sigmatune.execution.tasks import Task
from sigmatune.model import ExternalModel

logger = logging.getLogger(__name__)
_PROBE_SECONDS = 60


def check_site(
    runner: Runner, model: ExternalModel[Any], ranks: int, seconds: float | None
) -> None:
    """Check the scheduler and launcher for long members of `ranks` ranks that take `seconds`."""
    machine, directory = runner.machine, runner.directory
    max_ranks = model.rank_counts(sum(machine.nodes))[-1]
    model_files = [str(path) for path in model.inputs(machine.site.paths)]
    task = Task(
        probe.run_mpi_probe,
        {"output_directory": str(directory), "model_files": model_files},
        label="probe",
        ranks=max(ranks, min(2, max_ranks)),
        estimated_seconds=_PROBE_SECONDS,
        log_directory=directory,
        claim_path=directory / probe.LOG_FILE,
        result_file=directory / probe.RESULT_FILE,
        threads=model.threads,
    )
    if runner.queue and machine.mode == "queue":
        _check_job_submission(runner.queue, replace(task, ranks=ranks, estimated_seconds=seconds))
    if task.ranks > 1:
        _check_mpi_launcher(runner, task)


def _check_job_submission(queue: JobQueue, task: Task) -> None:
    """Ask the scheduler of `queue` whether it would accept `task` as a job."""
    try:
        reply = queue.scheduler.test_submit(build_job_request(task, queue))
    except SchedulerUnavailableError as error:
        raise CampaignError(f"The scheduler did not accept a test job: {error}.") from None
    logger.info("ok: the scheduler accepts a long member's job (%s)", reply)


def _check_mpi_launcher(runner: Runner, task: Task) -> None:
    """Run the probe `task`, and raise `CampaignError` unless its ranks form one MPI world."""
    future = runner.pool.submit(task, own_job=False, ensemble_size=1)
    while wait([future], 0.2).not_done:
        runner.poll()
    failure, result = runner.pool.get_failure(future), read_json(task.result_file) or {}
    world_sizes, library = result.get("worlds"), result.get("library") or "mpi4py's library"
    if world_sizes != [task.ranks]:
        actual = f"{len(world_sizes)} separate worlds" if world_sizes else "no world"
        raise CampaignError(
            f"The site's launcher made {task.ranks} processes of {library} into {actual}. It must "
            "belong to the same MPI as the model; srun may need --mpi=pmix. "
            f"{failure.message if failure else read_tail(task.claim_path, 300)}"
        )
    logger.info("ok: %d ranks form one MPI world with %s", task.ranks, library)
