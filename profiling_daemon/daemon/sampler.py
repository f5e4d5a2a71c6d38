"""Runs the service's schedule of samples on the event loop."""

import asyncio
import math
import time
from collections.abc import Callable

from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.service.schedule import Schedule

_BUDGET_SECONDS = 0.001  # of sampling, before runtimes are read again


class Sampler:
    """Calls `on_lull` after sampling, if no other sample is due within `lull_seconds`."""

    def __init__(self, lull_seconds: float, on_lull: Callable[[], None]) -> None:
        self.schedule = Schedule(time.monotonic_ns, self._set_timer)
        self._lull_ns = lull_seconds * 1e9
        self._on_lull = on_lull
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._is_sampling = False  # the timer is then set once, at the end

    def _set_timer(self) -> None:
        if self._is_sampling:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        due = self.schedule.next_due
        if due is not None:
            milliseconds = max(0, math.ceil((due - time.monotonic_ns()) / 1e6))
            self._timer = self._loop.call_later(milliseconds / 1000, self._sample)

    def _sample(self) -> None:
        lookout.watch()
        deadline = time.monotonic() + _BUDGET_SECONDS
        self._is_sampling = True
        try:
            while self.schedule.run_one() and time.monotonic() < deadline:
                pass
            if (self.schedule.next_due or 0) > time.monotonic_ns() + self._lull_ns:
                self._on_lull()
        finally:
            self._is_sampling = False
            self._set_timer()
