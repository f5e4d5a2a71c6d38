"""All the clients together: who is told what about a runtime, and when it is written to them."""

import asyncio
from collections.abc import Callable, Iterator

from profiling_daemon.daemon.clients.connection import ClientConnection, Shared
from profiling_daemon.daemon.clients.flight_recorder import FlightRecorder
from profiling_daemon.daemon.config import Limits
from profiling_daemon.daemon.lineage import Lineage
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.backend import Backend
from protocol import extension as x
from protocol.codec import encode

BATCH_SECONDS = 0.02  # one write then carries many packets, and no person notices the delay
_MAX_PROCESS_NAME = 128


class Audience:
    """`new_runtime_id` gives an id to a gap whose runtime the client will never be shown.

    `on_change` is called when a runtime or a client comes or goes.
    """

    def __init__(
        self, limits: Limits, new_runtime_id: Callable[[], int], on_change: Callable[[], None]
    ) -> None:
        self.flight_recorder = FlightRecorder(limits.flight_recorder)
        self.shared = Shared(limits, self.flight_recorder, self._flush_soon, on_change)
        self._clients = self.shared.clients
        self._new_runtime_id = new_runtime_id
        self._unflushed: dict[ClientConnection, None] = {}
        self._flush_timer: asyncio.Handle | None = None

    def __iter__(self) -> Iterator[ClientConnection]:
        return iter(list(self._clients))

    def __len__(self) -> int:
        return len(self._clients)

    def totals(self) -> dict[str, int]:
        """Adds up what was dropped or not understood, for present and past clients."""
        totals = self.shared.totals.copy()
        for client in self._clients:
            totals.update(client.dropped())
        return totals

    def announce(self, source: TimelineSource) -> None:
        """Tells of a runtime that has come, or whose description has changed."""
        for client in self._seeing(source):
            client.tell(source.info)
        self.shared.on_change()

    def depart(self, source: TimelineSource) -> None:
        """Tells of a runtime that has left."""
        self.flight_recorder.add_departure(source)
        for client in self._seeing(source):
            client.tell(x.RuntimeLeft(source.info.id))
        self.shared.on_change()

    def relay(self, source: TimelineSource, data: bytes, packets: int) -> None:
        """Passes on whole timeline packets, undecoded."""
        self.flight_recorder.add_timeline(source, data)
        for client in self._seeing(source):
            if client.follows_timelines:
                client.relay(source, data, packets)

    def record_values(self, backend: Backend, packet: bytes) -> None:
        """Keeps counter values for a replay. The service itself sends them to clients."""
        source = backend.owner if isinstance(backend.owner, TimelineSource) else None
        self.flight_recorder.add_values(source, backend.declared.section, packet)

    def explain(self, source: TimelineSource, refusal: x.Refusal) -> None:
        """Tells those who follow a runtime's timeline why it has been turned off for good."""
        for client in self._seeing(source):
            if client.follows_timelines:
                client.tell(refusal)

    def refuse_backend(self, name: str, reason: str) -> None:
        """Tells every client that a backend will give no values."""
        for client in self._clients:
            client.refused(name, reason)

    def report_gap(
        self, source: TimelineSource, cause: str, size: int = 0, packets: int = 0
    ) -> None:
        """Tells that some of a runtime's data is missing."""
        self.flight_recorder.add_news(source, encode(x.Gap(source.info.id, cause, size, packets)))
        for client in self._seeing(source):
            client.report_gap(source, cause, size, packets)

    def report_shortage(self, source: TimelineSource, shortage: x.Shortage) -> None:
        """Tells those who follow a runtime's timeline. One that is far behind goes without."""
        packet = encode(shortage)
        self.flight_recorder.add_news(source, packet)
        for client in self._seeing(source):
            if client.follows_timelines and client.ready:
                client.write(packet)

    def report_doubt(self, lineage: Lineage, process: str) -> None:
        """Tells the clients whose runtime this may be, and who will not see it."""
        if lineage.hidden:
            why = "is outside the daemon's pid namespace"
        else:
            why = "ended before the daemon could look at it"
        cause = (
            f"{_describe(lineage, process)} {why}, so it is left out, "
            "though it may be one of those to record"
        )
        for client in self:
            if lineage.is_in_doubt(client.scope, client.uid):
                client.tell(x.Gap(self._new_runtime_id(), cause))

    def report_unadmitted(self, lineage: Lineage, process: str, reason: str) -> None:
        """Tells the clients that asked for this very runtime why it is not profiled."""
        cause = f"the daemon did not profile {_describe(lineage, process)}: {reason}"
        for client in self:
            if client.scope.pid and lineage.is_within(client.scope):
                client.tell(x.Gap(self._new_runtime_id(), cause))

    def flush(self) -> None:
        """Ends the present batch, by writing to every client that has something waiting."""
        if self._flush_timer:
            self._flush_timer.cancel()
        clients = self._unflushed
        self._unflushed = {}
        for client in clients:
            client.flush()

    def _flush_soon(self, client: ClientConnection) -> None:
        if not self._unflushed:
            self._flush_timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        self._unflushed[client] = None

    def _seeing(self, source: TimelineSource) -> list[ClientConnection]:
        return [client for client in self._clients if client.sees(source)]


def _describe(lineage: Lineage, process: str) -> str:
    return f"{process[:_MAX_PROCESS_NAME]} (pid {lineage.pid})"
