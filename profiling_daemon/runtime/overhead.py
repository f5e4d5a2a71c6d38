"""When the profiler did heavy work of its own in the program, such as reading a profile.

That takes the interpreter's lock and a core from any inference under way, and must not be taken for
a fault of the program's.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from time import monotonic_ns

from profiling_daemon.runtime.native import thread

_KEPT = 256
_NOT_YET = sys.maxsize


class Overhead:
    """The stretches in which any thread was at such work."""

    def __init__(self) -> None:
        self._lock = thread.RLock()
        self._workers = 0
        self._stretches: deque[list[int]] = deque(maxlen=_KEPT)  # start and end, in order

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        with self._lock:
            if not self._workers:
                self._stretches.append([monotonic_ns(), _NOT_YET])
            self._workers += 1
        try:
            yield
        finally:
            with self._lock:
                self._workers -= 1
                if not self._workers:
                    self._stretches[-1][1] = monotonic_ns()

    def overlap(self, start: int, end: int) -> int:
        """For how long there was such work between two moments."""
        if not self._stretches or self._stretches[-1][1] <= start:
            return 0
        stretches = self._stretches.copy()  # in one step, since another thread may add one
        return sum(max(min(end, until) - max(start, since), 0) for since, until in stretches)
