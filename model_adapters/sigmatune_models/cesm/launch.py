"""The script through which CIME starts the model, and the replay of a recorded start.

CIME takes longer to load a case than a short run takes. What it finally does is to set modules
and resource limits and run a command, so the first run of a clone records those for later ones.
"""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

LAUNCH_SCRIPT = "launch"
RECORD_VARIABLE = "SIGMATUNE_LAUNCH_RECORD"
"""Names the file to which the script writes its limits, arguments and environment."""
_SCRIPT_TEMPLATE = f"""\
if [ -n "${RECORD_VARIABLE}" ]; then
    {{{{
        for flag in c d s v; do printf 'ulimit -S -%s %s; ' $flag "$(ulimit -S -$flag)"; done
        printf '\\0%s' "$#" "$@" ''
        env -0
    }}}} >"${RECORD_VARIABLE}"
fi
exec {{launcher}} "$@"
"""
_RAW_RECORD, _RECORD = "launch.raw", "launch.json"


def write_launch_script(run_directory: Path, launcher: Sequence[str]) -> None:
    """Write the script that runs its arguments under the site's `launcher`."""
    script = _SCRIPT_TEMPLATE.format(launcher=shlex.join(launcher))
    (run_directory / LAUNCH_SCRIPT).write_text(script)


def get_recording_environment(slot: Path) -> dict[str, str]:
    """Return this process's environment, with the variable that records a launch in `slot`."""
    return {**os.environ, RECORD_VARIABLE: str(slot / _RAW_RECORD)}


def save_launch(slot: Path) -> None:
    """Store the launch recorded in `slot`, if any, with only the variables that CIME changed.

    The others, such as the job's and the pilot's, are taken anew for each replay.
    """
    if not (raw_record := slot / _RAW_RECORD).exists():
        return
    limits, count, *fields = os.fsdecode(raw_record.read_bytes()).split("\0")
    raw_record.unlink()
    argv, entries = fields[: int(count)], fields[int(count) :]
    environment = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    del environment[RECORD_VARIABLE]
    changed = dict(environment.items() - os.environ.items())
    removed = sorted(os.environ.keys() - environment.keys())
    record = {"limits": limits, "argv": argv, "changed": changed, "removed": removed}
    (slot / _RECORD).write_text(json.dumps(record))


def has_saved_launch(slot: Path) -> bool:
    return (slot / _RECORD).exists()


def replay_launch(slot: Path, run_directory: Path) -> str | None:
    """Start the model in `run_directory` as CIME did in `slot`. Return the cause of a failure."""
    record = json.loads((slot / _RECORD).read_text())
    environment = {
        name: value for name, value in os.environ.items() if name not in record["removed"]
    }
    (run_directory / "timing/checkpoints").mkdir(parents=True, exist_ok=True)
    argv = ["/bin/sh", "-c", f"{record['limits']} . ./{LAUNCH_SCRIPT}", "sh", *record["argv"]]
    # Its output goes to this process's, which is the member's log.
    status = subprocess.call(argv, cwd=run_directory, env=environment | record["changed"])
    return f"the model exited with status {status}" if status else None
