"""Picks the few packets that declare structure out of a batch, and answers what is called what."""

from collections.abc import Iterable

import numpy as np

from profiling_daemon.analysis.pipe.columns import NONE, Ints, Lookup, Records, signed, unsigned
from protocol.packets import ByteOrder
from protocol.structure import Structure
from protocol.timeline import STATIC, Link, decode_records

# The end of a structure may declare no layer, so the packets behind one are decoded too: the next few whatever they
# hold, and many more if they hold no event, since another thread's inferences may lie between.
_NEAR_PACKETS = 32
_FAR_PACKETS = 2048
_SPARE_LABEL_BYTES = 1 << 20  # of labels that nothing is known to need, in a live reader
_LABEL_OVERHEAD = 256


class Names:
    def __init__(self) -> None:
        self.structure = Structure()
        self.owners = Lookup(
            3
        )  # lasting workload -> its layer, network and backend, where they can be proved
        self.networks: Ints = np.empty(0, np.int64)
        self.entities: Ints = self.networks  # networks, layers and lasting workloads
        self._since = _FAR_PACKETS  # packets since the last that declared a layer or a network
        self._size_when_pruned = 0

    def word(self, text: str) -> int:
        """The GUID that this runtime gave a word of the vocabulary."""
        return signed(self.structure.words.get(text, NONE - 1))

    def label(self, guid: int) -> str | None:
        return self.structure.labels.get(unsigned(guid))

    def mark(self, entity: int, attribute: str) -> str | None:
        return self.structure.mark(unsigned(entity), attribute)

    def classes(self, name: str) -> list[int]:
        return [
            signed(guid)
            for guid, label in self.structure.event_classes.items()
            if self.label(label) == name
        ]

    def class_name(self, guid: int) -> str | None:
        return self.label(self.structure.event_classes.get(unsigned(guid), guid))

    def read(self, records: Records, order: ByteOrder, thread_id_size: int) -> None:
        structure = self.structure
        guids, firsts = np.unique(records.long(records.labels + 1), return_index=True)
        for guid, at in zip(guids.tolist(), records.labels[firsts].tolist(), strict=True):
            if unsigned(guid) in structure.labels:  # it becomes the newest
                structure.labels[unsigned(guid)] = structure.labels.pop(unsigned(guid))
            else:
                structure.add_label(unsigned(guid), records.text(at))
        classes = records.event_classes[
            np.unique(records.long(records.event_classes + 1), return_index=True)[1]
        ]
        for guid, name in zip(
            records.long(classes + 1).tolist(), records.long(classes + 3).tolist(), strict=True
        ):
            structure.event_classes[unsigned(guid)] = unsigned(name)
        changed = False
        for packet in self._sift(records).tolist():
            changed |= structure.read(decode_records(records.body(packet), order, thread_id_size))
        if changed:
            self._index()

    @property
    def crowded(self) -> bool:
        return self.structure.size - self._size_when_pruned > _SPARE_LABEL_BYTES

    def prune(self, in_use: Iterable[int]) -> None:
        """Forgets all labels but the structure's, those `in_use` and the newest. What they named becomes unknown."""
        structure = self.structure
        needed = {*structure.words.values(), *map(unsigned, in_use)}
        for marks in structure.marks.values():
            needed.update(marks.keys(), marks.values())
        spare = []
        room = _SPARE_LABEL_BYTES
        for guid, text in reversed(structure.labels.items()):
            if guid not in needed:
                room -= _LABEL_OVERHEAD + len(text)
                if room < 0:
                    break
                spare.append(guid)
        kept = [*reversed(spare), *(needed & structure.labels.keys())]
        structure.labels = {guid: structure.labels[guid] for guid in kept}
        classes = structure.event_classes.items()
        structure.event_classes = {guid: name for guid, name in classes if name in structure.labels}
        self._size_when_pruned = structure.size

    def _sift(self, records: Records) -> Ints:
        links, count = records.links[Link.LABEL], len(records.ends)
        declaring = (links.tail == self.word("layer")) | (links.tail == self.word("network"))
        triggers = records.packet_of(links.at[declaring & (links.attribute == self.word("type"))])
        if not len(triggers) and self._since >= _FAR_PACKETS:
            return triggers
        latest = np.full(count, -1 - self._since)
        latest[triggers] = triggers
        distance = np.arange(count) - np.maximum.accumulate(latest)
        self._since = int(distance[-1])
        wanted = distance < _FAR_PACKETS
        eventful = records.packet_of(records.events.at)
        wanted[eventful] = distance[eventful] < _NEAR_PACKETS
        linking = np.zeros(count, np.bool_)  # which also leaves out malformed packets
        linking[records.packet_of(np.concatenate([links.at, records.links[Link.RETENTION].at]))] = (
            True
        )
        return np.flatnonzero(wanted & linking)

    def _index(self) -> None:
        structure = self.structure
        backend_word = structure.words.get("backendId", -1)
        rows = []
        for workload, owner in structure.owners().items():
            layer = owner.layer if owner else NONE
            network = NONE if owner is None or owner.network is None else owner.network
            rows.append(
                (
                    workload,
                    layer,
                    network,
                    structure.marks.get(workload, {}).get(backend_word, NONE),
                )
            )
        self.owners = Lookup(3)
        self.owners.add(*np.array(rows, np.uint64).reshape(-1, 4).view(np.int64).T)
        self.networks = np.array(list(structure.networks), np.uint64).view(np.int64)
        self.entities = np.array([guid for guid in structure.marks if guid < STATIC], np.int64)
