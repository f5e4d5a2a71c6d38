"""Finds what a runtime dropped: it numbers its records, so a lost packet leaves a hole in the GUIDs."""

from collections import deque

import numpy as np

from profiling_daemon.analysis.pipe.columns import NONE, Ints, Lookup, Records
from profiling_daemon.analysis.pipe.names import Names
from protocol.timeline import Link

_EDGE_PACKETS = 3  # an inference is sent in this many, so a stretch may begin with the end of one
_GUIDS_IN_FLIGHT = 160  # the most that one thread's unsent packet holds
_OPEN_HOLES = 2048  # older ones will not be filled any more
_MAX_THREADS = 256
_WAITING_HOLES = 1 << 16  # of one runtime, while another of its process is idle
# How long a live reader waits for a hole to be filled: if every thread has gone past it, and if one has not.
_SHORT_WAIT_SECONDS, _LONG_WAIT_SECONDS = 2, 30

# The columns of a table of holes
AFTER = 0  # the GUID that follows it
UNTIL = 1  # the time of the first event after it
SIZE = 2
SINCE = 3  # the time of the last event before it
# The columns of a table of ranges of GUIDs. The times are those of its first and last event, or 0 if it has none.
_FIRST, _PAST, _FIRST_NS, _LAST_NS, _HARMLESS = range(
    5
)  # the last is 1 if a hole before it is harmless


class Holes:
    """Covers one unbroken stretch of a timeline."""

    def __init__(self) -> None:
        self.seen = 0
        self._ranges = np.empty((0, 5), np.int64)
        self._explained = Lookup(0)  # the first GUIDs of holes that have another cause
        self._edge = -1  # holes below this GUID come from starting in mid-flow
        self._packets = 0
        self._late_link = 0
        self._awaits_inference = False
        self._threads: dict[int, int] = {}  # the last GUID of each
        self._reached: deque[tuple[float, int]] = (
            deque()
        )  # when `settle` was called, and the highest GUID by then

    def read(self, records: Records, names: Names, offset_ns: int) -> Ints:
        parts = [
            (records.entities, records.long(records.entities + 1)),
            (records.events.at, records.events.guid),
        ]
        parts += [(links.at, links.guid) for links in records.links.values()]
        if self._packets < _EDGE_PACKETS:
            limit = records.ends[: _EDGE_PACKETS - self._packets][-1]
            self._edge = max(
                self._edge, *(int(guids[at < limit].max(initial=-1)) for at, guids in parts)
            )
        self._packets += len(records.ends)
        self._skip_late_structure(records, names)
        guids = np.sort(np.concatenate([guids for _, guids in parts]))
        guids = guids[np.searchsorted(guids, 0) : np.searchsorted(guids, NONE)]
        if len(guids):
            self.seen += len(guids)
            self._note_threads(records)
            self._merge(self._ranges_of(guids, records, names, offset_ns))
        return self._settle_first(len(self._ranges) - _OPEN_HOLES)

    def explain(self, firsts: Ints) -> None:
        """Holes that begin with these GUIDs are not dropped packets."""
        self._explained.add(firsts)
        self._explained.trim()

    def suspected(self) -> Ints:
        """The holes that are not settled yet, though every thread has gone past them."""
        holes = self._holes(self._ranges)
        return holes.compress(holes[:, AFTER] <= min(self._threads.values(), default=0), axis=0)

    def settle(self, now: float) -> Ints:
        """For a live reader, which cannot wait for the end: the holes that are too old to be filled."""
        reached = self._reached
        if len(self._ranges) and (not reached or reached[-1][1] != self._ranges[-1, _PAST]):
            reached.append((now, int(self._ranges[-1, _PAST])))
        limit = max(
            (guid for when, guid in reached if now - when >= _SHORT_WAIT_SECONDS), default=0
        )
        limit = min([limit, *self._threads.values()])
        while reached and now - reached[0][0] >= _LONG_WAIT_SECONDS:
            limit = max(limit, reached.popleft()[1])
        return self._settle_first(int(np.searchsorted(self._ranges[:, _FIRST], limit)) - 1)

    def _settle_first(self, count: int) -> Ints:
        if count <= 0:
            return np.empty((0, 4), np.int64)
        holes = self._holes(self._ranges)
        latest_ns = _carried_forward(self._ranges[: count + 1, _LAST_NS])[-1]
        self._ranges = self._ranges[count:]
        self._ranges[0, _LAST_NS] = latest_ns
        return holes.compress(holes[:, AFTER] <= self._ranges[0, _FIRST], axis=0)

    def close(self, cut: bool) -> Ints:
        """If the stretch was `cut`, each thread's last packet may be missing without having been dropped."""
        holes = self._holes(self._ranges)
        if cut:
            from_end = np.cumsum(holes[::-1, SIZE])[::-1]
            in_flight = from_end <= _GUIDS_IN_FLIGHT * max(1, len(self._threads))
            holes = holes[
                ~(in_flight & (holes[:, AFTER] > min(self._threads.values(), default=-1)))
            ]
        return holes

    def _holes(self, ranges: Ints) -> Ints:
        before, after = ranges[:-1], ranges[1:]
        since = _carried_forward(before[:, _LAST_NS])
        until = _carried_forward(after[::-1, _FIRST_NS])[::-1]
        until = np.where(until == 0, since, until)
        holes = np.column_stack(
            [after[:, _FIRST], until, after[:, _FIRST] - before[:, _PAST], since]
        )
        harmless = (after[:, _HARMLESS] != 0) | self._explained.find(before[:, _PAST])[1]
        return holes.compress(
            ~harmless & (after[:, _FIRST] > self._edge) & (not self._awaits_inference), axis=0
        )

    def _skip_late_structure(self, records: Records, names: Names) -> None:
        """While Arm NN declares a loaded network, inferences that began before it take GUIDs and send none."""
        late = names.structure.last_late_link
        if late != self._late_link and late in records.links[Link.RETENTION].guid:
            self._late_link, self._awaits_inference = late, True
        if self._awaits_inference:
            links = records.links[Link.LABEL]
            inferences = links.guid[(links.tail == names.word("inference")) & (links.guid > late)]
            if len(inferences):
                self._edge, self._awaits_inference = max(self._edge, int(inferences.min())), False

    def _note_threads(self, records: Records) -> None:
        threads, lasts = np.unique(records.events.thread[::-1], return_index=True)
        self._threads.update(
            zip(threads.tolist(), records.events.guid[::-1][lasts].tolist(), strict=True)
        )
        if len(self._threads) > _MAX_THREADS:
            self._threads = dict(
                sorted(self._threads.items(), key=lambda item: item[1])[-_MAX_THREADS:]
            )

    def _ranges_of(self, guids: Ints, records: Records, names: Names, offset_ns: int) -> Ints:
        breaks = np.flatnonzero(np.diff(guids) > 1)
        firsts, pasts = guids[np.append(0, breaks + 1)], guids[np.append(breaks, -1)] + 1
        events = records.events
        order = np.argsort(events.guid, kind="stable")
        low, high = np.searchsorted(events.guid[order], [firsts, pasts])
        eventful = low < high
        times = np.zeros((2, len(firsts)), np.int64)
        times[:, eventful] = (
            events.timestamp[order[[low[eventful], high[eventful] - 1]]] + offset_ns
        )
        # Building a network, and time with the timeline off, use up GUIDs just before these.
        labels, retained = records.links[Link.LABEL], records.links[Link.RETENTION]
        harmless = np.isin(firsts, names.entities)
        for links in (labels, retained):
            of_network = np.isin(links.head, names.networks) & (
                links.attribute != names.word("execution_of")
            )
            harmless |= np.isin(firsts, links.guid[of_network])
        return np.column_stack([firsts, pasts, *times, harmless])

    def _merge(self, new: Ints) -> None:
        ranges = np.concatenate([self._ranges, new])
        ranges = ranges[np.argsort(ranges[:, _FIRST], kind="stable")]
        reach = np.maximum.accumulate(ranges[:, _PAST])
        starts = np.append(0, np.flatnonzero(ranges[1:, _FIRST] > reach[:-1]) + 1)
        lasts = np.append(starts[1:], len(ranges)) - 1
        self._ranges = ranges[starts]
        self._ranges[:, _PAST] = reach[lasts]
        places = np.arange(len(ranges))
        earliest = np.minimum.reduceat(
            np.where(ranges[:, _FIRST_NS] != 0, places, len(ranges)), starts
        )
        latest = np.maximum.reduceat(np.where(ranges[:, _LAST_NS] != 0, places, -1), starts)
        self._ranges[:, _FIRST_NS] = ranges[np.minimum(earliest, lasts), _FIRST_NS]
        self._ranges[:, _LAST_NS] = ranges[np.maximum(latest, starts), _LAST_NS]


def _carried_forward(times: Ints) -> Ints:
    """Each 0 takes the last time before it."""
    return times[np.maximum.accumulate(np.where(times != 0, np.arange(len(times)), 0))]


class SharedHoles:
    """Runtimes of one process draw on the same GUIDs, so only those that are in a hole of each of them were lost."""

    def __init__(self) -> None:
        self._waiting: dict[int, Ints | None] = {}

    def join(self, runtime: int) -> None:
        self._waiting[runtime] = None

    def common(self, runtime: int, holes: Ints) -> Ints:
        earlier = self._waiting[runtime]
        self._waiting[runtime] = (holes if earlier is None else np.concatenate([earlier, holes]))[
            -_WAITING_HOLES:
        ]
        waiting = {key: own for key, own in self._waiting.items() if own is not None and len(own)}
        if len(waiting) < len(self._waiting):
            return holes[:0]
        every = np.concatenate(list(waiting.values()))
        past = every[:, AFTER]
        edges = np.concatenate([past, past - every[:, SIZE]])
        order = np.argsort(edges, kind="stable")
        starts = np.flatnonzero(np.cumsum(np.where(order < len(past), -1, 1)) == len(waiting))
        first, end = order[starts], order[starts + 1] % len(past)
        decided = min(own[-1, AFTER] for own in waiting.values())
        self._waiting = {key: own[own[:, AFTER] > decided] for key, own in waiting.items()}
        common = every[end]
        common[:, SIZE] = past[end] - edges[first]
        common[:, SINCE:] = every[first % len(past), SINCE:]
        return common
