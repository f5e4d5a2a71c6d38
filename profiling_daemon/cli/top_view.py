"""What `top` draws."""

from collections.abc import Callable, Sequence

from rich.table import Table
from rich.text import Text

from profiling_daemon.analysis.findings import Kind
from profiling_daemon.analysis.recent import RecentRuntime, RowFigures, Trend
from profiling_daemon.cli.report import share_bar
from profiling_daemon.cli.tables import cell
from profiling_daemon.exports.tabulate import UNKNOWN, Share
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
    "p99": lambda runtime: -(runtime.latency or (0, 0))[1],
    "CPU": lambda runtime: -(runtime.cpu or 0),
    "memory": lambda runtime: -(runtime.memory or 0),
}
_BARS = "▁▂▃▄▅▆▇█"
_MEMORY = ("Memory used", "Memory available")
_TREND_NAME, _TREND_VALUE = 18, 10
_BACKEND_WIDTH = 16  # a backend may be all that tells two rows apart


def runtime_cells(runtime: RecentRuntime, live: bool) -> list[Text]:
    """With the daemon lost, no figure is known."""
    rate, latency = runtime.rate, runtime.latency
    figures = [
        "" if rate is None else format_number(rate),
        *(map(format_duration, latency) if latency else ("", "")),
        "" if runtime.cpu is None else f"{runtime.cpu:.0%}",
        "" if runtime.memory is None else format_size(runtime.memory),
        "on" if runtime.info.timeline else "off",
    ]
    gaps = Text(f"{runtime.gaps:,}", "bold red" if runtime.gaps else "dim", justify="right")
    return [
        cell(runtime.info.name),
        *(Text(figure if live else "?", justify="right") for figure in figures),
        gaps,
    ]


def layer_table(rows: Sequence[RowFigures], shown: Sequence[RowFigures]) -> Table:
    whole = sum(figures.own_ns for figures in rows) or 1
    several = len({figures.row.network for figures in rows}) > 1
    table = Table(box=None, header_style="bold", expand=True)
    table.add_column("Layer", ratio=1, no_wrap=True)
    table.add_column("Backend", no_wrap=True, max_width=_BACKEND_WIDTH)
    for header in ("Count", "Share", "p50", "p99"):
        table.add_column(header, justify="right", no_wrap=True)
    for figures in shown:
        row, between = figures.row, figures.row.kind is Kind.INFERENCE
        name = "(between layers)" if between else UNKNOWN if row.name is None else row.name
        times = ("", "") if between else map(format_duration, (figures.p50_ns, figures.p99_ns))
        title = cell(f"{row.network_title}: {name}" if several and row.network_title else name)
        table.add_row(
            title,
            cell(row.backend),
            f"{figures.count:,}",
            share_bar(Share(figures.own_ns / whole), 12),
            *times,
        )
    return table


def ceiling(trend: Trend, trends: Sequence[Trend]) -> float | None:
    """The most that it could be, where that is known."""
    counter = trend.counter
    if counter.category == "host" and counter.name in _MEMORY:
        return sum(
            t.points[-1]
            for t in trends
            if t.counter.category == "host" and t.counter.name in _MEMORY
        )
    return 1 if counter.units == "seconds" and not counter.absolute else None


def sparkline(trend: Trend, top: float | None, width: int, live: bool) -> Text:
    """Bars go from zero to `top`, or else to the peak."""
    counter, points = (
        trend.counter,
        list(trend.points)[-max(1, width - _TREND_NAME - _TREND_VALUE - 2) :],
    )
    top = top or max(points) or 1
    bars = "".join(
        _BARS[max(0, min(len(_BARS) - 1, int(point / top * len(_BARS))))] for point in points
    )
    value = (
        (format_value if counter.absolute else format_rate)(points[-1], counter.units)
        if live
        else "?"
    )
    name = cell(counter.name if counter.core is not None else counter.title)
    name.truncate(_TREND_NAME, overflow="ellipsis", pad=True)
    return Text.assemble(name, cell(value.rjust(_TREND_VALUE)), "  ", (bars, "green"))
