"""Makes the model's networks, layers and entities from GUIDs, one object for each.

A subject is handed out with its first execution, which may come before its name. So `rename` fills
in what has been declared since.

Nothing declares a layer's parent. It is taken from the layer's earliest execution, so that it does
not depend on which executions were read together.
"""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakValueDictionary

from profiling_daemon.analysis.model import NONE, Entity, Kind, Layer, Network, Subject
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.tables import unsigned

# The GUIDs of a network and a layer, and the label of a backend's name. One is made for each layer
# in each batch, so it is a bare tuple.
_LayerKey = tuple[int, int, int]


class Sighting(NamedTuple):
    """One execution of a layer."""

    start: int
    execution: int  # breaks a tie, since the outer of two executions is numbered first
    around: Layer | None  # None if it ran directly in its inference


class Subjects:
    """The subjects of one runtime. Any GUID may be NONE, for not known."""

    def __init__(self, declarations: KnownDeclarations) -> None:
        self._declarations = declarations
        self._networks: dict[int, Network] = {}
        self._layers: dict[_LayerKey, Layer] = {}
        self._keys_of: dict[int, tuple[_LayerKey, ...]] = {}  # by the layer's GUID
        self._awaiting_text: set[_LayerKey] = set()
        self._earliest: dict[Layer, Sighting] = {}
        # Layers whose parent is not known to have run before them. Every circle has one of these.
        self._ahead_of_parent: set[Layer] = set()
        # A backend may make up names without end, so an entity lasts only while a view holds it.
        self._entities: WeakValueDictionary[tuple[Kind, int], Entity] = WeakValueDictionary()
        self._unnamed_entities: WeakValueDictionary[tuple[Kind, int], Entity]
        self._unnamed_entities = WeakValueDictionary()

    def network(self, guid: int) -> Network:
        if guid not in self._networks:
            identifier = None if guid == NONE else str(unsigned(guid))
            name = self._declarations.name(guid)
            self._networks[guid] = Network(identifier, name, order=guid)
        return self._networks[guid]

    def layer(self, network: int, guid: int, backend: int) -> Layer:
        key = (network, guid, backend)
        layer = self._layers.get(key)
        if layer is None:
            layer = Layer(self.network(network), order=guid)
            self._layers[key] = layer
            self._keys_of[guid] = (*self._keys_of.get(guid, ()), key)
            self._describe_layer(key)
        return layer

    def entity(self, kind: Kind, label: int) -> Entity:
        """A backend's entity or instant, which is known by the label of its name."""
        entity = self._entities.get((kind, label))
        if entity is None:
            entity = Entity(kind, self._declarations.text(label), order=label)
            self._entities[kind, label] = entity
            if entity.name is None:
                self._unnamed_entities[kind, label] = entity
        return entity

    @property
    def entity_labels(self) -> list[int]:
        """The labels that name the entities which some view still holds."""
        return [label for _, label in self._entities]

    def rename(self, mentioned: set[int]) -> None:
        """Brings names, types and backends up to date with the declarations.

        `mentioned` has the entities that new links name.
        """
        for guid, network in self._networks.items():
            network.name = self._declarations.name(guid)
        for guid in mentioned:
            self._awaiting_text.update(self._keys_of.get(guid, ()))
        outdated = self._awaiting_text
        self._awaiting_text = set()
        for key in outdated:
            self._describe_layer(key)
        for (kind, label), entity in list(self._unnamed_entities.items()):
            entity.name = self._declarations.text(label)
            if entity.name is not None:
                del self._unnamed_entities[kind, label]

    def earliest_start(self, subject: Subject) -> int:
        """The start of the execution that gave a layer its parent, or NONE, which is later."""
        sighting = self._earliest.get(subject) if isinstance(subject, Layer) else None
        return sighting.start if sighting else NONE

    def place_layers(self, sightings: Iterable[tuple[Layer, Sighting]]) -> None:
        """Gives each layer the parent that it had in its earliest execution so far."""
        for layer, sighting in sightings:
            if layer not in self._earliest or _rank(sighting) < _rank(self._earliest[layer]):
                self._earliest[layer] = sighting
                self._ahead_of_parent.add(layer)
        for layer in self._ahead_of_parent:
            layer.parent = self._earliest[layer].around
        self._ahead_of_parent = set(filter(self._is_ahead_of_parent, self._ahead_of_parent))
        self._break_circles()

    def _is_ahead_of_parent(self, layer: Layer) -> bool:
        if layer.parent is None:
            return False
        of_parent = self._earliest.get(layer.parent)
        return of_parent is None or _rank(self._earliest[layer]) <= _rank(of_parent)

    def _describe_layer(self, key: _LayerKey) -> None:
        _, guid, backend = key
        layer = self._layers[key]
        layer.name = self._declarations.name(guid)
        layer.type = self._declarations.layer_type(guid)
        layer.backend = layer.backend or self._declarations.text(backend)
        lacks_backend = backend != NONE and layer.backend is None
        if lacks_backend or self._declarations.awaiting_text(guid):
            self._awaiting_text.add(key)

    def _break_circles(self) -> None:
        """Where parents lead in a circle, the layer that ran first becomes the outermost."""
        visited: set[Layer] = set()
        for first in self._ahead_of_parent:
            path: list[Layer] = []
            layer: Layer | None = first
            while layer is not None and layer not in visited:
                visited.add(layer)
                path.append(layer)
                layer = layer.parent
            if layer is not None and layer in path:
                circle = path[path.index(layer) :]
                min(circle, key=lambda member: _rank(self._earliest[member])).parent = None


def _rank(sighting: Sighting) -> tuple[int, int]:
    return sighting.start, sighting.execution
