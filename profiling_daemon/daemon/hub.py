"""Joins the daemon's three parts: the runtimes, the clients and the keeper."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from profiling_daemon import __version__
from profiling_daemon.daemon.clients.audience import BATCH_SECONDS, Audience
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.keeper_link import KeeperLink
from profiling_daemon.daemon.logs import RateLimit
from profiling_daemon.daemon.runtimes.connection import RuntimeConnection, new_tally
from profiling_daemon.daemon.runtimes.profile import Profile
from profiling_daemon.daemon.runtimes.shares import Shares
from profiling_daemon.daemon.sampler import Sampler
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.catalog import identifier, unique_name
from profiling_daemon.service.service import ProfilingService
from protocol import extension as x

_UNADMITTED_PER_USER = 256  # connections that have yet to greet, or were held when they did


class Hub:
    """`on_change` is called when a runtime or a client comes or goes."""

    def __init__(self, config: Config, log_limit: RateLimit, on_change: Callable[[], None]) -> None:
        self.config = config
        self.runtimes: dict[RuntimeConnection, None] = {}
        self.sources: dict[TimelineSource, None] = {}
        self.clients = Audience(config.limits, self, self.new_runtime_id)
        self.set_aside: dict[str, str] = {}  # plug-ins that have failed, and why
        self.totals = new_tally()  # of those that have left
        self.keeper: KeeperLink = KeeperLink(
            config.runtime_sockets,
            self._adopt,
            per_user=config.limits.runtimes_per_user + _UNADMITTED_PER_USER,
        )
        self.shares = Shares(config.limits)
        # When no other sample would join the batch, writing it now saves a wake-up.
        sampler = Sampler(BATCH_SECONDS, on_lull=self.clients.flush)
        self.service = ProfilingService(
            sampler.schedule,
            shortest_period_us=round(config.limits.shortest_period * 1e6),
            on_values=self.clients.record_values,
        )
        self.on_change = on_change
        self.stopping = False
        self._log_limit = log_limit
        self.loop: asyncio.AbstractEventLoop = asyncio.get_running_loop()
        self._started = time.monotonic()
        self._instance = self._last_id = time.time_ns() // 1000
        self.announce = self.clients.announce
        self.relay = self.clients.relay
        self.report_gap = self.clients.report_gap
        self.report_doubt = self.clients.report_doubt
        self.report_unadmitted = self.clients.report_unadmitted

    def clock(self) -> x.Clock:
        return x.Clock(time.monotonic_ns(), time.time_ns(), self._instance)

    def new_runtime_id(self) -> int:
        """The time of day in microseconds, which no earlier daemon will have used."""
        self._last_id = max(self._last_id + 1, time.time_ns() // 1000)
        return self._last_id

    def free_name(self, name: str) -> str:
        return unique_name(identifier(name), self.service.backends)

    def admit(self, runtime: RuntimeConnection) -> None:
        """Runtimes that were admitted and are now held count too, since they keep their memory."""
        limits = self.config.limits
        users = [other.uid for other in self.runtimes if other.profile and not other.plugin]
        if len(users) >= limits.runtimes and not runtime.plugin:
            raise ProfilingError(
                f"{len(users)} runtimes are connected already, which is limits.runtimes"
            )
        if users.count(runtime.uid) >= limits.runtimes_per_user and not runtime.plugin:
            raise ProfilingError(
                f"its user has {limits.runtimes_per_user} runtimes, "
                "which is limits.runtimes_per_user"
            )

    def tell_followers(self, profile: Profile) -> None:
        """Tells clients that a runtime's timeline has just been turned off for good."""
        if profile.timeline_refusal:
            self.clients.explain(profile.source, profile.timeline_refusal)

    def timeline_refusals(self) -> Iterator[tuple[TimelineSource, x.Refusal]]:
        for runtime in self.runtimes:
            if runtime.profile and not runtime.held and runtime.profile.timeline_refusal:
                yield runtime.profile.source, runtime.profile.timeline_refusal

    def depart(self, source: TimelineSource) -> None:
        del self.sources[source]
        self.clients.depart(source)

    def forget(self, runtime: RuntimeConnection) -> None:
        del self.runtimes[runtime]
        self.shares.memory.release(runtime.uid, runtime)
        self.totals.update(runtime.tally)
        if not runtime.plugin:
            self.keeper.release(runtime.key)

    def await_newcomers(self, done: Callable[[bool], None]) -> None:
        self.keeper.catch_up(done)

    def catch_up(self) -> None:
        """Reads what runtimes have sent so far, and notices those that have come or left."""
        if not self.stopping:
            self.keeper.receive()
        for _ in range(2):
            for runtime in list(self.runtimes):
                runtime.socket.read()

    def status(self) -> dict[str, Any]:
        totals = self.totals.copy()
        for runtime in self.runtimes:
            totals.update(runtime.tally)
        totals.update(self.clients.totals())
        own = [backend for backend in self.service.backends.values() if backend.owner is None]
        backends = {
            backend.id: (len(backend.declared.global_ids), backend.refusal) for backend in own
        }
        backends |= {name: (0, reason) for name, reason in self.set_aside.items()}
        return {
            "version": __version__,
            "pid": os.getpid(),
            "keeper_pid": self.keeper.pid or None,
            "uptime_s": round(time.monotonic() - self._started, 3),
            "runtime_sockets": [str(address) for address in self.config.runtime_sockets],
            "runtimes": [runtime.status() for runtime in self.runtimes if not runtime.plugin],
            "clients": [client.status() for client in self.clients],
            "backends": [
                {"name": name, "counters": n, "reason": why or None}
                for name, (n, why) in backends.items()
            ],
            "users_out_of_connections": self.keeper.users_at_share(),
            "flight_recorder_bytes": self.clients.flight_recorder.size,
            "totals": {**totals, "suppressed_log_lines": self._log_limit.suppressed},
        }

    def _adopt(
        self, key: str, sock: socket.socket, journal: int | None, returning: bool
    ) -> RuntimeConnection:
        return RuntimeConnection(self, key, sock, journal, returning)
