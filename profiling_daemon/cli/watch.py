"""`watch`: a live table on a terminal, and a line for each value elsewhere."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from profiling_daemon.address import Address
from profiling_daemon.cli import loop
from profiling_daemon.cli.notices import Notices, mention_unmatched
from profiling_daemon.cli.tables import cell, console, table
from profiling_daemon.cli.text import printable, say
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Counter, Sample, StreamEvent
from profiling_daemon.errors import DaemonUnavailableError
from profiling_daemon.exports.grid import figure_columns, text_columns
from profiling_daemon.quantities import format_rate, format_value
from protocol.extension import Gap, RuntimeLeft, SyncRequest

_REFRESH_SECONDS = 0.25
_DEPARTED_SECONDS = 5  # a runtime's last totals stay on the board this long
_COLUMNS = [*text_columns("Category", "Counter"), *figure_columns("Now", "Total")]


class Board:
    """A table that redraws itself, with the latest value and the total of each counter."""

    def __init__(self, connection: DaemonConnection) -> None:
        from rich.live import Live

        self._connection = connection
        self._notices = Notices(connection)
        self._latest: dict[Counter, Sample] = {}
        self._totals: dict[Counter, float] = {}
        self._departed_at: dict[int, float] = {}  # by runtime id
        self._live = Live(console=console(), auto_refresh=False, redirect_stderr=False)

    def show(self, event: StreamEvent) -> None:
        if isinstance(event, Sample):
            self._latest[event.counter] = event
            self._totals[event.counter] = self._totals.get(event.counter, 0) + event.value
        elif isinstance(event, RuntimeLeft):
            self._departed_at[event.id] = time.monotonic()
        else:
            for message in self._notices.lines(event):
                self._live.console.print(cell(message, "yellow"))

    async def draw(self) -> None:
        """Keeps the table current until it is cancelled."""
        with self._live:
            try:
                while True:
                    self._update()
                    await asyncio.sleep(_REFRESH_SECONDS)
            finally:
                self._update()

    def _update(self) -> None:
        self._forget_departed()
        rows = [self._row(counter) for counter in sorted(self._latest, key=_runtimes_first)]
        self._live.update(table(_COLUMNS, rows), refresh=True)

    def _forget_departed(self) -> None:
        cutoff = time.monotonic() - _DEPARTED_SECONDS
        expired = {runtime for runtime, left in self._departed_at.items() if left < cutoff}
        for runtime in expired:
            del self._departed_at[runtime]
        for counter in list(self._latest):
            if counter.runtime_id in expired:
                del self._latest[counter]
                del self._totals[counter]

    def _row(self, counter: Counter) -> list[str]:
        if counter.runtime_id in self._departed_at:
            now = "left"
        elif self._connection.connected:
            now = _current_value(self._latest[counter])
        else:
            now = "?"
        total = "" if counter.absolute else format_value(self._totals[counter], counter.units)
        return [counter.category, counter.title, now, total]


def _runtimes_first(counter: Counter) -> tuple[bool, int | None, str]:
    """Sorts counters by runtime and category, with the machine's own last."""
    return counter.runtime_id is None, counter.runtime_id, counter.category


def _current_value(sample: Sample) -> str:
    """An absolute counter's value, or a delta's rate. A first delta has no rate, and gives ""."""
    if sample.counter.absolute:
        return format_value(sample.value, sample.counter.units)
    return "" if sample.rate is None else format_rate(sample.rate, sample.counter.units)


def line_printer(connection: DaemonConnection, as_json: bool) -> Callable[[StreamEvent], None]:
    """A function that prints samples on stdout, and notices on stderr."""
    notices = Notices(connection)

    def show(event: StreamEvent) -> None:
        if isinstance(event, Sample):
            line = _as_json(event) if as_json else _as_text(event)
            print(line, flush=not connection.events)  # one write for all that arrived together
            return
        if isinstance(event, Gap) and as_json:
            print(json.dumps({"type": "gap", "cause": event.cause, "bytes": event.bytes or None}))
        sys.stdout.flush()
        for message in notices.lines(event):
            say(message)

    return show


def _as_json(sample: Sample) -> str:
    figures = {"timestamp_ns": sample.timestamp_ns, "value": sample.value, "rate": sample.rate}
    return json.dumps({"type": "sample", **sample.counter.describe(), **figures})


def _as_text(sample: Sample) -> str:
    counter = sample.counter
    value = _current_value(sample)
    if not counter.absolute:
        value = f"+{format_value(sample.value, counter.units)} ({value or 'so far'})"
    return printable(
        f"{sample.timestamp_ns / 1e9:.3f}  {counter.category}/{counter.title}  {value}"
    )


async def watch(
    address: Address | None,
    tls: Path | None,
    patterns: tuple[str, ...],
    period: float,
    duration: float | None,
    as_json: bool,
) -> None:
    async with DaemonConnection(address, tls) as connection:
        board = Board(connection) if sys.stdout.isatty() and not as_json else None
        show = board.show if board else line_printer(connection, as_json)
        stop = loop.stop_event(duration)
        connection.watch(patterns, period)
        mention_unmatched(connection, patterns, say)

        async def read() -> None:
            async for event in connection:
                show(event)

        async def read_to_the_end() -> None:
            await loop.until(stop, read)
            # The answer comes after every sample that the daemon still holds for us.
            with contextlib.suppress(DaemonUnavailableError):
                await connection.ask(SyncRequest())
            while connection.events:
                show(connection.events.popleft())

        jobs = [read_to_the_end, board.draw] if board else [read_to_the_end]
        never = asyncio.Event()  # only the end of the reading ends the drawing
        await loop.until(never, *jobs)
