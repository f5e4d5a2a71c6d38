"""Findings as Prometheus series, of which there is a bounded number."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

from profiling_daemon.analysis.findings import Kind, Loss, Row, Spans
from profiling_daemon.analysis.pipe.analyzer import Finding
from profiling_daemon.analysis.pipe.columns import Ints
from profiling_daemon.analysis.statistics import exact_sum
from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.exports.metric_names import label_value, metric_name
from protocol.extension import RuntimeInfo, RuntimeLeft

MAX_SERIES = 20_000
_BOUNDS_NS = np.array(
    [step * 10**power for power in range(3, 9) for step in (10, 15, 20, 30, 50, 70)] + [10**10]
)
_LATENCY = "profiling_timeline_inference_duration_seconds"
_HELP = {
    _LATENCY: "Latency of inferences, while a timeline flows",
    "profiling_timeline_layer_seconds": "Time spent in a layer, with whatever is nested in it",
    "profiling_timeline_layer_self_seconds": "Time spent in a layer and in nothing nested in it",
    "profiling_timeline_layer_executions": "Finished executions of a layer",
    "profiling_timeline_gaps": "Places where data was lost, so that other figures fall short",
}
_TOTALS = {
    "received_bytes": "Bytes that runtimes sent",
    "discarded_bytes": "Bytes from runtimes that the daemon could not follow",
    "dropped_bytes": "Timeline bytes dropped for slow clients",
    "dropped_packets": "Timeline packets dropped for slow clients",
    "malformed_packets": "Packets that could not be decoded",
}

Labels = tuple[tuple[str, str], ...]
Key = tuple[str, str, Labels]  # name, type, labels


@dataclass(slots=True)
class _Series:
    help: str
    runtime: int | None
    value: float = 0
    buckets: Ints | None = None

    @property
    def weight(self) -> int:
        return 1 if self.buckets is None else len(self.buckets) + 2


@dataclass(slots=True)
class _Owner:
    """What is kept about one runtime, or about the machine."""

    keys: set[Key] = field(default_factory=set)
    counters: dict[Counter, tuple[Key, float]] = field(default_factory=dict)
    layers: dict[tuple[Row, Labels], Labels] = field(default_factory=dict)
    namesakes: dict[Labels, int] = field(default_factory=dict)


class Metrics:
    """A departed runtime's totals stay for `linger` seconds. Its levels go at once, since they no longer hold."""

    def __init__(self, linger: float, most: int = MAX_SERIES) -> None:
        self._linger, self._most = linger, most
        self._series: dict[Key, _Series] = {}
        self._owners: dict[int | None, _Owner] = {}
        self._departed: dict[int, float] = {}
        self._size = 0
        self._refused = 0

    def add(self, finding: Finding, now: float) -> None:
        match finding:
            case Sample():
                self._add_sample(finding)
            case Spans():
                self._add_spans(finding)
            case Loss(culprit, _, runtime, times):
                labels = _labels(runtime, source=culprit)
                self._count(
                    "profiling_timeline_gaps", labels, runtime.id if runtime else None, len(times)
                )
            case RuntimeLeft(runtime):
                self._departed[runtime] = now
                self.forget_levels(runtime)

    def expire(self, now: float) -> None:
        for runtime in [
            runtime for runtime, since in self._departed.items() if now - since >= self._linger
        ]:
            self._forget(runtime)

    def forget_levels(self, *runtimes: int) -> None:
        """Of every runtime and the machine, if none is named."""
        for runtime in runtimes or list(self._owners):
            for key in [key for key in self._owner(runtime).keys if key[1] == "gauge"]:
                self._remove(key)

    def families(self, status: dict[str, Any] | None) -> list[Metric]:
        """`status` is the daemon's, or None while it is lost."""
        families: dict[tuple[str, str], Metric] = {}
        counters = {name for name, kind, _ in self._series if kind == "counter"}
        for (name, kind, labels), series in self._series.items():
            while kind == "gauge" and name in counters:  # OpenMetrics would take the two for one
                name += "_value"
            family = families.get((name, kind)) or families.setdefault(
                (name, kind), Metric(name, series.help, kind)
            )
            if series.buckets is None:
                family.add_sample(name + "_total" * (kind == "counter"), dict(labels), series.value)
                continue
            counts = np.cumsum(series.buckets).tolist()
            for bound, count in zip([*(_BOUNDS_NS / 1e9), np.inf], counts, strict=True):
                family.add_sample(f"{name}_bucket", dict(labels, le=floatToGoString(bound)), count)  # type: ignore[no-untyped-call]
            family.add_sample(f"{name}_count", dict(labels), counts[-1])
            family.add_sample(f"{name}_sum", dict(labels), series.value)
        return [*self._health(status), *families.values()]

    def _health(self, status: dict[str, Any] | None) -> Iterator[Metric]:
        yield _single(
            "up", "gauge", "Whether the exporter is connected to the daemon", status is not None
        )
        yield _single(
            "refused_updates",
            "counter",
            f"Values left out, past {self._most} series",
            self._refused,
        )
        if status is None:
            return
        held = sum(runtime["state"] == "held" for runtime in status["runtimes"])
        yield _single("runtimes", "gauge", "Connected runtimes", len(status["runtimes"]))
        yield _single(
            "held_runtimes", "gauge", "Runtimes that are drained without being profiled", held
        )
        yield _single(
            "clients", "gauge", "Connected clients, the exporter among them", len(status["clients"])
        )
        yield _single(
            "keeper_up",
            "gauge",
            "Whether a keeper holds the runtimes' sockets",
            bool(status["keeper_pid"]),
        )
        yield from (
            _single(key, "counter", text, status["totals"][key]) for key, text in _TOTALS.items()
        )

    def _add_sample(self, sample: Sample) -> None:
        counter = sample.counter
        known = self._owner(counter.runtime_id).counters
        key, factor = known.get(counter) or _key_of(counter)
        if series := self._find(key, counter.runtime_id, counter.description or counter.name):
            known[counter] = key, factor
            series.value = sample.value * factor + (0 if counter.absolute else series.value)

    def _add_spans(self, spans: Spans) -> None:
        runtime = spans.runtime
        for row, part in spans.groups():
            durations = spans.duration[part]
            if row.kind is Kind.LAYER:
                labels = self._layer_labels(runtime, row)
                if labels is None:
                    self._refused += 1
                    continue
                self._count(
                    "profiling_timeline_layer_seconds",
                    labels,
                    runtime.id,
                    exact_sum(durations) / 1e9,
                )
                self._count(
                    "profiling_timeline_layer_self_seconds",
                    labels,
                    runtime.id,
                    exact_sum(spans.own[part]) / 1e9,
                )
                self._count(
                    "profiling_timeline_layer_executions", labels, runtime.id, len(durations)
                )
            elif row.kind is Kind.INFERENCE:
                key = _LATENCY, "histogram", _labels(runtime, network=row.network_title)
                if (
                    series := self._find(key, runtime.id, _HELP[_LATENCY])
                ) and series.buckets is not None:
                    series.buckets += np.bincount(
                        np.searchsorted(_BOUNDS_NS, durations), minlength=len(series.buckets)
                    )
                    series.value += exact_sum(durations) / 1e9

    def _layer_labels(self, runtime: RuntimeInfo, row: Row) -> Labels | None:
        """None once the runtime has more layers than there can be series. A name that comes late starts new ones."""
        owner = self._owner(runtime.id)
        labels = _labels(runtime, network=row.network_title, layer=row.name, backend=row.backend)
        if (row, labels) not in owner.layers:
            if len(owner.layers) >= self._most:
                return None
            owner.namesakes[labels] = rank = owner.namesakes.get(labels, 0) + 1
            owner.layers[row, labels] = labels + (("namesake", str(rank)),) * (rank > 1)
        return owner.layers[row, labels]

    def _count(self, name: str, labels: Labels, runtime: int | None, amount: float) -> None:
        if series := self._find((name, "counter", labels), runtime, _HELP[name]):
            series.value += amount

    def _find(self, key: Key, runtime: int | None, help: str) -> _Series | None:
        if (series := self._series.get(key)) is None:
            buckets = np.zeros(len(_BOUNDS_NS) + 1, np.int64) if key[1] == "histogram" else None
            series = _Series(label_value(help.strip() or "Unnamed"), runtime, buckets=buckets)
            while self._size + series.weight > self._most and self._departed:
                self._forget(next(iter(self._departed)))
            if self._size + series.weight > self._most:
                self._refused += 1
                return None
            self._series[key], self._size = series, self._size + series.weight
        elif series.runtime != runtime:  # a runtime has come back under the same labels
            self._owner(series.runtime).keys.discard(key)
            series.runtime = runtime
        self._owner(runtime).keys.add(key)
        return series

    def _owner(self, runtime: int | None) -> _Owner:
        return self._owners.get(runtime) or self._owners.setdefault(runtime, _Owner())

    def _remove(self, key: Key) -> None:
        series = self._series.pop(key)
        self._size -= series.weight
        self._owner(series.runtime).keys.remove(key)

    def _forget(self, runtime: int) -> None:
        for key in list(self._owner(runtime).keys):
            self._remove(key)
        del self._owners[runtime], self._departed[runtime]


def _labels(runtime: RuntimeInfo | None, **more: object) -> Labels:
    owner = (
        {"process": runtime.process, "pid": runtime.pid, "runtime": runtime.name} if runtime else {}
    )
    return tuple(
        (name, label_value(value))
        for name, value in (owner | more).items()
        if value not in (None, "")
    )


def _key_of(counter: Counter) -> tuple[Key, float]:
    name, factor = metric_name(counter)
    category = (
        counter.category.removeprefix(f"{counter.runtime.name}_")
        if counter.runtime
        else counter.category
    )
    place = {"device": counter.device, "core": counter.core, "set": counter.counter_set}
    kind = "gauge" if counter.absolute or counter.multiplier < 0 else "counter"
    return (
        name,
        kind,
        _labels(counter.runtime, category=category, counter=counter.name, **place),
    ), factor


def _single(name: str, kind: str, help: str, value: float) -> Metric:
    metric = Metric(f"profiling_daemon_{name}", help, kind)
    metric.add_sample(metric.name + "_total" * (kind == "counter"), {}, value)
    return metric
