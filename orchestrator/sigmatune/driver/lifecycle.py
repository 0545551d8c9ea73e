"""One driver's session with a campaign: creation or reopening, the run, and clean-up."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sigmatune._support.errors import CampaignError, InputError, Interrupted, SigmatuneError
from sigmatune._support.names import LONG
from sigmatune._support.output_directories import record_location
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.jobs import (
    cancel_held_driver_jobs,
    get_job_queue,
    list_driver_jobs,
)
from sigmatune.campaign.members import SHARED_DIRECTORY
from sigmatune.campaign.migration import migrate_campaign
from sigmatune.campaign.model_files import ModelFiles
from sigmatune.campaign.status import read_uncommitted_members
from sigmatune.campaign.summary import Summary, read_summary, write_summary
from sigmatune.campaign.target import Target
from sigmatune.config.changes import find_changes
from sigmatune.config.experiment import Experiment
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.evaluator import Evaluator, TargetRealignedError
from sigmatune.driver.input_files import (
    check_user_files,
    list_model_files,
    list_target_files,
    relocate_start_states,
)
from sigmatune.driver.log_file import log_to_file
from sigmatune.driver.loop import CampaignLoop
from sigmatune.driver.runner import Runner
from sigmatune.execution.machine import ExecutionMode, Machine
from sigmatune.execution.queue import MEMBER_JOB, PILOT_JOB, JobQueue
from sigmatune.execution.schedulers.base import Job
from sigmatune.execution.sites import Site
from sigmatune.problem.loading import load_experiment
from sigmatune.problem.registry import (
    DesignSpec,
    SamplerSpec,
    count_short_ensemble_runs,
    get_method_spec,
)
from sigmatune.problem.target_files import read_target
lazy from sigmatune.driver.design import DesignLoop
lazy from sigmatune.driver.likelihoods import create_likelihood
lazy from sigmatune.driver.optimization import OptimizationLoop
lazy from sigmatune.driver.sampling import SamplingLoop
lazy from sigmatune.driver.truth import generate_target

logger = logging.getLogger(__name__)
_MAX_LISTED_CHANGES = 3


def require_same_experiment(campaign: Campaign, experiment: Experiment) -> None:
    """Raise `InputError` if `campaign` exists and differs from `experiment` beyond its budget."""
    if not campaign.exists():
        return
    stored = load_experiment(Campaign.open(campaign.path).experiment_file)
    if changes := find_changes(stored, experiment):
        listing = "; ".join(map(str, changes[:_MAX_LISTED_CHANGES]))
        if len(changes) > _MAX_LISTED_CHANGES:
            listing += f", and {len(changes) - _MAX_LISTED_CHANGES} more"
        raise InputError(
            f"{campaign.path} holds a different experiment: {listing}. "
            "Only the site and [budget] may change on resuming. Name a new --out, and add "
            f"--from {campaign.path} to reuse its runs."
        )


def create_or_open_campaign(
    campaign: Campaign,
    experiment: Experiment,
    site: Site,
    import_runs: Callable[[], Summary] | None = None,
) -> None:
    """Make `campaign` ready to run `experiment`. The caller holds the lease.

    A new campaign calls `import_runs` once it has its target, and starts from that summary.
    """
    experiment.configurations[LONG].validate_runs()
    if campaign.exists():
        _reopen_campaign(campaign, experiment, site)
        return
    _store_target(campaign, experiment, site)
    write_summary(campaign, import_runs() if import_runs else Summary())
    _store_configuration(campaign, experiment, site)
    campaign.write_identity()


def run_campaign(
    campaign: Campaign,
    experiment: Experiment,
    site: Site,
    token: CancellationToken,
    mode: ExecutionMode | None = None,
    queue: JobQueue | None = None,
) -> None:
    """Continue `campaign` until it ends or `token` is cancelled. The caller holds the lease.

    `queue` is the campaign's job queue, if the caller polls it too.
    """
    if read_summary(campaign).final_state:
        return
    machine, short_ensemble_size = Machine(site, mode), count_short_ensemble_runs(experiment)
    runner = Runner(campaign.path, machine, campaign.job_tag, token, short_ensemble_size, queue)
    if queue := runner.queue:
        _cancel_jobs(queue, PILOT_JOB, *([MEMBER_JOB] if machine.mode == "here" else []))
    try:
        with log_to_file(campaign.log_file), _log_errors(), runner:
            _run_rounds(campaign, experiment, runner)
    except CampaignError as error:
        summary = read_summary(campaign)
        summary.final_state, summary.message = "failed", str(error)
        write_summary(campaign, summary)
        raise
    except Interrupted:
        token.raise_if_cancelled()  # the token's reason is more specific
        raise
    finally:
        # `cancel` cannot see the jobs that were submitted after it had listed them.
        if queue and (read_summary(campaign).final_state or campaign.cancel_file.exists()):
            _cancel_jobs(queue, MEMBER_JOB)
        if read_summary(campaign).final_state:
            _charge_unfinished_attempts(campaign)


def _charge_unfinished_attempts(campaign: Campaign) -> None:
    """Record the cost of the attempts that the end of `campaign` killed before they could."""
    for status in read_uncommitted_members(campaign, read_summary(campaign))[0]:
        if status.next_attempt.read_start_time():
            status.next_attempt.mark_lost("it was stopped", "stopped")


def _run_rounds(campaign: Campaign, experiment: Experiment, runner: Runner) -> None:
    """Run the loop, from its last commit again whenever its first runs realign the target."""
    while True:
        with suppress(TargetRealignedError):
            _create_loop(campaign, experiment, runner).run_rounds()
            return


@contextmanager
def _log_errors() -> Iterator[None]:
    """Log the error that ends the driver, and let it propagate."""
    try:
        yield
    except (SigmatuneError, OSError) as error:
        logger.error("%s", error)
        raise


def _create_loop(campaign: Campaign, experiment: Experiment, runner: Runner) -> CampaignLoop:
    """Return the loop for `experiment`'s method, after generating a twin's target if needed."""
    if not campaign.target_file.exists():
        if not experiment.truth:
            raise InputError(f"{campaign.target_file} is missing.")
        generate_target(experiment, runner).write(campaign.target_file)
    target, spec = Target.read(campaign.target_file), get_method_spec(experiment.method)
    if isinstance(spec, SamplerSpec):
        return SamplingLoop(campaign, create_likelihood(spec, experiment, target, runner), spec)
    if isinstance(spec, DesignSpec):
        return DesignLoop(campaign, Evaluator(experiment, target, runner), spec)
    return OptimizationLoop(campaign, Evaluator(experiment, target, runner), spec)


def _store_target(campaign: Campaign, experiment: Experiment, site: Site) -> None:
    """Replace the target of `campaign` with that in the user's files. A twin's is made later."""
    target = None if experiment.truth else read_target(experiment, site.paths, campaign.path)
    campaign.target_file.unlink(missing_ok=True)
    if target:
        target.write(campaign.target_file)


def _store_configuration(campaign: Campaign, experiment: Experiment, site: Site) -> None:
    """Store `experiment`, `site` and the fingerprints of the user's files, as they are now."""
    model_paths = list_model_files(experiment, site)
    ModelFiles(campaign.path).record_files(model_paths, list_target_files(experiment, site))
    campaign.write_configuration(experiment.to_toml(), site.to_toml())
    record_location(campaign.path)


def _start_over(campaign: Campaign, experiment: Experiment, site: Site) -> None:
    """Discard the members and target of `campaign`, which has no round, but keep their cost."""
    logger.info("the model or the target has changed, so the first round starts again")
    if queue := get_job_queue(campaign):
        _cancel_jobs(queue, PILOT_JOB, MEMBER_JOB)
    summary = read_summary(campaign)
    _, attempts = read_uncommitted_members(campaign, summary)
    _store_target(campaign, experiment, site)
    for directory in (campaign.members_directory, campaign.path / SHARED_DIRECTORY):
        if directory.exists():
            shutil.rmtree(directory)
    summary.core_hours += sum(attempt.core_seconds for attempt in attempts) / 3600
    write_summary(campaign, summary)


def _reopen_campaign(campaign: Campaign, experiment: Experiment, site: Site) -> None:
    """Migrate `campaign`, store the new budget and site, and clear an end that they may undo."""
    final_state = read_summary(campaign).final_state
    if not final_state and (job_ids := list_driver_jobs(campaign)):
        raise InputError(
            f"{campaign.path} is waiting in the queue as job {job_ids[0]}. "
            "Follow it with `sigmatune status`, or stop it with `sigmatune cancel`."
        )
    has_failed = final_state == "failed"
    must_start_over = check_user_files(campaign, experiment, site)
    migrate_campaign(campaign)
    if must_start_over:
        _start_over(campaign, experiment, site)
    relocate_start_states(campaign)
    cancel_held_driver_jobs(campaign)
    campaign.submission_file.unlink(missing_ok=True)
    _cancel_jobs_on_previous_scheduler(campaign, site)
    had_default_run = load_experiment(campaign.experiment_file).needs_default_run
    _store_configuration(campaign, experiment, site)
    summary = read_summary(campaign)
    if has_failed:
        for ensemble_name in campaign.list_uncommitted_ensembles(summary.round_count):
            for member in campaign.list_members(ensemble_name):
                member.reset_retry_count()
    is_sampler = isinstance(get_method_spec(experiment.method), SamplerSpec)
    adds_default_run = experiment.needs_default_run and not had_default_run
    if has_failed or summary.stop_reason == "budget" or is_sampler or adds_default_run:
        summary.final_state = summary.stop_reason = summary.message = None
        write_summary(campaign, summary)


def _cancel_jobs(queue: JobQueue, *kinds: str) -> None:
    """Cancel the live jobs of `kinds` in `queue`, and wait until they have ended."""

    def is_selected(job: Job) -> bool:
        return any(queue.has_kind(kind, job) for kind in kinds)

    if any(job.state != "ended" and is_selected(job) for job in queue.get_cached_jobs()):
        queue.cancel(is_selected)


def _cancel_jobs_on_previous_scheduler(campaign: Campaign, site: Site) -> None:
    """Cancel the jobs that nothing would adopt, if `site` has another scheduler than before."""
    queue = get_job_queue(campaign)
    if queue and queue.scheduler.site.scheduler != site.scheduler:
        with suppress(InputError):  # that scheduler is on another machine
            _cancel_jobs(queue, PILOT_JOB, MEMBER_JOB)
