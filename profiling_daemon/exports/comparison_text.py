"""The sentences of a comparison, for the terminal, Markdown and the page.

They are plain text, and hold names that other programs chose.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from profiling_daemon.analysis.comparison.figures import FEWEST_FOR_A_TAIL, STATISTICS
from profiling_daemon.analysis.report import Document
from profiling_daemon.exports.comparison_grids import calls, layer_titler, percentage, type_title
from profiling_daemon.quantities import format_duration, listed, plural

_LISTED = 3  # sentences of each kind
_NOTABLE_TAIL = 0.1  # a smaller change of a tail is left to the table, unless it gates
_UNPROVEN_TAIL = 1  # a tail that doubled is mentioned even if that may be chance
_DOUBTS = {
    "noise": "The noise is too large to tell.",
    "few": "Too few inferences or runs are behind that, so it is inconclusive.",
    "waited": "Waiting for a core, or throttling, can explain that.",
}
_USE_COMPARE = (
    "One run cannot show the noise between runs. "
    "`profiling-daemon compare 'OLD COMMAND' 'NEW COMMAND'` takes several, in turns."
)


class _Change(NamedTuple):
    """One statistic of one row."""

    subject: str
    statistic: str
    figures: Document
    is_of_inferences: bool

    def sentence(self) -> str:
        figures = self.figures
        old = format_duration(figures["old_ns"])
        new = format_duration(figures["new_ns"])
        change = "" if figures["change"] is None else f" ({percentage(figures['change'])})"
        sentence = f"{self.subject}: {self.statistic} went from {old} to {new}{change}."
        doubt = figures["doubt"] or ("noise" if figures["status"] == "same" else None)
        return f"{sentence} {_DOUBTS[doubt]}" if doubt else sentence


def headline(result: Document) -> str:
    """The verdict in one short line, which holds no name."""
    statistics = _deciding_statistics(result)
    limit = f"{(result['threshold'] or 0) * 100:g}%"
    return {
        "regression": f"REGRESSION: {statistics} grew by more than {limit}.",
        "inconclusive": f"INCONCLUSIVE: {statistics} may have grown by more than {limit}.",
        "passed": f"PASSED: no regression of more than {limit} in {statistics}.",
        "unjudged": "CANNOT BE JUDGED.",
        "changed": "CHANGED: the sides differ by more than their noise.",
        "same": "NO CHANGE beyond the noise.",
    }[result["verdict"]]


def _deciding_statistics(result: Document) -> str:
    """Names those that grew or may have. For any other verdict, all that were asked for."""
    verdict = result["verdict"]
    if verdict not in ("regression", "inconclusive"):
        return " or ".join(result["on"])
    deciding = {change.statistic for change in _all_changes(result) if change.figures[verdict]}
    return listed([statistic for statistic in result["on"] if statistic in deciding])


def findings(result: Document) -> list[str]:
    """The few sentences behind the verdict, the most important first."""
    changes = _all_changes(result)
    regressions = [change for change in changes if change.figures["regression"]]
    lines = _limited([change.sentence() for change in regressions], "regression")
    if result["why_unjudged"]:
        lines.append(f"Not judged: {result['why_unjudged']}.")
    doubtful = [change for change in changes if change.figures["inconclusive"]]
    lines += _limited([change.sentence() for change in doubtful], "inconclusive change")
    others = [
        change
        for change in changes
        if not (change.figures["regression"] or change.figures["inconclusive"])
    ]
    if result["threshold"] is None:
        moved = [change.sentence() for change in others if _has_moved(change, result["on"])]
        lines += _limited(moved, "change")
    tails = [_tail(change, result) for change in others if _is_moved_tail(change)]
    lines += _limited(tails, "tail")
    lines += _limited(list(_changes_of_calls(result)), "changed count")
    lines += _limited(list(_changes_of_layers(result)), "network")
    if result["judged"]:
        lines += _limited(list(_unjudged(result)), "network")
    return lines + _advice(result, changes)


def basis(result: Document) -> str:
    """What the verdict rests on."""
    old_runs = result["old"]["runs"]
    new_runs = result["new"]["runs"]
    if result["confidence"] is None:
        return f"One run a side. Intervals show only {result['method']}."
    runs = f"{old_runs:,} old runs and {new_runs:,} new"
    if result["paired"]:
        runs = f"{plural(old_runs, 'pair')} of runs"
    return f"{runs}. {result['confidence']:.0%} confidence, by {result['method']}."


def heading(network: Document) -> str:
    return f"{network['process']}, {network['heading']}"


def remarks(network: Document, result: Document) -> list[str]:
    """How many inferences the figures cover."""
    inferences = network["inferences"]
    old_count = inferences["old_count"]
    new_count = inferences["new_count"]
    lines = [f"{plural(old_count, 'old inference')}, and {new_count:,} new."]
    for side, count in (("old", old_count), ("new", new_count)):
        covered = network[f"{side}_inferences_with_layers"]
        if 0 < covered < count:
            lines.append(f"The {side} layers cover {covered:,} of {count:,} inferences.")
    return lines


def _all_changes(result: Document) -> list[_Change]:
    """Those of inferences come first."""
    changes = [change for network in result["networks"] for change in _changes(network)]
    return sorted(changes, key=lambda change: not change.is_of_inferences)


def _changes(network: Document) -> Iterator[_Change]:
    name = network["heading"]
    title = layer_titler(network)
    rows = [(name, network["inferences"])]
    rows += [(f"{name}, layer {title(row)}", row) for row in network["layers"]]
    rows += [(f"{name}, type {type_title(row)}", row) for row in network["types"]]
    for subject, row in rows:
        for statistic in STATISTICS:
            figures = row[statistic]
            if figures and figures["old_ns"] is not None and figures["new_ns"] is not None:
                yield _Change(subject, statistic, figures, row is network["inferences"])


def _limited(sentences: list[str], noun: str) -> list[str]:
    rest = len(sentences) - _LISTED
    return sentences[:_LISTED] + ([f"And {plural(rest, f'more {noun}')}."] if rest > 0 else [])


def _has_moved(change: _Change, on: list[str]) -> bool:
    is_wanted = change.statistic in on and change.statistic != "p99"
    return is_wanted and change.figures["status"] in ("slower", "faster")


def _is_moved_tail(change: _Change) -> bool:
    if not change.is_of_inferences or change.statistic != "p99":
        return False
    growth = change.figures["change"] or 0
    is_proven = change.figures["status"] in ("slower", "faster")
    return abs(growth) >= _NOTABLE_TAIL if is_proven else growth >= _UNPROVEN_TAIL


def _tail(change: _Change, result: Document) -> str:
    sentence = f"The tail moved. {change.sentence()}"
    is_overlooked = result["verdict"] == "passed" and "p99" not in result["on"]
    if is_overlooked and change.figures["status"] == "slower":
        return f"{sentence} `--on p50,p99` gates on it."
    return sentence


def _changes_of_calls(result: Document) -> Iterator[str]:
    for network in result["networks"]:
        title = layer_titler(network)
        for layer in network["layers"]:
            if layer["calls_changed"]:
                subject = f"{network['heading']}, layer {title(layer)}"
                yield f"{subject}: calls in an inference went from {calls(layer)}."


def _changes_of_layers(result: Document) -> Iterator[str]:
    for network in result["networks"]:
        statuses = Counter(layer["status"] for layer in network["layers"])
        is_on_both_sides = network["inferences"]["status"] not in ("added", "removed")
        if is_on_both_sides and (statuses["added"] or statuses["removed"]):
            added = plural(statuses["added"], "layer")
            yield f"{network['heading']}: {added} added, and {statuses['removed']:,} removed."


def _unjudged(result: Document) -> Iterator[str]:
    """The networks that the verdict says nothing of."""
    for network in result["networks"]:
        inferences = network["inferences"]
        if inferences["status"] in ("added", "removed"):
            side = "new" if inferences["status"] == "added" else "old"
            yield f"{heading(network)} is only on the {side} side."
            continue
        for statistic in result["on"]:
            figures = inferences[statistic]
            if figures["doubt"] == "few" and figures["low"] is None and not figures["inconclusive"]:
                needed = f" It takes {FEWEST_FOR_A_TAIL} in a run." if statistic == "p99" else ""
                yield f"{network['heading']}: too few inferences to judge {statistic}.{needed}"


def _advice(result: Document, changes: list[_Change]) -> list[str]:
    is_doubtful = result["verdict"] == "inconclusive"
    if result["confidence"] is not None:
        return ["More runs, or longer ones, would narrow the intervals."] if is_doubtful else []
    has_waited = not result["regression"] and any(
        change.is_of_inferences and change.figures["doubt"] == "waited" for change in changes
    )
    return [_USE_COMPARE] if is_doubtful or has_waited else []
