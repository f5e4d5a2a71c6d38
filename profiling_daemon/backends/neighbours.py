"""Finds the processes that used the most CPU time between two scans of the machine.

A scan reads every process's CPU clock, which opens no file. Only the busiest are then looked up in
/proc. A process that begins and ends between two scans is not seen.
"""

import contextlib
import heapq
import itertools
import os
import time
from collections.abc import Generator, Iterable, Set
from typing import NamedTuple

from profiling_daemon.backends.process import Stat, pid_of, read_stat
from profiling_daemon.backends.readings import cpu_time_ns, numbered_entries, reread_proc

_MAX_USERS = 32  # in one interval; on a large machine, most may be on cores of no interest
_LEAST_SHARE = 0.02  # of one core
_MAX_THREADS = 64  # that are asked where a process runs
_BUSY_THREADS_NS = 500_000_000  # for this long, only the threads that were busy are asked again
_CORES = os.sysconf("SC_NPROCESSORS_CONF")


class CpuUser(NamedTuple):
    """A process that was busy during an `Interval`."""

    name: str
    pid: int
    cpu_ns: int
    cores: tuple[int, ...]  # where its busy threads were at the end; empty if nobody asked

    def cpu_ns_on(self, cores: Set[int]) -> int:
        """Estimates its time on those cores. It is 0 if nothing is known."""
        if not self.cores:
            return 0
        return self.cpu_ns * sum(core in cores for core in self.cores) // len(self.cores)


class Interval(NamedTuple):
    """The time between two scans."""

    start_ns: int
    end_ns: int
    users: list[CpuUser]


class _Reading(NamedTuple):
    pid: int
    cpu_ns: int


def count_runnable() -> int:
    """Returns how many other threads are running or ready to run now, or 0 if that is hidden."""
    try:
        # It is like "0.20 0.18 0.12 3/80 11206", where the 3 includes ourselves.
        runnable, _ = reread_proc("/proc/loadavg").split()[3].split(b"/")
        return max(0, int(runnable) - 1)
    except (OSError, IndexError, ValueError):
        return 0


class Census:
    """Remembers the last scan."""

    def __init__(self) -> None:
        self._readings: dict[int, _Reading] = {}  # by number in /proc
        self._scanned_at = 0
        self._busy_threads: dict[int, list[int]] = {}  # by their process's number in /proc

    def scan(self, find_cores: bool) -> Generator[None, None, Interval | None]:
        """Returns the interval since the last scan, if any. Yields wherever it may be paused."""
        start_ns = self._scanned_at
        end_ns = time.monotonic_ns()
        readings: dict[int, _Reading] = {}
        used_ns: dict[int, int] = {}
        for proc_id in numbered_entries("/proc"):
            reading = self._read(proc_id)
            if reading:
                readings[proc_id] = reading
                growth_ns = self._growth_ns(proc_id, reading.cpu_ns)
                if growth_ns >= _LEAST_SHARE * (end_ns - start_ns):
                    used_ns[proc_id] = growth_ns
            yield
        self._readings = readings
        self._scanned_at = end_ns
        if not start_ns:
            return None

        if end_ns // _BUSY_THREADS_NS > start_ns // _BUSY_THREADS_NS:
            self._busy_threads = {}
        users = []
        for proc_id in heapq.nlargest(_MAX_USERS, used_ns, key=used_ns.__getitem__):
            with contextlib.suppress(OSError):  # it has gone, or is hidden from us
                stat = read_stat(proc_id)
                cores = (yield from self._find_cores(proc_id, stat)) if find_cores else ()
                name = stat.name.decode(errors="replace")
                users.append(CpuUser(name, readings[proc_id].pid, used_ns[proc_id], cores))
            yield
        return Interval(start_ns, end_ns, users)

    def _read(self, proc_id: int) -> _Reading | None:
        try:
            pid = pid_of(proc_id)
        except OSError:
            return None
        cpu_ns = cpu_time_ns(pid) if pid else None
        return None if cpu_ns is None else _Reading(pid, cpu_ns)

    def _growth_ns(self, proc_id: int, cpu_ns: int) -> int:
        before = self._readings.get(proc_id)
        if before and before.cpu_ns <= cpu_ns:
            return cpu_ns - before.cpu_ns
        # It is new, unless it has used more than it could have. Then it was hidden until now.
        return cpu_ns if cpu_ns <= _CORES * (time.monotonic_ns() - self._scanned_at) else 0

    def _find_cores(self, proc_id: int, stat: Stat) -> Generator[None, None, tuple[int, ...]]:
        """Returns the core of each thread that is running, or else of the busiest."""
        if stat.threads == 1:
            return (stat.core,)
        known = self._busy_threads.get(proc_id)
        threads: Iterable[int] = known or itertools.islice(
            numbered_entries(f"/proc/{proc_id}/task"), _MAX_THREADS
        )
        stats: dict[int, Stat] = {}
        for thread in threads:
            with contextlib.suppress(OSError):  # it has just ended
                stats[thread] = read_stat(proc_id, thread)
            yield
        by_use = sorted(stats, key=lambda each: stats[each].user_ticks + stats[each].system_ticks)
        busy = [thread for thread in stats if stats[thread].is_running] or by_use[-1:]
        if not known or not busy:
            self._busy_threads[proc_id] = busy
        return tuple(stats[thread].core for thread in busy)
