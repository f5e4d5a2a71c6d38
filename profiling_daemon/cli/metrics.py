"""`metrics`: serves every counter and timeline of a daemon to Prometheus."""

import asyncio
import time
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from profiling_daemon.address import Address
from profiling_daemon.analysis.reading import LiveReader
from profiling_daemon.cli import loop
from profiling_daemon.cli.notices import Notices
from profiling_daemon.cli.text import say
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.errors import DaemonUnavailableError, ProfilingError
from profiling_daemon.exports.prometheus import Metrics
from protocol.extension import FollowTimelines, Gap, SyncRequest

_PERIOD = 1.0


class _Exporter(Collector):
    """Keeps the series current, for the HTTP server to collect.

    The daemon's status has a connection of its own, because on a slow link it would wait for
    minutes behind the timelines.
    """

    def __init__(
        self, connection: DaemonConnection, status_connection: DaemonConnection, linger: float
    ) -> None:
        self._connection = connection
        self._status_connection = status_connection
        self._notices = Notices(connection)
        self._reader = LiveReader()
        self._metrics = Metrics(linger)
        self._status: dict[str, Any] | None = None
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        """Answers a scrape. The HTTP server calls this on its own threads."""
        return asyncio.run_coroutine_threadsafe(self._families(), self._loop).result()

    async def subscribe(self) -> None:
        """The clock comes first. It tells which runtimes had their first run before we looked."""
        for finding in self._reader.feed(await self._connection.ask(SyncRequest())):
            self._metrics.add(finding, time.monotonic())
        self._connection.subscribe(FollowTimelines())
        self._connection.watch((), _PERIOD)

    async def read(self) -> None:
        async for event in self._connection:
            for finding in self._reader.feed(event):
                self._metrics.add(finding, time.monotonic())
            if isinstance(event, Gap):
                if event.runtime:
                    continue  # it is counted, and too common to print
                self._status = None
                self._metrics.forget_levels()
            for message in self._notices.lines(event):
                say(message)

    async def refresh(self) -> None:
        now = time.monotonic()
        for finding in self._reader.catch_up(now):
            self._metrics.add(finding, now)
        self._metrics.tick(now)
        try:
            self._status = (
                await self._status_connection.status() if self._connection.connected else None
            )
        except DaemonUnavailableError:
            self._status = None
        if self._status:
            # Only the number of clients is shown, and our two connections are one client.
            self._status["clients"].pop()

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD)
            await self.refresh()

    async def _families(self) -> list[Metric]:
        return self._metrics.families(self._status)


async def serve(listen: Address, linger: float, address: Address | None, tls: Path | None) -> None:
    async with (
        DaemonConnection(address, tls) as connection,
        DaemonConnection(connection.address, tls) as status_connection,
    ):
        exporter = _Exporter(connection, status_connection, linger)
        registry = CollectorRegistry()
        registry.register(exporter)
        await exporter.subscribe()
        await exporter.refresh()
        try:
            server, _ = start_http_server(listen.port, listen.location, registry)
        except (OSError, UnicodeError) as error:
            place = str(listen).removeprefix("tcp:")
            raise ProfilingError(
                f"cannot listen on {place}: {error}. Choose another with --listen"
            ) from None
        stop = loop.stop_event()
        place = str(Address("tcp", listen.location, server.server_port)).removeprefix("tcp:")
        say(f"serving http://{place}/metrics")
        await loop.until(stop, exporter.read, exporter.keep_fresh)
