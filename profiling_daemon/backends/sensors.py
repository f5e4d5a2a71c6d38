"""Reads temperatures and CPU frequencies, on machines that have them."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from profiling_daemon.backends.thermometers import find_thermometers, read_number
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues
from protocol.packets import MAX_VALUE


class SensorContext(BackendContext):
    """The machine's sensors.

    One on a slow bus can take many milliseconds to answer. So a thread reads them, and each poll
    reports the reading that the last one started.
    """

    name = "host_sensors"

    def __init__(self, sysfs: Path = Path("/sys")) -> None:
        self._sysfs = sysfs
        self._files: dict[int, Path] = {}  # by counter id
        self._active: frozenset[int] = frozenset()
        self._thread = ThreadPoolExecutor(1)
        self._reading: Future[CounterValues] | None = None

    def register_counters(self, registry: CounterRegistry) -> None:
        self._register_temperatures(registry)
        self._register_frequencies(registry)

    def _register_temperatures(self, registry: CounterRegistry) -> None:
        for sensor, path in find_thermometers(self._sysfs).items():
            uid = registry.counter(
                self.name,
                "Temperature",
                units="celsius",
                multiplier=1e-3,
                absolute=True,
                device=registry.device(sensor),
            )
            self._files[uid] = path

    def _register_frequencies(self, registry: CounterRegistry) -> None:
        cores = os.sysconf("SC_NPROCESSORS_CONF")
        paths = [
            self._sysfs / f"devices/system/cpu/cpu{core}/cpufreq/scaling_cur_freq"
            for core in range(cores)
        ]
        if any(path.exists() for path in paths):
            device = registry.device("cpu", cores)
            first = registry.counter(
                self.name,
                "CPU frequency",
                units="hertz",
                multiplier=1e3,
                absolute=True,
                cores=cores,
                device=device,
            )
            self._files.update(enumerate(paths, first))

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = frozenset(counter_ids)
        self._reading = self._thread.submit(self._read, self._active) if counter_ids else None

    def report_counter_values(self) -> Iterator[CounterValues]:
        if self._reading and self._reading.done():
            yield self._reading.result()
            self._reading = self._thread.submit(self._read, self._active)

    def _read(self, active: frozenset[int]) -> CounterValues:
        values = {}
        for uid in sorted(active):
            value = read_number(self._files[uid])
            # A value that PIPE cannot carry would stop the whole backend.
            if value is not None and 0 <= value <= MAX_VALUE:
                values[uid] = value
        return CounterValues(values, time.monotonic_ns())
