"""Campaigns that run under seeded faults and are compared with a fault-free reference."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

from sigmatune.campaign.directory import Campaign
from support import commands
from support.commands import (
    find_processes,
    find_repeated_attempts,
    get_status,
    has_ended,
    run_sigmatune,
    wait_until,
)

SIGNAL_FAULTS = {"kill -9": signal.SIGKILL, "hang-up": signal.SIGHUP, "Ctrl-C": signal.SIGINT}
JOB_FAULTS = {"job cancelled": "cancel_job", "node down": "fail_node", "wall time": "expire_job"}
"""The `Cluster` method that applies each fault to a job."""
SCHEDULER_FAULTS = {
    "server stopped": "stop_server_temporarily",
    "queue drained": "drain_queue",
    "submissions rejected": "reject_submissions",
    "stale listing": "freeze_listing",
}
"""The `Cluster` context manager within which each fault lasts."""
ALL_FAULTS = [*SIGNAL_FAULTS, *JOB_FAULTS, *SCHEDULER_FAULTS, "full disk"]
CAMPAIGN_TIMEOUT_SECONDS = 1800

CRASHING_DRIVER = """
import os, pathlib, re, sys
from sigmatune.cli import main

crash_log, replace = pathlib.Path(sys.argv.pop(1)), pathlib.Path.replace

def crash_once(moment, path):
    key = moment + re.sub(r"/\\d{1,2}(?=[/.])|/\\.\\w{32}", "", str(path))
    if path.name == "state.json":
        key += str(len(list(path.parent.glob("runs/*.nc"))))
    if key not in crash_log.read_text().splitlines():
        with crash_log.open("a") as file:
            print(key, file=file)
        os._exit(9)

def replace_with_crashes(self, target):
    crash_once("before", target)
    replace(self, target)
    crash_once("after", target)

pathlib.Path.replace = replace_with_crashes
main()
"""


def build_core_arguments(directory):
    """Write a small Held-Suarez experiment to `directory`; return its command-line arguments."""
    (directory / "tiny.toml").write_text(commands.TINY_CORE)
    overrides = (
        "method.schedule=alternating",
        "truth.short_parameters.efolda=45",
        "long.length=420 days",
        "budget.keep=all",
        "budget.rounds=2",
    )
    return [directory / "tiny.toml", *(f"--set={override}" for override in overrides)]


def build_toy_arguments(directory):
    """Write a toy experiment, whose members mostly sleep, to `directory`; return its arguments."""
    experiment = commands.write_toy_experiment(directory, rounds=4, long_ticks=12, pause=1)
    return [experiment, "--set=budget.keep=all"]


def compute_reference_estimate(directory, arguments):
    """Run the experiment `arguments` locally under `directory`, and return its estimate."""
    run_sigmatune("run", *arguments, "--out", directory / "reference")
    return get_status(directory / "reference")["estimate"]


def verify_campaign(campaign, expected_estimate, cluster):
    """Assert that `campaign` has `expected_estimate`, wasted no run and left `cluster` clean."""
    status = get_status(campaign)
    assert status["estimate"] == expected_estimate, f"{campaign} has a different estimate"
    assert not status["members"], f"a member of {campaign} failed"
    assert not find_repeated_attempts(campaign), f"a finished member of {campaign} ran again"
    for log in campaign.glob("members/*/*/*/model.log"):
        assert log.read_text().count("reached step") <= 1, f"two attempts shared {log.parent}"
    if cluster:
        wait_until(lambda: not list_campaign_jobs(cluster, campaign), 60)
    with suppress(AssertionError):
        wait_until(lambda: not find_processes(campaign), 30)
    assert not (remaining := [process.info for process in find_processes(campaign)]), remaining


def list_campaign_jobs(cluster, campaign):
    """Return the sorted ids of the live jobs of `campaign` on `cluster`."""
    tag = Campaign(campaign).job_tag
    while True:
        with suppress(subprocess.CalledProcessError):  # another thread has stopped the server
            return sorted(
                job_id for job_id, name in cluster.list_jobs().items() if name.startswith(tag)
            )
        time.sleep(1)


class FaultInjector:
    """Runs one campaign under faults.

    Under `run`, the driver is restarted whenever it exits. Under `submit`, the chain of driver
    jobs must recover by itself, unless faults have killed or stranded every one of its jobs.
    """

    def __init__(self, cluster, campaign, arguments, command, seed, log_directory):
        """Prepare `command`, "run" or "submit", for the experiment `arguments` on `cluster`."""
        self.cluster, self.campaign, self.command = cluster, campaign, command
        self.random = random.Random(seed)
        site = cluster.write_site(campaign.parent, 'retries = 0\ndriver = "job"')
        self.argv = (command, *arguments, "--out", campaign, "--site", site)
        self.log = log_directory / f"driver-{seed}.log"
        self.process = None
        self.max_outage_seconds = 12
        self.start_count = 0

    def run_with_faults(self, kinds, max_fault_count):
        """Inject up to `max_fault_count` faults of `kinds`; return how many of each took effect."""
        if self.command == "submit":  # a batch job has no terminal
            kinds = [kind for kind in kinds if kind not in SIGNAL_FAULTS]
        injected, pending_faults = Counter(), []
        deadline = time.monotonic() + CAMPAIGN_TIMEOUT_SECONDS
        while not (has_ended(self.campaign) and self.process.poll() == 0):
            assert has_ended(self.campaign) != "failed", f"see {self.log}"
            assert time.monotonic() < deadline, f"see {self.log}"
            if self.needs_start():
                self.start_driver()
            time.sleep(self.random.uniform(0.2, 3))
            if injected.total() < max_fault_count and not has_ended(self.campaign):
                pending_faults = pending_faults or self.random.sample(kinds, len(kinds))
                kind = pending_faults.pop(0)
                if self.inject_fault(kind):
                    self.write_log(kind)
                    injected[kind] += 1
                elif pending_faults:  # the last one is dropped, so that it blocks no other
                    pending_faults.append(kind)
        return injected

    def needs_start(self):
        """Return whether no process or job is driving the campaign."""
        if not self.process or self.process.poll():
            return True
        if self.process.poll() is None or has_ended(self.campaign):
            return False
        job_ids = list_campaign_jobs(self.cluster, self.campaign)
        return set(job_ids) <= set(self.cluster.list_held_jobs())

    def start_driver(self):
        """Start the command, and give it time to install its signal handlers."""
        self.start_count += 1
        self.write_log(f"start {self.start_count}")
        with self.log.open("a") as log:
            options = {"stdout": log, "stderr": log, "process_group": 0}
            self.process = commands.start_sigmatune(*self.argv, cluster=self.cluster, **options)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)

    def inject_fault(self, kind):
        """Apply the fault `kind`, and return whether it had a target."""
        if kind in SIGNAL_FAULTS:
            if is_running := self.process.poll() is None:
                send = os.kill if kind == "kill -9" else os.killpg  # a terminal signals the group
                send(self.process.pid, SIGNAL_FAULTS[kind])
            return is_running
        if not (self.campaign / "campaign.json").exists():
            return False
        if kind in SCHEDULER_FAULTS:
            with getattr(self.cluster, SCHEDULER_FAULTS[kind])():
                time.sleep(self.random.uniform(2, self.max_outage_seconds))
            return True
        if kind == "full disk":
            with fill_disk(self.campaign.parent):
                time.sleep(self.random.uniform(1, 4))
            return True
        with suppress(subprocess.CalledProcessError, psutil.Error):  # the job may have ended
            if job_ids := list_campaign_jobs(self.cluster, self.campaign):
                job_id = self.random.choice(job_ids)
                self.write_log(f"selected job {job_id} of {' '.join(job_ids)}")
                return getattr(self.cluster, JOB_FAULTS[kind])(job_id)
        return False

    def write_log(self, message):
        """Append `message` to the log, with the time as the driver's own log gives it."""
        with self.log.open("a") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), "injector:", message, file=log)


@contextmanager
def mount_small_disk(directory):
    """Mount a 64 MB filesystem on `directory` within the context. This requires root."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def fill_disk(directory):
    """Use all free space of the small filesystem at `directory` within the context."""
    assert directory.is_mount()
    with suppress(OSError), (directory / "filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(2**20)):
            pass
    try:
        yield
    finally:
        (directory / "filler").unlink(missing_ok=True)


def crash_at_every_write(crash_log, *arguments, cluster=None):
    """Run `arguments`, crashing once before and once after each kind of file appears.

    `crash_log` records the crashes. Return their number.
    """
    crash_log.touch()
    argv = [sys.executable, "-c", CRASHING_DRIVER, crash_log, *arguments]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = commands.build_environment(cluster)
    while status := subprocess.run(argv, env=environment, **options).returncode:
        assert status == 9, f"the driver exited with {status} after {crash_log.read_text()[-200:]}"
    return len(crash_log.read_text().splitlines())
