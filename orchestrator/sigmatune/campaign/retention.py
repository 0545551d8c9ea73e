"""Deleting the model output that a campaign no longer needs."""

import shutil
from pathlib import Path

from sigmatune.campaign.directory import (
    TRUTH_LONG,
    TRUTH_SHORT,
    TRUTH_STATES,
    Campaign,
    parse_round_number,
)
from sigmatune.campaign.members import SHARED_DIRECTORY, Member
from sigmatune.campaign.summary import Summary


def prune_members(campaign: Campaign, summary: Summary) -> None:
    """Delete the member directories of the rounds that `summary` commits.

    The best, default, tuned and deferred members, the logs of failed members and unreadable output
    are kept, and so are the long truth runs, which hold the start states.
    """
    if summary.final_state == "finished":
        _delete_directory(campaign.path / SHARED_DIRECTORY)
    kept_names = {summary.best_member, summary.default_member, summary.tuned_member}
    for run in summary.deferred_runs:
        kept_names |= {run["member"], run["start_member"]}
    kept_points = {_identify_point(name) for name in kept_names if name}
    for directory in campaign.members_directory.glob("*"):
        name = directory.name
        if parse_round_number(name) > summary.round_count or name in (TRUTH_LONG, TRUTH_STATES):
            continue
        if name == TRUTH_SHORT and not campaign.target_file.exists():
            continue
        for member in campaign.list_members(name):
            if _identify_point(member.name) not in kept_points:
                _prune_member(member)
        if not campaign.list_members(name):
            _delete_directory(directory)


def _identify_point(member_name: str) -> tuple[int, str]:
    """Return the round and index of `member_name`, which its other configurations share."""
    ensemble_name, _, index = member_name.partition("/")
    return parse_round_number(ensemble_name), index


def _prune_member(member: Member) -> None:
    """Delete `member` whole or, if it failed, its model output only."""
    status = member.read_status()
    if status.finished_attempt or not status.count_endings("failed", "unstable", "unreduced"):
        _delete_directory(member.path)
    elif not status.count_endings("unreduced"):
        for attempt, _ in status.ended_attempts:
            _delete_directory(attempt.run_directory)


def _delete_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
