"""Reading the values that a component will use from its generated input files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sigmatune_models.cesm.components import get_input_patterns
from sigmatune_models.namelist_syntax import Designator, Literal, parse_groups

ENCODING = "latin-1"
"""Preserves every byte of a file in any 8-bit encoding."""
_REPEAT_COUNT_PATTERN = re.compile(r"(\d+)\*$")
_FIRST_INDEX_PATTERN = re.compile(r"\((\d+)[:)]")
_FLAT_LINE_PATTERN = re.compile(
    r"""^[ \t]*(?:
        (?P<block>\w+)%[ \t]*(?:!.*)?$
      | (?P<block_end>%)
      | (?:\#override[ \t]+ | !!![ \t](?=.*UNCHANGED))?
        (?P<name>[\w%]+)[ \t]*=[ \t]*(?P<value>[^\s!#]+)
    )""",
    re.MULTILINE | re.VERBOSE,
)
"""MOM_override has a setting that equals the default as a comment marked UNCHANGED."""


@dataclass(frozen=True)
class Setting:
    """The effective value of one variable, or of each element of an array."""

    file: Path
    literals: list[Literal]

    @property
    def text(self) -> str:
        return ", ".join(literal.text for literal in self.literals)

    def starts_with(self, expected: str) -> bool:
        """Return whether the first elements equal the comma-separated literals `expected`."""
        expected_values = [_parse_value(text) for text in expected.split(",")]
        actual_values = [_parse_value(literal.text) for literal in self.literals]
        return actual_values[: len(expected_values)] == expected_values


def find_setting(directory: Path, component: str, variable: str) -> Setting | None:
    """Return `variable` from the input files of `component` in `directory`, if it is set."""
    for pattern in get_input_patterns(component):
        for file in sorted(directory.glob(pattern)):
            if literals := find_literals(file.read_text(ENCODING), variable):
                return Setting(file, literals)
    return None


def find_literals(text: str, variable: str) -> list[Literal]:
    """Return the literals that take effect for `variable` in `text`, from its first element on.

    `text` is a Fortran namelist, or else has one `name = value` on each line. `variable` may
    name its group as in POP's user_nl file: ah&hmix_del2t_nml.
    """
    if not re.search(r"^\s*&", text, re.MULTILINE):
        matches = [match for name, match in scan_flat_settings(text) if name == variable]
        return [Literal(match["value"], match.start("value")) for match in matches[-1:]]
    variable, _, group_name = variable.partition("&")
    target = Designator.from_text(variable)
    elements: dict[int, Literal] = {}
    for group in parse_groups(text):
        for assignment in group.assignments:
            if assignment.designator.names == target.names and group_name in ("", group.name):
                literals = _expand_repeat_counts(text, assignment.literals)
                elements.update(enumerate(literals, _get_first_index(assignment.designator)))
    first_index = _get_first_index(target)
    if first_index not in elements:
        return []
    return [elements[index] for index in sorted(elements) if index >= first_index]


def scan_flat_settings(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield the name and match of each `name = value` line. MOM6's blocks prefix the name."""
    prefix = ""
    for match in _FLAT_LINE_PATTERN.finditer(text):
        if name := match["name"]:
            yield (name if "%" in name else prefix + name), match
        else:
            prefix = f"{match['block']}%" if match["block"] else ""


def _expand_repeat_counts(text: str, literals: list[Literal]) -> Iterator[Literal]:
    """Yield each of `literals` as often as its repeat count in `text` says, as in 3*1."""
    for literal in literals:
        line_start = text.rfind("\n", 0, literal.start) + 1
        repeat = _REPEAT_COUNT_PATTERN.search(text, line_start, literal.start)
        yield from [literal] * (int(repeat[1]) if repeat else 1)


def _get_first_index(designator: Designator) -> int:
    match = _FIRST_INDEX_PATTERN.match(designator.subscripts[-1])
    return int(match[1]) if match else 1


def _parse_value(text: str) -> float | str:
    """Return a literal in a form in which equivalent spellings compare equal."""
    text = text.strip()
    if text.startswith(("'", '"')):
        return text[1:-1].strip()
    return Literal(text.lower(), 0).value
