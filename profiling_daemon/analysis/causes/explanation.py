"""What is said of a slow inference."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from profiling_daemon.analysis.model import Layer, Network
from protocol.extension import Neighbour, RuntimeInfo

_MAX_NEIGHBOURS = 3


class Cause(StrEnum):
    """What took an inference's extra time."""

    FIRST_RUN = "first_run"
    INPUT = "input"
    CPU_WAIT = "cpu_wait"
    THROTTLED = "throttled"
    GARBAGE_COLLECTION = "garbage_collection"
    PAGE_FAULTS = "page_faults"
    BLOCKED = "blocked"
    WORK = "work"
    PROFILER = "profiler"
    UNKNOWN = "unknown"


class Circumstance(StrEnum):
    """Something that was so at the time. It accounts for none of the excess."""

    AFTER_PAUSE = "first_after_pause"
    NEW_SHAPE = "new_input_shape"
    UNMATCHED_INPUT = "unmatched_input"
    FREQUENCY_DROP = "frequency_drop"
    SHARED_THREAD = "shared_thread"
    PROFILED = "profiled"
    LOST_DATA = "lost_data"


@dataclass(frozen=True, slots=True)
class LayerExcess:
    """A layer's self time in one inference, and in a usual one."""

    layer: Layer | None  # None stands for the time between layers
    self_ns: int
    usual_ns: int

    @property
    def excess_ns(self) -> int:
        return self.self_ns - self.usual_ns

    def document(self) -> dict[str, Any]:
        layer = self.layer
        return {
            "name": layer.name if layer else None,
            "type": layer.type if layer else None,
            "backend": layer.backend if layer else None,
            "between": layer is None,
            "self_ns": self.self_ns,
            "usual_ns": self.usual_ns,
            "excess_ns": self.excess_ns,
        }


@dataclass(frozen=True, slots=True)
class SlowInference:
    """One inference, and why it took longer than usual."""

    runtime: RuntimeInfo
    network: Network
    id: int
    thread: int
    start_ns: int
    duration_ns: int
    usual_ns: int  # the network's median
    attributes: Mapping[str, int | str]
    causes: Mapping[Cause, int]  # the largest first; they add up to the excess
    estimated_causes: tuple[Cause, ...] = ()
    input: str | None = None  # the attribute behind `Cause.INPUT`
    is_usual_for_input: bool = False  # it stands out only for the size of its input
    layers: tuple[LayerExcess, ...] = ()  # the most excess first
    notes: tuple[Circumstance, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()  # that ran while it waited for a core, busiest first

    @property
    def excess_ns(self) -> int:
        return max(self.duration_ns - self.usual_ns, 0)

    @property
    def cause(self) -> Cause:
        """The cause with the largest part."""
        return next(iter(self.causes), Cause.UNKNOWN)

    @property
    def estimated(self) -> bool:
        return bool(self.estimated_causes)

    def document(self) -> dict[str, Any]:
        """An item of the report's `slowest`."""
        return {
            "start_ns": self.start_ns if self.network.has_starts else None,
            "duration_ns": self.duration_ns,
            "usual_ns": self.usual_ns,
            "excess_ns": self.excess_ns,
            "thread": self.thread,
            "attributes": dict(self.attributes),
            "cause": self.cause.value,
            "causes": {cause.value: part_ns for cause, part_ns in self.causes.items()},
            "estimated": self.estimated,
            "estimated_causes": [cause.value for cause in self.estimated_causes],
            "input": self.input,
            "layers": [layer.document() for layer in self.layers],
            "notes": [note.value for note in self.notes],
            "neighbours": neighbour_documents(self.neighbours),
        }


def largest_first(parts: Mapping[Cause, int]) -> dict[Cause, int]:
    """The parts that are above zero, in order of size."""
    ranked = sorted(parts, key=lambda cause: (-parts[cause], cause))
    return {cause: parts[cause] for cause in ranked if parts[cause] > 0}


def busiest(neighbours: Iterable[Neighbour]) -> tuple[Neighbour, ...]:
    """Adds up the CPU time of each process, and gives the few that had most.

    A process that changed its name goes by the one under which it used most.
    """
    by_name: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for neighbour in neighbours:
        by_name[neighbour.pid][neighbour.name] += neighbour.cpu_ns
    totals = [
        Neighbour(max(used, key=used.__getitem__), pid, used.total())
        for pid, used in by_name.items()
    ]
    totals.sort(key=lambda each: (-each.cpu_ns, each.name, each.pid))
    return tuple(totals[:_MAX_NEIGHBOURS])


def neighbour_documents(neighbours: Iterable[Neighbour]) -> list[dict[str, Any]]:
    return [{"name": each.name, "pid": each.pid, "cpu_ns": each.cpu_ns} for each in neighbours]
