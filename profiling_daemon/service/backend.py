"""Samples one context on behalf of every host, and passes its values on.

A context takes one selection and one period, but each host has its own. So the context is asked
for the union of the selections at the shortest period (`apply_selections`), and each report is
shared out (`take`). A host that wants exactly that, and keeps up, gets the one encoded packet as
it is. For the others, values add up in their subscriptions.

    host A: frames every 10 ms            context: frames and load every 10 ms
    host B: frames and load every 50 ms   A gets each `frames`; B their sum, and the last `load`

The backend also keeps a total of each counter, so that a host which comes late is sent everything
counted so far in its first delta.
"""

import operator
from collections.abc import Callable, Iterable
from numbers import Integral

from profiling_daemon.errors import RefusalError
from profiling_daemon.service.baselines import Baselines, encode_baselines
from profiling_daemon.service.catalog import Listing
from profiling_daemon.service.context import BackendContext, CounterValues
from profiling_daemon.service.ids import CounterIdMap
from profiling_daemon.service.schedule import Schedule, Timer
from profiling_daemon.service.subscription import Subscriber, Subscription
from profiling_daemon.service.sums import MAX_DELTA, Sum, Sums, add_values, encode_values
from protocol.extension import UNKNOWN_TIME
from protocol.packets import MAX_VALUE

# Counters that were declared this recently have built up nothing worth a sample of its own.
_JUST_DECLARED_NS = 100_000_000


class Backend:
    """The service's record of one context. Ids are global, unless they are called `own`.

    `on_values` is given every packet of values, whether or not a host wants it.
    """

    def __init__(
        self,
        context: BackendContext,
        *,
        id: str,
        prefix: str,
        owner: object,
        ids: CounterIdMap,
        schedule: Schedule,
        on_values: Callable[["Backend", bytes], None],
    ) -> None:
        self.context = context
        self.id = id
        self.prefix = prefix  # of its categories' names
        self.owner = owner  # the program that it belongs to, or None for the machine
        self.declared = Listing()
        self.subscriptions: dict[Subscriber, Subscription] = {}
        self.active: frozenset[int] = frozenset()  # the counters that are being sampled
        self.period_us = 0
        self.refusal = ""  # why no values come
        self.fault: Exception | None = None  # the last thing that it raised, other than a refusal
        self.timeline_enabled = False
        self._ids = ids
        self._schedule = schedule
        self._on_values = on_values
        self._generation = 0  # of the first directory that listed its present counters
        self._declared_ns = 0
        self._deltas: set[int] = set()
        self._totals: Sums = {}
        self._baselines = Baselines()
        # What the context was last asked for, even if it then failed.
        self._requested_period_us = 0
        self._requested: frozenset[int] = frozenset()
        self._failed = False
        self._poll_timer: Timer | None = None
        self._no_poll_before_ns = 0

    # The context's counters and faults

    def declare(self, declared: Listing, generation: int) -> None:
        """Adopts the context's new counters, and forgets the values of those that have gone."""
        self.declared = declared
        self._generation = generation
        self._declared_ns = self._schedule.clock()
        since_ns = self.context.counting_since_ns
        if since_ns is None:
            since_ns = self._declared_ns
        deltas = declared.delta_ids()
        self._baselines.declare(self._deltas, deltas, since_ns)
        self._deltas = deltas
        uids = set(declared.global_ids.values())
        self._totals = {uid: total for uid, total in self._totals.items() if uid in uids}
        for subscription in self.subscriptions.values():
            subscription.counters_changed(uids, generation)

    def guard(self, call: Callable[[], object]) -> None:
        """Makes a call into the context. If it raises, sampling stops until selections change."""
        try:
            call()
        except RefusalError as refusal:
            self._fail(str(refusal))
        except Exception as error:
            self.fault = error
            self._fail(f"{type(error).__name__}: {error}")

    def set_refusal(self, reason: str) -> None:
        """Tells the hosts that have selected a counter why no values come. "" withdraws that."""
        if reason == self.refusal:
            return
        self.refusal = reason
        self._baselines.note_pause(self._deltas, self._totals)
        for subscriber, subscription in self.subscriptions.items():
            if subscription.selected:
                subscriber.outlet.refused(self.id, reason)

    def _fail(self, reason: str) -> None:
        self._stop_sampling()
        self._failed = True
        self.set_refusal(reason)

    # Selections

    def select(self, subscriber: Subscriber, uids: set[int]) -> None:
        """Replaces one host's selection. It takes effect with `apply_selections`."""
        if subscriber not in self.subscriptions:
            if not uids:
                return
            self.subscriptions[subscriber] = Subscription(subscriber, self._generation)
        subscription = self.subscriptions[subscriber]
        if uids and not subscription.selected and self.refusal:
            subscriber.outlet.refused(self.id, self.refusal)
        self._start_from_totals(subscription, uids - subscription.ever_selected)
        subscription.select(uids, self._deltas)

    def apply_selections(self) -> None:
        """Asks the context for all selected counters at the shortest period, if that is news."""
        selecting = [each for each in self.subscriptions.values() if each.selected]
        wanted = frozenset(uid for each in selecting for uid in each.selected)
        period_us = min((each.subscriber.period_us for each in selecting), default=0)
        if self.context.longest_period_us:
            period_us = min(period_us, self.context.longest_period_us)
        if period_us != self._requested_period_us or wanted != self._requested:
            self._requested_period_us = period_us
            self._requested = wanted
            self._start_sampling(period_us, wanted)

    def forget_sent(self, subscriber: Subscriber) -> None:
        """Takes what a host was sent out of the totals, so that its successor does not get it too.

        This is for a service with one host at a time, as in a program.
        """
        subscription = self.subscriptions.get(subscriber)
        if subscription is None:
            return
        sent = subscription.ever_selected & self._deltas
        self._baselines.note_pause(sent, self._totals)
        for uid in sent:
            self._baselines.of_totals[uid] = subscription.baselines.get(uid, UNKNOWN_TIME)
            self._totals.pop(uid, None)
        for uid, unsent in subscription.pending.items():
            self._totals[uid] = Sum(unsent.timestamp, unsent.value)

    def _start_from_totals(self, subscription: Subscription, uids: set[int]) -> None:
        """Gives newly selected counters all that they have reported, unless it is too much."""
        for uid in uids & self._totals.keys():
            total = self._totals[uid]
            if total.value > MAX_DELTA:
                continue
            subscription.pending[uid] = Sum(total.timestamp, total.value)
            if uid in self._deltas:
                subscription.baselines[uid] = self._baselines.of_totals.get(uid, UNKNOWN_TIME)

    # Sampling

    def poll(self) -> None:
        """Asks the context for its values now, if it is being polled at all."""
        if self._poll_timer:
            self.guard(lambda: self.take_reports(self.context.report_counter_values()))

    def _start_sampling(self, period_us: int, wanted: frozenset[int]) -> None:
        was_idle = not self.active
        # A delta may also cover more than a period if the period has just become shorter.
        following_on = self.active if period_us >= self.period_us else frozenset()
        self._baselines.note_pause((self._deltas & wanted) - following_on, self._totals)
        self._stop_sampling()
        # An absolute value that is no longer sampled would go stale.
        self._totals = {
            uid: total
            for uid, total in self._totals.items()
            if uid in wanted or uid in self._deltas
        }
        if self._failed:
            self._failed = False
            self.set_refusal("")
        self.period_us = period_us
        self.active = wanted
        own_ids = sorted(self._ids.backend_id(uid).own_id for uid in wanted)
        self.guard(lambda: self.context.activate_counters(period_us, own_ids))
        if self.active and self.context.polled:
            self._poll_timer = self._schedule.every(period_us * 1000, self._poll_when_due)
            if was_idle and self.context.sampled_at_once:
                self._poll_at_once()

    def _stop_sampling(self) -> None:
        self._schedule.cancel(self._poll_timer)
        self._poll_timer = None
        self._no_poll_before_ns = 0
        self.period_us = 0
        self.active = frozenset()

    def _poll_at_once(self) -> None:
        """Gives what built up while nobody watched a sample of its own."""
        now = self._schedule.clock()
        # The rate over less than half a period would be mere noise.
        self._no_poll_before_ns = now + self.period_us * 1000 // 2
        if now - self._declared_ns > _JUST_DECLARED_NS:
            self.poll()

    def _poll_when_due(self) -> None:
        if self._schedule.clock() >= self._no_poll_before_ns:
            self.poll()

    # Values

    def counted_since(self, since_ns: int, own_ids: Iterable[int]) -> None:
        """Notes when the next deltas of these counters began, as a runtime has stated it."""
        uids = self._deltas.intersection(map(self.declared.global_ids.get, own_ids))
        self._baselines.set_next(uids, since_ns)

    def values_lost(self) -> None:
        """Notes that some values never arrived, so that their time does not count toward a rate."""
        self._baselines.note_loss(self._schedule.clock())

    def take_reports(self, reports: Iterable[CounterValues]) -> None:
        """Checks a context's reports and passes them on. Raises if one would be shown wrongly."""
        for report in reports:
            values = [(own_id, operator.index(value)) for own_id, value in report.values.items()]
            for own_id, value in values:
                is_delta = self._ids.global_id(self.id, own_id) in self._deltas
                highest = MAX_DELTA if is_delta else MAX_VALUE
                if not 0 <= value <= highest:
                    raise ValueError(
                        f"{value} is out of range for counter {own_id}; "
                        "declare a multiplier that fits it"
                    )
            timestamp = report.timestamp_ns or self._schedule.clock()
            if not isinstance(timestamp, Integral) or not 0 <= timestamp < 1 << 63:
                raise ValueError(
                    f"{timestamp!r} is no timestamp; take one from time.monotonic_ns()"
                )
            self.take(int(timestamp), values)

    def take(
        self, timestamp: int, own_values: Iterable[tuple[int, int]], explains_timeline: bool = False
    ) -> None:
        """Passes on values that are known to be in range, skipping ids that were not declared.

        With `explains_timeline` they come at a pace of their own. A host that follows timelines
        then gets each at once, whatever its period, and any other host gets their sum.

        Every value in the daemon goes through here, once for each host, so keep it cheap.
        """
        global_ids = self.declared.global_ids
        deltas = self._deltas
        values: dict[int, int] = {}
        for own_id, value in own_values:
            uid = global_ids.get(own_id)
            if uid is None:
                continue
            if uid in values and uid in deltas:
                values[uid] += value
            else:
                values[uid] = value
        if not values:
            return
        baselines = self._baselines.take(values, deltas, self._totals)
        add_values(self._totals, timestamp, values, deltas)
        packet = encode_values(timestamp, values)
        self._on_values(self, encode_baselines(baselines) + packet if baselines else packet)

        # Comparing sets would be most of the cost of many hosts. Every selection is a part of the
        # active counters, so one of the same size has them all.
        uids = values.keys()
        full_size = len(self.active) if uids <= self.active else None
        for subscriber, subscription in self.subscriptions.items():
            if explains_timeline:
                wants_each = subscriber.follows_timelines
                up_to_date = subscription.started and uids.isdisjoint(subscription.pending)
            else:
                wants_each = subscriber.period_us <= self.period_us
                up_to_date = subscription.started and not subscription.pending
            if (
                wants_each
                and up_to_date
                and not baselines
                and (len(subscription.selected) == full_size or uids <= subscription.selected)
                and subscriber.outlet.ready
            ):
                subscriber.outlet.write(packet)
            elif subscription.add(timestamp, values, baselines, deltas):
                # A first value does not wait for the host's period. Nor does a delta with a
                # baseline, or what is counted later would be added to it.
                due = wants_each or not subscription.started or baselines
                if due and subscriber.outlet.ready and subscription.has_directory:
                    subscription.send()
