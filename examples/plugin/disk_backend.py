"""A plug-in backend: the size of one file system, and the room left on it."""

import os
import shutil
from collections.abc import Iterator, Sequence

from profiling_daemon import BackendContext, CounterRegistry, CounterValues, RefusalError

MIB = 1 << 20


class Disk(BackendContext):
    def __init__(self, path: str = "/") -> None:  # the options under [backends.disk]
        self.path = path

    def register_counters(self, registry: CounterRegistry) -> None:
        device = registry.device(self.path)
        self.size, self.free = (
            registry.counter("disk", name, units="bytes", multiplier=MIB, absolute=True, device=device)
            for name in ("Disk size", "Disk free")
        )

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        if counter_ids and not os.path.exists(self.path):
            raise RefusalError(f"{self.path} does not exist")

    def report_counter_values(self) -> Iterator[CounterValues]:
        usage = shutil.disk_usage(self.path)
        yield CounterValues({self.size: usage.total // MIB, self.free: usage.free // MIB})
