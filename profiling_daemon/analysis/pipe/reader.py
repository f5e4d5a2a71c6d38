"""Turns a stream's events into findings, in batches and in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from profiling_daemon.analysis.model import (
    Culprit,
    Finding,
    Loss,
    Note,
    Outage,
    RuntimeEnd,
    Stretch,
    Topic,
    process_of,
)
from profiling_daemon.analysis.pipe import asynchronous
from profiling_daemon.analysis.pipe.columns import Ints, Records
from profiling_daemon.analysis.pipe.holes import SINCE, SIZE, UNTIL, Holes, SharedHoles
from profiling_daemon.analysis.pipe.spans import SpanFinder
from profiling_daemon.client.events import Damage, Sample, StreamEvent, TimelineData
from protocol import extension as x
from protocol.codec import with_header
from protocol.framing import TimelineRun
from protocol.packets import HEADER_SIZE, ByteOrder, Header, TimelineDirectory
from protocol.timeline import Link, guess_thread_id_size

BATCH_SIZE = 2 << 20
_GUESSES = 64  # packets of a batch that are tried, when no directory gave the size of a thread id
_DROPPED = "dropped timeline packets, as it does when it is read too slowly"
_FAILED = ", or else threw BufferExhaustion, which skips one record each time"
_MALFORMED = "the runtime sent timeline packets that cannot be decoded"
_TOO_MANY = (
    "the application made spans faster than they could be sent, or while no daemon was reading"
)
_UNDECODABLE = with_header(Header.TIMELINE_MESSAGES, b"\xff" * 4)

_UNNAMED_LAYERS = Note(
    Topic.UNNAMED_LAYERS,
    "some layers have no name, because their declarations were lost, cut short or never sent. "
    "Arm NN sends them all only if the program sets m_TimelineEnabled and starts after the daemon.",
)
_LATE_START = Note(
    Topic.LATE_START,
    "its timeline was turned on after a network had loaded, so the first inferences may be "
    "missing. m_TimelineEnabled records them all.",
)
_HIDDEN_LOSSES = Note(
    Topic.HIDDEN_LOSSES,
    "it numbers its records along with another runtime, so its drops show only while both send a "
    "timeline.",
)


class _Timeline:
    def __init__(self, info: x.RuntimeInfo) -> None:
        self.info = info
        self.source = x.Source(info.id)
        self.runs: list[TimelineRun] = []
        self.thread_id_size: int | None = None
        self.is_armnn = info.software.startswith("Armnn")
        self.shared: SharedHoles | None = None
        self.latest_ns = 0
        self._order: ByteOrder = ">" if info.big_endian else "<"
        self._finder = SpanFinder()
        self._holes = Holes()
        self._asynchronous = asynchronous.AsynchronousInferences()
        self._records = 0
        self._joining = False
        self._interrupted = False  # the time from `latest_ns` to the next event went unseen

    def flush(self) -> Iterator[Finding]:
        if self.runs:
            yield from self._read()
            if spans := self._finder.take(self.info):
                yield spans

    def catch_up(self, now: float) -> Iterator[Finding]:
        yield from self.flush()
        if self.latest_ns:
            if spans := self._finder.take_live(self.info, now):
                yield spans
            yield from self._dropped(self._holes.settle(now))
            if not self.shared:
                yield self._outage(self._holes.suspected(), suspected=True)
        self._finder.forget_labels()

    def restart(self, cut: bool = True) -> Iterator[Finding]:
        """What follows does not continue what came before, so no hole between the two is the runtime's."""
        yield from self.flush()
        holes, self._holes = self._holes, Holes()
        self._records += holes.seen
        self._interrupted = True
        yield from self._dropped(holes.close(cut))

    def close(self, cut: bool) -> Iterator[Finding]:
        yield from self.restart(cut)
        finder = self._finder
        if spans := finder.take_all(self.info):
            yield spans
        if finder.lives.backwards:
            cause = "left out executions that end before they start"
            yield Loss(
                Culprit.RUNTIME, cause, self.info, [self.latest_ns], spans=finder.lives.backwards
            )
        notes = []
        if any(layer.name is None for layer in finder.layers_run):
            notes.append(_UNNAMED_LAYERS)
        elif finder.names.structure.last_late_link:
            notes.append(_LATE_START)
        if self.shared and self._records:
            notes.append(_HIDDEN_LOSSES)
        yield RuntimeEnd(
            self.info, *finder.unfinished, self._records, self.shared is not None, tuple(notes)
        )

    def _read(self) -> Iterator[Finding]:
        data, ends = _joined(self.runs)
        self.runs = []
        size = self.thread_id_size = self.thread_id_size or self._guess(data, ends)
        records = Records(data, ends, self._order, size or 8)
        self._finder.names.read(records, self._order, size or 8)
        self._finder.subjects.rename()
        if len(records.malformed):
            times = self._times_before(records, records.ends[records.malformed]).tolist()
            yield Loss(Culprit.RUNTIME, _MALFORMED, self.info, times, packets=len(times))
        if self.source.remembered:
            self._joining = True
        else:
            yield from self._executions(records)

    def _executions(self, records: Records) -> Iterator[Finding]:
        finder, offset, events = self._finder, self.source.clock_offset_ns, records.events
        if self._joining and len(events.at):
            first = records.packet_of(events.at) == records.packet_of(events.at[:1])
            finder.joined_at, self._joining = int(events.guid[first].max()), False
        untimed = np.empty(0, np.int64)
        if self.is_armnn:
            found = self._asynchronous.find(records, finder.names)
            untimed = found.guid
            if len(untimed):
                self._holes.explain(found.next_guid)
                times = self._times_before(records, found.end_at).tolist()
                yield Loss(
                    Culprit.RUNTIME,
                    asynchronous.CAUSE,
                    self.info,
                    times,
                    spans=len(times),
                    untimed=True,
                )
        finder.read(records, offset, untimed)
        yield from self._dropped(self._holes.read(records, finder.names, offset))
        data = records.links[Link.DATA]
        dropped = data.attribute == finder.names.word("dropped_spans")
        if dropped.any():
            times = self._times_before(records, data.at[dropped]).tolist()
            yield Loss(
                Culprit.RUNTIME, _TOO_MANY, self.info, times, spans=sum(data.tail[dropped].tolist())
            )
        yield from self._interruptions(records, data.at[dropped])
        if len(events.at):
            self.latest_ns = int(events.timestamp[-1] + offset)

    def _times_before(self, records: Records, places: Ints) -> Ints:
        """The time of the last event before each of these places in the batch."""
        times = np.append(self.latest_ns, records.events.timestamp + self.source.clock_offset_ns)
        return times[np.searchsorted(records.events.at, places)]

    def _interruptions(self, records: Records, places: Ints) -> Iterator[Outage]:
        """The time around places where data is missing. One that no event follows is left for a later batch."""
        events = records.events
        if self._interrupted:
            places = np.append(0, places)
        following = np.unique(np.searchsorted(events.at, places))
        self._interrupted = len(events.at) in following
        following = following[following < len(events.at)]
        if len(following):
            starts = self._times_before(records, events.at[following])
            ends = events.timestamp[following] + self.source.clock_offset_ns
            if stretches := _stretches(starts, ends):
                yield Outage(self.info, stretches)

    def _dropped(self, holes: Ints) -> Iterator[Loss | Outage]:
        if len(holes) and self.shared:
            holes = self.shared.common(self.info.id, holes)
        if len(holes):
            subject = "a runtime of this process" if self.shared else "the runtime"
            cause = f"{subject} {_DROPPED}" + _FAILED * self.is_armnn
            records = sum(holes[:, SIZE].tolist())
            yield Loss(Culprit.RUNTIME, cause, self.info, holes[:, UNTIL].tolist(), records=records)
            yield self._outage(holes)

    def _outage(self, holes: Ints, suspected: bool = False) -> Outage:
        return Outage(self.info, _stretches(holes[:, SINCE], holes[:, UNTIL]), suspected)

    def _guess(self, data: bytes, ends: Ints) -> int | None:
        bounds = [0, *ends.tolist()]
        packets = (
            np.argsort(-np.diff(bounds), kind="stable")[:_GUESSES].tolist()
            + list(range(len(ends)))[-_GUESSES:]
        )
        sizes = (
            guess_thread_id_size(data[bounds[k] + HEADER_SIZE : bounds[k + 1]], self._order)
            for k in packets
        )
        return next(filter(None, sizes), None)


def _stretches(starts: Ints, ends: Ints) -> list[Stretch]:
    """A start of 0 comes before the first event, and so before anything that is counted."""
    return [
        (start, end)
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        if 0 < start < end
    ]


def _joined(runs: list[TimelineRun]) -> tuple[bytes, Ints]:
    """One buffer, and its packets' ends. A packet that no records could fill gives way to one of whole words."""
    bases = np.cumsum([0] + [len(run.data) for run in runs[:-1]])
    ends = np.array([end for run in runs for end in run.ends]) + np.repeat(
        bases, [len(run.ends) for run in runs]
    )
    if not (ends % 4).any():
        return b"".join([run.data for run in runs]), ends
    packets = [
        _UNDECODABLE if len(packet) % 4 else packet for run in runs for packet in run.packets()
    ]
    return b"".join(packets), np.cumsum([len(packet) for packet in packets])


class PipeReader:
    """For live use, call `catch_up` whenever results are wanted. It also forgets labels that have had their day."""

    def __init__(self, batch_size: int = BATCH_SIZE) -> None:
        self._batch_size = batch_size
        self._timelines: dict[int, _Timeline] = {}
        self._pending = 0
        self._latest_ns = 0

    def read(self, events: Iterable[StreamEvent]) -> Iterator[Finding]:
        """All of a capture."""
        for event in events:
            yield from self.feed(event)
        for timeline in self._timelines.values():
            yield from timeline.close(cut=True)

    def feed(self, event: StreamEvent) -> Iterator[Finding]:
        match event:
            case TimelineData(source, packets):
                if timeline := self._timelines.get(source.runtime):
                    yield from self._take(timeline, source, packets)
            case Sample():
                self._latest_ns = event.timestamp_ns
                yield event
            case x.RuntimeInfo():
                yield from self._meet(event)
                yield event
            case x.RuntimeLeft():
                if timeline := self._timelines.pop(event.id, None):
                    yield from timeline.close(cut=False)
                    self._latest_ns = max(self._latest_ns, timeline.latest_ns)
                yield event
            case x.Gap(runtime, cause, size, packets):
                timeline = self._timelines.get(runtime)
                for broken in (
                    [timeline] if timeline else [] if runtime else self._timelines.values()
                ):
                    yield from broken.restart()
                if timeline and timeline.latest_ns:
                    when = timeline.latest_ns
                else:
                    yield from self._flush()
                    when = self._now()
                yield Loss(
                    Culprit.DAEMON,
                    cause,
                    timeline.info if timeline else None,
                    [when],
                    size,
                    packets,
                )
            case Damage(cause):
                yield from self._flush()
                yield Loss(Culprit.FILE, cause, None, [self._now()])
            case x.Clock():
                self._latest_ns = event.monotonic_ns
                yield event
            case x.Refusal() | x.ReplayEnd():
                yield event

    def catch_up(self, now: float) -> Iterator[Finding]:
        """`now` is in seconds, on any steady clock."""
        self._pending = 0
        for timeline in self._timelines.values():
            yield from timeline.catch_up(now)

    def _flush(self) -> Iterator[Finding]:
        self._pending = 0
        for timeline in self._timelines.values():
            yield from timeline.flush()

    def _take(
        self, timeline: _Timeline, source: x.Source, packets: TimelineRun | TimelineDirectory
    ) -> Iterator[Finding]:
        if source is not timeline.source and source != timeline.source:
            yield from timeline.flush()
            timeline.source = source
        if isinstance(packets, TimelineDirectory):
            yield from timeline.restart()
            timeline.thread_id_size = packets.thread_id_size
            return
        timeline.runs.append(packets)
        self._pending += len(packets.data) + 256
        if self._pending >= self._batch_size:
            yield from self._flush_largest()

    def _flush_largest(self) -> Iterator[Finding]:
        """A batch has a fixed cost, so quiet runtimes wait until theirs is worth it."""
        sizes = Counter(
            {
                t: sum(len(run.data) + 256 for run in t.runs)
                for t in self._timelines.values()
                if t.runs
            }
        )
        for timeline, size in sizes.most_common():
            yield from timeline.flush()
            self._pending -= size
            sizes[timeline] = 0
            if sizes.total() <= self._batch_size // 2:
                break
        self._pending = sizes.total()

    def _meet(self, info: x.RuntimeInfo) -> Iterator[Finding]:
        if info.id not in self._timelines:
            self._timelines[info.id] = new = _Timeline(info)
            in_process = [
                t for t in self._timelines.values() if process_of(t.info) == process_of(info)
            ]
            same = [timeline for timeline in in_process if timeline.info.software == info.software]
            if len(same) > 1 and new.is_armnn:
                shared = SharedHoles()
                for timeline in same:
                    yield from timeline.flush()
                    timeline.shared = shared
                    shared.join(timeline.info.id)
        self._timelines[info.id].info = info

    def _now(self) -> int:
        return max(
            [self._latest_ns, *(timeline.latest_ns for timeline in self._timelines.values())]
        )
