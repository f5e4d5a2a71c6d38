"""Writes a capture as one flat table: CSV, Parquet or arrays. `columns.py` defines the cells.

Which inferences are slow is known only at a capture's end, so `slow` comes from an earlier reading.
"""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from profiling_daemon.analysis.model import (
    Executions,
    Finding,
    Loss,
    Network,
)
from profiling_daemon.client.events import Sample
from profiling_daemon.errors import ProfilingError
from profiling_daemon.exports.columns import (
    COLUMNS,
    AttributeRows,
    CounterRow,
    ExecutionRows,
    ExportColumn,
    GapRow,
    RowSource,
    SlowById,
    TimeOfDay,
)
from protocol.extension import Clock

_ROW_GROUP = 32768  # how many rows of a Parquet file are in memory at once
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class _RowMaker:
    """Makes one sort of row. It passes each text through `protect`, if there is one."""

    def __init__(
        self,
        function_of: Callable[[ExportColumn], Callable[[Any], object] | None],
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

    def one(self, source: RowSource) -> list[Any]:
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

    def many(self, source: ExecutionRows) -> Iterator[Sequence[object]]:
        """The rows of executions or of attributes, which have a list in at least one column."""
        columns = [
            cells if isinstance(cells, list) else itertools.repeat(cells)
            for cells in self.one(source)
        ]
        return zip(*columns, strict=False)


def _rows(
    findings: Iterable[Finding], slow: SlowById | None, protect: Callable[[str], str] | None = None
) -> Iterator[Sequence[object]]:
    executions = _RowMaker(lambda column: column.execution, protect)
    attributes = _RowMaker(lambda column: column.attribute, protect)
    counters = _RowMaker(lambda column: column.counter, protect)
    gaps = _RowMaker(lambda column: column.gap, protect)
    day = TimeOfDay()
    for finding in findings:
        match finding:
            case Sample():
                yield counters.one(CounterRow(finding.counter.runtime, day, finding))
            case Clock():
                day.add(finding)
            case Executions(runtime=runtime):
                for subject, part in finding.groups():
                    rows = ExecutionRows(runtime, day, finding, subject, part)
                    if isinstance(subject, Network):
                        rows.evidence = finding.evidence_in(part) if finding.evidence else {}
                        if slow:
                            rows.slow = [slow.get((runtime.id, id)) for id in rows.take(finding.id)]
                    yield from executions.many(rows)
                for found in finding.attributes:
                    yield from attributes.many(
                        AttributeRows(runtime, day, finding, found.subject, found.index, found)
                    )
            case Loss():
                for time_ns in finding.times:
                    yield gaps.one(GapRow(finding.runtime, day, finding.cause, time_ns))


def _never_a_formula(text: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def write_csv(findings: Iterable[Finding], file: BinaryIO, slow: SlowById | None = None) -> None:
    with io.TextIOWrapper(file, encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(column.name for column in COLUMNS)
        writer.writerows(_rows(findings, slow, _never_a_formula))


def as_arrays(findings: Iterable[Finding], slow: SlowById | None = None) -> dict[str, NDArray[Any]]:
    """The table in memory. Whole numbers are masked arrays, since a float would lose digits."""
    parts = {column.name: [_array(column, ())] for column in COLUMNS}
    remaining = _rows(findings, slow)
    while True:
        group = list(itertools.islice(remaining, _ROW_GROUP))
        if not group:
            break
        for column, cells in zip(COLUMNS, zip(*group, strict=True), strict=True):
            parts[column.name].append(_array(column, cells))
    arrays = {}
    for column in COLUMNS:
        join = np.ma.concatenate if column.type is int else np.concatenate
        arrays[column.name] = join(parts.pop(column.name))
    return arrays


def _array(column: ExportColumn, cells: Sequence[object]) -> NDArray[Any]:
    if column.type is int:
        numbers = np.array([cell or 0 for cell in cells], np.int64)
        return np.ma.MaskedArray(numbers, np.array([cell is None for cell in cells], np.bool_))
    return np.array(cells, np.float64 if column.type is float else object)


def write_parquet(
    findings: Iterable[Finding], file: BinaryIO, slow: SlowById | None = None
) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ProfilingError(
            "Parquet needs pyarrow: install the extra, `profiling-daemon[parquet]`"
        ) from None
    types = {str: pa.string(), int: pa.int64(), float: pa.float64()}
    schema = pa.schema([(column.name, types[column.type]) for column in COLUMNS])
    remaining = _rows(findings, slow)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while True:
            group = list(itertools.islice(remaining, _ROW_GROUP))
            if not group:
                break
            columns = zip(*group, strict=True)
            arrays = list(map(pa.array, columns, schema.types))
            del group, columns  # or else two groups would be in memory while the next is read
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
