"""A private Slurm with real daemons, a mock PBS and an installed OpenPBS, behind one interface."""

import getpass
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

SUPPORT_DIRECTORY = Path(__file__).parent
DAEMON_PATH = os.environ["PATH"] + ":/usr/sbin"
UNRELATED_JOB_SCRIPT = (
    "#PBS -N other\n#PBS -o /dev/null\n#PBS -j oe\n"
    "#PBS -l select=1:mpiprocs=1\n#PBS -l walltime=0:10:00\nsleep 600"
)


def has_slurm():
    """Return whether Slurm's daemons and commands are installed."""
    names = ("slurmctld", "slurmd", "munged", "sbatch")
    return all(shutil.which(name, path=DAEMON_PATH) for name in names)


def select_clusters(*names):
    """Return a mark that runs a test on the clusters `names`, or on those in $TEST_CLUSTERS."""
    names = os.environ.get("TEST_CLUSTERS", "").split() or names
    return pytest.mark.parametrize("cluster", names, indirect=True)


class Cluster:
    """A context manager for a scheduler, whose commands run with `environment`."""

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="cluster", dir="/tmp"))
        self.directory.chmod(0o755)
        (self.directory / "bin").mkdir()
        self.environment = {"PATH": f"{self.directory / 'bin'}:{os.environ['PATH']}"}
        self._fault_lock = threading.Lock()

    def remove_directory(self):
        """Delete the cluster's state and commands."""
        shutil.rmtree(self.directory, ignore_errors=True)

    def run_command(self, *argv, check=True, input=None):
        """Run the command `argv` and return its standard output."""
        options = {"capture_output": True, "text": True, "check": check, "input": input}
        return subprocess.run(argv, env=os.environ | self.environment, cwd="/", **options).stdout

    def write_site(self, directory, extra_settings=""):
        """Write a site file with `extra_settings` to `directory`, and return its path."""
        file = directory / "site.toml"
        file.write_text(
            f'extends = "{self.name}"\npoll = "0.5 s"\n{self.settings}\n{extra_settings}\n'
        )
        return file

    def write_command(self, name, script):
        """Atomically put the shell `script` first on the cluster's PATH as `name`."""
        partial = self.directory / "bin" / f"{name}.part"
        partial.write_text(f"#!/bin/sh\n{script}\n")
        partial.chmod(0o755)
        partial.replace(self.directory / "bin" / name)

    def list_held_jobs(self):
        """Return the ids of the jobs that PBS holds."""
        return []

    @contextmanager
    def wrap_command(self, name, script):
        """Replace the command `name` by the shell `script`, in which $original is the command."""
        original = shutil.which(name, path=f"{self.directory}/commands:{os.environ['PATH']}")
        self.write_command(name, f"original={original}\n{script}")
        try:
            yield
        finally:
            self.write_command(name, f'exec {original} "$@"')

    @contextmanager
    def stop_server_temporarily(self):
        """Make the scheduler unreachable within the context."""
        with self._fault_lock:
            self.stop_server()
            try:
                yield
            finally:
                self.start_server()

    @contextmanager
    def drain_queue(self):
        """Make the default queue reject new jobs within the context."""
        with self._fault_lock:
            self.set_queue_enabled(False)
            try:
                yield
            finally:
                self.set_queue_enabled(True)

    @contextmanager
    def reject_submissions(self):
        """Make every submission fail with a site-specific message within the context."""
        script = "echo 'error: submissions are paused for maintenance' >&2; exit 1"
        with self._fault_lock, self.wrap_command(self.submit_command, script):
            yield

    @contextmanager
    def freeze_listing(self, is_empty=False):
        """Serve a cached job listing within the context: the current one, or an empty one."""
        script = (
            f'case " $* " in *" -f "*) exec $original "$@";; esac\n'
            f'cache="{self.directory}/listing-{time.time_ns()}"\n'
            '[ -e "$cache" ] || { $original "$@" >"$cache.$$" && mv "$cache.$$" "$cache"; }\n'
        )
        script += "exit 0" if is_empty else 'cat "$cache"'
        with self._fault_lock, self.wrap_command(self.list_command, script):
            yield


class Slurm(Cluster):
    name, submit_command, list_command = "slurm", "sbatch", "squeue"
    settings = 'address = "127.0.0.1"'

    def __init__(self, extra_conf="", node_cores=(48, 48, 48, 48), threads_per_core=1):
        super().__init__()
        self._start_variables = {
            "PORT": str(find_free_ports(len(node_cores) + 1)),
            "EXTRA_CONF": extra_conf,
            "NODE_CORES": " ".join(map(str, node_cores)),
            "THREADS_PER_CORE": str(threads_per_core),
        }

    def __enter__(self):
        variables = [f"{name}={value}" for name, value in self._start_variables.items()]
        self.run_command(
            "env", *variables, SUPPORT_DIRECTORY / "private-slurm.sh", "start", self.directory
        )
        words = shlex.split((self.directory / "env.sh").read_text(), comments=True)
        self.environment |= dict(word.split("=", 1) for word in words if "=" in word)
        return self

    def __exit__(self, *_):
        self.run_command(SUPPORT_DIRECTORY / "private-slurm.sh", "stop", self.directory)
        self.remove_directory()

    def list_jobs(self):
        """Return the name of each live job by id, bypassing any wrapper of `squeue`."""
        listing = self.run_command(shutil.which("squeue"), "--all", "--noheader", "--format=%i %j")
        return dict(line.split() for line in listing.splitlines())

    def cancel_job(self, job_id):
        """Cancel the job `job_id`, and return True."""
        self.run_command("scancel", job_id, check=False)
        return True

    def fail_node(self, job_id):
        """Take the node of `job_id` down for a second; return whether the job had one."""
        if node := self.run_command(shutil.which("squeue"), "-h", "-j", job_id, "-o", "%N").strip():
            with self._fault_lock:
                self.run_command("scontrol", "update", f"node={node}", "state=down", "reason=test")
                time.sleep(1)
                self.run_command("scontrol", "update", f"node={node}", "state=resume", check=False)
        return bool(node)

    def expire_job(self, job_id):
        """Make `job_id` exceed its wall time; return whether it was running."""
        if is_running := self.run_command(
            shutil.which("squeue"), "-h", "-j", job_id, "-t", "running"
        ):
            # Slurm checks time limits twice a minute, so the job is suspended until then.
            self.run_command("scancel", "--full", "--signal=STOP", job_id)
            self.run_command("scontrol", "update", f"job={job_id}", "EndTime=now+1")
        return bool(is_running)

    def submit_unrelated_job(self):
        """Submit a job that belongs to no campaign, and return its id."""
        return self.run_command(
            "sbatch", "--parsable", "-o", "/dev/null", "--wrap", "sleep 600"
        ).strip()

    def set_queue_enabled(self, is_enabled):
        """Set the default partition up if `is_enabled`, and drain it otherwise."""
        self.run_command(
            "scontrol", "update", "partition=main", f"state={'up' if is_enabled else 'drain'}"
        )

    def stop_server(self):
        """Terminate the controller."""
        self.run_command("sinfo")  # waits until it has started
        pid = int((self.directory / "run/slurmctld.pid").read_text())
        os.kill(pid, signal.SIGTERM)
        while is_process_running(pid):
            time.sleep(0.1)

    def start_server(self):
        """Start the controller from its saved state."""
        self.run_command(
            shutil.which("slurmctld", path=DAEMON_PATH), "-f", self.directory / "slurm.conf"
        )


class PBS(Cluster):
    """The mock in `pbs.py`."""

    name, submit_command, list_command = "pbs", "qsub", "qstat"
    settings = (
        'address = "127.0.0.1"\ncores_per_node = 8\nmax_nodes = 1\n'
        'environment = { OMPI_ALLOW_RUN_AS_ROOT = "1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1", '
        'OMPI_MCA_oob_tcp_if_include = "lo", '
        'OMPI_MCA_pml = "ob1", OMPI_MCA_btl = "self,vader", OMPI_MCA_mpi_yield_when_idle = "1" }'
    )

    def __enter__(self):
        (self.directory / "commands").mkdir()
        python = [sys.executable, "-I", "-S", str(SUPPORT_DIRECTORY / "pbs.py")]
        for command in ("qsub", "qstat", "qalter", "qdel"):
            self.write_command(command, f'exec {shlex.join([*python, command])} "$@"')
            shutil.copy(self.directory / "bin" / command, self.directory / "commands")
        self.environment["MOCK_PBS_HOME"] = str(self.directory)
        return self

    def __exit__(self, *_):
        while jobs := self.list_jobs():
            for job_id in jobs:
                self.cancel_job(job_id)
            time.sleep(0.2)
        self.remove_directory()

    def list_jobs(self):
        """Return the name of each live job by id."""
        directories = [
            file.parent for file in self.directory.glob("*/state") if file.read_text() != "F"
        ]
        return {
            directory.name: re.search(r"-N (\S+)", (directory / "script").read_text())[1]
            for directory in directories
        }

    def list_held_jobs(self):
        """Return the ids of the jobs in state H."""
        return [
            file.parent.name for file in self.directory.glob("*/state") if file.read_text() == "H"
        ]

    def delay_jobs(self, text):
        """Keep new jobs whose script contains `text` queued, until the returned file is deleted."""
        (file := self.directory / f"rule-{time.time_ns()}").write_text(text)
        return file.rename(file.with_suffix(".delay"))

    def cancel_job(self, job_id):
        """Delete the job `job_id`, and return True."""
        (self.directory / job_id / "deleted").touch()
        return True

    def expire_job(self, job_id):
        """Send `job_id` SIGTERM and then SIGKILL, as at its wall time; return whether it ran."""
        return bool(self.get_leader_pid(job_id)) and self.cancel_job(job_id)

    def fail_node(self, job_id):
        """Kill every process of `job_id`; return whether it was running."""
        if leader_pid := self.get_leader_pid(job_id):
            leader = psutil.Process(leader_pid)
            for process in [leader, *leader.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        return bool(leader_pid)

    def get_leader_pid(self, job_id):
        """Return the first process of `job_id`, or None if it has not started."""
        file = self.directory / job_id / "pid"
        return int(file.read_text()) if file.exists() else None

    def submit_unrelated_job(self):
        """Submit a job that belongs to no campaign, and return its id."""
        return self.run_command("qsub", input=UNRELATED_JOB_SCRIPT).partition(".")[0]

    def set_queue_enabled(self, is_enabled):
        """Make the queue accept jobs if `is_enabled`, and reject them otherwise."""
        if is_enabled:
            (self.directory / "disabled").unlink()
        else:
            (self.directory / "disabled").touch()

    def stop_server(self):
        """Make every command fail to connect."""
        (self.directory / "down").touch()

    def start_server(self):
        """Undo `stop_server`, and lose the dependencies that a real server has not saved."""
        for marker in self.directory.glob("*/unsaved"):
            marker.rename(marker.with_name("stranded"))
        (self.directory / "down").unlink()


class OpenPBS(PBS):
    """A one-node OpenPBS on this host that is reserved for the tests, which stop and start it."""

    def __enter__(self):
        return self

    def list_jobs(self):
        """Return the name of each live job by id, bypassing any wrapper of `qstat`."""
        listing = self.run_command(shutil.which("qstat"), "-w", "-u", getpass.getuser())
        return dict(re.findall(r"^(\d+)\S* +\S+ +\S+ +(\S+)", listing, re.MULTILINE))

    def list_held_jobs(self):
        """Return the ids of the jobs in state H, or none if the server is stopped."""
        listing = self.run_command("qselect", "-s", "H", check=False)
        return re.findall(r"^\d+", listing, re.MULTILINE)

    def cancel_job(self, job_id):
        """Delete the job `job_id`, and return True."""
        self.run_command("qdel", job_id, check=False)
        return True

    def get_leader_pid(self, job_id):
        """Return the session leader of `job_id`, or None if it has not started."""
        match = re.search(r"session_id = (\d+)", self.run_command("qstat", "-f", job_id))
        return match and int(match[1])

    def set_queue_enabled(self, is_enabled):
        """Make the queue accept jobs if `is_enabled`, and reject them otherwise."""
        self.run_command("qmgr", "-c", f"set queue workq enabled={is_enabled}")

    def stop_server(self):
        """Shut the server down and leave its jobs running."""
        home = re.search(r"PBS_HOME=(.*)", Path(os.environ["PBS_CONF_FILE"]).read_text())[1]
        pid = int(Path(home, "server_priv/server.lock").read_text().split()[0])
        self.run_command("qterm", "-t", "quick")
        while is_process_running(pid):
            time.sleep(0.1)

    def start_server(self):
        """Start the server from its saved state."""
        subprocess.run(["pbs_server"], stdout=subprocess.DEVNULL, check=True)


def is_process_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def find_free_ports(count):
    """Return the first of `count` free ports below the ephemeral range, chosen by process id."""
    for first_port in range(17000 + os.getpid() % 1000 * 10, 32000, 10):
        try:
            for port in range(first_port, first_port + count):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        return first_port
    raise OSError(f"no {count} consecutive free ports")
