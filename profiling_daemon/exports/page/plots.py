"""The geometry of plots.

A plot stretches to any width, so positions are fractions of it. Its lines are an SVG that is
stretched, and its labels are HTML, which keeps its size on a phone.

All plots over time share one `TimeAxis`, and their lines are drawn once, for the whole capture. A
`View` is a stretch of that axis: showing another changes only each SVG's `viewBox`, and the ticks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.statistics import Distribution, Point
from profiling_daemon.exports.page import ticks
from profiling_daemon.exports.page.ticks import Tick
from profiling_daemon.quantities import format_duration, plural

_HEIGHT = 100  # of an SVG, in which y grows downwards
_VIEW_WIDTH = 1000  # of the narrowest view, in an SVG's units
_BINS = 40
LEAST_LATENCY_RANGE = 1.05  # so that equal latencies still have an axis
_GAP_STEPS = 10  # a line is broken where points are this many times further apart than usual


class View(NamedTuple):
    title: str
    left: float
    width: float
    ticks: list[Tick]

    @property
    def box(self) -> str:
        return f"{self.left:.1f} 0 {self.width:.1f} {_HEIGHT}"

    def position(self, x: float) -> float:
        """Where a place in an SVG lies, as a fraction of this view."""
        return (x - self.left) / self.width


class TimeAxis:
    """The time that a report covers. If inferences fill only a part of it, that is the first view.

    Labels count from the capture's start, as `--from` does. It is `offset_ns` before `start_ns`.
    """

    def __init__(
        self, start_ns: int, end_ns: int, busy: tuple[int, int] | None, offset_ns: int = 0
    ) -> None:
        self._start_ns = start_ns
        self._zero_ns = start_ns - offset_ns
        end_ns = max(end_ns, start_ns + 1)
        stretches = {"All the time": (start_ns, end_ns)}
        if busy and 0 < busy[1] - busy[0] < 0.75 * (end_ns - start_ns):
            margin_ns = (busy[1] - busy[0]) // 25
            padded = (max(start_ns, busy[0] - margin_ns), min(end_ns, busy[1] + margin_ns))
            stretches = {"While inferences ran": padded, **stretches}
        self._scale = _VIEW_WIDTH / min(end - start for start, end in stretches.values())
        self.views = [self._view(title, *stretch) for title, stretch in stretches.items()]

    def x(self, time_ns: int) -> float:
        """Where a moment lies in an SVG. A series' first bucket may start before the capture."""
        return round(max(0, time_ns - self._start_ns) * self._scale, 1)

    def label(self, time_ns: int) -> str:
        return format_duration(max(time_ns, self._start_ns) - self._zero_ns)

    def _view(self, title: str, start_ns: int, end_ns: int) -> View:
        marks = ticks.time_ticks(start_ns - self._zero_ns, end_ns - self._zero_ns)
        return View(title, self.x(start_ns), (end_ns - start_ns) * self._scale, marks)


class Reading(NamedTuple):
    """What a plot says when the cursor is on one of its points."""

    x: float
    text: str


class Mark(NamedTuple):
    """A slow inference on a plot, which links to its place in the list."""

    x: float
    height: float
    anchor: str
    cause: str
    tooltip: str


@dataclass(frozen=True, slots=True)
class TimePlot:
    title: str
    y_ticks: list[Tick]
    mean_path: str
    peak_path: str  # an upright stroke from each mean to its peak
    dots_path: str
    readings: list[Reading]
    height: Callable[[float], float]  # of a value, as a fraction of the plot's
    marks: Sequence[Mark] = ()


class Bar(NamedTuple):
    left: float
    width: float
    height: float
    tooltip: str


@dataclass(frozen=True, slots=True)
class Histogram:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bars: list[Bar]


def histogram(latencies: Distribution) -> Histogram:
    """Plots latencies on a logarithmic axis, so that a slow one does not squeeze the others."""
    values, counts = latencies.histogram()
    low = max(1, latencies.percentile(0)) / LEAST_LATENCY_RANGE
    high = max(1, latencies.percentile(100)) * LEAST_LATENCY_RANGE
    edges = np.geomspace(low, high, _BINS + 1)
    binned, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges, weights=counts)
    levels = ticks.value_steps(0, max(2, int(binned.max())))
    bars = []
    for index, count in enumerate(binned.tolist()):
        if count:
            bounds = f"{format_duration(edges[index])} to {format_duration(edges[index + 1])}"
            tooltip = f"{plural(count, 'inference')}, {bounds}"
            bars.append(Bar(index / _BINS, 1 / _BINS, count / levels[-1], tooltip))
    y_ticks = [Tick(level / levels[-1], f"{level:,.0f}") for level in levels]
    return Histogram(latency_ticks(low, high), y_ticks, bars)


def latency_ticks(low_ns: float, high_ns: float) -> list[Tick]:
    """The ticks of a logarithmic axis."""
    return [
        Tick(math.log(value / low_ns) / math.log(high_ns / low_ns), format_duration(value))
        for value in ticks.logarithmic_steps(low_ns, high_ns)
    ]


def over_time(
    title: str,
    points: Sequence[Point],
    axis: TimeAxis,
    show: Callable[[float], str],
    *,
    binary: bool = False,
    are_durations: bool = False,
) -> TimePlot:
    """Plots means and peaks. `show` turns a value into a label, and `binary` is for bytes."""
    points = [point for point in points if all(map(math.isfinite, point))]
    low = min([0, *(point.mean for point in points)])
    high = max([0, *(point.peak for point in points)])
    levels = ticks.value_steps(low, high if high > low else 1, binary)

    def height(value: float) -> float:
        return (value - levels[0]) / (levels[-1] - levels[0])

    def y(value: float) -> str:
        return f"{_HEIGHT * (1 - height(value)):.1f}"

    def corner(point: Point) -> str:
        return f"{axis.x(point.time_ns)} {y(point.mean)}"

    def reading(point: Point) -> Reading:
        text = show(point.mean)
        if show(point.peak) != text:
            text = f"mean {text}, max {show(point.peak)}"
        return Reading(axis.x(point.time_ns), f"{text} at {axis.label(point.time_ns)}")

    runs = _unbroken_runs(points, are_durations)
    dots = points if len(points) <= 100 else [run[0] for run in runs if len(run) == 1]
    peaks = [point for point in points if y(point.peak) != y(point.mean)]
    return TimePlot(
        title,
        [Tick(height(level), _round_label(level, show)) for level in levels],
        mean_path="".join(f"M{'L'.join(map(corner, run))}" for run in runs),
        peak_path="".join(f"M{corner(point)}V{y(point.peak)}" for point in peaks),
        dots_path="".join(f"M{corner(point)}h0" for point in dots),
        readings=[reading(point) for point in points],
        height=height,
    )


def _round_label(value: float, show: Callable[[float], str]) -> str:
    return show(value).replace(".0%", "%") if value else "0"


def _unbroken_runs(points: Sequence[Point], are_durations: bool) -> list[list[Point]]:
    """Splits points at long gaps, so that no line claims values where there were none."""
    steps = np.diff([point.time_ns for point in points])
    longest_ns = _GAP_STEPS * np.median(steps) if len(steps) else 0
    runs: list[list[Point]] = []
    reach_ns = -math.inf
    for point in points:
        if point.time_ns > reach_ns:
            runs.append([])
        runs[-1].append(point)
        # The time that a slow inference takes is no gap.
        reach_ns = point.time_ns + longest_ns + (point.peak if are_durations else 0)
    return runs
