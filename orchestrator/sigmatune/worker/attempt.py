"""One attempt at a member: claim, run, classify, reduce, record."""

import socket
import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sigmatune._support.atomic_io import create_relative_symlink
from sigmatune._support.errors import InputError
from sigmatune.campaign.manifest import MANIFEST_FILE, EnsembleManifest
from sigmatune.campaign.members import (
    MEANS_DIRECTORY,
    OBSOLETE_OUTPUT,
    SHARED_DIRECTORY,
    Attempt,
    AttemptResult,
    Member,
    MemberStatus,
)
from sigmatune.campaign.model_files import ModelFiles
from sigmatune.execution.placement import TaskContext
from sigmatune.execution.shell import build_environment
from sigmatune.execution.sites import Site
from sigmatune.model import Segment, Toolchain
from sigmatune.observations.vectors import is_finite, serialize_observations
from sigmatune.worker.commands import CommandRunner
from sigmatune.worker.failures import classify_exception, find_disk_fault

_COMPLETE_MARKER, _TRACEBACK_FILE = "complete", "adapter.log"
_MAX_RESTART_INTERVAL_SECONDS = 30
_MIN_RESTARTS_PER_JOB = 6


def create_toolchain(site: Site, environment: Mapping[str, str] | None = None) -> Toolchain:
    """Return what `site` offers an adapter. `environment` is the site's, if it is already built."""
    environment = environment or build_environment(site)
    return Toolchain(site.compiler, site.flags, environment, site.cache_directory, site.paths)


def run_attempt(
    context: TaskContext,
    member_directory: str,
    attempt_number: int,
    manifest_time: int,
    installation: str,
    charged_cores: int,
) -> None:
    """Run attempt `attempt_number` of a member, unless it is claimed, and write its result.

    `manifest_time` identifies the version of the ensemble's manifest, `installation` is what the
    adapter's `install` returned, and `charged_cores` is the number of cores that are paid for.
    """
    member = Member(Path(member_directory))
    attempt = Attempt(member.path, attempt_number)
    if not attempt.claim():
        return
    status = member.read_status() if attempt_number > 1 else member.initial_status
    if status.finished_attempt:  # an attempt that was marked as lost finished after all
        cause = "it was no longer needed"
        attempt.write_result(AttemptResult("interrupted", "superseded", cause, "", time.time()))
        return
    ensemble = _read_ensemble(member.path.parent, manifest_time)
    runner = _AttemptRunner(context, attempt, status, ensemble, installation, charged_cores)
    result, reservation = runner.complete_run(), context.reservation
    if result.ending not in ("finished", "interrupted"):
        last_lines = attempt.read_last_lines()
        result = find_disk_fault(attempt.path) or replace(result, last_lines=last_lines)
    attempt.write_result(
        replace(
            result,
            start_time=reservation.start_time,
            seconds=reservation.seconds,
            core_seconds=charged_cores * context.billed_seconds,
            job_id=context.job_id,
        )
    )


class _Ensemble(NamedTuple):
    """What all members of an ensemble read from the campaign."""

    manifest: EnsembleManifest
    model_files: ModelFiles


@lru_cache(2)
def _read_ensemble(directory: Path, manifest_time: int) -> _Ensemble:
    """Read the ensemble in `directory` once for each `manifest_time`. NFS file dates may lag."""
    if not (manifest := EnsembleManifest.read(directory)):
        raise InputError(f"{directory} has no {MANIFEST_FILE}.")
    return _Ensemble(manifest, ModelFiles(directory.parents[1]))


class _AttemptRunner:
    """Continues a member from its earlier attempts in `status`, as the claimed `attempt`."""

    def __init__(
        self,
        context: TaskContext,
        attempt: Attempt,
        status: MemberStatus,
        ensemble: _Ensemble,
        installation: str,
        charged_cores: int,
    ) -> None:
        self.context, self.attempt, self.charged_cores = context, attempt, charged_cores
        self.member = Member(attempt.path.parent)
        manifest, self.model_files = ensemble
        self.run, self.ranks = manifest.runs[int(self.member.path.name)], manifest.ranks
        self.model = type(manifest.model)(manifest.model.settings)
        self.model.installation = installation
        self.previous_attempts = status.list_resumable_attempts(attempt.number)
        self.last_reset_number = status.last_reset_number
        self.fallback = min(status.count_endings("unstable"), len(self.model.fallbacks))

    def complete_run(self) -> AttemptResult:
        """Run the model, unless an earlier attempt completed it, and reduce its output."""
        completed = [
            attempt
            for attempt in self.previous_attempts
            if (attempt.path / _COMPLETE_MARKER).exists()
        ]
        try:
            if completed:
                create_relative_symlink(completed[-1].model_log, self.attempt.model_log)
            elif failure := self._run_model():
                return failure
        except Exception as error:  # a third party's adapter may raise anything
            return self._record_exception(error, is_run_complete=False)
        try:
            return self._reduce_output()
        except Exception as error:
            result = self._record_exception(error, is_run_complete=True)
        is_from_earlier_session = completed and completed[-1].number <= self.last_reset_number
        if is_from_earlier_session and result.ending == "unreduced":
            cause = "its kept output is still unusable, so it will run again"
            return AttemptResult("interrupted", OBSOLETE_OUTPUT, cause)
        return result

    def _record_exception(self, error: Exception, is_run_complete: bool) -> AttemptResult:
        """Return the result for the adapter's `error`, and keep the traceback if it is a bug."""
        result = classify_exception(error, is_run_complete)
        if result.ending != "interrupted" and not isinstance(error, InputError):
            text = "".join(traceback.format_exception(error))
            (self.attempt.path / _TRACEBACK_FILE).write_text(text)
        return result

    def _build_segment(self) -> Segment:
        """Return the rest of the run, continued from the furthest restart."""
        site = self.context.site
        directories = (attempt.run_directory for attempt in self.previous_attempts)
        progress = {path: time for path in directories if (time := self.model.progress(path))}
        restart_interval: float = _MAX_RESTART_INTERVAL_SECONDS
        if walltime := site.apply_queue_settings(self.ranks * self.model.threads).walltime:
            restart_interval = min(restart_interval, walltime / _MIN_RESTARTS_PER_JOB)
        return Segment(
            self.run,
            self.attempt.run_directory,
            self.ranks,
            create_toolchain(site, self.context.environment),
            self.context.build_launcher(self.ranks),
            self.member.campaign_directory / SHARED_DIRECTORY,
            resume=max(progress, key=progress.__getitem__, default=None),
            checkpoint_seconds=restart_interval,
            fallback=self.fallback,
            has_own_job=self.context.has_own_job,
        )

    def _run_model(self) -> AttemptResult | None:
        """Run the model's commands. Return None if they completed the run, or else why not."""
        self.attempt.run_directory.mkdir()
        command = self.model.prepare(self._build_segment())
        runner = CommandRunner(self.context, self.attempt, self.model, command)
        if not (failure := runner.run_steps(self._record_start)):
            (self.attempt.path / _COMPLETE_MARKER).touch(exist_ok=False)
        return failure

    def _record_start(self) -> AttemptResult | None:
        """Write where and when the model starts, unless one of its files has changed.

        A lost attempt's cost is derived from this record.
        """
        if path := self.model_files.find_changed_file():
            return AttemptResult("interrupted", "model_changed", f"{path} has changed")
        content = {
            "host": socket.gethostname(),
            "job": self.context.job_id,
            "cores": self.charged_cores,
            "time": self.context.reservation.start_time,
            "parameters": self.run.parameters,
        }
        self.attempt.write_start_record(content)
        return None

    def _reduce_output(self) -> AttemptResult:
        """Reduce the output of all segments to observations, and store them."""
        directories = [attempt.run_directory for attempt in (*self.previous_attempts, self.attempt)]
        run = self.run
        if not run.instantaneous:
            run = replace(run, means_directory=self.member.campaign_directory / MEANS_DIRECTORY)
        result = self.model.collect(run, [path for path in directories if path.is_dir()])
        if not is_finite(result.observed):
            return AttemptResult("unstable", "non_finite_output", "its output is not finite")
        states = [str(Path(str(state)).relative_to(self.member.path)) for state in result.states]
        content = {"observed": serialize_observations(result.observed), "states": states}
        self.attempt.write_observations(content)
        note = f"retried with {self.model.fallbacks[self.fallback - 1]}" if self.fallback else ""
        return AttemptResult("finished", note=note)
