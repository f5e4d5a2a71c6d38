"""Works out for how long at least one child of a span ran, which is what its self time leaves out.

Children overlap, and finish in different batches, so a sum for each batch will not do: children of 40 and 50 ms that
run side by side cover 50 ms. Each child's interval is therefore kept until its parent is asked about.

A table of intervals has three rows: the parent, the start and the end.
"""

import numpy as np

from profiling_daemon.analysis.pipe.columns import NONE, Ints, Lookup, runs

_MAX_INTERVALS = 1 << 17


class Coverage:
    def __init__(self) -> None:
        self._intervals: Ints = np.empty((3, 0), np.int64)

    def add(self, parent: Ints, start: Ints, end: Ints) -> None:
        """Takes finished spans, of which those with a parent are kept."""
        children = np.array([parent, start, end]).compress(parent != NONE, axis=1)
        self._intervals = np.concatenate([self._intervals, children], axis=1)

    def take(self, guid: Ints, start: Ints, end: Ints) -> Ints:
        """How much of each of these spans its children cover. They are then forgotten."""
        places = Lookup()
        places.add(guid, np.arange(len(guid)))
        place = places.get(self._intervals[0])
        asked = place != NONE
        place = place[asked]
        clipped = self._intervals[1:].compress(asked, axis=1).clip(start[place], end[place])
        self._intervals = self._intervals.compress(~asked, axis=1)
        if self._intervals.shape[1] > _MAX_INTERVALS:
            self._intervals = _shortened(self._intervals)
        parents, lengths, _ = _totals(_disjoint(np.vstack([place, clipped])))
        covered = np.zeros(len(guid), np.int64)
        covered[parents] = lengths
        return covered


def _disjoint(intervals: Ints) -> Ints:
    """The same time, in intervals that do not overlap, ordered by parent and then by time."""
    intervals = intervals.compress(intervals[1] < intervals[2], axis=1)
    intervals = intervals.take(np.argsort(intervals[0], kind="stable"), axis=1)
    parent, start, end = intervals
    if not ((parent[1:] == parent[:-1]) & (start[1:] < end[:-1])).any():
        return intervals
    times = np.concatenate([start, end])
    owners = np.tile(parent, 2)
    order = np.lexsort([times, owners])
    steps = np.repeat([1, -1], len(start))[order]
    running = np.cumsum(steps)  # it returns to 0 at the end of each parent's children
    openings = order[(running == 1) & (steps == 1)]
    closings = order[running == 0]
    return np.array([owners[openings], times[openings], times[closings]])


def _totals(disjoint: Ints) -> tuple[Ints, Ints, Ints]:
    """Each parent, the length of its intervals, and the end of its last."""
    parent, start, end = disjoint
    firsts = runs(parent)
    return parent[firsts], np.add.reduceat(end - start, firsts), np.maximum.reduceat(end, firsts)


def _shortened(intervals: Ints) -> Ints:
    """Packs each parent's older intervals into one of the same length, which ends where the last of them did.

    That changes nothing, unless a child that is still running began among them. If there are still too many, the
    parents that have been quiet for longest go, since their ends were most likely lost.
    """
    intervals = _disjoint(intervals)
    if intervals.shape[1] <= _MAX_INTERVALS // 2:
        return intervals
    older = np.zeros(intervals.shape[1], np.bool_)
    older[np.argsort(intervals[2], kind="stable")[: -_MAX_INTERVALS // 4]] = True
    parent, length, end = _totals(intervals.compress(older, axis=1))
    kept = np.argsort(end, kind="stable")[-_MAX_INTERVALS // 2 :]
    packed = np.array([parent, end - length, end]).take(kept, axis=1)
    return np.concatenate([packed, intervals.compress(~older, axis=1)], axis=1)
