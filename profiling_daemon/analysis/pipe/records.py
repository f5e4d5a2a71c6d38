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
from typing import NamedTuple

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


class _Places(NamedTuple):
    """Where the records of each type start."""

    labels: Ints
    entities: Ints
    event_classes: Ints
    events: Ints
    links: dict[Link, Ints]
    unknown_links: Ints  # of a kind that PIPE does not have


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

        places, self.malformed_packets = self._find_records()
        self.labels = Labels(*self._columns(LABEL, places.labels, "guid", "length"))
        self.entities = Entities(*self._columns(ENTITY, places.entities, "guid"))
        self.event_classes = EventClasses(
            *self._columns(EVENT_CLASS, places.event_classes, "guid", "name")
        )
        self.events = Events(*self._columns(EVENT, places.events, "guid", "timestamp", "thread"))
        names = ("guid", "head", "tail", "attribute")
        self.links = {
            kind: Links(*self._columns(RELATIONSHIP, at, *names))
            for kind, at in places.links.items()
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
        if not len(at):
            return [at, *(no_ints() for _ in names)]
        # Copying whole records and splitting them is faster than fetching field by field.
        size = layout.size(self.thread_id_size)
        count = len(self._words) - size // WORD_SIZE + 1
        at_each_word = np.ndarray((count,), f"V{size}", self.data, strides=(WORD_SIZE,))
        records = at_each_word[at]
        columns = [at]
        for name in names:
            offset, width = _position(layout.id, name, self.thread_id_size)
            number = np.dtype(self.order + ("u4" if width == WORD_SIZE else "i8"))
            columns.append(records.getfield(number, offset * WORD_SIZE).astype(np.int64))
        return columns

    def _unchecked_word(self, layout: RecordLayout, at: Ints, name: str) -> Ints:
        """A 32-bit field of records that may be cut short by the end of the batch."""
        offset, _ = _position(layout.id, name, self.thread_id_size)
        return self._words.take(at + offset, mode="clip").astype(np.int64)

    def _find_records(self) -> tuple[_Places, Ints]:
        """Returns the places of the sound packets' records, and the other packets' numbers."""
        starts, overrun = self._walk()
        places = self._by_type(starts)
        if not len(overrun) and not len(places.unknown_links):
            return places, no_ints()
        malformed = np.union1d(overrun, self.packet_of(places.unknown_links))
        return self._by_type(starts[~np.isin(self.packet_of(starts), malformed)]), malformed

    def _by_type(self, starts: Ints) -> _Places:
        ids = self._words.take(starts)
        links = starts.compress(ids == RELATIONSHIP.id)
        kinds = self._unchecked_word(RELATIONSHIP, links, "link")
        return _Places(
            labels=starts.compress(ids == LABEL.id),
            entities=starts.compress(ids == ENTITY.id),
            event_classes=starts.compress(ids == EVENT_CLASS.id),
            events=starts.compress(ids == EVENT.id),
            links={kind: links.compress(kinds == kind.value) for kind in Link},
            unknown_links=links.compress(kinds > max(Link).value),
        )

    def _walk(self) -> tuple[Ints, Ints]:
        """Returns where records start, and the packets whose last record runs past their end."""
        words_by_id = np.array([*map(self.words_of, LAYOUTS), _UNKNOWN_RECORD_WORDS])
        starts = np.empty(len(self._words), np.int64)
        count = 0
        has_body = self.body_starts < self.packet_ends
        cursors = self.body_starts[has_body]
        ends = self.packet_ends[has_body]
        overrun_ends = [no_ints()]
        while len(cursors):
            starts[count : count + len(cursors)] = cursors
            count += len(cursors)
            ids = self._words.take(cursors)
            following = cursors + words_by_id.take(ids, mode="clip")
            labels = np.flatnonzero(ids == LABEL.id)
            if len(labels):
                lengths = self._unchecked_word(LABEL, cursors[labels], "length")
                following[labels] += _whole_words(lengths)
            cursors = following
            inside = cursors < ends
            if not inside.all():
                overrun_ends.append(ends[cursors > ends])
                cursors = cursors[inside]
                ends = ends[inside]
        overrun = np.searchsorted(self.packet_ends, np.concatenate(overrun_ends))
        return np.sort(starts[:count]), overrun


@functools.cache
def _position(record_id: int, name: str, thread_id_size: int) -> tuple[int, int]:
    """A field's offset in words, and its width in bytes."""
    layout = LAYOUTS[record_id]
    return layout.offset(name, thread_id_size) // WORD_SIZE, layout.width(name, thread_id_size)


def _whole_words(sizes: Ints) -> Ints:
    return (sizes + WORD_SIZE - 1) // WORD_SIZE
