"""One conversation with a host, on a socket that never blocks."""

import contextlib
import select
import socket
from collections import deque
from typing import TYPE_CHECKING

from profiling_daemon.runtime.encoder import Encoder
from profiling_daemon.runtime.raw_clock import RawClock
from profiling_daemon.runtime.sockets import OwnSocket
from profiling_daemon.runtime.spans import Item
from profiling_daemon.service.session import Session
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.connection import Target
from protocol.timeline import pack_records

if TYPE_CHECKING:
    from profiling_daemon.runtime.agent import Agent

# Linux takes a write this small on a Unix socket whole or not at all, which a restarted daemon relies on.
_WRITE_SIZE = 32 << 10
_BEHIND_BYTES = 2 * _WRITE_SIZE
_BATCH = 96  # spans: about one write, and a fraction of a millisecond of the interpreter's lock
_BATCHES = 4  # between two looks at the host and the timers
_INTRODUCTION_NS = 10**9  # a daemon that died may have taken the last one with it


class Connection:
    """Implements `Outlet`. Its methods raise `OSError` or `PeerError` once the host is lost."""

    def __init__(self, sock: OwnSocket, agent: "Agent") -> None:
        self.sock = sock
        self.session: Session | None = None
        self._agent = agent
        self._tracer = agent.tracer
        self._encoder = Encoder(agent.tracer, agent.service.timeline.guids)
        self._target = Target()
        self.extended = False  # the host is our daemon
        self._flowing = False  # the host has been told the timeline's vocabulary
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._unsent_spans = 0
        self._reason = ""
        self._raw_clock = RawClock()
        self._vouched = False  # our last word was that nothing would be lost if we were killed
        self._introducing = agent.service.schedule.every(_INTRODUCTION_NS, self._introduce)
        self._introduce()

    @property
    def ready(self) -> bool:
        return self._unsent_bytes < _BEHIND_BYTES

    @property
    def interest(self) -> int:
        """A host that does not read gets no more answers queued for it."""
        reading = select.POLLIN if self.ready else 0
        return reading if self.drained else reading | select.POLLOUT

    @property
    def drained(self) -> bool:
        return not self._unsent and not (self._flowing and self._tracer.queue)

    def write(self, data: bytes) -> None:
        if self._agent.service.sessions and not self.extended:
            data = self._raw_clock.restamp(data)
        self._unsent.append(data)
        self._unsent_bytes += len(data)

    def refused(self, backend_id: str, reason: str) -> None:
        """`send` tells the host, whether or not it has selected that backend."""

    def receive(self) -> None:
        try:
            data = self.sock.recv(1 << 16)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionResetError
        packets = list(self._target.receive(data))
        self.extended |= x.Hello() in packets  # it comes right behind the acknowledgement
        for packet in packets:
            if isinstance(packet, p.Acknowledgement):
                self._acknowledged(activated=p.ActivateTimeline() in packets)
            elif self.session and isinstance(packet, p.ActivateTimeline | p.DeactivateTimeline):
                self._switch_timeline(
                    self.session, self._agent.always_on or isinstance(packet, p.ActivateTimeline)
                )
            elif self.session and isinstance(packet, p.Packet):
                self.session.handle(packet)

    def send(self) -> None:
        """Writes what waits, and some batches of spans. Beside a busy program each system call costs us 5 ms."""
        self._explain()
        for _ in range(_BATCHES):
            if not self._unsent and self._flowing:
                self._encode_batch()
            self._vouch()
            self._write_out()
            if self._unsent or len(self._tracer.queue) < _BATCH:
                return

    def _vouch(self) -> None:
        """Tells our daemon whether a sudden end would lose anything, when that has changed."""
        complete = (
            self._agent.settled
            and not (self._flowing and self._tracer.queue)
            and not self._encoder.waiting
        )
        if self.extended and self.session and complete != self._vouched:
            self._vouched = complete
            self.write(encode(x.Flushed(complete)))

    def stop_waiting(self) -> None:
        """Sends the spans that wait to learn their inference, since the program may end before they do."""
        if self._flowing:
            self._write_spans([], everything=True)

    def _write_out(self) -> None:
        was_behind = not self.ready
        while self._unsent:
            parts: list[bytes] = []
            size = 0
            while self._unsent and (not parts or size + len(self._unsent[0]) <= _WRITE_SIZE):
                parts.append(self._unsent.popleft())
                size += len(parts[-1])
            data, sent = b"".join(parts), 0
            with contextlib.suppress(BlockingIOError):
                sent = self.sock.send(data, socket.MSG_NOSIGNAL)
            self._unsent_bytes -= sent
            if sent < size:
                self._unsent.appendleft(data[sent:])
                return
        self._unsent_spans = 0
        if was_behind and self.session:
            self.session.flush()

    def give_up(self) -> None:
        """The host is too slow to wait for, so it is only told how much it will not get."""
        self._tracer.drop_all()
        if self._flowing:
            self._encode_batch()

    def say_goodbye(self) -> None:
        """It comes behind everything else, so a daemon that does not get it knows that something may be missing."""
        self.stop_waiting()
        self._agent.settled = self._vouched = False  # nothing is to follow the goodbye
        if self.extended:
            self.write(encode(x.Goodbye("")))
        self.sock.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 24
        )  # room for these last words
        self.send()

    def close(self) -> None:
        self.sock.close()
        self._agent.service.schedule.cancel(self._introducing)
        if self.session:
            for backend in self._agent.service.backends.values():
                backend.forget_sent(self.session)
            self.session.close()
        self._agent.record_timeline(self._agent.always_on)
        self._tracer.count_drops(self._unsent_spans + len(self._encoder.waiting))
        if not self._agent.always_on:
            self._tracer.drop_all()

    def _introduce(self) -> None:
        if not self._unsent:
            self.write(self._target.send(self._agent.metadata))

    def _acknowledged(self, activated: bool) -> None:
        """A second acknowledgement comes from a restarted daemon, which may have missed anything."""
        agent = self._agent
        agent.service.schedule.cancel(self._introducing)
        self._reason = ""
        self._vouched = False
        if agent.always_on and self.extended:
            self.write(encode(x.OwnTimeline()))
        if self.session is None:
            self.session = agent.service.attach(self)
            if not activated:
                agent.stop_guessing()
            self._switch_timeline(self.session, agent.always_on or activated)
        elif self.session.wants_timeline:
            self._begin_timeline()
        self.session.extended = self.extended

    def _switch_timeline(self, session: Session, on: bool) -> None:
        if on and not session.wants_timeline:
            self._begin_timeline()
            self._agent.record_timeline(True)
        session.handle(p.ActivateTimeline() if on else p.DeactivateTimeline())
        self._agent.record_timeline(on)

    def _begin_timeline(self) -> None:
        self._flowing = True
        for packet in (encode(p.TimelineDirectory()), *pack_records(self._encoder.introduce())):
            self.write(packet)

    def _encode_batch(self) -> None:
        queue = self._tracer.queue
        items: list[Item] = []
        with contextlib.suppress(IndexError):
            for _ in range(_BATCH):
                items.append(queue.popleft())
        self._write_spans(items, everything=False)

    def _write_spans(self, items: list[Item], everything: bool) -> None:
        waited = len(self._encoder.waiting)
        pieces = self._encoder.encode(items, everything)
        if dropped := self._agent.take_drops():
            pieces.insert(0, self._encoder.dropped(dropped))
        self._unsent_spans += len(items) + dropped + waited - len(self._encoder.waiting)
        for packet in pack_records(pieces):
            self.write(packet)

    def _explain(self) -> None:
        if self.extended and self.session and self._reason != (reason := self._agent.refusals()):
            self._reason = reason
            self.write(encode(x.Refusal("", reason)))
