"""Says which other processes had the cores while a runtime's process waited for one.

That takes a scan of all processes before the wait, and one after. But a wait shows only once it is
over, and a calm machine must not be scanned. So scans begin at the first sign of a shortage, which
is either a wait or more threads ready to run than the process has cores. They end soon after the
last sign. The intervals between scans are kept for a while, and those that turn out to overlap a
wait are added up into a `Shortage`:

    threads ready    1     3     3     1     1
    scans                  |-----|-----|-----|-----|
    the process         waiting.......|
    the shortage           |-----------|

One `Neighbourhood` scans for all runtimes, and each runtime has a `ShortageWatch`.
"""

import contextlib
import itertools
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from profiling_daemon.backends.neighbours import Census, Interval, count_runnable
from profiling_daemon.backends.process import pid_of
from profiling_daemon.backends.threads import Wait
from profiling_daemon.daemon.runtimes.errands import Budget, Errand
from profiling_daemon.service.schedule import Schedule
from protocol.extension import Neighbour, Shortage

_SCAN_PERIOD_NS = 10_000_000
_SCAN_SHARE = 0.05  # of one core
_SCAN_AFTER_WAIT_NS = 200_000_000
_SAMPLES_AFTER_CROWD = 2.5  # by then, a wait that it caused has shown
_KEPT_INTERVALS = 200
_LEAST_WAIT_NS = 2_000_000  # of one thread, in one sample
_LONGEST_STRETCH_NS = 100_000_000  # a longer shortage is told in parts
_CALM_NS = 30_000_000  # without a wait, which ends a stretch
_MAX_NEIGHBOURS = 5
_LEAST_SHARE = 0.05  # of a stretch, that a neighbour must have run for


def _is_pinned(cores: Set[int]) -> bool:
    return len(cores) < (os.cpu_count() or 0)


class Neighbourhood:
    """Scans the machine's processes for as long as some runtime is short of cores."""

    def __init__(self, schedule: Schedule) -> None:
        self.intervals: deque[Interval] = deque(maxlen=_KEPT_INTERVALS)
        self.waiting: dict[ShortageWatch, None] = {}  # for the next scan, as an ordered set
        self._errand = Errand(schedule, Budget(_SCAN_SHARE), self._scan)
        self._census = Census()
        self._scans_until = 0
        self._finds_cores = False

    def keep_scanning(self, cores: Set[int], duration_ns: int) -> None:
        """Notes a sign of a shortage of these cores."""
        self._scans_until = max(self._scans_until, time.monotonic_ns() + duration_ns)
        self._finds_cores = self._finds_cores or _is_pinned(cores)
        self._errand.set_period(_SCAN_PERIOD_NS)

    def _scan(self) -> Iterator[None]:
        began_at = time.monotonic_ns()
        with contextlib.suppress(OSError):  # /proc cannot be listed
            interval = yield from self._census.scan(self._finds_cores)
            if interval:
                self.intervals.append(interval)
                for watch in list(self.waiting):
                    watch.take_scan(interval.end_ns)
                    yield
        if began_at > self._scans_until:
            for watch in list(self.waiting):
                watch.finish()
            self._errand.set_period(0)
            self.intervals.clear()
            self._census = Census()
            self._finds_cores = False


@dataclass(slots=True)
class _Stretch:
    """Some time in which the process waited, and which has yet to be reported."""

    start_ns: int
    end_ns: int
    cores: set[int]  # that the threads which waited may run on


class ShortageWatch:
    """Gives `tell` the shortages of one runtime, whose process is `pid`."""

    def __init__(
        self, neighbourhood: Neighbourhood, runtime: int, pid: int, tell: Callable[[Shortage], None]
    ) -> None:
        self._neighbourhood = neighbourhood
        self._runtime = runtime
        self._pid = pid
        self._tell = tell
        self._stretch: _Stretch | None = None
        self._reported_until = 0
        self._last_throttled_ns = 0

    def observe(self, start_ns: int, end_ns: int, longest: Wait | None, throttled_ns: int) -> None:
        """Takes one sample: the thread that waited the most in it, and the cgroup's stops."""
        # A stop may show one sample before the wait that it caused.
        stopped_ns = throttled_ns + self._last_throttled_ns
        self._last_throttled_ns = throttled_ns
        if longest and longest.duration_ns - stopped_ns >= _LEAST_WAIT_NS:
            cores = self._cores_of(longest.thread)
            self._extend(start_ns - longest.duration_ns, end_ns, cores)
            self._neighbourhood.keep_scanning(cores, _SCAN_AFTER_WAIT_NS)
        else:
            cores = self._cores_of(None)
            if cores and count_runnable() > len(cores):
                sample_ns = max(end_ns - start_ns, _SCAN_PERIOD_NS)
                duration_ns = min(round(_SAMPLES_AFTER_CROWD * sample_ns), _SCAN_AFTER_WAIT_NS)
                self._neighbourhood.keep_scanning(cores, duration_ns)

    def take_scan(self, scanned_until: int) -> None:
        """Reports its stretch, if that is over or has grown long."""
        stretch = self._stretch
        if not stretch:
            return
        is_over = scanned_until >= stretch.end_ns + _CALM_NS
        is_long = scanned_until - max(stretch.start_ns, self._reported_until) >= _LONGEST_STRETCH_NS
        if (is_over or is_long) and (self._report(stretch) or is_over):
            self._forget_stretch()

    def finish(self) -> None:
        """Reports what is known of its stretch, since no more scans will come for it."""
        if self._stretch:
            self._report(self._stretch)
            self._forget_stretch()

    def _forget_stretch(self) -> None:
        self._stretch = None
        del self._neighbourhood.waiting[self]

    def _report(self, stretch: _Stretch) -> bool:
        """Tells of as much of a stretch as has been scanned, and says whether that is all of it."""
        start_ns = max(stretch.start_ns, self._reported_until)
        newest_first = reversed(self._neighbourhood.intervals)
        recent = itertools.takewhile(lambda each: each.end_ns > start_ns, newest_first)
        intervals = [each for each in recent if each.start_ns < stretch.end_ns]
        if intervals:
            intervals.reverse()
            self._reported_until = intervals[-1].end_ns
            self._tell(self._add_up(intervals, stretch.cores))
        return self._reported_until >= stretch.end_ns

    def _extend(self, start_ns: int, end_ns: int, cores: set[int]) -> None:
        if self._stretch:
            start_ns = min(start_ns, self._stretch.start_ns)
            cores = cores | self._stretch.cores
        self._stretch = _Stretch(start_ns, end_ns, cores)
        self._neighbourhood.waiting[self] = None

    def _cores_of(self, thread: int | None) -> set[int]:
        """Returns the cores that a thread may run on, or else those of the main thread."""
        with contextlib.suppress(OSError):  # it has ended
            if thread:
                return os.sched_getaffinity(pid_of(thread))
        with contextlib.suppress(OSError):
            return os.sched_getaffinity(self._pid)
        return set()

    def _add_up(self, intervals: list[Interval], cores: Set[int]) -> Shortage:
        start_ns = intervals[0].start_ns
        end_ns = intervals[-1].end_ns
        used_ns: Counter[int] = Counter()
        names = {}
        is_pinned = _is_pinned(cores)
        for interval in intervals:
            for user in interval.users:
                if user.pid != self._pid:
                    used_ns[user.pid] += user.cpu_ns_on(cores) if is_pinned else user.cpu_ns
                    names[user.pid] = user.name
        neighbours = tuple(
            Neighbour(names[pid], pid, cpu_ns)
            for pid, cpu_ns in used_ns.most_common(_MAX_NEIGHBOURS)
            if cpu_ns >= _LEAST_SHARE * (end_ns - start_ns)
        )
        return Shortage(self._runtime, start_ns, end_ns, neighbours)
