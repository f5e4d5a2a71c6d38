"""Moves timestamps from `CLOCK_MONOTONIC` to `CLOCK_MONOTONIC_RAW`, on which gatord expects them.

The library always reads the first clock, since it does not yet know who will get a span. For a host
that does not say `Hello`, each packet is decoded again and the clocks' difference is added.
"""

import dataclasses
import time

from protocol import packets as p
from protocol.codec import decode, encode, with_header
from protocol.framing import Framer, TimelineRun
from protocol.timeline import Event, decode_records, encode_record

# The clocks drift apart, but a new offset changes the length of any span that is open. So the
# offset is kept until it is this far out.
_TOLERANCE_NS = 10_000
_MAX_TIMESTAMP = 2**64 - 1


class RawClock:
    def __init__(self) -> None:
        self._offset_ns = _measure_offset()

    def restamp(self, data: bytes) -> bytes:
        """Converts the timestamps in whole packets. Packets without any pass unchanged."""
        offset_ns = _measure_offset()
        if abs(offset_ns - self._offset_ns) > _TOLERANCE_NS:
            self._offset_ns = offset_ns
        packets: list[bytes] = []
        for frame in Framer("<", len(data)).feed(data):
            if isinstance(frame, TimelineRun):
                packets += map(self._restamp_events, frame.packets())
            elif frame.header == p.Header.PERIODIC_CAPTURE:
                capture = decode(frame.header, frame.body, "<")
                assert isinstance(capture, p.PeriodicCapture)
                timestamp = self._convert(capture.timestamp)
                packets.append(encode(dataclasses.replace(capture, timestamp=timestamp)))
            else:
                packets.append(frame.data)
        return b"".join(packets)

    def _restamp_events(self, packet: bytes) -> bytes:
        records = []
        for record in decode_records(packet[p.HEADER_SIZE :]):
            if isinstance(record, Event):
                record = Event(self._convert(record.timestamp), record.thread, record.guid)
            records.append(encode_record(record))
        return with_header(p.Header.TIMELINE_MESSAGES, b"".join(records))

    def _convert(self, timestamp: int) -> int:
        return min(max(timestamp + self._offset_ns, 0), _MAX_TIMESTAMP)


def _measure_offset() -> int:
    """How far the raw clock is ahead.

    A delay between the two readings makes that too small, so the largest of a few is the best.
    """
    return max(
        time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) - time.monotonic_ns() for _ in range(3)
    )
