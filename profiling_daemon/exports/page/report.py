"""The report as a page: the terminal's summary, the model to explore, and plots over time."""

import datetime
from dataclasses import dataclass

from profiling_daemon.analysis.model import is_launch_time
from profiling_daemon.analysis.report import Document, document
from profiling_daemon.analysis.summary import NetworkSummary, Summary
from profiling_daemon.exports import cause_text, counter_text, layer_grids, report_text
from profiling_daemon.exports.page import plots, shell
from profiling_daemon.exports.page.layer_tree import LayerTree, layer_tree
from profiling_daemon.exports.page.over_time import over_time
from profiling_daemon.exports.page.slow import SlowList, slow_list
from profiling_daemon.quantities import format_duration

_STYLES = ("plots.css", "layers.css", "slow.css", "report.css")
_SCRIPTS = ("layers.js", "icicle.js", "layer_table.js", "slow.js", "time_plots.js", "report.js")
_LATENCIES = ("p50", "mean", "p99", "max")


@dataclass(frozen=True, slots=True)
class _Network:
    """One network's section."""

    anchor: str
    name: str  # tells it from the page's other networks
    runtime: Document
    figures: Document
    summary: NetworkSummary
    slow: SlowList

    @property
    def tiles(self) -> list[tuple[str, str]]:
        """Latency at a glance. The first inference stands apart, as in the terminal."""
        inferences = self.figures["inferences"]
        if inferences["count"] == 1:
            times = {"Latency": inferences["first_ns"]}
        elif inferences["first_is_cold"]:
            times = {f"Steady {name}": inferences["steady"][f"{name}_ns"] for name in _LATENCIES}
            times["First inference"] = inferences["first_ns"]
        else:
            times = {f"Latency {name}": inferences[f"{name}_ns"] for name in _LATENCIES}
        return [(name, format_duration(time)) for name, time in times.items() if time is not None]

    @property
    def has_launch_times(self) -> bool:
        return any(is_launch_time(layer["backend"]) for layer in self.figures["layers"])

    @property
    def tree(self) -> LayerTree:
        return layer_tree(self.figures, self.summary)

    @property
    def histogram(self) -> plots.Histogram | None:
        inferences = self.summary.inferences
        if inferences is None or inferences.durations.count < 2:
            return None
        return plots.histogram(inferences.durations)


def render(summary: Summary, title: str, report: Document | None = None) -> str:
    """The page. `report` saves making the summary's document again."""
    report = report or document(summary)
    networks = _networks(report, summary)
    return shell.fill(
        "report.html",
        _STYLES,
        _SCRIPTS,
        title=title,
        report=report,
        facts=_facts(report, all(network.summary.network.has_starts for network in networks)),
        networks=networks,
        over_time=over_time(summary, [(each.name, each.summary, each.slow) for each in networks]),
        cause_text=cause_text,
        report_text=report_text,
        layer_grids=layer_grids,
        counter_text=counter_text,
    )


def _networks(report: Document, summary: Summary) -> list[_Network]:
    networks: list[_Network] = []
    count = sum(len(runtime["networks"]) for runtime in report["runtimes"])
    for runtime, summed in zip(report["runtimes"], summary.runtimes.values(), strict=True):
        for figures, network in zip(runtime["networks"], summed.networks.values(), strict=True):
            name = figures["heading"]
            if len(report["runtimes"]) > 1:
                name += f" in {runtime['name']}"
            anchor = f"network-{len(networks) + 1}"
            slow = slow_list(figures, len(network.tail.slow), anchor, count)
            networks.append(_Network(anchor, name, runtime, figures, network, slow))
    return networks


def _facts(report: Document, has_length: bool) -> list[tuple[str, str]]:
    """When and where the capture was made, as far as its file tells."""
    origin = report["origin"]
    facts = {
        "Recorded": report["started"] and _date(report["started"]),
        "Length": has_length and report["duration_ns"] and format_duration(report["duration_ns"]),
        "Host": origin["host"],
        "CPU": origin["cpu"],
        "Cores": origin["cores"] and str(origin["cores"]),
        "Kernel": origin["kernel"],
        "Data": report["complete"] and "No loss was found",
    }
    return [(name, text) for name, text in facts.items() if text]


def _date(moment: str) -> str:
    return f"{datetime.datetime.fromisoformat(moment):%Y-%m-%d %H:%M:%S} UTC"
