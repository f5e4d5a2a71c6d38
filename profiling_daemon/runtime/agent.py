"""The profiling service inside a program: one thread that samples its contexts and talks to the host."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable

from profiling_daemon import __version__
from profiling_daemon.address import RUN_VARIABLE
from profiling_daemon.runtime.connection import Connection
from profiling_daemon.runtime.native import select
from profiling_daemon.runtime.sockets import OwnSocket, own_pair
from profiling_daemon.runtime.spans import Tracer
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.service import ProfilingService
from profiling_daemon.service.timeline import TimelineWriter
from protocol.errors import PeerError
from protocol.extension import LIBRARY_INFO, RUN_TOKEN_PREFIX
from protocol.packets import Metadata

_GATHERING_SECONDS = (
    0.02  # the application never wakes us for a span, since that would cost it a system call
)
_MAX_CALLS = 65536  # that wait for the thread; so many means that a context is stuck
_MAX_RUN_TOKENS = 16
_MAX_RUN_TOKEN_SIZE = 64


def _describe_origin() -> str:
    """Names this process's parent and the `run` commands around it, since it may be gone before the daemon looks."""
    words = os.environ.get(RUN_VARIABLE, "").split()
    tokens = [word for word in words if word.isascii() and len(word) <= _MAX_RUN_TOKEN_SIZE]
    runs = [RUN_TOKEN_PREFIX + token for token in tokens[-_MAX_RUN_TOKENS:]]
    return " ".join([*runs, f"parent={os.getppid()}"])


class Agent:
    """`dispatch` may be called from any thread, and the rest only from the agent's own."""

    def __init__(
        self, pid: int, name: str, tracer: Tracer, timeline: TimelineWriter, always_on: bool
    ) -> None:
        software = f"profiling-daemon {__version__}"
        self.metadata = Metadata(
            pid, name, LIBRARY_INFO, hardware=_describe_origin(), software=software
        )
        self.tracer = tracer
        self.always_on = always_on
        self.settled = False  # all that the program has recorded is with the connection, or in the tracer's queue
        self.connection: Connection | None = None
        self.on_drops: Callable[[int], None] = lambda _: None
        self.service = ProfilingService(
            Schedule(time.monotonic_ns), timeline=timeline, dispatch=self.dispatch
        )
        self._calls: deque[Callable[[], object]] = deque()
        self._unreported_drops = 0
        self._bell, self._ear = own_pair()
        self.record_timeline(always_on)

    def dispatch(self, call: Callable[[], object]) -> None:
        if len(self._calls) >= _MAX_CALLS:
            return self.tracer.count_drops(1)
        self._calls.append(call)
        return self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it has been rung already, or we have stopped
            self._bell.send(b"!")

    def record_timeline(self, enabled: bool) -> None:
        self.tracer.enabled = self.service.timeline.enabled = enabled

    def stop_guessing(self) -> None:
        """A runtime that starts on first use records until it knows whether a host wants that. None does."""
        if not self.always_on and self.tracer.enabled:
            self.record_timeline(False)
            self.tracer.queue.clear()

    def refusals(self) -> str:
        backends = self.service.backends.values()
        return "; ".join(
            f"{b.id}: " * (len(backends) > 1) + b.refusal for b in backends if b.refusal
        )

    def take_drops(self) -> int:
        """Those that the timeline has not told of yet."""
        self._count_drops()
        drops, self._unreported_drops = self._unreported_drops, 0
        return drops

    def attach(self, sock: OwnSocket) -> None:
        self.connection = Connection(sock, self)

    def work(self) -> None:
        """Does what is due, and no more, so that a context that is slower than its period starves nothing."""
        for _ in range(len(self._calls)):
            self._calls.popleft()()
        self._count_drops()
        schedule = self.service.schedule
        now = schedule.clock()
        while (due := schedule.next_due) is not None and due <= now:
            schedule.run_one()
        self.talk(Connection.send)

    def wait(self, longest: float) -> bool:
        """Until there is work. True if the host has something to say."""
        if self._ear.lost or self._bell.lost:
            self._ear.close()
            self._bell.close()
            self._bell, self._ear = own_pair()
            return True
        if self.connection and self.connection.sock.lost:
            return True
        poller = select.poll()
        poller.register(self._ear, select.POLLIN)
        if connection := self.connection:
            poller.register(connection.sock, connection.interest)
            if self.tracer.enabled and connection.session:
                longest = min(longest, _GATHERING_SECONDS)
        if (due := self.service.schedule.next_due) is not None:
            longest = min(longest, (due - time.monotonic_ns()) / 1e9)
        events = dict(poller.poll(0 if self._calls else max(0, longest) * 1000))
        if events.pop(self._ear.fileno(), 0):
            with contextlib.suppress(OSError):
                while self._ear.recv(1):
                    pass
        return any(event & ~select.POLLOUT for event in events.values())

    def talk(self, action: Callable[[Connection], None]) -> None:
        try:
            if self.connection:
                action(self.connection)
        except (OSError, PeerError):
            self.hang_up()

    def hang_up(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def close_descriptors(self) -> None:
        """Safe in a forked child: the parent's copies stay open."""
        for sock in (self._bell, self._ear, *([self.connection.sock] if self.connection else [])):
            sock.close()

    def _count_drops(self) -> None:
        if drops := self.tracer.take_drops():
            self._unreported_drops += drops
            self.on_drops(drops)
