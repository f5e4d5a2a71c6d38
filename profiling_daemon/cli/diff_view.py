"""Prints a comparison for a terminal. The verdict comes last, where the eye and a log end."""

import textwrap

from rich.console import Console

from profiling_daemon.analysis.report import Document
from profiling_daemon.cli.grids import print_grid
from profiling_daemon.cli.tables import cell, console
from profiling_daemon.cli.text import printable
from profiling_daemon.exports import comparison_grids, comparison_text
from profiling_daemon.quantities import plural

_STYLES = {
    "regression": "bold red",
    "unjudged": "bold red",
    "inconclusive": "bold yellow",
    "passed": "bold green",
}


def show(result: Document, top: int | None) -> None:
    out = console()
    shown, rest = comparison_grids.shown_networks(result, top)
    for network in shown:
        out.print(cell(comparison_text.heading(network), "bold underline"))
        out.print(*comparison_text.remarks(network, result), sep="\n")
        out.line()
        print_grid(out, comparison_grids.inference_grid(network, result))
        print_grid(out, comparison_grids.type_grid(network, result, top))
        print_grid(out, comparison_grids.layer_grid(network, result, top))
    if rest:
        out.print(cell(f"And {plural(len(rest), 'more network')}. `--top 0` shows all."))
    out.print(cell(comparison_text.basis(result), "dim"))
    out.line()
    out.print(cell(comparison_text.headline(result), _STYLES.get(result["verdict"], "bold")))
    for line in comparison_text.findings(result):
        _print_item(out, line)


def _print_item(out: Console, sentence: str) -> None:
    lines = textwrap.wrap(
        printable(sentence),
        out.width,
        initial_indent="- ",
        subsequent_indent="  ",
        break_on_hyphens=False,
    )
    out.print(*lines, sep="\n")
