"""Expressions such as "mean(FSUT) / mean(SOLIN)". They are parsed, never executed as code."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.observations.quantities import OPERATIONS, Quantity

MAX_TOKEN_COUNT = 200
"""Far above real use, and low enough that no recursion limit is reached."""

_TOKEN_PATTERN = re.compile(
    r"""\s*(?:
        (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?) (?:\s*\[(?P<units>[^\]]*)\])?
        | (?P<function>[^\W\d]\w*) (?=\s*\()
        | (?P<name>[^\W\d]\w*)
        | `(?P<quoted_name>[^`]+)`
        | (?P<operator>\*\*|[-+*/(),])
    )""",
    re.VERBOSE,
)
_COLUMN_NAME_PATTERN = re.compile(r"\w(?:[\w .:%/+-]*[\w.%])?")
"""A text such as 24N-90N or "Sea level", which is a name if it is not a valid expression."""
_OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "+",
    ast.UAdd: "+",
    ast.Sub: "-",
    ast.USub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
}
_MEAN = "mean"
_FUNCTION_NAMES = (*(name for name, _ in OPERATIONS if name.isidentifier()), _MEAN)


@dataclass(frozen=True)
class Call:
    name: str
    operands: tuple[Node, ...]


type Node = str | Quantity | Call
"""A variable's name, a constant, or an operation."""


@dataclass(frozen=True)
class Expression:
    """A formula that is evaluated in two stages, before and after averaging."""

    root: Node
    components: tuple[Node, ...]
    """What is averaged: the operand of each `mean(...)`, or else the whole formula."""

    @property
    def variable_names(self) -> list[str]:
        return list(
            dict.fromkeys(node for node in _iterate_nodes(self.root) if isinstance(node, str))
        )

    @property
    def has_means(self) -> bool:
        """Whether part of the formula is evaluated after averaging."""
        return self.components != (self.root,)

    def evaluate_components(self, read_variable: Callable[[str], Quantity]) -> list[Quantity]:
        """Return the value of each component, given the values of the variables."""

        def resolve_variable(node: Node) -> Quantity | None:
            return read_variable(node) if isinstance(node, str) else None

        return [_evaluate_node(component, resolve_variable) for component in self.components]

    def evaluate_arrays(
        self, arrays: Mapping[str, Array], average: Callable[[Array], Array]
    ) -> Array:
        """Return the formula's value for `arrays` without units, which `average` averages."""
        components = self.evaluate_components(lambda name: Quantity(arrays[name]))
        return self.combine_means([Quantity(average(c.values)) for c in components]).values

    def combine_means(self, means: Sequence[Quantity]) -> Quantity:
        """Return the value of the formula, given the `means` of its components."""
        if not self.has_means:
            return means[0]

        def resolve_mean(node: Node) -> Quantity | None:
            if isinstance(node, Call) and node.name == _MEAN:
                return means[self.components.index(node.operands[0])]
            return None

        return _evaluate_node(self.root, resolve_mean)


@lru_cache
def parse_expression(text: str) -> Expression:
    """Parse `text`, or raise `InputError` with the cause."""
    try:
        root = _parse_tree(text)
    except InputError as error:
        if _COLUMN_NAME_PATTERN.fullmatch(text) and len(text) <= MAX_TOKEN_COUNT:
            return Expression(text, (text,))
        raise InputError(f"{text!r:.80} is not a valid expression: {error}") from None
    operands = [call.operands[0] for call in _find_means(root)]
    if any(_find_means(operand) for operand in operands):
        raise InputError(f"{text!r:.80} has one mean(...) inside another.")
    if not all(_count_variables(operand) for operand in operands or [root]):
        raise InputError(f"{text!r:.80} averages no variable. Write the name 1990 as `1990`.")
    if operands and sum(map(_count_variables, operands)) < _count_variables(root):
        raise InputError(f"{text!r:.80} uses mean(...), so every variable must be inside one.")
    return Expression(root, tuple(dict.fromkeys(operands or [root])))


def quote_if_invalid(text: str) -> str:
    """Return `text` if it is an expression, and else quoted as the name of one variable."""
    try:
        parse_expression(text)
    except InputError:
        return f"`{text}`"
    return text


def rename_variables(text: str, new_names: Mapping[str, str]) -> str:
    """Return the expression `text` with its variables renamed to `new_names`."""

    def replace_token(token: re.Match[str]) -> str:
        name = token["name"] or token["quoted_name"]
        return token[0].replace(name, new_names.get(name, name)) if name else token[0]

    return _TOKEN_PATTERN.sub(replace_token, text)


def _parse_tree(text: str) -> Node:
    """Parse with Python's grammar, after replacing each name and number by a placeholder."""
    tokens = list(_TOKEN_PATTERN.finditer(text))
    if "".join(token[0] for token in tokens) != text.rstrip():
        raise InputError("expected names, numbers, + - * / ** and parentheses.")
    if len(tokens) > MAX_TOKEN_COUNT:
        raise InputError(f"it has more than the limit of {MAX_TOKEN_COUNT} tokens.")
    words = [token["operator"] or f"_{index}" for index, token in enumerate(tokens)]
    try:
        tree = ast.parse(" ".join(words), mode="eval")
    except SyntaxError:
        raise InputError("an operator, operand or parenthesis is missing.") from None
    return _convert_node(tree.body, dict(zip(words, tokens, strict=True)))


def _convert_node(node: ast.expr, tokens: dict[str, re.Match[str]]) -> Node:
    match node:
        case ast.Name(placeholder):
            token = tokens[placeholder]
            if not token["number"]:
                return token["name"] or token["quoted_name"]
            units = (token["units"] or "").strip()
            return Quantity(float(token["number"]), units, is_bare_number=not units)
        case ast.UnaryOp(operator, operand):
            name, operands = _OPERATOR_NAMES[type(operator)], [operand]
        case ast.BinOp(left, operator, right):
            name, operands = _OPERATOR_NAMES[type(operator)], [left, right]
        case ast.Call(ast.Name(placeholder), operands, []):
            name = (tokens[placeholder]["function"] or "").lower()
        case _:
            raise InputError("a comma or parenthesis is misplaced.")
    if name not in _FUNCTION_NAMES and isinstance(node, ast.Call):
        raise InputError(f"the functions are {', '.join(_FUNCTION_NAMES)}.")
    if (name, len(operands)) not in {*OPERATIONS, (_MEAN, 1)}:
        raise InputError(f"{name} does not take {len(operands)} arguments.")
    return Call(name, tuple(_convert_node(operand, tokens) for operand in operands))


def _evaluate_node(node: Node, resolve: Callable[[Node], Quantity | None]) -> Quantity:
    """Evaluate `node`. `resolve` returns the value of each input, and None for other nodes."""
    if value := resolve(node):
        return value
    if isinstance(node, Quantity):
        return node
    assert isinstance(node, Call)
    operands = [_evaluate_node(operand, resolve) for operand in node.operands]
    with np.errstate(all="ignore"):  # An undefined result is a missing value.
        return OPERATIONS[node.name, len(operands)](*operands)


def _iterate_nodes(node: Node) -> Iterator[Node]:
    yield node
    for operand in node.operands if isinstance(node, Call) else ():
        yield from _iterate_nodes(operand)


def _find_means(root: Node) -> list[Call]:
    return [node for node in _iterate_nodes(root) if isinstance(node, Call) and node.name == _MEAN]


def _count_variables(root: Node) -> int:
    return sum(isinstance(node, str) for node in _iterate_nodes(root))
