"""`diff`."""

import json
from collections import Counter
from pathlib import Path

from profiling_daemon.analysis.compare import FEWEST_EXECUTIONS, compare
from profiling_daemon.analysis.report import Document, document, why_empty
from profiling_daemon.cli.report import read, warn_of_losses
from profiling_daemon.cli.tables import cell, console, table
from profiling_daemon.cli.text import say
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration

REGRESSION = 3
_INCONCLUSIVE = (
    "warning: a median grew past the threshold, but the runs are too short or too noisy to show that this is real. "
    "Record longer ones, on a quiet machine"
)
_VERDICTS = {
    "same": "within noise",
    "unjudged": "too few to judge",
    "unnamed": "not among the other's named layers",
}


def diff(old: Path, new: Path, threshold: float | None, as_json: bool) -> int:
    summaries = [read(old), read(new)]
    for path, summary in zip((old, new), summaries, strict=True):
        warn_of_losses(document(summary), f"{path}: ")
        if not any(runtime.networks for runtime in summary.runtimes.values()):
            raise ProfilingError(f"{path} has no inferences to compare. {why_empty(summary)}")
    result = compare(summaries[0], summaries[1], threshold)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        _show(result)
    if threshold is not None and not result["judged"]:  # a gate that cannot fail must not pass
        raise ProfilingError(
            f"nothing could be judged: that takes {FEWEST_EXECUTIONS} inferences of a network in both"
        )
    if result["inconclusive"] and not result["regression"]:
        say(_INCONCLUSIVE)
    return REGRESSION if result["regression"] else 0


def _show(result: Document) -> None:
    out = console()
    for network in result["networks"]:
        out.print(cell(f"{network['process']}, {network['title']}", "bold"))
        namesakes = Counter(layer["name"] for layer in network["layers"])
        rows = [{**network["inferences"], "name": "(whole inference)"}]
        rows += [
            {**layer, "name": _title(layer, namesakes[layer["name"]] > 1)}
            for layer in network["layers"]
        ]
        out.print(
            table(
                ["Layer", ">Old p50", ">New p50", ">Change", ">Noise", "Verdict"], map(_row, rows)
            )
        )
        out.line()


def _title(layer: Document, has_namesakes: bool) -> str:
    """Its name, with its backend where that has changed or tells it from another layer."""
    name, backend, old_backend = (layer[key] for key in ("name", "backend", "old_backend"))
    if backend and old_backend and backend != old_backend:
        return f"{name} ({old_backend} to {backend})"
    return f"{name} ({backend})" if backend and has_namesakes else str(name)


def _row(row: Document) -> list[object]:
    old, new = (
        "" if row[key] is None else format_duration(row[key])
        for key in ("old_p50_ns", "new_p50_ns")
    )
    change = "" if row["change"] is None else f"{row['change']:+.1%}"
    noise = "" if row["noise_ns"] is None else f"±{format_duration(row['noise_ns'])}"
    verdict: object = _VERDICTS.get(row["status"], row["status"])
    if row["regression"] or row["inconclusive"]:
        verdict = (
            cell("REGRESSION", "bold red")
            if row["regression"]
            else cell(f"INCONCLUSIVE: {verdict}", "yellow")
        )
    return [row["name"], old, new, change, noise, verdict]
