"""Finds what a runtime dropped: it numbers its records, so a lost packet leaves a hole in the GUIDs."""

from collections import deque

import numpy as np

from profiling_daemon.analysis.columns import NONE, Ints, Records
from profiling_daemon.analysis.names import Names
from protocol.timeline import Link

_EDGE_PACKETS = 3  # an inference is sent in this many, so a stretch may begin with the end of one
_GUIDS_IN_FLIGHT = 160  # the most that one thread's unsent packet holds
_OPEN_HOLES = 2048  # older ones will not be filled any more
_MAX_THREADS = 256
_WAITING_HOLES = 1 << 16  # of one runtime, while another of its process is idle
# How long a live reader waits for a hole to be filled: if every thread has gone past it, and if one has not.
_SHORT_WAIT_SECONDS, _LONG_WAIT_SECONDS = 2, 30


class Holes:
    """Covers one unbroken stretch of a timeline. It finds rows of (the GUID after a hole, when, its size)."""

    def __init__(self) -> None:
        self.seen = 0
        # For each range of GUIDs: its first, the one past its last, its time, and 1 if a hole before it is harmless
        self._ranges = np.empty((0, 4), np.int64)
        self._edge = -1  # holes below this GUID come from starting in mid-flow
        self._packets = 0
        self._late_link = 0
        self._awaits_inference = False
        self._threads: dict[int, int] = {}  # the last GUID of each
        self._reached: deque[tuple[float, int]] = deque()  # when `settle` was called, and the highest GUID by then

    def read(self, records: Records, names: Names, offset_ns: int) -> Ints:
        parts = [(records.entities, records.long(records.entities + 1)), (records.events.at, records.events.guid)]
        parts += [(links.at, links.guid) for links in records.links.values()]
        if self._packets < _EDGE_PACKETS:
            limit = records.ends[: _EDGE_PACKETS - self._packets][-1]
            self._edge = max(self._edge, *(int(guids[at < limit].max(initial=-1)) for at, guids in parts))
        self._packets += len(records.ends)
        self._skip_late_structure(records, names)
        guids = np.sort(np.concatenate([guids for _, guids in parts]))
        guids = guids[np.searchsorted(guids, 0) : np.searchsorted(guids, NONE)]
        if len(guids):
            self.seen += len(guids)
            self._note_threads(records)
            self._merge(self._ranges_of(guids, records, names, offset_ns))
        return self._settle_first(len(self._ranges) - _OPEN_HOLES)

    def settle(self, now: float) -> Ints:
        """For a live reader, which cannot wait for the end: the holes that are too old to be filled."""
        reached = self._reached
        if len(self._ranges) and (not reached or reached[-1][1] != self._ranges[-1, 1]):
            reached.append((now, int(self._ranges[-1, 1])))
        limit = max((guid for when, guid in reached if now - when >= _SHORT_WAIT_SECONDS), default=0)
        limit = min([limit, *self._threads.values()])
        while reached and now - reached[0][0] >= _LONG_WAIT_SECONDS:
            limit = max(limit, reached.popleft()[1])
        return self._settle_first(int(np.searchsorted(self._ranges[:, 0], limit)) - 1)

    def _settle_first(self, count: int) -> Ints:
        if count <= 0:
            return np.empty((0, 3), np.int64)
        settled, self._ranges = self._ranges[: count + 1], self._ranges[count:]
        return self._holes(settled)

    def close(self, cut: bool) -> Ints:
        """If the stretch was `cut`, each thread's last packet may be missing without having been dropped."""
        holes = self._holes(self._ranges)
        if cut:
            from_end = np.cumsum(holes[::-1, 2])[::-1]
            in_flight = from_end <= _GUIDS_IN_FLIGHT * max(1, len(self._threads))
            holes = holes[~(in_flight & (holes[:, 0] > min(self._threads.values(), default=-1)))]
        return holes

    def _holes(self, ranges: Ints) -> Ints:
        after = ranges[1:]
        holes = np.column_stack([after[:, 0], after[:, 2], after[:, 0] - ranges[:-1, 1]])
        return holes.compress((after[:, 3] == 0) & (after[:, 0] > self._edge) & (not self._awaits_inference), axis=0)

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
        self._threads.update(zip(threads.tolist(), records.events.guid[::-1][lasts].tolist(), strict=True))
        if len(self._threads) > _MAX_THREADS:
            self._threads = dict(sorted(self._threads.items(), key=lambda item: item[1])[-_MAX_THREADS:])

    def _ranges_of(self, guids: Ints, records: Records, names: Names, offset_ns: int) -> Ints:
        breaks = np.flatnonzero(np.diff(guids) > 1)
        firsts, pasts = guids[np.append(0, breaks + 1)], guids[np.append(breaks, -1)] + 1
        events = records.events
        times = np.zeros(len(firsts), np.int64)
        if len(events.guid):
            nearest = np.searchsorted(np.maximum.accumulate(events.guid), firsts)
            times = events.timestamp.take(nearest, mode="clip") + offset_ns
        # Building a network, and time with the timeline off, use up GUIDs just before these.
        labels, retained = records.links[Link.LABEL], records.links[Link.RETENTION]
        harmless = np.isin(firsts, names.entities)
        for links in (labels, retained):
            of_network = np.isin(links.head, names.networks) & (links.attribute != names.word("execution_of"))
            harmless |= np.isin(firsts, links.guid[of_network])
        return np.column_stack([firsts, pasts, times, harmless])

    def _merge(self, new: Ints) -> None:
        ranges = np.concatenate([self._ranges, new])
        ranges = ranges[np.argsort(ranges[:, 0], kind="stable")]
        reach = np.maximum.accumulate(ranges[:, 1])
        starts = np.append(0, np.flatnonzero(ranges[1:, 0] > reach[:-1]) + 1)
        self._ranges = ranges[starts]
        self._ranges[:, 1] = reach[np.append(starts[1:] - 1, -1)]


class SharedHoles:
    """Runtimes of one process draw on the same GUIDs, so only those that are in a hole of each of them were lost."""

    def __init__(self) -> None:
        self._waiting: dict[int, Ints] = {}

    def join(self, runtime: int) -> None:
        self._waiting[runtime] = np.empty((0, 3), np.int64)

    def common(self, runtime: int, holes: Ints) -> Ints:
        waiting = self._waiting
        waiting[runtime] = np.concatenate([waiting[runtime], holes])[-_WAITING_HOLES:]
        if not all(map(len, waiting.values())):
            return holes[:0]
        past, when, size = np.concatenate(list(waiting.values())).T
        edges = np.concatenate([past, past - size])
        order = np.argsort(edges, kind="stable")
        starts = np.flatnonzero(np.cumsum(np.where(order < len(past), -1, 1)) == len(waiting))
        first, end = order[starts], order[starts + 1] % len(past)
        decided = min(own[-1, 0] for own in waiting.values())
        self._waiting = {key: own[own[:, 0] > decided] for key, own in waiting.items()}
        return np.column_stack([past[end], when[end], past[end] - edges[first]])
