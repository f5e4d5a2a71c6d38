"""Merges the backends' counters into one directory.

Each context numbers its counters, devices and sets as it likes, and two may use the same category
name. A host sees one directory, in which all of those must be unique. So the catalog gives each
record a global id, and each category a name that is free:

    backend "a", counter 0 in "npu"   ->   counter 0 in "npu"
    backend "b", counter 0 in "npu"   ->   counter 1 in "npu_2"

A context may declare its counters again. Records that have not changed then keep their global ids,
so that hosts' selections stay valid.
"""

import dataclasses
import re
from collections.abc import Container

from profiling_daemon.errors import ProfilingError
from profiling_daemon.service.ids import CounterIdMap, IdPool
from protocol.directory import Section, inconsistency
from protocol.packets import (
    Category,
    CounterClass,
    CounterDirectory,
    CounterRecord,
    CounterSet,
    Device,
)

MAX_DIRECTORY_SIZE = 32 << 20  # half of what a client accepts
_MAX_CATEGORY_NAME = 256
_EMPTY_SECTION = Section.of(CounterDirectory())

_Record = Device | CounterSet | CounterRecord


def identifier(text: str) -> str:
    """Replaces the characters that PIPE does not allow in a category's name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text[:_MAX_CATEGORY_NAME]) or "_"


def unique_name(name: str, taken: Container[str]) -> str:
    """Returns the first of `name`, `name_2`, `name_3` and so on that is not taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


@dataclasses.dataclass(slots=True)
class Listing:
    """What one backend has declared, and the global ids and names that it was given."""

    # Its part of the directory, as hosts see it.
    section: Section = _EMPTY_SECTION
    # Its counters' global ids, by its own ids.
    global_ids: dict[int, int] = dataclasses.field(default_factory=dict)
    # Its categories' global names, by its own names.
    categories: dict[str, str] = dataclasses.field(default_factory=dict)
    # The global id of each record as it was declared. A per-core counter has the next ones too.
    record_ids: dict[_Record, int] = dataclasses.field(default_factory=dict)

    def delta_ids(self) -> set[int]:
        """Returns the global ids of the counters whose values add up."""
        uids: set[int] = set()
        for counter in self.section.directory.counters:
            if counter.counter_class is CounterClass.DELTA:
                uids.update(counter.uids)
        return uids

    def includes(self, other: "Listing") -> bool:
        """Whether every record of the other is in this one too."""
        return other.record_ids.keys() <= self.record_ids.keys()

    def is_same_as(self, other: "Listing") -> bool:
        same_ids = self.record_ids == other.record_ids
        return same_ids and self.section.directory == other.section.directory


class Catalog:
    """The global ids and category names that are in use."""

    def __init__(self) -> None:
        self.ids = CounterIdMap()
        self.generation = 0  # counts the changes to the directory
        # The generation in which each counter's global id took its present meaning.
        self.listed_since: dict[int, int] = {}
        self._pools: dict[type, IdPool] = {
            CounterRecord: IdPool(),
            Device: IdPool(first=1),  # 0 means that a counter has none
            CounterSet: IdPool(first=1),
        }
        self._category_names: set[str] = set()
        self._size = 0  # of all sections, in bytes

    def replace(
        self, backend_id: str, old: Listing, own: CounterDirectory, prefix: str = ""
    ) -> Listing:
        """Gives a backend's new directory global ids and names, in place of its `old` ones.

        Raises `ProfilingError` if the directory is inconsistent or does not fit. Nothing has
        changed then.
        """
        problem = inconsistency(own)
        if problem:
            raise ProfilingError(problem)
        new = Listing()
        try:
            self._assign_ids(new, old, own)
            self._assign_names(new, old, own, prefix)
            new.section = Section.of(_translate(own, new))
            size = self._size - old.section.size + new.section.size
            if size > MAX_DIRECTORY_SIZE:
                raise ProfilingError(
                    f"the directory of all counters would pass {MAX_DIRECTORY_SIZE} bytes"
                )
        except Exception:
            self._release(new, keep=old)
            raise
        self._release(old, keep=new)
        self._size = size
        for global_id in old.global_ids.values():
            self.ids.unregister(global_id)
        for counter in own.counters:
            for global_id, own_id in enumerate(counter.uids, start=new.record_ids[counter]):
                new.global_ids[own_id] = global_id
                self.ids.register(global_id, backend_id, own_id)
        return new

    def start_generation(self, old: Listing, new: Listing) -> None:
        """Notes that from now on the directory lists `new` in place of `old`."""
        self.generation += 1
        uids = set(new.global_ids.values())
        for uid in set(old.global_ids.values()) - uids:
            del self.listed_since[uid]
        for uid in uids:
            self.listed_since.setdefault(uid, self.generation)

    def _assign_ids(self, new: Listing, old: Listing, own: CounterDirectory) -> None:
        records: list[_Record] = [*own.devices, *own.counter_sets, *own.counters]
        for record in records:
            if record in old.record_ids:
                new.record_ids[record] = old.record_ids[record]
            else:
                new.record_ids[record] = self._pools[type(record)].take(_id_count(record))

    def _assign_names(self, new: Listing, old: Listing, own: CounterDirectory, prefix: str) -> None:
        for category in own.categories:
            name = old.categories.get(category.name)
            if name is None:
                name = unique_name(identifier(prefix + category.name), self._category_names)
            new.categories[category.name] = name
            self._category_names.add(name)

    def _release(self, listing: Listing, keep: Listing) -> None:
        """Frees a listing's ids and names, except for those that `keep` has too."""
        for record, first_id in listing.record_ids.items():
            if record not in keep.record_ids:
                self._pools[type(record)].free(first_id, _id_count(record))
        self._category_names -= set(listing.categories.values()) - set(keep.categories.values())


def _id_count(record: _Record) -> int:
    return len(record.uids) if isinstance(record, CounterRecord) else 1


def _translate(own: CounterDirectory, listing: Listing) -> CounterDirectory:
    """Rewrites a backend's directory with its global ids and names."""
    ids = listing.record_ids
    devices = {each.uid: dataclasses.replace(each, uid=ids[each]) for each in own.devices}
    sets = {each.uid: dataclasses.replace(each, uid=ids[each]) for each in own.counter_sets}

    def translate_counter(counter: CounterRecord) -> CounterRecord:
        return dataclasses.replace(
            counter,
            uid=ids[counter],
            max_uid=ids[counter] + counter.max_uid - counter.uid,
            device=devices[counter.device].uid if counter.device else 0,
            counter_set=sets[counter.counter_set].uid if counter.counter_set else 0,
        )

    categories = []
    for category in own.categories:
        counters = tuple(map(translate_counter, category.counters))
        categories.append(Category(listing.categories[category.name], counters))
    return CounterDirectory(tuple(devices.values()), tuple(sets.values()), tuple(categories))
