"""What one host has selected of one backend, and the values that it has yet to be sent.

A host may want values less often than the backend is sampled, or be too far behind to take them.
Nothing is dropped then: its deltas add up in `pending`, and go out as one value. For example, with
a backend that reports a delta of 1 every 10 ms, a host with a period of 50 ms is sent 5 each time.
"""

from collections.abc import Container, Mapping, Set
from typing import Protocol

from profiling_daemon.service.baselines import encode_baselines
from profiling_daemon.service.sums import Sums, add_values, encode_values
from protocol.extension import UNKNOWN_TIME


class Outlet(Protocol):
    """Where a host's packets go."""

    @property
    def ready(self) -> bool:
        """False while the host is behind. Call `Session.flush` when it has caught up."""

    def write(self, data: bytes) -> None:
        """Queues whole packets, even if the host is behind."""

    def refused(self, backend_id: str, reason: str) -> None:
        """Tells the host why a backend sends no values. An empty reason withdraws the last."""


class Subscriber:
    """What decides when and how a host is sent values. `Session` adds the host's commands."""

    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self.period_us = 0
        self.extended = False  # whether it understands our packets, such as `CountedSince`
        self.follows_timelines = False  # if so, values that explain one are not added up for it
        self.generation = -1  # of the last directory that it was sent
        self.unsent: dict[Subscription, None] = {}  # those with values to send, as an ordered set


class Subscription:
    """One host's selection from one backend, by global id."""

    __slots__ = (
        "baselines",
        "ever_selected",
        "generation",
        "pending",
        "selected",
        "started",
        "subscriber",
    )

    def __init__(self, subscriber: Subscriber, generation: int) -> None:
        self.subscriber = subscriber
        self.generation = generation  # of the first directory with the backend's present counters
        self.selected: set[int] = set()
        # Deltas go on adding up for a counter that is no longer selected, as they do in a runtime.
        self.ever_selected: set[int] = set()
        self.pending: Sums = {}
        # When each pending sum began, unless it simply follows on from the last value sent.
        self.baselines: dict[int, int] = {}
        # Whether a value has been sent since the backend declared its counters.
        self.started = False

    @property
    def has_directory(self) -> bool:
        """Whether the host has been told what these counters' ids mean."""
        return self.generation <= self.subscriber.generation

    def select(self, uids: set[int], deltas: Container[int]) -> None:
        """Changes the selection. Absolute values that are no longer wanted are forgotten."""
        self.pending = {
            uid: total for uid, total in self.pending.items() if uid in uids or uid in deltas
        }
        self.ever_selected |= uids
        self.selected = uids
        if self.pending:
            self.subscriber.unsent[self] = None

    def add(
        self,
        timestamp: int,
        values: Mapping[int, int],
        baselines: Mapping[int, int],
        deltas: Container[int],
    ) -> bool:
        """Adds values to the pending sums. Returns whether any was of interest to the host."""
        wanted = {uid: value for uid, value in values.items() if uid in self.ever_selected}
        if not wanted:
            return False
        for uid, since_ns in baselines.items():
            # A sum begins where its first part does, unless there is a loss inside it.
            if uid in wanted and (uid not in self.pending or since_ns == UNKNOWN_TIME):
                self.baselines[uid] = since_ns
        add_values(self.pending, timestamp, wanted, deltas)
        self.subscriber.unsent[self] = None
        return True

    def send(self) -> None:
        """Sends the pending sums of the selected counters, oldest first."""
        subscriber = self.subscriber
        del subscriber.unsent[self]
        with_baseline = self.selected.intersection(self.baselines)
        baselines = {uid: self.baselines.pop(uid) for uid in with_baseline}
        if baselines and subscriber.extended:
            subscriber.outlet.write(encode_baselines(baselines))
        by_time: dict[int, dict[int, int]] = {}
        for uid in list(self.pending):
            if uid in self.selected:
                total = self.pending.pop(uid)
                by_time.setdefault(total.timestamp, {})[uid] = total.value
        for timestamp in sorted(by_time):
            subscriber.outlet.write(encode_values(timestamp, by_time[timestamp]))
            self.started = True

    def counters_changed(self, uids: Set[int], generation: int) -> None:
        """Forgets the values of all but these counters, which the backend has just declared."""
        self.generation = generation
        self.started = False  # so that no value overtakes the new directory
        self.ever_selected &= uids
        self.pending = {uid: total for uid, total in self.pending.items() if uid in uids}
        self.baselines = {uid: since for uid, since in self.baselines.items() if uid in uids}
        if not self.pending:
            self.subscriber.unsent.pop(self, None)
