"""Time one correlation feature vector beside two SciPy methods. Use one BLAS thread:

OPENBLAS_NUM_THREADS=1 python benchmarks/distances.py [POINT_COUNT ...]

Each time includes indexing both point sets. The ten radii are chosen as in the likelihood.
"""

import sys
import timeit
from functools import partial

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from sigmatune.inference.likelihoods.distances import PointCloud
from sigmatune.model import Run, load_model
from sigmatune.observations.specs import ObservationSpec

SOURCES = {3: ("lorenz63", 1.0, 1), 256: ("kuramoto-sivashinsky", 2.0, 125)}
"""For each dimension count: the adapter, the time between points, and the member count."""
MAX_TREE_VALUES = 1e6
"""In 256 dimensions cKDTree prunes nothing, and a larger input would take minutes."""


def count_with_sigmatune(a, b, radii):
    """Count the pairs of rows of `a` and `b` within each of `radii`, with `PointCloud`."""
    return PointCloud(a).count_pairs(PointCloud(b), radii)


def count_with_histogram(a, b, radii):
    """Count the pairs of rows of `a` and `b` within each of `radii`, with `cdist` in blocks."""
    blocks = (cdist(a[i : i + 1000], b) for i in range(0, len(a), 1000))
    return np.cumsum(sum(np.histogram(block, [0, *radii])[0] for block in blocks))


def count_with_tree(a, b, radii):
    """Count the pairs of rows of `a` and `b` within each of `radii`, with `cKDTree`."""
    return cKDTree(a).count_neighbors(cKDTree(b), radii)


def sample_attractor(dimension_count, point_count, seed):
    """Return `point_count` states of the system with `dimension_count` variables, from `seed`."""
    name, interval, member_count = SOURCES[dimension_count]
    windows, observe = point_count // member_count, [ObservationSpec(variable="state")]
    length = 100 + interval * windows
    runs = [
        Run({}, length, 100, observe, seed + 2 * member, windows=windows, sampled=True)
        for member in range(member_count)
    ]
    results = load_model({"adapter": name}).simulate(runs)
    return np.concatenate([result.observed["state"].values for result in results])


def time_function(function):
    """Return the minimum seconds of `function` over about 2 s of calls, and its result."""
    results = []
    first_seconds = timeit.timeit(lambda: results.append(function()), number=1)
    repeats = timeit.repeat(function, number=1, repeat=min(30, int(2 / first_seconds)))
    return min([first_seconds, *repeats]), results[0]


def print_comparison(dimension_count, point_count):
    """Print the table row for `point_count` points in `dimension_count` dimensions."""
    a, b = (sample_attractor(dimension_count, point_count, seed) for seed in (0, 1))
    radii = np.geomspace(*np.quantile(cdist(a[:1000], b[:1000]), [1e-4, 0.9]), 10)
    count_with_sigmatune(a[:99], b[:99], radii)  # compiles the kernels
    methods = [count_with_sigmatune, count_with_histogram]
    if dimension_count * point_count <= MAX_TREE_VALUES:
        methods.append(count_with_tree)
    timings = [time_function(partial(method, a, b, radii)) for method in methods]
    seconds, counts = zip(*timings, strict=True)
    assert all(np.array_equal(counts[0], other) for other in counts)
    cells = [f"{1000 * value:.3g} ms" for value in seconds] + ["not run"] * (3 - len(methods))
    speedup = min(seconds[1:]) / seconds[0]
    print(f"| {dimension_count} | {point_count} | {' | '.join(cells)} | {speedup:.1f} |")


if __name__ == "__main__":
    print("| Dimensions | Points | sigmatune | cdist | cKDTree | Speed-up over the faster |")
    for dimension_count in SOURCES:
        for point_count in map(int, sys.argv[1:] or (1000, 16000)):
            print_comparison(dimension_count, point_count)
