"""The flight recorder: what flowed recently, within a number of bytes."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from profiling_daemon.daemon.clients.outbox import Outbox
from profiling_daemon.daemon.source import TimelineSource
from profiling_daemon.service.session import encode_directory
from protocol.codec import encode
from protocol.directory import Section
from protocol.extension import Gap, ReplayEnd, RuntimeLeft

_ENTRY_SIZE = 200  # what an entry costs in memory beside its bytes
_SOURCE_SIZE = 8192  # what a departed runtime costs in memory beside its structure

# What an entry holds: values under a section of the directory, news, or (`None`) timeline packets.
_Kind = Section | Gap | RuntimeLeft | None


@dataclass(slots=True)
class _Entry:
    arrived_ns: int
    source: TimelineSource | None  # None for the daemon's own counters
    weight: int  # in bytes of memory
    data: bytes
    kind: _Kind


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
        self._add(source, packet, section)

    def add_departure(self, source: TimelineSource) -> None:
        """Notes that a runtime has left. As its last entry, this one pays for its structure."""
        weight = _SOURCE_SIZE + source.structure.size + source.undigested_bytes
        self.departed_bytes += weight
        self._add(source, b"", RuntimeLeft(source.info.id), weight)

    def add_timeline(self, source: TimelineSource, data: bytes) -> None:
        self._add(source, data, None)

    def add_gap(self, source: TimelineSource, gap: Gap) -> None:
        self._add(source, b"", gap)

    def replay(
        self, outbox: Outbox, duration_ns: int, sees: Callable[[TimelineSource], bool]
    ) -> None:
        """Queues the last `duration_ns` for a client, with all that it needs to read them."""
        now = time.monotonic_ns()
        start = now - duration_ns
        recent = itertools.takewhile(lambda each: each.arrived_ns >= start, reversed(self._entries))
        entries = [entry for entry in recent if entry.source is None or sees(entry.source)]
        entries.reverse()
        introduced: set[TimelineSource] = set()
        timeline_bytes = 0
        for sections, stretch in _stretches(entries):
            outbox.put(encode_directory(sections))
            for entry in stretch:
                source = entry.source
                if source and source not in introduced:
                    introduced.add(source)
                    outbox.put(encode(source.info))
                    if source.started:
                        outbox.put_structure(source)
                if source and entry.kind is None:
                    outbox.put_lasting(source, entry.data, remembered=False)
                    if source.started:
                        timeline_bytes += len(entry.data)
                elif isinstance(entry.kind, Gap | RuntimeLeft):
                    outbox.put(encode(entry.kind))
                else:
                    outbox.put(entry.data)
        outbox.put(encode(ReplayEnd(min(duration_ns, now - self._complete_since), timeline_bytes)))

    def _add(
        self, source: TimelineSource | None, data: bytes, kind: _Kind, weight: int = 0
    ) -> None:
        weight += len(data) + _ENTRY_SIZE
        self._entries.append(_Entry(time.monotonic_ns(), source, weight, data, kind))
        self.size += weight
        while self.size > self._capacity:
            oldest = self._entries.popleft()
            self._complete_since = oldest.arrived_ns
            self.size -= oldest.weight
            if isinstance(oldest.kind, Section):
                self._release(oldest.kind)

    def _release(self, section: Section) -> None:
        self._sections[section] -= 1
        if not self._sections[section]:
            del self._sections[section]
            self.size -= _weight(section)


def _weight(section: Section) -> int:
    return 5 * section.size  # it is held both encoded and decoded


def _stretches(entries: list[_Entry]) -> Iterator[tuple[tuple[Section, ...], list[_Entry]]]:
    """Splits entries into stretches that one directory can describe.

    Ids and names are reused, so a stretch ends where a section clashes with those before it.
    """
    sections: dict[Section, None] = {}
    taken: set[object] = set()
    start = 0
    for index, entry in enumerate(entries):
        kind = entry.kind
        if isinstance(kind, Section) and kind not in sections:
            directory = kind.directory
            claims: set[object] = {uid for counter in directory.counters for uid in counter.uids}
            claims |= {(type(part), part.uid) for part in directory.devices}
            claims |= {(type(part), part.uid) for part in directory.counter_sets}
            claims |= {category.name for category in directory.categories}
            if not taken.isdisjoint(claims):
                yield tuple(sections), entries[start:index]
                sections = {}
                taken = set()
                start = index
            sections[kind] = None
            taken |= claims
    yield tuple(sections), entries[start:]
