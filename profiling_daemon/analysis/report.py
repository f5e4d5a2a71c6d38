"""The report as a document: what `report --json` prints, and its other forms are drawn from."""

import dataclasses
import datetime
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from profiling_daemon.analysis.causes.explanation import SlowInference
from profiling_daemon.analysis.counter_summary import CounterSummary
from profiling_daemon.analysis.groups import Group
from profiling_daemon.analysis.model import (
    Culprit,
    Entity,
    Finding,
    Layer,
    Selected,
    Selection,
    Topic,
    ValueType,
    backend_of,
    counted_network,
)
from profiling_daemon.analysis.selection import describe, read_selected
from profiling_daemon.analysis.shape_groups import INPUT_SHAPES
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.analysis.summary import (
    LossSummary,
    NetworkSummary,
    RuntimeSummary,
    Summary,
    Timings,
)
from profiling_daemon.client.capture import Progress
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_size, plural

Document = dict[str, Any]
_Listed = TypeVar("_Listed", Layer, Entity)

NO_TIMELINE = (
    "This capture has no timeline. Get one with `profiling-daemon run -- PROGRAM` or "
    "`record --timeline`, or set m_TimelineEnabled in the program."
)
ONLY_COUNTED = (
    "This capture has no timeline, so its inferences are counted and not timed. Get one with "
    "`profiling-daemon run -- PROGRAM`, `record --timeline` or `exec --timeline`."
)
_PERCENTILES = {"min_ns": 0, "p50_ns": 50, "p99_ns": 99, "max_ns": 100}
# A silence suggests a hang if it is this long, and this many times the usual pace of inferences.
_HANG_NS = 3 * 10**9
_HANG_FACTOR = 10


def summarize(
    path: Path,
    progress: Progress = lambda _: None,
    *,
    group_by: str | None = None,
    selection: Selection | None = None,
    explain: bool = True,
) -> Summary:
    """Reads a capture and adds it up."""
    summary = Summary(read_selected(path, selection, progress), group_by, explain)
    if group_by is not None and group_by not in summary.attribute_names:
        names = ", ".join(sorted(summary.attribute_names))
        known = (
            f"They have: {names}" if names else "They have none; `span.set(name=value)` adds one"
        )
        raise ProfilingError(f"no inference in {path} has the attribute {group_by!r}. {known}")
    return summary


def slow_inferences(findings: Iterable[Finding]) -> dict[tuple[int, int], SlowInference]:
    """The inferences that stand out, each under its runtime's id and its own."""
    return {
        (runtime.info.id, slow.id): slow
        for runtime in Summary(findings).runtimes.values()
        for network in runtime.networks.values()
        for slow in network.tail.slow
    }


def document(summary: Summary) -> Document:
    """Builds the report. Its keys are public, so a released one keeps its name and meaning."""
    duration_ns = 0
    if summary.start_ns is not None and summary.end_ns is not None:
        duration_ns = summary.end_ns - summary.start_ns
    return {
        "complete": not summary.losses,
        "started": _started(summary),
        "start_ns": summary.start_ns,
        "duration_ns": duration_ns,
        "origin": dataclasses.asdict(summary.origin),
        "selection": _selection(summary.selected) if summary.selected else None,
        "losses": losses(summary),
        "notes": _notes(summary),
        "runtimes": [_runtime(runtime, summary) for runtime in summary.runtimes.values()],
        "counters": [_counter(counter) for counter in _by_category(summary)],
    }


def losses(summary: Summary) -> list[Document]:
    return [_loss(loss, summary) for loss in summary.losses.values()]


def why_empty(summary: Summary) -> str:
    """Explains a capture in which no inference finished."""
    if summary.selected and summary.selected.inferences_left_out:
        return "The selection leaves out every inference. Skip fewer, or take another stretch."
    if any(loss.culprit is Culprit.FILE for loss in summary.losses.values()):
        return "No inference comes before the damage in this file."
    if any(runtime.untimed_inferences for runtime in summary.runtimes.values()):
        return "Its inferences were asynchronous, so none could be timed."
    if any(runtime.end.records for runtime in summary.runtimes.values()):
        return "A timeline was on, but nothing finished in this capture."
    topics = {note.topic for runtime in summary.runtimes.values() for note in runtime.end.notes}
    if Topic.PROFILE in topics:
        return "Its profile holds no timed inference."
    return ONLY_COUNTED if any(map(counted_network, summary.counters)) else NO_TIMELINE


def may_hang(runtime: Document) -> bool:
    """Whether a report's runtime ends in a silence that is long for it."""
    last = runtime["last_inference"]
    if not last or last["silent_ns"] is None:
        return False
    rate = sum(network["inferences"]["rate_per_s"] or 0 for network in runtime["networks"])
    pace_ns = max(last["duration_ns"], 1e9 / rate if rate else 0)
    return bool(last["silent_ns"] > max(_HANG_NS, _HANG_FACTOR * pace_ns))


def _selection(selected: Selected) -> Document:
    return {
        "skip": selected.selection.skip,
        "from_ns": selected.start_ns - selected.capture_start_ns,
        "to_ns": selected.end_ns - selected.capture_start_ns,
        "inferences": selected.inferences,
        "inferences_left_out": selected.inferences_left_out,
        "losses_left_out": selected.losses_left_out,
        "message": describe(selected),
    }


def _started(summary: Summary) -> str | None:
    """The date and time at which the capture starts, if it has a clock that tells."""
    if summary.clock is None or summary.start_ns is None:
        return None
    unix_ns = summary.start_ns - summary.clock.monotonic_ns + summary.clock.unix_ns
    if not 0 < unix_ns < 1 << 63:
        return None
    moment = datetime.datetime.fromtimestamp(unix_ns / 1e9, datetime.UTC)
    return moment.isoformat(timespec="milliseconds")


def _by_total(timings: dict[_Listed, Timings]) -> list[tuple[_Listed, Timings]]:
    """The one that took longest first."""

    def rank(subject: _Listed) -> tuple[int, str, str, int]:
        total_ns = timings[subject].durations.total
        return -total_ns, subject.name or "", backend_of(subject) or "", subject.order

    return [(subject, timings[subject]) for subject in sorted(timings, key=rank)]


def _by_category(summary: Summary) -> list[CounterSummary]:
    groups: dict[str, list[CounterSummary]] = {}
    for counter, counter_summary in summary.counters.items():
        groups.setdefault(counter.category, []).append(counter_summary)
    return [counter_summary for group in groups.values() for counter_summary in group]


def _figures(values: Distribution) -> Document:
    """Count, total, mean and percentiles. With no values, totals are 0 and the rest is null."""
    if not values.count:
        return {"count": 0, "total_ns": 0, "mean_ns": None, **dict.fromkeys(_PERCENTILES)}
    # Rounded in whole numbers, since a float would lose digits.
    mean_ns = (2 * values.total + values.count) // (2 * values.count)
    percentiles = dict(zip(_PERCENTILES, values.percentiles(_PERCENTILES.values()), strict=True))
    return {"count": values.count, "total_ns": values.total, "mean_ns": mean_ns, **percentiles}


def _measurements(timings: Timings) -> list[Document]:
    documents = []
    for attribute in sorted(timings.measurements, key=lambda attribute: attribute.name):
        figures = _figures(timings.measurements[attribute])
        if attribute.type is ValueType.MOMENT:
            figures.update(total_ns=None, mean_ns=None)
        documents.append({"name": attribute.name, **figures})
    return documents


def _runtime(runtime: RuntimeSummary, summary: Summary) -> Document:
    info = runtime.info
    networks = runtime.networks.values()
    last = max((network.last for network in networks if network.last), default=None)
    last_inference = None
    if last:
        end_ns = summary.end_ns or 0
        watched_until_ns = end_ns if runtime.watched_until_ns is None else runtime.watched_until_ns
        silent_ns = max(min(watched_until_ns, end_ns) - last.end_ns, 0)
        # Silence at the end of a stretch says nothing of a hang.
        ends_early = summary.selected and summary.selected.end_ns < summary.selected.capture_end_ns
        last_inference = {
            "end_ns": last.end_ns,
            "duration_ns": last.duration_ns,
            "age_ns": max(end_ns - last.end_ns, 0),  # it may outlast a selected stretch
            "silent_ns": silent_ns if summary.clock and not ends_early else None,
        }
    return {
        "pid": info.pid,
        "process": info.process,
        "name": info.name,
        "software": info.software,
        "timeline_recorded": bool(runtime.end.records or runtime.networks or runtime.entities),
        "last_inference": last_inference,
        "unfinished": {
            "inferences": runtime.end.unfinished_inferences,
            "layers": runtime.end.unfinished_layers,
        },
        "untimed_inferences": runtime.untimed_inferences,
        "networks": [_network(network, runtime) for network in networks],
        "entities": [
            {"name": entity.name, "kind": entity.kind, **_figures(timings.durations)}
            for entity, timings in _by_total(runtime.entities)
        ],
    }


def _network(summary: NetworkSummary, runtime: RuntimeSummary) -> Document:
    inferences = summary.inferences or Timings()
    latencies = inferences.durations
    rate = None
    if summary.first and summary.last_start_ns and summary.network.has_starts:
        mean_ns = latencies.total / latencies.count
        first_start_ns = summary.first.start_ns
        lost_time = runtime.lost_time
        rate = lost_time.rate(latencies.count, first_start_ns, summary.last_start_ns, mean_ns)
    # A network that has no layer at all spends its whole time outside them.
    between = summary.between_layers if summary.layers else latencies
    whole_ns = between.total + sum(timings.own_ns for timings in summary.layers.values())

    def share(part_ns: int) -> float:
        return part_ns / whole_ns if whole_ns else 0

    groups = summary.groups.groups()
    layers = _layers(summary, share)
    return {
        "id": summary.network.id,
        "name": summary.network.name,
        "title": summary.network.title,
        "heading": heading(summary),
        "inferences": {
            **_figures(latencies),
            "first_ns": summary.first.duration_ns if summary.first else None,
            "first_is_cold": summary.first_is_cold,
            "steady": _figures(summary.steady),
            "rate_per_s": rate,
            "measurements": _measurements(inferences),
        },
        "group_by": (runtime.group_by or INPUT_SHAPES) if groups else None,
        "groups": [_group(group) for group in groups],
        "inferences_with_layers": summary.inferences_with_layers,
        "between_layers": {**_figures(between), "share": share(between.total)},
        "types": _types(layers, share),
        "layers": layers,
        "tail": summary.tail.document(),
        "slowest": [slow.document() for slow in summary.tail.listed],
    }


def heading(summary: NetworkSummary) -> str:
    """What to call a network for people. One that has only a number is known by its layers."""
    network = summary.network
    named = [layer for layer in summary.layers if layer.name]
    if network.name or network.id is None or not named:
        return network.title
    named.sort(key=lambda layer: (summary.layers[layer].first_start_ns, layer.order))
    # Arm NN's first and last layers only copy the input and the output, in every network.
    inner = named[1:-1] or named
    ends = " to ".join(dict.fromkeys(layer.name or "" for layer in (inner[0], inner[-1])))
    return f"{ends} ({plural(len(summary.layers), 'layer')}, id {network.id})"


def _group(group: Group) -> Document:
    values = {"label": group.label, "value": group.value, "low": group.low, "high": group.high}
    return {**values, **_figures(group.latencies)}


def _layers(summary: NetworkSummary, share: Callable[[int], float]) -> list[Document]:
    ranked = _by_total(summary.layers)
    indexes = {layer: index for index, (layer, _) in enumerate(ranked)}
    return [
        {
            "name": layer.name,
            "type": layer.type,
            "parent": layer.parent.name if layer.parent else None,
            "parent_index": indexes.get(layer.parent) if layer.parent else None,
            "backend": layer.backend,
            **_figures(timings.durations),
            "self_ns": timings.own_ns,
            "share": share(timings.own_ns),
            "count_with_layers": timings.count_with_layers,
            "total_with_layers_ns": timings.total_with_layers_ns,
            "measurements": _measurements(timings),
        }
        for layer, timings in ranked
    ]


def _types(layers: list[Document], share: Callable[[int], float]) -> list[Document]:
    """Self time by type, the most first. Layers without a type are added up under None."""
    layers_of: dict[str | None, list[Document]] = {}
    for layer in layers:
        layers_of.setdefault(layer["type"] or None, []).append(layer)
    types: list[Document] = []
    for name, members in layers_of.items():
        self_ns = sum(layer["self_ns"] for layer in members)
        types.append(
            {
                "type": name,
                "layers": len(members),
                "count": sum(layer["count"] for layer in members),
                "self_ns": self_ns,
                "share": share(self_ns),
            }
        )
    return sorted(types, key=lambda item: (-item["self_ns"], item["type"] or ""))


def _counter(summary: CounterSummary) -> Document:
    counter = summary.counter
    if counter.absolute:
        figures = {
            "mean": summary.mean,
            "min": summary.least,
            "max": summary.greatest,
            "last": summary.last,
        }
    else:
        figures = {
            "total": summary.earlier + summary.in_capture,
            "total_in_capture": summary.in_capture,
            "mean_per_s": summary.mean,
            "min_per_s": summary.least,
            "max_per_s": summary.greatest,
            "counted_ns": summary.counted_ns,
        }
    finite = {key: value if math.isfinite(value) else None for key, value in figures.items()}
    return {**counter.describe(), "title": counter.title, "samples": summary.samples, **finite}


def _loss(loss: LossSummary, summary: Summary) -> Document:
    message = f"{loss.runtime.name}: {loss.cause}" if loss.runtime else loss.cause
    amounts = _amounts(loss, summary)
    if amounts:
        message += f" ({', '.join(amounts)})"
    return {
        "source": loss.culprit,
        "runtime": loss.runtime.name if loss.runtime else None,
        "message": message,
        "places": loss.places,
        "bytes": loss.bytes or None,
        "packets": loss.packets or None,
        "records": loss.records or None,
        "spans": loss.spans or None,
    }


def _amounts(loss: LossSummary, summary: Summary) -> list[str]:
    """Says how much was lost, in each unit that is known."""
    amounts = []
    if loss.bytes:
        amounts.append(format_size(loss.bytes))
    if loss.packets:
        amounts.append(plural(loss.packets, "packet"))
    if loss.spans:
        amounts.append(plural(loss.spans, "span"))
    if loss.records and loss.runtime:
        amounts.append(plural(loss.records, "record"))
        end = summary.runtimes[loss.runtime.id].end
        is_of_stretch = summary.selected and summary.selected.selection.is_stretch
        if not end.shares_losses and not is_of_stretch:
            amounts.append(f"{loss.records / (loss.records + end.records):.2%} of its timeline")
    if loss.places > 1 and loss.culprit is not Culprit.FILE:
        amounts.append(f"in {loss.places:,} places")
    return amounts


def _notes(summary: Summary) -> list[str]:
    notes = [describe(summary.selected)] if summary.selected else []
    notes += [f"{refusal.backend}: {refusal.reason}." for refusal in summary.refusals]
    for runtime in summary.runtimes.values():
        notes += [f"{runtime.info.name}: {note.text}" for note in runtime.info.notes]
        for note in runtime.end.notes:
            goes_without_saying = note.topic is Topic.LATE_START and runtime.older_than_capture
            if not goes_without_saying:
                notes.append(f"{runtime.info.name}: {note.text}")
    if not any(runtime.networks or runtime.entities for runtime in summary.runtimes.values()):
        notes.append(why_empty(summary))
    return notes
