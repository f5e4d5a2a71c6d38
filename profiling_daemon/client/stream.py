"""One decoder for a live connection, a capture file, and Arm NN's own capture file."""

import functools
from collections.abc import Callable, Iterator

from profiling_daemon.client.counters import CounterTable
from profiling_daemon.client.events import Damage, StreamEvent, TimelineData
from protocol import extension as x
from protocol import packets as p
from protocol.codec import decode, encode
from protocol.connection import Host, Malformed, Received
from protocol.framing import MAX_DAEMON_PACKET_SIZE, Frame, TimelineRun

_SOURCE = int.from_bytes(encode(x.Source(0))[:4], "little")
_SOURCE_SIZE = len(encode(x.Source(0)))
_decode_source = functools.lru_cache(maxsize=1024)(
    functools.partial(decode, _SOURCE)
)  # few, and sent very often


class Decoder:
    """`tap` is given the bytes of every whole packet."""

    def __init__(self, tap: Callable[[bytes], None] | None = None) -> None:
        self.host = Host(MAX_DAEMON_PACKET_SIZE)
        self.runtimes: dict[int, x.RuntimeInfo] = {}
        self.table = CounterTable(self.runtimes)
        self.position = 0  # where the next packet starts
        self.greeted = False  # this connection's first directory has come
        self._tap = tap
        self._source = x.Source(0)
        self._instance: int | None = None
        self._unconfirmed: set[int] = set()  # runtimes that the last connection knew

    def reconnect(self) -> None:
        """Discards an unfinished packet, since a new stream follows."""
        self.host, self.greeted = Host(MAX_DAEMON_PACKET_SIZE), False

    def feed(self, data: bytes) -> Iterator[StreamEvent]:
        """Raises `PeerError` where the stream can no longer be followed."""
        for frame in self.host.framer.feed(data):
            if (
                isinstance(frame, Frame)
                and frame.header == _SOURCE
                and len(frame.data) == _SOURCE_SIZE
            ):
                packet: Received = _decode_source(frame.body)
            else:
                packet = self.host.interpret(frame)
            if self._tap:
                self._tap(frame.data)
            if isinstance(packet, p.PeriodicCapture):
                yield from self.table.read(packet)
            else:
                yield from self.table.settle()
                yield from self._read(packet)
            self.position += len(frame.data)

    def _read(self, packet: Received) -> Iterator[StreamEvent]:
        match packet:
            case TimelineRun() | p.TimelineDirectory():
                if self._source.runtime in self.runtimes:
                    yield TimelineData(self._source, packet)
            case x.CountedSince():
                self.table.note_baseline(packet)
            case x.Source():
                self._source = packet
            case p.Metadata(info=x.DAEMON_INFO):
                self.greeted, self._unconfirmed = False, set(self.runtimes)
            case p.Metadata() if not self.runtimes:
                name = f"{packet.process}_{packet.pid}"
                info = x.RuntimeInfo(
                    1, packet.pid, name, packet.process, packet.software, self.host.order == ">"
                )
                self.runtimes[1], self.table.sole_runtime, self._source = info, info, x.Source(1)
                yield info
            case p.CounterDirectory():
                for runtime in sorted(self._unconfirmed):
                    yield from self._read(x.RuntimeLeft(runtime))
                self.table.declare(packet)
                self.greeted = True
            case x.RuntimeInfo():
                self._unconfirmed.discard(packet.id)
                self.runtimes[packet.id] = packet
                self.table.runtimes_changed()
                yield packet
            case x.RuntimeLeft():
                self._unconfirmed.discard(packet.id)
                self.table.runtimes_changed(self.runtimes.pop(packet.id, None))
                yield packet
            case x.Clock():
                if not self.greeted:
                    self.table.restart(same_daemon=packet.instance == self._instance)
                self._instance = packet.instance
                yield packet
            case x.Gap() | x.Refusal() | x.Status() | x.ReplayEnd() | x.Goodbye():
                yield packet
            case Malformed():
                yield Damage(f"skipped a {packet}, at byte {self.position} of the stream")
