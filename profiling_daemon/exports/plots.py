"""The geometry of the page's plots."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from profiling_daemon.analysis.statistics import Distribution, Series
from profiling_daemon.quantities import format_duration, plural

WIDTH, HEIGHT = 400, 130  # of the area inside the axes
_BINS = 40


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, str] = field(default_factory=dict)  # SVG paths, by class
    bars: list[tuple[float, float, float, str]] = field(
        default_factory=list
    )  # x, width, height, tooltip


def histogram(latencies: Distribution) -> Plot:
    """On a logarithmic axis, so that one slow inference does not squeeze the others into one bar."""
    values, counts = latencies.histogram()
    low = max(1, latencies.percentile(0))
    edges = np.geomspace(low, max(latencies.percentile(100), low * 1.01), _BINS + 1)
    heights = np.histogram(np.clip(values, edges[0], edges[-1]), edges, weights=counts)[0].tolist()
    top, width = max(heights), WIDTH / _BINS
    bars = []
    for index, count in enumerate(heights):
        if count:
            tip = f"{plural(count, 'inference')}, {format_duration(edges[index])} to {format_duration(edges[index + 1])}"
            bars.append((index * width, width - 1, max(1.5, HEIGHT * count / top), tip))
    x_ticks = [
        (index * width, format_duration(edges[index])) for index in range(0, _BINS + 1, _BINS // 4)
    ]
    return Plot(
        "Inferences by latency (logarithmic)", x_ticks, [(HEIGHT, "0"), (0, f"{top:,}")], bars=bars
    )


def over_time(
    title: str, series: Series, span: tuple[int, int], show: Callable[[float], str]
) -> Plot:
    """Every plot of a page has the same time axis."""
    points = [point for point in series.points() if all(map(math.isfinite, point))]
    start, length = span[0], max(1, span[1] - span[0])
    low = min([0, *(mean for _, mean, _ in points)])
    high = max([0, *(peak for *_, peak in points)]) or 1

    def path(column: int) -> str:
        xs = [WIDTH * min(max((point[0] - start) / length, 0), 1) for point in points]
        ys = [HEIGHT * (high - point[column]) / (high - low) for point in points]
        return (
            "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in zip(xs, ys, strict=True)) + "h0"
            if points
            else ""
        )

    x_ticks = [
        (WIDTH * quarter / 4, format_duration(length * quarter / 4) if quarter else "0")
        for quarter in range(5)
    ]
    y_ticks = [(HEIGHT * (1 - part), show(low + (high - low) * part)) for part in (0, 0.5, 1)]
    return Plot(title, x_ticks, y_ticks, {"peak": path(2), "mean": path(1)})
