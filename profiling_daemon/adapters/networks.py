"""A network for each of the program's models, with its count of inferences."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from profiling_daemon.runtime.attributes import Attributes, checked
from profiling_daemon.runtime.declarations import OTHER
from profiling_daemon.runtime.native import fork_safe_lock
from profiling_daemon.runtime.runtime import Runtime
from profiling_daemon.runtime.spans import Span, Subject

T = TypeVar("T")
Shape = Sequence[int]

# A service may make a model for every request, and a counter is never given back.
MAX_NAMESAKES = 32
MAX_NETWORKS = 128  # of one adapter
_MAX_NAME = 120

_adding = fork_safe_lock()


class ByModel(Generic[T]):
    """A value for each model, which keeps no model alive. A value must not refer to its model.

    Unlike a `WeakKeyDictionary`, it never calls the model's own `__hash__` or `__eq__`.
    """

    def __init__(self) -> None:
        self.by_id: dict[int, T] = {}  # the hottest callers look up `id(model)` themselves
        self._references: dict[int, weakref.ref[Any]] = {}

    def get(self, model: object) -> T | None:
        return self.by_id.get(id(model))

    def set(self, model: object, value: T) -> None:
        key = id(model)
        values = self.by_id
        references = self._references

        def forget(_: object) -> None:
            values.pop(key, None)
            references.pop(key, None)

        references[key] = weakref.ref(model, forget)
        values[key] = value


class Network:
    """What one model's inferences are counted and timed as."""

    def __init__(self, runtime: Runtime, subject: Subject) -> None:
        self.name = subject.name
        self.subject = subject
        self.counter = runtime.counter(
            "network_inferences", subject.name, description="Inferences that this network has begun"
        )
        self._runtime = runtime
        self._last_inputs: tuple[list[Shape], Attributes] = ([], {})

    def inference(self, shapes: Iterable[Shape] = ()) -> Span | None:
        """Counts an inference, and returns a span for it unless the timeline is off.

        `shapes` are those of its inputs. They are read only for a span, so pass a generator.
        """
        if not self._runtime.recording:
            self.counter.add()
            return None
        span = self.subject.span()
        self.attach_inputs(span, shapes)
        self.counter.add()  # only now, since a call whose inputs have no shape is not timed
        return span

    def attach_inputs(self, span: Span, shapes: Iterable[Shape]) -> None:
        """Gives a new span its inputs' attributes, which are usually those of the last."""
        new_shapes: list[Shape] = list(map(tuple, shapes))
        last_shapes, attributes = self._last_inputs
        if new_shapes != last_shapes:
            attributes = checked(input_attributes(new_shapes))
            self._last_inputs = new_shapes, attributes
        span._attributes = attributes


def input_attributes(shapes: Iterable[Shape]) -> dict[str, int | str]:
    """Describes an inference's inputs: `1x3x8x8, 1x4` has a size of 196."""
    texts = []
    size = 0
    for shape in shapes:
        lengths = [int(length) for length in shape]
        texts.append("x".join(map(str, lengths)) or "scalar")
        size += math.prod(lengths)
    return {"input_shapes": ", ".join(texts), "input_size": size} if texts else {}


class Networks:
    """Makes one adapter's networks. Past the limits, later models share one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.by_model: ByModel[Network] = ByModel()
        self._namesakes: Counter[str] = Counter()
        self._shared: dict[str, Network] = {}

    def add(self, model: object, name: str, type: str, backend: str) -> Network:
        """Gives a model its network, unless another thread has just done so."""
        with _adding:
            network = self.by_model.get(model)
            if network is None:
                network = self._make(name[:_MAX_NAME], type, backend)
                self.by_model.set(model, network)
            return network

    def _make(self, name: str, type: str, backend: str) -> Network:
        if self._namesakes[name] >= MAX_NAMESAKES:
            why = f"Models called {name} share one network after the first {MAX_NAMESAKES}."
            return self._share(f"{name} #{MAX_NAMESAKES + 1}+", type, backend, why)
        if self._namesakes.total() >= MAX_NETWORKS:
            why = f"A framework's models share the network {OTHER} after its first {MAX_NETWORKS}."
            return self._share(OTHER, "", backend, why)
        self._namesakes[name] += 1
        return Network(self._runtime, self._runtime.network(name, type=type, backend=backend))

    def _share(self, name: str, type: str, backend: str, why: str) -> Network:
        if name not in self._shared:
            subject = self._runtime.layer(name, type=type, backend=backend)
            self._shared[name] = Network(self._runtime, subject)
            self._runtime.note(f"network {name}", why)
        return self._shared[name]
