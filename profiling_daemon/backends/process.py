"""What /proc says of a connected runtime's process: where it came from, and what it costs the machine."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator, Sequence

from profiling_daemon.backends.host import Odometer, read_proc
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues

_CPU, _MINOR, _MAJOR, _VOLUNTARY, _INVOLUNTARY, _RESIDENT = range(6)
_COUNTERS = (
    (_CPU, "CPU time", "Time that the process ran, on all cores", "seconds", 1e-3),
    (_MINOR, "Minor faults", "Page faults served from memory", None, 1),
    (_MAJOR, "Major faults", "Page faults that waited for storage", None, 1),
    (_VOLUNTARY, "Voluntary context switches", "Times that a thread waited", None, 1),
    (_INVOLUNTARY, "Involuntary context switches", "Times that a thread was preempted", None, 1),
    (_RESIDENT, "Resident memory", "Memory of the process that is in RAM", "bytes", 1024),
)
# Columns of /proc/PID/stat, counted from the one after the name.
_STATE, _PARENT, _MINFLT, _MAJFLT, _UTIME, _STIME, _STARTED, _RSS = 0, 1, 7, 9, 11, 12, 19, 21
_SWITCHES = re.compile(rb"ctxt_switches:\s+(\d+)")
_WALKS = 3  # attempts to read a line of ancestors


def _stat(entry: int) -> list[bytes]:
    """`entry` is a process's number in /proc."""
    columns = read_proc(f"/proc/{entry}/stat").rpartition(b") ")[2].split()
    if not columns or columns[_STATE] == b"X":  # it is being removed, and shows no parent any more
        raise ProcessLookupError
    return columns


def _numbers(path: str, key: bytes) -> list[int]:
    for line in read_proc(path).split(b"\n"):
        if line.startswith(key):
            return [int(word) for word in line.split()[1:]]
    return []


@functools.cache
def _depth() -> int:
    """How far our pid namespace lies below that of /proc. `unshare --pid` alone leaves the outer /proc in place."""
    return len(_numbers("/proc/self/status", b"NSpid:")[1:])


def _entry(pid: int) -> int:
    """The number that /proc has for one of our pids."""
    if not _depth():
        return pid
    if not hasattr(os, "pidfd_open"):
        raise ProcessLookupError
    pidfd = os.pidfd_open(pid)
    try:
        return _numbers(f"/proc/self/fdinfo/{pidfd}", b"Pid:")[0]
    finally:
        os.close(pidfd)


def _pid(entry: int) -> int:
    """Our pid for a number in /proc, or 0 if that process is outside our namespace."""
    if not _depth() or not entry:
        return entry
    pids = _numbers(f"/proc/{entry}/status", b"NSpid:")
    return pids[_depth()] if len(pids) > _depth() else 0


def ancestors(pid: int) -> list[int]:
    """The parent, its parent and so on, as far as they can be read. Raises `OSError` if the process itself cannot."""
    chain: list[int] = []
    for _ in range(_WALKS):
        chain = []
        entry = int(_stat(_entry(pid))[_PARENT])
        with contextlib.suppress(
            OSError
        ):  # an ancestor has just exited, so its child has a new parent
            while (parent := _pid(entry)) and parent not in chain:
                chain.append(parent)
                entry = int(_stat(entry)[_PARENT])
            break
    return chain


def start_time(pid: int) -> int:
    """In clock ticks since the machine started. Raises `OSError` if the process cannot be read."""
    return int(_stat(_entry(pid))[_STARTED])


def environment(pid: int) -> dict[str, str]:
    """What the process was started with. Raises `OSError` if that cannot be read."""
    settings = os.fsdecode(read_proc(f"/proc/{_entry(pid)}/environ")).split("\0")
    return {name: value for name, _, value in (setting.partition("=") for setting in settings)}


def _start_ns(ticks: int) -> int:
    """When a process started, on the daemon's clock. Linux rounds that down to a tick, so the tick's end is taken."""
    age_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - (ticks + 1) * 10**9 // os.sysconf(
        "SC_CLK_TCK"
    )
    return max(0, time.monotonic_ns() - max(0, age_ns))


class ProcessContext(BackendContext):
    """Raises `OSError` if the process cannot be read. With `from_now`, what it has used so far is left out."""

    sampled_at_once = True

    def __init__(self, name: str, pid: int, from_now: bool = False) -> None:
        self.name = name
        self._entry = _entry(pid)
        self._started = _stat(self._entry)[_STARTED]
        self._active = set(range(len(_COUNTERS)))
        self._odometer = Odometer()
        self._threads: dict[str, list[int]] = {}
        if from_now:
            list(self.report_counter_values())
        else:
            self.counting_since_ns = _start_ns(int(self._started))

    def register_counters(self, registry: CounterRegistry) -> None:
        for uid, name, description, units, multiplier in _COUNTERS:
            absolute = uid == _RESIDENT
            registry.counter(
                "process",
                name,
                description=description,
                units=units,
                multiplier=multiplier,
                absolute=absolute,
                id=uid,
            )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = set(counter_ids)

    def report_counter_values(self) -> Iterator[CounterValues]:
        try:
            stat = _stat(self._entry)
            if stat[_STARTED] != self._started:  # the pid has a new owner
                return
            switches = self._switches() if self._active & {_VOLUNTARY, _INVOLUNTARY} else {}
        except (
            FileNotFoundError,
            ProcessLookupError,
        ):  # it has exited, and its socket is about to say so
            return
        cpu = (int(stat[_UTIME]) + int(stat[_STIME])) * 1000 // os.sysconf("SC_CLK_TCK")
        readings = {_CPU: cpu, _MINOR: int(stat[_MINFLT]), _MAJOR: int(stat[_MAJFLT])}
        values = (
            self._odometer.advance({uid: n for uid, n in readings.items() if uid in self._active})
            | switches
        )
        if _RESIDENT in self._active and int(stat[_RSS]):  # it reads 0 while the process exits
            values[_RESIDENT] = int(stat[_RSS]) * os.sysconf("SC_PAGE_SIZE") // 1024
        yield CounterValues(values)

    def _switches(self) -> dict[int, int]:
        """Linux counts these for each thread, and forgets a thread's count when it ends."""
        threads = {}
        for thread in os.listdir(f"/proc/{self._entry}/task"):
            try:
                threads[thread] = [
                    int(n)
                    for n in _SWITCHES.findall(
                        read_proc(f"/proc/{self._entry}/task/{thread}/status")
                    )
                ]
            except (FileNotFoundError, ProcessLookupError):
                continue
        before, self._threads = self._threads, threads
        return {
            uid: sum(
                max(0, counts[kind] - before.get(thread, [0, 0])[kind])
                for thread, counts in threads.items()
            )
            for kind, uid in enumerate((_VOLUNTARY, _INVOLUNTARY))
        }
