"""A campaign's status, read from its files. It imports little, so that `status` is quick."""

from typing import Any

from sigmatune.campaign.directory import TRUTH_LONG, Campaign
from sigmatune.campaign.jobs import find_driver, list_driver_jobs
from sigmatune.campaign.members import AttemptResult, Member, MemberStatus
from sigmatune.campaign.summary import Summary, read_summary
from sigmatune.execution.usage import read_overhead_core_hours


def get_status(campaign: Campaign) -> dict[str, Any]:
    """Return the status of `campaign`, with the keys that docs/campaigns.md lists."""
    summary = read_summary(campaign)
    driver = None if summary.final_state else find_driver(campaign)
    if not driver and not summary.final_state:  # the driver may have ended just now
        summary = read_summary(campaign)
    statuses, uncommitted = read_uncommitted_members(campaign, summary)
    current_members = [describe_member(campaign, status) for status in statuses]
    for member in current_members:
        if member["state"] == "running" and not (driver or member["job"]):  # it died with it
            member["state"] = "interrupted"
    kept_members = {
        "best_member": summary.best_member,
        "default_member": summary.default_member,
        "tuned_member": summary.tuned_member,
    }
    uncommitted_core_hours = sum(result.core_seconds for result in uncommitted) / 3600
    overhead_core_hours = read_overhead_core_hours(campaign.path)
    return {
        "state": "running" if driver else _get_state_without_driver(campaign, summary),
        "stop_reason": summary.stop_reason,
        "message": summary.message,
        "driver": driver and str(driver),
        "estimate": summary.estimate,
        "sd": summary.sd,
        "sampling": summary.sampling,
        "misfit": summary.misfit,
        "verdict": [diagnostic["message"] for diagnostic in summary.diagnostics],
        "diagnostics": summary.diagnostics,
        "runs": summary.run_counts,
        "imported_runs": summary.imported_run_count,
        "rounds": summary.round_counts,
        "model_time": summary.model_time,
        "core_hours": summary.core_hours + uncommitted_core_hours + overhead_core_hours,
        "overhead_core_hours": overhead_core_hours,
        **{
            key: name and str(campaign.members_directory / name)
            for key, name in kept_members.items()
        },
        "members": [
            member | {"log": member["log"] and f"{campaign.path}/{member['log']}"}
            for member in (*summary.failed_members, *current_members)
        ],
    }


def read_uncommitted_members(
    campaign: Campaign, summary: Summary
) -> tuple[list[MemberStatus], list[AttemptResult]]:
    """Return the members that `summary` does not count yet, and their ended attempts.

    The attempts of truth runs are left out, because they count against no budget.
    """
    names = campaign.list_uncommitted_ensembles(summary.round_count)
    statuses = [member.read_status() for name in names for member in campaign.list_members(name)]
    for run in summary.deferred_runs:
        statuses.append(Member(campaign.members_directory / run["member"]).read_status())
    counted = [] if TRUTH_LONG in names else statuses
    return statuses, [*status.results for status in counted]


def describe_member(campaign: Campaign, status: MemberStatus) -> dict[str, Any]:
    """Return the row of the `members` list for `status`, with its log relative to `campaign`."""
    ended, next_attempt = status.ended_attempts, status.next_attempt
    last_attempt, result = status.finished_attempt or (ended[-1] if ended else (None, None))
    if result and result.ending == "finished":
        state, attempt, job_id = "finished", last_attempt, result.job_id
    elif next_attempt.has_started():
        state, attempt, job_id = "running", next_attempt, next_attempt.read_job_id()
    elif job_id := next_attempt.read_job_id():
        state, attempt = "queued", None
    elif result:
        state = "interrupted" if result.ending == "interrupted" else "failed"
        attempt, job_id = last_attempt, result.job_id
    else:
        state, attempt = "waiting", None
    return {
        "member": "/".join(next_attempt.path.parts[-3:-1]),
        "state": state,
        "attempts": len(ended) + (state == "running"),
        "job": job_id,
        "code": (result.code or None) if result else None,
        "cause": (result.cause or result.note or None) if result else None,
        "last_lines": (result.last_lines or None) if result else None,
        "log": attempt and str(attempt.find_log()).removeprefix(f"{campaign.path}/"),
    }


def _get_state_without_driver(campaign: Campaign, summary: Summary) -> str:
    """Return the `state` of `campaign`, whose lease is free."""
    if summary.final_state:
        return summary.final_state
    if campaign.cancel_file.exists():
        return "cancelled"
    if list_driver_jobs(campaign) != []:
        return "queued"
    if summary.imported_result and not campaign.log_file.exists():  # no driver has started
        return "imported"
    return read_summary(campaign).final_state or "interrupted"
