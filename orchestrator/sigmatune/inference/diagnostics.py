"""Findings about a calibration. Programs read the code, and people read the message."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from sigmatune._support.records import Key


@dataclass(frozen=True)
class Diagnostic:
    code: Annotated[str, Key("code")]
    """A stable identifier in snake case."""
    message: Annotated[str, Key("message")]
    values: Annotated[Mapping[str, Any], Key("values")] = field(default_factory=dict)
    """The numbers and names that the message quotes, as JSON values."""
