"""Decides which spikes share a capture, when that capture ends, and which spikes get none.

An *episode* is a capture in the making. A spike begins one, or prolongs the latest if it falls
within that one's `after`:

    spikes            x    x                        x
    episodes    [before    +after]            [before after]

So that a storm floods nothing, an episode has a greatest length and weight, and episodes are
rationed. Spikes that get none are counted, and told of once a minute.
"""

from dataclasses import dataclass

from profiling_daemon.analysis.causes.explanation import SlowInference
from profiling_daemon.analysis.spikes.allowance import Allowance
from profiling_daemon.client.history import Excerpt, History, Segment

_SECOND = 10**9
_LONGEST_RUN_NS = 60 * _SECOND  # from the end of an episode's first spike to that of its last
_LATENESS_NS = 3 * _SECOND // 2  # a spike is usually known this long after its end, at the latest
_BURST = 20  # episodes
_RATION_INTERVAL_NS = 60 * _SECOND
_RATION_WEIGHT = 4 << 20  # a heavier episode counts as several
_FAR_SLOWER = 2  # a spike gets an episode anyway if it is so many times the storm's slowest
_TELLING_INTERVAL_NS = 60 * _SECOND


@dataclass(frozen=True, slots=True)
class Spike:
    slow: SlowInference
    unix_ns: int  # the time of day at which it began
    wanted_from_ns: int  # where its capture should begin

    @property
    def end_ns(self) -> int:
        return self.slow.start_ns + self.slow.duration_ns


@dataclass(slots=True)
class Tally:
    """Some spikes, in memory that does not grow with their number."""

    first: Spike
    slowest: Spike
    count: int = 1

    def add(self, spike: Spike) -> None:
        self.count += 1
        if spike.slow.duration_ns > self.slowest.slow.duration_ns:
            self.slowest = spike


@dataclass(frozen=True, slots=True)
class Caught:
    """A capture to save."""

    spikes: Tally
    stream: Excerpt
    starts_late: bool  # the history no longer had all that came before
    ends_early: bool  # it reached the greatest weight


@dataclass(frozen=True, slots=True)
class LeftOut:
    """Spikes that got no capture."""

    spikes: Tally
    were_forgotten: bool  # the history no longer had them; or else they were too many


@dataclass(slots=True)
class _Episode:
    spikes: Tally
    segments: list[Segment]
    weight: int
    starts_late: bool
    until_ns: int = 0  # the end of its last spike's `after`
    needed_segments: int = 0  # those that had come when its last spike was found


class Episodes:
    """After each segment, call `extend`, then `add` for each new spike, and then `take`."""

    def __init__(self, after_ns: int, greatest_weight: int) -> None:
        self._after_ns = after_ns
        self._greatest_weight = greatest_weight
        self._open: list[_Episode] = []
        self._ration = Allowance(_BURST, _RATION_INTERVAL_NS)
        self._telling = Allowance(1, _TELLING_INTERVAL_NS)
        self._slowest_caught_ns = 0  # since the ration was last full
        self._left_out: dict[bool, Tally] = {}  # by whether they were forgotten

    def extend(self, segment: Segment) -> None:
        for episode in self._open:
            episode.segments.append(segment)
            episode.weight += segment.weight

    def add(self, spike: Spike, history: History) -> None:
        if spike.end_ns < history.forgotten_until_ns or not history.weight:
            self._leave_out(spike, was_forgotten=True)
            return
        if self._open and self._belongs(spike, self._open[-1]):
            episode = self._open[-1]
            episode.spikes.add(spike)
        elif self._may_begin(spike, history.clock.monotonic_ns):
            episode = self._begin(spike, history)
        else:
            self._leave_out(spike, was_forgotten=False)
            return
        episode.until_ns = max(episode.until_ns, spike.end_ns + self._after_ns)
        episode.needed_segments = len(episode.segments)
        self._slowest_caught_ns = max(self._slowest_caught_ns, spike.slow.duration_ns)

    def take(self, now_ns: int) -> list[Caught | LeftOut]:
        """What is due by this time."""
        due: list[Caught | LeftOut] = []
        waiting = []
        for episode in self._open:
            is_full = episode.weight >= self._greatest_weight
            if is_full or now_ns >= episode.until_ns + _LATENESS_NS:
                due.append(self._close(episode, ends_early=now_ns < episode.until_ns))
            else:
                waiting.append(episode)
        self._open = waiting
        self._telling.advance(now_ns)
        if self._left_out and self._telling.has_token:
            self._telling.spend()
            due += self.take_left_out()
        return due

    def take_open(self) -> list[Caught]:
        """Ends every episode now, since its stream has ended."""
        caught = [self._close(episode, ends_early=False) for episode in self._open]
        self._open = []
        return caught

    def take_left_out(self) -> list[LeftOut]:
        untold = [LeftOut(spikes, forgotten) for forgotten, spikes in self._left_out.items()]
        self._left_out = {}
        return untold

    def _belongs(self, spike: Spike, episode: _Episode) -> bool:
        # A long inference may have begun before the episode did, and then needs one of its own.
        first = episode.spikes.first
        earliest_ns = min(episode.segments[0].start_ns, first.slow.start_ns)
        begins_inside = earliest_ns <= spike.slow.start_ns <= episode.until_ns
        return begins_inside and spike.end_ns - first.end_ns <= _LONGEST_RUN_NS

    def _may_begin(self, spike: Spike, now_ns: int) -> bool:
        self._ration.advance(now_ns)
        if self._ration.is_full:
            self._slowest_caught_ns = 0
        is_far_slower = spike.slow.duration_ns >= _FAR_SLOWER * self._slowest_caught_ns
        return self._ration.has_token or is_far_slower

    def _begin(self, spike: Spike, history: History) -> _Episode:
        self._ration.spend()
        segments = history.since(spike.wanted_from_ns)
        episode = _Episode(
            Tally(spike, spike),
            segments,
            weight=sum(segment.weight for segment in segments),
            starts_late=history.forgotten_until_ns > max(spike.wanted_from_ns, 0),
        )
        self._open.append(episode)
        return episode

    def _close(self, episode: _Episode, ends_early: bool) -> Caught:
        segments = episode.segments
        while len(segments) > episode.needed_segments and segments[-1].start_ns >= episode.until_ns:
            episode.weight -= segments.pop().weight
        self._ration.spend(max(episode.weight / _RATION_WEIGHT - 1, 0))
        return Caught(episode.spikes, Excerpt(segments), episode.starts_late, ends_early)

    def _leave_out(self, spike: Spike, was_forgotten: bool) -> None:
        if was_forgotten in self._left_out:
            self._left_out[was_forgotten].add(spike)
        else:
            self._left_out[was_forgotten] = Tally(spike, spike)
