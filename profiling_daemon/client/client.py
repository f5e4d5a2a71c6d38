"""The public async client."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any, Self

from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import Counter, StreamEvent
from protocol import extension as x


@contextlib.asynccontextmanager
async def connect(
    address: str | None = None,
    *,
    tls: str | os.PathLike[str] | None = None,
    pid: int = 0,
    reconnect: bool = True,
) -> AsyncIterator["Client"]:
    """Connects to a daemon, or raises `DaemonUnavailableError`.

    With `pid`, the client sees only that process's runtimes, and the machine's own counters.
    """
    async with DaemonConnection(address, tls, x.Scope(pid), reconnect) as connection:
        yield Client(connection)


class Client:
    """A connection to a daemon, made by `connect`.

    Iterate over it for events, and skip the kinds that you do not know.
    """

    def __init__(self, connection: DaemonConnection) -> None:
        self._connection = connection

    @property
    def connected(self) -> bool:
        return self._connection.connected

    @property
    def counters(self) -> list[Counter]:
        """The daemon's counters, as of the last thing read from it."""
        return self._connection.decoder.table.counters

    @property
    def runtimes(self) -> list[x.RuntimeInfo]:
        return list(self._connection.decoder.runtimes.values())

    def watch(self, *patterns: str, period: float = 1.0) -> None:
        """Samples the counters that match a pattern, every `period` seconds.

        That includes counters that appear later. With no pattern, all match. Each call replaces
        the one before.
        """
        self._connection.watch(patterns, period)

    async def status(self) -> dict[str, Any]:
        """Returns what `profiling-daemon status --json` prints."""
        return await self._connection.status()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        return await anext(self._connection)
