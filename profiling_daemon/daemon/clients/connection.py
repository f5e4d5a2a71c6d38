"""Serves one client. To a client, the daemon is a PIPE target that also speaks family 32.

    greeted     we have sent our metadata; it may send a `Scope`
    attached    it has acknowledged, and has a `Session` with the service
    closing     it has left or been dismissed, and is sent nothing new

A plain PIPE host gets no packet of family 32. A client counts as *extended* from its first command
that shows that it understands them.

Nothing is written straight to the socket once it is attached. Packets wait in its `Outbox`, and
`flush` moves them on for as long as the socket takes them, so a slow client holds up nobody.
"""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from profiling_daemon.daemon.clients.flight_recorder import FlightRecorder
from profiling_daemon.daemon.clients.outbox import Outbox
from profiling_daemon.daemon.clients.surroundings import ClientSurroundings
from profiling_daemon.daemon.config import Limits
from profiling_daemon.daemon.lineage import local_scope
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.session import Session
from profiling_daemon.version import __version__
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.connection import Malformed, Received, Target
from protocol.errors import PeerError
from protocol.framing import MAX_DAEMON_PACKET_SIZE

_MAX_COMMAND_SIZE = 4 + 2 * (p.MAX_UID + 1)  # a selection of every counter
_MAX_PATTERNS_SIZE = 16384
_WRITE_SIZE = 128 << 10
_BEHIND_BYTES = 1 << 20  # past this, its values are added up instead of queued
_BEHIND_BYTES_WHEN_PAUSED = 32 << 10  # the same, while its socket is full
_KEEPER_SILENT = "the keeper did not answer, so a program that has just ended may be missing"

# A client that sends one of these understands family 32.
_EXTENDED_COMMANDS = (
    p.ActivateTimeline,
    x.Hello,
    x.Scope,
    x.FollowCounters,
    x.FollowTimelines,
    x.StatusRequest,
    x.SyncRequest,
    x.ReplayRequest,
)


@dataclass(slots=True)
class Shared:
    """What all clients' connections have in common."""

    limits: Limits
    flight_recorder: FlightRecorder
    flush_soon: Callable[["ClientConnection"], None]
    on_change: Callable[[], None]  # to be called when a runtime or a client comes or goes
    clients: dict["ClientConnection", None] = field(default_factory=dict)
    totals: Counter[str] = field(
        default_factory=lambda: Counter(dropped_bytes=0, dropped_packets=0)
    )


class ClientConnection(asyncio.Protocol):
    """Answers a client's commands, and is the service's `Outlet` to it.

    A remote client has a `pid` of 0, and no `uid`.
    """

    def __init__(
        self, shared: Shared, surroundings: ClientSurroundings, peer: str, pid: int, uid: int | None
    ) -> None:
        self.outbox = Outbox(shared.limits.client_queue)
        self.follows_timelines = False
        self.uid = uid
        self._shared = shared
        self._surroundings = surroundings
        self._limits = shared.limits
        self._loop = asyncio.get_running_loop()
        self._peer = peer
        self._pid = pid
        self._target = Target(limit=_MAX_COMMAND_SIZE)
        self._session: Session | None = None
        self._scope = x.Scope()
        self._extended = False
        self._paused = False  # its socket is full
        self._was_behind = False
        self._closing = False
        self._malformed = 0
        self.closed = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        metadata = p.Metadata(
            os.getpid(),
            "profiling-daemon",
            x.DAEMON_INFO,
            "",
            __version__,
            max_packet_size=MAX_DAEMON_PACKET_SIZE,
        )
        self._transport.write(self._target.send(metadata))
        self._deadline = self._loop.call_later(self._limits.handshake_time, self._transport.abort)
        if len(self._shared.clients) >= self._limits.clients:
            self.dismiss(
                f"the daemon has {self._limits.clients} clients already, which is limits.clients"
            )
        else:
            self._shared.clients[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        lookout.watch()
        self._deadline.cancel()
        self._leave()
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        lookout.watch()
        try:
            for packet in self._target.receive(data):
                if not self._closing:
                    self._handle(packet)
        except PeerError as error:
            self._shared.totals["malformed_packets"] += 1
            self.dismiss(f"its stream cannot be followed: {error}")
        self.flush()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._loop.call_soon(self.flush)

    @property
    def scope(self) -> x.Scope:
        return self._scope

    @property
    def ready(self) -> bool:
        """Whether it can take more counter values. Being behind on timelines does not count."""
        limit = _BEHIND_BYTES_WHEN_PAUSED if self._paused else _BEHIND_BYTES
        return self.outbox.lasting_bytes < limit

    def write(self, data: bytes) -> None:
        self.outbox.put(data)
        self._shared.flush_soon(self)

    def refused(self, backend_id: str, reason: str) -> None:
        self.tell(x.Refusal(backend_id, reason))

    def tell(self, packet: p.Packet) -> None:
        """Queues a packet of family 32, if the client understands those."""
        if self._extended and self._session:
            self.write(encode(packet))

    def sees(self, source: object) -> bool:
        """Whether a runtime is within its scope. A client with a scope sees no plug-in."""
        if not self._scope.pid:
            return True
        lineage = source.lineage if isinstance(source, TimelineSource) else None
        return lineage is not None and lineage.is_within(self._scope)

    def relay(self, source: TimelineSource, data: bytes, packets: int) -> None:
        self.outbox.put_timeline(source, data, packets)
        worth_a_write = min(_WRITE_SIZE, self._limits.client_queue // 2)
        if self.outbox.timeline_bytes > worth_a_write and not self._paused:
            self.flush()
        else:
            self._shared.flush_soon(self)

    def report_gap(self, source: TimelineSource, cause: str, size: int, packets: int) -> None:
        if self._extended and self._session:
            self.outbox.put_gap(source, cause, size, packets)
            self._shared.flush_soon(self)

    def flush(self) -> None:
        """Writes what the socket will take, and dismisses a client that is owed too much."""
        if self._closing:
            return
        lookout.watch()
        self._was_behind |= not self.ready
        while not self._paused and self._write_some():
            pass
        if self.outbox.lasting_bytes > self._limits.client_backlog + self._limits.flight_recorder:
            self.dismiss("it stopped reading, and what it is owed passed limits.client_backlog")
        elif self._session and self._was_behind and self.ready:
            self._session.flush()  # the values that were added up meanwhile
        self._was_behind = not self.ready

    def finish(self, reason: str) -> None:
        """Sends everything that it is owed, then says goodbye."""
        if self._session:
            self._session.flush(force=True)
        while self._write_some():
            pass
        self._close(reason, explain=self._extended)

    def dismiss(self, reason: str) -> None:
        """Says goodbye at once, without what it is owed."""
        log.warning("closed a client's connection", client=self._peer, cause=reason)
        self._close(reason, explain=self._extended or not self._session)

    def dropped(self) -> dict[str, int]:
        """Returns how much timeline data it was too slow for."""
        return {
            "dropped_bytes": self.outbox.dropped_bytes,
            "dropped_packets": self.outbox.dropped_packets,
        }

    def status(self) -> dict[str, Any]:
        session = self._session
        timeline = None
        if session and session.wants_timeline:
            timeline = "activates"
        elif self.follows_timelines:
            timeline = "follows"
        return {
            "peer": self._peer,
            "period_us": session.period_us if session else 0,
            "timeline": timeline,
            "queued_bytes": self.outbox.timeline_bytes + self.outbox.lasting_bytes,
            **self.dropped(),
            "malformed_packets": self._malformed,
        }

    def _write_some(self) -> bool:
        """Moves one write's worth from the outbox to the socket, and says whether there was any."""
        if self._transport.is_closing():
            return False
        data = self.outbox.take(_WRITE_SIZE)
        if data:
            self._transport.write(data)
        return bool(data)

    def _close(self, reason: str, explain: bool) -> None:
        if self._closing:
            return
        self._leave()
        if not self._transport.is_closing():
            if explain:
                self._transport.write(encode(x.Goodbye(reason)))
            self._transport.close()
        self._deadline.cancel()
        self._deadline = self._loop.call_later(self._limits.handshake_time, self._transport.abort)

    def _leave(self) -> None:
        if self._closing:
            return
        self._closing = True
        session = self._session
        self._session = None
        self._shared.clients.pop(self, None)
        self._shared.totals.update(self.dropped())
        self._shared.on_change()
        if session:
            session.close()
            log.debug("client left", client=self._peer)
        self.outbox = Outbox(0)  # frees what it was owed

    def _handle(self, packet: Received) -> None:
        session = self._session
        if not self._extended and isinstance(packet, _EXTENDED_COMMANDS):
            self._extended = True
            if session:
                session.extended = True
                self._greet()
        match packet:
            case x.Hello():
                pass
            case p.UnknownPacket():
                self._shared.totals["unknown_packets"] += 1
            case Malformed():
                self._count_malformed(str(packet))
            case x.Scope() if not session:
                self._scope = local_scope(packet, self._pid, is_local=self.uid is not None)
            case p.Acknowledgement() if not session:
                self._attach()
            case p.Packet() if session and not isinstance(packet, x.Scope):
                self._command(session, packet)
            case _:
                self._count_malformed(
                    f"{type(packet).__name__} is on the wrong side of the acknowledgement"
                )

    def _attach(self) -> None:
        self._deadline.cancel()
        if self._extended:
            self._greet()
        owner_filter = self.sees if self._scope.pid else None
        self._session = self._surroundings.service.attach(self, owner_filter)
        self._session.extended = self._extended
        log.debug("client connected", client=self._peer)

    def _greet(self) -> None:
        self.write(encode(self._surroundings.instance.clock()))
        self.write(encode(self._surroundings.instance.machine()))
        for source in self._surroundings.runtimes.sources:
            if self.sees(source):
                self.write(encode(source.info))

    def _command(self, session: Session, packet: p.Packet) -> None:
        match packet:
            case x.FollowCounters():
                self._follow_counters(session, packet)
            case x.FollowTimelines() | p.ActivateTimeline():
                self._follow_timelines()
                session.follows_timelines = True
                session.handle(packet)
            case x.StatusRequest():
                self.tell(x.Status(self._surroundings.status()))
            case x.SyncRequest() if self._scope.pid:
                # Its program may have come and gone before the keeper could hand it over.
                self._surroundings.keeper.catch_up(self._answer_sync)
            case x.SyncRequest():
                self._answer_sync()
            case x.ReplayRequest(duration_ns) if self.ready:
                self._surroundings.read_runtimes()
                self._shared.flight_recorder.replay(self.outbox, duration_ns, self.sees)
            case x.ReplayRequest():
                self.dismiss("it asked for a replay before reading what it had been sent")
            case _:
                session.handle(packet)

    def _answer_sync(self, knows_all_runtimes: bool = True) -> None:
        """Sends everything up to now, and then the clock, which marks the end of it."""
        lookout.watch()
        self._surroundings.read_runtimes()
        if not knows_all_runtimes:
            self.tell(x.Gap(self._surroundings.instance.new_runtime_id(), _KEEPER_SILENT))
        if self._session:
            self._session.flush(force=True)
        self.tell(self._surroundings.instance.clock())

    def _follow_counters(self, session: Session, request: x.FollowCounters) -> None:
        if sum(len(pattern) + 1 for pattern in request.patterns) > _MAX_PATTERNS_SIZE:
            self.dismiss(f"its patterns are longer than {_MAX_PATTERNS_SIZE} characters in all")
        else:
            session.follow(request.period_us, x.matcher(request.patterns))

    def _follow_timelines(self) -> None:
        if self.follows_timelines:
            return
        self.follows_timelines = True
        for source in self._surroundings.runtimes.sources:
            if self.sees(source):
                self.outbox.put_structure(source)
        for source, refusal in self._surroundings.runtimes.timeline_refusals():
            if self.sees(source):
                self.tell(refusal)

    def _count_malformed(self, cause: str) -> None:
        self._shared.totals["malformed_packets"] += 1
        self._malformed += 1
        if self._malformed == 1:
            log.warning("skipped a malformed packet", client=self._peer, cause=cause)
