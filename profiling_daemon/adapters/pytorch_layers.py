"""Names each PyTorch module that is called, by its path in the model.

A module knows neither its name nor its parent, nothing may be stored on it, and a model can change
between any two calls. So a module is looked for when it is first called: below the module that
calls it, and then in the whole model. Later calls only check that it is still in that place.

    called from    the module is                          its name
    block          `block.convs[0]`                       block.convs.0
    left, right    both `left.act` and `right.act`        left.act, right.act
    block          `embed`, handed to it as an argument   embed
    block          a `ReLU()` made inside `forward`       block.<ReLU>

Modules are held only by weak references, and compared only by identity.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from profiling_daemon.runtime.declarations import MAX_NAMES
from profiling_daemon.runtime.spans import Subject

Module = Any  # a `torch.nn.Module`; only the program imports PyTorch

_INFERENCES_PER_CHECK = 16


class Slot(NamedTuple):
    """Where a module is registered: under `key`, in the module `owner`."""

    path: str  # from where the search began
    owner: weakref.ref[Module]
    key: str


class Layer:
    """One module, at one path.

    A real model empties the processor's caches between two calls, and each object that a call then
    touches costs about a microsecond. So the slot's fields are copied, and not referred to.
    """

    __slots__ = (
        "_key",
        "_owner",
        "backend",
        "callees",
        "module",
        "name",
        "on_cpu",
        "path",
        "subjects",
        "type",
    )

    def __init__(self, module: Module, path: str, name: str, slot: Slot | None) -> None:
        self.module = weakref.ref(module)
        self.path = path
        self.name = name
        self.type = class_name(module)
        self.backend = ""  # of its latest call
        self.subjects: dict[str, Subject] = {}  # by backend
        self.on_cpu: Subject | None = None  # the one among them that most calls use
        self.callees: dict[int, Layer] = {}  # by the id of their modules
        self._owner = slot.owner if slot else None
        self._key = slot.key if slot else ""

    def describes(self, module: Module) -> bool:
        """Whether this is its module, which has not been moved or replaced since."""
        owner = self._owner and self._owner()
        return self.module() is module and _holds(owner, self._key, module)


# What has been searched in this inference. A module that is made on the fly is in none of it, and
# must not cost a walk of the model at each call.
Searches = dict[Layer, dict[int, Slot]]


class LayerTree:
    """The layers of one model. Their names begin with `prefix`, if there is one."""

    def __init__(self, model: Module, name: str, prefix: str) -> None:
        self.root = Layer(model, prefix, name, None)
        # For each inference: whether to ask all layers for their devices, though none seems in use.
        self.checks_due = itertools.cycle([True] + [False] * (_INFERENCES_PER_CHECK - 1))
        self._by_path: dict[str, Layer] = {}
        self._first_types: dict[str, str] = {}  # by path

    def find(self, module: Module, caller: Layer, searches: Searches) -> Layer:
        """The layer for a module that is not among its caller's `callees`."""
        for start in (caller, self.root):
            if start.module() is module:
                return start
            slot = _slot_below(start, module, searches)
            if slot is not None:
                layer = self._registered(module, _join(start.path, slot.path), slot)
                if len(caller.callees) >= MAX_NAMES:  # of modules that are long gone
                    caller.callees.clear()
                caller.callees[id(module)] = layer
                return layer
        path = _join(caller.path, f"<{class_name(module)}>")
        return Layer(module, path, path, None)

    def _registered(self, module: Module, path: str, slot: Slot) -> Layer:
        layer = self._by_path.get(path)
        if layer is not None and layer.describes(module):
            return layer
        layer = Layer(module, path, path, slot)
        # A name keeps its first type in reports, so a replacement of another class needs its own.
        if self._first_types.get(path, layer.type) != layer.type:
            layer.name = f"{path} ({layer.type})"
        if path in self._by_path or len(self._by_path) < MAX_NAMES:
            self._by_path[path] = layer
            self._first_types.setdefault(path, layer.type)
        return layer


def class_name(module: Module) -> str:
    """The class that the program wrote, also once the module is compiled, scripted or traced."""
    kind = type(module)
    if kind.__module__.startswith("torch."):
        if kind.__name__ == "OptimizedModule":
            return class_name(module._orig_mod)
        if kind.__module__.startswith("torch.jit."):
            return str(getattr(module, "original_name", kind.__name__))
    return str((getattr(kind, "cls_to_become", None) or kind).__name__)  # as for a `LazyLinear`


def _slot_below(start: Layer, module: Module, searches: Searches) -> Slot | None:
    top = start.module()
    if start not in searches:
        searches[start] = _all_slots(top)
    slot = searches[start].get(id(module))
    if slot is not None and _holds(slot.owner(), slot.key, module):
        return slot
    for key, child in _children(top).items():  # `forward` may have added it since the search
        if child is module:
            return Slot(key, weakref.ref(top), key)
    return None


def _holds(owner: Module | None, key: str, module: Module) -> bool:
    if owner is None:
        return False
    children = owner._modules
    return key in children and children[key] is module


def _all_slots(top: Module) -> dict[int, Slot]:
    """The nearest slot of each module below `top`, by the module's id."""
    slots: dict[int, Slot] = {}
    waiting = deque([("", top)])
    while waiting:
        path, owner = waiting.popleft()
        for key, child in _children(owner).items():
            if child is not None and id(child) not in slots:
                slot = Slot(_join(path, key), weakref.ref(owner), key)
                slots[id(child)] = slot
                waiting.append((slot.path, child))
    return slots


def _children(module: Module) -> Mapping[str, Module]:
    return getattr(module, "_modules", {})  # it has none if it never called `Module.__init__`


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
