"""Reduces a capture to what a comparison needs: a few figures for each network, type and layer."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from profiling_daemon.analysis import report
from profiling_daemon.analysis.comparison.circumstances import Circumstances
from profiling_daemon.analysis.comparison.figures import (
    FEWEST_EXECUTIONS,
    Figure,
    Margins,
    figures_of,
)
from profiling_daemon.analysis.comparison.histogram import steps_of
from profiling_daemon.analysis.comparison.pairing import Identity, LayerKey
from profiling_daemon.analysis.model import Finding, Layer, Origin, Selection, Topic
from profiling_daemon.analysis.selection import describe, read_selected
from profiling_daemon.analysis.summary import NetworkSummary, RuntimeSummary, Summary, Timings
from profiling_daemon.client.capture import Progress


@dataclass(frozen=True, slots=True)
class Times:
    """One run's figures of a network, a type or a layer."""

    count: int
    calls: float  # in one inference
    figures: dict[str, Figure]  # by statistic


@dataclass(frozen=True, slots=True)
class NetworkRun:
    """One network in one run."""

    identity: Identity
    title: str
    heading: str
    lacks_times: bool
    has_unnamed_layers: bool
    inferences: Times | None  # None if only layers of it finished
    inferences_with_layers: int
    layers: dict[LayerKey, Times]
    type_of: dict[LayerKey, str | None]
    types: dict[str | None, Times]  # of self time in one inference
    waited: dict[str, float]  # the share of each statistic that went to waiting for a core
    shapes: frozenset[str]
    latency_steps: Counter[int]


@dataclass(frozen=True, slots=True)
class Run:
    """One capture. Its size follows the number of layers, and not the capture's length."""

    name: str
    networks: list[NetworkRun]
    origin: Origin
    losses: list[str]
    selection: str | None  # says what was left out
    notes: list[str]
    why_empty: str | None


def read_run(
    path: Path, selection: Selection | None = None, progress: Progress = lambda _: None
) -> Run:
    return digest(read_selected(path, selection, progress), str(path))


def digest(findings: Iterable[Finding], name: str) -> Run:
    circumstances = Circumstances()
    summary = Summary(circumstances.watch(findings), explain=False)
    runtimes = summary.runtimes.values()
    networks = [
        _network_run(network, runtime, circumstances)
        for runtime in runtimes
        for network in runtime.networks.values()
    ]
    notes = [
        f"{runtime.info.name}: {note.text}"
        for runtime in runtimes
        for note in runtime.end.notes
        if note.topic is Topic.PROFILE
    ]
    return Run(
        name=name,
        networks=networks,
        origin=summary.origin,
        losses=[loss["message"] for loss in report.losses(summary)],
        selection=describe(summary.selected) if summary.selected else None,
        notes=notes,
        why_empty=None if networks else report.why_empty(summary),
    )


def _network_run(
    summary: NetworkSummary, runtime: RuntimeSummary, circumstances: Circumstances
) -> NetworkRun:
    network = summary.network
    inferences = None
    latency_steps: Counter[int] = Counter()
    if summary.inferences:
        latencies = summary.inferences.durations
        inferences = Times(latencies.count, 1, figures_of(latencies, summary.steady))
        latency_steps = steps_of(latencies)
    with_layers = summary.inferences_with_layers
    times = {layer: _times(timings, with_layers) for layer, timings in summary.layers.items()}
    keys = _keys(list(summary.layers))
    identity = Identity(
        name=network.name,
        process=runtime.info.process,
        layer_names=frozenset(key.name for key in keys.values()),
        types=frozenset(Counter(layer.type for layer in times if layer.type).items()),
    )
    return NetworkRun(
        identity=identity,
        title=network.title,
        heading=report.heading(summary),
        lacks_times=network.lacks_times,
        has_unnamed_layers=len(keys) < len(times),
        inferences=inferences,
        inferences_with_layers=with_layers,
        layers={key: times[layer] for layer, key in keys.items()},
        type_of={key: layer.type for layer, key in keys.items()},
        types=_types(summary, times),
        waited=circumstances.waited(runtime.info.id, network),
        shapes=circumstances.shapes(network),
        latency_steps=latency_steps,
    )


def _times(timings: Timings, inferences: int) -> Times:
    count = timings.durations.count
    return Times(count, count / inferences if inferences else 1, figures_of(timings.durations))


def _keys(layers: list[Layer]) -> dict[Layer, LayerKey]:
    """A key for each layer that has a name, in the order in which they were made."""
    keys = {}
    namesakes: Counter[tuple[str, str | None]] = Counter()
    for layer in sorted(layers, key=lambda layer: (layer.order, layer.backend or "")):
        if layer.name is not None:
            keys[layer] = LayerKey(layer.name, layer.backend, namesakes[layer.name, layer.backend])
            namesakes[layer.name, layer.backend] += 1
    return keys


def _types(summary: NetworkSummary, times: dict[Layer, Times]) -> dict[str | None, Times]:
    """There are none unless some layer has a type, and some inference has layers."""
    if not summary.inferences_with_layers or not any(layer.type for layer in times):
        return {}
    members: defaultdict[str | None, list[Layer]] = defaultdict(list)
    for layer in times:
        members[layer.type or None].append(layer)
    return {name: _type(layers, summary, times) for name, layers in members.items()}


def _type(layers: list[Layer], summary: NetworkSummary, times: dict[Layer, Times]) -> Times:
    """Adds up layers' figures, each scaled to the layer's self time in one inference.

    Their margins are added too, since layers are fast and slow together.
    """
    inferences = summary.inferences_with_layers
    figures = {}
    for statistic in ("p50", "mean"):
        total_ns = 0.0
        margin_ns = 0.0
        for layer in layers:
            timings = summary.layers[layer]
            scale = times[layer].calls * timings.own_ns / max(timings.durations.total, 1)
            figure = times[layer].figures[statistic]
            total_ns += scale * figure.ns
            margin_ns += scale * (figure.margins.above_ns if figure.margins else figure.ns)
        margins = Margins(margin_ns, margin_ns) if inferences >= FEWEST_EXECUTIONS else None
        figures[statistic] = Figure(round(total_ns), margins)
    count = sum(times[layer].count for layer in layers)
    return Times(count, count / inferences, figures)
