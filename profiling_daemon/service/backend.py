"""One registered context: what it has been asked for, and what it has reported."""

import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING

from profiling_daemon.errors import RefusalError
from profiling_daemon.service.baselines import Baselines, Sums, encode_baselines
from profiling_daemon.service.catalog import Entry
from profiling_daemon.service.context import BackendContext, CounterStatus, CounterValues
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.schedule import Timer
from profiling_daemon.service.timeline import TimelineWriter
from protocol.codec import encode_capture
from protocol.extension import UNKNOWN_TIME
from protocol.packets import MAX_VALUE

if TYPE_CHECKING:
    from profiling_daemon.service.service import ProfilingService
    from profiling_daemon.service.session import Session

MAX_DELTA = MAX_VALUE << 12  # in one report, which then takes 4096 captures
_FRESH_NS = 100_000_000  # counters that were declared this recently have built up nothing worth a sample of its own


def encode_values(timestamp: int, values: Mapping[int, int]) -> bytes:
    """A sum that a u32 cannot hold goes out as several captures with one timestamp."""
    if values and max(values.values()) <= MAX_VALUE:
        return encode_capture(timestamp, values.items())
    parts = []
    while values:
        times = max(1, min(values.values()) // MAX_VALUE)
        parts.append(
            times
            * encode_capture(
                timestamp, [(uid, min(value, MAX_VALUE)) for uid, value in values.items()]
            )
        )
        values = {
            uid: rest for uid, value in values.items() if (rest := value - times * MAX_VALUE) > 0
        }
    return b"".join(parts)


class Watch:
    """One session's interest in one backend."""

    __slots__ = ("baselines", "known", "pending", "selected", "served")

    def __init__(self) -> None:
        self.selected: set[int] = set()
        self.known: set[int] = (
            set()
        )  # ever selected: deltas build up for these, as they do in a runtime
        self.pending: Sums = {}
        self.baselines: dict[
            int, int
        ] = {}  # when those pending sums began that do not follow on from the last sent
        self.served = False

    def note_baselines(self, baselines: Mapping[int, int]) -> None:
        """For deltas that are about to be added to `pending`. A sum begins where its first part does."""
        for uid, since_ns in baselines.items():
            if uid in self.known and (uid not in self.pending or since_ns == UNKNOWN_TIME):
                self.baselines[uid] = since_ns


class Backend:
    """Implements `BackendService`."""

    def __init__(
        self,
        service: "ProfilingService",
        context: BackendContext,
        id: str,
        prefix: str,
        owner: object,
    ) -> None:
        self.context = context
        self.id = id
        self.prefix = prefix  # of its categories' names
        self.owner = owner  # what a session's scope is tested against; None is in every scope
        self.entry = Entry()
        self.deltas: set[int] = set()
        self.generation = 0  # of the first directory that listed its present counters
        self.totals: Sums = {}
        self.baselines = Baselines()
        self.watches: dict[Session, Watch] = {}
        self.active: frozenset[int] = frozenset()
        self.period_us = 0
        self.refusal = ""
        self.fault: Exception | None = None  # the last thing that it raised, other than a refusal
        self.timeline_enabled = False
        self._service = service
        self._requested: tuple[int, frozenset[int]] = (0, frozenset())
        self._timer: Timer | None = None
        self._failed = False
        self._declared_at = 0
        self._next_poll_after = 0

    @property
    def declared(self) -> Entry:
        return self.entry

    @property
    def profiling_enabled(self) -> bool:
        return bool(self._service.sessions)

    @property
    def timeline(self) -> TimelineWriter:
        return self._service.timeline

    @property
    def guids(self) -> GuidGenerator:
        return self._service.timeline.guids

    def push(self, values: CounterValues) -> None:
        stamped = CounterValues(
            dict(values.values), values.timestamp_ns or self._service.schedule.clock()
        )
        self._service.dispatch(lambda: self.guard(lambda: self._take_checked([stamped])))

    def counter_status(self, counter_id: int) -> CounterStatus:
        global_id = self._service.catalog.ids.global_id(self.id, counter_id)
        enabled = global_id in self.active
        return CounterStatus(counter_id, global_id, enabled, self.period_us if enabled else 0)

    def active_counters(self) -> list[CounterStatus]:
        return [
            self.counter_status(own)
            for own, uid in self.entry.global_ids.items()
            if uid in self.active
        ]

    def counters_changed(self) -> None:
        self._service.dispatch(lambda: self.guard(lambda: self._service.register(self)))

    def refuse(self, reason: str) -> None:
        self._service.dispatch(lambda: self._set_refusal(str(reason)))

    def declare_deltas(self, deltas: set[int]) -> None:
        self._declared_at = self._service.schedule.clock()
        since_ns = self.context.counting_since_ns
        self.baselines.declare(
            self.deltas, deltas, self._declared_at if since_ns is None else since_ns
        )
        self.deltas = deltas

    def counted_since(self, since_ns: int, own_ids: Iterable[int]) -> None:
        """A runtime's word on when its next deltas began."""
        uids = self.deltas.intersection(map(self.entry.global_ids.get, own_ids))
        self.baselines.state(uids, since_ns)

    def values_lost(self) -> None:
        """Some of its values never arrived, so the time that they covered must not count toward a rate."""
        self.baselines.lose(self._service.schedule.clock())

    def guard(self, call: Callable[[], object]) -> None:
        """A context's fault stops its own sampling until its selection changes, and touches nothing else."""
        try:
            call()
        except Exception as error:
            self._stop()
            self._failed = True
            self.fault = self.fault if isinstance(error, RefusalError) else error
            self._set_refusal(
                str(error)
                if isinstance(error, RefusalError)
                else f"{type(error).__name__}: {error}"
            )

    def route(self) -> None:
        """Asks the context for the union of all selections at the shortest period, unless it was asked already."""
        watches = {session: watch for session, watch in self.watches.items() if watch.selected}
        wanted = frozenset(uid for watch in watches.values() for uid in watch.selected)
        period = min((session.period_us for session in watches), default=0)
        period = min(period, self.context.longest_period_us or period)
        if (period, wanted) == self._requested:
            return
        self._requested = period, wanted
        was_idle = not self.active
        uninterrupted = self.active if period >= self.period_us else frozenset()
        self.baselines.interrupt((self.deltas & wanted) - uninterrupted, self.totals)
        self._stop()
        self.totals = {
            uid: total for uid, total in self.totals.items() if uid in wanted or uid in self.deltas
        }
        if self._failed:
            self._failed = False
            self._set_refusal("")
        self.period_us, self.active = period, wanted
        own_ids = sorted(self._service.catalog.ids.backend_id(uid)[1] for uid in wanted)
        self.guard(lambda: self.context.activate_counters(period, own_ids))
        if self.active and self.context.polled:
            self._timer = self._service.schedule.every(period * 1000, self._poll_when_due)
            if was_idle and self.context.sampled_at_once:
                self._poll_at_once()

    def poll(self) -> None:
        if self._timer:
            self.guard(lambda: self._take_checked(self.context.report_counter_values()))

    def take(self, timestamp: int, own_values: Iterable[tuple[int, int]]) -> None:
        """Delivers values that are known to be in range. Ids that the backend does not declare are skipped."""
        ids, deltas = self.entry.global_ids, self.deltas
        values: dict[int, int] = {}
        for own, value in own_values:
            if (uid := ids.get(own)) is not None:
                values[uid] = values.get(uid, 0) + value if uid in deltas else value
        if not values:
            return
        baselines = self.baselines.take(values, deltas, self.totals)
        self._add(self.totals, timestamp, values)
        packet = encode_values(timestamp, values)
        self._service.on_values(self, encode_baselines(baselines) + packet if baselines else packet)
        # Comparing each session's set would be most of the cost of a crowd. Each is part of the active ones.
        uids = values.keys()
        whole = len(self.active) if uids <= self.active else -1
        for session, watch in self.watches.items():
            # A delta with a baseline goes out at once, or what is counted later would be added to it.
            prompt = session.period_us <= self.period_us or not watch.served or bool(baselines)
            wants_all = len(watch.selected) == whole or uids <= watch.selected
            if (
                prompt
                and wants_all
                and watch.served
                and not (watch.pending or baselines)
                and session.outlet.ready
            ):
                session.outlet.write(packet)
            elif wanted := {uid: value for uid, value in values.items() if uid in watch.known}:
                watch.note_baselines(baselines)
                self._add(watch.pending, timestamp, wanted)
                session.owe(self, prompt)

    def add_history(self, watch: Watch, uids: set[int]) -> None:
        """For a first delta. A total that would take more than 4096 captures to send is left out."""
        for uid in uids & self.totals.keys():
            if self.totals[uid][1] <= MAX_DELTA:
                watch.pending[uid] = self.totals[uid]
                if uid in self.deltas:
                    watch.baselines[uid] = self.baselines.of_totals.get(uid, UNKNOWN_TIME)

    def forget_sent(self, session: "Session") -> None:
        """For a runtime's sole host, whose successor must not be sent the same deltas again."""
        if watch := self.watches.get(session):
            sent = watch.known & self.deltas
            self.baselines.interrupt(sent, self.totals)
            for uid in sent:
                self.baselines.of_totals[uid] = watch.baselines.get(uid, UNKNOWN_TIME)
            self.totals = {
                uid: total for uid, total in self.totals.items() if uid not in sent
            } | watch.pending

    def _poll_at_once(self) -> None:
        """Sets what built up unwatched apart. Half a period passes before the next, whose rate would be mere noise."""
        now = self._service.schedule.clock()
        self._next_poll_after = now + self.period_us * 1000 // 2
        if now - self._declared_at > _FRESH_NS:
            self.poll()

    def _poll_when_due(self) -> None:
        if self._service.schedule.clock() >= self._next_poll_after:
            self.poll()

    def _add(self, sums: Sums, timestamp: int, values: Mapping[int, int]) -> None:
        for uid, value in values.items():
            sums[uid] = (
                timestamp,
                (sums[uid][1] + value if uid in sums and uid in self.deltas else value),
            )

    def _take_checked(self, reports: Iterable[CounterValues]) -> None:
        for report in reports:
            values = [(own, operator.index(value)) for own, value in report.values.items()]
            for own, value in values:
                is_delta = self._service.catalog.ids.global_id(self.id, own) in self.deltas
                if not 0 <= value <= (MAX_DELTA if is_delta else MAX_VALUE):
                    raise ValueError(
                        f"{value} is out of range for counter {own}; declare a multiplier that fits it"
                    )
            timestamp = report.timestamp_ns or self._service.schedule.clock()
            if not isinstance(timestamp, Integral) or not 0 <= timestamp < 1 << 63:
                raise ValueError(
                    f"{timestamp!r} is no timestamp; take one from time.monotonic_ns()"
                )
            self.take(int(timestamp), values)

    def _stop(self) -> None:
        self._service.schedule.cancel(self._timer)
        self._timer, self.period_us, self.active = None, 0, frozenset()
        self._next_poll_after = 0

    def _set_refusal(self, reason: str) -> None:
        if reason != self.refusal:
            self.refusal = reason
            self.baselines.interrupt(self.deltas, self.totals)
            for session, watch in self.watches.items():
                if watch.selected:
                    session.outlet.refused(self.id, reason)
