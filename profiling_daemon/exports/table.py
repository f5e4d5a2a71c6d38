"""A capture as one flat table, for CSV and Parquet. `docs/captures.md` describes the columns."""

import bisect
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from profiling_daemon.analysis.findings import Loss, Row, Spans
from profiling_daemon.analysis.pipe.analyzer import Finding
from profiling_daemon.analysis.pipe.columns import NONE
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
    **dict.fromkeys(
        ["id", "parent_id", "thread", "start_ns", "unix_ns", "duration_ns", "self_ns"], int
    ),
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


class _TimeOfDay:
    """Dates a moment by the daemon's last clock reading before it, whenever the moment itself is reported."""

    def __init__(self) -> None:
        self._since: list[int] = []
        self._offsets: list[int] = []

    def add(self, clock: Clock) -> None:
        kept = bisect.bisect_left(
            self._since, clock.monotonic_ns
        )  # after a reboot, the clock starts again
        self._since[kept:] = [clock.monotonic_ns]
        self._offsets[kept:] = [clock.unix_ns - clock.monotonic_ns]

    def unix_ns(self, time: int) -> int | None:
        if not self._since:
            return None
        unix = time + self._offsets[bisect.bisect_right(self._since, time, lo=1) - 1]
        return unix if abs(unix) <= NONE else None


def lines(findings: Iterable[Finding]) -> Iterator[Line]:
    day = _TimeOfDay()
    for finding in findings:
        match finding:
            case Clock():
                day.add(finding)
            case Spans():
                yield from _spans(finding, day)
            case Sample(counter, timestamp, value):
                head = (
                    "counter",
                    *_owner(counter.runtime),
                    None,
                    counter.name,
                    None,
                    None,
                    None,
                    None,
                )
                place = (counter.category, counter.device, counter.core)
                yield (
                    *head,
                    *_times(timestamp, day),
                    None,
                    None,
                    *place,
                    float(value),
                    finding.rate,
                    counter.units,
                )
            case Loss():
                head = (
                    "gap",
                    *_owner(finding.runtime),
                    None,
                    finding.cause,
                    None,
                    None,
                    None,
                    None,
                )
                yield from (
                    (*head, *_times(time, day), None, None, *_NO_COUNTER) for time in finding.times
                )


def _owner(runtime: RuntimeInfo | None) -> Line:
    return (runtime.name, runtime.pid, runtime.process) if runtime else (None, None, None)


def _times(time: int, day: _TimeOfDay) -> Line:
    """A time of 0 is not known."""
    return (time, day.unix_ns(time)) if 0 < abs(time) <= NONE else (None, None)


def _head(kind: str, spans: Spans, row: Row, name: str | None) -> Line:
    return kind, *_owner(spans.runtime), row.network_title, name, row.backend


def _spans(spans: Spans, day: _TimeOfDay) -> Iterator[Line]:
    for row, part in spans.groups():
        head = _head(row.kind.value, spans, row, row.name)
        columns = (spans.guid, spans.parent, spans.thread, spans.start, spans.duration, spans.own)
        for guid, parent, thread, start, duration, own in zip(
            *(c[part].tolist() for c in columns), strict=True
        ):
            unix = day.unix_ns(start)
            yield (
                *head,
                guid,
                None if parent == NONE else parent,
                thread,
                start,
                unix,
                duration,
                own,
                *_NO_COUNTER,
            )
    for measured in spans.measured:
        head = _head("measurement", spans, measured.row, measured.name)
        readings = (spans.guid[measured.span], spans.start[measured.span], measured.nanoseconds)
        for guid, start, value in zip(*(column.tolist() for column in readings), strict=True):
            yield *head, None, guid, None, *_times(start, day), value, None, *_NO_COUNTER


def write_csv(findings: Iterable[Finding], file: BinaryIO) -> None:
    """A text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = [index for index, kind in enumerate(COLUMNS.values()) if kind is str]
    with io.TextIOWrapper(file, encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(COLUMNS)
        for line in map(list, lines(findings)):
            for index in texts:
                if isinstance(text := line[index], str) and text.lstrip(" ").startswith(
                    _FORMULA_STARTS
                ):
                    line[index] = f"'{text}"
            writer.writerow(line)


def write_parquet(findings: Iterable[Finding], file: BinaryIO) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ProfilingError(
            "Parquet needs pyarrow: install the extra, `profiling-daemon[parquet]`"
        ) from None
    types = {str: pa.string(), int: pa.int64(), float: pa.float64()}
    schema = pa.schema([(name, types[kind]) for name, kind in COLUMNS.items()])
    remaining = lines(findings)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(itertools.islice(remaining, _ROW_GROUP)):
            writer.write_table(pa.Table.from_arrays(list(zip(*group, strict=True)), schema=schema))
