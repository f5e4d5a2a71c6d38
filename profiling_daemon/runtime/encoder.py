"""Turns finished spans into the timeline records that Arm NN would send for a network and its layers."""

import struct
from collections.abc import Iterator

from profiling_daemon.runtime.instruments import Execution
from profiling_daemon.runtime.nesting import WaitingRoom, enclosing
from profiling_daemon.runtime.spans import Item, MeasuredSpan, Span, Tracer
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import event_class_guid, label_record
from protocol.structure import VOCABULARY
from protocol.timeline import (
    MEASUREMENT_PREFIX,
    Entity,
    EventClass,
    Link,
    Record,
    Relationship,
    encode_record,
)

MAX_NAMES = 4096  # of networks, layers and measurements together, so that names made in a loop cannot fill memory
OTHER = "(other)"  # stands for every name past that
BACKEND = "Python"

_static = GuidGenerator.static
_TYPE, _CHILD, _EXECUTION_OF, _NESTED = map(_static, ("type", "child", "execution_of", "nested"))
_INFERENCE, _EXECUTION = _static("inference"), _static("workload_execution")
_STARTS, _ENDS = event_class_guid("start_of_life"), event_class_guid("end_of_life")
_NOBODY = -1  # in place of the GUID of a span that began while nobody listened

# Several records at a time. Each starts with its id, and a relationship goes on with its kind of link.
_LINK = struct.Struct("<IIQQQQ")
_HEAD = struct.Struct("<IQ IIQQQQ IIQQQQ")  # the entity, its type, and what it is an execution of
_EVENT = struct.Struct("<IQQQ IIQQQQ")  # an event, and its link to the entity


class Encoder:
    """For one connection. Each piece that it yields must stay in one packet."""

    def __init__(self, tracer: Tracer, guids: GuidGenerator) -> None:
        self._tracer = tracer
        self._take = guids.take
        self._declared: dict[object, int] = {}
        self._names: set[object] = set()
        self._pieces: list[bytes] = []
        self.waiting = WaitingRoom()

    def introduce(self) -> Iterator[bytes]:
        """The vocabulary. Everything else is declared again on its next use."""
        self._declared.clear()
        yield from (encode_record(label_record(word)) for word in VOCABULARY)
        yield encode_record(EventClass(_STARTS, _static("start_of_life")))
        yield encode_record(EventClass(_ENDS, _static("end_of_life")))

    def dropped(self, count: int) -> bytes:
        return _LINK.pack(3, Link.DATA, self._take(1), 0, count, _static("dropped_spans"))

    def encode(self, items: list[Item], everything: bool = False) -> list[bytes]:
        """Keeps back the spans whose inference is not yet known, unless told to send `everything`."""
        self._pieces = []
        for span in self.waiting.release(everything):
            self._encode_or_drop(span)
        for item in items:
            if everything or not isinstance(item, Span) or not self.waiting.keeps(item):
                self._encode_or_drop(item)
        return self._pieces

    def _encode_or_drop(self, item: Item) -> None:
        try:
            if isinstance(item, Span):
                self._close(item)
            elif isinstance(item, Execution):
                self._replay(item)
            else:
                self._pieces.append(item)
        except Exception:  # its names and times came from the program, and must not end the thread
            self._tracer.drop(item)

    def _close(self, span: Span) -> None:
        if span._start < self._tracer.since:
            return
        guid, inference, network = span._sent or self._open(span)
        if (
            span._outlived and guid != inference
        ):  # its start went out as a layer's, which stays unfinished
            guid, inference, network = self._open(span)
        if isinstance(span, MeasuredSpan):
            self._measure(guid, network, span)
        self._pieces.append(self._event(guid, _ENDS, span._end or 0, span._thread))

    def _open(self, span: Span) -> tuple[int, int, str]:
        """Sends its start, after that of any span around it. A reader then knows what is unfinished."""
        parent = enclosing(span)
        if parent is None:
            guid = (
                self._begin(span._name, None, span._start, span._thread) if span._start else _NOBODY
            )
            span._sent = guid, guid, span._name
            return span._sent
        around, inference, network = parent._sent or self._open_ancestors(parent)
        was_layer = around != inference or network != parent._name
        if was_layer and enclosing(parent) is None:  # the parent has turned out to be an inference
            around, inference, network = self._open(parent)
        guid = _NOBODY
        if span._start:
            guid = self._begin(network, span._name, span._start, span._thread, inference, around)
        span._sent = guid, inference, network
        return span._sent

    def _open_ancestors(self, span: Span) -> tuple[int, int, str]:
        chain = [span]  # it may be as long as the recursion limit
        while (parent := enclosing(chain[-1])) and not parent._sent:
            chain.append(parent)
        return [self._open(ancestor) for ancestor in reversed(chain)][-1]

    def _replay(self, inference: Execution) -> None:
        whole = self._begin(inference.name, None, inference.start_ns, inference.thread)
        for layer in inference.layers:
            guid = self._begin(
                inference.name,
                layer.name,
                layer.start_ns,
                layer.thread,
                whole,
                whole,
                layer.backend,
            )
            self._pieces.append(self._event(guid, _ENDS, layer.end_ns, layer.thread))
        self._pieces.append(self._event(whole, _ENDS, inference.end_ns, inference.thread))

    def _begin(
        self,
        network: str,
        layer: str | None,
        time: int,
        thread: int,
        inference: int = _NOBODY,
        around: int = _NOBODY,
        backend: str = BACKEND,
    ) -> int:
        subject = self._declared.get((network, layer, backend)) or self._declare(
            network, layer, backend
        )
        guid = self._take(3)
        kind = _INFERENCE if layer is None else _EXECUTION
        piece = _HEAD.pack(
            1, guid, 3, 3, guid + 1, guid, kind, _TYPE, 3, 0, guid + 2, subject, guid, _EXECUTION_OF
        )
        if inference != _NOBODY:
            piece += _LINK.pack(3, 0, self._take(1), inference, guid, _CHILD)
        if around != inference and around != _NOBODY:
            piece += _LINK.pack(3, 0, self._take(1), around, guid, _NESTED)
        self._pieces.append(piece + self._event(guid, _STARTS, time, thread))
        return guid

    def _event(self, entity: int, event_class: int, time: int, thread: int) -> bytes:
        guid = self._take(2)
        return _EVENT.pack(4, time, thread, guid, 3, 1, guid + 1, entity, guid, event_class)

    def _measure(self, guid: int, network: str, span: MeasuredSpan) -> None:
        for name, nanoseconds in span._measurements:
            if (name := name if self._admits(name) else OTHER) not in self._declared:
                label = label_record(MEASUREMENT_PREFIX + name)
                self._declared[name] = label.guid
                # A host keeps only the packets that declare a network or a layer, for clients that join late.
                again = _link(
                    Link.LABEL, self._declare(network, None, BACKEND), _static("network"), _TYPE
                )
                self._pieces.append(encode_record(again) + encode_record(label))
            self._pieces.append(
                _LINK.pack(3, Link.DATA, self._take(1), guid, nanoseconds, self._declared[name])
            )

    def _admits(self, key: object) -> bool:
        if len(self._names) < MAX_NAMES:
            self._names.add(key)
        return key in self._names

    def _declare(self, network: str, layer: str | None, backend: str) -> int:
        """The GUID of a network, or of a layer's workload. All are static, so declaring one again changes nothing."""
        if not self._admits((network, None)):
            network = OTHER
        network_key = network, None, BACKEND
        if network_key not in self._declared:
            self._declared[network_key] = guid = _static(f"network {network}")
            self._pieces.append(
                b"".join(map(encode_record, _entity(guid, "network", "name", network)))
            )
        if layer is None:
            return self._declared[network_key]
        key = network, layer, backend  # one name on two backends is two layers
        if not self._admits(key):
            layer = OTHER
            key = network, layer, backend
        if key not in self._declared:
            guid, workload = (_static(f"{kind} {key!r}") for kind in ("layer", "workload"))
            records = [
                *_entity(guid, "layer", "name", layer),
                _link(Link.RETENTION, self._declared[network_key], guid, _CHILD),
                *_entity(workload, "workload", "backendId", backend),
                _link(Link.RETENTION, guid, workload, _CHILD),
            ]
            self._pieces.append(b"".join(map(encode_record, records)))
            self._declared[key] = workload
        return self._declared[key]


def _entity(guid: int, kind: str, attribute: str, text: str) -> list[Record]:
    label = label_record(text)
    marks = [
        _link(Link.LABEL, guid, label.guid, _static(attribute)),
        _link(Link.LABEL, guid, _static(kind), _TYPE),
    ]
    return [Entity(guid), label, *marks]


def _link(link: Link, head: int, tail: int, attribute: int) -> Relationship:
    return Relationship(link, _static(f"link {head} {tail} {attribute}"), head, tail, attribute)
