"""Gathers what can explain a slow inference: how its thread spent the time.

Each thread has a `Witness`, which reads the kernel's totals before and after an inference. A
reading takes a few microseconds on warm caches, and tens on cold ones. So a recent reading serves
as the next inference's first, and a short inference gets no last one, and no evidence:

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

from profiling_daemon.runtime.garbage import Collections
from profiling_daemon.runtime.task_switches import switch_count
from profiling_daemon.runtime.thread_usage import (
    NO_USAGE,
    Usage,
    read_cpu_ns,
    read_usage,
    used_between,
)
from protocol.vocabulary import Evidence

FINEST_GRAIN_NS = 1_000_000

# Evidence may take one part in this many of the time. The rest of 1% is for what is not timed.
_PARTS = 150
_CREDIT_NS = 10**9  # how far ahead it may spend at the finest grain
_DOUBLING_NS = 50_000_000  # of further debt
_DEAREST_NS = 200_000  # a step that seems to take longer has lost the core or the lock
# Past this grain no first reading is taken, however old the last. A crowd of new threads would
# otherwise spend without limit.
_COARSEST_RENEWAL_NS = 16 * FINEST_GRAIN_NS

_NO_COUNT = ctypes.c_uint32()

# The program's threads make these, so they are bare tuples.
# When it was taken, the thread's CPU time, and its other totals.
Reading = tuple[int, int | None, Usage]
# An inference's start, its thread's witness, its first reading, and the count of task switches.
Opening = tuple[int, "Witness", Reading, int]
# An inference's first and last readings, the slack, and whether its thread switched tasks.
Observation = tuple[Reading, Reading, int, bool]

_NO_READING: Reading = (0, None, NO_USAGE)
_WITHOUT_READINGS: Observation = (_NO_READING, _NO_READING, 0, False)


class Budget:
    """Bounds the time that all threads together spend on evidence."""

    __slots__ = ("_paid_at", "grain_ns")

    def __init__(self) -> None:
        self.grain_ns = FINEST_GRAIN_NS
        self._paid_at = 0  # when enough time will have passed for all that has been spent

    def spend(self, since: int, now: int) -> None:
        """Takes note of work between two moments, and brings the grain up to date."""
        cost = now - since
        if cost > _DEAREST_NS:
            cost = _DEAREST_NS
        if self._paid_at < now:
            self._paid_at = now
        self._paid_at += _PARTS * cost
        overdraft = self._paid_at - now - _CREDIT_NS
        self.grain_ns = FINEST_GRAIN_NS << (overdraft // _DOUBLING_NS if overdraft > 0 else 0)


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
        if end - start < self._budget.grain_ns:
            return end, None
        if opening is None:
            return end, _WITHOUT_READINGS
        _, witness, first, switches = opening
        first_taken, _, _ = first
        if witness is not self or start - first_taken > end - start:
            return end, _WITHOUT_READINGS

        _, _, earlier = self._reading
        cpu_ns = read_cpu_ns()
        last_taken = monotonic_ns()
        last = (last_taken, cpu_ns, read_usage(earlier))
        self._reading = last
        self._fresh_until = last_taken + FINEST_GRAIN_NS
        is_shared = self._switches is _NO_COUNT or self._switches.value != switches
        now = monotonic_ns()
        self._budget.spend(last_taken, now)
        slack_ns = (start - first_taken) + (now - last_taken)
        return last_taken, (first, last, slack_ns, is_shared)

    def _renew(self, now: int) -> int:
        """Takes a first reading, if the budget allows. Returns the inference's start."""
        if not self._collections.is_watching:
            self._collections.watch()
            now = monotonic_ns()
        self._fresh_until = now + FINEST_GRAIN_NS
        taken, _, earlier = self._reading
        budget = self._budget
        if budget.grain_ns > FINEST_GRAIN_NS:
            budget.spend(now, now)
            if now - taken < budget.grain_ns or budget.grain_ns > _COARSEST_RENEWAL_NS:
                return now
        if self._switches is _NO_COUNT:
            count = switch_count()
            self._switches = _NO_COUNT if count is None else count
        usage = read_usage(earlier)
        budget.spend(now, monotonic_ns())
        start = monotonic_ns()
        if start > self._fresh_until:  # it lost the core or the lock, and now has a new turn
            now = start
            usage = read_usage(usage)
            start = monotonic_ns()
        self._reading = (now, read_cpu_ns(), usage)
        return start


def thread_evidence(observation: Observation) -> dict[Evidence, int]:
    """What an inference's readings say, if it has any."""
    if observation is _WITHOUT_READINGS:
        return {}
    (_, first_cpu_ns, first), (_, last_cpu_ns, last), slack_ns, is_shared = observation
    evidence = used_between(first, last)
    if first_cpu_ns is not None and last_cpu_ns is not None:
        cpu_ns = last_cpu_ns - first_cpu_ns
        evidence[Evidence.CPU] = cpu_ns
        if evidence.get(Evidence.SYSTEM, 0) > cpu_ns:  # it moves by whole ticks
            evidence[Evidence.SYSTEM] = cpu_ns
    evidence[Evidence.SLACK] = slack_ns
    evidence[Evidence.SHARED] = is_shared
    return evidence
