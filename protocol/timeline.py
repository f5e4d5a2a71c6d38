"""The five timeline records: their schema, and a `struct` fast path that tests hold equal to it."""

import functools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import construct as cs

from protocol.codec import with_header
from protocol.errors import PeerError
from protocol.fields import Fields, Remaining, Schema, Typed, adapt, decode_text, encode_text
from protocol.packets import HEADER_SIZE, STANDARD_PACKET_SIZE, ByteOrder, Header

STATIC = 1 << 63  # set in a GUID that is the hash of a text; the others count up from 0
MEASUREMENT_PREFIX = (
    "measurement:"  # of the attribute of a data link whose tail is a number of nanoseconds
)
CLOCK_READINGS = (
    " (start)",
    " (stop)",
)  # a measurement whose name ends so is a moment, not a duration


class Link(IntEnum):
    RETENTION = 0
    EXECUTION = 1
    DATA = 2
    LABEL = 3


@dataclass(frozen=True, slots=True)
class Label:
    guid: int
    text: str


@dataclass(frozen=True, slots=True)
class Entity:
    guid: int


@dataclass(frozen=True, slots=True)
class EventClass:
    guid: int
    name: int


@dataclass(frozen=True, slots=True)
class Relationship:
    link: Link
    guid: int
    head: int
    tail: int
    attribute: int


@dataclass(frozen=True, slots=True)
class Event:
    timestamp: int
    thread: int
    guid: int


Record = Label | Entity | EventClass | Relationship | Event
_KINDS = (Label, Entity, EventClass, Relationship, Event)  # by record id
_LINKS = tuple(Link)


def records_schema(order: ByteOrder, thread_id_size: int) -> Schema:
    """The body of a timeline messages packet."""
    f = Fields(order)
    guid = "guid" / f.u64
    layouts = [
        cs.Struct(guid, "text" / f.string),
        cs.Struct(guid),
        cs.Struct(guid, "name" / f.u64),
        cs.Struct(
            "link" / adapt(f.u32, Link, int),
            guid,
            "head" / f.u64,
            "tail" / f.u64,
            "attribute" / f.u64,
        ),
        cs.Struct("timestamp" / f.u64, "thread" / (f.u32 if thread_id_size == 4 else f.u64), guid),
    ]
    cases: dict[int, Schema] = {
        number: Typed(kind, layouts[number]) for number, kind in enumerate(_KINDS)
    }
    tagged = cs.Struct("id" / f.u32, "record" / cs.Switch(cs.this.id, cases, default=cs.Error))
    return Remaining(
        adapt(tagged, lambda t: t.record, lambda r: {"id": _KINDS.index(type(r)), "record": r})
    )


@functools.cache
def _layouts(order: ByteOrder, thread_id_size: int) -> list[struct.Struct]:
    event = "IQIQ" if thread_id_size == 4 else "IQQQ"
    return [struct.Struct(order + layout) for layout in ("IQI", "IQ", "IQQ", "IIQQQQ", event, "I")]


def decode_records(body: bytes, order: ByteOrder = "<", thread_id_size: int = 8) -> list[Record]:
    label, entity, event_class, relationship, event, tag = _layouts(order, thread_id_size)
    records: list[Record] = []
    position = 0
    try:
        while position < len(body):
            (number,) = tag.unpack_from(body, position)
            if number == 3:
                _, link, guid, head, tail, attribute = relationship.unpack_from(body, position)
                records.append(Relationship(_LINKS[link], guid, head, tail, attribute))
                position += relationship.size
            elif number == 0:
                _, guid, length = label.unpack_from(body, position)
                position += label.size
                records.append(Label(guid, decode_text(body[position : position + length])))
                position += length + -length % 4
            else:
                layout = (label, entity, event_class, relationship, event)[number]
                records.append(_KINDS[number](*layout.unpack_from(body, position)[1:]))
                position += layout.size
    except (struct.error, IndexError):
        raise PeerError(
            f"the timeline record at byte {position} is cut short or of an unknown kind"
        ) from None
    if position > len(body):
        raise PeerError("a label runs past the end of the packet")
    return records


def encode_record(record: Record, order: ByteOrder = "<", thread_id_size: int = 8) -> bytes:
    label, entity, event_class, relationship, event, _ = _layouts(order, thread_id_size)
    match record:
        case Label(guid, text):
            raw = encode_text(text)
            return label.pack(0, guid, len(raw)) + raw + bytes(-len(raw) % 4)
        case Entity(guid):
            return entity.pack(1, guid)
        case EventClass(guid, name):
            return event_class.pack(2, guid, name)
        case Relationship(link, guid, head, tail, attribute):
            return relationship.pack(3, link, guid, head, tail, attribute)
        case Event(timestamp, thread, guid):
            return event.pack(4, timestamp, thread, guid)


def pack_records(records: Iterable[bytes], order: ByteOrder = "<") -> Iterator[bytes]:
    """Packets of at most the standard size. Each item is one or more encoded records, and stays in one packet."""
    batch: list[bytes] = []
    size = HEADER_SIZE
    for record in records:
        if size + len(record) > STANDARD_PACKET_SIZE and batch:
            yield with_header(Header.TIMELINE_MESSAGES, b"".join(batch), order)
            batch, size = [], HEADER_SIZE
        batch.append(record)
        size += len(record)
    if batch:
        yield with_header(Header.TIMELINE_MESSAGES, b"".join(batch), order)


def guess_thread_id_size(body: bytes, order: ByteOrder) -> int | None:
    """For a stream whose timeline directory never came: the only size with which `body` decodes, if there is one."""
    fitting = []
    for size in (4, 8):
        try:
            decode_records(body, order, size)
        except PeerError:
            continue
        fitting.append(size)
    return fitting[0] if len(fitting) == 1 else None
