"""Decides which threads keep a track of their own in a trace, and which share a few.

A server that starts a thread for each request would otherwise get a track for each request:

    thread 7                  [ warm-up ]     [ batch ]      [ batch ]      [ batch ]
    short-lived threads 1          [ on 101 ] [ on 103    ]   [ on 104 ]  [ on 106 ]
    short-lived threads 2             [ on 102   ]                 [ on 105 ]

A trace is written as the capture is read, and a thread's first execution does not say how long the
thread will last. So a new thread's work is held back until the runtime ends or much is held, and
is then judged by what has been seen so far. A thread that has shared may still get its own later.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

_FEW_THREADS = 8  # so many need not share, however brief they are
_LASTING_SHARE = 0.25  # of the time that all threads cover
_LASTING_NS = 60 * 10**9
MAX_HELD_SLICES = 50_000
# Linux may reuse an id after 32,768 threads. By then the first thread must have been forgotten.
_MAX_HELD_THREADS = 4096

Work = TypeVar("Work")


@dataclass(slots=True)
class _Newcomer(Generic[Work]):
    start: int
    end: int
    work: list[Work] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Verdict(Generic[Work]):
    """A thread's held work, in the order in which it came."""

    keeps_own_track: bool
    work: list[Work]


class Threads(Generic[Work]):
    """The threads of one process. Its main thread and the first that is seen never share."""

    def __init__(self, main_thread: int) -> None:
        self.held_slices = 0
        self._main_thread = main_thread
        self._with_own_track: set[int] = set()
        self._held: dict[int, _Newcomer[Work]] = {}
        self._earlier_starts: dict[int, int] = {}  # of the threads that shared at the last verdict
        self._start: int | None = None
        self._end = 0

    @property
    def is_full(self) -> bool:
        return self.held_slices > MAX_HELD_SLICES or len(self._held) > _MAX_HELD_THREADS

    def has_own_track(self, thread: int, start: int, end: int) -> bool:
        """Takes note of an execution, and says whether it can be drawn at once."""
        if self._start is None or thread == self._main_thread:
            self._with_own_track.add(thread)
        if self._start is None or start < self._start:
            self._start = start
        self._end = max(self._end, end)
        return thread in self._with_own_track

    def hold(self, thread: int, start: int, end: int, work: Work, slices: int) -> None:
        if thread not in self._held:
            self._held[thread] = _Newcomer(self._earlier_starts.get(thread, start), end)
        newcomer = self._held[thread]
        newcomer.start = min(newcomer.start, start)
        newcomer.end = max(newcomer.end, end)
        newcomer.work.append(work)
        self.held_slices += slices

    def judge(self) -> list[Verdict[Work]]:
        """Gives up all that is held."""
        are_few = len(self._with_own_track) + len(self._held) <= _FEW_THREADS
        have_shared = bool(self._earlier_starts)
        lasting_ns = min(_LASTING_NS, (self._end - (self._start or 0)) * _LASTING_SHARE)
        self._earlier_starts = {}
        verdicts = []
        for thread, newcomer in self._held.items():
            lasts = newcomer.end - newcomer.start >= lasting_ns
            if lasts or (are_few and not have_shared):
                self._with_own_track.add(thread)
            else:
                self._earlier_starts[thread] = newcomer.start
            verdicts.append(Verdict(thread in self._with_own_track, newcomer.work))
        self._held = {}
        self.held_slices = 0
        return verdicts
