"""A campaign's status as sentences and tables. `status` is what `get_status` returns."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

_STOP_REASONS = {
    "converged": "it has converged",
    "stalled": "the fit has stopped improving",
    "completed": "every point of the design has been run",
}
_MAX_DIGITS = 6
_MAX_POSITIONAL = 1e6
"""A smaller number is written without an exponent."""
_EXPONENT_PATTERN = re.compile(r"(?:(?<=[a-z])|(?<=[A-Z])(?=[-^*]))(?:\^|\*\*)?(-?\d)(?![\w.])")
"""A digit directly after a capital is not one, as in CO2."""
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_UNIT_SYMBOLS = frozendict({"1": "", "degC": "°C"})


def format_number(value: float, digit_count: int, flags: str = "") -> str:
    """Return `value` with `digit_count` significant digits, as 4600 rather than 4.6e+03.

    `flags` are those of a format specification: "+" for a sign, "z#" to keep trailing zeros.
    """
    text = f"{value:{flags}.{digit_count}g}"
    if "e+" in text and abs(float(text)) < _MAX_POSITIONAL:
        text = f"{float(text):{flags}.0f}"
    return text.rstrip(".").replace(".e", "e")


def format_units(units: str) -> str:
    """Return `units` with superscript exponents, or "" if they are dimensionless."""
    if units[:1].isdigit() and units != "1":  # a factor such as 1e-3 is clearer as it is written
        return units
    text = _EXPONENT_PATTERN.sub(lambda match: match[1].translate(_SUPERSCRIPTS), units)
    return _UNIT_SYMBOLS.get(units, text)


def append_units(text: str, units: str) -> str:
    """Return `text`, followed by any `units` in parentheses."""
    return f"{text} ({symbols})" if (symbols := format_units(units)) else text


def format_significant(value: float, sd: float | None) -> str:
    """Return `value` with as many digits as its uncertainty `sd` supports, or else four."""
    if not sd or not value:
        return format_number(value, 4)
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(sd)) + 2
    return format_number(value, min(_MAX_DIGITS, max(1, digits)), "#")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_summary(status: Mapping[str, Any]) -> list[str]:
    """Return the sentences that give the state, cost, verdict and misfit in `status`."""
    sentences = [_format_state(status), _format_cost(status), *status["verdict"]]
    if (misfit := status["misfit"]) is not None:
        sentences.append(
            f"Misfit at the estimate: {format_number(misfit, 2)} (1 is the noise level)."
        )
    return sentences


def format_member_counts(members: Sequence[Mapping[str, Any]]) -> str:
    """Return how many of `members` are in each state, or "" if there are none."""
    counts = Counter(member["state"] for member in members)
    listing = ", ".join(f"{count} {state}" for state, count in counts.items())
    return listing and f"Members: {listing}."


def format_table(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the lines of a left-aligned table, whose `columns` map headings to cells."""
    padded_columns = []
    for heading, cells in columns.items():
        width = max(map(len, [heading, *cells]))
        padded_columns.append([cell.ljust(width) for cell in (heading, *cells)])
    return ["  ".join(row).rstrip() for row in zip(*padded_columns, strict=True)]


def build_estimate_table(
    status: Mapping[str, Any], truth: Mapping[str, float]
) -> dict[str, list[str]]:
    """Return the columns that show the estimate in `status`, beside any `truth`."""
    estimate, sd, sampling = status["estimate"], status["sd"] or {}, status["sampling"] or {}
    columns = {"parameter": list(estimate)}
    columns["estimate"] = [format_significant(estimate[name], sd.get(name)) for name in estimate]
    if sd:
        columns["sd"] = [format_number(sd[name], 2) for name in estimate]
    for key, heading, style in (("r_hat", "R-hat", ".3f"), ("ess", "effective size", ".0f")):
        if sampling.get(key, {}).keys() == estimate.keys():
            columns[heading] = [format(sampling[key][name], style) for name in estimate]
    if truth.keys() & estimate.keys():
        columns["truth"] = [f"{truth[name]:.6g}" if name in truth else "" for name in estimate]
        columns["error"] = [
            f"{value / truth[name] - 1:+z.2%}" if truth.get(name) else ""
            for name, value in estimate.items()
        ]
    return columns


def _format_state(status: Mapping[str, Any]) -> str:
    reason = _STOP_REASONS.get(status["stop_reason"]) or status["message"] or status["driver"]
    verb = "has" if status["state"] == "failed" else "is"
    ending = f": {reason.rstrip('.')}." if reason else "."
    return f"The campaign {verb} {status['state']}{ending}"


def _format_cost(status: Mapping[str, Any]) -> str:
    parts = [format_count(status["sampling"]["steps"], "step")] if status["sampling"] else []
    if status["imported_runs"]:
        parts.append(format_count(status["imported_runs"], "imported run"))
    for name, run_count in status["runs"].items():
        if run_count:
            rounds = format_count(status["rounds"][name], "round")
            parts.append(f"{format_count(run_count, f'{name} run')} in {rounds}")
    return ", ".join([*(parts or ["No runs"]), f"{status['core_hours']:.2g} core-hours."])
