"""Generating a member's namelists, reusing earlier ones, and verifying what they contain."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sigmatune_models.cesm.settings import (
    ENCODING,
    find_literals,
    find_setting,
    scan_flat_settings,
)
lazy from sigmatune.model import InputError

type Assignments = Mapping[str, Mapping[str, str]]
"""Literals by component and variable."""

_MAX_TEMPLATE_BYTES = 10_000_000
"""Namelists total under 1 MB. More means that the scripts copied data files, as MPAS's do."""
_LOG_SUFFIX_PATTERN = re.compile(r"\.log\.[\w.-]+")
"""The only part of the generated files that depends on when they were generated."""
_ANALYTIC_GROUP_PATTERN = re.compile(r"^&analytic_ic_nl\n.*?^/\n", re.MULTILINE | re.DOTALL)
_UNPATCHABLE_FILE = "MOM_override"
"""Its syntax depends on whether a value equals the default."""


def write_user_namelists(base: Path, case: Path, assignments: Assignments) -> None:
    """Write each user_nl file of `base` to `case`, with `assignments` taking precedence."""
    for original in base.glob("user_nl_*"):
        component = original.name.removeprefix("user_nl_")
        text, overrides = original.read_text(ENCODING), assignments.get(component, {})
        if component == "mom":
            text = _remove_mom_settings(text, overrides)
        lines = [_format_assignment(name, value) for name, value in overrides.items()]
        (case / original.name).write_text("\n".join([text, *lines, ""]), ENCODING)


def disable_analytic_start(file: Path) -> None:
    """Remove &analytic_ic_nl from the atm_in `file`, so that CAM takes its state from ncdata.

    No user_nl setting does this: CAM aborts on analytic_ic_type = 'none'.
    """
    file.write_text(_ANALYTIC_GROUP_PATTERN.sub("", file.read_text(ENCODING)), ENCODING)


def verify_namelists(run_directory: Path, assignments: Assignments) -> None:
    """Raise InputError unless the model will read all `assignments` in `run_directory`."""
    for component, expected_literals in assignments.items():
        for variable, expected in expected_literals.items():
            setting = find_setting(run_directory, component, variable)
            if setting is None and expected.strip("' "):
                raise InputError(
                    f"{variable} = {expected} is not in the input files that the case generates "
                    f"for {component}, so the model would not read it."
                )
            if setting and not setting.starts_with(expected):
                raise InputError(
                    f"the case overrides {variable}: {setting.file.name} has {setting.text} "
                    f"instead of {expected}. Remove it from user_nl_{component}, "
                    f"{component.upper()}_NAMELIST_OPTS or SourceMods."
                )


@dataclass(frozen=True)
class NamelistTemplate:
    """Generated input files, for reuse by runs that differ only in their tuned values.

    Generation costs more than a short run, but it may derive other settings from a tuned
    variable. A variable is therefore patched into the template only after two generations with
    different values of it were seen to differ in nothing else.
    """

    directory: Path
    marker_directory: Path
    """Has an empty file for each variable that is known to be safe to patch."""

    def restore(self, run_directory: Path, tuned: Assignments) -> bool:
        """Write the files to `run_directory` with the values `tuned`. Return whether it could."""
        if not self.directory.exists() or (patch := self._patch_texts(tuned)) is None:
            return False
        texts, markers = patch
        if not all(marker.exists() for marker in markers):
            return False
        shutil.copytree(self.directory, run_directory, symlinks=True, dirs_exist_ok=True)
        for name, text in texts.items():
            (run_directory / name).write_text(text, ENCODING)
        return True

    def update(self, run_directory: Path, generated: Sequence[Path], tuned: Assignments) -> None:
        """Store the files `generated` for `tuned`, or compare them with those already stored."""
        if not self.directory.exists():
            if sum(path.lstat().st_size for path in generated) <= _MAX_TEMPLATE_BYTES:
                excluded = {path.name for path in run_directory.iterdir() if path not in generated}
                shutil.copytree(
                    run_directory, self.directory, symlinks=True, ignore=lambda *_: excluded
                )
        elif patch := self._patch_texts(tuned):
            texts, markers = patch
            predicted = _read_texts(self.directory.iterdir()) | texts
            if _mask_log_names(predicted) == _mask_log_names(_read_texts(generated)):
                self.marker_directory.mkdir(exist_ok=True)
                for marker in markers:
                    marker.touch()

    def _patch_texts(self, tuned: Assignments) -> tuple[dict[str, str], list[Path]] | None:
        """Return the texts that `tuned` changes by file name, and the changed variables' markers.

        Return None if a variable is not in a file that can be patched.
        """
        texts: dict[str, str] = {}
        markers = []
        for component, literals in tuned.items():
            for variable, value in literals.items():
                setting = find_setting(self.directory, component, variable)
                if setting is None or setting.file.name == _UNPATCHABLE_FILE:
                    return None
                if not setting.starts_with(value):
                    text = texts.get(setting.file.name) or setting.file.read_text(ENCODING)
                    previous = find_literals(text, variable)[0]
                    texts[setting.file.name] = text[: previous.start] + value + text[previous.end :]
                    markers.append(self.marker_directory / f"{component}.{variable}")
        return texts, markers


def _read_texts(paths: Iterable[Path]) -> dict[str, str]:
    files = (path for path in paths if path.is_file() and not path.is_symlink())
    return {file.name: file.read_text(ENCODING) for file in files}


def _mask_log_names(texts: Mapping[str, str]) -> dict[str, str]:
    return {name: _LOG_SUFFIX_PATTERN.sub(".log", text) for name, text in texts.items()}


def _remove_mom_settings(text: str, overrides: Mapping[str, str]) -> str:
    """Comment out the lines of user_nl_mom that set `overrides`: MOM6 rejects duplicates."""
    for name, match in reversed(list(scan_flat_settings(text))):
        if name in overrides:
            text = f"{text[: match.start()]}!{text[match.start() :]}"
    return text


def _format_assignment(name: str, value: str) -> str:
    """Return the user_nl lines that set `name`, which may be in a MOM6 block, as in KPP%X."""
    block, _, variable = name.rpartition("%")
    return f"{block}%\n{variable} = {value}\n%{block}" if block else f"{name} = {value}"
