"""What went on around a runtime's inferences: its process's counters, its neighbours, its losses.

A sample may cover several inferences, so what it says of one of them is an estimate. Only
what it counted beyond the usual rate is evidence of a spike, and the slow inferences that it
overlaps must share that.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.causes.explanation import busiest
from profiling_daemon.analysis.causes.history import History, Window
from profiling_daemon.analysis.causes.reasoning import Counters, Sampled
from profiling_daemon.analysis.model import (
    NONE,
    Finding,
    Ints,
    Outage,
    Stretch,
    is_throttled_time,
    is_wait_for_a_core,
)
from profiling_daemon.client.events import Counter, Sample
from protocol.extension import Neighbour, Shortage

_MAX_SHORTAGES = 1 << 14
_MAX_OUTAGES = 1 << 14
_MAX_CORES = 256
_DROPPED_FREQUENCY = 0.8  # of the usual


class Rivals(NamedTuple):
    """The slow inferences that may have had part of what a sample counted."""

    start: Ints
    end: Ints
    waited: Ints  # the part of each one's excess that its thread is known to have waited
    open: Ints  # the rest of its excess


@dataclass(frozen=True, slots=True)
class UsualRates:
    """What the counters show while a network's inferences run."""

    wait: float
    throttled: float
    frequencies: dict[Counter, float]


@dataclass(slots=True)
class Surroundings:
    """Those of one runtime. Counters are in nanoseconds."""

    frequencies: dict[Counter, History]  # the machine's
    histories: dict[str, History] = field(default_factory=dict)
    shortages: list[Shortage] = field(default_factory=list)
    outages: list[Stretch] = field(default_factory=list)

    def covers(self, end_ns: int) -> bool:
        """Whether the samples have come that tell of the time up to a moment."""
        return all(history.end_ns >= end_ns for history in self.histories.values())

    def usual_rates(self, moments: Ints) -> UsualRates:
        rates = {name: history.usual_rate(moments) for name, history in self.histories.items()}
        frequencies = {core: each.usual_rate(moments) for core, each in self.frequencies.items()}
        return UsualRates(rates.get("wait", 0), rates.get("throttled", 0), frequencies)

    def counters(self, rivals: Rivals, index: int, usual: UsualRates) -> Counters:
        """What the counters suggest for one of the rivals."""
        span = (int(rivals.start[index]), int(rivals.end[index]))
        wait = self._window("wait", span)
        throttled = self._window("throttled", span)
        cpu = self._window("cpu", span)
        # Waits are summed over threads, and so is the time that they are a fraction of.
        threads = max((wait.rate if wait else 0) + (cpu.rate if cpu else 0), 1)
        limit = self.histories.get("throttled")
        return Counters(
            _sampled(wait, usual.wait, threads, rivals, index),
            _sampled(throttled, usual.throttled, threads, rivals, index),
            may_be_throttled=limit is not None and limit.has_counted and throttled is None,
            neighbours_ns=sum(each.cpu_ns for each in self._neighbours_between(*span)),
        )

    def neighbours(self, start_ns: int, end_ns: int) -> tuple[Neighbour, ...]:
        """The processes that used most while the runtime was short of CPU, between two times."""
        ranked = busiest(self._neighbours_between(start_ns, end_ns))
        return tuple(each for each in ranked if each.cpu_ns > ranked[0].cpu_ns // 4)

    def lost_data(self, start_ns: int, end_ns: int) -> bool:
        """Whether part of the timeline is missing between two times."""
        return any(start < end_ns and end > start_ns for start, end in self.outages)

    def frequency_dropped(self, start_ns: int, end_ns: int, usual: UsualRates) -> bool:
        """Whether even the fastest core was slow. Which one ran the inference is not known."""
        windows = [history.window(start_ns, end_ns) for history in self.frequencies.values()]
        fastest = max((window.rate for window in windows if window), default=math.inf)
        return fastest < _DROPPED_FREQUENCY * max(usual.frequencies.values(), default=0)

    def _neighbours_between(self, start_ns: int, end_ns: int) -> Iterator[Neighbour]:
        """Each neighbour of each shortage, with the part of its CPU time that fell between them."""
        for shortage in _overlapping(self.shortages, start_ns, end_ns):
            overlap_ns = min(end_ns, shortage.end_ns) - max(start_ns, shortage.start_ns)
            length_ns = max(shortage.end_ns - shortage.start_ns, 1)
            for each in shortage.neighbours:
                yield Neighbour(each.name, each.pid, each.cpu_ns * overlap_ns // length_ns)

    def _window(self, name: str, span: Stretch) -> Window | None:
        return self.histories[name].window(*span) if name in self.histories else None


def _overlapping(shortages: list[Shortage], start_ns: int, end_ns: int) -> Iterable[Shortage]:
    first = bisect.bisect_right(shortages, start_ns, key=lambda shortage: shortage.end_ns)
    past = bisect.bisect_left(shortages, end_ns, key=lambda shortage: shortage.start_ns)
    return shortages[first:past]


def _sampled(
    window: Window | None, usual_rate: float, threads: float, rivals: Rivals, index: int
) -> Sampled:
    if window is None:
        return Sampled()
    overlaps = np.minimum(rivals.end, window.end_ns) - np.maximum(rivals.start, window.start_ns)
    inside = overlaps.clip(min=0) / np.maximum(rivals.end - rivals.start, 1)
    inside[index] = 1
    rise_ns = max(window.total - usual_rate * window.length_ns, 0)
    # Waits that threads measured for themselves are settled first.
    unclaimed_ns = max(rise_ns - float(inside @ rivals.waited), 0)
    share = int(rivals.open[index]) / max(float(inside @ rivals.open), 1)
    own_ns = min(rise_ns, int(rivals.waited[index])) + unclaimed_ns * share
    return Sampled(int(window.total), int(own_ns), min(window.rate / threads, 1))


class Machine:
    """The surroundings of every runtime."""

    def __init__(self) -> None:
        self._runtimes: dict[int, Surroundings] = {}
        self._frequencies: dict[Counter, History] = {}

    def of(self, runtime: int) -> Surroundings:
        if runtime not in self._runtimes:
            self._runtimes[runtime] = Surroundings(self._frequencies)
        return self._runtimes[runtime]

    def forget(self, runtime: int) -> None:
        self._runtimes.pop(runtime, None)

    def add(self, finding: Finding) -> None:
        match finding:
            case Sample():
                self._add_sample(finding)
            case Shortage():
                _add_shortage(self.of(finding.runtime).shortages, finding)
            case Outage(suspected=False):
                outages = self.of(finding.runtime.id).outages
                outages += finding.stretches
                if len(outages) > _MAX_OUTAGES:  # the older half become one
                    starts, ends = zip(*outages[: -_MAX_OUTAGES // 2], strict=True)
                    outages[: -_MAX_OUTAGES // 2] = [(min(starts), max(ends))]

    def _add_sample(self, sample: Sample) -> None:
        counter = sample.counter
        end_ns = sample.timestamp_ns
        if not (0 <= sample.value < math.inf and 0 <= end_ns < NONE):
            return
        if counter.runtime_id is None:
            if counter.name == "CPU frequency" and counter.units == "hertz":
                self._add_frequency(sample)
            return
        name = _name_of(counter)
        if name:
            histories = self.of(counter.runtime_id).histories
            if name not in histories:
                began_ns = end_ns - sample.interval_ns if sample.interval_ns else sample.since_ns
                histories[name] = History(min(max(began_ns or end_ns, 0), end_ns))
            histories[name].add(end_ns, sample.value * 1e9)

    def _add_frequency(self, sample: Sample) -> None:
        """A level is kept as cycles, so that it adds up as the other counters do."""
        history = self._frequencies.get(sample.counter)
        if history:
            history.add(sample.timestamp_ns, sample.value * (sample.timestamp_ns - history.end_ns))
        elif len(self._frequencies) < _MAX_CORES:
            self._frequencies[sample.counter] = History(sample.timestamp_ns)


def _name_of(counter: Counter) -> str | None:
    if is_wait_for_a_core(counter):
        return "wait"
    if is_throttled_time(counter):
        return "throttled"
    if counter.name == "CPU time" and counter.runtime:
        return "cpu" if counter.category == f"{counter.runtime.name}_process" else None
    return None


def _add_shortage(shortages: list[Shortage], shortage: Shortage) -> None:
    """Keeps them in order of time. If there are too many, the mildest of the older ones go."""
    if shortages and shortage.start_ns < shortages[-1].end_ns:
        return
    shortages.append(shortage)
    if len(shortages) > _MAX_SHORTAGES:
        older = shortages[: _MAX_SHORTAGES // 2]
        older.sort(key=lambda each: -sum(neighbour.cpu_ns for neighbour in each.neighbours))
        kept = sorted(older[: len(older) // 2], key=lambda each: each.start_ns)
        shortages[: _MAX_SHORTAGES // 2] = kept
