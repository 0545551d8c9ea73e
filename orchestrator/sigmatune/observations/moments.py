"""Weighted means and variances over time, accumulated in double precision."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import Any

import numpy as np

from sigmatune._support.types import Array

_BATCH_VALUE_COUNT = 2_000_000
"""Records go to the thread about this many values at a time, which amortises the handover."""
_MAX_BATCH_SIZE = 1000

type WeightedArrays = tuple[Sequence[Any], Any]


class Moments:
    """The running sums of several arrays that share their weights."""

    def __init__(self, has_variance: bool) -> None:
        self.has_variance = has_variance
        self.weight_sum: Any = 0.0
        self._sums: list[Array] = []
        self._square_sums: list[Array] = []

    @property
    def has_records(self) -> bool:
        return bool(self._sums)

    def add_record(self, arrays: Sequence[Any], weight: Any) -> None:
        """Add one record of each array. `weight` is a number, or broadcasts against them."""
        if not self._sums:
            self._sums = [np.zeros(array.shape) for array in arrays]
            self._square_sums = [np.zeros(array.shape) for array in arrays if self.has_variance]
        is_unweighted = np.ndim(weight) == 0 and weight == 1
        self.weight_sum = self.weight_sum + weight
        with np.errstate(all="ignore"):
            for index, array in enumerate(arrays):
                weighted = array if is_unweighted else np.multiply(array, weight, dtype=float)
                self._sums[index] += weighted
                if self.has_variance:
                    self._square_sums[index] += np.multiply(weighted, array, dtype=float)

    def add_records(self, records: Iterator[WeightedArrays]) -> None:
        """Add `records` in a thread, one batch while the next is read."""
        if not (first := next(records, None)):
            return
        self.add_record(*first)
        batch_size = max(1, min(_MAX_BATCH_SIZE, _BATCH_VALUE_COUNT // first[0][0].size))
        with ThreadPoolExecutor(1) as executor:
            pending: Future[None] | None = None
            for batch in batched(records, batch_size, strict=False):
                if pending:
                    pending.result()
                pending = executor.submit(self._add_batch, batch)
            if pending:
                pending.result()

    def _add_batch(self, batch: Sequence[WeightedArrays]) -> None:
        for arrays, weight in batch:
            self.add_record(arrays, weight)

    def compute_statistics(self) -> list[Array]:
        """Return the mean or variance of each array."""
        with np.errstate(all="ignore"):
            means = [total / self.weight_sum for total in self._sums]
            if not self.has_variance:
                return means
            pairs = zip(self._square_sums, means, strict=True)
            return [np.maximum(total / self.weight_sum - mean**2, 0) for total, mean in pairs]
