"""The process that runs one segment, in the run directory that the adapter has prepared.

Cloning costs more than a short run, so a clone whose run succeeded is reused. Its RUNDIR is a
symlink to the directory of the member that holds it, and so never contains another run's files.
This module must not import numpy or pydantic, which would cost as much as the case's scripts.
"""

import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
lazy from tempfile import mkdtemp

from sigmatune_models.cesm.cime import Case, signal_descendants
from sigmatune_models.cesm.launch import (
    LAUNCH_SCRIPT,
    get_recording_environment,
    has_saved_launch,
    replay_launch,
    save_launch,
)
from sigmatune_models.cesm.namelists import (
    Assignments,
    NamelistTemplate,
    disable_analytic_start,
    verify_namelists,
    write_user_namelists,
)
lazy from sigmatune.model import InputError, read_tail

REQUEST_FILE, FAILURE_FILE = "request.json", "failure.txt"
CASE_NAME = "member"
"""The name of every clone, so that any clone can continue the run of another."""
RUN_DIRECTORY_PLACEHOLDER = "$RUNDIR"
CLONE_XML = frozendict(RESUBMIT=0, DOUT_S="FALSE", CHECK_TIMING="FALSE", SAVE_TIMING="FALSE")
_IDLE_MARKER = "idle"
_LOG_TAIL_BYTES = 100_000
"""Enough to reach back past the backtraces and MPI messages that follow the model's error."""
_MODEL_ERROR_PATTERN = re.compile(r"\b(?:ERROR|ENDRUN)\b.{,200}")
_COPIED_DIRECTORIES = ("Buildconf", "CaseDocs", "LockedFiles", "SourceMods", "Tools")


@dataclass(frozen=True)
class Request:
    """What the adapter asks of this process. It is stored in REQUEST_FILE."""

    base_case: str
    cime_root: str
    pool_directory: str
    """Holds the clones, one in each slot directory."""
    uses_case_launcher: bool
    xml: dict[str, str]
    tuned_xml: dict[str, str]
    settings: Assignments
    """The history and start settings."""
    tuned: Assignments
    driver_settings: dict[str, str]
    """What `xml` must lead to in the driver's input file."""
    template_key: str | None
    """Equal for runs whose input files differ only in `tuned`, or None to always use CIME."""


def run_segment(request: Request, run_directory: Path) -> str | None:
    """Run `request` in `run_directory` on an idle or new clone. Return the cause of a failure."""
    pool = Path(request.pool_directory)
    pool.mkdir(parents=True, exist_ok=True)
    slot = _claim_idle_slot(pool) or Path(mkdtemp(prefix="", dir=pool))
    (slot / "run").unlink(missing_ok=True)
    (slot / "run").symlink_to(run_directory)
    template = None
    if request.template_key:
        template = NamelistTemplate(slot / request.template_key, pool / "patchable")
    if template and has_saved_launch(slot) and template.restore(run_directory, request.tuned):
        _finalize_namelists(request, slot)
        failure = replay_launch(slot, run_directory)
    else:
        failure = _run_case(request, slot, template)
    if not failure:
        (slot / _IDLE_MARKER).mkdir()
    return failure


def _run_case(request: Request, slot: Path, template: NamelistTemplate | None) -> str | None:
    """Run `request` through the scripts of the clone in `slot`, and update its `template`."""
    run_directory = slot / "run"
    case = Case(slot / CASE_NAME, get_recording_environment(slot))
    if not case.path.exists():
        _create_clone(request, slot)
    write_user_namelists(slot / "base", case.path, _merge_assignments(request, run_directory))
    case.change_xml(request.xml | request.tuned_xml)
    _verify_xml(case, request.tuned_xml)
    staged = _get_modification_times(run_directory)
    case.run_script("preview_namelists")
    if template:
        generated = dict(_get_modification_times(run_directory).items() - staged.items())
        template.update(run_directory, list(generated), request.tuned)
    _finalize_namelists(request, slot)
    if failure := case.run_model():
        logs = sorted([*run_directory.glob("cesm.log.*"), *run_directory.glob("e3sm.log.*")])
        log_tail = read_tail(logs[-1], _LOG_TAIL_BYTES) if logs else ""
        print(log_tail)
        if error := _MODEL_ERROR_PATTERN.search(log_tail):
            failure = f"{error[0].rstrip('. ')}. {failure}"
    save_launch(slot)
    return failure


def _claim_idle_slot(pool: Path) -> Path | None:
    """Claim a slot by removing its marker, which only one process can do."""
    for marker in pool.glob(f"*/{_IDLE_MARKER}"):
        with suppress(FileNotFoundError):
            marker.rmdir()
            return marker.parent
    return None


def _create_clone(request: Request, slot: Path) -> None:
    """Clone a copy of the base case into `slot`, since create_clone writes to its source."""

    def list_ignored(directory: str, names: list[str]) -> list[str]:
        subdirectories = (name for name in names if Path(directory, name).is_dir())
        is_top = directory == request.base_case
        return [name for name in subdirectories if is_top and name not in _COPIED_DIRECTORIES]

    source = shutil.copytree(request.base_case, slot / "base", symlinks=True, ignore=list_ignored)
    arguments = ["--case", slot / CASE_NAME, "--clone", source, "--cime-output-root", slot]
    script = Path(request.cime_root, "scripts/create_clone")
    Case(slot, os.environ).run_script(script, *map(str, arguments), "--keepexe")
    case = Case(slot / CASE_NAME, os.environ)
    launcher = {} if request.uses_case_launcher else {"MPI_RUN_COMMAND": f"/bin/sh {LAUNCH_SCRIPT}"}
    case.change_xml({**CLONE_XML, **launcher, "RUNDIR": slot / "run"})
    case.run_script("case.setup")


def _merge_assignments(request: Request, run_directory: Path) -> Assignments:
    """Return the settings and tuned values of `request`, with `run_directory` substituted."""
    assignments: dict[str, dict[str, str]] = {}
    for component, literals in (*request.settings.items(), *request.tuned.items()):
        for variable, literal in literals.items():
            expanded = literal.replace(RUN_DIRECTORY_PLACEHOLDER, str(run_directory))
            assignments.setdefault(component, {})[variable] = expanded
    return assignments


def _finalize_namelists(request: Request, slot: Path) -> None:
    """Make the model read an initial file if it has one, and verify all its input files."""
    run_directory = slot / "run"
    if any("ncdata" in literals for literals in request.settings.values()):
        disable_analytic_start(run_directory / "atm_in")
    verify_namelists(run_directory, _merge_assignments(request, run_directory))
    verify_namelists(run_directory, {"cpl": request.driver_settings})


def _verify_xml(case: Case, expected: Mapping[str, str]) -> None:
    """Raise InputError unless `case` has the `expected` numbers: xmlchange truncates integers."""
    for name, actual in case.query_xml(*expected).items() if expected else ():
        if float(actual) != float(expected[name]):
            raise InputError(f"the case stored {name} = {actual} instead of {expected[name]}.")


def _get_modification_times(directory: Path) -> dict[Path, int]:
    return {path: path.lstat().st_mtime_ns for path in directory.iterdir()}


def _forward_signal(signal_number: int, _frame: object) -> None:
    """Pass the signal to the launcher, whose ranks would otherwise keep running, and exit."""
    signal.signal(signal_number, signal.SIG_IGN)
    signal_descendants(os.getpid(), signal_number)
    sys.exit(128 + signal_number)


def main() -> None:
    """Run the request in the working directory, and record a failure in FAILURE_FILE."""
    signal.signal(signal.SIGTERM, _forward_signal)
    try:
        failure = run_segment(Request(**json.loads(Path(REQUEST_FILE).read_text())), Path.cwd())
    except InputError as error:
        failure = str(error)
    if failure:
        Path(FAILURE_FILE).write_text(failure)
        sys.exit(failure)


if __name__ == "__main__":
    main()
