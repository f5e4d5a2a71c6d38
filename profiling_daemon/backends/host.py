"""The machine's CPUs, memory and pressure."""

import os
from collections.abc import Callable, Iterator, Sequence

import psutil

from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues

_PRESSURE = {"cpu": "CPU", "memory": "Memory", "io": "I/O"}


def read_proc(path: str) -> bytes:
    """Without Python's file objects, which cost more than the kernel's work does."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b""))
    finally:
        os.close(fd)


class Odometer:
    """Turns readings that only grow into deltas.

    With `from_zero`, a key's first delta is its whole reading. Without, its first reading is only its baseline.
    """

    def __init__(self, from_zero: bool = True) -> None:
        self._from_zero = from_zero
        self._highest: dict[int, int] = {}

    def advance(self, readings: dict[int, int]) -> dict[int, int]:
        deltas = {}
        for key, reading in readings.items():
            before = self._highest.get(key, 0 if self._from_zero else reading)
            self._highest[key] = max(before, reading)
            deltas[key] = self._highest[key] - before
        return deltas


class HostContext(BackendContext):
    """Times count from the daemon's start or, for a core that was offline then, from its first sample."""

    name = "host"
    sampled_at_once = True

    def __init__(self) -> None:
        self._readers: list[tuple[range, Callable[[int], dict[int, int]], bool]] = []
        self._active: set[int] = set()
        self._odometer = Odometer(from_zero=False)

    def register_counters(self, registry: CounterRegistry) -> None:
        cores = os.sysconf("SC_NPROCESSORS_CONF")
        busy = registry.counter(
            "host",
            "CPU busy",
            description="Time that each core spent running anything",
            units="seconds",
            multiplier=1e-3,
            cores=cores,
            device=registry.device("cpu", cores),
        )
        self._readers.append((range(busy, busy + cores), _cpu_busy, True))
        used, _ = (
            registry.counter(
                "host", name, description=description, units="bytes", multiplier=1024, absolute=True
            )
            for name, description in (
                ("Memory used", "Memory that is not available"),
                ("Memory available", "Memory that programs could take without swapping"),
            )
        )
        self._readers.append((range(used, used + 2), _memory, False))
        for resource, title in _PRESSURE.items():
            read = _pressure_reader(resource)
            try:
                read(0)
            except OSError:  # the kernel was built or booted without pressure accounting
                continue
            description = f"Time in which some task waited for {title}"
            uid = registry.counter(
                "host",
                f"{title} pressure",
                description=description,
                units="seconds",
                multiplier=1e-6,
            )
            self._readers.append((range(uid, uid + 1), read, True))
        for uids, read, is_delta in self._readers:
            if is_delta:
                self._odometer.advance(
                    {uid: value for uid, value in read(uids[0]).items() if uid in uids}
                )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = set(counter_ids)

    def report_counter_values(self) -> Iterator[CounterValues]:
        values: dict[int, int] = {}
        for uids, read, is_delta in self._readers:
            wanted = self._active.intersection(
                uids
            )  # a core that is plugged in later has no id of its own
            if wanted:
                readings = {uid: value for uid, value in read(uids[0]).items() if uid in wanted}
                values |= self._odometer.advance(readings) if is_delta else readings
        yield CounterValues(values)


def _cpu_busy(first: int) -> dict[int, int]:
    """psutil lists only the cores that are online and drops their numbers, which boards that park cores need."""
    rows = (
        line.split() for line in read_proc("/proc/stat").splitlines()[1:] if line.startswith(b"cpu")
    )
    tick = os.sysconf("SC_CLK_TCK")
    user, nice, system, irq, softirq = 1, 2, 3, 6, 7
    return {
        first + int(row[0][3:]): sum(
            int(row[column]) for column in (user, nice, system, irq, softirq)
        )
        * 1000
        // tick
        for row in rows
    }


def _memory(first: int) -> dict[int, int]:
    memory = psutil.virtual_memory()
    return {first: (memory.total - memory.available) // 1024, first + 1: memory.available // 1024}


def _pressure_reader(resource: str) -> Callable[[int], dict[int, int]]:
    path = f"/proc/pressure/{resource}"
    return lambda uid: {uid: int(read_proc(path).splitlines()[0].rpartition(b"=")[2])}
