"""Count the pairs of points within given radii, block by block.

In low dimensions the points are sorted into the leaves of a k-d tree, and distances are computed
only for radii between the minimum and maximum distance of two leaves' bounding boxes. In high
dimensions each block of squared distances comes from one matrix product.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.jit import jit_compile, jit_inline
from sigmatune._support.types import Array

Counts = NDArray[np.int64]

_MAX_TREE_DIMENSION = 9
"""Above this, bounding boxes prune too little to beat matrix products."""
_LEAF_SIZE, _BLOCK_SIZE = 32, 512
"""Points in a leaf and in a block of a matrix product, so that their distances fit in cache."""
_UNROLLED_DIMENSIONS = 3
"""The distance kernel's step. Coordinates are zero-padded to a multiple of it."""
_MIN_PAIRS_PER_THREAD = 4_000_000
"""Fewer pairs do not repay the start of a thread."""


class PointCloud:
    """`points` with shape (point, dimension), indexed for counting pairs."""

    def __init__(self, points: Array) -> None:
        self.points = np.ascontiguousarray(points, dtype=float)
        self.leaves = None
        if points.shape[1] <= _MAX_TREE_DIMENSION:
            padding = np.zeros((len(points), -points.shape[1] % _UNROLLED_DIMENSIONS))
            self.leaves = _build_leaves(np.hstack([self.points, padding]))

    def count_pairs(
        self, other: PointCloud, radii: Array, max_threads: int = 1, comm: Any = None
    ) -> Counts:
        """Count the pairs with a point of `other` that are at most each of `radii` apart.

        It uses up to `max_threads` threads. With an mpi4py communicator `comm` the call is
        collective: each rank counts a part, and all get the total.
        """
        pair_count = len(self.points) * len(other.points)
        thread_count = min(max_threads, 1 + pair_count // _MIN_PAIRS_PER_THREAD)
        if self.leaves is None:
            thread_count = 1  # BLAS has its own threads
        rank, rank_count = (comm.rank, comm.size) if comm else (0, 1)
        squared_radii = np.square(radii, dtype=float)

        def count_part(thread_index: int) -> Counts:
            worker = rank * thread_count + thread_index, rank_count * thread_count
            if self.leaves is None or other.leaves is None:
                return _count_by_products(self.points, other.points, squared_radii, *worker)
            return _count_by_leaves(*self.leaves, *other.leaves, squared_radii, *worker)

        if thread_count == 1:
            counts = count_part(0)
        else:
            with ThreadPoolExecutor(thread_count) as executor:
                counts = np.sum([*executor.map(count_part, range(thread_count))], axis=0)
        return comm.allreduce(counts) if comm else counts


def _count_by_products(
    a: Array, b: Array, squared_radii: Array, worker_index: int, worker_count: int
) -> Counts:
    """Count the pairs of rows of `a` and `b` within each of `squared_radii`.

    Only every `worker_count`-th row of `a`, from `worker_index`, is used.
    """
    center, counts = b.mean(0), np.zeros(len(squared_radii), np.int64)
    a, b = a[worker_index::worker_count] - center, b - center
    a_norms, b_norms = (np.einsum("ij,ij->i", points, points) for points in (a, b))
    for i in range(0, len(a), _BLOCK_SIZE):
        for j in range(0, len(b), _BLOCK_SIZE):
            products = a[i : i + _BLOCK_SIZE] @ b[j : j + _BLOCK_SIZE].T
            _add_block_counts(products, a_norms[i:], b_norms[j:], squared_radii, counts)
    return counts


@jit_inline
def _count_at_most(values: Array, limit: float) -> int:
    """Return how many of `values` do not exceed `limit`."""
    count = 0
    for i in range(len(values)):
        count += values[i] <= limit
    return count


@jit_compile
def _add_block_counts(
    products: Array, a_norms: Array, b_norms: Array, squared_radii: Array, counts: Counts
) -> None:
    """Add to `counts` a block's pairs within each of `squared_radii`.

    The inner `products` (a, b) are overwritten. `a_norms` and `b_norms` are squared norms.
    """
    for i in range(len(products)):
        row = products[i]
        for j in range(len(row)):
            row[j] = a_norms[i] + b_norms[j] - 2 * row[j]
        for k in range(len(squared_radii)):
            counts[k] += _count_at_most(row, squared_radii[k])


@jit_compile
def _build_leaves(points: Array) -> tuple[Array, Array]:
    """Split `points` (point, dimension) recursively along the widest dimension.

    Return the leaves (leaf, dimension, point), padded with NaN, and their bounding boxes
    (leaf, lower and upper, dimension).
    """
    point_count, dimension_count = points.shape
    order, pending_ranges = np.arange(point_count), [(0, point_count)]
    leaves = np.full((-(-point_count // _LEAF_SIZE), dimension_count, _LEAF_SIZE), np.nan)
    bounds = np.empty((len(leaves), 2, dimension_count))
    while pending_ranges:
        start, stop = pending_ranges.pop()
        lower, upper = bounds[start // _LEAF_SIZE]
        lower[:], upper[:] = np.inf, -np.inf
        for i in order[start:stop]:
            for d in range(dimension_count):
                lower[d], upper[d] = min(lower[d], points[i, d]), max(upper[d], points[i, d])
        if stop - start <= _LEAF_SIZE:
            for i in range(start, stop):
                for d in range(dimension_count):
                    leaves[start // _LEAF_SIZE, d, i - start] = points[order[i], d]
            continue
        left_size = _LEAF_SIZE * -((start - stop) // (2 * _LEAF_SIZE))  # half, in whole leaves
        _partition_indices(order[start:stop], points[:, np.argmax(upper - lower)], left_size)
        pending_ranges.extend([(start, start + left_size), (start + left_size, stop)])
    return leaves, bounds


@jit_compile
def _partition_indices(indices: NDArray[np.intp], values: Array, count: int) -> None:
    """Reorder `indices` so that those of the `count` smallest `values` come first.

    This is Hoare's quickselect, which is much faster than Numba's `argpartition`.
    """
    low, high = 0, len(indices) - 1
    while low < high:
        pivot, i, j = values[indices[count]], low, high
        while i <= j:
            while values[indices[i]] < pivot:
                i += 1
            while values[indices[j]] > pivot:
                j -= 1
            if i <= j:
                indices[i], indices[j] = indices[j], indices[i]
                i, j = i + 1, j - 1
        low, high = (i if j < count else low), (j if count < i else high)


@jit_compile
def _count_by_leaves(
    a: Array,
    a_bounds: Array,
    b: Array,
    b_bounds: Array,
    squared_radii: Array,
    worker_index: int,
    worker_count: int,
) -> Counts:
    """Count the pairs within each of `squared_radii` between the leaves `a` and `b`.

    They and their bounds are from `_build_leaves`. Only every `worker_count`-th leaf of `a`, from
    `worker_index`, is used.
    """
    counts = np.zeros(len(squared_radii), np.int64)
    squared_distances = np.empty(_LEAF_SIZE * _LEAF_SIZE)
    b_sizes = np.isfinite(b[:, 0]).sum(1)
    for a_leaf in range(worker_index, len(a), worker_count):
        a_size = np.isfinite(a[a_leaf, 0]).sum()
        for b_leaf in range(len(b)):
            min_squared = max_squared = 0.0
            for d in range(a.shape[1]):
                gap_above = b_bounds[b_leaf, 0, d] - a_bounds[a_leaf, 1, d]
                gap_below = a_bounds[a_leaf, 0, d] - b_bounds[b_leaf, 1, d]
                min_squared += max(gap_above, gap_below, 0.0) ** 2
                max_squared += min(gap_above, gap_below) ** 2
            has_distances = False
            for k in range(len(squared_radii)):
                if squared_radii[k] >= max_squared:
                    counts[k] += a_size * b_sizes[b_leaf]
                elif squared_radii[k] >= min_squared:
                    if not has_distances:
                        _compute_leaf_distances(a, a_leaf, b, b_leaf, squared_distances)
                        has_distances = True
                    counts[k] += _count_at_most(squared_distances, squared_radii[k])
    return counts


@jit_inline
def _compute_leaf_distances(a: Array, p: int, b: Array, q: int, result: Array) -> None:
    """Store the squared distances between leaves `a[p]` and `b[q]` in the flat array `result`."""
    for d in range(0, a.shape[1], _UNROLLED_DIMENSIONS):
        for i in range(_LEAF_SIZE):
            x, y, z = a[p, d, i], a[p, d + 1, i], a[p, d + 2, i]
            for j in range(b.shape[2]):
                term = (x - b[q, d, j]) ** 2 + (y - b[q, d + 1, j]) ** 2 + (z - b[q, d + 2, j]) ** 2
                index = np.uint64(i * _LEAF_SIZE + j)  # unsigned, so that the loop is vectorized
                result[index] = result[index] + term if d else term
