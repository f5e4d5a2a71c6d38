"""Timelines of any length, made by repeating one real inference with later GUIDs and times."""

import tempfile
import time
from pathlib import Path

import numpy as np

import protocol as p
from protocol.timeline import STATIC
from tests.peers import packets_of
from tests.synthetic import write_inferences

LAYERS = ("input", "conv1", "relu1", "pool1", "fc1", "softmax", "output")


def _encode(packets):
    bodies = (b"".join(p.encode_record(record, "<", 4) for record in records) for records in packets)
    return b"".join(p.encode(p.TimelineMessages(body)) for body in bodies)


def _shifted(record, first, guids, nanoseconds):
    def move(guid):
        return guid + guids if first <= guid < STATIC else guid

    match record:
        case p.Entity(guid):
            return p.Entity(move(guid))
        case p.Relationship(link, guid, head, tail, attribute):
            return p.Relationship(link, move(guid), move(head), move(tail), attribute)
        case p.Event(timestamp, thread, guid):
            return p.Event(timestamp + nanoseconds, thread, move(guid))
    return record


class Loop:
    """A stream is `opening`, `directory`, `structure` and inferences, of which the first starts at `start_ns`."""

    def __init__(self, start_ns=10**12, period_ns=200_000):
        packets = packets_of("conv.pipe")
        self.opening, self.directory, self.structure = b"".join(packets[:2]), packets[2], b"".join(packets[3:5])
        inference = [p.decode_records(packet[8:], "<", 4) for packet in packets[5:8]]
        guids = [r.guid for records in inference for r in records if r.guid < STATIC]
        origin = min(r.timestamp for records in inference for r in records if isinstance(r, p.Event))

        def words(number):
            shift = min(guids), number * len(guids), start_ns - origin + number * period_ns
            return np.frombuffer(_encode([[_shifted(r, *shift) for r in rs] for rs in inference]), np.uint32)

        self._first = words(0)
        self._count = 0
        self._fields = np.flatnonzero(words(1) != self._first)
        self._fields = self._fields[~np.isin(self._fields - 1, self._fields)]  # a carry into the high word
        self._steps = self._longs(words(1)) - self._longs(self._first)

    def inferences(self, count):
        rows = np.tile(self._first, (count, 1))
        values = self._longs(self._first) + np.arange(self._count, self._count + count)[:, None] * self._steps
        rows[:, self._fields], rows[:, self._fields + 1] = values & 0xFFFF_FFFF, values >> 32
        self._count += count
        return rows.tobytes()

    def _longs(self, words):
        return words[self._fields].astype(np.int64) | words[self._fields + 1].astype(np.int64) << 32


class Player:
    """Sends a loop through a fake runtime. `sent` counts the bytes of its timeline."""

    def __init__(self, runtime):
        self.loop = Loop(time.monotonic_ns() - 5 * 10**9)
        self._runtime = runtime
        runtime.send(self.loop.directory, self.loop.structure)
        self.sent = len(p.encode(p.TimelineDirectory(4)) + self.loop.structure)

    def infer(self, count):
        self._runtime.send(data := self.loop.inferences(count))
        self.sent += len(data)


def wide_network(layers):
    """The timeline of one inference whose layers each have a name of their own, as the Python library sends it."""
    with tempfile.TemporaryDirectory() as folder:
        path = write_inferences(Path(folder, "wide"), [[(f"layer {number}", 1000) for number in range(layers)]])
        stream = path.read_bytes()
    metadata = next(p.Host().framer.feed(stream))
    return stream[len(metadata.data) :]
