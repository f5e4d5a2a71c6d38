"""`diff`: prints what changed between two captures, and fails on a regression."""

from collections import Counter
from pathlib import Path

from rich.text import Text

from profiling_daemon.analysis.compare import FEWEST_EXECUTIONS, compare
from profiling_daemon.analysis.model import Selection, Topic, is_launch_time
from profiling_daemon.analysis.report import Document, document, why_empty
from profiling_daemon.analysis.selection import describe
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.cli.report import read, warn_of_losses
from profiling_daemon.cli.tables import cell, console, table
from profiling_daemon.cli.text import print_json, say
from profiling_daemon.errors import ProfilingError
from profiling_daemon.exports.grid import figure_columns, text_columns
from profiling_daemon.quantities import format_duration

REGRESSION = 3  # the exit status
_INCONCLUSIVE = (
    "warning: a median grew past the threshold, but the runs are too short or too noisy to show "
    "that this is real. Record longer ones, on a quiet machine"
)
_COLUMNS = [
    *text_columns("Layer"),
    *figure_columns("Old p50", "New p50", "Change", "Noise"),
    *text_columns("Verdict"),
]
_VERDICTS = {
    "same": "within noise",
    "unjudged": "too few to judge",
    "unnamed": "not among the other's named layers",
    "unrecorded": "the other has no layers",
    "unmeasured": "not measured in the other",
}


def diff(
    old: Path, new: Path, threshold: float | None, as_json: bool, selection: Selection | None = None
) -> int:
    result = compare(_read_inferences(old, selection), _read_inferences(new, selection), threshold)
    if as_json:
        print_json(result)
    else:
        _show(result)
    if threshold is not None and not result["judged"]:  # a gate that cannot fail must not pass
        raise ProfilingError(
            "nothing could be judged: "
            f"that takes {FEWEST_EXECUTIONS} inferences of a network in both"
        )
    if result["inconclusive"] and not result["regression"]:
        say(_INCONCLUSIVE)
    return REGRESSION if result["regression"] else 0


def _read_inferences(path: Path, selection: Selection | None) -> Summary:
    summary = read(path, selection=selection, explain=False)
    if summary.selected:
        say(f"{path}: {describe(summary.selected)}")
    if summary.losses:
        warn_of_losses(document(summary), f"{path}: ")
    for runtime in summary.runtimes.values():
        for note in runtime.end.notes:
            if note.topic is Topic.PROFILE:
                say(f"{path}: {runtime.info.name}: {note.text}")
    if not any(runtime.networks for runtime in summary.runtimes.values()):
        raise ProfilingError(f"{path} has no inferences to compare. {why_empty(summary)}")
    return summary


def _show(result: Document) -> None:
    out = console()
    for network in result["networks"]:
        out.print(cell(f"{network['process']}, {network['title']}", "bold"))
        for side in ("old", "new"):
            covered = network[f"{side}_inferences_with_layers"]
            count = network["inferences"][f"{side}_count"]
            if 0 < covered < count:
                out.print(f"The {side} layers cover {covered:,} of {count:,} inferences.")
        namesakes = Counter(layer["name"] for layer in network["layers"])
        rows = [_cells("(whole inference)", network["inferences"])]
        for layer in network["layers"]:
            rows.append(_cells(_title(layer, namesakes[layer["name"]] > 1), layer))
        out.print(table(_COLUMNS, ([row[column.title] for column in _COLUMNS] for row in rows)))
        out.line()


def _title(layer: Document, has_namesakes: bool) -> str:
    """A layer's name, with a backend that has changed, tells it apart or qualifies its time."""
    name: str = layer["name"]
    backend = layer["backend"]
    old_backend = layer["old_backend"]
    if backend and old_backend and backend != old_backend:
        return f"{name} ({old_backend} to {backend})"
    matters = has_namesakes or is_launch_time(backend)
    return f"{name} ({backend})" if backend and matters else name


def _cells(title: str, change: Document) -> dict[str, str | Text]:
    return {
        "Layer": title,
        "Old p50": _duration(change["old_p50_ns"]),
        "New p50": _duration(change["new_p50_ns"]),
        "Change": "" if change["change"] is None else f"{change['change']:+.1%}",
        "Noise": _duration(change["noise_ns"], prefix="±"),
        "Verdict": _verdict(change),
    }


def _duration(nanoseconds: int | None, prefix: str = "") -> str:
    return "" if nanoseconds is None else prefix + format_duration(nanoseconds)


def _verdict(change: Document) -> Text:
    verdict = _VERDICTS.get(change["status"], change["status"])
    if change["regression"]:
        return cell("REGRESSION", "bold red")
    if change["inconclusive"]:
        return cell(f"INCONCLUSIVE: {verdict}", "yellow")
    return cell(verdict)
