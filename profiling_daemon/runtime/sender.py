"""The thread behind a `Runtime`: connects, reconnects, and flushes at the end."""

import contextlib
import functools
import signal
import threading
import time

from profiling_daemon.address import Address
from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.connection import Connection
from profiling_daemon.runtime.counters import ApplicationContext
from profiling_daemon.runtime.sockets import dial
from profiling_daemon.service.backend import encode_values

FLUSH_SECONDS = 1.0
_LAST_WORDS_SECONDS = 0.15  # of those, kept for saying what could not be sent
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.05, 1.0
_IDLE_SECONDS = 3600


class Sender(threading.Thread):
    def __init__(self, agent: Agent, counters: ApplicationContext, address: Address) -> None:
        super().__init__(name="profiling-daemon", daemon=True)
        self.agent = agent
        self._counters = counters
        self._address = address
        self._backend = agent.service.add(counters)
        self._deadline: float | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS

    def finish_by(self, deadline: float) -> None:
        self._deadline = deadline - _LAST_WORDS_SECONDS
        self.agent.wake()

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the application's
        agent = self.agent
        try:
            while self._deadline is None:
                if not agent.connection and time.monotonic() >= self._retry_at:
                    self._connect()
                self._turn(_IDLE_SECONDS)
            self._flush(self._deadline)
        finally:
            agent.always_on = False
            agent.hang_up()
            agent.record_timeline(False)
            agent.tracer.queue.clear()
            agent.close_descriptors()

    def _turn(self, longest: float) -> None:
        agent = self.agent
        self._work()
        if not agent.connection:
            longest = min(longest, self._retry_at - time.monotonic())
        elif agent.connection.session:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        if agent.wait(longest):
            agent.talk(Connection.receive)

    def _work(self) -> None:
        if self._counters.stale:
            self._backend.guard(functools.partial(self.agent.service.register, self._backend))
        self.agent.work()

    def _connect(self) -> None:
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        with contextlib.suppress(OSError, UnicodeError):
            self.agent.attach(dial(self._address, FLUSH_SECONDS / 2))

    def _flush(self, deadline: float) -> None:
        agent = self.agent
        if not agent.connection:
            self._connect()
        while agent.connection and not agent.connection.session and time.monotonic() < deadline:
            self._turn(deadline - time.monotonic())
        self._work()
        agent.talk(self._queue_last_values)
        agent.record_timeline(False)
        while agent.connection and not agent.connection.drained and time.monotonic() < deadline:
            agent.wait(deadline - time.monotonic())
            agent.talk(Connection.receive)
            agent.talk(Connection.send)
        if agent.connection and not agent.connection.drained:
            agent.talk(Connection.give_up)
            agent.talk(self._queue_own_values)  # which now count what was given up
        agent.talk(Connection.say_goodbye)

    def _queue_last_values(self, connection: Connection) -> None:
        for backend in self.agent.service.backends.values():
            if backend is not self._backend:
                backend.poll()
        self._queue_own_values(connection)

    def _queue_own_values(self, connection: Connection) -> None:
        """Our daemon takes values that it has not selected, so a short program need not wait for a selection."""
        if connection.session:
            self._backend.poll()
            connection.session.flush(force=True)
            ids = self._backend.entry.global_ids
            unselected = [own for own, uid in ids.items() if uid not in self._backend.active]
            if connection.extended and (values := self._counters.read(unselected)):
                connection.write(encode_values(time.monotonic_ns(), {ids[own]: n for own, n in values.items()}))
