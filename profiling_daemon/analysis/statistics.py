"""Summaries whose memory does not grow with the length of a capture."""

import array
import math

import numpy as np

from profiling_daemon.analysis.pipe.columns import Ints, runs

_EXACT_VALUES = 1 << 17
_KEPT_BITS = 11  # past that many values, a percentile is within 0.05%
_THINNED_VALUES = 2048
_BUCKETS = 512


class Distribution:
    """Count, total, least and greatest are always exact."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0
        self.thinned = array.array("q")  # evenly spaced values, in the order in which they came
        self._stride = 1
        self._recent = array.array("q")
        self._values: Ints = np.empty(0, np.int64)  # rounded, sorted and distinct
        self._counts = self._values
        self._extremes: list[int] = []

    def add(self, values: Ints) -> None:
        self.thinned.frombytes(values[-self.count % self._stride :: self._stride].tobytes())
        while len(self.thinned) > _THINNED_VALUES:
            self.thinned, self._stride = self.thinned[::2], 2 * self._stride
        self.count += len(values)
        self.total += exact_sum(values)
        self._recent.frombytes(values.tobytes())
        if len(self._recent) > _EXACT_VALUES:
            self._compress()

    def percentile(self, percent: int) -> int:
        """By nearest rank, so always a value that occurred. 0 gives the least, and 100 the greatest."""
        values, counts = self.histogram()
        rank = max(1, -(-self.count * percent // 100))
        if len(self._values) and rank in (1, self.count):
            return self._extremes[rank > 1]
        value = int(values[np.searchsorted(np.cumsum(counts), rank)])
        return min(max(value, self._extremes[0]), self._extremes[1]) if len(self._values) else value

    def histogram(self) -> tuple[Ints, Ints]:
        """Distinct values in order, and how often each came."""
        if not len(self._values):
            return np.unique(np.array(self._recent), return_counts=True)
        if self._recent:
            self._compress()
        return self._values, self._counts

    def _compress(self) -> None:
        recent, self._recent = np.array(self._recent), array.array("q")
        both = [int(recent.min()), int(recent.max()), *self._extremes]
        self._extremes = [min(both), max(both)]
        shift = np.maximum(np.frexp(recent.astype(np.float64))[1] - _KEPT_BITS, 0).astype(np.int64)
        values, counts = np.unique(
            (recent >> shift << shift) + (1 << shift >> 1), return_counts=True
        )
        values, counts = (
            np.concatenate([self._values, values]),
            np.concatenate([self._counts, counts]),
        )
        order = np.argsort(values, kind="stable")
        firsts = runs(values[order])
        self._values, self._counts = values[order][firsts], np.add.reduceat(counts[order], firsts)


def exact_sum(values: Ints) -> int:
    """Clock readings, for one, would overflow 64 bits."""
    return (int((values >> 32).sum()) << 32) + int((values & 0xFFFF_FFFF).sum())


class Series:
    """Values over time, in buckets that double in width whenever there are too many."""

    def __init__(self) -> None:
        self.shift = 10
        self.buckets: dict[int, list[float]] = {}  # weight, weighted sum, greatest

    def add(
        self, time: int, value: float, weight: float = 1, greatest: float | None = None
    ) -> None:
        self._pour(
            time >> self.shift, weight, value * weight, value if greatest is None else greatest
        )
        while len(self.buckets) > _BUCKETS:
            finer, self.buckets, self.shift = self.buckets, {}, self.shift + 1
            for key, bucket in finer.items():
                self._pour(key >> 1, *bucket)

    def add_many(self, times: Ints, values: Ints) -> None:
        shift = max(self.shift, ((int(times.max()) - int(times.min())) // _BUCKETS).bit_length())
        firsts = runs(times >> shift)
        counts = np.diff(firsts, append=len(times))
        means, peaks = (
            np.add.reduceat(values.astype(np.float64), firsts) / counts,
            np.maximum.reduceat(values, firsts),
        )
        for point in zip(
            times[firsts].tolist(), means.tolist(), counts.tolist(), peaks.tolist(), strict=True
        ):
            self.add(*point)

    def points(self) -> list[tuple[int, float, float]]:
        """Each bucket's start, mean and greatest value."""
        return [
            (key << self.shift, total / weight, peak)
            for key, (weight, total, peak) in sorted(self.buckets.items())
        ]

    def _pour(self, key: int, weight: float, total: float, greatest: float) -> None:
        bucket = self.buckets.setdefault(key, [0, 0, -math.inf])
        bucket[:] = bucket[0] + weight, bucket[1] + total, max(bucket[2], greatest)
