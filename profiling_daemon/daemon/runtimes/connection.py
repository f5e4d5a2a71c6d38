"""One runtime's connection: its handshake and its framing. Once it has sent metadata, we never hang up on it."""

import contextlib
import os
import socket
from collections import Counter
from typing import TYPE_CHECKING, Any

from profiling_daemon.daemon.keeper import credentials
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.runtimes.journal import Journal, Saved
from profiling_daemon.daemon.runtimes.origin import find_lineage
from profiling_daemon.daemon.runtimes.profile import Profile
from profiling_daemon.daemon.runtimes.runtime_socket import READ_SIZE, RuntimeSocket
from profiling_daemon.errors import ProfilingError
from profiling_daemon.quantities import format_duration
from protocol import packets as p
from protocol.connection import Host, Malformed, State
from protocol.errors import PeerError
from protocol.framing import Frame, TimelineRun, first_boundary

if TYPE_CHECKING:
    from profiling_daemon.daemon.hub import Hub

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


def new_tally() -> Counter[str]:
    return Counter(dict.fromkeys(_TALLIES, 0))


class RuntimeConnection:
    """`key` is the keeper's name for the socket, and `returning` says that an earlier daemon has had it."""

    plugin: str | None = None

    def __init__(
        self,
        hub: "Hub",
        key: str,
        sock: socket.socket,
        journal: int | None,
        returning: bool,
        patience: float = 0,
    ) -> None:
        self.hub = hub
        self.key = key
        self.pid, self.uid = credentials(sock)
        self.host = Host(min(_MAX_METADATA_SIZE, hub.config.limits.packet_size))
        self.socket = RuntimeSocket(sock, self._receive, self.end)
        self.journal = Journal(journal, self._snapshot, lambda: hub.keeper.update(key))
        self.profile: Profile | None = None
        self.held = ""  # why it is only drained
        self.tally = new_tally()
        self._returning = returning
        self._backlog: bytearray | None = None
        self._logged: set[str] = set()
        self._patience = patience or hub.config.limits.handshake_time
        self._deadline = hub.loop.call_later(self._patience, self._expire)
        hub.runtimes[self] = None

    @property
    def name(self) -> str:
        return self.profile.source.info.name if self.profile else f"pid {self.pid}"

    def descriptors(self) -> list[int]:
        return [self.socket.sock.fileno()] + ([] if self.journal.fd is None else [self.journal.fd])

    def start(self) -> None:
        if self.hub.stopping:
            return self._deadline.cancel()
        try:
            self._resume(self.journal.read())
        except Exception as error:
            self.hold(error)
        return self.socket.start()

    def send(self, commands: list[p.Packet]) -> bool:
        return self.socket.send(b"".join(map(self.host.send, commands)), self._retry)

    def malformed(self, cause: str, size: int = 0) -> None:
        self.tally["malformed_packets"] += 1
        if (kind := cause.partition(":")[0]) not in self._logged:
            self._logged.add(kind)
            log.warning("skipped a malformed packet", runtime=self.name, cause=cause)
        if size:
            self._lose("the runtime sent a malformed packet", size, packets=1)

    def claim_memory(self) -> None:
        """Counts what it costs us toward its user's share. Raises `ProfilingError` if that has grown past the share."""
        if self.profile and not self.plugin:
            journal = 0 if self.journal.fd is None else os.fstat(self.journal.fd).st_size
            self.hub.shares.memory.claim(
                self.uid, self, journal + self.host.framer.pending + self.profile.memory
            )

    def hold(self, error: Exception) -> None:
        """From now on it is drained, and asked for nothing."""
        expected, held_before = isinstance(error, PeerError | ProfilingError), bool(self.held)
        self.held = str(error) if expected else f"a fault in the daemon: {error!r}"
        if expected:
            log.warning(
                "holding a runtime without profiling it", runtime=self.name, cause=self.held
            )
        else:
            log.error(
                "holding a runtime after a fault in the daemon", runtime=self.name, exc_info=error
            )
        with contextlib.suppress(ProfilingError):  # it keeps what it has, whatever it is held for
            self.claim_memory()
        self.tally["malformed_packets"] += isinstance(error, PeerError)
        self.socket.careful, self.socket.resting_seconds = False, _HELD_PAUSE_SECONDS
        if self.host.framer.order:
            self._deadline.cancel()
        if self.profile and not held_before:
            self._lose(f"the daemon stopped following this runtime: {self.held}")
            self.profile.close()
        elif self.host.state is State.INTRODUCED:
            self.send([p.Acknowledgement()])  # or Arm NN would wait 3 s for it

    def end(self) -> None:
        """It has hung up, or never was a runtime."""
        if self.profile and not self.held:
            if self.host.framer.pending:
                self._lose("the runtime left in the middle of a packet", self.host.framer.pending)
            self.profile.check_farewell()
            self.profile.close()
            log.info("runtime left", runtime=self.name)
        self._deadline.cancel()
        self.socket.close()
        self.journal.close()
        self.hub.forget(self)

    def abandon(self) -> None:
        """The daemon is stopping. What the runtime sends from now on waits in its socket for the next one."""
        self._deadline.cancel()
        self.socket.stop()

    def status(self) -> dict[str, Any]:
        metadata, profile = self.host.metadata, self.profile
        return {
            "id": profile and profile.source.info.id,
            "name": self.name,
            "pid": self.pid,
            "uid": self.uid,
            "process": metadata and metadata.process[:_MAX_STATUS_TEXT],
            "software": metadata and metadata.software[:_MAX_STATUS_TEXT],
            "state": "held" if self.held else "profiled" if profile else "connecting",
            "reason": self._reason() or None,
            "timeline": profile.control.timeline.value
            if profile and profile.control.flowing
            else None,
            "counters": len(profile.backend.entry.global_ids) if profile else 0,
            **self.tally,
        }

    def _reason(self) -> str:
        """Why clients get less from it than they might."""
        if self.held or not self.profile:
            return self.held
        refusal = self.profile.timeline_refusal
        return f"its timeline was {refusal.reason}" if refusal else self.profile.backend.refusal

    def _resume(self, saved: Saved) -> None:
        for packet in saved.packets.values():
            for frame in self.host.framer.feed(packet):
                assert isinstance(frame, Frame)
                self._handle(frame, saved)
        if self.profile:
            self.profile.resume(saved.structure)
            self._backlog = bytearray()

    def _receive(self, data: bytes) -> int:
        self.tally["received_bytes"] += len(data)
        if self.held:
            self.tally["discarded_bytes"] += len(data)
            return 0
        packets, unread = 0, len(data) + self.host.framer.pending
        captures = []
        try:
            if self._backlog is not None:
                data = self._rejoin(self._backlog, data)
                unread = len(data)
            for frame in self.host.framer.feed(data):
                if isinstance(frame, Frame):
                    self._handle(frame)
                    if frame.header == p.Header.PERIODIC_CAPTURE:
                        captures.append(len(frame.data))
                elif self.profile:
                    self.profile.take_timeline(frame)
                    packets += len(frame.ends)
                unread -= len(frame.data)
            self.claim_memory()
        except Exception as error:  # whatever went wrong, the socket must stay open
            self.tally["discarded_bytes"] += unread
            self.hold(error)
            return 0
        if not self.profile or self._backlog is not None:
            return 0
        if len(captures) >= _MANY_CAPTURES:
            self.profile.check_backlog(len(captures), sum(captures) // len(captures))
        self.profile.source.clock.expects_backlog = False
        self.socket.careful = self.profile.expects_structure
        return 0 if self.socket.careful else packets

    def _rejoin(self, backlog: bytearray, data: bytes) -> bytes:
        """The last daemon may have stopped inside a packet. One starts after any read that empties the socket."""
        backlog += data
        if len(data) == READ_SIZE and len(backlog) < _MAX_BACKLOG:
            return b""
        self._backlog, whole = None, bytes(backlog)
        if skipped := first_boundary(whole, self.host.order):
            self._lose("the daemon restarted in the middle of a packet", skipped)
        return whole[skipped:]

    def _handle(self, frame: Frame, saved: Saved | None = None) -> None:
        most = (
            self.hub.config.limits.counters_per_runtime * _DIRECTORY_BYTES_PER_COUNTER
            + p.STANDARD_PACKET_SIZE
        )
        if frame.header == p.Header.COUNTER_DIRECTORY and len(frame.data) > most:
            raise ProfilingError(
                f"its directory has {len(frame.data)} bytes; limits.counters_per_runtime allows {most}"
            )
        if frame.header == p.Header.METADATA and len(frame.body) > _MAX_METADATA_SIZE:
            raise ProfilingError(
                f"its metadata has {len(frame.body)} bytes; the limit is {_MAX_METADATA_SIZE}"
            )
        match packet := self.host.interpret(frame):
            case Malformed():
                self.malformed(str(packet), len(frame.data))
            case p.UnknownPacket():
                self.tally["unknown_packets"] += 1
            case p.Metadata() if not self.profile:
                self._admit(packet, frame.data, saved)
            case _ if self.profile and not isinstance(packet, TimelineRun):
                self.profile.take(packet, frame.data)

    def _admit(self, metadata: p.Metadata, raw: bytes, saved: Saved | None) -> None:
        self._deadline.cancel()
        lineage = None if self.plugin else find_lineage(self.pid, self.uid, metadata)
        if lineage and not saved:
            self.hub.report_doubt(lineage, metadata.process)
        try:
            self.hub.admit(self)
        except ProfilingError as error:
            if lineage:
                self.hub.report_unadmitted(lineage, metadata.process, str(error))
            raise
        self.host.framer.limit = self.hub.config.limits.packet_size
        self.profile = Profile(self, metadata, raw, lineage, saved.note if saved else {})
        self.profile.open()
        self.socket.is_urgent = self.profile.is_urgent
        self.socket.keep_unread = self.journal.keep_unread
        log.info(
            "runtime taken back" if saved else "runtime connected", runtime=self.name, uid=self.uid
        )

    def _lose(self, cause: str, size: int = 0, packets: int = 0) -> None:
        self.tally["discarded_bytes"] += size
        if self.profile:
            self.profile.backend.values_lost()
            self.hub.report_gap(self.profile.source, cause, size, packets)

    def _snapshot(self) -> bytes:
        return self.profile.snapshot() if self.profile else b""

    def _retry(self) -> None:
        if self.profile:
            self.profile.control.reconcile()

    def _expire(self) -> None:
        self.socket.read()  # it may be we who were late
        if self.socket.closed or self._deadline.cancelled():
            return
        cause = f"it sent no valid metadata in {format_duration(self._patience * 1e9)}"
        if self._returning:  # it may have, to the last daemon
            self.hold(ProfilingError(self.held or cause))
        else:
            log.warning(
                "closed a connection that is no runtime", pid=self.pid, uid=self.uid, cause=cause
            )
            self.end()
