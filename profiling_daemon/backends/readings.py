"""Reads the kernel's files, and turns its running counts into deltas."""

import os
import time
from collections.abc import Iterator

_READ_SIZE = 1 << 16
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")  # the unit of times in /proc


def read_proc(path: str) -> bytes:
    """Reads a file of /proc or /sys. Python's file objects would cost more than the kernel does."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, _READ_SIZE), b""))
    finally:
        os.close(fd)


def numbered_entries(folder: str) -> Iterator[int]:
    """Lists the processes or threads in a folder of /proc, without reading all of it at once."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.isdecimal():
                yield int(entry.name)


def cpu_time_ns(pid: int) -> int | None:
    """Returns the CPU time of all threads that a process has had, or None if it has gone.

    Unlike /proc, this counts in nanoseconds and opens no file. It needs no privilege.
    """
    clock = ~pid << 3 | 2  # what C's clock_getcpuclockid gives, which Python lacks
    try:
        return time.clock_gettime_ns(clock)
    except OSError:
        return None


def ticks_to_ms(ticks: int) -> int:
    return ticks * 1000 // TICKS_PER_SECOND


class Odometer:
    """Turns readings that only grow into deltas.

    With `from_zero`, a counter's first delta is its whole reading. Without, its first delta is 0.
    """

    def __init__(self, from_zero: bool = True) -> None:
        self._from_zero = from_zero
        self._highest: dict[int, int] = {}

    def advance(self, readings: dict[int, int]) -> dict[int, int]:
        """Returns how far each counter has come since its last reading."""
        deltas = {}
        for uid, reading in readings.items():
            before = self._highest.get(uid, 0 if self._from_zero else reading)
            self._highest[uid] = max(before, reading)
            deltas[uid] = self._highest[uid] - before
        return deltas
