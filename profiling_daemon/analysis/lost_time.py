"""Keeps the time in which a timeline went unseen out of the rate of its inferences."""

from collections.abc import Iterable

import numpy as np

from profiling_daemon.analysis.findings import Stretch
from profiling_daemon.analysis.pipe.columns import Ints

_MAX_STRETCHES = 1 << 20


class LostTime:
    """The stretches of one runtime's `Outage` findings."""

    def __init__(self) -> None:
        self._stretches: Ints = np.empty((0, 2), np.int64)
        self._overflowed = False

    def add(self, stretches: Iterable[Stretch]) -> None:
        self._overflowed = self._overflowed or len(self._stretches) > _MAX_STRETCHES
        if not self._overflowed:
            self._stretches = np.concatenate(
                [self._stretches, np.array(list(stretches), np.int64).reshape(-1, 2)]
            )

    def rate(
        self, count: int, first_start: int, last_start: int, mean_duration: float
    ) -> float | None:
        """Inferences a second while the timeline was seen, or None if too little of it was.

        A rate is the number of steps from one start to the next, over their length. A step that crosses a stretch
        is left out of both. It consists of the stretch and of the inference before it.
        """
        if self._overflowed:
            return None
        places, lost_ns = self._within(first_start, last_start)
        steps = count - 1 - places
        seen_ns = last_start - first_start - lost_ns - places * mean_duration
        return steps * 1e9 / seen_ns if steps > 0 and seen_ns > 0 else None

    def _within(self, start: int, end: int) -> tuple[int, int]:
        """How many separate stretches lie between two times, and their length. Overlapping ones count once."""
        clipped = self._stretches.clip(start, end)
        clipped = clipped[clipped[:, 0] < clipped[:, 1]]
        starts, ends = clipped[np.argsort(clipped[:, 0])].T
        reached = np.maximum.accumulate(np.append(start - 1, ends))[:-1]
        lengths = np.maximum(ends - np.maximum(starts, reached), 0)
        return int(np.count_nonzero(starts > reached)), int(lengths.sum())
