"""The `construct` building blocks that PIPE's packets are made of."""

import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import construct as cs
from construct_typed import Adapter, Construct

from protocol.errors import CallerError, PeerError
from protocol.packets import ByteOrder

Schema: TypeAlias = "Construct[Any, Any]"


def decode_text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")


def encode_text(text: str) -> bytes:
    """The text with its final NUL.

    A NUL inside it would cut it short, so that is written as an escape.
    """
    return text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"


def adapt(schema: Schema, decode: Callable[[Any], Any], encode: Callable[[Any], Any]) -> Schema:
    return cs.ExprAdapter(schema, lambda value, _: decode(value), lambda value, _: encode(value))


def as_tuple(schema: Schema) -> Schema:
    return adapt(schema, tuple, list)


class Typed(Adapter[Any, Any, Any, Any]):
    """Maps a structure onto the dataclass whose fields have the same names."""

    def __init__(self, kind: type, schema: Schema) -> None:
        super().__init__(schema)
        self.kind = kind
        self.names = [field.name for field in dataclasses.fields(kind)]

    def _decode(self, obj: Any, context: Any, path: str) -> Any:
        return self.kind(*(obj[name] for name in self.names))

    def _encode(self, obj: Any, context: Any, path: str) -> Any:
        return {name: getattr(obj, name) for name in self.names}


class Remaining(Construct[Any, Any]):
    """Items up to the end of the body. Unlike `GreedyRange`, a broken last item is an error."""

    def __init__(self, item: Schema) -> None:
        super().__init__()
        self.item = item

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        end = len(stream.getbuffer())
        items = []
        while stream.tell() < end:
            items.append(self.item.parse_stream(stream))
        return tuple(items)

    def _build(self, obj: Any, stream: Any, context: Any, path: str) -> Any:
        for item in obj:
            self.item.build_stream(item, stream)
        return obj


class Table(Construct[Any, Any]):
    """Offsets, counted from the table, and the records that they point at.

    Records may be given already encoded.
    """

    def __init__(self, offset: Schema, record: Schema, count: int = 0) -> None:
        super().__init__()
        self.offset = offset
        self.record = record
        self.count = count

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        base = stream.tell()
        records = []
        for offset in cs.Array(self.count, self.offset).parse_stream(stream):
            stream.seek(base + offset)
            records.append(self.record.parse_stream(stream))
        return tuple(records)

    def _build(self, obj: Any, stream: Any, context: Any, path: str) -> Any:
        records = [
            record if isinstance(record, bytes) else self.record.build(record) for record in obj
        ]
        offsets = []
        position = 4 * len(records)
        for record in records:
            offsets.append(position)
            position += len(record)
        stream.write(cs.Array(len(offsets), self.offset).build(offsets) + b"".join(records))
        return obj


class Linked(Construct[Any, Any]):
    """A fixed head whose `NAME_at` fields are offsets, counted from the head, to the part called
    NAME.

    A table's length stands in the head's `NAME_count`. An optional part is absent when its offset
    is 0.
    """

    def __init__(
        self, head: Schema, parts: Mapping[str, Schema], optional: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.head = head
        self.parts = parts
        self.optional = optional
        self.head_size = head.sizeof()

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        base = stream.tell()
        fields = self.head.parse_stream(stream)
        for name, part in self.parts.items():
            offset = fields[f"{name}_at"]
            if isinstance(part, Table):
                part = Table(part.offset, part.record, fields[f"{name}_count"])
                if not part.count:
                    fields[name] = ()
                    continue
            if offset == 0 and name in self.optional:
                fields[name] = None
                continue
            if offset < self.head_size:
                raise PeerError(f"the offset of {name}, {offset}, points into its own record")
            stream.seek(base + offset)
            fields[name] = part.parse_stream(stream)
        return fields

    def _build(self, obj: Any, stream: Any, context: Any, path: str) -> Any:
        fields = dict(obj)
        pool = b""
        for name, part in self.parts.items():
            fields[f"{name}_at"] = 0 if obj[name] is None else self.head_size + len(pool)
            if isinstance(part, Table):
                fields[f"{name}_count"] = len(obj[name])
            if obj[name] is not None:
                pool += part.build(obj[name])
        stream.write(self.head.build(fields) + pool)
        return obj


class String(Construct[str, str]):
    """A length that counts the NUL, the bytes, and zeros up to a multiple of 4.

    With `may_be_cut`, the body may end where the NUL would be: Arm NN's timeline directory does.
    """

    def __init__(self, length: Schema, may_be_cut: bool = False) -> None:
        super().__init__()
        self.length = length
        self.may_be_cut = may_be_cut

    def _parse(self, stream: Any, context: Any, path: str) -> str:
        length = self.length.parse_stream(stream)
        padded = length + -length % 4
        raw = stream.read(padded)
        if len(raw) < (padded - 4 if self.may_be_cut else padded):
            raise PeerError(f"a string of {length} bytes runs past the end of the packet")
        return decode_text(raw[:length])

    def _build(self, obj: str, stream: Any, context: Any, path: str) -> Any:
        raw = encode_text(obj)
        stream.write(self.length.build(len(raw)) + raw + bytes(-len(raw) % 4))
        return obj


class Fields:
    """The primitive fields in one byte order."""

    def __init__(self, order: ByteOrder) -> None:
        self.order = order
        self.u16: Schema = cs.FormatField(order, "H")
        self.u32: Schema = cs.FormatField(order, "L")
        self.u64: Schema = cs.FormatField(order, "Q")
        self.i64: Schema = cs.FormatField(order, "q")
        self.f64: Schema = cs.FormatField(order, "d")
        self.string: Schema = String(self.u32)

    def halves(self, high: str, low: str | None = None) -> list[Schema]:
        """The halves of one u32, which change places with the byte order."""
        pair: list[Schema] = [high / self.u16, low / self.u16 if low else cs.Padding(2)]
        return pair if self.order == ">" else pair[::-1]


class _MeteredBody(io.BytesIO):
    """Stops a parser that reads the same bytes over and over, as it would if every offset named one
    long string.
    """

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.allowance = 4 * len(body) + 16384  # room for a writer that shares its strings

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise PeerError("its offsets point at the same bytes too many times")
        return data


def parse(schema: Schema, body: bytes) -> Any:
    stream = _MeteredBody(body)
    try:
        return schema.parse_stream(stream)
    except (cs.ConstructError, ValueError) as error:  # ValueError: a number that its enum lacks
        if stream.allowance < 0:
            raise PeerError("its offsets point at the same bytes too many times") from None
        cause = (
            "it ends too early"
            if isinstance(error, cs.StreamError)
            else str(error).splitlines()[-1]
        )
        raise PeerError(cause) from None


def build(schema: Schema, value: object) -> bytes:
    try:
        return schema.build(value)
    except cs.ConstructError as error:
        raise CallerError(
            f"{type(value).__name__} does not fit its format: {str(error).splitlines()[-1]}"
        ) from None
