"""Gathers what can explain a slow inference: how its thread spent the time.

Each thread has a `Witness`, which reads the kernel's totals before and after an inference. A
reading takes from 3 µs, when caches are warm, to 40 µs. So a recent reading serves as the next
inference's first, and a short inference gets no last one, and no evidence:

    inferences    |-| |-| |-| |----------------| |-| |----------|
    readings      ^                            ^                ^
                  '-- slack --'

"Recent" and "short" both mean less than the `Budget`'s *grain*. That is 1 ms, and doubles for as
long as evidence costs more than its share of the time. So the usual inferences lose their evidence
first, and the slow ones last.

Reading the CPU clock makes the scheduler notice that a thread's turn is over, so on a busy core the
thread often waits right there. Outside the inference's times, that wait would vanish from its
latency. So that one call lies inside them, and the rest of a reading outside.
"""

import ctypes
from time import monotonic_ns
from typing import NamedTuple

from profiling_daemon.runtime.garbage import Collections
from profiling_daemon.runtime.task_switches import switch_count
from profiling_daemon.runtime.thread_usage import Usage, read_cpu_ns, read_usage
from protocol.vocabulary import Evidence

FINEST_GRAIN_NS = 1_000_000

# Evidence may take one part in this many of the time. The rest of 1% is for what is not timed.
_PARTS = 160
_CREDIT_NS = 10**9  # how far ahead it may spend at the finest grain
_DOUBLING_NS = 50_000_000  # of further debt
_DEAREST_NS = 200_000  # a step that seems to take longer has lost the core or the lock
# A thread that has no recent reading counts as having one of this age, so that a crowd of new
# threads cannot spend what the slow inferences need.
_OLDEST_NS = 16 * FINEST_GRAIN_NS

_NO_COUNT = ctypes.c_uint32()
_OF_USAGE = (  # in the order of its fields
    Evidence.SYSTEM,
    Evidence.CPU_WAIT,
    Evidence.MINOR_FAULTS,
    Evidence.MAJOR_FAULTS,
    Evidence.VOLUNTARY_SWITCHES,
    Evidence.INVOLUNTARY_SWITCHES,
)


class Budget:
    """Bounds the time that all threads together spend on evidence."""

    __slots__ = ("_paid_at", "grain_ns")

    def __init__(self) -> None:
        self.grain_ns = FINEST_GRAIN_NS
        self._paid_at = 0  # when enough time will have passed for all that has been spent

    def spend(self, since: int, now: int) -> None:
        """Takes note of work between two moments."""
        self._paid_at = max(self._paid_at, now) + _PARTS * min(now - since, _DEAREST_NS)
        self.update(now)

    def update(self, now: int) -> None:
        overdraft = max(0, self._paid_at - now - _CREDIT_NS)
        self.grain_ns = FINEST_GRAIN_NS << overdraft // _DOUBLING_NS


class Reading(NamedTuple):
    taken_ns: int
    cpu_ns: int | None
    usage: Usage


_NO_READING = Reading(0, None, Usage())

# An inference's start, its thread's witness, its first reading, and the count of task switches.
# Every inference makes one, so it is a bare tuple.
Opening = tuple[int, "Witness", Reading, int]


class Observation(NamedTuple):
    """What was seen of one inference. It may have no readings."""

    first: Reading = _NO_READING
    last: Reading = _NO_READING
    slack_ns: int = 0
    is_shared: bool = False

    def of_thread(self) -> dict[Evidence, int]:
        """The evidence that the readings give."""
        first, last, slack_ns, is_shared = self
        if first is _NO_READING:
            return {}
        evidence = {
            name: after - before
            for name, before, after in zip(_OF_USAGE, first.usage, last.usage, strict=True)
            if before is not None and after is not None
        }
        if first.cpu_ns is not None and last.cpu_ns is not None:
            cpu_ns = last.cpu_ns - first.cpu_ns
            evidence[Evidence.CPU] = cpu_ns
            if evidence.get(Evidence.SYSTEM, 0) > cpu_ns:  # it moves by whole ticks
                evidence[Evidence.SYSTEM] = cpu_ns
        evidence[Evidence.SLACK] = slack_ns
        evidence[Evidence.SHARED] = is_shared
        return evidence


class Witness:
    """Observes the inferences of one thread, and is called only in that thread."""

    __slots__ = ("_budget", "_collections", "_fresh_until", "_reading", "_switches")

    def __init__(self, budget: Budget, collections: Collections) -> None:
        self._budget = budget
        self._collections = collections
        self._reading = _NO_READING
        self._fresh_until = 0
        self._switches = _NO_COUNT

    def open(self) -> Opening:
        """Begins an inference."""
        start = monotonic_ns()
        if start > self._fresh_until:
            start = self._renew(start)
        return start, self, self._reading, self._switches.value

    def close(
        self, opening: Opening | None, start: int, end: int
    ) -> tuple[int, Observation | None]:
        """Takes an inference that has just ended. Returns its end, and what was seen of it.

        `opening` may be another thread's. Without one of its own, only collections can be told.
        """
        budget = self._budget
        if end - start < budget.grain_ns:
            return end, None
        if opening is not None:
            _, witness, first, switches = opening
            if witness is self and start - first.taken_ns <= end - start:
                return self._observe(first, switches, start)
        return end, Observation()

    def _observe(self, first: Reading, switches: int, start: int) -> tuple[int, Observation]:
        cpu_ns = read_cpu_ns()
        end = monotonic_ns()
        last = Reading(end, cpu_ns, read_usage(self._reading.usage))
        self._reading = last
        self._fresh_until = end + FINEST_GRAIN_NS
        is_shared = self._switches is _NO_COUNT or self._switches.value != switches
        now = monotonic_ns()
        self._budget.spend(end, now)
        return end, Observation(first, last, start - first.taken_ns + now - end, is_shared)

    def _renew(self, now: int) -> int:
        """Takes a first reading, if the budget allows. Returns the inference's start."""
        if not self._collections.is_watching:
            self._collections.watch()
            now = monotonic_ns()
        self._fresh_until = now + FINEST_GRAIN_NS
        budget = self._budget
        budget.update(now)
        if min(now - self._reading.taken_ns, _OLDEST_NS) < budget.grain_ns:
            return now
        if self._switches is _NO_COUNT:
            count = switch_count()
            self._switches = _NO_COUNT if count is None else count
        usage = read_usage(self._reading.usage)
        budget.spend(now, monotonic_ns())
        start = monotonic_ns()
        self._reading = Reading(now, read_cpu_ns(), usage)
        return start
