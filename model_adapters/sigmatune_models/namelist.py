"""In-place editing of Fortran namelists: only the named values change, and no other byte.

A namelist cannot be parsed into values and written back without the Fortran declarations, which
give the bounds of arrays and the order of components. This module therefore edits the text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sigmatune.model import InputError, add_error_context, format_suggestion
from sigmatune_models.namelist_syntax import (
    DESIGNATOR_PATTERN,
    Assignment,
    Designator,
    Group,
    Literal,
    parse_groups,
)

MAX_NAMELIST_BYTES = 10_000_000
"""NEMO's reference namelist, one of the largest, has about 100 kB."""
_MAX_DEFAULT_INTEGER = 2**31 - 1
_TARGET = re.compile(
    rf"\s*(?:&?(?P<group>[\w-]+)(?:\[(?P<occurrence>\d+)\])?\.)?(?P<name>{DESIGNATOR_PATTERN})\s*"
)
type Value = float | int | str
type _Edit = tuple[int, int, str]
"""The start and end offsets of a span of text, and its replacement."""


@dataclass(frozen=True)
class Target:
    """What to set: `variable`, `group.variable`, or `group[2].variable` in a repeated group.

    `variable` may be an element `x(2)`, a component `a(1)%b` or a whole array `x(:)`.
    """

    designator: Designator
    group: str | None = None
    occurrence: int | None = None
    """Which of the groups of that name, counting from 1."""

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`, in any letter case."""
        if not (match := _TARGET.fullmatch(text.lower())):
            raise InputError(
                f"{text!r} is not a namelist variable. Expected a form such as drag, "
                "physics.drag, physics.x(2), physics.x(:) or physics.tracer(1)%scale."
            )
        designator = Designator.from_text(match["name"])
        if not (designator.is_element or designator.is_whole):
            raise InputError(f"{text}: name one element, as in x(2), or all of them, as in x(:).")
        occurrence = int(match["occurrence"]) if match["occurrence"] else None
        return cls(designator, match["group"], occurrence)


class Namelist:
    """The text of a namelist file, and the positions of its groups and values."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.groups = parse_groups(text)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse the file at `path`, whose comments and strings may have any 8-bit encoding."""
        with add_error_context(path):
            return cls(read_verbatim(path))

    def write(self, path: Path) -> None:
        """Write the text to `path`. A symbolic link at `path` is replaced, not followed."""
        write_verbatim(path, self.text)

    def find_groups(self, target: Target) -> list[Group]:
        """Return the groups that match `target` and assign to its variable."""
        return [
            group
            for group in self._select_groups(target)
            if any(target.designator.shares_storage(item.designator) for item in group.assignments)
        ]

    def read_number(self, target: Target) -> float | None:
        """Return the one number that the file gives `target`, or None if it has no such value."""
        values = {
            literal.value
            for group in self.find_groups(target)
            for literal in _find_literals(group, target.designator)
        }
        return value if len(values) == 1 and isinstance(value := values.pop(), float) else None

    def set_value(self, target: Target | str, value: Value) -> None:
        """Make a Fortran program read `value` for `target`, and verify the edited text.

        A `target` that names its group is set in each occurrence that has the variable, and is
        added if the group lacks it. Logicals, and numbers in place of strings, are refused.
        """
        target = Target.from_text(target) if isinstance(target, str) else target
        for index in [self.groups.index(group) for group in self._resolve_groups(target)]:
            self._set_in_group(index, target.designator, value)

    def _select_groups(self, target: Target) -> list[Group]:
        """Return the groups with the name and occurrence of `target`, or all if it has none."""
        groups = [group for group in self.groups if target.group in (None, group.name)]
        if target.occurrence is None:
            return groups
        return groups[target.occurrence - 1 : target.occurrence]

    def _resolve_groups(self, target: Target) -> list[Group]:
        """Return the groups in which to set `target`, or raise InputError if that is ambiguous."""
        name, groups = target.designator, self.find_groups(target)
        if target.group is None and len(groups) != 1:
            names = ", ".join(group.name for group in groups or self.groups)
            raise InputError(
                f"{name} must be in exactly one group, and is in {len(groups)}. "
                f'Name it as "GROUP.{name}", where GROUP is one of: {names}.'
            )
        if groups := groups or self._select_groups(target):
            return groups
        if target.occurrence is not None:
            raise InputError(f"there is no occurrence {target.occurrence} of &{target.group}.")
        suggestion = format_suggestion(str(target.group), (group.name for group in self.groups))
        raise InputError(f"there is no group &{target.group}. {suggestion}")

    def _set_in_group(self, index: int, designator: Designator, value: Value) -> None:
        """Set `designator` to `value` in the group at `index`."""
        group = self.groups[index]
        if not group.is_terminated:
            raise InputError(f'the group &{group.name} has no terminating "/" before the next one.')
        for assignment in group.assignments:
            other = assignment.designator
            if designator.shares_storage(other) and len(other.names) > len(designator.names):
                raise InputError(
                    f"{designator} has a derived type. Name a component, as in {other}."
                )
        previous = [
            literal
            for assignment in group.assignments
            if assignment.designator.names == designator.names
            for literal in assignment.literals
        ]
        text = _format_value(value, previous, f"{group.name}.{designator}")
        if literals := _find_literals(group, designator):
            if not designator.has_subscripts and len({item.value for item in literals}) > 1:
                raise InputError(
                    f"{group.name}.{designator} has several different values. Name one element, "
                    f"as in {designator}(1), or give them all one value with {designator}(:)."
                )
            edits = [(literal.start, literal.end, text) for literal in literals]
        elif designator.is_whole and designator.has_subscripts:
            raise InputError(f"{group.name}.{designator} has no values, so its size is unknown.")
        else:
            edits = [self._plan_insertion(group, f"{designator} = {text}")]
        expected_structure = self._get_structure()
        if not literals:
            expected_structure[index].append((designator, 1))
        for start, end, replacement in reversed(edits):
            self.text = self.text[:start] + replacement + self.text[end:]
        self.groups = parse_groups(self.text)
        written = {literal.text for literal in _find_literals(self.groups[index], designator)}
        if written != {text} or self._get_structure() != expected_structure:
            raise InputError(f"{group.name}.{designator} cannot be set to {text} in this file.")

    def _plan_insertion(self, group: Group, assignment: str) -> _Edit:
        """Return the edit that appends `assignment` to `group`, overriding its earlier ones."""
        line_start = self.text.rfind("\n", 0, group.end) + 1
        if self.text[line_start : group.end].strip():
            return group.end, group.end, f" {assignment} "
        newline = "\r\n" if self.text.endswith("\r\n", 0, line_start) else "\n"
        return line_start, line_start, f" {assignment},{newline}"

    def _get_structure(self) -> list[list[tuple[Designator, int]]]:
        """Return the designator and literal count of each assignment of each group."""
        return [
            [(assignment.designator, len(assignment.literals)) for assignment in group.assignments]
            for group in self.groups
        ]


def read_verbatim(path: Path) -> str:
    """Return the text of `path` in a form from which `write_verbatim` restores every byte."""
    if path.stat().st_size > MAX_NAMELIST_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_NAMELIST_BYTES:,} bytes.")
    return path.read_bytes().decode(errors="surrogateescape")


def write_verbatim(path: Path, text: str) -> None:
    """Replace the file or symbolic link at `path` with `text` from `read_verbatim`."""
    path.unlink(missing_ok=True)
    path.write_bytes(text.encode(errors="surrogateescape"))


def _find_literals(group: Group, designator: Designator) -> list[Literal]:
    """Return the literals in `group` that are certain to give `designator` its final value.

    There are none for x(2) in `x = 1, 2, 3`, since the lower bound of x is unknown.
    """
    assignments = [item for item in group.assignments if _may_overlap(item, designator)]
    if not assignments or assignments[-1].designator.names != designator.names:
        return []
    if designator.is_whole:
        matching = [item for item in assignments if item.designator.names == designator.names]
        return [literal for assignment in matching for literal in assignment.literals]
    last = assignments[-1]
    return last.literals[:1] if last.designator == designator and last.starts_with_scalar else []


def _may_overlap(assignment: Assignment, designator: Designator) -> bool:
    """Return whether `assignment` may give a value to `designator`."""
    if not designator.shares_storage(assignment.designator):
        return False
    is_scalar = assignment.starts_with_scalar and len(assignment.literals) == 1
    return not (is_scalar and designator.has_other_index(assignment.designator))


def _format_value(value: Value, previous: Sequence[Literal], name: str) -> str:
    """Return the literal for `value`, checked against the `previous` literals of `name`."""
    kinds = {literal.kind for literal in previous}
    if isinstance(value, str) and kinds <= {"string"}:
        return "'" + value.replace("'", "''") + "'"
    if unsupported := sorted(kinds & {"logical", "string", "complex"}):
        raise InputError(f"{name} holds a {unsupported[0]} value, and cannot be set to a number.")
    if isinstance(value, str):
        return value
    # An integer literal is valid for a real variable too, but not the reverse.
    if "real" not in kinds and value % 1 == 0 and abs(value) <= _MAX_DEFAULT_INTEGER:
        return str(int(value))
    return str(value)
