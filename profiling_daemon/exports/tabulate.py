"""The report's tables as text, for the terminal and the page alike. A header that starts with `>` marks figures."""

from collections import Counter
from dataclasses import dataclass, field

from profiling_daemon.analysis.report import Document
from profiling_daemon.quantities import (
    format_duration,
    format_number,
    format_rate,
    format_value,
    plural,
)

UNKNOWN = "(unknown)"
_TIMES = ("total_ns", "mean_ns", "p50_ns", "p99_ns")


@dataclass(frozen=True, slots=True)
class Share:
    """A cell that is drawn with a bar."""

    fraction: float

    def __str__(self) -> str:
        return f"{self.fraction:.1%}"


@dataclass(frozen=True, slots=True)
class Grid:
    headers: list[str]
    rows: list[list[str | Share]] = field(default_factory=list)


def runtime_details(runtime: Document, report: Document) -> str:
    """Runtimes of one process differ only in their names."""
    twins = any(
        other["pid"] == runtime["pid"] and other["name"] != runtime["name"]
        for other in report["runtimes"]
    )
    return f"pid {runtime['pid']}, {runtime['software']}" + f", as {runtime['name']}" * twins


def runtime_line(runtime: Document) -> str:
    parts = []
    if last := runtime["last_inference"]:
        took, age = format_duration(last["duration_ns"]), format_duration(last["age_ns"])
        parts.append(
            f"Its last finished inference took {took}, and ended {age} before the capture did."
        )
    if any(runtime["unfinished"].values()):
        inferences, layers = runtime["unfinished"].values()
        parts.append(
            f"Not counted, as unfinished: {plural(inferences, 'inference')} and {plural(layers, 'layer')}."
        )
    return " ".join(parts) or (
        "" if runtime["networks"] or runtime["entities"] else "No timeline of it was recorded."
    )


def network_lines(network: Document) -> list[str]:
    inferences = network["inferences"]
    rate = (
        f", {format_number(inferences['rate_per_s'])} a second" if inferences["rate_per_s"] else ""
    )
    lines = [f"{network['title']}: {plural(inferences['count'], 'inference')}{rate}"]
    if inferences["count"]:
        keys = ("first", "mean", "p50", "p99", "max")
        lines.append(
            "Latency: "
            + ", ".join(f"{key} {format_duration(inferences[f'{key}_ns'])}" for key in keys)
        )
    return lines


def layers(network: Document) -> Grid:
    """Total is over all executions; mean, p50 and p99 are of one."""
    nested = any(layer["self_ns"] != layer["total_ns"] for layer in network["layers"])
    between = network["between_layers"]
    extra = [{**between, "name": "(between layers)", "backend": "", "self_ns": between["total_ns"]}]
    grid = Grid(
        [
            "Layer",
            "Backend",
            ">Count",
            ">Total",
            *[">Self"] * nested,
            ">Share",
            ">Mean",
            ">p50",
            ">p99",
        ]
    )
    for layer in network["layers"] + (extra if between["count"] and network["layers"] else []):
        total, *each = _times(layer)
        own = [format_duration(layer["self_ns"])] * nested
        row = [_name(layer), layer["backend"] or "", f"{layer['count']:,}", total, *own]
        grid.rows.append([*row, Share(layer["share"]), *each])
    return grid


def measurements(network: Document) -> Grid:
    spans = [{**network["inferences"], "name": network["title"]}, *network["layers"]]
    names = Counter(layer["name"] for layer in network["layers"])

    def title(span: Document) -> str:
        ambiguous = names[span["name"]] > 1 and span.get("backend")
        return f"{_name(span)} ({span['backend']})" if ambiguous else _name(span)

    rows: list[list[str | Share]] = [
        [title(span), item["name"], f"{item['count']:,}", *_times(item)]
        for span in spans
        for item in span["measurements"]
        if item["total_ns"] is not None
    ]
    return Grid(["Span", "Measurement", ">Count", ">Total", ">Mean", ">p50", ">p99"], rows)


def entities(runtime: Document) -> Grid:
    rows: list[list[str | Share]] = [
        [
            _name(item),
            f"{item['count']:,}",
            *(_times(item) if item["kind"] == "entity" else [""] * len(_TIMES)),
        ]
        for item in runtime["entities"]
    ]
    return Grid(["Backend event", ">Count", ">Total", ">Mean", ">p50", ">p99"], rows)


def counters(report: Document) -> Grid:
    """A first delta holds everything so far, so a total may reach back before the capture."""
    earlier = any(
        counter.get("total") != counter.get("total_in_capture") for counter in report["counters"]
    )
    totals = (
        {"total_in_capture": ">In capture", "total": ">So far"} if earlier else {"total": ">Total"}
    )
    grid = Grid(["Category", "Counter", *totals.values(), ">Mean", ">Max"])
    for counter in report["counters"]:
        units = counter["units"]
        show, suffix = (
            (format_value, "") if counter["kind"] == "absolute" else (format_rate, "_per_s")
        )
        texts = [
            "" if counter.get(key) is None else format_value(counter[key], units) for key in totals
        ]
        texts += [
            "" if (level := counter[key + suffix]) is None else show(level, units)
            for key in ("mean", "max")
        ]
        grid.rows.append([counter["category"], counter["title"], *texts])
    return grid


def _name(row: Document) -> str:
    return UNKNOWN if row["name"] is None else row["name"] or "(unnamed)"


def _times(row: Document) -> list[str]:
    return [format_duration(row[key]) for key in _TIMES]
