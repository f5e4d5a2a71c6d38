"""Timelines written record by record from spans that a test chose, without the library's encoder."""

import itertools
from dataclasses import dataclass, field

import protocol as p
from profiling_daemon.client.stream import Decoder
from protocol import extension as x
from protocol.timeline import STATIC, Link, pack_records
from protocol.vocabulary import MEASUREMENT_PREFIX, TEXT_VALUE, VOCABULARY


@dataclass(eq=False)
class Span:
    """The outermost is an inference, whose `name` is its network's. A network with a number for a name has none."""

    name: str | int
    start: int
    end: int
    thread: int = 7
    backend: str = "CPU"
    measurements: dict[str, int] = field(default_factory=dict)
    children: list["Span"] = field(default_factory=list)
    attributes: dict[str, int | str] = field(default_factory=dict)  # by label, such as `number:tokens`


def encoded(*records):
    return b"".join(map(p.encode_record, records))


class Script:
    """Each piece of `texts`, `structure` and `pieces` stays in one packet."""

    def __init__(self):
        self._dynamic = itertools.count()
        self._static = {}
        self.texts = []
        self.structure = []
        self.pieces = []
        self.guids = {}
        self.pieces_of = {}  # each span's start, measurements, attributes and end
        classes = [
            p.EventClass(self._guid("class", name), self.text(name)) for name in ("start_of_life", "end_of_life")
        ]
        for word in VOCABULARY:
            self.text(word)
        self.vocabulary = [*self.texts, encoded(*classes)]
        self.texts = []

    def run(self, inference):
        """Adds an inference, with each span's records around those of its children."""
        self._span(inference, inference, None)

    def entity(self, name, start, end):
        """A backend's own."""
        guid = next(self._dynamic)
        label = p.Label(STATIC | 1 << 40 | guid, name)
        naming = self._link(Link.LABEL, guid, label.guid, "name")
        life = [*self._event(guid, "start_of_life", start, 7), *self._event(guid, "end_of_life", end, 7)]
        self.pieces.append(encoded(p.Entity(guid), label, naming, *life))

    def drop_spans(self, count):
        self.pieces.append(encoded(self._link(Link.DATA, 0, count, "dropped_spans")))

    def take(self):
        """The packets of whatever was added since the last call."""
        pieces = self.vocabulary + self.texts + self.structure + self.pieces
        self.vocabulary, self.texts, self.structure, self.pieces = [], [], [], []
        return b"".join(pack_records(pieces))

    def timeline(self):
        return p.encode(p.TimelineDirectory()) + self.take()

    def file(self):
        return p.encode(p.Metadata(42, "app")) + self.timeline()

    def text(self, text):
        if ("text", text) not in self._static:
            self.texts.append(encoded(p.Label(self._guid("text", text), text)))
        return self._guid("text", text)

    def _guid(self, *key):
        return self._static.setdefault(key, STATIC | len(self._static) + 16)

    def _link(self, link, head, tail, attribute):
        return p.Relationship(link, next(self._dynamic), head, tail, self.text(attribute))

    def _attribute(self, execution, label, value):
        if isinstance(value, str):
            return encoded(p.Label(TEXT_VALUE, value), self._link(Link.DATA, execution, TEXT_VALUE, label))
        return encoded(self._link(Link.DATA, execution, value % 2**64, label))

    def _event(self, entity, kind, time, thread):
        guid = next(self._dynamic)
        link = p.Relationship(Link.EXECUTION, next(self._dynamic), entity, guid, self._guid("class", kind))
        return p.Event(time, thread, guid), link

    def _declare(self, kind, *key, parent=None, **marks):
        if (kind, *key) not in self._static:
            guid = self._guid(kind, *key)
            links = [(Link.LABEL, guid, self.text(text), name) for name, text in {**marks, "type": kind}.items()]
            links += [(Link.RETENTION, parent, guid, "child")] if parent else []
            records = [p.Relationship(link, STATIC, head, tail, self.text(name)) for link, head, tail, name in links]
            self.structure.append(encoded(p.Entity(guid), *records))
        return self._guid(kind, *key)

    def _span(self, span, inference, parent):
        guid = self.guids[span] = next(self._dynamic)
        name = {"name": inference.name} if isinstance(inference.name, str) else {}
        subject = self._declare("network", inference.name, **name)
        if parent:
            layer = self._declare("layer", inference.name, span.name, parent=subject, name=span.name)
            subject = self._declare("workload", layer, span.backend, parent=layer, backendId=span.backend)
        head = [
            p.Entity(guid),
            self._link(Link.LABEL, guid, self.text("workload_execution" if parent else "inference"), "type"),
            self._link(Link.RETENTION, subject, guid, "execution_of"),
        ]
        if parent:
            head.append(self._link(Link.RETENTION, self.guids[inference], guid, "child"))
        if parent and parent is not inference:
            head.append(self._link(Link.RETENTION, self.guids[parent], guid, "nested"))
        start = encoded(*head, *self._event(guid, "start_of_life", span.start, span.thread))
        self.pieces.append(start)
        for child in span.children:
            self._span(child, inference, span)
        readings = span.measurements.items()
        rest = [encoded(self._link(Link.DATA, guid, ns, MEASUREMENT_PREFIX + name)) for name, ns in readings]
        rest += [self._attribute(guid, label, value) for label, value in span.attributes.items()]
        rest.append(encoded(*self._event(guid, "end_of_life", span.end, span.thread)))
        self.pieces += rest
        self.pieces_of[span] = [start, *rest]


def daemon_stream(timelines):
    """What a daemon would send for runtimes, given as each one's `RuntimeInfo` and timeline."""
    greeting = [p.Metadata(1, "daemon", x.DAEMON_INFO), *timelines]
    sent = [p.encode(x.Source(info.id)) + timeline for info, timeline in timelines.items()]
    return b"".join([*map(p.encode, greeting), *sent])


def events_of(*chunks):
    decoder = Decoder()
    return [event for chunk in chunks for event in decoder.feed(chunk)]
