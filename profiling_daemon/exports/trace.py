"""A capture in Perfetto's protobuf format.

A trace is a stream of packets. Some describe a track, and the others put an event on one: a slice's
beginning or end, a counter's value, or an instant. Each track is described when it is first needed:

    process "radar"
      thread 7                      its first lane; `lanes.py` decides what goes on which
      thread 7 (overlapping, 1)
      process: CPU time             a counter of its runtime
      Lost data
    host                            a category of the machine's counters

Perfetto knows processes and threads by their ids alone, and those of two containers may collide.
The later one then gets a stand-in id, and has the real one in its name.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    Entity,
    Executions,
    Finding,
    Layer,
    Loss,
    Network,
    RuntimeEnd,
    Subject,
    ValueType,
    process_of,
)
from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.exports.lanes import Home, Lane, Lanes, Step
from profiling_daemon.exports.tabulate import UNKNOWN
from protocol.extension import RuntimeInfo

_PACKETS_PER_WRITE = 8192
_MAX_ID = 2**31 - 1
_LAYER_ARGUMENTS = ("backend", "type")


def write_perfetto(findings: Iterable[Finding], file: BinaryIO) -> None:
    writer = _Writer(file)
    for finding in findings:
        match finding:
            case RuntimeInfo():
                writer.meet(finding)
            case Executions():
                writer.add_executions(finding)
            case RuntimeEnd():
                writer.close(finding.runtime)
            case Sample():
                writer.add_sample(finding)
            case Loss():
                writer.add_loss(finding)
    writer.finish()


@dataclass(eq=False, slots=True)
class _Process:
    name: str
    pid: int  # in the trace, so perhaps a stand-in
    seats: list["_Seat"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Seat:
    """A set of lanes. Runtimes in one process at once have one each, as their batches mingle."""

    process: _Process
    number: int
    busy_until: defaultdict[Home, list[int]] = field(default_factory=lambda: defaultdict(list))
    taken: bool = False


@dataclass(frozen=True, slots=True)
class _Caption:
    """What all the slices of one subject have in common."""

    name: str
    category: str
    arguments: list[tuple[str, str]]


def _caption(subject: Subject) -> _Caption:
    name = subject.title if isinstance(subject, Network) else subject.name
    arguments = []
    if isinstance(subject, Layer):
        if subject.backend:
            arguments.append(("backend", subject.backend))
        if subject.type:
            arguments.append(("type", subject.type))
    return _Caption(UNKNOWN if name is None else name, subject.kind.value, arguments)


def _argument_name(attribute: Attribute) -> str:
    if attribute.type in (ValueType.TIME, ValueType.MOMENT):
        return f"{attribute.name} (ns)"
    if attribute.name in _LAYER_ARGUMENTS:  # Perfetto keeps only one argument of a name
        return f"{attribute.name} (attribute)"
    return attribute.name


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._trace = Trace()
        self._tracks: dict[Hashable, int] = {}
        self._processes: dict[tuple[int, int], _Process] = {}
        self._pids: set[int] = set()
        self._thread_owners: dict[int, _Process] = {}
        self._runtimes: dict[int, tuple[_Seat, Lanes]] = {}
        self._stand_ins = itertools.count(_MAX_ID, -1)  # for ids that are taken, or too large
        self._earliest = NONE
        self._undated: list[Loss] = []  # these are marked at the trace's start

    def meet(self, runtime: RuntimeInfo) -> None:
        """Gives a new runtime the first free seat of its process."""
        if runtime.id in self._runtimes:
            return
        process = self._process(runtime)
        if all(seat.taken for seat in process.seats):
            process.seats.append(_Seat(process, len(process.seats)))
        seat = next(seat for seat in process.seats if not seat.taken)
        seat.taken = True
        self._runtimes[runtime.id] = seat, Lanes(seat.busy_until)

    def add_executions(self, batch: Executions) -> None:
        seat, lanes = self._runtimes[batch.runtime.id]
        self._draw(seat, lanes.add(batch))

    def close(self, runtime: RuntimeInfo) -> None:
        seat, lanes = self._runtimes.pop(runtime.id)
        self._draw(seat, lanes.drain())
        seat.taken = False

    def _draw(self, seat: _Seat, steps: Iterable[Step]) -> None:
        captions: dict[Subject, _Caption] = {}
        for lane, item, begins in steps:
            track = self._tracks.get((seat, lane)) or self._lane_track(seat, lane)
            if not begins:
                self._event(item.end, track, TrackEvent.TYPE_SLICE_END)
                continue
            if item.subject not in captions:
                captions[item.subject] = _caption(item.subject)
            caption = captions[item.subject]
            event = self._event(item.start, track, TrackEvent.TYPE_SLICE_BEGIN)
            event.name = caption.name
            event.categories.append(caption.category)
            for name, text in caption.arguments:
                event.debug_annotations.add(name=name, string_value=text)
            for attribute, value in item.attributes or ():
                if isinstance(value, str):
                    event.debug_annotations.add(name=_argument_name(attribute), string_value=value)
                else:
                    event.debug_annotations.add(name=_argument_name(attribute), int_value=value)

    def add_sample(self, sample: Sample) -> None:
        """Draws a level, or a rate from the start of its interval. A first delta has no rate."""
        counter = sample.counter
        value = sample.value if counter.absolute else sample.rate
        if value is None:
            return
        time = sample.timestamp_ns
        if not counter.absolute:
            time -= sample.interval_ns or 0
        track = self._tracks.get(counter) or self._counter_track(counter)
        self._event(time, track, TrackEvent.TYPE_COUNTER).double_counter_value = value

    def _counter_track(self, counter: Counter) -> int:
        name = counter.title
        if counter.runtime:
            parent = self._track_of(counter.runtime)
            category = counter.category.removeprefix(f"{counter.runtime.name}_")
            if category:
                name = f"{category}: {name}"
        else:
            parent = self._group(counter.category)
        units = counter.units or ""
        if not counter.absolute:
            units += "/s"
        if units:
            name += f" ({units})"
        return self._describe(counter, name=name, parent_uuid=parent, counter={"unit_name": units})

    def add_loss(self, loss: Loss) -> None:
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
        key = ("loss", parent)
        track = self._tracks.get(key) or self._describe(key, name="Lost data", parent_uuid=parent)
        event = self._event(time, track, TrackEvent.TYPE_INSTANT)
        event.name = "gap"
        event.categories.append("gap")
        event.debug_annotations.add(name="cause", string_value=loss.cause)

    def _process(self, runtime: RuntimeInfo) -> _Process:
        key = process_of(runtime)
        if key not in self._processes:
            pid = runtime.pid & _MAX_ID
            if pid in self._pids:
                name = f"{runtime.process} (pid {runtime.pid})"
                self._processes[key] = _Process(name, next(self._stand_ins))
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
        """A thread's track. Only a main thread may have the id of a process, and only its own."""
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
        home = lane.home
        if isinstance(home, Entity):
            name = home.name or UNKNOWN
        elif seat.number:
            name = f"thread {home}, runtime {seat.number + 1}"
        else:
            name = f"thread {home}"
        if lane.number:
            name += f" (overlapping, {lane.number})"
        if lane.number or isinstance(home, Entity):
            process = self._process_track(seat.process)
            return self._describe((seat, lane), name=name, parent_uuid=process)
        thread = self._thread_track(seat.process, home)
        if seat.number:
            return self._describe((seat, lane), name=name, parent_uuid=thread)
        self._tracks[seat, lane] = thread
        return thread

    def _describe(self, key: Hashable, **fields: Any) -> int:
        """Adds a track, and returns its id."""
        uuid = len(self._tracks) + 1
        self._tracks[key] = uuid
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
        packet.timestamp = time
        packet.trusted_packet_sequence_id = 1
        event = packet.track_event
        event.track_uuid = track
        event.type = kind
        return event

    def _flush(self) -> None:
        self._file.write(self._trace.SerializeToString())
        self._trace = Trace()
