"""What a backend implements, and what it may ask of the service."""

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
    """Whole numbers by the backend's own counter ids. An absolute value must be below 2³², a delta below 2⁴⁴."""

    values: Mapping[int, int]
    timestamp_ns: int | None = None  # on `time.monotonic_ns()`; None means now


@dataclass(frozen=True, slots=True)
class CounterStatus:
    backend_id: int  # the backend's own id for the counter
    global_id: int
    enabled: bool
    period_us: int  # 0 unless enabled


@dataclass(frozen=True, slots=True)
class CaptureData:
    """What is being sampled: the shortest period, the global ids, and the backends that own them."""

    period_us: int
    counter_ids: frozenset[int]
    active_backends: frozenset[str]


class CounterRegistry:
    """Collects one backend's declarations, under ids of that backend's own."""

    def __init__(self, highest_global_id: int = -1) -> None:
        self.highest_global_id = highest_global_id  # -1 if there are no counters yet
        self._devices: list[Device] = []
        self._sets: list[CounterSet] = []
        self._categories: dict[str, list[CounterRecord]] = {}
        self._next_id = 0

    def device(self, name: str, cores: int = 0) -> int:
        self._devices.append(Device(len(self._devices) + 1, name, cores))
        return self._devices[-1].uid

    def counter_set(self, name: str, count: int = 0) -> int:
        """A group of which only `count` counters can be active at once."""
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
        """Returns the counter's id. Core `k` of a per-core counter has that id plus `k`."""
        uid = self._next_id if id is None else id
        kind = (
            (CounterClass.ABSOLUTE, Interpolation.STEP)
            if absolute
            else (CounterClass.DELTA, Interpolation.LINEAR)
        )
        record = CounterRecord(
            uid, uid + cores - 1, name, description, *kind, multiplier, units, device, counter_set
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
    def timeline(self) -> TimelineWriter: ...

    @property
    def guids(self) -> GuidGenerator: ...

    def push(self, values: CounterValues) -> None:
        """Delivers values without waiting to be asked."""

    def counter_status(self, counter_id: int) -> CounterStatus:
        """Raises `UnknownCounterError` for an id that the context did not register."""

    def active_counters(self) -> list[CounterStatus]: ...

    def counters_changed(self) -> None:
        """Has `register_counters` called again. Counters that stay the same keep their global ids."""

    def refuse(self, reason: str) -> None:
        """Tells clients why no values come. An empty reason withdraws the last one."""


class BackendContext:
    """A source of counters and timeline records. Override what you need; the service calls from one thread."""

    name: str = ""  # the class's name if empty
    service: BackendService  # set before the first call
    polled: bool = True  # False if the context only pushes, so that no timer need run for it
    longest_period_us: int | None = (
        None  # the service asks for no longer a period, and adds up for slower clients
    )
    counting_since_ns: int | None = (
        None  # when its first deltas began: None for when declared, 0 if it is not known
    )
    sampled_at_once: bool = (
        False  # also when its first counters are activated, which gives a capture an exact start
    )

    def register_counters(self, registry: CounterRegistry) -> None:
        """Declares every counter."""

    def activate_counters(self, period_us: int, counter_ids: Sequence[int]) -> None:
        """These counters, and no others, are wanted now. Raise `RefusalError` to decline, with the reason."""

    def report_counter_values(self) -> Iterable[CounterValues]:
        """Called once a period while any counter is active."""
        return ()

    def enable_profiling(self, enabled: bool) -> None:
        """The first host has come, or the last has gone."""

    def enable_timeline(self, enabled: bool) -> None:
        """A host wants timeline records, or none does any more."""
