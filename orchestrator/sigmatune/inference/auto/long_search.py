"""The search on long runs: the initial design, and taking in each round."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.inference.auto.drift import is_shortening_biased
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.auto.outlook import Outlook
from sigmatune.inference.auto.round_planner import RoundPlanner
from sigmatune.inference.auto.state import LongRuns, LongState, ShortEstimate
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.emulator.design import build_initial_design
from sigmatune.inference.emulator.failures import find_usable_runs
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.method import NoUsableRunsError
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class LongSearch:
    """Proposes long rounds and is told their outputs."""

    problem: InverseProblem
    member_count: int | None
    """The runs in a round, or None for the fewest runs in all."""

    def create_state(self, short: ShortEstimate, runs: LongRuns) -> LongState:
        """Plan the first round at the estimate of the `short` runs, given earlier `runs`."""
        estimate, lengths = short.values, self.problem.run_lengths
        state = LongState(runs, short, estimate, np.zeros((0, len(estimate))), np.zeros(0))
        if short.is_conclusive and runs.find_full_length_run(estimate) is None:
            return replace(state, batch=estimate[None])
        if len(runs.values) > len(estimate):
            return self._plan_round(state, np.random.default_rng(0))
        is_far = not len(short.precision_sqrt) and not len(runs.values)
        return replace(
            state, length_fraction=lengths.fractions[0] if is_far and lengths.is_stationary else 1
        )

    def propose_values(self, state: LongState, random: np.random.Generator) -> Array:
        """Return the planned round or else the initial design, which determines a linear model."""
        if len(state.batch):
            return state.batch
        coordinates, short = SearchCoordinates.from_space(self.problem.space), state.short
        count = len(state.estimate)
        # After short runs, the members lie as far apart as fits to single start states would.
        precision = short.precision_sqrt.T @ short.precision_sqrt / max(1, short.start_count)
        variances = np.diag(np.linalg.inv(precision + np.eye(count) / OPTIONS.initial_offset**2))
        offsets = np.maximum(np.sqrt(variances), OPTIONS.min_initial_offset)
        first = int(state.runs.find_full_length_run(state.estimate) is not None)
        size = first + (self.member_count or count + 2)
        points = build_initial_design(
            coordinates, coordinates.to_points(state.estimate), offsets, size, random
        )
        return np.vstack([state.estimate, coordinates.to_valid_values(points[1:])])[first:]

    def add_runs(
        self,
        runs: LongRuns,
        values: Array,
        outputs: Array,
        length_fraction: float = 1,
        is_imported: bool = False,
    ) -> LongRuns:
        """Return `runs` with those at `values` that gave `outputs` (run, window, output).

        A shortened run that `is_imported` had its full spin-up.
        """
        problem = self.problem
        means = outputs.mean(1)
        transients: Array = np.zeros(len(values))
        if length_fraction < 1 and problem.run_lengths.can_warm_start and not is_imported:
            # These runs began at the best run's end state, or else at the model's initial state,
            # whose distance is unknown and is taken to be that of the target.
            start = problem.target
            if len(runs.values):
                start = runs.outputs[np.argmin(problem.compute_misfit(runs.outputs))]
            distances = problem.compute_misfit(means - start + problem.target)
            transients = (1 - length_fraction) ** 2 * (distances + OPTIONS.min_transient)
        runs = runs.append(values, means, length_fraction, transients)
        is_usable = find_usable_runs(runs.outputs, problem.target, problem.noise.sd)
        runs = runs.mark_failed(~is_usable)
        if outputs.shape[1] == 1:
            return runs
        series = [*runs.window_series, *outputs[is_usable[-len(values) :]]]
        series.sort(key=lambda windows: problem.compute_misfit(windows.mean(0)[None])[0])
        max_count = min(OPTIONS.max_pooled_windows, OPTIONS.max_pooled_values / len(problem.target))
        count = int(np.sum(np.cumsum([len(windows) for windows in series]) <= max_count))
        if not problem.error_model.estimates_noise:
            count = min(count, OPTIONS.max_drift_runs)
        return runs.replace_windows(series[:count])

    def tell(
        self, state: LongState, values: Array, outputs: Array, random: np.random.Generator
    ) -> LongState:
        """Take the `outputs` (member, window, output) of a round at `values`, and plan the next."""
        runs = self.add_runs(state.runs, values, outputs, state.length_fraction)
        new_failures = runs.failed_values[len(state.runs.failed_values) :]
        has_no_result = len(new_failures) == len(values) and len(runs.values) == len(
            state.runs.values
        )
        if has_no_result and state.length_fraction < 1:  # the model may not allow that length
            return replace(state, batch=values, length_fraction=1, min_length_fraction=1)
        has_recurred = _share_row(new_failures, state.runs.failed_values)
        if _share_row(values, state.runs.failed_values) and not has_recurred:
            # The earlier failures came from an outage, or from a fault that has been fixed.
            runs = replace(runs, failed_values=new_failures, failed_estimates=new_failures[:0])
        if _share_row(new_failures, state.estimate[None]):
            runs = replace(
                runs, failed_estimates=np.vstack([runs.failed_estimates, state.estimate])
            )
        state = replace(
            state,
            runs=runs,
            batch=values,
            round_count=state.round_count + 1,
            failed_round_count=state.failed_round_count + 1 if has_no_result else 0,
            stalled_run_count=state.stalled_run_count + len(values),
            do_failures_recur=(state.do_failures_recur or has_recurred) and not has_no_result,
        )
        if state.failed_round_count >= OPTIONS.max_failed_rounds or (
            len(values) > 1 and not len(runs.values)
        ):
            raise NoUsableRunsError
        if len(values) == state.round_count == 1 and len(runs.values) <= 1:
            return self._judge_single_run(state)
        if (is_biased := self._find_biased_runs(state, outputs)).any():
            runs = runs.select(~is_biased)
            state = replace(state, runs=runs, min_length_fraction=1, settled_round_count=0)
            return replace(state, batch=state.batch[:0])  # the rest may lie too close together
        return self._plan_round(state, random)

    def _find_biased_runs(self, state: LongState, outputs: Array) -> NDArray[np.bool_]:
        """Return which runs of `state` ended before a drift that its last round's `outputs` show.

        The bias of a shortened spin-up is in `transients` instead.
        """
        problem, runs = self.problem, state.runs
        is_shortened = (runs.length_fractions < 1) & (runs.transients == 0)
        if state.length_fraction < 1 or not is_shortened.any():
            return np.zeros_like(is_shortened)
        windows = outputs[find_usable_runs(outputs.mean(1), problem.target, problem.noise.sd)]
        biased_fractions = [
            fraction
            for fraction in set(runs.length_fractions[is_shortened])
            if is_shortening_biased(problem, windows, fraction)
        ]
        return is_shortened & np.isin(runs.length_fractions, biased_fractions)

    def _judge_single_run(self, state: LongState) -> LongState:
        """Stop if the one run so far confirms an exact fit of the short runs."""
        if len(state.runs.values) and state.short.is_conclusive:
            fit = LongFit(self.problem, state)
            if fit.analyze_point(fit.emulator.runs.points[0]).is_within_noise:
                return replace(state, stop_reason="converged")
        return replace(state, batch=state.batch[:0])

    def _plan_round(self, state: LongState, random: np.random.Generator) -> LongState:
        size = self.member_count or get_default_batch_size(len(state.estimate))
        return RoundPlanner(Outlook(LongFit(self.problem, state), random), size).plan_round()


def _share_row(first: Array, second: Array) -> bool:
    """Return whether a row of `first` equals a row of `second`."""
    return bool((first[:, None] == second).all(2).any())


def get_default_batch_size(parameter_count: int) -> int:
    """Return the size of the long rounds after the first, for `parameter_count` parameters."""
    return max(OPTIONS.min_batch_size, ceil(OPTIONS.batch_fraction * (parameter_count + 1)))
