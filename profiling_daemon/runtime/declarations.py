"""Declares networks, layers and attribute names, each just before its first use.

Their GUIDs are hashes of their names. So declaring one again, to a host that has restarted, changes
nothing for a reader that saw it before.
"""

from collections.abc import Hashable

from profiling_daemon.runtime.spans import PYTHON, Description
from profiling_daemon.service.guids import GuidGenerator
from profiling_daemon.service.timeline import event_class_guid, label_record
from protocol.timeline import (
    Entity,
    EventClass,
    Link,
    Record,
    Relationship,
    decode_records,
    encode_record,
)
from protocol.vocabulary import Word

# Of networks, layers, attributes and measurements together, so that names made in a loop cannot
# fill memory. `OTHER` stands for every name past that.
MAX_NAMES = 4096
OTHER = "(other)"

_static = GuidGenerator.static


class Declarations:
    """What one host has been told. Each method returns a GUID, and declares it if it is new."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []  # for marked packets; the encoder takes them from here
        # For the encoder's shortcut: the GUID for a span's subject, alone or in a network.
        self.networks: dict[str, int] = {}
        self.workloads: dict[tuple[str, str | Description], int] = {}
        self._declared: set[int] = set()
        self._labels: dict[tuple[str, str], int] = {}
        self._own_labels: dict[str, int] = {}
        self._admitted: set[Hashable] = set()

    def start_again(self) -> None:
        """Declares the vocabulary. Everything else is declared again at its next use."""
        for table in (self.networks, self.workloads, self._declared, self._labels):
            table.clear()
        self._own_labels.clear()
        for word in Word:
            self._add(label_record(word.value))
        for word in (Word.START_OF_LIFE, Word.END_OF_LIFE):
            self._add(EventClass(event_class_guid(word), _static(word)))

    def network(self, name: str) -> int:
        """What an inference is an execution of."""
        if name in self.networks:
            return self.networks[name]
        if name != OTHER and not self._admits(name):
            return self.network(OTHER)
        guid = _static(f"network {name}")
        self._add(Entity(guid), *_text(guid, Word.NAME, name), _type_link(guid, Word.NETWORK))
        self.networks[name] = guid
        return guid

    def workload(self, network: str, subject: str | Description) -> int:
        """What a layer's execution is an execution of: the layer on its backend."""
        layer = subject if isinstance(subject, Description) else Description(subject)
        network_guid = self.network(network)
        if network in self.networks and self._admits((network, layer)):
            guid = self._declare_layer(network_guid, layer)
            self.workloads[network, subject] = guid
            return guid
        backend = PYTHON if layer.backend == PYTHON else OTHER
        return self._declare_layer(network_guid, Description(OTHER, backend=backend))

    def label(self, prefix: str, name: str) -> int:
        """The label that names an attribute or a measurement, such as `number:tokens`."""
        key = (prefix, name)
        if key in self._labels:
            return self._labels[key]
        if name != OTHER and not self._admits(key):
            return self.label(prefix, OTHER)
        label = label_record(prefix + name)
        self._add(label)
        self._labels[key] = label.guid
        return label.guid

    def own_label(self, text: str) -> int:
        """A label of the library's own. They are few, so no limit applies."""
        if text not in self._own_labels:
            label = label_record(text)
            self._add(label)
            self._own_labels[text] = label.guid
        return self._own_labels[text]

    def _declare_layer(self, network: int, layer: Description) -> int:
        """Name and backend identify a layer, so the first type that it is given stays."""
        identity = (network, layer.name, layer.backend)
        workload = _static(f"workload {identity!r}")
        if workload in self._declared:
            return workload
        guid = _static(f"layer {identity!r}")
        self._add(
            Entity(guid),
            *_text(guid, Word.NAME, layer.name),
            *(_text(guid, Word.LAYER_TYPE, layer.type) if layer.type else ()),
            _type_link(guid, Word.LAYER),
            _link(Link.RETENTION, network, guid, _static(Word.CHILD)),
            Entity(workload),
            *_text(workload, Word.BACKEND, layer.backend),
            _type_link(workload, Word.WORKLOAD),
            _link(Link.RETENTION, guid, workload, _static(Word.CHILD)),
        )
        self._declared.add(workload)
        return workload

    def _admits(self, key: Hashable) -> bool:
        if len(self._admitted) < MAX_NAMES:
            self._admitted.add(key)
        return key in self._admitted

    def _add(self, *records: Record) -> None:
        self.pieces.append(b"".join(map(encode_record, records)))


class WrittenStructure:
    """Finds the networks and layers that a program declares by hand, with a `TimelineWriter`.

    The writer's records go out unmarked, since most describe one job and no host should keep them.
    Links that describe a network, a layer or a workload go out a second time, marked. An entity's
    name comes before its type, so label links are held until the type shows what they describe.
    """

    _TYPES = frozenset(map(_static, (Word.NETWORK, Word.LAYER, Word.WORKLOAD)))
    _TYPE = _static(Word.TYPE)
    _EXECUTION_OF = _static(Word.EXECUTION_OF)
    _MAX_ENTITIES = 4 * MAX_NAMES
    _MAX_HELD = 1024  # entities whose type is not known

    def __init__(self) -> None:
        self._entities: set[int] = set()
        self._held: dict[int, dict[int, bytes]] = {}  # entity -> attribute -> piece

    def declarations_in(self, piece: bytes) -> list[bytes]:
        """Takes what one call of the writer wrote, and returns pieces for marked packets."""
        *labels, link = decode_records(piece)
        if not isinstance(link, Relationship) or link.link not in (Link.LABEL, Link.RETENTION):
            return []
        if link.attribute == self._EXECUTION_OF:
            return []
        # The copy has a static GUID, since a dynamic one may be sent only once.
        static_link = _link(link.link, link.head, link.tail, link.attribute)
        copy = b"".join(map(encode_record, [*labels, static_link]))
        if link.head in self._entities:
            return [copy]
        if link.link is Link.RETENTION:
            return []
        if link.attribute == self._TYPE and link.tail in self._TYPES:
            if len(self._entities) < self._MAX_ENTITIES:
                self._entities.add(link.head)
            return [*self._held.pop(link.head, {}).values(), copy]
        self._hold(link, copy)
        return []

    def _hold(self, link: Relationship, copy: bytes) -> None:
        if link.attribute in _DESCRIBING:
            self._held.setdefault(link.head, {})[link.attribute] = copy
        if len(self._held) > self._MAX_HELD:
            oldest = next(iter(self._held))
            del self._held[oldest]


_DESCRIBING = frozenset(map(_static, (Word.NAME, Word.BACKEND, Word.LAYER_TYPE)))


def _text(entity: int, attribute: Word, text: str) -> tuple[Record, Record]:
    label = label_record(text)
    return label, _link(Link.LABEL, entity, label.guid, _static(attribute))


def _type_link(entity: int, kind: Word) -> Relationship:
    return _link(Link.LABEL, entity, _static(kind), _static(Word.TYPE))


def _link(link: Link, head: int, tail: int, attribute: int) -> Relationship:
    return Relationship(link, _static(f"link {head} {tail} {attribute}"), head, tail, attribute)
