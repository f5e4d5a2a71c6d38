"""Joins the daemon's three parts: the runtimes, the clients and the keeper.

No part imports another. Each states what it needs, and is handed here the object that fits.

    keeper link --adopt--> runtimes --announce, relay, report--> clients
                <-release--         <------read everything------

Counter values go from runtimes to clients through the service. Once the parts are joined, no data
passes through the hub. It is asked only for the status, which describes all three.
"""

import os
import socket
from collections.abc import Callable
from typing import Any

from profiling_daemon.daemon.clients.audience import BATCH_SECONDS, Audience
from profiling_daemon.daemon.clients.listeners import Listener, accept_clients
from profiling_daemon.daemon.clients.surroundings import ClientSurroundings
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.instance import Instance
from profiling_daemon.daemon.keeper_link import KeeperLink, Kept
from profiling_daemon.daemon.logs import RateLimit
from profiling_daemon.daemon.runtimes.roster import Roster
from profiling_daemon.daemon.sampler import Sampler
from profiling_daemon.service.service import ProfilingService
from profiling_daemon.version import __version__

_UNADMITTED_PER_USER = 256  # connections that have yet to greet, or were held when they did


class Hub:
    """`on_change` is called when a runtime or a client comes or goes."""

    def __init__(self, config: Config, log_limit: RateLimit, on_change: Callable[[], None]) -> None:
        self._config = config
        self._log_limit = log_limit
        self._instance = Instance()
        limits = config.limits
        new_runtime_id = self._instance.new_runtime_id

        def adopt(key: str, sock: socket.socket, journal: int | None, returning: bool) -> Kept:
            return self.runtimes.adopt(key, sock, journal, returning)

        per_user = limits.runtimes_per_user + _UNADMITTED_PER_USER
        self.keeper = KeeperLink(config.runtime_sockets, adopt, per_user)
        self.clients = Audience(limits, new_runtime_id, on_change)
        # When no other sample would join the batch, writing it now saves a wake-up.
        sampler = Sampler(BATCH_SECONDS, on_lull=self.clients.flush)
        self.service = ProfilingService(
            sampler.schedule,
            shortest_period_us=round(limits.shortest_period * 1e6),
            on_values=self.clients.record_values,
        )
        self.runtimes: Roster = Roster(
            config, self.service, self.clients, self.keeper, new_runtime_id
        )

    async def accept_clients(self, listener: Listener) -> None:
        """Serves everyone who connects to a listener, until it is cancelled."""
        surroundings = ClientSurroundings(
            self._instance, self.service, self.runtimes, self.keeper, self.status
        )
        await accept_clients(listener, self.clients.shared, surroundings)

    def status(self) -> dict[str, Any]:
        """Returns what `profiling-daemon status` shows."""
        totals = self.runtimes.totals()
        totals.update(self.clients.totals())
        return {
            "version": __version__,
            "pid": os.getpid(),
            "keeper_pid": self.keeper.pid or None,
            "uptime_s": round(self._instance.uptime_seconds, 3),
            "runtime_sockets": [str(address) for address in self._config.runtime_sockets],
            "runtimes": self.runtimes.status(),
            "clients": [client.status() for client in self.clients],
            "backends": self._backends_status(),
            "users_out_of_connections": self.keeper.users_at_share(),
            "flight_recorder_bytes": self.clients.flight_recorder.size,
            "totals": {**totals, "suppressed_log_lines": self._log_limit.suppressed},
        }

    def _backends_status(self) -> list[dict[str, Any]]:
        """Describes the built-in backends and the plug-ins, with those that have failed."""
        by_name: dict[str, dict[str, Any]] = {}
        for backend in self.service.backends.values():
            if backend.owner is None:
                by_name[backend.id] = {
                    "name": backend.id,
                    "counters": len(backend.declared.global_ids),
                    "reason": backend.refusal or None,
                }
        for name, reason in self.runtimes.set_aside.items():
            by_name[name] = {"name": name, "counters": 0, "reason": reason}
        return list(by_name.values())
