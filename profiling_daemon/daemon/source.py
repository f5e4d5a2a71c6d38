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
from protocol.declared import Declared
from protocol.errors import PeerError
from protocol.extension import RuntimeInfo
from protocol.framing import TimelineRun
from protocol.layouts import EVENT, RELATIONSHIP
from protocol.packets import ByteOrder, TimelineDirectory
from protocol.timeline import Link

# Copying or encrypting a piece is one call into C, which the lookout cannot interrupt.
_PACKETS_IN_PIECE = 32
_THREAD_ID_SIZES = (4, 8)


class TimelineSource:
    """`on_malformed` is given the cause when a picked packet cannot be decoded."""

    def __init__(
        self, info: RuntimeInfo, lineage: Lineage | None, on_malformed: Callable[[str], None]
    ) -> None:
        self.info = info
        self.lineage = lineage  # None for a plug-in
        self.clock = RuntimeClock()
        self.started = False  # it has sent timeline messages
        self.undigested_bytes = 0
        self._declared = Declared(info)
        self._sifter = self._declared.sifter
        self.structure = self._declared.structure
        self._on_malformed: Callable[[str], None] | None = on_malformed
        self._undigested: deque[bytes] = deque()
        self._pieces: list[bytes] = []  # the last restatement
        self._size_when_restated = 0

    @property
    def directory(self) -> TimelineDirectory | None:
        return self._declared.directory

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
        self._declared.begin(directory)

    def declares(self, data: bytes) -> bool:
        """Whether bytes, framed or not, seem to declare a layer or a network."""
        return self._sifter.declares(data)

    def declares_layer(self, data: bytes) -> bool:
        """A quicker `declares`, which may miss a network that has no layer yet."""
        return self._sifter.declares_layer(data)

    def sift(self, run: TimelineRun) -> bytes:
        """Remembers the packets that may declare structure, and returns them."""
        picked = []
        for packet in self._declared.pick(run):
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
        try:
            self._declared.read(packet)
        except PeerError as error:
            if self._on_malformed:
                self._on_malformed(f"malformed TimelineMessages: {error}")

    def restated(self) -> bytes:
        """Returns packets that tell a newcomer everything declared so far."""
        return b"".join(self.restated_in_pieces())

    def restated_in_pieces(self) -> list[bytes]:
        """Returns the same, as runs of whole packets that are each quick to write."""
        while self.undigested_bytes:
            self.digest()
        if self._size_when_restated != self.structure.size:
            packets = self._declared.restated_packets()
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
            ending = _execution_ending(self._declared.order, size)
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


@functools.lru_cache(maxsize=8)
def _execution_ending(order: ByteOrder, thread_id_size: int) -> struct.Struct:
    event = EVENT.format(thread_id_size, only=("id", "timestamp", "guid"))
    link = RELATIONSHIP.format(only=("id", "link", "tail"))
    return struct.Struct(order + event + link)
