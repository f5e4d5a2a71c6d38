"""Timers with no thread or loop of their own: the owner asks when the next is due, and runs it."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True, slots=True)
class Timer:
    due: int
    rank: int  # among timers due together, the lowest runs first
    period: int = field(compare=False)
    action: Callable[[], None] = field(compare=False)


class Schedule:
    """`wake` is called when `next_due` has moved earlier."""

    def __init__(self, clock: Callable[[], int], wake: Callable[[], None] = lambda: None) -> None:
        self.clock = clock
        self._wake = wake
        self._timers: list[Timer] = []

    @property
    def next_due(self) -> int | None:
        return self._timers[0].due if self._timers else None

    def after(self, delay_ns: int, action: Callable[[], None]) -> Timer:
        return self._add(Timer(self.clock() + delay_ns, 0, 0, action))

    def every(self, period_ns: int, action: Callable[[], None], rank: int = 0) -> Timer:
        """Runs on the clock's multiples of the period, so lateness never adds up and equal periods wake together."""
        return self._add(Timer(self._next_multiple(period_ns), rank, period_ns, action))

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None:
            self._timers = [other for other in self._timers if other is not timer]
            heapq.heapify(self._timers)

    def run_one(self) -> bool:
        """Runs the earliest timer, if it is due."""
        if not self._timers or self._timers[0].due > self.clock():
            return False
        timer = heapq.heappop(self._timers)
        if timer.period:
            timer.due = self._next_multiple(timer.period)
            heapq.heappush(self._timers, timer)
        timer.action()
        return True

    def _next_multiple(self, period: int) -> int:
        return (self.clock() // period + 1) * period

    def _add(self, timer: Timer) -> Timer:
        heapq.heappush(self._timers, timer)
        if self._timers[0] is timer:
            self._wake()
        return timer
