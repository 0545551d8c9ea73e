"""Mutual exclusion between drivers."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sigmatune import InputError
from sigmatune._support.atomic_io import read_json, write_json
from sigmatune.campaign.lease import LEASE_TIMEOUT_SECONDS, Lease


def has_job_ended(_):
    return False


@pytest.fixture
def remote_lease(tmp_path):
    (tmp_path / "campaign").mkdir()
    first = Lease(tmp_path / "campaign")
    first.acquire("42", has_job_ended)
    file = tmp_path / "campaign/lease/1/owner.json"
    write_json(file, read_json(file) | {"host": "login2"})
    return first, file


def test_acquire_reports_a_live_owner_on_another_host(remote_lease, tmp_path):
    with pytest.raises(InputError, match=r"on login2 \(process \d+, job 42\)"):
        Lease(tmp_path / "campaign").acquire(None, has_job_ended)


def test_expired_lease_is_taken_over_and_renewal_fails(remote_lease, tmp_path):
    first, file = remote_lease
    os.utime(file, (0, time.time() - LEASE_TIMEOUT_SECONDS - 1))
    Lease(tmp_path / "campaign").acquire(None, has_job_ended)
    assert not first.renew()


def test_lease_is_free_when_the_owner_job_has_ended(remote_lease, tmp_path):
    assert Lease(tmp_path / "campaign").find_owner(lambda job: job == "42") is None


def test_lease_is_free_in_a_copy_of_the_campaign(remote_lease, tmp_path):
    assert Lease(shutil.copytree(tmp_path / "campaign", tmp_path / "copy")).find_owner() is None


def test_exactly_one_contender_acquires_the_lease(tmp_path):
    def try_acquire(_):
        try:
            Lease(tmp_path).acquire(None, has_job_ended)
        except InputError:
            return False
        return True

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(try_acquire, range(8))) == 1


def test_lease_with_an_unknown_field_is_still_held(remote_lease, tmp_path):
    _, file = remote_lease
    write_json(file, read_json(file) | {"added_by_a_later_release": 1})
    assert Lease(tmp_path / "campaign").find_owner().host == "login2"


def test_lease_with_a_missing_field_is_free_only_after_the_timeout(remote_lease, tmp_path):
    _, file = remote_lease
    write_json(file, {"host": "login2"})
    with pytest.raises(InputError, match=r"owner\.json is corrupt: the key 'user' is missing"):
        Lease(tmp_path / "campaign").acquire(None, has_job_ended)
    os.utime(file, (0, time.time() - LEASE_TIMEOUT_SECONDS - 1))
    assert Lease(tmp_path / "campaign").find_owner() is None
