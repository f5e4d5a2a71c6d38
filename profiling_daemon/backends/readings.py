"""Reads the kernel's files, and turns its running counts into deltas."""

import os
import time
from collections.abc import Iterator

_READ_SIZE = 1 << 16
_SHORT_READ_SIZE = 4096
_MAX_REREAD_FILES = 32
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")  # the unit of times in /proc
_MOST_CARRIED_US = 50_000  # more is no rounding, and would make an idle core look busy later

_reread_files: dict[str, int] = {}  # descriptors by path, the least recently read first


def read_proc(path: str) -> bytes:
    """Reads a file of /proc or /sys. Python's file objects would cost more than the kernel does."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, _READ_SIZE), b""))
    finally:
        os.close(fd)


def reread_proc(path: str) -> bytes:
    """Like `read_proc`, for a short file that is read many times a second.

    Opening is most of the cost, so the last few files stay open until `close_reread_files`.
    """
    fd = _reread_files.pop(path, None)
    if fd is not None:
        try:
            data = os.pread(fd, _SHORT_READ_SIZE, 0)
        except OSError:  # its thread or cgroup has gone, though another may have the path now
            os.close(fd)
        else:
            _reread_files[path] = fd
            return data
    if len(_reread_files) >= _MAX_REREAD_FILES:
        os.close(_reread_files.pop(next(iter(_reread_files))))
    _reread_files[path] = os.open(path, os.O_RDONLY)
    return os.pread(_reread_files[path], _SHORT_READ_SIZE, 0)


def close_reread_files() -> None:
    while _reread_files:
        _path, fd = _reread_files.popitem()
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
    """Turns readings that only grow into deltas. A counter's first is its whole reading."""

    def __init__(self) -> None:
        self._highest: dict[int, int] = {}

    def advance(self, readings: dict[int, int]) -> dict[int, int]:
        """Returns how far each counter has come since its last reading."""
        deltas = {}
        for uid, reading in readings.items():
            before = self._highest.get(uid, 0)
            self._highest[uid] = max(before, reading)
            deltas[uid] = self._highest[uid] - before
        return deltas


class Stopwatch:
    """Turns totals of time, in microseconds, into deltas that never outrun the clock.

    The kernel counts in ticks, so a core can seem busy for 20 ms out of 10. What does not fit is
    carried into the next delta. A counter's first delta is 0.
    """

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, int]] = {}  # how far each was told, and when

    def advance(self, readings_us: dict[int, int], now_ns: int) -> dict[int, int]:
        """Returns how far each counter has come since its last reading."""
        deltas = {}
        for uid, reading_us in readings_us.items():
            told_us, then_ns = self._last.get(uid, (reading_us, now_ns))
            deltas[uid] = min(max(reading_us - told_us, 0), (now_ns - then_ns) // 1000)
            self._last[uid] = (max(told_us + deltas[uid], reading_us - _MOST_CARRIED_US), now_ns)
        return deltas
