"""Supervision of a model's processes: launch, signals, inactivity and cleanup."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress

import netCDF4
import psutil
import pytest

from sigmatune.execution import processes
from sigmatune.execution.placement import TaskContext
from sigmatune.execution.sites import Site
from sigmatune.execution.watchdog import WATCHDOG
from support.commands import find_processes, wait_until

DETACHING_MODEL = "trap '' TERM; setsid sleep 600 & touch ready; "
"""Ignores SIGTERM, and starts a process outside its process group."""
PARENT_PROGRAM = """
import os, pathlib, sys, threading
from sigmatune.execution import processes
directory = pathlib.Path.cwd()
argv = ["sh", "-c", sys.argv[1]]
with processes.Process(argv, directory, directory / "log", os.environ) as process:
    process.start()
    process.wait(threading.Event())
"""


def run_script(directory, script, site=None, ranks=1, threads=1, stop=None, **wait_options):
    """Run the shell `script` in `directory`/run as a task on `site`; return the process."""
    (directory / "run").mkdir(parents=True)
    context = TaskContext(
        site or Site(), 0, stop or threading.Event(), ranks=ranks, threads=threads
    )
    with context.create_process(
        ["sh", "-c", script], directory / "run", directory / "log"
    ) as process:
        process.start()
        process.wait(context.stop, **wait_options)
    return process


def kill_parent_when_ready(directory, script):
    """Run `script` under another Python process, and kill that once the file "ready" exists."""
    with subprocess.Popen([sys.executable, "-c", PARENT_PROGRAM, script], cwd=directory) as parent:
        wait_until((directory / "ready").exists)
        os.kill(parent.pid, signal.SIGKILL)


def create_wrapper_site(directory, script, **settings):
    """Return a site whose launcher is the bash `script`, which is written to `directory`."""
    (directory / "wrapper").write_text(script)
    return Site(launcher=["bash", str(directory / "wrapper")], cores_per_node=8, **settings)


def test_launch_survives_wrapper_that_splits_arguments_and_clears_environment(tmp_path):
    site = create_wrapper_site(tmp_path, "env -i $*", environment={"TEXT": "a  b"})
    directory = tmp_path / "a 'member'"
    process = run_script(directory, 'echo "$TEXT $OMP_NUM_THREADS"', site, ranks=2, threads=3)
    assert process.has_launched
    assert (directory / "log").read_text() == "a  b 3\n"
    assert sorted(path.name for path in directory.iterdir()) == ["log", "run"]


def test_has_launched_is_false_if_launcher_starts_nothing(tmp_path):
    site = create_wrapper_site(tmp_path, "exit 0")
    assert not run_script(tmp_path, "true", site, ranks=2).has_launched


def test_stop_signal_passes_wrapper_that_does_not_forward_it(tmp_path):
    site, stop = create_wrapper_site(tmp_path, '"$@"; exit $?'), threading.Event()
    model = "import signal as s; s.pthread_sigmask(0, [10]); print(flush=True); s.sigwait([10])"
    script = f"exec {sys.executable} -c '{model}; print(\"restart written\")'"

    def stop_when_ready():
        wait_until(lambda: (tmp_path / "log").exists() and (tmp_path / "log").read_text())
        stop.set()

    threading.Thread(target=stop_when_ready).start()
    run_script(tmp_path, script, site, ranks=2, stop=stop, stop_signal=signal.SIGUSR1)
    assert "restart written" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("command", "expected"), [("echo step", "exited"), ("touch out", "exited"), (":", "inactive")]
)
def test_inactivity_timeout_counts_log_and_files_as_activity(tmp_path, command, expected):
    script = f"for step in $(seq 20); do {command}; sleep 0.1; done"
    assert run_script(tmp_path, script, inactivity_timeout_seconds=1).termination == expected


def test_wait_returns_as_soon_as_the_command_exits(tmp_path):
    """Popen.wait(timeout) would poll after 64 ms and after 100 ms."""
    delays = []
    for index in range(10):
        run_script(tmp_path / str(index), "sleep 0.065; date +%s.%N")
        delays.append(time.time() - float((tmp_path / str(index) / "log").read_text()))
    assert min(delays) < 0.015


@pytest.mark.parametrize(("script", "expected"), [("exit 3", 3), ("kill -9 $$", -9), (":", 0)])
def test_wait_returns_exit_status_or_negated_signal(tmp_path, script, expected):
    with processes.Process(["sh", "-c", script], tmp_path, tmp_path / "log", {}) as process:
        process.start()
        assert process.wait(threading.Event()) == expected


def test_netcdf_file_opens_when_flock_is_refused(tmp_path):
    netCDF4.Dataset(tmp_path / "history.nc", "w").close()
    program = "import sigmatune, netCDF4; netCDF4.Dataset('history.nc')"
    environment = {name: value for name, value in os.environ.items() if "HDF5" not in name}
    with (tmp_path / "history.nc").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("process_count", [1, 150])
def test_exit_kills_descendant_outside_process_group(tmp_path, process_count):
    """A few new process ids are probed one by one, and for more the host is listed."""
    script = f"sleep 0.2; for index in $(seq {process_count}); do /bin/true; done"
    run_script(tmp_path, DETACHING_MODEL + script)
    wait_until(lambda: not find_processes(tmp_path))


def test_descendants_die_after_parent_is_killed(tmp_path):
    kill_parent_when_ready(tmp_path, DETACHING_MODEL + "sleep 600")
    wait_until(lambda: not find_processes(tmp_path), 3 * processes.KILL_DELAY_SECONDS)


def test_command_without_environment_receives_sigterm_after_parent_is_killed(tmp_path):
    model = "trap 'touch terminated' TERM; touch ready; sleep 600"
    kill_parent_when_ready(tmp_path, f'exec env -i /bin/sh -c "{model}"')
    wait_until(lambda: (tmp_path / "terminated").exists() and not find_processes(tmp_path))


def test_killed_watchdog_is_replaced(tmp_path):
    def find_helpers():
        prefix = WATCHDOG.create_token()[:32]
        listed = psutil.process_iter(["cmdline"])
        return [process for process in listed if prefix in (process.info["cmdline"] or [])]

    run_script(tmp_path / "first", "true")
    (helper,) = find_helpers()
    for process in [*wait_until(helper.children), helper]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: run_script(tmp_path / uuid.uuid4().hex, "true") and find_helpers())
    assert helper not in find_helpers()


def test_task_pool_is_imported_without_the_libraries_of_pilots():
    script = """
import sys
from sigmatune.execution.parsl_imports import minimize_parsl_imports
with minimize_parsl_imports():
    import sigmatune.execution.pool
print(sys.get_lazy_imports(), *{"parsl", "zmq", "requests"} & sys.modules.keys())"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["normal", "parsl"]
