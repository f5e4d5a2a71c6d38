"""Tracks since when each delta was counted, where the timestamp before it does not tell a reader.

A delta usually covers the one period since the last. Three kinds do not: a counter's first, the
first after a pause in sampling, and a new host's first, which sums all that came before. Taken for
one period's worth, any of them would show as a huge rate.

So such a delta has a *baseline*, the time at which its counting began, which goes before it in a
`CountedSince` packet. For example, a counter is sampled at 1 s, nobody selects it for a minute,
and at 61 s it reports 6000. The baseline of 1 s tells a reader that this is 100 a second, and that
it built up before the reader came. After a loss of values, the baseline is `UNKNOWN_TIME`.
"""

from collections.abc import Iterable, Mapping

from profiling_daemon.service.sums import Sums
from protocol.codec import encode
from protocol.extension import UNKNOWN_TIME, CountedSince


def encode_baselines(baselines: Mapping[int, int]) -> bytes:
    """Encodes baselines, given by global id, as one `CountedSince` for each distinct time."""
    by_time: dict[int, list[int]] = {}
    for uid, since_ns in baselines.items():
        by_time.setdefault(since_ns, []).append(uid)
    packets = [CountedSince(since_ns, tuple(uids)) for since_ns, uids in by_time.items()]
    return b"".join(map(encode, packets))


class Baselines:
    """The baselines of one backend's delta counters, by global id."""

    def __init__(self) -> None:
        self.of_totals: dict[int, int] = {}  # when each of the backend's totals began
        self._of_next: dict[int, int] = {}  # when the next delta began, if it does not follow on
        self._last_loss_ns = 0

    def declare(self, old: set[int], new: set[int], since_ns: int) -> None:
        """Replaces the set of delta counters. Those that it gains count from `since_ns`."""
        for uid in old - new:
            self.of_totals.pop(uid, None)
            self._of_next.pop(uid, None)
        self.set_next(new - old, since_ns)

    def set_next(self, uids: Iterable[int], since_ns: int) -> None:
        """Notes when the next deltas of these counters began."""
        self._of_next.update(dict.fromkeys(uids, since_ns))

    def note_pause(self, uids: Iterable[int], totals: Sums) -> None:
        """Notes that the next deltas of these counters may cover far more than a period."""
        for uid in uids:
            if uid in totals:
                self._of_next.setdefault(uid, totals[uid].timestamp)

    def note_loss(self, now_ns: int) -> None:
        """Notes that values were lost, so that no delta begun before now is known to follow on."""
        self._last_loss_ns = now_ns

    def take(self, uids: Iterable[int], deltas: set[int], totals: Sums) -> dict[int, int]:
        """Returns the baselines to send before new values. `totals` must not hold those yet."""
        baselines: dict[int, int] = {}
        if not self._of_next and not self._last_loss_ns:
            return baselines
        for uid in deltas.intersection(uids):
            if uid in self._of_next:
                baselines[uid] = self._of_next.pop(uid)
            if uid not in totals:
                self.of_totals[uid] = baselines.get(uid, UNKNOWN_TIME)
            elif totals[uid].timestamp < self._last_loss_ns:
                baselines[uid] = UNKNOWN_TIME
        return baselines
