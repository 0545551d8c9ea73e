"""Campaigns stored by earlier releases open with every run and resume to the same estimate."""

import pytest

import sigmatune
from support import stored_campaigns
from support.stored_campaigns import EXPECTED, NAMES, copy_campaign, hash_array, resume_campaign


def assert_opens_as_released(campaign, name):
    expected = EXPECTED["campaigns"][name]
    status, dataset = sigmatune.status(campaign), sigmatune.open_campaign(campaign)
    assert {key: status[key] for key in expected["status"]} == expected["status"]
    digests = {key: hash_array(dataset[key].values) for key in expected["dataset"]}
    assert digests == expected["dataset"]


@pytest.mark.parametrize("name", NAMES)
def test_open_returns_the_released_status_and_dataset(name, tmp_path):
    assert_opens_as_released(copy_campaign(name, tmp_path), name)


@pytest.mark.parametrize("name", NAMES)
def test_resume_keeps_every_run_and_reaches_the_pinned_estimate(name, tmp_path):
    campaign = copy_campaign(name, tmp_path)
    before = sigmatune.open_campaign(campaign)
    after = resume_campaign(campaign)
    assert after.parameters[: before.sizes["point"]].equals(before.parameters)
    assert sigmatune.report(campaign).with_name("parameters.pdf").exists()
    if stored_campaigns.compute_platform_fingerprint() != EXPECTED["platform"]:
        pytest.skip("this platform's round-off differs from that of the pinned estimates")
    status, expected = sigmatune.status(campaign), EXPECTED["campaigns"][name]["resumed"]
    assert {key: status[key] for key in expected} == expected
