"""The geometry of the page's plots, in SVG's coordinates: y grows downwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.statistics import Distribution, Series
from profiling_daemon.quantities import format_duration, plural

# The area inside the axes.
WIDTH = 400
HEIGHT = 130

_BINS = 40
_LOWEST_BAR = 1.5  # so that a single inference still shows


class TimeAxis(NamedTuple):
    """What every plot over time on one page spans."""

    start_ns: int
    end_ns: int


class Tick(NamedTuple):
    position: float
    label: str


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    tooltip: str


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, str] = field(default_factory=dict)  # SVG paths, by CSS class
    bars: list[Bar] = field(default_factory=list)


def histogram(latencies: Distribution) -> Plot:
    """Plots latencies on a logarithmic axis, so that a slow one does not squeeze the others."""
    values, counts = latencies.histogram()
    low = max(1, latencies.percentile(0))
    high = max(latencies.percentile(100), low * 1.01)
    edges = np.geomspace(low, high, _BINS + 1)
    binned, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges, weights=counts)
    fullest = int(binned.max())
    bin_width = WIDTH / _BINS
    bars = []
    for index, count in enumerate(binned.tolist()):
        if count:
            bounds = f"{format_duration(edges[index])} to {format_duration(edges[index + 1])}"
            height = max(_LOWEST_BAR, HEIGHT * count / fullest)
            tooltip = f"{plural(count, 'inference')}, {bounds}"
            bars.append(Bar(index * bin_width, bin_width - 1, height, tooltip))
    x_ticks = [
        Tick(index * bin_width, format_duration(edges[index]))
        for index in range(0, _BINS + 1, _BINS // 4)
    ]
    y_ticks = [Tick(HEIGHT, "0"), Tick(0, f"{fullest:,}")]
    return Plot("Inferences by latency (logarithmic)", x_ticks, y_ticks, bars=bars)


def over_time(title: str, series: Series, axis: TimeAxis, show: Callable[[float], str]) -> Plot:
    """Plots a series' means and peaks. `show` turns a value into a label."""
    points = [point for point in series.points() if all(map(math.isfinite, point))]
    length_ns = max(1, axis.end_ns - axis.start_ns)
    means = [point.mean for point in points]
    peaks = [point.peak for point in points]
    low = min([0, *means])
    high = max([0, *peaks]) or 1

    def path(values: list[float]) -> str:
        corners = []
        for point, value in zip(points, values, strict=True):
            x = WIDTH * min(max((point.time_ns - axis.start_ns) / length_ns, 0), 1)
            y = HEIGHT * (high - value) / (high - low)
            corners.append(f"{x:.1f} {y:.1f}")
        # The last step, of no length, makes a lone point show as a dot.
        return f"M{'L'.join(corners)}h0" if corners else ""

    x_ticks = [
        Tick(WIDTH * part, format_duration(length_ns * part) if part else "0")
        for part in (0.0, 0.25, 0.5, 0.75, 1.0)
    ]
    y_ticks = [Tick(HEIGHT * (1 - part), show(low + (high - low) * part)) for part in (0, 0.5, 1)]
    return Plot(title, x_ticks, y_ticks, lines={"peak": path(peaks), "mean": path(means)})
