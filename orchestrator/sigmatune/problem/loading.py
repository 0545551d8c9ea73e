"""Loading an experiment, and checking it against the needs of its method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.toml_io import (
    add_error_context,
    apply_override,
    read_toml,
    resolve_paths_from,
)
from sigmatune.campaign.format1 import upgrade_experiment
from sigmatune.config.experiment import Experiment
from sigmatune.config.sections import LikelihoodSettings
from sigmatune.config.validation import validate_experiment, validate_labels, validate_likelihood
from sigmatune.problem.registry import (
    DesignSpec,
    SamplerSpec,
    count_short_ensemble_runs,
    count_start_states,
    get_ensemble_size,
    get_method_spec,
    validate_bounds,
)

MAX_RUNS_PER_ROUND = 100_000
MAX_CHAIN_VALUES = 200_000_000


def load_experiment(path: Path, overrides: Mapping[str, Any] | None = None) -> Experiment:
    """Read and check the file `path`, or a directory's `experiment.toml`.

    `overrides` maps dotted keys to values that replace the file's.
    """
    path = path / "experiment.toml" if path.is_dir() else path
    table = upgrade_experiment(path, read_toml(path))
    for key, value in (overrides or {}).items():
        table = apply_override(table, key, value)
    with add_error_context(path), resolve_paths_from(path.parent):
        return build_experiment(table)


def build_experiment(table: Mapping[str, Any]) -> Experiment:
    """Return the normalised, validated experiment that the TOML `table` describes."""
    stated = Experiment.parse(table)
    experiment = stated.normalize()
    is_design = isinstance(get_method_spec(experiment.method), DesignSpec)
    validate_experiment(experiment, needs_target=not is_design)
    validate_bounds(experiment.method, experiment.space)
    _validate_design(experiment, is_design)
    if is_design and "long_runs" not in stated.budget.model_fields_set:
        part_count = len(experiment.configurations[LONG].runnable_parts)
        run_count = max(experiment.budget.long_runs, get_ensemble_size(experiment) * part_count)
        budget = experiment.budget.model_copy(update={"long_runs": run_count})
        experiment = experiment.model_copy(update={"budget": budget})
    _validate_short_runs(experiment)
    _validate_sampling(experiment)
    return experiment


def _validate_design(experiment: Experiment, is_design: bool) -> None:
    """Check `method.design` and `method.members` against the method and the parameters."""
    settings, count = experiment.method, len(experiment.parameters)
    if settings.design and not is_design:
        raise InputError(f'method.design: it is for name = "design", not for {settings.name}.')
    if settings.design == "one-at-a-time" and settings.members and (settings.members - 1) % count:
        size = max(1, settings.members // count) * count + 1
        raise InputError(
            f"method.members: a one-at-a-time design has one run more than a multiple of its "
            f"{count} parameters, such as {size} or {size + count}."
        )


def _validate_short_runs(experiment: Experiment) -> None:
    """Check that the method has the start states that it needs, and can use them."""
    settings, short, truth = experiment.method, experiment.short, experiment.truth
    policy = get_method_spec(settings).get_short_run_policy(settings)
    if not short:
        if key := policy and policy.required_by:
            raise InputError(f"method.{key}: {getattr(settings, key)} needs a [short] table.")
        return
    if not (state_count := count_start_states(experiment)):
        return
    if not (short.forecasts or (truth and experiment.truth_adapter.saves_states)):
        raise InputError(
            "short: short runs need short.forecasts, or a [truth] whose adapter saves states. "
            "Omit [short] to use long runs alone."
        )
    if not experiment.adapter.takes_states:
        raise InputError(
            "short: this model cannot be given a start state. Omit [short] or, for a "
            "command, set model.start."
        )
    if truth and state_count > experiment.truth_window_count:
        raise InputError(
            "short.states: the truth run saves one state for each window, so at most "
            f"{experiment.truth_window_count}. Raise truth.windows for more."
        )
    if count_short_ensemble_runs(experiment) > MAX_RUNS_PER_ROUND:
        raise InputError(
            f"short.states: a round would exceed the limit of {MAX_RUNS_PER_ROUND:,} runs."
        )
    validate_labels(experiment.configurations[SHORT])


def _validate_sampling(experiment: Experiment) -> None:
    """Check `[likelihood]` and the size of the chains against the method."""
    settings, spec = experiment.method, get_method_spec(experiment.method)
    if isinstance(spec, SamplerSpec) and experiment.configurations[LONG].parts:
        raise InputError(f"observe.configuration: {settings.name} cannot use configurations.")
    if not (isinstance(spec, SamplerSpec) and spec.has_chains):
        if experiment.likelihood != LikelihoodSettings():
            raise InputError(f"likelihood: it is for MCMC methods, not for {settings.name}.")
        return
    validate_likelihood(experiment)
    if experiment.budget.steps * settings.chains * len(experiment.parameters) > MAX_CHAIN_VALUES:
        raise InputError(
            f"budget.steps: the chains would exceed the limit of {MAX_CHAIN_VALUES:,} numbers."
        )
