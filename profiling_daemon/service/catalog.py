"""Merges backends' declarations into one directory, under global ids and unique category names."""

import itertools
import re
from collections.abc import Container
from dataclasses import dataclass, field, replace

from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.ids import CounterIdMap, IdPool
from protocol.directory import Section, inconsistency
from protocol.packets import Category, CounterDirectory, CounterRecord, CounterSet, Device

MAX_DIRECTORY_SIZE = 32 << 20  # half of what a client accepts
_MAX_CATEGORY_NAME = 256
_EMPTY = Section.of(CounterDirectory())

_Part = Device | CounterSet | CounterRecord


def identifier(text: str) -> str:
    """Only the characters that PIPE allows in a category name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text[:_MAX_CATEGORY_NAME]) or "_"


def unique_name(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


@dataclass(slots=True)
class Entry:
    """One backend's share of the catalog."""

    section: Section = _EMPTY
    global_ids: dict[int, int] = field(default_factory=dict)  # by the backend's own id
    categories: dict[str, str] = field(default_factory=dict)  # by the backend's own name
    firsts: dict[_Part, int] = field(
        default_factory=dict
    )  # the global uid of each record that it declared


class Catalog:
    def __init__(self) -> None:
        self.ids = CounterIdMap()
        self._pools: dict[type, IdPool] = {
            CounterRecord: IdPool(),
            Device: IdPool(1),
            CounterSet: IdPool(1),
        }
        self._categories: set[str] = set()
        self._size = 0

    def replace(
        self, backend_id: str, old: Entry, own: CounterDirectory, prefix: str = ""
    ) -> Entry:
        """Records that have not changed keep their global ids. If this raises, nothing has changed."""
        if problem := inconsistency(own):
            raise ProfilingError(problem)
        new = Entry()
        try:
            parts: list[_Part] = [*own.devices, *own.counter_sets, *own.counters]
            for part in parts:
                new.firsts[part] = (
                    old.firsts[part]
                    if part in old.firsts
                    else self._pools[type(part)].take(_width(part))
                )
            for category in own.categories:
                name = old.categories.get(category.name)
                new.categories[category.name] = name or unique_name(
                    identifier(prefix + category.name), self._categories
                )
                self._categories.add(new.categories[category.name])
            new.section = Section.of(_translate(own, new))
            if self._size - old.section.size + new.section.size > MAX_DIRECTORY_SIZE:
                raise ProfilingError(
                    f"the directory of all counters would pass {MAX_DIRECTORY_SIZE} bytes"
                )
        except Exception:
            self._release(new, keep=old)
            raise
        self._release(old, keep=new)
        self._size += new.section.size - old.section.size
        for global_id in old.global_ids.values():
            self.ids.unregister(global_id)
        for counter in own.counters:
            new.global_ids.update(zip(counter.uids, itertools.count(new.firsts[counter])))
        for own_id, global_id in new.global_ids.items():
            self.ids.register(global_id, backend_id, own_id)
        return new

    def _release(self, entry: Entry, keep: Entry) -> None:
        for part, first in entry.firsts.items():
            if part not in keep.firsts:
                self._pools[type(part)].free(first, _width(part))
        self._categories -= set(entry.categories.values()) - set(keep.categories.values())


def _width(part: _Part) -> int:
    return len(part.uids) if isinstance(part, CounterRecord) else 1


def _translate(own: CounterDirectory, entry: Entry) -> CounterDirectory:
    devices = {device.uid: replace(device, uid=entry.firsts[device]) for device in own.devices}
    sets = {group.uid: replace(group, uid=entry.firsts[group]) for group in own.counter_sets}

    def counter(record: CounterRecord) -> CounterRecord:
        return replace(
            record,
            uid=entry.firsts[record],
            max_uid=entry.firsts[record] + record.max_uid - record.uid,
            device=record.device and devices[record.device].uid,
            counter_set=record.counter_set and sets[record.counter_set].uid,
        )

    categories = (
        Category(entry.categories[c.name], tuple(map(counter, c.counters))) for c in own.categories
    )
    return CounterDirectory(tuple(devices.values()), tuple(sets.values()), tuple(categories))
