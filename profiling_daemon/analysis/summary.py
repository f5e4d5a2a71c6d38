"""Adds a capture's findings up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from profiling_daemon.analysis.counter_summary import Beginning, CounterSummary
from profiling_daemon.analysis.findings import Closing, Culprit, Kind, Loss, Outage, Row, Spans
from profiling_daemon.analysis.lost_time import LostTime
from profiling_daemon.analysis.pipe.analyzer import Finding
from profiling_daemon.analysis.statistics import Distribution, Series, exact_sum
from profiling_daemon.client.events import Counter, Sample
from protocol import extension as x

_MAX_LOSSES = 1000  # of distinct causes; damage names its place, so it could otherwise fill memory
_MAX_PLOTTED_COUNTERS = 256


@dataclass(slots=True)
class RowSummary:
    row: Row
    durations: Distribution = field(default_factory=Distribution)
    own_ns: int = 0
    measurements: dict[str, Distribution] = field(default_factory=dict)


@dataclass(slots=True)
class NetworkSummary:
    guid: int
    row: Row  # any of its rows
    inferences: RowSummary | None = None
    layers: dict[Row, RowSummary] = field(default_factory=dict)
    between: Distribution = field(default_factory=Distribution)
    over_time: Series = field(default_factory=Series)
    first: tuple[int, int] | None = None  # start, duration
    last: tuple[int, int] | None = None  # end, duration
    last_start: int | None = None


@dataclass(slots=True)
class RuntimeSummary:
    info: x.RuntimeInfo
    networks: dict[int, NetworkSummary] = field(default_factory=dict)
    entities: dict[Row, RowSummary] = field(default_factory=dict)
    unfinished: tuple[int, int] = (0, 0)
    records: int = 0
    shared_guids: bool = False
    activated_late: bool = False
    older_than_capture: bool = False
    lost_time: LostTime = field(default_factory=LostTime)


@dataclass(slots=True)
class LossSummary:
    culprit: Culprit
    cause: str
    runtime: x.RuntimeInfo | None
    places: int = 0
    bytes: int = 0
    packets: int = 0
    records: int = 0
    spans: int = 0


class Summary:
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.runtimes: dict[int, RuntimeSummary] = {}
        self.counters: dict[Counter, CounterSummary] = {}
        self.losses: dict[tuple[Culprit, str, int], LossSummary] = {}
        self.refusals: dict[x.Refusal, None] = {}
        self.clock: x.Clock | None = None
        self.replay: x.ReplayEnd | None = None
        self.start_ns: int | None = None
        self.end_ns: int | None = None
        self._greeted_ns = 0  # when the daemon greeted the recorder
        self._has_baselines = False
        self._clocks = 0
        for finding in findings:
            self._add(finding)
        self._close()

    def _close(self) -> None:
        """Settles what depends on when the capture began, and gives rows an order that batches do not affect."""
        began_ns = self._greeted_ns - (self.replay.covered_ns if self.replay else 0)
        for runtime in self.runtimes.values():
            if runtime.info.connected_ns:
                self._has_baselines = True
                runtime.older_than_capture = runtime.info.connected_ns < began_ns
            networks = sorted(
                runtime.networks.values(), key=lambda network: (network.first or (), network.guid)
            )
            runtime.networks = {network.guid: network for network in networks}
        for counter, summary in self.counters.items():
            owner = self.runtimes.get(counter.runtime_id or 0)
            is_older = owner.older_than_capture if owner else self.clock is not None
            summary.close(Beginning(began_ns, self._has_baselines, is_older))
            if summary.extent and (self._has_baselines or self.replay):
                self._extend(*summary.extent)
        self.losses = dict(sorted(self.losses.items(), key=lambda item: item[0]))

    def _add(self, finding: Finding) -> None:
        match finding:
            case Sample(counter, timestamp):
                if (summary := self.counters.get(counter)) is None:
                    series = Series() if len(self.counters) < _MAX_PLOTTED_COUNTERS else None
                    summary = self.counters[counter] = CounterSummary(counter, series)
                summary.add(finding)
                if finding.since_ns is not None:
                    self._has_baselines = True
                if (
                    finding.interval_ns or self.clock is None
                ):  # a first value may have been sampled long ago
                    self._extend(timestamp, timestamp)
            case Spans():
                self._add_spans(self.runtimes[finding.runtime.id], finding)
            case x.RuntimeInfo():
                # For a capture that lacks `connected_ns`: the daemon greets with one clock and the runtimes that
                # it has, and a second clock answers the recorder's request.
                new = RuntimeSummary(finding, older_than_capture=self._clocks == 1)
                self.runtimes.setdefault(finding.id, new).info = finding
            case Closing():
                runtime = self.runtimes[finding.runtime.id]
                runtime.unfinished = finding.unfinished_inferences, finding.unfinished_layers
                runtime.activated_late = bool(finding.names.structure.last_late_link)
                runtime.records, runtime.shared_guids = finding.records, finding.shared_guids
            case Loss():
                self._add_loss(finding)
            case Outage(suspected=False):
                self.runtimes[finding.runtime.id].lost_time.add(finding.stretches)
            case x.Clock():
                if self.clock is None:
                    self._greeted_ns = finding.monotonic_ns
                self.clock = finding
                self._clocks += 1
                self._extend(finding.monotonic_ns, finding.monotonic_ns)
            case x.Refusal() if finding.reason:
                self.refusals[finding] = None
            case x.ReplayEnd():
                self.replay = finding

    def _add_loss(self, loss: Loss) -> None:
        key = loss.culprit, loss.cause, loss.runtime.id if loss.runtime else 0
        if key not in self.losses and len(self.losses) >= _MAX_LOSSES:
            key, loss = (
                (loss.culprit, "", 0),
                Loss(loss.culprit, "further losses, too many to list", None, loss.times),
            )
        summary = self.losses.setdefault(key, LossSummary(loss.culprit, loss.cause, loss.runtime))
        summary.places += len(loss.times)
        summary.bytes += loss.bytes
        summary.packets += loss.packets
        summary.records += loss.records
        summary.spans += loss.spans

    def _add_spans(self, runtime: RuntimeSummary, spans: Spans) -> None:
        self._extend(int(spans.start.min()), int((spans.start + spans.duration).max()))
        for row, part in spans.groups():
            summary = self._row(runtime, row)
            summary.durations.add(spans.duration[part])
            summary.own_ns += exact_sum(spans.own[part])
            if row.kind is Kind.INFERENCE:
                network, start, duration = (
                    runtime.networks[row.network],
                    spans.start[part],
                    spans.duration[part],
                )
                network.between.add(spans.own[part])
                network.over_time.add_many(start, duration)
                end = start + duration
                first = int(start.min()), int(duration[start == start.min()].min())
                last = int(end.max()), int(duration[end == end.max()].max())
                network.first, network.last = (
                    min(first, network.first or first),
                    max(last, network.last or last),
                )
                network.last_start = max(int(start.max()), network.last_start or first[0])
        for measured in spans.measured:
            measurements = self._row(runtime, measured.row).measurements
            measurements.setdefault(measured.name, Distribution()).add(measured.nanoseconds)

    def _row(self, runtime: RuntimeSummary, row: Row) -> RowSummary:
        rows = runtime.entities
        if row.kind in (Kind.INFERENCE, Kind.LAYER):
            if (network := runtime.networks.get(row.network)) is None:
                network = runtime.networks[row.network] = NetworkSummary(row.network, row)
            if row.kind is Kind.INFERENCE:
                network.inferences = network.inferences or RowSummary(row)
                return network.inferences
            rows = network.layers
        return rows.get(row) or rows.setdefault(row, RowSummary(row))

    def _extend(self, start: int, end: int) -> None:
        self.start_ns = start if self.start_ns is None else min(start, self.start_ns)
        self.end_ns = end if self.end_ns is None else max(end, self.end_ns)
