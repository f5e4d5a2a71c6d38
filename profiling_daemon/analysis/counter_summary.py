"""Adds one counter's samples up, into figures that agree with each other.

A delta says how much was counted since its baseline, which is the sample before it, or the time
that the daemon gives in `since_ns`. A first delta may reach back long before the capture: a program
that ran 900 inferences before it and 10 during it sends 900, then 10. So each delta counts either
as *earlier* than the capture or as *in* it, by its baseline.

A delta that is in the capture counts toward the total and the rates alike. The mean rate is
therefore that total over `counted_ns`, and lies between the least rate and the greatest. A delta
whose baseline was lost is *untimed*: it has an amount, but no rate of its own.

A capture of the flight recorder says only at its end when it began. So a counter's first deltas
wait, and `close` places them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from profiling_daemon.analysis.statistics import Series
from profiling_daemon.client.events import Counter, Sample

# At most three begin before the capture: the history, one in flight, and one after a pause.
_WAITING_DELTAS = 8
# A capture grows backwards by this much at most, to hold the period in which it began.
_LONGEST_OVERHANG_NS = 10**9


class _WaitingDelta(NamedTuple):
    sample: Sample
    previous_ns: int | None  # when the sample before it was taken


@dataclass(frozen=True, slots=True)
class Beginning:
    """What decides whether a counter's first deltas are in the capture."""

    time_ns: int
    has_baselines: bool  # the daemon that made the capture sends `CountedSince`
    counter_is_older: bool  # decides about a first delta that has no baseline


class CounterSummary:
    """The figures of an absolute value, or of a delta's rate. Read them after `close`."""

    def __init__(self, counter: Counter, series: Series | None) -> None:
        self.counter = counter
        self.series = series
        self.samples = 0
        self.last: float = 0
        self.earlier: float = 0  # counted before the capture began
        self.in_capture: float = 0
        self.least = math.inf
        self.greatest = -math.inf
        self.mean = math.nan
        self.counted_ns = 0  # the time that a delta's mean is taken over
        self.extent: tuple[int, int] | None = None  # of the deltas that are in the capture
        self._weight = 0  # samples of an absolute value, or nanoseconds of a delta
        self._weighted: float = 0
        self._untimed: float = 0  # counted in some unknown part of `_untimed_ns`
        self._untimed_ns = 0
        self._previous_ns: int | None = None
        self._waiting: list[_WaitingDelta] = []

    def add(self, sample: Sample) -> None:
        self.samples += 1
        self.last = sample.value
        if self.counter.absolute:
            self._add_level(sample.timestamp_ns, sample.value, 1)
        elif self._previous_ns is None or len(self._waiting) < _WAITING_DELTAS:
            self._waiting.append(_WaitingDelta(sample, self._previous_ns))
        else:
            self._count(sample, self._previous_ns)
        self._previous_ns = sample.timestamp_ns

    def close(self, beginning: Beginning) -> None:
        for sample, previous_ns in self._waiting:
            self._place(sample, previous_ns, beginning)
        self._waiting = []
        self._settle_mean()

    def _place(self, sample: Sample, previous_ns: int | None, beginning: Beginning) -> None:
        """Decides whether one of the first deltas is earlier than the capture, or in it."""
        if sample.since_ns is not None:
            start_ns = max(sample.since_ns, previous_ns or 0)
            if start_ns < beginning.time_ns:
                self.earlier += sample.value
            elif start_ns >= sample.timestamp_ns:
                # A daemon that was late dated its counter after this value.
                self._count_untimed(sample, max(previous_ns or 0, beginning.time_ns))
            else:
                self._count(sample, start_ns)
        elif previous_ns is None:
            if beginning.counter_is_older:
                self.earlier += sample.value
            else:
                self.in_capture += sample.value
        elif beginning.has_baselines and previous_ns < beginning.time_ns - _LONGEST_OVERHANG_NS:
            self._count_untimed(sample, beginning.time_ns)
        else:
            self._count(sample, previous_ns)

    def _count(self, sample: Sample, earliest_ns: int) -> None:
        """Adds a delta that is in the capture, and that cannot have begun before `earliest_ns`."""
        start_ns = max(sample.since_ns or 0, earliest_ns)
        interval_ns = sample.timestamp_ns - start_ns
        if sample.since_ns is None and sample.interval_ns is None and interval_ns > 0:
            # The first after a reconnection, in a capture without baselines.
            self.in_capture += sample.value
        elif interval_ns <= 0 or not (sample.since_ns or sample.interval_ns):
            self._count_untimed(sample, start_ns)
        else:
            self.in_capture += sample.value
            self._add_level(sample.timestamp_ns, sample.value * 1e9 / interval_ns, interval_ns)
            self._extend(start_ns, sample.timestamp_ns)

    def _count_untimed(self, sample: Sample, earliest_ns: int) -> None:
        self.in_capture += sample.value
        self._untimed += sample.value
        if sample.timestamp_ns > earliest_ns:
            self._untimed_ns += sample.timestamp_ns - earliest_ns
            self._extend(earliest_ns, sample.timestamp_ns)

    def _add_level(self, timestamp_ns: int, level: float, weight: int) -> None:
        self.least = min(self.least, level)
        self.greatest = max(self.greatest, level)
        self._weight += weight
        self._weighted += level * weight
        if self.series:
            self.series.add(timestamp_ns, level, weight)

    def _settle_mean(self) -> None:
        """Takes untimed deltas to have come at the others' rate, or as fast as needed to fit."""
        counted = self._weighted + self._untimed * 1e9
        weight: float = self._weight
        if self._untimed:
            at_the_same_rate = (
                self._untimed * 1e9 * self._weight / self._weighted if self._weighted else math.inf
            )
            weight += min(self._untimed_ns, at_the_same_rate)
        if weight:
            self.mean = counted / weight
            self.counted_ns = round(weight)
            self.least = min(self.least, self.mean)
            self.greatest = max(self.greatest, self.mean)

    def _extend(self, start_ns: int, end_ns: int) -> None:
        earliest, latest = self.extent or (start_ns, end_ns)
        self.extent = (min(earliest, start_ns), max(latest, end_ns))
