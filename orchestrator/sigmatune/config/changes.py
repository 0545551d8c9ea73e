"""The differences between two experiments."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sigmatune.config.experiment import Experiment


class Change(NamedTuple):
    key: str
    """The dotted key, such as "observe[1].weight"."""
    previous: Any
    current: Any

    def __str__(self) -> str:
        previous, current = ("unset" if value is None else value for value in self[1:])
        return f"{self.key} was {previous} and is now {current}"


def find_changes(previous: Experiment, current: Experiment) -> list[Change]:
    """Return the keys in which `current` differs from `previous`, apart from `[budget]`."""
    previous_values, current_values = (
        dict(_iterate_leaves(experiment.to_table() | {"budget": {}}))
        for experiment in (previous, current)
    )
    if previous.method.ensemble_size == current.method.ensemble_size:  # a default, stated or not
        for values in (previous_values, current_values):
            values.pop("method.members", None)
    changes = [
        Change(key, previous_values.get(key), current_values.get(key))
        for key in previous_values | current_values
        if previous_values.get(key) != current_values.get(key)
    ]
    previous_order, current_order = list(previous.parameters), list(current.parameters)
    if not changes and previous_order != current_order:
        return [Change("parameters", previous_order, current_order)]
    return changes


def _iterate_leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each leaf of `node`, which is the table at `key`."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _iterate_leaves(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, list) and node and isinstance(node[0], dict):
        for number, value in enumerate(node, 1):
            yield from _iterate_leaves(value, f"{key}[{number}]")
    else:
        yield key, node
