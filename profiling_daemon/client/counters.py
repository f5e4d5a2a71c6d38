"""Turns captures into samples, across directory changes and reconnections."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from profiling_daemon.client.events import Counter, Sample
from protocol.extension import CountedSince, RuntimeInfo
from protocol.packets import MAX_VALUE, CounterClass, CounterDirectory, PeriodicCapture


@dataclass(slots=True)
class _Track:
    counter: Counter
    timestamp: int | None = None
    total: int = 0  # of the deltas from this daemon
    repeated: int = 0  # how much of the next delta we were told before reconnecting
    repeated_until: int | None = None  # and when that part ended
    since_ns: int | None = None  # when the next delta began, if the stream has said


class CounterTable:
    """A runtime's categories may be announced after the directory, so the two are joined only when needed."""

    def __init__(self, runtimes: Mapping[int, RuntimeInfo]) -> None:
        self.sole_runtime: RuntimeInfo | None = None  # owns everything, in a runtime's own stream
        self._runtimes = runtimes
        self._directory = CounterDirectory()
        self._departed: set[str] = set()
        self._tracks: dict[int, _Track] = {}
        self._stale = False
        self._unfinished: dict[int, int] = {}  # sums that may go on in the next capture
        self._unfinished_at = 0

    @property
    def counters(self) -> list[Counter]:
        return [track.counter for track in self._current().values()]

    def declare(self, directory: CounterDirectory) -> None:
        self._directory, self._departed, self._stale = directory, set(), True

    def runtimes_changed(self, departed: RuntimeInfo | None = None) -> None:
        self._departed.update(departed.categories if departed else ())
        self._stale = True

    def restart(self, same_daemon: bool) -> None:
        """A connection's first delta holds all that the daemon has sampled, some of which we may have seen."""
        for track in self._tracks.values():
            if not same_daemon:
                track.total = 0
                track.repeated_until = None
            elif track.timestamp is not None:
                track.repeated_until = track.timestamp
            track.repeated = track.total
            track.timestamp = None
            track.since_ns = None

    def note_baseline(self, baseline: CountedSince) -> None:
        tracks = self._current()
        for uid in baseline.uids:
            if uid in tracks and not tracks[uid].counter.absolute:
                tracks[uid].since_ns = baseline.since_ns

    def read(self, capture: PeriodicCapture) -> Iterator[Sample]:
        tracks = self._current()
        if capture.timestamp != self._unfinished_at:
            yield from self.settle()
        for uid, value in capture.values:
            if (track := tracks.get(uid)) is None:
                continue
            if value == MAX_VALUE and not track.counter.absolute:
                self._unfinished[uid] = self._unfinished.get(uid, 0) + value
                self._unfinished_at = capture.timestamp
            else:
                yield _sample(track, capture.timestamp, value + self._unfinished.pop(uid, 0))

    def settle(self) -> Iterator[Sample]:
        """Call it before any packet that is not a capture, and at the end."""
        while self._unfinished:
            uid, value = self._unfinished.popitem()
            yield _sample(self._tracks[uid], self._unfinished_at, value)

    def _current(self) -> dict[int, _Track]:
        if self._stale:
            known = {track.counter: track for track in self._tracks.values()}
            self._tracks, self._stale = {}, False
            for uid, counter in self._resolve():
                self._tracks[uid] = track = known.pop(counter, None) or _Track(counter)
                track.counter = counter
        return self._tracks

    def _resolve(self) -> Iterator[tuple[int, Counter]]:
        directory = self._directory
        owners = {
            category: info for info in self._runtimes.values() for category in info.categories
        }
        devices = {device.uid: device.name for device in directory.devices}
        sets = {group.uid: group.name for group in directory.counter_sets}
        for category in directory.categories:
            owner = owners.get(category.name, self.sole_runtime)
            for record in () if category.name in self._departed else category.counters:
                for core, uid in enumerate(record.uids):
                    counter = Counter(
                        category.name,
                        record.name,
                        record.description,
                        record.units or None,
                        record.multiplier,
                        record.counter_class is CounterClass.ABSOLUTE,
                        devices.get(record.device),
                        sets.get(record.counter_set),
                        core if len(record.uids) > 1 else None,
                        owner.id if owner else None,
                        owner,
                    )
                    yield uid, counter


def _sample(track: _Track, timestamp: int, raw: int) -> Sample:
    counter, last = track.counter, track.timestamp
    if not counter.absolute:
        raw, track.repeated = max(0, raw - track.repeated), 0
        track.total += raw
    since_ns = track.since_ns
    if since_ns is not None and track.repeated_until is not None:
        since_ns = track.repeated_until
    track.timestamp = timestamp
    track.since_ns = None
    track.repeated_until = None
    follows_on = since_ns is None or since_ns == last
    interval = timestamp - last if follows_on and last is not None and timestamp > last else None
    return Sample(counter, timestamp, scale(raw, counter.multiplier), interval, since_ns)


def scale(raw: int, multiplier: float) -> float:
    """Whole numbers stay exact, and 9 thousandths are 0.009, not 0.009000000000000001."""
    if multiplier.is_integer() and abs(multiplier) < 2**53:
        return raw * int(multiplier)
    return raw / (1 / multiplier) if 1e-18 < multiplier < 1 else raw * multiplier
