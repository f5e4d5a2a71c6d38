"""What the kernel has counted for the calling thread. Nothing here gives up the interpreter's lock.

`os.read` would, and beside a busy Python thread it would then wait 5 ms to get it back: the very
delay that we look for. So the file is read through a `PyDLL`.

That file is opened for each reading, and only if the thread has left its core since the last.
A descriptor that stayed open would be quicker, but a server may have thousands of threads, and a
program may close descriptors that are not its own.

A reading runs on cold caches, where every line costs microseconds. So it keeps the kernel's answers
as they come, and `used_between` makes sense of them later, for many inferences at a time.
"""

import ctypes
import functools
import os
from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage, struct_rusage
from time import CLOCK_BOOTTIME, clock_gettime_ns, monotonic_ns, thread_time_ns

from protocol.vocabulary import Evidence

_SCHEDSTAT = b"/proc/thread-self/schedstat"  # CPU time, wait for a core, and turns on a core
_STAT = b"/proc/thread-self/stat"
_BIRTH_COLUMN = 19  # of those after the name; in ticks since the machine started, rounded down
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_READ_SIZE = 448  # reaches past the columns that we use
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_Buffer = ctypes.c_char * _READ_SIZE

_libc = ctypes.PyDLL(None)
_open = _libc.open
_read = _libc.read
_close = _libc.close

# Readings may live until the program ends. Older Pythons then print an error, or crash, if they
# have collected the readings' type first. So it is never collected.
_keep_for_good = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_keep_for_good(struct_rusage)

# What `getrusage` and the file said. A source that is hidden gives None, or no bytes.
Usage = tuple[struct_rusage | None, bytes]
NO_USAGE: Usage = (None, b"")
# All totals are zero. It has one turn on a core, since three zeros mean that the file is hidden.
USAGE_AT_BIRTH: Usage = (struct_rusage([0] * struct_rusage.n_fields), b"0 0 1")


def read_cpu_ns() -> int | None:
    """The thread's CPU time. `getrusage` has it too, but only as of the scheduler's last tick."""
    try:
        return thread_time_ns()
    except OSError:
        return None


def read_usage(earlier: Usage) -> Usage:
    """The thread's other totals. `earlier` is its last reading."""
    try:
        counts = getrusage(RUSAGE_THREAD) if _kernel_counts() else None
    except OSError:
        counts = None
    before, schedstat = earlier
    kept_its_core = (
        counts is not None
        and before is not None
        and earlier is not USAGE_AT_BIRTH  # the wait for a first turn counts as no switch
        and counts.ru_nvcsw == before.ru_nvcsw
        and counts.ru_nivcsw == before.ru_nivcsw
    )
    return counts, schedstat if kept_its_core else _read_file(_SCHEDSTAT)


def read_birth_ns() -> int:
    """The earliest moment at which the thread may have started, or 0 if that is hidden."""
    _, _, after_name = _read_file(_STAT).rpartition(b") ")
    try:
        since_boot_ns = int(after_name.split()[_BIRTH_COLUMN]) * 10**9 // _TICKS_PER_SECOND
    except (IndexError, ValueError):
        return 0
    now = monotonic_ns()
    age_ns = clock_gettime_ns(CLOCK_BOOTTIME) - since_boot_ns
    return now - age_ns


def used_between(first: Usage, last: Usage) -> dict[Evidence, int]:
    """The evidence that two readings of one thread give."""
    before, first_schedstat = first
    after, last_schedstat = last
    used = {}
    if before is not None and after is not None:
        used = {
            Evidence.SYSTEM: round((after.ru_stime - before.ru_stime) * 1e6) * 1000,
            Evidence.MINOR_FAULTS: after.ru_minflt - before.ru_minflt,
            Evidence.MAJOR_FAULTS: after.ru_majflt - before.ru_majflt,
            Evidence.VOLUNTARY_SWITCHES: after.ru_nvcsw - before.ru_nvcsw,
            Evidence.INVOLUNTARY_SWITCHES: after.ru_nivcsw - before.ru_nivcsw,
        }
    wait_before = _wait_ns(first_schedstat)
    wait_after = _wait_ns(last_schedstat)
    if wait_before is not None and wait_after is not None:
        used[Evidence.CPU_WAIT] = wait_after - wait_before
    return used


@functools.cache
def _kernel_counts() -> bool:
    """Whether `getrusage` means anything. A sandbox may say zero, but every Python has faulted."""
    return getrusage(RUSAGE_SELF).ru_minflt > 0


def _read_file(path: bytes) -> bytes:
    buffer = _Buffer()
    descriptor = _open(path, _OPEN_FLAGS)
    if descriptor >= 0:
        try:
            _read(descriptor, buffer, _READ_SIZE)
        finally:
            _close(descriptor)
    return buffer.value


def _wait_ns(schedstat: bytes) -> int | None:
    try:
        _cpu_ns, wait_ns, turns = schedstat.split()
        return None if turns == b"0" else int(wait_ns)  # a kernel that keeps no account says zero
    except ValueError:
        return None
