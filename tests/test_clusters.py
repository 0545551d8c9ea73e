"""Campaigns on real Slurm daemons and on the PBS mock, with and without faults.

Each test runs on one scheduler. TEST_CLUSTERS="slurm pbs openpbs" runs it on all of those named.
"""

import json
import os
import shutil
import signal
import time
from collections import Counter

import psutil
import pytest

import sigmatune
from sigmatune.campaign.directory import Campaign
from sigmatune.execution.queue import DRIVER_JOB
from support.clusters import is_process_running, select_clusters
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

KEEP_ALL = ("--set", "budget.keep=all")


def compute_local_estimate(directory, **options):
    """Return the estimate of the toy experiment with `options`, run locally under `directory`."""
    (directory / "reference").mkdir()
    experiment = write_toy_experiment(directory / "reference", **options)
    sigmatune.run(experiment, directory / "reference/out")
    return sigmatune.status(directory / "reference/out")["estimate"]


def block_members(experiment, pattern):
    """Block the attempts that match the shell `pattern` until the returned file is deleted.

    An attempt's name is ENSEMBLE/INDEX/NUMBER.
    """
    lock_file = experiment.parent / "control/lock"
    lock_file.touch()
    hook = f'case $place in {pattern}) while [ -e "$control/lock" ]; do sleep 0.2; done;; esac'
    (experiment.parent / "control/hook").write_text(hook)
    return lock_file


def count_started(experiment, ensemble):
    """Return how many attempts of the members of `ensemble` have started."""
    return sum(member.startswith(ensemble) for member in list_members(experiment, "started"))


def list_driver_jobs(cluster, campaign):
    """Return the ids of the live driver jobs of `campaign` on `cluster`, oldest first."""
    prefix = Campaign(campaign).job_tag + DRIVER_JOB
    job_ids = [job_id for job_id, name in cluster.list_jobs().items() if name.startswith(prefix)]
    return sorted(job_ids, key=int)


def count_max_starts(experiment):
    """Return the largest number of times that any member has started."""
    return max(Counter(list_members(experiment, "started")).values())


@select_clusters("slurm", "pbs")
def test_run_matches_local_estimate_with_two_ranks_and_shell_characters_in_path(
    cluster, tiny_experiment
):
    out = tiny_experiment.parent / 'it\'s a "path"; $(touch injected) %j {x}'
    overrides = ("--set", "model.ranks=2", "--set", "budget.rounds=2")
    site = cluster.write_site(tiny_experiment.parent)
    run_sigmatune("run", tiny_experiment, "--out", out, "--site", site, *overrides, cluster=cluster)
    run_sigmatune("run", tiny_experiment, "--out", tiny_experiment.parent / "local", *overrides)
    status = sigmatune.status(out)
    assert status["estimate"] == sigmatune.status(tiny_experiment.parent / "local")["estimate"]
    assert status["runs"]["short"] == 10
    result = json.loads((out / "members/truth-long/000/1/result.json").read_text())
    assert result["job"].isdigit()
    assert not list(tiny_experiment.parent.rglob("injected"))


@select_clusters("pbs")
def test_resume_adopts_member_jobs_after_driver_is_killed(cluster, tmp_path):
    experiment, out = write_toy_experiment(tmp_path, rounds=2), tmp_path / "out"
    lock_file = block_members(experiment, "0002/*")
    arguments = ("run", experiment, "--out", out, "--site", cluster.write_site(tmp_path), *KEEP_ALL)
    driver = start_sigmatune(*arguments, cluster=cluster)
    wait_until(lambda: count_started(experiment, "0002") == 5)
    status = get_status(out, cluster)
    assert status["state"] == "running"
    assert {member["job"] for member in status["members"]} <= set(cluster.list_jobs())
    driver.kill()
    driver.communicate()
    assert get_status(out, cluster)["state"] == "interrupted"

    driver = start_sigmatune("resume", out, cluster=cluster)
    assert any("0002" in line for line in driver.stderr)
    time.sleep(1.5)
    lock_file.unlink()
    assert driver.wait(120) == 0
    assert count_max_starts(experiment) == 1
    assert get_status(out)["estimate"] == compute_local_estimate(tmp_path, rounds=2)
    wait_until(lambda: not find_processes(tmp_path), 20)


@select_clusters("slurm")
def test_cancelled_jobs_and_pilots_use_no_retries(cluster, tmp_path):
    experiment, out = write_toy_experiment(tmp_path, rounds=2), tmp_path / "out"
    lock_file = block_members(experiment, "0001/000/1|0002/*")
    site = cluster.write_site(tmp_path, "retries = 0")
    arguments = ("run", experiment, "--out", out, "--site", site, *KEEP_ALL)
    driver = start_sigmatune(*arguments, cluster=cluster)
    wait_until(lambda: "0001/000" in list_members(experiment, "started"))
    for job_id in cluster.list_jobs():
        cluster.cancel_job(job_id)
    wait_until(lambda: count_started(experiment, "0002") == 5)
    cluster.cancel_job(sigmatune.status(out)["members"][-1]["job"])
    wait_until(lambda: count_started(experiment, "0002") == 6)
    lock_file.unlink()
    assert driver.wait(120) == 0
    assert get_status(out)["estimate"] == compute_local_estimate(tmp_path, rounds=2)
    assert not find_repeated_attempts(out)


@select_clusters("pbs")
def test_run_waits_while_scheduler_is_down(cluster, tmp_path):
    options = {"short": False, "rounds": 1}
    experiment, out = write_toy_experiment(tmp_path, **options), tmp_path / "out"
    lock_file = block_members(experiment, "truth*")
    site = cluster.write_site(tmp_path, "retries = 0")
    driver = start_sigmatune("run", experiment, "--out", out, "--site", site, cluster=cluster)
    wait_until(lambda: count_started(experiment, "truth"))
    with cluster.stop_server_temporarily():
        lock_file.unlink()
        assert any("waiting for the scheduler" in line for line in driver.stderr)
    assert driver.wait(120) == 0
    assert count_max_starts(experiment) == 1
    assert get_status(out)["estimate"] == compute_local_estimate(tmp_path, **options)


def verify_member_outlasts_jobs(cluster, directory, site_settings):
    """Submit a campaign, end its jobs twice as their wall time does, and check its result.

    The test sends the alarm signal itself, because a short wall time would race with start-up.
    """
    options = {"short": False, "rounds": 1}
    experiment, out = write_toy_experiment(directory, long_ticks=3, **options), directory / "out"
    (directory / "control/hook").write_text(
        'if [ "$member" = 0001/000 ] && [ "$tick" -lt 2 ]; then\n'
        '    echo $((tick + 1)) >restart; echo "$member" >>"$control/blocked"; exec sleep 600\n'
        "fi"
    )
    site = cluster.write_site(directory, f"retries = 0\n{site_settings}")
    run_sigmatune("submit", experiment, "--out", out, "--site", site, *KEEP_ALL, cluster=cluster)
    wait_until(lambda: len(list_members(experiment, "finished")) == 5)
    driver_ids = set()
    for count in (1, 2):
        wait_until(lambda count=count: len(list_members(experiment, "blocked")) == count)
        driver = wait_until(Campaign(out).lease.find_owner)
        driver_ids.add(driver.job_id)
        os.kill(driver.pid, signal.SIGALRM)
        for process in find_processes(out / "members/0001/000"):
            if "sigmatune.execution.tasks" in (process.info["cmdline"] or ()):
                process.send_signal(signal.SIGALRM)
        wait_until(lambda pid=driver.pid: not is_process_running(pid))
    assert wait_until(lambda: has_ended(out)) == "finished"
    assert get_status(out)["estimate"] == compute_local_estimate(directory, **options)
    assert len(driver_ids) == 2
    assert len(list(out.glob("members/0001/000/*/run"))) == 3
    assert set(Counter(list_members(experiment, "finished")).values()) == {1}


@select_clusters("pbs")
def test_driver_jobs_continue_member_across_walltimes(cluster, tmp_path):
    verify_member_outlasts_jobs(cluster, tmp_path, 'driver = "job"')


@select_clusters("slurm")
def test_shared_allocations_continue_member_across_walltimes(cluster, tmp_path):
    verify_member_outlasts_jobs(cluster, tmp_path, "submit_from_jobs = false\nchain = 4")


@select_clusters("slurm")
def test_chain_replaces_lost_spare_and_cancel_ends_only_the_campaigns_jobs(cluster, tmp_path):
    options = {"short": False, "rounds": 1}
    experiment, out = write_toy_experiment(tmp_path, pause=1, **options), tmp_path / "out"
    lock_file, unrelated_id = block_members(experiment, "0001/*"), cluster.submit_unrelated_job()
    site = cluster.write_site(tmp_path, 'worth_queueing = "0.5 s"')
    arguments = ("submit", experiment, "--out", out, "--site", site)
    run_sigmatune(*arguments, cluster=cluster)
    assert get_status(out, cluster)["state"] in ("queued", "running")
    wait_until(lambda: count_started(experiment, "0001") == 5)
    assert "sigmatune cancel" in run_sigmatune(*arguments, cluster=cluster, status=2)
    cluster.cancel_job(spare_id := list_driver_jobs(cluster, out)[1])
    wait_until(lambda: len(set(list_driver_jobs(cluster, out)) - {spare_id}) == 3)

    run_sigmatune("cancel", out, cluster=cluster)
    wait_until(lambda: list(cluster.list_jobs()) == [unrelated_id], 5)
    cluster.cancel_job(unrelated_id)
    assert get_status(out, cluster)["state"] == "cancelled"
    wait_until(lambda: not find_processes(tmp_path), 10)

    lock_file.unlink()
    copy = shutil.copytree(out, tmp_path / "copy")
    sigmatune.resume(copy, site="local")
    assert sigmatune.status(copy)["estimate"] == compute_local_estimate(tmp_path, **options)


@select_clusters("pbs")
def test_fallback_job_continues_chain_whose_successor_is_stranded(cluster, tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False), tmp_path / "out"
    block_members(experiment, "truth*")
    site = cluster.write_site(tmp_path, 'driver = "job"')
    run_sigmatune("submit", experiment, "--out", out, "--site", site, cluster=cluster)
    wait_until(lambda: count_started(experiment, "truth"))

    def wait_for_chain(*replaced_ids):
        """Return the ids of the running job, its successor and the fallback job."""

        def find_chain():
            live_ids = set(list_driver_jobs(cluster, out))
            owner, held_ids = Campaign(out).lease.find_owner(), cluster.list_held_jobs()
            if not owner or len(held_ids) != 1 or not live_ids.isdisjoint(replaced_ids):
                return None
            chain = [owner.job_id, *held_ids, *live_ids - {owner.job_id, *held_ids}]
            return len(chain) == len(live_ids) == 3 and chain

        return wait_until(find_chain)

    successor_id = wait_for_chain()[1]
    cluster.cancel_job(successor_id)  # its replacement is the running job's second dependant
    running_id, successor_id, fallback_id = wait_for_chain(successor_id)
    with cluster.stop_server_temporarily():
        pass
    cluster.cancel_job(running_id)
    wait_until(lambda: running_id not in cluster.list_jobs())
    assert get_status(out, cluster)["state"] == "queued"
    cluster.run_command("qalter", "-a", time.strftime("%Y%m%d%H%M.%S"), fallback_id)
    assert wait_for_chain(running_id, successor_id)[0] == fallback_id
    run_sigmatune("cancel", out, cluster=cluster)
    assert count_max_starts(experiment) == 1


def test_auto_continues_without_queued_members_and_uses_them_after_resume(pbs, tmp_path):
    experiment, out = write_toy_experiment(tmp_path, short=False, rounds=3), tmp_path / "out"
    first_delay_file = pbs.delay_jobs("members/0001/001")
    pbs.delay_jobs("members/0002/001")
    lock_file, member_count = block_members(experiment, "0003/*"), 4
    overrides = ("--set=method.schedule=auto", f"--set=method.members={member_count}")
    site = pbs.write_site(tmp_path)
    site.write_text(site.read_text().replace('"0.5 s"', '"0.2 s"'))
    arguments = ("run", experiment, "--out", out, "--site", site, *overrides)
    driver = start_sigmatune(*arguments, cluster=pbs)
    wait_until(lambda: count_started(experiment, "0003") == member_count)
    driver.kill()
    driver.communicate()
    status = sigmatune.status(out)
    assert status["runs"]["long"] == 2 * (member_count - 1)
    queued_ids = {
        row["member"]: row["job"] for row in status["members"] if row["state"] == "queued"
    }
    assert set(queued_ids) == {"0001/001", "0002/001"}

    job_name = pbs.list_jobs()[queued_ids["0001/001"]]
    first_delay_file.unlink()
    wait_until(lambda: job_name not in pbs.list_jobs().values())  # that of its second job too
    lock_file.unlink()
    run_sigmatune("resume", out, cluster=pbs)
    rounds = Counter(sigmatune.open_campaign(out).point_round.values.tolist())
    assert [rounds[number] - member_count for number in (1, 2, 3)] == [-1, -1, 1]
    assert count_max_starts(experiment) == 1
    assert not pbs.list_jobs()
    assert not sigmatune.status(out)["members"]


@select_clusters("pbs")
def test_stuck_member_gets_second_job_and_runs_once(cluster, tmp_path):
    options = {"short": False, "rounds": 1}
    experiment, out = write_toy_experiment(tmp_path, **options), tmp_path / "out"
    site = cluster.write_site(tmp_path)
    site.write_text(site.read_text().replace('"0.5 s"', '"0.2 s"'))
    hold_first_job = f"""script=$(cat)
        case $script in *members/0001/001*) mkdir {tmp_path}/held 2>/dev/null && set -- -h;; esac
        printf '%s\\n' "$script" | $original "$@\""""
    with cluster.wrap_command("qsub", hold_first_job):
        run_sigmatune("run", experiment, "--out", out, "--site", site, cluster=cluster)
    assert "member 0001/001 is stuck in the queue" in (out / "driver.log").read_text()
    assert count_max_starts(experiment) == 1
    assert sigmatune.status(out)["estimate"] == compute_local_estimate(tmp_path, **options)


@select_clusters("slurm", "pbs")
def test_run_reports_unknown_queue(cluster, tmp_path):
    site = cluster.write_site(tmp_path, 'queue = "nowhere"')
    arguments = (write_toy_experiment(tmp_path), "--out", tmp_path / "out", "--site", site)
    message = run_sigmatune("run", *arguments, cluster=cluster, status=2)
    assert "no partition 'nowhere'" in message or "Unknown queue" in message


@select_clusters("slurm")
def test_check_tests_scheduler_and_launcher(cluster, tiny_experiment):
    site = cluster.write_site(tiny_experiment.parent)
    process = start_sigmatune(
        "check", tiny_experiment, "--site", site, cluster=cluster, cwd=tiny_experiment.parent
    )
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert "scheduler accepts" in stderr
    assert "ranks form one MPI world" in stderr
    assert "core-hours" in stdout
    assert not list(tiny_experiment.parent.glob("sigmatune-check-*"))


def test_pilots_use_keys_and_one_address_and_driver_detects_dead_interchange(pbs, tmp_path):
    experiment, out = write_toy_experiment(tmp_path), tmp_path / "out"
    block_members(experiment, "0001/*")
    hook = tmp_path / "control/hook"
    hook.write_text(f'env >environment && mv environment "$control"\n{hook.read_text()}')
    site = pbs.write_site(tmp_path)
    driver = start_sigmatune("run", experiment, "--out", out, "--site", site, cluster=pbs)
    wait_until(lambda: count_started(experiment, "0001"))
    driver_process = psutil.Process(driver.pid)
    interchanges = [  # a scheduler command may exit meanwhile, which `process_iter` allows for
        process
        for process in psutil.process_iter(["ppid", "cmdline"])
        if process.info["ppid"] == driver.pid
        and "interchange" in " ".join(process.info["cmdline"] or ())
    ]
    addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in [driver_process, *interchanges]
        for connection in process.net_connections()
    }
    assert addresses == {"127.0.0.1"}
    key_directories = list(out.glob("parsl/*/*/pilot*/certificates"))
    assert key_directories
    assert all(directory.stat().st_mode & 0o077 == 0 for directory in key_directories)
    wait_until((environment_file := tmp_path / "control/environment").exists)
    assert "TYPEGUARD_DISABLE" not in environment_file.read_text()

    os.kill(interchanges[-1].pid, signal.SIGKILL)
    assert driver.wait(60) == 1
    assert "interchange" in driver.stderr.read()
    wait_until(lambda: not pbs.list_jobs())


def test_simulate_on_96_ranks_and_two_nodes_matches_one_rank(slurm, tmp_path):
    run_sigmatune("init", "held-suarez", tmp_path)
    command = ("simulate", tmp_path, "--length", "1 day", "--json")
    options = ("--out", tmp_path / "parallel", "--site", slurm.write_site(tmp_path))
    parallel = run_sigmatune(*command, *options, "--set", "model.ranks=96", cluster=slurm)
    serial = run_sigmatune(*command, "--out", tmp_path / "serial", "--set", "model.ranks=1")
    assert json.loads(parallel)["values"] == pytest.approx(json.loads(serial)["values"], abs=1e-11)
    completions = slurm.directory / "log/jobcomp.txt"
    wait_until(lambda: "simulation" in completions.read_text())
    assert "NodeCnt=2 ProcCnt=96" in completions.read_text()
