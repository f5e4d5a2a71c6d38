"""The geometry of a comparison's plots. Positions are fractions of a plot, as in plots.py."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from profiling_daemon.analysis.report import Document
from profiling_daemon.exports.page import plots, ticks
from profiling_daemon.exports.page.ticks import Tick
from profiling_daemon.quantities import format_duration, plural

_SIDES = ("old", "new")
_MOST_RUN_TICKS = 8


class Dot(NamedTuple):
    side: str
    left: float
    height: float
    tooltip: str


@dataclass(frozen=True, slots=True)
class RunPlot:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    dots: list[Dot]


def histograms(network: Document) -> dict[str, plots.Histogram]:
    """Each side's latencies, on the same axes. Heights are shares, since counts may differ."""
    distribution = network["distribution"]
    if distribution is None:
        return {}
    counts_of = {side: distribution[side] for side in _SIDES if any(distribution[side])}
    edges = distribution["edges_ns"]
    low = edges[0] / plots.LEAST_LATENCY_RANGE
    high = edges[-1] * plots.LEAST_LATENCY_RANGE
    positions = [math.log(edge / low) / math.log(high / low) for edge in edges]
    highest = max(max(counts) / sum(counts) for counts in counts_of.values())
    levels = ticks.value_steps(0, highest)

    def bars(counts: list[int]) -> list[plots.Bar]:
        found = []
        for index, count in enumerate(counts):
            if count:
                share = count / sum(counts)
                bounds = f"{format_duration(edges[index])} to {format_duration(edges[index + 1])}"
                tooltip = f"{plural(count, 'inference')} ({share:.1%}), {bounds}"
                width = positions[index + 1] - positions[index]
                found.append(plots.Bar(positions[index], width, share / levels[-1], tooltip))
        return found

    x_ticks = plots.latency_ticks(low, high)
    y_ticks = [Tick(level / levels[-1], f"{level:.0%}") for level in levels]
    return {side: plots.Histogram(x_ticks, y_ticks, bars(each)) for side, each in counts_of.items()}


def runs(network: Document, statistic: str) -> RunPlot | None:
    """Each run's figure, in order. It shows the noise between runs, which the verdict rests on."""
    change = network["inferences"][statistic]
    figures = [
        (side, number, figure_ns)
        for side in _SIDES
        for number, figure_ns in enumerate(change[f"{side}_runs_ns"] or (), 1)
        if figure_ns is not None
    ]
    count = max((number for _, number, _ in figures), default=0)
    if count < 2:
        return None
    levels = ticks.value_steps(0, max(3, *(figure_ns for _, _, figure_ns in figures)))

    def left(number: int) -> float:
        return (number - 0.5) / count

    dots = []
    for side, number, figure_ns in figures:
        tooltip = f"{side.capitalize()} run {number}: {format_duration(figure_ns)}"
        dots.append(Dot(side, left(number), figure_ns / levels[-1], tooltip))
    step = int(ticks.round_step(max(1, count / _MOST_RUN_TICKS)))
    x_ticks = [Tick(left(number), str(number)) for number in range(step, count + 1, step)]
    y_ticks = [
        Tick(level / levels[-1], format_duration(level) if level else "0") for level in levels
    ]
    return RunPlot(x_ticks, y_ticks, dots)
