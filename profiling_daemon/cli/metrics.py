"""`metrics`."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from profiling_daemon.address import Address
from profiling_daemon.analysis.analyzer import Analyzer
from profiling_daemon.analysis.metrics import Metrics
from profiling_daemon.cli import loop
from profiling_daemon.cli.notices import notice
from profiling_daemon.cli.text import say
from profiling_daemon.client.events import Event
from profiling_daemon.client.link import Link
from profiling_daemon.errors import DaemonUnavailableError, ProfilingError
from protocol.extension import TOO_SLOW, FollowTimelines, Gap

_PERIOD = 1.0


def _drops(events: Iterable[Event]) -> Counter[str]:
    """What these events say was dropped for us, under the keys of the status's totals."""
    drops: Counter[str] = Counter()
    for event in events:
        if isinstance(event, Gap) and event.cause == TOO_SLOW:
            drops.update(dropped_bytes=event.bytes, dropped_packets=event.packets)
    return drops


class _Exporter(Collector):
    """On a slow link a status waits behind the timelines, and a gap does not, so our own drops are counted here."""

    def __init__(self, link: Link, linger: float) -> None:
        self._link = link
        self._analyzer = Analyzer()
        self._metrics = Metrics(linger)
        self._status: dict[str, Any] | None = None
        self._own_drops: Counter[str] = Counter()  # on this connection
        self._other_drops: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        """Called on the HTTP server's threads."""
        return asyncio.run_coroutine_threadsafe(self._families(), self._loop).result()

    async def read(self) -> None:
        async for event in self._link:
            for finding in self._analyzer.feed(event):
                self._metrics.add(finding, time.monotonic())
            if isinstance(event, Gap):
                self._own_drops += _drops([event])
            if isinstance(event, Gap) and not event.runtime:
                self._status = None
                self._own_drops.clear()
                self._other_drops.clear()
                self._metrics.forget_levels()
            if (message := notice(self._link, event)) and not (isinstance(event, Gap) and event.runtime):
                say(message)

    async def refresh_status(self) -> None:
        try:
            self._status = await self._link.status() if self._link.connected else None
        except DaemonUnavailableError:
            self._status = None
        if self._status:
            totals = Counter({key: self._status["totals"][key] for key in ("dropped_bytes", "dropped_packets")})
            self._other_drops |= totals - self._own_drops - _drops(self._link.events)

    async def keep_status_fresh(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD)
            await self.refresh_status()

    async def keep_timelines_fresh(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD)
            now = time.monotonic()
            for finding in self._analyzer.catch_up(now):
                self._metrics.add(finding, now)
            self._metrics.expire(now)

    async def _families(self) -> list[Metric]:
        if self._status:
            totals = self._status["totals"]
            for key, amount in (self._own_drops + self._other_drops).items():
                totals[key] = max(totals[key], amount)
        return self._metrics.families(self._status)


async def serve(listen: Address, linger: float, address: Address | None, tls: Path | None) -> None:
    async with Link(address, tls) as link:
        exporter, registry = _Exporter(link, linger), CollectorRegistry()
        registry.register(exporter)
        link.subscribe(FollowTimelines())
        link.watch((), _PERIOD)
        await exporter.refresh_status()
        try:
            server, _ = start_http_server(listen.port, listen.location, registry)
        except (OSError, UnicodeError) as error:
            place = str(listen).removeprefix("tcp:")
            raise ProfilingError(f"cannot listen on {place}: {error}. Choose another with --listen") from None
        stop, place = loop.stop_event(), str(Address("tcp", listen.location, server.server_port)).removeprefix("tcp:")
        say(f"serving http://{place}/metrics")
        await loop.until(stop, exporter.read, exporter.keep_status_fresh, exporter.keep_timelines_fresh)
