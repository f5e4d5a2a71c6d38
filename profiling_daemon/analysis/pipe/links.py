"""Follows links, to say what each interval is an execution of and what is around it.

    network ---execution_of--> inference
       | child                    | child
     layer                        |
       | child                    v
    workload --execution_of--> execution <--nested-- the execution around it

The left side is declared once, and `KnownDeclarations` has it. The right side is new for each
inference, so it is kept here, and only until the execution has been handed out. Arm NN's input and
output layers get a new workload for each inference, so those workloads are kept here as well.

An interval that is neither an inference nor a workload's execution is a backend's own entity.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from profiling_daemon.analysis.model import NONE, Ints
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.intervals import NOT_AN_INSTANT
from profiling_daemon.analysis.pipe.records import Links, Records
from profiling_daemon.analysis.pipe.tables import GuidTable, Mask, Rows, is_among
from protocol.timeline import Link
from protocol.vocabulary import Word

_MAX_PASSING_WORKLOADS = 1 << 15


class KindCode(IntEnum):
    """The model's `Kind`, as it stands in a column."""

    INFERENCE = 0
    LAYER = 1
    ENTITY = 2
    INSTANT = 3


@dataclass
class Identities(Rows):
    """What intervals are executions of. A GUID is NONE if it is not known, or does not apply."""

    kind: Ints
    network: Ints
    # A layer, or its lasting workload if the layer is not known. Otherwise the label of a name.
    subject: Ints
    backend: Ints  # the label of its name
    workload: Ints
    understood: Mask  # no record that is still to come could tell more


@dataclass
class _Ends(Rows):
    """Links that are known to have one attribute."""

    head: Ints
    tail: Ints


class ExecutionLinks:
    def __init__(self, declarations: KnownDeclarations) -> None:
        self._declarations = declarations
        self._network_of_inference = GuidTable()
        self._workload_of_execution = GuidTable()
        self._inference_of_execution = GuidTable()
        self._outer_of_execution = GuidTable()
        self._layer_of_workload = GuidTable(_MAX_PASSING_WORKLOADS)
        self._backend_of_workload = GuidTable(_MAX_PASSING_WORKLOADS)
        self._name_of_entity = GuidTable()
        self._abandoned_inferences = 0
        self._abandoned_layers = 0

    @property
    def unfinished_inferences(self) -> int:
        return self._abandoned_inferences + len(self._network_of_inference)

    @property
    def unfinished_layers(self) -> int:
        return self._abandoned_layers + len(self._workload_of_execution)

    def read(self, records: Records) -> None:
        self._read_label_links(records.links[Link.LABEL])
        self._read_retention_links(records.links[Link.RETENTION])

    def identify(self, guids: Ints, instant_classes: Ints) -> Identities:
        """Says what these intervals are, by the links that have come so far."""
        is_inference = self._network_of_inference.has(guids)
        workload = self._workload_of_execution.get(guids)
        lasting = self._declarations.workload_layers.has(workload)
        layer = self._declarations.workload_layers.get(workload)
        layer[~lasting] = self._layer_of_workload.get(workload[~lasting])
        subject = np.where(lasting & (layer == NONE), workload, layer)

        inference = np.where(is_inference, guids, self._inference_of_execution.get(guids))
        network = self._network_of_inference.get(inference)
        orphans = (network == NONE) & (workload != NONE)
        if orphans.any():
            network[orphans] = self._declared_networks(workload[orphans], subject[orphans])

        kind = np.where(is_inference, KindCode.INFERENCE, KindCode.LAYER)
        kind[~is_inference & (workload == NONE)] = KindCode.ENTITY
        kind[instant_classes != NOT_AN_INSTANT] = KindCode.INSTANT
        understood = (is_inference | (layer != NONE)) & (network != NONE)
        entities = kind == KindCode.ENTITY
        instants = kind == KindCode.INSTANT
        outside = entities | instants
        if outside.any():
            subject[entities] = self.name_labels(guids[entities])
            subject[instants] = self._class_labels(instant_classes[instants])
            network[outside] = NONE
            understood[outside] = subject[outside] != NONE

        has_backend = (kind == KindCode.LAYER) & (subject != NONE)
        backend = np.where(has_backend, self._backends(workload), NONE)
        return Identities(kind, network, subject, backend, workload, understood)

    def parents(self, guids: Ints) -> Ints:
        """The execution directly around each of these, or NONE."""
        outer = self.outer_executions(guids)
        return np.where(outer == NONE, self._inference_of_execution.get(guids), outer)

    def outer_executions(self, guids: Ints) -> Ints:
        """The layer's execution directly around each of these, or NONE."""
        return self._outer_of_execution.get(guids)

    def name_labels(self, entities: Ints) -> Ints:
        return self._name_of_entity.get(entities)

    def awaits_children(self, guids: Ints) -> Mask:
        """Which of these executions have a child that is neither forgotten nor among them."""
        tables = (self._inference_of_execution, self._outer_of_execution)
        return is_among(guids, np.concatenate([table.values_except(guids) for table in tables]))

    def forget(self, guids: Ints) -> None:
        """Drops the links of executions that are dealt with."""
        self._network_of_inference.discard(guids)
        self._workload_of_execution.discard(guids)
        self._inference_of_execution.discard(guids)
        self._outer_of_execution.discard(guids)

    def trim(self) -> None:
        """Bounds the tables, which would otherwise fill with executions whose ends were lost."""
        self._abandoned_inferences += self._network_of_inference.trim()
        self._abandoned_layers += self._workload_of_execution.trim()
        self._inference_of_execution.trim()
        self._outer_of_execution.trim()
        self._layer_of_workload.trim()
        self._backend_of_workload.trim()
        self._name_of_entity.trim()

    def _read_label_links(self, links: Links) -> None:
        # An entity's type says what its retention links mean. If those came first, they were taken
        # for a layer execution's, and now move to the right table.
        typed = self._having(links, Word.TYPE)
        inferences = typed.head[typed.tail == self._declarations.word(Word.INFERENCE)]
        workloads = typed.head[typed.tail == self._declarations.word(Word.WORKLOAD)]
        _move(inferences, self._workload_of_execution, self._network_of_inference)
        _move(workloads, self._inference_of_execution, self._layer_of_workload)

        backends = self._having(links, Word.BACKEND)
        self._backend_of_workload.add(backends.head, backends.tail)
        names = self._having(links, Word.NAME)
        self._name_of_entity.add(names.head, names.tail)

    def _read_retention_links(self, links: Links) -> None:
        runs = self._having(links, Word.EXECUTION_OF)
        of_network = self._network_of_inference.has(runs.tail)
        of_network |= is_among(runs.head, self._declarations.networks)
        self._network_of_inference.add(runs.tail[of_network], runs.head[of_network])
        self._workload_of_execution.add(runs.tail[~of_network], runs.head[~of_network])

        children = self._having(links, Word.CHILD)
        of_layer = self._layer_of_workload.has(children.tail)
        self._layer_of_workload.add(children.tail[of_layer], children.head[of_layer])
        self._inference_of_execution.add(children.tail[~of_layer], children.head[~of_layer])

        nested = self._having(links, Word.NESTED)
        self._outer_of_execution.add(nested.tail, nested.head)

    def _having(self, links: Links, attribute: Word) -> _Ends:
        return _Ends(links.head, links.tail)[links.attribute == self._declarations.word(attribute)]

    def _declared_networks(self, workloads: Ints, layers: Ints) -> Ints:
        """The networks of executions whose inference has not come yet, or never will."""
        networks = self._declarations.workload_networks.get(workloads)
        unknown = networks == NONE
        distinct, inverse = np.unique(layers[unknown], return_inverse=True)
        claims = np.fromiter(map(self._declarations.network_of, distinct.tolist()), np.int64)
        networks[unknown] = claims[inverse]
        return networks

    def _class_labels(self, event_classes: Ints) -> Ints:
        distinct, inverse = np.unique(event_classes, return_inverse=True)
        labels = np.fromiter(map(self._declarations.event_class_label, distinct.tolist()), np.int64)
        return labels[inverse]

    def _backends(self, workloads: Ints) -> Ints:
        backends = self._declarations.workload_backends.get(workloads)
        unknown = backends == NONE
        backends[unknown] = self._backend_of_workload.get(workloads[unknown])
        return backends


def _move(guids: Ints, source: GuidTable, target: GuidTable) -> None:
    """Gives each GUID that `target` lacks its value from `source`, or else NONE."""
    guids = guids[~target.has(guids)]
    target.add(guids, source.get(guids))
    source.discard(guids)
