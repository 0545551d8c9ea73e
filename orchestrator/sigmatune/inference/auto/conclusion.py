"""The end of a search: the posterior, and the verdict on what the runs have shown."""

from dataclasses import replace

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.auto import verdict
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.auto.state import LongState
from sigmatune.inference.emulator.posterior import Posterior
from sigmatune.inference.emulator.profiles import Profiles
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.method import CalibrationResult
from sigmatune.inference.options import OPTIONS


def conclude_search(problem: InverseProblem, state: LongState) -> CalibrationResult:
    """Return the estimate in `state` with its posterior and verdict, finished or not."""
    if not len(state.runs.values):
        return CalibrationResult(state.estimate, diagnostics=[verdict.NO_LONG_RUNS])
    if state.is_refining and not state.stop_reason:
        state = replace(state, stop_reason="converged")
    fit, space = LongFit(problem, state), problem.space
    if not state.stop_reason and (values := _find_safer_estimate(fit)) is not None:
        state = replace(state, estimate=values)
        fit = LongFit(problem, state)
    point = fit.coordinates.to_points(state.estimate)
    analysis = fit.analyze_point(point)
    surrogate = fit.build_posterior_objective(analysis)
    # Before the search has settled, the emulator's other minima are mostly its own errors.
    profiles = Profiles.compute(surrogate, point) if state.settled_round_count else None
    rivals = profiles.find_rivals(OPTIONS.max_rival_excess, 0) if profiles else []
    posterior = Posterior(surrogate, analysis, rivals)
    points = posterior.draw_points(np.random.default_rng(0), OPTIONS.max_sampling_steps)
    values = fit.coordinates.to_valid_values(points)
    covariance = compute_error_covariance(
        values.reshape(-1, len(point)), state.estimate, space.compute_prior_sd()
    )
    diagnostics = verdict.build_verdict(fit, posterior)
    # Successive states of a walker are correlated, so a chain is made of different walkers.
    kept = values[[len(values) // 2, -1]]
    draws = kept.reshape(-1, OPTIONS.chain_count, len(point))
    misfit, index = None, state.runs.find_full_length_run(state.estimate)
    if index is not None:
        residual = fit.covariance.whiten(state.runs.outputs[index] - problem.target)
        misfit = float(np.mean(residual**2))
    return CalibrationResult(
        state.estimate, state.stop_reason, covariance, diagnostics, draws, misfit
    )


def _find_safer_estimate(fit: LongFit) -> Array | None:
    """Return the values of the best run, if the runs show that the estimate may be much worse.

    Either a run at the estimate contradicts the emulator, or the search has long gained nothing
    and has moved to where runs fit far worse, as when a kink in the response misleads it.
    """
    runs, emulator, estimate = fit.state.runs, fit.emulator, fit.state.estimate
    if runs.length_fractions[best_index := fit.best_run_index] < 1:
        return None
    if (index := runs.find_full_length_run(estimate)) is not None:
        is_unreliable = fit.contradicts_emulator(index)
    else:
        offsets = emulator.runs.points - fit.coordinates.to_points(estimate)
        nearest_misfit = emulator.misfits[np.argmin(np.sum(offsets**2, axis=1))]
        max_misfit = OPTIONS.diverged_misfit_ratio * max(1, emulator.misfits[best_index])
        is_stale = len(runs.values) - best_index > OPTIONS.max_unimproved_runs * (len(estimate) + 1)
        is_unreliable = is_stale and nearest_misfit > max_misfit
    return runs.values[best_index] if is_unreliable else None


def compute_error_covariance(samples: Array, estimate: Array, prior_sd: Array) -> Array:
    """Return the covariance of `samples` (draw, parameter), rescaled to the error bars.

    An error bar reaches at least from `estimate` to the mean, since the best fit may lie at one
    end of a flat valley, and is at most `prior_sd`.
    """
    covariance = np.atleast_2d(np.cov(samples.T))
    sd = np.sqrt(np.diag(covariance))
    error_bars = np.minimum(np.maximum(sd, np.abs(samples.mean(0) - estimate)), prior_sd)
    factors = np.divide(error_bars, sd, out=np.zeros_like(sd), where=sd > 0)
    covariance *= np.outer(factors, factors)
    np.fill_diagonal(covariance, error_bars**2)  # all draws of an integer may be equal
    return covariance
