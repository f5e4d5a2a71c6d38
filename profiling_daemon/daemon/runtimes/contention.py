"""Samples a process's wait for a core and its throttled time, finely enough to explain a spike.

These two counters are sampled at the clients' period, like any other. But while someone can use
the runtime's timeline they are watched *closely*, every 10 ms, and the clients that follow
timelines get each value. The watch for neighbours, in `shortages.py`, is fed only then.

Most such samples hold next to nothing, so a run of those goes as one:

    read    0   0   0   0   17 ms   0   0 ...
    sent                0   17 ms           0, after 100 ms
"""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator

from profiling_daemon.backends.process import ProcessContext, ProcessCounter
from profiling_daemon.backends.readings import Odometer, close_reread_files
from profiling_daemon.daemon.runtimes.errands import Errand
from profiling_daemon.daemon.runtimes.shortages import ShortageWatch
from profiling_daemon.daemon.runtimes.surroundings import RuntimeSurroundings
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.backend import Backend

_CLOSE_PERIOD_NS = 10_000_000
_QUIET_US = 250  # a sample with less is added to those around it
_LONGEST_QUIET_NS = 100_000_000
# With only the flight recorder listening, the watch ends this long after the last timeline data.
_LINGER_NS = 2 * 10**9
_COUNTERS = (ProcessCounter.WAIT_FOR_A_CORE, ProcessCounter.THROTTLED_TIME)


class Contention:
    """Gives `backend` the values of the two counters that its `context` declares but leaves out."""

    def __init__(
        self,
        surroundings: RuntimeSurroundings,
        source: TimelineSource,
        context: ProcessContext,
        backend: Backend,
    ) -> None:
        self._source = source
        self._context = context
        self._backend = backend
        self._has_flight_recorder = surroundings.config.limits.flight_recorder > 0
        self._errand = Errand(
            surroundings.service.schedule, surroundings.contention_budget, self._sample
        )
        self._shortages: ShortageWatch | None = None
        if surroundings.neighbourhood and context.waits:
            tell = functools.partial(surroundings.clients.report_shortage, source)
            self._shortages = ShortageWatch(
                surroundings.neighbourhood, source.info.id, context.pid, tell
            )
        own_ids = backend.declared.global_ids
        self._uids = {own_ids[counter] for counter in _COUNTERS if counter in own_ids}
        self._odometer = Odometer()
        self._is_close = False
        self._is_resuming = True  # the next reading is the first, or the first after a pause
        self._has_ended = not self._uids
        self._lingers_until = 0
        self._read_at = 0
        self._sent_at = 0  # the time of the last reading that was sent
        self._unsent: dict[int, int] = defaultdict(int)  # the deltas from then up to `_read_at`
        context.on_selection = self.adjust
        self.adjust()

    def note_timeline_data(self) -> None:
        if self._has_flight_recorder:
            self._lingers_until = time.monotonic_ns() + _LINGER_NS
            if not self._is_close:
                self.adjust()

    def adjust(self) -> None:
        """Sets the period by who is listening now."""
        is_followed = self._source.info.timeline and any(
            subscriber.follows_timelines and not self._uids.isdisjoint(subscription.selected)
            for subscriber, subscription in self._backend.subscriptions.items()
        )
        self._is_close = is_followed or time.monotonic_ns() < self._lingers_until
        periods = [self._selected_period_ns(), _CLOSE_PERIOD_NS if self._is_close else 0]
        period_ns = 0 if self._has_ended else min(filter(None, periods), default=0)
        if not period_ns:
            self._send()
            self._is_resuming = True
            close_reread_files()
        self._errand.set_period(period_ns)

    def close(self) -> None:
        """Sends the last values, and samples no more."""
        self._has_ended = True
        self.adjust()
        if self._shortages:
            self._shortages.finish()

    def _selected_period_ns(self) -> int:
        return 0 if self._uids.isdisjoint(self._backend.active) else self._backend.period_us * 1000

    def _sample(self) -> Iterator[None]:
        waits = self._context.waits
        throttling = self._context.throttling
        totals_us: dict[int, int] = {}
        try:
            if self._is_resuming and not self._context.is_alive():
                self.close()
                return
            if waits:
                yield from waits.read()
                totals_us[ProcessCounter.WAIT_FOR_A_CORE] = waits.total_ns // 1000
        except OSError:  # it has gone, or we are out of descriptors
            self._is_resuming = True
            self.adjust()
            return
        # After the waits, so that a stop is never seen later than the wait that it caused.
        if throttling and throttling.read():
            totals_us[ProcessCounter.THROTTLED_TIME] = throttling.total_ns // 1000
        deltas = self._odometer.advance(totals_us)
        now = time.monotonic_ns()
        self._look_for_shortage(now, deltas.get(ProcessCounter.THROTTLED_TIME, 0) * 1000)
        self._take(now, deltas)
        self.adjust()

    def _look_for_shortage(self, now: int, throttled_ns: int) -> None:
        waits = self._context.waits
        longest = waits.take_longest() if waits else None
        if self._shortages and self._is_close and not self._is_resuming:
            self._shortages.observe(self._read_at, now, longest, throttled_ns)

    def _take(self, now: int, deltas: dict[int, int]) -> None:
        """Sends a reading's deltas, or keeps them if they are quiet."""
        if not self._read_at:  # the counts begin here
            self._read_at = now
            self._sent_at = now
            self._backend.counted_since(now, _COUNTERS)
            self._is_resuming = False
            return
        stands_alone = self._is_resuming or sum(deltas.values()) >= _QUIET_US
        if stands_alone:
            self._send()
        if self._is_resuming:
            self._backend.counted_since(self._sent_at, _COUNTERS)
            self._is_resuming = False
        for counter, delta in deltas.items():
            self._unsent[counter] += delta
        self._read_at = now
        longest_ns = min(self._selected_period_ns() or _LONGEST_QUIET_NS, _LONGEST_QUIET_NS)
        ends_a_period = now // longest_ns > self._sent_at // longest_ns
        if stands_alone or ends_a_period:
            self._send()

    def _send(self) -> None:
        if self._unsent:
            self._backend.take(self._read_at, self._unsent.items(), explains_timeline=True)
            self._sent_at = self._read_at
            self._unsent.clear()
