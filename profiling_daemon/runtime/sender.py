"""The thread behind a `Runtime`: connects, reconnects, and flushes at the end.

Start. The greeting goes out before anything else is done, from the program's own thread if that
needs no wait. However short the program, the daemon then knows of it, and reports a loss if no
goodbye follows.

Running. The thread drives the agent. While it has no host it dials, at growing intervals.

Between a pool's tasks. A worker may be killed as soon as it hands over a result. So it arms the
tripwire and calls `update_host`, and the thread delivers everything and tells the daemon so. The
worker's next span trips the wire, and a second `update_host` takes that word back.

End. `finish_by` sets a deadline. The thread delivers what it can, says how much it could not, and
says goodbye.
"""

import functools
import time
from collections import deque
from collections.abc import Callable

from profiling_daemon.address import Address
from profiling_daemon.runtime.agent import Agent
from profiling_daemon.runtime.connection import Connection
from profiling_daemon.runtime.counters import ApplicationContext
from profiling_daemon.runtime.native import thread
from profiling_daemon.runtime.signals import block_signals
from profiling_daemon.runtime.sockets import dial
from profiling_daemon.runtime.trust import is_trusted_user
from profiling_daemon.service.backend import Backend
from profiling_daemon.service.sums import encode_values

FLUSH_SECONDS = 1.0  # the longest that the program waits for us
_GOODBYE_SECONDS = 0.15  # the part of that which is kept for saying what could not be sent
_TCP_DIAL_SECONDS = FLUSH_SECONDS / 2
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 3600


def _held_lock() -> thread.LockType:
    """A lock to wait on as an event. gevent would replace a `threading.Event`."""
    lock = thread.allocate_lock()
    lock.acquire()
    return lock


class Sender:
    """Its public methods are for the program's threads.

    `address_is_named` says that the program chose the address, and so trusts whoever is there.
    """

    _counters_backend: Backend  # set by the thread

    def __init__(
        self, agent: Agent, counters: ApplicationContext, address: Address, address_is_named: bool
    ) -> None:
        self.agent = agent
        self.started = False
        self._recording = agent.recording
        self._counters = counters
        self._address = address
        self._address_is_named = address_is_named
        self._deadline: float | None = None  # set when the runtime closes
        self._retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        # Held while one of the program's threads uses the agent. A signal handler may enter again.
        self._starting = thread.RLock()
        self._dialled_at_start = False
        # Taken for good by whoever drives the agent. An interrupted `start` can leave two threads.
        self._driving = thread.allocate_lock()
        self._thread_id: int | None = None
        self._ended = _held_lock()
        self._updates: deque[thread.LockType] = deque()  # each is released when it is done
        self._host_keeps_up = True  # the last update was done in time

    @property
    def is_current_thread(self) -> bool:
        return self._thread_id == thread.get_ident()

    def start(self) -> None:
        """Greets the host and starts the thread. Raises `RuntimeError` if no thread can be had."""
        with self._starting:
            if self.started:
                return
            if self._address.scheme == "unix" and not self._dialled_at_start:
                self._dialled_at_start = True
                if self._deadline is None:
                    self._dial()
            thread.start_new_thread(self._run, ())
            self.started = True

    def call(self, action: Callable[[], None]) -> None:
        """Does something with the agent: at once if the thread has not started, or else on it."""
        with self._starting:
            if self.started:
                self.agent.dispatch(action)
            else:
                action()

    def update_host(self, wait: bool) -> None:
        """Delivers everything and says so if the tripwire is armed, or else takes that word back.

        It waits 1 s at most, and after one such wait not at all until the host has caught up.
        """
        done = _held_lock()
        self._updates.append(done)
        self.agent.wake()
        if wait and self._host_keeps_up and not done.acquire(timeout=FLUSH_SECONDS):
            self._host_keeps_up = False

    def finish_by(self, deadline: float) -> None:
        """Has the thread flush and end by that time of `time.monotonic()`. It does not wait."""
        self._deadline = deadline - _GOODBYE_SECONDS
        self.agent.wake()
        with self._starting:
            if not self.started and self._driving.acquire(blocking=False):
                self._shut_down()

    def join(self, deadline: float) -> None:
        """Waits until the thread has ended, or until the deadline."""
        if self.is_current_thread:
            return
        if self._ended.acquire(timeout=max(0, deadline - time.monotonic())):
            self._ended.release()

    # The thread

    def _run(self) -> None:
        block_signals()
        with self._starting:
            if not self._driving.acquire(blocking=False):
                return
        self._thread_id = thread.get_ident()
        try:
            self._connect_if_due()  # before the counters, which can take long to register
            self._counters_backend = self.agent.service.add(self._counters)
            while self._deadline is None:
                self._connect_if_due()
                if self._updates:
                    self._do_updates()
                else:
                    self._turn(_IDLE_SECONDS)
            self._finish(self._deadline)
        finally:
            self._shut_down()

    def _turn(self, longest_seconds: float) -> None:
        """Does the work that is due, waits for more, and reads the host."""
        self._work()
        connection = self.agent.connection
        if not connection:
            longest_seconds = min(longest_seconds, self._retry_at - time.monotonic())
        elif connection.session:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        if self.agent.wait(longest_seconds):
            self.agent.talk(Connection.receive)

    def _work(self) -> None:
        if self._counters.stale:
            backend = self._counters_backend
            backend.guard(functools.partial(self.agent.service.register, backend))
        self.agent.work()

    def _shut_down(self) -> None:
        self._recording.always_on = False
        self.agent.hang_up()
        self._recording.switch(False)
        self._recording.tracer.queue.clear()
        self.agent.close_descriptors()
        self._host_keeps_up = False
        self._thread_id = None  # another thread may be given it
        self._ended.release()

    # Connecting

    def _connect_if_due(self) -> None:
        if self.agent.connection or time.monotonic() < self._retry_at:
            return
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        self._dial()
        if not self.agent.connection:
            self._recording.discard_if_unwanted()

    def _dial(self) -> None:
        """Connects and greets, if a host is there."""
        try:
            sock = dial(self._address, _TCP_DIAL_SECONDS)
            trusted = self._address_is_named or is_trusted_user(sock.peer_uid())
        except (OSError, UnicodeError):  # the second is for a malformed host name
            return
        self.agent.attach(sock, trusted)

    # Delivering everything

    def _do_updates(self) -> None:
        """Does what `update_host` promises, for everyone who has called it."""
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        agent = self.agent
        tripwire = self._recording.tracer.tripwire
        deadline = time.monotonic() + FLUSH_SECONDS
        if tripwire.armed:
            self._write_last_values(deadline)
        self._recording.settled = tripwire.armed and bool(agent.service.sessions)
        agent.talk(Connection.send)
        if self._recording.settled:
            self._drain(deadline)
            agent.talk(Connection.release_what_waits)
            agent.talk(Connection.send)
        behind = agent.connection and not agent.connection.ready
        self._host_keeps_up = time.monotonic() < deadline and not behind
        for done in updates:
            done.release()

    def _finish(self, deadline: float) -> None:
        agent = self.agent
        if not agent.connection:
            self._dial()
        self._write_last_values(deadline)
        drops_in_values = self._recording.drops
        self._recording.switch(False)
        self._drain(deadline)
        if agent.connection and not agent.connection.drained:
            agent.talk(Connection.give_up)
        if self._recording.drops != drops_in_values:
            agent.talk(self._write_own_values)  # which now count the last spans that were dropped
        agent.talk(Connection.say_goodbye)

    def _write_last_values(self, deadline: float) -> None:
        """Samples every counter now, once the host has acknowledged us."""
        agent = self.agent
        while agent.connection and not agent.connection.session and time.monotonic() < deadline:
            self._turn(deadline - time.monotonic())
        self._work()
        if agent.connection:
            for backend in agent.service.backends.values():
                if backend is not self._counters_backend:
                    backend.poll()
        agent.talk(self._write_own_values)

    def _write_own_values(self, connection: Connection) -> None:
        """Samples the program's counters and gauges, and writes all values that have added up."""
        if not connection.session:
            return
        backend = self._counters_backend
        backend.poll()
        connection.session.flush(force=True)
        if not connection.extended:
            return
        # Our daemon takes values that it has not selected, so a short program need not wait for it.
        global_ids = backend.declared.global_ids
        unselected = [own_id for own_id, uid in global_ids.items() if uid not in backend.active]
        own_values = self._counters.read(unselected)
        values = {global_ids[own_id]: value for own_id, value in own_values.items()}
        if values:
            connection.write(encode_values(time.monotonic_ns(), values))

    def _drain(self, deadline: float) -> None:
        agent = self.agent
        while agent.connection and not agent.connection.drained and time.monotonic() < deadline:
            agent.wait(deadline - time.monotonic())
            agent.talk(Connection.receive)
            agent.talk(Connection.send)
