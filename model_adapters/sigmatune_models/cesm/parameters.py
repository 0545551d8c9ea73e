"""Where each parameter goes: a namelist, MOM6's overrides, the XML or the land parameter file."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sigmatune.model import InputError, format_suggestion, resolve_name
from sigmatune_models.cesm.base import START_VARIABLES, BaseCase
from sigmatune_models.cesm.member import CLONE_XML
from sigmatune_models.cesm.settings import ENCODING, scan_flat_settings

XML, PARAMETER_FILE = "xml", "paramfile"
_NAME = r"[A-Za-z]\w*"
_VARIABLE_PATTERNS = frozendict(
    {XML: _NAME, PARAMETER_FILE: rf"{_NAME}(\((\w+|\d+:\d+)\))?", "mom": rf"({_NAME}%)?{_NAME}"}
)
_NAMELIST_VARIABLE_PATTERN = rf"{_NAME}(\(\d+\))?(&{_NAME})?"
_RESERVED_XML_PATTERN = re.compile(
    "|".join([*START_VARIABLES, *CLONE_XML, r"(STOP|REST)_.*|.*_NCPL"])
)
_MAX_INTEGER_LITERAL = 2**31 - 1


@dataclass(frozen=True)
class Target:
    """A variable that a parameter sets."""

    destination: str
    """A component, XML or PARAMETER_FILE. It is empty for the case's default component."""
    variable: str
    is_factor: bool = False
    """Whether the parameter multiplies the case's value instead of replacing it."""

    @classmethod
    def from_key(cls, key: str, is_factor: bool = False) -> Self:
        """Parse a key of `model.set` or `model.multiply`: VARIABLE or DESTINATION.VARIABLE."""
        destination, _, variable = key.rpartition(".")
        destination = destination.lower().replace("mom6", "mom")
        pattern = _VARIABLE_PATTERNS.get(destination, _NAMELIST_VARIABLE_PATTERN)
        if not re.fullmatch(rf"\w*\.{pattern}", f"{destination}.{variable}", re.ASCII):
            raise InputError(
                f'{key!r} is not a variable. Expected a form such as "zmconv_ke", "clm.NAME", '
                '"mom.KPP%NAME", "xml.NAME" or "paramfile.NAME(PLANT_TYPE)".'
            )
        if is_factor and destination != PARAMETER_FILE:
            raise InputError(f'{key!r} cannot be multiplied: only "paramfile.NAME" can.')
        if destination == XML:
            variable = variable.upper()
        elif destination not in ("mom", PARAMETER_FILE):  # which are case-sensitive
            variable = variable.lower()
        return cls(destination, variable, is_factor)

    @property
    def location(self) -> tuple[str, str]:
        """The file and the variable, as a report shows them."""
        default_file = "user_nl of the default component, such as user_nl_cam"
        files = {XML: "env_run.xml", PARAMETER_FILE: "paramfile", "": default_file}
        variable = f"factor on {self.variable}" if self.is_factor else self.variable
        return files.get(self.destination, f"user_nl_{self.destination}"), variable

    def validate(self, base: BaseCase) -> None:
        """Raise InputError if `base` has no such destination, or if setting it cannot work."""
        path = Path(base.path)
        if self.destination == XML:
            if _RESERVED_XML_PATTERN.fullmatch(self.variable):
                raise InputError(f"{self.variable} controls a member's run and cannot be tuned.")
            if f'"{self.variable}"' not in (path / "env_run.xml").read_text(ENCODING):
                raise InputError(
                    f"{self.variable} is not in {path / 'env_run.xml'}. Only its variables can "
                    "change without a new build."
                )
        elif self.destination not in ("", PARAMETER_FILE):
            names = [file.name.removeprefix("user_nl_") for file in path.glob("user_nl_*")]
            if self.destination not in names:
                suggestion = format_suggestion(self.destination, [*names, XML, PARAMETER_FILE])
                raise InputError(f"there is no {path}/user_nl_{self.destination}. {suggestion}")
        if not self.destination and base.component_names[0] == "mom":
            raise InputError(
                f'MOM6 is case-sensitive: name {self.variable} as "mom.{self.variable.upper()}".'
            )
        if self.destination == "mom":
            for file in path.glob("Buildconf/momconf/MOM_input"):
                for name, _ in scan_flat_settings(file.read_text(ENCODING)):
                    if name != self.variable and name.upper() == self.variable.upper():
                        raise InputError(
                            f"MOM6 is case-sensitive: write {self.variable} as {name}."
                        )


def resolve_targets(
    values: Mapping[str, str], factors: Mapping[str, str], parameters: Collection[str]
) -> dict[Target, str]:
    """Return the parameter of each target, from `model.set` (`values`) and `model.multiply`.

    A parameter that neither table names sets the variable of its own name.
    """
    explicit = {
        Target.from_key(key, is_factor): resolve_name(name, parameters, "parameter")
        for table, is_factor in ((values, False), (factors, True))
        for key, name in table.items()
    }
    implicit = {Target.from_key(name): name for name in parameters if name not in explicit.values()}
    return implicit | explicit


def format_number(value: float) -> str:
    """Return `value` as a literal. A whole number is an integer, which suits reals as well."""
    is_integer = value % 1 == 0 and abs(value) <= _MAX_INTEGER_LITERAL
    return str(int(value)) if is_integer else repr(float(value))
