"""The queue of what waits for one client.

A slow client must never hold up a runtime, nor miss anything without being told. So past a limit
the oldest timeline packets are dropped and counted, while everything else keeps its place.

Items enter `_newer`. To make room, its front is taken off: timeline packets there turn into one
loss, and other items move to `_older`, so that none is looked at twice. `_older` is sent first.

    put     values  timeline-1  timeline-2  values  timeline-3     with room for one timeline
    taken   values  Gap(2 packets)  the structure again  values  timeline-3
"""

from collections import deque
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from profiling_daemon.daemon.source import TimelineSource
from protocol.codec import encode
from protocol.extension import TOO_SLOW, Gap, Source

_JOINED_SIZE = 64 << 10  # small packets share an item, up to this size
_ITEM_SIZE = 128  # what an item costs in memory beside its bytes


@dataclass(slots=True)
class _QueuedTimeline:
    source: TimelineSource
    data: bytes
    packets: int = 0  # counted only if it may be dropped
    droppable: bool = False
    remembered: bool = False  # it restates structure


@dataclass(slots=True)
class _PendingGap:
    """A gap that has yet to be sent. Until then, later losses of its kind are added to it."""

    source: TimelineSource
    cause: str
    weight: int  # in bytes of memory, with the structure that it keeps alive
    bytes: int = 0
    packets: int = 0


_Item = bytearray | _QueuedTimeline | _PendingGap


class Outbox:
    """`timeline_limit` bounds `timeline_bytes`. The caller must watch `lasting_bytes` itself."""

    def __init__(self, timeline_limit: int) -> None:
        self.timeline_bytes = 0  # the memory of what may be dropped
        self.lasting_bytes = 0  # the memory of all the rest
        self.dropped_bytes = 0
        self.dropped_packets = 0
        self._limit = timeline_limit
        self._older: deque[_Item] = deque()  # nothing here may be dropped
        self._newer: deque[_Item] = deque()
        self._losses: dict[tuple[TimelineSource, str], _PendingGap] = {}
        self._announced: Source | None = None  # the last that was sent
        # For each runtime, a hash of the structure that followed its last gap.
        self._restated: WeakKeyDictionary[TimelineSource, int] = WeakKeyDictionary()

    def put(self, data: bytes) -> None:
        """Queues whole packets that belong to no timeline. They are never dropped."""
        self.lasting_bytes += len(data)
        last = self._newer[-1] if self._newer else None
        if type(last) is bytearray and len(last) < _JOINED_SIZE:
            last += data
        else:
            self._newer.append(bytearray(data))
            self.lasting_bytes += _ITEM_SIZE

    def put_lasting(self, source: TimelineSource, data: bytes, remembered: bool) -> None:
        """Queues timeline packets that are never dropped."""
        self._newer.append(_QueuedTimeline(source, data, remembered=remembered))
        self.lasting_bytes += len(data) + _ITEM_SIZE

    def put_structure(self, source: TimelineSource) -> None:
        """Queues all that a runtime has declared so far."""
        for piece in source.restated_in_pieces():
            self.put_lasting(source, piece, remembered=True)

    def put_timeline(self, source: TimelineSource, data: bytes, packets: int) -> None:
        """Queues timeline packets, and drops the oldest if there are then too many."""
        self._newer.append(_QueuedTimeline(source, data, packets, droppable=True))
        self.timeline_bytes += len(data) + _ITEM_SIZE
        while self.timeline_bytes > self._limit:
            item = self._newer.popleft()
            if isinstance(item, _QueuedTimeline) and item.droppable:
                self.timeline_bytes -= len(item.data) + _ITEM_SIZE
                self.dropped_bytes += len(item.data)
                self.dropped_packets += item.packets
                self._count_loss(self._older, item.source, TOO_SLOW, len(item.data), item.packets)
            else:
                self._older.append(item)

    def put_gap(self, source: TimelineSource, cause: str, size: int, packets: int) -> None:
        """Queues the news of a loss that happened elsewhere."""
        self._count_loss(self._newer, source, cause, size, packets)

    def take(self, size: int) -> bytes:
        """Removes and returns whole packets, until they pass `size` bytes or run out."""
        parts: list[bytes] = []
        while size > 0 and (self._older or self._newer):
            queue = self._older or self._newer
            item = queue.popleft()
            if isinstance(item, bytearray):
                self.lasting_bytes -= len(item) + _ITEM_SIZE
                parts.append(bytes(item))
            elif isinstance(item, _QueuedTimeline):
                if item.droppable:
                    self.timeline_bytes -= len(item.data) + _ITEM_SIZE
                else:
                    self.lasting_bytes -= len(item.data) + _ITEM_SIZE
                self._announce_source(parts, item.source, item.remembered)
                parts.append(item.data)
            else:
                self._report_loss(parts, item)
            size -= len(parts[-1])
        return b"".join(parts)

    def _count_loss(
        self, queue: deque[_Item], source: TimelineSource, cause: str, size: int, packets: int
    ) -> None:
        loss = self._losses.get((source, cause))
        if loss is None:
            loss = _PendingGap(source, cause, weight=_ITEM_SIZE + source.structure.size)
            self._losses[source, cause] = loss
            self.lasting_bytes += loss.weight
            queue.append(loss)
        loss.bytes += size
        loss.packets += packets

    def _report_loss(self, parts: list[bytes], loss: _PendingGap) -> None:
        """Sends a gap. Structure may have been dropped too, so that follows if it has changed."""
        source = loss.source
        del self._losses[source, loss.cause]
        self.lasting_bytes -= loss.weight
        parts.append(encode(Gap(source.info.id, loss.cause, loss.bytes, loss.packets)))
        if loss.cause != TOO_SLOW:
            return
        pieces = source.restated_in_pieces()
        version = hash(tuple(hash(piece) for piece in pieces))
        if self._restated.get(source) != version:
            self._restated[source] = version
            for piece in reversed(pieces):
                self._older.appendleft(_QueuedTimeline(source, piece, remembered=True))
                self.lasting_bytes += len(piece) + _ITEM_SIZE

    def _announce_source(
        self, parts: list[bytes], source: TimelineSource, remembered: bool
    ) -> None:
        """Says whose timeline follows, unless the client knows that already."""
        announcement = Source(source.info.id, source.clock.offset_ns, remembered)
        if announcement != self._announced:
            self._announced = announcement
            parts.append(encode(announcement))
