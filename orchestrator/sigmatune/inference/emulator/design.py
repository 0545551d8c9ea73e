"""Which runs to make: the first design, batches that reduce regret, and global exploration."""

import numpy as np
lazy from scipy.linalg import qr

from sigmatune._support.types import Array
from sigmatune.inference.emulator.coordinates import SearchCoordinates
from sigmatune.inference.emulator.surrogate import Surrogate
from sigmatune.inference.options import OPTIONS


def build_initial_design(
    coordinates: SearchCoordinates,
    center: Array,
    offsets: Array,
    size: int,
    random: np.random.Generator,
) -> Array:
    """Return `size` points: `center`, and nearly orthogonal two-level runs at +- `offsets`.

    Points beyond the N + 1 that determine a linear model are spread over a wider box.
    """
    count = len(center)
    signs = random.choice([-1.0, 1.0], (OPTIONS.sign_pool_factor * count, count))
    pivots = qr(np.column_stack([np.ones(len(signs)), signs]).T, mode="r", pivoting=True)[1]
    extra_count = max(0, size - count - 2)
    strata = random.permuted(np.tile(np.arange(extra_count), (count, 1)), axis=1).T
    hypercube = 2 * (strata + random.random(strata.shape)) / max(1, extra_count) - 1
    extents = OPTIONS.initial_hypercube_factor * offsets
    lower, upper = np.clip([center - extents, center + extents], *coordinates.bounds)
    wide = (lower + upper) / 2 + hypercube * (upper - lower) / 2
    points = np.vstack([center, center + offsets * signs[pivots[: count + 1]], wide])
    return coordinates.clip_points(points[:size])


def compute_regret_weights(surrogate: Surrogate, point: Array, hidden_cost: float = 0) -> Array:
    """Return rows that map one output's errors in value and gradient to the next step's regret.

    The regret is the cost that a Gauss-Newton step from `point` loses through those errors.
    The step grows with the cost at `point`, which may be `hidden_cost` above the prediction.
    """
    count, output_count = len(point), surrogate.emulator.output_count
    moments = surrogate.compute_moments(point)
    eigenvalues, eigenvectors = np.linalg.eigh(moments[1:, 1:])
    precisions = np.maximum(eigenvalues, 0) + OPTIONS.uniform_precision
    weights = np.zeros((count + 1, count + 1))
    weights[0, 0] = np.sqrt(min(count, output_count))
    weights[1:, 1:] = (
        eigenvectors * np.sqrt(max(moments[0, 0] + hidden_cost, count) / precisions)
    ).T
    return weights


def compute_regret(surrogate: Surrogate, point: Array) -> float:
    """Return the cost that the emulator's errors at `point` are expected to lose."""
    weights = compute_regret_weights(surrogate, point)
    return float(np.trace(weights @ surrogate.emulator.linearize(point)[1] @ weights.T))


def select_batch(
    surrogate: Surrogate,
    point: Array,
    required: Array,
    size: int,
    length_fraction: float,
    random: np.random.Generator,
    posterior_points: Array | None = None,
) -> Array:
    """Return `size` points: those `required`, then greedily the best at reducing the regret.

    The regret is that of a step from `point`. Given `posterior_points`, the emulator's
    variance at those is reduced instead. The runs will average over `length_fraction` of the
    full period.
    """
    emulator, kernel = surrogate.emulator, surrogate.emulator.kernel
    hidden_cost = emulator.output_count * float(emulator.predict(point[None])[1][0])
    regret_weights = compute_regret_weights(surrogate, point, hidden_cost)
    candidates = np.vstack(
        [required, _draw_candidates(surrogate, point, regret_weights, size, random)]
    )
    if posterior_points is not None:
        candidates = np.vstack(
            [candidates, _make_runnable(surrogate.coordinates, posterior_points)]
        )
    means, variances = emulator.predict(candidates)
    distances = np.sum((means - means[0]) ** 2, axis=1) / emulator.output_count
    noise = kernel.compute_noise(distances, length_fraction)
    features = kernel.compute_features(candidates)
    projected = emulator.project_points(candidates, features)
    if posterior_points is None:
        cross = kernel.linearize(point, candidates, features)[0]
        influences = regret_weights @ (
            cross - emulator.project_linearization(point)[0] @ projected.T
        )
    else:
        rows = slice(-len(posterior_points), None)
        influences = (
            kernel.compute_matrix(candidates[rows], candidates) - projected[rows] @ projected.T
        )
    success = surrogate.failures.predict_success(candidates) ** OPTIONS.failure_aversion
    chosen: list[int] = []
    for order in range(size):
        spreads = np.maximum(variances, 0) + noise
        utilities = success * np.sum(influences**2, axis=0) / spreads
        utilities[chosen] = -1
        index = order if order < len(required) else int(np.argmax(utilities))
        chosen.append(index)
        # Condition on a run at the chosen point, whose outputs do not affect the covariances.
        column = (
            features @ (features[index] * kernel.feature_variances) - projected @ projected[index]
        )
        column += kernel.compute_interaction(candidates[[index]], candidates)[0]
        column /= np.sqrt(spreads[index])
        influences -= np.outer(influences[:, index] / np.sqrt(spreads[index]), column)
        variances, projected = variances - column**2, np.column_stack([projected, column])
    return candidates[chosen]


def draw_global_candidates(
    surrogate: Surrogate, point: Array, random: np.random.Generator
) -> Array:
    """Return points across the search box: `point` with few parameters redrawn, and with all."""
    (lower, upper), count = _compute_exploration_box(surrogate, point), len(point)
    size = OPTIONS.candidate_count + OPTIONS.candidates_per_member * count
    draws = random.uniform(lower, upper, (3, size, count))
    is_redrawn = np.eye(count, dtype=bool)[np.arange(size) % count]
    fractions = random.random((size, 1))
    points = [
        np.where(is_redrawn, draws[0], point),
        point + fractions * (draws[1] - point),
        draws[2],
    ]
    runnable = _make_runnable(surrogate.coordinates, np.vstack([*points, point]))
    log_odds = surrogate.failures.compute_log_odds(runnable)
    return runnable[log_odds <= np.maximum(0, log_odds[-1])]


def predict_costs(surrogate: Surrogate, points: Array, bound_sd: float) -> tuple[Array, Array]:
    """Return the cost of the emulator's mean at `points`, and a lower bound of the true cost.

    The bound is `bound_sd` standard deviations below the mean of the residual's norm, which is
    nearly Gaussian however few outputs are independent. It is negative where the emulator is too
    uncertain to exclude a perfect fit.
    """
    emulator = surrogate.emulator
    means, variances = emulator.predict(points)
    terms = surrogate.build_residuals(points, means) ** 2
    squares, costs = terms[:, : emulator.residuals.shape[1]].sum(1), terms.sum(1)
    errors = emulator.output_count * variances
    expected = squares + errors + OPTIONS.jitter
    norm_variances = errors * (1 - errors / expected / 2) / emulator.independent_output_count
    norms = np.sqrt(expected - norm_variances) - bound_sd * np.sqrt(norm_variances)
    return costs, costs - squares + norms * np.abs(norms)


def select_dispersed_points(candidates: Array, existing: Array, size: int) -> Array:
    """Return `size` of `candidates`, each in turn the farthest from `existing` and the others."""
    distances = np.min([np.sum((candidates - point) ** 2, axis=1) for point in existing], axis=0)
    chosen = []
    for _ in range(size):
        chosen.append(candidates[np.argmax(distances)])
        distances = np.minimum(distances, np.sum((candidates - chosen[-1]) ** 2, axis=1))
    return np.array(chosen)


def _compute_exploration_box(surrogate: Surrogate, point: Array) -> Array:
    """Return (2, parameter): the limits, narrowed to within reach of `point` and the good runs."""
    emulator = surrogate.emulator
    is_good = emulator.misfits <= OPTIONS.max_explored_cost_ratio * emulator.misfits.min()
    points = np.vstack([emulator.runs.points[is_good], point])
    reaches = np.maximum(1 / surrogate.coordinates.expansions, np.ptp(points, axis=0))
    return np.clip([points.min(0) - reaches, points.max(0) + reaches], *surrogate.limits)


def _draw_candidates(
    surrogate: Surrogate,
    point: Array,
    regret_weights: Array,
    batch_size: int,
    random: np.random.Generator,
) -> Array:
    """Draw points around `point`: along the objective's contours, and two-level runs."""
    count = len(point)
    size = OPTIONS.candidate_count + OPTIONS.candidates_per_member * max(count, batch_size)
    smallest, largest = np.log(OPTIONS.contour_scales)
    scales = np.exp(random.uniform(smallest, largest, (size, 1)))
    shaped = (
        scales * random.standard_normal((size, count)) @ regret_weights[1:, 1:] / np.sqrt(count)
    )
    lengths = np.sqrt(np.mean(shaped**2, axis=1, keepdims=True))
    shaped /= np.maximum(1, lengths / OPTIONS.candidate_offsets[1])
    offsets = random.uniform(*OPTIONS.candidate_offsets, (size, 1))
    two_level = offsets * random.choice([-1, 1], (size, count))
    return _make_runnable(surrogate.coordinates, point + np.vstack([shaped, two_level]))


def _make_runnable(coordinates: SearchCoordinates, points: Array) -> Array:
    """Return `points` within their bounds, with integer parameters rounded."""
    return coordinates.to_points(coordinates.to_valid_values(points))
