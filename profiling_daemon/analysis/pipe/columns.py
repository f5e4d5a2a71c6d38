"""Decodes thousands of timeline packets at once. Tests hold it equal to the schema."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from protocol.fields import decode_text
from protocol.packets import ByteOrder
from protocol.timeline import Link

Ints = NDArray[np.int64]  # GUIDs too: a static one is negative here
Mask = NDArray[np.bool_]

LABEL, ENTITY, EVENT_CLASS, RELATIONSHIP, EVENT = range(5)
NONE = np.iinfo(np.int64).max  # in place of a GUID that is not known
_TOO_LONG = 1 << 40
_LINK_WORDS = 10


def signed(guid: int) -> int:
    return guid - (guid >> 63 << 64)


def unsigned(guid: int) -> int:
    return int(guid) & (1 << 64) - 1


@dataclass(frozen=True, slots=True)
class Links:
    at: Ints  # each record's place in the batch, in words
    guid: Ints
    head: Ints
    tail: Ints
    attribute: Ints


@dataclass(frozen=True, slots=True)
class Events:
    at: Ints
    guid: Ints
    timestamp: Ints
    thread: Ints


class Records:
    """Whole packets, each a multiple of 4 bytes long. One that holds a malformed record is left out whole."""

    def __init__(self, data: bytes, ends: Ints, order: ByteOrder, thread_id_size: int) -> None:
        self.data = data
        self.ends = ends // 4
        self._words = np.frombuffer(data, order + "u4")
        self._longs: Ints = np.ndarray((len(self._words) - 1,), order + "i8", data, strides=(4,))
        event_words = 5 + thread_id_size // 4
        self.marked_event_words = (
            event_words + _LINK_WORDS
        )  # of an event with its link to an entity
        at, self.malformed = self._walk(np.array([4, 3, 5, _LINK_WORDS, event_words, _TOO_LONG]))
        kinds = self._words[at]
        self.labels, self.entities, self.event_classes = (
            at[kinds == kind] for kind in (LABEL, ENTITY, EVENT_CLASS)
        )
        links, events = at[kinds == RELATIONSHIP], at[kinds == EVENT]
        types = self._words[links + 1]
        self.links = {link: self._links(links[types == link]) for link in Link}
        thread = (
            self._words[events + 3].astype(np.int64)
            if thread_id_size == 4
            else self.long(events + 3)
        )
        self.events = Events(
            events, self.long(events + 3 + thread_id_size // 4), self.long(events + 1), thread
        )

    def long(self, at: Ints) -> Ints:
        return self._longs[at].astype(np.int64, copy=False)

    def text(self, label: int) -> str:
        start = 4 * (label + 4)
        return decode_text(self.data[start : start + int(self._words[label + 3])])

    def packet_of(self, at: Ints) -> Ints:
        return np.searchsorted(self.ends, at, side="right")

    def body(self, packet: int) -> bytes:
        return self.data[4 * (self.ends[packet - 1] if packet else 0) + 8 : 4 * self.ends[packet]]

    def _links(self, at: Ints) -> Links:
        return Links(at, self.long(at + 2), self.long(at + 4), self.long(at + 6), self.long(at + 8))

    def _walk(self, sizes: Ints) -> tuple[Ints, Ints]:
        """Takes one record from every packet at each step. Returns where records start, and which packets failed."""
        words, last = self._words, len(self._words) - 1
        starts = np.concatenate([[0], self.ends[:-1]]) + 2
        is_record = np.zeros(len(words), np.bool_)
        position, end = starts[starts < self.ends], self.ends[starts < self.ends]
        overrun = [end[:0]]
        while len(position):
            is_record[position] = True
            kinds = words[position]
            following = position + sizes.take(kinds, mode="clip")
            if not kinds.all():
                labels = np.flatnonzero(kinds == LABEL)
                following[labels] += (
                    words[np.minimum(position[labels] + 3, last)].astype(np.int64) + 3
                ) >> 2
            position = following
            if not (inside := position < end).all():
                overrun.append(end[position > end])
                position, end = position[inside], end[inside]
        at = np.flatnonzero(is_record)
        strange = at[(words[at] == RELATIONSHIP) & (words[np.minimum(at + 1, last)] > max(Link))]
        failed = np.union1d(
            np.searchsorted(self.ends, np.concatenate(overrun)), self.packet_of(strange)
        )
        return (at[~np.isin(self.packet_of(at), failed)] if len(failed) else at), failed


class Lookup:
    """A table by GUID that keeps rows from one batch to the next. Past `capacity`, those used longest ago go."""

    def __init__(self, width: int = 1, capacity: int = 1 << 16) -> None:
        self.keys: Ints = np.empty(0, np.int64)
        self.columns: list[Ints] = [self.keys] * width
        self._used = self.keys
        self._capacity = capacity
        self._now = 0

    def add(self, keys: Ints, *columns: Ints) -> None:
        """Of two rows with one key, the later stays."""
        self._now += 1
        if not len(keys):
            return
        merged = np.concatenate([self.keys, keys])
        order = np.argsort(merged, kind="stable")
        merged = merged[order]
        if (repeated := merged[1:] == merged[:-1]).any():
            kept = np.append(~repeated, True)
            order, merged = order[kept], merged[kept]
        self.keys = merged
        self.columns = [
            np.concatenate(pair)[order] for pair in zip(self.columns, columns, strict=True)
        ]
        self._used = np.concatenate([self._used, np.full(len(keys), self._now)])[order]

    def find(self, keys: Ints) -> tuple[Ints, Mask]:
        """Each key's row, and whether it has one."""
        if not len(self.keys):
            return np.zeros(len(keys), np.int64), np.zeros(len(keys), np.bool_)
        rows = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return rows, self.keys[rows] == keys

    def get(self, keys: Ints, missing: int = NONE, column: int = 0) -> Ints:
        if not len(self.keys):
            return np.full(len(keys), missing)
        rows, found = self.find(keys)
        self._used[rows[found]] = self._now
        return np.where(found, self.columns[column][rows], missing)

    def discard(self, keys: Ints) -> None:
        rows, found = self.find(keys)
        self.drop(rows[found])

    def drop(self, rows: Ints) -> None:
        if len(rows):
            kept = np.ones(len(self.keys), np.bool_)
            kept[rows] = False
            self.keys, self._used = self.keys[kept], self._used[kept]
            self.columns = [column[kept] for column in self.columns]

    def trim(self) -> Ints:
        """Returns the keys that went."""
        if (excess := len(self.keys) - self._capacity) <= 0:
            return self.keys[:0]
        rows = np.argsort(self._used, kind="stable")[: excess + self._capacity // 2]
        keys = self.keys[rows]
        self.drop(rows)
        return keys


def runs(keys: Ints) -> Ints:
    """Where each run of equal keys starts."""
    return np.flatnonzero(
        np.concatenate([np.ones(min(1, len(keys)), np.bool_), keys[1:] != keys[:-1]])
    )
