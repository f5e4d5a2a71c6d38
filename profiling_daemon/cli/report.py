"""`report`: prints what a capture holds, as tables, as JSON or as a page."""

from pathlib import Path

from profiling_daemon.analysis.model import Selection
from profiling_daemon.analysis.report import Document, document, summarize
from profiling_daemon.analysis.summary import Summary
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
) -> None:
    view = view or View()
    if html:
        from profiling_daemon.exports.page import render

        with created(html, force, path) as file:
            summary = read(path, view.group_by, selection)
            result = document(summary)
            file.write(render(summary, path.name, result).encode(errors="backslashreplace"))
        say(f"wrote {html}")
    else:
        result = document(read(path, view.group_by, selection))
    if as_json:
        print_json(result)
    if as_json or html:
        warn_of_losses(result)
    else:
        show(result, view)


def warn_of_losses(result: Document, prefix: str = "") -> None:
    for loss in result["losses"]:
        say(f"warning: {prefix}{loss['message']}")
