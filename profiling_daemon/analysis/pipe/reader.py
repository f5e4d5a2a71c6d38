"""Turns a stream's events into the model's findings, in batches and in bounded memory.

A stream interleaves the timelines of several runtimes. Each `RuntimeTimeline` collects its own
packets, and when all together hold a batch's worth, the fullest are read. Counters' samples, clocks
and news of runtimes pass straight through.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from profiling_daemon.analysis.model import Culprit, Finding, Loss, Origin, process_of
from profiling_daemon.analysis.pipe.missing_guids import SharedNumbering
from profiling_daemon.analysis.pipe.timeline import RuntimeTimeline
from profiling_daemon.client.events import Damage, Sample, StreamEvent, TimelineData
from protocol.extension import (
    Clock,
    CommandLine,
    Gap,
    Machine,
    Refusal,
    ReplayEnd,
    RuntimeInfo,
    RuntimeLeft,
    Shortage,
)
from protocol.packets import TimelineDirectory

BATCH_SIZE = 4 << 20  # a batch's executions must fit in half of a `GuidTable`


class PipeReader:
    """Call `read` for a whole capture. For live use, call `feed`, and `catch_up` for results."""

    def __init__(self, batch_size: int = BATCH_SIZE) -> None:
        self._batch_size = batch_size
        self._timelines: dict[int, RuntimeTimeline] = {}  # by runtime
        self._collected_bytes = 0  # no less than the timelines hold together
        self._latest_ns = 0
        self._origin = Origin()

    def read(self, events: Iterable[StreamEvent]) -> Iterator[Finding]:
        """Reads events up to the end of their stream."""
        for event in events:
            yield from self.feed(event)
        for timeline in self._timelines.values():
            yield from timeline.close(cut=True)

    def feed(self, event: StreamEvent) -> Iterator[Finding]:
        match event:
            case TimelineData():
                yield from self._collect(event)
            case Sample():
                self._latest_ns = event.timestamp_ns
                yield event
            case RuntimeInfo():
                yield from self._add_runtime(event)
                yield event
            case RuntimeLeft():
                yield from self._remove_runtime(event.id)
                yield event
            case Gap():
                yield from self._gap(event)
            case Damage():
                yield from self._flush_all()
                yield Loss(Culprit.FILE, event.cause, None, [self._now_ns()])
            case Clock():
                self._latest_ns = event.monotonic_ns
                yield event
            case Machine(host, cpu, cores, kernel):
                command = self._origin.command
                self._origin = Origin(
                    host or None, cpu or None, cores or None, kernel or None, command
                )
                yield self._origin
            case CommandLine(text):
                self._origin = replace(self._origin, command=text)
                yield self._origin
            case Refusal() | ReplayEnd() | Shortage():
                yield event

    def catch_up(self, now: float) -> Iterator[Finding]:
        """Hands out all that is known, and forgets old labels. `now` is in seconds, and steady."""
        self._collected_bytes = 0
        for timeline in self._timelines.values():
            yield from timeline.catch_up(now)

    def _collect(self, data: TimelineData) -> Iterator[Finding]:
        source = data.source
        timeline = self._timelines.get(source.runtime)
        if timeline is None:
            return
        if source is not timeline.source and source != timeline.source:
            yield from timeline.flush()
            timeline.source = source
        if isinstance(data.packets, TimelineDirectory):
            yield from timeline.begin(data.packets)
            return
        self._collected_bytes -= timeline.collected_bytes
        timeline.collect(data.packets)
        self._collected_bytes += timeline.collected_bytes
        if self._collected_bytes >= self._batch_size:
            yield from self._flush_fullest()

    def _flush_fullest(self) -> Iterator[Finding]:
        """Frees half a batch's room. A batch has a fixed cost, so quiet runtimes' packets wait."""
        timelines = sorted(self._timelines.values(), key=lambda each: -each.collected_bytes)
        self._collected_bytes = sum(timeline.collected_bytes for timeline in timelines)
        for timeline in timelines:
            self._collected_bytes -= timeline.collected_bytes
            yield from timeline.flush()
            if self._collected_bytes <= self._batch_size // 2:
                break

    def _flush_all(self) -> Iterator[Finding]:
        self._collected_bytes = 0
        for timeline in self._timelines.values():
            yield from timeline.flush()

    def _add_runtime(self, info: RuntimeInfo) -> Iterator[Finding]:
        if info.id in self._timelines:
            self._timelines[info.id].info = info
            return
        new = RuntimeTimeline(info)
        self._timelines[info.id] = new
        if not new.producer.is_armnn:
            return
        # One copy of Arm NN numbers the records of all its runtimes together.
        sharing = [
            timeline
            for timeline in self._timelines.values()
            if process_of(timeline.info) == process_of(info)
            and timeline.info.software == info.software
        ]
        if len(sharing) > 1:
            numbering = SharedNumbering()
            for timeline in sharing:
                yield from timeline.flush()
                timeline.shared_numbering = numbering
                numbering.join(timeline.info.id)

    def _remove_runtime(self, runtime: int) -> Iterator[Finding]:
        timeline = self._timelines.pop(runtime, None)
        if timeline:
            yield from timeline.close(cut=False)
            self._latest_ns = max(self._latest_ns, timeline.latest_ns)

    def _gap(self, gap: Gap) -> Iterator[Finding]:
        """Reports what the daemon lost, of one runtime or, if it names none, of all."""
        timeline = self._timelines.get(gap.runtime)
        if timeline:
            yield from timeline.interrupt()
        elif not gap.runtime:
            for each in self._timelines.values():
                yield from each.interrupt()
        if timeline and timeline.latest_ns:
            time_ns = timeline.latest_ns
        else:
            yield from self._flush_all()
            time_ns = self._now_ns()
        info = timeline.info if timeline else None
        yield Loss(Culprit.DAEMON, gap.cause, info, [time_ns], gap.bytes, gap.packets)

    def _now_ns(self) -> int:
        """The latest time that the stream has told."""
        times = [timeline.latest_ns for timeline in self._timelines.values()]
        return max([self._latest_ns, *times])
