"""Findings as Prometheus series, of which there is a bounded number.

Programs name their own counters and layers, and come and go, so series would pile up for ever.
Each series therefore belongs to a runtime, or to the machine. When a runtime leaves, its gauges go
at once, since they no longer hold. Its totals linger, so that Prometheus scrapes their last values.
At the limit, departed runtimes make room first, and then new series are refused and counted.

An execution's attributes are never labels: one series for each request id would have no bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from profiling_daemon.analysis.causes.explanation import Cause, SlowInference
from profiling_daemon.analysis.causes.live import LiveCauses
from profiling_daemon.analysis.model import (
    Executions,
    Finding,
    Ints,
    Layer,
    Loss,
    Network,
    counted_network,
)
from profiling_daemon.analysis.statistics import exact_sum
from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.exports.metric_names import label_value, metric_name
from protocol.extension import RuntimeInfo, RuntimeLeft

MAX_SERIES = 20_000
_BOUNDS_NS = np.array(
    [step * 10**power for power in range(3, 9) for step in (10, 15, 20, 30, 50, 70)] + [10**10]
)
_LATENCY = "profiling_timeline_inference_duration_seconds"
_LAYER_SECONDS = "profiling_timeline_layer_seconds"
_LAYER_SELF_SECONDS = "profiling_timeline_layer_self_seconds"
_LAYER_EXECUTIONS = "profiling_timeline_layer_executions"
_WITH_LAYERS = "profiling_timeline_inferences_with_layers"
_INFERENCES = "profiling_network_inferences"
_GAPS = "profiling_timeline_gaps"
_SLOW = "profiling_timeline_slow_inferences"
_EXCESS = "profiling_timeline_excess_seconds"
_ESTIMATED_EXCESS = "profiling_timeline_estimated_excess_seconds"
_HELP = {
    _LATENCY: "Latency of inferences, while a timeline flows",
    _LAYER_SECONDS: "Time spent in a layer, with whatever is nested in it",
    _LAYER_SELF_SECONDS: "Time spent in a layer and in nothing nested in it",
    _LAYER_EXECUTIONS: "Finished executions of a layer",
    _WITH_LAYERS: "Inferences that came with layers, which the series of layers cover",
    _INFERENCES: "Inferences of a network, whether or not a timeline flows",
    _GAPS: "Places where data was lost, so that other figures fall short",
    _SLOW: "Inferences that stood out, by their main cause",
    _EXCESS: "Time by which the inferences that stood out exceeded the recent median, by cause",
    _ESTIMATED_EXCESS: "The part of the excess whose cause was estimated, and not measured",
}
_TOTALS = {
    "received_bytes": "Bytes that runtimes sent",
    "discarded_bytes": "Bytes from runtimes that the daemon could not follow",
    "dropped_bytes": "Timeline bytes dropped for slow clients",
    "dropped_packets": "Timeline packets dropped for slow clients",
    "malformed_packets": "Packets that could not be decoded",
}

_Labels = tuple[tuple[str, str], ...]


class _Type(StrEnum):
    GAUGE = "gauge"
    COUNTER = "counter"
    HISTOGRAM = "histogram"


class _Key(NamedTuple):
    """What identifies a series."""

    name: str
    type: _Type
    labels: _Labels


@dataclass(slots=True)
class _ExportedSeries:
    help: str
    runtime_id: int | None  # of its owner; None for the machine
    value: float = 0  # a histogram's sum
    buckets: Ints | None = None  # only a histogram has them

    @property
    def size(self) -> int:
        """How many series Prometheus sees. A histogram has its buckets, a sum and a count."""
        return 1 if self.buckets is None else len(self.buckets) + 2


@dataclass(slots=True)
class _SeriesOwner:
    """What is kept about one runtime, or about the machine."""

    keys: set[_Key] = field(default_factory=set)
    # Each counter's series, and the factor that takes its values to base units.
    counters: dict[Counter, tuple[_Key, float]] = field(default_factory=dict)
    # Each layer's final labels, by the labels that it would have without namesakes.
    layers: dict[tuple[Layer, _Labels], _Labels] = field(default_factory=dict)
    namesakes: dict[_Labels, int] = field(default_factory=dict)


class Metrics:
    """Holds up to `most` series. A departed runtime's totals stay for `linger` seconds."""

    def __init__(self, linger: float, most: int = MAX_SERIES) -> None:
        self._linger = linger
        self._most = most
        self._series: dict[_Key, _ExportedSeries] = {}
        self._owners: dict[int | None, _SeriesOwner] = {}  # by runtime id
        self._departed: dict[int, float] = {}  # when each runtime left, earliest first
        self._size = 0
        self._refused = 0
        self._causes = LiveCauses(with_layers=False)

    def add(self, finding: Finding, now: float) -> None:
        self._causes.add(finding)
        match finding:
            case Sample():
                self._add_sample(finding)
            case Executions():
                self._add_executions(finding)
            case Loss():
                labels = _labels(finding.runtime, source=finding.culprit)
                runtime_id = finding.runtime.id if finding.runtime else None
                self._count(_GAPS, labels, runtime_id, len(finding.times))
            case RuntimeLeft():
                self._add_explained(now)  # later, its series may be forgotten already
                self._departed[finding.id] = now
                self.forget_levels(finding.id)

    def tick(self, now: float) -> None:
        """Counts the slow inferences that are explained, and forgets the runtimes that lingered."""
        self._add_explained(now)
        for runtime_id, left_at in list(self._departed.items()):
            if now - left_at >= self._linger:
                self._forget(runtime_id)

    def forget_levels(self, *runtime_ids: int) -> None:
        """Removes these runtimes' gauges, or every gauge if none is named."""
        for runtime_id in runtime_ids or list(self._owners):
            for key in list(self._owner(runtime_id).keys):
                if key.type is _Type.GAUGE:
                    self._remove(key)

    def families(self, status: dict[str, Any] | None) -> list[Metric]:
        """Everything for one scrape. `status` is the daemon's, or None while it is lost."""
        families: dict[tuple[str, _Type], Metric] = {}
        counter_names = {key.name for key in self._series if key.type is _Type.COUNTER}
        for key, series in self._series.items():
            name = key.name
            while key.type is _Type.GAUGE and name in counter_names:
                name += "_value"  # OpenMetrics would take the two for one
            if (name, key.type) not in families:
                families[name, key.type] = Metric(name, series.help, key.type.value)
            _add_samples(families[name, key.type], key.labels, series)
        return [*self._health(status), *families.values()]

    def _health(self, status: dict[str, Any] | None) -> Iterator[Metric]:
        yield _gauge("up", "Whether the exporter is connected to the daemon", status is not None)
        yield _total("refused_updates", f"Values left out, past {self._most} series", self._refused)
        if status is None:
            return
        runtimes = status["runtimes"]
        held = [runtime for runtime in runtimes if runtime["state"] == "held"]
        clients = status["clients"]
        has_keeper = bool(status["keeper_pid"])
        yield _gauge("runtimes", "Connected runtimes", len(runtimes))
        yield _gauge("held_runtimes", "Runtimes that are drained without being profiled", len(held))
        yield _gauge("clients", "Connected clients, the exporter among them", len(clients))
        yield _gauge("keeper_up", "Whether a keeper holds the runtimes' sockets", has_keeper)
        for name, help in _TOTALS.items():
            yield _total(name, help, status["totals"][name])

    def _add_sample(self, sample: Sample) -> None:
        counter = sample.counter
        network = counted_network(counter)
        if network:
            labels = _labels(counter.runtime, network=network)
            self._count(_INFERENCES, labels, counter.runtime_id, sample.value)
            return
        known = self._owner(counter.runtime_id).counters
        key, factor = known.get(counter) or _key_and_factor(counter)
        series = self._find_or_add(key, counter.runtime_id, counter.description or counter.name)
        if series is None:
            return
        known[counter] = (key, factor)
        if counter.absolute:
            series.value = sample.value * factor
        else:
            series.value += sample.value * factor

    def _add_executions(self, batch: Executions) -> None:
        for subject, part in batch.groups():
            if isinstance(subject, Layer):
                self._add_layer(batch.runtime, subject, batch.duration[part], batch.own[part])
            elif isinstance(subject, Network):
                self._add_inferences(batch.runtime, subject, batch.duration[part])
                labels = _labels(batch.runtime, network=subject.title)
                self._count(_WITH_LAYERS, labels, batch.runtime.id, len(batch.between_layers(part)))

    def _add_layer(self, runtime: RuntimeInfo, layer: Layer, durations: Ints, own: Ints) -> None:
        labels = self._layer_labels(runtime, layer)
        if labels is None:
            self._refused += 1
            return
        self._count(_LAYER_SECONDS, labels, runtime.id, exact_sum(durations) / 1e9)
        self._count(_LAYER_SELF_SECONDS, labels, runtime.id, exact_sum(own) / 1e9)
        self._count(_LAYER_EXECUTIONS, labels, runtime.id, len(durations))

    def _add_inferences(self, runtime: RuntimeInfo, network: Network, durations: Ints) -> None:
        key = _Key(_LATENCY, _Type.HISTOGRAM, _labels(runtime, network=network.title))
        series = self._find_or_add(key, runtime.id, _HELP[_LATENCY])
        if series and series.buckets is not None:
            bucket_of_each = np.searchsorted(_BOUNDS_NS, durations)
            series.buckets += np.bincount(bucket_of_each, minlength=len(series.buckets))
            series.value += exact_sum(durations) / 1e9
            self._declare_causes(runtime, key.labels)

    def _declare_causes(self, runtime: RuntimeInfo, labels: _Labels) -> None:
        """Starts a network's series at zero. `increase` misses the value that one starts with."""
        for name in (_SLOW, _EXCESS, _ESTIMATED_EXCESS):
            for cause in Cause:
                self._count(name, (*labels, ("cause", cause.value)), runtime.id, 0)

    def _add_explained(self, now: float) -> None:
        for slow in self._causes.take(now):
            self._count_cause(_SLOW, slow, slow.cause, 1)
            for cause, part_ns in slow.causes.items():
                self._count_cause(_EXCESS, slow, cause, part_ns / 1e9)
                if cause in slow.estimated_causes:
                    self._count_cause(_ESTIMATED_EXCESS, slow, cause, part_ns / 1e9)

    def _count_cause(self, name: str, slow: SlowInference, cause: Cause, amount: float) -> None:
        labels = _labels(slow.runtime, network=slow.network.title, cause=cause.value)
        self._count(name, labels, slow.runtime.id, amount)

    def _layer_labels(self, runtime: RuntimeInfo, layer: Layer) -> _Labels | None:
        """A layer's labels, or None once its runtime has more layers than there can be series.

        A name that is declared late starts new series.
        """
        owner = self._owner(runtime.id)
        labels = _labels(
            runtime, network=layer.network.title, layer=layer.name, backend=layer.backend
        )
        if (layer, labels) not in owner.layers:
            if len(owner.layers) >= self._most:
                return None
            rank = owner.namesakes.get(labels, 0) + 1
            owner.namesakes[labels] = rank
            namesake = (("namesake", str(rank)),) if rank > 1 else ()
            owner.layers[layer, labels] = labels + namesake
        return owner.layers[layer, labels]

    def _count(self, name: str, labels: _Labels, runtime_id: int | None, amount: float) -> None:
        series = self._find_or_add(_Key(name, _Type.COUNTER, labels), runtime_id, _HELP[name])
        if series:
            series.value += amount

    def _find_or_add(self, key: _Key, runtime_id: int | None, help: str) -> _ExportedSeries | None:
        """The series of a key, or None if it is new and there is no room for it."""
        series = self._series.get(key)
        if series is None:
            series = _ExportedSeries(label_value(help.strip() or "Unnamed"), runtime_id)
            if key.type is _Type.HISTOGRAM:
                series.buckets = np.zeros(len(_BOUNDS_NS) + 1, np.int64)
            while self._size + series.size > self._most and self._departed:
                self._forget(next(iter(self._departed)))
            if self._size + series.size > self._most:
                self._refused += 1
                return None
            self._series[key] = series
            self._size += series.size
        elif series.runtime_id != runtime_id:  # a runtime has come back under the same labels
            self._owner(series.runtime_id).keys.discard(key)
            series.runtime_id = runtime_id
        self._owner(runtime_id).keys.add(key)
        return series

    def _owner(self, runtime_id: int | None) -> _SeriesOwner:
        if runtime_id not in self._owners:
            self._owners[runtime_id] = _SeriesOwner()
        return self._owners[runtime_id]

    def _remove(self, key: _Key) -> None:
        series = self._series.pop(key)
        self._size -= series.size
        self._owner(series.runtime_id).keys.remove(key)

    def _forget(self, runtime_id: int) -> None:
        for key in list(self._owner(runtime_id).keys):
            self._remove(key)
        del self._owners[runtime_id]
        del self._departed[runtime_id]


def _labels(runtime: RuntimeInfo | None, **more: object) -> _Labels:
    """A runtime's labels, then `more`. Empty ones are left out."""
    labels = more
    if runtime:
        labels = {"process": runtime.process, "pid": runtime.pid, "runtime": runtime.name, **more}
    return tuple(
        (name, label_value(value)) for name, value in labels.items() if value not in (None, "")
    )


def _key_and_factor(counter: Counter) -> tuple[_Key, float]:
    name, factor = metric_name(counter)
    category = counter.category
    if counter.runtime:
        category = category.removeprefix(f"{counter.runtime.name}_")
    labels = _labels(
        counter.runtime,
        category=category,
        counter=counter.name,
        device=counter.device,
        core=counter.core,
        set=counter.counter_set,
    )
    can_fall = counter.absolute or counter.multiplier < 0
    return _Key(name, _Type.GAUGE if can_fall else _Type.COUNTER, labels), factor


def _add_samples(family: Metric, labels: _Labels, series: _ExportedSeries) -> None:
    if series.buckets is None:
        suffix = "_total" if family.type == _Type.COUNTER else ""
        family.add_sample(family.name + suffix, dict(labels), series.value)
        return
    counts = np.cumsum(series.buckets).tolist()
    for bound, count in zip([*(_BOUNDS_NS / 1e9), np.inf], counts, strict=True):
        bound_text = floatToGoString(bound)  # type: ignore[no-untyped-call]
        family.add_sample(f"{family.name}_bucket", dict(labels, le=bound_text), count)
    family.add_sample(f"{family.name}_count", dict(labels), counts[-1])
    family.add_sample(f"{family.name}_sum", dict(labels), series.value)


def _gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"profiling_daemon_{name}", help, value)


def _total(name: str, help: str, value: float) -> Metric:
    return CounterMetricFamily(f"profiling_daemon_{name}", help, value)
