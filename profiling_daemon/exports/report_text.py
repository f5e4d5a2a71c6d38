"""The report's sentences and small tables as text, for the terminal and the page alike.

`layer_grids` has the tables of layers, and `counter_text` what is said of counters. Where a table
takes `top`, it shows that many rows, or all for 0.
"""

from collections import Counter

from profiling_daemon.analysis.model import is_launch_time
from profiling_daemon.analysis.report import Document, may_hang
from profiling_daemon.exports.grid import (
    Grid,
    Row,
    figure_columns,
    first,
    left_out,
    text_columns,
)
from profiling_daemon.quantities import format_duration, format_number, plural

UNKNOWN = "(unknown)"
BETWEEN_LAYERS = "(between layers)"
_FIGURES = ("Count", "Total", "Mean", "p50", "p99", "Max")
_SPARE_FIGURES = ("Mean", "Total", "p99", "Count")
_NOTABLE_SHARE = 0.05
_MAX_PARTLY_COVERED = 3
_DISTORTING_SHARE = 0.1
_BUDGET_LABELS = {"met": "Within budget", "unchecked": "NOT CHECKED", "broken": "OVER BUDGET"}
_PLAIN_BACKENDS = ("CPU", "Python")  # it goes without saying that layers ran there


def origin_line(report: Document) -> str:
    """Says on which machine a capture was measured, as far as that is known."""
    origin = report["origin"]
    cores = origin["cores"] and plural(origin["cores"], "core")
    kernel = origin["kernel"] and f"kernel {origin['kernel']}"
    facts = [fact for fact in (origin["host"], origin["cpu"], cores, kernel) if fact]
    return f"Measured on {', '.join(facts)}." if facts else ""


def budget_line(result: Document) -> str:
    return f"{_BUDGET_LABELS[result['status']]}, {result['message']}"


def runtime_details(runtime: Document, report: Document) -> str:
    """What follows a runtime's process in its heading. Its name tells two in one process apart."""
    details = [runtime["pid"] and f"pid {runtime['pid']}", runtime["software"]]
    for other in report["runtimes"]:
        is_namesake = (other["pid"], other["process"]) == (runtime["pid"], runtime["process"])
        if is_namesake and other["name"] != runtime["name"]:
            details.append(f"as {runtime['name']}")
            break
    return ", ".join(filter(None, details))


def runtime_line(runtime: Document) -> str:
    """Says what a runtime's tables leave out, or why it has none."""
    warning = runtime_warning(runtime)
    if warning or runtime["networks"] or runtime["entities"]:
        return warning
    if runtime["timeline_recorded"]:
        return "It has no finished inference in what this report covers."
    # A JSON profile names no process, and a note says why it is empty.
    return "No timeline of it was recorded." if runtime["pid"] else ""


def runtime_warning(runtime: Document) -> str:
    """Tells of a possible hang, and of executions that are in no figure."""
    sentences = []
    if may_hang(runtime):
        last = runtime["last_inference"]
        sentences.append(
            f"It may be stuck or idle: no inference finished in its last "
            f"{format_duration(last['silent_ns'])}. "
            f"The one before that took {format_duration(last['duration_ns'])}."
        )
    unfinished = runtime["unfinished"]
    if any(unfinished.values()):
        inferences = plural(unfinished["inferences"], "inference")
        layers = plural(unfinished["layers"], "layer")
        sentences.append(f"Not counted, as unfinished: {inferences} and {layers}.")
    if runtime["untimed_inferences"]:
        inferences = plural(runtime["untimed_inferences"], "inference")
        sentences.append(f"Not timed, as asynchronous: {inferences}.")
    return " ".join(sentences)


def network_lines(network: Document) -> list[str]:
    """A network's heading, its latency, and what its layers cover."""
    return [network_heading(network), *latency_lines(network), *coverage_lines(network)]


def network_heading(network: Document) -> str:
    inferences = network["inferences"]
    heading = f"{network['heading']}: {plural(inferences['count'], 'inference')}"
    if inferences["rate_per_s"]:
        heading += f", {format_number(inferences['rate_per_s'])} a second"
    return heading


def latency_lines(network: Document) -> list[str]:
    """The first inference stands apart, since it fills caches and may compile the model."""
    inferences = network["inferences"]
    if not inferences["count"]:
        return []
    if inferences["count"] == 1 or not inferences["first_is_cold"]:
        return [f"Latency: {_latencies(inferences)}"]
    return [
        f"Latency after the first: {_latencies(inferences['steady'])}",
        _first_line(network),
    ]


def _first_line(network: Document) -> str:
    """The tables include the first inference, so this says when it distorts them."""
    inferences = network["inferences"]
    first_ns = inferences["first_ns"]
    line = f"The first inference took {format_duration(first_ns)}"
    is_in_tables = network["inferences_with_layers"] == inferences["count"]
    excess_ns = first_ns - inferences["steady"]["mean_ns"]
    if is_in_tables and excess_ns > inferences["total_ns"] * _DISTORTING_SHARE:
        part = first_ns / inferences["total_ns"]
        return f"{line}, {part:.0%} of the time below. --skip 1 leaves it out."
    return f"{line}."


def _latencies(figures: Document) -> str:
    if figures["count"] == 1:
        return format_duration(figures["total_ns"])
    names = ("p50", "mean", "p99", "max")
    return ", ".join(f"{name} {format_duration(figures[f'{name}_ns'])}" for name in names)


def coverage_lines(network: Document) -> list[str]:
    """What a reader must know of the layers' times."""
    lines = []
    count = network["inferences"]["count"]
    covered = network["inferences_with_layers"]
    if network["layers"] and covered < count:
        whole = plural(count, "inference")
        lines.append(f"Layers and their shares cover {covered:,} of the {whole}.")
    lines += _partly_covered(network)[:_MAX_PARTLY_COVERED]
    backends = {layer["backend"] for layer in network["layers"]}
    for backend in sorted(filter(is_launch_time, backends)):
        lines.append(f"{backend} times cover handing work to the device, not the work itself.")
    if len(backends) == 1:
        [backend] = backends
        if backend and backend not in _PLAIN_BACKENDS and not is_launch_time(backend):
            lines.append(f"Every layer ran on {backend}.")
    return lines


def _partly_covered(network: Document) -> list[str]:
    """Tells of layers that often ran with nothing recorded inside, as ONNX Runtime's models do."""
    lines = []
    for layer in network["layers"]:
        bare_ns = layer["total_ns"] - layer["total_with_layers_ns"]
        if not (layer["count_with_layers"] and bare_ns and layer["self_ns"]):
            continue
        bare_share = layer["share"] * bare_ns / layer["self_ns"]
        if bare_share >= _NOTABLE_SHARE:
            lines.append(
                f"The layers inside {name_of(layer)} cover {layer['count_with_layers']:,} of its "
                f"{plural(layer['count'], 'run')}. The other runs, {bare_share:.0%} of all the "
                "time, count as its self time, so compare those layers only with each other."
            )
    return lines


def groups(network: Document, top: int = 0) -> Grid:
    """Latency for each value of the attribute that splits a network's inferences."""
    title = f"By {network['group_by']}"
    shown, rest = first(network["groups"], top)
    rows: list[Row] = [
        {title: group["label"] or "(empty)", **figure_cells(group)} for group in shown
    ]
    if rest:
        rows.append({title: left_out(len(rest), "group"), **_summed_cells(rest)})
    return Grid(text_columns(title) + figure_columns(*_FIGURES), rows, _SPARE_FIGURES)


def overview(networks: list[tuple[Document, Document]], title: str, top: int = 0) -> Grid:
    """One row for each network, which comes with its runtime."""
    shown, rest = first(networks, top)
    rows: list[Row] = [
        {
            title: network["heading"],
            "Runtime": runtime["name"],
            **figure_cells(network["inferences"]),
        }
        for runtime, network in shown
    ]
    if rest:
        summed = _summed_cells([network["inferences"] for _, network in rest])
        rows.append({title: left_out(len(rest), "network"), **summed})
    columns = text_columns(title, "Runtime") + figure_columns(*_FIGURES)
    return Grid(columns, rows, ("Mean", "p99", "Total", "Count"))


def measurements(network: Document, top: int = 0) -> Grid:
    """The times that were measured on a network's inferences and layers."""
    namesakes = Counter(layer["name"] for layer in network["layers"])
    whole = {**network["inferences"], "name": network["heading"], "backend": None}
    rows: list[Row] = []
    for span in (whole, *network["layers"]):
        title = name_of(span)
        if namesakes[span["name"]] > 1 and span["backend"]:
            title += f" ({span['backend']})"
        for measurement in span["measurements"]:
            is_clock_reading = measurement["total_ns"] is None
            if not is_clock_reading:
                cells = figure_cells(measurement)
                rows.append({"Span": title, "Measurement": measurement["name"], **cells})
    rows, rest = first(rows, top)
    if rest:  # they may measure different things, so they have no sum
        rows.append({"Span": left_out(len(rest), "measurement")})
    columns = text_columns("Span", "Measurement") + figure_columns(*_FIGURES)
    return Grid(columns, rows, ("Mean", "p99", "Count", "Max"))


def entities(runtime: Document, top: int = 0) -> Grid:
    """A backend's own events. An instant has a count and no times."""
    title = "Backend event"
    shown, rest = first(runtime["entities"], top)
    rows = []
    for entity in shown:
        row: Row = {title: name_of(entity), "Count": f"{entity['count']:,}"}
        if entity["kind"] == "entity":
            row.update(figure_cells(entity))
        rows.append(row)
    if rest:
        cells = _summed_cells(rest)
        rows.append(
            {title: left_out(len(rest), "event"), "Count": cells["Count"], "Total": cells["Total"]}
        )
    return Grid(text_columns(title) + figure_columns(*_FIGURES), rows, _SPARE_FIGURES)


def name_of(item: Document) -> str:
    if item["name"] is None:
        return UNKNOWN
    return item["name"] or "(unnamed)"


def figure_cells(item: Document) -> Row:
    """Total is over all executions. The other times are of one, and empty if there was none."""
    times = {title: item[f"{title.lower()}_ns"] for title in _FIGURES[1:]}
    cells: Row = {title: format_duration(time) for title, time in times.items() if time is not None}
    return {"Count": f"{item['count']:,}", **cells}


def _summed_cells(items: list[Document]) -> Row:
    """The figures of several rows together. Percentiles cannot be added up."""
    count = sum(item["count"] for item in items)
    total_ns = sum(item["total_ns"] for item in items)
    cells: Row = {"Count": f"{count:,}", "Total": format_duration(total_ns)}
    if count:
        cells["Mean"] = format_duration(total_ns / count)
        cells["Max"] = format_duration(max(item["max_ns"] or 0 for item in items))
    return cells
