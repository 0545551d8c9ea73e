"""Whether the long runs of an earlier experiment are valid runs of a changed one."""

import re
from collections.abc import Mapping, Set
from datetime import timedelta

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune.config.changes import Change, find_changes
from sigmatune.config.experiment import Experiment

_SECONDS_PER_YEAR = 365 * 86400
_MAX_SEASONAL_SHIFT_SECONDS = 31 * 86400
"""Averaging periods whose ends differ by more than a month cover different seasons."""
_PLACEHOLDER_PATTERN = re.compile(r"\{\{\s*(\w+)\s*(?::[^{}]*)?\}\}")
_NUMBER_PATTERN = r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"


def validate_compatibility(previous: Experiment, current: Experiment) -> None:
    """Raise `InputError`, with the cause, if the model or period of `previous` does not apply."""
    changed_names = previous.parameters.keys() ^ current.parameters.keys()
    shared_names = previous.variants.keys() & current.variants.keys()
    prefixes = ("model.", *(f"configurations.{name}." for name in shared_names))
    for change in find_changes(previous, current):
        section = change.key.partition(".")[0]
        if change.key == "likelihood.name":
            raise InputError(f"{change}.")
        if change.key.startswith(prefixes) and _find_constants(change, changed_names) is None:
            raise InputError(f"{change}.")
        if section == "long" and current.variants:
            raise InputError(f"{change}, and the experiment has configurations.")
        if section == "long":
            _validate_period(previous, current, change)


def find_stated_constants(previous: Experiment, current: Experiment) -> Mapping[str, float]:
    """Return the numbers that `[model]` states in place of each added or removed parameter."""
    names = previous.parameters.keys() ^ current.parameters.keys()
    changes = [item for item in find_changes(previous, current) if item.key.startswith("model.")]
    return {**(_find_constants(change, names) or {}) for change in changes}


def _find_constants(change: Change, names: Set[str]) -> dict[str, float] | None:
    """Return the numbers that `change` swaps for parameters in `names`, or None if it does more.

    There is no number if the model's default is swapped.
    """
    for setting, value in (change[1:], reversed(change[1:])):
        if isinstance(setting, str) and setting in names:
            if value is None:
                return {}
            if isinstance(value, int | float) and not isinstance(value, bool):
                return {setting: float(value)}
        elif constants := _match_placeholders(_join_words(setting), _join_words(value), names):
            return constants
    return None


def _join_words(command: object) -> str:
    return "\n".join(map(str, command)) if isinstance(command, list) else str(command)


def _match_placeholders(template: str, text: str, names: Set[str]) -> dict[str, float]:
    """Return the numbers that make `text` when they fill the `names` in `template`, if any do."""
    pattern, filled_names, position = "", [], 0
    for placeholder in _PLACEHOLDER_PATTERN.finditer(template):
        if placeholder[1] in names:
            pattern += re.escape(template[position : placeholder.start()]) + _NUMBER_PATTERN
            filled_names.append(placeholder[1])
            position = placeholder.end()
    if not (match := re.fullmatch(pattern + re.escape(template[position:]), text)):
        return {}
    pairs = set(zip(filled_names, map(float, match.groups()), strict=True))
    return dict(pairs) if len(pairs) == len({*filled_names}) else {}


def _validate_period(previous: Experiment, current: Experiment, change: Change) -> None:
    """Refuse the `change` of `[long]` unless means over both periods estimate the same climate."""
    old, new = previous.configurations[LONG], current.configurations[LONG]
    if (old.discard or 0) < (new.discard or 0):
        raise InputError("their means include some of the spin-up that long.discard now excludes.")
    if not current.likelihood.uses_time_means or current.likelihood.parts > 1:
        raise InputError(f"{change}.")
    lengths = (old.averaging_length, new.averaging_length)
    has_same_seasons = (
        not isinstance(new.model.step, timedelta)
        or new.model.can_warm_start
        or not any(length % _SECONDS_PER_YEAR for length in lengths)
        or max(abs(old.length - new.length), (old.discard or 0) - (new.discard or 0))
        <= _MAX_SEASONAL_SHIFT_SECONDS
    )
    for spec in new.observe:
        if spec.function or spec.statistic != "mean":
            raise InputError(f"{change}, and {spec.label!r} is not a time mean.")
        if spec.seasonal and not has_same_seasons:
            raise InputError(
                f"{change}, so they cover other seasons. Average over whole years or, if the "
                "model has no seasonal cycle, set observe.seasonal = false."
            )
