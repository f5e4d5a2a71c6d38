"""The part of a report that says why a network's slowest inferences were slow.

The slowest inference took 30 ms longer than usual: 100% of that was blocked.
    At   Took  Excess  Why
12.3 s  35 ms   30 ms  blocked 30 ms
                       +29 ms in fetch; tokens=128; the first after a pause
"""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from profiling_daemon.analysis.report import Document
from profiling_daemon.cli.tables import cell
from profiling_daemon.exports import cause_text
from profiling_daemon.quantities import format_duration

_TITLES = ("At", "Took", "Excess")
_SPACE = "  "
_LEAST_WIDTH = 20


def slow_lines(out: Console, report: Document, network: Document, top: int) -> list[Text]:
    """The lines, wrapped to the terminal. An empty one ends them, if there are any."""
    sentence = cause_text.tail_sentence(network)
    if not sentence:
        return []
    lines = _wrapped(out, cell(sentence), out.width)
    items = cause_text.shown(network, top)
    if items:
        lines += _table(out, report, items)
    return [*lines, Text()]


def _table(out: Console, report: Document, items: list[Document]) -> list[Text]:
    rows = [_figures(report, item) for item in items]
    widths = [max(map(len, column)) for column in zip(_TITLES, *rows, strict=True)]

    def aligned(figures: Sequence[str]) -> str:
        cells = zip(figures, widths, strict=True)
        return "".join(figure.rjust(width) + _SPACE for figure, width in cells)

    indent = " " * len(aligned(_TITLES))
    room = max(out.width - len(indent), _LEAST_WIDTH)
    lines = [Text(f"{aligned(_TITLES)}Why", "bold")]
    for item, figures in zip(items, rows, strict=True):
        first, *rest = _wrapped(out, cell(cause_text.why(item)), room)
        details = "; ".join(cause_text.details(item))
        if details:
            rest += _wrapped(out, cell(details, "dim"), room)
        lines.append(Text(aligned(figures)) + first)
        lines += [Text(indent) + line for line in rest]
    return lines


def _figures(report: Document, item: Document) -> list[str]:
    """When it began is counted from the capture's start, as `--from` is."""
    moment = ""
    if item["start_ns"] is not None:
        selected_from_ns = report["selection"]["from_ns"] if report["selection"] else 0
        moment = f"{(item['start_ns'] - report['start_ns'] + selected_from_ns) / 1e9:.3f} s"
    return [moment, format_duration(item["duration_ns"]), format_duration(item["excess_ns"])]


def _wrapped(out: Console, text: Text, width: int) -> list[Text]:
    lines = list(text.wrap(out, width, overflow="fold"))
    for line in lines:
        line.rstrip()
    return lines
