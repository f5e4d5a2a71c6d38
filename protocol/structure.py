"""What a timeline says about a runtime's networks, as opposed to their executions.

A producer declares its networks once, and its executions then refer to them by GUID. So the daemon
keeps a `Structure` for each runtime, to restate it to clients that join late, and the reader keeps
one to name layers.

    network --child--> layer --child--> workload
    name               name, layerType  backendId

Label links give an entity its type and its *properties*, which are in the second row. Those may
come before the type, when nobody can yet tell a layer from an execution, so they wait in a bounded
table. What Arm NN does when it is activated late is in `late_block.py`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from protocol.late_block import LateBlock, is_late
from protocol.packets import ByteOrder
from protocol.timeline import (
    Entity,
    EventClass,
    Label,
    Link,
    Record,
    Relationship,
    encode_record,
    pack_records,
)
from protocol.vocabulary import DECLARATIONS, TEXT_VALUE, VOCABULARY, Word

# Labels come before the link that shows an entity to be structure, but never long before.
_LOOSE_ENTITIES = 1024
_LABELS_OF_LOOSE_ENTITY = 8
_ENTRY_SIZE = 256  # about what one network, layer, workload or label costs in memory


@dataclass(slots=True)
class Layer:
    declared_at: int  # the GUID of its latest declaration
    # The latest network that claimed it: two loads of one model share their layers' GUIDs.
    network: int | None = None
    awaits_workload: bool = True
    inputs: dict[int, None] = field(default_factory=dict)  # a third of a set's size when empty


@dataclass(frozen=True, slots=True)
class Owner:
    """The layer that a workload belongs to."""

    network: int | None
    layer: int


class Structure:
    """One runtime's declarations. GUIDs are unsigned, as on the wire."""

    def __init__(self) -> None:
        self.labels: dict[int, str] = {}
        self.words: dict[str, int] = {}  # the GUIDs that this runtime gave the vocabulary
        self.event_classes: dict[int, int] = {}
        self.networks: dict[int, dict[int, None]] = {}  # each with its layers, in order
        self.layers: dict[int, Layer] = {}
        self.properties: dict[int, dict[int, int]] = {}  # entity -> attribute -> label
        self.size = 0  # an estimate in bytes, which grows whenever something is learned
        # The GUID of the latest link that was declared after its network had loaded.
        self.last_late_link = 0
        self._marked = False  # the producer marks its declarations, and has none of Arm NN's habits
        self._owners: dict[int, Owner | None] = {}
        self._blocks: dict[int | None, LateBlock] = {}
        self._loose: dict[int, dict[int, int]] = {}

    def read(self, records: Iterable[Record]) -> bool:
        """Takes the records of one packet, and says whether any of them declared structure."""
        structural = False
        for record in records:
            if isinstance(record, Relationship):
                if record.link is Link.LABEL:
                    structural |= self._label_link(record)
                elif record.link is Link.RETENTION:
                    structural |= self._retention_link(record)
            elif isinstance(record, Label):
                self.add_label(record.guid, record.text)
            elif isinstance(record, EventClass):
                if record.guid not in self.event_classes:
                    self.size += _ENTRY_SIZE
                self.event_classes[record.guid] = record.name
                structural = True
            elif record == DECLARATIONS:
                self._marked = True
        return structural

    def add_label(self, guid: int, text: str) -> None:
        """Remembers a label, unless it is the text of one execution's attribute."""
        if self._marked and guid == TEXT_VALUE:  # other producers reserve no GUID
            return
        if guid not in self.labels:
            self.labels[guid] = text
            self.size += _ENTRY_SIZE + len(text)
            if text in VOCABULARY:
                self.words.setdefault(text, guid)

    def property_of(self, entity: int, attribute: str) -> str | None:
        """What a label link says of an entity, such as its `name`."""
        label = self.properties.get(entity, {}).get(self.words.get(attribute, -1))
        return None if label is None else self.labels.get(label)

    def layer_type(self, layer: int) -> str | None:
        """A layer's type, such as `Conv2d`, if its producer gave one."""
        return self.property_of(layer, Word.LAYER_TYPE)

    def owners(self) -> dict[int, Owner | None]:
        """The layer of each lasting workload; None where that cannot be proved."""
        owners = dict(self._owners)
        for network, block in self._blocks.items():
            _settle(owners, network, block)
        return owners

    def owners_among(self, entities: Iterable[int]) -> dict[int, Owner | None]:
        """Part of `owners`, without the work for the rest. It does not apply late links."""
        return {entity: self._owners[entity] for entity in entities if entity in self._owners}

    def _label_link(self, link: Relationship) -> bool:
        if link.attribute == self.words.get(Word.TYPE):
            return self._type_link(link)
        if link.head in self.properties:
            labels = self.properties[link.head]
            if link.attribute not in labels:
                self.size += _ENTRY_SIZE
            labels[link.attribute] = link.tail
            return link.head in self.layers or link.head in self.networks
        labels = self._loose.setdefault(link.head, {})
        if len(labels) < _LABELS_OF_LOOSE_ENTITY:
            labels[link.attribute] = link.tail
        if len(self._loose) > _LOOSE_ENTITIES:
            oldest = next(iter(self._loose))
            del self._loose[oldest]
        return False

    def _type_link(self, link: Relationship) -> bool:
        head = link.head
        if link.tail == self.words.get(Word.NETWORK):
            self.networks.setdefault(head, {})
            if head in self._blocks:  # a structure seen earlier wins
                _settle(self._owners, head, self._blocks.pop(head))
        elif link.tail == self.words.get(Word.LAYER):
            self.layers.setdefault(head, Layer(link.guid)).declared_at = link.guid
        else:
            return False
        self._keep(head)
        return True

    def _retention_link(self, link: Relationship) -> bool:
        if link.attribute == self.words.get(Word.CONNECTION) and link.tail in self.layers:
            self._add_input(self.layers[link.tail], link.head)
            return True
        if link.attribute != self.words.get(Word.CHILD):
            return False
        if link.head in self.networks:
            self._add_layer(link.head, link.tail)
            return True
        return link.head in self.layers and self._add_workload(link)

    def _add_input(self, layer: Layer, source: int) -> None:
        if source not in layer.inputs:
            layer.inputs[source] = None
            self.size += _ENTRY_SIZE
        self._block(layer.network).add_connection(source)

    def _add_layer(self, network: int, guid: int) -> None:
        layer = self.layers.setdefault(guid, Layer(0))
        self._keep(guid)
        if guid not in self.networks[network]:
            self.networks[network][guid] = None
            self.size += _ENTRY_SIZE
            layer.awaits_workload = True
        layer.network = network
        self._block(network).add_layer(guid)

    def _add_workload(self, link: Relationship) -> bool:
        """Takes a link from a layer to a workload, and says whether that workload lasts."""
        layer = self.layers[link.head]
        workload = link.tail
        if not self._marked and is_late(workload, layer.declared_at):
            block = self._block(layer.network)
            if block.entries <= 2 * len(self.properties):  # so that `size` bounds the block too
                block.add_link(link.head, workload)
            self._owners.setdefault(workload, None)
            self.last_late_link = link.guid
        elif layer.awaits_workload:
            layer.awaits_workload = False
            self._owners[workload] = Owner(layer.network, link.head)
        else:
            return False  # Arm NN's input and output layers get a new workload for every inference
        self._keep(workload)
        return True

    def _block(self, network: int | None) -> LateBlock:
        if network not in self._blocks:
            self._blocks[network] = LateBlock()
        return self._blocks[network]

    def _keep(self, entity: int) -> None:
        if entity not in self.properties:
            self.properties[entity] = self._loose.pop(entity, {})
            self.size += _ENTRY_SIZE

    def restated_packets(self, order: ByteOrder, marked: bool) -> Iterator[bytes]:
        """`restate` as packets, with marks if readers expect them of this producer."""
        records = (encode_record(record, order) for record in self.restate())
        mark = encode_record(DECLARATIONS, order) if marked else b""
        return pack_records(records, opening=mark)

    def restate(self) -> Iterator[Record]:
        """Records that tell a reader all of this. Each layer is linked to its own workload only."""
        yield from (Label(guid, text) for guid, text in self.labels.items())
        yield from (EventClass(guid, name) for guid, name in self.event_classes.items())
        workloads = {owner: workload for workload, owner in self.owners().items() if owner}
        orphans = [guid for guid, layer in self.layers.items() if layer.network is None]
        for network, layers in [*self.networks.items(), (None, orphans)]:
            if network is not None:
                yield from self._declare(network, Word.NETWORK)
            for layer in layers:
                yield from self._declare(layer, Word.LAYER)
                if network is not None:
                    yield self._retain(network, layer, Word.CHILD)
                yield from (
                    self._retain(source, layer, Word.CONNECTION)
                    for source in self.layers[layer].inputs
                )
                workload = workloads.get(Owner(network, layer))
                if workload is not None:
                    yield from self._declare(workload, Word.WORKLOAD)
                    yield self._retain(layer, workload, Word.CHILD)

    def _declare(self, entity: int, kind: str) -> Iterator[Record]:
        yield Entity(entity)
        yield from (
            Relationship(Link.LABEL, 0, entity, label, key)
            for key, label in self.properties[entity].items()
        )
        yield Relationship(
            Link.LABEL, 0, entity, self.words.get(kind, 0), self.words.get(Word.TYPE, 0)
        )

    def _retain(self, head: int, tail: int, attribute: str) -> Relationship:
        return Relationship(Link.RETENTION, 0, head, tail, self.words[attribute])


def _settle(owners: dict[int, Owner | None], network: int | None, block: LateBlock) -> None:
    for layer, workload in block.proved():
        if owners.get(workload) is None:
            owners[workload] = Owner(network, layer)
