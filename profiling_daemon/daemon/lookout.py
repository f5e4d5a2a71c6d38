"""Keeps runtimes' sockets empty while the loop is busy, whatever it is busy with.

Arm NN drops what does not fit its socket, which can fill in 5 ms, and some jobs take 100 ms or
more. So a callback that may be long first calls `lookout.watch()`. Until that turn of the loop
ends, a timer signal interrupts it every millisecond, and has each socket that holds bytes move them
into memory. Afterwards the sockets pass those on, in order.

    loop      |-- restating 4,000 names ------------------|-- passing on --|  asleep, no timer
    signal        ^rescue   ^rescue   ^rescue   ^rescue

The signal's handler runs between any two bytecodes of the job, so it must touch nothing that a job
uses. It cannot interrupt one call into C, so jobs handle megabytes in pieces, and `collector.py`
puts off full garbage collections.
"""

import asyncio
import contextlib
import select
import signal
from collections.abc import Callable, Iterator
from typing import Protocol

_INTERVAL_SECONDS = 0.001


class Watched(Protocol):
    def rescue(self) -> bool:
        """Moves what the socket holds into memory, and says whether it moved any.

        Called from the signal's handler.
        """

    def catch_up(self) -> bool:
        """Passes on some of what was rescued, and says whether that was all.

        Called from the loop.
        """


class Lookout:
    """A process has one timer signal, and so one of these."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._after_turn: Callable[[], None] = lambda: None
        self._sockets: dict[int, Watched] = {}
        # Unlike epoll, poll adds nothing to the cost of a runtime's writes.
        self._poll = select.poll()
        self._behind: dict[Watched, None] = {}
        self._watching = False

    @contextlib.contextmanager
    def on_duty(self, after_turn: Callable[[], None]) -> Iterator[None]:
        """Lets `watch` work, and calls `after_turn` after each turn that was watched."""
        signal.signal(signal.SIGALRM, self._interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        self._loop = asyncio.get_running_loop()
        self._after_turn = after_turn
        try:
            yield
        finally:
            self._loop = None
            self._disarm()

    def add(self, fd: int, watched: Watched) -> None:
        self._sockets[fd] = watched
        self._poll.register(fd, select.POLLIN)

    def discard(self, fd: int) -> None:
        if fd in self._sockets:
            self._poll.unregister(fd)
            del self._sockets[fd]

    def watch(self) -> None:
        """Covers the rest of this turn of the loop, since short callbacks add up to a pause too."""
        if self._loop and not self._watching:
            self._watching = True
            self._loop.call_soon(self._end_turn)
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL_SECONDS)

    def _interrupt(self, *_: object) -> None:
        if not self._watching:
            return
        self._rescue_all()
        # Set anew each time, so that the handler never interrupts itself,
        # and the job always gets its millisecond.
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL_SECONDS)

    def _rescue_all(self) -> None:
        for fd, _events in self._poll.poll(0):
            watched = self._sockets[fd]
            if watched.rescue():
                self._behind[watched] = None

    def _end_turn(self) -> None:
        self._disarm()
        if self._behind:  # the turns that catch up are too short for the timer
            self._rescue_all()
        behind = self._behind
        self._behind = {}
        for watched in behind:
            if not watched.catch_up():
                self._behind[watched] = None
        self._after_turn()

    def _disarm(self) -> None:
        self._watching = False
        signal.setitimer(signal.ITIMER_REAL, 0)


lookout = Lookout()
