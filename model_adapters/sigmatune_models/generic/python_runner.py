"""The program that calls a user's function for one member of the `python` adapter.

Every member pays for its start-up, so it imports only the standard library.
"""

import inspect
import json
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
lazy import traceback

lazy from mpi4py import MPI

DATASET_NAME = "output.nc"
ARRAYS_NAME = "output.json"
ERROR_NAME = "error.txt"


def load_function(file: Path, name: str) -> Callable[..., Any]:
    """Return the function `name` of `file`, which may import the modules beside it."""
    sys.path.insert(0, str(file.parent))
    return runpy.run_path(str(file))[name]


def find_keywords(function: Callable[..., Any]) -> set[str]:
    """Return which of `length`, `seed` and `comm` the user's `function` names."""
    return {"length", "seed", "comm"} & set(inspect.signature(function).parameters)


def run_member(
    file: str, name: str, parameters: dict[str, float], keywords: dict[str, Any], ranks: int
) -> None:
    """Call the function `name` of `file`, and write its result on the first of `ranks` ranks."""
    function = load_function(Path(file), name)
    accepted = find_keywords(function)
    if "comm" in accepted or ranks > 1:
        keywords["comm"] = MPI.COMM_WORLD
    result = function(parameters, **{key: keywords[key] for key in accepted})
    if "comm" in keywords and keywords["comm"].rank != 0:
        return
    if hasattr(result, "data_vars"):
        result.to_netcdf(DATASET_NAME)
    elif isinstance(result, Mapping):
        Path(ARRAYS_NAME).write_text(json.dumps(dict(result), default=_convert_array))
    else:
        raise TypeError(f"expected a dict of arrays or an xarray Dataset, not {type(result)}")


def _convert_array(array: Any) -> Any:
    """Return `array`, from NumPy or a library like it, as nested lists."""
    return (array if hasattr(array, "tolist") else array.__array__()).tolist()


if __name__ == "__main__":
    try:
        run_member(*json.loads(sys.argv[1]))
    except Exception as error:
        Path(ERROR_NAME).write_text("".join(traceback.format_exception_only(error)).strip())
        raise
