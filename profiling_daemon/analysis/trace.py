"""A capture in Perfetto's protobuf format."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from profiling_daemon.analysis.analyzer import Finding
from profiling_daemon.analysis.columns import NONE
from profiling_daemon.analysis.findings import Closing, Kind, Loss, Row, Spans
from profiling_daemon.analysis.lanes import Lane, Lanes, Step
from profiling_daemon.analysis.tabulate import UNKNOWN
from profiling_daemon.client.events import Sample
from protocol.extension import RuntimeInfo

_PACKETS_PER_WRITE = 8192
_MAX_ID = 2**31 - 1


def write_perfetto(findings: Iterable[Finding], file: BinaryIO) -> None:
    writer = _Writer(file)
    for finding in findings:
        match finding:
            case Spans(runtime):
                writer.draw(runtime, writer.lanes(runtime).add(finding))
            case Closing(runtime):
                writer.draw(runtime, writer.lanes(runtime).drain())
            case Sample():
                writer.sample(finding)
            case Loss():
                writer.loss(finding)
    writer.finish()


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._trace = Trace()
        self._tracks: dict[Hashable, int] = {}
        self._lanes: dict[int, Lanes] = {}
        self._busy: defaultdict[int, defaultdict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._stand_ins = itertools.count(_MAX_ID, -1)  # for thread ids that are really addresses
        self._earliest = NONE
        self._undated: list[Loss] = []

    def lanes(self, runtime: RuntimeInfo) -> Lanes:
        return self._lanes.get(runtime.id) or self._lanes.setdefault(runtime.id, Lanes(self._busy[runtime.pid]))

    def draw(self, runtime: RuntimeInfo, steps: Iterable[Step]) -> None:
        titles: dict[Row, tuple[str, str]] = {}
        for lane, item, begins in steps:
            track = self._tracks.get((runtime.pid, lane)) or self._lane_track(runtime, lane)
            if not begins:
                self._event(item.end, track, TrackEvent.TYPE_SLICE_END)
                continue
            row = item.row
            if row not in titles:
                name = row.network_title if row.kind is Kind.INFERENCE else row.name
                titles[row] = UNKNOWN if name is None else name, row.kind.value
            event = self._event(item.start, track, TrackEvent.TYPE_SLICE_BEGIN)
            event.name, category = titles[row]
            event.categories.append(category)
            if row.backend:
                event.debug_annotations.add(name="backend", string_value=row.backend)
            for name, nanoseconds in item.measurements or ():
                event.debug_annotations.add(name=f"{name} (ns)", int_value=nanoseconds)

    def sample(self, sample: Sample) -> None:
        """A rate is drawn over the interval in which it held. A first delta has none."""
        counter = sample.counter
        if (value := sample.value if counter.absolute else sample.rate) is None:
            return
        if counter not in self._tracks:
            parent = self._process(counter.runtime) if counter.runtime else self._group(counter.category)
            own = counter.category.removeprefix(f"{counter.runtime.name}_") if counter.runtime else ""
            units = (counter.units or "") + ("" if counter.absolute else "/s")
            name = f"{own}: " * bool(own) + counter.title + f" ({units})" * bool(units)
            self._describe(counter, name=name, parent_uuid=parent, counter={"unit_name": units})
        time = sample.timestamp_ns - (0 if counter.absolute else sample.interval_ns or 0)
        self._event(time, self._tracks[counter], TrackEvent.TYPE_COUNTER).double_counter_value = value

    def loss(self, loss: Loss) -> None:
        if not all(loss.times):
            self._undated.append(loss)
        for time in filter(None, loss.times):
            self._mark(loss, time)

    def finish(self) -> None:
        for loss in self._undated:
            self._mark(loss, 0 if self._earliest == NONE else self._earliest)
        self._flush()

    def _mark(self, loss: Loss, time: int) -> None:
        parent = self._process(loss.runtime) if loss.runtime else None
        track = self._tracks.get(("loss", parent)) or self._describe(
            ("loss", parent), name="Lost data", parent_uuid=parent
        )
        event = self._event(time, track, TrackEvent.TYPE_INSTANT)
        event.name = "gap"
        event.categories.append("gap")
        event.debug_annotations.add(name="cause", string_value=loss.cause)

    def _process(self, runtime: RuntimeInfo) -> int:
        key = "process", runtime.pid
        process = {"pid": runtime.pid & _MAX_ID, "process_name": runtime.process}
        return self._tracks.get(key) or self._describe(key, process=process)

    def _group(self, name: str) -> int:
        return self._tracks.get(("group", name)) or self._describe(("group", name), name=name)

    def _lane_track(self, runtime: RuntimeInfo, lane: Lane) -> int:
        (home, index), key, process = lane, (runtime.pid, lane), self._process(runtime)
        if isinstance(home, int) and not index:
            tid = home if 0 < home <= _MAX_ID else next(self._stand_ins)
            return self._describe(key, thread={"pid": runtime.pid & _MAX_ID, "tid": tid, "thread_name": "thread"})
        name = (home.name or UNKNOWN) if isinstance(home, Row) else f"thread {home}"
        return self._describe(key, name=name + f" (overlapping, {index})" * bool(index), parent_uuid=process)

    def _describe(self, key: Hashable, **fields: Any) -> int:
        self._tracks[key] = uuid = len(self._tracks) + 1
        self._trace.packet.add(track_descriptor={"uuid": uuid, **fields})
        return uuid

    def _event(self, time: int, track: int, kind: int) -> Any:
        if len(self._trace.packet) >= _PACKETS_PER_WRITE:
            self._flush()
        if not 0 <= time <= NONE:
            time = 0
        elif time < self._earliest:
            self._earliest = time
        packet = self._trace.packet.add()
        packet.timestamp, packet.trusted_packet_sequence_id = time, 1
        event = packet.track_event
        event.track_uuid, event.type = track, kind
        return event

    def _flush(self) -> None:
        self._file.write(self._trace.SerializeToString())
        self._trace = Trace()
