"""Adds a capture's findings up, in memory that does not grow with its length.

Of an execution's attributes, instruments' measurements are kept as distributions, and one attribute
splits the inferences into a few groups. The rest of what a program sets passes by, except on the
inferences that `causes/` keeps to explain the slow ones.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.causes.beginnings import Beginnings
from profiling_daemon.analysis.causes.tail import Tail
from profiling_daemon.analysis.causes.whole import CaptureCauses, Latency
from profiling_daemon.analysis.counter_summary import Beginning, CounterSummary
from profiling_daemon.analysis.groups import AttributeGroups
from profiling_daemon.analysis.lost_time import LostTime
from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    AttributeValues,
    Culprit,
    Entity,
    Executions,
    Finding,
    Ints,
    Layer,
    Loss,
    Network,
    Origin,
    Outage,
    RuntimeEnd,
    Selected,
    Subject,
    is_collection,
)
from profiling_daemon.analysis.shape_groups import INPUT_SHAPES, ShapeGroups
from profiling_daemon.analysis.statistics import Distribution, Series, exact_sums
from profiling_daemon.client.events import Counter, Sample
from protocol.extension import Clock, Refusal, ReplayEnd, RuntimeInfo, RuntimeLeft

_MAX_LOSSES = 1000  # of distinct causes; damage names its place, so it could otherwise fill memory
_MAX_PLOTTED_COUNTERS = 256
_MAX_ATTRIBUTE_NAMES = 64


@dataclass(slots=True)
class Timings:
    """All the executions of one subject."""

    durations: Distribution = field(default_factory=Distribution)
    own_ns: int = 0
    first_start_ns: int = NONE  # puts layers in the order in which they run
    measurements: dict[Attribute, Distribution] = field(default_factory=dict)
    # Of its executions, those in which layers ran.
    count_with_layers: int = 0
    total_with_layers_ns: int = 0


def _add_timings(timings: list[Timings], batch: Executions) -> None:
    """Adds a batch to its subjects' timings. They may be thousands, so all are summed at once."""
    firsts = np.array(batch.bounds[:-1])
    totals = exact_sums(batch.duration, firsts)
    own = exact_sums(batch.own, firsts)
    first_starts = np.minimum.reduceat(batch.start, firsts).tolist()
    counts_with_layers = np.add.reduceat(batch.has_children, firsts, dtype=np.int64).tolist()
    totals_with_layers = exact_sums(batch.duration * batch.has_children, firsts)
    for index, (first, past) in enumerate(itertools.pairwise(batch.bounds)):
        each = timings[index]
        each.durations.add(batch.duration[first:past], totals[index])
        each.own_ns += own[index]
        if first_starts[index] < each.first_start_ns:
            each.first_start_ns = first_starts[index]
        if counts_with_layers[index]:
            each.count_with_layers += counts_with_layers[index]
            each.total_with_layers_ns += totals_with_layers[index]


class FirstInference(NamedTuple):
    start_ns: int
    duration_ns: int


class LastInference(NamedTuple):
    end_ns: int
    duration_ns: int


@dataclass(slots=True)
class NetworkSummary:
    network: Network
    groups: AttributeGroups | ShapeGroups
    inferences: Timings | None = None  # None if only layers of it finished
    layers: dict[Layer, Timings] = field(default_factory=dict)
    # It has one value for each inference that came with layers.
    between_layers: Distribution = field(default_factory=Distribution)
    over_time: Series = field(default_factory=Series)  # of latency
    first: FirstInference | None = None
    # Whether `first` is the first that the network ever ran, as far as the capture tells. It is not
    # if the capture or the timeline began late, or if a selection left an earlier one out.
    first_is_cold: bool = False
    steady: Distribution = field(default_factory=Distribution)  # every latency but a cold first
    last: LastInference | None = None
    last_start_ns: int | None = None
    tail: Tail = field(default_factory=Tail)

    @property
    def inferences_with_layers(self) -> int:
        return self.between_layers.count

    def add_inferences(self, starts: Ints, durations: Ints, between_layers: Ints) -> None:
        """Keeps what only inferences have. Ties go by duration, so batches do not affect them."""
        if len(between_layers):
            self.between_layers.add(between_layers)
        self.over_time.add_many(starts, durations)
        ends = starts + durations
        first = FirstInference(int(starts.min()), int(durations[starts == starts.min()].min()))
        last = LastInference(int(ends.max()), int(durations[ends == ends.max()].max()))
        if self.first is None or first < self.first:
            is_first = (starts == first.start_ns) & (durations == first.duration_ns)
            self.steady.add(np.delete(durations, is_first.argmax()))
            if self.first:
                self.steady.add(np.array([self.first.duration_ns]))
            self.first = first
        else:
            self.steady.add(durations)
        self.last = max(last, self.last or last)
        self.last_start_ns = max(int(starts.max()), self.last_start_ns or first.start_ns)


@dataclass(slots=True)
class RuntimeSummary:
    info: RuntimeInfo
    end: RuntimeEnd
    older_than_capture: bool
    group_by: str | None = None
    networks: dict[Network, NetworkSummary] = field(default_factory=dict)
    entities: dict[Entity, Timings] = field(default_factory=dict)
    untimed_inferences: int = 0
    watched_until_ns: int | None = None  # roughly when it left, or its timeline went off
    lost_time: LostTime = field(default_factory=LostTime)

    def network(self, network: Network) -> NetworkSummary:
        """A network's summary, which is begun if it is new."""
        if network not in self.networks:
            groups = ShapeGroups() if self.group_by is None else AttributeGroups()
            self.networks[network] = NetworkSummary(network, groups)
        return self.networks[network]

    def timings(self, subject: Subject) -> Timings:
        """A subject's timings, which are begun if it is new."""
        match subject:
            case Layer():
                layers = self.network(subject.network).layers
                if subject not in layers:
                    layers[subject] = Timings()
                return layers[subject]
            case Network():
                network = self.network(subject)
                network.inferences = network.inferences or Timings()
                return network.inferences
            case Entity():
                if subject not in self.entities:
                    self.entities[subject] = Timings()
                return self.entities[subject]


class _LossKey(NamedTuple):
    culprit: Culprit
    cause: str
    runtime_id: int  # 0 if it is no runtime's


@dataclass(slots=True)
class LossSummary:
    """All the losses of one runtime that have one cause."""

    culprit: Culprit
    cause: str
    runtime: RuntimeInfo | None
    places: int = 0
    bytes: int = 0
    packets: int = 0
    records: int = 0
    spans: int = 0


class Summary:
    """Everything that reports and comparisons need of one capture.

    Inferences are split by the attribute `group_by`, or else by their input shapes. Without
    `explain`, no network gets a tail.
    """

    def __init__(
        self, findings: Iterable[Finding], group_by: str | None = None, explain: bool = True
    ) -> None:
        self.group_by = group_by
        self.attribute_names: set[str] = set()  # of inferences, up to a limit
        self.runtimes: dict[int, RuntimeSummary] = {}  # by id
        self.counters: dict[Counter, CounterSummary] = {}
        self.losses: dict[_LossKey, LossSummary] = {}
        self.refusals: dict[Refusal, None] = {}  # a set that keeps its order
        self.origin = Origin()
        self.selected: Selected | None = None
        self.clock: Clock | None = None
        self.replay: ReplayEnd | None = None
        self.start_ns: int | None = None
        self.end_ns: int | None = None
        self._greeted_ns = 0  # when the daemon greeted the recorder
        self._sampled_ns = 0  # the latest sample's time
        self._has_baselines = False
        self._clock_count = 0
        self._beginnings = Beginnings()
        causes = CaptureCauses() if explain else None
        for finding in findings:
            self._add(finding)
            self._beginnings.add(finding)
            if causes:
                causes.add(finding)
        self._settle_beginning()
        self._settle_first_inferences()
        if causes:
            self._explain(causes)
        if self.selected:
            self._narrow(self.selected)
        self._drop_collections()
        self._sort()

    def _add(self, finding: Finding) -> None:
        match finding:
            case Sample():
                self._add_sample(finding)
            case Executions():
                self._add_executions(finding)
            case RuntimeInfo():
                self._add_runtime(finding)
            case RuntimeLeft() if finding.id in self.runtimes:
                self._stop_watching(self.runtimes[finding.id])
            case RuntimeEnd():
                self.runtimes[finding.runtime.id].end = finding
            case Loss():
                self._add_loss(finding)
            case Outage(suspected=False):
                self.runtimes[finding.runtime.id].lost_time.add(finding.stretches)
            case Clock():
                if self.clock is None:
                    self._greeted_ns = finding.monotonic_ns
                self.clock = finding
                self._clock_count += 1
                self._extend(finding.monotonic_ns, finding.monotonic_ns)
            case Refusal() if finding.reason:
                self.refusals[finding] = None
            case Origin():
                self.origin = finding
            case Selected():
                self.selected = finding
            case ReplayEnd():
                self.replay = finding

    def _add_runtime(self, info: RuntimeInfo) -> None:
        if info.id in self.runtimes:
            runtime = self.runtimes[info.id]
            if info.timeline:
                runtime.watched_until_ns = None
            elif runtime.info.timeline:
                self._stop_watching(runtime)
            runtime.info = info
            return
        # This decides for a capture that lacks `connected_ns`. The daemon greets with one clock and
        # the runtimes that it already has, and a second clock answers the recorder's request.
        is_in_greeting = self._clock_count == 1
        self.runtimes[info.id] = RuntimeSummary(
            info, RuntimeEnd(info), is_in_greeting, self.group_by
        )

    def _stop_watching(self, runtime: RuntimeSummary) -> None:
        if runtime.watched_until_ns is None:
            runtime.watched_until_ns = self._sampled_ns

    def _add_sample(self, sample: Sample) -> None:
        self._sampled_ns = max(self._sampled_ns, sample.timestamp_ns)
        summary = self.counters.get(sample.counter)
        if summary is None:
            series = Series() if len(self.counters) < _MAX_PLOTTED_COUNTERS else None
            summary = CounterSummary(sample.counter, series)
            self.counters[sample.counter] = summary
        summary.add(sample)
        if sample.since_ns is not None:
            self._has_baselines = True
        # A daemon's first value of a counter has no interval, and may have been sampled long ago.
        if sample.interval_ns or self.clock is None:
            self._extend(sample.timestamp_ns, sample.timestamp_ns)

    def _add_loss(self, loss: Loss) -> None:
        if loss.untimed and loss.runtime:
            self.runtimes[loss.runtime.id].untimed_inferences += loss.spans
        key = _LossKey(loss.culprit, loss.cause, loss.runtime.id if loss.runtime else 0)
        if key not in self.losses and len(self.losses) >= _MAX_LOSSES:
            key = _LossKey(loss.culprit, "", 0)
            loss = Loss(loss.culprit, "further losses, too many to list", None, loss.times)
        summary = self.losses.setdefault(key, LossSummary(loss.culprit, loss.cause, loss.runtime))
        summary.places += len(loss.times)
        summary.bytes += loss.bytes
        summary.packets += loss.packets
        summary.records += loss.records
        summary.spans += loss.spans

    def _add_executions(self, batch: Executions) -> None:
        runtime = self.runtimes[batch.runtime.id]
        self._extend(int(batch.start.min()), int((batch.start + batch.duration).max()))
        grouping = self._grouping_columns(batch)
        _add_timings([runtime.timings(subject) for subject in batch.subjects], batch)
        for subject, part in batch.groups():
            if isinstance(subject, Network):
                network = runtime.network(subject)
                network.add_inferences(
                    batch.start[part], batch.duration[part], batch.between_layers(part)
                )
                self._beginnings.add_starts(batch.runtime.id, subject, batch.start[part])
                network.groups.add(batch, part, grouping.get(subject, []))
        for column in batch.attributes:
            if column.attribute.measured and not isinstance(column.values, list):
                measurements = runtime.timings(column.subject).measurements
                measurements.setdefault(column.attribute, Distribution()).add(column.values)

    def _grouping_columns(self, batch: Executions) -> dict[Network, list[AttributeValues]]:
        """The values that split each network's inferences. It notes what else could split them."""
        wanted = INPUT_SHAPES if self.group_by is None else self.group_by
        found: dict[Network, list[AttributeValues]] = {}
        for column in batch.attributes:
            if isinstance(column.subject, Network):
                name = column.attribute.name
                if name == wanted:
                    found.setdefault(column.subject, []).append(column)
                if name == wanted or len(self.attribute_names) < _MAX_ATTRIBUTE_NAMES:
                    self.attribute_names.add(name)
        return found

    def _extend(self, start_ns: int, end_ns: int) -> None:
        """Widens the time that the capture covers."""
        self.start_ns = start_ns if self.start_ns is None else min(start_ns, self.start_ns)
        self.end_ns = end_ns if self.end_ns is None else max(end_ns, self.end_ns)

    def _settle_beginning(self) -> None:
        """Settles what depends on when the capture began, which a replay tells only at its end."""
        began_ns = self._greeted_ns - (self.replay.covered_ns if self.replay else 0)
        for runtime in self.runtimes.values():
            if runtime.info.connected_ns:
                self._has_baselines = True
                runtime.older_than_capture = runtime.info.connected_ns < began_ns
        for counter, summary in self.counters.items():
            owner = self.runtimes.get(counter.runtime_id or 0)
            is_older = owner.older_than_capture if owner else self.clock is not None
            summary.close(Beginning(began_ns, self._has_baselines, is_older))
            if summary.extent and (self._has_baselines or self.replay):
                self._extend(*summary.extent)

    def _settle_first_inferences(self) -> None:
        """Decides which are cold. One that is not counts as steady."""
        left_out = self.selected.first_left_out if self.selected else {}
        for runtime in self.runtimes.values():
            for network, summary in runtime.networks.items():
                if summary.first is None:
                    continue
                start_ns = summary.first.start_ns
                summary.first_is_cold = (
                    start_ns < left_out.get(network, NONE)
                    and not runtime.older_than_capture
                    and self._beginnings.is_first(runtime.info.id, network, start_ns)
                )
                if not summary.first_is_cold:
                    summary.steady.add(np.array([summary.first.duration_ns]))

    def _explain(self, causes: CaptureCauses) -> None:
        for runtime in self.runtimes.values():
            latencies = {
                network: Latency(
                    summary.inferences.durations.count,
                    summary.inferences.durations.percentile(50),
                    summary.first_is_cold,
                )
                for network, summary in runtime.networks.items()
                if summary.inferences
            }
            for network, tail in causes.tails(runtime.info, latencies).items():
                runtime.networks[network].tail = tail

    def _narrow(self, selected: Selected) -> None:
        """Makes the selected stretch the time that is covered."""
        self.start_ns = selected.start_ns
        self.end_ns = selected.end_ns
        for counter, summary in self.counters.items():
            summary.earlier += selected.counted_before.get(counter, 0)

    def _drop_collections(self) -> None:
        """Only the longer garbage collections are sent, so their figures would mislead."""
        for runtime in self.runtimes.values():
            for entity in [entity for entity in runtime.entities if is_collection(entity)]:
                del runtime.entities[entity]

    def _sort(self) -> None:
        """Gives networks and losses an order that batches do not affect."""
        for runtime in self.runtimes.values():
            ranked = sorted(
                runtime.networks.values(),
                key=lambda summary: (summary.first or (), summary.network.order),
            )
            runtime.networks = {summary.network: summary for summary in ranked}
        self.losses = {key: self.losses[key] for key in sorted(self.losses)}
