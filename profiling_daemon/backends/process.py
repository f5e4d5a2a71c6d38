"""What a connected runtime's process costs the machine."""

import os
import re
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
_PARENT, _MINFLT, _MAJFLT, _UTIME, _STIME, _STARTED, _RSS = 1, 7, 9, 11, 12, 19, 21
_SWITCHES = re.compile(rb"ctxt_switches:\s+(\d+)")


def _stat(pid: int) -> list[bytes]:
    return read_proc(f"/proc/{pid}/stat").rpartition(b") ")[2].split()


def ancestors(pid: int) -> list[int]:
    """The parent, its parent and so on, as far as they can be read."""
    chain: list[int] = []
    try:
        while (pid := int(_stat(pid)[_PARENT])) and pid not in chain:
            chain.append(pid)
    except (OSError, IndexError):
        pass
    return chain


class ProcessContext(BackendContext):
    """Raises `OSError` if the process cannot be read. With `from_now`, what it has used so far is left out."""

    def __init__(self, name: str, pid: int, from_now: bool = False) -> None:
        self.name = name
        self._pid = pid
        self._started = _stat(pid)[_STARTED]
        self._active = set(range(len(_COUNTERS)))
        self._odometer = Odometer()
        self._threads: dict[str, list[int]] = {}
        if from_now:
            list(self.report_counter_values())

    def register_counters(self, registry: CounterRegistry) -> None:
        for uid, name, description, units, multiplier in _COUNTERS:
            absolute = uid == _RESIDENT
            registry.counter(
                "process", name, description=description, units=units, multiplier=multiplier, absolute=absolute, id=uid
            )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = set(counter_ids)

    def report_counter_values(self) -> Iterator[CounterValues]:
        try:
            stat = _stat(self._pid)
            if stat[_STARTED] != self._started:  # the pid has a new owner
                return
            switches = self._switches() if self._active & {_VOLUNTARY, _INVOLUNTARY} else {}
        except (FileNotFoundError, ProcessLookupError):  # it has exited, and its socket is about to say so
            return
        cpu = (int(stat[_UTIME]) + int(stat[_STIME])) * 1000 // os.sysconf("SC_CLK_TCK")
        readings = {_CPU: cpu, _MINOR: int(stat[_MINFLT]), _MAJOR: int(stat[_MAJFLT])}
        values = self._odometer.advance({uid: n for uid, n in readings.items() if uid in self._active}) | switches
        if _RESIDENT in self._active and int(stat[_RSS]):  # it reads 0 while the process exits
            values[_RESIDENT] = int(stat[_RSS]) * os.sysconf("SC_PAGE_SIZE") // 1024
        yield CounterValues(values)

    def _switches(self) -> dict[int, int]:
        """Linux counts these for each thread, and forgets a thread's count when it ends."""
        threads = {}
        for thread in os.listdir(f"/proc/{self._pid}/task"):
            try:
                threads[thread] = [
                    int(n) for n in _SWITCHES.findall(read_proc(f"/proc/{self._pid}/task/{thread}/status"))
                ]
            except (FileNotFoundError, ProcessLookupError):
                continue
        before, self._threads = self._threads, threads
        return {
            uid: sum(max(0, counts[kind] - before.get(thread, [0, 0])[kind]) for thread, counts in threads.items())
            for kind, uid in enumerate((_VOLUNTARY, _INVOLUNTARY))
        }
