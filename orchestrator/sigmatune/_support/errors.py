"""User-facing errors, each printed as one paragraph without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class SigmatuneError(Exception):
    """The base class of user-facing errors. The command exits with `exit_status`."""

    exit_status = 1


class InputError(SigmatuneError):
    """An input file, an option or the machine's configuration is invalid."""

    exit_status = 2


class CampaignError(SigmatuneError):
    """The campaign cannot continue until the cause is fixed. Its state is preserved."""


class Interrupted(SigmatuneError):
    """The driver stopped for a reason outside the campaign. The campaign can be resumed."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `name`, or lists them all."""
    by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(name.casefold(), by_casefold, n=1):
        return f"Did you mean {by_casefold[matches[0]]!r}?"
    return f"The choices are {', '.join(by_casefold.values())}."


def resolve_name(name: str, choices: Iterable[str], kind: str) -> str:
    """Return the one of `choices` that equals `name`, ignoring case if there is no exact match.

    Raises InputError otherwise. `kind` is the noun for a choice in its message.
    """
    choices = list(choices)
    if name in choices:
        return name
    matches = [choice for choice in choices if choice.casefold() == name.casefold()]
    if len(matches) != 1:
        raise InputError(f"there is no {kind} {name!r}. {format_suggestion(name, choices)}")
    return matches[0]
