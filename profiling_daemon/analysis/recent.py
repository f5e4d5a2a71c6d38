"""The last few seconds of every runtime and of the machine, for a live view."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from profiling_daemon.analysis.findings import Kind, Loss, Outage, Row, Spans, Stretch
from profiling_daemon.analysis.lost_time import LostTime
from profiling_daemon.analysis.pipe import asynchronous
from profiling_daemon.analysis.pipe.analyzer import Analyzer, Finding
from profiling_daemon.analysis.pipe.columns import Ints
from profiling_daemon.client.events import Counter, Sample, StreamEvent, TimelineData
from protocol.extension import RuntimeInfo, RuntimeLeft

WINDOW_SECONDS = 5
_HISTORY = 240  # points of each of the machine's series


@dataclass(frozen=True, slots=True)
class RowFigures:
    row: Row
    count: int
    own_ns: int
    p50_ns: int
    p99_ns: int


@dataclass(frozen=True, slots=True)
class Batch:
    """Executions of one row that arrived together."""

    arrival: float
    row: Row
    durations: Ints
    own_ns: int
    first_start: int
    last_start: int


@dataclass(slots=True)
class RecentRuntime:
    """A figure is None while it is not known."""

    info: RuntimeInfo
    cpu: float | None = None  # as a share of one core
    memory: float | None = None
    counted_rate: float | None = None  # by Arm NN's own counter
    gaps: int = 0
    flowing_since: float | None = None
    covered_seconds: float = 0
    asynchronous: bool = False  # it runs inferences that Arm NN neither times nor counts
    batches: deque[Batch] = field(default_factory=deque)
    outages: deque[tuple[float, list[Stretch]]] = field(default_factory=deque)  # with their arrival
    suspected: list[Stretch] = field(default_factory=list)

    @property
    def rate(self) -> float | None:
        """Inferences a second. Time in which the timeline was lost does not count."""
        if self.asynchronous:
            return None
        if not self.info.timeline:
            return self.counted_rate
        if not self.covered_seconds:
            return None
        batches = [batch for batch in self.batches if batch.row.kind is Kind.INFERENCE]
        count = sum(len(batch.durations) for batch in batches)
        stretches = self.suspected + [
            stretch for _, stretches in self.outages for stretch in stretches
        ]
        if not count:
            return None if self.outages else 0
        last_start = max(batch.last_start for batch in batches)
        if all(end < last_start - self.covered_seconds * 1e9 for _, end in stretches):
            return count / self.covered_seconds
        lost_time = LostTime()
        lost_time.add(stretches)
        mean_duration = sum(int(batch.durations.sum()) for batch in batches) / count
        return lost_time.rate(
            count, min(batch.first_start for batch in batches), last_start, mean_duration
        )

    @property
    def latency(self) -> tuple[int, int] | None:
        """p50 and p99, over all its networks."""
        return _percentiles(latencies) if (latencies := self._latencies()) else None

    def rows(self) -> list[RowFigures]:
        """The slowest first, by the time spent in each and in nothing nested in it."""
        durations: defaultdict[Row, list[Ints]] = defaultdict(list)
        own: defaultdict[Row, int] = defaultdict(int)
        for batch in self.batches:
            durations[batch.row].append(batch.durations)
            own[batch.row] += batch.own_ns
        figures = [
            RowFigures(r, sum(map(len, parts)), own[r], *_percentiles(parts))
            for r, parts in durations.items()
        ]
        return sorted(figures, key=lambda figure: -figure.own_ns)

    def _latencies(self) -> list[Ints]:
        return [batch.durations for batch in self.batches if batch.row.kind is Kind.INFERENCE]


@dataclass(slots=True)
class Trend:
    """One of the machine's counters: the mean over its cores of a level, or of a rate."""

    counter: Counter
    points: deque[float] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    cores: dict[Counter, float] = field(default_factory=dict)


class Recent:
    """Times are in seconds, on any steady clock."""

    def __init__(self, now: float) -> None:
        self.runtimes: dict[int, RecentRuntime] = {}
        self.trends: dict[tuple[str, str, str | None], Trend] = {}
        self.gaps = 0
        self.last_loss: Loss | None = None
        self._analyzer = Analyzer()
        self._ticks = deque([now])

    def feed(self, event: StreamEvent, now: float) -> None:
        if isinstance(event, TimelineData) and (runtime := self.runtimes.get(event.source.runtime)):
            runtime.flowing_since = runtime.flowing_since or now
        for finding in self._analyzer.feed(event):
            self._add(finding, now)

    def tick(self, now: float) -> None:
        """Brings every figure up to date. The window starts at an earlier tick, so that it holds whole batches."""
        for finding in self._analyzer.catch_up(now):
            self._add(finding, now)
        while len(self._ticks) > 1 and now - self._ticks[1] >= WINDOW_SECONDS:
            self._ticks.popleft()
        start = self._ticks[0]
        self._ticks.append(now)
        for runtime in self.runtimes.values():
            while runtime.batches and runtime.batches[0].arrival <= start:
                runtime.batches.popleft()
            while runtime.outages and runtime.outages[0][0] <= start:
                runtime.outages.popleft()
            runtime.covered_seconds = now - max(start, runtime.flowing_since or now)
        for trend in self.trends.values():
            if trend.cores:
                trend.points.append(math.fsum(trend.cores.values()) / len(trend.cores))
                trend.cores.clear()

    def _add(self, finding: Finding, now: float) -> None:
        match finding:
            case Sample():
                self._add_sample(finding)
            case Spans(info) if runtime := self.runtimes.get(info.id):
                for row, part in finding.groups():
                    if row.kind is not Kind.INSTANT:
                        starts = finding.start[part]
                        figures = int(finding.own[part].sum()), int(starts.min()), int(starts.max())
                        runtime.batches.append(Batch(now, row, finding.duration[part], *figures))
            case Outage(info, stretches) if runtime := self.runtimes.get(info.id):
                if finding.suspected:
                    runtime.suspected = stretches
                else:
                    runtime.outages.append((now, stretches))
            case RuntimeInfo():
                runtime = self.runtimes.setdefault(finding.id, RecentRuntime(finding))
                if finding.timeline != runtime.info.timeline:
                    runtime.flowing_since = runtime.counted_rate = None
                    runtime.batches.clear()
                runtime.info = finding
            case RuntimeLeft():
                self.runtimes.pop(finding.id, None)
            case Loss(_, _, info, times):
                self.gaps, self.last_loss = self.gaps + len(times), finding
                if info and info.id in self.runtimes:
                    self.runtimes[info.id].gaps += len(times)
                    self.runtimes[info.id].asynchronous |= finding.cause == asynchronous.CAUSE

    def _add_sample(self, sample: Sample) -> None:
        counter = sample.counter
        level = sample.value if counter.absolute else sample.rate
        if counter.runtime_id is None:
            if level is not None:
                key = counter.category, counter.name, counter.device
                self.trends.setdefault(key, Trend(counter)).cores[counter] = level
        elif runtime := self.runtimes.get(counter.runtime_id):
            match counter.category.removeprefix(f"{runtime.info.name}_"), counter.name:
                case "process", "CPU time":
                    runtime.cpu = level
                case "process", "Resident memory":
                    runtime.memory = level
                case "ArmNN_Runtime", "Inferences run":
                    runtime.counted_rate = level


def _percentiles(parts: list[Ints]) -> tuple[int, int]:
    """By nearest rank, as in the report."""
    p50, p99 = np.percentile(np.concatenate(parts), [50, 99], method="inverted_cdf").tolist()
    return p50, p99
