"""Temperatures and CPU frequencies, on machines that have them."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from profiling_daemon.service.catalog import unique_name
from profiling_daemon.service.context import BackendContext, CounterRegistry, CounterValues


class SensorContext(BackendContext):
    """A sensor on a slow bus can take many milliseconds, so a thread reads them, and values come a period late."""

    name = "host_sensors"

    def __init__(self, cpu_directory: Path = Path("/sys/devices/system/cpu")) -> None:
        self._cpu_directory = cpu_directory
        self._temperatures: dict[str, int] = {}
        self._frequencies: dict[int, Path] = {}
        self._active: frozenset[int] = frozenset()
        self._thread = ThreadPoolExecutor(1)
        self._reading: Future[CounterValues] | None = None

    def register_counters(self, registry: CounterRegistry) -> None:
        for sensor in _temperatures():
            self._temperatures[sensor] = registry.counter(
                self.name,
                "Temperature",
                units="celsius",
                multiplier=1e-3,
                absolute=True,
                device=registry.device(sensor),
            )
        cores = os.sysconf("SC_NPROCESSORS_CONF")
        paths = [self._cpu_directory / f"cpu{core}/cpufreq/scaling_cur_freq" for core in range(cores)]
        if any(path.exists() for path in paths):
            device = registry.device("cpu", cores)
            first = registry.counter(
                self.name, "CPU frequency", units="hertz", multiplier=1e3, absolute=True, cores=cores, device=device
            )
            self._frequencies = dict(enumerate(paths, first))

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        self._active = frozenset(counter_ids)
        self._reading = self._thread.submit(self._read, self._active) if counter_ids else None

    def report_counter_values(self) -> Iterator[CounterValues]:
        if self._reading and self._reading.done():
            yield self._reading.result()
            self._reading = self._thread.submit(self._read, self._active)

    def _read(self, active: frozenset[int]) -> CounterValues:
        values = {}
        if not active.isdisjoint(self._temperatures.values()):
            for sensor, celsius in _temperatures().items():
                if self._temperatures.get(sensor) in active and celsius >= 0:  # PIPE's values have no sign
                    values[self._temperatures[sensor]] = round(celsius * 1000)
        for uid in active & self._frequencies.keys():
            try:
                values[uid] = int(self._frequencies[uid].read_bytes())
            except (OSError, ValueError):  # the core is offline
                continue
        return CounterValues(values, time.monotonic_ns())


def _temperatures() -> dict[str, float]:
    readings: dict[str, float] = {}
    for chip, sensors in psutil.sensors_temperatures().items():
        for sensor in sensors:
            readings[unique_name(f"{chip} {sensor.label}".strip(), readings)] = sensor.current
    return readings
