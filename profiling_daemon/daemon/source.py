"""One runtime's timeline as the daemon knows it: whose it is, its clock, and its structure.

The runtimes' part fills a `TimelineSource`, and the clients' part reads it.

Timeline packets are relayed undecoded. But a producer declares its networks only once, and a client
that joins later needs their names. So the few packets that may declare something are picked out, by
the rule in `protocol/sifting.py`. They are decoded later, so that reading never waits for that.

    packets --sift--> undigested --digest--> structure --restated--> a client, or the journal
"""

import functools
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
from protocol.layouts import EVENT, RELATIONSHIP
from protocol.packets import HEADER_SIZE, ByteOrder, TimelineDirectory
from protocol.producer import Ability, Producer
from protocol.sifting import Sifter
from protocol.structure import Structure
from protocol.timeline import Link, decode_records, guess_thread_id_size

# Copying or encrypting a piece is one call into C, which the lookout cannot interrupt.
_PACKETS_IN_PIECE = 32
_THREAD_ID_SIZES = (4, 8)
_USUAL_THREAD_ID_SIZE = 8


class TimelineSource:
    """`on_malformed` is given the cause when a picked packet cannot be decoded."""

    def __init__(
        self, info: RuntimeInfo, lineage: Lineage | None, on_malformed: Callable[[str], None]
    ) -> None:
        self.info = info
        self.lineage = lineage  # None for a plug-in
        self.clock = RuntimeClock()
        self.structure = Structure()
        self.directory: TimelineDirectory | None = None
        self.started = False  # it has sent timeline messages
        self.undigested_bytes = 0
        self._order: ByteOrder = ">" if info.big_endian else "<"
        self._marked = Producer.from_info(info).can(Ability.MARKS)
        self._sifter = Sifter(self.structure, self._order, self._marked)
        self._on_malformed: Callable[[str], None] | None = on_malformed
        self._undigested: deque[bytes] = deque()
        self._pieces: list[bytes] = []  # the last restatement
        self._size_when_restated = 0

    @property
    def expects_structure(self) -> bool:
        """Whether the next packets are likely to go on with a structure that has begun."""
        return self._sifter.expects_structure

    def detach(self) -> None:
        """Lets go of a runtime that has left. The source lives on in the flight recorder."""
        self._on_malformed = None
        self.clock.on_ruled_out = None

    def begin(self, directory: TimelineDirectory) -> None:
        """Takes the directory with which a timeline starts."""
        self.directory = directory
        self._sifter.begin()

    def declares(self, data: bytes) -> bool:
        """Whether bytes, framed or not, seem to declare a layer or a network."""
        return self._sifter.declares(data)

    def declares_layer(self, data: bytes) -> bool:
        """A quicker `declares`, which may miss a network that has no layer yet."""
        return self._sifter.declares_layer(data)

    def sift(self, run: TimelineRun) -> bytes:
        """Remembers the packets that may declare structure, and returns them."""
        if not self._sifter.may_pick_from(run):
            return b""
        picked = []
        for packet in run.packets():
            if self._sifter.picks(packet):
                picked.append(packet)
                self.remember(packet)
        return b"".join(picked)

    def remember(self, packet: bytes) -> None:
        """Queues a packet for `digest`."""
        self._undigested.append(packet)
        self.undigested_bytes += len(packet)
        if not self._sifter.knows_vocabulary:  # it needs that to judge the next packet
            self.digest()

    def digest(self) -> None:
        """Decodes the oldest packet that waits into the structure."""
        packet = self._undigested.popleft()
        self.undigested_bytes -= len(packet)
        body = packet[HEADER_SIZE:]
        try:
            self.structure.read(decode_records(body, self._order, self._thread_id_size(body)))
        except PeerError as error:
            if self._on_malformed:
                self._on_malformed(f"malformed TimelineMessages: {error}")
        self._sifter.learn()

    def restated(self) -> bytes:
        """Returns packets that tell a newcomer everything declared so far."""
        return b"".join(self.restated_in_pieces())

    def restated_in_pieces(self) -> list[bytes]:
        """Returns the same, as runs of whole packets that are each quick to write."""
        while self.undigested_bytes:
            self.digest()
        if self._size_when_restated != self.structure.size:
            packets = self.structure.restated_packets(self._order, self._marked)
            self._pieces = []
            while True:
                piece = b"".join(itertools.islice(packets, _PACKETS_IN_PIECE))
                if not piece:
                    break
                self._pieces.append(piece)
            self._size_when_restated = self.structure.size
        opening = [encode(self.directory)] if self.directory else []
        return opening + self._pieces

    def check_clock(self, run: TimelineRun) -> bool:
        """Shows the clock the run's latest timestamp, and says whether there was one.

        An execution ends with an event and a link to it, so only the ends of packets are read.
        """
        sizes = (self.directory.thread_id_size,) if self.directory else _THREAD_ID_SIZES
        for size in sizes:
            ending = _execution_ending(self._order, size)
            for end in reversed(run.ends):
                if end < ending.size:
                    break
                fields = ending.unpack_from(run.data, end - ending.size)
                first_id, timestamp, event, second_id, link, tail = fields
                is_event_and_link = first_id == EVENT.id and second_id == RELATIONSHIP.id
                if is_event_and_link and link == Link.EXECUTION and tail == event:
                    self.clock.observe(timestamp)
                    return True
        return False

    def _thread_id_size(self, body: bytes) -> int:
        if self.directory:
            size: int | None = self.directory.thread_id_size
        else:
            size = guess_thread_id_size(body, self._order)
        return size or _USUAL_THREAD_ID_SIZE


@functools.lru_cache(maxsize=8)
def _execution_ending(order: ByteOrder, thread_id_size: int) -> struct.Struct:
    event = EVENT.format(thread_id_size, only=("id", "timestamp", "guid"))
    link = RELATIONSHIP.format(only=("id", "link", "tail"))
    return struct.Struct(order + event + link)
