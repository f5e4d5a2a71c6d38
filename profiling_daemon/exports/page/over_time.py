"""Chooses the plots over time: each network's latency, then the counters, on one axis."""

import functools
import math
from dataclasses import dataclass, replace

from profiling_daemon.analysis.counter_summary import CounterSummary
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.summary import NetworkSummary, Summary
from profiling_daemon.exports import cause_text
from profiling_daemon.exports.page import plots
from profiling_daemon.exports.page.slow import SlowList
from profiling_daemon.quantities import format_duration, format_rate, format_value

# The counters that most often explain a latency, which are shown without being asked for.
_FOREMOST = ("CPU time", "Resident memory", "CPU pressure")
_FEW_COUNTERS = 4  # so many are all shown
_SHORT_UNITS = ("bytes", "seconds", "hertz")  # others may not fit beside an axis


@dataclass(frozen=True, slots=True)
class OverTime:
    axis: plots.TimeAxis
    latencies: list[plots.TimePlot]
    counters: list[plots.TimePlot]
    other_counters: list[plots.TimePlot]
    unplotted: int  # counters past the summary's limit

    @property
    def views(self) -> list[plots.View]:
        return self.axis.views

    @property
    def data(self) -> list[Document]:
        """What `assets/time_plots.js` needs of the views."""
        return [{"left": view.left, "width": view.width, "box": view.box} for view in self.views]


def over_time(summary: Summary, networks: list[tuple[str, NetworkSummary, SlowList]]) -> OverTime:
    """Each network comes with what the page calls it, and with its slow inferences."""
    timed = [
        (name, summed, slow)
        for name, summed, slow in networks
        if summed.inferences and summed.network.has_starts
    ]
    starts = [network.first.start_ns for _, network, _ in timed if network.first]
    ends = [network.last.end_ns for _, network, _ in timed if network.last]
    busy = (min(starts), max(ends)) if starts and ends else None
    selected = summary.selected
    offset_ns = selected.start_ns - selected.capture_start_ns if selected else 0
    axis = plots.TimeAxis(summary.start_ns or 0, summary.end_ns or 0, busy, offset_ns)
    latencies = [_latency_plot(name, network, slow, axis) for name, network, slow in timed]

    sampled = [counter for counter in summary.counters.values() if not math.isnan(counter.mean)]
    plotted = [counter for counter in sampled if _has_plot(counter)]
    foremost = [counter for counter in plotted if counter.counter.name in _FOREMOST]
    if len(plotted) <= _FEW_COUNTERS or not foremost:
        foremost = plotted[:_FEW_COUNTERS]
    return OverTime(
        axis,
        latencies,
        counters=[_counter_plot(counter, axis) for counter in foremost],
        other_counters=[_counter_plot(other, axis) for other in plotted if other not in foremost],
        unplotted=len([counter for counter in sampled if counter.series is None]),
    )


def _latency_plot(
    name: str, network: NetworkSummary, slow: SlowList, axis: plots.TimeAxis
) -> plots.TimePlot:
    points = network.over_time.points()
    plot = plots.over_time(f"Latency of {name}", points, axis, format_duration, are_durations=True)
    marks = []
    for listed in slow.listed:
        item = listed.item
        mark = plots.Mark(
            axis.x(item["start_ns"]),
            plot.height(item["duration_ns"]),
            listed.anchor,
            item["cause"],
            f"{listed.duration} at {axis.label(item['start_ns'])}: {cause_text.why(item)}",
        )
        marks.append(mark)
    return replace(plot, marks=marks)


def _has_plot(summary: CounterSummary) -> bool:
    stayed_at_zero = summary.least == summary.greatest == 0
    return summary.series is not None and not summary.series.is_empty and not stayed_at_zero


def _counter_plot(summary: CounterSummary, axis: plots.TimeAxis) -> plots.TimePlot:
    counter = summary.counter
    title = f"{counter.title} ({counter.category})"
    units = counter.units
    if units and units not in _SHORT_UNITS:
        title += f", in {units}"
        units = None
    show = functools.partial(format_value if counter.absolute else format_rate, units=units)
    points = summary.series.points() if summary.series else []
    return plots.over_time(title, points, axis, show, binary=units == "bytes")
