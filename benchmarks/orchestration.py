"""What the driver itself costs: packing on Slurm, the gap between rounds, and a large campaign.

python benchmarks/orchestration.py
"""

import json
import os
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from support import clusters, commands
from support.commands import list_members, run_sigmatune, wait_until, write_toy_experiment

MEMBER_COUNT, SLOT_COUNT, LARGE_MEMBER_COUNT = 201, 4, 10_000
DEFAULT_SCHEDULING = "SchedulerParameters=batch_sched_delay=3,sched_interval=60"


def build_etki_options(members):
    return "--set=method.name=etki", f"--set=method.members={members}", "--set=budget.keep=all"


def time_pilot_packing(directory):
    """Time four slots of two cores, with Slurm's scheduling delays at their defaults."""
    with clusters.Slurm(DEFAULT_SCHEDULING, node_cores=[2 * SLOT_COUNT]) as slurm:
        experiment, out = write_toy_experiment(directory, rounds=2, ranks=2), directory / "out"
        # The truth runs come from another campaign, so that the round has to wait for its pilot.
        run_sigmatune(
            "run",
            experiment,
            "--out",
            out,
            *build_etki_options(MEMBER_COUNT),
            "--set=budget.rounds=0",
        )
        start_time = time.time()
        options = ("--set=budget.rounds=1", "--site", slurm.write_site(directory))
        run_sigmatune("resume", out, *options, cluster=slurm)
        pilot_seconds = time.time() - start_time
        assert len(list(out.glob("members/0001/*/1/result.json"))) == MEMBER_COUNT

        start_time = time.time()
        for _ in range(MEMBER_COUNT):
            slurm.run_command("sbatch", "-n2", "-o/dev/null", "--wrap", "srun sleep 0.01")
        while slurm.list_jobs():
            time.sleep(0.25)
        sbatch_seconds = time.time() - start_time
    print(
        f"{MEMBER_COUNT} members: {pilot_seconds:.1f} s, one sbatch each {sbatch_seconds:.1f} s, "
        f"{sbatch_seconds / pilot_seconds:.1f} times"
    )


def time_round_gaps(directory):
    """Time the interval from each round's last result to the next call of `sbatch`."""
    experiment, out = write_toy_experiment(directory, short=False, rounds=4), directory / "out"
    script = f'date +%s.%N >>{directory}/submit_times; exec $original "$@"'
    with clusters.Slurm() as slurm, slurm.wrap_command("sbatch", script):
        options = ("--site", "slurm", "--set=budget.keep=all")
        run_sigmatune("run", experiment, "--out", out, *options, cluster=slurm)
    submit_times = [float(line) for line in (directory / "submit_times").read_text().split()]
    gaps = []
    for ensemble in sorted(out.glob("members/000?"))[:-1]:
        end_time = max(path.stat().st_mtime for path in ensemble.glob("*/1/result.json"))
        gaps.append(min(later for later in submit_times if later > end_time) - end_time)
    print("from a round's last result to the next submission:", *(f"{gap:.2f} s" for gap in gaps))


def get_child_cpu_seconds():
    """Return the CPU time of all child processes that have been waited for."""
    times = os.times()
    return times.children_user + times.children_system


def time_large_campaign(directory):
    """Time the worst case, in which all finished members are in the uncommitted round."""
    experiment, out = write_toy_experiment(directory), directory / "out"
    (directory / "control/hook").write_text(
        "case $member in 0001/00[01]) ;; 0001/*) exit 143;; esac"
    )
    driver = commands.start_sigmatune(
        "run", experiment, "--out", out, *build_etki_options(LARGE_MEMBER_COUNT)
    )
    wait_until(lambda: (out / "members/0001/000/1/result.json").exists())
    driver.kill()
    driver.communicate()
    finished = shutil.copytree(out / "members/0001/000", directory / "finished")
    shutil.rmtree(out / "members/0001")
    for member in range(LARGE_MEMBER_COUNT - 1):
        shutil.copytree(finished, out / f"members/0001/{member:03}")
    (directory / "control/hook").write_text("")
    for options in ((), ("--json",)):
        initial_seconds = get_child_cpu_seconds()
        printed = run_sigmatune("status", out, *options)
        print("status", *options, f"{get_child_cpu_seconds() - initial_seconds:.2f} CPU-seconds")
    assert len(json.loads(printed)["members"]) == LARGE_MEMBER_COUNT - 1

    driver = commands.start_sigmatune("resume", out, "--set=budget.rounds=1")
    wait_until(lambda: f"0001/{LARGE_MEMBER_COUNT - 1}" in list_members(experiment, "started"))
    first_seconds = sum(psutil.Process(driver.pid).cpu_times()[:2])
    _, status, usage = os.wait4(driver.pid, 0)
    assert status == 0
    print(
        f"resume: first member after {first_seconds:.1f} CPU-seconds; round saved after "
        f"{usage.ru_utime + usage.ru_stime:.1f}, peak {usage.ru_maxrss / 1e3:.0f} MB"
    )


if __name__ == "__main__":
    for measure in (time_large_campaign, time_round_gaps, time_pilot_packing):
        with TemporaryDirectory() as directory:
            measure(Path(directory))
