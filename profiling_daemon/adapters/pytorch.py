"""Profiles PyTorch: an outermost module call is an inference, and each one inside it a layer.

PyTorch's public way to see module calls is a global hook, which breaks `torch.compile` with
`fullgraph`. Its `Module.__call__` is four lines that choose between two methods, so ours takes the
place of that function and makes the same choice. The stack is then no deeper than before, and
recursion limits and the stack levels of warnings mean what they meant.

It stands aside wherever a call is no inference: while PyTorch traces or compiles the model, inside
compiled code, and when a backward pass computes a checkpointed module again.
"""

import sys
from collections import UserDict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType, FunctionType, ModuleType
from typing import Any

from profiling_daemon.adapters.base import Adapter, Function, UnknownVersionError
from profiling_daemon.adapters.networks import ByModel, Network, Shape, input_attributes
from profiling_daemon.adapters.pytorch_layers import Layer, LayerTree, Module, Searches, class_name
from profiling_daemon.runtime.spans import Span

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_CPU = "CPU"
_INPUT_DEPTH = 3  # of lists and dicts in which inputs are looked for
_LONG_LIST = 64
# The modules of PyTorch that call a model in order to learn its graph.
_TRACERS = (
    "torch._dynamo.convert_frame",
    "torch._export",
    "torch._inductor.compile_fx",
    "torch.export",
    "torch.fx._symbolic_trace",
    "torch.jit._trace",
)


class _Call:
    """A module call. As with spans, one that has ended is only marked so, and later skipped."""

    __slots__ = ("around", "backend", "is_open", "layer", "searches", "span", "tree")
    around: "_Call | None"
    is_open: bool
    span: Span
    tree: LayerTree | None  # None if the timeline was off at first; the rest is then not set
    searches: Searches
    layer: Layer
    backend: str


class PyTorchAdapter(Adapter):
    """Times every call of a `torch.nn.Module`."""

    framework = "PyTorch"

    def install(self, module: ModuleType) -> None:
        self.require_version(module.__version__, (2, 7), (3,))
        self._torch = module
        self._last_call: ContextVar[_Call | None] = ContextVar("module call", default=None)
        self._trees: ByModel[dict[str, LayerTree]] = ByModel()  # by prefix
        kind = module.nn.Module
        if kind.__call__.__code__.co_names != ("_compiled_call_impl", "_call_impl"):
            raise UnknownVersionError("its Module.__call__ is not the one that the adapter knows")
        call = self._make_call(kind.__call__)
        for name in ("__call__", "_wrapped_call_impl"):  # one function, pickled by the second name
            self.replace(kind, name, lambda original: call)
        # Dynamo goes straight to `forward` only past the `__call__` that it found at its import.
        dynamo = sys.modules.get("torch._dynamo.variables.nn_module")
        if hasattr(dynamo, "unpatched_nn_module_call"):
            self.replace(dynamo, "unpatched_nn_module_call", lambda original: call)

    def _make_call(self, original: Function) -> Function:
        """Makes our `Module.__call__`."""
        dynamo = self._torch._C._dynamo.eval_frame
        is_being_compiled = self._torch.compiler.is_dynamo_compiling
        compiler_at_work = dynamo.get_eval_frame_callback
        begin = self._begin

        def call(self: Module, *args: Any, **kwargs: Any) -> Any:
            compiled = self._compiled_call_impl
            run = self._call_impl if compiled is None else compiled
            # Dynamo takes the first test for true, and so never reads further. The second keeps it
            # from compiling our other functions, between two graphs.
            if is_being_compiled() or compiler_at_work() is not None:
                return run(*args, **kwargs)
            this = begin(self, args, kwargs)
            if this is None:
                return run(*args, **kwargs)
            try:
                this.is_open = True
                with this.span:
                    return run(*args, **kwargs)
            finally:
                this.is_open = False

        # Dynamo is to compile the module's `forward`, and not this function.
        actions = dynamo._FrameAction
        strategy = dynamo._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        dynamo.set_code_exec_strategy(call.__code__, strategy)
        # With PyTorch's globals, a filter on its module still matches the warnings that name this
        # frame. So `call` can use no global of this file.
        return FunctionType(call.__code__, original.__globals__, closure=call.__closure__)

    def _begin(self, module: Module, args: Arguments, kwargs: Keywords) -> _Call | None:
        """Prepares to time a call, unless it is not to be timed. It never raises."""
        try:
            around = self._last_call.get()
            while around is not None and not around.is_open:
                around = around.around
            if around is None:
                call = self._begin_inference(module, args, kwargs)
            elif around.tree is not None:
                call = self._begin_layer(module, args, kwargs, around, around.tree)
            else:
                return None
            if call is not None:
                call.around = around
                call.is_open = False
                self._last_call.set(call)
            return call
        except (RecursionError, MemoryError):
            return None  # the program's trouble, which its own call is about to meet
        except Exception as error:
            self.fail(error)
            return None

    def _begin_inference(self, model: Module, args: Arguments, kwargs: Keywords) -> _Call | None:
        if not self.on or self._is_tracing() or self._torch._C._current_graph_task_id() != -1:
            return None
        trees = self._trees.get(model)
        if trees is None:
            trees = {}
            self._trees.set(model, trees)
            self._explain_direct_forward()
        network = self._network_for(model)
        network.counter.add()
        call = _Call()
        if not self.runtime.recording:
            call.tree = None
            call.span = network.subject.span()
            return call

        # Inside the program's span, the layers of several models share one network.
        prefix = network.name if self.runtime.in_span else ""
        if prefix not in trees:
            trees[prefix] = LayerTree(model, network.name, prefix)
        inputs = list(self._tensors_in((*args, *kwargs.values()), _INPUT_DEPTH))
        call.tree = trees[prefix]
        call.searches = {}
        call.layer = call.tree.root
        call.backend = self._backend(model, inputs, _CPU)
        call.span = self._span(call.layer, call.backend)
        call.span.set(**input_attributes(self._shapes(inputs)))
        return call

    def _begin_layer(
        self, module: Module, args: Arguments, kwargs: Keywords, around: _Call, tree: LayerTree
    ) -> _Call | None:
        layer = around.layer.callees.get(id(module))
        if layer is None or not layer.describes(module):
            if self._is_tracing():
                return None
            layer = tree.find(module, around.layer, around.searches)
        call = _Call()
        call.tree = tree
        call.searches = around.searches
        call.layer = layer
        call.backend = self._backend(module, (*args, *kwargs.values()), around.backend)
        call.span = self._span(layer, call.backend)
        return call

    def _network_for(self, model: Module) -> Network:
        """PyTorch's losses and activations are often made for one call, so they go by class."""
        kind = type(model)
        is_plain = kind.__module__.startswith("torch.nn.modules.") and not (
            model._parameters or model._modules
        )
        name = class_name(model)
        return self.network(kind if is_plain else model, name, type=name)

    def _span(self, layer: Layer, backend: str) -> Span:
        subject = layer.subjects.get(backend)
        if subject is None:
            subject = self.runtime.layer(layer.name, type=layer.type, backend=backend)
            layer.subjects[backend] = subject
            if backend != _CPU:
                self._explain_launch(backend)
        return subject.span()

    def _is_tracing(self) -> bool:
        """Whether this thread calls modules only so that PyTorch can learn their graph."""
        torch = self._torch
        if torch._C._is_tracing():
            return True
        # These flags are the process's, and another thread may be serving meanwhile.
        some_thread_traces = (
            torch.compiler.is_compiling()
            or torch.fx._symbolic_trace._is_fx_tracing_flag
            or torch.jit._trace._trace_module_map is not None
        )
        if not some_thread_traces:
            return False
        return any(frame.f_globals.get("__name__", "").startswith(_TRACERS) for frame in _stack())

    # Tensors. A tensor's subclass or a mode would see us read its properties, unless disabled.

    def _backend(self, module: Module, inputs: Iterable[object], default: str) -> str:
        """Where a call computes, going by its inputs and the module's own weights."""
        backend = default
        tensor = self._torch.Tensor
        with self._torch._C.DisableTorchFunction():
            for value in (*inputs, *getattr(module, "_parameters", {}).values()):
                if isinstance(value, tensor):
                    if not value.is_cpu:
                        return f"{value.device.type.upper()} launch"
                    backend = _CPU
        return backend

    def _shapes(self, tensors: list[Any]) -> list[Shape]:
        with self._torch._C.DisableTorchFunction():
            shapes = [(each.numel(),) if each.is_nested else each.shape for each in tensors]
        # To read a symbolic length would fix its value.
        return [shape for shape in shapes if all(type(length) is int for length in shape)]

    def _tensors_in(self, values: Iterable[object], depth: int) -> Iterator[Any]:
        tensor = self._torch.Tensor
        for value in values:
            if isinstance(value, tensor):
                yield value
            elif depth and isinstance(value, dict | UserDict):
                plain = value if isinstance(value, dict) else value.data
                yield from self._tensors_in(dict.values(plain), depth - 1)
            elif depth and isinstance(value, list | tuple):
                if len(value) <= _LONG_LIST or isinstance(value[0], tensor):
                    yield from self._tensors_in(value, depth - 1)

    # Notes

    def _explain_launch(self, backend: str) -> None:
        self.runtime.note(
            f"PyTorch {backend}",
            f'PyTorch\'s times on "{backend}" are those of queueing work for the device, not of '
            "doing it, and so are those of the inferences around them.",
        )

    def _explain_direct_forward(self) -> None:
        """Says why a model falls into many networks, if this call comes from its `forward`."""
        for frame in _stack():
            if frame.f_code.co_name == "forward":
                self.runtime.note(
                    "PyTorch forward",
                    f"{frame.f_code.co_qualname} was called directly, so each module in it is a "
                    "network of its own: call model(x), not model.forward(x), to see layers.",
                )
                return


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
