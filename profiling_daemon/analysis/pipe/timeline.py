"""Reads one runtime's timeline batch by batch, and accounts for what is missing from it.

Missing data is told twice. A `Loss` says at once what is gone and why. An `Outage` gives the time
from the last event before it to the first after it, and so may have to wait for a later batch:

    event at 100   "200 spans dropped"   | end of batch |   event at 900
                   Loss at 100                              Outage from 100 to 900
"""

from collections.abc import Iterator

import numpy as np

from profiling_daemon.analysis.model import (
    Culprit,
    Finding,
    Ints,
    Loss,
    Note,
    Outage,
    RuntimeEnd,
    Stretch,
    Topic,
)
from profiling_daemon.analysis.pipe import asynchronous
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.executions import ExecutionAssembler
from profiling_daemon.analysis.pipe.missing_guids import (
    MissingGuids,
    MissingRanges,
    SharedNumbering,
)
from profiling_daemon.analysis.pipe.records import WORD_SIZE, Records
from profiling_daemon.analysis.pipe.tables import no_ints
from protocol.codec import with_header
from protocol.extension import RuntimeInfo, Source
from protocol.framing import TimelineRun
from protocol.layouts import USUAL_THREAD_ID_SIZE
from protocol.packets import HEADER_SIZE, ByteOrder, Header, TimelineDirectory
from protocol.producer import Ability, Producer
from protocol.timeline import Link, guess_thread_id_size
from protocol.vocabulary import Word

_RUN_OVERHEAD = 256  # about what a run of packets costs in memory, beyond its bytes
_GUESSES = 64  # packets that are tried, when no directory gave the size of a thread id
_UNDECODABLE_PACKET = with_header(Header.TIMELINE_MESSAGES, b"\xff" * WORD_SIZE)

_DROPPED_PACKETS = "dropped timeline packets, as it does when it is read too slowly"
_OR_ARMNN_THREW = ", or else threw BufferExhaustion, which skips one record each time"
_MALFORMED = "the runtime sent timeline packets that cannot be decoded"
_BACKWARDS = "left out executions that end before they start"
_DROPPED_SPANS = (
    "the application made spans faster than they could be sent, or while no daemon was reading"
)
_UNNAMED_LAYERS = Note(
    Topic.UNNAMED_LAYERS,
    "some layers have no name, because their declarations were lost, cut short or never sent.",
)
_UNNAMED_LAYERS_OF_ARMNN = Note(
    Topic.UNNAMED_LAYERS,
    f"{_UNNAMED_LAYERS.text} "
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


class RuntimeTimeline:
    """Collects a runtime's packets until `flush` reads them as one batch."""

    def __init__(self, info: RuntimeInfo) -> None:
        self.info = info
        self.producer = Producer.from_info(info)
        self.source = Source(info.id)  # of the packets that are collected
        self.shared_numbering: SharedNumbering | None = None
        self.latest_ns = 0  # the time of the last event that was read
        self.collected_bytes = 0
        self._runs: list[TimelineRun] = []
        self._order: ByteOrder = ">" if info.big_endian else "<"
        self._thread_id_size: int | None = None
        self._declarations = KnownDeclarations(marked=self.producer.can(Ability.MARKS))
        self._assembler = ExecutionAssembler(self._declarations)
        self._missing = MissingGuids(self._declarations)
        self._asynchronous = asynchronous.AsynchronousFinder(self._declarations)
        self._records_seen = 0  # before the last `interrupt`
        self._joining = False  # the daemon has restated declarations, and no event has come since
        self._interrupted = False  # the time from `latest_ns` to the next event went unseen

    def collect(self, run: TimelineRun) -> None:
        self._runs.append(run)
        self.collected_bytes += len(run.data) + _RUN_OVERHEAD

    def flush(self) -> Iterator[Finding]:
        """Reads the packets that have been collected."""
        if self._runs:
            yield from self._read(self._decode())
            executions = self._assembler.take(self.info)
            if executions:
                yield executions

    def catch_up(self, now: float) -> Iterator[Finding]:
        """Hands out all that a live reader can know by now."""
        yield from self.flush()
        if self.latest_ns:
            executions = self._assembler.take_live(self.info, now)
            if executions:
                yield executions
            yield from self._dropped_packets(self._missing.settle(now))
            if not self.shared_numbering:
                holes = self._missing.suspected()
                yield Outage(self.info, _stretches(holes.since_ns, holes.until_ns), suspected=True)
        self._assembler.forget_labels()

    def begin(self, directory: TimelineDirectory) -> Iterator[Finding]:
        """Takes a timeline directory, which comes each time that the timeline is turned on."""
        yield from self.interrupt()
        self._thread_id_size = directory.thread_id_size
        self._declarations.begin()

    def interrupt(self, cut: bool = True) -> Iterator[Finding]:
        """Ends an unbroken stretch, so that the hole before the next is not the runtime's fault.

        `cut` says that the runtime had no chance to send what it held.
        """
        yield from self.flush()
        holes = self._missing.close(cut)
        self._records_seen += self._missing.records_seen
        self._missing = MissingGuids(self._declarations)
        self._interrupted = True
        yield from self._dropped_packets(holes)

    def close(self, cut: bool) -> Iterator[Finding]:
        yield from self.interrupt(cut)
        assembler = self._assembler
        executions = assembler.take_all(self.info)
        if executions:
            yield executions
        if assembler.backwards:
            times = [self.latest_ns]
            yield Loss(
                Culprit.RUNTIME,
                _BACKWARDS,
                self.info,
                times,
                spans=assembler.backwards,
                dated=False,
            )
        yield RuntimeEnd(
            self.info,
            unfinished_inferences=assembler.unfinished_inferences,
            unfinished_layers=assembler.unfinished_layers,
            records=self._records_seen,
            shares_losses=self.shared_numbering is not None,
            notes=tuple(self._notes()),
        )

    def _notes(self) -> Iterator[Note]:
        if self._assembler.has_unnamed_layers:
            yield _UNNAMED_LAYERS_OF_ARMNN if self.producer.is_armnn else _UNNAMED_LAYERS
        elif self._declarations.last_late_link:
            yield _LATE_START
        if self.shared_numbering and self._records_seen:
            yield _HIDDEN_LOSSES
        dropped = self._assembler.dropped_attributes
        if dropped:
            yield Note(
                Topic.DROPPED_ATTRIBUTES,
                "values of attributes are left out, because their names were lost or too many "
                f"waited at once for their executions to end: {dropped:,} in all.",
            )

    def _decode(self) -> Records:
        data, ends = _joined(self._runs)
        self._runs = []
        self.collected_bytes = 0
        if not self._thread_id_size:
            self._thread_id_size = _guess_thread_id_size(data, ends, self._order)
        return Records(data, ends, self._order, self._thread_id_size or USUAL_THREAD_ID_SIZE)

    def _read(self, records: Records) -> Iterator[Finding]:
        mentioned = self._declarations.read(records)
        if mentioned is not None:
            self._assembler.subjects.rename(mentioned)
        if len(records.malformed_packets):
            times = self._times_before(records, records.packet_ends[records.malformed_packets])
            yield Loss(Culprit.RUNTIME, _MALFORMED, self.info, times.tolist(), packets=len(times))
        if self.source.remembered:
            self._joining = True
        else:
            yield from self._read_executions(records)

    def _read_executions(self, records: Records) -> Iterator[Finding]:
        offset_ns = self.source.clock_offset_ns
        events = records.events
        if self._joining and len(events):
            packets = records.packet_of(events.at)
            self._assembler.joined_at = int(events.guid[packets == packets[0]].max())
            self._joining = False

        left_out = no_ints()
        if self.producer.is_armnn:
            untimed = self._asynchronous.find(records)
            if len(untimed):
                left_out = untimed.guid
                self._missing.explain(untimed.next_guid)
                times = self._times_before(records, untimed.end_at).tolist()
                cause = asynchronous.CAUSE
                yield Loss(Culprit.RUNTIME, cause, self.info, times, spans=len(times), untimed=True)

        self._assembler.read(records, offset_ns, left_out)
        yield from self._dropped_packets(self._missing.read(records, offset_ns))

        data = records.links[Link.DATA]
        drops = data[data.attribute == self._declarations.word(Word.DROPPED_SPANS)]
        if len(drops):
            times = self._times_before(records, drops.at).tolist()
            sizes = drops.tail.tolist()
            yield Loss(
                Culprit.RUNTIME, _DROPPED_SPANS, self.info, times, spans=sum(sizes), sizes=sizes
            )
        yield from self._outages_around(records, drops.at)
        if len(events):
            self.latest_ns = int(events.timestamp[-1] + offset_ns)

    def _times_before(self, records: Records, places: Ints) -> Ints:
        """The time of the last event before each of these places in the batch."""
        times = np.append(self.latest_ns, records.events.timestamp + self.source.clock_offset_ns)
        return times[np.searchsorted(records.events.at, places)]

    def _outages_around(self, records: Records, places: Ints) -> Iterator[Outage]:
        """The time around places where data is missing. One that no event follows yet must wait."""
        events = records.events
        if self._interrupted:
            places = np.append(0, places)
        next_event = np.unique(np.searchsorted(events.at, places))
        self._interrupted = len(events) in next_event
        following = events[next_event[next_event < len(events)]]
        if len(following):
            starts = self._times_before(records, following.at)
            stretches = _stretches(starts, following.timestamp + self.source.clock_offset_ns)
            if stretches:
                yield Outage(self.info, stretches)

    def _dropped_packets(self, holes: MissingRanges) -> Iterator[Loss | Outage]:
        if len(holes) and self.shared_numbering:
            holes = self.shared_numbering.lost(self.info.id, holes)
        if not len(holes):
            return
        culprit = "a runtime of this process" if self.shared_numbering else "the runtime"
        cause = f"{culprit} {_DROPPED_PACKETS}"
        if self.producer.is_armnn:
            cause += _OR_ARMNN_THREW
        times = holes.until_ns.tolist()
        sizes = holes.size.tolist()
        yield Loss(Culprit.RUNTIME, cause, self.info, times, records=sum(sizes), sizes=sizes)
        yield Outage(self.info, _stretches(holes.since_ns, holes.until_ns))


def _stretches(starts: Ints, ends: Ints) -> list[Stretch]:
    """Pairs times up. A start of 0 is before the first event, and so before all that is counted."""
    pairs = zip(starts.tolist(), ends.tolist(), strict=True)
    return [(start, end) for start, end in pairs if 0 < start < end]


def _joined(runs: list[TimelineRun]) -> tuple[bytes, Ints]:
    """Puts runs into one buffer. Returns it, and where each packet ends."""
    run_starts = np.cumsum([0] + [len(run.data) for run in runs[:-1]])
    ends = np.array([end for run in runs for end in run.ends])
    ends += np.repeat(run_starts, [len(run.ends) for run in runs])
    if not (ends % WORD_SIZE).any():
        return b"".join([run.data for run in runs]), ends
    # Records are whole words. Any other packet is malformed, and would misalign those after it.
    packets = [packet for run in runs for packet in run.packets()]
    packets = [_UNDECODABLE_PACKET if len(packet) % WORD_SIZE else packet for packet in packets]
    return b"".join(packets), np.cumsum([len(packet) for packet in packets])


def _guess_thread_id_size(data: bytes, ends: Ints, order: ByteOrder) -> int | None:
    """Tries the largest packets of a batch, and then the last."""
    starts = np.append(0, ends[:-1])
    largest = np.argsort(starts - ends, kind="stable")[:_GUESSES].tolist()
    last = range(len(ends))[-_GUESSES:]
    for packet in [*largest, *last]:
        size = guess_thread_id_size(data[starts[packet] + HEADER_SIZE : ends[packet]], order)
        if size:
            return size
    return None
