"""Repeats readings whose cost is not ours to choose, such as one for each of a program's threads.

An *errand* is a generator, run once a period. It yields wherever it may be paused, and gives way
to the loop after each millisecond. Errands share a budget of CPU time in equal parts. One that has
spent its part skips periods, so a great many threads or programs make samples rarer, and never make
the daemon a burden.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from profiling_daemon.service.schedule import Schedule, Timer

_SLICE_NS = 1_000_000
_SAVED_NS = 2 * 10**9  # an errand may save up its part of the budget for this long


@dataclass(slots=True)
class Budget:
    """The part of one core that some errands may use together."""

    share: float
    errands: int = 0  # that are running


class Errand:
    """Runs `job` once a period, for as long as it has a period."""

    def __init__(
        self, schedule: Schedule, budget: Budget, job: Callable[[], Iterator[None]]
    ) -> None:
        self.period_ns = 0
        self._schedule = schedule
        self._budget = budget
        self._job = job
        self._steps: Iterator[None] | None = None  # of the round that is under way
        self._timer: Timer | None = None
        self._paid_at = 0  # when the budget will have covered all that it has spent

    def set_period(self, period_ns: int) -> None:
        """0 stops it. A start or a shorter period takes effect at once, if the budget allows."""
        before_ns = self.period_ns
        self.period_ns = period_ns
        self._budget.errands += bool(period_ns) - bool(before_ns)
        if not period_ns:
            self._steps = None
            self._cancel_timer()
        elif not self._steps and (not before_ns or period_ns < before_ns):
            self._run_at(self._paid_at)

    def _run(self) -> None:
        self._timer = None
        steps = self._steps = self._steps or self._job()
        started_at = self._schedule.clock()
        cpu_before_ns = time.thread_time_ns()
        share = self._budget.share / self._budget.errands
        for _ in steps:
            if self._schedule.clock() - started_at >= _SLICE_NS:
                break
        else:
            self._steps = None
        cost_ns = time.thread_time_ns() - cpu_before_ns
        self._paid_at = max(self._paid_at, started_at - _SAVED_NS) + round(cost_ns / share)

        if self._steps:
            self._run_at(started_at)
        elif self.period_ns:
            # On a multiple of the period, so that all errands and samples share their wake-ups.
            earliest = max(self._paid_at, self._schedule.clock())
            self._run_at((earliest // self.period_ns + 1) * self.period_ns)

    def _run_at(self, due: int) -> None:
        self._cancel_timer()
        self._timer = self._schedule.at(max(due, self._schedule.clock()), self._run)

    def _cancel_timer(self) -> None:
        self._schedule.cancel(self._timer)
        self._timer = None
