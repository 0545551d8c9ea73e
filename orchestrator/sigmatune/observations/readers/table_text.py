"""The text of a table, as scripts write it and spreadsheets save it: header, rows and numbers."""

import csv
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from sigmatune._support.errors import InputError, format_suggestion

MAX_BYTES = 50_000_000
MAX_HEADER_LINE = 200
"""The header must be within this many lines of the start."""

_SEPARATORS = "\t;,| "
_HEADING_PATTERN = re.compile(r"\s*(.*?)\s*(?:[(\[](.*)[)\]])?\s*", re.DOTALL)
_UNIT_CELL_PATTERN = re.compile(r"[(\[].*[)\]]")
_NUMBER_START_PATTERN = re.compile(r"\W*\d")
_MISSING_PATTERN = re.compile(r"|nan|na|n/a|#n/a|null|none|-+|\*+", re.IGNORECASE)
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#N/A|#[A-Z/0]+[!?]")
_THOUSANDS_PATTERN = re.compile(
    r"-?\d{1,3}(?:(?:(,)\d{3})+\.\d+|(?:(\.)\d{3})+,\d+|(?:([\s'])\d{3})+[.,]?\d*)"
)
"""A number with thousands separators that cannot be decimal marks."""
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FORTRAN_EXPONENT_PATTERN = re.compile(r"(?<=[\d.])[dD](?=[+-]?\d)|(?<=\d)(?=[+-]\d{3}$)")
"""1.5D+02, and 1.5-102, whose three-digit exponent leaves no room for a letter."""


@dataclass(frozen=True)
class Heading:
    text: str
    name: str
    units: str


@dataclass(frozen=True)
class TextTable:
    headings: Sequence[Heading]
    rows: Sequence[Sequence[str]]
    """Each has one stripped cell for each heading."""
    line_numbers: Sequence[int]
    separator: str

    def parse_numbers(
        self, column_index: int, translate: Callable[[str], str] = str
    ) -> list[float]:
        """Return the numbers in one column, after `translate`, with NaN for a missing value."""
        return [
            _parse_number(translate(row[column_index]), line_number, self.separator)
            for row, line_number in zip(self.rows, self.line_numbers, strict=True)
        ]


def read_text_table(path: Path, names: Collection[str], key_names: Collection[str]) -> TextTable:
    """Read the table whose header has one of `names`, and preferably one of `key_names`."""
    lines = _read_lines(path)
    header_index, separator = _find_header(lines, {name.casefold() for name in names}, key_names)
    headings = _parse_headings(lines[header_index], separator)
    rows = {
        line_number: cells
        for line_number, line in enumerate(lines[header_index + 1 :], header_index + 2)
        if _is_data_row(cells := _split_line(line, separator))
    }
    if (last_row := rows.get(len(lines))) and len(last_row) < len(headings):
        raise InputError(f"the table is truncated: line {len(lines)} is incomplete.")
    for line_number, cells in rows.items():
        if any(cells[len(headings) :]):
            raise InputError(f"line {line_number} has more cells than the header.")
        rows[line_number] = (cells + [""] * len(headings))[: len(headings)]
    if rows and _is_units_row(rows[min(rows)]):
        headings = [
            Heading(heading.text, heading.name, heading.units or units.strip("()[]"))
            for heading, units in zip(headings, rows.pop(min(rows)), strict=True)
        ]
    if not rows:
        raise InputError("the table has no rows below its header.")
    return TextTable(headings, list(rows.values()), list(rows), separator)


def _read_lines(path: Path) -> list[str]:
    """Return the lines. The last is empty if the file ends with a line break."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"the table is larger than the limit of {MAX_BYTES:,} bytes.")
        return path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError('the table is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _split_line(line: str, separator: str) -> list[str]:
    try:
        reader = csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)
        return [cell.strip() for cell in next(reader, [])]
    except csv.Error as error:
        raise InputError(f"a line cannot be parsed: {error}.") from None


def _parse_headings(line: str, separator: str) -> Sequence[Heading]:
    cells: list[str] = []
    for cell in _split_line(line.lstrip("#"), separator):
        is_open = cells and re.search(r"[(\[][^)\]]*$", cells[-1])
        if separator == " " and cells and (is_open or cell.startswith(("(", "["))):
            cells[-1] += f" {cell}"  # A unit belongs to the heading before it.
        else:
            cells.append(cell)
    while cells and not cells[-1]:
        cells.pop()
    matches = [match for cell in cells if (match := _HEADING_PATTERN.fullmatch(cell))]
    return [Heading(match[0], match[1], match[2] or "") for match in matches]


def _find_header(
    lines: Sequence[str], names: set[str], key_names: Collection[str]
) -> tuple[int, str]:
    """Return the index and separator of the header. A title line may name a variable too."""
    ranks: dict[tuple[int, str], tuple[bool, bool, int, int]] = {}
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        if not any(name in line.casefold() for name in names):
            continue
        # Every separator that is absent gives the same single column, for which a tab stands.
        for separator in (item for item in _SEPARATORS if item == "\t" or item in line):
            texts = _get_folded_texts(_parse_headings(line, separator))
            if matches := texts & names:
                has_key = not texts.isdisjoint(key_names)
                ranks[index, separator] = has_key, separator != " ", len(matches), index
    if not ranks:
        name = min(names, key=len)
        suggestion = _suggest_column(lines, name, key_names)
        raise InputError(f"the table has no column named {name!r}. {suggestion}".strip())
    return max(ranks, key=ranks.__getitem__)


def _get_folded_texts(headings: Sequence[Heading]) -> set[str]:
    return {text.casefold() for heading in headings for text in (heading.name, heading.text)}


def _suggest_column(lines: Sequence[str], name: str, key_names: Collection[str]) -> str:
    """Return a suggestion for `name` from the widest line that has one of `key_names`, or ""."""
    candidates = (
        _parse_headings(line, separator)
        for line in lines[:MAX_HEADER_LINE]
        for separator in _SEPARATORS
    )
    headers = [row for row in candidates if not _get_folded_texts(row).isdisjoint(key_names)]
    if not headers:
        return ""
    return format_suggestion(name, (heading.name for heading in max(headers, key=len)))


def _is_data_row(cells: Sequence[str]) -> bool:
    """Return whether `cells` are neither empty nor a comment. A spreadsheet's #N/A is data."""
    first = next(filter(None, cells), "")
    return bool(first) and (first[0] != "#" or bool(_SPREADSHEET_ERROR_PATTERN.fullmatch(first)))


def _is_units_row(cells: Sequence[str]) -> bool:
    has_units = not all(_MISSING_PATTERN.fullmatch(cell) for cell in cells) or "-" in cells
    return has_units and not any(
        _NUMBER_START_PATTERN.match(cell) and not _UNIT_CELL_PATTERN.fullmatch(cell)
        for cell in cells
    )


def _parse_number(cell: str, line_number: int, separator: str) -> float:
    if _MISSING_PATTERN.fullmatch(cell):
        return math.nan
    text = _FORTRAN_EXPONENT_PATTERN.sub("e", cell.replace("\N{MINUS SIGN}", "-"))
    if match := _THOUSANDS_PATTERN.fullmatch(text):
        text = text.replace(match[1] or match[2] or match[3], "")
    if separator == ";" or not _AMBIGUOUS_COMMA_PATTERN.fullmatch(text):
        text = text.replace(",", ".")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"line {line_number}: {cell!r} is not an unambiguous number.") from None
