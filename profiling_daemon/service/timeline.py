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
    """Makes a label. A text that is too long is cut, but keeps a GUID of its own."""
    if not isinstance(text, str):
        raise TypeError(f"a label must be a string, not {type(text).__name__}")
    raw = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return Label(GuidGenerator.static(text), raw[:MAX_LABEL_SIZE].decode(errors="ignore"))


class TimelineWriter:
    """Writes labels, entities, relationships and events, from any thread.

    A host can join at any moment, so each call declares the labels that it uses afresh.

    While `enabled` is false, records are discarded. Arguments are checked even then, so that a
    program does not begin to raise when someone begins to listen.
    """

    def __init__(
        self, guids: GuidGenerator, write: Callable[[bytes], None] = lambda _: None
    ) -> None:
        self.guids = guids
        self.enabled = False
        self._write = write
        # The library sets this, to start at the first record. It may turn `enabled` on.
        self._on_use: Callable[[], None] = lambda: None

    def label(self, text: str) -> int:
        """Declares a text, and returns its GUID."""
        label = label_record(text)
        self._send(label)
        return label.guid

    def entity(self, name: str | None = None, type: str | None = None) -> int:
        """Makes something that events can happen to, and returns its GUID."""
        guid = self.guids.next()
        self._send(Entity(guid))
        for attribute, text in (("name", name), ("type", type)):
            if text is not None:
                self.mark(guid, attribute, text)
        return guid

    def mark(self, entity: int, attribute: str, text: str) -> None:
        """Gives an entity a label, such as its `name`."""
        entity = _u64(entity)
        key = label_record(attribute)
        value = label_record(text)
        link = Relationship(Link.LABEL, self.guids.next(), entity, value.guid, key.guid)
        self._send(key, value, link)

    def relationship(self, link: Link, head: int, tail: int, attribute: str) -> int:
        """Links two GUIDs, and returns the link's own."""
        link = Link(link)
        head = _u64(head)
        tail = _u64(tail)
        key = label_record(attribute)
        guid = self.guids.next()
        self._send(key, Relationship(link, guid, head, tail, key.guid))
        return guid

    def event(self, entity: int, event_class: str, timestamp_ns: int | None = None) -> int:
        """Records that something happened to an entity, and returns the event's GUID.

        The classes `start_of_life` and `end_of_life` make the entity a span. The time is on
        `time.monotonic_ns()`, and None means now.
        """
        entity = _u64(entity)
        timestamp = time.monotonic_ns() if timestamp_ns is None else _u64(timestamp_ns)
        name = label_record(event_class)
        class_guid = event_class_guid(event_class)
        guid = self.guids.next()
        self._send(
            name,
            EventClass(class_guid, name.guid),
            Event(timestamp, threading.get_native_id(), guid),
            Relationship(Link.EXECUTION, self.guids.next(), entity, guid, class_guid),
        )
        return guid

    def _send(self, *records: Record) -> None:
        self._on_use()
        if self.enabled:
            self._write(b"".join(map(encode_record, records)))


def _u64(number: int) -> int:
    number = operator.index(number)
    if not 0 <= number < 1 << 64:
        raise ValueError(f"{number} is out of range for a GUID or a timestamp")
    return number


def event_class_guid(name: str) -> int:
    return GuidGenerator.static(f"event class {name}")
