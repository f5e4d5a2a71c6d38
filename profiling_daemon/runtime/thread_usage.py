"""What the kernel has counted for the calling thread. Nothing here gives up the interpreter's lock.

`os.read` would, and beside a busy Python thread it would then wait 5 ms to get it back: the very
delay that we look for. So the file is read through a `PyDLL`.

That file is opened for each reading, and only if the thread has left its core since the last.
A descriptor that stayed open would be quicker, but a server may have thousands of threads, and a
program may close descriptors that are not its own.
"""

import ctypes
import functools
import os
import resource
import time
from typing import NamedTuple

_SCHEDSTAT = b"/proc/thread-self/schedstat"  # CPU time, wait for a core, and turns on a core
_SCHEDSTAT_SIZE = 64
_Buffer = ctypes.c_char * _SCHEDSTAT_SIZE

_libc = ctypes.PyDLL(None)
_open = _libc.open
_read = _libc.read
_close = _libc.close


class Usage(NamedTuple):
    """Totals since the thread began. None stands for what the kernel hides."""

    system_ns: int | None = None
    wait_ns: int | None = None
    minor_faults: int | None = None
    major_faults: int | None = None
    voluntary_switches: int | None = None
    involuntary_switches: int | None = None


def read_cpu_ns() -> int | None:
    """The thread's CPU time. `getrusage` has it too, but only as of the scheduler's last tick."""
    try:
        return time.thread_time_ns()
    except OSError:
        return None


def read_usage(earlier: Usage) -> Usage:
    """The thread's other totals. `earlier` is its last reading."""
    try:
        counts = resource.getrusage(resource.RUSAGE_THREAD)
    except (OSError, ValueError):
        return Usage(wait_ns=_read_wait_ns())
    if not _kernel_counts():
        return Usage(wait_ns=_read_wait_ns())
    kept_its_core = (
        counts.ru_nvcsw == earlier.voluntary_switches
        and counts.ru_nivcsw == earlier.involuntary_switches
    )
    return Usage(
        round(counts.ru_stime * 1e9),
        earlier.wait_ns if kept_its_core else _read_wait_ns(),
        counts.ru_minflt,
        counts.ru_majflt,
        counts.ru_nvcsw,
        counts.ru_nivcsw,
    )


@functools.cache
def _kernel_counts() -> bool:
    """Whether `getrusage` means anything. A sandbox may answer with zeros, and Python faults."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt > 0


def _read_wait_ns() -> int | None:
    buffer = _Buffer()
    descriptor = _open(_SCHEDSTAT, os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return None
    try:
        _read(descriptor, buffer, _SCHEDSTAT_SIZE)
    finally:
        _close(descriptor)
    try:
        _cpu_ns, wait_ns, turns = map(int, buffer.value.split())
    except ValueError:
        return None
    return wait_ns if turns else None  # a kernel that keeps no account writes zeros
