r"""Pairs each entity's start with its end, whichever packets they came in.

An event has only a time and a thread. An execution link says whose it is, and of which class:

    event 11 at 100    link: entity 7, event 11, start_of_life  \_ entity 7, from 100, for 40
    event 15 at 140    link: entity 7, event 15, end_of_life    /
    event 17 at 150    link: entity 9, event 17, interrupt      -- an instant of entity 9, at 150

So links are first joined with their events. Those are then sorted by entity, which puts each start
next to its end. Whatever lacks its partner waits for the next batch.
"""

from dataclasses import dataclass

import numpy as np

from profiling_daemon.analysis.model import NONE, Ints
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.records import Events, Links, Records
from profiling_daemon.analysis.pipe.tables import Rows, is_among, positions_in
from protocol.timeline import Link
from protocol.vocabulary import Word

_MAX_WAITING = 1 << 16  # of events, of links and of starts
NOT_AN_INSTANT = 0


@dataclass
class Intervals(Rows):
    guid: Ints  # the entity's
    start: Ints
    duration: Ints  # 0 for an instant
    thread: Ints
    instant_class: Ints  # an instant's event class, or NOT_AN_INSTANT


@dataclass
class _EntityEvents(Rows):
    entity: Ints
    event_class: Ints
    timestamp: Ints
    thread: Ints


class IntervalMatcher:
    def __init__(self, declarations: KnownDeclarations) -> None:
        self.backwards = 0  # how many intervals were left out for ending before they began
        self._declarations = declarations
        self._events_without_link = Events.empty()
        self._links_without_event = Links.empty()
        self._starts_without_end = _EntityEvents.empty()

    @property
    def unfinished(self) -> Ints:
        """The entities that have started and not ended."""
        return self._starts_without_end.entity

    def read(self, records: Records) -> Intervals:
        """The intervals that these records finish, in the order in which their ends were sent."""
        events = self._join(records.events, records.links[Link.EXECUTION])
        # A network's own start and end say when it was loaded, which is no execution.
        events = events[~is_among(events.entity, self._declarations.networks)]
        events = self._starts_without_end.followed_by(events)
        is_start = is_among(
            events.event_class, self._declarations.event_classes(Word.START_OF_LIFE)
        )
        is_end = is_among(events.event_class, self._declarations.event_classes(Word.END_OF_LIFE))

        by_entity = np.flatnonzero(is_start | is_end)
        by_entity = by_entity[np.argsort(events.entity[by_entity], kind="stable")]
        entity = events.entity[by_entity]
        opens = is_start[by_entity]
        pairs = np.flatnonzero(opens[:-1] & ~opens[1:] & (entity[:-1] == entity[1:]))
        opens[pairs] = False
        self._starts_without_end = events[by_entity[opens][-_MAX_WAITING:]]

        # For each event that finishes something, the event that began it. An instant is both.
        beginning = np.where(is_start | is_end, NONE, np.arange(len(events)))
        beginning[by_entity[pairs + 1]] = by_entity[pairs]
        ends = np.flatnonzero(beginning != NONE)
        starts = beginning[ends]

        forwards = events.timestamp[ends] >= events.timestamp[starts]
        self.backwards += int(np.count_nonzero(~forwards))
        intervals = Intervals(
            guid=events.entity[starts],
            start=events.timestamp[starts],
            duration=np.maximum(events.timestamp[ends] - events.timestamp[starts], 0),
            thread=events.thread[starts],
            instant_class=np.where(starts == ends, events.event_class[starts], NOT_AN_INSTANT),
        )
        return intervals[forwards]

    def _join(self, events: Events, links: Links) -> _EntityEvents:
        """Gives each link its event's time and thread."""
        side_by_side = not len(self._links_without_event) and np.array_equal(
            events.guid, links.tail
        )
        if not side_by_side:
            events = self._events_without_link.followed_by(events)
            links = self._links_without_event.followed_by(links)
            position = positions_in(events.guid, links.tail)
            found = position != NONE
            unlinked = np.delete(np.arange(len(events)), position[found])
            self._events_without_link = events[unlinked[-_MAX_WAITING:]]
            self._links_without_event = links[~found][-_MAX_WAITING:]
            events = events[position[found]]
            links = links[found]
        return _EntityEvents(links.head, links.attribute, events.timestamp, events.thread)
