"""Moves timestamps to `CLOCK_MONOTONIC_RAW`, on which gatord expects them. The library reads `CLOCK_MONOTONIC`."""

import dataclasses
import time

from protocol import packets as p
from protocol.codec import decode, encode, with_header
from protocol.framing import Framer, TimelineRun
from protocol.timeline import Event, decode_records, encode_record

_TOLERANCE_NS = (
    10_000  # the clocks drift apart, but a new offset changes the length of any span that is open
)
_LATEST = 2**64 - 1


class RawClock:
    def __init__(self) -> None:
        self._offset_ns = _measure_offset()

    def restamp(self, data: bytes) -> bytes:
        """Takes whole packets. Those without timestamps pass unchanged."""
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
                packets.append(
                    encode(dataclasses.replace(capture, timestamp=self._convert(capture.timestamp)))
                )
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
        return min(max(timestamp + self._offset_ns, 0), _LATEST)


def _measure_offset() -> int:
    """A delay between the two readings makes it too small, so the largest of a few is the best."""
    return max(
        time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) - time.monotonic_ns() for _ in range(3)
    )
