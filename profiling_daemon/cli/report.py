"""`report`: prints what a capture holds, as tables, as JSON or as a page."""

import json
from pathlib import Path

from rich.console import Console
from rich.text import Text

from profiling_daemon.analysis.report import Document, document, summarize
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.cli.output import created
from profiling_daemon.cli.tables import cell, console, reading, table
from profiling_daemon.cli.text import say
from profiling_daemon.exports import report_text
from profiling_daemon.exports.grid import Grid, Share

_WIDE_TERMINAL = 100  # columns
_LONG_BAR = 16
_SHORT_BAR = 5
_EIGHTHS = ("", "▏", "▎", "▍", "▌", "▋", "▊", "▉")


def read(path: Path) -> Summary:
    """Adds a capture up, with a progress bar if it is large."""
    with reading(path) as progress:
        return summarize(path, progress)


def report(path: Path, as_json: bool, html: Path | None, force: bool) -> None:
    if html:
        from profiling_daemon.exports.page import render

        with created(html, force, path) as file:
            summary = read(path)
            file.write(render(summary, path.name).encode(errors="backslashreplace"))
        say(f"wrote {html}")
    else:
        summary = read(path)
    result = document(summary)
    if as_json:
        print(json.dumps(result, indent=2))
    if as_json or html:
        warn_of_losses(result)
    else:
        show(result)


def warn_of_losses(result: Document, prefix: str = "") -> None:
    for loss in result["losses"]:
        say(f"warning: {prefix}{loss['message']}")


def show(result: Document, counters: bool = True) -> None:
    out = console()
    for runtime in result["runtimes"]:
        heading = f"{runtime['process']} ({report_text.runtime_details(runtime, result)})"
        out.print(cell(heading, "bold underline"))
        line = report_text.runtime_line(runtime)
        if line:
            out.print(line)
        out.line()
        for network in runtime["networks"]:
            title, *rest = report_text.network_lines(network)
            out.print(cell(title, "bold"), *rest, sep="\n", end="\n\n")
            _print(out, report_text.layers(network))
            _print(out, report_text.measurements(network))
        _print(out, report_text.entities(runtime))
    if counters:
        _print(out, report_text.counters(result))
    for note in result["notes"]:
        out.print(cell(note))
    for loss in result["losses"]:
        out.print(cell(f"LOST DATA: {loss['message']}", "bold red"))


def _print(out: Console, grid: Grid) -> None:
    if not grid.rows:
        return
    width = _bar_width(out)
    rows = (
        [share_bar(item, width) if isinstance(item, Share) else item for item in grid.cells(row)]
        for row in grid.rows
    )
    out.print(table(grid.columns, rows))
    out.line()


def _bar_width(out: Console) -> int:
    if out.options.ascii_only:
        return 0
    return _LONG_BAR if out.width >= _WIDE_TERMINAL else _SHORT_BAR


def share_bar(share: Share, width: int) -> Text:
    """A bar that fills `width` columns at 100%, followed by the percentage."""
    full_blocks, eighths = divmod(round(share.fraction * width * 8), 8)
    bar = "█" * full_blocks + _EIGHTHS[eighths]
    return Text.assemble((bar.ljust(width), "blue"), f"{share!s:>6}")
