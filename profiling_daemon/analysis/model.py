"""The model of a timeline: what every reader produces, and all that reports and exports see.

    Network "classifier"                 an execution of it is an *inference*
      Layer "block", type Sequential
        Layer "conv", type Conv2d        its `parent` is "block"
    Entity "DMA"                         a backend's own, outside any network

These three are the *subjects*: the things that are executed. A reader makes one object for each,
so subjects compare by identity and serve as keys. It may fill in a name or a parent after it has
handed the subject out, since a source may tell those late. They are final at the `RuntimeEnd`.

Executions come by the million, so they travel in batches of columns. A reader that has them one
at a time passes a list to `Executions.from_list`.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.quantities import format_duration
from protocol.extension import (
    THROTTLED_TIME,
    WAIT_FOR_A_CORE,
    Clock,
    Refusal,
    ReplayEnd,
    RuntimeInfo,
    RuntimeLeft,
    Shortage,
)
from protocol.vocabulary import COLLECTION, Evidence

Ints = NDArray[np.int64]
NONE = np.iinfo(np.int64).max  # stands in a column of ids where there is none


def process_of(runtime: RuntimeInfo) -> tuple[int, int]:
    """Identifies a runtime's process. A pid does not, since each container has its own pid 1."""
    return runtime.pid, runtime.process_key


class Kind(StrEnum):
    """What sort of thing an execution is."""

    INFERENCE = "inference"
    LAYER = "layer"
    ENTITY = "entity"
    INSTANT = "instant"  # a backend's event that neither starts nor ends anything


@dataclass(eq=False, slots=True, weakref_slot=True)
class Network:
    """A network of one runtime. Layers whose network is not known share one that has no `id`."""

    id: str | None
    name: str | None = None
    order: int = 0  # ranks networks that nothing else tells apart
    has_starts: bool = True  # see `has_starts`
    lacks_times: bool = False  # some layers, or all inferences, ran but have no time in the file

    @property
    def kind(self) -> Kind:
        return Kind.INFERENCE

    @property
    def title(self) -> str:
        """What to call it, even if it has no name."""
        if self.name:
            return self.name
        return "unknown network" if self.id is None else f"network {self.id}"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Layer:
    """A step of a network, on one backend. What is not known is None."""

    network: Network
    name: str | None = None
    type: str | None = None  # such as `Conv2d`
    backend: str | None = None
    # The layer around its earliest execution. Following parents never leads in a circle.
    parent: "Layer | None" = field(default=None, repr=False)
    order: int = 0  # ranks layers that nothing else tells apart
    has_starts: bool = True  # see `has_starts`

    @property
    def kind(self) -> Kind:
        return Kind.LAYER


@dataclass(eq=False, slots=True, weakref_slot=True)
class Entity:
    """Something that a backend times or signals, outside any network."""

    kind: Kind  # ENTITY or INSTANT
    name: str | None = None
    order: int = 0  # ranks entities that nothing else tells apart


Subject = Network | Layer | Entity


def network_of(subject: Subject) -> Network | None:
    """The network that a subject is, or is part of."""
    if isinstance(subject, Layer):
        return subject.network
    return subject if isinstance(subject, Network) else None


def backend_of(subject: Subject) -> str | None:
    """The backend that ran a subject. Only a layer has one."""
    return subject.backend if isinstance(subject, Layer) else None


def has_starts(subject: Subject) -> bool:
    """Whether the source says when a subject's executions began.

    If not, its reader lays them end to end. Their starts then give only their order.
    """
    return isinstance(subject, Entity) or subject.has_starts


def is_collection(subject: Subject) -> bool:
    """Whether a subject's executions are garbage collections."""
    return isinstance(subject, Entity) and subject.name == COLLECTION


def is_launch_time(backend: str | None) -> bool:
    """Whether a backend's times only say how long it took to hand the work to a device."""
    return backend is not None and backend.endswith(" launch")


def counted_network(counter: Counter) -> str | None:
    """The name of the network whose inferences a counter counts, if it is such a counter."""
    runtime = counter.runtime
    is_of_inferences = runtime and counter.category == f"{runtime.name}_network_inferences"
    return counter.name if is_of_inferences and not counter.absolute else None


def is_wait_for_a_core(counter: Counter) -> bool:
    """Whether a counter has the seconds that a runtime's threads were ready to run, summed.

    A wait counts, whole, in the sample in which it ended. Being throttled is waiting too.
    """
    return counter.name == WAIT_FOR_A_CORE and _is_of_process(counter)


def is_throttled_time(counter: Counter) -> bool:
    """Whether a counter has the seconds for which a CPU limit stopped a runtime's cgroup.

    A stop counts, whole, in the sample in which it ended, and once for each core that it stopped.
    """
    return counter.name == THROTTLED_TIME and _is_of_process(counter)


def _is_of_process(counter: Counter) -> bool:
    return counter.runtime is not None and counter.category == f"{counter.runtime.name}_process"


class ValueType(StrEnum):
    """What an attribute holds."""

    NUMBER = "number"
    TIME = "time"  # a duration in nanoseconds
    MOMENT = "moment"  # a clock's reading in nanoseconds, which has no meaningful total or mean
    TEXT = "text"


@dataclass(frozen=True, slots=True)
class Attribute:
    """Something that executions may have a value for, such as `tokens`."""

    name: str
    type: ValueType
    measured: bool = False  # an instrument took it, whereas the program set the others
    evidence: Evidence | None = None  # set only for those in `Executions.evidence`

    @classmethod
    def of_evidence(cls, evidence: Evidence) -> "Attribute":
        value_type = ValueType.TIME if evidence.is_time else ValueType.NUMBER
        return cls(evidence.value, value_type, evidence=evidence)


@dataclass(frozen=True, slots=True)
class AttributeValues:
    """The values of one attribute, on some executions of one subject."""

    subject: Subject
    attribute: Attribute
    index: Ints  # of each execution in its batch
    values: Ints | list[str]  # a list if the type is TEXT

    def items(self) -> Iterator[tuple[int, int | str]]:
        """Each execution's index, with its value."""
        values = self.values if isinstance(self.values, list) else self.values.tolist()
        return zip(self.index.tolist(), values, strict=True)

    def moved(self, new_index: Ints) -> "AttributeValues":
        """The values in another batch. `new_index` gives each execution's place there, or NONE."""
        index = new_index[self.index]
        keep = index != NONE
        if isinstance(self.values, list):
            texts = list(itertools.compress(self.values, keep))
            return replace(self, index=index[keep], values=texts)
        return replace(self, index=index[keep], values=self.values[keep])


@dataclass(frozen=True, slots=True)
class SingleExecution:
    """One row for `Executions.from_list`. The fields mean what the columns of that class do."""

    subject: Subject
    id: int
    start: int
    duration: int
    own: int
    parent: int = NONE
    thread: int = 0
    attributes: Mapping[Attribute, int | str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Executions:
    """A batch of one runtime's finished executions, grouped by subject. Times are nanoseconds.

    An execution comes in the same batch as those inside it, or in a later one, unless they were
    reported long after it.
    """

    runtime: RuntimeInfo
    subjects: list[Subject]
    bounds: list[int]  # subject k has the executions from bounds[k] up to bounds[k + 1]
    id: Ints  # unique within the runtime
    parent: Ints  # the id of the execution directly around it, or NONE
    thread: Ints
    start: Ints  # on the daemon's clock
    duration: Ints
    own: Ints  # the part of the duration in which nothing inside it ran
    has_children: NDArray[np.bool_]  # an inference may come without layers
    turn: Ints  # rises in the order in which executions, with all inside them, were reported
    attributes: list[AttributeValues] = field(default_factory=list)
    evidence: list[AttributeValues] = field(default_factory=list)  # of inferences

    def groups(self) -> Iterator[tuple[Subject, slice]]:
        """Each subject, with its part of the columns."""
        return zip(self.subjects, map(slice, self.bounds, self.bounds[1:]), strict=True)

    def between_layers(self, part: slice) -> Ints:
        """The own times of a network's inferences, leaving out those that came without layers."""
        return self.own[part][self.has_children[part]]

    def evidence_in(self, part: slice) -> dict[Evidence, Ints]:
        """A column of each kind of evidence, for one network's part. NONE is for not known."""
        columns = {evidence: np.full(part.stop - part.start, NONE) for evidence in Evidence}
        for found in self.evidence:
            if found.attribute.evidence and part.start <= found.index[0] < part.stop:
                columns[found.attribute.evidence][found.index - part.start] = found.values
        return columns

    def only(self, keep: NDArray[np.bool_]) -> "Executions":
        """The batch with just some of its executions."""
        if keep.all():
            return self
        kept_before = np.append(0, np.cumsum(keep))
        bounds = kept_before[self.bounds]
        new_index = np.where(keep, kept_before[:-1], NONE)
        attributes = [column.moved(new_index) for column in self.attributes]
        evidence = [column.moved(new_index) for column in self.evidence]
        return Executions(
            self.runtime,
            subjects=list(itertools.compress(self.subjects, np.diff(bounds))),
            bounds=np.unique(bounds).tolist(),
            id=self.id[keep],
            parent=self.parent[keep],
            thread=self.thread[keep],
            start=self.start[keep],
            duration=self.duration[keep],
            own=self.own[keep],
            has_children=self.has_children[keep],
            turn=self.turn[keep],
            attributes=[column for column in attributes if len(column.index)],
            evidence=[column for column in evidence if len(column.index)],
        )

    @classmethod
    def from_list(
        cls, runtime: RuntimeInfo, executions: Sequence[SingleExecution], first_turn: int = 0
    ) -> "Executions":
        """Builds a batch. List each execution after those inside it."""
        turns_of: dict[Subject, list[int]] = {}
        for turn, execution in enumerate(executions):
            turns_of.setdefault(execution.subject, []).append(turn)
        turns = list(itertools.chain.from_iterable(turns_of.values()))
        rows = [executions[turn] for turn in turns]
        parents = {row.parent for row in rows}
        has_children = [row.id in parents or row.own < row.duration for row in rows]
        columns = list(_attribute_columns(rows))
        return cls(
            runtime,
            subjects=list(turns_of),
            bounds=[0, *itertools.accumulate(map(len, turns_of.values()))],
            id=_column(row.id for row in rows),
            parent=_column(row.parent for row in rows),
            thread=_column(row.thread for row in rows),
            start=_column(row.start for row in rows),
            duration=_column(row.duration for row in rows),
            own=_column(row.own for row in rows),
            has_children=np.array(has_children, np.bool_),
            turn=_column(turns) + first_turn,
            attributes=[column for column in columns if not column.attribute.evidence],
            evidence=[column for column in columns if column.attribute.evidence],
        )


def _column(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def _attribute_columns(rows: Sequence[SingleExecution]) -> Iterator[AttributeValues]:
    found: dict[tuple[Subject, Attribute], dict[int, int | str]] = {}
    for index, row in enumerate(rows):
        for attribute, value in row.attributes.items():
            found.setdefault((row.subject, attribute), {})[index] = value
    for (subject, attribute), by_index in found.items():
        values: Ints | list[str]
        if attribute.type is ValueType.TEXT:
            values = list(map(str, by_index.values()))
        else:
            values = _column(map(int, by_index.values()))
        yield AttributeValues(subject, attribute, _column(by_index), values)


class Culprit(StrEnum):
    """Where data was lost."""

    RUNTIME = "runtime"
    DAEMON = "daemon"
    FILE = "file"


@dataclass(frozen=True, slots=True)
class Loss:
    """Data that is missing, and why. Amounts are 0 where they are not known."""

    culprit: Culprit
    cause: str
    runtime: RuntimeInfo | None
    times: list[int]  # one for each place, on the daemon's clock; 0 before the first timestamp
    bytes: int = 0
    packets: int = 0
    records: int = 0
    spans: int = 0
    untimed: bool = False  # the runtime runs inferences that it neither times nor counts
    sizes: list[int] | None = None  # how the amounts divide among the places, if not equally
    dated: bool = True  # False if `times` says only when it was noticed

    def only(self, keep: Sequence[bool]) -> "Loss":
        """The loss in just some of its places."""
        sizes = self.sizes or [1] * len(self.times)
        kept_sizes = list(itertools.compress(sizes, keep))

        def part_of(amount: int) -> int:
            return amount * sum(kept_sizes) // sum(sizes) if amount else 0

        return replace(
            self,
            times=list(itertools.compress(self.times, keep)),
            bytes=part_of(self.bytes),
            packets=part_of(self.packets),
            records=part_of(self.records),
            spans=part_of(self.spans),
            sizes=kept_sizes,
        )


# From the last event before a loss to the first after it, on the daemon's clock.
Stretch = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Outage:
    """The time that losses cover, or in which a timeline was off.

    A `Loss` is told at once. Its outage comes later, when the timeline flows again.
    """

    runtime: RuntimeInfo
    stretches: list[Stretch]
    # Live only: late packets may yet fill these stretches, and the next such outage replaces them.
    suspected: bool = False


class Topic(Enum):
    """What a note is about."""

    UNNAMED_LAYERS = auto()
    LATE_START = auto()  # no news if the runtime is older than the capture
    HIDDEN_LOSSES = auto()
    DROPPED_ATTRIBUTES = auto()
    PROFILE = auto()  # what a JSON profile lacks, or what qualifies its figures
    PREPARATION = auto()  # the time before the first inference


@dataclass(frozen=True, slots=True)
class Note:
    """Something that a person should know about a runtime's figures."""

    topic: Topic
    text: str  # follows the runtime's name and a colon


@dataclass(frozen=True, slots=True)
class RuntimeEnd:
    """Says that all of a runtime's executions have been handed out."""

    runtime: RuntimeInfo
    unfinished_inferences: int = 0
    unfinished_layers: int = 0
    records: int = 0  # how many arrived, in the unit of `Loss.records`
    shares_losses: bool = False  # `Loss.records` may count another runtime's too
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True, slots=True)
class Origin:
    """What was measured, and on which machine. What is not known is None. The last one holds."""

    host: str | None = None
    cpu: str | None = None
    cores: int | None = None
    kernel: str | None = None
    command: str | None = None  # quoted as for a shell


@dataclass(frozen=True, slots=True)
class Selection:
    """The part of a capture that someone asks for. Raises `ValueError` if it makes no sense."""

    skip: int = 0  # how many of each network's first inferences to leave out
    from_ns: int = 0  # counted from the capture's start
    to_ns: int | None = None
    # Skips fewer of a network that has few: at most a fifth, rounded up, and never its only one.
    sparing: bool = False

    def __post_init__(self) -> None:
        if self.skip < 0:
            raise ValueError(f"cannot skip {self.skip} inferences")
        if self.from_ns < 0:
            raise ValueError("`from` counts from the capture's start, and cannot be negative")
        if self.to_ns is not None and self.to_ns <= self.from_ns:
            raise ValueError(
                f"`to` ({format_duration(self.to_ns)}) must be after `from` "
                f"({format_duration(self.from_ns)}). Both count from the capture's start"
            )

    @property
    def is_stretch(self) -> bool:
        return bool(self.from_ns) or self.to_ns is not None


@dataclass(frozen=True, slots=True)
class Selected:
    """Ends findings that a selection has filtered, and says what it left out."""

    selection: Selection
    capture_start_ns: int
    capture_end_ns: int
    start_ns: int  # of the stretch, which lies within the capture
    end_ns: int  # an inference that began before it may end after it
    inferences: int
    inferences_left_out: int
    losses_left_out: int  # places
    first_left_out: Mapping[Network, int]  # when the earliest that was left out began
    counted_before: Mapping[Counter, float]  # by each delta counter, before the stretch


# All that a reader yields. A runtime's `RuntimeInfo` comes before anything else about it.
Finding = (
    Executions
    | Loss
    | Outage
    | RuntimeEnd
    | Origin
    | Selected
    | Sample
    | Shortage
    | RuntimeInfo
    | RuntimeLeft
    | Clock
    | Refusal
    | ReplayEnd
)
