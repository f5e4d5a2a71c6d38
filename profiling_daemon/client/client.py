"""The public async client."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any, Self

from profiling_daemon.client.events import Counter, Event
from profiling_daemon.client.link import Link
from protocol import extension as x


@contextlib.asynccontextmanager
async def connect(
    address: str | None = None, *, tls: str | os.PathLike[str] | None = None, pid: int = 0, reconnect: bool = True
) -> AsyncIterator["Client"]:
    """Raises `DaemonUnavailableError`. With `pid`, only that process's runtimes are seen, beside the machine."""
    async with Link(address, tls, x.Scope(pid), reconnect) as link:
        yield Client(link)


class Client:
    """Made by `connect`. Iterate over it for events, and skip kinds that you do not know."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def connected(self) -> bool:
        return self._link.connected

    @property
    def counters(self) -> list[Counter]:
        """As of the last thing read from the daemon."""
        return self._link.decoder.table.counters

    @property
    def runtimes(self) -> list[x.RuntimeInfo]:
        return list(self._link.decoder.runtimes.values())

    def watch(self, *patterns: str, period: float = 1.0) -> None:
        """Samples every counter, present or future, that matches a pattern (all, if none), in place of the last."""
        self._link.watch(patterns, period)

    async def status(self) -> dict[str, Any]:
        """What `profiling-daemon status --json` prints."""
        return await self._link.status()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await anext(self._link)
