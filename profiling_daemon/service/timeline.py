"""Writes timeline records."""

import threading
import time
from collections.abc import Callable

from profiling_daemon.service.guids import GuidGenerator
from protocol.timeline import Entity, Event, EventClass, Label, Link, Record, Relationship, encode_record

MAX_LABEL_SIZE = 1024  # bytes; any few records then fit one standard packet


def label_record(text: str) -> Label:
    """A longer text is cut, but keeps a GUID of its own."""
    raw = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return Label(GuidGenerator.static(text), raw[:MAX_LABEL_SIZE].decode(errors="ignore"))


class TimelineWriter:
    """Labels, entities, relationships and events, from any thread. While `enabled` is false, they are discarded.

    A host can join at any moment, so each call declares the labels that it uses afresh.
    """

    def __init__(self, guids: GuidGenerator, write: Callable[[bytes], None] = lambda _: None) -> None:
        self.guids = guids
        self.enabled = False
        self._write = write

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
        key, value = label_record(attribute), label_record(text)
        self._send(key, value, Relationship(Link.LABEL, self.guids.next(), entity, value.guid, key.guid))

    def relationship(self, link: Link, head: int, tail: int, attribute: str) -> int:
        key, guid = label_record(attribute), self.guids.next()
        self._send(key, Relationship(Link(link), guid, head, tail, key.guid))
        return guid

    def event(self, entity: int, event_class: str, timestamp_ns: int | None = None) -> int:
        """The classes `start_of_life` and `end_of_life` make an entity a span. The time is `time.monotonic_ns()`."""
        timestamp = time.monotonic_ns() if timestamp_ns is None else timestamp_ns
        name, guid, kind = label_record(event_class), self.guids.next(), event_class_guid(event_class)
        self._send(
            name,
            EventClass(kind, name.guid),
            Event(timestamp, threading.get_native_id(), guid),
            Relationship(Link.EXECUTION, self.guids.next(), entity, guid, kind),
        )
        return guid

    def _send(self, *records: Record) -> None:
        if self.enabled:
            self._write(b"".join(map(encode_record, records)))


def event_class_guid(name: str) -> int:
    return GuidGenerator.static(f"event class {name}")
