"""Turns the counter values in a stream into samples.

A `PeriodicCapture` packet holds a time and pairs of an id and a 32-bit value. Three things stand
between that and a `Sample`:

- Ids change. The directory is sent again when a runtime comes or goes, and another daemon numbers
  its counters afresh. So a counter's history follows the `Counter`, and not its id.
- A delta may not fit. It then comes as `MAX_VALUE`, and goes on in further packets with the same
  time. The parts are added up until a smaller value, another time or another packet ends them.
- A connection's first delta is all that the daemon has counted so far. After reconnecting to the
  same daemon we have seen some of that already, and subtract it. If the first connection gave 5
  and 3, and the second opens with 12, the sample is 4.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from profiling_daemon.client.events import Counter, Sample
from protocol.extension import CountedSince, RuntimeInfo
from protocol.packets import MAX_VALUE, CounterClass, CounterDirectory, PeriodicCapture


@dataclass(slots=True)
class _History:
    """What a counter's next sample depends on."""

    counter: Counter
    last_ns: int | None = None  # the time of this connection's last sample
    total: int = 0  # of the deltas from this daemon
    repeated: int = 0  # how much of the next delta we saw before reconnecting
    repeated_until_ns: int | None = None  # when that part ended
    since_ns: int | None = None  # when the next delta began, if the stream has said

    def restart(self, same_daemon: bool) -> None:
        if not same_daemon:
            self.total = 0
            self.repeated_until_ns = None
        elif self.last_ns is not None:
            self.repeated_until_ns = self.last_ns
        self.repeated = self.total
        self.last_ns = None
        self.since_ns = None

    def next_sample(self, timestamp_ns: int, raw: int) -> Sample:
        counter = self.counter
        if not counter.absolute:
            raw = max(0, raw - self.repeated)
            self.repeated = 0
            self.total += raw

        since_ns = self.since_ns
        if since_ns is not None and self.repeated_until_ns is not None:
            since_ns = self.repeated_until_ns
        follows_last = since_ns is None or since_ns == self.last_ns
        interval_ns = None
        if follows_last and self.last_ns is not None and timestamp_ns > self.last_ns:
            interval_ns = timestamp_ns - self.last_ns

        self.last_ns = timestamp_ns
        self.since_ns = None
        self.repeated_until_ns = None
        return Sample(counter, timestamp_ns, _scale(raw, counter.multiplier), interval_ns, since_ns)


class CounterTable:
    """The counters that a stream has declared, and what is needed to read their values.

    A runtime may be announced after the directory that has its counters. So the directory is
    joined with `runtimes` only when the result is needed.
    """

    def __init__(self, runtimes: Mapping[int, RuntimeInfo]) -> None:
        self.sole_runtime: RuntimeInfo | None = None  # owns everything, in a runtime's own stream
        self._runtimes = runtimes
        self._directory = CounterDirectory()
        self._departed_categories: set[str] = set()  # still in the directory, but their owner left
        self._histories: dict[int, _History] = {}  # by id
        self._needs_join = False
        self._partial_sums: dict[int, int] = {}  # of deltas that may go on in the next packet
        self._partial_sums_ns = 0

    @property
    def counters(self) -> list[Counter]:
        return [history.counter for history in self._current_histories().values()]

    def declare(self, directory: CounterDirectory) -> None:
        """Replaces the directory."""
        self._directory = directory
        self._departed_categories = set()
        self._needs_join = True

    def runtimes_changed(self, departed: RuntimeInfo | None = None) -> None:
        """Notes that a runtime has come, changed or departed."""
        if departed:
            self._departed_categories.update(departed.categories)
        self._needs_join = True

    def restart(self, same_daemon: bool) -> None:
        """Prepares for a new connection's first values."""
        for history in self._histories.values():
            history.restart(same_daemon)

    def note_baseline(self, baseline: CountedSince) -> None:
        """Notes when the next delta of some counters began."""
        histories = self._current_histories()
        for uid in baseline.uids:
            history = histories.get(uid)
            if history and not history.counter.absolute:
                history.since_ns = baseline.since_ns

    def read(self, packet: PeriodicCapture) -> list[Sample]:
        """Returns the samples that a packet completes. Undeclared ids are skipped."""
        histories = self._current_histories()
        samples = [] if packet.timestamp == self._partial_sums_ns else self.settle()
        for uid, value in packet.values:
            history = histories.get(uid)
            if history is None:
                continue
            if value == MAX_VALUE and not history.counter.absolute:
                self._partial_sums[uid] = self._partial_sums.get(uid, 0) + value
                self._partial_sums_ns = packet.timestamp
            else:
                earlier_parts = self._partial_sums.pop(uid, 0)
                samples.append(history.next_sample(packet.timestamp, earlier_parts + value))
        return samples

    def settle(self) -> list[Sample]:
        """Returns the deltas that were waiting for a further part.

        Call it before any packet that is not a `PeriodicCapture`, and at the end of the stream.
        """
        samples = []
        while self._partial_sums:
            uid, value = self._partial_sums.popitem()
            samples.append(self._histories[uid].next_sample(self._partial_sums_ns, value))
        return samples

    def _current_histories(self) -> dict[int, _History]:
        if self._needs_join:
            self._needs_join = False
            known = {history.counter: history for history in self._histories.values()}
            self._histories = {}
            for uid, counter in self._join():
                history = known.pop(counter, None) or _History(counter)
                history.counter = counter  # equal, but its `runtime` may be newer
                self._histories[uid] = history
        return self._histories

    def _join(self) -> Iterator[tuple[int, Counter]]:
        """Yields each id in the directory, and the counter that it stands for."""
        directory = self._directory
        owners = {
            category: info for info in self._runtimes.values() for category in info.categories
        }
        device_names = {device.uid: device.name for device in directory.devices}
        set_names = {counter_set.uid: counter_set.name for counter_set in directory.counter_sets}
        for category in directory.categories:
            if category.name in self._departed_categories:
                continue
            owner = owners.get(category.name, self.sole_runtime)
            for record in category.counters:
                for core, uid in enumerate(record.uids):
                    counter = Counter(
                        category=category.name,
                        name=record.name,
                        description=record.description,
                        units=record.units or None,
                        multiplier=record.multiplier,
                        absolute=record.counter_class is CounterClass.ABSOLUTE,
                        device=device_names.get(record.device),
                        counter_set=set_names.get(record.counter_set),
                        core=core if len(record.uids) > 1 else None,
                        runtime_id=owner.id if owner else None,
                        runtime=owner,
                    )
                    yield uid, counter


def _scale(raw: int, multiplier: float) -> float:
    """Applies a multiplier so that whole numbers stay exact, and decimal fractions stay short."""
    if multiplier.is_integer() and abs(multiplier) < 2**53:
        return raw * int(multiplier)
    if 1e-18 < multiplier < 1:
        return raw / (1 / multiplier)  # 9 / 1000 is 0.009, but 9 * 0.001 is 0.009000000000000001
    return raw * multiplier
