"""Finds what a runtime dropped. It numbers its records, so a lost packet leaves a hole.

    GUIDs seen    0 ........ 57          90 ........ 140
                  a range       a hole   a range

Threads send their packets in any order, so a hole may yet be filled. What has been seen is kept as
ranges, which merge as their holes fill. A hole is *settled*, and reported, once that can no longer
be expected: when thousands have opened after it, when the timeline ends, or after a wait.

Some holes are no loss: those from joining in mid-flow, and those that Arm NN leaves when it builds
a network, is activated late or runs asynchronously.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiling_daemon.analysis.model import NONE, Ints
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.records import Entities, Events, Links, Records
from profiling_daemon.analysis.pipe.tables import GuidTable, Mask, Rows, is_among
from protocol.timeline import Link
from protocol.vocabulary import Word

_EDGE_PACKETS = 3  # an inference is sent in this many, so a stretch may begin with the end of one
_GUIDS_IN_FLIGHT = 160  # the most that one thread's unsent packet holds
_MAX_OPEN_HOLES = 2048  # older ones will not be filled any more
_MAX_THREADS = 256
_MAX_WAITING_HOLES = 1 << 16  # of one runtime, while another of its process is idle
# How long a live reader waits for a hole to be filled.
_SHORT_WAIT_SECONDS = 2  # if every thread has gone past it
_LONG_WAIT_SECONDS = 30


@dataclass
class MissingRanges(Rows):
    """Holes, in order. Each is the GUIDs from `first` up to `past`."""

    first: Ints
    past: Ints
    since_ns: Ints  # the time of the last event before it
    until_ns: Ints  # the time of the first event after it

    @property
    def size(self) -> Ints:
        return self.past - self.first


@dataclass
class _SeenRanges(Rows):
    first: Ints
    past: Ints
    first_event_ns: Ints  # 0 if it has no event
    last_event_ns: Ints
    excuses_hole: Mask  # a hole directly before it is no loss


class _Progress(NamedTuple):
    time: float
    past: int  # the GUID after the highest that had been seen by then


class MissingGuids:
    """Covers one unbroken stretch of a timeline."""

    def __init__(self, declarations: KnownDeclarations) -> None:
        self.records_seen = 0  # that had a dynamic GUID
        self._declarations = declarations
        self._seen = _SeenRanges.empty()
        self._explained = GuidTable()  # the first GUIDs of holes that have another cause
        self._edge = -1  # holes below this GUID come from starting in mid-flow
        self._packets = 0
        self._late_link = 0
        self._awaits_inference = False
        self._last_guid_of_thread: dict[int, int] = {}
        self._progress: deque[_Progress] = deque()  # at calls of `settle`

    def read(self, records: Records, clock_offset_ns: int) -> MissingRanges:
        """Takes a batch, and returns the holes that it settles."""
        numbered: list[Entities | Events | Links]
        numbered = [records.entities, records.events, *records.links.values()]
        if self._packets < _EDGE_PACKETS:
            edge_end = records.packet_ends[: _EDGE_PACKETS - self._packets][-1]
            for rows in numbered:
                self._edge = int(rows.guid[rows.at < edge_end].max(initial=self._edge))
        self._packets += len(records.packet_ends)
        self._skip_late_structure(records)
        guids = np.concatenate([rows.guid for rows in numbered])
        guids.sort(kind="stable")  # which merges runs that are already in order
        dynamic = guids[np.searchsorted(guids, 0) : np.searchsorted(guids, NONE)]
        if len(dynamic):
            self.records_seen += len(dynamic)
            self._note_threads(records.events)
            ranges = self._ranges_of(dynamic, records, clock_offset_ns)
            self._seen = _merged(self._seen.followed_by(ranges))
        return self._settle_oldest(len(self._seen) - _MAX_OPEN_HOLES)

    def explain(self, firsts: Ints) -> None:
        """Says that holes which begin with these GUIDs are not dropped packets."""
        self._explained.add(firsts, firsts)
        self._explained.trim()

    def suspected(self) -> MissingRanges:
        """The holes that are not settled yet, though every thread has gone past them."""
        holes = self._holes()
        return holes[holes.past <= min(self._last_guid_of_thread.values(), default=0)]

    def settle(self, now: float) -> MissingRanges:
        """The holes that a live reader has waited for long enough. `now` is in seconds."""
        progress = self._progress
        if len(self._seen):
            past = int(self._seen.past[-1])
            if not progress or progress[-1].past != past:
                progress.append(_Progress(now, past))
        old = [point.past for point in progress if now - point.time >= _SHORT_WAIT_SECONDS]
        limit = min([max(old, default=0), *self._last_guid_of_thread.values()])
        while progress and now - progress[0].time >= _LONG_WAIT_SECONDS:
            limit = max(limit, progress.popleft().past)
        return self._settle_oldest(int(np.searchsorted(self._seen.first, limit)) - 1)

    def close(self, cut: bool) -> MissingRanges:
        """The remaining holes. If the stretch was `cut`, threads' last packets may be unsent."""
        holes = self._holes()
        if not cut:
            return holes
        last_guids = self._last_guid_of_thread.values()
        missing_from_here_on = np.cumsum(holes.size[::-1])[::-1]
        in_flight = missing_from_here_on <= _GUIDS_IN_FLIGHT * max(1, len(last_guids))
        in_flight &= holes.past > min(last_guids, default=-1)
        return holes[~in_flight]

    def _settle_oldest(self, count: int) -> MissingRanges:
        """Forgets the oldest ranges, and returns the holes that follow them."""
        if count <= 0:
            return MissingRanges.empty()
        holes = self._holes()
        last_event_ns = _carried_forward(self._seen.last_event_ns)[count]
        self._seen = self._seen[count:]
        self._seen.last_event_ns[0] = last_event_ns
        return holes[holes.past <= self._seen.first[0]]

    def _holes(self) -> MissingRanges:
        """The holes between the ranges, except those that are no loss."""
        if self._awaits_inference or not len(self._seen):
            return MissingRanges.empty()
        before = self._seen[:-1]
        after = self._seen[1:]
        since_ns = _carried_forward(before.last_event_ns)
        until_ns = _carried_forward(after.first_event_ns[::-1])[::-1]
        until_ns = np.where(until_ns == 0, since_ns, until_ns)
        holes = MissingRanges(before.past, after.first, since_ns, until_ns)
        excused = after.excuses_hole | self._explained.has(holes.first) | (holes.past <= self._edge)
        return holes[~excused]

    def _skip_late_structure(self, records: Records) -> None:
        """Moves the edge up to the first inference after Arm NN has declared a loaded network.

        Inferences that began before the timeline was on take GUIDs meanwhile, and send none.
        """
        late_link = self._declarations.last_late_link
        if late_link != self._late_link and late_link in records.links[Link.RETENTION].guid:
            self._late_link = late_link
            self._awaits_inference = True
        if self._awaits_inference:
            links = records.links[Link.LABEL]
            of_inference = links.tail == self._declarations.word(Word.INFERENCE)
            later = links.guid[of_inference & (links.guid > late_link)]
            if len(later):
                self._edge = max(self._edge, int(later.min()))
                self._awaits_inference = False

    def _note_threads(self, events: Events) -> None:
        threads, lasts = np.unique(events.thread[::-1], return_index=True)
        last_guids = self._last_guid_of_thread
        last_guids.update(zip(threads.tolist(), events.guid[::-1][lasts].tolist(), strict=True))
        if len(last_guids) > _MAX_THREADS:
            latest = sorted(last_guids, key=last_guids.__getitem__)[-_MAX_THREADS:]
            self._last_guid_of_thread = {thread: last_guids[thread] for thread in latest}

    def _ranges_of(self, guids: Ints, records: Records, clock_offset_ns: int) -> _SeenRanges:
        """The ranges that a batch's sorted GUIDs form."""
        breaks = np.flatnonzero(np.diff(guids) > 1)
        first = guids[np.append(0, breaks + 1)]
        past = guids[np.append(breaks, -1)] + 1

        order = np.argsort(records.events.guid, kind="stable")
        times = records.events.timestamp[order] + clock_offset_ns
        first_event, past_event = np.searchsorted(records.events.guid[order], [first, past])
        has_event = first_event < past_event
        first_event_ns = np.zeros(len(first), np.int64)
        last_event_ns = np.zeros(len(first), np.int64)
        first_event_ns[has_event] = times[first_event[has_event]]
        last_event_ns[has_event] = times[past_event[has_event] - 1]
        excuses_hole = self._declare_structure(first, records)
        return _SeenRanges(first, past, first_event_ns, last_event_ns, excuses_hole)

    def _declare_structure(self, guids: Ints, records: Records) -> Mask:
        """Which GUIDs are part of a network's declaration.

        Building a network, and time with the timeline off, use up GUIDs just before those.
        """
        declarations = self._declarations
        declares = is_among(guids, declarations.numbered_entities)
        for links in (records.links[Link.LABEL], records.links[Link.RETENTION]):
            of_network = is_among(links.head, declarations.networks)
            of_network &= links.attribute != declarations.word(Word.EXECUTION_OF)
            declares |= is_among(guids, links.guid[of_network])
        return declares


def _merged(ranges: _SeenRanges) -> _SeenRanges:
    """Sorts ranges, and joins those that touch or overlap."""
    ranges = ranges[np.argsort(ranges.first, kind="stable")]
    reach = np.maximum.accumulate(ranges.past)
    firsts = np.append(0, np.flatnonzero(ranges.first[1:] > reach[:-1]) + 1)
    lasts = np.append(firsts[1:], len(ranges)) - 1
    # Of the ranges that become one, the first and the last that have an event.
    rows = np.arange(len(ranges))
    earliest = np.minimum.reduceat(np.where(ranges.first_event_ns != 0, rows, len(ranges)), firsts)
    latest = np.maximum.reduceat(np.where(ranges.last_event_ns != 0, rows, -1), firsts)
    return _SeenRanges(
        first=ranges.first[firsts],
        past=reach[lasts],
        first_event_ns=ranges.first_event_ns[np.minimum(earliest, lasts)],
        last_event_ns=ranges.last_event_ns[np.maximum(latest, firsts)],
        excuses_hole=ranges.excuses_hole[firsts],
    )


def _carried_forward(times: Ints) -> Ints:
    """Replaces each 0 with the last time before it."""
    return times[np.maximum.accumulate(np.where(times != 0, np.arange(len(times)), 0))]


class SharedNumbering:
    """Finds the losses of Arm NN runtimes in one process, which draw on the same GUIDs.

    Each has holes where the others sent. Only the GUIDs that are in a hole of every one were lost.
    """

    def __init__(self) -> None:
        self._undecided: dict[int, MissingRanges] = {}  # by runtime

    def join(self, runtime: int) -> None:
        self._undecided[runtime] = MissingRanges.empty()

    def lost(self, runtime: int, holes: MissingRanges) -> MissingRanges:
        """Takes one runtime's next holes, and returns what is now known to be lost."""
        self._undecided[runtime] = self._undecided[runtime].followed_by(holes)[-_MAX_WAITING_HOLES:]
        if not all(map(len, self._undecided.values())):
            return MissingRanges.empty()
        every = MissingRanges.empty()
        for own in self._undecided.values():
            every = every.followed_by(own)

        # Go through the holes' edges in order, and count the holes that are open.
        edges = np.concatenate([every.past, every.first])
        order = np.argsort(edges, kind="stable")
        open_holes = np.cumsum(np.repeat([-1, 1], len(every))[order])
        all_open = np.flatnonzero(open_holes == len(self._undecided))
        last_to_open = every[order[all_open] % len(every)]
        first_to_close = every[order[all_open + 1] % len(every)]

        decided = min(own.past[-1] for own in self._undecided.values())
        self._undecided = {key: own[own.past > decided] for key, own in self._undecided.items()}
        return MissingRanges(
            last_to_open.first, first_to_close.past, last_to_open.since_ns, first_to_close.until_ns
        )
