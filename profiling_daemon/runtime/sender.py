"""The thread behind a `Runtime`: connects, reconnects, and flushes at the end."""

import contextlib
import functools
import time
from collections import deque

from profiling_daemon.address import Address
from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.connection import Connection
from profiling_daemon.runtime.counters import ApplicationContext
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.signals import block_signals
from profiling_daemon.runtime.sockets import dial
from profiling_daemon.service.backend import Backend, encode_values

FLUSH_SECONDS = 1.0
_LAST_WORDS_SECONDS = 0.15  # of those, kept for saying what could not be sent
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.05, 1.0
_IDLE_SECONDS = 3600


def _held_lock() -> thread.LockType:
    lock = thread.allocate_lock()
    lock.acquire()
    return lock


class Sender:
    """Its public methods are for the program's threads. The thread is a real one, even under gevent or eventlet."""

    _backend: Backend

    def __init__(self, agent: Agent, counters: ApplicationContext, address: Address) -> None:
        self.agent = agent
        self.started = False
        self._counters = counters
        self._address = address
        self._deadline: float | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        self._thread_id: int | None = None
        self._claim = (
            thread.allocate_lock()
        )  # taken by the one thread that runs, of any that were started
        self._ended = _held_lock()
        self._requests: deque[thread.LockType] = (
            deque()
        )  # each is released when it has been answered
        self._prompt = True  # the last request was answered in time

    @property
    def is_current_thread(self) -> bool:
        return self._thread_id == thread.get_ident()

    def start(self) -> None:
        if not self.started:
            thread.start_new_thread(self._run, ())
            self.started = True

    def update_host(self, wait: bool) -> None:
        """While the tripwire is armed, delivers everything and says so. Otherwise takes that word back.

        It waits 1 s at most, and after one such wait not at all until the host has caught up.
        """
        answered = _held_lock()
        self._requests.append(answered)
        self.agent.wake()
        if wait and self._prompt and not answered.acquire(timeout=FLUSH_SECONDS):
            self._prompt = False

    def finish_by(self, deadline: float) -> None:
        self._deadline = deadline - _LAST_WORDS_SECONDS
        self.agent.wake()
        if not self.started and self._claim.acquire(blocking=False):
            self._shut_down()

    def join(self, deadline: float) -> None:
        if not self.is_current_thread and self._ended.acquire(
            timeout=max(0, deadline - time.monotonic())
        ):
            self._ended.release()

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        self._thread_id = thread.get_ident()
        agent = self.agent
        try:
            block_signals()
            self._backend = agent.service.add(self._counters)
            while self._deadline is None:
                if not agent.connection and time.monotonic() >= self._retry_at:
                    self._connect()
                if self._requests:
                    self._answer()
                else:
                    self._turn(_IDLE_SECONDS)
            self._flush(self._deadline)
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        agent = self.agent
        agent.always_on = False
        agent.hang_up()
        agent.record_timeline(False)
        agent.tracer.queue.clear()
        agent.close_descriptors()
        self._prompt = False
        self._thread_id = None  # another thread may be given it
        self._ended.release()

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
        if not self.agent.connection:
            self.agent.stop_guessing()

    def _answer(self) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        agent = self.agent
        tripwire = agent.tracer.tripwire
        deadline = time.monotonic() + FLUSH_SECONDS
        if tripwire.armed:
            self._await_session(deadline)
            self._work()
            agent.talk(self._queue_last_values)
        agent.settled = tripwire.armed and bool(agent.service.sessions)
        agent.talk(Connection.send)
        if agent.settled:
            self._drain(deadline)
            agent.talk(Connection.stop_waiting)
            agent.talk(Connection.send)
        self._prompt = time.monotonic() < deadline and (
            not agent.connection or agent.connection.ready
        )
        for request in requests:
            request.release()

    def _await_session(self, deadline: float) -> None:
        agent = self.agent
        while agent.connection and not agent.connection.session and time.monotonic() < deadline:
            self._turn(deadline - time.monotonic())

    def _drain(self, deadline: float) -> None:
        agent = self.agent
        while agent.connection and not agent.connection.drained and time.monotonic() < deadline:
            agent.wait(deadline - time.monotonic())
            agent.talk(Connection.receive)
            agent.talk(Connection.send)

    def _flush(self, deadline: float) -> None:
        agent = self.agent
        if not agent.connection:
            self._connect()
        self._await_session(deadline)
        self._work()
        agent.talk(self._queue_last_values)
        agent.record_timeline(False)
        self._drain(deadline)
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
                connection.write(
                    encode_values(time.monotonic_ns(), {ids[own]: n for own, n in values.items()})
                )
