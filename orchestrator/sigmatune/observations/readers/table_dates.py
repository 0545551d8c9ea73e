"""The dates of a table's rows, as (row, 2) intervals in day numbers with their calendar."""

import re
from calendar import Month
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.observations.calendars import get_month_start, parse_iso_period
from sigmatune.observations.readers.table_text import TextTable

_GREGORIAN = "proleptic_gregorian"
_YEAR = r"(?:1[5-9]|2[0-2])\d\d"
"""The years that observations and scenarios have."""
_YEAR_PATTERN = re.compile(rf"{_YEAR}(?:[.,]\d*)?")
_COMPACT_DATE_PATTERN = re.compile(rf"({_YEAR})(0[1-9]|1[0-2])([0-3]\d)?")
_DATE_PATTERN = re.compile(r"\d+(?:[-/]|\.\d+\.)|.*[a-z]{3}.*\d", re.IGNORECASE)
"""The start of a date, which no number has."""
_SPREADSHEET_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
    *("%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%d.%m.%Y %H:%M", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y"),
)

type Dates = tuple[Array, str]


def translate_month(cell: str) -> str:
    """Return the number of a month that `cell` gives by its English name, or else `cell`."""
    name = cell.casefold().removesuffix(".")
    numbers = [month.value for month in Month if month.name.casefold().startswith(name)]
    return str(numbers[0]) if numbers and len(name) >= len("jan") else cell


def read_date_column(table: TextTable, index: int) -> Dates | None:
    """Return the dates in column `index`, or None if it holds numbers, such as elapsed time."""
    cells = [row[index] for row in table.rows]
    is_date_heading = table.headings[index].name.casefold().startswith("date")
    if is_date_heading and all(map(_YEAR_PATTERN.fullmatch, cells)):
        return merge_date_columns({"year": np.array(table.parse_numbers(index))})
    if all(matches := [*map(_COMPACT_DATE_PATTERN.fullmatch, cells)]):
        cells = ["-".join(filter(None, match.groups())) for match in matches if match]
    if not (is_date_heading or _DATE_PATTERN.match(cells[0])):
        return None
    with add_error_context(f"line {table.line_numbers[0]}"):
        iso_cells = _convert_to_iso(cells)
    periods = []
    for cell, line_number in zip(iso_cells, table.line_numbers, strict=True):
        with add_error_context(f"line {line_number}"):
            periods.append(parse_iso_period(cell, _GREGORIAN))
    return np.array(periods), _GREGORIAN


def _convert_to_iso(cells: Sequence[str]) -> Sequence[str]:
    """Return `cells` in ISO 8601 if they all have one of a spreadsheet's formats, else as given."""
    readings = set()
    for date_format in _SPREADSHEET_FORMATS:
        length = None if "%d" in date_format else len("2001-03")
        with suppress(ValueError):
            dates = [datetime.strptime(cell, date_format) for cell in cells]
            readings.add(tuple(date.isoformat()[:length] for date in dates))
    if len(readings) > 1:
        raise InputError(
            f"{cells[0]!r} is not an ISO 8601 date such as 2001-03-15, and could start with the "
            "day or the month."
        )
    return readings.pop() if readings else cells


def merge_date_columns(columns: Mapping[str, Array]) -> Dates:
    """Return the dates of a year column, and month and day columns if there are any."""
    years = columns["year"]
    calendar = _GREGORIAN if "day" in columns else "noleap"
    if np.abs(years).max() > 1e6:
        raise InputError("a year must be a number of at most six digits.")
    if "month" not in columns and (years % 1).any():  # Decimal years.
        periods = 365 * np.column_stack([years - 1, years - 1])
    else:
        first_months = (12 * years + columns.get("month", 1) - 1).astype(int).tolist()
        offsets = (0, 1 if "month" in columns else 12)
        periods = np.array(
            [
                [get_month_start(month + step, calendar) for step in offsets]
                for month in first_months
            ]
        )
        if "day" in columns:
            periods = periods[:, :1] + columns["day"][:, None] + [-1, 0]
    return periods, calendar
