"""Divides an inference's extra time among causes. It is a pure function of the evidence.

A thread's time is CPU time, waiting for a core, or a rest in which it slept. What each has beyond a
usual inference's goes into a pool. Causes then claim from the pools, the most specific first, so no
nanosecond is given twice:

    pool      is claimed by                                                what is left is
    CPU       its own collections, page faults, its workers' wait          work
    wait      others' collections that stalled it, throttling              cpu_wait
    rest      others' collections, major faults, its workers' wait         blocked

Say that it took 35 ms and not 5, with the usual CPU time, and another thread collected for 28 ms.
The rest is 30 ms. The collection claims 28, and 2 are `blocked`.

Without readings of its own thread, all the time is in one pool. Only collections and the process's
sampled counters claim from that, and what is left is `unknown`. The same goes for a task that
shares its thread, except that it was surely `blocked` while the whole thread slept. But the time in
which a task is known to have held its thread is divided first, as an inference of its own.

Last, the time in which the profiler itself was hard at work is taken from the causes it mimics.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from profiling_daemon.analysis.causes.explanation import Cause
from protocol.vocabulary import Evidence

# What a fault can plausibly cost. These keep a few faults from being blamed for a long stall.
_LONGEST_MINOR_FAULT_NS = 250_000  # one that clears a huge page
_LONGEST_MAJOR_FAULT_NS = 10_000_000
_FEWEST_MINOR_FAULTS = 16
_NOTABLE_PART = 0.1  # of the excess; less is not worth turning a measurement into an estimate
_LOCK_POLL_NS = 6_000_000  # a thread that waits for the interpreter's lock wakes after 5 ms
_STALLED_PART = 0.25  # of another thread's collection; a thread that slept so long waited for it
_LIKE_THE_PROFILER = (Cause.BLOCKED, Cause.CPU_WAIT, Cause.WORK, Cause.UNKNOWN)


@dataclass(frozen=True, slots=True)
class Readings:
    """An inference's time, with the evidence that is known of it."""

    duration_ns: int
    evidence: Mapping[Evidence, int] = field(default_factory=dict)

    @property
    def is_shared(self) -> bool:
        return bool(self.evidence.get(Evidence.SHARED))

    @property
    def has_own_thread(self) -> bool:
        """Whether its thread's readings are known, and are its own."""
        return Evidence.CPU in self.evidence and not self.is_shared

    @property
    def rest_ns(self) -> int:
        """The least time in which its thread neither ran nor was known to wait for a core."""
        busy_ns = self.evidence[Evidence.CPU] + self.evidence.get(Evidence.CPU_WAIT, 0)
        return self.duration_ns - busy_ns

    @property
    def least_own_cpu_ns(self) -> int:
        """The part of its thread's CPU time that cannot have been another task's."""
        held_ns = self.evidence.get(Evidence.HELD, 0) if self.is_shared else self.duration_ns
        away_ns = max(self.duration_ns - held_ns, 0)
        return max(min(self.evidence.get(Evidence.CPU, 0), self.duration_ns) - away_ns, 0)


@dataclass(frozen=True, slots=True)
class Sampled:
    """What a counter of the whole process suggests for one inference."""

    total_ns: int = 0  # all that was counted around it
    rise_ns: int = 0  # its share of what was counted beyond the usual rate
    fraction: float = 0  # how much of the threads' time that was, for a counter that is always high


@dataclass(frozen=True, slots=True)
class Counters:
    wait: Sampled = Sampled()
    throttled: Sampled = Sampled()
    # The process has been throttled, and no sample says whether it was at this time.
    may_be_throttled: bool = False
    neighbours_ns: int = 0  # the CPU time that other processes were seen to use meanwhile


@dataclass(slots=True)
class Division:
    """Each cause's part of the extra time. What they leave is not known."""

    parts: dict[Cause, int] = field(default_factory=dict)
    estimated: set[Cause] = field(default_factory=set)

    def give(self, cause: Cause, part_ns: int, is_estimated: bool = False) -> None:
        if part_ns > 0:
            self.parts[cause] = self.parts.get(cause, 0) + part_ns
            if is_estimated:
                self.estimated.add(cause)

    def fit(self, whole_ns: int) -> None:
        """Shrinks the parts alike, if together they exceed the whole."""
        total_ns = sum(self.parts.values())
        if total_ns > whole_ns:
            self.parts = {cause: ns * whole_ns // total_ns for cause, ns in self.parts.items()}


class _Pool:
    """Time that no cause has claimed yet."""

    def __init__(self, size_ns: int) -> None:
        self.left_ns = max(size_ns, 0)

    def take(self, wanted_ns: int | None = None) -> int:
        """Takes as much as there is of what is wanted, which by default is all."""
        taken_ns = self.left_ns if wanted_ns is None else min(max(wanted_ns, 0), self.left_ns)
        self.left_ns -= taken_ns
        return taken_ns


def divide(slow: Readings, usual: Readings, counters: Counters) -> Division:
    """Says what made an inference take longer than a usual one."""
    division = Division()
    if slow.has_own_thread:
        _divide_by_thread(division, slow, usual, counters)
    elif Evidence.HELD in slow.evidence and Evidence.CPU in slow.evidence:
        _divide_task(division, slow, usual, counters)
    else:
        _divide_by_process(division, slow, usual, counters)
    excess_ns = max(slow.duration_ns - usual.duration_ns, 0)
    division.fit(excess_ns)
    _charge_the_profiler(division, _extra(Evidence.PROFILER, slow, usual), excess_ns)
    return division


def _charge_the_profiler(division: Division, overlap_ns: int, excess_ns: int) -> None:
    """Gives the profiler what its work looks like from outside, up to the time that it worked."""
    overlap = _Pool(overlap_ns)
    for cause in _LIKE_THE_PROFILER:
        if cause in division.parts:
            division.parts[cause] -= overlap.take(division.parts[cause])
    division.parts = {cause: ns for cause, ns in division.parts.items() if ns}
    unclaimed_ns = excess_ns - sum(division.parts.values())
    division.give(Cause.PROFILER, min(overlap_ns, unclaimed_ns), is_estimated=True)


def _extra(kind: Evidence, slow: Readings, usual: Readings) -> int:
    """How much more of something the slow inference had."""
    return max(slow.evidence.get(kind, 0) - usual.evidence.get(kind, 0), 0)


def _divide_by_process(
    division: Division, slow: Readings, usual: Readings, counters: Counters
) -> None:
    time = _Pool(slow.duration_ns - usual.duration_ns)
    division.give(Cause.GARBAGE_COLLECTION, time.take(_extra(Evidence.GC, slow, usual)))

    def likely_ns(sampled: Sampled) -> int:
        steady_ns = min(int(sampled.fraction * time.left_ns), sampled.total_ns)
        return max(sampled.rise_ns, steady_ns)

    throttled_ns = likely_ns(counters.throttled)
    waited_ns = likely_ns(counters.wait)
    # The limit is the whole cgroup's, so it counts only as far as this process waited.
    if counters.wait.total_ns:
        throttled_ns = min(throttled_ns, counters.wait.total_ns)
    division.give(Cause.THROTTLED, time.take(throttled_ns), is_estimated=True)
    if not counters.may_be_throttled:
        division.give(Cause.CPU_WAIT, time.take(waited_ns - throttled_ns), is_estimated=True)

    if Evidence.CPU in slow.evidence and _cause_of_rest(slow) is Cause.BLOCKED:
        claimed_ns = sum(division.parts.values())
        usual_ns = usual.duration_ns - usual.least_own_cpu_ns
        division.give(Cause.BLOCKED, time.take(slow.rest_ns - usual_ns - claimed_ns))


def _divide_task(division: Division, slow: Readings, usual: Readings, counters: Counters) -> None:
    """Divides the time in which a task held its thread, then adds what is known of the whole."""
    _divide_by_thread(division, _while_held(slow), usual, counters)
    time = _Pool(slow.duration_ns - usual.duration_ns - sum(division.parts.values()))
    whole = Division()
    _divide_by_process(whole, slow, usual, counters)
    for cause, part_ns in whole.parts.items():
        more_ns = time.take(part_ns - division.parts.get(cause, 0))
        division.give(cause, more_ns, is_estimated=cause in whole.estimated)


def _while_held(task: Readings) -> Readings:
    """A task's readings, with all that other tasks may have had as slack."""
    evidence = dict(task.evidence)
    held_ns = min(evidence[Evidence.HELD], task.duration_ns)
    away_ns = task.duration_ns - held_ns
    slack_ns = evidence.get(Evidence.SLACK, 0) + away_ns
    # Time in faults that may have been another task's is neither this one's faults nor its work.
    has_faults = evidence.get(Evidence.MINOR_FAULTS, 0) >= _FEWEST_MINOR_FAULTS
    if has_faults and Evidence.SYSTEM in evidence:
        doubtful_ns = min(evidence[Evidence.SYSTEM], away_ns)
        evidence[Evidence.SYSTEM] -= doubtful_ns
        slack_ns += doubtful_ns
    return Readings(held_ns, {**evidence, Evidence.SLACK: slack_ns, Evidence.SHARED: 0})


def _divide_by_thread(
    division: Division, slow: Readings, usual: Readings, counters: Counters
) -> None:
    cpu, wait, rest = _pools(slow, usual)
    doubtful = _doubtful_wait(slow, usual, counters, wait.left_ns, cpu.left_ns + rest.left_ns)
    own_wait_ns = wait.left_ns + doubtful.left_ns

    own_collections_ns = _extra(Evidence.OWN_GC, slow, usual)
    other_collections_ns = _extra(Evidence.GC, slow, usual) - own_collections_ns
    division.give(Cause.GARBAGE_COLLECTION, cpu.take(own_collections_ns))
    slept_ns = rest.take(other_collections_ns)
    division.give(Cause.GARBAGE_COLLECTION, slept_ns)
    if slept_ns >= _STALLED_PART * other_collections_ns:
        # It wakes every few milliseconds to ask for the interpreter's lock, and may then wait for a
        # core that would be of no use to it.
        futile_ns = other_collections_ns - slow.rest_ns - slow.evidence[Evidence.CPU]
        division.give(Cause.GARBAGE_COLLECTION, wait.take(futile_ns))

    minor_faults = _extra(Evidence.MINOR_FAULTS, slow, usual)
    if minor_faults >= _FEWEST_MINOR_FAULTS:
        system_ns = _extra(Evidence.SYSTEM, slow, usual)
        faults_ns = min(system_ns, minor_faults * _LONGEST_MINOR_FAULT_NS)
        division.give(Cause.PAGE_FAULTS, cpu.take(faults_ns))
    major_faults = _extra(Evidence.MAJOR_FAULTS, slow, usual)
    if 2 * major_faults >= _extra(Evidence.VOLUNTARY_SWITCHES, slow, usual):
        division.give(Cause.PAGE_FAULTS, rest.take(major_faults * _LONGEST_MAJOR_FAULT_NS))

    throttled_ns = wait.take(counters.throttled.total_ns)
    throttled_ns += doubtful.take(counters.throttled.total_ns - throttled_ns)
    division.give(Cause.THROTTLED, throttled_ns, is_estimated=True)
    if not counters.may_be_throttled:
        division.give(Cause.CPU_WAIT, wait.take())
        division.give(Cause.CPU_WAIT, doubtful.take(), is_estimated=True)

    # A thread that waits for its workers spins or sleeps, and only the process's counters show why.
    # They also count threads that have nothing to do with it, so a small rise proves nothing.
    stopped_ns = max(counters.throttled.rise_ns - throttled_ns, 0)
    others_wait_ns = counters.wait.rise_ns - own_wait_ns
    if rest.left_ns > cpu.left_ns and _may_have_waited_for_the_lock(slow):
        # The lock's holder and the workers may only have kept each other from the cores.
        others_wait_ns = min(others_wait_ns, counters.neighbours_ns - own_wait_ns)
    workers_wait_ns = max(others_wait_ns, stopped_ns)
    if 2 * workers_wait_ns >= cpu.left_ns + rest.left_ns:
        stalled_ns = rest.take(workers_wait_ns)
        stalled_ns += cpu.take(workers_wait_ns - stalled_ns)
        stopped_ns = min(stopped_ns, stalled_ns)
        division.give(Cause.THROTTLED, stopped_ns, is_estimated=True)
        division.give(Cause.CPU_WAIT, stalled_ns - stopped_ns, is_estimated=True)

    division.give(Cause.WORK, cpu.take())
    division.give(_cause_of_rest(slow), rest.take())


def _pools(slow: Readings, usual: Readings) -> tuple[_Pool, _Pool, _Pool]:
    """The extra CPU time, wait and rest. Each is the least that the readings allow."""
    cpu_ns = slow.evidence[Evidence.CPU]
    wait_ns = slow.evidence.get(Evidence.CPU_WAIT, 0)
    if Evidence.CPU in usual.evidence:  # if it is a task, it had at most what its thread had
        usual_cpu_ns = min(usual.evidence[Evidence.CPU], usual.duration_ns)
        usual_wait_ns = min(usual.evidence.get(Evidence.CPU_WAIT, 0), usual.duration_ns)
        usual_rest_ns = max(usual.duration_ns - usual_cpu_ns - usual_wait_ns, 0)
    else:  # a usual one may spend all its time in any of the three
        usual_cpu_ns = usual_wait_ns = usual_rest_ns = usual.duration_ns
    # The readings also cover the slack, which is not part of the inference.
    slack_ns = slow.evidence.get(Evidence.SLACK, 0)
    return (
        _Pool(cpu_ns - slack_ns - usual_cpu_ns),
        _Pool(wait_ns - slack_ns - usual_wait_ns),
        _Pool(slow.rest_ns - usual_rest_ns),
    )


def _doubtful_wait(
    slow: Readings, usual: Readings, counters: Counters, wait_ns: int, others_ns: int
) -> _Pool:
    """The wait that may lie in the slack, as far as the samples around the inference show it too.

    `wait_ns` and `others_ns` are what the pools already hold.
    """
    excess_ns = slow.duration_ns - usual.duration_ns
    likely_ns = min(_extra(Evidence.CPU_WAIT, slow, usual), counters.wait.rise_ns)
    doubtful_ns = min(likely_ns, excess_ns - others_ns) - wait_ns
    return _Pool(doubtful_ns if doubtful_ns >= _NOTABLE_PART * excess_ns else 0)


def _may_have_waited_for_the_lock(slow: Readings) -> bool:
    """Whether a thread woke as often as one does that waits for the interpreter's lock."""
    return slow.evidence.get(Evidence.VOLUNTARY_SWITCHES, 0) * _LOCK_POLL_NS >= slow.rest_ns


def _cause_of_rest(slow: Readings) -> Cause:
    """What a thread did while it neither ran nor, as far as is known, waited for a core."""
    slept = slow.evidence.get(Evidence.VOLUNTARY_SWITCHES)
    preempted = slow.evidence.get(Evidence.INVOLUNTARY_SWITCHES)
    if Evidence.CPU_WAIT in slow.evidence:
        # One that never slept lost the time to something unseen, such as a hypervisor.
        return Cause.UNKNOWN if slept == 0 else Cause.BLOCKED
    if slept and preempted == 0:
        return Cause.BLOCKED
    if preempted and slept == 0:
        return Cause.CPU_WAIT
    return Cause.UNKNOWN
