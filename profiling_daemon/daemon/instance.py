"""Tells this run of the daemon, and the runtimes that it admits, from those of earlier runs."""

import time

from profiling_daemon.daemon.machine import describe_machine, read_cpu_model
from protocol.extension import Clock, Machine


class Instance:
    """Ids are the time of day in microseconds, which no earlier daemon will have used."""

    def __init__(self) -> None:
        self._id = time.time_ns() // 1000
        self._last_runtime_id = self._id
        self._started = time.monotonic()
        self._cpu_model = read_cpu_model()

    @property
    def uptime_seconds(self) -> float:
        return time.monotonic() - self._started

    def clock(self) -> Clock:
        """Returns the time now, as a packet that also names this run."""
        return Clock(time.monotonic_ns(), time.time_ns(), self._id)

    def machine(self) -> Machine:
        return describe_machine(self._cpu_model)

    def new_runtime_id(self) -> int:
        self._last_runtime_id = max(self._last_runtime_id + 1, time.time_ns() // 1000)
        return self._last_runtime_id
