"""Installing a model inside a job, for sites whose login nodes may not compile."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sigmatune._support.atomic_io import write_json
from sigmatune._support.errors import InputError
from sigmatune.execution.placement import TaskContext
from sigmatune.model import ExternalModel, load_model
from sigmatune.worker.attempt import create_toolchain


def run_installation(
    context: TaskContext,
    model_table: Mapping[str, Any],
    parameter_names: Sequence[str],
    result_file: str,
) -> None:
    """Install the model of `model_table` for `parameter_names`, and write `result_file`.

    The file holds the adapter's `installation`, or the `error` if it rejected its input.
    """
    model = load_model(model_table)
    assert isinstance(model, ExternalModel)
    try:
        result = {"installation": model.install(create_toolchain(context.site), parameter_names)}
    except InputError as error:
        result = {"error": str(error)}
    write_json(Path(result_file), result)
