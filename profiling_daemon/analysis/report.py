"""The report as a document: what `report --json` prints, and what every other form of it is drawn from."""

import datetime
import math
from pathlib import Path
from typing import Any

from profiling_daemon.analysis.counter_summary import CounterSummary
from profiling_daemon.analysis.findings import Culprit
from profiling_daemon.analysis.lost_time import LostTime
from profiling_daemon.analysis.pipe import asynchronous
from profiling_daemon.analysis.pipe.analyzer import Analyzer
from profiling_daemon.analysis.pipe.columns import NONE, unsigned
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.analysis.summary import (
    LossSummary,
    NetworkSummary,
    RowSummary,
    RuntimeSummary,
    Summary,
)
from profiling_daemon.client.capture import Progress, read_events
from profiling_daemon.quantities import format_size, plural
from protocol.timeline import CLOCK_READINGS

Document = dict[str, Any]

NO_TIMELINE = (
    "This capture has no timeline. Get one with `profiling-daemon run -- PROGRAM` or `record --timeline`, "
    "or set m_TimelineEnabled in the program."
)
_UNKNOWN_LAYERS = (
    "some layers have no name, because their declarations were lost, cut short or never sent. Arm NN sends them all "
    "only if the program sets m_TimelineEnabled and starts after the daemon."
)
_LATE = (
    "its timeline was turned on after a network had loaded, so the first inferences may be missing. "
    "m_TimelineEnabled records them all."
)
_SHARED = "it numbers its records along with another runtime, so its drops show only while both send a timeline."


def summarize(path: Path, progress: Progress = lambda _: None) -> Summary:
    return Summary(Analyzer().read(read_events(path, progress)))


def document(summary: Summary) -> Document:
    runtimes = [_runtime(runtime, summary) for runtime in summary.runtimes.values()]
    start, end, clock = summary.start_ns, summary.end_ns, summary.clock
    started = None
    if (
        clock
        and start is not None
        and 0 < (unix_ns := start - clock.monotonic_ns + clock.unix_ns) < 1 << 63
    ):
        started = datetime.datetime.fromtimestamp(unix_ns / 1e9, datetime.UTC).isoformat(
            timespec="milliseconds"
        )
    return {
        "complete": not summary.losses,
        "started": started,
        "duration_ns": 0 if start is None or end is None else end - start,
        "losses": [_loss(loss, summary) for loss in summary.losses.values()],
        "notes": _notes(summary, runtimes),
        "runtimes": runtimes,
        "counters": [_counter(counter) for counter in _by_category(summary)],
    }


def by_total(rows: list[RowSummary]) -> list[RowSummary]:
    def rank(summary: RowSummary) -> tuple[int, str, str, int]:
        row = summary.row
        return -summary.durations.total, row.name or "", row.backend or "", row.subject

    return sorted(rows, key=rank)


def _by_category(summary: Summary) -> list[CounterSummary]:
    groups: dict[str, list[CounterSummary]] = {}
    for counter, each in summary.counters.items():
        groups.setdefault(counter.category, []).append(each)
    return [each for group in groups.values() for each in group]


def _figures(values: Distribution) -> Document:
    """With no values, totals are 0 and the rest is null."""
    percentiles = {"min_ns": 0, "p50_ns": 50, "p99_ns": 99, "max_ns": 100}
    return {
        "count": values.count,
        "total_ns": values.total,
        "mean_ns": (2 * values.total + values.count) // (2 * values.count)
        if values.count
        else None,
        **{
            key: values.percentile(percent) if values.count else None
            for key, percent in percentiles.items()
        },
    }


def _measurements(row: RowSummary | None) -> list[Document]:
    """Moments have no total or mean."""
    return [
        {
            "name": name,
            **_figures(values),
            **({"total_ns": None, "mean_ns": None} if name.endswith(CLOCK_READINGS) else {}),
        }
        for name, values in (sorted(row.measurements.items()) if row else ())
    ]


def _runtime(runtime: RuntimeSummary, summary: Summary) -> Document:
    info = runtime.info
    last = max(
        (network.last for network in runtime.networks.values() if network.last), default=None
    )
    return {
        "pid": info.pid,
        "process": info.process,
        "name": info.name,
        "software": info.software,
        "last_inference": last
        and {"end_ns": last[0], "duration_ns": last[1], "age_ns": (summary.end_ns or 0) - last[0]},
        "unfinished": dict(zip(("inferences", "layers"), runtime.unfinished, strict=True)),
        "networks": [_network(network, runtime.lost_time) for network in runtime.networks.values()],
        "entities": [
            {"name": entity.row.name, "kind": entity.row.kind, **_figures(entity.durations)}
            for entity in by_total(list(runtime.entities.values()))
        ],
    }


def _network(network: NetworkSummary, lost_time: LostTime) -> Document:
    latencies = network.inferences.durations if network.inferences else Distribution()
    first = network.first
    rate = None
    if first and network.last_start:
        rate = lost_time.rate(
            latencies.count, first[0], network.last_start, latencies.total / latencies.count
        )
    whole = network.between.total + sum(layer.own_ns for layer in network.layers.values())
    return {
        "id": None if network.guid == NONE else str(unsigned(network.guid)),
        "name": network.row.network_name,
        "title": network.row.network_title,
        "inferences": {
            **_figures(latencies),
            "first_ns": first and first[1],
            "rate_per_s": rate,
            "measurements": _measurements(network.inferences),
        },
        "between_layers": {
            **_figures(network.between),
            "share": network.between.total / whole if whole else 0,
        },
        "layers": [
            {
                "name": layer.row.name,
                "backend": layer.row.backend,
                **_figures(layer.durations),
                "self_ns": layer.own_ns,
                "share": layer.own_ns / whole if whole else 0,
                "measurements": _measurements(layer),
            }
            for layer in by_total(list(network.layers.values()))
        ],
    }


def _counter(summary: CounterSummary) -> Document:
    counter = summary.counter
    figures = {"mean": summary.mean, "min": summary.least, "max": summary.greatest}
    if counter.absolute:
        figures["last"] = summary.last
    else:
        totals = {
            "total": summary.earlier + summary.in_capture,
            "total_in_capture": summary.in_capture,
        }
        figures = totals | {f"{key}_per_s": value for key, value in figures.items()}
        figures["counted_ns"] = summary.counted_ns
    finite = {key: value if math.isfinite(value) else None for key, value in figures.items()}
    return {**counter.describe(), "title": counter.title, "samples": summary.samples, **finite}


def _loss(loss: LossSummary, summary: Summary) -> Document:
    amounts = [format_size(loss.bytes)] if loss.bytes else []
    amounts += [
        plural(n, noun) for n, noun in ((loss.packets, "packet"), (loss.spans, "span")) if n
    ]
    if loss.records and loss.runtime:
        amounts.append(plural(loss.records, "record"))
        if not (runtime := summary.runtimes[loss.runtime.id]).shared_guids:
            amounts.append(f"{loss.records / (loss.records + runtime.records):.2%} of its timeline")
    if loss.places > 1 and loss.culprit is not Culprit.FILE:
        amounts.append(f"in {loss.places:,} places")
    message = (f"{loss.runtime.name}: " if loss.runtime else "") + loss.cause
    return {
        "source": loss.culprit,
        "runtime": loss.runtime and loss.runtime.name,
        "message": f"{message} ({', '.join(amounts)})" if amounts else message,
        "places": loss.places,
        **{key: getattr(loss, key) or None for key in ("bytes", "packets", "records", "spans")},
    }


def _notes(summary: Summary, runtimes: list[Document]) -> list[str]:
    notes = [f"{refusal.backend}: {refusal.reason}." for refusal in summary.refusals]
    for runtime, source in zip(runtimes, summary.runtimes.values(), strict=True):
        if any(
            layer["name"] is None for network in runtime["networks"] for layer in network["layers"]
        ):
            notes.append(f"{runtime['name']}: {_UNKNOWN_LAYERS}")
        elif source.activated_late and not source.older_than_capture:
            notes.append(f"{runtime['name']}: {_LATE}")
        if source.shared_guids and source.records:
            notes.append(f"{runtime['name']}: {_SHARED}")
    if not any(runtime.networks or runtime.entities for runtime in summary.runtimes.values()):
        notes.append(why_empty(summary))
    return notes


def why_empty(summary: Summary) -> str:
    if any(loss.culprit is Culprit.FILE for loss in summary.losses.values()):
        return "No inference comes before the damage in this file."
    if any(loss.cause == asynchronous.CAUSE for loss in summary.losses.values()):
        return "Its inferences were asynchronous, so none could be timed."
    flowed = any(runtime.records for runtime in summary.runtimes.values())
    return "A timeline was on, but nothing finished in this capture." if flowed else NO_TIMELINE
