"""The report's sentences and tables as text, for the terminal and the page alike."""

from collections import Counter

from profiling_daemon.analysis.report import Document
from profiling_daemon.exports.grid import Cell, Grid, Share, figure_columns, text_columns
from profiling_daemon.quantities import (
    format_duration,
    format_number,
    format_rate,
    format_value,
    plural,
)

UNKNOWN = "(unknown)"
BETWEEN_LAYERS = "(between layers)"


def runtime_details(runtime: Document, report: Document) -> str:
    """What follows a runtime's process in its heading. Its name tells two in one process apart."""
    details = f"pid {runtime['pid']}, {runtime['software']}"
    for other in report["runtimes"]:
        if other["pid"] == runtime["pid"] and other["name"] != runtime["name"]:
            return f"{details}, as {runtime['name']}"
    return details


def runtime_line(runtime: Document) -> str:
    """Says how a runtime's timeline ended, and what its tables leave out."""
    sentences = []
    last = runtime["last_inference"]
    if last:
        took = format_duration(last["duration_ns"])
        age = format_duration(last["age_ns"])
        sentences.append(
            f"Its last finished inference took {took}, and ended {age} before the capture did."
        )
    unfinished = runtime["unfinished"]
    if any(unfinished.values()):
        inferences = plural(unfinished["inferences"], "inference")
        layers = plural(unfinished["layers"], "layer")
        sentences.append(f"Not counted, as unfinished: {inferences} and {layers}.")
    if runtime["untimed_inferences"]:
        inferences = plural(runtime["untimed_inferences"], "inference")
        sentences.append(f"Not timed, as asynchronous: {inferences}.")
    if sentences or runtime["networks"] or runtime["entities"]:
        return " ".join(sentences)
    if runtime["timeline_recorded"]:
        return "Its timeline holds no finished inference."
    return "No timeline of it was recorded."


def network_lines(network: Document) -> list[str]:
    """A network's heading, its latency if any inference finished, and what its layers cover."""
    inferences = network["inferences"]
    heading = f"{network['title']}: {plural(inferences['count'], 'inference')}"
    if inferences["rate_per_s"]:
        heading += f", {format_number(inferences['rate_per_s'])} a second"
    if not inferences["count"]:
        return [heading]
    latencies = [
        f"{figure} {format_duration(inferences[f'{figure}_ns'])}"
        for figure in ("first", "mean", "p50", "p99", "max")
    ]
    lines = [heading, f"Latency: {', '.join(latencies)}"]
    covered = network["inferences_with_layers"]
    if network["layers"] and covered < inferences["count"]:
        whole = plural(inferences["count"], "inference")
        lines.append(f"Layers and their shares cover {covered:,} of the {whole}.")
    return lines


def layers(network: Document) -> Grid:
    """A network's layers. Type, Parent and Self appear only if some layer has one to show."""
    listed = network["layers"]
    texts = ["Layer"]
    if any(layer["type"] for layer in listed):
        texts.append("Type")
    if any(layer["parent"] for layer in listed):
        texts.append("Parent")
    texts.append("Backend")
    figures = ["Count", "Total"]
    if any(layer["self_ns"] != layer["total_ns"] for layer in listed):
        figures.append("Self")
    figures += ["Share", "Mean", "p50", "p99"]

    rows: list[dict[str, Cell]] = [
        {
            "Layer": _name(layer),
            "Type": layer["type"] or "",
            "Parent": layer["parent"] or "",
            "Backend": layer["backend"] or "",
            "Self": format_duration(layer["self_ns"]),
            "Share": Share(layer["share"]),
            **_figures(layer),
        }
        for layer in listed
    ]
    between = network["between_layers"]
    if listed and between["count"]:
        rows.append(
            {
                "Layer": BETWEEN_LAYERS,
                "Self": format_duration(between["total_ns"]),
                "Share": Share(between["share"]),
                **_figures(between),
            }
        )
    return Grid(text_columns(*texts) + figure_columns(*figures), rows)


def measurements(network: Document) -> Grid:
    """The times that were measured on a network's inferences and layers."""
    namesakes = Counter(layer["name"] for layer in network["layers"])
    whole = {**network["inferences"], "name": network["title"], "backend": None}
    rows: list[dict[str, Cell]] = []
    for span in (whole, *network["layers"]):
        title = _name(span)
        if namesakes[span["name"]] > 1 and span["backend"]:
            title += f" ({span['backend']})"
        for measurement in span["measurements"]:
            is_clock_reading = measurement["total_ns"] is None
            if not is_clock_reading:
                rows.append(
                    {"Span": title, "Measurement": measurement["name"], **_figures(measurement)}
                )
    figures = figure_columns("Count", "Total", "Mean", "p50", "p99")
    return Grid(text_columns("Span", "Measurement") + figures, rows)


def entities(runtime: Document) -> Grid:
    """A backend's own events. An instant has a count and no times."""
    rows: list[dict[str, Cell]] = []
    for entity in runtime["entities"]:
        row: dict[str, Cell] = {"Backend event": _name(entity), "Count": f"{entity['count']:,}"}
        if entity["kind"] == "entity":
            row.update(_figures(entity))
        rows.append(row)
    figures = figure_columns("Count", "Total", "Mean", "p50", "p99")
    return Grid(text_columns("Backend event") + figures, rows)


def counters(report: Document) -> Grid:
    """Every counter. There are two totals if some counter's reaches back before the capture."""
    listed = report["counters"]
    totals = {"Total": "total"}
    if any(counter.get("total") != counter.get("total_in_capture") for counter in listed):
        totals = {"In capture": "total_in_capture", "So far": "total"}
    rows: list[dict[str, Cell]] = []
    for counter in listed:
        if counter["kind"] == "absolute":
            values = {"Mean": "mean", "Max": "max"}
            rates = {}
        else:
            values = totals
            rates = {"Mean": "mean_per_s", "Max": "max_per_s"}
        row: dict[str, Cell] = {"Category": counter["category"], "Counter": counter["title"]}
        for keys, show in ((values, format_value), (rates, format_rate)):
            for title, key in keys.items():
                if counter[key] is not None:
                    row[title] = show(counter[key], counter["units"])
        rows.append(row)
    return Grid(text_columns("Category", "Counter") + figure_columns(*totals, "Mean", "Max"), rows)


def _name(item: Document) -> str:
    if item["name"] is None:
        return UNKNOWN
    return item["name"] or "(unnamed)"


def _figures(item: Document) -> dict[str, Cell]:
    """Total is over all executions. Mean, p50 and p99 are of one."""
    return {
        "Count": f"{item['count']:,}",
        "Total": format_duration(item["total_ns"]),
        "Mean": format_duration(item["mean_ns"]),
        "p50": format_duration(item["p50_ns"]),
        "p99": format_duration(item["p99_ns"]),
    }
