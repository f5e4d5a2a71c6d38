"""The table of runtimes."""

from collections.abc import Callable

from rich.text import Text

from profiling_daemon.analysis.recent import RecentRuntime
from profiling_daemon.cli.tables import cell
from profiling_daemon.cli.top.widgets import spare_width
from profiling_daemon.quantities import format_duration, format_number, format_size

# Each column of the runtimes after the name, with its width.
_COLUMNS = {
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


def columns(screen_width: int) -> list[tuple[Text, int]]:
    """Each column's title and width."""
    name = (Text("Runtime"), spare_width(screen_width, _COLUMNS.values()))
    return [name, *((Text(title, justify="right"), width) for title, width in _COLUMNS.items())]


def row(runtime: RecentRuntime, live: bool) -> list[Text]:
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
    return [cell(runtime.info.name), *(cells[title] for title in _COLUMNS)]
