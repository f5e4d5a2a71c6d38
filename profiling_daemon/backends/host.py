"""Counts the machine's CPU time, memory and pressure.

To add a counter, call `_add_counter` in `HostContext.register_counters`, with a function that reads
it. Counters that one reading gives together, such as those of each core, form a `_Group`.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from profiling_daemon.backends.readings import Stopwatch, read_proc, ticks_to_ms
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues

_PRESSURE_TITLES = {"cpu": "CPU", "memory": "Memory", "io": "I/O"}  # by file in /proc/pressure
# The columns of a core's row in /proc/stat that count as busy.
_BUSY_COLUMNS = {"user": 1, "nice": 2, "system": 3, "irq": 6, "softirq": 7}


@dataclass(frozen=True, slots=True)
class _Group:
    """Counters that are read together."""

    uids: Sequence[int]
    read: Callable[[], dict[int, int]]  # returns readings by their index in `uids`
    is_delta: bool  # if so, a reading is a running total of microseconds


class HostContext(BackendContext):
    """The machine's counters.

    Times count from the daemon's start or, for a core that was offline then, from its first sample.
    """

    name = "host"
    sampled_at_once = True

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._active: set[int] = set()
        self._stopwatch = Stopwatch()

    def register_counters(self, registry: CounterRegistry) -> None:
        self._register_cpu(registry)
        self._register_memory(registry)
        self._register_pressure(registry)
        now_ns = time.monotonic_ns()
        self.counting_since_ns = now_ns
        for group in self._groups:
            if group.is_delta:
                self._sample(group, set(group.uids), now_ns)  # sets where the counts begin

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = set(counter_ids)

    def report_counter_values(self) -> Iterator[CounterValues]:
        now_ns = time.monotonic_ns()
        values: dict[int, int] = {}
        for group in self._groups:
            if not self._active.isdisjoint(group.uids):
                values |= self._sample(group, self._active, now_ns)
        yield CounterValues(values, now_ns)

    def _sample(self, group: _Group, wanted: set[int], now_ns: int) -> dict[int, int]:
        # A core that is plugged in later has no id, and one that is offline has no reading.
        by_index = group.read()
        readings = {
            uid: by_index[index]
            for index, uid in enumerate(group.uids)
            if uid in wanted and index in by_index
        }
        return self._stopwatch.advance(readings, now_ns) if group.is_delta else readings

    def _add_counter(
        self,
        registry: CounterRegistry,
        name: str,
        read: Callable[[], int],
        *,
        absolute: bool = False,
        **settings: Any,
    ) -> None:
        """Declares one counter, with the keywords of `CounterRegistry.counter`.

        `read` returns its level if it is `absolute`, and otherwise a total of microseconds.
        """
        uid = registry.counter("host", name, absolute=absolute, **settings)
        self._groups.append(_Group([uid], lambda: {0: read()}, is_delta=not absolute))

    def _register_cpu(self, registry: CounterRegistry) -> None:
        cores = os.sysconf("SC_NPROCESSORS_CONF")
        first = registry.counter(
            "host",
            "CPU busy",
            description="Time that each core spent running anything",
            units="seconds",
            multiplier=1e-6,
            cores=cores,
            device=registry.device("cpu", cores),
        )
        self._groups.append(_Group(range(first, first + cores), _read_busy_us, is_delta=True))

    def _register_memory(self, registry: CounterRegistry) -> None:
        gauge = functools.partial(
            registry.counter, "host", units="bytes", multiplier=1024, absolute=True
        )
        used = gauge("Memory used", description="Memory that is not available")
        available = gauge(
            "Memory available", description="Memory that programs could take without swapping"
        )
        self._groups.append(_Group([used, available], _read_memory_kib, is_delta=False))

    def _register_pressure(self, registry: CounterRegistry) -> None:
        for resource, title in _PRESSURE_TITLES.items():
            read = functools.partial(_read_pressure_us, resource)
            try:
                read()
            except OSError:  # the kernel was built or booted without pressure accounting
                continue
            self._add_counter(
                registry,
                f"{title} pressure",
                read,
                description=f"Time in which some task waited for {title}",
                units="seconds",
                multiplier=1e-6,
            )


def _read_busy_us() -> dict[int, int]:
    """Reads how long each core that is online has been busy, by its number.

    psutil drops those numbers, and a board that parks cores needs them.
    """
    busy_us = {}
    _all_cores, *lines = read_proc("/proc/stat").splitlines()
    for line in lines:
        if line.startswith(b"cpu"):
            row = line.split()
            core = int(row[0].removeprefix(b"cpu"))
            ticks = sum(int(row[column]) for column in _BUSY_COLUMNS.values())
            busy_us[core] = 1000 * ticks_to_ms(ticks)
    return busy_us


def _read_memory_kib() -> dict[int, int]:
    memory = psutil.virtual_memory()
    used = memory.total - memory.available
    return dict(enumerate([used // 1024, memory.available // 1024]))


def _read_pressure_us(resource: str) -> int:
    # The first line is like "some avg10=0.00 avg60=0.00 avg300=0.00 total=1234".
    some, *_ = read_proc(f"/proc/pressure/{resource}").splitlines()
    _, _, total = some.rpartition(b"=")
    return int(total)
