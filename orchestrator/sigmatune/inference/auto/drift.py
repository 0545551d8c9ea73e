"""Whether the runs still drift within their averaging period, as after an incomplete spin-up."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.special import fdtrc

from sigmatune._support.types import Array
from sigmatune.inference.emulator.residuals import ResidualAnalysis
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.options import OPTIONS


def measure_drift(window_series: Sequence[Array], analysis: ResidualAnalysis) -> float:
    """Return the trend over one period along the Jacobian, in sd of the fit, or 0 if insignificant.

    `window_series` are (window, output) for each run, best first. The runs are independent, so
    their scatter tests the trend however their windows are correlated.
    """
    window_count = max(map(len, window_series), default=0)
    series = [windows for windows in window_series if len(windows) == window_count]
    series = series[: OPTIONS.max_drift_runs]
    if len(series) < OPTIONS.min_drift_runs:
        return 0
    times = (np.arange(window_count) + 0.5) / window_count - 0.5
    trends = analysis.project_outputs(np.array([times @ y for y in series]) / (times @ times))
    offsets = analysis.project_outputs(np.array([y.mean(0) for y in series]) - analysis.target)
    # A run's trend is proportional to its distance from the initial state. The regression on
    # `offsets` gives that of a run which matches the target.
    anomalies, mean_offset = offsets - offsets.mean(0), offsets.mean(0)
    spread = np.sum(anomalies**2) + OPTIONS.jitter
    slope = np.sum(anomalies * trends) / spread
    trend = trends.mean(0) - slope * mean_offset
    freedom = len(series) - 2
    scatter = np.sum((trends - trend - slope * offsets) ** 2) / freedom + OPTIONS.jitter
    variance = scatter * (1 / len(series) + mean_offset @ mean_offset / spread)
    # One degree of freedom, as all of the scatter may lie in one direction.
    is_significant = fdtrc(1, freedom, trend @ trend / variance) < OPTIONS.significance_level
    return float(np.sqrt(trend @ trend / analysis.error_variance)) if is_significant else 0


def is_shortening_biased(problem: InverseProblem, windows: Array, length_fraction: float) -> bool:
    """Return whether ending at `length_fraction` would change the means of all runs alike.

    `windows` (run, window, output) are of full-length runs. The change must exceed both a shortened
    run's noise and its own scatter between the runs.
    """
    run_count, window_count, _ = windows.shape
    if min(run_count, window_count) < 2:
        return False
    leading = windows[:, : max(1, round(length_fraction * window_count))]
    changes = leading.mean(1) - windows.mean(1)
    bias = changes.mean(0, keepdims=True)
    squared_bias = problem.compute_misfit(problem.target + bias)[0]
    variance = problem.compute_misfit(problem.target + changes - bias).mean() / (run_count - 1)
    return bool(
        squared_bias > max(1 / length_fraction, OPTIONS.min_shortening_bias_sd**2 * variance)
    )
