"""Packets to bytes and back. The schemas here are the definition of the format."""

import functools
import struct
from collections.abc import Iterable

import construct as cs

from protocol import extension
from protocol import packets as p
from protocol.directory import decode_directory, directory_schemas
from protocol.errors import PeerError
from protocol.fields import (
    Fields,
    Linked,
    Remaining,
    String,
    Typed,
    adapt,
    as_tuple,
    build,
    decode_text,
    encode_text,
    parse,
)
from protocol.packets import ByteOrder, Header, Packet

# Real ones are under 200 bytes, and their texts are scanned a byte at a time.
_MAX_METADATA_SIZE = 16384
_CAPTURE_HEAD = struct.Struct("<IIQ")
_PAIRS = {order: struct.Struct(order + "HI") for order in "<>"}


def _metadata(f: Fields) -> Typed:
    text = adapt(
        cs.NullTerminated(cs.GreedyBytes), decode_text, lambda value: encode_text(value)[:-1]
    )
    version_table = cs.Struct(
        *f.halves("count"), "pairs" / cs.Array(cs.this.count, as_tuple(cs.Array(2, f.u32)))
    )
    parts = {
        **dict.fromkeys(["info", "hardware", "software", "process"], text),
        "packet_versions": adapt(
            version_table, lambda t: tuple(t.pairs), lambda v: {"count": len(v), "pairs": v}
        ),
    }
    head = cs.Struct(
        cs.Const(p.MAGIC, f.u32),
        "version" / f.u32,
        "max_packet_size" / f.u32,
        "pid" / f.u32,
        *(f"{name}_at" / f.u32 for name in parts),
        cs.Padding(4),
    )
    return Typed(p.Metadata, Linked(head, parts))


def _timeline_directory(f: Fields) -> Typed:
    message = cs.Struct(
        "id" / f.u32,
        "name" / f.string,
        "display_name" / f.string,
        "argument_types" / f.string,
        "argument_names" / String(f.u32, may_be_cut=True),
    )
    body = cs.Struct(
        "version" / cs.Byte,
        "pointer_size" / cs.Byte,
        "thread_id_size" / cs.OneOf(cs.Byte, [4, 8]),
        "messages" / as_tuple(cs.PrefixedArray(f.u32, Typed(p.MessageDeclaration, message))),
    )
    return Typed(p.TimelineDirectory, body)


@functools.cache
def schemas(order: ByteOrder) -> dict[int, Typed]:
    """The schema of each packet's body, by word 0."""
    f = Fields(order)
    empty = cs.Struct(cs.Terminated)
    uids = "uids" / Remaining(f.u16)
    values = "values" / Remaining(as_tuple(cs.Sequence(f.u16, f.u32)))
    job_capture = cs.Struct("timestamp" / f.u64, "object_id" / f.u64, values)
    return {
        Header.METADATA: _metadata(f),
        Header.ACKNOWLEDGEMENT: Typed(p.Acknowledgement, empty),
        Header.COUNTER_DIRECTORY: directory_schemas(order).body,
        Header.DIRECTORY_REQUEST: Typed(p.DirectoryRequest, empty),
        Header.PERIODIC_SELECTION: Typed(p.PeriodicSelection, cs.Struct("period_us" / f.u32, uids)),
        Header.JOB_SELECTION: Typed(p.JobSelection, cs.Struct("object_id" / f.u64, uids)),
        Header.ACTIVATE_TIMELINE: Typed(p.ActivateTimeline, empty),
        Header.DEACTIVATE_TIMELINE: Typed(p.DeactivateTimeline, empty),
        Header.TIMELINE_DIRECTORY: _timeline_directory(f),
        Header.TIMELINE_MESSAGES: Typed(p.TimelineMessages, cs.Struct("body" / cs.GreedyBytes)),
        Header.PERIODIC_CAPTURE: Typed(p.PeriodicCapture, cs.Struct("timestamp" / f.u64, values)),
        Header.PRE_JOB_CAPTURE: Typed(p.PreJobCapture, job_capture),
        Header.POST_JOB_CAPTURE: Typed(p.PostJobCapture, job_capture),
        **(extension.SCHEMAS if order == "<" else {}),
    }


_HEADERS = {schema.kind: header for header, schema in schemas("<").items()}


def packet_name(header: int) -> str:
    schema = schemas("<").get(header)
    return schema.kind.__name__ if schema else f"packet {header:#010x}"


def decode(header: int, body: bytes, order: ByteOrder = "<") -> Packet:
    """The packet with this body, or an `UnknownPacket`. Raises `PeerError` if it is malformed."""
    if header == Header.PERIODIC_CAPTURE:
        return _decode_capture(body, order)
    if header == Header.COUNTER_DIRECTORY:
        return decode_directory(body, order)
    if header == Header.PERIODIC_SELECTION and not body:
        return p.PeriodicSelection()
    if header == Header.METADATA and len(body) > _MAX_METADATA_SIZE:
        raise PeerError(f"it has {len(body)} bytes, and the limit is {_MAX_METADATA_SIZE}")
    schema = schemas(order).get(header)
    return p.UnknownPacket(header, body) if schema is None else parse(schema, body)


def encode(packet: Packet, order: ByteOrder = "<") -> bytes:
    """The whole packet, header included. Raises `CallerError` if a field does not fit."""
    if isinstance(packet, p.UnknownPacket):
        return with_header(packet.header, packet.body, order)
    header = _HEADERS[type(packet)]
    return with_header(header, build(schemas(order)[header], packet), order)


def with_header(header: int, body: bytes, order: ByteOrder = "<") -> bytes:
    return struct.pack(order + "II", header, len(body)) + body


def _decode_capture(body: bytes, order: ByteOrder) -> p.PeriodicCapture:
    """The fast path of the capture schema."""
    if len(body) < 8 or (len(body) - 8) % 6:
        raise PeerError("it ends too early")
    return p.PeriodicCapture(
        struct.unpack_from(order + "Q", body)[0], tuple(_PAIRS[order].iter_unpack(body[8:]))
    )


def encode_capture(timestamp: int, values: Iterable[tuple[int, int]]) -> bytes:
    """The fast path of `encode(PeriodicCapture(...))`."""
    pack = _PAIRS["<"].pack
    pairs = b"".join([pack(uid, value) for uid, value in values])
    return _CAPTURE_HEAD.pack(Header.PERIODIC_CAPTURE, 8 + len(pairs), timestamp) + pairs
