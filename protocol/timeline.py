"""The five timeline records as values, and their conversion to and from bytes.

Both the schema and the `struct` fast path derive from `layouts.py`. Tests hold them equal.
"""

import bisect
import functools
import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import construct as cs

from protocol import layouts
from protocol.codec import with_header
from protocol.errors import PeerError
from protocol.fields import Fields, Remaining, Schema, Typed, adapt, decode_text, encode_text
from protocol.packets import HEADER_SIZE, STANDARD_PACKET_SIZE, ByteOrder, Header

STATIC = 1 << 63  # set in a GUID that is the hash of a text; the others count up from 0
# `pack_records` measures this many in one call into C. The daemon cannot read a runtime's socket
# during such a call, so it must be short.
_ITEMS_AT_ONCE = 4096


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
_CLASSES = (Label, Entity, EventClass, Relationship, Event)  # by record id
_LINKS = tuple(Link)


def records_schema(order: ByteOrder, thread_id_size: int) -> Schema:
    """The schema of a timeline messages packet's body."""
    f = Fields(order)

    def member(field: layouts.Field) -> Schema:
        if field.type is layouts.FieldType.TEXT_LENGTH:
            return "text" / f.string
        number = f.u32 if field.width(thread_id_size) == 4 else f.u64
        return field.name / (adapt(number, Link, int) if field.name == "link" else number)

    cases: dict[int, Schema] = {
        layout.id: Typed(_CLASSES[layout.id], cs.Struct(*map(member, layout.arguments)))
        for layout in layouts.LAYOUTS
    }
    tagged = cs.Struct("id" / f.u32, "record" / cs.Switch(cs.this.id, cases, default=cs.Error))
    return Remaining(
        adapt(
            tagged,
            lambda parsed: parsed.record,
            lambda record: {"id": _CLASSES.index(type(record)), "record": record},
        )
    )


@functools.cache
def _structs(order: ByteOrder, thread_id_size: int) -> list[struct.Struct]:
    """The `struct` of each record, by id."""
    return [
        layouts.joined(layout, order=order, thread_id_size=thread_id_size)
        for layout in layouts.LAYOUTS
    ]


def decode_records(body: bytes, order: ByteOrder = "<", thread_id_size: int = 8) -> list[Record]:
    """The records in a timeline messages packet's body. Raises `PeerError` if one is malformed."""
    structs = _structs(order, thread_id_size)
    read_id = struct.Struct(order + layouts.ID.struct_code()).unpack_from
    records: list[Record] = []
    position = 0
    try:
        while position < len(body):
            (record_id,) = read_id(body, position)
            layout = structs[record_id]
            values = layout.unpack_from(body, position)
            end = position + layout.size
            if record_id == layouts.RELATIONSHIP.id:
                _, link, guid, head, tail, attribute = values
                records.append(Relationship(_LINKS[link], guid, head, tail, attribute))
            elif record_id == layouts.LABEL.id:
                _, guid, length = values
                records.append(Label(guid, decode_text(body[end : end + length])))
                end += length + -length % 4
            else:
                records.append(_CLASSES[record_id](*values[1:]))
            position = end
    except (struct.error, IndexError):
        raise PeerError(
            f"the timeline record at byte {position} is cut short or of an unknown kind"
        ) from None
    if position > len(body):
        raise PeerError("a label runs past the end of the packet")
    return records


def encode_record(record: Record, order: ByteOrder = "<", thread_id_size: int = 8) -> bytes:
    """The bytes of one record."""
    label, entity, event_class, relationship, event = _structs(order, thread_id_size)
    match record:
        case Label(guid, text):
            raw = encode_text(text)
            return label.pack(layouts.LABEL.id, guid, len(raw)) + raw + bytes(-len(raw) % 4)
        case Entity(guid):
            return entity.pack(layouts.ENTITY.id, guid)
        case EventClass(guid, name):
            return event_class.pack(layouts.EVENT_CLASS.id, guid, name)
        case Relationship(link, guid, head, tail, attribute):
            return relationship.pack(layouts.RELATIONSHIP.id, link, guid, head, tail, attribute)
        case Event(timestamp, thread, guid):
            return event.pack(layouts.EVENT.id, timestamp, thread, guid)


def pack_records(
    records: Iterable[bytes], order: ByteOrder = "<", opening: bytes = b""
) -> Iterator[bytes]:
    """Packets of at most the standard size, each with `opening` at the start of its body.

    An item of `records` is one or more encoded records, and stays in one packet.
    """
    room = STANDARD_PACKET_SIZE - HEADER_SIZE - len(opening)
    remaining = iter(records)
    while items := list(itertools.islice(remaining, _ITEMS_AT_ONCE)):
        offsets = list(itertools.accumulate(map(len, items), initial=0))
        first = 0
        while first < len(items):
            fitting = bisect.bisect_right(offsets, offsets[first] + room) - 1
            end = max(fitting, first + 1)  # an item that is too large gets a packet to itself
            body = opening + b"".join(items[first:end])
            yield with_header(Header.TIMELINE_MESSAGES, body, order)
            first = end


def guess_thread_id_size(body: bytes, order: ByteOrder) -> int | None:
    """The only size with which `body` decodes, if any: for a stream with no timeline directory."""
    fitting = []
    for size in layouts.THREAD_ID_SIZES:
        try:
            decode_records(body, order, size)
        except PeerError:
            continue
        fitting.append(size)
    return fitting[0] if len(fitting) == 1 else None
