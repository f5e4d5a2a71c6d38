"""Counts a process's context switches.

Linux counts them for each thread and forgets a thread that ends, so a sum could shrink. Each
thread's growth is added up instead. Reading thousands of threads would hold up the daemon, so a
*pass* over them may take several samples, of which only the last has a value.
"""

import os
import re
from typing import NamedTuple

from profiling_daemon.backends.readings import read_proc

_SWITCHES = re.compile(rb"voluntary_ctxt_switches:\s+(\d+)\s+nonvoluntary_ctxt_switches:\s+(\d+)")
_THREADS_PER_SAMPLE = 128


class Switches(NamedTuple):
    voluntary: int = 0
    involuntary: int = 0


class SwitchCounter:
    """Its first pass counts all that the present threads have done."""

    def __init__(self, proc_id: int) -> None:
        self._folder = f"/proc/{proc_id}/task"
        self._last_pass: dict[str, Switches] = {}  # by thread
        self._this_pass: dict[str, Switches] = {}
        self._unread: list[str] = []

    @property
    def is_in_pass(self) -> bool:
        return bool(self._unread)

    def sample(self) -> Switches | None:
        """Reads some threads. If that ends a pass, returns the growth since the pass before."""
        self._unread = self._unread or os.listdir(self._folder)
        for _ in range(min(len(self._unread), _THREADS_PER_SAMPLE)):
            self._read(self._unread.pop())
        if self._unread:
            return None
        voluntary = 0
        involuntary = 0
        for thread, now in self._this_pass.items():
            before = self._last_pass.get(thread) or Switches()
            voluntary += max(0, now.voluntary - before.voluntary)
            involuntary += max(0, now.involuntary - before.involuntary)
        self._last_pass = self._this_pass
        self._this_pass = {}
        return Switches(voluntary, involuntary)

    def _read(self, thread: str) -> None:
        try:
            found = _SWITCHES.search(read_proc(f"{self._folder}/{thread}/status"))
        except (FileNotFoundError, ProcessLookupError):  # the thread has just ended
            return
        if found:
            self._this_pass[thread] = Switches(*map(int, found.groups()))
