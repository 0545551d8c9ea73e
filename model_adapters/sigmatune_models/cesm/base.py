"""The base case that the user has built: its validation, and what members need to know of it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sigmatune.model import InputError
from sigmatune_models.cesm.cime import Case
from sigmatune_models.cesm.components import COMPONENTS, Component
from sigmatune_models.cesm.dates import DAY, YEAR
from sigmatune_models.cesm.restarts import RestartSet
from sigmatune_models.cesm.settings import ENCODING, find_literals, find_setting

START_VARIABLES = (
    *("RUN_TYPE", "RUN_STARTDATE", "START_TOD", "DRV_RESTART_POINTER"),
    *("RUN_REFCASE", "RUN_REFDATE", "RUN_REFTOD", "GET_REFCASE"),
)
_BASE_PERIOD_SECONDS = frozendict(hour=3600, day=DAY, year=YEAR, decade=10 * YEAR)


@dataclass(frozen=True)
class BaseCase:
    """Every field is JSON, since it reaches the members as the adapter's `installation`."""

    path: str
    name: str
    cime_root: str
    executable: str
    component_names: list[str]
    """Its prognostic components. The first is the default for parameters and observations."""
    rank_count: int
    thread_count: int
    calendar: str
    coupling_intervals: dict[str, int]
    """In seconds, for each realm that is not a stub."""
    is_nuopc: bool
    start_xml: dict[str, str]
    """Those of START_VARIABLES that this version of CIME has."""
    reference_directory: str
    """Where the restarts of a branch or hybrid case are."""
    pertlim: float
    has_run_hooks: bool
    """Whether it has a PRERUN_SCRIPT or POSTRUN_SCRIPT, which only CIME can run."""
    extra_streams: dict[str, list[int]]
    """The numbers of the fincl lists, other than 1, that the case gives each component."""
    parameter_file: str | None
    """The land model's `paramfile`."""
    speed: float | None
    """Model time over wall-clock time, if the case has been run."""
    digest: str
    """A hash of all that a clone copies."""

    @classmethod
    def from_case(cls, case: Case) -> Self:
        """Query and validate `case`. Raises InputError if it cannot be calibrated."""
        path = case.path
        if not all((path / script).exists() for script in (".case.run", "xmlquery")):
            raise InputError(f"{path} is not a case that is set up: it has no .case.run.")
        xml = case.query_xml()
        components = _find_components(path, xml)
        executable = _find_executable(path, xml)
        _validate_user_namelists(path)
        layout = dict(
            re.findall(r"(total tasks|thread count): (\d+)", case.run_script("preview_run"))
        )
        # ESMF makes its threads from MPI tasks, which are already in the total.
        has_own_threads = xml.get("ESMF_AWARE_THREADING") != "TRUE"
        base_period = _BASE_PERIOD_SECONDS[xml["NCPL_BASE_PERIOD"]]
        pertlim = _read_setting(path, components[0].name, "pertlim") or "0"
        land = next((each.name for each in components if each.realm == "LND"), None)
        return cls(
            path=str(path),
            name=xml["CASE"],
            cime_root=xml["CIMEROOT"],
            executable=str(executable),
            component_names=[component.name for component in components],
            rank_count=int(layout["total tasks"]),
            thread_count=int(layout["thread count"]) if has_own_threads else 1,
            calendar=xml["CALENDAR"],
            coupling_intervals={
                realm: base_period // int(xml[f"{realm}_NCPL"])
                for realm in xml["COMP_CLASSES"].split(",")
                if f"{realm}_NCPL" in xml and xml[f"COMP_{realm}"] != f"s{realm.lower()}"
            },
            is_nuopc=xml["COMP_INTERFACE"] == "nuopc",
            start_xml={name: xml[name] for name in START_VARIABLES if name in xml},
            reference_directory=str(_find_reference_directory(path, xml)),
            pertlim=float(pertlim.lower().replace("d", "e")),
            has_run_hooks=bool(xml.get("PRERUN_SCRIPT") or xml.get("POSTRUN_SCRIPT")),
            extra_streams={each.name: _find_extra_streams(path, each) for each in components},
            parameter_file=land and _expand_xml(_read_setting(path, land, "paramfile"), xml),
            speed=_read_speed(path),
            digest=_compute_digest(path),
        )

    @property
    def components(self) -> list[Component]:
        return [COMPONENTS[name] for name in self.component_names]

    @property
    def atmosphere(self) -> Component | None:
        return self.get_component("ATM")

    @property
    def longest_coupling_interval(self) -> int:
        return max(self.coupling_intervals.values())

    @property
    def start_timestamp(self) -> str:
        """When the case's own run begins. A branch keeps the date of its reference case."""
        if self.start_xml["RUN_TYPE"] == "branch":
            return self._reference_timestamp
        return f"{self.start_xml['RUN_STARTDATE']}-{int(self.start_xml['START_TOD']):05}"

    @property
    def reference_restart(self) -> RestartSet | None:
        """The restarts that a branch or hybrid case starts from."""
        if self.start_xml["RUN_TYPE"] == "startup":
            return None
        directory = Path(self.reference_directory)
        return RestartSet(directory, self.start_xml["RUN_REFCASE"], self._reference_timestamp)

    def get_component(self, realm: str) -> Component | None:
        """Return the prognostic component of `realm`, if the case has one."""
        return next((component for component in self.components if component.realm == realm), None)

    @property
    def _reference_timestamp(self) -> str:
        return f"{self.start_xml['RUN_REFDATE']}-{int(self.start_xml['RUN_REFTOD']):05}"


def _find_components(path: Path, xml: Mapping[str, str]) -> list[Component]:
    if xml["COMP_ATM"] in ("scream", "eamxx"):
        raise InputError(
            f"{path} uses EAMxx (COMP_ATM={xml['COMP_ATM']}), which is not supported: it is "
            "configured with atmchange and YAML files instead of a user_nl file."
        )
    if max(map(int, re.findall(r"\d+", xml["NINST"]))) > 1:
        raise InputError(f"{path} has several instances (NINST={xml['NINST']}). Use NINST=1.")
    components = [each for each in COMPONENTS.values() if xml[f"COMP_{each.realm}"] == each.name]
    if not components:
        raise InputError(f"{path} has none of the components {', '.join(COMPONENTS)}.")
    return components


def _find_executable(path: Path, xml: Mapping[str, str]) -> Path:
    candidates = (Path(xml["EXEROOT"], name) for name in ("cesm.exe", "e3sm.exe"))
    executable = next((file for file in candidates if file.exists()), None)
    if xml["BUILD_COMPLETE"] != "TRUE" or not executable:
        raise InputError(f"{path} has not been built. Run ./case.build there.")
    for source in path.glob("SourceMods/*/*.[fF]90"):
        if source.stat().st_mtime > executable.stat().st_mtime:
            raise InputError(f"{source} is newer than {executable}. Run ./case.build again.")
    return executable


def _validate_user_namelists(path: Path) -> None:
    for file in path.glob("user_nl_*"):
        if file.name.removeprefix("user_nl_") not in ("cam", "eam", "clm", "elm", "pop"):
            continue  # only the Perl namelist parser hangs
        for line_number, line in enumerate(file.read_bytes().splitlines(), 1):
            if line.lstrip().startswith(b"#"):
                raise InputError(
                    f"{file}, line {line_number}: a # would hang the case's scripts. "
                    "Begin comments with !."
                )


def _find_reference_directory(path: Path, xml: Mapping[str, str]) -> Path:
    directory = Path(xml["RUNDIR"])
    if xml["GET_REFCASE"] == "TRUE":
        directory = Path(xml["RUN_REFDIR"])
        if not directory.is_absolute():
            directory = Path(xml["DIN_LOC_ROOT"], directory, xml["RUN_REFCASE"], xml["RUN_REFDATE"])
    if xml["RUN_TYPE"] != "startup" and not any(directory.glob(f"{xml['RUN_REFCASE']}.*")):
        raise InputError(
            f"{path} is a {xml['RUN_TYPE']} run, but {directory} has no files of its reference "
            f"case, {xml['RUN_REFCASE']}. Stage them, or run ./check_input_data --download."
        )
    return directory


def _read_setting(path: Path, component: str, variable: str) -> str | None:
    """Return the case's unquoted value of `variable`. user_nl may be newer than CaseDocs."""
    user_text = (path / f"user_nl_{component}").read_text(ENCODING)
    literals = find_literals(user_text.replace("&", "!").lower(), variable)
    if literals:
        text = user_text[literals[0].start : literals[0].end]
    elif setting := find_setting(path / "CaseDocs", component, variable):
        text = setting.literals[0].text
    else:
        return None
    return text.partition(",")[0].strip("'\" ")


def _expand_xml(text: str | None, xml: Mapping[str, str]) -> str | None:
    """Substitute XML variables such as $DIN_LOC_ROOT in `text`, as CIME does in user_nl files."""
    return text and re.sub(r"\$\{?(\w+)\}?", lambda match: xml.get(match[1], match[0]), text)


def _find_extra_streams(path: Path, component: Component) -> list[int]:
    files = [path / f"user_nl_{component.name}", path / "CaseDocs" / component.input_patterns[0]]
    text = "\n".join(file.read_text(ENCODING) for file in files if file.exists())
    numbers = re.findall(r"^[^!\n]*?fincl(\d+)\b", text, re.MULTILINE | re.IGNORECASE)
    return sorted(set(map(int, numbers)) - {1})


def _read_speed(path: Path) -> float | None:
    for file in sorted(path.glob("timing/*_timing.*"))[-1:]:
        if match := re.search(r"Model Throughput:\s*([\d.]+)", file.read_text(ENCODING)):
            return float(match[1]) * YEAR / DAY or None  # from simulated years per day
    return None


def _compute_digest(path: Path) -> str:
    digest = hashlib.sha256(bytes(path))
    for file in sorted([*path.glob("env_*.xml"), *path.glob("user_nl_*")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
