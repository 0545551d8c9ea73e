"""The verdict: what a search has shown about the fit, the short runs and the parameters."""

from collections.abc import Iterator, Sequence

import numpy as np
lazy from scipy.linalg import null_space

from sigmatune._support.types import Array
from sigmatune.inference.auto.drift import measure_drift
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.emulator.posterior import Posterior
from sigmatune.inference.emulator.residuals import MisfitTest, ResidualAnalysis
from sigmatune.inference.options import OPTIONS

NO_LONG_RUNS = Diagnostic(
    "no_long_runs", "No long run gave a result, so the fit is untested and there is no posterior."
)
_NOT_CONVERGED = Diagnostic(
    "not_converged",
    "The search has not converged, so the error bars hold only near the runs that were made.",
)
_LOCAL_MINIMUM = Diagnostic(
    "local_minimum",
    "Apart from noise, the residual has a pattern that the parameters produce elsewhere, so this "
    "is probably a local minimum. Try another start, or narrower bounds.",
)
_SCATTER_ABOVE_NOISE = Diagnostic(
    "scatter_above_noise",
    "The runs scatter about the emulator by more than the stated noise. Either that noise is too "
    "small, or the response is too rough to emulate and this may be a local minimum.",
)
_LIMITED_BY_FAILURES = Diagnostic(
    "limited_by_failures",
    "A better fit is predicted where runs fail, so the estimate is at the edge of that region.",
)
_MISFIT_MESSAGES = frozendict(
    estimate_unconfirmed="No full-length run at the estimate gave a result. The emulator predicts "
    "a misfit of {misfit:.2g} there.",
    misfit_at_noise_level="The misfit is at the noise level.",
    misfit_inconclusive="With all values weighted equally, the misfit is {misfit:.2g} times the "
    "noise. There are too few independent values or runs to tell whether that is chance or an "
    "error of the model.",
    structural_error="With all values weighted equally, the misfit stays about {misfit:.2g} times "
    "the noise, and the search found no better region: these parameters cannot make the model "
    "match the target. The error bars are widened for that.",
    search_incomplete="With all values weighted equally, the misfit is {misfit:.2g} times the "
    "noise, but the search has not ruled out a better fit, so that is no evidence against the "
    "model.",
)
_MAX_LISTED_NAMES = 6
_PARTIAL_SHARE, _WHOLE_SHARE = 0.1, 0.9
"""The squared projections from which a parameter takes part in a subspace, and lies within it."""


def build_verdict(fit: LongFit, posterior: Posterior) -> list[Diagnostic]:
    """Return the findings of `fit` at the estimate of `posterior`."""
    surrogate, analysis = posterior.surrogate, posterior.analysis
    space, point = fit.problem.space, analysis.point
    is_at_bound = space.find_active_bounds(
        fit.state.estimate, OPTIONS.short_tolerance * fit.coordinates.compute_derivatives(point)
    )
    diagnostics = [*_assess_short_runs(fit, point), *_assess_misfit(fit, analysis)]
    diagnostics += _assess_drift(fit, analysis)
    widths = fit.coordinates.compute_plausible_widths(point)
    hessian = surrogate.compute_moments(point)[1:, 1:] * np.outer(widths, widths)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    identifiable = eigenvectors.T[eigenvalues > OPTIONS.identifiable_sd**-2]
    unidentifiable = null_space(np.vstack([identifiable, np.eye(len(point))[is_at_bound]])).T
    if len(unidentifiable) and len(fit.state.runs.values) > len(point):
        description, names = _describe_subspace(unidentifiable, space.names)
        message = f"The target does not constrain {description}."
        diagnostics.append(Diagnostic("unidentifiable", message, {"parameters": names}))
    diagnostics += [_describe_rival(fit, point, rival) for rival in posterior.rivals[:1]]
    if fit.is_limited_by_failures:
        diagnostics.append(_LIMITED_BY_FAILURES)
    if names := [
        name for name, is_active in zip(space.names, is_at_bound, strict=True) if is_active
    ]:
        diagnostics.append(
            Diagnostic("at_bound", f"At a bound: {', '.join(names)}.", {"parameters": names})
        )
    return diagnostics


def _assess_short_runs(fit: LongFit, point: Array) -> Iterator[Diagnostic]:
    """Yield what short runs leave open, and whether they agree with the long runs at `point`."""
    if not len(fit.problem.short_target):
        return
    term, all_names = fit.surrogate.short_term, fit.problem.space.names
    directions = term.rows / np.linalg.norm(term.rows, axis=1, keepdims=True)
    if len(unidentifiable := null_space(np.vstack([directions, 0 * point])).T):
        description, names = _describe_subspace(unidentifiable, all_names)
        message = f"Short runs do not identify {description}."
        yield Diagnostic("short_runs_unidentifiable", message, {"parameters": names})
    if not fit.optimum.short_runs_agree:
        name = all_names[int(np.argmax(np.abs((term.mean - point) @ directions.T @ directions)))]
        message = f"Short and long runs disagree, most about {name}, so the long runs decided."
        yield Diagnostic("short_runs_disagree", message, {"parameter": name})
    elif len(directions) and (fit.state.stop_reason or len(fit.state.runs.values) > len(point)):
        yield Diagnostic("short_runs_agree", "Short and long runs agree.")


def _assess_misfit(fit: LongFit, analysis: ResidualAnalysis) -> Iterator[Diagnostic]:
    """Yield whether the fit is within noise, and what further explains it if it is not."""
    state, tests = fit.state, analysis.tests
    index = state.runs.find_full_length_run(state.estimate)
    if index is not None and (analysis.is_within_noise or fit.contradicts_emulator(index)):
        tests = analysis.test_run(state.runs.outputs[index])
    overall, *by_observation = tests
    code = "estimate_unconfirmed" if index is None else _classify_misfit(fit, analysis, tests)
    values = {
        "misfit": float(overall.misfit),
        "degrees_of_freedom": float(overall.degrees_of_freedom),
    }
    yield Diagnostic(code, _MISFIT_MESSAGES[code].format(**values), values)
    if len(by_observation) > 1:
        yield from _assess_observations(fit, by_observation)
    if code == "misfit_inconclusive" and overall.is_scatter_excessive:
        yield _SCATTER_ABOVE_NOISE
    has_failed = code == "search_incomplete" and state.stop_reason
    if has_failed and fit.residual_split.suggests_local_minimum:
        yield _LOCAL_MINIMUM
    if state.stop_reason != "converged":
        yield _NOT_CONVERGED


def _classify_misfit(fit: LongFit, analysis: ResidualAnalysis, tests: Sequence[MisfitTest]) -> str:
    """Return the code that says if `tests` accept the fit, or the search or the model failed."""
    if not any(test.is_rejected for test in tests):
        return "misfit_inconclusive" if tests[0].is_inconclusive else "misfit_at_noise_level"
    # A search that stalled short of the minimum still cannot remove an unreachable residual.
    is_conclusive = fit.state.stop_reason == "converged" or (
        fit.state.stop_reason == "stalled"
        and fit.residual_split.is_unreachable
        and not fit.has_inert_parameter
    )
    is_structural = is_conclusive and not analysis.is_within_noise
    return "structural_error" if is_structural else "search_incomplete"


def _assess_observations(fit: LongFit, tests: Sequence[MisfitTest]) -> Iterator[Diagnostic]:
    """Yield the observations whose `tests` reject the fit, worst first."""
    labels = [errors.label for errors in fit.problem.error_model.observations]
    ranked = sorted(zip(labels, tests, strict=True), key=lambda pair: -pair[1].misfit)
    if misfits := {label: float(test.misfit) for label, test in ranked if test.is_rejected}:
        listed = _join_names([f"{label} ({misfit:.2g})" for label, misfit in misfits.items()])
        message = f"The misfit is above the noise for {listed}."
        yield Diagnostic("observations_not_fitted", message, {"misfits": misfits})


def _assess_drift(fit: LongFit, analysis: ResidualAnalysis) -> Iterator[Diagnostic]:
    """Yield the finding that the best runs have a trend which the parameters would absorb."""
    drift = measure_drift(fit.state.runs.window_series, analysis)
    if drift > OPTIONS.min_reported_drift:
        message = (
            f"The runs drift: the start and the end of the averaging period give estimates "
            f"{drift:.0f} sd apart. Unless the target has the same trend, the spin-up is "
            "incomplete and the estimate is biased. Raise long.discard."
        )
        yield Diagnostic("runs_drift", message, {"drift": drift})


def _describe_rival(fit: LongFit, point: Array, rival: Array) -> Diagnostic:
    """Return the finding that the minimum at `rival` fits as well as that at `point`."""
    names, values = fit.problem.space.names, fit.coordinates.to_valid_values(rival).tolist()
    index = int(np.argmax(np.abs(rival - point)))
    message = (
        f"A separate minimum, with {names[index]} = {values[index]:.3g}, fits about as well. "
        "The error bars span both."
    )
    return Diagnostic("other_minimum", message, {"point": dict(zip(names, values, strict=True))})


def _describe_subspace(basis: Array, names: Sequence[str]) -> tuple[str, list[str]]:
    """Return a phrase for the span of the orthonormal rows of `basis`, and the `names` in it."""
    shares = np.sum(basis**2, axis=0)
    contained = [name for name, share in zip(names, shares, strict=True) if share > _WHOLE_SHARE]
    phrases, combined = [_join_names(contained)] if contained else [], []
    if (combination_count := len(basis) - len(contained)) > 0:
        others = [names[index] for index in np.argsort(-shares) if shares[index] <= _WHOLE_SHARE]
        partial_count = int(np.sum((shares > _PARTIAL_SHARE) & (shares <= _WHOLE_SHARE)))
        combined = others[: max(combination_count + 1, partial_count)]
        noun = "a combination" if combination_count == 1 else f"{combination_count} combinations"
        phrases.append(f"{noun} of {_join_names(combined)}")
    return ", nor ".join(phrases), contained + combined


def _join_names(names: Sequence[str]) -> str:
    """Return `names` as an English list, with a count in place of any beyond the first few."""
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
