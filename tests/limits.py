"""Real ways to keep a program from a core: a busy neighbour, and a cgroup's limit."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.processes import require
from tests.waiting import wait_until

_NEIGHBOUR = """
import os, sys, time
os.sched_setaffinity(0, [{core}])
open("/proc/self/comm", "wb", buffering=0).write({name!r})
print("ready", flush=True)
for seconds in sys.stdin:
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end:
        pass
"""


class Neighbour:
    """A process on one core, which sleeps unless it is told to spin."""

    def __init__(self, processes, name, core):
        self._process = processes.python(_NEIGHBOUR.format(name=name, core=core), stdin=subprocess.PIPE)
        self.pid = self._process.pid
        wait_until(self._process.out)

    def spin(self, seconds):
        print(seconds, file=self._process.stdin, flush=True)


@contextlib.contextmanager
def limit_above(pid):
    """Moves a process into a new cgroup inside another. Yields what limits the outer one, in µs of each 100 ms."""
    v1 = Path("/sys/fs/cgroup/cpu")
    is_v1 = (v1 / "cpu.cfs_quota_us").exists()
    root = v1 if is_v1 else v1.parent
    require(os.access(root, os.W_OK), "a CPU limit needs root and a writable cgroup tree")
    outer = root / f"profiling-daemon-test-{pid}"
    inner = outer / "inner"
    inner.mkdir(parents=True)
    try:
        (inner / "cgroup.procs").write_text(str(pid))
        yield lambda quota_us: (outer / ("cpu.cfs_quota_us" if is_v1 else "cpu.max")).write_text(str(quota_us))
    finally:
        for left in (inner / "cgroup.procs").read_text().split():
            (root / "cgroup.procs").write_text(left)
        inner.rmdir()
        outer.rmdir()
