"""Where runtimes and clients meet: it owns the service, relays timelines, and knows who is connected."""

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from profiling_daemon import __version__
from profiling_daemon.daemon.clients.flight_recorder import FlightRecorder
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.keeper_link import KeeperLink
from profiling_daemon.daemon.lineage import Lineage
from profiling_daemon.daemon.logs import RateLimit
from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.daemon.runtimes.connection import RuntimeConnection, new_tally
from profiling_daemon.daemon.runtimes.profile import Profile
from profiling_daemon.daemon.runtimes.shares import Shares
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.backend import Backend
from profiling_daemon.service.catalog import identifier, unique_name
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.service import ProfilingService
from protocol import extension as x

if TYPE_CHECKING:
    from profiling_daemon.daemon.clients.connection import ClientConnection

_BATCH_SECONDS = 0.02  # one write then carries many packets, and no person notices the delay
_SAMPLING_BUDGET_SECONDS = 0.001  # before runtimes are read again
_MAX_PROCESS_NAME = 128
_UNADMITTED_PER_USER = 256  # connections that have yet to greet, or were held when they did


def _describe(lineage: Lineage, process: str) -> str:
    return f"{process[:_MAX_PROCESS_NAME]} (pid {lineage.pid})"


def _explain_timeline(profile: Profile, client: "ClientConnection") -> None:
    refusal = profile.timeline_refusal
    if refusal and client.follows_timelines and client.sees(profile.source):
        client.tell(refusal)


class Hub:
    """`on_change` is called when a runtime or a client comes or goes."""

    def __init__(self, config: Config, log_limit: RateLimit, on_change: Callable[[], None]) -> None:
        self.config = config
        self.runtimes: dict[RuntimeConnection, None] = {}
        self.sources: dict[TimelineSource, None] = {}
        self.clients: dict[ClientConnection, None] = {}
        self.set_aside: dict[str, str] = {}  # plug-ins that have failed, and why
        self.totals = new_tally()  # of those that have left
        self.totals.update(dropped_bytes=0, dropped_packets=0)
        self.flight_recorder = FlightRecorder(config.limits.flight_recorder)
        self.keeper = KeeperLink(
            config.runtime_sockets,
            self._adopt,
            per_user=config.limits.runtimes_per_user + _UNADMITTED_PER_USER,
        )
        self.shares = Shares(config.limits)
        self.service = ProfilingService(
            Schedule(time.monotonic_ns, self._arm),
            shortest_period_us=round(config.limits.shortest_period * 1e6),
            on_values=self._record_values,
        )
        self.on_change = on_change
        self.stopping = False
        self._log_limit = log_limit
        self.loop = asyncio.get_running_loop()
        self._started = time.monotonic()
        self._instance = self._last_id = time.time_ns() // 1000
        self._alarm: asyncio.Handle | None = None
        self._flusher: asyncio.Handle | None = None
        self.unflushed: dict[ClientConnection, None] = {}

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
                f"its user has {limits.runtimes_per_user} runtimes, which is limits.runtimes_per_user"
            )

    def announce(self, source: TimelineSource) -> None:
        for client in self._audience(source):
            client.tell(source.info)
        self.on_change()

    def relay(self, source: TimelineSource, data: bytes, packets: int) -> None:
        self.flight_recorder.add(source, data, None)
        for client in self._audience(source):
            if client.follows_timelines:
                client.relay(source, data, packets)

    def report_gap(
        self, source: TimelineSource, cause: str, size: int = 0, packets: int = 0
    ) -> None:
        self.flight_recorder.add(source, b"", x.Gap(source.info.id, cause, size, packets))
        for client in self._audience(source):
            client.report_gap(source, cause, size, packets)

    def report_doubt(self, lineage: Lineage, process: str) -> None:
        """Tells the clients whose runtime this may be, and who will not see it."""
        why = (
            "is outside the daemon's pid namespace"
            if lineage.hidden
            else "ended before the daemon could look at it"
        )
        cause = f"{_describe(lineage, process)} {why}, so it is left out, though it may be one of those to record"
        for client in list(self.clients):
            if lineage.is_in_doubt(client.scope, client.uid):
                client.tell(x.Gap(self.new_runtime_id(), cause))

    def report_unadmitted(self, lineage: Lineage, process: str, reason: str) -> None:
        """Tells the clients that asked for this very runtime."""
        cause = f"the daemon did not profile {_describe(lineage, process)}: {reason}"
        for client in list(self.clients):
            if client.scope.pid and lineage.is_within(client.scope):
                client.tell(x.Gap(self.new_runtime_id(), cause))

    def tell_followers(self, profile: Profile) -> None:
        """Its timeline has just been turned off for good."""
        for client in self.clients:
            _explain_timeline(profile, client)

    def tell_follower(self, client: "ClientConnection") -> None:
        """It has begun to follow timelines, and must know which are off for good."""
        for runtime in self.runtimes:
            if runtime.profile and not runtime.held:
                _explain_timeline(runtime.profile, client)

    def depart(self, source: TimelineSource) -> None:
        del self.sources[source]
        self.flight_recorder.add_departure(source)
        for client in self._audience(source):
            client.tell(x.RuntimeLeft(source.info.id))
        self.on_change()

    def forget(self, runtime: RuntimeConnection) -> None:
        del self.runtimes[runtime]
        self.shares.memory.release(runtime.uid, runtime)
        self.totals.update(runtime.tally)
        if not runtime.plugin:
            self.keeper.release(runtime.key)

    def drop(self, client: "ClientConnection") -> None:
        self.clients.pop(client, None)
        self.totals.update(
            dropped_bytes=client.outbox.dropped_bytes, dropped_packets=client.outbox.dropped_packets
        )
        self.on_change()

    def flush_soon(self, client: "ClientConnection", at_once: bool = False) -> None:
        if at_once:
            self.loop.call_soon(client.flush)
        elif client not in self.unflushed:
            if not self.unflushed:
                self._flusher = self.loop.call_later(_BATCH_SECONDS, self._flush)
            self.unflushed[client] = None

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
        for client in self.clients:
            totals.update(
                dropped_bytes=client.outbox.dropped_bytes,
                dropped_packets=client.outbox.dropped_packets,
            )
        own = [backend for backend in self.service.backends.values() if backend.owner is None]
        backends = {backend.id: (len(backend.entry.global_ids), backend.refusal) for backend in own}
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
            "flight_recorder_bytes": self.flight_recorder.size,
            "totals": {**totals, "suppressed_log_lines": self._log_limit.suppressed},
        }

    def _audience(self, source: TimelineSource) -> list["ClientConnection"]:
        return [client for client in self.clients if client.sees(source)]

    def _adopt(
        self, key: str, sock: socket.socket, journal: int | None, returning: bool
    ) -> RuntimeConnection:
        return RuntimeConnection(self, key, sock, journal, returning)

    def _record_values(self, backend: Backend, packet: bytes) -> None:
        self.flight_recorder.add_values(
            backend.owner if isinstance(backend.owner, TimelineSource) else None,
            backend.entry.section,
            packet,
        )

    def _flush(self) -> None:
        if self._flusher:
            self._flusher.cancel()
        clients, self.unflushed = self.unflushed, {}
        for client in clients:
            client.flush()

    def _arm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        due = self.service.schedule.next_due
        delay = None if due is None else max(0, math.ceil((due - time.monotonic_ns()) / 1e6)) / 1000
        self._alarm = None if delay is None else self.loop.call_later(delay, self._sample)

    def _sample(self) -> None:
        lookout.watch()
        deadline = time.monotonic() + _SAMPLING_BUDGET_SECONDS
        try:
            while self.service.schedule.run_one() and time.monotonic() < deadline:
                pass
            if (self.service.schedule.next_due or 0) > time.monotonic_ns() + _BATCH_SECONDS * 1e9:
                self._flush()  # no other sample would join the batch, so it need not cost a wake-up
        finally:
            self._arm()
