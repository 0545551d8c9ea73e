"""The form in which every reader presents a file: named variables that are read on demand."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array

MAX_RECORD_VALUE_COUNT = 150_000_000
"""The most values that are read at once. A quarter-degree ocean with 75 levels has 116 million."""

_LAND_MODEL_PATTERN = re.compile(r"(Community|E3SM) (Land|Terrestrial Systems) Model")


@dataclass(frozen=True)
class Variable:
    name: str
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    attributes: Mapping[str, Any]
    read: Callable[[Any], Any]
    """Returns the decoded values at a NumPy index, with NaN where one is missing."""

    @classmethod
    def from_array(
        cls, name: str, dimensions: tuple[str, ...], values: Any, attributes: Mapping[str, Any]
    ) -> Variable:
        """Wrap `values` that are already in memory."""
        return cls(name, dimensions, values.shape, attributes, values.__getitem__)

    def read_numbers(self) -> Array:
        """Return all the values in double precision."""
        if (size := math.prod(self.shape)) > MAX_RECORD_VALUE_COUNT:
            raise InputError(
                f"{self.name} has {size:,} values, over the limit of {MAX_RECORD_VALUE_COUNT:,}."
            )
        values = np.asarray(self.read(...))
        if values.dtype.kind not in "fiub":
            raise InputError(f"{self.name} is not numeric.")
        return values.astype(float)

    def read_labels(self) -> list[Any]:
        """Return the numbers or strings along the first dimension, joining characters."""
        values = np.asarray(self.read(...))
        if values.dtype.kind == "S":
            rows = values.reshape(len(values), -1)
            return [row.tobytes().decode(errors="replace").strip("\0 ") for row in rows]
        return values.ravel().tolist()

    def get_text(self, attribute: str) -> str:
        """Return the text of `attribute`, or "" if it is absent."""
        return str(self.attributes.get(attribute, "")).strip()


@dataclass(frozen=True)
class Dataset:
    variables: Mapping[str, Variable]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_from_land_model(self) -> bool:
        """Whether CLM or ELM wrote it, whose values are means over the land in each cell."""
        return bool(_LAND_MODEL_PATTERN.search(str(self.attributes.get("source", ""))))

    def find_variable(self, *names: str) -> Variable | None:
        """Return the first of `names` that exists, ignoring letter case if that is unambiguous."""
        for name in names:
            if name in self.variables:
                return self.variables[name]
        for name in names:
            matches = [key for key in self.variables if key.casefold() == name.casefold()]
            if len(matches) == 1:
                return self.variables[matches[0]]
        return None

    def find_bounds(self, coordinate: Variable) -> Variable | None:
        """Return the variable that holds the cell bounds of `coordinate`, if there is one."""
        name = coordinate.get_text("bounds") or coordinate.get_text("climatology")
        for candidate in (name, f"{coordinate.name}_bnds", f"{coordinate.name}_bounds"):
            bounds = self.variables.get(candidate)
            if bounds and bounds.shape and bounds.shape[:-1] == coordinate.shape:
                return bounds
        return None
