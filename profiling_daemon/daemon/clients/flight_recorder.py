"""Keeps what flowed recently, within a number of bytes, so that a client can ask for the past.

Packets are kept as they came, and the oldest give way. A packet means nothing without its names,
which may be far older, or belong to a runtime that has left. So each entry refers to its runtime's
`TimelineSource`, and counter values also to their section of the directory. Those stay in memory
for as long as an entry needs them, and a replay puts them first.

    kept        values  timeline  values  RuntimeLeft
    replayed    directory  RuntimeInfo  structure  values  timeline  values  RuntimeLeft  ReplayEnd
"""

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
from protocol.extension import ReplayEnd, RuntimeLeft

_ENTRY_SIZE = 200  # what an entry costs in memory beside its bytes
_SOURCE_SIZE = 8192  # what a departed runtime costs in memory beside its structure
_SECTION_WEIGHT = 5  # times its encoded size, since it is held both encoded and decoded


@dataclass(slots=True)
class _Entry:
    arrived_ns: int
    source: TimelineSource | None  # None for the daemon's own counters
    weight: int  # in bytes of memory
    data: bytes  # whole packets
    section: Section | None  # of the directory, if the packets are counter values
    is_timeline: bool


class FlightRecorder:
    """`size` estimates its memory in bytes, and never stays above `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self.departed_bytes = 0  # of every structure whose runtime has left
        self._capacity = capacity
        self._entries: deque[_Entry] = deque()
        self._sections: Counter[Section] = Counter()  # how many entries need each
        self._complete_since_ns = time.monotonic_ns()  # nothing newer has given way

    def add_values(self, source: TimelineSource | None, section: Section, packet: bytes) -> None:
        if section not in self._sections:
            self.size += _weight(section)
        self._sections[section] += 1
        self._add(source, packet, section=section)

    def add_departure(self, source: TimelineSource) -> None:
        """Notes that a runtime has left. As its last entry, this one pays for its structure."""
        weight = _SOURCE_SIZE + source.structure.size + source.undigested_bytes
        self.departed_bytes += weight
        self._add(source, encode(RuntimeLeft(source.info.id)), weight=weight)

    def add_timeline(self, source: TimelineSource, data: bytes) -> None:
        self._add(source, data, is_timeline=True)

    def add_news(self, source: TimelineSource, packet: bytes) -> None:
        """Keeps a packet about a runtime, such as a `Gap`."""
        self._add(source, packet)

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
                if source and entry.is_timeline:
                    outbox.put_lasting(source, entry.data, remembered=False)
                    if source.started:
                        timeline_bytes += len(entry.data)
                else:
                    outbox.put(entry.data)
        covered_ns = min(duration_ns, now - self._complete_since_ns)
        outbox.put(encode(ReplayEnd(covered_ns, timeline_bytes)))

    def _add(
        self,
        source: TimelineSource | None,
        data: bytes,
        *,
        section: Section | None = None,
        is_timeline: bool = False,
        weight: int = 0,
    ) -> None:
        weight += len(data) + _ENTRY_SIZE
        self._entries.append(
            _Entry(time.monotonic_ns(), source, weight, data, section, is_timeline)
        )
        self.size += weight
        while self.size > self._capacity:
            oldest = self._entries.popleft()
            self._complete_since_ns = oldest.arrived_ns
            self.size -= oldest.weight
            if oldest.section is not None:
                self._release(oldest.section)

    def _release(self, section: Section) -> None:
        self._sections[section] -= 1
        if not self._sections[section]:
            del self._sections[section]
            self.size -= _weight(section)


def _weight(section: Section) -> int:
    return _SECTION_WEIGHT * section.size


def _stretches(entries: list[_Entry]) -> Iterator[tuple[tuple[Section, ...], list[_Entry]]]:
    """Splits entries into stretches that one directory can describe.

    Ids and names are reused, so a stretch ends where a section clashes with those before it.
    """
    sections: dict[Section, None] = {}
    taken: set[object] = set()
    start = 0
    for index, entry in enumerate(entries):
        section = entry.section
        if section is None or section in sections:
            continue
        claims = _ids_and_names(section)
        if not taken.isdisjoint(claims):
            yield tuple(sections), entries[start:index]
            sections = {}
            taken = set()
            start = index
        sections[section] = None
        taken |= claims
    yield tuple(sections), entries[start:]


def _ids_and_names(section: Section) -> set[object]:
    """Returns what no other section of the same directory may have."""
    directory = section.directory
    claims: set[object] = {uid for counter in directory.counters for uid in counter.uids}
    claims |= {("device", device.uid) for device in directory.devices}
    claims |= {("set", counter_set.uid) for counter_set in directory.counter_sets}
    claims |= {category.name for category in directory.categories}
    return claims
