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
from profiling_daemon.cli.notices import mention_unmatched, notice
from profiling_daemon.cli.tables import cell, console, table
from profiling_daemon.cli.text import printable, say
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Counter, Sample, StreamEvent
from profiling_daemon.errors import DaemonUnavailableError
from profiling_daemon.quantities import format_rate, format_value
from protocol.extension import Gap, RuntimeLeft, SyncRequest

_REFRESH_SECONDS = 0.25
_DEPARTED_SECONDS = 5  # a runtime's last totals stay on the board this long


class Board:
    """The latest value and the total of each counter."""

    def __init__(self, connection: DaemonConnection) -> None:
        from rich.live import Live

        self._connection = connection
        self._rows: dict[Counter, tuple[Sample, float]] = {}
        self._departed: dict[int | None, float] = {}
        self._live = Live(console=console(), auto_refresh=False, redirect_stderr=False)

    def show(self, event: StreamEvent) -> None:
        if isinstance(event, Sample):
            _, total = self._rows.get(event.counter, (event, 0))
            self._rows[event.counter] = event, total + event.value
        elif isinstance(event, RuntimeLeft):
            self._departed[event.id] = time.monotonic()
        elif message := notice(self._connection, event):
            self._live.console.print(cell(message, "yellow"))

    async def draw(self) -> None:
        with self._live:
            try:
                while True:
                    self._update()
                    await asyncio.sleep(_REFRESH_SECONDS)
            finally:
                self._update()

    def _update(self) -> None:
        expired = {
            key
            for key, since in self._departed.items()
            if time.monotonic() - since > _DEPARTED_SECONDS
        }
        self._rows = {
            counter: row for counter, row in self._rows.items() if counter.runtime_id not in expired
        }
        self._departed = {key: since for key, since in self._departed.items() if key not in expired}
        rows = []
        for counter in sorted(
            self._rows, key=lambda c: (c.runtime_id is None, c.runtime_id, c.category)
        ):
            sample, total = self._rows[counter]
            now = (
                "left"
                if counter.runtime_id in self._departed
                else _now(sample)
                if self._connection.connected
                else "?"
            )
            rows.append(
                (
                    counter.category,
                    counter.title,
                    now,
                    "" if counter.absolute else format_value(total, counter.units),
                )
            )
        self._live.update(table(["Category", "Counter", ">Now", ">Total"], rows), refresh=True)


def _now(sample: Sample) -> str:
    if sample.counter.absolute:
        return format_value(sample.value, sample.counter.units)
    return "" if sample.rate is None else format_rate(sample.rate, sample.counter.units)


def line_printer(connection: DaemonConnection, as_json: bool) -> Callable[[StreamEvent], None]:
    def show(event: StreamEvent) -> None:
        if isinstance(event, Sample):
            print(_as_json(event) if as_json else _as_text(event), flush=not connection.events)
            return
        if isinstance(event, Gap) and as_json:
            print(json.dumps({"type": "gap", "cause": event.cause, "bytes": event.bytes or None}))
        sys.stdout.flush()
        if message := notice(connection, event):
            say(message)

    return show


def _as_json(sample: Sample) -> str:
    figures = {"timestamp_ns": sample.timestamp_ns, "value": sample.value, "rate": sample.rate}
    return json.dumps({"type": "sample", **sample.counter.describe(), **figures})


def _as_text(sample: Sample) -> str:
    counter, value = sample.counter, _now(sample)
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

        async def finish() -> None:
            await loop.until(stop, read)
            with contextlib.suppress(DaemonUnavailableError):
                await connection.ask(SyncRequest())
            while connection.events:
                show(connection.events.popleft())

        await loop.until(asyncio.Event(), finish, *([board.draw] if board else []))
