"""Runs a `Lifecycle` on the event loop: gives it the time, and keeps its one timer."""

import asyncio
from collections.abc import Callable

from profiling_daemon.daemon.runtimes.events import Effect, Event, Signal
from profiling_daemon.daemon.runtimes.lifecycle import Lifecycle


class Driver:
    """Passes each event to the lifecycle, and each effect to `carry_out`.

    `read` must pass on all that the runtime has sent. It is called before a timer expires, since it
    may be the daemon that is late, and not the runtime.
    """

    def __init__(
        self, lifecycle: Lifecycle, carry_out: Callable[[Effect], None], read: Callable[[], None]
    ) -> None:
        self.lifecycle = lifecycle
        self._carry_out = carry_out
        self._read = read
        self._loop = asyncio.get_running_loop()
        # For a time that is close or past, uvloop gives a plain handle, which has no `when`.
        self._timer: asyncio.Handle | None = None
        self._timer_due: float | None = None
        self._keeps_time = False

    def start_timers(self) -> None:
        self._keeps_time = True
        self._set_timer()

    def stop_timers(self) -> None:
        self._keeps_time = False
        self._set_timer()

    def tell(self, event: Event) -> None:
        """Has the lifecycle handle an event, and does what follows from it."""
        self._handle(event, self._loop.time())

    def _handle(self, event: Event, now: float) -> None:
        try:
            for effect in self.lifecycle.handle(event, now):
                self._carry_out(effect)
        except Exception:
            # While a `Send` has no answer, nothing else is sent, and so nothing could be undone.
            self.lifecycle.handle(Signal.SOCKET_FULL, now)
            raise
        finally:
            self._set_timer()

    def _set_timer(self) -> None:
        due = self.lifecycle.next_timer if self._keeps_time else None
        if self._timer and self._timer_due != due:
            self._timer.cancel()
            self._timer = None
        if self._timer is None and due is not None:
            self._timer = self._loop.call_at(due, self._expire)
            self._timer_due = due

    def _expire(self) -> None:
        self._timer = None
        before_reading = self._loop.time()
        self._read()
        if self._keeps_time:
            self._handle(Signal.TIMER, before_reading)
