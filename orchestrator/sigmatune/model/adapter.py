"""The adapter contract.

An adapter subclasses `InProcessModel` or `ExternalModel` and registers the subclass in the
entry-point group `sigmatune.models`. Model time is in seconds, or in the model's own units if
`Model.step` is a float.
"""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from sigmatune._support.durations import to_model_time
from sigmatune._support.errors import resolve_name
from sigmatune._support.toml_io import ConfigModel, add_error_context
from sigmatune._support.types import Array
from sigmatune.observations.gaps import MissingDataMask
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Observations, center_windows
lazy from sigmatune.observations.reduction import reduce_output
lazy from sigmatune.observations.run_windows import RunWindowSelector
lazy from sigmatune.observations.windows import (
    WindowSelector,
    select_all_records,
    select_each_record,
)

_ENTRY_POINT_GROUP = "sigmatune.models"
TRIAL_STEP_COUNT = 12
"""Enough steps for most parameters to change the output, and few enough to be cheap."""
State = Path | list[float]
"""A model state: a file or directory for an external model, a vector for an in-process one."""


@dataclass(frozen=True)
class Run:
    """The specification of one model trajectory. Times are model time since its start."""

    parameters: Mapping[str, float]
    """Parameter values by name, in physical units."""
    length: float
    """The total length, including spin-up."""
    discard: float | None
    """The spin-up that means exclude. If None, the final state is observed instead of a mean."""
    observe: Sequence[ObservationSpec]
    seed: int
    """Determines the initial perturbation and any stochastic forcing."""
    start: State | None = None
    """The initial state. If None, the model generates one from `seed`."""
    windows: int = 1
    """The number of equal windows from `discard` to `length`, each with its own mean."""
    keep_states: bool = False
    """Whether `Result.states` must hold the state at each of `window_ends`."""
    gaps: Mapping[str, MissingDataMask] = field(default_factory=dict)
    """By label, the points that a format 1 campaign's target lacks. `reduce` excludes them."""
    sampled: bool = False
    """Whether each window yields the values at its end instead of its mean."""
    references: Mapping[str, Path] = field(default_factory=dict)
    """By label, the file of the target's field, with which `reduce` aligns the output."""
    means_directory: Path | None = None
    """Where `reduce` keeps the time mean of each observed field, for later reductions."""
    has_optional_windows: bool = False
    """Whether one mean of the whole period will do, if the output does not divide into windows."""

    @property
    def instantaneous(self) -> bool:
        """Whether the observations are snapshots rather than time means."""
        return self.sampled or self.discard is None

    @property
    def window_ends(self) -> list[float]:
        """The model time at the end of each window."""
        start = self.discard or 0
        return [start + (self.length - start) * (i + 1) / self.windows for i in range(self.windows)]

    def reduce(self, files: Sequence[Path], dated: bool = True) -> Observations:
        """Reduce the NetCDF or table `files` that this run wrote to its observations.

        `dated` is false if model time has no unit. Raises InputError if `files` lack a variable
        or do not cover the windows.
        """
        day = 86400 if dated else 1
        discard = None if self.discard is None else self.discard / day
        selector = RunWindowSelector(
            self.length / day, discard, self.windows, self.sampled, self.has_optional_windows
        )
        return self._reduce_output(files, selector, replace(selector, window_count=1))

    def reduce_windows(self, files: Sequence[Path]) -> Observations:
        """Reduce `files` that hold exactly one record for each window, whatever its time."""
        return self._reduce_output(files, select_each_record, select_all_records)

    def _reduce_output(
        self, files: Sequence[Path], by_window: WindowSelector, whole_period: WindowSelector
    ) -> Observations:
        """Reduce `files` to windows whose mean is each observation's value over the period."""
        options = self.references, self.gaps, self.means_directory
        observed = reduce_output(files, self.observe, by_window, *options)
        if self.windows > 1 and not self.instantaneous:
            specs = [spec for spec in self.observe if not spec.is_linear_in_time]
            for label, period in reduce_output(files, specs, whole_period, *options).items():
                observed[label] = center_windows(observed[label], period)
        return observed


@dataclass(frozen=True)
class Result:
    """The output of one run."""

    observed: Observations
    """A `Series` for each of `Run.observe`, by label, as `Run.reduce` returns."""
    states: Sequence[State] = ()
    """One for each window if `Run.keep_states`. Paths must be inside a segment's directory."""


class Settings(ConfigModel):
    """The `[model]` table. An adapter adds its own keys in a subclass."""

    adapter: str


class Model[S: Settings](ABC):
    """The part of the contract that in-process and external models share."""

    settings_type: type[S]
    """The class that validates the `[model]` table. Its instance is `self.settings`."""
    saves_states: ClassVar[bool] = True
    """Whether `Run.keep_states` is supported. A twin experiment's short runs require it."""
    can_warm_start: ClassVar[bool] = False
    """Whether the model's climate is stationary, and a long run may begin at the end state of a
    run with other parameters. `auto` then makes shortened runs while it is far from the answer."""
    unsupported_observe_keys: ClassVar[Sequence[str]] = ()
    """The keys of `[[observe]]` that the model's output does not support."""

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def step(self) -> timedelta | float:
        """The interval of which every run length is a multiple. A float if time has no unit."""

    @property
    def parameter_names(self) -> Sequence[str] | None:
        """The names of the tunable parameters, or None if any name is accepted."""
        return None

    @property
    def variables(self) -> Sequence[str] | None:
        """The observable variables, or None if they are known only from the output."""
        return None

    def convert_length(self, length: Any) -> Any:
        """Return the user's `length` as a fixed duration, if it depends on the model's calendar."""
        return length

    def places(self, parameters: Collection[str]) -> Mapping[tuple[str, str], str]:
        """Map each (input file, variable) to the one of `parameters` that sets it, for reports."""
        return {("", name): name for name in parameters}

    def read_default(self, name: str, paths: Mapping[str, str]) -> float | None:
        """Return the value of the parameter `name` in a run that does not set it, if it is known.

        `paths` is the site's [paths] table. `--from` needs it for an added or removed parameter.
        """
        return None

    def inputs(self, paths: Mapping[str, str]) -> Sequence[Path]:
        """Return the user's files that define the model. A campaign stops if one changes.

        `paths` is the site's [paths] table, for `find_files`. Called after `install`.
        """
        return ()

    @property
    def takes_states(self) -> bool:
        """Whether `Run.start` is supported."""
        return self.saves_states

    @property
    def default_observe(self) -> Sequence[ObservationSpec]:
        """The observations of an experiment that has no `[[observe]]`."""
        return [ObservationSpec(variable=name) for name in self.variables or ()]


class InProcessModel[S: Settings](Model[S]):
    """A cheap model that the driver calls directly, without run directories or jobs."""

    @abstractmethod
    def simulate(self, runs: Sequence[Run]) -> list[Result]:
        """Return a result for each of `runs`, which differ only in parameters, seed and start.

        A run that becomes numerically unstable yields NaN observations and must not raise.
        """

    def stepper(
        self, parameters: Sequence[Mapping[str, float]], length: float
    ) -> Callable[[Array], Array]:
        """Return a function that advances states by `length` without noise, for a Kalman filter.

        Its argument and result have shape (len(parameters), member_count, variable_count).
        """

        def advance_states(states: Array) -> Array:
            runs = [
                Run(values, length, None, [], 0, state, keep_states=True)
                for values, members in zip(parameters, states.tolist(), strict=True)
                for state in members
            ]
            final_states = [result.states[-1] for result in self.simulate(runs)]
            return np.reshape(np.array(final_states), states.shape)

        return advance_states


@dataclass(frozen=True)
class Toolchain:
    """The site's settings for building and running a model."""

    compiler: str
    """The MPI Fortran compiler command."""
    flags: Sequence[str]
    environment: Mapping[str, str]
    """The complete environment, after the site's modules and set-up commands."""
    cache: Path
    """A directory for build products that persists between campaigns."""
    paths: Mapping[str, str]
    """The site's [paths] table, for `sigmatune.model.find_files`."""


@dataclass(frozen=True)
class Segment:
    """One attempt at a run, from its latest restart to its end unless it is interrupted."""

    run: Run
    folder: Path
    """The command's working directory, initially empty."""
    ranks: int
    """One of the model's `rank_counts`."""
    toolchain: Toolchain
    launcher: Sequence[str]
    """The argv prefix that starts a program on this member's cores, if it `launches_itself`."""
    shared: Path
    """A scratch directory that runs share. The adapter creates it and the driver deletes it."""
    resume: Path | None
    """The directory of the earlier segment with the greatest `progress`, or None to start anew."""
    checkpoint_seconds: float
    """The suggested wall-clock interval between restart files."""
    fallback: int = 0
    """The 1-based index into the model's `fallbacks`, or 0 for its normal settings."""
    has_own_job: bool = False
    """Whether the member is alone in its batch job, so that any launcher may use all of it."""


@dataclass(frozen=True)
class Command:
    """A program that the site's launcher starts on every rank, unless it `launches_itself`."""

    argv: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables to add to `Toolchain.environment`."""
    stop_signal: signal.Signals = signal.SIGTERM
    """The signal that requests the program to write a restart and exit."""
    inactivity_timeout_seconds: float | None = None
    """The time without any file being written after which the program is killed as hung."""
    launches_itself: bool = False
    """Whether `argv` is run once, without the launcher, and starts its own ranks."""
    pre_run: Sequence[str] = ()
    """A serial command that runs before `argv`, in the same directory and without the launcher."""
    post_run: Sequence[str] = ()
    """A serial command that runs after `argv` has completed the run, before `collect`."""
    after_pre_run: Callable[[], None] | None = None
    """Called between `pre_run` and `argv`."""


@dataclass(frozen=True)
class Failure:
    """The reason that a command did not complete its run."""

    kind: Literal["failed", "unstable"]
    """An unstable run would fail again identically, so it is retried only with a fallback."""
    cause: str
    """A message for the user."""


class ExternalModel[S: Settings](Model[S]):
    """A model that runs as a program in a directory on a compute node.

    The driver calls `install`. Each attempt then calls `prepare`, runs the command, and calls
    `diagnose` and, on success, `collect`. Attempts use new instances in other processes, so
    only `settings`, `installation` and files carry information between calls.
    """

    fallbacks: ClassVar[Sequence[str]] = ()
    """More stable settings for retrying an unstable run, worded to follow "retried with"."""
    installation = ""
    """The return value of `install`, set before any method below it is called."""

    def install(self, toolchain: Toolchain, parameters: Collection[str]) -> str:
        """Build or verify the model before any run, and return a string for `installation`.

        `parameters` are the names that runs will set. Raise InputError to reject the model.
        """
        return ""

    @property
    def threads(self) -> int:
        """The number of OpenMP threads, and so of cores, of each rank."""
        return 1

    def list_trial_lengths(self, run: Run) -> Sequence[float]:
        """Return the lengths, up to that of the long `run`, that `check` tries until one works."""
        return [min(run.length, TRIAL_STEP_COUNT * to_model_time(self.step))]

    @abstractmethod
    def rank_counts(self, cores: int) -> Sequence[int]:
        """Return the candidate MPI rank counts on `cores` cores, ascending, or the required one."""

    def seconds(self, run: Run, ranks: int) -> float | None:
        """Estimate the wall-clock seconds of `run` on `ranks` ranks, or return None if unknown."""
        return None

    def validate_run(self, run: Run) -> None:
        """Raise InputError if the model cannot carry out `run`. `check` passes it the long run."""

    @abstractmethod
    def prepare(self, segment: Segment) -> Command:
        """Write the input files into `segment.folder` and return the command that runs there."""

    def diagnose(self, folder: Path, status: int, log: str) -> Failure | None:
        """Return why the command in `folder` failed, or None if it completed the run.

        `status` is its exit status and `log` is the tail of its standard output and error.
        """
        return Failure("failed", f"the model exited with status {status}") if status else None

    def progress(self, folder: Path) -> float:
        """Return the model time of the latest complete restart in `folder`, or 0 if it has none."""
        return 0

    @abstractmethod
    def collect(self, run: Run, folders: Sequence[Path]) -> Result:
        """Reduce the output of the finished `run`. `folders` has each segment's, in order."""


@cache
def _load_adapter(name: str) -> tuple[str, type[Model[Any]]]:
    """Return the registered name and class of the adapter `name`, ignoring case."""
    registered = entry_points(group=_ENTRY_POINT_GROUP)
    name = resolve_name(name, sorted(registered.names), "adapter")
    return name, registered[name].load()


def load_adapters() -> dict[str, type[Model[Any]]]:
    """Return every registered adapter class by name."""
    return dict(map(_load_adapter, sorted(entry_points(group=_ENTRY_POINT_GROUP).names)))


def load_model(table: Mapping[str, Any], key: str = "model") -> Model[Any]:
    """Create the model that a `[model]` `table` describes. `key` names the table in errors."""
    with add_error_context(f"{key}.adapter"):
        name, adapter = _load_adapter(str(table.get("adapter", "")))
    return adapter(adapter.settings_type.parse({**table, "adapter": name}, key))
