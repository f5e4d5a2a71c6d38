"""Joins the daemon's three parts: the runtimes, the clients and the keeper."""

import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from profiling_daemon import __version__
from profiling_daemon.daemon.clients.audience import BATCH_SECONDS, Audience
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.keeper_link import KeeperLink, Kept
from profiling_daemon.daemon.logs import RateLimit
from profiling_daemon.daemon.runtimes.roster import Roster
from profiling_daemon.daemon.sampler import Sampler
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.service import ProfilingService
from protocol import extension as x

_UNADMITTED_PER_USER = 256  # connections that have yet to greet, or were held when they did


class Hub:
    """`on_change` is called when a runtime or a client comes or goes."""

    def __init__(self, config: Config, log_limit: RateLimit, on_change: Callable[[], None]) -> None:
        self.config = config
        self.clients = Audience(config.limits, self, self.new_runtime_id)
        self.keeper: KeeperLink = KeeperLink(
            config.runtime_sockets,
            self._adopt,
            per_user=config.limits.runtimes_per_user + _UNADMITTED_PER_USER,
        )
        # When no other sample would join the batch, writing it now saves a wake-up.
        sampler = Sampler(BATCH_SECONDS, on_lull=self.clients.flush)
        self.service = ProfilingService(
            sampler.schedule,
            shortest_period_us=round(config.limits.shortest_period * 1e6),
            on_values=self.clients.record_values,
        )
        self.runtimes = Roster(config, self.service, self.clients, self.keeper, self.new_runtime_id)
        self.on_change = on_change
        self._log_limit = log_limit
        self._started = time.monotonic()
        self._instance = self._last_id = time.time_ns() // 1000

    @property
    def sources(self) -> Collection[TimelineSource]:
        return self.runtimes.sources

    def clock(self) -> x.Clock:
        return x.Clock(time.monotonic_ns(), time.time_ns(), self._instance)

    def new_runtime_id(self) -> int:
        """The time of day in microseconds, which no earlier daemon will have used."""
        self._last_id = max(self._last_id + 1, time.time_ns() // 1000)
        return self._last_id

    def timeline_refusals(self) -> Iterator[tuple[TimelineSource, x.Refusal]]:
        return self.runtimes.timeline_refusals()

    def await_newcomers(self, done: Callable[[bool], None]) -> None:
        self.keeper.catch_up(done)

    def catch_up(self) -> None:
        """Reads what runtimes have sent so far, and notices those that have come or left."""
        if not self.runtimes.stopping:
            self.keeper.receive()
        self.runtimes.read_all()

    def status(self) -> dict[str, Any]:
        totals = self.runtimes.totals()
        totals.update(self.clients.totals())
        own = [backend for backend in self.service.backends.values() if backend.owner is None]
        backends = {
            backend.id: (len(backend.declared.global_ids), backend.refusal) for backend in own
        }
        backends |= {name: (0, reason) for name, reason in self.runtimes.set_aside.items()}
        return {
            "version": __version__,
            "pid": os.getpid(),
            "keeper_pid": self.keeper.pid or None,
            "uptime_s": round(time.monotonic() - self._started, 3),
            "runtime_sockets": [str(address) for address in self.config.runtime_sockets],
            "runtimes": self.runtimes.status(),
            "clients": [client.status() for client in self.clients],
            "backends": [
                {"name": name, "counters": n, "reason": why or None}
                for name, (n, why) in backends.items()
            ],
            "users_out_of_connections": self.keeper.users_at_share(),
            "flight_recorder_bytes": self.clients.flight_recorder.size,
            "totals": {**totals, "suppressed_log_lines": self._log_limit.suppressed},
        }

    def _adopt(self, key: str, sock: socket.socket, journal: int | None, returning: bool) -> Kept:
        return self.runtimes.adopt(key, sock, journal, returning)
