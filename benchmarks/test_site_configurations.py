"""Campaigns on private Slurm clusters that are configured as computing centres configure theirs.

pytest benchmarks/test_site_configurations.py

Run it in the network namespace that .ci/run sets up. Set MPICH_PREFIX to an MPICH installation to
include the MPICH tests. The polling test requires strace.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest

from support import clusters, commands
from support.commands import get_status, has_ended, list_members, run_sigmatune, wait_until

ONE_ROUND = {"short": False, "rounds": 1}
QUERY_CALL = re.compile(r'execve\("\S*/(squeue|scontrol|sinfo|sacct)"')
RECORD_STEP = 'echo "$member $(date +%s.%N)" >>"$control/start_times"'


def read_completed_jobs(slurm):
    """Return the fields of each job that `slurm` has completed, with its "Seconds"."""
    lines = (slurm.directory / "log/jobcomp.txt").read_text().splitlines()
    jobs = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    for job in jobs:
        start_time, end_time = (
            datetime.fromisoformat(job[key]) for key in ("StartTime", "EndTime")
        )
        job["Seconds"] = (end_time - start_time).total_seconds() * (job["NodeList"] != "(null)")
    return jobs


def run_toy(slurm, directory, site_settings="", command="run", prefix=(), **toy_options):
    """Finish a toy campaign under `directory` with `command`, started through `prefix`."""
    experiment = commands.write_toy_experiment(directory, **(ONE_ROUND | toy_options))
    (directory / "control/hook").write_text(RECORD_STEP)
    site, out = slurm.write_site(directory, f"retries = 0\n{site_settings}"), directory / "out"
    argv = [*commands.COMMAND, command, str(experiment), "--out", str(out), "--site", str(site)]
    if prefix and prefix[0] == "sbatch":
        argv = ["--wait", f"--output={directory}/log", "--wrap", shlex.join(argv)]
    environment = commands.build_environment(slurm)
    subprocess.run([*prefix, *argv], env=environment, check=True, timeout=150)
    assert wait_until(lambda: has_ended(out), 300) == "finished"
    assert set(Counter(list_members(experiment, "started")).values()) == {1}
    wait_until(lambda: not slurm.list_jobs(), 30)
    return out


def count_concurrent_members(directory, run_seconds):
    """Return the most members of round 1 that started within `run_seconds` of each other."""
    rows = map(str.split, (directory / "control/start_times").read_text().splitlines())
    times = [float(start_time) for member, start_time in rows if member.startswith("0001")]
    return max(sum(first <= other < first + run_seconds for other in times) for first in times)


def test_submit_keeps_its_chain_while_partition_is_drained(tmp_path):
    with clusters.Slurm() as slurm:
        experiment, out = commands.write_toy_experiment(tmp_path, **ONE_ROUND), tmp_path / "out"
        (tmp_path / "control/hook").write_text("sleep 2")
        site = slurm.write_site(tmp_path, 'driver = "job"')
        run_sigmatune("submit", experiment, "--out", out, "--site", site, cluster=slurm)
        wait_until(lambda: list_members(experiment, "started"))
        with slurm.drain_queue():
            wait_until(lambda: "inactive or drain" in (out / "driver.log").read_text())
            time.sleep(5)
            assert len(slurm.list_jobs()) == 3
        assert wait_until(lambda: has_ended(out)) == "finished"


@pytest.mark.parametrize("fault", ["wall time", "node failure"])
def test_last_driver_job_is_requeued_while_partition_is_drained(tmp_path, fault):
    with clusters.Slurm(node_cores=[4, 4]) as slurm:
        experiment, out = commands.write_toy_experiment(tmp_path, **ONE_ROUND), tmp_path / "out"
        site = slurm.write_site(tmp_path, 'driver = "job"\nwalltime = "15 s"')

        # Only `submit` itself, which runs outside a job, has its submissions accepted.
        with slurm.wrap_command("sbatch", '[ -z "$SIGMATUNE_JOB_THREADS" ] && exec $original "$@"'):
            run_sigmatune("submit", experiment, "--out", out, "--site", site, cluster=slurm)
            slurm.set_queue_enabled(False)
        wait_until(lambda: "Requeue=1" in slurm.run_command("scontrol", "show", "job", "3"))
        if fault == "node failure":
            assert slurm.fail_node("3")
        wait_until(lambda: "Restarts=1" in slurm.run_command("scontrol", "show", "job", "3"))
        assert list(slurm.list_jobs()) == ["3"]
        slurm.set_queue_enabled(True)
        wait_until(lambda: list_members(experiment, "started"), 200)  # Slurm waits two minutes
        assert wait_until(lambda: has_ended(out)) == "finished"


@pytest.mark.parametrize("driver", ["job", "allocation"])
def test_member_continues_across_real_walltimes(tmp_path, driver):
    experiment = commands.write_toy_experiment(tmp_path, long_ticks=100, pause=0.5, **ONE_ROUND)
    (tmp_path / "control/hook").write_text('[ "$member" = 0001/000 ] || pause=0')
    out, settings = tmp_path / "out", f'driver = "{driver}"\nwalltime = "20 s"\nretries = 0'
    with clusters.Slurm() as slurm:
        site = slurm.write_site(tmp_path, settings)
        run_sigmatune("submit", experiment, "--out", out, "--site", site, cluster=slurm)
        assert wait_until(lambda: has_ended(out), 400) == "finished"
    assert list_members(experiment, "started").count("0001/000") >= 3
    assert list(Counter(list_members(experiment, "finished")).values()) == [1] * 6


@pytest.mark.parametrize("driver", ["job", "allocation"])
def test_ranks_get_whole_cores_on_hyperthreaded_nodes(tmp_path, driver):
    with clusters.Slurm(node_cores=[4], threads_per_core=2) as slurm:
        settings = f'driver = "{driver}"'
        run_toy(slurm, tmp_path, settings, "submit", ranks=2, pause=4)
        cpu_counts = {job["ProcCnt"] for job in read_completed_jobs(slurm) if job["Seconds"]}
    assert cpu_counts == ({"2", "4"} if driver == "job" else {"8"})
    assert count_concurrent_members(tmp_path, 4) == (1 if driver == "job" else 2)


def test_exclusive_site_allocates_whole_nodes(tmp_path):
    with clusters.Slurm(node_cores=[12, 12]) as slurm:
        run_toy(slurm, tmp_path, "exclusive = true\ncores_per_node = 8")
        assert {job["ProcCnt"] for job in read_completed_jobs(slurm) if job["Seconds"]} == {"12"}


@pytest.mark.parametrize(
    ("command", "prefix"), [("submit", ()), ("run", ("sbatch", "--nodes=2", "--ntasks=16"))]
)
def test_member_spans_nodes_of_different_sizes(tmp_path, command, prefix):
    with clusters.Slurm(node_cores=[12, 8]) as slurm:
        run_toy(slurm, tmp_path, command=command, prefix=prefix, ranks=16)


@pytest.mark.parametrize(
    ("prefix", "ranks"),
    [
        (("sbatch", "--ntasks=1", "--cpus-per-task=8"), 2),
        (("srun", "--ntasks=1", "--cpus-per-task=8"), 2),
        (("salloc", "--ntasks=1", "--cpus-per-task=8"), 2),
        (("salloc", "--ntasks=1", "--cpus-per-task=4"), 1),
    ],
    ids=["batch", "step", "interactive", "interactive serial"],
)
def test_run_fills_the_physical_cores_of_a_users_allocation(tmp_path, monkeypatch, prefix, ranks):
    monkeypatch.setenv("SRUN_CPUS_PER_TASK", prefix[2].partition("=")[2])  # as in Slurm 23.11
    with clusters.Slurm(node_cores=[8], threads_per_core=2) as slurm:
        run_toy(slurm, tmp_path, prefix=prefix, ranks=ranks, pause=4)
    assert count_concurrent_members(tmp_path, 4) == 2


def test_site_environment_reaches_ranks_despite_export_none(tmp_path, monkeypatch):
    for name in ("SBATCH_EXPORT", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"):
        monkeypatch.setenv(name, "NONE")
    monkeypatch.setattr(f"{__name__}.RECORD_STEP", '[ "$FROM_SITE$FROM_SETUP" = ab ] || exit 1')
    with clusters.Slurm() as slurm:
        settings = 'environment.FROM_SITE = "a"\nsetup = "export FROM_SETUP=b"'
        run_toy(slurm, tmp_path, settings, ranks=2)


@pytest.mark.parametrize(
    ("command", "driver", "minimum_seconds"),
    [
        ("run", "job", 900),
        ("submit", "job", 1),
        ("submit", "allocation", 1),
        ("submit", "login", 1),
    ],
)
def test_core_hours_match_the_schedulers_accounting(tmp_path, command, driver, minimum_seconds):
    settings = f'driver = "{driver}"\nminimum_charge = "{minimum_seconds} s"'
    with clusters.Slurm(node_cores=[16]) as slurm:
        out = run_toy(slurm, tmp_path, settings, command, short=True, rounds=2, ranks=2, pause=10)
        jobs = [job for job in read_completed_jobs(slurm) if job["Seconds"]]
    billed = sum(int(job["ProcCnt"]) * max(job["Seconds"], minimum_seconds) for job in jobs)
    truth_results = [json.loads(path.read_text()) for path in out.glob("*/truth*/*/*/result.json")]
    truth = sum(result["core_seconds"] for result in truth_results)
    reported = 3600 * get_status(out)["core_hours"] + truth
    print(f"\nSlurm billed {billed:.0f} core-seconds; sigmatune reports {reported:.0f}")
    assert reported == pytest.approx(billed, rel=0.15)


@pytest.mark.parametrize("overrides", [[], ["budget.core_hours=1e6"]], ids=["default", "budget"])
def test_driver_polls_within_limits_with_500_members_in_flight(tmp_path, overrides):
    experiment, out = commands.write_toy_experiment(tmp_path, **ONE_ROUND), tmp_path / "out"
    overrides = [*overrides, "method.name=etki", "method.members=500", "budget.long_runs=500"]
    trace, seconds = tmp_path / "trace", 40
    (marker := tmp_path / "target").symlink_to(out / "target.json")  # not a file of the campaign
    with clusters.Slurm() as slurm:
        (site := tmp_path / "site.toml").write_text('extends = "slurm"\nmax_jobs = 500')
        # Every job but the truth run's stays pending.
        script = f'[ -e {marker} ] && set -- --begin=now+1hour "$@"; exec $original "$@"'
        with slurm.wrap_command("sbatch", script):
            tracer = ["strace", "-f", "-ttt", "--seccomp-bpf", "-e", "trace=%file", "-o", trace]
            argv = [*commands.COMMAND, "run", experiment, "--out", out, "--site", site]
            options = [f"--set={override}" for override in overrides]
            environment = commands.build_environment(slurm)
            with subprocess.Popen([*tracer, *argv, *options], env=environment):
                try:
                    wait_until(lambda: time.sleep(2) or len(slurm.list_jobs()) == 500, 1200)
                    time.sleep(2)
                    start_time = time.time()
                    time.sleep(seconds)
                finally:
                    run_sigmatune("cancel", out, cluster=slurm)
        assert not slurm.list_jobs()
    rows = [line.split(maxsplit=2) for line in trace.read_text().splitlines()]
    calls = [(pid, float(timestamp), call) for pid, timestamp, call in rows]
    submit_times = [moment for _, moment, call in calls if re.match(r'execve\("\S*/sbatch"', call)]
    first_time = min(moment for _, moment, call in calls if f"{out}/members/0001/000" in call)
    print(f"\n500 jobs were submitted in {submit_times[-1] - first_time:.0f} s")
    phases = {"submitting": (first_time, start_time), "pending": (start_time, start_time + seconds)}
    for name, (begin, end) in phases.items():
        selected = [row for row in calls if begin <= row[1] < end]
        counts = Counter(int(moment) for _, moment, call in selected if str(out) in call)
        mean_rate, peak_rate = counts.total() / (end - begin), max(counts.values())
        query_pids = {pid for pid, _, call in selected if QUERY_CALL.match(call)}
        print(f"{name}: {mean_rate:.1f} file operations a second, at most {peak_rate}")
        print(f"{name}: {len(query_pids)} queries in {end - begin:.0f} s")
        assert peak_rate <= 20
        assert 0 < len(query_pids) <= (end - begin) / 10 + 1


def test_build_and_modules_stay_off_the_login_node(tmp_path):
    (tmp_path / "experiment.toml").write_text(commands.TINY_CORE)
    settings = """setup = 'test -n "$SLURM_JOB_ID"'\nbuild.queue = "compile\""""
    with clusters.Slurm() as slurm:
        slurm.run_command("scontrol", "create", "partition=compile", "nodes=n1")
        site = slurm.write_site(tmp_path, settings)
        run_sigmatune("check", tmp_path, "--site", site, cluster=slurm, cwd=tmp_path)
        assert read_completed_jobs(slurm)[0]["Partition"] == "compile"


@pytest.mark.parametrize("is_matching", [True, False])
def test_check_probes_the_compilers_mpi(tmp_path, is_matching):
    if not (prefix := os.environ.get("MPICH_PREFIX")):
        pytest.skip("MPICH_PREFIX is not set")
    (tmp_path / "experiment.toml").write_text(commands.TINY_CORE)
    launcher = Path(prefix, "bin/mpiexec") if is_matching else shutil.which("mpiexec")
    (tmp_path / "site.toml").write_text(
        f'extends = "local"\ncores_per_node = 2\ncompiler = "{prefix}/bin/mpifort"\n'
        f'launcher = ["{launcher}", "-n", "{{ranks}}"]\nsetup = "export PATH={prefix}/bin:$PATH"'
    )
    process = commands.start_sigmatune("check", tmp_path, "--site", "site.toml", cwd=tmp_path)
    stderr = process.communicate()[1]
    assert (process.returncode == 0) == is_matching, stderr
    assert ("one MPI world" if is_matching else f"made 2 processes of {prefix}") in stderr
