"""The flight recorder: what flowed recently, within a number of bytes."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from profiling_daemon.daemon.clients.outbox import Outbox
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.session import encode_directory
from protocol.codec import encode
from protocol.directory import Section
from protocol.extension import Gap, ReplayEnd, RuntimeLeft

_ENTRY_SIZE = 200  # what an entry costs in memory beside its bytes
_FEED_SIZE = 8192

# When it came, whose it is, its weight, its packets, and what they are: values under a section, timeline, or news.
_Entry = tuple[int, TimelineSource | None, int, bytes, Section | Gap | RuntimeLeft | None]


class FlightRecorder:
    """Entries keep their runtime's structure and directory alive, so a replay has every name."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self.departed_bytes = 0  # of every structure whose runtime has left
        self._capacity = capacity
        self._entries: deque[_Entry] = deque()
        self._sections: Counter[Section] = Counter()
        self._complete_since = time.monotonic_ns()

    def add_values(self, source: TimelineSource | None, section: Section, packet: bytes) -> None:
        if section not in self._sections:
            self.size += _weight(section)
        self._sections[section] += 1
        self.add(source, packet, section)

    def add_departure(self, source: TimelineSource) -> None:
        """Its earlier entries go before this one does, so this one carries the weight of its structure."""
        weight = _FEED_SIZE + source.structure.size + source.undigested_bytes
        self.departed_bytes += weight
        self.add(source, b"", RuntimeLeft(source.info.id), weight)

    def add(
        self,
        source: TimelineSource | None,
        data: bytes,
        kind: Section | Gap | RuntimeLeft | None,
        weight: int = 0,
    ) -> None:
        weight += len(data) + _ENTRY_SIZE
        self._entries.append((time.monotonic_ns(), source, weight, data, kind))
        self.size += weight
        while self.size > self._capacity:
            self._complete_since, _, weight, _, kind = self._entries.popleft()
            self.size -= weight
            if isinstance(kind, Section):
                self._sections[kind] -= 1
                if not self._sections[kind]:
                    del self._sections[kind]
                    self.size -= _weight(kind)

    def replay(
        self, outbox: Outbox, duration_ns: int, sees: Callable[[TimelineSource], bool]
    ) -> None:
        now = time.monotonic_ns()
        recent = itertools.takewhile(
            lambda entry: entry[0] >= now - duration_ns, reversed(self._entries)
        )
        entries = [entry for entry in recent if entry[1] is None or sees(entry[1])][::-1]
        introduced: set[TimelineSource] = set()
        timeline_bytes = 0
        for sections, stretch in _stretches(entries):
            outbox.put(encode_directory(sections))
            for _, source, _, data, kind in stretch:
                if source and source not in introduced:
                    introduced.add(source)
                    outbox.put(encode(source.info))
                    if source.started:
                        outbox.put_structure(source)
                if source and kind is None:
                    outbox.put_lasting(source, data, remembered=False)
                    timeline_bytes += len(data) * source.started
                else:
                    outbox.put(encode(kind) if isinstance(kind, Gap | RuntimeLeft) else data)
        outbox.put(encode(ReplayEnd(min(duration_ns, now - self._complete_since), timeline_bytes)))


def _weight(section: Section) -> int:
    return 5 * section.size  # it is held both encoded and decoded


def _stretches(entries: list[_Entry]) -> Iterator[tuple[tuple[Section, ...], list[_Entry]]]:
    """Ids and names are reused, so a new directory starts wherever a section clashes with those before it."""
    sections: dict[Section, None] = {}
    taken: set[object] = set()
    start = 0
    for index, (*_, kind) in enumerate(entries):
        if isinstance(kind, Section) and kind not in sections:
            directory = kind.directory
            claims: set[object] = {uid for counter in directory.counters for uid in counter.uids}
            claims |= {(type(part), part.uid) for part in directory.devices}
            claims |= {(type(part), part.uid) for part in directory.counter_sets}
            claims |= {category.name for category in directory.categories}
            if not taken.isdisjoint(claims):
                yield tuple(sections), entries[start:index]
                sections, taken, start = {}, set(), index
            sections[kind] = None
            taken |= claims
    yield tuple(sections), entries[start:]
