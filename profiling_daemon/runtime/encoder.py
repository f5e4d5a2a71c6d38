"""Turns finished spans into timeline packets, by the producer's rules in `docs/protocol.md`.

Spans arrive in the order in which they ended, so the inner ones come first. A reader needs the
start of an execution before anything inside it. So the first span to arrive *opens* all the spans
around it: their starts are sent, and each remembers its `Place`. When one of those arrives itself,
only its attributes and its end are left to send.

    arrives    sent
    conv       start of request, start of block, start of conv, end of conv
    block      end of block
    request    its attributes, end of request

`nesting.py` decides which span is a layer of which, and `declarations.py` names them.

This runs for every span and holds the interpreter's lock, so it is written for speed. Several
records are packed by one call, in which each line is one record. No call has over 30 arguments,
since Python would gather those in a list first, which doubles the cost.
"""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from time import monotonic_ns

from profiling_daemon.runtime.attributes import Attributes
from profiling_daemon.runtime.declarations import Declarations, WrittenStructure
from profiling_daemon.runtime.evidence import Observation, thread_evidence
from profiling_daemon.runtime.nesting import UnplacedSpans, enclosing
from profiling_daemon.runtime.spans import (
    Item,
    MeasuredSpan,
    Place,
    RecordedSpan,
    Span,
    Tracer,
    count_spans,
)
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import event_class_guid, label_record
from protocol.codec import encode
from protocol.layouts import ENTITY, EVENT, RELATIONSHIP, RecordLayout, joined, joined_with_packed
from protocol.packets import TimelineDirectory
from protocol.timeline import Label, Link, encode_record, pack_records
from protocol.vocabulary import (
    COLLECTION,
    DECLARATIONS,
    EVIDENCE_PREFIX,
    GENERATION,
    MEASUREMENT_PREFIX,
    TEXT_VALUE,
    AttributeKind,
    Evidence,
    Word,
)

_NOBODY = -1  # in place of the GUID of a span that began while nobody listened
_MARK = encode_record(DECLARATIONS)
_COLLECTION = label_record(COLLECTION)
_MANY_LAYERS = 50  # take a noticeable time to encode at once
_MICROSECOND = timedelta(microseconds=1)

# The ids of records, and the kinds of link.
_ENTITY = ENTITY.id
_LINK = RELATIONSHIP.id
_EVENT = EVENT.id
_RETENTION = Link.RETENTION.value
_EXECUTION = Link.EXECUTION.value
_DATA = Link.DATA.value
_LABEL = Link.LABEL.value

# The GUIDs of words.
_INFERENCE = GuidGenerator.static(Word.INFERENCE)
_WORKLOAD_EXECUTION = GuidGenerator.static(Word.WORKLOAD_EXECUTION)
_DROPPED_SPANS = GuidGenerator.static(Word.DROPPED_SPANS)


def _packed(guid: int) -> bytes:
    return guid.to_bytes(RELATIONSHIP.width("attribute"), "little")


# Those that stand as a link's attribute, packed once.
_NAME = _packed(GuidGenerator.static(Word.NAME))
_TYPE = _packed(GuidGenerator.static(Word.TYPE))
_CHILD = _packed(GuidGenerator.static(Word.CHILD))
_NESTED = _packed(GuidGenerator.static(Word.NESTED))
_EXECUTION_OF = _packed(GuidGenerator.static(Word.EXECUTION_OF))
_START_OF_LIFE = _packed(event_class_guid(Word.START_OF_LIFE))
_END_OF_LIFE = _packed(event_class_guid(Word.END_OF_LIFE))

_NUMBER_PREFIX = f"{AttributeKind.NUMBER}:"
_TIME_PREFIX = f"{AttributeKind.TIME}:"
_TEXT_PREFIX = f"{AttributeKind.TEXT}:"


def _packer(*layouts: RecordLayout) -> Callable[..., bytes]:
    return joined_with_packed("attribute", *layouts).pack


_pack_data = joined(RELATIONSHIP).pack
_pack_link = _packer(RELATIONSHIP)
_pack_event = _packer(EVENT, RELATIONSHIP)
_pack_inference = _packer(ENTITY, RELATIONSHIP, RELATIONSHIP, EVENT, RELATIONSHIP)
_pack_layer = _packer(ENTITY, RELATIONSHIP, RELATIONSHIP)
_pack_outer_layer = _packer(ENTITY, *[RELATIONSHIP] * 3)
_pack_inner_layer = _packer(ENTITY, *[RELATIONSHIP] * 4)
_pack_start_and_end = _packer(EVENT, RELATIONSHIP, EVENT, RELATIONSHIP)
_pack_collection = _packer(ENTITY, RELATIONSHIP, EVENT, RELATIONSHIP)


class Encoder:
    """Encodes for one connection. A host that is not to see attributes gets spans without them."""

    def __init__(self, tracer: Tracer, guids: GuidGenerator, with_attributes: bool = False) -> None:
        self.waiting = UnplacedSpans()
        self._tracer = tracer
        self._with_attributes = with_attributes
        self._declarations = Declarations()
        self._written_structure = WrittenStructure()
        self._evidence_labels: dict[Evidence, int] = {}  # empty until they are declared
        self._pieces: list[bytes] = []  # the records in each must stay in one packet
        # A GUID that is taken and not sent reads as a loss. So whatever can fail comes first.
        self._next_guid = guids.next
        self._two_guids = guids.runs(2)
        self._three_guids = guids.runs(3)
        self._four_guids = guids.runs(4)
        self._five_guids = guids.runs(5)
        self._eight_guids = guids.runs(8)
        self._nine_guids = guids.runs(9)

    def begin(self) -> list[bytes]:
        """The packets that start a timeline, or start it again for a host that has restarted."""
        self._declarations.start_again()
        self._evidence_labels = {}
        return [encode(TimelineDirectory()), *self._take_packets()]

    def encode(self, items: list[Item], everything: bool = False) -> list[bytes]:
        """The packets for some items of the tracer's queue.

        Spans whose inference is not yet known are kept back, unless told to send `everything`.
        """
        for span in self.waiting.release(everything):
            self._finish(span)
        since = self._tracer.since
        for item in items:
            if isinstance(item, bytes):
                self._declarations.pieces += self._written_structure.declarations_in(item)
                self._pieces.append(item)
            elif item._start >= since or type(item) is RecordedSpan:
                parent = item._parent
                if parent is None:
                    self._finish(item)
                elif parent._sent is None and not everything and self.waiting.keeps(item):
                    continue
                elif not self._send_plain_layer(item, parent):
                    self._finish(item)
        return self._take_packets()

    def dropped(self, count: int) -> list[bytes]:
        """The packets that tell of spans which will never be sent."""
        self._add_data(0, count, _DROPPED_SPANS)
        return self._take_packets()

    def collections(self) -> list[bytes]:
        """The packets for the long garbage collections since the last call."""
        collections = self._tracer.collections.take_long_ones()
        for collection in collections:
            self._add_collection(*collection)
        return self._take_packets() if collections else []

    def _take_packets(self) -> list[bytes]:
        declarations = self._declarations.pieces
        packets = list(pack_records(declarations, opening=_MARK)) if declarations else []
        packets += pack_records(self._pieces)
        declarations.clear()
        self._pieces.clear()
        return packets

    def _send_plain_layer(self, span: Span, parent: Span) -> bool:
        """A shortcut for the commonest span: a known layer with nothing in it or on it.

        It sends what `_finish` would, with fewer calls. For any other span it returns False.
        """
        if span._sent or span._attributes or span._outlived or type(span) is not Span:
            return False
        try:
            around, inference, network, is_layer = parent._sent or self._open_ancestors(parent)
            workload = self._declarations.workloads[network, span._subject]
        except Exception:  # it is new, or has a name that `_finish` must count as a drop
            return False
        if inference == _NOBODY or around == _NOBODY or (is_layer and enclosing(parent) is None):
            return False
        if around == inference:
            guid, typed, of, child, start, started, end, ended = next(self._eight_guids)
            links = _pack_outer_layer(
                _ENTITY, guid,
                _LINK, _LABEL, typed, guid, _WORKLOAD_EXECUTION, _TYPE,
                _LINK, _RETENTION, of, workload, guid, _EXECUTION_OF,
                _LINK, _RETENTION, child, inference, guid, _CHILD,
            )  # fmt: skip
        else:
            guid, typed, of, child, nested, start, started, end, ended = next(self._nine_guids)
            links = _pack_inner_layer(
                _ENTITY, guid,
                _LINK, _LABEL, typed, guid, _WORKLOAD_EXECUTION, _TYPE,
                _LINK, _RETENTION, of, workload, guid, _EXECUTION_OF,
                _LINK, _RETENTION, child, inference, guid, _CHILD,
                _LINK, _RETENTION, nested, around, guid, _NESTED,
            )  # fmt: skip
        self._pieces.append(links + _pack_start_and_end(
            _EVENT, span._start, span._thread, start,
            _LINK, _EXECUTION, started, guid, start, _START_OF_LIFE,
            _EVENT, span._end, span._thread, end,
            _LINK, _EXECUTION, ended, guid, end, _END_OF_LIFE,
        ))  # fmt: skip
        span._sent = (guid, inference, network, True)
        return True

    def _finish(self, span: Span) -> None:
        """Sends all that has not been sent of a span that has ended."""
        try:
            place = span._sent
            if place is None or (span._outlived and _was_sent_as_layer(place)):
                place = self._open(span)  # a start that went out as a layer's stays unfinished
            guid, _, _, is_layer = place
            if type(span) is not Span:
                self._add_extras(guid, span)
            if span._attributes and self._with_attributes:
                self._add_attributes(guid, span._attributes)
            # The slot is empty if the span ended just as its parent did, in another thread.
            observation = None if is_layer else getattr(span, "_observation", None)
            if observation:
                self._add_evidence(guid, span, observation)
            event, link = next(self._two_guids)
            self._pieces.append(_pack_event(
                _EVENT, span._end, span._thread, event,
                _LINK, _EXECUTION, link, guid, event, _END_OF_LIFE,
            ))  # fmt: skip
        except Exception:  # its names came from the program, and must not end the thread
            self._tracer.count_drops(count_spans(span))

    def _open(self, span: Span) -> Place:
        """Sends a span's start, after that of any span around it."""
        parent = enclosing(span)
        if parent is None:
            return self._open_inference(span)
        around, inference, network, is_layer = parent._sent or self._open_ancestors(parent)
        if is_layer and enclosing(parent) is None:  # the parent has turned out to be an inference
            around, inference, network, _ = self._open_inference(parent)
        if not span._start:
            span._sent = (_NOBODY, inference, network, True)
            return span._sent

        workload = self._declarations.workloads.get((network, span._subject))
        if workload is None:
            workload = self._declarations.workload(network, span._subject)
        guid, type_link, subject_link = next(self._three_guids)
        piece = _pack_layer(
            _ENTITY, guid,
            _LINK, _LABEL, type_link, guid, _WORKLOAD_EXECUTION, _TYPE,
            _LINK, _RETENTION, subject_link, workload, guid, _EXECUTION_OF,
        )  # fmt: skip
        if inference != _NOBODY:
            piece += _pack_link(_LINK, _RETENTION, self._next_guid(), inference, guid, _CHILD)
        if around != inference and around != _NOBODY:
            piece += _pack_link(_LINK, _RETENTION, self._next_guid(), around, guid, _NESTED)
        event, event_link = next(self._two_guids)
        self._pieces.append(piece + _pack_event(
            _EVENT, span._start, span._thread, event,
            _LINK, _EXECUTION, event_link, guid, event, _START_OF_LIFE,
        ))  # fmt: skip
        span._sent = (guid, inference, network, True)
        return span._sent

    def _open_inference(self, span: Span) -> Place:
        subject = span._subject
        name = subject if isinstance(subject, str) else subject.name
        guid = _NOBODY
        if span._start:
            network = self._declarations.networks.get(name) or self._declarations.network(name)
            guid, type_link, subject_link, event, event_link = next(self._five_guids)
            self._pieces.append(_pack_inference(
                _ENTITY, guid,
                _LINK, _LABEL, type_link, guid, _INFERENCE, _TYPE,
                _LINK, _RETENTION, subject_link, network, guid, _EXECUTION_OF,
                _EVENT, span._start, span._thread, event,
                _LINK, _EXECUTION, event_link, guid, event, _START_OF_LIFE,
            ))  # fmt: skip
        span._sent = (guid, guid, name, False)
        return span._sent

    def _open_ancestors(self, span: Span) -> Place:
        """Opens a span and those around it. It does not recurse, as they may be very many."""
        unopened = []
        ancestor = enclosing(span)
        while ancestor is not None and ancestor._sent is None:
            unopened.append(ancestor)
            ancestor = enclosing(ancestor)
        for ancestor in reversed(unopened):
            self._open(ancestor)
        return self._open(span)

    def _add_extras(self, guid: int, span: Span) -> None:
        if isinstance(span, MeasuredSpan):
            for name, nanoseconds in span._measurements:
                label = self._declarations.label(MEASUREMENT_PREFIX, name)
                self._add_data(guid, nanoseconds, label)
        elif isinstance(span, RecordedSpan):
            is_heavy = count_spans(span) >= _MANY_LAYERS
            with self._tracer.overhead.timing() if is_heavy else contextlib.nullcontext():
                for layer in span.unfold():
                    self._finish(layer)

    def _add_attributes(self, guid: int, attributes: Attributes) -> None:
        label = self._declarations.label
        for name, value in attributes.items():
            if isinstance(value, int):
                self._add_data(guid, value % 2**64, label(_NUMBER_PREFIX, name))
            elif isinstance(value, timedelta):
                self._add_data(guid, value // _MICROSECOND * 1000, label(_TIME_PREFIX, name))
            else:
                self._add_data(guid, TEXT_VALUE, label(_TEXT_PREFIX, name), _text_label(value))

    def _add_evidence(self, guid: int, span: Span, observation: Observation) -> None:
        began = monotonic_ns()
        if not self._evidence_labels:
            label = self._declarations.own_label
            self._evidence_labels = {name: label(EVIDENCE_PREFIX + name) for name in Evidence}
        labels = self._evidence_labels
        evidence = thread_evidence(observation)
        collecting = self._tracer.collections.overlap(span._start, span._end or 0, span._thread)
        if collecting is not None:
            evidence[Evidence.GC], evidence[Evidence.OWN_GC] = collecting
        overhead_ns = self._tracer.overhead.overlap(span._start, span._end or 0)
        if overhead_ns:
            evidence[Evidence.PROFILER] = overhead_ns
        links = [
            _pack_data(_LINK, _DATA, self._next_guid(), guid, value, labels[name])
            for name, value in evidence.items()
            if value >= 0  # a total can start again, as when a process is restored from disk
        ]
        self._pieces.append(b"".join(links))
        self._tracer.budget.spend(began, monotonic_ns())

    def _add_collection(self, start: int, end: int, thread: int, generation: int) -> None:
        """It is a named entity with no type, so that no reader takes it for an inference.

        The name's label goes with it, since a live reader forgets names that nothing is using.
        """
        generation_label = self._declarations.own_label(_NUMBER_PREFIX + GENERATION)
        guid, name_link, event, event_link = next(self._four_guids)
        self._pieces.append(encode_record(_COLLECTION) + _pack_collection(
            _ENTITY, guid,
            _LINK, _LABEL, name_link, guid, _COLLECTION.guid, _NAME,
            _EVENT, start, thread, event,
            _LINK, _EXECUTION, event_link, guid, event, _START_OF_LIFE,
        ))  # fmt: skip
        self._add_data(guid, generation, generation_label)
        event, event_link = next(self._two_guids)
        self._pieces.append(_pack_event(
            _EVENT, end, thread, event,
            _LINK, _EXECUTION, event_link, guid, event, _END_OF_LIFE,
        ))  # fmt: skip

    def _add_data(self, head: int, value: int, label: int, before: bytes = b"") -> None:
        link = _pack_data(_LINK, _DATA, self._next_guid(), head, value, label)
        self._pieces.append(before + link)


@functools.lru_cache(maxsize=64)  # input shapes repeat
def _text_label(text: str) -> bytes:
    return encode_record(Label(TEXT_VALUE, label_record(text).text))


def _was_sent_as_layer(place: Place) -> bool:
    _, _, _, is_layer = place
    return is_layer
