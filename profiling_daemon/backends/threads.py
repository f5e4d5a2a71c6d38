"""Adds up how long a process's threads have waited for a core.

Linux keeps that time for each thread, and forgets a thread that ends. So each thread's growth is
added up, and the total never falls. What a thread waited after its last reading is lost with it.

A process may have thousands of threads, of which few run. A wait is counted when it ends, and so
only a thread that has run can have waited. The *busy* threads, which ran lately, are read first. If
they account for all the CPU time that the process has used meanwhile, the others need no reading:

    the process used 9 ms    busy threads ran 5 + 4 ms    done
    the process used 9 ms    busy threads ran 5 + 1 ms    another ran, so *sweep* them all
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from profiling_daemon.backends.readings import cpu_time_ns, numbered_entries, read_proc, reread_proc

_FEW_THREADS = 8  # in a process with no more, all count as busy
_BUSY_NS = 2 * 10**9  # how long a thread counts as busy after it ran
# A thread that runs briefly while the busy ones are being read goes unnoticed until a sweep.
_SWEEP_NS = 2 * 10**9


class Wait(NamedTuple):
    """How long one thread has waited."""

    thread: int
    duration_ns: int


@dataclass(slots=True)
class _Thread:
    ran_ns: int = 0
    waited_ns: int = 0
    seen_running_at: int = 0


class ThreadWaits:
    """`total_ns` counts from the first `read`. Raises `OSError` if the kernel hides these times.

    `proc_id` is the process's number in /proc, and `pid` its number in our pid namespace.
    """

    def __init__(self, proc_id: int, pid: int) -> None:
        self.total_ns = 0
        self._pid = pid
        self._folder = f"/proc/{proc_id}/task"
        self._threads: dict[int, _Thread] = {}
        self._busy: set[int] = set()
        self._swept_at: int | None = None  # when the last whole sweep began
        self._cpu_ns: int | None = None  # the process's, after the last `read`
        self._ran_ns = 0  # by the threads, as found in this `read`
        self._recent_waits: dict[int, int] = defaultdict(int)  # by thread
        if read_proc(f"{self._folder}/{proc_id}/schedstat").split() == [b"0"] * 3:
            raise OSError("the kernel keeps no scheduling statistics")

    def read(self) -> Iterator[None]:
        """Brings `total_ns` up to date, and yields wherever it may be paused.

        Raises `OSError` if the process has gone.
        """
        began_at = time.monotonic_ns()
        cpu_ns = cpu_time_ns(self._pid)
        self._ran_ns = 0
        yield from self._read_threads(list(self._busy), reread_proc)
        is_sweep_due = self._swept_at is None or began_at - self._swept_at > _SWEEP_NS
        if is_sweep_due or not self._accounts_for(cpu_ns):
            yield from self._sweep()
            self._swept_at = began_at
            # The sweep may have taken a while.
            yield from self._read_threads(list(self._busy), reread_proc)
        self._cpu_ns = cpu_time_ns(self._pid)

    def take_longest(self) -> Wait | None:
        """Returns the thread that has waited the most since the last call, if any has."""
        waits = self._recent_waits
        if not waits:
            return None
        thread = max(waits, key=waits.__getitem__)
        longest = Wait(thread, waits[thread])
        waits.clear()
        return longest

    def _accounts_for(self, cpu_ns: int | None) -> bool:
        """Whether the threads read so far ran for all the time that the process did."""
        if cpu_ns is None or self._cpu_ns is None:
            return False
        return self._ran_ns >= cpu_ns - self._cpu_ns

    def _sweep(self) -> Iterator[None]:
        """Reads the threads that are not busy, finds new ones, and decides which are busy now."""
        # A listing can skip a thread while others end, so the known ones are read regardless.
        threads = set(self._threads)
        for thread in numbered_entries(self._folder):
            threads.add(thread)
            yield
        yield from self._read_threads(threads - self._busy, read_proc)
        lately = time.monotonic_ns() - _BUSY_NS
        are_few = len(self._threads) <= _FEW_THREADS
        self._busy = {
            thread
            for thread, known in self._threads.items()
            if are_few or known.seen_running_at > lately
        }

    def _read_threads(self, threads: Iterable[int], read: Callable[[str], bytes]) -> Iterator[None]:
        for thread in threads:
            try:
                ran, waited, *_ = read(f"{self._folder}/{thread}/schedstat").split()
            except (FileNotFoundError, ProcessLookupError):  # it has ended
                self._threads.pop(thread, None)
                self._busy.discard(thread)
            else:
                self._count(thread, int(ran), int(waited))
            yield

    def _count(self, thread: int, ran_ns: int, waited_ns: int) -> None:
        now = time.monotonic_ns()
        known = self._threads.get(thread)
        if known is None or ran_ns < known.ran_ns or waited_ns < known.waited_ns:
            # A new thread, perhaps with an old number. Its past counts only if it fits into the
            # time since the last sweep. Otherwise it is an old thread that we had not seen.
            is_young = self._swept_at is not None and ran_ns + waited_ns <= now - self._swept_at
            known = _Thread() if is_young else _Thread(ran_ns, waited_ns)
            self._threads[thread] = known
        if ran_ns > known.ran_ns:
            known.seen_running_at = now
            self._ran_ns += ran_ns - known.ran_ns
            known.ran_ns = ran_ns
        if waited_ns > known.waited_ns:
            self.total_ns += waited_ns - known.waited_ns
            self._recent_waits[thread] += waited_ns - known.waited_ns
            known.waited_ns = waited_ns
