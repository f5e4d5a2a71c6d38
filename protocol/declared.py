"""Follows what one runtime's timeline declares, so that it can be told to whoever missed it."""

from collections.abc import Iterator

from protocol.extension import RuntimeInfo
from protocol.framing import TimelineRun
from protocol.layouts import USUAL_THREAD_ID_SIZE
from protocol.packets import HEADER_SIZE, ByteOrder, TimelineDirectory
from protocol.producer import Ability, Producer
from protocol.sifting import Sifter
from protocol.structure import Structure
from protocol.timeline import decode_records, guess_thread_id_size


class Declared:
    """All that a timeline has declared. It only grows, so the latest always serves."""

    def __init__(self, info: RuntimeInfo) -> None:
        self.order: ByteOrder = ">" if info.big_endian else "<"
        self.structure = Structure()
        self.directory: TimelineDirectory | None = None
        self._marked = Producer.from_info(info).can(Ability.MARKS)
        self.sifter = Sifter(self.structure, self.order, self._marked)

    def begin(self, directory: TimelineDirectory) -> None:
        """Takes the directory with which a timeline starts."""
        self.directory = directory
        self.sifter.begin()

    def pick(self, run: TimelineRun) -> Iterator[bytes]:
        """Yields the packets to `read`. That can wait only if the sifter `knows_vocabulary`."""
        if self.sifter.may_pick_from(run):
            yield from filter(self.sifter.picks, run.packets())

    def read(self, packet: bytes) -> None:
        """Decodes a picked packet into the structure, or raises `PeerError`."""
        body = packet[HEADER_SIZE:]
        try:
            self.structure.read(decode_records(body, self.order, self._thread_id_size(body)))
        finally:
            self.sifter.learn()

    def restated_packets(self) -> Iterator[bytes]:
        """Says the structure again. The directory, if there is one, must go before."""
        return self.structure.restated_packets(self.order, self._marked)

    def _thread_id_size(self, body: bytes) -> int:
        if self.directory:
            size: int | None = self.directory.thread_id_size
        else:
            size = guess_thread_id_size(body, self.order)
        return size or USUAL_THREAD_ID_SIZE
