"""Decodes thousands of timeline packets at once, into a column for each field.

Records vary in size, so each can be found only from the one before it. But packets are independent,
so a cursor stands in every packet, and all cursors advance by one record at each step:

    packet 1   [entity][link      ][event ]
    packet 2   [link      ][link      ]
    step        1       2   2       3

A batch thus takes as many NumPy steps as its longest packet has records. Every size is a multiple
of 4 bytes, so a record's place, `at`, is counted in 32-bit words from the start of the batch.

Tests hold the result equal to the schema's.
"""

import functools
from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.model import Ints
from profiling_daemon.analysis.pipe.tables import Rows, no_ints
from protocol.fields import decode_text
from protocol.layouts import ENTITY, EVENT, EVENT_CLASS, LABEL, LAYOUTS, RELATIONSHIP, RecordLayout
from protocol.packets import HEADER_SIZE, ByteOrder
from protocol.timeline import Link

WORD_SIZE = 4
_UNKNOWN_RECORD_WORDS = 1 << 40  # takes a cursor past the end of any packet


@dataclass
class Labels(Rows):
    at: Ints
    guid: Ints
    length: Ints  # of the text, in bytes

    @property
    def end(self) -> Ints:
        """The place of whatever follows each label."""
        return self.at + LABEL.size() // WORD_SIZE + _whole_words(self.length)


@dataclass
class Entities(Rows):
    at: Ints
    guid: Ints


@dataclass
class EventClasses(Rows):
    at: Ints
    guid: Ints
    name: Ints


@dataclass
class Links(Rows):
    at: Ints
    guid: Ints
    head: Ints
    tail: Ints
    attribute: Ints


@dataclass
class Events(Rows):
    at: Ints
    guid: Ints
    timestamp: Ints
    thread: Ints


class Records:
    """One batch. A packet that holds a malformed record is left out whole."""

    def __init__(self, data: bytes, ends: Ints, order: ByteOrder, thread_id_size: int) -> None:
        """`data` holds whole packets, which end at the byte offsets `ends`, each on a word."""
        self.data = data
        self.order: ByteOrder = order
        self.thread_id_size = thread_id_size
        self.packet_ends = ends // WORD_SIZE
        # Where each packet's first record stands.
        self.body_starts = np.append(0, self.packet_ends[:-1]) + HEADER_SIZE // WORD_SIZE
        self._words = np.frombuffer(data, order + "u4")
        # The 64-bit number that starts at each word.
        self._longs: Ints = np.ndarray(
            (len(self._words) - 1,), order + "i8", data, strides=(WORD_SIZE,)
        )

        places, self.malformed_packets = self._find_records()
        ids = self._words[places]
        self.labels = Labels(*self._columns(LABEL, places[ids == LABEL.id], "guid", "length"))
        self.entities = Entities(*self._columns(ENTITY, places[ids == ENTITY.id], "guid"))
        self.event_classes = EventClasses(
            *self._columns(EVENT_CLASS, places[ids == EVENT_CLASS.id], "guid", "name")
        )
        self.events = Events(
            *self._columns(EVENT, places[ids == EVENT.id], "guid", "timestamp", "thread")
        )
        links = places[ids == RELATIONSHIP.id]
        kinds = self._field(RELATIONSHIP, links, "link")
        names = ("guid", "head", "tail", "attribute")
        self.links = {
            kind: Links(*self._columns(RELATIONSHIP, links[kinds == kind], *names)) for kind in Link
        }

    def words_of(self, layout: RecordLayout) -> int:
        """The size of a record in words, without a label's text."""
        return layout.size(self.thread_id_size) // WORD_SIZE

    def texts(self, labels: Labels) -> list[str]:
        starts = labels.at * WORD_SIZE + LABEL.size()
        bounds = zip(starts.tolist(), (starts + labels.length).tolist(), strict=True)
        return [decode_text(self.data[start:end]) for start, end in bounds]

    def packet_of(self, at: Ints) -> Ints:
        return np.searchsorted(self.packet_ends, at, side="right")

    def _columns(self, layout: RecordLayout, at: Ints, *names: str) -> list[Ints]:
        """The records' places, and then each of the named fields."""
        return [at, *(self._field(layout, at, name) for name in names)]

    def _field(self, layout: RecordLayout, at: Ints, name: str) -> Ints:
        offset, width = _position(layout.id, name, self.thread_id_size)
        numbers = self._words if width == WORD_SIZE else self._longs
        return numbers[at + offset].astype(np.int64, copy=False)

    def _unchecked_word(self, layout: RecordLayout, at: Ints, name: str) -> Ints:
        """A 32-bit field of records that may be cut short by the end of the batch."""
        offset, _ = _position(layout.id, name, self.thread_id_size)
        return self._words.take(at + offset, mode="clip").astype(np.int64)

    def _find_records(self) -> tuple[Ints, Ints]:
        """Returns the places of the sound packets' records, and the other packets' numbers."""
        places, overrun = self._walk()
        links = places[self._words[places] == RELATIONSHIP.id]
        of_unknown_kind = links[self._unchecked_word(RELATIONSHIP, links, "link") > max(Link)]
        malformed = np.union1d(overrun, self.packet_of(of_unknown_kind))
        if len(malformed):
            places = places[~np.isin(self.packet_of(places), malformed)]
        return places, malformed

    def _walk(self) -> tuple[Ints, Ints]:
        """Returns where records start, and the packets whose last record runs past their end."""
        words_by_id = np.array([*map(self.words_of, LAYOUTS), _UNKNOWN_RECORD_WORDS])
        is_record = np.zeros(len(self._words), np.bool_)
        has_body = self.body_starts < self.packet_ends
        cursors = self.body_starts[has_body]
        ends = self.packet_ends[has_body]
        overrun_ends = [no_ints()]
        while len(cursors):
            is_record[cursors] = True
            ids = self._words[cursors]
            following = cursors + words_by_id.take(ids, mode="clip")
            is_label = ids == LABEL.id
            if is_label.any():
                lengths = self._unchecked_word(LABEL, cursors[is_label], "length")
                following[is_label] += _whole_words(lengths)
            cursors = following
            inside = cursors < ends
            if not inside.all():
                overrun_ends.append(ends[cursors > ends])
                cursors = cursors[inside]
                ends = ends[inside]
        overrun = np.searchsorted(self.packet_ends, np.concatenate(overrun_ends))
        return np.flatnonzero(is_record), overrun


@functools.cache
def _position(record_id: int, name: str, thread_id_size: int) -> tuple[int, int]:
    """A field's offset in words, and its width in bytes."""
    layout = LAYOUTS[record_id]
    return layout.offset(name, thread_id_size) // WORD_SIZE, layout.width(name, thread_id_size)


def _whole_words(sizes: Ints) -> Ints:
    return (sizes + WORD_SIZE - 1) // WORD_SIZE
