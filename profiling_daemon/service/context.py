"""What a backend context implements, and what it may ask of the service."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import TimelineWriter
from protocol.packets import (
    Category,
    CounterClass,
    CounterDirectory,
    CounterRecord,
    CounterSet,
    Device,
    Interpolation,
)


@dataclass(frozen=True, slots=True)
class CounterValues:
    """One report: whole numbers, by the context's own counter ids.

    An absolute value must be below 2³², and a delta below 2⁴⁴.
    """

    values: Mapping[int, int]
    timestamp_ns: int | None = None  # on `time.monotonic_ns()`; None means now


@dataclass(frozen=True, slots=True)
class CounterStatus:
    """Whether one counter is being sampled, and how often."""

    backend_id: int  # the backend's own id for the counter
    global_id: int
    enabled: bool
    period_us: int  # 0 unless enabled


@dataclass(frozen=True, slots=True)
class CaptureData:
    """What the service is sampling, over all of its backends."""

    period_us: int  # the shortest, or 0 if nothing is being sampled
    counter_ids: frozenset[int]  # global ids
    active_backends: frozenset[str]  # the names of the backends that have those counters


class CounterRegistry:
    """Collects one backend's declarations, under ids of that backend's own."""

    def __init__(self, highest_global_id: int = -1) -> None:
        self.highest_global_id = highest_global_id  # -1 if there are no counters yet
        self._devices: list[Device] = []
        self._sets: list[CounterSet] = []
        self._categories: dict[str, list[CounterRecord]] = {}
        self._next_id = 0

    def device(self, name: str, cores: int = 0) -> int:
        """Declares a device that counters can belong to, and returns its id."""
        self._devices.append(Device(len(self._devices) + 1, name, cores))
        return self._devices[-1].uid

    def counter_set(self, name: str, count: int = 0) -> int:
        """Declares a group of which `count` counters can be active at once. Returns its id."""
        self._sets.append(CounterSet(len(self._sets) + 1, name, count))
        return self._sets[-1].uid

    def counter(
        self,
        category: str,
        name: str,
        *,
        description: str = "",
        units: str | None = None,
        multiplier: float = 1.0,
        absolute: bool = False,
        cores: int = 1,
        device: int = 0,
        counter_set: int = 0,
        id: int | None = None,
    ) -> int:
        """Declares a counter, and returns its id. Core `k` of it has that id plus `k`."""
        uid = self._next_id if id is None else id
        record = CounterRecord(
            uid=uid,
            max_uid=uid + cores - 1,
            name=name,
            description=description,
            counter_class=CounterClass.ABSOLUTE if absolute else CounterClass.DELTA,
            interpolation=Interpolation.STEP if absolute else Interpolation.LINEAR,
            multiplier=multiplier,
            units=units,
            device=device,
            counter_set=counter_set,
        )
        self._categories.setdefault(category, []).append(record)
        self._next_id = max(self._next_id, uid + cores)
        return uid

    def include(self, directory: CounterDirectory) -> None:
        """Declares a whole directory, with the ids that it has."""
        self._devices += directory.devices
        self._sets += directory.counter_sets
        for category in directory.categories:
            self._categories.setdefault(category.name, []).extend(category.counters)

    def directory(self) -> CounterDirectory:
        """Returns everything that has been declared."""
        categories = tuple(
            Category(name, tuple(counters)) for name, counters in self._categories.items()
        )
        return CounterDirectory(tuple(self._devices), tuple(self._sets), categories)


class BackendService(Protocol):
    """A context's view of the service. Every member may be used from any thread."""

    @property
    def profiling_enabled(self) -> bool:
        """Whether any host is attached."""

    @property
    def capture_data(self) -> CaptureData:
        """What is being sampled now, from this context and the others in its process."""

    @property
    def timeline(self) -> TimelineWriter:
        """Writes timeline records."""

    @property
    def guids(self) -> GuidGenerator:
        """Makes the identifiers of timeline records."""

    def push(self, values: CounterValues) -> None:
        """Delivers values without waiting to be asked."""

    def counter_status(self, counter_id: int) -> CounterStatus:
        """Describes one of the context's counters, or raises `UnknownCounterError`."""

    def active_counters(self) -> list[CounterStatus]:
        """Describes those of the context's counters that are being sampled."""

    def counters_changed(self) -> None:
        """Has `register_counters` called again. Unchanged counters keep their global ids."""

    def refuse(self, reason: str) -> None:
        """Tells clients why no values come. An empty reason withdraws the last one."""


class BackendContext:
    """A source of counters and timeline records.

    Override what you need. The service makes all of its calls from one thread.
    """

    # Set by the service, before its first call.
    service: BackendService
    # The class's name, if this is empty.
    name: str = ""
    # False if the context only pushes its values, so that no timer need run for it.
    polled: bool = True
    # The service asks for no longer a period than this, and adds values up for slower hosts.
    longest_period_us: int | None = None
    # When the first deltas began. None means when they were declared, and 0 that it is not known.
    counting_since_ns: int | None = None
    # Whether to sample as soon as the first counter is selected, so that a capture starts exactly.
    sampled_at_once: bool = False

    def register_counters(self, registry: CounterRegistry) -> None:
        """Declares every counter."""

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        """Starts these counters and stops all others, or raises `RefusalError` with a reason."""

    def report_counter_values(self) -> Iterable[CounterValues]:
        """Reports the active counters' values. It is called once a period while there are any."""
        return ()

    def enable_profiling(self, enabled: bool) -> None:
        """Tells the context that the first host has come, or that the last has gone."""

    def enable_timeline(self, enabled: bool) -> None:
        """Tells the context that a host wants timeline records, or that none does any more."""
