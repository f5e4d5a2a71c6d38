"""`export`: writes a capture as a trace or a table, and warns of what it lacks."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from profiling_daemon.analysis.model import Finding, Loss, RuntimeEnd, Selected, Selection, Topic
from profiling_daemon.analysis.report import slow_inferences
from profiling_daemon.analysis.selection import describe, read_selected
from profiling_daemon.cli.output import created
from profiling_daemon.cli.tables import reading
from profiling_daemon.cli.text import say

_MAX_WARNINGS = 20


def export(
    path: Path, output: Path, format: str, force: bool, selection: Selection | None = None
) -> None:
    if format == "perfetto":
        from profiling_daemon.exports.trace import write_perfetto as write
    elif format == "csv":
        from profiling_daemon.exports.table import write_csv as write
    else:
        from profiling_daemon.exports.table import write_parquet as write
    causes: dict[str, None] = {}  # a set that keeps its order
    selections: list[Selected] = []
    profile_notes: list[str] = []

    def noting(findings: Iterable[Finding]) -> Iterator[Finding]:
        for finding in findings:
            if isinstance(finding, Loss) and len(causes) <= _MAX_WARNINGS:
                causes[finding.cause] = None
            elif isinstance(finding, Selected):
                selections.append(finding)
            elif isinstance(finding, RuntimeEnd):
                profile_notes.extend(
                    f"{finding.runtime.name}: {note.text}"
                    for note in finding.notes
                    if note.topic is Topic.PROFILE
                )
            yield finding

    is_pipe = path.is_fifo() or path.is_char_device()
    with created(output, force, path) as file:
        slow = None
        if not is_pipe:
            with reading(path) as progress:
                slow = slow_inferences(read_selected(path, selection, progress))
        with reading(path) as progress:
            write(noting(read_selected(path, selection, progress)), file, slow)
    if is_pipe:
        say("slow inferences have no cause here: that takes two readings, and a pipe allows one")
    for selected in selections:
        say(describe(selected))
    for note in profile_notes:
        say(note)
    for cause in list(causes)[:_MAX_WARNINGS]:
        say(f"warning: {cause}")
    if len(causes) > _MAX_WARNINGS:
        say("warning: there are further losses; the export marks each as a gap")
    advice = "; open it at https://ui.perfetto.dev" if format == "perfetto" else ""
    say(f"wrote {output}{advice}")
