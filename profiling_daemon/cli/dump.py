"""`dump`: every packet with its place in the stream, and every timeline record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from profiling_daemon.cli.text import printable, say
from profiling_daemon.client.capture import read_packets
from profiling_daemon.client.events import Damage
from profiling_daemon.client.stream import Decoder, PlacedPacket
from protocol import extension as x
from protocol import packets as p
from protocol import timeline as t
from protocol.connection import Received
from protocol.errors import PeerError
from protocol.framing import TimelineRun
from protocol.layouts import USUAL_THREAD_ID_SIZE

_MAX_NAMES = 100_000  # remembered for one runtime; later labels are shown by their GUIDs
_NEXT_LINE = "\n" + " " * 24  # a packet's details stand indented under its name


def dump(path: Path) -> None:
    """Prints a capture's packets, and warns if it is damaged."""
    decoder = Decoder()
    listing = _Listing(decoder)
    for item in read_packets(path, decoder):
        if isinstance(item, Damage):
            say(f"warning: {item.cause}")
        else:
            decoder.events(item)  # so that it knows the runtimes, and whose records come next
            listing.show(item)


class _Listing:
    """Prints packets, with the names that earlier ones gave to counters and GUIDs."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        # One for each runtime, since each has its own GUIDs.
        self._listers: defaultdict[int, _RecordLister] = defaultdict(_RecordLister)
        self._counter_names: dict[int, str] = {}

    def show(self, placed: PlacedPacket) -> None:
        if isinstance(placed.packet, TimelineRun):
            self._show_run(placed.packet, placed.position)
        else:
            _print_packet(placed.position, placed.size, self._lines(placed.packet))

    def _show_run(self, run: TimelineRun, position: int) -> None:
        runtime_id = self._decoder.source.runtime
        runtime = self._decoder.runtimes.get(runtime_id)
        order: p.ByteOrder = ">" if runtime and runtime.big_endian else "<"
        for packet in run.packets():
            records = self._listers[runtime_id].lines(packet[p.HEADER_SIZE :], order)
            _print_packet(position, len(packet), ["TimelineMessages", *records])
            position += len(packet)

    def _lines(self, packet: Received) -> Iterator[str]:
        match packet:
            case p.Metadata():
                process = f"{packet.process!r}, pid {packet.pid}"
                yield f"Metadata: {process}, {packet.info!r}, {packet.software!r}"
            case p.CounterDirectory():
                self._counter_names = {
                    uid: counter.name for counter in packet.counters for uid in counter.uids
                }
                yield from _directory_lines(packet)
            case p.PeriodicCapture():
                yield f"PeriodicCapture at {packet.timestamp} ns"
                for uid, value in packet.values:
                    name = self._counter_names.get(uid, "(undeclared)")
                    yield f"{uid} {name} = {value}"
            case p.TimelineDirectory():
                lister = self._listers[self._decoder.source.runtime]
                lister.thread_id_size = packet.thread_id_size
                yield f"TimelineDirectory: {packet.thread_id_size}-byte thread ids"
            case x.Shortage(runtime, start_ns, end_ns, neighbours):
                yield f"Shortage of runtime {runtime} from {start_ns} to {end_ns} ns"
                for name, pid, cpu_ns in neighbours:
                    yield f"{name!r}, pid {pid}, ran for {cpu_ns} ns"
            case p.UnknownPacket():
                yield f"unknown packet {packet.header:#010x}"
            case _:
                yield str(packet)


class _RecordLister:
    """Puts one runtime's timeline records into words."""

    def __init__(self) -> None:
        self.thread_id_size: int | None = None  # until its timeline directory says
        self._names: dict[int, str] = {}

    def lines(self, body: bytes, order: p.ByteOrder) -> Iterator[str]:
        """Yields a line for each record in a packet's body."""
        thread_id_size = (
            self.thread_id_size or t.guess_thread_id_size(body, order) or USUAL_THREAD_ID_SIZE
        )
        try:
            for record in t.decode_records(body, order, thread_id_size):
                yield self._describe(record)
        except PeerError as error:
            yield f"malformed: {error}"

    def _describe(self, record: t.Record) -> str:
        match record:
            case t.Label(guid, text):
                self._remember(guid, text)
                return f"label {guid:#x} {text!r}"
            case t.Entity(guid):
                return f"entity {self._name(guid)}"
            case t.EventClass(guid, label):
                if label in self._names:
                    self._remember(guid, self._names[label])
                return f"event class {guid:#x} {self._name(label)}"
            case t.Relationship(link, guid, head, tail, attribute):
                subject = f"{link.name.lower()} link {self._name(guid)}"
                ends = f"{self._name(head)} -> {self._name(tail)}"
                return f"{subject}: {ends} as {self._name(attribute)}"
            case t.Event(timestamp, thread, guid):
                return f"event {guid} at {timestamp} ns on thread {thread}"

    def _remember(self, guid: int, name: str) -> None:
        if len(self._names) < _MAX_NAMES:
            self._names[guid] = name

    def _name(self, guid: int) -> str:
        if guid in self._names:
            return repr(self._names[guid])
        return f"{guid:#x}" if guid & t.STATIC else str(guid)


def _directory_lines(directory: p.CounterDirectory) -> Iterator[str]:
    yield "CounterDirectory"
    yield from map(repr, directory.devices)
    yield from map(repr, directory.counter_sets)
    for category in directory.categories:
        for counter in category.counters:
            uids = str(counter.uid)
            if counter.max_uid > counter.uid:
                uids += f"-{counter.max_uid}"
            kind = counter.counter_class.name.lower()
            step = f"{counter.multiplier:g} {counter.units or ''}".rstrip()
            yield f"{uids} {category.name}/{counter.name}: {kind}, × {step}"


def _print_packet(position: int, size: int, lines: Iterable[str]) -> None:
    text = _NEXT_LINE.join(map(printable, lines))
    print(f"{position:>10} {size:>7} B  {text}")
