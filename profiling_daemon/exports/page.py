"""The report as one HTML page, with no script and nothing fetched."""

import functools
import math

import jinja2

from profiling_daemon.analysis.counter_summary import CounterSummary
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import NetworkSummary, Summary
from profiling_daemon.exports import plots, report_text
from profiling_daemon.quantities import format_duration, format_rate, format_value


def render(summary: Summary, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("profiling_daemon.exports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    axis = plots.TimeAxis(summary.start_ns or 0, summary.end_ns or 0)
    counters = [counter for counter in summary.counters.values() if not math.isnan(counter.mean)]
    counter_plots = [_counter_plot(counter, axis) for counter in counters]
    return environment.get_template("page.html").render(
        title=title,
        report=document(summary),
        network_plots=[
            [_network_plots(network, axis) for network in runtime.networks.values()]
            for runtime in summary.runtimes.values()
        ],
        counter_plots=[plot for plot in counter_plots if plot],
        unplotted=len([counter for counter in counters if counter.series is None]),
        report_text=report_text,
        plots=plots,
        format_duration=format_duration,
    )


def _network_plots(network: NetworkSummary, axis: plots.TimeAxis) -> list[plots.Plot]:
    if not network.inferences:
        return []
    title = "Latency over time (mean, and the slowest in grey)"
    return [
        plots.histogram(network.inferences.durations),
        plots.over_time(title, network.over_time, axis, format_duration),
    ]


def _counter_plot(summary: CounterSummary, axis: plots.TimeAxis) -> plots.Plot | None:
    counter = summary.counter
    stayed_at_zero = summary.least == summary.greatest == 0
    if summary.series is None or summary.series.is_empty or stayed_at_zero:
        return None
    show = functools.partial(format_value if counter.absolute else format_rate, units=counter.units)
    return plots.over_time(f"{counter.category} / {counter.title}", summary.series, axis, show)
