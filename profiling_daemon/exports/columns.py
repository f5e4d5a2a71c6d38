"""The columns of the CSV and Parquet exports. To add one, add an entry at the end of `COLUMNS`.

A row is an execution, an attribute of one, a counter's sample, or a gap. A column has a function
for each of these four that fills it. In the other rows, its cell is empty.

Executions and attributes come many at a time. Their functions return either a list, with a cell for
each row, or one value that all the rows share.

`docs/captures.md` has an example, and describes every column. Released columns keep their names,
order and meaning.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from profiling_daemon.analysis.causes.explanation import SlowInference
from profiling_daemon.analysis.model import (
    NONE,
    AttributeValues,
    Executions,
    Ints,
    Layer,
    Subject,
    ValueType,
    backend_of,
    has_starts,
    network_of,
)
from profiling_daemon.client.events import Sample
from protocol.extension import Clock, RuntimeInfo
from protocol.vocabulary import Evidence

SlowById = Mapping[tuple[int, int], SlowInference]  # as `report.slow_inferences` gives them


class TimeOfDay:
    """Dates a moment by the daemon's last clock reading before it, however late it is reported."""

    def __init__(self) -> None:
        self._since: list[int] = []  # when each offset began to hold
        self._offsets: list[int] = []

    def add(self, clock: Clock) -> None:
        # After a reboot the clock starts again, and later readings no longer apply.
        kept = bisect.bisect_left(self._since, clock.monotonic_ns)
        self._since[kept:] = [clock.monotonic_ns]
        self._offsets[kept:] = [clock.unix_ns - clock.monotonic_ns]

    def unix_ns(self, time_ns: int | None) -> int | None:
        if time_ns is None or not self._since:
            return None
        unix_ns = time_ns + self._offsets[bisect.bisect_right(self._since, time_ns, lo=1) - 1]
        return unix_ns if abs(unix_ns) <= NONE else None


@dataclass(slots=True)
class RowSource:
    """What a column's function is given, whichever sort of row it fills."""

    runtime: RuntimeInfo | None
    day: TimeOfDay


@dataclass(slots=True)
class ExecutionRows(RowSource):
    """A row for each of some executions of one subject."""

    batch: Executions
    subject: Subject
    part: slice | Ints  # where these executions are in the batch
    # These two have a cell for each row, or are empty if no row has a value.
    evidence: Mapping[Evidence, Ints] = field(default_factory=dict, kw_only=True)
    slow: Sequence[SlowInference | None] = field(default=(), kw_only=True)

    def take(self, column: Ints) -> list[int]:
        """These executions' cells, from a column of the batch."""
        cells: list[int] = column[self.part].tolist()
        return cells


@dataclass(slots=True)
class AttributeRows(ExecutionRows):
    """A row for each value of one attribute."""

    found: AttributeValues

    def values_if(self, *types: ValueType) -> list[Any] | None:
        """The values, if the attribute has one of these types."""
        if self.found.attribute.type not in types:
            return None
        values = self.found.values
        return values if isinstance(values, list) else values.tolist()


@dataclass(slots=True)
class CounterRow(RowSource):
    sample: Sample


@dataclass(slots=True)
class GapRow(RowSource):
    cause: str
    time_ns: int


@dataclass(frozen=True, slots=True)
class ExportColumn:
    """A column, and what each sort of row puts into it."""

    name: str
    type: type  # str, int or float
    execution: Callable[[ExecutionRows], object] | None = None
    attribute: Callable[[AttributeRows], object] | None = None
    counter: Callable[[CounterRow], object] | None = None
    gap: Callable[[GapRow], object] | None = None
    every: Callable[[RowSource], object] | None = None  # for the sorts that have no function above


def _known(time_ns: int) -> int | None:
    """A time, unless it is 0, which stands for unknown, or does not fit its column."""
    return time_ns if 0 < abs(time_ns) <= NONE else None


def _network_title(rows: ExecutionRows) -> str | None:
    network = network_of(rows.subject)
    return network.title if network else None


def _backend(rows: ExecutionRows) -> str | None:
    return backend_of(rows.subject)


def _layer_type(rows: ExecutionRows) -> str | None:
    return rows.subject.type if isinstance(rows.subject, Layer) else None


def _parent_ids(rows: ExecutionRows) -> list[int | None]:
    return [None if parent == NONE else parent for parent in rows.take(rows.batch.parent)]


def _starts(rows: ExecutionRows) -> list[int] | None:
    return rows.take(rows.batch.start) if has_starts(rows.subject) else None


def _unix_starts(rows: ExecutionRows) -> list[int | None] | None:
    starts = _starts(rows)
    return None if starts is None else list(map(rows.day.unix_ns, starts))


def _evidence_column(kind: Evidence) -> ExportColumn:
    def cells(rows: ExecutionRows) -> list[int | None] | None:
        if kind not in rows.evidence:
            return None
        return [None if value == NONE else value for value in rows.evidence[kind].tolist()]

    return ExportColumn(kind.value, int, execution=cells)


def _slow_column(name: str, type: type, cell: Callable[[SlowInference], object]) -> ExportColumn:
    def cells(rows: ExecutionRows) -> list[object] | None:
        return [cell(slow) if slow else None for slow in rows.slow] or None

    return ExportColumn(name, type, execution=cells)


COLUMNS = (
    ExportColumn(
        "kind",
        str,
        execution=lambda rows: rows.subject.kind.value,
        attribute=lambda rows: "measurement" if rows.found.attribute.measured else "attribute",
        counter=lambda _: "counter",
        gap=lambda _: "gap",
    ),
    ExportColumn("runtime", str, every=lambda rows: rows.runtime.name if rows.runtime else None),
    ExportColumn("pid", int, every=lambda rows: rows.runtime.pid if rows.runtime else None),
    ExportColumn("process", str, every=lambda rows: rows.runtime.process if rows.runtime else None),
    ExportColumn("network", str, execution=_network_title, attribute=_network_title),
    ExportColumn(
        "name",
        str,
        execution=lambda rows: rows.subject.name,
        attribute=lambda rows: rows.found.attribute.name,
        counter=lambda row: row.sample.counter.name,
        gap=lambda row: row.cause,
    ),
    ExportColumn("backend", str, execution=_backend, attribute=_backend),
    ExportColumn("id", int, execution=lambda rows: rows.take(rows.batch.id)),
    ExportColumn(
        "parent_id", int, execution=_parent_ids, attribute=lambda rows: rows.take(rows.batch.id)
    ),
    ExportColumn("thread", int, execution=lambda rows: rows.take(rows.batch.thread)),
    ExportColumn(
        "start_ns",
        int,
        execution=_starts,
        attribute=_starts,
        counter=lambda row: _known(row.sample.timestamp_ns),
        gap=lambda row: _known(row.time_ns),
    ),
    ExportColumn(
        "unix_ns",
        int,
        execution=_unix_starts,
        attribute=_unix_starts,
        counter=lambda row: row.day.unix_ns(_known(row.sample.timestamp_ns)),
        gap=lambda row: row.day.unix_ns(_known(row.time_ns)),
    ),
    ExportColumn(
        "duration_ns",
        int,
        execution=lambda rows: rows.take(rows.batch.duration),
        attribute=lambda rows: rows.values_if(ValueType.TIME, ValueType.MOMENT),
    ),
    ExportColumn("self_ns", int, execution=lambda rows: rows.take(rows.batch.own)),
    ExportColumn("category", str, counter=lambda row: row.sample.counter.category),
    ExportColumn("device", str, counter=lambda row: row.sample.counter.device),
    ExportColumn("core", int, counter=lambda row: row.sample.counter.core),
    ExportColumn("value", float, counter=lambda row: float(row.sample.value)),
    ExportColumn("rate", float, counter=lambda row: row.sample.rate),
    ExportColumn("units", str, counter=lambda row: row.sample.counter.units),
    ExportColumn("type", str, execution=_layer_type, attribute=_layer_type),
    ExportColumn("number", int, attribute=lambda rows: rows.values_if(ValueType.NUMBER)),
    ExportColumn("text", str, attribute=lambda rows: rows.values_if(ValueType.TEXT)),
    _slow_column("cause", str, lambda slow: slow.cause.value),
    _slow_column("excess_ns", int, lambda slow: slow.excess_ns),
    _slow_column("cause_ns", int, lambda slow: slow.causes.get(slow.cause, 0)),
    _slow_column("estimated", int, lambda slow: int(slow.estimated)),
    _evidence_column(Evidence.CPU),
    _evidence_column(Evidence.SYSTEM),
    _evidence_column(Evidence.CPU_WAIT),
    _evidence_column(Evidence.MINOR_FAULTS),
    _evidence_column(Evidence.MAJOR_FAULTS),
    _evidence_column(Evidence.VOLUNTARY_SWITCHES),
    _evidence_column(Evidence.INVOLUNTARY_SWITCHES),
    _evidence_column(Evidence.SLACK),
    _evidence_column(Evidence.SHARED),
    _evidence_column(Evidence.HELD),
    _evidence_column(Evidence.GC),
    _evidence_column(Evidence.OWN_GC),
    _evidence_column(Evidence.PROFILER),
)
