"""Campaigns on the local site: resuming, failures, budgets and what stays on disk."""

import json
import random
import signal
import time
from collections import Counter
from functools import partial

import numpy as np
import pytest

import sigmatune as api
from sigmatune import CampaignError, InputError
from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.resources import get_resource_path
from sigmatune.driver import optimization, recorder
from sigmatune.execution import processes
from support.commands import (
    find_processes,
    find_repeated_attempts,
    get_status,
    has_ended,
    list_members,
    run_sigmatune,
    start_sigmatune,
    wait_until,
    write_toy_experiment,
)

LORENZ = get_resource_path("examples") / "lorenz63"
NOISY = {"truth.short_noise": 1e-3}


def write_hook(experiment, script):
    (experiment.parent / "control/hook").write_text(script)


def write_site(directory, settings):
    (directory / "site.toml").write_text(f'extends = "local"\n{settings}')
    return directory / "site.toml"


def test_estimate_is_identical_after_sigkill_at_random_times(tiny_experiment):
    settings = {"budget.keep": "all", "long.length": "420 days"}
    uninterrupted = api.run(
        tiny_experiment, tiny_experiment.parent / "uninterrupted", overrides=settings
    )
    out, generator, kill_count = tiny_experiment.parent / "out", random.Random(0), 0
    command = [
        "run",
        tiny_experiment,
        "--out",
        out,
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    while not has_ended(out):
        driver = start_sigmatune(*command)
        driver.stderr.readline()
        time.sleep(generator.uniform(0, 0.2 + 0.3 * kill_count))
        driver.kill()
        driver.communicate()
        kill_count += 1
    assert kill_count >= 3
    assert api.open_campaign(out).estimate.equals(uninterrupted.estimate)
    assert api.status(out)["runs"] == api.status(tiny_experiment.parent / "uninterrupted")["runs"]
    assert not find_repeated_attempts(out)
    wait_until(lambda: not find_processes(out), 10)


@pytest.mark.parametrize("crash_at", [1, 2, 5])
def test_in_process_model_replays_uncommitted_rounds_after_a_crash(tmp_path, monkeypatch, crash_at):
    uninterrupted = api.run(LORENZ, tmp_path / "uninterrupted", overrides=NOISY)
    commits, commit = Counter(), recorder.write_summary

    def commit_or_crash(campaign, summary):
        commits["n"] += 1
        if commits["n"] >= crash_at:
            raise SystemExit
        commit(campaign, summary)

    with monkeypatch.context() as patch:
        patch.setattr(optimization, "COMMIT_INTERVAL_SECONDS", 0)
        patch.setattr(recorder, "write_summary", commit_or_crash)
        with pytest.raises(SystemExit):
            api.run(LORENZ, tmp_path / "out", overrides=NOISY)
    assert api.status(tmp_path / "out")["state"] == "interrupted"
    resumed = api.resume(tmp_path / "out")
    for name in ("estimate", "sd", "parameters", "path"):
        assert resumed[name].equals(uninterrupted[name])
    assert not (tmp_path / "out/members").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM])
def test_signal_stops_the_driver_and_members_keep_their_restarts(tmp_path, signal_number):
    experiment, out = (
        write_toy_experiment(tmp_path, short=False, long_ticks=1000, pause=0.1),
        tmp_path / "out",
    )
    reset_signal = partial(signal.signal, signal_number, signal.SIG_DFL)  # nohup ignores SIGHUP
    driver = start_sigmatune("run", experiment, "--out", out, preexec_fn=reset_signal)
    wait_until(lambda: list(out.glob("members/truth-long/000/1/run/restart")))
    assert f"(process {driver.pid})" in run_sigmatune("resume", out, status=2)
    driver.send_signal(signal_number)
    assert "the same command resumes" in driver.communicate(timeout=30)[1]
    assert not find_processes(out)
    assert get_status(out)["members"][0]["state"] == "interrupted"

    write_hook(experiment, 'echo $tick >>"$control/first"; ticks=$((tick + 1))')
    api.resume(out)
    assert int(list_members(experiment, "first")[0]) > 0


def test_driver_that_inherits_an_ignored_sigchld_still_reads_exit_statuses(tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=1), tmp_path / "out"
    write_hook(experiment, "[ $member != 0001/001 ] || exit 3")
    ignore_sigchld = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    run_sigmatune("run", experiment, "--out", out, preexec_fn=ignore_sigchld)
    assert "Members: 1 failed" in run_sigmatune("status", out)


def test_prepared_members_are_not_charged_while_waiting_for_a_core(tmp_path):
    experiment, out = (
        write_toy_experiment(tmp_path, short=False, rounds=1, pause=0.3),
        tmp_path / "out",
    )
    write_hook(experiment, 'mkdir "$control/core" || exit 7; trap \'rmdir "$control/core"\' EXIT')
    site = write_site(tmp_path, "cores_per_node = 1")
    api.run(experiment, out, site=site, overrides={"budget.keep": "all"})
    assert (
        len(list_members(experiment, "started")) == len(list_members(experiment, "finished")) == 6
    )
    records = [read_json(file) for file in out.glob("members/0001/*/1/result.json")]
    span = max(r["began"] + r["seconds"] for r in records) - min(r["began"] for r in records)
    assert 5 * 0.3 < 3600 * api.status(out)["core_hours"] <= span


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_prepared_members_do_not_start_after_the_driver_stops(tmp_path, signal_number):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=1), tmp_path / "out"
    write_hook(experiment, "case $member in 0001/*) pause=100; esac")
    site = write_site(tmp_path, "cores_per_node = 1")
    driver = start_sigmatune("run", experiment, "--out", out, "--site", site)
    wait_until(lambda: len(list(out.glob("members/0001/*/1/model.log"))) == 2)
    wait_until(lambda: len(list_members(experiment, "started")) == 2)
    assert Counter(row["state"] for row in get_status(out)["members"]) == {
        "running": 1,
        "waiting": 4,
    }
    driver.send_signal(signal_number)
    driver.communicate(timeout=30)
    wait_until(lambda: not find_processes(out), 10)
    assert len(list_members(experiment, "started")) == 2

    write_hook(experiment, "")
    assert api.resume(out).estimate.equals(api.run(experiment, tmp_path / "uninterrupted").estimate)


def test_failed_member_is_skipped_and_its_log_is_retained(tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=2), tmp_path / "out"
    write_hook(experiment, 'if [ $member = 0001/002 ]; then echo "out of range"; exit 7; fi')
    result = api.run(experiment, out)
    assert result.estimate.values == pytest.approx([3, 2], abs=0.1)
    (failed,) = api.status(out)["members"]
    assert (failed["member"], failed["state"], failed["attempts"]) == ("0001/002", "failed", 2)
    assert "status 7" in failed["cause"]
    assert "0001/002" in run_sigmatune("status", out)
    assert (out / failed["log"]).read_text() == "out of range\n"

    retained = {str(path.relative_to(out / "members")) for path in out.glob("members/*/[0-9]*")}
    best = api.status(out)["best_member"].removeprefix(f"{out}/members/")
    assert retained == {"truth-long/000", "0001/000", "0001/002", best}
    assert (out / "members" / best / "1/run/restart").exists()


def test_round_with_no_usable_run_fails_and_resumes_after_a_fix(tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=2), tmp_path / "out"
    write_hook(experiment, "case $member in 0002/*) sleep 0.1; exit 1;; esac")
    assert "5 of 5 members failed" in run_sigmatune("run", experiment, "--out", out, status=1)
    failed = api.status(out)
    assert (failed["state"], failed["rounds"]["long"]) == ("failed", 1)
    uncommitted_core_hours = failed["core_hours"] - api.open_campaign(out).core_hours.sum()
    assert 3600 * uncommitted_core_hours > 10 * 0.1
    write_hook(experiment, "")
    assert api.resume(out).estimate.equals(api.run(experiment, tmp_path / "clean").estimate)


def test_member_is_rerun_when_the_proposal_differs_from_the_manifest(tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=1), tmp_path / "out"
    write_hook(experiment, "case $member in 0001/00[1-4]) exit 1;; esac")
    run_sigmatune("run", experiment, "--out", out, status=1)
    order = read_json(out / "members/0001/order.json")
    order["runs"][0]["parameters"]["a"] += 0.01
    write_json(out / "members/0001/order.json", order)
    write_hook(experiment, "")
    api.resume(out)
    assert list_members(experiment, "started").count("0001/000") == 2


def test_failed_reduction_is_retried_without_rerunning_the_model(tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=1), tmp_path / "out"
    (tmp_path / "control/unreadable").touch()
    with pytest.raises(CampaignError, match="could not be used: ValueError: the reader is broken"):
        api.run(experiment, out)
    (tmp_path / "control/unreadable").unlink()
    assert api.resume(out).state == "finished"
    assert list_members(experiment, "started").count("truth-long/000") == 1


def test_inactive_member_is_killed_when_it_ignores_sigterm(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "KILL_DELAY_SECONDS", 0.2)
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=1), tmp_path / "out"
    write_hook(experiment, "if [ $member = 0001/001 ]; then trap '' TERM; sleep 1000 & wait; fi")
    api.run(experiment, out, site=write_site(tmp_path, 'hang_timeout = "1 s"\nretries = 0'))
    assert "wrote nothing for 1 s" in api.status(out)["members"][0]["cause"]
    assert not find_processes(out)


@pytest.mark.parametrize("fault", ["exit 74", "echo $attempt >restart; kill -9 $$"])
def test_machine_faults_do_not_count_as_retries(tmp_path, fault):
    experiment = write_toy_experiment(tmp_path, short=False, rounds=1)
    write_hook(experiment, f"if [ $attempt -le 4 ]; then {fault}; fi")
    site = write_site(tmp_path, 'retries = 0\npoll = "0.01 s"')
    assert api.run(experiment, tmp_path / "out", site=site).state == "finished"
    assert api.status(tmp_path / "out")["members"] == []


def test_persistent_machine_fault_interrupts_the_campaign(tmp_path):
    site = write_site(tmp_path, 'poll = "0.001 s"\nlauncher = ["false"]')
    with pytest.raises(api.Interrupted, match="false started nothing"):
        api.run(write_toy_experiment(tmp_path, ranks=2), tmp_path / "out", site=site)
    assert api.status(tmp_path / "out")["state"] == "interrupted"


def test_unstable_run_is_retried_at_half_the_step(tiny_experiment):
    unstable = {
        "model.step": "3 hours",
        "truth.parameters.delta_T_y": 100,
        "long.length": "100 days",
    }
    observed = api.simulate(tiny_experiment, tiny_experiment.parent / "out", overrides=unstable)
    assert np.isfinite(observed["T"]).all()
    files = sorted(tiny_experiment.parent.glob("out/members/*/*/*/result.json"))
    first, *_, last = (json.loads(file.read_text()) for file in files)
    assert "advective limit" in first["cause"]
    assert (last["ending"], last["note"]) == ("finished", "retried with half the step")


def test_core_hour_budget_is_enforced_and_can_be_raised(tmp_path):
    experiment, out = (
        write_toy_experiment(tmp_path, short=False, rounds=4, pause=0.3),
        tmp_path / "out",
    )
    limit = 2.6 / 3600
    first = api.run(experiment, out, overrides={"budget.core_hours": limit})
    assert first.stop_reason == "budget"
    assert 0 < first.total_core_hours <= limit
    assert api.resume(out, overrides={"budget.core_hours": 1}).long_runs > first.long_runs


def test_last_budgeted_run_measures_the_misfit_at_the_estimate(tmp_path):
    settings = {"method.schedule": "ergodic", "budget.long_runs": 15}
    result = api.run(LORENZ, tmp_path, overrides=settings)
    assert (result.stop_reason, result.long_runs) == ("budget", 15)
    assert (result.parameters[-1] == result.estimate).all()
    assert api.status(tmp_path)["misfit"] == result.misfit[-1]
    assert api.status(tmp_path)["sd"] is None


def test_reuse_imports_runs_into_a_changed_experiment(tmp_path):
    experiment = write_toy_experiment(tmp_path, short=False, rounds=20)
    auto = {"method.schedule": "auto"}
    old = api.run(experiment, tmp_path / "old", overrides=auto)
    changes = auto | {"truth.parameters.a": 3.2, "observe": [{"variable": "y", "weight": 2}]}
    new = api.run(experiment, tmp_path / "new", overrides=changes, reuse=tmp_path / "old")
    assert new.estimate.values == pytest.approx([3.2, 2], abs=0.05)
    assert new.long_runs <= old.long_runs / 2

    before = len(list_members(experiment, "started"))
    bounded = auto | {"parameters.a": {"start": 1, "lower": 0}}
    api.run(experiment, tmp_path / "bounded", overrides=bounded, reuse=tmp_path / "old")
    assert "truth-long/000" not in list_members(experiment, "started")[before:]
    with pytest.raises(InputError, match=r"model\.pause was 0.01"):
        api.run(experiment, tmp_path / "x", overrides={"model.pause": 1}, reuse=tmp_path / "old")


def test_submit_on_the_local_site_detaches_the_driver(tmp_path):
    experiment, out = write_toy_experiment(tmp_path, pause=0.2), tmp_path / "out"
    run_sigmatune("submit", experiment, "--out", out)
    assert api.status(out)["state"] == "running"
    api.cancel(out)
    assert api.status(out)["state"] == "cancelled"
    run_sigmatune("submit", experiment, "--out", out)
    assert wait_until(lambda: has_ended(out)) == "finished"
    assert "round 3" in (out / "driver.log").read_text()
