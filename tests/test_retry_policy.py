"""When the driver gives up on a member that keeps being interrupted."""

from types import SimpleNamespace

import pytest

from sigmatune.campaign.members import AttemptResult, Member
from sigmatune.driver.retry_policy import MAX_KILL_COUNT, RetryPolicy
from sigmatune.execution.sites import Site

WALLTIME_SECONDS = 3600


@pytest.mark.parametrize(
    ("codes", "restart_times", "seconds", "has_failed"),
    [
        (["timeout", "timeout"], [0, 0], 1, True),
        (["timeout", "timeout", "timeout"], [1, 2, 2], 1, False),
        (["timeout", "out_of_memory", "preempted", "killed"], [1, 1, 1, 1], 1, True),
        (["killed", "killed", "killed"], [0, 1, 1], 1, False),
        (["killed"] * MAX_KILL_COUNT, range(1, MAX_KILL_COUNT + 1), 1, True),
        (["preempted", "node_failure", "cancelled"], [0, 0, 0], WALLTIME_SECONDS, False),
        (["stopped", "lost"], [0, 0], 60, False),
        (["stopped", "lost"], [0, 0], 0.9 * WALLTIME_SECONDS, True),
    ],
)
def test_member_fails_only_if_its_own_interruptions_lead_nowhere(
    tmp_path, codes, restart_times, seconds, has_failed
):
    member = Member(tmp_path)
    for code in codes:
        attempt = member.read_status().next_attempt
        attempt.claim()
        attempt.write_result(AttemptResult("interrupted", code, seconds=seconds))
    model = SimpleNamespace(
        fallbacks=(), progress=lambda path: restart_times[int(path.parent.name) - 1]
    )
    site = Site.load("slurm").model_copy(update={"walltime": WALLTIME_SECONDS, "cores_per_node": 1})
    policy = RetryPolicy(SimpleNamespace(site=site, scheduler=True), model, core_count=1)
    assert policy.abandon_if_stalled(member.read_status()) == has_failed
    assert policy.is_member_done(member.read_status()) == has_failed
    member.reset_retry_count()
    assert not policy.is_member_done(member.read_status())


def test_attempt_is_lost_even_if_the_node_failure_truncated_its_start_record(tmp_path):
    attempt = Member(tmp_path).read_status().next_attempt
    attempt.claim()
    (attempt.path / "started.json").touch()
    attempt.mark_lost("its node failed")
    assert Member(tmp_path).read_status().count_endings("interrupted") == 1
