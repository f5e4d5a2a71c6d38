"""`dump`: every packet with its place in the stream, and every timeline record."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from profiling_daemon.cli.text import printable, say
from profiling_daemon.client.capture import read_stream, unreadable
from profiling_daemon.client.events import Damage
from protocol import extension as x
from protocol import packets as p
from protocol import timeline as t
from protocol.connection import Host, Received
from protocol.errors import PeerError
from protocol.framing import MAX_DAEMON_PACKET_SIZE, TimelineRun

_MAX_NAMES = 100_000


@dataclass(slots=True)
class _Timeline:
    order: p.ByteOrder = "<"
    thread_id_size: int | None = None
    names: dict[int, str] = field(default_factory=dict)

    def name(self, guid: int) -> str:
        return (
            repr(self.names[guid])
            if guid in self.names
            else f"{guid:#x}"
            if guid & t.STATIC
            else str(guid)
        )

    def lines(self, body: bytes) -> Iterator[str]:
        size = self.thread_id_size or t.guess_thread_id_size(body, self.order) or 8
        try:
            yield from map(self._describe, t.decode_records(body, self.order, size))
        except PeerError as error:
            yield f"malformed: {error}"

    def _describe(self, record: t.Record) -> str:
        match record:
            case t.Label(guid, text):
                if len(self.names) < _MAX_NAMES:
                    self.names[guid] = text
                return f"label {guid:#x} {text!r}"
            case t.Entity(guid):
                return f"entity {self.name(guid)}"
            case t.EventClass(guid, name):
                if name in self.names and len(self.names) < _MAX_NAMES:
                    self.names[guid] = self.names[name]
                return f"event class {guid:#x} {self.name(name)}"
            case t.Relationship(link, guid, head, tail, attribute):
                ends = f"{self.name(head)} -> {self.name(tail)}"
                return (
                    f"{link.name.lower()} link {self.name(guid)}: {ends} as {self.name(attribute)}"
                )
            case t.Event(timestamp, thread, guid):
                return f"event {guid} at {timestamp} ns on thread {thread}"


class _Listing:
    def __init__(self) -> None:
        self.host = Host(MAX_DAEMON_PACKET_SIZE)
        self.position = 0
        self._timelines: defaultdict[int, _Timeline] = defaultdict(_Timeline)
        self._source = 0
        self._counters: dict[int, str] = {}

    def feed(self, data: bytes) -> None:
        for frame in self.host.framer.feed(data):
            if isinstance(frame, TimelineRun):
                for packet in frame.packets():
                    records = self._timelines[self._source].lines(packet[p.HEADER_SIZE :])
                    self._print(len(packet), ["TimelineMessages", *records])
            else:
                self._print(len(frame.data), list(self._lines(self.host.interpret(frame))))

    def _print(self, size: int, lines: list[str]) -> None:
        print(f"{self.position:>10} {size:>7} B  " + f"\n{'':24}".join(map(printable, lines)))
        self.position += size

    def _lines(self, packet: Received) -> Iterator[str]:
        match packet:
            case p.Metadata():
                self._timelines[0].order = self.host.order
                yield f"Metadata: {packet.process!r}, pid {packet.pid}, {packet.info!r}, {packet.software!r}"
            case p.CounterDirectory():
                self._counters = {
                    uid: counter.name for counter in packet.counters for uid in counter.uids
                }
                yield "CounterDirectory"
                yield from map(repr, (*packet.devices, *packet.counter_sets))
                for category in packet.categories:
                    for c in category.counters:
                        uids = f"{c.uid}-{c.max_uid}" if c.max_uid > c.uid else c.uid
                        kind = f"{c.counter_class.name.lower()}, × {c.multiplier:g} {c.units or ''}".rstrip()
                        yield f"{uids} {category.name}/{c.name}: {kind}"
            case p.PeriodicCapture(timestamp, values):
                yield f"PeriodicCapture at {timestamp} ns"
                yield from (
                    f"{uid} {self._counters.get(uid, '(undeclared)')} = {value}"
                    for uid, value in values
                )
            case p.TimelineDirectory():
                self._timelines[self._source].thread_id_size = packet.thread_id_size
                yield f"TimelineDirectory: {packet.thread_id_size}-byte thread ids"
            case p.UnknownPacket(header):
                yield f"unknown packet {header:#010x}"
            case _:
                if isinstance(packet, x.Source):
                    self._source = packet.runtime
                elif isinstance(packet, x.RuntimeInfo):
                    self._timelines[packet.id].order = ">" if packet.big_endian else "<"
                yield str(packet)


def dump(path: Path) -> None:
    listing = _Listing()
    try:
        for chunk in read_stream(path):
            if isinstance(chunk, Damage):
                return say(f"warning: {chunk.cause}")
            listing.feed(chunk)
    except PeerError as error:
        return say(f"warning: {unreadable(path, listing.position, error).cause}")
    if listing.host.framer.pending:
        say(f"warning: the file is cut short in the packet at byte {listing.position}")
    return None
