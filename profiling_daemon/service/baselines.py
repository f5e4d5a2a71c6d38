"""Knows since when each delta was counted, where its predecessor's timestamp does not tell a reader.

A delta usually covers the one period since the last. Three kinds do not: a counter's first, the first after a pause in
sampling, and a new host's first, which sums all that came before. Each is preceded by a `CountedSince`, so that a
reader can tell what built up while nobody watched from what was counted under its eyes.
"""

from collections.abc import Iterable, Mapping

from protocol.codec import encode
from protocol.extension import UNKNOWN_TIME, CountedSince

Sums = dict[
    int, tuple[int, int]
]  # global id -> (timestamp of the last value, sum of deltas or last absolute value)


def encode_baselines(baselines: Mapping[int, int]) -> bytes:
    """`baselines` maps global ids to the times at which their next deltas began."""
    by_time: dict[int, list[int]] = {}
    for uid, since_ns in baselines.items():
        by_time.setdefault(since_ns, []).append(uid)
    return b"".join(
        encode(CountedSince(since_ns, tuple(uids))) for since_ns, uids in by_time.items()
    )


class Baselines:
    """Of one backend's delta counters, by global id."""

    def __init__(self) -> None:
        self.of_totals: dict[int, int] = {}  # when each of the backend's totals began
        self._of_next: dict[
            int, int
        ] = {}  # when the next delta began, if it does not simply follow on
        self._lost_at = 0

    def declare(self, old: set[int], new: set[int], since_ns: int) -> None:
        """The backend's delta counters have changed. Those that it has gained count from `since_ns`."""
        for uid in old - new:
            self.of_totals.pop(uid, None)
            self._of_next.pop(uid, None)
        self.state(new - old, since_ns)

    def state(self, uids: Iterable[int], since_ns: int) -> None:
        """The next deltas of these counters began at that time."""
        self._of_next.update(dict.fromkeys(uids, since_ns))

    def interrupt(self, uids: Iterable[int], totals: Sums) -> None:
        """The next deltas of these counters may cover far more than a period."""
        for uid in uids:
            if uid in totals:
                self._of_next.setdefault(uid, totals[uid][0])

    def lose(self, now_ns: int) -> None:
        """Values were lost, so no delta that began before now is known to follow on from its predecessor."""
        self._lost_at = now_ns

    def take(self, uids: Iterable[int], deltas: set[int], totals: Sums) -> dict[int, int]:
        """The baselines that must go before these values. Call it before the values are added to `totals`."""
        baselines: dict[int, int] = {}
        if not self._of_next and not self._lost_at:
            return baselines
        for uid in deltas.intersection(uids):
            if uid in self._of_next:
                baselines[uid] = self._of_next.pop(uid)
            if uid not in totals:
                self.of_totals[uid] = baselines.get(uid, UNKNOWN_TIME)
            elif totals[uid][0] < self._lost_at:
                baselines[uid] = UNKNOWN_TIME
        return baselines
