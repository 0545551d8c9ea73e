"""Supervising the members of one ensemble through their attempts."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import Empty, SimpleQueue
from statistics import median
from typing import Any

from sigmatune._support.atomic_io import read_json
from sigmatune.campaign.manifest import EnsembleManifest
from sigmatune.campaign.members import OBSERVATIONS_FILE, Attempt, Member, MemberStatus
from sigmatune.campaign.model_files import ModelFiles
from sigmatune.driver.core_hours import AdmissionControl, CoreHourAccount
from sigmatune.driver.results import RunResult
from sigmatune.driver.retry_policy import RetryPolicy
from sigmatune.execution.jobs import (
    MAX_UNPACED_JOB_COUNT,
    SUBMISSION_INTERVAL_SECONDS,
    compute_grace_seconds,
)
from sigmatune.execution.machine import Machine
from sigmatune.execution.tasks import Task, TaskFailure
from sigmatune.model import ExternalModel, Result, Run
from sigmatune.observations.vectors import deserialize_observations
from sigmatune.worker.attempt import run_attempt
lazy from sigmatune.execution.pool import TaskPool

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
MAX_DUPLICATED_JOB_COUNT = 2
"""If more members of a round are queued, the cause is a busy queue, where more jobs do not help."""


def choose_rank_count(
    machine: Machine, model: ExternalModel[Any], run: Run, ensemble_size: int, own_jobs: bool
) -> int:
    """Return the MPI ranks for each of `ensemble_size` members like `run`.

    `own_jobs` is whether each member gets a batch job of its own.
    """
    counts = model.rank_counts(sum(machine.nodes))
    return machine.choose_ranks(
        counts, lambda ranks: model.seconds(run, ranks), ensemble_size, own_jobs, model.threads
    )


class EnsembleSupervisor:
    """Gets `runs` of `model` done in `directory`, without repeating those that are finished.

    Ranks and pilot jobs are sized for an ensemble of `typical_size` members. Members start only
    while `account`, if there is one, can pay for them. With `indices`, only those members are run.
    """

    def __init__(
        self,
        pool: TaskPool,
        model: ExternalModel[Any],
        directory: Path,
        runs: Sequence[Run],
        own_jobs: bool,
        typical_size: int,
        account: CoreHourAccount | None,
        indices: Sequence[int] | None = None,
    ) -> None:
        self._pool, self._model, self._directory, self.runs = pool, model, directory, runs
        self._own_jobs, self._typical_size = own_jobs, typical_size
        self._members = [Member(directory / f"{index:03}") for index in range(len(runs))]
        self._ended_tasks: SimpleQueue[tuple[int, Attempt, Future[Any]]] = SimpleQueue()
        self._due_times = dict.fromkeys(indices or range(len(runs)), 0.0)
        self._active_tasks: dict[int, Task] = {}
        self._queued_since: float | None = None
        self._stuck_check_time = 0.0
        self.results: dict[int, RunResult] = {}
        """Of the members that are done, by index."""
        self._ranks, self._manifest_time = self._write_manifest(), time.time_ns()
        self._known_statuses = self._find_new_members()
        """Of the due members whose directories need not be read, by index."""
        machine, ranks = pool.machine, self._ranks
        self._retry_policy = RetryPolicy(machine, model, ranks * model.threads)
        self._charged_cores = machine.count_charged_cores(ranks, own_jobs, model.threads)
        self._waiting: dict[int, MemberStatus] = {}
        self._admission = account and AdmissionControl(
            account, machine, self._charged_cores, len(runs)
        )
        if own_jobs and machine.mode == "queue" and len(runs) > MAX_UNPACED_JOB_COUNT:
            self._stagger_new_members()

    def run_members(
        self,
        on_member_done: Callable[[], None],
        on_poll: Callable[[], None],
        max_deferred_count: int = 0,
    ) -> list[RunResult]:
        """Return the result of each run. `on_poll` is called often, and may raise to stop.

        Up to `max_deferred_count` members that stay in the queue are returned as deferred.
        """
        while True:
            self._collect_results(on_member_done)
            if self.is_complete or self._can_defer_members(max_deferred_count):
                return [
                    self.results.get(index) or RunResult(None, 0, member=member, is_deferred=True)
                    for index, member in enumerate(self._members)
                ]
            on_poll()
            if self._admission:
                self._admission.enforce_limit()
            elif self._own_jobs:
                self._duplicate_stuck_jobs()
            self._wait_for_attempt(on_poll, _POLL_SECONDS)

    def advance_members(self, on_poll: Callable[[], None]) -> None:
        """Update `results` and retry members without waiting. `on_poll` may raise to stop."""
        while not self._ended_tasks.empty():
            self._wait_for_attempt(on_poll, 0)
        self._collect_results(lambda: None)

    @property
    def is_complete(self) -> bool:
        """Whether every supervised member is done."""
        return not (self._due_times or self._waiting or self._active_tasks)

    def _collect_results(self, on_member_done: Callable[[], None]) -> None:
        """Submit the members that are due, and call `on_member_done` for each new result."""
        # Results are read only after the cores have been given new work.
        for index, status in self._submit_due_members().items():
            self.results[index] = _read_run_result(self._members[index], status)
            on_member_done()

    def _can_defer_members(self, max_count: int) -> bool:
        """Return whether all but `max_count` members have succeeded, and the rest stay queued."""
        if not max_count:
            return False
        tasks, now = self._active_tasks.values(), time.monotonic()
        successes = [result for result in self.results.values() if result.output]
        if (
            len(self._members) - len(successes) > max_count
            or len(self.results) + len(tasks) < len(self._members)
            or not all(map(self._pool.is_queued, tasks))
        ):
            self._queued_since = None
            return False
        self._queued_since = self._queued_since or now
        run_seconds = median(result.attempts[-1].seconds for result in successes)
        grace_seconds = compute_grace_seconds(self._pool.machine.site.poll, run_seconds)
        if now - self._queued_since < grace_seconds:
            return False
        self._queued_since = None
        return not any(task.claim_path.exists() for task in tasks)  # the listing may be stale

    def _duplicate_stuck_jobs(self) -> None:
        """Give the last members in the queue a second job each, once they are stuck there."""
        site, tasks = self._pool.machine.site, self._active_tasks
        # Two jobs that started together would each be billed a minimum charge.
        is_allowed = not (site.wait_for_queued_members or site.minimum_charge)
        if not is_allowed or time.monotonic() - self._stuck_check_time < site.poll:
            return
        self._stuck_check_time = time.monotonic()
        queued_indices = [index for index, task in tasks.items() if self._pool.is_queued(task)]
        if len(queued_indices) > MAX_DUPLICATED_JOB_COUNT:
            return
        for index in queued_indices:
            if self._pool.duplicate_stuck_job(tasks[index]):
                name = self._members[index].name
                logger.info("member %s is stuck in the queue, and gets a second job", name)

    def _find_new_members(self) -> dict[int, MemberStatus]:
        """Return the status of each due member that has no directory yet, by index."""
        existing_paths = set(self._directory.iterdir())
        members = {index: self._members[index] for index in self._due_times}
        return {
            index: member.initial_status
            for index, member in members.items()
            if member.path not in existing_paths
        }

    def _stagger_new_members(self) -> None:
        """Spread the creation of a large ensemble's directories over its jobs' submission."""
        start_time = time.monotonic()
        for position, index in enumerate(sorted(self._known_statuses)):
            self._due_times[index] = start_time + position * SUBMISSION_INTERVAL_SECONDS

    def _write_manifest(self) -> int:
        """Write the manifest, and return the rank count.

        A chaotic run depends on its rank count, so a resumed ensemble keeps it if it can.
        """
        machine, previous = self._pool.machine, EnsembleManifest.read(self._directory)
        for index, (member, run) in enumerate(zip(self._members, self.runs, strict=True)):
            if previous and not previous.has_run(index, run):  # another version proposed it
                shutil.rmtree(member.path, ignore_errors=True)
        if previous and (
            previous.ranks * self._model.threads <= sum(machine.nodes) or not machine.scheduler
        ):
            ranks = previous.ranks
        else:
            ranks = choose_rank_count(
                machine, self._model, self.runs[0], self._typical_size, self._own_jobs
            )
        EnsembleManifest(self._model, self.runs, ranks).write(self._directory)
        return ranks

    def _submit_due_members(self) -> dict[int, MemberStatus]:
        """Start the next attempt of each member that is due, and return those that are done."""
        now = time.monotonic()
        done: dict[int, MemberStatus] = {}
        for index in [index for index, due_time in self._due_times.items() if due_time <= now]:
            del self._due_times[index]
            member = self._members[index]
            status = self._known_statuses.pop(index, None) or member.read_status()
            if self._retry_policy.abandon_if_stalled(status):
                status = member.read_status()
            is_done = self._retry_policy.is_member_done(status)
            (done if is_done else self._waiting)[index] = status
            if self._admission:
                self._admission.record_status(member, status, is_done)
        for index, status in list(self._waiting.items()):
            member, admission = self._members[index], self._admission
            if admission and not admission.admit_attempt(member, status.next_attempt):
                break
            self._submit_attempt(index, self._waiting.pop(index))
        return done

    def _submit_attempt(self, index: int, status: MemberStatus) -> None:
        """Submit the next attempt of member `index`, whose earlier attempts are in `status`."""
        member, attempt = self._members[index], status.next_attempt
        member.path.mkdir(exist_ok=True)
        arguments = {
            "member_directory": str(member.path),
            "attempt_number": attempt.number,
            "manifest_time": self._manifest_time,
            "installation": self._model.installation,
            "charged_cores": self._charged_cores,
        }
        task = Task(
            run_attempt,
            arguments,
            f"{self._directory.name}-{member.path.name}-{attempt.number}",
            self._ranks,
            self._estimate_seconds(index, status),
            member.path,
            attempt.path,
            attempt.result_file,
            self._model.threads,
        )
        self._active_tasks[index] = task
        future = self._pool.submit(task, self._own_jobs, self._typical_size)
        future.add_done_callback(lambda ended: self._ended_tasks.put((index, attempt, ended)))

    def _estimate_seconds(self, index: int, status: MemberStatus) -> float | None:
        """Return the wall time to request for member `index`, or None for the site's limit."""
        seconds = self._model.seconds(self.runs[index], self._ranks)
        if not seconds or any(result.ending == "interrupted" for result in status.results):
            return None
        return seconds * 2 ** status.count_endings("unstable")  # a fallback may halve the step

    def _wait_for_attempt(self, on_poll: Callable[[], None], timeout_seconds: float) -> None:
        """Wait at most `timeout_seconds` for an attempt to end, and make its member due again."""
        self._pool.check_health()
        try:
            index, attempt, future = self._ended_tasks.get(timeout=timeout_seconds)
        except Empty:
            return
        on_poll()  # a task that ends because the driver is stopping is not lost
        del self._active_tasks[index]
        member, failure = self._members[index], self._pool.get_failure(future)
        failure = failure or TaskFailure("lost", "it ended with no result")
        result = attempt.read_result() or attempt.mark_lost(failure.message, failure.code)
        backoff_seconds = 0.0
        if result.ending == "interrupted":
            ModelFiles(member.campaign_directory).require_unchanged()
        if result.ending != "finished":
            backoff_seconds = self._retry_policy.compute_backoff(index, member.read_status())
            details = (member.name, attempt.number, result.ending, result.cause)
            logger.info("member %s, attempt %d, %s: %s", *details)
        elif attempt.number == 1:
            self._known_statuses[index] = member.initial_status.add_result(result)
        self._due_times[index] = time.monotonic() + backoff_seconds


def _read_run_result(member: Member, status: MemberStatus) -> RunResult:
    """Return the result of `member`, which `status` shows to be done."""
    attempts, core_hours = status.results, status.core_hours
    if not status.finished_attempt:
        failed = RunResult(None, core_hours, attempts[-1].cause, member, attempts)
        logger.info("member %s has failed: %s", member.name, failed.format_error())
        return failed
    attempt, result = status.finished_attempt
    content = read_json(attempt.path / OBSERVATIONS_FILE)
    states = [member.path / state for state in content["states"]]
    output = Result(deserialize_observations(content["observed"]), states)
    return RunResult(output, core_hours, result.note, member, attempts)
