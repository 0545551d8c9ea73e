"""Installing a model on a site: in the driver's process, or in a build job."""

import logging
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sigmatune._support.atomic_io import read_json, read_tail
from sigmatune._support.errors import InputError
from sigmatune.campaign.directory import compute_job_tag
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.execution.jobs import JobRunner, build_job_request
from sigmatune.execution.queue import BUILD_JOB, create_job_queue, get_current_job_id
from sigmatune.execution.sites import Site
from sigmatune.execution.tasks import Task
from sigmatune.model import ExternalModel
from sigmatune.worker.attempt import create_toolchain
from sigmatune.worker.installation import run_installation

logger = logging.getLogger(__name__)


def install_model(
    model: ExternalModel[Any],
    parameter_names: Collection[str],
    site: Site,
    token: CancellationToken,
) -> str:
    """Return what `model.install` returns for `parameter_names` on the completed `site`."""
    if not site.build or site.scheduler == "none" or get_current_job_id(site):
        return model.install(create_toolchain(site), parameter_names)
    site.cache_directory.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(prefix="build-job-", dir=site.cache_directory))
    result_file = directory / "result.json"
    arguments = {
        "model_table": model.settings.to_table(),
        "parameter_names": list(parameter_names),
        "result_file": str(result_file),
    }
    task = Task(
        run_installation,
        arguments,
        label="build",
        ranks=1,
        estimated_seconds=None,
        log_directory=directory,
        claim_path=result_file,
        result_file=result_file,
    )
    build_site = site.override(site.build).model_copy(update={"queues": []})
    try:
        return _run_build_job(task, build_site, token)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _run_build_job(task: Task, site: Site, token: CancellationToken) -> str:
    """Run the installation `task` as a job on `site`, and return its result."""
    queue = create_job_queue(site, compute_job_tag(str(task.log_directory)), token.event)
    assert queue
    logger.info("installing the model in a job")
    try:
        failure = JobRunner(queue, token.event, BUILD_JOB).run_task(task)
    finally:
        if token.is_cancelled:
            queue.cancel(lambda _: True)
    token.raise_if_cancelled()
    if failure:
        log_tail = read_tail(build_job_request(task, queue).log, 400)
        raise InputError(f"The site's build job failed: {failure.message}. {log_tail}")
    result = read_json(task.result_file)
    if "error" in result:
        raise InputError(result["error"])
    return result["installation"]
