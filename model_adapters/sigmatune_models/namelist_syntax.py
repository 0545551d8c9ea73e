"""A scanner that locates the groups, assignments and literals in the text of a namelist.

It follows Fortran 2018, section 13.11, with the extensions that models use: groups between `$`
signs, `&end` or a bare `&` as the terminator, `#` comment lines and unquoted strings.
"""

import re
from dataclasses import dataclass, field
from typing import Self

lazy from sigmatune.model import InputError

_PART = r"[a-z]\w*+(?:[ \t]*\([-+\d\s,:]*\))*+"
DESIGNATOR_PATTERN = rf"{_PART}(?:[ \t]*%[ \t]*{_PART})*+"
_FLAGS = re.ASCII | re.IGNORECASE | re.MULTILINE
_GROUP_NAME = r"[ \t]*[&$](?!end\b)(?P<name>[a-z][\w-]*)"
_GROUP_AT_LINE_START = re.compile(rf"^\ufeff?{_GROUP_NAME}", _FLAGS)
_GROUP_AFTER_TERMINATOR = re.compile(_GROUP_NAME, _FLAGS)
_TOKEN = re.compile(
    rf"""
      (?P<ignored>    ![^\n]* | ^[ \t]*\#[^\n]* | \n | [^\S\n]+ )
    | (?P<terminator> / | [&$]end\b | [&$](?![a-z]) )
    | (?P<separator>  [,;] )
    | (?P<designator> {DESIGNATOR_PATTERN} ) (?: \s | ![^\n]*+ )*+ =
    | (?P<repeat>     \d+\* )
    | (?P<literal>    '(?:[^']|'')*+' | "(?:[^"]|"")*+" | \([^()]*\) | [^\s,;/!&$'"][^\s,;/!&$]* )
    """,
    _FLAGS | re.VERBOSE,
)
_LITERAL_KINDS = frozendict(
    integer=re.compile(r"[-+]?\d+"),
    real=re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([edq][-+]?\d+|[-+]\d+)?", _FLAGS),
    logical=re.compile(r"\.[tf].*|(t|f|true|false)\.?", _FLAGS),
    string=re.compile(r"""['"].*""", re.DOTALL),
    complex=re.compile(r"\(.*", re.DOTALL),
)
_INDICES = re.compile(r"\(-?\d+(,-?\d+)*\)")
_ALL_INDICES = re.compile(r"\(:(,:)*\)")


@dataclass(frozen=True)
class Designator:
    """A variable, element, section or component: `a(1)%b` has names a, b and subscripts (1), ''."""

    names: tuple[str, ...]
    subscripts: tuple[str, ...]

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `text`, removing differences of case, blanks, plus signs and leading zeros."""
        text = re.sub(r"[\s+]", "", text.lower())
        parts = [part.partition("(") for part in re.sub(r"\b0+(?=\d)", "", text).split("%")]
        return cls(tuple(name for name, _, _ in parts), tuple("".join(p[1:]) for p in parts))

    def __str__(self) -> str:
        return "%".join(map("".join, zip(self.names, self.subscripts, strict=True)))

    @property
    def has_subscripts(self) -> bool:
        return any(self.subscripts)

    @property
    def is_element(self) -> bool:
        """Whether every subscript is an integer."""
        return all(_INDICES.fullmatch(text) for text in self.subscripts if text)

    @property
    def is_whole(self) -> bool:
        """Whether every subscript is a colon."""
        return all(_ALL_INDICES.fullmatch(text) for text in self.subscripts if text)

    def shares_storage(self, other: Designator) -> bool:
        """Return whether `other` is the same variable, a component of it or its parent."""
        return all(left == right for left, right in zip(self.names, other.names, strict=False))

    def has_other_index(self, other: Designator) -> bool:
        """Return whether `other` has different integer subscripts at some level."""
        return any(
            left != right and _INDICES.fullmatch(left) and _INDICES.fullmatch(right)
            for left, right in zip(self.subscripts, other.subscripts, strict=False)
        )


@dataclass(frozen=True)
class Literal:
    """A constant at offset `start` of the text, without its repeat count."""

    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def kind(self) -> str:
        """A key of `_LITERAL_KINDS`, or "unquoted"."""
        kinds = (kind for kind, pattern in _LITERAL_KINDS.items() if pattern.fullmatch(self.text))
        return next(kinds, "unquoted")

    @property
    def value(self) -> float | str:
        """The number, so that 1 equals 1.0d0, or else the text."""
        try:
            return float(self.text.lower().replace("d", "e"))
        except ValueError:
            return self.text


@dataclass
class Assignment:
    designator: Designator
    literals: list[Literal] = field(default_factory=list)
    starts_with_scalar: bool = False
    """Whether the first value is a literal, rather than a null value or a repeat count."""


@dataclass(frozen=True)
class Group:
    name: str
    assignments: list[Assignment]
    end: int
    """The offset of the terminator, or else of the next group."""
    is_terminated: bool = True
    """Some of NEMO's own files omit a terminator, which leaves their other groups readable."""


def parse_groups(text: str) -> list[Group]:
    """Return the groups in `text`, in order. Whatever lies between them is skipped."""
    groups: list[Group] = []
    header = _GROUP_AT_LINE_START.search(text)
    while header:
        group, offset = _parse_group(text, header)
        groups.append(group)
        header = _GROUP_AFTER_TERMINATOR.match(text, offset)
        header = header or _GROUP_AT_LINE_START.search(text, offset)
    if not groups:
        raise InputError("not a Fortran namelist: no line starts with &GROUP.")
    return groups


def _parse_group(text: str, header: re.Match[str]) -> tuple[Group, int]:
    """Return the group that `header` starts in `text`, and the offset after its terminator."""
    assignments: list[Assignment] = []
    offset, previous_kind = header.end(), None
    while token := _TOKEN.match(text, offset):
        offset, kind = token.end(), token.lastgroup
        if kind == "terminator":
            return Group(header["name"].lower(), assignments, token.start()), offset
        if kind == "designator":
            assignments.append(Assignment(Designator.from_text(token[kind])))
        elif kind == "literal" and assignments:
            assignments[-1].literals.append(Literal(token[kind], token.start()))
            assignments[-1].starts_with_scalar |= previous_kind == "designator"
        if kind != "ignored":
            previous_kind = kind
    line_start = text.rfind("\n", 0, offset) + 1
    if line_start > header.start() and _GROUP_AT_LINE_START.match(text, line_start):
        return Group(header["name"].lower(), assignments, line_start, False), line_start
    line_number = text.count("\n", 0, offset) + 1
    remainder = text[offset:].partition("\n")[0].strip()
    missing = "closing quote" if remainder.startswith(("'", '"')) else 'terminating "/"'
    location = f" at {remainder!r:.40}" if remainder else ""
    raise InputError(f"line {line_number}: the group &{header['name']} has no {missing}{location}.")
