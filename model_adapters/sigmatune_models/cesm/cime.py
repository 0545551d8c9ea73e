"""Running a case's CIME scripts, and interpreting their output."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

lazy import psutil

lazy from sigmatune.model import InputError

SCRIPT_TIMEOUT_SECONDS = 900
"""For every script except the one that runs the model. They normally take seconds."""
_TERMINATION_TIMEOUT_SECONDS = 5
_MAX_ERROR_LINES, _MAX_ERROR_LENGTH = 3, 500
_RUN_ENTRY_PATTERN = re.compile(
    r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d: case\.run (\w+).*\n((?:(?! ?-{10}).*\n)*)", re.MULTILINE
)


@dataclass(frozen=True)
class Case:
    """A case directory, and the environment in which its scripts run."""

    path: Path
    environment: Mapping[str, str]

    def run_script(
        self, script: str | Path, *arguments: str, timeout_seconds: float = SCRIPT_TIMEOUT_SECONDS
    ) -> str:
        """Run `script` in the case and return its output, or raise InputError if it fails.

        After `timeout_seconds` it is killed with its descendants.
        """
        process = self._start_script(script, *arguments)
        try:
            output = process.communicate(timeout=timeout_seconds)[0]
        except subprocess.TimeoutExpired:
            signal_descendants(process.pid, signal.SIGKILL)
            process.kill()
            raise InputError(
                f"{self.path / script} timed out after {timeout_seconds:g} s."
            ) from None
        if process.returncode:
            raise InputError(f"{self.path / script} failed: {summarize_errors(output)}")
        return output

    def query_xml(self, *names: str) -> dict[str, str]:
        """Return the XML variables `names`, or all variables if there are no `names`."""
        # --value is not used: it joins the values with commas, which they may also contain.
        output = self.run_script("xmlquery", ",".join(names) or "--listall")
        return dict(re.findall(r"^[ \t]+(\w+): *(.*?) *$", output, re.MULTILINE))

    def change_xml(self, values: Mapping[str, object]) -> None:
        """Set the XML variables in `values`, none of which may contain a comma."""
        self.run_script("xmlchange", ",".join(f"{name}={value}" for name, value in values.items()))

    def run_model(self) -> str | None:
        """Run the model on the namelists in RUNDIR, and return the cause if it fails.

        This calls the job script directly. case.submit would regenerate the namelists, download
        missing input data and, in CIME 5.6, refuse --no-batch on a machine with a batch system.
        """
        status_file = self.path / "CaseStatus"
        previous_size = status_file.stat().st_size
        output = self._start_script(".case.run", "--skip-preview-namelist").communicate()[0]
        print(output, flush=True)
        new_entries = status_file.read_bytes()[previous_size:].decode(errors="replace")
        return find_run_failure(new_entries, output)

    def _start_script(self, script: str | Path, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.path / script, *arguments],
            cwd=self.path,
            env=_remove_own_python(self.environment),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )


def find_run_failure(case_status: str, output: str) -> str | None:
    """Return why the last case.run in the text `case_status` failed, or None if it succeeded.

    `output` is the script's, and explains a run that left no entry.
    """
    if not (entries := _RUN_ENTRY_PATTERN.findall(case_status)):
        return f"the model was not started: {summarize_errors(output)}"
    state, details = entries[-1]
    return None if state == "success" else " ".join(details.split()) or "the model was interrupted"


def summarize_errors(output: str) -> str:
    """Return the last error lines of a script's `output`."""
    if "No module named 'imp'" in output:
        return "this CIME needs Python 3.11 or older. Put one on PATH in the site's `setup`."
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()] or lines[-1:]
    return " ".join(errors[-_MAX_ERROR_LINES:])[-_MAX_ERROR_LENGTH:] or "it printed nothing."


def signal_descendants(pid: int, signal_number: int) -> None:
    """Send `signal_number` to all descendants of `pid`, and wait briefly for them to exit."""
    with suppress(psutil.Error):
        descendants = psutil.Process(pid).children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        psutil.wait_procs(descendants, timeout=_TERMINATION_TIMEOUT_SECONDS)


def _remove_own_python(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with sigmatune's Python off PATH, if there is another one.

    The scripts take their interpreter from PATH, and sigmatune's may be too new for them.
    """
    own_directory = Path(sys.prefix, "bin")
    directories = environment["PATH"].split(os.pathsep)
    search_path = os.pathsep.join(entry for entry in directories if Path(entry) != own_directory)
    if sys.prefix != "/usr" and shutil.which("python3", path=search_path):
        return {**environment, "PATH": search_path}
    return dict(environment)
