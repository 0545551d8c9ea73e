"""The methods, by the name that `method.name` gives. Nothing else branches on that name.

To add a method, write it in `sigmatune.inference` and give it an entry in `METHODS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.toml_io import add_error_context
from sigmatune._support.types import Array
from sigmatune.config.experiment import Experiment
from sigmatune.config.sections import MethodSettings, ShortSettings
from sigmatune.inference.designs import DEFAULT_DESIGN, Design, draw_design, get_default_size
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.kalman.update import EnsembleDesign
from sigmatune.inference.method import Optimizer
from sigmatune.inference.parameter_space import ParameterSpace
lazy from sigmatune.inference.auto.schedule import AutoSchedule
lazy from sigmatune.inference.exploration.history_matching import HistoryMatching, get_wave_size
lazy from sigmatune.inference.kalman.etki import RandomSubspaceDesign
lazy from sigmatune.inference.kalman.schedules import FixedSchedule
lazy from sigmatune.inference.kalman.uki import SigmaPointDesign
lazy from sigmatune.inference.mcmc.eppes import Eppes
lazy from sigmatune.inference.mcmc.la_mcmc import LocalApproximation, get_default_batch_size
lazy from sigmatune.inference.mcmc.metropolis import Metropolis
lazy from sigmatune.inference.mcmc.sampler import Density, Sampler

_AUTO_START_STATES = 10
"""Enough independent forecasts to estimate their error."""
_CHAIN_NARROWING = 10
"""A chain's first proposal is this much narrower than the prior, because adaptation widens it."""


@dataclass(frozen=True)
class ShortRunPolicy:
    """How a method uses `[short]`."""

    required_by: str | None = None
    """The key whose value makes `[short]` necessary."""
    default_state_count: int | None = 1
    """The number of a truth run's start states to use. None means all."""


@dataclass(frozen=True)
class OptimizerSpec:
    """A method that seeks the best fit, and decides by itself when to stop."""

    create: Callable[[MethodSettings, InverseProblem, ShortSettings | None], Optimizer[Any]]
    get_ensemble_size: Callable[[MethodSettings, int], int]
    """The usual number of points in a round, given the number of parameters."""
    get_short_run_policy: Callable[[MethodSettings], ShortRunPolicy | None] = lambda _: None
    needs_bounds: bool = False
    """Whether every parameter must have both bounds."""


@dataclass(frozen=True)
class SamplerSpec:
    """A method that draws for `budget.steps` steps."""

    create: Callable[[MethodSettings, Density], Sampler[Any]]
    get_ensemble_size: Callable[[MethodSettings, int], int]
    get_short_run_policy: Callable[[MethodSettings], ShortRunPolicy | None] = lambda _: None
    has_chains: bool = True
    """Whether the draws are Markov chains on a `[likelihood]`, or else a path over forecasts."""
    rounds_per_step: int | None = None
    """The most that a step takes, if every step needs runs."""

    def get_initial_covariance_sqrt(self, parameter_scales: Array) -> Array:
        """Return a square root of the first proposal's covariance."""
        return np.diag(parameter_scales) / (_CHAIN_NARROWING if self.has_chains else 1)


@dataclass(frozen=True)
class DesignSpec:
    """A method that runs a fixed set of points, and needs no target."""

    create: Callable[[MethodSettings, ParameterSpace, np.random.Generator], Design]
    get_ensemble_size: Callable[[MethodSettings, int], int]
    get_short_run_policy: Callable[[MethodSettings], ShortRunPolicy | None] = lambda _: None


type MethodSpec = OptimizerSpec | SamplerSpec | DesignSpec


def _create_design(
    settings: MethodSettings, space: ParameterSpace, random: np.random.Generator
) -> Design:
    size = _get_design_size(settings, len(space.names))
    return Design(draw_design(space, settings.design or DEFAULT_DESIGN, size, random))


def _get_design_size(settings: MethodSettings, parameter_count: int) -> int:
    return settings.members or get_default_size(settings.design or DEFAULT_DESIGN, parameter_count)


def _create_kalman_inversion(
    design: EnsembleDesign,
    settings: MethodSettings,
    problem: InverseProblem,
    short: ShortSettings | None,
) -> Optimizer[Any]:
    """Return `settings.schedule` with the ensembles of `design`."""
    if settings.schedule == "auto":
        return AutoSchedule(problem, design, settings.members)
    short_noise = short.noise if short else 0
    return FixedSchedule(
        problem, design, settings.schedule, settings.block, settings.process_noise, short_noise
    )


def _get_schedule_policy(settings: MethodSettings) -> ShortRunPolicy | None:
    """Return how `settings.schedule` uses short runs, or None if it makes none."""
    match settings.schedule:
        case "ergodic":
            return None
        case "auto":
            return ShortRunPolicy(default_state_count=_AUTO_START_STATES)
        case _:
            return ShortRunPolicy(required_by="schedule")


METHODS: Mapping[str, MethodSpec] = {
    "uki": OptimizerSpec(
        lambda *arguments: _create_kalman_inversion(SigmaPointDesign(), *arguments),
        lambda _, parameter_count: 2 * parameter_count + 1,
        _get_schedule_policy,
    ),
    "etki": OptimizerSpec(
        lambda settings, *arguments: _create_kalman_inversion(
            RandomSubspaceDesign(settings.ensemble_size), settings, *arguments
        ),
        lambda settings, _: settings.ensemble_size,
        _get_schedule_policy,
    ),
    "history-matching": OptimizerSpec(
        lambda settings, problem, _: HistoryMatching(problem, settings.members),
        lambda settings, parameter_count: settings.members or get_wave_size(parameter_count),
        needs_bounds=True,
    ),
    "design": DesignSpec(_create_design, _get_design_size),
    "am": SamplerSpec(
        lambda settings, density: Metropolis(
            density, settings.chains, rejects_early=settings.early_rejection
        ),
        lambda settings, _: settings.chains,
        rounds_per_step=1,
    ),
    # No early rejection: the second stage needs the whole cost of the first.
    "dram": SamplerSpec(
        lambda settings, density: Metropolis(density, settings.chains, delays_rejection=True),
        lambda settings, _: settings.chains,
        rounds_per_step=2,
    ),
    "la-mcmc": SamplerSpec(
        lambda settings, density: LocalApproximation(density, settings.chains, settings.batch),
        lambda settings, parameter_count: settings.batch or get_default_batch_size(parameter_count),
    ),
    "eppes": SamplerSpec(
        lambda settings, density: Eppes(density, settings.ensemble_size),
        lambda settings, _: settings.ensemble_size,
        lambda _: ShortRunPolicy(required_by="name", default_state_count=None),
        has_chains=False,
    ),
}


def get_method_spec(settings: MethodSettings) -> MethodSpec:
    """Return the entry for `settings.name`. Raise `InputError` if there is none."""
    with add_error_context("method.name"):
        if settings.name.lower() == "auto":
            raise InputError('auto is the default schedule: write name = "uki", schedule = "auto".')
        return METHODS[resolve_name(settings.name, METHODS, "method")]


def validate_bounds(settings: MethodSettings, space: ParameterSpace) -> None:
    """Raise `InputError` if the method of `settings` needs a bound that `space` lacks."""
    spec = get_method_spec(settings)
    if isinstance(spec, OptimizerSpec) and spec.needs_bounds:
        for name, bounds in zip(space.names, space.fixed_bounds.T, strict=True):
            if not np.isfinite(bounds).all():
                raise InputError(f"parameters.{name}: {settings.name} needs both lower and upper.")


def get_ensemble_size(experiment: Experiment) -> int:
    """Return the usual number of points in a round of `experiment`."""
    settings = experiment.method
    return get_method_spec(settings).get_ensemble_size(settings, len(experiment.parameters))


def count_start_states(experiment: Experiment) -> int:
    """Return how many start states the target of `experiment` has: 0 if it makes no short runs."""
    short, settings = experiment.short, experiment.method
    if not short or not (policy := get_method_spec(settings).get_short_run_policy(settings)):
        return 0
    if short.forecasts:
        return len(short.forecasts[: short.states])
    window_count = experiment.truth_window_count
    return short.states or min(policy.default_state_count or window_count, window_count)


def count_short_ensemble_runs(experiment: Experiment) -> int:
    """Return the usual number of runs in a short round. A sampler uses one start state in each."""
    state_count = count_start_states(experiment)
    if isinstance(get_method_spec(experiment.method), SamplerSpec):
        state_count = min(state_count, 1)
    return get_ensemble_size(experiment) * state_count
