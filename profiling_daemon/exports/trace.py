"""Writes a capture in Perfetto's protobuf format.

A trace is a stream of packets. Some describe a track (`tracks.py`), and the others put an event on
one. An execution becomes a slice's beginning and end, a sample a counter's value, and a loss an
instant. Packets are written as they are made, so the trace is never in memory as a whole.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from profiling_daemon.analysis.causes.explanation import SlowInference
from profiling_daemon.analysis.model import (
    NONE,
    Attribute,
    Executions,
    Finding,
    Layer,
    Loss,
    Network,
    RuntimeEnd,
    Subject,
    ValueType,
    is_collection,
    is_launch_time,
)
from profiling_daemon.client.events import Sample
from profiling_daemon.exports import cause_text
from profiling_daemon.exports.columns import SlowById
from profiling_daemon.exports.lanes import Placed, Shared, Slice, Stacker
from profiling_daemon.exports.report_text import UNKNOWN
from profiling_daemon.exports.threads import MAX_HELD_SLICES
from profiling_daemon.exports.tracks import LaneSet, Tracks
from protocol.extension import RuntimeInfo

_PACKETS_PER_WRITE = 8192
_THREAD_ARGUMENT = "thread id"  # of a slice whose track does not tell it
_OWN_ARGUMENTS = ("backend", "type", _THREAD_ARGUMENT)
_AS_PERFETTO_READS_IT = str.maketrans(".[]", "___")  # it does this to an argument's name


def write_perfetto(
    findings: Iterable[Finding], file: BinaryIO, slow: SlowById | None = None
) -> None:
    """`slow` comes from an earlier reading of the same capture."""
    writer = _Writer(file, slow or {})
    for finding in findings:
        match finding:
            case RuntimeInfo():
                writer.add_runtime(finding)
            case Executions():
                writer.add_executions(finding)
            case RuntimeEnd():
                writer.end_runtime(finding.runtime)
            case Sample():
                writer.add_sample(finding)
            case Loss():
                writer.add_loss(finding)
    writer.finish()


@dataclass(frozen=True, slots=True)
class _Caption:
    """What all the slices of one subject have in common."""

    name: str
    category: str
    arguments: list[tuple[str, str]]


def _caption(subject: Subject) -> _Caption:
    name = subject.title if isinstance(subject, Network) else subject.name
    if name is None:
        name = UNKNOWN
    arguments = []
    if isinstance(subject, Layer):
        if is_launch_time(subject.backend):  # arguments show only once a slice is selected
            name = f"{name} ({subject.backend})"
        if subject.backend:
            arguments.append(("backend", subject.backend))
        if subject.type:
            arguments.append(("type", subject.type))
    return _Caption(name, subject.kind.value, arguments)


def _arguments(attributes: Iterable[tuple[Attribute, int | str]]) -> dict[str, int | str]:
    """Gives each of a slice's attributes a name of its own. Of two alike, Perfetto keeps one."""
    arguments: dict[str, int | str] = {}
    for attribute, value in attributes:
        name = attribute.name.translate(_AS_PERFETTO_READS_IT)
        if attribute.type in (ValueType.TIME, ValueType.MOMENT):
            name += " (ns)"
        if name in _OWN_ARGUMENTS:
            name += " (attribute)"
        if name in arguments:
            name = _numbered(name, arguments)
        arguments[name] = value
    return arguments


def _numbered(name: str, taken: dict[str, int | str]) -> str:
    """A free name, numbered by the argument's place among the slice's attributes."""
    candidates = (f"{name} ({number})" for number in itertools.count(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _explanation(slow: SlowInference) -> dict[str, int | str]:
    """The arguments of a slow inference."""
    item = slow.document()
    arguments: dict[str, int | str] = {
        "cause": slow.cause.value,
        "why": cause_text.why(item),
        "excess_ns": slow.excess_ns,
        "estimated": int(slow.estimated),
    }
    for cause, part_ns in slow.causes.items():
        arguments[f"{cause}_ns"] = part_ns
    if slow.notes:
        arguments["notes"] = "; ".join(map(cause_text.note_text, slow.notes))
    return arguments


def _annotate(annotations: Any, arguments: Mapping[str, int | str]) -> None:
    for name, value in arguments.items():
        if isinstance(value, str):
            annotations.add(name=name, string_value=value)
        else:
            annotations.add(name=name, int_value=value)


def _annotate_group(event: Any, name: str, arguments: Mapping[str, int | str]) -> None:
    """Perfetto calls these `NAME.argument`, which no attribute's name can become."""
    if arguments:
        _annotate(event.debug_annotations.add(name=name).dict_entries, arguments)


class _Writer:
    def __init__(self, file: BinaryIO, slow: SlowById) -> None:
        self._file = file
        self._slow = slow
        self._trace = Trace()
        self._tracks = Tracks(self._describe_track)
        self._runtimes: dict[int, tuple[LaneSet, Stacker]] = {}  # by id
        self._earliest = NONE
        self._undated: list[Loss] = []  # these are marked at the trace's start

    def add_runtime(self, runtime: RuntimeInfo) -> None:
        if runtime.id not in self._runtimes:
            lane_set = self._tracks.take_lane_set(runtime)
            self._runtimes[runtime.id] = (lane_set, Stacker())

    def add_executions(self, batch: Executions) -> None:
        lane_set, stacker = self._runtimes[batch.runtime.id]
        self._draw(lane_set, lane_set.lanes.place(stacker.add(batch)))
        if lane_set.lanes.held_slices:
            self._limit_held_slices()

    def end_runtime(self, runtime: RuntimeInfo) -> None:
        lane_set, stacker = self._runtimes.pop(runtime.id)
        self._draw(lane_set, lane_set.lanes.place(stacker.drain()))
        self._draw(lane_set, lane_set.lanes.release())
        lane_set.runtime_id = None

    def _limit_held_slices(self) -> None:
        """Each runtime limits what it holds back, but there may be hundreds of runtimes."""
        lane_sets = [lane_set for lane_set, _ in self._runtimes.values()]
        while sum(each.lanes.held_slices for each in lane_sets) > 2 * MAX_HELD_SLICES:
            fullest = max(lane_sets, key=lambda each: each.lanes.held_slices)
            self._draw(fullest, fullest.lanes.release())

    def _draw(self, lane_set: LaneSet, placed: Iterable[Placed]) -> None:
        captions: dict[Subject, _Caption] = {}
        for lane, stack in placed:
            track = self._tracks.of_lane(lane_set, lane)
            hides_thread = isinstance(lane.home, Shared) or is_collection(stack.root.subject)
            for item, begins in stack.steps:
                if not begins:
                    self._event(item.end, track, TrackEvent.TYPE_SLICE_END)
                    continue
                if item.subject not in captions:
                    captions[item.subject] = _caption(item.subject)
                event = self._begin(item, captions[item.subject], track)
                if hides_thread:
                    event.debug_annotations.add(name=_THREAD_ARGUMENT, int_value=item.thread)
                if isinstance(item.subject, Network):
                    self._explain(event, lane_set, item)

    def _explain(self, event: Any, lane_set: LaneSet, inference: Slice) -> None:
        assert lane_set.runtime_id is not None
        slow = self._slow.get((lane_set.runtime_id, inference.id))
        if slow:
            _annotate_group(event, "slow", _explanation(slow))

    def _begin(self, item: Slice, caption: _Caption, track: int) -> Any:
        event = self._event(item.start, track, TrackEvent.TYPE_SLICE_BEGIN)
        event.name = caption.name
        event.categories.append(caption.category)
        for name, text in caption.arguments:
            event.debug_annotations.add(name=name, string_value=text)
        if item.attributes:
            given = [(key, value) for key, value in item.attributes if not key.evidence]
            _annotate(event.debug_annotations, _arguments(given))
            evidence = {key.name: value for key, value in item.attributes if key.evidence}
            _annotate_group(event, "evidence", evidence)
        return event

    def add_sample(self, sample: Sample) -> None:
        """Draws a level, or a rate from the start of its interval. A first delta has no rate."""
        counter = sample.counter
        value = sample.value if counter.absolute else sample.rate
        if value is None:
            return
        time = sample.timestamp_ns
        if not counter.absolute:
            time -= sample.interval_ns or 0
        track = self._tracks.of_counter(counter)
        self._event(time, track, TrackEvent.TYPE_COUNTER).double_counter_value = value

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
        track = self._tracks.of_losses(loss.runtime)
        event = self._event(time, track, TrackEvent.TYPE_INSTANT)
        event.name = "gap"
        event.categories.append("gap")
        event.debug_annotations.add(name="cause", string_value=loss.cause)

    def _describe_track(self, descriptor: dict[str, Any]) -> None:
        self._trace.packet.add(track_descriptor=descriptor)

    def _event(self, time: int, track: int, kind: int) -> Any:
        """Adds an event, and returns it for the caller to fill in."""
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
