"""Explicit schemas for stored dataclasses, so that renaming a Python field changes no file.

Each field declares its key in the file:

    @dataclass
    class Example:
        start_time: Annotated[float, Key("began")]
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any

from sigmatune._support.errors import InputError


@dataclass(frozen=True)
class Key:
    """The name under which a dataclass field is stored."""

    name: str


@cache
def get_stored_keys(record_type: Any) -> Mapping[str, str]:
    """Return the stored key of each field of the dataclass `record_type`, by field name."""
    keys = {}
    for field in fields(record_type):
        match getattr(field.type, "__metadata__", ()):
            case [Key(name)]:
                keys[field.name] = name
            case _:
                raise TypeError(f"{record_type.__name__}.{field.name} declares no stored Key.")
    return keys


def serialize_record(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `record`, by stored key."""
    return {key: getattr(record, name) for name, key in get_stored_keys(record.__class__).items()}


def deserialize_record[T](record_type: type[T], content: Mapping[str, Any], source: object) -> T:
    """Build a `record_type` from `content`, which was read from the file `source`.

    Unknown keys are ignored. A missing key takes the field's default, or raises `InputError`.
    """
    dataclass_type: Any = record_type
    keys, values = get_stored_keys(dataclass_type), {}
    for field in fields(dataclass_type):
        if (key := keys[field.name]) in content:
            values[field.name] = content[key]
        elif field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{source} is corrupt: the key {key!r} is missing.")
    return record_type(**values)
