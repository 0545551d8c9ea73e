"""History matching: waves of runs that rule out the parameters which cannot fit the target."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
lazy from scipy.special import chdtri
lazy from scipy.stats import qmc

from sigmatune._support.names import LONG
from sigmatune._support.records import Key
from sigmatune._support.types import Array
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.auto.long_search import LongSearch
from sigmatune.inference.auto.state import LongRuns, LongState, ShortEstimate
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.emulator.design import select_dispersed_points
from sigmatune.inference.exploration.sublevel_set import sample_sublevel_set
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.method import (
    CalibrationResult,
    NoUsableRunsError,
    Optimizer,
    Proposal,
    StopReason,
)

FALSE_EXCLUSION_PROBABILITY = 0.003
"""The chance of ruling out the true parameters if all errors are as modelled: "three sigma"."""
RUNS_PER_PARAMETER = 3
"""The default size of a wave, for each parameter and one more."""
TUNING_COUNT = 10
_EMULATOR_VARIANCE_FACTOR = 4
"""A margin on the emulator's own variance, whose hyperparameters are themselves estimates."""
_CORE_MARGIN = 2
"""The box that is sampled apart is this much wider than the region of the linearised model."""
_MIN_SHRINKAGE = 0.5
"""The waves have converged when one leaves more than this fraction of the previous region."""


@dataclass(frozen=True)
class HistoryMatchingState:
    fit: Annotated[LongState, Key("fit")]
    """The runs, and the least implausible parameters."""
    region: Annotated[Array, Key("region")]
    """(sample, parameter): uniform in the region that is not ruled out. Empty before any fit."""
    volume_fraction: Annotated[float, Key("volume_fraction")] = 1.0
    misfit: Annotated[float, Key("misfit")] = np.nan
    """The emulator's, at the least implausible parameters."""
    is_within_noise: Annotated[bool, Key("within_noise")] = True
    wave_count: Annotated[int, Key("wave_count")] = 0
    is_converged: Annotated[bool, Key("converged")] = False


@dataclass(frozen=True)
class HistoryMatching(Optimizer[HistoryMatchingState]):
    """Each wave fits the emulator to all runs, so a point that was ruled out wrongly can return."""

    problem: InverseProblem
    member_count: int | None = None
    """The runs in a wave, if not the default."""

    def create_state(self, start: Array) -> HistoryMatchingState:
        """Return the state in which nothing is ruled out."""
        no_points = np.zeros((0, len(start)))
        runs, short = LongRuns.create_empty(len(start)), ShortEstimate(start, no_points)
        return HistoryMatchingState(
            LongState(runs, short, start, no_points, np.zeros(0)), no_points
        )

    def add_evaluations(
        self, state: HistoryMatchingState, points: Array, outputs: Array
    ) -> HistoryMatchingState:
        """Return `state` after a wave at `points` that gave `outputs` (run, output)."""
        if not len(points):
            return state
        return self._add_wave(state, points, outputs[:, None], np.random.default_rng(0))

    def ask(self, state: HistoryMatchingState, random: np.random.Generator) -> Proposal:
        """Return the estimate, and a design that fills the region which is not ruled out."""
        coordinates, estimate = self._coordinates, state.fit.estimate[None]
        size = self.member_count or get_wave_size(estimate.shape[1])
        if len(state.region):
            points = coordinates.to_points(random.permutation(state.region)[: size - 1])
        else:
            design = qmc.LatinHypercube(estimate.shape[1], rng=random).random(size - 1)
            points = qmc.scale(design, *coordinates.bounds)
        values = np.vstack([estimate, coordinates.to_valid_values(points)])
        return Proposal(LONG, values, context=int(random.integers(np.iinfo(np.int32).max)))

    def tell(
        self, state: HistoryMatchingState, proposal: Proposal, outputs: Array
    ) -> HistoryMatchingState:
        """Return the state after the wave `proposal` gave `outputs` (run, 1, output)."""
        if not np.isfinite(outputs).all(axis=(1, 2)).any():
            raise NoUsableRunsError
        random = np.random.default_rng(proposal.context)
        updated = self._add_wave(state, proposal.points, outputs, random)
        has_shrunk = updated.volume_fraction < _MIN_SHRINKAGE * state.volume_fraction
        return replace(updated, is_converged=len(state.region) > 0 and not has_shrunk)

    def is_finished(self, state: HistoryMatchingState) -> bool:
        """Return whether the last wave ruled out little more."""
        return state.is_converged

    def get_result(self, state: HistoryMatchingState) -> CalibrationResult:
        """Return the least implausible parameters, with samples of the region as the draws."""
        if not len(state.region):
            return CalibrationResult(state.fit.estimate)
        stop_reason: StopReason = "converged" if state.is_converged else ""
        diagnostics = [self._describe_region(state), self._select_tunings(state)]
        if not state.is_within_noise:
            message = (
                f"The least implausible parameters leave a misfit of {state.misfit:.2g} times the "
                "noise. At the stated errors everything would be ruled out, so they were widened."
            )
            diagnostics.append(Diagnostic("errors_widened", message, {"misfit": state.misfit}))
        draws = state.region[:, None]
        return CalibrationResult(state.fit.estimate, stop_reason, None, diagnostics, draws)

    @cached_property
    def _coordinates(self) -> SearchCoordinates:
        return SearchCoordinates.from_space(self.problem.space)

    def _add_wave(
        self,
        state: HistoryMatchingState,
        values: Array,
        outputs: Array,
        random: np.random.Generator,
    ) -> HistoryMatchingState:
        """Add the runs at `values` and, if they determine a linear model, find the new region."""
        runs = LongSearch(self.problem, None).add_runs(state.fit.runs, values, outputs)
        state = replace(state, fit=replace(state.fit, runs=runs), wave_count=state.wave_count + 1)
        if len(runs.values) <= values.shape[1] + 1:
            return state
        fit = LongFit(self.problem, state.fit)
        coordinates = fit.coordinates
        points, volume_fraction = Implausibility(fit).sample_region(random)
        analysis = fit.optimum.analysis
        return replace(
            state,
            fit=replace(state.fit, estimate=coordinates.to_valid_values(fit.optimum.point)),
            region=coordinates.to_valid_values(points),
            volume_fraction=volume_fraction,
            misfit=float(analysis.tests[0].misfit),
            is_within_noise=analysis.is_within_noise,
        )

    def _describe_region(self, state: HistoryMatchingState) -> Diagnostic:
        """Return the region's volume, and the range of each parameter in it."""
        ranges = np.column_stack([state.region.min(axis=0), state.region.max(axis=0)]).tolist()
        message = (
            f"A fraction {state.volume_fraction:.2g} of the volume within the bounds is not ruled "
            f"out, after wave {state.wave_count}."
        )
        values = {
            "volume_fraction": state.volume_fraction,
            "ranges": dict(zip(self.problem.space.names, ranges, strict=True)),
        }
        return Diagnostic("not_ruled_out", message, values)

    def _select_tunings(self, state: HistoryMatchingState) -> Diagnostic:
        """Return `TUNING_COUNT` points of the region that are far from each other."""
        coordinates, names = self._coordinates, self.problem.space.names
        candidates, estimate = map(coordinates.to_points, (state.region, state.fit.estimate[None]))
        points = select_dispersed_points(candidates, estimate, TUNING_COUNT)
        rows = coordinates.to_valid_values(points).tolist()
        message = f"The report lists {TUNING_COUNT} diverse tunings from that region."
        tunings = [dict(zip(names, row, strict=True)) for row in rows]
        return Diagnostic("diverse_tunings", message, {"tunings": tunings})


def get_wave_size(parameter_count: int) -> int:
    """Return the default number of runs in a wave, for `parameter_count` parameters."""
    return RUNS_PER_PARAMETER * (parameter_count + 1)


@dataclass(frozen=True)
class Implausibility:
    """The squared distance of the emulator's mean from the target, in units of all their errors.

    It is summed over the principal components of the runs, and is counted from its value at the
    best fit, so that an error which no parameter can change rules nothing out.
    """

    fit: LongFit

    @property
    def threshold(self) -> float:
        """The excess that the true parameters pass with `FALSE_EXCLUSION_PROBABILITY`."""
        return float(chdtri(len(self.fit.optimum.point), FALSE_EXCLUSION_PROBABILITY))

    def sample_region(self, random: np.random.Generator) -> tuple[Array, float]:
        """Return uniform points of the region that is not ruled out, and its volume fraction."""
        optimum, bounds = self.fit.optimum, self.fit.coordinates.bounds
        surrogate = self.fit.build_posterior_objective(optimum.analysis)
        hessian = surrogate.compute_moments(optimum.point)[1:, 1:] + np.eye(len(optimum.point))
        extents = _CORE_MARGIN * np.sqrt(self.threshold * np.diag(np.linalg.inv(hessian)))
        core = np.array([optimum.point - extents, optimum.point + extents])
        return sample_sublevel_set(self.compute_excess, self.threshold, bounds, core, random)

    def compute_excess(self, points: Array) -> Array:
        """Return the implausibility of `points` above the best fit's. Infinite out of bounds."""
        coordinates = self.fit.coordinates
        is_allowed = coordinates.space.compute_prior_cost(coordinates.to_values(points)) < np.inf
        return np.where(is_allowed, self._compute_distances(points) - self._minimum, np.inf)

    @cached_property
    def _minimum(self) -> float:
        return float(self._compute_distances(self.fit.optimum.point[None])[0])

    @cached_property
    def _to_components(self) -> Array:
        return self.fit.optimum.analysis.build_transform() @ self.fit.emulator.patterns.T

    @cached_property
    def _best_variances(self) -> Array:
        """The emulator's variances at the best fit, which the whitening already includes."""
        return self.fit.emulator.predict_components(self.fit.optimum.point[None])[1]

    def _compute_distances(self, points: Array) -> Array:
        means, variances = self.fit.emulator.predict_components(points)
        excess = _EMULATOR_VARIANCE_FACTOR * variances - self._best_variances
        ratios = 1 + np.maximum(excess, 0) / self.fit.optimum.analysis.error_variance
        return np.sum((means @ self._to_components) ** 2 / ratios, axis=1)
