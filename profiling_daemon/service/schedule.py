"""Timers without a thread or a loop: the owner asks when the next is due, and runs it then."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True, slots=True)
class Timer:
    """An action that is due at some time. Times are nanoseconds on the schedule's clock."""

    due: int
    rank: int  # among timers due together, the lowest runs first
    period: int = field(compare=False)  # 0 if it runs only once
    action: Callable[[], None] = field(compare=False)


class Schedule:
    """Keeps timers in order. `wake` is called whenever `next_due` has moved earlier."""

    def __init__(self, clock: Callable[[], int], wake: Callable[[], None] = lambda: None) -> None:
        self.clock = clock
        self._wake = wake
        self._timers: list[Timer] = []  # a heap

    @property
    def next_due(self) -> int | None:
        return self._timers[0].due if self._timers else None

    def after(self, delay_ns: int, action: Callable[[], None]) -> Timer:
        """Runs an action once."""
        return self.at(self.clock() + delay_ns, action)

    def at(self, due: int, action: Callable[[], None]) -> Timer:
        """Runs an action once, at a time on the clock."""
        return self._add(Timer(due, rank=0, period=0, action=action))

    def every(self, period_ns: int, action: Callable[[], None], rank: int = 0) -> Timer:
        """Runs an action on the clock's multiples of the period.

        Lateness therefore never adds up, and timers with equal periods wake together.
        """
        return self._add(Timer(self._next_multiple(period_ns), rank, period_ns, action))

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None:
            self._timers = [other for other in self._timers if other is not timer]
            heapq.heapify(self._timers)

    def run_one(self) -> bool:
        """Runs the earliest timer, if it is due. Returns whether it was."""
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
