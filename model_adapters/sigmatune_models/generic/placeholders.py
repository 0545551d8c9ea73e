"""The named values of a run, and their substitution for `{{name}}` in text."""

import re
from collections.abc import Mapping
from datetime import timedelta

lazy import cftime

from sigmatune.model import InputError, format_suggestion
from sigmatune_models.namelist import Value

SECONDS_PER_UNIT = frozendict(seconds=1, hours=3600, days=86400, years=365 * 86400)
_DATE_FIELDS = ("year", "month", "day", "hour", "minute", "second")
DATE_NAMES = frozenset(
    f"{prefix}_{suffix}" for prefix in ("start", "end") for suffix in ("date", *_DATE_FIELDS)
)
_DATE = re.compile(r"(\d{1,4})-(\d\d?)-(\d\d?)(?:[T_ ](\d\d?):(\d\d)(?::(\d\d))?)?")
_MONTHS_OR_YEARS = re.compile(r"(?P<count>\d{1,6})\s*(?:mo(?:n|nths?)?|(?P<years>y|yrs?|years?))")
# Braces around other text, such as {{1, 2}, {3, 4}} in C, are not a placeholder.
_PLACEHOLDER = re.compile(
    r"\{\{\s*(?P<name>[^\W\d][^{}\n:]*?|\w+)(?::(?P<format>[^{}\n]*?))?\s*\}\}"
)
_UNBALANCED = re.compile(r"\{\{\s*(\w+)\s*(?:\}(?!\})|$)", re.MULTILINE)


def parse_date(text: str, calendar: str) -> cftime.datetime:
    """Return the date `text` in the CF `calendar`. Raise ValueError if there is none."""
    if not (match := _DATE.fullmatch(text.strip())):
        raise ValueError(f'start_date must have the form "1982-06-10", but is {text!r}')
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups())
    try:
        return cftime.datetime(year, month, day, hour, minute, second, calendar=calendar)
    except ValueError:
        raise ValueError(f"the date {text!r} is not in the {calendar} calendar") from None


def compute_month_span(start: cftime.datetime, month_count: int) -> timedelta:
    """Return the length of `month_count` calendar months, beginning with that of `start`."""
    years, month_index = divmod(start.month - 1 + month_count, 12)
    first_day = start.replace(day=1)
    return first_day.replace(year=start.year + years, month=month_index + 1) - first_day


def convert_calendar_length(text: str, start: cftime.datetime) -> timedelta | None:
    """Return `text`, whole months or years or an end date, as a span from `start`, or else None."""
    if match := _MONTHS_OR_YEARS.fullmatch(text.strip().lower()):
        return compute_month_span(start, int(match["count"]) * (12 if match["years"] else 1))
    if not _DATE.fullmatch(text.strip()):
        return None
    try:
        span = parse_date(text, start.calendar) - start
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if span < timedelta(0):
        raise InputError(f"{text} is before model.start_date.")
    return span


def count_months(start: cftime.datetime, length_seconds: float) -> int:
    """Return `length_seconds` as whole calendar months from `start`, or raise InputError."""
    span = timedelta(seconds=length_seconds)
    month_count = round(12 * span / compute_month_span(start, 12))
    if compute_month_span(start, month_count) == span:
        return month_count
    nearest = max(1, month_count)
    raise InputError(
        f"the model is given its length in months, but {span / timedelta(days=1):g} days from "
        f"{start.strftime('%Y-%m-%d')} are not whole months of the {start.calendar} calendar. "
        f'The nearest length is "{nearest} months".'
    )


def compute_date_values(start: cftime.datetime, length_seconds: float) -> dict[str, Value]:
    """Return each of `DATE_NAMES` for a run of `length_seconds` from `start`."""
    values: dict[str, Value] = {}
    for prefix, date in (("start", start), ("end", start + timedelta(seconds=length_seconds))):
        values[f"{prefix}_date"] = date.strftime("%Y-%m-%d")
        values |= {f"{prefix}_{field}": getattr(date, field) for field in _DATE_FIELDS}
    return values


def find_placeholders(text: str) -> list[str]:
    """Return the name in each placeholder of `text`."""
    return [match["name"] for match in _PLACEHOLDER.finditer(text)]


def get_value(name: str, values: Mapping[str, Value]) -> Value:
    """Return the entry `name` of `values`, or raise InputError with a suggestion."""
    if name not in values:
        raise InputError(f"there is no value named {name!r}. {format_suggestion(name, values)}")
    return values[name]


def fill_placeholders(text: str, values: Mapping[str, Value]) -> str:
    """Replace each `{{name}}` or `{{name:format}}` in `text` with its entry of `values`."""

    def format_placeholder(match: re.Match[str]) -> str:
        try:
            return format(get_value(match["name"], values), match["format"] or "")
        except ValueError as error:
            raise InputError(f"{match[0]} has an invalid format: {error}.") from None

    for match in _UNBALANCED.finditer(text):
        if match[1] in values:
            raise InputError(f"the placeholder {match[0]} must end with two closing braces.")
    return _PLACEHOLDER.sub(format_placeholder, text)
