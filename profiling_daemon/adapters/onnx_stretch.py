"""The stretch of a session's first runs from which its nodes are taken.

ONNX Runtime profiles a session from its creation until `end_profiling`, and never again. That call
holds the interpreter's lock while it writes every event, and the events stay in memory until the
session goes. Called during a run, it can make the run fail or abort the process. So a stretch has
a budget of events, and ends between runs:

    runs      |--|  |--|  |--|  ....|--|  |--|
    stretch   open            closing ended
                              ^ the budget or the time is used up; new runs wait for running ones

Until then its runs are kept back. A thread of the stretch's own then reads the profile, and records
each run once, with its nodes.
"""

import bisect
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

from profiling_daemon.adapters.networks import Network
from profiling_daemon.adapters.onnx_file import ProfileFile
from profiling_daemon.adapters.onnx_notes import Coverage
from profiling_daemon.onnx_profile import Event, nest, read_events
from profiling_daemon.runtime.execution import Execution
from profiling_daemon.runtime.native import select, thread
from profiling_daemon.runtime.onnx import layers_of, profile_origin_ns
from profiling_daemon.runtime.postponed import Postponed
from profiling_daemon.runtime.signals import block_signals

BACKEND = "ONNX Runtime"  # these two describe a run inside one of the program's spans
TYPE = "InferenceSession"

MAX_RUNS = 100
SESSION_EVENTS = 5000  # bounds the time for which `end_profiling` holds the interpreter's lock
PROCESS_EVENTS = 8000  # of all living sessions; bounds the memory
MAX_READ_EVENTS = 30_000  # only a loop makes more, and reading them would take too much memory

_LEAST_EVENT_NS = 3000  # a run that is being profiled takes longer than this for each event
_LONGEST_NS = 3 * 10**9  # from the end of the first run
_PATIENCE_NS = 2 * 10**9  # how long new runs wait for running ones, in all
_EXIT_PATIENCE_NS = 10**9

_references: set["weakref.ref[Stretch]"] = set()  # unlike a `WeakSet`, any thread may list it


@dataclass(slots=True)
class Run:
    """An inference that is recorded after its end."""

    network: Network
    place: Postponed
    attributes: dict[str, int | str]
    prefix: str  # of its nodes' names
    start_ns: int = 0
    end_ns: int = 0
    executing_thread: int = 0

    def record(self, layers: list[Execution]) -> None:
        execution = Execution(
            self.network.name,
            self.start_ns,
            self.end_ns,
            backend=BACKEND,
            layers=layers,
            type=TYPE,
            attributes=self.attributes,
        )
        self.place.settle(execution)


class Stretch:
    """One session's profile. Every run of the session goes between `enter` and `leave`.

    `session` is ONNX Runtime's native one, and is not kept alive. `run_events` is the most events
    of a run, if that is known. `coverage` learns what became of the nodes. `overhead` marks
    the work that may slow other runs.
    """

    def __init__(
        self,
        session: Any,
        file: ProfileFile,
        run_events: int | None,
        coverage: Coverage,
        overhead: Callable[[], AbstractContextManager[None]],
        fail: Callable[[Exception], None],
    ) -> None:
        self.ended = False
        self.ended_in_parent = False
        self._session = weakref.ref(session)
        self._origin_ns = profile_origin_ns(session.get_profiling_start_time_ns)
        self._file = file
        self._run_events = run_events
        self._coverage = coverage
        self._overhead = overhead
        self._fail = fail
        self._events = 0  # an estimate from above, until the profile has been read
        self._is_delivered = False
        self._is_abandoned = False
        self._deadline_ns = 0
        self._start_afresh()
        _references.add(weakref.ref(self, _references.discard))

    @property
    def is_over(self) -> bool:
        """Whether runs need no longer `enter`."""
        return self.ended or self._is_abandoned

    def enter(self, is_queued: bool = False) -> bool:
        """Admits a run, and says whether it will be profiled. If so, `leave` must follow.

        A queued run is profiled only alone. Behind another, it could need the very thread that is
        waiting here for it, in the other's callback.
        """
        while True:
            with self._lock:
                if (is_queued and self._running) or not self._has_room():
                    self._close()
                self._end_if_due()
                if not self._is_watched and not self._is_abandoned:
                    self._watch()
                if self.is_over:
                    return False
                if not self._closing_since or monotonic_ns() > self._closing_since + _PATIENCE_NS:
                    self._entered += 1
                    self._running += 1
                    return True
            _sleep(milliseconds=1)

    def leave(self, duration_ns: int, run: Run | None) -> None:
        """Takes a run that has ended. `run` is None if the timeline is off."""
        with self._lock:
            self._running -= 1
            self._last_events = duration_ns // _LEAST_EVENT_NS
            if self._run_events is not None:
                self._last_events = min(self._last_events, self._run_events)
            self._events += self._last_events
            self._deadline_ns = self._deadline_ns or monotonic_ns() + _LONGEST_NS
            if run is None:
                return
            if self._is_delivered or len(self._runs) >= 2 * MAX_RUNS:  # it has failed to end
                run.record([])
                return
            self._runs.append(run)
            if len(self._runs) == 1:
                self._coverage.keep_back()

    def hurry(self) -> None:
        """Records its runs now. If one is still running, without nodes. It never raises."""
        try:
            self._finish()
        except Exception as error:
            self._fail(error)

    def abandon(self) -> None:
        """Like `hurry`, for when runs will no longer `enter`. No later moment is safe to end it."""
        try:
            self._finish()
        finally:
            self._is_abandoned = True

    def _finish(self) -> None:
        give_up_ns = monotonic_ns() + _EXIT_PATIENCE_NS
        while not self.is_over and monotonic_ns() < give_up_ns:
            with self._lock:
                self._close()
                self._end_if_due()
            if not self.ended:
                _sleep(milliseconds=1)
        self._deliver()

    def _start_afresh(self) -> None:
        self._lock = thread.RLock()
        self._delivering = thread.RLock()
        self._runs: list[Run] = []
        self._entered = 0
        self._running = 0
        self._last_events = self._run_events or 0
        self._deadline_ns = 0
        self._closing_since = 0
        self._is_watched = False

    def _has_room(self) -> bool:
        """Whether one more run fits. After its first, a session leaves room for other sessions."""
        others = sum(stretch._events for stretch in all_stretches() if stretch is not self)
        room = PROCESS_EVENTS - others
        if self._entered:
            room = min(SESSION_EVENTS, room * SESSION_EVENTS // PROCESS_EVENTS)
        needed = self._events + (self._running + 1) * self._last_events
        return self._entered < MAX_RUNS and needed <= room and not self._is_late()

    def _is_late(self) -> bool:
        return 0 < self._deadline_ns < monotonic_ns()

    def _close(self) -> None:
        self._closing_since = self._closing_since or monotonic_ns()

    def _end_if_due(self) -> None:
        if self.ended or self._running:
            return
        session = self._session()
        if session is None:  # it wrote its profile as it went
            self.ended = True
        elif self._closing_since and not self._is_abandoned:
            self.ended = True
            with self._overhead():
                session.end_profiling()

    def _watch(self) -> None:
        self._is_watched = True
        thread.start_new_thread(self._deliver_when_ended, ())

    def _deliver_when_ended(self) -> None:
        try:
            block_signals()
            while not self.is_over:
                _sleep(milliseconds=20)
                with self._lock:
                    if self._is_late() and not self._running:
                        self._close()
                    self._end_if_due()
            self._deliver()
        except Exception as error:
            self._fail(error)

    def _deliver(self) -> None:
        with self._delivering, self._overhead():
            with self._lock:
                if self._is_delivered:
                    return
                self._is_delivered = True
                runs = self._runs
                self._runs = []
            events: list[Event | None] = [None] * len(runs)
            try:
                profiled = self._read(runs) if self.ended else []
                events = [self._event_of(run, profiled) for run in runs]
                if self._is_watched:  # first, since nobody waits for us once the runs are recorded
                    covered = sum(1 for event in events if event and event.nodes)
                    self._coverage.add(covered, self._why_no_nodes(runs))
            finally:
                for run, event in zip(runs, events, strict=True):
                    self._record(run, event)
                if self.ended:
                    self._file.close()

    def _read(self, runs: list[Run]) -> list[Event]:
        with self._file.lines() as lines:
            self._events = sum(1 for _ in lines)
        if not runs or self._events > MAX_READ_EVENTS:
            return []
        with self._file.lines() as lines:
            profiled = nest(read_events(lines)).runs
        return sorted(profiled, key=self._thread_and_middle)

    def _thread_and_middle(self, event: Event) -> tuple[int, int]:
        return event.thread, self._origin_ns + 1000 * (event.start_us + event.end_us) // 2

    def _event_of(self, run: Run, profiled: list[Event]) -> Event | None:
        start = (run.executing_thread, run.start_ns)
        end = (run.executing_thread, run.end_ns)
        index = bisect.bisect_left(profiled, start, key=self._thread_and_middle)
        if index < len(profiled) and self._thread_and_middle(profiled[index]) <= end:
            return profiled[index]
        return None

    def _record(self, run: Run, event: Event | None) -> None:
        layers = []
        if event is not None:
            layers = layers_of(event, self._origin_ns, run.start_ns, run.end_ns, run.prefix)
        run.record(layers)

    def _why_no_nodes(self, runs: list[Run]) -> str:
        if not self._entered:
            return f"a run would pass the limit of {PROCESS_EVENTS:,} events for all sessions"
        if not self.ended:
            return "a run was still under way when profiling had to stop"
        if not runs:
            return (
                "ONNX Runtime can profile only a session's first runs, and the timeline was off "
                "then. Use `run` or `exec --timeline`"
            )
        if self._events > MAX_READ_EVENTS:
            return f"its profile has {self._events:,} events, and {MAX_READ_EVENTS:,} can be read"
        return "ONNX Runtime's profile has none for its first runs"

    def _restart_in_child(self) -> None:
        """The parent records the runs so far. The child takes nodes from its own."""
        self._start_afresh()
        if self.ended or self._session() is None:
            self.ended = True
            self.ended_in_parent = True
            self._is_delivered = True
            self._file.close()
        else:
            self._is_delivered = False
            self._file.part_from_parent()


def all_stretches() -> list[Stretch]:
    """Those of the living sessions, and any that have runs yet to record."""
    return [stretch for stretch in (found() for found in list(_references)) if stretch]


def _sleep(milliseconds: int) -> None:
    select.poll().poll(milliseconds)  # which gevent cannot turn into a switch of greenlets


def _restart_all_in_child() -> None:
    for stretch in all_stretches():
        try:
            stretch._restart_in_child()
        except OSError as error:
            stretch._fail(error)


os.register_at_fork(after_in_child=_restart_all_in_child)
