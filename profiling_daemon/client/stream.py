"""The one decoder of a stream: a live connection, a capture file, or Arm NN's own capture file.

A packet means little on its own. Counter values carry only ids, which the last directory explains.
Timeline records belong to whichever runtime the last `Source` packet named. So decoding has two
steps, and `Decoder.feed` takes both:

    bytes --packets()--> packets, with their places --events()--> samples, timeline data, news

The second step keeps what later packets depend on: the runtimes, the source and the counters.

A daemon opens every connection with a greeting: its metadata, its clock, its machine, each runtime
that is present, and last a counter directory. One stream holds several greetings if its reader had
to reconnect. A runtime that a greeting leaves out has gone meanwhile, so it gets a `RuntimeLeft`.

A runtime's own stream has no daemon in it. The decoder makes up the one `RuntimeInfo` from the
metadata, so that both kinds of stream look alike to its callers.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from profiling_daemon.client.counters import CounterTable
from profiling_daemon.client.events import Damage, StreamEvent, TimelineData
from protocol import extension as x
from protocol import packets as p
from protocol.codec import decode, encode
from protocol.connection import Host, Malformed, Received
from protocol.framing import MAX_DAEMON_PACKET_SIZE, Frame, TimelineRun
from protocol.producer import Producer

_SOLE_RUNTIME_ID = 1  # of the runtime, in a stream of its own
_SOURCE_HEADER = int.from_bytes(encode(x.Source(0))[:4], "little")
_SOURCE_SIZE = len(encode(x.Source(0)))


@dataclass(slots=True)
class PlacedPacket:
    """A packet, or a run of timeline packets, and the bytes of the stream that it took."""

    packet: Received
    position: int
    size: int


class Decoder:
    """Turns a stream's bytes into events. `tap` is given the bytes of every whole packet."""

    def __init__(self, tap: Callable[[bytes], None] | None = None) -> None:
        self.runtimes: dict[int, x.RuntimeInfo] = {}
        self.table = CounterTable(self.runtimes)
        self.source = x.Source(0)  # whose timeline packets come next
        self.position = 0  # where the next packet starts
        self.greeted = False  # whether this connection's greeting is complete
        self._host = Host(MAX_DAEMON_PACKET_SIZE)
        self._tap = tap
        self._daemon_instance: int | None = None
        self._unconfirmed: set[int] = set()  # runtimes that this greeting has yet to name

    @property
    def metadata(self) -> p.Metadata | None:
        """How the other end of this connection introduced itself, once it has."""
        return self._host.metadata

    @property
    def is_inside_packet(self) -> bool:
        """Whether the bytes so far stop short of a packet's end."""
        return self._host.framer.pending > 0

    def reconnect(self) -> None:
        """Prepares for a new connection's bytes, and discards any unfinished packet."""
        self._host = Host(MAX_DAEMON_PACKET_SIZE)
        self.greeted = False

    def feed(self, data: bytes) -> Iterator[StreamEvent]:
        """Yields the events that `data` completes.

        Raises `PeerError` where the stream can no longer be followed.
        """
        for placed in self.packets(data):
            yield from self.events(placed)

    def packets(self, data: bytes) -> Iterator[PlacedPacket]:
        """Yields the packets that `data` completes. Give each to `events`, in order.

        Raises `PeerError` where the stream can no longer be followed.
        """
        for frame in self._host.framer.feed(data):
            size = len(frame.data)
            if isinstance(frame, Frame) and frame.header == _SOURCE_HEADER and size == _SOURCE_SIZE:
                packet = _decode_source(frame.data)
            else:
                packet = self._host.interpret(frame)
            if self._tap:
                self._tap(frame.data)
            yield PlacedPacket(packet, self.position, size)
            self.position += size

    def events(self, placed: PlacedPacket) -> Sequence[StreamEvent]:
        """Takes note of a packet, and returns what it says."""
        packet = placed.packet
        if isinstance(packet, p.PeriodicCapture):
            return self.table.read(packet)

        events: list[StreamEvent] = [*self.table.settle()]
        match packet:
            case TimelineRun() | p.TimelineDirectory():
                if self.source.runtime in self.runtimes:
                    events.append(TimelineData(self.source, packet))
            case x.Source():
                self.source = packet
            case x.CountedSince():
                self.table.note_baseline(packet)
            case p.Metadata(info=x.DAEMON_INFO):
                self.greeted = False
                self._unconfirmed = set(self.runtimes)
            case p.Metadata() if not self.runtimes:
                events.append(self._add_sole_runtime(packet))
            case p.CounterDirectory():
                for runtime_id in sorted(self._unconfirmed):
                    self._remove_runtime(runtime_id)
                    events.append(x.RuntimeLeft(runtime_id))
                self.table.declare(packet)
                self.greeted = True
            case x.RuntimeInfo():
                self._unconfirmed.discard(packet.id)
                self.runtimes[packet.id] = packet
                self.table.runtimes_changed()
                events.append(packet)
            case x.RuntimeLeft():
                self._remove_runtime(packet.id)
                events.append(packet)
            case x.Clock():
                if not self.greeted:
                    self.table.restart(same_daemon=packet.instance == self._daemon_instance)
                self._daemon_instance = packet.instance
                events.append(packet)
            case x.Gap() | x.Refusal() | x.Status() | x.ReplayEnd() | x.Goodbye():
                events.append(packet)
            case x.Machine() | x.CommandLine():
                events.append(packet)
            case x.Shortage() if packet.runtime in self.runtimes:
                events.append(packet)
            case Malformed():
                place = f"at byte {placed.position} of the stream"
                events.append(Damage(f"skipped a {packet}, {place}"))
        return events

    def _add_sole_runtime(self, metadata: p.Metadata) -> x.RuntimeInfo:
        info = x.RuntimeInfo(
            id=_SOLE_RUNTIME_ID,
            pid=metadata.pid,
            name=f"{metadata.process}_{metadata.pid}",
            process=metadata.process,
            software=metadata.software,
            big_endian=self._host.order == ">",
            abilities=Producer.from_metadata(metadata).ability_names,
        )
        self.runtimes[info.id] = info
        self.table.sole_runtime = info
        self.source = x.Source(info.id)
        return info

    def _remove_runtime(self, runtime_id: int) -> None:
        self._unconfirmed.discard(runtime_id)
        departed = self.runtimes.pop(runtime_id, None)
        self.table.runtimes_changed(departed)


@functools.lru_cache(maxsize=1024)
def _decode_source(data: bytes) -> Received:
    """Decodes a `Source` packet. They are few and come very often, so each is decoded once."""
    return decode(_SOURCE_HEADER, data[p.HEADER_SIZE :])
