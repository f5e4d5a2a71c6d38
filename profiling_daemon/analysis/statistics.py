"""Summaries of many values, whose memory does not grow with the length of a capture.

A `Distribution` answers percentiles. It keeps every value until it has 131,072. From then on it
rounds each to its 11 leading bits and only counts how often each rounded value came: 1,000,003 ns
and 1,000,100 ns both count as 1,000,192. A percentile is then within 0.05%.

A `Series` feeds a plot. It adds values up in buckets of time, and joins neighbouring buckets
whenever there are more than a plot can show.
"""

import array
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.model import Ints

_EXACT_VALUES = 1 << 17
_KEPT_BITS = 11
_THINNED_VALUES = 2048
_FEW_VALUES = 64  # Python deals with so many faster than NumPy can be called
_MAX_BUCKETS = 512
_NO_VALUES: Ints = np.empty(0, np.int64)
_SMALLEST = -(2**63)
_LARGEST = 2**63 - 1


class Distribution:
    """Percentiles of whole numbers. Count, total, least and greatest are always exact.

    Each of 50,000 layers may have one, so a small one is kept small, and does without NumPy, whose
    every call takes microseconds.
    """

    __slots__ = (
        "_greatest",
        "_least",
        "_rounded",
        "_rounded_counts",
        "_stride",
        "_thinned",
        "_unrounded",
        "count",
        "total",
    )

    def __init__(self) -> None:
        self.count = 0
        self.total = 0
        self._unrounded = array.array("q")
        self._thinned: array.array[int] | None = None  # None while `_unrounded` can stand for it
        self._stride = 1  # from one value of `thinned` to the next
        self._rounded = _NO_VALUES  # sorted and distinct
        self._rounded_counts = _NO_VALUES
        # The extremes of the values that have been rounded, as they were before.
        self._least = _LARGEST
        self._greatest = _SMALLEST

    @property
    def thinned(self) -> Sequence[int]:
        """Evenly spaced values, in the order in which they came."""
        return self._unrounded if self._thinned is None else self._thinned

    def add(self, values: Ints, total: int | None = None) -> None:
        """Adds values. A caller that knows their total saves time by giving it."""
        if self._thinned is not None or self.count + len(values) > _THINNED_VALUES:
            self._thin(values)
        self.count += len(values)
        self.total += exact_sum(values) if total is None else total
        self._unrounded.frombytes(values.tobytes())
        if len(self._unrounded) > _EXACT_VALUES:
            self._round()

    def merge(self, other: "Distribution") -> None:
        """Adds all of another's values. They have no order in time, so `thinned` gets none."""
        if not other.count:
            return
        self._thin(_NO_VALUES)
        self.count += other.count
        self.total += other.total
        self._unrounded.extend(other._unrounded)
        if len(other._rounded):
            self._least = min(self._least, other._least)
            self._greatest = max(self._greatest, other._greatest)
            self._count_rounded(other._rounded, other._rounded_counts)
        if len(self._unrounded) > _EXACT_VALUES:
            self._round()

    def percentile(self, percent: int) -> int:
        """The value at the nearest rank. 0 gives the least, and 100 the greatest."""
        return self.percentiles([percent])[0]

    def percentiles(self, percents: Iterable[int]) -> list[int]:
        """Several percentiles, for the cost of one."""
        return self.at_ranks([(self.count * percent + 99) // 100 or 1 for percent in percents])

    def at_ranks(self, ranks: Iterable[int]) -> list[int]:
        """The values at some places in their order. The least has rank 1."""
        if len(self._rounded):
            return [self._rounded_at(rank) for rank in ranks]
        if self.count <= _FEW_VALUES:
            few = sorted(self._unrounded)
            return [few[rank - 1] for rank in ranks]
        many = np.sort(self._unrounded)
        return [int(many[rank - 1]) for rank in ranks]

    def histogram(self) -> tuple[Ints, Ints]:
        """Distinct values in order, and how often each came."""
        if not len(self._rounded):
            return np.unique(np.array(self._unrounded), return_counts=True)
        if self._unrounded:
            self._round()
        return self._rounded, self._rounded_counts

    def _thin(self, new_values: Ints) -> None:
        if self._thinned is None:
            self._thinned = self._unrounded[:]
        next_kept = -self.count % self._stride
        self._thinned.frombytes(new_values[next_kept :: self._stride].tobytes())
        while len(self._thinned) > _THINNED_VALUES:
            self._thinned = self._thinned[::2]
            self._stride *= 2

    def _rounded_at(self, rank: int) -> int:
        values, counts = self.histogram()
        if rank == 1:
            return self._least
        if rank == self.count:
            return self._greatest
        value = int(values[np.searchsorted(np.cumsum(counts), rank)])
        return min(max(value, self._least), self._greatest)

    def _round(self) -> None:
        exact = np.array(self._unrounded)
        self._unrounded = array.array("q")
        self._least = min(self._least, int(exact.min()))
        self._greatest = max(self._greatest, int(exact.max()))

        _, bit_lengths = np.frexp(exact.astype(np.float64))
        dropped_bits = np.maximum(bit_lengths - _KEPT_BITS, 0).astype(np.int64)
        rounded_down = exact >> dropped_bits << dropped_bits
        half_step = 1 << dropped_bits >> 1
        self._count_rounded(*np.unique(rounded_down + half_step, return_counts=True))

    def _count_rounded(self, new_values: Ints, new_counts: Ints) -> None:
        values = np.concatenate([self._rounded, new_values])
        counts = np.concatenate([self._rounded_counts, new_counts])
        order = np.argsort(values, kind="stable")
        firsts = _run_starts(values[order])
        self._rounded = values[order][firsts]
        self._rounded_counts = np.add.reduceat(counts[order], firsts)


def exact_sum(values: Ints) -> int:
    """Adds values up, even past 64 bits, as a few clock readings already are."""
    if len(values) <= _FEW_VALUES:
        return int(sum(values.tolist()))
    high_halves = int((values >> 32).sum())
    low_halves = int((values & 0xFFFF_FFFF).sum())
    return (high_halves << 32) + low_halves


def exact_sums(values: Ints, firsts: Ints) -> list[int]:
    """`exact_sum` of each part, where `firsts` says at which index each begins. None is empty."""
    high_halves = np.add.reduceat(values >> 32, firsts).tolist()
    low_halves = np.add.reduceat(values & 0xFFFF_FFFF, firsts).tolist()
    return [(high << 32) + low for high, low in zip(high_halves, low_halves, strict=True)]


def _run_starts(values: Ints) -> Ints:
    """The index at which each run of equal values begins."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return np.flatnonzero(differs)


class Point(NamedTuple):
    time_ns: int  # when its bucket starts
    mean: float
    peak: float


@dataclass(slots=True)
class _Bucket:
    weight: float = 0
    weighted_sum: float = 0
    peak: float = -math.inf


class Series:
    """Values over time, in buckets that double in width whenever there are too many."""

    def __init__(self) -> None:
        self._width_bits = 10  # a bucket is 2 ** this many nanoseconds wide
        self._buckets: dict[int, _Bucket] = {}  # by start, in units of that width

    @property
    def is_empty(self) -> bool:
        return not self._buckets

    def add(self, time_ns: int, value: float, weight: float = 1, peak: float | None = None) -> None:
        """Adds a value, or the mean of several, whose greatest is `peak`."""
        if peak is None:
            peak = value
        self._add_to_bucket(time_ns >> self._width_bits, weight, value * weight, peak)
        while len(self._buckets) > _MAX_BUCKETS:
            self._widen()

    def add_many(self, times: Ints, values: Ints) -> None:
        length_ns = int(times.max()) - int(times.min())
        width_bits = max(self._width_bits, (length_ns // _MAX_BUCKETS).bit_length())
        firsts = _run_starts(times >> width_bits)
        counts = np.diff(firsts, append=len(times))
        means = np.add.reduceat(values.astype(np.float64), firsts) / counts
        peaks = np.maximum.reduceat(values, firsts)
        for time_ns, mean, count, peak in zip(
            times[firsts].tolist(), means.tolist(), counts.tolist(), peaks.tolist(), strict=True
        ):
            self.add(time_ns, mean, count, peak)

    def points(self) -> list[Point]:
        """One point for each bucket, in order of time."""
        return [
            Point(key << self._width_bits, bucket.weighted_sum / bucket.weight, bucket.peak)
            for key, bucket in sorted(self._buckets.items())
        ]

    def _widen(self) -> None:
        narrow = self._buckets
        self._buckets = {}
        self._width_bits += 1
        for key, bucket in narrow.items():
            self._add_to_bucket(key // 2, bucket.weight, bucket.weighted_sum, bucket.peak)

    def _add_to_bucket(self, key: int, weight: float, weighted_sum: float, peak: float) -> None:
        if key not in self._buckets:
            self._buckets[key] = _Bucket()
        bucket = self._buckets[key]
        bucket.weight += weight
        bucket.weighted_sum += weighted_sum
        bucket.peak = max(bucket.peak, peak)
