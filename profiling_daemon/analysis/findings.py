"""What analysis makes of a timeline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from profiling_daemon.analysis.pipe.columns import NONE, Ints
from profiling_daemon.analysis.pipe.names import Names
from protocol.extension import RuntimeInfo


def process_of(runtime: RuntimeInfo) -> tuple[int, int]:
    """What identifies a runtime's process. A pid alone does not, since each container has its own pid 1."""
    return runtime.pid, runtime.process_key


class Kind(StrEnum):
    INFERENCE = "inference"
    LAYER = "layer"
    ENTITY = "entity"  # a backend's own, with no parent
    INSTANT = "instant"  # an event that neither starts nor ends anything


@dataclass(eq=False, slots=True, weakref_slot=True)
class Row:
    """What a span is an execution of. A layer has a row for each backend that ran it.

    Names are looked up when asked for, since they may be declared late.
    """

    names: Names
    kind: Kind
    network: int  # a GUID, or NONE
    subject: int  # the GUID of a layer or of an unplaced workload; otherwise of a label
    backend: str | None = None

    @property
    def name(self) -> str | None:
        if self.kind is Kind.INFERENCE:
            return self.network_name
        return (
            self.names.mark(self.subject, "name")
            if self.kind is Kind.LAYER
            else self.names.label(self.subject)
        )

    @property
    def network_name(self) -> str | None:
        return self.names.mark(self.network, "name")

    @property
    def network_title(self) -> str | None:
        """Arm NN's networks have no name, so their GUID stands in."""
        if self.kind in (Kind.ENTITY, Kind.INSTANT):
            return None
        return self.network_name or (
            "unknown network" if self.network == NONE else f"network {self.network}"
        )


@dataclass(frozen=True, slots=True)
class Measured:
    """One instrument's reading on several spans of one row."""

    row: Row
    name: str
    span: Ints  # indices into the batch
    nanoseconds: Ints


@dataclass(frozen=True, slots=True)
class Spans:
    """Finished executions, grouped by row. An inference comes no earlier than the layers that were sent before it."""

    runtime: RuntimeInfo
    rows: list[Row]
    bounds: list[int]  # row k has the spans from bounds[k] up to bounds[k + 1]
    guid: Ints
    parent: Ints  # the span directly around it, or NONE
    thread: Ints
    start: Ints  # on the daemon's clock
    duration: Ints
    own: Ints  # the part of the duration in which no child ran
    turn: Ints  # rises with the place in the stream at which a span, and all that is nested in it, had ended
    measured: list[Measured] = field(default_factory=list)

    def groups(self) -> Iterator[tuple[Row, slice]]:
        return zip(self.rows, map(slice, self.bounds, self.bounds[1:]), strict=True)


class Culprit(StrEnum):
    RUNTIME = "runtime"
    DAEMON = "daemon"
    FILE = "file"


@dataclass(frozen=True, slots=True)
class Loss:
    """Amounts are 0 where they are not known."""

    culprit: Culprit
    cause: str
    runtime: RuntimeInfo | None
    times: list[int]  # one for each place, on the daemon's clock; 0 before the first timestamp
    bytes: int = 0
    packets: int = 0
    records: int = 0
    spans: int = 0


Stretch = tuple[
    int, int
]  # from the last event before a loss to the first after it, on the daemon's clock


@dataclass(frozen=True, slots=True)
class Outage:
    """The time that losses cover, or in which a timeline was off.

    It is apart from `Loss`, which is told at once, because its end is known only when the timeline flows again.
    """

    runtime: RuntimeInfo
    stretches: list[Stretch]
    suspected: bool = (
        False  # live only: late packets may yet fill them, and the next `catch_up` replaces them
    )


@dataclass(frozen=True, slots=True)
class Closing:
    """A runtime's timeline has ended."""

    runtime: RuntimeInfo
    names: Names
    unfinished_inferences: int
    unfinished_layers: int
    records: int  # that carried a dynamic GUID
    shared_guids: (
        bool  # with another runtime, so that only the holes that all of them have prove a loss
    )
