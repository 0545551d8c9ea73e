"""The prior of the kernel's hyperparameters, and their fit to the runs."""

from dataclasses import replace
from functools import cache

import numpy as np
lazy from scipy.optimize import minimize

from sigmatune._support.types import Array
from sigmatune.inference.emulator.kernel import (
    DISTANCE_NOISE,
    INTERACTION,
    NOISE,
    QUADRATIC,
    ROUGHNESS,
    SCALAR_COUNT,
    TRANSIENT,
    Kernel,
    TrainingRuns,
)
from sigmatune.inference.options import OPTIONS


def create_prior_kernel(center: Array, signal_variance: float, noise_variance: float) -> Kernel:
    """Return the prior's mode, for outputs that vary by `signal_variance` over one width."""
    count = len(center)
    matrix, means = _build_hyperprior(count)
    level = np.append(np.full(count, 1 / count), np.zeros(len(means) - count))
    means = np.append(means, np.log(signal_variance / count))
    logs = np.linalg.lstsq(np.vstack([matrix, level]), means)[0]
    logs[NOISE] = np.log(noise_variance)
    return Kernel(logs, center)


def fit_kernel(
    initial: Kernel, runs: TrainingRuns, gram: Array, output_count: float, expected_noise: float
) -> Kernel:
    """Return the kernel of highest posterior density, searching from `initial`.

    `gram` (run, run) is the mean product of the output anomalies, which carry the information of
    `output_count` independent outputs. `expected_noise` is the mode of the noise variance's prior.
    The prior has exponential tails, so exact data can rule out noise and nonlinearity. The
    likelihood is mostly that of the near runs given the distant ones, as the search needs a kernel
    that predicts well near the best run.
    """
    count, features = len(initial.center), initial.compute_features(runs.points)
    matrix, means = _build_hyperprior(count)
    means = means + matrix[:, NOISE] * np.log(expected_noise)
    near_count = max(OPTIONS.min_near_runs * (count + 1), round(OPTIONS.near_fraction * len(gram)))
    distant = np.argsort(runs.output_distances)[near_count:]
    distant_data = runs.select(distant), gram[np.ix_(distant, distant)], features[distant]

    def compute_cost(logs: Array) -> tuple[float, Array]:
        kernel = replace(initial, log_hyperparameters=logs)
        cost, gradient = kernel.compute_likelihood(runs, gram, features)
        if len(distant) and cost < np.inf:
            distant_cost, distant_gradient = kernel.compute_likelihood(*distant_data)
            cost -= OPTIONS.distant_run_discount * distant_cost
            gradient -= OPTIONS.distant_run_discount * distant_gradient
        scores = (matrix @ logs - means) / OPTIONS.hyperprior_tail
        norms, weight = np.sqrt(1 + scores**2), 2 * OPTIONS.hyperprior_tail / output_count
        penalty = weight * OPTIONS.hyperprior_tail * np.sum(norms - 1)
        return cost + penalty, gradient + weight * (scores / norms) @ matrix

    bounds = np.tile(OPTIONS.log_variance_bounds, (len(means), 1)).astype(float)
    bounds[2 * count : 3 * count] = OPTIONS.log_precision_bounds
    bounds[ROUGHNESS] = OPTIONS.roughness_bounds
    bounds[[DISTANCE_NOISE, TRANSIENT]] = OPTIONS.log_fraction_bounds
    bounds[DISTANCE_NOISE, 1] = OPTIONS.max_log_distance_noise
    bounds[NOISE, 1] = OPTIONS.max_log_noise + np.log(max(1, expected_noise))
    limits = {"maxfun": OPTIONS.max_kernel_evaluations, "ftol": OPTIONS.kernel_tolerance}
    fit = minimize(
        compute_cost, initial.log_hyperparameters, jac=True, bounds=bounds, options=limits
    )
    return replace(initial, log_hyperparameters=fit.x)


@cache
def _build_hyperprior(count: int) -> tuple[Array, Array]:
    """Return (matrix, means) such that `matrix @ log_hyperparameters - means` has unit scale.

    The prior ties the nonlinear relevances of each of `count` parameters to its linear one.
    """
    unit = np.eye(3 * count + SCALAR_COUNT)
    linear, main, precisions = np.split(unit[:-SCALAR_COUNT], 3)
    level = linear.mean(0)
    terms = [
        (linear - level, 0, OPTIONS.relevance_prior),
        (main - linear, 0, OPTIONS.main_effect_prior),
        (precisions - (linear - level) / 2, -np.log(count), OPTIONS.precision_prior),
        (unit[[QUADRATIC]], 0, OPTIONS.quadratic_prior),
        (unit[[INTERACTION]] - level, np.log(count), OPTIONS.interaction_prior),
        (unit[[ROUGHNESS]], 0, OPTIONS.roughness_prior),
        (unit[[NOISE]], 0, OPTIONS.noise_prior),
        (unit[[DISTANCE_NOISE]], 0, OPTIONS.distance_noise_prior),
        (unit[[TRANSIENT]], 0, OPTIONS.transient_prior),
    ]
    matrix = np.vstack([rows / sd for rows, _, (_, sd) in terms])
    means = [np.full(len(rows), (mean + shift) / sd) for rows, shift, (mean, sd) in terms]
    return matrix, np.concatenate(means)
