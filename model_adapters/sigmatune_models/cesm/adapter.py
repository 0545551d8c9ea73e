"""The `cesm` adapter: each member is a clone of the user's case that shares its executable."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from sigmatune.model import (
    Command,
    ExternalModel,
    Failure,
    InputError,
    PathPattern,
    Result,
    Run,
    Segment,
    Series,
    Settings,
    Toolchain,
    WallTime,
    add_error_context,
    find_file,
    read_json,
    read_tail,
    write_json,
)
from sigmatune_models.cesm import member
from sigmatune_models.cesm.base import BaseCase
from sigmatune_models.cesm.cime import Case
from sigmatune_models.cesm.dates import (
    format_timestamp,
    get_next_month,
    get_second_of_day,
    parse_timestamp,
)
from sigmatune_models.cesm.history import build_history_settings, group_by_stream
from sigmatune_models.cesm.launch import write_launch_script
from sigmatune_models.cesm.parameter_file import validate_parameter_file, write_parameter_file
from sigmatune_models.cesm.parameters import (
    PARAMETER_FILE,
    XML,
    Target,
    format_number,
    resolve_targets,
)
from sigmatune_models.cesm.restarts import RestartSet
from sigmatune_models.cesm.schedule import Schedule, format_interval_xml
from sigmatune_models.cesm.start import Start, plan_start, stage_start

_PERIOD_FILE, _PARAMETER_FILE_COPY = "period.json", "paramfile.nc"
_STARTUP_SECONDS = 30
"""An allowance for the scripts and the model's initialization."""


class CaseSettings(Settings):
    case: PathPattern
    """The directory of a case that is built."""
    set: dict[str, str] = {}
    """Variables, each with the parameter that sets it, as in "clm.baseflow_scalar" = "baseflow".
    Any other parameter sets the atmosphere's namelist variable of the same name."""
    multiply: dict[str, str] = {}
    """Variables of the land parameter file, each with the parameter that multiplies it."""
    function_inputs: dict[str, list[Annotated[str, Field(pattern=r"^\w+$")]]] = {}
    """For each observation that has a `function`, by name, the history fields that it reads."""
    step: WallTime = 3600
    """Every length is a multiple of this, which is a multiple of the coupling interval."""
    launcher: Literal["auto", "site"] = "auto"
    """With "auto", a member that has its own batch job uses the case's MPI launcher."""


class CESM(ExternalModel[CaseSettings]):
    settings_type = CaseSettings

    @property
    def step(self) -> timedelta:
        return timedelta(seconds=self.settings.step)

    @property
    def base(self) -> BaseCase:
        return BaseCase(**json.loads(self.installation))

    def places(self, parameters: Collection[str]) -> Mapping[tuple[str, str], str]:
        return {target.location: name for target, name in self._get_targets(parameters).items()}

    def install(self, toolchain: Toolchain, parameters: Collection[str]) -> str:
        with add_error_context("model.case"):
            path = find_file(self.settings.case, toolchain.paths)
            base = BaseCase.from_case(Case(path, toolchain.environment))
        with add_error_context("model.set"):
            targets = self._get_targets(parameters)
            for target in targets:
                target.validate(base)
            if in_file := [target for target in targets if target.destination == PARAMETER_FILE]:
                if not base.parameter_file:
                    raise InputError(f"{path} has no land model with a paramfile.")
                validate_parameter_file(Path(base.parameter_file), in_file)
        if self.settings.step % (interval := base.coupling_intervals[base.components[0].realm]):
            raise InputError(
                f"model.step: must be a multiple of the case's coupling interval, {interval} s."
            )
        return json.dumps(asdict(base))

    def inputs(self, paths: Mapping[str, str]) -> Sequence[Path]:
        base, case = self.base, Path(self.base.path)
        files = [case / "env_run.xml", *case.glob("user_nl_*"), Path(base.executable)]
        return [*files, Path(base.parameter_file)] if base.parameter_file else files

    @property
    def threads(self) -> int:
        return self.base.thread_count

    def list_trial_lengths(self, run: Run) -> Sequence[float]:
        schedule = self._plan_run(run)[1]
        if schedule.needs_monthly_history:
            return [schedule.get_time(get_next_month(schedule.start))]
        unit = math.lcm(round(self.settings.step), self.base.longest_coupling_interval)
        return [math.ceil(length / unit) * unit for length in super().list_trial_lengths(run)]

    def rank_counts(self, cores: int) -> Sequence[int]:
        return [self.base.rank_count]

    def seconds(self, run: Run, ranks: int) -> float | None:
        return _STARTUP_SECONDS + run.length / speed if (speed := self.base.speed) else None

    def validate_run(self, run: Run) -> None:
        base, schedule = self.base, self._plan_run(run)[1]
        for realm, interval in base.coupling_intervals.items():
            if base.is_nuopc and schedule.length % interval:
                raise InputError(
                    f"a run of {schedule.length} s is not a multiple of the coupling interval "
                    f"that {realm}_NCPL sets, {interval} s. Change either of them."
                )
        schedule.validate()

    def prepare(self, segment: Segment) -> Command:
        # CIME puts these paths into shell commands without quoting them.
        if unsafe := re.search(r"[^\w/.+-]", str(segment.shared)):
            raise InputError(f"CIME cannot work in {segment.shared}, which has {unsafe[0]!r}.")
        self.validate_run(segment.run)
        directory = segment.folder
        request = self._build_request(segment)
        (directory / member.REQUEST_FILE).write_text(json.dumps(asdict(request)))
        write_launch_script(directory, segment.launcher)
        # With MPI_RUN_COMMAND set, CIME 5.6 leaves ${EXEROOT} for the shell to expand.
        environment = {"EXEROOT": str(Path(self.base.executable).parent)}
        argv = [sys.executable, "-P", "-m", member.__name__]
        return Command(argv, environment, launches_itself=True)

    def diagnose(self, folder: Path, status: int, log: str) -> Failure | None:
        if status and (cause := read_tail(folder / member.FAILURE_FILE)):
            return Failure("failed", cause)
        return super().diagnose(folder, status, log)

    def progress(self, folder: Path) -> float:
        return max(self._find_resumable_restarts(folder), default=0)

    def collect(self, run: Run, folders: Sequence[Path]) -> Result:
        schedule = self._plan_run(run)[1]
        observed: dict[str, Series] = {}
        for stream, specs in group_by_stream(run.observe, self.base).items():
            files = stream.find_files(folders, schedule)
            observed |= replace(schedule.elapsed_run, observe=specs).reduce(files)
        states = self._save_states(schedule, folders) if run.keep_states else []
        return Result({spec.label: observed[spec.label] for spec in run.observe}, states)

    def _get_targets(self, parameters: Collection[str]) -> dict[Target, str]:
        return resolve_targets(self.settings.set, self.settings.multiply, parameters)

    def _plan_run(self, run: Run) -> tuple[Start, Schedule]:
        base = self.base
        start = plan_start(run, base)
        streams = group_by_stream(run.observe, base)
        return start, Schedule(
            run,
            parse_timestamp(start.timestamp, base.calendar),
            base.longest_coupling_interval,
            is_branch=start.is_branch,
            needs_monthly_history=not all(stream.is_configured for stream in streams),
        )

    def _build_request(self, segment: Segment) -> member.Request:
        """Stage the files of `segment`, and return the settings that its clone needs."""
        run, base = segment.run, self.base
        start, schedule = self._plan_run(run)
        xml = start.xml | self._stage_segment(segment, schedule)
        settings = build_history_settings(schedule, base, self.settings.function_inputs)
        if base.atmosphere:
            settings[base.atmosphere.name] |= start.atmosphere_settings
        tuned: dict[str, dict[str, str]] = {}
        file_values = {}
        for target, name in self._get_targets(run.parameters).items():
            if target.destination == PARAMETER_FILE:
                file_values[target] = run.parameters[name]
            else:
                literals = tuned.setdefault(target.destination or base.component_names[0], {})
                literals[target.variable] = format_number(run.parameters[name])
        if file_values and base.parameter_file and (land := base.get_component("LND")):
            copy = segment.folder / _PARAMETER_FILE_COPY
            write_parameter_file(Path(base.parameter_file), copy, file_values)
            literal = f"'{member.RUN_DIRECTORY_PLACEHOLDER}/{copy.name}'"
            settings.setdefault(land.name, {})["paramfile"] = literal
        tuned_xml = tuned.pop(XML, {})
        driver_settings = {"stop_n": xml["STOP_N"]}
        if not start.is_branch:
            driver_settings["start_ymd"] = xml["RUN_STARTDATE"].replace("-", "")
            driver_settings["start_tod"] = str(get_second_of_day(schedule.start))
        is_forecast = run.start and run.discard is None
        is_replayable = is_forecast and not (segment.resume or tuned_xml or base.has_run_hooks)
        uses_case_launcher = segment.has_own_job and self.settings.launcher == "auto"
        # A clone stores its own path, so the clones in a copied campaign cannot be reused.
        pool_key = _compute_key(base.digest, str(segment.shared), uses_case_launcher, [*tuned_xml])
        return member.Request(
            base_case=base.path,
            cime_root=base.cime_root,
            pool_directory=str(segment.shared / f"cases-{pool_key}"),
            uses_case_launcher=uses_case_launcher,
            xml=xml,
            tuned_xml=tuned_xml,
            settings=settings,
            tuned=tuned,
            driver_settings=driver_settings,
            template_key=_compute_key(str(run.start), xml, settings) if is_replayable else None,
        )

    def _stage_segment(self, segment: Segment, schedule: Schedule) -> dict[str, str]:
        """Stage the files that `segment` starts from, and return the XML of its period."""
        directory, start_time = segment.folder, 0
        xml = stage_start(segment.run, self.base, directory, is_continued=bool(segment.resume))
        if segment.resume:
            restarts = self._find_resumable_restarts(segment.resume)
            start_time = max(restarts)
            restarts[start_time].copy_open_history(directory)
            xml |= restarts[start_time].stage(directory)
        period = {"from": start_time, "to": schedule.length}
        write_json(directory / _PERIOD_FILE, period | {"origin": format_timestamp(schedule.start)})
        xml["CONTINUE_RUN"] = "TRUE" if segment.resume else "FALSE"
        xml |= format_interval_xml("STOP", schedule.length - start_time)
        return xml | schedule.get_restart_xml()

    def _find_restarts(self, directory: Path) -> dict[int, RestartSet]:
        """Return the restart sets that the segment in `directory` wrote, by elapsed time."""
        if not (period := read_json(directory / _PERIOD_FILE)):
            return {}
        calendar = self.base.calendar
        origin = parse_timestamp(period["origin"], calendar)
        restarts = {
            round((parse_timestamp(restart.timestamp, calendar) - origin).total_seconds()): restart
            for restart in RestartSet.find_all(directory)
            if restart.case_name == member.CASE_NAME
        }
        return {
            time: each for time, each in restarts.items() if period["from"] < time <= period["to"]
        }

    def _find_resumable_restarts(self, directory: Path) -> dict[int, RestartSet]:
        """Return those of `_find_restarts` that are complete and precede the run's end."""
        labels = [component.label for component in self.base.components]
        return {
            time: restart
            for time, restart in self._find_restarts(directory).items()
            if time < read_json(directory / _PERIOD_FILE)["to"] and restart.is_complete(labels)
        }

    def _save_states(self, schedule: Schedule, directories: Sequence[Path]) -> list[Path]:
        """Stage the restart set nearest to each window's end in a directory of its own."""
        restarts: dict[int, RestartSet] = {}
        for directory in directories:
            restarts |= self._find_restarts(directory)
        states = []
        for end in schedule.boundaries[1:]:
            restart = restarts[min((abs(time - end), time) for time in restarts)[1]]
            states.append(directories[-1] / "states" / restart.timestamp)
            states[-1].mkdir(parents=True, exist_ok=True)
            restart.stage(states[-1])
        return states


def _compute_key(*values: object) -> str:
    """Return a short hash of the JSON `values`, for use as a directory name."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]
