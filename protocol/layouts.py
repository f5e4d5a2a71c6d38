"""The byte layout of the five timeline records, stated once, as data.

Several parts read or write records by hand, for speed. So that they cannot drift apart, each asks
this module for its sizes, offsets and `struct` formats, and so do the schema and the timeline
directory.

A record is its u32 `id` and then its fields, with no padding. Only a thread id varies in width. A
label is followed by its text: `length` bytes, then zeros up to a multiple of 4.

    >>> RELATIONSHIP.size(), RELATIONSHIP.offset("tail")
    (40, 24)
    >>> joined(ENTITY, EVENT).format
    '<IQIQQQ'
"""

import struct
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

THREAD_ID_SIZES = (4, 8)
USUAL_THREAD_ID_SIZE = 8  # where nothing tells
_STRUCT_CODES = {4: "I", 8: "Q"}  # by width


class FieldType(Enum):
    """What a field holds. The value is its letter in the timeline directory."""

    U32 = "I"
    GUID = "p"
    TIMESTAMP = "@"
    THREAD = "t"
    TEXT_LENGTH = "s"


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: FieldType
    argument_name: str  # in the timeline directory

    def width(self, thread_id_size: int = 8) -> int:
        if self.type is FieldType.THREAD:
            return thread_id_size
        return 4 if self.type in (FieldType.U32, FieldType.TEXT_LENGTH) else 8

    def struct_code(self, thread_id_size: int = 8) -> str:
        return _STRUCT_CODES[self.width(thread_id_size)]


ID = Field("id", FieldType.U32, "")


@dataclass(frozen=True, slots=True)
class RecordLayout:
    """One kind of record. Sizes, widths and offsets are in bytes."""

    id: int
    name: str
    display_name: str
    arguments: tuple[Field, ...]

    @property
    def fields(self) -> tuple[Field, ...]:
        """Every field in the order of the wire, `id` first."""
        return (ID, *self.arguments)

    def size(self, thread_id_size: int = 8) -> int:
        """The record's size, without a label's text."""
        return sum(field.width(thread_id_size) for field in self.fields)

    def width(self, name: str, thread_id_size: int = 8) -> int:
        return self.fields[self._index(name)].width(thread_id_size)

    def offset(self, name: str, thread_id_size: int = 8) -> int:
        """Where a field starts, counted from the start of the record."""
        earlier = self.fields[: self._index(name)]
        return sum(field.width(thread_id_size) for field in earlier)

    def format(self, thread_id_size: int = 8, only: Collection[str] | None = None) -> str:
        """The `struct` format, without a byte order. Fields that are not in `only` are skipped."""
        wanted = self.fields if only is None else [self.fields[self._index(name)] for name in only]
        codes = []
        for field in self.fields:
            skipped = f"{field.width(thread_id_size)}x"
            codes.append(field.struct_code(thread_id_size) if field in wanted else skipped)
        return "".join(codes)

    def _index(self, name: str) -> int:
        return [field.name for field in self.fields].index(name)


LABEL = RecordLayout(
    0,
    "declareLabel",
    "declare label",
    (Field("guid", FieldType.GUID, "guid"), Field("length", FieldType.TEXT_LENGTH, "value")),
)
ENTITY = RecordLayout(
    1, "declareEntity", "declare entity", (Field("guid", FieldType.GUID, "guid"),)
)
EVENT_CLASS = RecordLayout(
    2,
    "declareEventClass",
    "declare event class",
    (Field("guid", FieldType.GUID, "guid"), Field("name", FieldType.GUID, "nameGuid")),
)
RELATIONSHIP = RecordLayout(
    3,
    "declareRelationship",
    "declare relationship",
    (
        Field("link", FieldType.U32, "relationshipType"),
        Field("guid", FieldType.GUID, "relationshipGuid"),
        Field("head", FieldType.GUID, "headGuid"),
        Field("tail", FieldType.GUID, "tailGuid"),
        Field("attribute", FieldType.GUID, "attributeGuid"),
    ),
)
EVENT = RecordLayout(
    4,
    "declareEvent",
    "declare event",
    (
        Field("timestamp", FieldType.TIMESTAMP, "timestamp"),
        Field("thread", FieldType.THREAD, "threadId"),
        Field("guid", FieldType.GUID, "eventGuid"),
    ),
)
LAYOUTS = (LABEL, ENTITY, EVENT_CLASS, RELATIONSHIP, EVENT)  # by id


def joined(*layouts: RecordLayout, order: str = "<", thread_id_size: int = 8) -> struct.Struct:
    """One `struct` for records that follow each other. It takes every field, ids included."""
    return struct.Struct(order + "".join(layout.format(thread_id_size) for layout in layouts))


def joined_with_packed(name: str, *layouts: RecordLayout) -> struct.Struct:
    """Like `joined`, but takes each field called `name` as little-endian bytes.

    It is for a field that is constant: `struct` copies bytes far faster than it packs a large int.
    """
    fields = [field for layout in layouts for field in layout.fields]
    codes = [f"{field.width()}s" if field.name == name else field.struct_code() for field in fields]
    return struct.Struct("<" + "".join(codes))
