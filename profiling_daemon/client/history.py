"""Keeps a connection's recent past in bounded memory, so that a capture can begin in the past.

A stream cannot simply be cut: its packets mean nothing without the greeting, the directory of
counters and the names of layers, which may be days older. So the stream is kept in *segments*, and
each refers to what a daemon would have told a client that connected just before it.

    received    greeting  names | Clock … | Clock … RuntimeLeft … | Clock … | Clock …
    kept                                  | segment               | segment | segment
    a capture                    greeting and names, as they stood here ^  segment   segment

The daemon's flight recorder does a like job. It is not used here because all runtimes share its
room, it ends with its daemon, and each replay would be work for the daemon.
"""

import contextlib
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import zstandard

from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.connection import Received
from protocol.declared import Declared
from protocol.errors import PeerError
from protocol.framing import TimelineRun

_SEGMENT_SIZE = 1 << 20  # of the stream; a segment is sealed once it has passed this
# About what these cost in memory, beside their bytes.
_SEGMENT_WEIGHT = 1024
_WEIGHT_FOR_EACH_RUNTIME = 64
_DEPARTED_WEIGHT = 4096


class _Names:
    """What one runtime's timeline has declared, and how the stream introduces its packets."""

    def __init__(self, info: x.RuntimeInfo) -> None:
        self.declared = Declared(info)
        self._source: x.Source | None = None  # of its latest packets

    def add(self, source: x.Source, packets: TimelineRun | p.TimelineDirectory) -> None:
        self._source = source
        if isinstance(packets, p.TimelineDirectory):
            self.declared.begin(packets)
            return
        for packet in self.declared.pick(packets):
            with contextlib.suppress(PeerError):  # the timeline's reader reports it
                self.declared.read(packet)

    def restated(self) -> Iterator[bytes]:
        if self._source is None:
            return
        yield encode(replace(self._source, remembered=True))
        if self.declared.directory:
            yield encode(self.declared.directory)
        yield from self.declared.restated_packets()


@dataclass(slots=True)
class _Context:
    """What the packets at some place in a stream depend on."""

    clock: x.Clock = field(default=x.Clock(0, 0, 0))
    metadata: bytes = b""
    machine: bytes = b""
    directory: bytes = b""
    source: x.Source = field(default=x.Source(0))
    runtimes: dict[int, tuple[x.RuntimeInfo, _Names]] = field(default_factory=dict)
    refusals: dict[str, bytes] = field(default_factory=dict)  # by backend

    def copy(self) -> "_Context":
        return replace(self, runtimes=dict(self.runtimes), refusals=dict(self.refusals))

    def packets(self) -> Iterator[bytes]:
        yield self.metadata
        yield encode(self.clock)
        yield self.machine
        for info, _ in self.runtimes.values():
            yield encode(info)
        yield self.directory
        yield from self.refusals.values()
        for _, names in self.runtimes.values():
            yield from names.restated()
        yield encode(self.source)


@dataclass(frozen=True, slots=True)
class Segment:
    """Some whole packets of a stream."""

    context: _Context
    compressed: bytes
    weight: int  # in bytes of memory, with all that it keeps alive

    @property
    def start_ns(self) -> int:
        """The time of the last `Clock` before it."""
        return self.context.clock.monotonic_ns


class Excerpt:
    """Consecutive segments, as a stream of their own. Any thread may iterate over its bytes."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._opening = b"".join(segments[0].context.packets())
        self._compressed = [segment.compressed for segment in segments]

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain([self._opening], map(zstandard.decompress, self._compressed))


class History:
    """The past of one connection. After `trim`, its segments weigh `capacity` bytes at most."""

    def __init__(self, capacity: int) -> None:
        self.weight = 0
        self.forgotten_until_ns = 0  # what came before this may have been trimmed away
        self._capacity = capacity
        self._segments: deque[Segment] = deque()
        self._context = _Context()
        # Of the segment that is being filled. There is none until the greeting has ended.
        self._opening: _Context | None = None
        self._data = bytearray()
        self._extra_weight = 0
        self._compressor = zstandard.ZstdCompressor(level=1)

    @property
    def clock(self) -> x.Clock:
        """The latest that the daemon sent."""
        return self._context.clock

    def add(self, packet: Received, data: bytes) -> bool:
        """Takes a packet and its bytes. Returns whether it is time to `seal` a segment."""
        self._take_note(packet, data)
        if self._opening is None:
            if isinstance(packet, p.CounterDirectory):
                self._opening = self._context.copy()
            return False
        self._data += data
        return isinstance(packet, x.Clock) or len(self._data) >= _SEGMENT_SIZE

    def seal(self) -> Segment | None:
        """Makes a segment of what was added since the last, if anything was."""
        if self._opening is None or not self._data:
            return None
        # The compressor's own result keeps the room that it might have needed, so it is copied.
        compressed = bytes(memoryview(self._compressor.compress(self._data)))
        weight = len(compressed) + self._extra_weight + _SEGMENT_WEIGHT
        weight += _WEIGHT_FOR_EACH_RUNTIME * len(self._opening.runtimes)
        segment = Segment(self._opening, compressed, weight)
        self._segments.append(segment)
        self.weight += weight
        self._opening = self._context.copy()
        self._data = bytearray()
        self._extra_weight = 0
        return segment

    def trim(self) -> None:
        """Forgets the oldest segments, until the rest fit."""
        while self.weight > self._capacity:
            self.weight -= self._segments.popleft().weight
            next_ns = self._segments[0].start_ns if self._segments else self.clock.monotonic_ns
            self.forgotten_until_ns = next_ns

    def since(self, time_ns: int) -> list[Segment]:
        """The segments that hold all that happened from a time on, as far as it is kept."""
        found: list[Segment] = []
        for segment in reversed(self._segments):
            if found and segment.start_ns < found[-1].start_ns <= time_ns:
                break
            found.append(segment)
        return found[::-1]

    def _take_note(self, packet: Received, data: bytes) -> None:
        context = self._context
        match packet:
            case TimelineRun() | p.TimelineDirectory():
                if context.source.runtime in context.runtimes:
                    _, names = context.runtimes[context.source.runtime]
                    names.add(context.source, packet)
            case x.Source():
                context.source = packet
            case x.Clock():
                context.clock = packet
            case p.Metadata():
                context.metadata = data
            case x.Machine():
                context.machine = data
            case p.CounterDirectory():
                self._extra_weight += len(context.directory)  # older segments still refer to it
                context.directory = data
            case x.RuntimeInfo():
                known = context.runtimes.get(packet.id)
                context.runtimes[packet.id] = (packet, known[1] if known else _Names(packet))
                self._extra_weight += len(data)
            case x.RuntimeLeft() if packet.id in context.runtimes:
                self._remove_runtime(packet.id)
            case x.Refusal(reason=""):
                context.refusals.pop(packet.backend, None)
            case x.Refusal():
                context.refusals[packet.backend] = data

    def _remove_runtime(self, runtime_id: int) -> None:
        info, names = self._context.runtimes.pop(runtime_id)
        self._extra_weight += _DEPARTED_WEIGHT + names.declared.structure.size
        # Its backends' names start with its own, which ends in a number.
        is_its_own = re.compile(re.escape(info.name) + r"(?!\d)").match
        for backend in list(filter(is_its_own, self._context.refusals)):
            del self._context.refusals[backend]
