"""The counter directory: its schema, and the rules that make one consistent."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import construct as cs

from protocol.errors import PeerError, UnsupportedError
from protocol.fields import Fields, Linked, Table, Typed, adapt, build, parse
from protocol.packets import (
    ByteOrder,
    Category,
    CounterClass,
    CounterDirectory,
    CounterRecord,
    CounterSet,
    Device,
    Interpolation,
)

OLD_ARMNN = (
    "Arm NN 20.02 is unsupported: its packets differ from those of every later release. "
    "Use 20.08 or later"
)


class DirectorySchemas:
    def __init__(self, order: ByteOrder) -> None:
        f = Fields(order)
        name = {"name": f.string}
        self.device = Typed(
            Device, Linked(cs.Struct(*f.halves("uid", "cores"), "name_at" / f.u32), name)
        )
        self.counter_set = Typed(
            CounterSet, Linked(cs.Struct(*f.halves("uid", "count"), "name_at" / f.u32), name)
        )
        kinds = [
            "counter_class" / adapt(f.u16, CounterClass, int),
            "interpolation" / adapt(f.u16, Interpolation, int),
        ]
        counter_head = cs.Struct(
            *f.halves("max_uid", "uid"),
            *f.halves("device", "counter_set"),
            *(kinds if order == ">" else kinds[::-1]),
            "multiplier" / f.f64,
            "name_at" / f.u32,
            "description_at" / f.u32,
            "units_at" / f.u32,
        )
        texts = dict.fromkeys(["name", "description", "units"], f.string)
        counter = Typed(CounterRecord, Linked(counter_head, texts, optional=["units"]))
        category_head = cs.Struct(
            *f.halves("counters_count"), "counters_at" / f.u32, "name_at" / f.u32
        )
        self.category = Typed(
            Category, Linked(category_head, {**name, "counters": Table(f.u32, counter)})
        )
        self.tables = {
            "devices": Table(f.u32, self.device),
            "counter_sets": Table(f.u32, self.counter_set),
            "categories": Table(f.u32, self.category),
        }
        head_fields = []
        for table in self.tables:
            head_fields += [*f.halves(f"{table}_count"), f"{table}_at" / f.u32]
        self.head = cs.Struct(*head_fields)
        self.layout = Linked(self.head, self.tables)
        self.body = Typed(CounterDirectory, self.layout)


directory_schemas = functools.cache(DirectorySchemas)


def decode_directory(body: bytes, order: ByteOrder) -> CounterDirectory:
    schemas = directory_schemas(order)
    head = parse(schemas.head, body)
    if any(head[f"{table}_count"] and not head[f"{table}_at"] for table in schemas.tables):
        raise UnsupportedError(OLD_ARMNN)
    directory: CounterDirectory = parse(schemas.body, body)
    problem = inconsistency(directory)
    if problem:
        raise PeerError(problem)
    return directory


def inconsistency(directory: CounterDirectory) -> str | None:
    """The first reason why a host could not trust this directory."""
    devices = {device.uid for device in directory.devices}
    sets = {counter_set.uid for counter_set in directory.counter_sets}
    if len(devices) < len(directory.devices) or len(sets) < len(directory.counter_sets):
        return "two devices or counter sets share a uid"
    taken: set[int] = set()
    identities = set()
    for category in directory.categories:
        for counter in category.counters:
            identity = (category.name, counter.device, counter.counter_set, counter.name)
            subject = f"counter {counter.name[:80]!r}"
            if counter.max_uid < counter.uid or not taken.isdisjoint(counter.uids):
                return f"the uids of {subject} overlap another's, or run backwards"
            device_is_known = not counter.device or counter.device in devices
            set_is_known = not counter.counter_set or counter.counter_set in sets
            if not (device_is_known and set_is_known):
                return f"{subject} names an undeclared device or counter set"
            if not math.isfinite(counter.multiplier):
                return f"the multiplier of {subject} is {counter.multiplier}"
            if identity in identities:
                return f"{subject} is declared twice"
            identities.add(identity)
            taken.update(counter.uids)
    return None


@dataclass(frozen=True, slots=True, eq=False)
class Section:
    """Part of a little-endian directory, encoded once.

    A record's offsets count from itself, so it can go anywhere.
    """

    directory: CounterDirectory
    devices: tuple[bytes, ...]
    counter_sets: tuple[bytes, ...]
    categories: tuple[bytes, ...]

    @classmethod
    def of(cls, directory: CounterDirectory) -> "Section":
        schemas = directory_schemas("<")
        return cls(
            directory,
            tuple(build(schemas.device, device) for device in directory.devices),
            tuple(
                build(schemas.counter_set, counter_set) for counter_set in directory.counter_sets
            ),
            tuple(build(schemas.category, category) for category in directory.categories),
        )

    @property
    def size(self) -> int:
        return sum(
            4 + len(record) for record in (*self.devices, *self.counter_sets, *self.categories)
        )


def join_sections(sections: Collection[Section]) -> bytes:
    """The body of the directory that holds all the sections."""
    schemas = directory_schemas("<")
    tables = {
        table: [record for part in sections for record in getattr(part, table)]
        for table in schemas.tables
    }
    return build(schemas.layout, tables)
