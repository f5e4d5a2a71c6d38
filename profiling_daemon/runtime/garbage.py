"""When Python's collector ran, in any thread.

`gc.callbacks` tells of each collection's start and stop. A callback written in Python would give
the interpreter's lock to any thread that has been waiting, before it could read the clock. The
collection would then seem to last for that thread's turn too. So ours are put together from
built-in functions, and run no bytecode: they only add a row to an inbox.

The sending thread moves those rows into a history, in which it looks up each inference.
"""

import bisect
import contextlib
import functools
import gc
import itertools
import operator
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

from profiling_daemon.runtime.native import fork_safe_lock, thread

SHORTEST_SHOWN_NS = 500_000  # to send every shorter one could cost more than 1%

_INBOX_SIZE = 4096
_HISTORY_SIZE = 16384  # it keeps at least this many, and at most twice as many

Collection = tuple[int, int, int, int]  # start, end, thread and generation

_switching = fork_safe_lock()


class Collections:
    """Watches the collector from the first inference until the timeline goes off."""

    def __init__(self) -> None:
        self.is_watching = False
        self._is_allowed = False
        self._known_since = 0  # no collection after this is missing
        self._known_until = 0  # nor before this, once it has stopped watching
        self._last_start = deque([0], maxlen=1)
        self._inbox: deque[Collection] = deque(maxlen=_INBOX_SIZE)
        self._to_show: deque[Collection] = deque(maxlen=_INBOX_SIZE)
        # The history's columns. Collections never overlap, so they are in order.
        self._ends = array("q")
        self._durations = array("q")
        self._threads = array("q")
        self._callbacks = self._make_callbacks()

    # For any thread

    def allow(self, allowed: bool) -> None:
        """Says whether the timeline is on. While it is off, no callback of ours is left."""
        with _switching:
            self._is_allowed = allowed
            if self.is_watching and not allowed:
                self._known_until = monotonic_ns()
                self._remove_callbacks()

    def watch(self) -> None:
        with _switching:
            if self._is_allowed and not self.is_watching:
                self._last_start.append(0)
                gc.callbacks[:0] = self._callbacks  # before any of the program's can lose the lock
                self._known_since = monotonic_ns()
                self.is_watching = True

    # For the sending thread

    def take_long_ones(self) -> list[Collection]:
        """The collections that are worth showing, and have not been taken yet."""
        self._read_inbox()
        taken = list(self._to_show)
        self._to_show.clear()
        return taken

    def overlap(self, start: int, end: int, thread_id: int) -> tuple[int, int] | None:
        """For how long any thread collected between two moments, and for how long this one did.

        It is None if that is not known.
        """
        self._read_inbox()
        if start < self._known_since or (end > self._known_until and not self.is_watching):
            return None
        ends = self._ends
        total = 0
        last_start = self._last_start[0]
        if (ends[-1] if ends else 0) < last_start < end:  # it is still waiting in a finalizer
            total = end - max(start, last_start)
        first = bisect.bisect_right(ends, start)
        if first == len(ends):
            return total, 0
        past = bisect.bisect_left(ends, end) + 1
        parts = self._durations[first:past]
        for row in {first, first + len(parts) - 1}:  # only these can reach beyond the two moments
            began = ends[row] - self._durations[row]
            parts[row - first] = max(0, min(end, ends[row]) - max(start, began))
        is_own = map(thread_id.__eq__, self._threads[first:past])
        return total + sum(parts), sum(itertools.compress(parts, is_own))

    def _read_inbox(self) -> None:
        if self.is_watching and self._callbacks[-1] not in gc.callbacks:
            self._note_removal()
        count = len(self._inbox)
        if not count:
            return
        rows = [self._inbox.popleft() for _ in range(count)]
        starts, ends, threads, _ = zip(*rows, strict=True)
        if count == _INBOX_SIZE:  # older ones may have been pushed out
            self._known_since = max(self._known_since, starts[0])
        if not all(starts):  # one was under way when we began to watch, and counts as empty
            self._known_since = max(self._known_since, ends[starts.index(0)])
            starts = tuple(start or end for start, end in zip(starts, ends, strict=True))
        durations = array("q", map(operator.sub, ends, starts))
        self._to_show.extend(itertools.compress(rows, map(SHORTEST_SHOWN_NS.__le__, durations)))
        self._ends.extend(ends)
        self._durations.extend(durations)
        self._threads.extend(threads)
        if len(self._ends) > 2 * _HISTORY_SIZE:
            self._known_since = max(self._known_since, self._ends[-_HISTORY_SIZE - 1])
            for column in (self._ends, self._durations, self._threads):
                del column[:-_HISTORY_SIZE]

    def _note_removal(self) -> None:
        """The program has emptied `gc.callbacks`. The next inference puts ours back."""
        with _switching:
            if self.is_watching and self._callbacks[-1] not in gc.callbacks:
                self._remove_callbacks()

    def _remove_callbacks(self) -> None:
        self.is_watching = False
        for callback in self._callbacks:
            with contextlib.suppress(ValueError):
                gc.callbacks.remove(callback)

    def _make_callbacks(self) -> list[Callable[..., Any]]:
        """The first keeps what the collector says of each phase, and the second makes the rows."""
        details: dict[str, dict[str, int]] = {}
        stop_details = map(details.__getitem__, itertools.repeat("stop"))
        rows = zip(
            map(self._last_start.__getitem__, itertools.repeat(0)),
            iter(monotonic_ns, None),
            iter(thread.get_native_id, None),
            map(operator.itemgetter("generation"), stop_details),
            strict=False,
        )

        class Phases:
            start = _advancing(map(self._last_start.append, iter(monotonic_ns, None)))
            stop = _advancing(map(self._inbox.append, rows))

        # The collector's `callback(phase, details)` becomes `getattr(phases, phase, details)`.
        return [details.__setitem__, functools.partial(getattr, Phases())]


def _advancing(steps: Iterator[None]) -> property:
    """A property that takes one more step each time that it is read."""
    return property(functools.partial(next, steps))
