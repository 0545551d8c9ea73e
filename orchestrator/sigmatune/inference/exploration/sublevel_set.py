"""Uniform samples from a small part of a box, by subset simulation (Au and Beck 2001)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array

SAMPLE_COUNT = 2000
_SURVIVOR_FRACTION = 0.1
_MOVES_PER_LEVEL = 10
_MIN_PROGRESS = 0.05
"""A level that closes less of the gap to the threshold is in a local minimum above it."""
_MIN_STEP_SIZE = 0.05
"""A move is the difference of two samples times a log-uniform factor between this and 1."""

type Function = Callable[[Array], Array]
"""Maps (point, parameter) to (point,)."""


def sample_sublevel_set(
    function: Function, threshold: float, box: Array, core: Array, random: np.random.Generator
) -> tuple[Array, float]:
    """Return uniform samples of {x in `box`: function(x) <= `threshold`}, and its volume fraction.

    `box` and `core` have shape (2, parameter), and the centre of `core` must be in the set. The
    inside and the outside of `core` are sampled apart, because a search of the whole box can end
    in a broad, shallow basin and miss a narrow one.
    """
    center, half_widths = core.mean(axis=0), (core[1] - core[0]) / 2
    inner_points, inner_fraction = box[:0], 0.0
    while not inner_fraction:
        core = np.clip([center - half_widths, center + half_widths], *box)
        inner_points, inner_fraction = _simulate_subsets(function, threshold, core, random)
        half_widths = half_widths / 2
    inner_fraction *= float(np.prod((core[1] - core[0]) / (box[1] - box[0])))

    def evaluate_outside(points: Array) -> Array:
        return np.where(_is_in_box(points, core), np.inf, function(points))

    outer_points, outer_fraction = _simulate_subsets(evaluate_outside, threshold, box, random)
    outer_count = round(SAMPLE_COUNT * outer_fraction / (inner_fraction + outer_fraction))
    points = np.vstack([inner_points[outer_count:], outer_points[:outer_count]])
    return random.permutation(points), min(1, inner_fraction + outer_fraction)


def _simulate_subsets(
    function: Function, threshold: float, box: Array, random: np.random.Generator
) -> tuple[Array, float]:
    """Return samples of the set within `box`, and its volume fraction: 0 if none was found."""
    points = random.uniform(box[0], box[1], (SAMPLE_COUNT, box.shape[1]))
    values, fraction, level = function(points), 1.0, np.inf
    while level > threshold:
        if not len(finite_values := values[values < np.inf]):
            return points[:0], 0
        next_level = max(threshold, float(np.quantile(finite_values, _SURVIVOR_FRACTION)))
        if next_level - threshold > (1 - _MIN_PROGRESS) * (level - threshold):
            return points[:0], 0
        level, survivors = next_level, np.flatnonzero(values <= next_level)
        fraction *= len(survivors) / SAMPLE_COUNT
        chosen = np.resize(survivors, SAMPLE_COUNT)
        points, values = points[chosen], values[chosen]
        for _ in range(_MOVES_PER_LEVEL):
            sizes = _MIN_STEP_SIZE ** random.random((SAMPLE_COUNT, 1))
            proposed = points + sizes * (random.permutation(points) - random.permutation(points))
            proposed_values = function(np.clip(proposed, *box))
            is_accepted = _is_in_box(proposed, box) & (proposed_values <= level)
            points[is_accepted] = proposed[is_accepted]
            values[is_accepted] = proposed_values[is_accepted]
    return points, fraction


def _is_in_box(points: Array, box: Array) -> NDArray[np.bool_]:
    return ((points >= box[0]) & (points <= box[1])).all(axis=1)
