"""Holds the latencies of a report against absolute limits, such as `p99=50ms`.

A budget is `broken` if the report's figure is over it. It is `met` only if the capture can show
that, and otherwise `unchecked`: the inferences that a capture lacks may be the slow ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from profiling_daemon.analysis.report import Document, may_hang
from profiling_daemon.quantities import format_duration, parse_duration, plural

# What a budget can limit, and how many inferences it takes to show that the limit is kept.
_FEWEST_INFERENCES = {"p50": 5, "mean": 5, "p99": 100, "max": 1}
_MOST_NAMES_LISTED = 5


@dataclass(frozen=True, slots=True)
class Budget:
    statistic: str
    limit_ns: int
    network: str | None = None  # None is each of them

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Reads `p99=50ms` or `detect:p99=50ms`. A network's name may hold either sign."""
        subject, equals, limit = text.rpartition("=")
        network, colon, statistic = subject.rpartition(":")
        statistic = statistic.strip().lower()
        if not equals or not statistic or (colon and not network):
            raise ValueError(f"{text!r} is not a budget, such as p99=50ms or NETWORK:p99=50ms")
        if "=" in statistic and "," in statistic:
            raise ValueError(f"{text!r} is more than one budget. Repeat --budget for each")
        if statistic not in _FEWEST_INFERENCES:
            known = ", ".join(_FEWEST_INFERENCES)
            raise ValueError(f"a budget cannot limit {statistic!r}. Choose from {known}")
        return cls(statistic, round(parse_duration(limit) * 1e9), network or None)

    def covers(self, network: Document) -> bool:
        return self.network in (None, network["title"], network["heading"])

    def __str__(self) -> str:
        return f"{self.statistic} of {format_duration(self.limit_ns)}"


def check(report: Document, budgets: Sequence[Budget]) -> list[Document]:
    """One result for each budget and each network that it covers. Their keys are public."""
    return [result for budget in dict.fromkeys(budgets) for result in _results(report, budget)]


def _results(report: Document, budget: Budget) -> list[Document]:
    results = [
        _of_network(report, runtime, network, budget)
        for runtime in report["runtimes"]
        for network in runtime["networks"]
        if budget.covers(network)
    ]
    if budget.network is None:
        results += _of_runtimes_without_networks(report, budget)
    return results or [_result(budget, "unchecked", _why_nothing_is_covered(report, budget))]


def _of_network(report: Document, runtime: Document, network: Document, budget: Budget) -> Document:
    """Takes the figure that the report gives as the latency, which leaves out a cold first run."""
    inferences = network["inferences"]
    figures = inferences["steady"] if inferences["steady"]["count"] else inferences
    measured_ns = figures[f"{budget.statistic}_ns"]
    doubt = _why_incomplete(report, runtime) or _why_too_few(inferences["count"], budget)

    name = network["title"]
    if len(report["runtimes"]) > 1:
        name += f" in {runtime['name']}"
    if measured_ns is not None and measured_ns > budget.limit_ns:
        status = "broken"
        excess = format_duration(measured_ns - budget.limit_ns)
        finding = f"{name} took {format_duration(measured_ns)}, which is {excess} over"
    elif doubt:
        status = "unchecked"
        finding = f"{name} {doubt}"
    else:
        status = "met"
        finding = f"{name} took {format_duration(measured_ns)}"
    if status == "met" and figures["count"] < inferences["count"]:
        finding += " after its first inference"
    return {
        **_result(budget, status, finding),
        "runtime": runtime["name"],
        "network": network["title"],
        "count": figures["count"],
        "measured_ns": measured_ns,
    }


def _of_runtimes_without_networks(report: Document, budget: Budget) -> Iterator[Document]:
    """A runtime may have no network only because all its inferences were lost."""
    losers = {loss["runtime"] for loss in report["losses"]}
    for runtime in report["runtimes"]:
        if not runtime["networks"] and runtime["name"] in losers:
            finding = f"{runtime['name']} lost data, and has no timed inference"
            yield {**_result(budget, "unchecked", finding), "runtime": runtime["name"]}


def _result(budget: Budget, status: str, finding: str) -> Document:
    return {
        "statistic": budget.statistic,
        "limit_ns": budget.limit_ns,
        "status": status,
        "message": f"{budget}: {finding}.",
        "runtime": None,
        "network": budget.network,
        "count": 0,
        "measured_ns": None,
    }


def _why_incomplete(report: Document, runtime: Document) -> str | None:
    if any(loss["runtime"] in (None, runtime["name"]) for loss in report["losses"]):
        return "may have had slower inferences in the data that was lost"
    if runtime["unfinished"]["inferences"] and may_hang(runtime):
        return "may be stuck in an inference that never finished"
    return None


def _why_too_few(count: int, budget: Budget) -> str | None:
    fewest = _FEWEST_INFERENCES[budget.statistic]
    if count >= fewest:
        return None
    return f"has {plural(count, 'inference')}, and {budget.statistic} needs {fewest}"


def _why_nothing_is_covered(report: Document, budget: Budget) -> str:
    networks = [network for runtime in report["runtimes"] for network in runtime["networks"]]
    titles = list(dict.fromkeys(network["title"] for network in networks))
    if not titles:
        return "no inference was timed"
    listed = ", ".join(titles[:_MOST_NAMES_LISTED])
    if len(titles) > _MOST_NAMES_LISTED:
        listed += f" and {len(titles) - _MOST_NAMES_LISTED:,} more"
    return f"no network is called {budget.network!r}. The capture has {listed}"
