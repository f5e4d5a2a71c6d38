"""`report`."""

import json
from pathlib import Path

from rich.console import Console
from rich.text import Text

from profiling_daemon.analysis.report import Document, document, summarize
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.cli.output import created
from profiling_daemon.cli.tables import cell, console, reading, table
from profiling_daemon.cli.text import say
from profiling_daemon.exports import tabulate

_WIDE = 100  # columns, from which bars are drawn longer


def read(path: Path) -> Summary:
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
        out.print(
            cell(
                f"{runtime['process']} ({tabulate.runtime_details(runtime, result)})",
                "bold underline",
            )
        )
        if line := tabulate.runtime_line(runtime):
            out.print(line)
        out.line()
        for network in runtime["networks"]:
            title, *rest = tabulate.network_lines(network)
            out.print(cell(title, "bold"), *rest, sep="\n", end="\n\n")
            _print(out, tabulate.layers(network))
            _print(out, tabulate.measurements(network))
        _print(out, tabulate.entities(runtime))
    if counters:
        _print(out, tabulate.counters(result))
    for note in result["notes"]:
        out.print(cell(note))
    for loss in result["losses"]:
        out.print(cell(f"LOST DATA: {loss['message']}", "bold red"))


def _print(out: Console, grid: tabulate.Grid) -> None:
    if grid.rows:
        width = 0 if out.options.ascii_only else 16 if out.width >= _WIDE else 5
        rows = (
            [share_bar(c, width) if isinstance(c, tabulate.Share) else c for c in row]
            for row in grid.rows
        )
        out.print(table(grid.headers, rows))
        out.line()


def share_bar(share: tabulate.Share, width: int) -> Text:
    whole, eighths = divmod(round(share.fraction * width * 8), 8)
    return Text.assemble(
        (("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width), "blue"), f"{share!s:>6}"
    )
