"""A capture as one flat table, for CSV and Parquet.

A row is an execution, an attribute of one, a counter's value, or a gap. `COLUMNS` says, for each
column, how each of these four fills it. Where it does not say, the cell is empty.

To add a column, add one entry at the end of `COLUMNS`, and describe it in `docs/captures.md`:

    Column("end_ns", int, execution=lambda rows: rows.take(rows.batch.start + rows.batch.duration))

Rows are made many at a time. So such a function returns either a list, with a cell for each row,
or one value that all the rows share. Released columns keep their names, order and meaning.
"""

import bisect
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from profiling_daemon.analysis.model import (
    NONE,
    AttributeValues,
    Executions,
    Finding,
    Ints,
    Layer,
    Loss,
    Subject,
    ValueType,
    backend_of,
    network_of,
)
from profiling_daemon.client.events import Sample
from profiling_daemon.errors import ProfilingError
from protocol.extension import Clock, RuntimeInfo

_ROW_GROUP = 32768
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class _TimeOfDay:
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
class _Rows:
    """Rows that are made together."""

    runtime: RuntimeInfo | None
    day: _TimeOfDay


@dataclass(slots=True)
class _ExecutionRows(_Rows):
    """A row for each of some executions of one subject."""

    batch: Executions
    subject: Subject
    part: slice | Ints

    def take(self, column: Ints) -> list[int]:
        """These executions' cells, from a column of the batch."""
        cells: list[int] = column[self.part].tolist()
        return cells


@dataclass(slots=True)
class _AttributeRows(_ExecutionRows):
    """A row for each value of one attribute."""

    found: AttributeValues

    def values_if(self, *types: ValueType) -> list[Any] | None:
        """The values, if the attribute has one of these types."""
        if self.found.attribute.type not in types:
            return None
        values = self.found.values
        return values if isinstance(values, list) else values.tolist()


@dataclass(slots=True)
class _CounterRow(_Rows):
    sample: Sample


@dataclass(slots=True)
class _GapRow(_Rows):
    cause: str
    time_ns: int


@dataclass(frozen=True, slots=True)
class Column:
    """A column, and what each sort of row puts into it."""

    name: str
    type: type
    execution: Callable[[_ExecutionRows], object] | None = None
    attribute: Callable[[_AttributeRows], object] | None = None
    counter: Callable[[_CounterRow], object] | None = None
    gap: Callable[[_GapRow], object] | None = None
    every: Callable[[_Rows], object] | None = None  # for the sorts that have no function above


def _known(time_ns: int) -> int | None:
    """A time, unless it is 0, which stands for unknown, or does not fit its column."""
    return time_ns if 0 < abs(time_ns) <= NONE else None


def _network_title(rows: _ExecutionRows) -> str | None:
    network = network_of(rows.subject)
    return network.title if network else None


def _backend(rows: _ExecutionRows) -> str | None:
    return backend_of(rows.subject)


def _layer_type(rows: _ExecutionRows) -> str | None:
    return rows.subject.type if isinstance(rows.subject, Layer) else None


def _parent_ids(rows: _ExecutionRows) -> list[int | None]:
    return [None if parent == NONE else parent for parent in rows.take(rows.batch.parent)]


def _starts(rows: _ExecutionRows) -> list[int]:
    return rows.take(rows.batch.start)


def _unix_starts(rows: _ExecutionRows) -> list[int | None]:
    return list(map(rows.day.unix_ns, _starts(rows)))


COLUMNS = (
    Column(
        "kind",
        str,
        execution=lambda rows: rows.subject.kind.value,
        attribute=lambda rows: "measurement" if rows.found.attribute.measured else "attribute",
        counter=lambda _: "counter",
        gap=lambda _: "gap",
    ),
    Column("runtime", str, every=lambda rows: rows.runtime.name if rows.runtime else None),
    Column("pid", int, every=lambda rows: rows.runtime.pid if rows.runtime else None),
    Column("process", str, every=lambda rows: rows.runtime.process if rows.runtime else None),
    Column("network", str, execution=_network_title, attribute=_network_title),
    Column(
        "name",
        str,
        execution=lambda rows: rows.subject.name,
        attribute=lambda rows: rows.found.attribute.name,
        counter=lambda row: row.sample.counter.name,
        gap=lambda row: row.cause,
    ),
    Column("backend", str, execution=_backend, attribute=_backend),
    Column("id", int, execution=lambda rows: rows.take(rows.batch.id)),
    Column(
        "parent_id", int, execution=_parent_ids, attribute=lambda rows: rows.take(rows.batch.id)
    ),
    Column("thread", int, execution=lambda rows: rows.take(rows.batch.thread)),
    Column(
        "start_ns",
        int,
        execution=_starts,
        attribute=_starts,
        counter=lambda row: _known(row.sample.timestamp_ns),
        gap=lambda row: _known(row.time_ns),
    ),
    Column(
        "unix_ns",
        int,
        execution=_unix_starts,
        attribute=_unix_starts,
        counter=lambda row: row.day.unix_ns(_known(row.sample.timestamp_ns)),
        gap=lambda row: row.day.unix_ns(_known(row.time_ns)),
    ),
    Column(
        "duration_ns",
        int,
        execution=lambda rows: rows.take(rows.batch.duration),
        attribute=lambda rows: rows.values_if(ValueType.TIME, ValueType.MOMENT),
    ),
    Column("self_ns", int, execution=lambda rows: rows.take(rows.batch.own)),
    Column("category", str, counter=lambda row: row.sample.counter.category),
    Column("device", str, counter=lambda row: row.sample.counter.device),
    Column("core", int, counter=lambda row: row.sample.counter.core),
    Column("value", float, counter=lambda row: float(row.sample.value)),
    Column("rate", float, counter=lambda row: row.sample.rate),
    Column("units", str, counter=lambda row: row.sample.counter.units),
    Column("type", str, execution=_layer_type, attribute=_layer_type),
    Column("number", int, attribute=lambda rows: rows.values_if(ValueType.NUMBER)),
    Column("text", str, attribute=lambda rows: rows.values_if(ValueType.TEXT)),
)


class _RowMaker:
    """Makes one sort of row. It passes each text through `protect`, if there is one."""

    def __init__(
        self,
        function_of: Callable[[Column], Callable[[Any], object] | None],
        protect: Callable[[str], str] | None,
    ) -> None:
        self._protect = protect
        self._functions: list[tuple[int, Callable[[Any], object]]] = []  # with its column's index
        self._text_indices: list[int] = []
        for index, column in enumerate(COLUMNS):
            function = function_of(column) or column.every
            if function:
                self._functions.append((index, function))
                if column.type is str:
                    self._text_indices.append(index)

    def one(self, source: _Rows) -> list[Any]:
        """What each column's function returns: for a single row, its cells."""
        cells: list[Any] = [None] * len(COLUMNS)
        for index, function in self._functions:
            cells[index] = function(source)
        if self._protect:
            for index in self._text_indices:
                cell = cells[index]
                if isinstance(cell, str):
                    cells[index] = self._protect(cell)
                elif cell:
                    cells[index] = [text and self._protect(text) for text in cell]
        return cells

    def many(self, source: _ExecutionRows) -> Iterator[Sequence[object]]:
        """The rows of executions or of attributes, which have a list in at least one column."""
        columns = [
            cells if isinstance(cells, list) else itertools.repeat(cells)
            for cells in self.one(source)
        ]
        return zip(*columns, strict=False)


def _rows(
    findings: Iterable[Finding], protect: Callable[[str], str] | None = None
) -> Iterator[Sequence[object]]:
    executions = _RowMaker(lambda column: column.execution, protect)
    attributes = _RowMaker(lambda column: column.attribute, protect)
    counters = _RowMaker(lambda column: column.counter, protect)
    gaps = _RowMaker(lambda column: column.gap, protect)
    day = _TimeOfDay()
    for finding in findings:
        match finding:
            case Sample():
                yield counters.one(_CounterRow(finding.counter.runtime, day, finding))
            case Clock():
                day.add(finding)
            case Executions(runtime=runtime):
                for subject, part in finding.groups():
                    yield from executions.many(_ExecutionRows(runtime, day, finding, subject, part))
                for found in finding.attributes:
                    yield from attributes.many(
                        _AttributeRows(runtime, day, finding, found.subject, found.index, found)
                    )
            case Loss():
                for time_ns in finding.times:
                    yield gaps.one(_GapRow(finding.runtime, day, finding.cause, time_ns))


def _never_a_formula(text: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def write_csv(findings: Iterable[Finding], file: BinaryIO) -> None:
    with io.TextIOWrapper(file, encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(column.name for column in COLUMNS)
        writer.writerows(_rows(findings, _never_a_formula))


def write_parquet(findings: Iterable[Finding], file: BinaryIO) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ProfilingError(
            "Parquet needs pyarrow: install the extra, `profiling-daemon[parquet]`"
        ) from None
    types = {str: pa.string(), int: pa.int64(), float: pa.float64()}
    schema = pa.schema([(column.name, types[column.type]) for column in COLUMNS])
    remaining = _rows(findings)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(itertools.islice(remaining, _ROW_GROUP)):
            columns = zip(*group, strict=True)
            arrays = list(map(pa.array, columns, schema.types))
            del group, columns  # or else two groups would be in memory while the next is read
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
