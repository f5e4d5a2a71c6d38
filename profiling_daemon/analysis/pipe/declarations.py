"""What a runtime has declared: its labels, event classes, networks and layers.

Labels and event classes are taken from every packet, since a backend may name an entity anywhere.
Networks and layers need `Structure`, which reads record by record and is slow. So it gets only the
links of the few packets that `protocol/sifting.py` picks, by that module's rule applied to columns.

All GUIDs here are signed, as in the columns.
"""

from collections.abc import Iterable

import numpy as np

from profiling_daemon.analysis.model import NONE, Ints
from profiling_daemon.analysis.pipe.records import Links, Records
from profiling_daemon.analysis.pipe.tables import GuidTable, Mask, no_ints, signed, unsigned
from protocol.sifting import FAR_PACKETS, may_declare
from protocol.structure import Structure
from protocol.timeline import STATIC, Link, Relationship
from protocol.vocabulary import DECLARATIONS, Word

_UNDECLARED_WORD = NONE - 1  # equals no GUID, and not NONE either
_SPARE_LABEL_BYTES = 1 << 20  # of labels that nothing is known to need, in a live reader
_LABEL_OVERHEAD = 256
_LINKS = np.array(list(Link), np.object_)  # by their numbers


class KnownDeclarations:
    def __init__(self, marked: bool) -> None:
        """`marked` says that the producer marks each packet that declares something."""
        self.networks = no_ints()
        self.numbered_entities = no_ints()  # networks, layers and workloads with dynamic GUIDs
        # Of each lasting workload. A value is NONE where it cannot be proved.
        self.workload_layers = GuidTable()
        self.workload_networks = GuidTable()
        self.workload_backends = GuidTable()
        self._structure = Structure()
        self._marked = marked
        self._distance = FAR_PACKETS  # of the next packet from the last trigger
        self._size_when_pruned = 0
        self._indexed_backend_word = -1

    def word(self, word: Word) -> int:
        """The GUID that this runtime gave a word of the vocabulary."""
        return signed(self._structure.words.get(word, _UNDECLARED_WORD))

    def text(self, label: int) -> str | None:
        return self._structure.labels.get(unsigned(label))

    def name(self, entity: int) -> str | None:
        """The name of a network or a layer."""
        return self._structure.property_of(unsigned(entity), Word.NAME)

    def layer_type(self, layer: int) -> str | None:
        return self._structure.layer_type(unsigned(layer))

    def awaiting_text(self, entity: int) -> bool:
        """Whether a label that one of an entity's properties refers to has yet to come."""
        labels = self._structure.labels
        properties = self._structure.properties.get(unsigned(entity), {})
        return not (labels.keys() >= properties.keys() and labels.keys() >= {*properties.values()})

    def event_classes(self, name: Word) -> Ints:
        """The GUIDs of the event classes that have this name."""
        classes = self._structure.event_classes.items()
        return _column(guid for guid, label in classes if self.text(label) == name)

    def event_class_label(self, event_class: int) -> int:
        """The label that names an event class, or NONE."""
        return signed(self._structure.event_classes.get(unsigned(event_class), NONE))

    def network_of(self, layer: int) -> int:
        """The network that last claimed a layer, or NONE."""
        declared = self._structure.layers.get(unsigned(layer))
        if declared is None or declared.network is None:
            return NONE
        return signed(declared.network)

    @property
    def last_late_link(self) -> int:
        """The latest link that Arm NN declared after its network had loaded, or 0."""
        return self._structure.last_late_link

    def begin(self) -> None:
        """Takes note of a timeline directory, which is a trigger."""
        self._distance = 0

    def read(self, records: Records) -> set[int] | None:
        """Takes a batch's declarations. If there was news, returns the entities that links named.

        Others may have news too, if they were `awaiting_text`.
        """
        size_before = self._structure.size
        self._read_labels(records)
        self._read_event_classes(records)
        picked = self._marked_packets(records) if self._marked else self._sift(records)
        mentioned = self._read_structure(records, picked) if len(picked) else set()
        if not mentioned and self._structure.size == size_before:
            return None
        return mentioned

    @property
    def crowded(self) -> bool:
        """Whether enough has been declared since the last `prune` to make another worthwhile."""
        return self._structure.size - self._size_when_pruned > _SPARE_LABEL_BYTES

    def prune(self, in_use: Iterable[int]) -> None:
        """Forgets all labels but the structure's, those `in_use` and the newest."""
        structure = self._structure
        needed = {*structure.words.values(), *map(unsigned, in_use)}
        for properties in structure.properties.values():
            needed.update(properties.keys(), properties.values())
        newest = []
        room = _SPARE_LABEL_BYTES
        for guid, text in reversed(structure.labels.items()):
            if guid not in needed:
                room -= _LABEL_OVERHEAD + len(text)
                if room < 0:
                    break
                newest.append(guid)
        kept = [*reversed(newest), *(needed & structure.labels.keys())]
        structure.labels = {guid: structure.labels[guid] for guid in kept}
        classes = structure.event_classes.items()
        structure.event_classes = {guid: name for guid, name in classes if name in structure.labels}
        self._size_when_pruned = structure.size

    def _read_labels(self, records: Records) -> None:
        known = self._structure.labels
        _, firsts = np.unique(records.labels.guid, return_index=True)
        labels = records.labels[firsts]
        guids = map(unsigned, labels.guid.tolist())
        for guid, text in zip(guids, records.texts(labels), strict=True):
            if guid in known:
                known[guid] = known.pop(guid)  # it becomes the newest
            else:
                self._structure.add_label(guid, text)

    def _read_event_classes(self, records: Records) -> None:
        _, firsts = np.unique(records.event_classes.guid, return_index=True)
        classes = records.event_classes[firsts]
        for guid, name in zip(classes.guid.tolist(), classes.name.tolist(), strict=True):
            self._structure.event_classes[unsigned(guid)] = unsigned(name)

    def _read_structure(self, records: Records, packets: Ints) -> set[int]:
        """Gives the structure these packets' links. Returns the entities named, if any was news."""
        structure = self._structure
        size_before = structure.size
        marks = records.entities.at[records.entities.guid == signed(DECLARATIONS.guid)]
        if np.isin(records.packet_of(marks), packets).any():
            structure.read([DECLARATIONS])
        kinds, links = _structure_links(records, packets)
        fields = _shared_guids([links.guid, links.head, links.tail, links.attribute])
        is_structural = structure.read(map(Relationship, _LINKS[kinds], *fields))
        if not is_structural and structure.size == size_before:
            return set()
        mentioned = np.union1d(links.head, links.tail[kinds == Link.RETENTION])
        self._index(mentioned.view(np.uint64).tolist())
        return set(mentioned.tolist())

    def _marked_packets(self, records: Records) -> Ints:
        entities = records.entities
        marks = entities.at[entities.guid == signed(DECLARATIONS.guid)]
        packets = records.packet_of(marks)
        opens_packet: Mask = marks == records.body_starts[packets]
        return packets[opens_packet]

    def _sift(self, records: Records) -> Ints:
        """The packets that may declare structure, for a producer that marks none."""
        labels = records.links[Link.LABEL]
        declares = (labels.tail == self.word(Word.LAYER)) | (labels.tail == self.word(Word.NETWORK))
        declares &= labels.attribute == self.word(Word.TYPE)
        triggers = records.packet_of(labels.at[declares])
        if not len(triggers) and self._distance >= FAR_PACKETS:
            return no_ints()
        packets = np.arange(len(records.packet_ends))
        last_trigger = np.full(len(packets), -self._distance)
        last_trigger[triggers] = triggers
        distance = packets - np.maximum.accumulate(last_trigger)
        self._distance = int(distance[-1]) + 1
        eventless = ~_packets_with(records, records.events.at)
        # Only links declare structure. A malformed packet has none here, so it is left out too.
        links = np.concatenate([labels.at, records.links[Link.RETENTION].at])
        return np.flatnonzero(may_declare(distance, eventless) & _packets_with(records, links))

    def _index(self, mentioned: list[int]) -> None:
        """Copies from the structure what is asked about whole columns, as far as it has changed."""
        structure = self._structure
        backend_word = structure.words.get(Word.BACKEND, -1)
        if structure.last_late_link or backend_word != self._indexed_backend_word:
            owners = structure.owners()
        else:
            owners = structure.owners_among(mentioned)
        self._indexed_backend_word = backend_word
        layers = []
        networks = []
        backends = []
        for workload, owner in owners.items():
            layers.append(owner.layer if owner else NONE)
            networks.append(NONE if owner is None or owner.network is None else owner.network)
            backends.append(structure.properties.get(workload, {}).get(backend_word, NONE))
        workloads = _column(owners)
        self.workload_layers.add(workloads, _column(layers))
        self.workload_networks.add(workloads, _column(networks))
        self.workload_backends.add(workloads, _column(backends))
        self.networks = _column(structure.networks)
        numbered = _column(
            guid for guid in mentioned if guid < STATIC and guid in structure.properties
        )
        self.numbered_entities = np.union1d(self.numbered_entities, numbered)


def _column(unsigned_guids: Iterable[int]) -> Ints:
    return np.fromiter(unsigned_guids, np.uint64).view(np.int64)


def _shared_guids(columns: list[Ints]) -> list[list[int]]:
    """The columns as unsigned lists. Equal GUIDs are one object, as the structure keeps many."""
    distinct, places = np.unique(np.concatenate(columns).view(np.uint64), return_inverse=True)
    lists: list[list[int]] = distinct.astype(np.object_)[places].reshape(len(columns), -1).tolist()
    return lists


def _structure_links(records: Records, packets: Ints) -> tuple[Ints, Links]:
    """The links in these packets that may declare structure, in order, after the kind of each."""
    labels = records.links[Link.LABEL]
    retentions = records.links[Link.RETENTION]
    kinds = np.repeat([Link.LABEL, Link.RETENTION], [len(labels), len(retentions)])
    links = labels.followed_by(retentions)
    rows = np.flatnonzero(np.isin(records.packet_of(links.at), packets))
    rows = rows[np.argsort(links.at[rows])]
    return kinds[rows], links[rows]


def _packets_with(records: Records, places: Ints) -> Mask:
    """Which packets hold any of these places."""
    holds = np.zeros(len(records.packet_ends), np.bool_)
    holds[records.packet_of(places)] = True
    return holds
