"""Default against tuned: the runs at the start and at the estimate, each beside the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sigmatune._support.names import LONG
from sigmatune._support.types import Array
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.observations.fields import read_field
from sigmatune.observations.levels import LevelKind
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Series, flatten_observations
from sigmatune.problem.held_out import select_fitted_outputs
from sigmatune.problem.linear_response import Sensitivities, compute_area_weights, split_outputs
from sigmatune.problem.objective import build_objective, compute_noise_by_label
from sigmatune.problem.stored_runs import SelectedRun, StoredRuns

type Stage = Literal["default", "tuned", "irreducible"]


@dataclass(frozen=True)
class ObservationComparison:
    """Arrays have one element for each valid value of `layout`, in its units."""

    label: str
    is_held_out: bool
    layout: Series
    level_kind: LevelKind
    target: Array
    weights: Array
    """By area. They sum to 1."""
    noise: Array | None
    """The standard deviation of a run minus the target, model error included, if it is known."""
    biases: Mapping[Stage, Array]
    """Model minus target, for the stages that are known."""

    def compute_mean(self, values: Array) -> float:
        """Return the area-weighted mean of `values`."""
        return float(self.weights @ values)

    def compute_rms(self, values: Array) -> float:
        """Return the area-weighted root mean square of `values`."""
        return self.compute_mean(values**2) ** 0.5


@dataclass(frozen=True)
class Comparison:
    runs: Mapping[Stage, SelectedRun]
    """The default's is absent if no run is at the start."""
    misfits: Mapping[Stage, float]
    """Of those runs."""
    observations: Sequence[ObservationComparison]
    is_fitted: bool = True
    """If not, as in a design, the run that stands for the tuned one is the best run."""

    @property
    def is_exact(self) -> bool:
        """Whether it compares full-length runs at the start and at the estimate."""
        return "default" in self.runs and all(run.is_exact for run in self.runs.values())


def compare_runs(
    experiment: Experiment,
    target: Target,
    runs: StoredRuns,
    estimate: Array,
    sensitivities: Sensitivities | None,
) -> Comparison:
    """Compare those of the long `runs` at the start and at `estimate` with `target`.

    `sensitivities`, if they are those of long runs, give the irreducible bias.
    """
    space, layout = experiment.space, target.observations[LONG]
    default, tuned = (runs.select_run(point, space) for point in (space.start_values, estimate))
    selected: dict[Stage, SelectedRun] = {} if default.distance else {"default": default}
    selected["tuned"] = tuned
    target_values = flatten_observations(layout, layout).mean(axis=0)
    biases = {
        stage: split_outputs(run.outputs - target_values, layout) for stage, run in selected.items()
    }
    noise = compute_noise_by_label(experiment, target)
    observations = []
    targets = split_outputs(target_values, layout)
    for spec in experiment.configurations[LONG].observe:
        label = spec.label
        by_stage = {stage: by_label[label] for stage, by_label in biases.items()}
        if sensitivities and sensitivities.configuration == LONG:
            response = sensitivities.responses[label]
            offset_bounds = sensitivities.steps.compute_offsets(space.fixed_bounds, tuned.point)
            if (remainder := response.minimize_bias(by_stage["tuned"], offset_bounds)) is not None:
                by_stage["irreducible"] = remainder
        series, level_kind = layout[label], _find_level_kind(spec, target)
        weights = compute_area_weights(series)
        observations.append(
            ObservationComparison(
                label,
                spec.is_held_out,
                series,
                level_kind,
                targets[label],
                weights,
                noise.get(label),
                by_stage,
            )
        )
    outputs = np.array([run.outputs for run in selected.values()])
    fitted_outputs = select_fitted_outputs(experiment, target, LONG, outputs)
    misfits = build_objective(experiment, target).compute_misfit(fitted_outputs)
    return Comparison(selected, dict(zip(selected, misfits.tolist(), strict=True)), observations)


def _find_level_kind(spec: ObservationSpec, target: Target) -> LevelKind:
    """Return what the `lev` coordinate of the long observation `spec` measures, if it is known."""
    if spec.pressure:
        return "pressure"
    reference = target.get_references(LONG).get(spec.label)
    has_levels = "lev" in target.observations[LONG][spec.label].coords
    levels = read_field(reference).levels if reference and has_levels else None
    return levels.kind if levels else "other"
