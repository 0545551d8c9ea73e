"""The `command` adapter: any model that is a program with namelists or templates as its input."""

import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

lazy import cftime

from sigmatune.model import (
    Command,
    Failure,
    InputError,
    Result,
    Run,
    Segment,
    Series,
    Toolchain,
    add_error_context,
    to_model_time,
)
from sigmatune_models.generic import placeholders
from sigmatune_models.generic.base import ProcessModel
from sigmatune_models.generic.command_settings import CommandSettings
from sigmatune_models.generic.dependencies import find_programs, split_words
from sigmatune_models.generic.file_trees import copy_tree
from sigmatune_models.generic.input_files import InputFiles, split_key
from sigmatune_models.generic.placeholders import DATE_NAMES, SECONDS_PER_UNIT
from sigmatune_models.generic.run_directory import RunDirectory
from sigmatune_models.generic.staging import StagingPlan
from sigmatune_models.namelist import Value, write_verbatim

_SEED_LIMIT = 2**31
"""A seed must fit a default Fortran integer."""


class CommandModel(ProcessModel[CommandSettings]):
    """`installation` is JSON: the `value_names` that the model receives, and its `programs`."""

    settings_type = CommandSettings

    @property
    def takes_states(self) -> bool:
        return self.settings.start is not None

    def places(self, parameters: Collection[str]) -> Mapping[tuple[str, str], str]:
        files = [file.destination for file in self.settings.namelist]
        default_file = files[0] if len(files) == 1 else ""
        places = {}
        for key, name in self.settings.set.items():
            file, variable = split_key(key)
            if name in parameters:
                places[file or default_file, variable.rpartition(".")[2]] = name
        return places | {(default_file, n): n for n in parameters if n not in places.values()}

    def convert_length(self, length: Any) -> Any:
        """Return `length`, if it is months, years or an end date, as seconds of `calendar`."""
        span = placeholders.convert_calendar_length(str(length), self._start_date)
        return length if span is None else f"{span.total_seconds()} seconds"

    def read_default(self, name: str, paths: Mapping[str, str]) -> float | None:
        return InputFiles(self._plan_staging(paths), self.settings.set, [name]).read_default(name)

    def inputs(self, paths: Mapping[str, str]) -> Sequence[Path]:
        programs = json.loads(self.installation)["programs"]
        return [*self._plan_staging(paths).list_sources(), *map(Path, programs)]

    def install(self, toolchain: Toolchain, parameters: Collection[str]) -> str:
        """Verify that the commands exist, and that each of `parameters` reaches the model."""
        search_path = toolchain.environment.get("PATH", "")
        with add_error_context("model"):
            plan = self._plan_staging(toolchain.paths)
            plan.validate_shared_size()
            input_files = InputFiles(plan, self.settings.set, parameters)
            words = [word for argv in self._commands.values() for word in argv]
            names = input_files.value_names.union(*map(placeholders.find_placeholders, words))
            probe = Run(dict.fromkeys(parameters, 0), 0, 0, [], 0)
            values = self._compute_values(probe, 1, names)
            input_files.render_files(values)
            self._fill_commands(values)
            if unused := [name for name in parameters if name not in names]:
                raise InputError(
                    f"the parameter {unused[0]} would never reach the model. Put it in the "
                    f"namelist, name it in model.set, or write {{{{{unused[0]}}}}} in a template."
                )
            self._require_programs(plan, search_path)
        scripts = filter(None, (plan.get_source(Path(word)) for word in self._command_words))
        programs = find_programs(self._command_words, scripts, search_path)
        return json.dumps({"value_names": sorted(names), "programs": list(map(str, programs))})

    def list_trial_lengths(self, run: Run) -> Sequence[float]:
        """Return lengths that the model can be given, up to one that covers yearly output."""
        names = self._value_names
        length, lengths = run.length, list(super().list_trial_lengths(run))
        if not names & {*SECONDS_PER_UNIT, *DATE_NAMES, "months", "length", "steps"}:
            return [length]  # the model's own input fixes its length
        if self.has_calendar:
            month, year = (
                placeholders.compute_month_span(self._start_date, count).total_seconds()
                for count in (1, 12)
            )
            if "years" in names:
                lengths = [year]
            else:
                lengths = [*(() if "months" in names else lengths), month, year]
        step = to_model_time(self.step)
        return sorted({length, *(item for item in lengths if item < length and not item % step)})

    def validate_run(self, run: Run) -> None:
        """Raise InputError if the model cannot be given the length of `run`."""
        self._compute_values(run, 1, self._value_names)

    def prepare(self, segment: Segment) -> Command:
        settings, directory = self.settings, segment.folder
        values = self._compute_values(segment.run, segment.ranks, self._value_names)
        commands = self._fill_commands(values)
        if segment.resume and settings.restart:
            shutil.copytree(segment.resume, directory, symlinks=True, dirs_exist_ok=True)
            plan = self._plan_staging(segment.toolchain.paths)
            run_directory = RunDirectory(directory)
            run_directory.record_shared_copies(plan.renew_links(directory, segment.shared))
            run_directory.record_restart(settings.restart)
            return Command(commands["run"], post_run=commands["post_run"])
        run_directory = self._stage_inputs(segment, values)
        written_patterns = [*settings.output, *filter(None, [settings.restart])]
        written_patterns += [item for spec in segment.run.observe for item in spec.output or []]
        record_staged_files = partial(run_directory.record_staged_files, written_patterns)
        record_staged_files()
        return Command(
            commands["run"],
            pre_run=commands["pre_run"],
            post_run=commands["post_run"],
            after_pre_run=record_staged_files,
        )

    def diagnose(self, folder: Path, status: int, log: str) -> Failure | None:
        if cause := RunDirectory(folder).describe_modified_input():
            return Failure("failed", cause)
        return super().diagnose(folder, status, log)

    def progress(self, folder: Path) -> float:
        """Return the restart's modification time, since its model time is not known."""
        restart = self.settings.restart
        return RunDirectory(folder).get_progress(restart) if restart else 0

    def collect(self, run: Run, folders: Sequence[Path]) -> Result:
        """Reduce the new output in the last of `folders`, which began as a copy of its resume."""
        directory = RunDirectory(folders[-1])
        if cause := directory.describe_modified_input():  # by a post_run
            raise InputError(cause)
        observed: dict[str, Series] = {}
        for patterns, specs in groupby(run.observe, lambda spec: spec.output):
            files = directory.find_output_files(self.settings.output, patterns or [])
            observed |= replace(run, observe=list(specs)).reduce(files, dated=self.has_calendar)
        return Result(observed)

    @property
    def _value_names(self) -> set[str]:
        return set(json.loads(self.installation)["value_names"])

    @property
    def _commands(self) -> dict[str, list[str]]:
        """The arguments of `pre_run`, `run` and `post_run`, which are empty if it is not set."""
        keys = ("pre_run", "run", "post_run")
        commands = {key: getattr(self.settings, key) or [] for key in keys}
        return {
            key: ["/bin/sh", "-ec", command] if isinstance(command, str) else command
            for key, command in commands.items()
        }

    @property
    def _command_words(self) -> list[str]:
        return [word for argv in self._commands.values() for word in split_words("\n".join(argv))]

    @property
    def _start_date(self) -> cftime.datetime:
        return placeholders.parse_date(self.settings.start_date, self.settings.calendar)

    def _plan_staging(self, paths: Mapping[str, str]) -> StagingPlan:
        return StagingPlan(self.settings, paths, self._command_words)

    def _fill_commands(self, values: Mapping[str, Value]) -> dict[str, list[str]]:
        """Return `_commands` with the placeholders replaced by `values`."""
        commands = {}
        for key, argv in self._commands.items():
            with add_error_context(key):
                commands[key] = [placeholders.fill_placeholders(word, values) for word in argv]
        return commands

    def _require_programs(self, plan: StagingPlan, search_path: str) -> None:
        """Raise InputError if a command's program is neither in `plan` nor on `search_path`."""
        for key, (program, *_) in ((key, argv) for key, argv in self._commands.items() if argv):
            is_relative = "/" in program and not program.startswith("/")
            if plan.get_source(Path(program)):
                if not is_relative and not shutil.which(program, path=search_path):
                    raise InputError(f"{key}: {program} is not on PATH. Write ./{program}.")
            elif is_relative and key != "pre_run" and self.settings.pre_run:
                continue  # pre_run may build it
            elif is_relative or not shutil.which(program, path=search_path):
                raise InputError(f"{key}: {program} is not on PATH, nor among the files or links.")

    def _compute_values(self, run: Run, ranks: int, names: Collection[str]) -> dict[str, Value]:
        """Return the named values of `run` on `ranks` ranks. `names` are those that are used."""
        units = SECONDS_PER_UNIT if self.has_calendar else {"length": 1}
        lengths = {name: run.length / size for name, size in units.items()}
        values: dict[str, Value] = {
            name: int(length) if length % 1 == 0 else length for name, length in lengths.items()
        }
        if self.has_calendar and (DATE_NAMES & {*names} or not run.length):
            values |= placeholders.compute_date_values(self._start_date, run.length)
        if self.has_calendar and "months" in names and "months" not in run.parameters:
            values["months"] = placeholders.count_months(self._start_date, run.length)
        if self.has_calendar and "years" in names and self.settings.calendar != "noleap":
            with suppress(InputError):  # else it stays in years of 365 days
                years = placeholders.count_months(self._start_date, run.length) / 12
                values["years"] = int(years) if years % 1 == 0 else years
        return values | {
            "steps": round(run.length / to_model_time(self.step)),
            "seed": run.seed % _SEED_LIMIT,
            "ranks": ranks,
            "threads": self.threads,
            **run.parameters,
        }

    def _stage_inputs(self, segment: Segment, values: Mapping[str, Value]) -> RunDirectory:
        """Fill the empty directory of `segment`, with `values` in its templates and namelists."""
        plan = self._plan_staging(segment.toolchain.paths)
        run_directory = RunDirectory(segment.folder)
        run_directory.record_shared_copies(plan.stage_files(segment.folder, segment.shared))
        texts = InputFiles(plan, self.settings.set, segment.run.parameters).render_files(values)
        for path, source in plan.edited_files.items():
            (segment.folder / path).parent.mkdir(parents=True, exist_ok=True)
            write_verbatim(segment.folder / path, texts[source])
            (segment.folder / path).chmod(source.stat().st_mode | 0o200)
        if self.settings.start and isinstance(state := segment.run.start, Path):
            destination = segment.folder / self.settings.start
            destination.parent.mkdir(parents=True, exist_ok=True)
            if destination.is_symlink():
                destination.unlink()
            copy_tree(state, destination)
        return run_directory
