"""The last few seconds of every runtime and of the machine, for a live view.

Executions are kept as they arrive, in batches, and each tick drops the batches that have left the
window. Only their times are kept. Attributes are not, so request ids take no memory here. Two
things outlast the window: each tick's slowest inference, and the log of those that stood out.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.lost_time import LostTime
from profiling_daemon.analysis.model import (
    Executions,
    Finding,
    Ints,
    Kind,
    Loss,
    Network,
    Outage,
    Stretch,
    Subject,
    counted_network,
    is_collection,
    network_of,
)
from profiling_daemon.analysis.reading import LiveReader
from profiling_daemon.analysis.slow_log import SlowLog
from profiling_daemon.client.events import Counter, Sample, StreamEvent, TimelineData
from protocol.extension import RuntimeInfo, RuntimeLeft

WINDOW_SECONDS = 5
_HISTORY = 240  # points of each of the machine's series, and of each runtime's peaks

# The runtimes' counters that are shown, by category and name.
_CPU_TIME = ("process", "CPU time")
_RESIDENT_MEMORY = ("process", "Resident memory")
_INFERENCES_RUN = ("ArmNN_Runtime", "Inferences run")


class Latency(NamedTuple):
    p50_ns: int
    p99_ns: int


class Peak(NamedTuple):
    """What arrived from a runtime between two ticks."""

    duration_ns: int | None = None  # of the slowest inference, if there was one
    lost_data: bool = False  # so a slower one may be missing


@dataclass(frozen=True, slots=True)
class SubjectFigures:
    """One subject's executions within the window."""

    subject: Subject
    count: int
    own_ns: int
    latency: Latency
    is_undivided: bool = False  # a network with no layers, whose row is its whole inferences


@dataclass(frozen=True, slots=True)
class NetworkFigures:
    """One network within the window."""

    name: str
    rate: float | None  # by its counter, if it has one
    inferences: int  # on the timeline
    inferences_with_layers: int


@dataclass(frozen=True, slots=True)
class SubjectBatch:
    """Executions of one subject that arrived together."""

    arrival: float
    subject: Subject
    durations: Ints
    own_ns: int
    first_start: int
    last_start: int
    with_children: int  # how many had something inside them
    between_ns: int  # the own time of those


class _Count(NamedTuple):
    """The inferences that one sample of a network's counter tells of."""

    arrival: float
    inferences: float
    interval_ns: int


class _RecentOutage(NamedTuple):
    arrival: float
    stretches: list[Stretch]


@dataclass(slots=True)
class RecentRuntime:
    """One runtime within the window. A figure is None while it is not known."""

    info: RuntimeInfo
    cpu: float | None = None  # as a share of one core
    memory: float | None = None
    counted_rate: float | None = None  # of inferences, by Arm NN's own counter
    counts: dict[str, deque[_Count]] = field(default_factory=dict)  # by network
    gaps: int = 0
    flowing_since: float | None = None  # when its timeline began to arrive
    covered_seconds: float = 0  # how much of the window its timeline covers
    has_untimed_inferences: bool = False
    batches: deque[SubjectBatch] = field(default_factory=deque)
    outages: deque[_RecentOutage] = field(default_factory=deque)
    suspected: list[Stretch] = field(default_factory=list)  # outages that may yet be filled
    peaks: deque[Peak] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    next_peak: Peak = field(default_factory=Peak)  # since the last tick

    @property
    def rate(self) -> float | None:
        """Inferences a second. Time in which the timeline was lost does not count.

        It comes from the timeline while that is on, and else from counters, never from both.
        """
        if self.has_untimed_inferences:
            return None
        if not self.info.timeline:
            rates = self._counted_rates()
            return sum(rates.values()) if rates else self.counted_rate
        if not self.covered_seconds:
            return None
        batches = self._inference_batches()
        count = sum(len(batch.durations) for batch in batches)
        if not count:
            return None if self.outages else 0
        stretches = list(self.suspected)
        for outage in self.outages:
            stretches += outage.stretches
        last_start = max(batch.last_start for batch in batches)
        window_start = last_start - self.covered_seconds * 1e9
        if all(end < window_start for _, end in stretches):
            return count / self.covered_seconds
        lost_time = LostTime()
        lost_time.add(stretches)
        first_start = min(batch.first_start for batch in batches)
        mean_duration = sum(int(batch.durations.sum()) for batch in batches) / count
        return lost_time.rate(count, first_start, last_start, mean_duration)

    @property
    def latency(self) -> Latency | None:
        """The latency of inferences, over all its networks."""
        batches = self._inference_batches()
        return _latency(batches) if batches else None

    def subjects(self) -> list[SubjectFigures]:
        """Each subject's figures, the one with the most time of its own first.

        A network that has layers is judged by the inferences that came with them.
        """
        batches_of: defaultdict[Subject, list[SubjectBatch]] = defaultdict(list)
        for batch in self.batches:
            batches_of[batch.subject].append(batch)
        layered = {network_of(subject) for subject in batches_of if subject.kind is Kind.LAYER}
        figures = []
        for subject, batches in batches_of.items():
            if subject in layered:
                count = sum(batch.with_children for batch in batches)
                own_ns = sum(batch.between_ns for batch in batches)
            else:
                count = sum(len(batch.durations) for batch in batches)
                own_ns = sum(batch.own_ns for batch in batches)
            is_undivided = isinstance(subject, Network) and subject not in layered
            figures.append(SubjectFigures(subject, count, own_ns, _latency(batches), is_undivided))
        return sorted(figures, key=lambda figure: -figure.own_ns)

    def networks(self) -> list[NetworkFigures]:
        """The networks that have a counter or are on the timeline, the busiest first."""
        rates = self._counted_rates()
        inferences = dict.fromkeys(rates, 0)
        with_layers: defaultdict[str, int] = defaultdict(int)
        for batch in self.batches:
            if isinstance(batch.subject, Network):
                name = batch.subject.title
                inferences[name] = inferences.get(name, 0) + len(batch.durations)
                with_layers[name] += batch.with_children
        figures = [
            NetworkFigures(name, rates.get(name), count, with_layers[name])
            for name, count in inferences.items()
        ]
        return sorted(figures, key=lambda figure: (-(figure.rate or 0), figure.name))

    def add_count(self, network: str, sample: Sample, now: float) -> None:
        """Takes a sample of a network's counter. The last one stays, however long the period."""
        if not sample.interval_ns:
            return
        counts = self.counts.setdefault(network, deque())
        counts.append(_Count(now, sample.value, sample.interval_ns))
        while now - counts[0].arrival >= WINDOW_SECONDS:
            counts.popleft()

    def add_executions(self, executions: Executions, now: float) -> None:
        for subject, part in executions.groups():
            if subject.kind is not Kind.INSTANT and not is_collection(subject):
                starts = executions.start[part]
                between = executions.between_layers(part)
                batch = SubjectBatch(
                    now,
                    subject,
                    executions.duration[part],
                    own_ns=int(executions.own[part].sum()),
                    first_start=int(starts.min()),
                    last_start=int(starts.max()),
                    with_children=len(between),
                    between_ns=int(between.sum()),
                )
                self.batches.append(batch)
            if subject.kind is Kind.INFERENCE:
                slowest_ns = int(executions.duration[part].max())
                slowest_ns = max(slowest_ns, self.next_peak.duration_ns or 0)
                self.next_peak = self.next_peak._replace(duration_ns=slowest_ns)

    def add_loss(self) -> None:
        self.next_peak = self.next_peak._replace(lost_data=True)

    def _counted_rates(self) -> dict[str, float]:
        rates = {}
        for network, counts in self.counts.items():
            seconds = sum(count.interval_ns for count in counts) / 1e9
            rates[network] = sum(count.inferences for count in counts) / seconds
        return rates

    def _inference_batches(self) -> list[SubjectBatch]:
        return [batch for batch in self.batches if batch.subject.kind is Kind.INFERENCE]


@dataclass(slots=True)
class Trend:
    """One of the machine's counters: the mean over its cores of a level, or of a rate."""

    counter: Counter
    points: deque[float] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    cores: dict[Counter, float] = field(default_factory=dict)


class Recent:
    """Keeps the window up to date. Every `now` is in seconds, on any steady clock."""

    def __init__(self, now: float) -> None:
        self.runtimes: dict[int, RecentRuntime] = {}
        self.trends: dict[tuple[str, str, str | None], Trend] = {}
        self.gaps = 0
        self.last_loss: Loss | None = None
        self.slow = SlowLog()
        self._reader = LiveReader()
        self._ticks = deque([now])

    def feed(self, event: StreamEvent, now: float) -> None:
        if isinstance(event, TimelineData) and event.source.runtime in self.runtimes:
            runtime = self.runtimes[event.source.runtime]
            runtime.flowing_since = runtime.flowing_since or now
        for finding in self._reader.feed(event):
            self._add(finding, now)

    def tick(self, now: float) -> None:
        """Moves the window on. It starts at an earlier tick, so that it holds whole batches."""
        for finding in self._reader.catch_up(now):
            self._add(finding, now)
        self.slow.tick(now)
        while len(self._ticks) > 1 and now - self._ticks[1] >= WINDOW_SECONDS:
            self._ticks.popleft()
        start = self._ticks[0]
        self._ticks.append(now)
        for runtime in self.runtimes.values():
            while runtime.batches and runtime.batches[0].arrival <= start:
                runtime.batches.popleft()
            while runtime.outages and runtime.outages[0].arrival <= start:
                runtime.outages.popleft()
            runtime.covered_seconds = now - max(start, runtime.flowing_since or now)
            runtime.peaks.append(runtime.next_peak)
            runtime.next_peak = Peak()
        for trend in self.trends.values():
            if trend.cores:
                trend.points.append(math.fsum(trend.cores.values()) / len(trend.cores))
                trend.cores.clear()

    def _add(self, finding: Finding, now: float) -> None:
        self.slow.add(finding)
        match finding:
            case Sample():
                self._add_sample(finding, now)
            case Executions(runtime=info) if info.id in self.runtimes:
                self.runtimes[info.id].add_executions(finding, now)
            case Outage(runtime=info) if info.id in self.runtimes:
                if finding.suspected:
                    self.runtimes[info.id].suspected = finding.stretches
                else:
                    self.runtimes[info.id].outages.append(_RecentOutage(now, finding.stretches))
            case RuntimeInfo():
                self._add_runtime(finding)
            case RuntimeLeft():
                self.runtimes.pop(finding.id, None)
            case Loss():
                self._add_loss(finding)

    def _add_runtime(self, info: RuntimeInfo) -> None:
        runtime = self.runtimes.setdefault(info.id, RecentRuntime(info))
        if info.timeline != runtime.info.timeline:
            runtime.flowing_since = None
            runtime.counted_rate = None
            runtime.batches.clear()
        runtime.info = info

    def _add_loss(self, loss: Loss) -> None:
        self.gaps += len(loss.times)
        self.last_loss = loss
        if loss.runtime and loss.runtime.id in self.runtimes:
            runtime = self.runtimes[loss.runtime.id]
            runtime.gaps += len(loss.times)
            runtime.add_loss()
            if loss.untimed:
                runtime.has_untimed_inferences = True
        elif loss.runtime is None:
            for runtime in self.runtimes.values():
                if runtime.info.timeline:
                    runtime.add_loss()

    def _add_sample(self, sample: Sample, now: float) -> None:
        counter = sample.counter
        level = sample.value if counter.absolute else sample.rate
        if counter.runtime_id is None:
            if level is not None:
                key = (counter.category, counter.name, counter.device)
                self.trends.setdefault(key, Trend(counter)).cores[counter] = level
        elif counter.runtime_id in self.runtimes:
            runtime = self.runtimes[counter.runtime_id]
            which = (counter.category.removeprefix(f"{runtime.info.name}_"), counter.name)
            network = counted_network(counter)
            if network:
                runtime.add_count(network, sample, now)
            elif which == _CPU_TIME:
                runtime.cpu = level
            elif which == _RESIDENT_MEMORY:
                runtime.memory = level
            elif which == _INFERENCES_RUN:
                runtime.counted_rate = level


def _latency(batches: list[SubjectBatch]) -> Latency:
    """Percentiles by nearest rank, as in the report."""
    durations = np.concatenate([batch.durations for batch in batches])
    p50_ns, p99_ns = np.percentile(durations, [50, 99], method="inverted_cdf").tolist()
    return Latency(p50_ns, p99_ns)
