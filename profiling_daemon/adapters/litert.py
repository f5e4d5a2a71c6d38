"""LiteRT, `tflite_runtime` and `tf.lite`. Each invocation is an inference, without layers."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from profiling_daemon.adapters.base import Adapter
from profiling_daemon.adapters.networks import ByModel, Shape
from profiling_daemon.runtime.runtime import Runtime
from profiling_daemon.runtime.spans import Span

# For each package, the lowest version that is known, and the first that is not.
_VERSIONS = {
    "ai_edge_litert": ((1, 0), (3,)),
    "tflite_runtime": ((2, 5), (3,)),
    "tensorflow": ((2, 5), (3,)),
}
_UNNAMED = "LiteRT model"  # it was loaded from memory, or before the adapter started
_NO_LAYERS = "LiteRT's Python API gives no times by operator, so its inferences have no layers."


class _LiteRtAdapter(Adapter):
    """What LiteRT's two ways of running a model have in common."""

    framework = "LiteRT"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._file_names: ByModel[str] = ByModel()
        self._has_noted = False

    def _check_version(self, module: ModuleType) -> None:
        package = module.__name__.partition(".")[0]
        # TensorFlow has none yet, while it imports its own interpreter.
        version = getattr(sys.modules[package], "__version__", None)
        if version:
            self.require_version(version, *_VERSIONS[package])

    def _name_after_file(self, model: object, path: Any) -> None:
        if path:
            self._file_names.set(model, os.path.basename(os.fsdecode(path)))

    def _begin(self, model: object, shapes: Iterable[Shape], signature: Any = None) -> Span | None:
        if not self._has_noted:
            self._has_noted = True
            self.runtime.note("LiteRT layers", _NO_LAYERS)
        network = self.network(model, self._file_names.get(model) or _UNNAMED)
        span = network.inference(shapes)
        if span is not None and signature is not None:
            span.set(signature=signature)
        return span


class InterpreterAdapter(_LiteRtAdapter):
    """Times an `Interpreter` and its signature runners."""

    def install(self, module: ModuleType) -> None:
        self._check_version(module)
        self.after(module.Interpreter, "__init__", self._loaded)
        self.time(module.Interpreter, "invoke", self._invoke)
        self.time(module.SignatureRunner, "__call__", self._run_signature)

    def _loaded(
        self, result: None, interpreter: Any, /, model_path: Any = None, *rest: Any, **options: Any
    ) -> None:
        self._name_after_file(interpreter, model_path)

    def _invoke(self, interpreter: Any) -> Span | None:
        return self._begin(interpreter, _input_shapes(interpreter))

    def _run_signature(self, runner: Any, /, **inputs: Any) -> Span | None:
        shapes = (array.shape for array in inputs.values())
        return self._begin(runner._interpreter, shapes, runner._signature_key)


class CompiledModelAdapter(_LiteRtAdapter):
    """Times a `CompiledModel`."""

    def install(self, module: ModuleType) -> None:
        self._check_version(module)
        self.after(module.CompiledModel, "from_file", self._loaded)
        self.time(module.CompiledModel, "run_by_name", self._run_by_name)
        self.time(module.CompiledModel, "run_by_index", self._run_by_index)

    def _loaded(
        self, model: Any, cls: type, /, model_path: Any, *rest: Any, **options: Any
    ) -> None:
        self._name_after_file(model, model_path)

    def _run_by_name(
        self, model: Any, signature_key: str, input_map: Mapping[str, Any], output_map: Any
    ) -> Span | None:
        return self._begin(model, _buffer_shapes(input_map.values()), signature_key)

    def _run_by_index(
        self, model: Any, signature_index: int, input_buffers: Any, output_buffers: Any
    ) -> Span | None:
        # Reading an iterator would use it up.
        buffers = input_buffers if isinstance(input_buffers, list | tuple) else ()
        span = self._begin(model, _buffer_shapes(buffers))
        if span is not None:
            span.set(signature=model.get_signature_by_index(signature_index)["key"])
        return span


def _input_shapes(interpreter: Any) -> Iterator[Shape]:
    for details in interpreter.get_input_details():
        yield details["shape"]


def _buffer_shapes(buffers: Iterable[Any]) -> Iterator[Shape]:
    for buffer in buffers:
        if hasattr(buffer, "get_tensor_details"):  # early versions cannot tell
            yield buffer.get_tensor_details()["shape"]
