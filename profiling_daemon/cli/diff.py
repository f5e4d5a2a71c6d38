"""`diff`: prints what changed between two captures or folders, and fails on a regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from profiling_daemon.analysis.comparison import Criteria, Run, compare, read_run
from profiling_daemon.analysis.model import Selection
from profiling_daemon.analysis.report import Document
from profiling_daemon.analysis.runs.folders import find_runs, selection_for_runs
from profiling_daemon.cli import diff_view
from profiling_daemon.cli.output import check_not_input, created
from profiling_daemon.cli.tables import reading
from profiling_daemon.cli.text import print_json, say
from profiling_daemon.client.capture import check_free
from profiling_daemon.errors import ProfilingError
from profiling_daemon.exports import comparison_markdown, comparison_text

REGRESSION = 3  # the exit status


@dataclass(frozen=True, slots=True)
class Output:
    """The forms in which the user wants a comparison."""

    as_json: bool = False
    markdown: bool = False
    html: Path | None = None
    force: bool = False
    top: int | None = None

    def check(self, inputs: Sequence[Path] = ()) -> None:
        """Refuses a page that could not be written, before the work for it is done."""
        if self.html is None:
            return
        check_not_input(self.html, inputs)
        check_free(self.html, self.force)
        if self.html.is_dir():
            raise ProfilingError(f"cannot write {self.html}: it is a folder")
        if not self.html.parent.is_dir():
            raise ProfilingError(f"cannot write {self.html}: there is no folder {self.html.parent}")


def diff(
    old: Path,
    new: Path,
    criteria: Criteria,
    output: Output,
    selection: Selection | None = None,
    skip: int | None = None,
) -> int:
    """`skip` is None if the user said nothing of warm-up, which `selection` cannot tell."""
    sides = find_runs(old, new)
    output.check([*sides.old, *sides.new])
    if len(sides.old) > 1:
        selection = selection_for_runs(skip, selection or Selection())
    old_runs = read_side(sides.old, selection)
    new_runs = read_side(sides.new, selection)
    result = compare(old_runs, new_runs, criteria, sides.paired, names=(str(old), str(new)))
    return present(result, output)


def read_side(paths: Sequence[Path], selection: Selection | None) -> list[Run]:
    """Reads one capture at a time, and keeps only its digest."""
    runs = []
    for path in paths:
        with reading(path) as progress:
            run = read_run(path, selection, progress)
        if not run.networks:
            for loss in run.losses:
                say(f"warning: {path}: {loss}")
            for note in run.notes:
                say(f"{path}: {note}")
            raise ProfilingError(f"{path} has no inferences to compare. {run.why_empty}")
        runs.append(run)
    return runs


def present(result: Document, output: Output) -> int:
    """Shows a comparison, and returns the exit status. A gate that cannot judge is an error."""
    for note in result["notes"]:
        say(note)
    for warning in result["warnings"]:
        say(f"warning: {warning}")
    if output.html:
        _write_page(result, output.html, output)
    if output.as_json:
        print_json(result)
    elif output.markdown:
        print(comparison_markdown.render(result, output.top), end="")
    else:
        diff_view.show(result, output.top)
    if result["regression"]:
        return REGRESSION
    if result["threshold"] is not None and not result["judged"]:
        raise ProfilingError(result["why_unjudged"])
    if result["inconclusive"]:
        say(f"warning: {comparison_text.headline(result)} That does not fail the gate.")
    return 0


def _write_page(result: Document, path: Path, output: Output) -> None:
    from profiling_daemon.exports.page.comparison import render

    with created(path, output.force) as file:
        file.write(render(result, output.top).encode(errors="backslashreplace"))
    say(f"wrote {path}")
