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

A server with a thread for each request has no recent reading. But a thread's totals begin at zero,
so once the budget is short its *birth* stands in for its first reading. The time of that is looked
up only for a slow inference. It is known to a tick, which adds up to 10 ms of slack.

Reading the CPU clock makes the scheduler notice that a thread's turn is over, so on a busy core the
thread often waits right there. Outside the inference's times, that wait would vanish from its
latency. So that one call lies inside them, and the rest of a reading outside.
"""

import ctypes
from time import monotonic_ns

from profiling_daemon.runtime.garbage import Collections
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.task_switches import switch_count
from profiling_daemon.runtime.tenure import Tenure
from profiling_daemon.runtime.thread_usage import (
    NO_USAGE,
    USAGE_AT_BIRTH,
    Usage,
    read_birth_ns,
    read_cpu_ns,
    read_usage,
    used_between,
)
from protocol.vocabulary import Evidence

FINEST_GRAIN_NS = 1_000_000

# Evidence may take one part in this many of the time. The rest of 1% is for every span's checks.
_PARTS = 250
_CREDIT_NS = 2_000_000_000  # how far ahead it may spend at the finest grain
_DOUBLING_NS = 200_000_000  # of further debt
_UNTIMED_NS = 3000  # of each step: the calls that lead to it, and the CPU clock
_DEAREST_NS = 200_000  # a step that seems to take longer has lost the core or the lock
# No reading counts as recent for longer. At a coarser grain no first reading is taken, since a
# crowd of threads would otherwise spend without limit.
_LONGEST_RECENT_NS = 16 * FINEST_GRAIN_NS
_GRAIN_FOR_BIRTHS_NS = 4 * FINEST_GRAIN_NS  # from which a new thread takes no first reading
_AT_BIRTH = 0  # in place of the time of a reading

_NO_COUNT = ctypes.c_uint32()

# The program's threads make these, so they are bare tuples.
# What stands for its thread, when it was taken, the thread's CPU time, and its other totals.
Reading = tuple[object, int, int | None, Usage]
# An inference's first and last readings, the slack, whether its thread switched tasks, and if so
# for how long the inference is known to have held it.
Observation = tuple[Reading, Reading, int, bool, int | None]

NO_READING: Reading = (None, 0, None, NO_USAGE)
_WITHOUT_READINGS: Observation = (NO_READING, NO_READING, 0, False, None)


class Budget:
    """Bounds the time that all threads together spend on evidence."""

    __slots__ = ("_paid_at", "grain_ns", "recent_ns")

    def __init__(self) -> None:
        self.grain_ns = FINEST_GRAIN_NS
        self.recent_ns = FINEST_GRAIN_NS
        self._paid_at = 0  # when enough time will have passed for all that has been spent

    def spend(self, since: int, now: int) -> None:
        """Takes note of work between two moments."""
        cost = now - since + _UNTIMED_NS
        if cost > _DEAREST_NS:
            cost = _DEAREST_NS
        if self._paid_at < now:
            self._paid_at = now
        self._paid_at += _PARTS * cost
        self.update(now)

    def update(self, now: int) -> None:
        overdraft = self._paid_at - now - _CREDIT_NS
        grain = FINEST_GRAIN_NS << (overdraft // _DOUBLING_NS if overdraft > 0 else 0)
        self.grain_ns = grain
        self.recent_ns = grain if grain < _LONGEST_RECENT_NS else _LONGEST_RECENT_NS


class Witness:
    """Observes the inferences of one thread, and is used only in that thread."""

    __slots__ = (
        "_budget",
        "_collections",
        "_token",
        "has_tasks",
        "reading",
        "recent_until",
        "switches",
        "thread_id",
    )

    def __init__(self, budget: Budget, collections: Collections) -> None:
        self.thread_id: int = thread.get_native_id()
        self.reading = NO_READING  # the latest
        self.recent_until = 0
        self.switches = _NO_COUNT
        self.has_tasks = False  # an inference has shared the thread, so later ones need a `Tenure`
        self._budget = budget
        self._collections = collections
        self._token = object()  # a thread's id could be given to another

    def open(self) -> tuple[int, Reading, int]:
        """Begins an inference. Returns its start, its first reading and the count of switches."""
        start = monotonic_ns()
        if start > self.recent_until:
            start = self.renew(start)
        return start, self.reading, self.switches.value

    def renew(self, now: int) -> int:
        """Takes a first reading, if the budget allows. Returns the inference's start."""
        if not self._collections.is_watching:
            self._collections.watch()
            now = monotonic_ns()
        budget = self._budget
        if budget.grain_ns >= _GRAIN_FOR_BIRTHS_NS:
            budget.update(now)
        if self.reading is NO_READING:
            count = switch_count()
            self.switches = _NO_COUNT if count is None else count
            if budget.grain_ns >= _GRAIN_FOR_BIRTHS_NS:
                self.reading = (self._token, _AT_BIRTH, 0, USAGE_AT_BIRTH)
                return monotonic_ns()
        if budget.grain_ns > _LONGEST_RECENT_NS:
            self.recent_until = now + _LONGEST_RECENT_NS
            return now
        _, _, _, earlier = self.reading
        usage = read_usage(earlier)
        budget.spend(now, monotonic_ns())
        start = monotonic_ns()
        if start - now > FINEST_GRAIN_NS:  # it lost the core or the lock, and has a new turn
            now = start
            usage = read_usage(usage)
            start = monotonic_ns()
        self.reading = (self._token, now, read_cpu_ns(), usage)
        self.recent_until = now + budget.recent_ns
        return start

    def close(
        self, start: int, first: Reading, switches: int, end: int, tenure: Tenure | None = None
    ) -> tuple[int, Observation | None]:
        """Takes what `open` gave, and the time. Returns the inference's end, and what was seen.

        If the first reading is another thread's, or too old, only collections can be told.
        """
        budget = self._budget
        if end - start < budget.grain_ns:
            return end, None
        token, first_taken, _, _ = first
        if token is not self._token:
            return end, _WITHOUT_READINGS

        _, _, _, earlier = self.reading
        cpu_ns = read_cpu_ns()
        last_taken = monotonic_ns()
        last = (token, last_taken, cpu_ns, read_usage(earlier))
        self.reading = last
        self.recent_until = last_taken + budget.recent_ns
        has_switched = self.switches.value != switches
        is_shared = has_switched or self.switches is _NO_COUNT
        held_ns = None
        if has_switched:
            self.has_tasks = True
            if tenure is not None:
                tenure.mark(self.switches, last_taken)
                held_ns = tenure.held_ns
        if first_taken == _AT_BIRTH:
            first_taken = read_birth_ns()
        now = monotonic_ns()
        budget.spend(last_taken, now)
        if start - first_taken > end - start:
            return last_taken, _WITHOUT_READINGS
        slack_ns = (start - first_taken) + (now - last_taken)
        return last_taken, (first, last, slack_ns, is_shared, held_ns)


def thread_evidence(observation: Observation) -> dict[Evidence, int]:
    """What an inference's readings say, if it has any."""
    if observation is _WITHOUT_READINGS:
        return {}
    first_reading, last_reading, slack_ns, is_shared, held_ns = observation
    _, _, first_cpu_ns, first = first_reading
    _, _, last_cpu_ns, last = last_reading
    evidence = used_between(first, last)
    if first_cpu_ns is not None and last_cpu_ns is not None:
        cpu_ns = last_cpu_ns - first_cpu_ns
        evidence[Evidence.CPU] = cpu_ns
        if evidence.get(Evidence.SYSTEM, 0) > cpu_ns:  # it moves by whole ticks
            evidence[Evidence.SYSTEM] = cpu_ns
    evidence[Evidence.SLACK] = slack_ns
    evidence[Evidence.SHARED] = is_shared
    if held_ns is not None:
        evidence[Evidence.HELD] = held_ns
    return evidence
