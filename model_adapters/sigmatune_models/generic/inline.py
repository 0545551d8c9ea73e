"""The `python-inline` adapter: a cheap Python function that the driver calls directly."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from sigmatune.model import (
    Array,
    CampaignError,
    InProcessModel,
    InputError,
    PathPattern,
    Result,
    Run,
    Series,
    Settings,
)
from sigmatune_models.arrays import UNSUPPORTED_OBSERVE_KEYS, evaluate_observation
from sigmatune_models.generic.dependencies import find_imported_files
from sigmatune_models.generic.python_runner import find_keywords, load_function


class InlineSettings(Settings):
    file: PathPattern
    function: str = "run"
    """It takes `parameters`, and whichever of `length` and `seed` it names."""
    step: float = Field(1, gt=0)


class InlineModel(InProcessModel[InlineSettings]):
    settings_type = InlineSettings
    saves_states = False
    unsupported_observe_keys = UNSUPPORTED_OBSERVE_KEYS

    @property
    def step(self) -> float:
        return self.settings.step

    def inputs(self, paths: Mapping[str, str]) -> Sequence[Path]:
        return find_imported_files(Path(self.settings.file))

    def simulate(self, runs: Sequence[Run]) -> list[Result]:
        return [self._simulate_run(run) for run in runs]

    @cached_property
    def _function(self) -> tuple[Callable[..., Any], set[str]]:
        """The user's function, and the keywords that it takes."""
        file = Path(self.settings.file)
        _unload_sibling_modules(file)
        try:
            function = load_function(file, self.settings.function)
            return function, find_keywords(function) - {"comm"}
        except Exception as error:  # the file is the user's
            raise InputError(f"model.file: {file}: {error!r}") from error

    def _simulate_run(self, run: Run) -> Result:
        """Call the function for `run`, and reduce the arrays that it returns."""
        function, accepted = self._function
        keywords = {"length": run.length, "seed": run.seed}
        names = {name for spec in run.observe for name in spec.variable_names}
        try:
            output = function(dict(run.parameters), **{key: keywords[key] for key in accepted})
            arrays = {name: np.asarray(output[name], float) for name in names}
        except Exception as error:  # the function is the user's
            raise CampaignError(f"{self.settings.file}: {error!r}") from error
        windows = {name: self._split_series(name, array, run) for name, array in arrays.items()}

        def reduce_rows(rows: Array) -> Array:
            return rows[:, -1] if run.instantaneous else rows.mean(1)

        period = {name: rows.reshape(1, -1, rows.shape[-1]) for name, rows in windows.items()}
        observed = {}
        for spec in run.observe:
            whole = None if run.instantaneous or spec.is_linear_in_time else period
            values, axes = evaluate_observation(windows, spec, reduce_rows, whole)
            observed[spec.label] = Series(values, axes, spec.units or "")
        return Result(observed)

    def _split_series(self, name: str, series: Array, run: Run) -> Array:
        """Split `series`, a number or a row for each step, into (window, step, component)."""
        step_count = round(run.length / self.step)
        if series.ndim and len(series) != step_count:
            raise InputError(
                f"{name} has {len(series)} rows. Expected {step_count}, one for each step."
            )
        first_step = round((run.discard or 0) / self.step)
        rows = series[first_step:] if series.ndim else np.full(run.windows, series)
        return rows.reshape(run.windows, len(rows) // run.windows, -1)


def _unload_sibling_modules(file: Path) -> None:
    """Unload the modules that `file` imports from its directory, which may since have changed."""
    directory = file.resolve().parent
    siblings = {
        module.relative_to(directory).parts[0].removesuffix(".py")
        for module in find_imported_files(file)[1:]
        if module.is_relative_to(directory)
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in siblings]:
        del sys.modules[name]
