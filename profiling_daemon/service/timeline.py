"""Writes timeline records."""

import operator
import threading
import time
from collections.abc import Callable

from profiling_daemon.service.guids import GuidGenerator
from protocol.timeline import (
    Entity,
    Event,
    EventClass,
    Label,
    Link,
    Record,
    Relationship,
    encode_record,
)

MAX_LABEL_SIZE = 1024  # bytes; any few records then fit one standard packet


def label_record(text: str) -> Label:
    """A longer text is cut, but keeps a GUID of its own."""
    if not isinstance(text, str):
        raise TypeError(f"a label must be a string, not {type(text).__name__}")
    raw = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return Label(GuidGenerator.static(text), raw[:MAX_LABEL_SIZE].decode(errors="ignore"))


class TimelineWriter:
    """Labels, entities, relationships and events, from any thread. While `enabled` is false, they are discarded.

    A host can join at any moment, so each call declares the labels that it uses afresh. Arguments are checked
    either way, so that a program does not begin to raise when someone begins to listen.
    """

    def __init__(
        self, guids: GuidGenerator, write: Callable[[bytes], None] = lambda _: None
    ) -> None:
        self.guids = guids
        self.enabled = False
        self._write = write
        self._on_use: Callable[[], None] = lambda: (
            None
        )  # the library's, which may turn `enabled` on

    def label(self, text: str) -> int:
        label = label_record(text)
        self._send(label)
        return label.guid

    def entity(self, name: str | None = None, type: str | None = None) -> int:
        guid = self.guids.next()
        self._send(Entity(guid))
        for attribute, text in (("name", name), ("type", type)):
            if text is not None:
                self.mark(guid, attribute, text)
        return guid

    def mark(self, entity: int, attribute: str, text: str) -> None:
        """Gives an entity a label, such as its `name`."""
        entity, key, value = _u64(entity), label_record(attribute), label_record(text)
        self._send(
            key, value, Relationship(Link.LABEL, self.guids.next(), entity, value.guid, key.guid)
        )

    def relationship(self, link: Link, head: int, tail: int, attribute: str) -> int:
        link, head, tail, key = Link(link), _u64(head), _u64(tail), label_record(attribute)
        guid = self.guids.next()
        self._send(key, Relationship(link, guid, head, tail, key.guid))
        return guid

    def event(self, entity: int, event_class: str, timestamp_ns: int | None = None) -> int:
        """The classes `start_of_life` and `end_of_life` make an entity a span. The time is `time.monotonic_ns()`."""
        entity, timestamp = (
            _u64(entity),
            time.monotonic_ns() if timestamp_ns is None else _u64(timestamp_ns),
        )
        name, guid, kind = (
            label_record(event_class),
            self.guids.next(),
            event_class_guid(event_class),
        )
        self._send(
            name,
            EventClass(kind, name.guid),
            Event(timestamp, threading.get_native_id(), guid),
            Relationship(Link.EXECUTION, self.guids.next(), entity, guid, kind),
        )
        return guid

    def _send(self, *records: Record) -> None:
        self._on_use()
        if self.enabled:
            self._write(b"".join(map(encode_record, records)))


def _u64(number: int) -> int:
    if not 0 <= (number := operator.index(number)) < 1 << 64:
        raise ValueError(f"{number} is out of range for a GUID or a timestamp")
    return number


def event_class_guid(name: str) -> int:
    return GuidGenerator.static(f"event class {name}")
