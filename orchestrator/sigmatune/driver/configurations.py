"""Running each point in all the configurations that its observations need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sigmatune._support.names import LONG
from sigmatune.config.configuration import Configuration
from sigmatune.driver.results import RunResult
from sigmatune.driver.runner import Runner
from sigmatune.model import Result, Run
from sigmatune.observations.combination import combine_configurations, select_operands
from sigmatune.observations.vectors import is_finite

_SEED_LIMIT = 2**32


def run_configuration(
    runner: Runner,
    name: str,
    configuration: Configuration,
    runs: Sequence[Run],
    is_long: bool,
    max_deferred_count: int = 0,
) -> list[RunResult]:
    """Do as `runner.run_ensemble` does, with one ensemble for each part of `configuration`.

    The result for one of `runs` then holds the observations and the cost of all its parts.
    """
    if not configuration.parts:
        return runner.run_ensemble(name, configuration.model, runs, is_long, max_deferred_count)
    ensembles = {
        name if part.name == LONG else f"{name}-{part.name}": (
            part.model,
            [_adapt_run(run, configuration, part, index) for run in runs],
        )
        for index, part in enumerate(configuration.parts)
    }
    results = runner.run_ensembles(ensembles, is_long)
    names = [part.name for part in configuration.parts]
    return [
        _merge_results(run, dict(zip(names, row, strict=True)))
        for run, *row in zip(runs, *results, strict=True)
    ]


def _adapt_run(run: Run, whole: Configuration, part: Configuration, index: int) -> Run:
    """Return `run` of the configuration `whole` as one of its `index`-th `part`.

    A run whose length was changed, as by `check`, has that length in every part.
    """
    if (run.length, run.discard) == (whole.length, whole.discard):
        run = replace(run, length=part.length, discard=part.discard)
    return replace(
        run,
        observe=select_operands(run.observe, part.name),
        seed=(run.seed + index) % _SEED_LIMIT,
        keep_states=run.keep_states and part.name == LONG,
    )


def _merge_results(run: Run, parts: Mapping[str, RunResult]) -> RunResult:
    """Return the result of `run`, given that of each configuration. It fails if any of them did."""
    total = RunResult(
        None,
        sum(part.core_hours for part in parts.values()),
        "; ".join(f"{name}: {part.note}" for name, part in parts.items() if part.note),
        min(parts.values(), key=lambda part: part.output is not None).member,
        [*part.attempts for part in parts.values()],
    )
    outputs = {name: part.output for name, part in parts.items() if part.output}
    if len(outputs) < len(parts):
        return total
    operands = {name: output.observed for name, output in outputs.items()}
    observed = combine_configurations(run.observe, operands)
    if not is_finite(observed):
        return replace(total, note="an expression of its configurations is not finite")
    return replace(total, output=Result(observed, outputs[LONG].states if LONG in outputs else ()))
