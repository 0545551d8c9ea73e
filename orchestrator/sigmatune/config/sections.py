"""The tables of the experiment file, apart from `[model]`, `[parameters]` and `[[observe]]`."""

from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from sigmatune._support.durations import Duration
from sigmatune._support.toml_io import ConfigModel, PathPattern
from sigmatune.inference.designs import DesignKind

DEFAULT_ENSEMBLE_SIZE = 30
MIN_WINDOWS = 8
"""The fewest windows, years or epochs from which a covariance is estimated."""


class TruthSettings(ConfigModel):
    """A twin experiment: the targets come from a run at known parameters."""

    parameters: dict[str, float]
    model: dict[str, Any] = {}
    """The keys of `[model]` that differ for the truth run."""
    length: Duration | None = None
    """By default `long.length`."""
    windows: int = Field(20, ge=MIN_WINDOWS, le=1000)
    """The maximum number of equal parts of the run, which give the noise and the start states."""
    short_parameters: dict[str, float] = {}
    """The parameters that differ for the short targets, to study a bias."""
    short_noise: float = Field(0, ge=0)
    """Noise added to the short targets, as a fraction of each observation's root mean square."""
    start_noise: float = Field(0, ge=0)
    """Standard deviation of the error in the start states of a model that runs in process."""


class LongSettings(ConfigModel):
    length: Duration
    discard: Duration | None = None
    """The spin-up that is excluded from the time means."""


class ConfigurationSettings(ConfigModel):
    """Another way to make long runs with the same parameters, such as a warmed climate."""

    model: dict[str, Any] = {}
    """The keys of `[model]` that differ."""
    long: dict[str, Any] = {}
    """The keys of `[long]` that differ."""


class ForecastFiles(ConfigModel):
    start: PathPattern
    """A state that the model can start from."""
    target: PathPattern
    """A file whose last record is the true state, `short.length` later."""


class ShortSettings(ConfigModel):
    length: Duration
    forecasts: list[ForecastFiles] = Field([], max_length=1000)
    """The start states and targets of short runs, if there is no truth run to produce them."""
    states: int | None = Field(None, ge=1, le=1000)
    """The number of start states from which each point is run. The method sets the default."""
    noise: float = Field(1e-7, gt=0)
    """For the fixed schedules, as a fraction of each observation's root mean square."""


class MethodSettings(ConfigModel):
    name: Annotated[str, StringConstraints(to_lower=True)] = "uki"
    schedule: Literal["auto", "ergodic", "alternating", "block", "pretune"] = "auto"
    members: int | None = Field(None, ge=3, le=10_000)
    """Under `auto`, the runs in a long round: more of them give fewer rounds. Also the size of a
    `design`, and of an `etki` or `eppes` ensemble, which is 30 by default."""
    design: DesignKind | None = None
    """For `design`: how its `members` points are chosen. By default `latin-hypercube`."""
    block: int = Field(3, ge=1)
    """The number of consecutive short, and then long, rounds under `block`."""
    process_noise: Literal["current", "prior"] = "current"
    """What a fixed schedule adds to the search covariance each round. The paper adds the prior."""
    chains: int = Field(4, ge=1, le=1000)
    """The number of parallel chains, which share their adaptation."""
    early_rejection: bool = True
    """Whether `am` stops a run between `likelihood.parts` once it cannot be accepted."""
    batch: int | None = Field(None, ge=1, le=1000)
    """The maximum runs in one refinement of `la-mcmc`. By default (N + 1) (N + 2) / 2, or 10."""

    @property
    def ensemble_size(self) -> int:
        """The size of an `etki` or `eppes` ensemble."""
        return self.members or DEFAULT_ENSEMBLE_SIZE


class LikelihoodSettings(ConfigModel):
    """How `am`, `dram` and `la-mcmc` compare a long run with the target."""

    name: Literal["gaussian", "correlation", "filter"] = "gaussian"
    parts: int = Field(1, ge=1, le=1000)
    """For `gaussian`: equal parts of the run, each of which is compared with the target."""
    samples: int = Field(1000, ge=1, le=1_000_000)
    """For the others: equally spaced times after `long.discard`, in all members together."""
    members: int = Field(1, ge=1, le=10_000)
    """For `correlation`: the number of runs that are pooled into one sample."""
    epochs: int = Field(40, ge=MIN_WINDOWS, le=1000)
    """The number of training samples, or their maximum if they come from a target's files."""
    training: Literal["series", "ensemble", "members"] = "series"
    """Whether a twin's epochs are parts of one run, a run each, or pooled members as a sample
    is. In the first two cases, the members of a sample start at the truth's states."""
    radii: int = Field(10, ge=2, le=200)
    """The number of radii for each `[[observe]]`."""
    noise: float = Field(0, ge=0)
    """The relative measurement error that is added to simulated values."""
    model_error: float = Field(0, ge=0)
    """For `filter`: the standard deviation that each variable gains between two samples."""

    @property
    def uses_time_means(self) -> bool:
        return self.name == "gaussian"

    @property
    def window_count(self) -> int:
        """The number of parts or samples into which one long run is divided."""
        return self.parts if self.uses_time_means else self.samples // self.members


class BudgetSettings(ConfigModel):
    long_runs: int = Field(100, ge=0)
    rounds: int | None = Field(None, ge=0)
    """Long and short rounds together."""
    steps: int = Field(10_000, ge=1, le=10_000_000)
    """Steps of each chain, half of which are warm-up. For `eppes`, the number of forecasts."""
    core_hours: float | None = Field(None, gt=0)
    default_run: bool | None = None
    """Whether an optimizer ends with a full-length run at the start, if it has made none, for the
    report to compare with. By default it does if any observation is held out."""
    keep: Literal["best", "all"] = "best"
    """Which members' output stays on disk. Failed members always keep their logs."""
