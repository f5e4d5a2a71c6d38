"""All the runtimes together. The rest of the daemon reaches them only through this."""

import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.peer import credentials
from profiling_daemon.daemon.runtimes.connection import RuntimeConnection, new_tally
from profiling_daemon.daemon.runtimes.events import Signal
from profiling_daemon.daemon.runtimes.origin import Peer
from profiling_daemon.daemon.runtimes.plugins import Plugin
from profiling_daemon.daemon.runtimes.shares import Shares
from profiling_daemon.daemon.runtimes.shortages import Neighbourhood
from profiling_daemon.daemon.runtimes.surroundings import Clients, RuntimeSurroundings, SocketStore
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.service import ProfilingService
from protocol.extension import Refusal


class Roster:
    """Every connection on a runtime socket, and every plug-in."""

    def __init__(
        self,
        config: Config,
        service: ProfilingService,
        clients: Clients,
        keeper: SocketStore,
        new_runtime_id: Callable[[], int],
    ) -> None:
        self.set_aside: dict[str, str] = {}  # the plug-ins that have failed, and why
        self.stopping = False
        shares = Shares(config.limits)
        neighbourhood = Neighbourhood(service.schedule) if config.name_neighbours else None
        self._surroundings = RuntimeSurroundings(
            config, service, clients, shares, new_runtime_id, neighbourhood
        )
        self._keeper = keeper
        self._connections: dict[RuntimeConnection, None] = {}  # an ordered set
        self._tally_of_departed = new_tally()

    def __len__(self) -> int:
        return len(self._connections)

    @property
    def sources(self) -> Collection[TimelineSource]:
        """The runtimes that are being profiled."""
        return self._surroundings.sources.keys()

    def adopt(
        self, key: str, sock: socket.socket, journal: int | None, returning: bool
    ) -> RuntimeConnection:
        """Takes a connection from the keeper, which must then `start` it."""

        def on_end(connection: RuntimeConnection) -> None:
            self._forget(connection)
            self._keeper.release(key)

        pid, uid = credentials(sock)
        connection = RuntimeConnection(
            self._surroundings,
            sock,
            Peer(pid, uid),
            greeting_seconds=self._surroundings.config.limits.handshake_time,
            on_end=on_end,
            returning=returning,
            journal_fd=journal,
            on_new_journal=lambda: self._keeper.update(key),
        )
        self._connections[connection] = None
        if self.stopping:
            connection.driver.tell(Signal.DAEMON_STOPPING)
        return connection

    def start_plugin(self, name: str, target: str) -> None:
        """Runs a plug-in. `target` is its `module:attribute`."""
        plugin = Plugin(self._surroundings, name, target, self._forget, self._set_plugin_aside)
        self._connections[plugin] = None
        plugin.start()

    def read_all(self) -> None:
        """Passes on what runtimes have sent so far, and notices those that have left."""
        for _ in range(2):  # a hang-up shows only in the read after the last bytes
            for connection in list(self._connections):
                connection.socket.read()

    def stop(self) -> None:
        """Undoes all that runtimes were asked for, and leaves their sockets for the next daemon."""
        self.stopping = True
        for connection in list(self._connections):
            connection.driver.tell(Signal.DAEMON_STOPPING)
        self.read_all()
        for connection in list(self._connections):
            connection.abandon()

    def timeline_refusals(self) -> Iterator[tuple[TimelineSource, Refusal]]:
        """Yields the timelines that are off for good, and why."""
        for connection in self._connections:
            profile = connection.profile
            if profile and connection.lifecycle.is_profiled and profile.timeline_refusal:
                yield profile.source, profile.timeline_refusal

    def status(self) -> list[dict[str, Any]]:
        """Describes each connection that is no plug-in."""
        return [each.status() for each in self._connections if not each.peer.plugin]

    def totals(self) -> Counter[str]:
        """Adds up the bytes and packets of present and past runtimes."""
        totals = self._tally_of_departed.copy()
        for connection in self._connections:
            totals.update(connection.tally)
        return totals

    def _forget(self, connection: RuntimeConnection) -> None:
        del self._connections[connection]
        self._tally_of_departed.update(connection.tally)

    def _set_plugin_aside(self, name: str, reason: str) -> None:
        self.set_aside[name] = reason
        self._surroundings.clients.refuse_backend(name, reason)
