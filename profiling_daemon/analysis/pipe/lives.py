"""Pairs each entity's start with its end, whichever packets they came in."""

import numpy as np

from profiling_daemon.analysis.pipe.columns import Ints, Lookup, Mask, Records
from profiling_daemon.analysis.pipe.names import Names
from protocol.timeline import Link

_WAITING = 1 << 16  # links that wait for an event, and starts that wait for an end

# The rows of a table of lives. An instant has a duration of 0, and its event class where a span has 0.
GUID, START, DURATION, THREAD, CLASS = range(5)


class Lives:
    def __init__(self) -> None:
        self.backwards = 0  # lives that ended before they began
        self._events = Lookup(2, _WAITING)  # -> timestamp, thread
        self._links = np.empty((3, 0), np.int64)  # entity, event, class
        self._open = np.empty((4, 0), np.int64)  # entity, class, timestamp, thread

    @property
    def unfinished(self) -> Ints:
        """The entities that have started and not ended."""
        return self._open[0, :]

    def read(self, records: Records, names: Names) -> Ints:
        """The lives that these records finish, in the order in which their ends were sent."""
        marks = self._join(records)
        marks = marks.compress(~np.isin(marks[0], names.networks), axis=1)
        starting, ending = names.classes("start_of_life"), names.classes("end_of_life")
        marks = np.concatenate([self._open, marks], axis=1)
        is_instant = ~_among(marks[1], starting + ending)
        entity, kind, timestamp, thread = marks.compress(is_instant, axis=1)
        instants = np.array([entity, timestamp, timestamp * 0, thread, kind])
        places = np.flatnonzero(~is_instant)
        places = places[np.argsort(marks[0, places], kind="stable")]
        marks = marks.take(places, axis=1)
        entity, kind, timestamp, thread = marks
        is_start = _among(kind, starting)
        first = np.flatnonzero(is_start[:-1] & ~is_start[1:] & (entity[:-1] == entity[1:]))
        is_start[first] = False
        self._open = marks.compress(is_start, axis=1)[:, -_WAITING:]
        if not (forwards := timestamp[first + 1] >= timestamp[first]).all():
            self.backwards += len(first) - int(forwards.sum())
            first = first[forwards]
        duration = np.maximum(timestamp[first + 1] - timestamp[first], 0)
        spans = np.array([entity[first], timestamp[first], duration, thread[first], first * 0])
        order = np.argsort(
            np.concatenate([places[first + 1], np.flatnonzero(is_instant)]), kind="stable"
        )
        return np.concatenate([spans, instants], axis=1).take(order, axis=1)

    def _join(self, records: Records) -> Ints:
        events, links = records.events, records.links[Link.EXECUTION]
        if not self._links.size and np.array_equal(
            events.guid, links.tail
        ):  # each event is followed by its link
            return np.array([links.head, links.attribute, events.timestamp, events.thread])
        self._events.add(events.guid, events.timestamp, events.thread)
        waiting = np.concatenate([self._links, [links.head, links.tail, links.attribute]], axis=1)
        rows, found = self._events.find(waiting[1])
        self._links, rows = waiting[:, ~found][:, -_WAITING:], rows[found]
        marks = np.array(
            [
                waiting[0, found],
                waiting[2, found],
                *(column[rows] for column in self._events.columns),
            ]
        )
        self._events.drop(rows)
        self._events.trim()
        return marks


def _among(values: Ints, few: list[int]) -> Mask:
    return np.isin(values, np.array(few, np.int64))
