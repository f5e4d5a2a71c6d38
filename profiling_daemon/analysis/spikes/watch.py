"""Follows a daemon's stream, and returns a capture around each spike.

Its only clock is the `Clock` packets in the stream, which the caller asks for at a steady pace.
The daemon sends each behind all that it had by then. So `before` and `after` hold on a link that
lags, and on a machine whose clock runs at another rate than ours.

Each connection has a history of its own, and no capture spans two: the counters' sums start afresh,
and after a reboot so does the daemon's clock.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from profiling_daemon.analysis.causes.explanation import SlowInference
from profiling_daemon.analysis.causes.live import LiveCauses, Threshold
from profiling_daemon.analysis.model import Culprit, Executions, Finding, Loss, Network
from profiling_daemon.analysis.reading import LiveReader
from profiling_daemon.analysis.spikes.episodes import Caught, Episodes, LeftOut, Spike
from profiling_daemon.client.history import History
from profiling_daemon.client.stream import Decoder
from protocol.extension import Gap
from protocol.packets import Metadata

HISTORY_SIZE = 16 << 20  # compressed; a capture may grow to twice that
# `report` needs others to compare a spike with. If they are rare, the capture begins earlier.
_PEERS = 32
_OLDEST_PEER_NS = 300 * 10**9

# A `Loss` is of data that a runtime dropped, in which there may have been a spike.
Outcome = Caught | LeftOut | Loss


@dataclass(frozen=True, slots=True)
class Trigger:
    """What is a spike, and how much is saved around it."""

    threshold: Threshold
    before_ns: int
    after_ns: int


class SpikeWatch:
    def __init__(self, trigger: Trigger, history_size: int = HISTORY_SIZE) -> None:
        self._trigger = trigger
        self._history_size = history_size
        self._decoder = Decoder()
        self._episodes = Episodes(trigger.after_ns, greatest_weight=2 * history_size)
        self._start_afresh()

    def feed(self, packets: bytes) -> list[Outcome]:
        """Takes whole packets, as a connection's `tap` is given them."""
        outcomes: list[Outcome] = []
        position = 0
        for placed in self._decoder.packets(packets):
            data = packets[position : position + placed.size]
            position += placed.size
            if isinstance(placed.packet, Metadata):  # a greeting that broke off leaves no gap
                outcomes += self._end_connection()
            for event in self._decoder.events(placed):
                outcomes += self._note(self._reader.feed(event))
            ends_segment = self._history.add(placed.packet, data)
            if isinstance(placed.packet, Gap) and not placed.packet.runtime:  # the link was lost
                outcomes += self._end_connection()
            elif ends_segment:
                outcomes += self._decide()
        return outcomes

    def finish(self) -> list[Outcome]:
        """Returns all that is pending, without waiting for what comes after it."""
        return [*self._end_connection(), *self._episodes.take_left_out()]

    def _start_afresh(self) -> None:
        self._history = History(self._history_size)
        self._reader = LiveReader()
        self._causes = LiveCauses(self._trigger.threshold, with_layers=False)
        self._latest_starts: WeakKeyDictionary[Network, deque[int]] = WeakKeyDictionary()

    def _decide(self) -> Iterator[Outcome]:
        now_ns = self._history.clock.monotonic_ns
        yield from self._note(self._reader.catch_up(now_ns / 1e9))
        self._seal_segment(self._causes.take(now_ns / 1e9))
        yield from self._episodes.take(now_ns)
        self._history.trim()

    def _end_connection(self) -> Iterator[Outcome]:
        yield from self._note(self._reader.read(()))  # closes its timelines
        self._seal_segment(self._causes.take_all())
        yield from self._episodes.take_open()
        self._start_afresh()

    def _seal_segment(self, found: list[SlowInference]) -> None:
        segment = self._history.seal()
        if segment:
            self._episodes.extend(segment)
        for slow in found:
            self._episodes.add(self._spike(slow), self._history)

    def _spike(self, slow: SlowInference) -> Spike:
        clock = self._history.clock
        peers_from_ns = max(min(self._latest_starts[slow.network]), slow.start_ns - _OLDEST_PEER_NS)
        return Spike(
            slow,
            unix_ns=slow.start_ns - clock.monotonic_ns + clock.unix_ns,
            wanted_from_ns=min(slow.start_ns - self._trigger.before_ns, peers_from_ns),
        )

    def _note(self, findings: Iterable[Finding]) -> Iterator[Loss]:
        for finding in findings:
            self._causes.add(finding)
            if isinstance(finding, Executions):
                self._note_starts(finding)
            elif isinstance(finding, Loss) and finding.culprit is Culprit.RUNTIME:
                yield finding

    def _note_starts(self, batch: Executions) -> None:
        for subject, part in batch.groups():
            if isinstance(subject, Network):
                starts = self._latest_starts.setdefault(subject, deque(maxlen=_PEERS))
                starts.extend(batch.start[part][-_PEERS:].tolist())
