"""What `top` draws."""

from collections.abc import Callable, Sequence

from rich.table import Table
from rich.text import Text

from profiling_daemon.analysis.model import Network, backend_of, network_of
from profiling_daemon.analysis.recent import NetworkFigures, RecentRuntime, SubjectFigures, Trend
from profiling_daemon.cli.grids import share_bar
from profiling_daemon.cli.tables import cell
from profiling_daemon.exports.grid import Share
from profiling_daemon.exports.report_text import BETWEEN_LAYERS, UNKNOWN
from profiling_daemon.quantities import (
    format_duration,
    format_number,
    format_rate,
    format_size,
    format_value,
)

# Each column of the runtimes after the name, with its width.
RUNTIME_COLUMNS = {
    "Infer/s": 7,
    "p50": 7,
    "p99": 7,
    "CPU": 5,
    "Memory": 8,
    "Timeline": 8,
    "Gaps": 5,
}
ORDERS: dict[str, Callable[[RecentRuntime], float | str]] = {
    "name": lambda runtime: runtime.info.name,
    "rate": lambda runtime: -(runtime.rate or 0),
    "p99": lambda runtime: -runtime.latency.p99_ns if runtime.latency else 0,
    "CPU": lambda runtime: -(runtime.cpu or 0),
    "memory": lambda runtime: -(runtime.memory or 0),
}
_BARS = "▁▂▃▄▅▆▇█"
_MEMORY = ("Memory used", "Memory available")
_TREND_NAME_WIDTH = 18
_TREND_VALUE_WIDTH = 10
_SHARE_BAR_WIDTH = 12
_WHOLE_INFERENCE = "(whole inference)"
_MOST_NETWORKS = 4
_BACKEND_WIDTH = 16  # a backend may be all that tells two rows apart


def name_width(screen_width: int) -> int:
    """The width that the other columns leave for a runtime's name."""
    padding = 2
    scrollbar = 1
    others = sum(width + padding for width in RUNTIME_COLUMNS.values())
    return max(8, screen_width - others - padding - scrollbar)


def runtime_cells(runtime: RecentRuntime, live: bool) -> list[Text]:
    """A runtime's row. While the daemon is lost, and so not `live`, no figure is known."""
    rate = runtime.rate
    latency = runtime.latency
    figures = {
        "Infer/s": "" if rate is None else format_number(rate),
        "p50": format_duration(latency.p50_ns) if latency else "",
        "p99": format_duration(latency.p99_ns) if latency else "",
        "CPU": "" if runtime.cpu is None else f"{runtime.cpu:.0%}",
        "Memory": "" if runtime.memory is None else format_size(runtime.memory),
        "Timeline": "on" if runtime.info.timeline else "off",
    }
    cells = {title: Text(text if live else "?", justify="right") for title, text in figures.items()}
    gaps_style = "bold red" if runtime.gaps else "dim"
    cells["Gaps"] = Text(f"{runtime.gaps:,}", gaps_style, justify="right")
    return [cell(runtime.info.name), *(cells[title] for title in RUNTIME_COLUMNS)]


def network_lines(networks: Sequence[NetworkFigures]) -> list[Text]:
    """Each network's rate by its counter, and what its layers cover if that is not all."""
    lines = []
    for network in networks:
        facts = []
        if network.rate is not None:
            facts.append(f"{format_number(network.rate)} inferences a second")
        if 0 < network.inferences_with_layers < network.inferences:
            covered = network.inferences_with_layers
            facts.append(f"layers cover {covered:,} of {network.inferences:,} inferences")
        if facts:
            lines.append(cell(f" {network.name}: {', '.join(facts)}"))
    if len(lines) > _MOST_NETWORKS + 1:
        lines[_MOST_NETWORKS:] = [cell(f" and {len(lines) - _MOST_NETWORKS} more networks", "dim")]
    return lines


def layer_table(rows: Sequence[SubjectFigures], shown: Sequence[SubjectFigures]) -> Table:
    """A table of the rows in `shown`, with their shares of all `rows`."""
    whole_ns = sum(figures.own_ns for figures in rows) or 1
    several_networks = len({network_of(figures.subject) for figures in rows}) > 1
    table = Table(box=None, header_style="bold", expand=True)
    table.add_column("Layer", ratio=1, no_wrap=True)
    table.add_column("Backend", no_wrap=True, max_width=_BACKEND_WIDTH)
    for header in ("Count", "Share", "p50", "p99"):
        table.add_column(header, justify="right", no_wrap=True)
    for figures in shown:
        subject = figures.subject
        if figures.is_undivided:
            name = _WHOLE_INFERENCE
            times = [format_duration(time_ns) for time_ns in figures.latency]
        elif isinstance(subject, Network):
            name = BETWEEN_LAYERS
            times = ["", ""]
        else:
            name = UNKNOWN if subject.name is None else subject.name
            times = [format_duration(time_ns) for time_ns in figures.latency]
        network = network_of(subject)
        if several_networks and network:
            name = f"{network.title}: {name}"
        share = share_bar(Share(figures.own_ns / whole_ns), _SHARE_BAR_WIDTH)
        table.add_row(cell(name), cell(backend_of(subject)), f"{figures.count:,}", share, *times)
    return table


def ceiling(trend: Trend, trends: Sequence[Trend]) -> float | None:
    """The most that a trend could reach, where that is known."""
    if _is_memory(trend):
        return sum(other.points[-1] for other in trends if _is_memory(other))
    is_share_of_time = trend.counter.units == "seconds" and not trend.counter.absolute
    return 1 if is_share_of_time else None


def _is_memory(trend: Trend) -> bool:
    return trend.counter.category == "host" and trend.counter.name in _MEMORY


def sparkline(trend: Trend, top: float | None, width: int, live: bool) -> Text:
    """A trend's name, value and bars. The bars go from zero to `top`, or else to the peak."""
    counter = trend.counter
    room = max(1, width - _TREND_NAME_WIDTH - _TREND_VALUE_WIDTH - 2)
    points = list(trend.points)[-room:]
    top = top or max(points) or 1
    heights = [int(point / top * len(_BARS)) for point in points]
    bars = "".join(_BARS[max(0, min(len(_BARS) - 1, height))] for height in heights)
    show = format_value if counter.absolute else format_rate
    value = show(points[-1], counter.units) if live else "?"
    name = cell(counter.name if counter.core is not None else counter.title)
    name.truncate(_TREND_NAME_WIDTH, overflow="ellipsis", pad=True)
    return Text.assemble(name, cell(value.rjust(_TREND_VALUE_WIDTH)), "  ", (bars, "green"))
