"""What a timeline says about a runtime's networks, as opposed to their executions.

The daemon keeps one `Structure` for each runtime, to tell clients that join late; analysis keeps one to name layers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from protocol.timeline import STATIC, Entity, EventClass, Label, Link, Record, Relationship

VOCABULARY = (
    *("name", "type", "backendId", "processId", "child", "execution_of", "connection"),
    *(
        "network",
        "layer",
        "workload",
        "inference",
        "workload_execution",
        "start_of_life",
        "end_of_life",
    ),
    *("nested", "dropped_spans"),  # the Python library's own
)
_LOOSE_ENTITIES = (
    1024  # labels come before the link that shows an entity to be structure, but never long before
)
_ENTRY_SIZE = 256  # about what one network, layer, workload or label costs in memory


@dataclass(slots=True)
class Layer:
    declared_at: int  # the GUID of its latest declaration
    network: int | None = (
        None  # the latest that claimed it: two loads of one model share their layers' GUIDs
    )
    awaits_workload: bool = True
    inputs: set[int] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class Owner:
    network: int | None
    layer: int


class _LateBlock:
    """Arm NN, activated after a load, links every layer to every workload. The k-th layer owns the k-th workload.

    That holds only while no layer is missing, so counting stops at the first sign of a lost packet: a list of
    workloads that differs from the first, or a connection from a layer that was not declared.
    """

    def __init__(self) -> None:
        self.declared: set[int] = set()
        self.workloads: list[int] = []
        self.layers: list[int] = []
        self._position = 0
        self._trusted: int | None = None

    def link(self, layer: int, workload: int) -> None:
        if not self.layers or self.layers[-1] != layer:
            if self._position != len(self.workloads):
                self.distrust_from(len(self.layers))
            self.layers.append(layer)
            self._position = 0
        if len(self.layers) == 1:
            self.workloads.append(workload)
        elif self.workloads[self._position : self._position + 1] != [workload]:
            self.distrust_from(min(self._position, len(self.layers) - 1))
        self._position += 1

    def distrust_from(self, index: int) -> None:
        self._trusted = index if self._trusted is None else min(index, self._trusted)

    def proved(self) -> Iterable[tuple[int, int]]:
        return zip(self.layers[: self._trusted], self.workloads, strict=False)


class Structure:
    def __init__(self) -> None:
        self.labels: dict[int, str] = {}
        self.words: dict[str, int] = {}  # the GUIDs that this runtime gave the vocabulary
        self.event_classes: dict[int, int] = {}
        self.networks: dict[int, dict[int, None]] = {}  # each with its layers, in order
        self.layers: dict[int, Layer] = {}
        self.marks: dict[int, dict[int, int]] = {}  # entity -> attribute -> label
        self.size = 0  # an estimate in bytes, which grows whenever something is learned
        self.last_late_link = (
            0  # the GUID of the latest link that was declared after its network had loaded
        )
        self._owners: dict[int, Owner | None] = {}
        self._blocks: dict[int | None, _LateBlock] = {}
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
                self.size += _ENTRY_SIZE * (record.guid not in self.event_classes)
                self.event_classes[record.guid] = record.name
                structural = True
        return structural

    def add_label(self, guid: int, text: str) -> None:
        if guid not in self.labels:
            self.labels[guid] = text
            self.size += _ENTRY_SIZE + len(text)
            if text in VOCABULARY:
                self.words.setdefault(text, guid)

    def mark(self, entity: int, attribute: str) -> str | None:
        """An entity's label, such as its `name`."""
        label = self.marks.get(entity, {}).get(self.words.get(attribute, -1))
        return None if label is None else self.labels.get(label)

    def owners(self) -> dict[int, Owner | None]:
        """The layer of each lasting workload; None where that cannot be proved."""
        owners = dict(self._owners)
        for network, block in self._blocks.items():
            _settle(owners, network, block)
        return owners

    def _label_link(self, link: Relationship) -> bool:
        head = link.head
        if link.attribute != self.words.get("type"):
            marks = self.marks.get(head)
            if marks is None:
                marks = self._loose.setdefault(head, {})
                if len(self._loose) > _LOOSE_ENTITIES:
                    del self._loose[next(iter(self._loose))]
            elif link.attribute not in marks:
                self.size += _ENTRY_SIZE
            if head in self.marks or len(marks) < 8:
                marks[link.attribute] = link.tail
            return head in self.layers or head in self.networks
        if link.tail == self.words.get("network"):
            self.networks.setdefault(head, {})
            if block := self._blocks.pop(head, None):
                _settle(self._owners, head, block)  # a structure seen earlier wins
        elif link.tail == self.words.get("layer"):
            self.layers.setdefault(head, Layer(link.guid)).declared_at = link.guid
        else:
            return False
        self._keep(head)
        return True

    def _retention_link(self, link: Relationship) -> bool:
        head, tail = link.head, link.tail
        if link.attribute == self.words.get("connection") and (layer := self.layers.get(tail)):
            self.size += _ENTRY_SIZE * (head not in layer.inputs)
            layer.inputs.add(head)
            block = self._block(layer.network)
            if head not in block.declared:
                block.distrust_from(len(block.layers))
            return True
        if link.attribute != self.words.get("child"):
            return False
        if head in self.networks:
            layer = self.layers.setdefault(tail, Layer(0))
            self._keep(tail)
            if tail not in self.networks[head]:
                self.networks[head][tail] = None
                self.size += _ENTRY_SIZE
                layer.awaits_workload = True
            layer.network = head
            self._block(head).declared.add(tail)
            return True
        if (layer := self.layers.get(head)) is None:
            return False
        if (
            tail < layer.declared_at < STATIC
        ):  # the workload is older than the declaration, so that came late
            block = self._block(layer.network)
            if len(block.layers) + len(block.workloads) <= len(self.marks) * 2:
                block.link(head, tail)
            self._owners.setdefault(tail, None)
            self.last_late_link = link.guid
        elif layer.awaits_workload:
            layer.awaits_workload = False
            self._owners[tail] = Owner(layer.network, head)
        else:
            return False  # input and output layers get a new workload for every inference
        self._keep(tail)
        return True

    def _block(self, network: int | None) -> _LateBlock:
        if network not in self._blocks:
            self._blocks[network] = _LateBlock()
        return self._blocks[network]

    def _keep(self, entity: int) -> None:
        if entity not in self.marks:
            self.marks[entity] = self._loose.pop(entity, {})
            self.size += _ENTRY_SIZE

    def restate(self) -> Iterator[Record]:
        """Records that give a reader all of this, with each layer linked to its own workload only."""
        yield from (Label(guid, text) for guid, text in self.labels.items())
        yield from (EventClass(guid, name) for guid, name in self.event_classes.items())
        workloads = {owner: workload for workload, owner in self.owners().items() if owner}
        orphans = [guid for guid, layer in self.layers.items() if layer.network is None]
        for network, layers in [*self.networks.items(), (None, orphans)]:
            if network is not None:
                yield from self._declare(network, "network")
            for layer in layers:
                yield from self._declare(layer, "layer")
                if network is not None:
                    yield self._retain(network, layer, "child")
                yield from (
                    self._retain(source, layer, "connection")
                    for source in self.layers[layer].inputs
                )
                if (workload := workloads.get(Owner(network, layer))) is not None:
                    yield from self._declare(workload, "workload")
                    yield self._retain(layer, workload, "child")

    def _declare(self, entity: int, kind: str) -> Iterator[Record]:
        yield Entity(entity)
        yield from (
            Relationship(Link.LABEL, 0, entity, label, key)
            for key, label in self.marks[entity].items()
        )
        yield Relationship(
            Link.LABEL, 0, entity, self.words.get(kind, 0), self.words.get("type", 0)
        )

    def _retain(self, head: int, tail: int, attribute: str) -> Relationship:
        return Relationship(Link.RETENTION, 0, head, tail, self.words[attribute])


def _settle(owners: dict[int, Owner | None], network: int | None, block: _LateBlock) -> None:
    for layer, workload in block.proved():
        if owners.get(workload) is None:
            owners[workload] = Owner(network, layer)
