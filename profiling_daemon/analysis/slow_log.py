"""The slow inferences that a live view remembers, over any length of time.

Each cause keeps its latest and its slowest. So a stream of long inputs cannot push out one stall,
and a night of small stalls cannot push out the large one.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from profiling_daemon.analysis.causes.explanation import Cause, SlowInference
from profiling_daemon.analysis.causes.live import LiveCauses
from profiling_daemon.analysis.model import NONE, Finding
from protocol.extension import Clock

_LATEST = 20
_SLOWEST = 5


@dataclass(frozen=True, slots=True, eq=False)
class Logged:
    """A slow inference. It holds only texts and numbers, so that its runtime can be forgotten."""

    number: int  # in the order in which they were found
    runtime: str
    process: str
    network: str
    unix_ns: int | None  # of its start, by the daemon's machine
    item: dict[str, Any]  # as `SlowInference.document` gives it


class SlowLog:
    """Give it every finding, and call `tick` now and then."""

    def __init__(self) -> None:
        self.count = 0  # of all that were found, kept or not
        self._causes = LiveCauses()
        self._clock: Clock | None = None
        self._latest: defaultdict[Cause, deque[Logged]] = defaultdict(lambda: deque(maxlen=_LATEST))
        self._slowest: defaultdict[Cause, list[Logged]] = defaultdict(list)

    @property
    def kept(self) -> set[Logged]:
        groups = (*self._latest.values(), *self._slowest.values())
        return {logged for group in groups for logged in group}

    @property
    def slowest(self) -> Logged | None:
        return max((group[0] for group in self._slowest.values()), key=_duration, default=None)

    def add(self, finding: Finding) -> None:
        self._causes.add(finding)
        if isinstance(finding, Clock):
            self._clock = finding

    def tick(self, now: float) -> None:
        """`now` is in seconds, on any steady clock."""
        for slow in self._causes.take(now):
            self.count += 1
            logged = Logged(
                self.count,
                slow.runtime.name,
                slow.runtime.process,
                slow.network.title,
                self._unix_ns(slow),
                slow.document(),
            )
            self._latest[slow.cause].append(logged)
            ranked = sorted([*self._slowest[slow.cause], logged], key=_duration, reverse=True)
            self._slowest[slow.cause] = ranked[:_SLOWEST]

    def _unix_ns(self, slow: SlowInference) -> int | None:
        if self._clock is None:
            return None
        unix_ns = slow.start_ns + self._clock.unix_ns - self._clock.monotonic_ns
        return unix_ns if 0 <= unix_ns < NONE else None


def _duration(logged: Logged) -> int:
    duration_ns: int = logged.item["duration_ns"]
    return duration_ns
