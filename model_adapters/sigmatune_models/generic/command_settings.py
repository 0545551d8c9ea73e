"""The `[model]` table of the `command` adapter."""

import re
import shlex
from datetime import date, datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sigmatune.model import PathPattern, ensure_list
from sigmatune_models.generic.base import ProcessSettings
from sigmatune_models.generic.placeholders import parse_date

_QUOTED_TEXT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\{\{.*?\}\}""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"&&|\|\||[|&;<>`*]|\$[\w({]|^\s*\w+=|^\s*cd\s|(?<=\S)[ \t]*\n(?=\s*\S)")
_SHELL_OPERATOR = re.compile(r"&&|\|\|?|&|\d?>>?|<|2>&1")


def _split_command(command: Any) -> Any:
    """Return the words of `command`, a string or a list. Raise ValueError on shell syntax."""
    operators = []
    if isinstance(command, str):
        operators = _SHELL_SYNTAX.findall(_QUOTED_TEXT.sub("x", command))
        command = shlex.split(command.replace("\\\n", ""))
    operators += [word for word in ensure_list(command) if _SHELL_OPERATOR.fullmatch(str(word))]
    if operators:
        raise ValueError(
            f"{operators[0]!r} is shell syntax, and the command is started without a shell. Put "
            "steps before and after the model in model.pre_run and model.post_run, or use sh -c"
        )
    return command


def _normalize_relative_path(text: str) -> str:
    """Return `text` without "./". Raise ValueError if it may lead out of the run directory."""
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or text.startswith("~"):
        raise ValueError(f"{text!r} must be a path inside the member's run directory")
    return str(path)


def _normalize_date(value: Any) -> Any:
    """Return a TOML date as text, since a model's calendar may have dates that Python's lacks."""
    return value.isoformat() if isinstance(value, date | datetime) else value


def _normalize_calendar(value: Any) -> Any:
    """Return the CF calendar `value` under its primary name."""
    name = str(value).lower()
    return {"365_day": "noleap", "gregorian": "standard", "366_day": "all_leap"}.get(name, name)


def _flatten_keys(table: Any) -> Any:
    """Join nested keys with periods, as TOML reads an unquoted `group.variable` as a table."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in _flatten_keys(value).items()}
        else:
            flat[key] = value
    return flat


RelativePath = Annotated[str, AfterValidator(_normalize_relative_path)]
PathPatterns = Annotated[list[PathPattern], BeforeValidator(ensure_list)]
Calendar = Literal["noleap", "360_day", "standard", "proleptic_gregorian", "julian", "all_leap"]


class EditedFile(BaseModel):
    """A template or namelist. A plain path stands for its `source`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: PathPattern
    destination: RelativePath
    """Its path in the run directory. By default `source` as written, or else its base name."""

    @model_validator(mode="before")
    @classmethod
    def _derive_destination(cls, entry: Any) -> Any:
        table = {"source": entry} if isinstance(entry, str) else entry
        if not isinstance(table, dict) or not isinstance(source := table.get("source"), str):
            return table
        path = PurePosixPath(source)
        is_outside = source.startswith(("/", "~", "{")) or ".." in path.parts
        return {"destination": path.name if is_outside else source} | table

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def _list_namelists(value: Any) -> Any:
    """Place a single namelist in the run directory itself, whichever directory it comes from."""
    if isinstance(value, str):
        value = {"source": value, "destination": PurePosixPath(value).name}
    return ensure_list(value)


class CommandSettings(ProcessSettings):
    run: Annotated[list[str], BeforeValidator(_split_command)] = Field(min_length=1)
    """Started in the member's run directory by the site's launcher, without a shell."""
    pre_run: str | list[str] = ""
    """A shell script, or a list of arguments, that runs once before `run`, without the launcher."""
    post_run: str | list[str] = ""
    """Like `pre_run`, but after `run` has succeeded and before the output is read."""
    output: Annotated[list[RelativePath], BeforeValidator(ensure_list)] = Field(min_length=1)
    """NetCDF or CSV files in the run directory. They may hold * and ?."""
    files: PathPatterns = []
    """Files and directories to copy into the run directory."""
    links: PathPatterns = []
    """Executables, and large inputs that the model only reads, to link into the run directory."""
    templates: Annotated[list[EditedFile], BeforeValidator(ensure_list)] = []
    """Copied with each {{name}} filled in."""
    namelist: Annotated[list[EditedFile], BeforeValidator(_list_namelists)] = []
    """Copied with each parameter set in the group that has a variable of its name."""
    set: Annotated[dict[str, str], BeforeValidator(_flatten_keys)] = {}
    """More namelist variables, each with the name of its value, as in ndays = "days"."""
    start: RelativePath | None = None
    """The name under which a short run's initial state is copied into the run directory."""
    restart: RelativePath | None = None
    """A file, perhaps with * and ?, from which the program continues if it finds one."""
    start_date: Annotated[str, BeforeValidator(_normalize_date)] = "0001-01-01"
    """The date on which a run starts, from which `months` and `end_date` are computed."""
    calendar: Annotated[Calendar, BeforeValidator(_normalize_calendar)] = "noleap"
    """The model's CF calendar."""

    @model_validator(mode="after")
    def _validate_start_date(self) -> Self:
        parse_date(self.start_date, self.calendar)
        return self
