"""Cuts a byte stream into packets."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from protocol.codec import encode, with_header
from protocol.errors import PeerError, SequenceNumbersError
from protocol.extension import AllNotes, CountedSince, Flushed, Goodbye, OwnTimeline, Refusal
from protocol.packets import HEADER_SIZE, MAGIC, ByteOrder, Header

MAX_PACKET_SIZE = 1 << 20  # of a body from a runtime: 256 times what Arm NN sends
# Of a body from the daemon, whose directory holds every runtime's.
MAX_DAEMON_PACKET_SIZE = 64 << 20

_TIMELINE_FAMILY = 1
_MAX_TIMELINE_LENGTH = 0xFF_FFFF
_HAS_SEQUENCE_NUMBER = 1 << 24  # a flag above the length of a timeline packet
_MESSAGES = int(Header.TIMELINE_MESSAGES)
_WORDS = {order: struct.Struct(order + "II") for order in "<>"}
_ORDER_OF_MAGIC: dict[bytes, ByteOrder] = {
    MAGIC.to_bytes(4, "little"): "<",
    MAGIC.to_bytes(4, "big"): ">",
}
# What a target sends, with the shortest body and the steps in which it grows. Counter values often
# look like a header
# followed by a length of 0, so the header alone proves little.
_SHORTEST_BODIES = {
    Header.METADATA: (40, 1),
    Header.COUNTER_DIRECTORY: (24, 1),
    Header.PERIODIC_SELECTION: (4, 2),
    Header.JOB_SELECTION: (8, 2),
    Header.TIMELINE_DIRECTORY: (7, 1),
    Header.TIMELINE_MESSAGES: (0, 4),
    Header.PERIODIC_CAPTURE: (8, 6),
    Header.PRE_JOB_CAPTURE: (16, 6),
    Header.POST_JOB_CAPTURE: (16, 6),
} | {
    int.from_bytes(shortest[:4], "little"): (len(shortest) - HEADER_SIZE, 1)
    for shortest in map(
        encode,
        [
            OwnTimeline(),
            Flushed(True),
            Refusal("", ""),
            Goodbye(""),
            CountedSince(0, ()),
            AllNotes(()),
        ],
    )
}


@dataclass(slots=True)
class Frame:
    """One packet as it arrived, header included."""

    header: int
    data: bytes

    @property
    def body(self) -> bytes:
        return self.data[HEADER_SIZE:]


@dataclass(slots=True)
class TimelineRun:
    """Consecutive timeline messages packets, left whole and undecoded.

    Their headers are always little-endian.
    """

    data: bytes
    ends: list[int]  # where each packet ends in `data`

    def packets(self) -> Iterator[bytes]:
        start = 0
        for end in self.ends:
            yield self.data[start:end]
            start = end


class Framer:
    """With no `order`, the stream must open with metadata, whose magic gives it."""

    def __init__(self, order: ByteOrder | None = None, limit: int = MAX_PACKET_SIZE) -> None:
        self.order = order
        self.limit = limit
        self._partial = bytearray()
        self._needed = HEADER_SIZE if order else HEADER_SIZE + 4

    @property
    def pending(self) -> int:
        """Bytes of an unfinished packet."""
        return len(self._partial)

    def feed(self, data: bytes) -> Iterator[Frame | TimelineRun]:
        """Yields the packets that `data` completes.

        After a `PeerError` the stream cannot be followed.
        """
        if self._partial or len(data) < self._needed:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data = bytes(self._partial)
            self._partial = bytearray()
        if self.order is None:
            if data[:4] != bytes(4) or data[8:12] not in _ORDER_OF_MAGIC:
                raise PeerError("the stream does not start with PIPE metadata")
            self.order = _ORDER_OF_MAGIC[data[8:12]]
        words = _WORDS[self.order].unpack_from
        position = 0
        size = len(data)
        self._needed = HEADER_SIZE
        while size - position >= HEADER_SIZE:
            header, length = words(data, position)
            may_start_run = header == _MESSAGES and self.order == "<"
            run = self._run(data, position) if may_start_run else None
            if run:
                position += len(run.data)
                yield run
                continue
            header, length = self._checked(header, length)
            end = position + HEADER_SIZE + length
            if end > size:
                self._needed = HEADER_SIZE + length
                break
            if header == _MESSAGES:
                yield TimelineRun(
                    with_header(header, data[position + HEADER_SIZE : end]), [end - position]
                )
            else:
                yield Frame(header, data[position:end])
            position = end
        if position < size:
            self._partial += data[position:]

    def _checked(self, header: int, length: int) -> tuple[int, int]:
        if header >> 26 == _TIMELINE_FAMILY:
            if length & _HAS_SEQUENCE_NUMBER:
                raise SequenceNumbersError("timeline packets with sequence numbers are unsupported")
            header &= ~0xFF  # the low byte is a stream id
            length &= _MAX_TIMELINE_LENGTH
        if length > self.limit:
            raise PeerError(f"a packet announces {length} bytes, and the limit is {self.limit}")
        return header, length

    def _run(self, data: bytes, start: int) -> TimelineRun | None:
        """The hot loop, through which nearly every packet of a busy runtime passes."""
        view = memoryview(data)[start:]
        words = _WORDS["<"].unpack_from
        limit = min(self.limit, _MAX_TIMELINE_LENGTH)
        size = len(view)
        ends = []
        position = 0
        last = size - HEADER_SIZE
        while position <= last:
            header, length = words(view, position)
            position += length + 8
            if header != _MESSAGES or length > limit or position > size:
                break
            ends.append(position)
        return TimelineRun(data[start : start + ends[-1]], ends) if ends else None


def first_boundary(data: bytes, order: ByteOrder) -> int:
    """Where whole packets begin in `data`, which may start inside a target's packet but ends at the
    end of one.

    PIPE has no sync marker. An offset is trusted if plausible headers chain from it exactly to the
    end.
    """
    words = _WORDS[order]
    openings = {
        header: re.escape(words.pack(header, 0)[:4]) + b"...." for header in _SHORTEST_BODIES
    }
    openings[Header.METADATA] += re.escape(words.pack(MAGIC, 0)[:4])  # zeros are everywhere
    pattern = re.compile(b"(?=%b)" % b"|".join(openings.values()), re.DOTALL)
    chained = {len(data)}
    for start in reversed([match.start() for match in pattern.finditer(data)]):
        header, length = words.unpack_from(data, start)
        shortest, step = _SHORTEST_BODIES[header]
        if (
            length >= shortest
            and (length - shortest) % step == 0
            and start + HEADER_SIZE + length in chained
        ):
            chained.add(start)
    return min(chained)
