"""The profiling service inside a program: samples its contexts, and talks to one host at a time.

An agent has no thread of its own. Its owner calls `work` and `wait` in turn, and `attach` when it
has a socket. That owner is the `Sender` in a program, and `plugin.py` in a plug-in's process.
"""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterable

from profiling_daemon.runtime.connection import Connection
from profiling_daemon.runtime.greeting import PROGRAM_ABILITIES, greeting
from profiling_daemon.runtime.native import select
from profiling_daemon.runtime.notes import NoteBoard
from profiling_daemon.runtime.recording import Recording
from profiling_daemon.runtime.sockets import OwnSocket, Wakeup
from profiling_daemon.runtime.spans import Tracer
from profiling_daemon.service.context import BackendContext
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.service import ProfilingService
from profiling_daemon.service.timeline import TimelineWriter
from protocol.errors import PeerError
from protocol.producer import Ability

_MAX_WAITING_CALLS = 65536  # so many means that a context is stuck


class Agent:
    """Any thread may call `dispatch` and `wake`. The rest is for the one that drives it."""

    def __init__(
        self,
        pid: int,
        name: str,
        tracer: Tracer,
        timeline: TimelineWriter,
        always_on: bool,
        abilities: Iterable[Ability] = PROGRAM_ABILITIES,
        notes: NoteBoard | None = None,
    ) -> None:
        self.recording = Recording(tracer, timeline, always_on)
        self.service = ProfilingService(
            Schedule(time.monotonic_ns), timeline=timeline, dispatch=self.dispatch
        )
        self.connection: Connection | None = None
        self._greeting = greeting(pid, name, abilities)
        self._notes = notes or NoteBoard()
        self._calls: deque[Callable[[], object]] = deque()
        self._wakeup = Wakeup()

    def dispatch(self, call: Callable[[], object]) -> None:
        """Has the agent's thread make a call. If too many wait, it is counted as a drop."""
        if len(self._calls) >= _MAX_WAITING_CALLS:
            self.recording.tracer.count_drops(1)
            return
        self._calls.append(call)
        self.wake()

    def wake(self) -> None:
        """Ends the present `wait`, or the next."""
        self._wakeup.set()

    def attach(self, sock: OwnSocket, trusted: bool) -> None:
        """Greets the host at the other end. Only a `trusted` one is sent attributes."""
        self.connection = Connection(
            sock, self._greeting, self.service, self.recording, self._notes, trusted
        )
        self.talk(Connection.send)

    def rename(self, name: str) -> None:
        """Greets under another name from now on."""
        self._greeting = dataclasses.replace(self._greeting, process=name)
        self.talk(lambda connection: connection.change_greeting(self._greeting))

    def keep_timeline_on(self) -> None:
        """Acts on `recording.always_on`, which the program has just set."""
        self.recording.switch(True)
        self.talk(Connection.keep_timeline_on)

    def remove_contexts(self, contexts: list[BackendContext]) -> None:
        """Samples these a last time, and lets go of them."""
        for backend in list(self.service.backends.values()):
            if any(backend.context is context for context in contexts):
                backend.poll()
                self.service.remove(backend)

    def work(self) -> None:
        """Does what is due now and no more, so that a slow context starves nothing."""
        for _ in range(len(self._calls)):
            call = self._calls.popleft()
            call()
        self.recording.collect_drops()
        schedule = self.service.schedule
        now = schedule.clock()
        while schedule.next_due is not None and schedule.next_due <= now:
            schedule.run_one()
        self.talk(Connection.send)

    def wait(self, longest_seconds: float) -> bool:
        """Sleeps until there is work. Returns whether the connection should be read."""
        if self._wakeup.lost:
            self._wakeup.close()
            self._wakeup = Wakeup()
            return True
        if self.connection and self.connection.sock.lost:
            return True
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        if self.connection:
            poller.register(self.connection.sock, self.connection.poll_events)
        events = dict(poller.poll(self._seconds_until_work(longest_seconds) * 1000))
        if events.pop(self._wakeup.fileno(), 0):
            self._wakeup.clear()
        return any(event & ~select.POLLOUT for event in events.values())

    def talk(self, action: Callable[[Connection], None]) -> None:
        """Does something with the connection, if there is one. Hangs up if the host is lost."""
        try:
            if self.connection:
                action(self.connection)
        except (OSError, PeerError):
            self.hang_up()

    def hang_up(self) -> None:
        connection = self.connection
        self.connection = None
        if connection:
            connection.close()

    def close_descriptors(self) -> None:
        """Closes the sockets without a word. In a forked child, the parent's copies stay open."""
        self._wakeup.close()
        if self.connection:
            self.connection.sock.close()

    def _seconds_until_work(self, longest: float) -> float:
        if self._calls:
            return 0
        if self.connection:
            longest = min(
                longest, self.connection.seconds_until_spans, self.connection.seconds_until_notes
            )
        due_ns = self.service.schedule.next_due
        if due_ns is not None:
            longest = min(longest, (due_ns - time.monotonic_ns()) / 1e9)
        return max(0, longest)
