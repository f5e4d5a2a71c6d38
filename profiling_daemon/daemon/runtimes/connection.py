"""Joins one runtime's socket to its lifecycle: cuts the bytes into packets, and writes commands.

    RuntimeSocket --bytes--> RuntimeConnection --packets--> Profile --> the service, the clients
          ^                     |         ^                    |
          +------commands-------+      effects              events
                                          +---- Lifecycle <----+

Arm NN aborts if its socket closes. So whatever goes wrong, a peer that speaks PIPE is never hung up
on. It is *held* instead: what it sends is read and discarded.
"""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.runtimes import events
from profiling_daemon.daemon.runtimes.driver import Driver
from profiling_daemon.daemon.runtimes.events import Signal
from profiling_daemon.daemon.runtimes.identity import identify
from profiling_daemon.daemon.runtimes.journal import Journal, Saved
from profiling_daemon.daemon.runtimes.lifecycle import Lifecycle, Phase
from profiling_daemon.daemon.runtimes.origin import Peer, find_lineage
from profiling_daemon.daemon.runtimes.profile import Profile
from profiling_daemon.daemon.runtimes.runtime_socket import READ_SIZE, RuntimeSocket
from profiling_daemon.daemon.runtimes.shares import Account
from profiling_daemon.daemon.runtimes.surroundings import RuntimeSurroundings
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration
from protocol import packets as p
from protocol.connection import Host, Malformed, State
from protocol.errors import PeerError
from protocol.framing import Frame, first_boundary
from protocol.producer import Producer

_HELD_PAUSE_SECONDS = 0.02
_MAX_BACKLOG = 64 * READ_SIZE
_DIRECTORY_BYTES_PER_COUNTER = 512
_MAX_METADATA_SIZE = 16 << 10  # until it has come, a peer counts toward no limit
_MAX_STATUS_TEXT = 256
_MANY_CAPTURES = 32  # in one read; no socket is full with fewer
_TALLIES = (
    "received_bytes",
    "timeline_bytes",
    "discarded_bytes",
    "malformed_packets",
    "unknown_packets",
)
_STATE_IN_STATUS = {
    Phase.GREETING: "connecting",
    Phase.TAKEN_BACK: "profiled",
    Phase.ADMITTED: "profiled",
    Phase.HELD: "held",
}


def new_tally() -> Counter[str]:
    return Counter(dict.fromkeys(_TALLIES, 0))


class RuntimeConnection:
    """One connection on a runtime socket.

    `returning` says that an earlier daemon has had it, and `journal_fd` is what that daemon saved.
    """

    def __init__(
        self,
        surroundings: RuntimeSurroundings,
        sock: socket.socket,
        peer: Peer,
        *,
        greeting_seconds: float,
        on_end: Callable[["RuntimeConnection"], None],
        returning: bool = False,
        journal_fd: int | None = None,
        on_new_journal: Callable[[], None] = lambda: None,
    ) -> None:
        self._surroundings = surroundings
        self._limits = surroundings.config.limits
        self._greeting_seconds = greeting_seconds
        self._on_end = on_end
        self._host = Host(min(_MAX_METADATA_SIZE, self._limits.packet_size))
        self._backlog = bytearray()  # see `_rejoin`
        self._logged_faults: set[str] = set()
        self.peer = peer
        self.account = Account(surroundings.shares, peer.uid, exempt=bool(peer.plugin))
        self.socket = RuntimeSocket(sock, self._receive, self.end)
        self.journal = Journal(journal_fd, self._snapshot, on_new_journal)
        self.lifecycle = Lifecycle(
            greeting_deadline=asyncio.get_running_loop().time() + greeting_seconds,
            returning=returning,
            counters_with_timeline=surroundings.config.counters_with_timeline,
        )
        self.driver = Driver(self.lifecycle, self._carry_out, self.socket.read)
        self.profile: Profile | None = None  # from its admission on, even once it is held
        self.tally = new_tally()

    @property
    def name(self) -> str:
        return self.profile.source.info.name if self.profile else f"pid {self.peer.pid}"

    def descriptors(self) -> list[int]:
        """Returns the socket, then the journal if there is one."""
        if self.journal.fd is None:
            return [self.socket.sock.fileno()]
        return [self.socket.sock.fileno(), self.journal.fd]

    def status(self) -> dict[str, Any]:
        metadata = self._host.metadata
        profile = self.profile
        lifecycle = self.lifecycle
        return {
            "id": profile.source.info.id if profile else None,
            "name": self.name,
            "pid": self.peer.pid,
            "uid": self.peer.uid,
            "process": metadata.process[:_MAX_STATUS_TEXT] if metadata else None,
            "software": metadata.software[:_MAX_STATUS_TEXT] if metadata else None,
            "state": _STATE_IN_STATUS[lifecycle.phase],
            "reason": self._reason() or None,
            "timeline": lifecycle.timeline.value if lifecycle.timeline_flows else None,
            "counters": len(profile.backend.declared.global_ids) if profile else 0,
            "notes": [note._asdict() for note in profile.source.info.notes] if profile else [],
            **self.tally,
        }

    def _reason(self) -> str:
        """Says why clients get less from it than they might."""
        if not self.profile or not self.lifecycle.is_profiled:
            return self.lifecycle.held_because
        refusal = self.profile.timeline_refusal
        return f"its timeline was {refusal.reason}" if refusal else self.profile.backend.refusal

    # Coming and going

    def start(self) -> None:
        """Takes the runtime back if it has a journal, and begins to read it."""
        if self.lifecycle.daemon_stopping:  # it is left, unread, for the next daemon
            return
        self.driver.start_timers()
        try:
            self._resume(self.journal.read())
        except Exception as error:
            self.hold(error)
        self.socket.start()

    def hold(self, error: Exception) -> None:
        """Stops profiling it. From now on it is drained, and asked for nothing."""
        if isinstance(error, PeerError | ProfilingError):
            reason = str(error)
            log.warning("holding a runtime without profiling it", runtime=self.name, cause=reason)
        else:
            reason = f"a fault in the daemon: {error!r}"
            log.error(
                "holding a runtime after a fault in the daemon", runtime=self.name, exc_info=error
            )
        if isinstance(error, PeerError):
            self.tally["malformed_packets"] += 1
        with contextlib.suppress(ProfilingError):  # it keeps what it has, whatever it is held for
            self.claim_memory()
        self.socket.peeks = False
        self.socket.resting_seconds = _HELD_PAUSE_SECONDS

        profile = self._open_profile()
        if profile:
            profile.report_loss(f"the daemon stopped following this runtime: {reason}")
        self.driver.tell(
            events.Failed(
                reason,
                speaks_pipe=self._host.framer.order is not None,
                awaits_acknowledgement=self._host.state is State.INTRODUCED,
            )
        )
        if profile:
            profile.close()

    def end(self) -> None:
        """Closes a connection that has hung up, or never was a runtime."""
        profile = self._open_profile()
        if profile:
            unfinished = self._host.framer.pending
            if unfinished:
                self._discard("the runtime left in the middle of a packet", unfinished)
            profile.report_unfinished()
        self.driver.tell(Signal.HUNG_UP)
        if profile:
            profile.close()
            log.info("runtime left", runtime=self.name)
        self.driver.stop_timers()
        self.socket.close()
        self.journal.close()
        self.account.close()
        self._on_end(self)

    def abandon(self) -> None:
        """Stops reading. What the runtime sends now waits in its socket for the next daemon."""
        self.driver.stop_timers()
        self.socket.stop()

    def claim_memory(self) -> None:
        """Counts what it costs toward its user's share. Raises `ProfilingError` if that is past."""
        if self.profile:
            journal_size = 0 if self.journal.fd is None else os.fstat(self.journal.fd).st_size
            size = journal_size + self._host.framer.pending + self.profile.memory
            self.account.claim(self._surroundings.shares.memory, size)

    def _open_profile(self) -> Profile | None:
        """Returns its profile, if clients have it now."""
        if self.profile and self.profile.source in self._surroundings.sources:
            return self.profile
        return None

    def _admit(self, metadata: p.Metadata, raw: bytes, saved: Saved | None) -> None:
        peer = self.peer
        clients = self._surroundings.clients
        lineage = None if peer.plugin else find_lineage(peer.pid, peer.uid, metadata)
        if lineage and not saved:
            clients.report_doubt(lineage, metadata.process)
        try:
            self.account.claim_place()
        except ProfilingError as error:
            if lineage:
                clients.report_unadmitted(lineage, metadata.process, str(error))
            raise
        self._host.framer.limit = self._limits.packet_size
        note = saved.note if saved else {}
        sock = self.socket.sock
        info = identify(self._surroundings, sock, peer, metadata, self._host.order, note)
        self.profile = Profile(self._surroundings, self, info, lineage, raw)
        self.profile.open(Producer.from_metadata(metadata), note)
        self.socket.is_urgent = self.profile.intake.is_urgent
        self.socket.keep_unread = self.journal.keep_unread
        what = "runtime taken back" if saved else "runtime connected"
        log.info(what, runtime=self.name, uid=peer.uid)

    def _resume(self, saved: Saved) -> None:
        """Handles the packets in a journal as if the runtime had just sent them."""
        for packet in saved.packets.values():
            for frame in self._host.framer.feed(packet):
                assert isinstance(frame, Frame)
                self._handle(frame, saved)
        if self.profile:
            self.profile.resume(saved.structure)

    def _snapshot(self) -> bytes:
        return self.profile.notes.snapshot() if self.profile else b""

    # Reading

    def report_malformed(self, cause: str) -> None:
        """Counts a packet that cannot be decoded, and logs the first of its kind."""
        self.tally["malformed_packets"] += 1
        kind, _, _ = cause.partition(":")
        if kind not in self._logged_faults:
            self._logged_faults.add(kind)
            log.warning("skipped a malformed packet", runtime=self.name, cause=cause)

    def _receive(self, data: bytes) -> int:
        """Acts on bytes from the socket, and returns how many timeline packets they completed."""
        self.tally["received_bytes"] += len(data)
        if self.lifecycle.phase is Phase.HELD:
            self.tally["discarded_bytes"] += len(data)
            return 0
        unhandled_bytes = self._host.framer.pending + len(data)
        timeline_packets = 0
        capture_sizes = []
        try:
            if self.lifecycle.phase is Phase.TAKEN_BACK:
                data = self._rejoin(data)
                unhandled_bytes = len(data)
            for frame in self._host.framer.feed(data):
                if isinstance(frame, Frame):
                    self._handle(frame)
                    if frame.header == p.Header.PERIODIC_CAPTURE:
                        capture_sizes.append(len(frame.data))
                elif self.profile:
                    self.profile.take_timeline(frame)
                    timeline_packets += len(frame.ends)
                unhandled_bytes -= len(frame.data)
            self.claim_memory()
        except Exception as error:  # whatever went wrong, the socket must stay open
            self.tally["discarded_bytes"] += unhandled_bytes
            self.hold(error)
            return 0
        if self.profile and self.lifecycle.phase is Phase.ADMITTED:
            if len(capture_sizes) >= _MANY_CAPTURES:
                self.profile.check_for_overflow(capture_sizes)
            self.profile.source.clock.expects_backlog = False
            self.socket.peeks = self.profile.expects_structure
        return timeline_packets

    def _rejoin(self, data: bytes) -> bytes:
        """Returns what the last daemon left unread, from the first whole packet on.

        That daemon may have stopped inside a packet. The runtime writes whole packets, so one ends
        where a read empties the socket, and the others are found from there. Until such a read,
        this only gathers, and returns nothing.
        """
        self._backlog += data
        if len(data) == READ_SIZE and len(self._backlog) < _MAX_BACKLOG:
            return b""
        backlog = bytes(self._backlog)
        self._backlog.clear()
        self.driver.tell(Signal.CAUGHT_UP)
        start = first_boundary(backlog, self._host.order)
        if start:
            self._discard("the daemon restarted in the middle of a packet", start)
        return backlog[start:]

    def _handle(self, frame: Frame, saved: Saved | None = None) -> None:
        """Acts on one packet. `saved` is the journal that it came from, if it is not new."""
        self._check_size(frame)
        packet = self._host.interpret(frame)
        match packet:
            case Malformed():
                self.report_malformed(str(packet))
                self._discard("the runtime sent a malformed packet", len(frame.data), packets=1)
            case p.UnknownPacket():
                self.tally["unknown_packets"] += 1
            case p.Metadata() if not self.profile:
                self._admit(packet, frame.data, saved)
            case p.Packet() if self.profile:
                self.profile.take(packet, frame.data, from_journal=saved is not None)

    def _check_size(self, frame: Frame) -> None:
        """Refuses, before it is decoded, a packet that would take too long to decode."""
        if frame.header == p.Header.COUNTER_DIRECTORY:
            for_counters = self._limits.counters_per_runtime * _DIRECTORY_BYTES_PER_COUNTER
            largest = for_counters + p.STANDARD_PACKET_SIZE
            if len(frame.data) > largest:
                raise ProfilingError(
                    f"its directory has {len(frame.data)} bytes; "
                    f"limits.counters_per_runtime allows {largest}"
                )
        elif frame.header == p.Header.METADATA and len(frame.body) > _MAX_METADATA_SIZE:
            raise ProfilingError(
                f"its metadata has {len(frame.body)} bytes; the limit is {_MAX_METADATA_SIZE}"
            )

    def _discard(self, cause: str, size: int, packets: int = 0) -> None:
        self.tally["discarded_bytes"] += size
        if self.profile:
            self.profile.report_loss(cause, size, packets)

    # Doing what the lifecycle decides

    def _carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.Send(commands):
                self._send(commands)
            case events.GiveUpWaiting(may_hang_up):
                self._give_up_waiting(may_hang_up)
            case events.SaveNote() if self.profile:
                self.profile.notes.save_note()
            case events.AnnounceTimeline() if self.profile:
                self.profile.announce()
            case events.ExplainCounters(reason) if self.profile:
                self.profile.backend.set_refusal(reason)
            case events.ExplainTimeline() if self.profile:
                self.profile.explain_forbidden_timeline()

    def _send(self, commands: tuple[p.Packet, ...]) -> None:
        data = b"".join(map(self._host.send, commands))
        written = self.socket.send(data, lambda: self.driver.tell(Signal.SOCKET_WRITABLE))
        self.driver.tell(Signal.WRITTEN if written else Signal.SOCKET_FULL)

    def _give_up_waiting(self, may_hang_up: bool) -> None:
        cause = f"it sent no valid metadata in {format_duration(self._greeting_seconds * 1e9)}"
        if may_hang_up:
            log.warning(
                "closed a connection that is no runtime",
                pid=self.peer.pid,
                uid=self.peer.uid,
                cause=cause,
            )
            self.end()
        else:
            self.hold(ProfilingError(self.lifecycle.held_because or cause))
