"""Where an observation's target and its noise come from: the `target` and `noise` tables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import ConfigModel, PathPattern, ensure_list, find_files
from sigmatune.observations.expressions import parse_expression
from sigmatune.observations.units import parse_quantity

_DATE_PATTERN = re.compile(r"(\d{1,4})(?:[-/](\d{1,2}))?")


def validate_expression(text: str) -> str:
    """Return `text`, or raise the `ValueError` that pydantic expects if it cannot be parsed."""
    try:
        parse_expression(text)
    except InputError as error:
        raise ValueError(str(error)) from None
    return text


ExpressionText = Annotated[str, AfterValidator(validate_expression)]
PathPatterns = Annotated[list[PathPattern], BeforeValidator(ensure_list)]


def find_all_files(patterns: list[str], paths: Mapping[str, str]) -> list[Path]:
    """Return the files that match `patterns`, once each. `paths` are the site's named paths."""
    return list(dict.fromkeys(file for pattern in patterns for file in find_files(pattern, paths)))


class TargetSpec(ConfigModel):
    file: PathPatterns | None = Field(None, min_length=1)
    """NetCDF files or tables. Each entry may contain * and ?."""
    value: float | str | list[float | str] | None = None
    """In place of `file`: a number or a list, with an optional unit as in "0.9 W m-2"."""
    variable: str | None = None
    """The variable or expression in the files. By default, the model's."""
    period: tuple[str, str] | None = None
    """The first and last year or month, as in ["2001", "2020-06"]."""
    units: str | None = None
    """Overrides the unit in the files."""
    select: dict[str, float | str] | None = None
    """The coordinate value to read along each further dimension. By default, the model's."""
    select_index: dict[str, int] | None = None
    """The index, from 0, to read along each further dimension. By default, the model's."""

    @field_validator("value")
    @classmethod
    def _validate_value(cls, value: Any) -> Any:
        try:
            if value is not None and not [parse_quantity(item) for item in ensure_list(value)]:
                raise ValueError("the list is empty")
        except InputError as error:
            raise ValueError(str(error)) from None
        return value

    @field_validator("period", mode="before")
    @classmethod
    def _validate_period(cls, period: Any) -> Any:
        if not isinstance(period, list | tuple):
            return period
        for date in period:
            if (
                not (match := _DATE_PATTERN.fullmatch(str(date)))
                or not 1 <= int(match[2] or 1) <= 12
            ):
                raise ValueError(f'expected a year or month such as "2001-03", not {date!r}')
        return [str(date) for date in period]

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.file is None) == (self.value is None):
            raise ValueError("expected either file or value")
        if self.value is not None and (self.variable or self.period):
            raise ValueError("variable and period need file, not value")
        if self.period and not self.month_numbers:
            raise ValueError(f"period {list(self.period)} ends before it starts")
        return self

    def find_files(self, paths: Mapping[str, str]) -> list[Path]:
        """Return the target's files, given the site's named `paths`."""
        return find_all_files(self.file or [], paths)

    @property
    def month_numbers(self) -> range | None:
        """The months of `period`, counted from January of year 0."""
        if not self.period:
            return None
        first, last = (re.split("[-/]", date) for date in self.period)
        first_month, last_month = int([*first, 1][1]), int([*last, 12][1])
        return range(12 * int(first[0]) + first_month - 1, 12 * int(last[0]) + last_month)


class NoiseField(ConfigModel):
    variable: ExpressionText
    """The variable that holds the standard deviation."""
    file: PathPatterns | None = Field(None, min_length=1)
    """By default, the target's files."""
    units: str | None = None
    """Overrides the unit in the files."""
