"""How many events one run of an ONNX model can add to ONNX Runtime's profile.

ONNX Runtime tells neither how many nodes a session has nor how many events it holds. So the nodes
are counted in the model's protobuf. The program may have no protobuf library, and one would copy
the weights, so this steps from field to field and reads only the few that it needs.
"""

import mmap
import os
import stat
from collections.abc import Iterator

_Bytes = bytes | mmap.mmap

# Numbers of fields, from onnx.proto.
_MODEL_GRAPH = 7
_MODEL_FUNCTION = 25
_GRAPH_NODE = 1
_NODE_OPERATOR = 4
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_GRAPH = 6

_VARINT = 0
_LENGTH_PREFIXED = 2
_FIXED_SIZES = {1: 8, 5: 4}

_EVENTS_OF_A_GRAPH = 2  # the run's own, and the executor's


class _UnboundedError(Exception):
    """The model does not tell how many nodes a run executes."""


def most_events(model: str | bytes) -> int | None:
    """About the most events of one run, given a model's path or bytes.

    It is None for a model with a loop or with functions, and for anything but an ONNX file.
    """
    try:
        if isinstance(model, bytes):
            return _model_events(model)
        if not stat.S_ISREG(os.stat(model).st_mode):
            return None
        with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return _model_events(data)
    except (_UnboundedError, OSError, LookupError, ValueError):
        return None


def _model_events(data: _Bytes) -> int | None:
    events = None
    for number, start, end in _fields(data, 0, len(data)):
        if number == _MODEL_FUNCTION:
            raise _UnboundedError
        if number == _MODEL_GRAPH:
            events = _graph_events(data, start, end)
    return events


def _graph_events(data: _Bytes, start: int, end: int) -> int:
    nodes = _each(_GRAPH_NODE, data, start, end)
    return _EVENTS_OF_A_GRAPH + sum(_node_events(data, *node) for node in nodes)


def _node_events(data: _Bytes, start: int, end: int) -> int:
    operator = b""
    bodies: list[tuple[int, int]] = []
    for number, field_start, field_end in _fields(data, start, end):
        if number == _NODE_OPERATOR:
            operator = data[field_start:field_end]
        elif number == _NODE_ATTRIBUTE:
            bodies += _each(_ATTRIBUTE_GRAPH, data, field_start, field_end)
    if operator == b"Constant":
        return 0  # it becomes a weight
    if bodies and operator != b"If":
        raise _UnboundedError
    return 1 + max((_graph_events(data, *body) for body in bodies), default=0)


def _each(wanted: int, data: _Bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    for number, field_start, field_end in _fields(data, start, end):
        if number == wanted:
            yield field_start, field_end


def _fields(data: _Bytes, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each of a message's fields that has a length."""
    while position < end:
        key, position = _varint(data, position)
        number, kind = divmod(key, 8)
        if kind == _LENGTH_PREFIXED:
            length, position = _varint(data, position)
            yield number, position, position + length
            position += length
        elif kind == _VARINT:
            _, position = _varint(data, position)
        else:
            position += _FIXED_SIZES[kind]
    if position != end:
        raise ValueError("a field runs past the end of its message")


def _varint(data: _Bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number is too long")
