"""A line of bars for the chosen runtime's latency, and one for each of the machine's counters."""

import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from profiling_daemon.analysis.recent import Peak, Trend
from profiling_daemon.cli.tables import cell
from profiling_daemon.quantities import format_duration, format_rate, format_value

_FIRST = ("CPU busy", "Memory used", "Temperature", "CPU pressure", "I/O pressure")
_MEMORY = ("Memory used", "Memory available")
_BARS = "▁▂▃▄▅▆▇█"
_LOST = "?"
_NAME_WIDTH = 18
_VALUE_WIDTH = 10
_SPACE = "  "
_LEAST_LATENCY_RANGE = 8  # from the lowest bar to a full one, so that jitter looks flat


def latency_lines(peaks: Sequence[Peak], width: int) -> list[Text]:
    """The slowest inference of each period, and the slowest of all those, if there is any.

    The scale is logarithmic, so that a large spike does not flatten a small one.
    """
    peaks = list(peaks)[-_room(width) :]
    known = [max(peak.duration_ns, 1) for peak in peaks if peak.duration_ns is not None]
    if not known and not any(peak.lost_data for peak in peaks):
        return []
    low = min(known, default=1)
    factor = max(max(known, default=1) / low, _LEAST_LATENCY_RANGE)
    bars = Text()
    for duration_ns, lost_data in peaks:
        if duration_ns is None:
            bar = _LOST if lost_data else " "
        else:
            bar = _bar(math.log(max(duration_ns / low, 1), factor))
        bars.append(bar, "red" if lost_data else "cyan")
    return [_line("Max latency", format_duration(max(known)) if known else _LOST, bars, width)]


def machine_lines(trends: Iterable[Trend], width: int, live: bool, most: int) -> list[Text]:
    """The most telling counters first. Unless the daemon is `live`, no value is known."""
    ranks = {name: rank for rank, name in enumerate(_FIRST)}
    sampled = [trend for trend in trends if trend.points]
    sampled.sort(key=lambda trend: ranks.get(trend.counter.name, len(ranks)))
    return [_sparkline(trend, _ceiling(trend, sampled), width, live) for trend in sampled[:most]]


def _ceiling(trend: Trend, trends: Sequence[Trend]) -> float | None:
    """The most that a trend could reach, where that is known."""
    if _is_memory(trend):
        return sum(other.points[-1] for other in trends if _is_memory(other))
    is_share_of_time = trend.counter.units == "seconds" and not trend.counter.absolute
    return 1 if is_share_of_time else None


def _is_memory(trend: Trend) -> bool:
    return trend.counter.category == "host" and trend.counter.name in _MEMORY


def _sparkline(trend: Trend, top: float | None, width: int, live: bool) -> Text:
    """The bars go from zero to `top`, or else to the peak."""
    counter = trend.counter
    points = list(trend.points)[-_room(width) :]
    top = top or max(points) or 1
    bars = Text("".join(_bar(point / top) for point in points), "green")
    show = format_value if counter.absolute else format_rate
    value = show(points[-1], counter.units) if live else "?"
    return _line(counter.name if counter.core is not None else counter.title, value, bars, width)


def _bar(fraction: float) -> str:
    return _BARS[max(0, min(len(_BARS) - 1, int(fraction * len(_BARS))))]


def _room(width: int) -> int:
    """How many bars fit in a line."""
    return max(1, width - _NAME_WIDTH - _VALUE_WIDTH - len(_SPACE))


def _line(name: str, value: str, bars: Text, width: int) -> Text:
    """Every line's newest bar is at the right edge, so that a column is one moment."""
    title = cell(name)
    title.truncate(_NAME_WIDTH, overflow="ellipsis", pad=True)
    figure = cell(value)
    figure.align("right", max(_VALUE_WIDTH, figure.cell_len))
    indent = " " * (width - title.cell_len - figure.cell_len - len(bars))
    return Text.assemble(title, figure, indent, bars)
