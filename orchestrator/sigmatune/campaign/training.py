"""`training.nc`: the correlation likelihood's training features, kept for a resumed campaign."""

from contextlib import suppress
from pathlib import Path

from sigmatune._support.errors import InputError
from sigmatune._support.types import Array
from sigmatune.campaign.array_files import read_arrays, write_arrays


def write_training_features(path: Path, input_digest: str, features: Array) -> None:
    """Write `features` (pair, feature), computed from the inputs `input_digest`, to `path`."""
    variables = {"features": (("pair", "feature"), features), "inputs": (("one",), [input_digest])}
    write_arrays(path, variables)


def read_training_features(path: Path, input_digest: str) -> Array | None:
    """Return the features in `path`, or None if it is missing, corrupt or not of `input_digest`."""
    with suppress(InputError):
        arrays = read_arrays(path)
        if arrays["inputs"][0] == input_digest:
            return arrays["features"]
    return None
