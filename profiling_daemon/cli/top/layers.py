"""The chosen runtime's networks and layers."""

from collections.abc import Callable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.geometry import Size

from profiling_daemon.analysis.model import Network, backend_of, network_of
from profiling_daemon.analysis.recent import NetworkFigures, RecentRuntime, SubjectFigures
from profiling_daemon.cli.grids import share_bar
from profiling_daemon.cli.shorten import shortened
from profiling_daemon.cli.tables import cell
from profiling_daemon.cli.top.widgets import spare_width
from profiling_daemon.exports.grid import Share
from profiling_daemon.exports.report_text import BETWEEN_LAYERS, UNKNOWN
from profiling_daemon.quantities import format_duration, format_number

_SHARE_BAR_WIDTH = 12
_WHOLE_INFERENCE = "(whole inference)"
_MOST_NETWORKS = 4
_BACKEND_WIDTH = 16  # a backend may be all that tells two rows apart


def panel(runtime: RecentRuntime, matches: Callable[[str | None], bool], size: Size) -> Group:
    """`matches` says whether a name passes the filter."""
    return Group(*_network_lines(runtime.networks()), _layers(runtime, matches, size))


def _layers(
    runtime: RecentRuntime, matches: Callable[[str | None], bool], size: Size
) -> RenderableType:
    """A table of a runtime's layers, or why there is none."""
    rows = runtime.subjects()
    if rows:
        shown = [
            figures
            for figures in rows
            if matches(runtime.info.name) or matches(figures.subject.name)
        ]
        return _layer_table(rows, shown[: size.height], size.width)
    if runtime.has_untimed_inferences:
        return cell(" Arm NN's asynchronous Execute times neither inferences nor layers.")
    if runtime.info.timeline:
        return cell(" Its timeline is on, but nothing has finished lately.")
    return cell(" Layers and latencies need a timeline. Press t to turn this runtime's on.")


def _network_lines(networks: Sequence[NetworkFigures]) -> list[Text]:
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


def _layer_table(
    rows: Sequence[SubjectFigures], shown: Sequence[SubjectFigures], width: int
) -> Table:
    """A table of the rows in `shown`, with their shares of all `rows`."""
    whole_ns = sum(figures.own_ns for figures in rows) or 1
    several_networks = len({network_of(figures.subject) for figures in rows}) > 1
    table = Table(box=None, header_style="bold", expand=True)
    table.add_column("Layer", ratio=1, no_wrap=True)
    table.add_column("Backend", no_wrap=True)
    for header in ("Count", "Share", "p50", "p99"):
        table.add_column(header, justify="right", no_wrap=True)
    lines = []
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
        backend = cell(backend_of(subject))
        backend.truncate(_BACKEND_WIDTH, overflow="ellipsis")
        lines.append([cell(name), backend, cell(f"{figures.count:,}"), share, *map(cell, times)])

    headers = [cell(column.header) for column in table.columns]
    _, *widths = (
        max(text.cell_len for text in texts) for texts in zip(headers, *lines, strict=True)
    )
    short = shortened((line[0].plain for line in lines), spare_width(width, widths))
    for title, *others in lines:
        table.add_row(Text(short.get(title.plain, title.plain)), *others)
    return table
