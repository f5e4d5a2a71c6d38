"""A capture in Perfetto's protobuf format."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from profiling_daemon.analysis.findings import Closing, Kind, Loss, Row, Spans, process_of
from profiling_daemon.analysis.pipe.analyzer import Finding
from profiling_daemon.analysis.pipe.columns import NONE
from profiling_daemon.client.events import Sample
from profiling_daemon.exports.lanes import Lane, Lanes, Step
from profiling_daemon.exports.tabulate import UNKNOWN
from protocol.extension import RuntimeInfo

_PACKETS_PER_WRITE = 8192
_MAX_ID = 2**31 - 1


def write_perfetto(findings: Iterable[Finding], file: BinaryIO) -> None:
    writer = _Writer(file)
    for finding in findings:
        match finding:
            case RuntimeInfo():
                writer.meet(finding)
            case Spans():
                writer.spans(finding)
            case Closing(runtime):
                writer.close(runtime)
            case Sample():
                writer.sample(finding)
            case Loss():
                writer.loss(finding)
    writer.finish()


@dataclass(eq=False, slots=True)
class _Process:
    name: str
    pid: int  # Perfetto knows a process by this alone, so the second process with one pid gets a stand-in
    seats: list["_Seat"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Seat:
    """A set of lanes. Runtimes that are in one process at once have one each, since their batches interleave."""

    process: _Process
    number: int
    busy_until: defaultdict[Hashable, list[int]] = field(default_factory=lambda: defaultdict(list))
    taken: bool = False


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._trace = Trace()
        self._tracks: dict[Hashable, int] = {}
        self._processes: dict[tuple[int, int], _Process] = {}
        self._pids: set[int] = set()
        self._thread_owners: dict[int, _Process] = {}
        self._runtimes: dict[int, tuple[_Seat, Lanes]] = {}
        self._stand_ins = itertools.count(
            _MAX_ID, -1
        )  # for ids that are taken, or are really addresses
        self._earliest = NONE
        self._undated: list[Loss] = []

    def meet(self, runtime: RuntimeInfo) -> None:
        if runtime.id in self._runtimes:
            return
        process = self._process(runtime)
        if all(seat.taken for seat in process.seats):
            process.seats.append(_Seat(process, len(process.seats)))
        seat = next(seat for seat in process.seats if not seat.taken)
        seat.taken = True
        self._runtimes[runtime.id] = seat, Lanes(seat.busy_until)

    def spans(self, spans: Spans) -> None:
        seat, lanes = self._runtimes[spans.runtime.id]
        self._draw(seat, lanes.add(spans))

    def close(self, runtime: RuntimeInfo) -> None:
        seat, lanes = self._runtimes.pop(runtime.id)
        self._draw(seat, lanes.drain())
        seat.taken = False

    def _draw(self, seat: _Seat, steps: Iterable[Step]) -> None:
        titles: dict[Row, tuple[str, str]] = {}
        for lane, item, begins in steps:
            track = self._tracks.get((seat, lane)) or self._lane_track(seat, lane)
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
            parent = (
                self._track_of(counter.runtime)
                if counter.runtime
                else self._group(counter.category)
            )
            own = (
                counter.category.removeprefix(f"{counter.runtime.name}_") if counter.runtime else ""
            )
            units = (counter.units or "") + ("" if counter.absolute else "/s")
            name = f"{own}: " * bool(own) + counter.title + f" ({units})" * bool(units)
            self._describe(counter, name=name, parent_uuid=parent, counter={"unit_name": units})
        time = sample.timestamp_ns - (0 if counter.absolute else sample.interval_ns or 0)
        self._event(
            time, self._tracks[counter], TrackEvent.TYPE_COUNTER
        ).double_counter_value = value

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
        parent = self._track_of(loss.runtime) if loss.runtime else None
        track = self._tracks.get(("loss", parent)) or self._describe(
            ("loss", parent), name="Lost data", parent_uuid=parent
        )
        event = self._event(time, track, TrackEvent.TYPE_INSTANT)
        event.name = "gap"
        event.categories.append("gap")
        event.debug_annotations.add(name="cause", string_value=loss.cause)

    def _process(self, runtime: RuntimeInfo) -> _Process:
        key = process_of(runtime)
        if key not in self._processes:
            pid = runtime.pid & _MAX_ID
            if pid in self._pids:
                self._processes[key] = _Process(
                    f"{runtime.process} (pid {runtime.pid})", next(self._stand_ins)
                )
            else:
                self._processes[key] = _Process(runtime.process, pid)
                self._pids.add(pid)
        return self._processes[key]

    def _track_of(self, runtime: RuntimeInfo) -> int:
        return self._process_track(self._process(runtime))

    def _process_track(self, process: _Process) -> int:
        description = {"pid": process.pid, "process_name": process.name}
        return self._tracks.get(process) or self._describe(process, process=description)

    def _thread_track(self, process: _Process, thread: int) -> int:
        """Perfetto knows a thread by its id alone, too. A main thread has the id of its process."""
        key = process, thread
        if key not in self._tracks:
            self._process_track(process)
            usable = 0 < thread <= _MAX_ID and (thread == process.pid or thread not in self._pids)
            if usable and self._thread_owners.setdefault(thread, process) is process:
                description = {"tid": thread, "thread_name": "thread"}
            else:
                description = {"tid": next(self._stand_ins), "thread_name": f"thread {thread}"}
            self._describe(key, thread={"pid": process.pid, **description})
        return self._tracks[key]

    def _group(self, name: str) -> int:
        return self._tracks.get(("group", name)) or self._describe(("group", name), name=name)

    def _lane_track(self, seat: _Seat, lane: Lane) -> int:
        home, index = lane
        name = (home.name or UNKNOWN) if isinstance(home, Row) else f"thread {home}"
        if isinstance(home, int) and seat.number:
            name += f", runtime {seat.number + 1}"
        if index:
            name += f" (overlapping, {index})"
        if index or not isinstance(home, int):
            return self._describe(
                (seat, lane), name=name, parent_uuid=self._process_track(seat.process)
            )
        thread = self._thread_track(seat.process, home)
        if seat.number:
            return self._describe((seat, lane), name=name, parent_uuid=thread)
        self._tracks[seat, lane] = thread
        return thread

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
