"""The shapes of a run's inputs, for each of ONNX Runtime's ways of running."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from profiling_daemon.adapters.base import Adapter
from profiling_daemon.adapters.networks import ByModel, Shape


class Inputs:
    """Its methods name their arguments as ONNX Runtime's do, since callers may use the names."""

    def __init__(self, adapter: Adapter, binding_class: type) -> None:
        # An `IOBinding` does not tell what is bound to it, so each binding is noted as it is made.
        self._bound: ByModel[dict[str, list[Shape]]] = ByModel()
        adapter.after(binding_class, "bind_cpu_input", self._bind_array)
        adapter.after(binding_class, "bind_ortvalue_input", self._bind_value)
        adapter.after(binding_class, "bind_input", self._bind_buffer)
        adapter.after(binding_class, "clear_binding_inputs", self._clear)

    def ways_of_running(self) -> dict[str, Callable[..., Iterable[Shape]]]:
        """Each method that runs and waits, with what finds the shapes among its arguments."""
        return {
            "run": self.of_feed,
            "run_with_ort_values": self._of_values,
            "run_with_iobinding": self._of_binding,
            "run_with_ortvaluevector": self._of_vector,
        }

    def of_feed(self, output_names: Any, input_feed: Any, run_options: Any = None) -> list[Shape]:
        return [shape for value in input_feed.values() for shape in _shapes(value)]

    def _of_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> list[Shape]:
        return self.of_feed(output_names, input_dict_ort_values)

    def _of_binding(self, iobinding: Any, run_options: Any = None) -> list[Shape]:
        bound = self._bound.get(iobinding) or {}
        return [shape for shapes in list(bound.values()) for shape in shapes]

    def _of_vector(
        self, run_options: Any, feed_names: Any, feeds: Any, *_: Any, **__: Any
    ) -> list[Shape]:
        return [shape for index in range(len(feeds)) for shape in _shapes(feeds[index])]

    def _bind_array(self, _: None, binding: Any, name: str, arr_on_cpu: Any) -> None:
        self._bind(binding, name, _shapes(arr_on_cpu))

    def _bind_value(self, _: None, binding: Any, name: str, ortvalue: Any) -> None:
        self._bind(binding, name, _shapes(ortvalue))

    def _bind_buffer(
        self,
        _: None,
        binding: Any,
        name: str,
        device_type: Any,
        device_id: Any,
        element_type: Any,
        shape: Shape,
        buffer_ptr: Any,
    ) -> None:
        self._bind(binding, name, [tuple(shape)])

    def _clear(self, _: None, binding: Any) -> None:
        self._bound.set(binding, {})

    def _bind(self, binding: Any, name: str, shapes: Iterable[Shape]) -> None:
        bound = self._bound.get(binding)
        if bound is None:
            bound = {}
            self._bound.set(binding, bound)
        bound[name] = list(shapes)


def _shapes(value: Any) -> Iterator[Shape]:
    """Of an array, an `OrtValue`, a list of arrays, or a tensor that is given as nested lists."""
    if hasattr(value, "is_tensor"):
        if value.has_value() and value.is_tensor():
            yield value.shape()
    elif hasattr(value, "shape"):
        yield value.shape
    elif isinstance(value, list) and value and getattr(value[0], "ndim", 0) > 0:
        for array in value:
            yield array.shape
    elif isinstance(value, list):
        lengths = []
        while isinstance(value, list):
            lengths.append(len(value))
            value = value[0] if value else None
        yield lengths
