"""The names in `[configurations]`, and their use in `observe.configuration`."""

import re
from collections.abc import Collection

from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.toml_io import add_error_context
from sigmatune.model import ObservationSpec
from sigmatune.observations.expressions import parse_expression, rename_variables

_NAME_PATTERN = re.compile(r"\w[\w-]{0,31}", re.ASCII)
"""A name becomes part of the names of directories and jobs."""
_RESERVED_NAMES = (LONG, SHORT, "check")


def validate_names(names: Collection[str]) -> None:
    """Raise `InputError` unless each of `names` can name a configuration."""
    taken_names = set(_RESERVED_NAMES)
    for name in names:
        if not _NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"configurations: {name!r:.80} must be 1 to 32 letters, digits, _ or -."
            )
        if name.lower() in taken_names:
            raise InputError(f"configurations: the name {name!r} is reserved or already in use.")
        taken_names.add(name.lower())


def resolve_configurations(spec: ObservationSpec, names: Collection[str]) -> ObservationSpec:
    """Return `spec` with its configurations spelled as in `names`, or with none if it is `long`."""
    if (text := spec.configuration) is None:
        return spec
    choices = [LONG, *names]
    with add_error_context("configuration"):
        if not text.isidentifier() and text.lower() in map(str.lower, choices):
            text = f"`{text}`"  # a name such as plus-4k
        expression = parse_expression(text)
        if expression.has_means:
            raise InputError("mean(...) belongs in variable.")
        used_names = expression.variable_names
        spellings = {name: resolve_name(name, choices, "configuration") for name in used_names}
        text = rename_variables(text, spellings)
        if spec.runs == SHORT and text != LONG:
            raise InputError('it is for long runs, so it cannot be used with runs = "short".')
    return spec.model_copy(update={"configuration": None if text == LONG else text})
