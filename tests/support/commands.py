"""Helpers that run the `sigmatune` command in a subprocess and inspect its campaigns."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from sigmatune.campaign.members import Member

PLUGIN = Path(__file__).parent / "plugin"
COMMAND = [sys.executable, "-m", "sigmatune"]

TINY_CORE = """
[model]
adapter = "held-suarez"
truncation = 10
levels = 7
[parameters]
efolda = { start = 30, lower = 1 }
delta_T_y = { start = 50, lower = 0 }
[truth]
parameters = { efolda = 40, delta_T_y = 60 }
windows = 8
[long]
length = "60 days"
discard = "20 days"
[short]
length = "3 hours"
states = 1
"""
TINY_CASE = """
model = { adapter = "cesm", case = "base", set = { held_suarez_delta_T_y = "contrast" } }
parameters = { contrast = 50 }
truth = { parameters = { contrast = 60 }, windows = 8 }
observe = { variable = "T", mean = ["lon", "lev"] }
long = { length = "5 days", discard = "1 day" }
short = { length = "3 hours", states = 1 }
budget.long_runs = 1
"""


def write_toy_experiment(directory, short=True, rounds=3, **settings):
    """Write a toy-model experiment with five members per round to `directory`; return its path.

    With `short`, short and long rounds alternate. `settings` are added to the `[model]` table.
    """
    model = "\n".join(f"{key} = {value}" for key, value in settings.items())
    (directory / "control").mkdir(exist_ok=True)
    (directory / "experiment.toml").write_text(
        f"""
        [model]
        adapter = "toy"
        control = {json.dumps(str(directory / "control"))}
        {model}
        [parameters]
        a = 1
        b = 1
        [truth]
        parameters = {{ a = 3, b = 2 }}
        short_parameters = {{ a = 4 }}
        [long]
        length = 20
        {"[short]" if short else ""}
        {"length = 1" if short else ""}
        [method]
        schedule = "{"alternating" if short else "ergodic"}"
        [budget]
        rounds = {rounds}
        """
    )
    return directory / "experiment.toml"


def build_environment(cluster=None):
    """Return environment variables that expose the toy adapter and the commands of `cluster`."""
    return os.environ | {"PYTHONPATH": str(PLUGIN)} | (cluster.environment if cluster else {})


def start_sigmatune(*arguments, cluster=None, **options):
    """Start `sigmatune` with `arguments` and return the process. `options` go to `Popen`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    argv = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(argv, env=build_environment(cluster), text=True, **options)


def run_sigmatune(*arguments, cluster=None, status=0, **options):
    """Run `sigmatune` with `arguments` and assert that it exits with `status` and no traceback.

    Return standard output, followed by standard error if `status` is not zero.
    """
    process = start_sigmatune(*arguments, cluster=cluster, **options)
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, f"exit status {process.returncode}: {stdout}{stderr}"
    assert "Traceback" not in stderr, stderr
    return stdout + stderr if status else stdout


def get_status(campaign, cluster=None):
    """Return the parsed output of `sigmatune status --json` for `campaign`."""
    return json.loads(run_sigmatune("status", campaign, "--json", cluster=cluster))


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` and return its first true result; fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def has_ended(campaign):
    """Return the termination reason of `campaign`, or a false value if it has not ended."""
    file = campaign / "state.json"
    return file.exists() and json.loads(file.read_text())["ended"]


def list_members(experiment, event):
    """Return one toy member name for each logged `event`, such as "started" or "finished"."""
    file = experiment.parent / "control" / event
    return file.read_text().split() if file.exists() else []


def find_repeated_attempts(campaign):
    """Return the attempts of `campaign` that started after their member had finished.

    The campaign must retain all member directories.
    """
    members = list(campaign.glob("members/*/[0-9]*"))
    assert members
    return [
        started.parent
        for member in members
        if (finished := Member(member).read_status().finished_attempt)
        for started in member.glob("*/started.json")
        if started.stat().st_mtime > finished[0].result_file.stat().st_mtime
    ]


def find_processes(directory):
    """Return the processes whose working directory or command line contains `directory`.

    The calling process and its ancestors are excluded.
    """
    excluded_pids = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.pid not in excluded_pids
        and any(
            str(directory) in (text or "")
            for text in [process.info["cwd"], *(process.info["cmdline"] or [])]
        )
    ]
