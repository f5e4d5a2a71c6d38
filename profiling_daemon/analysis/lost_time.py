"""Keeps the time in which a timeline went unseen out of the rate of its inferences.

A program runs 100 inferences a second for 10 s, and 4 s of its timeline are lost. 600 inferences
in 10 s would read as 60 a second. So a rate is taken as the number of steps from one start to the
next, over their length, and a step that crosses a lost stretch is left out of both. Such a step
consists of the stretch and of the inference before it.
"""

from collections.abc import Iterable

import numpy as np

from profiling_daemon.analysis.model import NONE, Ints, Stretch

_MAX_STRETCHES = 1 << 20


class LostTime:
    """The stretches of one runtime's `Outage` findings."""

    def __init__(self) -> None:
        self._stretches: Ints = np.empty((0, 2), np.int64)
        self._overflowed = False

    def add(self, stretches: Iterable[Stretch]) -> None:
        if len(self._stretches) > _MAX_STRETCHES:
            self._overflowed = True
        else:
            added = np.array(list(stretches), np.int64).reshape(-1, 2)
            self._stretches = np.concatenate([self._stretches, added])

    def rate(
        self, count: int, first_start: int, last_start: int, mean_duration: float
    ) -> float | None:
        """Inferences a second while the timeline was seen, or None if too little of it was."""
        if self._overflowed:
            return None
        places, lost_ns = self._within(first_start, last_start)
        steps = count - 1 - places
        seen_ns = last_start - first_start - lost_ns - places * mean_duration
        return steps * 1e9 / seen_ns if steps > 0 and seen_ns > 0 else None

    def widen(self, start: int, end: int) -> Stretch:
        """The time between two moments, with the whole of each lost stretch that touches it."""
        if self._overflowed:
            return -NONE, NONE
        starts, ends = self._stretches.T
        touches = (starts <= end) & (ends >= start)
        return int(starts[touches].min(initial=start)), int(ends[touches].max(initial=end))

    def _within(self, start: int, end: int) -> tuple[int, int]:
        """The number and total length of the stretches between two times. Overlaps count once."""
        starts, ends = self._stretches.clip(start, end).T
        inside = np.flatnonzero(starts < ends)
        in_order = inside[np.argsort(starts[inside])]
        starts = starts[in_order]
        ends = ends[in_order]
        earlier_ones_reach = np.maximum.accumulate(np.append(start - 1, ends))[:-1]
        new_lengths = np.maximum(ends - np.maximum(starts, earlier_ones_reach), 0)
        return int(np.count_nonzero(starts > earlier_ones_reach)), int(new_lengths.sum())
