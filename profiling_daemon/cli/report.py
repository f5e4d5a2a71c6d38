"""`report`: prints what a capture holds, as tables, as JSON or as a page."""

from collections.abc import Sequence
from pathlib import Path

from profiling_daemon.analysis.budgets import Budget, check
from profiling_daemon.analysis.model import Selection
from profiling_daemon.analysis.report import Document, document, summarize
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.cli.budgets import budget_status, show_budgets, warn_of_budgets
from profiling_daemon.cli.output import created
from profiling_daemon.cli.report_view import View, show
from profiling_daemon.cli.tables import reading
from profiling_daemon.cli.text import print_json, say


def read(
    path: Path,
    group_by: str | None = None,
    selection: Selection | None = None,
    explain: bool = True,
) -> Summary:
    """Adds a capture up, with a progress bar if it is large."""
    with reading(path) as progress:
        return summarize(path, progress, group_by=group_by, selection=selection, explain=explain)


def report(
    path: Path,
    as_json: bool,
    html: Path | None,
    force: bool,
    view: View | None = None,
    selection: Selection | None = None,
    budgets: Sequence[Budget] = (),
) -> int:
    """Returns the exit status."""
    view = view or View()
    if html:
        from profiling_daemon.exports.page import render

        with created(html, force, path) as file:
            summary = read(path, view.group_by, selection)
            result = _document(summary, budgets)
            file.write(render(summary, path.name, result).encode(errors="backslashreplace"))
        say(f"wrote {html}")
    else:
        result = _document(read(path, view.group_by, selection), budgets)
    if as_json:
        print_json(result)
    checked = result.get("budgets", [])
    if as_json or html:
        warn_of_losses(result)
        warn_of_budgets(checked)
    else:
        show(result, view)
        show_budgets(checked, view.lines())
    return budget_status(checked)


def _document(summary: Summary, budgets: Sequence[Budget]) -> Document:
    result = document(summary)
    if budgets:
        result["budgets"] = check(result, budgets)
    return result


def warn_of_losses(result: Document, prefix: str = "") -> None:
    for loss in result["losses"]:
        say(f"warning: {prefix}{loss['message']}")
