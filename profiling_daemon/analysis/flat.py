"""A capture as one flat table, for CSV and Parquet. `docs/captures.md` describes the columns."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from profiling_daemon.analysis.analyzer import Finding
from profiling_daemon.analysis.columns import NONE
from profiling_daemon.analysis.findings import Loss, Row, Spans
from profiling_daemon.client.events import Sample
from profiling_daemon.errors import ProfilingError
from protocol.extension import Clock, RuntimeInfo

COLUMNS: dict[str, type] = {
    "kind": str,
    "runtime": str,
    "pid": int,
    "process": str,
    "network": str,
    "name": str,
    "backend": str,
    **dict.fromkeys(["id", "parent_id", "thread", "start_ns", "unix_ns", "duration_ns", "self_ns"], int),
    "category": str,
    "device": str,
    "core": int,
    "value": float,
    "rate": float,
    "units": str,
}
_ROW_GROUP = 32768
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_NO_COUNTER = (None,) * 6

Line = tuple[object, ...]


def lines(findings: Iterable[Finding]) -> Iterator[Line]:
    to_unix: int | None = None
    for finding in findings:
        match finding:
            case Clock():
                to_unix = finding.unix_ns - finding.monotonic_ns
            case Spans():
                yield from _spans(finding, to_unix)
            case Sample(counter, timestamp, value):
                head = ("counter", *_owner(counter.runtime), None, counter.name, None, None, None, None)
                place = (counter.category, counter.device, counter.core)
                yield *head, *_times(timestamp, to_unix), None, None, *place, float(value), finding.rate, counter.units
            case Loss():
                head = ("gap", *_owner(finding.runtime), None, finding.cause, None, None, None, None)
                yield from ((*head, *_times(time, to_unix), None, None, *_NO_COUNTER) for time in finding.times)


def _owner(runtime: RuntimeInfo | None) -> Line:
    return (runtime.name, runtime.pid, runtime.process) if runtime else (None, None, None)


def _times(time: int, to_unix: int | None) -> Line:
    fitting = [time, None if to_unix is None else time + to_unix]
    return tuple(value if value and abs(value) <= NONE else None for value in fitting)


def _head(kind: str, spans: Spans, row: Row, name: str | None) -> Line:
    return kind, *_owner(spans.runtime), row.network_title, name, row.backend


def _spans(spans: Spans, to_unix: int | None) -> Iterator[Line]:
    for row, part in spans.groups():
        head = _head(row.kind.value, spans, row, row.name)
        columns = (spans.guid, spans.parent, spans.thread, spans.start, spans.duration, spans.own)
        for guid, parent, thread, start, duration, own in zip(*(c[part].tolist() for c in columns), strict=True):
            unix = None if to_unix is None or abs(start + to_unix) > NONE else start + to_unix
            yield *head, guid, None if parent == NONE else parent, thread, start, unix, duration, own, *_NO_COUNTER
    for measured in spans.measured:
        head = _head("measurement", spans, measured.row, measured.name)
        readings = (spans.guid[measured.span], spans.start[measured.span], measured.nanoseconds)
        for guid, start, value in zip(*(column.tolist() for column in readings), strict=True):
            yield *head, None, guid, None, *_times(start, to_unix), value, None, *_NO_COUNTER


def write_csv(findings: Iterable[Finding], file: BinaryIO) -> None:
    """A text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = [index for index, kind in enumerate(COLUMNS.values()) if kind is str]
    with io.TextIOWrapper(file, encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(COLUMNS)
        for line in map(list, lines(findings)):
            for index in texts:
                if isinstance(text := line[index], str) and text.lstrip(" ").startswith(_FORMULA_STARTS):
                    line[index] = f"'{text}"
            writer.writerow(line)


def write_parquet(findings: Iterable[Finding], file: BinaryIO) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ProfilingError("Parquet needs pyarrow: install the extra, `profiling-daemon[parquet]`") from None
    types = {str: pa.string(), int: pa.int64(), float: pa.float64()}
    schema = pa.schema([(name, types[kind]) for name, kind in COLUMNS.items()])
    remaining = lines(findings)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(itertools.islice(remaining, _ROW_GROUP)):
            writer.write_table(pa.Table.from_arrays(list(zip(*group, strict=True)), schema=schema))
