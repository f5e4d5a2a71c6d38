"""One conversation with a host, on a socket that never blocks.

We greet until the host acknowledges. That starts a session of the service, which answers the
commands about counters. This module adds the timeline, and what only our daemon understands. A
host that says `Hello` is our daemon. Any other gets standard packets alone, on gatord's clock.

Spans wait in the tracer's queue, and a batch is encoded only when the last one has been written.
So a slow host costs no memory here, and the queue drops its oldest spans and counts them.

Sending shares the interpreter's lock with the program. An ordinary write gives the lock up, so the
program never waits for more than one batch. But a program that never waits keeps the lock for 5 ms
each time that it gets it, which would leave us one batch in 5 ms. So when spans pile up we *hurry*:
we keep the lock through the writes of about a thousand spans, and `looks.py` brings us back soon.
"""

import contextlib
import math
import select
import time

from profiling_daemon.runtime.encoder import Encoder
from profiling_daemon.runtime.looks import Looks, pile_size
from profiling_daemon.runtime.notes import NoteBoard
from profiling_daemon.runtime.raw_clock import RawClock
from profiling_daemon.runtime.recording import Recording
from profiling_daemon.runtime.sockets import OwnSocket
from profiling_daemon.runtime.spans import Item
from profiling_daemon.runtime.write_buffer import WriteBuffer
from profiling_daemon.service.service import ProfilingService
from profiling_daemon.service.session import Session
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.connection import Target

_READ_SIZE = 64 << 10
_GREETING_PERIOD_NS = 10**9  # a daemon that died may have taken the last greeting with it

_BATCH_SPANS = 96  # about one write, and a fraction of a millisecond of the interpreter's lock
_BATCHES_PER_TURN = 11  # between two looks at the host and the timers; enough for a pile

_NOTES_SECONDS = 0.25  # between two sendings, so that a note in a loop floods no client


class Connection:
    """Implements `Outlet`. Its methods raise `OSError` or `PeerError` once the host is lost."""

    def __init__(
        self,
        sock: OwnSocket,
        greeting: p.Metadata,
        service: ProfilingService,
        recording: Recording,
        notes: NoteBoard,
        trusted: bool,
    ) -> None:
        self.sock = sock
        self.session: Session | None = None  # once the host has acknowledged us
        self.extended = False  # the host has said `Hello`
        self._greeting = greeting
        self._service = service
        self._recording = recording
        self._notes = notes
        self._notes_due = 0.0
        self._tracer = recording.tracer
        self._target = Target()
        self._write_buffer = WriteBuffer()
        self._raw_clock = RawClock()
        self._encoder = Encoder(recording.tracer, recording.timeline.guids, with_attributes=trusted)
        self._timeline_begun = False  # the host has been sent the timeline's vocabulary
        self._unwritten_spans = 0  # with the drops that it tells of; all are lost if we hang up
        self._looks = Looks(time.monotonic())
        # What our daemon was last told.
        self._owes_greeting = False
        self._told_refusal = ""
        self._told_notes_version = 0
        self._told_complete = False
        self._greeting_timer = service.schedule.every(_GREETING_PERIOD_NS, self._greet)
        self._greet()

    # What the service calls

    @property
    def ready(self) -> bool:
        return not self._write_buffer.behind

    def write(self, data: bytes) -> None:
        if self._service.sessions and not self.extended:
            data = self._raw_clock.restamp(data)
        self._write_buffer.add(data)

    def refused(self, backend_id: str, reason: str) -> None:
        """Does nothing: `send` tells the host, whether or not it has selected that backend."""

    # What to wait for

    @property
    def drained(self) -> bool:
        """Whether everything that could be sent has been."""
        return self._write_buffer.empty and not self._has_spans

    @property
    def poll_events(self) -> int:
        """The events to wait for. A host that does not read is not read, so no answers pile up."""
        events = select.POLLIN if self.ready else 0
        if not self._write_buffer.empty or self._spans_are_due:
            events |= select.POLLOUT
        return events

    @property
    def seconds_until_spans(self) -> float:
        """How soon `send` should look for new spans."""
        if not (self.session and self._tracer.enabled):
            return math.inf
        if not self._write_buffer.empty:  # room in the socket ends the wait
            return math.inf
        return self._looks.pause_seconds

    @property
    def seconds_until_notes(self) -> float:
        """How soon `send` should tell of notes that have changed."""
        return self._notes_due - time.monotonic() if self._owes_notes and self.ready else math.inf

    @property
    def _owes_notes(self) -> bool:
        is_heard = self.extended and self.session is not None
        return is_heard and self._notes.version != self._told_notes_version

    @property
    def _has_spans(self) -> bool:
        return self._timeline_begun and bool(self._tracer.queue)

    @property
    def _spans_are_due(self) -> bool:
        """Whether to send spans now. A few can wait for the next look, if more may come."""
        more_will_come = self._tracer.enabled and not self._recording.settled
        are_few = len(self._tracer.queue) < _BATCH_SPANS
        return self._has_spans and not (more_will_come and are_few)

    # Receiving

    def receive(self) -> None:
        """Reads what the host has sent, and acts on it."""
        try:
            data = self.sock.recv(_READ_SIZE)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError
        packets = list(self._target.receive(data))
        # Our daemon writes these two with its acknowledgement, and they change our answer to it.
        if x.Hello() in packets:
            self._on_hello()
        activates = p.ActivateTimeline() in packets
        for packet in packets:
            if isinstance(packet, p.Acknowledgement):
                self._on_acknowledgement(activates)
            elif self.session and isinstance(packet, p.ActivateTimeline | p.DeactivateTimeline):
                self._switch_timeline(self.session, isinstance(packet, p.ActivateTimeline))
            elif self.session and isinstance(packet, p.Packet):
                self.session.handle(packet)

    def _greet(self) -> None:
        if self._write_buffer.empty:
            self.write(self._target.send(self._greeting))

    def _on_hello(self) -> None:
        """Starts to use the extension. Each new daemon says it, and has been told nothing yet."""
        self.extended = True
        self._told_refusal = ""
        self._told_notes_version = 0
        self._told_complete = False
        if self.session:
            self.session.extended = True
        if self._recording.always_on:
            self.write(encode(x.OwnTimeline()))

    def _on_acknowledgement(self, activates: bool) -> None:
        """Starts the session. A second one is from a restarted daemon, which needs declarations."""
        self._service.schedule.cancel(self._greeting_timer)
        if self.session is None:
            self.session = self._service.attach(self)
            self.session.extended = self.extended
            if not activates:
                self._recording.discard_if_unwanted()
            self._switch_timeline(self.session, activates)
        elif self.session.wants_timeline:
            self._begin_timeline()

    def _switch_timeline(self, session: Session, wanted: bool) -> None:
        on = wanted or self._recording.always_on
        if on and not session.wants_timeline:
            self._begin_timeline()
            self._recording.switch(True)
        # Contexts hear of it while recording is on, so that they can write first and last records.
        session.handle(p.ActivateTimeline() if on else p.DeactivateTimeline())
        self._recording.switch(on)

    def _begin_timeline(self) -> None:
        self._timeline_begun = True
        for packet in self._encoder.begin():
            self.write(packet)

    # What the program changes

    def change_greeting(self, greeting: p.Metadata) -> None:
        """Takes a greeting with another name. Only our daemon is told, once it is known as that."""
        self._greeting = greeting
        self._owes_greeting = True

    def keep_timeline_on(self) -> None:
        if self.extended:
            self.write(encode(x.OwnTimeline()))
        if self.session:
            self._switch_timeline(self.session, wanted=True)

    # Sending

    def send(self) -> None:
        """Writes what waits, and some batches of spans."""
        if self.sock.lost:  # before spans leave the queue, from which the next host can have them
            raise ConnectionAbortedError
        if self._owes_greeting and self.extended:
            self._owes_greeting = False
            self.write(encode(self._greeting))
        self._tell_refusals()
        if self.seconds_until_notes <= 0:
            self._tell_notes()
        waiting = len(self._tracer.queue) if self._timeline_begun else 0
        self._looks.note(waiting, self._tracer.capacity, time.monotonic())
        pile = pile_size(self._tracer.capacity)
        hurried = waiting >= pile
        batches = math.ceil(waiting / _BATCH_SPANS) or 1
        for _ in range(min(batches, _BATCHES_PER_TURN)):
            if self._timeline_begun and self.ready and not self._unwritten_spans:
                self._encode_batch()
            self._tell_whether_complete()
            hurried = hurried or len(self._tracer.queue) >= pile
            self._write_to_socket(hurried)
            if not self._write_buffer.empty:
                return

    def release_what_waits(self) -> None:
        """Encodes the spans and notes that wait for a better time, since the program may end."""
        self._tell_notes()
        if self._timeline_begun:
            self._encode([], everything=True)

    def _encode_batch(self) -> None:
        take_oldest = self._tracer.queue.popleft
        items: list[Item] = []
        with contextlib.suppress(IndexError):  # its length can change, as the program drops spans
            for _ in range(_BATCH_SPANS):
                items.append(take_oldest())
        self._encode(items, everything=False)

    def _encode(self, items: list[Item], everything: bool) -> None:
        waited = len(self._encoder.waiting)
        # Collections go first, so that whoever has an inference has those that overlapped it.
        packets = [] if self._told_complete else self._encoder.collections()
        packets += self._encoder.encode(items, everything)
        dropped = self._recording.take_unreported_drops()
        if dropped:
            packets = self._encoder.dropped(dropped) + packets
        self._unwritten_spans += len(items) + dropped + waited - len(self._encoder.waiting)
        for packet in packets:
            self.write(packet)

    def _write_to_socket(self, hurried: bool) -> None:
        was_behind = self._write_buffer.behind
        self._write_buffer.write_with(self.sock.send_keeping_lock if hurried else self.sock.send)
        if self._write_buffer.empty:
            self._unwritten_spans = 0
            if was_behind and self.session:
                self.session.flush()

    def _tell_refusals(self) -> None:
        """Tells our daemon why backends send no values, when that has changed."""
        if not (self.extended and self.session):
            return
        backends = self._service.backends.values()
        reason = "; ".join(
            f"{backend.id}: {backend.refusal}" if len(backends) > 1 else backend.refusal
            for backend in backends
            if backend.refusal
        )
        if reason != self._told_refusal:
            self._told_refusal = reason
            self.write(encode(x.Refusal("", reason)))

    def _tell_notes(self) -> None:
        """Tells our daemon the program's notes, when they have changed."""
        if self._owes_notes:
            self._told_notes_version = self._notes.version
            self._notes_due = time.monotonic() + _NOTES_SECONDS
            self.write(encode(x.AllNotes(self._notes.read())))

    def _tell_whether_complete(self) -> None:
        """Tells our daemon whether a sudden end would lose anything, when that has changed."""
        complete = self._recording.settled and not self._has_spans and not self._encoder.waiting
        if self.extended and self.session and complete != self._told_complete:
            self._told_complete = complete
            self.write(encode(x.Flushed(complete)))

    # Ending

    def give_up(self) -> None:
        """Drops the queued spans, and tells only their number. For a host that is too slow."""
        self._tracer.drop_all()
        if self._timeline_begun:
            self._encode_batch()

    def say_goodbye(self) -> None:
        """Sends the last packets. A daemon that misses the goodbye knows that it may lack more."""
        self.release_what_waits()
        # No `Flushed` is to follow the goodbye.
        self._recording.settled = False
        self._told_complete = False
        if self.extended:
            self.write(encode(x.Goodbye("")))
        self.sock.enlarge_send_buffer()
        self.send()

    def close(self) -> None:
        """Undoes what this host asked for, and counts what it did not get."""
        self.sock.close()
        self._service.schedule.cancel(self._greeting_timer)
        if self.session:
            for backend in self._service.backends.values():
                backend.forget_sent(self.session)
            self.session.close()
        self._recording.switch(self._recording.always_on)
        self._tracer.count_drops(self._unwritten_spans + len(self._encoder.waiting))
        if not self._recording.always_on:
            self._tracer.drop_all()
