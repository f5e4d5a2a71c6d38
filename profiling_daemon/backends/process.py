"""Reads from /proc where a runtime's process came from, and what it costs the machine.

A process's number in /proc, its *proc id* here, is usually its pid. It is not if the daemon has a
pid namespace of its own but the outer /proc, as under `unshare --pid`.
"""

import contextlib
import enum
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from profiling_daemon.backends.cgroups import Throttling
from profiling_daemon.backends.readings import TICKS_PER_SECOND, Odometer, read_proc, ticks_to_ms
from profiling_daemon.backends.switches import SwitchCounter
from profiling_daemon.backends.threads import ThreadWaits
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues
from protocol.extension import THROTTLED_TIME, WAIT_FOR_A_CORE

_ANCESTRY_ATTEMPTS = 3


class ProcessCounter(enum.IntEnum):
    """The ids of a process's counters."""

    CPU_TIME = 0
    MINOR_FAULTS = 1
    MAJOR_FAULTS = 2
    VOLUNTARY_SWITCHES = 3
    INVOLUNTARY_SWITCHES = 4
    RESIDENT_MEMORY = 5
    WAIT_FOR_A_CORE = 6
    THROTTLED_TIME = 7


class _Description(NamedTuple):
    name: str
    text: str
    units: str | None = None
    multiplier: float = 1
    absolute: bool = False


_DESCRIPTIONS = {
    ProcessCounter.CPU_TIME: _Description(
        "CPU time", "Time that the process ran, on all cores", units="seconds", multiplier=1e-3
    ),
    ProcessCounter.MINOR_FAULTS: _Description("Minor faults", "Page faults served from memory"),
    ProcessCounter.MAJOR_FAULTS: _Description(
        "Major faults", "Page faults that waited for storage"
    ),
    ProcessCounter.VOLUNTARY_SWITCHES: _Description(
        "Voluntary context switches", "Times that a thread waited"
    ),
    ProcessCounter.INVOLUNTARY_SWITCHES: _Description(
        "Involuntary context switches", "Times that a thread was preempted"
    ),
    ProcessCounter.RESIDENT_MEMORY: _Description(
        "Resident memory",
        "Memory of the process that is in RAM",
        units="bytes",
        multiplier=1024,
        absolute=True,
    ),
    ProcessCounter.WAIT_FOR_A_CORE: _Description(
        WAIT_FOR_A_CORE,
        "Time that threads were ready to run and had no core, summed over them",
        units="seconds",
        multiplier=1e-6,
    ),
    ProcessCounter.THROTTLED_TIME: _Description(
        THROTTLED_TIME,
        "Time that a CPU limit stopped the process's cgroup, summed over the cores",
        units="seconds",
        multiplier=1e-6,
    ),
}


class Stat(NamedTuple):
    """The columns of /proc/PID/stat that we use."""

    name: bytes
    is_running: bool  # or ready to run
    parent: int  # a proc id
    minor_faults: int
    major_faults: int
    user_ticks: int
    system_ticks: int
    threads: int
    start_ticks: int  # since the machine started
    resident_pages: int
    core: int  # that it last ran on


def read_stat(proc_id: int, thread: int | None = None) -> Stat:
    """Reads a whole process, or one of its threads. May raise `OSError`."""
    folder = f"/proc/{proc_id}/task/{thread}" if thread else f"/proc/{proc_id}"
    # Columns are counted from the one after the name, which is in brackets and may hold anything.
    up_to_name, _, after_name = read_proc(f"{folder}/stat").rpartition(b") ")
    if not after_name or after_name.startswith(b"X"):  # it is being removed, and has no parent
        raise ProcessLookupError
    columns = after_name.split()
    return Stat(
        name=up_to_name.partition(b" (")[2],
        is_running=columns[0] == b"R",
        parent=int(columns[1]),
        minor_faults=int(columns[7]),
        major_faults=int(columns[9]),
        user_ticks=int(columns[11]),
        system_ticks=int(columns[12]),
        threads=int(columns[17]),
        start_ticks=int(columns[19]),
        resident_pages=int(columns[21]),
        core=int(columns[36]),
    )


def _read_numbers(path: str, key: bytes) -> list[int]:
    """Reads the numbers on the line that starts with `key`."""
    for line in read_proc(path).split(b"\n"):
        if line.startswith(key):
            return [int(word) for word in line.removeprefix(key).split()]
    return []


@functools.cache
def _namespace_depth() -> int:
    """Returns how far our pid namespace lies below that of /proc."""
    pids = _read_numbers("/proc/self/status", b"NSpid:")  # one for each namespace, outermost first
    return max(0, len(pids) - 1)


def _proc_id_of(pid: int) -> int:
    if not _namespace_depth():
        return pid
    if not hasattr(os, "pidfd_open"):
        raise ProcessLookupError
    pidfd = os.pidfd_open(pid)
    try:
        return _read_numbers(f"/proc/self/fdinfo/{pidfd}", b"Pid:")[0]
    finally:
        os.close(pidfd)


def pid_of(proc_id: int) -> int:
    """Returns our pid for a process, or 0 if it is outside our namespace."""
    depth = _namespace_depth()
    if not depth or not proc_id:
        return proc_id
    pids = _read_numbers(f"/proc/{proc_id}/status", b"NSpid:")
    return pids[depth] if len(pids) > depth else 0


def ancestors(pid: int) -> list[int]:
    """Returns the pids of the parent, its parent and so on, as far as they can be read.

    Raises `OSError` if the process itself cannot be read.
    """
    chain: list[int] = []
    for _ in range(_ANCESTRY_ATTEMPTS):
        chain = []
        proc_id = read_stat(_proc_id_of(pid)).parent
        # If an ancestor has just exited, its child has a new parent, so start again.
        with contextlib.suppress(OSError):
            while True:
                ancestor = pid_of(proc_id)
                if not ancestor or ancestor in chain:
                    return chain
                chain.append(ancestor)
                proc_id = read_stat(proc_id).parent
    return chain


def start_time(pid: int) -> int:
    """Returns when a process started, in clock ticks since the machine did. May raise `OSError`."""
    return read_stat(_proc_id_of(pid)).start_ticks


def environment(pid: int) -> dict[str, str]:
    """Returns the variables that a process was started with. May raise `OSError`."""
    variables = {}
    for setting in os.fsdecode(read_proc(f"/proc/{_proc_id_of(pid)}/environ")).split("\0"):
        name, _, value = setting.partition("=")
        variables[name] = value
    return variables


def _start_on_our_clock(start_ticks: int) -> int:
    # Linux rounds the start down to a tick, so take the tick's end.
    since_boot_ns = (start_ticks + 1) * 10**9 // TICKS_PER_SECOND
    age_ns = max(0, time.clock_gettime_ns(time.CLOCK_BOOTTIME) - since_boot_ns)
    return max(0, time.monotonic_ns() - age_ns)


class ProcessContext(BackendContext):
    """One process's counters. With `from_now`, what it has used so far is left out.

    Raises `OSError` if the process cannot be read.

    The counters of `waits` and `throttling` are declared here, unless their source is hidden. They
    have a pace of their own, so whoever sets `on_selection` samples them.
    """

    sampled_at_once = True

    def __init__(self, name: str, pid: int, from_now: bool = False) -> None:
        self.name = name
        self.pid = pid
        self.on_selection: Callable[[], None] = lambda: None
        self._proc_id = _proc_id_of(pid)
        self._start_ticks = read_stat(self._proc_id).start_ticks
        self._active: set[int] = set(ProcessCounter)
        self._odometer = Odometer()
        self._switches = SwitchCounter(self._proc_id)
        self.waits: ThreadWaits | None = None
        self.throttling: Throttling | None = None
        with contextlib.suppress(OSError):
            self.waits = ThreadWaits(self._proc_id, pid)
        with contextlib.suppress(OSError):
            self.throttling = Throttling(self._proc_id)
        if from_now:
            list(self.report_counter_values())  # and throw it away
            while self._switches.is_in_pass:
                self._switches.sample()
        else:
            self.counting_since_ns = _start_on_our_clock(self._start_ticks)

    def is_alive(self) -> bool:
        """Whether the process is still there, and not another with its pid."""
        try:
            return read_stat(self._proc_id).start_ticks == self._start_ticks
        except (FileNotFoundError, ProcessLookupError):
            return False

    def register_counters(self, registry: CounterRegistry) -> None:
        is_hidden = {
            ProcessCounter.WAIT_FOR_A_CORE: self.waits is None,
            ProcessCounter.THROTTLED_TIME: self.throttling is None,
        }
        for counter, description in _DESCRIPTIONS.items():
            if is_hidden.get(counter):
                continue
            registry.counter(
                "process",
                description.name,
                description=description.text,
                units=description.units,
                multiplier=description.multiplier,
                absolute=description.absolute,
                id=counter.value,
            )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = set(counter_ids)
        self.on_selection()

    def report_counter_values(self) -> Iterator[CounterValues]:
        try:
            stat = read_stat(self._proc_id)
            if stat.start_ticks != self._start_ticks:  # the pid has a new owner
                return
            switches = self._sample_switches()
        except (FileNotFoundError, ProcessLookupError):
            return  # it has exited, and its socket is about to say so
        counts: dict[int, int] = {
            ProcessCounter.CPU_TIME: ticks_to_ms(stat.user_ticks + stat.system_ticks),
            ProcessCounter.MINOR_FAULTS: stat.minor_faults,
            ProcessCounter.MAJOR_FAULTS: stat.major_faults,
        }
        wanted = {uid: count for uid, count in counts.items() if uid in self._active}
        values = self._odometer.advance(wanted) | switches
        # The resident size reads 0 while the process exits.
        if ProcessCounter.RESIDENT_MEMORY in self._active and stat.resident_pages:
            resident_bytes = stat.resident_pages * os.sysconf("SC_PAGE_SIZE")
            values[ProcessCounter.RESIDENT_MEMORY] = resident_bytes // 1024
        yield CounterValues(values)

    def _sample_switches(self) -> dict[int, int]:
        """Returns the deltas of both kinds of context switch, if either is wanted."""
        voluntary = ProcessCounter.VOLUNTARY_SWITCHES
        involuntary = ProcessCounter.INVOLUNTARY_SWITCHES
        if self._active.isdisjoint({voluntary, involuntary}):
            return {}
        growth = self._switches.sample()
        return {voluntary: growth.voluntary, involuntary: growth.involuntary} if growth else {}
