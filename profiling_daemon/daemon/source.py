"""One runtime's timeline as the daemon knows it: whose it is, its clock, and the structure declared so far."""

import itertools
import struct
from collections import deque
from collections.abc import Callable

from profiling_daemon.daemon.clock import RuntimeClock
from profiling_daemon.daemon.lineage import Lineage
from protocol.codec import encode
from protocol.errors import PeerError
from protocol.extension import RuntimeInfo
from protocol.framing import TimelineRun
from protocol.packets import HEADER_SIZE, ByteOrder, TimelineDirectory
from protocol.structure import Structure
from protocol.timeline import (
    Link,
    decode_records,
    encode_record,
    guess_thread_id_size,
    pack_records,
)

# The end of a structure may name no layer, so the packets that follow one are decoded too: up to the next inference
# and some beyond it, since that inference may be another thread's.
_PACKETS_BEFORE_INFERENCE = 1024
_PACKETS_AFTER_INFERENCE = 64
_PACKETS_IN_PIECE = (
    32  # copying or encrypting a piece is one call into C, which the lookout cannot interrupt
)
_DECLARATION_OF_LAYER = b"layer\0\0\0"


class TimelineSource:
    """`sift` only picks packets out. They are decoded later, by `digest`, so that reading never waits for it."""

    def __init__(
        self, info: RuntimeInfo, lineage: Lineage | None, on_malformed: Callable[[str], None]
    ) -> None:
        self.info = info
        self.lineage = lineage
        self.clock = RuntimeClock()
        self.structure = Structure()
        self.directory: TimelineDirectory | None = None
        self.started = False  # it has sent messages
        self.expected = 0  # packets still to be decoded whatever they hold
        self.undigested_bytes = 0
        self._order: ByteOrder = ">" if info.big_endian else "<"
        self._on_malformed: Callable[[str], None] | None = on_malformed
        self._undigested: deque[bytes] = deque()
        self._needles = [_DECLARATION_OF_LAYER]
        self._inference: bytes | None = None
        self._pieces: list[bytes] = []
        self._size_in_pieces = 0  # the structure's, when it was last restated

    def detach(self) -> None:
        """It lives on in the flight recorder, and must not keep its runtime in memory."""
        self._on_malformed = self.clock.on_ruled_out = None

    def begin(self, directory: TimelineDirectory) -> None:
        self.directory = directory
        self.expected = _PACKETS_BEFORE_INFERENCE

    def declares(self, data: bytes) -> bool:
        """Whether it declares a layer or a network. For short needles, `rfind` is thrice as fast as `in`."""
        return max(map(data.rfind, self._needles)) >= 0

    def declares_layer(self, data: bytes) -> bool:
        return data.rfind(self._needles[0]) >= 0

    def sift(self, run: TimelineRun) -> bytes:
        """The packets that may declare structure."""
        if not self.expected and not self.declares(run.data):
            return b""
        kept = []
        for packet in run.packets():
            if self.declares(packet):
                self.expected = _PACKETS_BEFORE_INFERENCE
            elif not self.expected:
                continue
            self.expected -= 1
            if self._inference and self._inference in packet:
                self.expected = min(self.expected, _PACKETS_AFTER_INFERENCE)
            kept.append(packet)
            self.remember(packet)
        return b"".join(kept)

    def remember(self, packet: bytes) -> None:
        self._undigested.append(packet)
        self.undigested_bytes += len(packet)
        if self._inference is None:  # nothing can be searched for until the vocabulary is known
            self.digest()

    def digest(self) -> None:
        """Decodes the oldest packet that waits."""
        body = self._undigested.popleft()[HEADER_SIZE:]
        self.undigested_bytes -= HEADER_SIZE + len(body)
        size = (
            self.directory.thread_id_size
            if self.directory
            else guess_thread_id_size(body, self._order)
        )
        try:
            self.structure.read(decode_records(body, self._order, size or 8))
        except PeerError as error:
            if self._on_malformed:
                self._on_malformed(f"malformed TimelineMessages: {error}")
        guids = {
            word: struct.pack(self._order + "Q", guid)
            for word, guid in self.structure.words.items()
        }
        if (
            "layer" in guids and "type" in guids
        ):  # a label link ends with its tail and its attribute
            self._needles = [
                guids[word] + guids["type"] for word in ("layer", "network") if word in guids
            ]
        self._inference = guids.get("inference")

    def restated(self) -> bytes:
        """Packets that tell a newcomer everything declared so far."""
        return b"".join(self.restated_in_pieces())

    def restated_in_pieces(self) -> list[bytes]:
        """The same, as runs of whole packets that are each quick to write."""
        while self.undigested_bytes:
            self.digest()
        if self._size_in_pieces != self.structure.size:
            records = (encode_record(record, self._order) for record in self.structure.restate())
            packets = pack_records(records)
            self._pieces = []
            while piece := b"".join(itertools.islice(packets, _PACKETS_IN_PIECE)):
                self._pieces.append(piece)
            self._size_in_pieces = self.structure.size
        return ([encode(self.directory)] if self.directory else []) + self._pieces

    def check_clock(self, run: TimelineRun) -> bool:
        """An execution ends with an event and a link to it, so a timestamp can be had without decoding the rest."""
        for size in [self.directory.thread_id_size] if self.directory else [4, 8]:
            tail = struct.Struct(f"{self._order}IQ{size}xQII16xQ8x")
            for end in reversed(run.ends):
                if end >= tail.size:
                    event, timestamp, guid, relationship, link, linked = tail.unpack_from(
                        run.data, end - tail.size
                    )
                    if (event, relationship, link, linked) == (4, 3, Link.EXECUTION, guid):
                        self.clock.observe(timestamp)
                        return True
        return False
