"""The list of slow inferences, and all that is known of the chosen one."""

import datetime
import re
from collections.abc import Callable, Sequence

from rich.text import Text

from profiling_daemon.analysis.slow_log import Logged, SlowLog
from profiling_daemon.cli.tables import cell
from profiling_daemon.cli.top.widgets import spare_width
from profiling_daemon.exports import cause_text
from profiling_daemon.quantities import format_duration

ORDERS: dict[str, Callable[[Logged], int]] = {
    "time": lambda logged: -logged.number,
    "latency": lambda logged: -logged.item["duration_ns"],
}
NONE_YET = " No inference has stood out yet. Only those on a timeline can."
_TIME_WIDTH = 8
_LATENCY_WIDTH = 7


def title(log: SlowLog, kept: int) -> Text:
    """Counts all that there were, since the list holds only some."""
    text = f"Slow inferences: {log.count:,}"
    if kept < log.count:
        text += f" ({kept:,} kept)"
    worst = log.slowest
    if worst and log.count > 1:
        text += f", the slowest {format_duration(worst.item['duration_ns'])} ({_when(worst)})"
    return cell(text)


def names(logged: Logged) -> list[str | None]:
    """What a filter may match."""
    return [logged.runtime, logged.network, *(layer["name"] for layer in logged.item["layers"])]


def columns(screen_width: int) -> list[tuple[Text, int]]:
    return [(Text(), width) for width in _widths(screen_width)]


def rows(listed: Sequence[Logged], screen_width: int, name_process: bool) -> list[list[Text]]:
    widths = _widths(screen_width)
    found = []
    for logged in listed:
        cells = [
            cell(_when(logged), "dim"),
            Text(format_duration(logged.item["duration_ns"]), "bold", justify="right"),
            cell(f"{logged.process}: {logged.network}" if name_process else logged.network),
            _why(logged, widths[-1]),
        ]
        for text, width in zip(cells, widths, strict=True):
            text.truncate(width, overflow="ellipsis")
        found.append(cells)
    return found


def heading(logged: Logged) -> Text:
    moment = _moment(logged)
    when = f", {moment:%Y-%m-%d %H:%M:%S}" if moment else ""
    return cell(f"{logged.network} in {logged.runtime}{when}")


def explanation(logged: Logged) -> Text:
    item = logged.item
    lines = [cell(f"It {cause_text.headline(item)}.")]
    details = cause_text.details(item)
    if details:
        lines.append(cell("; ".join(details)))
    lines += [cell(advice, "dim") for advice in cause_text.advice_lines([item])]
    return Text("\n").join(lines)


def _why(logged: Logged, width: int) -> Text:
    """Leaves out whole clauses, so that no figure loses its unit or its mark as an estimate."""
    why = cause_text.why(logged.item)
    ends = [found.start() for found in re.finditer("[;,] ", why)]
    forms = [cell(why), *(cell(f"{why[:end]} …") for end in reversed(ends))]
    return next((form for form in forms if form.cell_len <= width), forms[-1])


def _widths(screen_width: int) -> list[int]:
    """Of when, how long, which network, and why."""
    widths = [_TIME_WIDTH, _LATENCY_WIDTH, max(14, screen_width // 6)]
    return [*widths, spare_width(screen_width, widths)]


def _moment(logged: Logged) -> datetime.datetime | None:
    if logged.unix_ns is None:
        return None
    return datetime.datetime.fromtimestamp(logged.unix_ns / 1e9).astimezone()


def _when(logged: Logged) -> str:
    """The time of day, or the date if that was a day ago or more."""
    moment = _moment(logged)
    if moment is None:
        return "?"
    age = datetime.datetime.now().astimezone() - moment
    return f"{moment:%H:%M:%S}" if age.days < 1 else f"{moment:%b %d}"
