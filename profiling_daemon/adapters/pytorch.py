"""Profiles PyTorch: an outermost module call is an inference, and each one inside it a layer.

PyTorch's public way to see module calls is a global hook, which breaks `torch.compile` with
`fullgraph`. Its `Module.__call__` is four lines that choose between two methods, so ours takes the
place of that function and makes the same choice. The stack is then no deeper than before, and
recursion limits and the stack levels of warnings mean what they meant.

It stands aside wherever a call is no inference: while PyTorch traces or compiles the model, inside
compiled code, and when a backward pass computes a checkpointed module again.
"""

import itertools
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import FrameType, FunctionType, ModuleType
from typing import Any

from profiling_daemon.adapters.base import Adapter, Function, UnknownVersionError
from profiling_daemon.adapters.networks import ByModel, Network, Shape
from profiling_daemon.adapters.pytorch_layers import Layer, LayerTree, Module, Searches, class_name
from profiling_daemon.runtime.spans import Span

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_CPU = "CPU"
_UNTIMED = nullcontext()
_EXHAUSTED = (RecursionError, MemoryError)  # the program's trouble, which its own call will meet
_INPUT_DEPTH = 3  # of lists and dicts in which inputs are looked for
_LONG_LIST = 64  # a longer list or dict, such as a vocabulary, is read only if a tensor leads it
# The modules of PyTorch that call a model in order to learn its graph.
_TRACERS = (
    "torch._dynamo.convert_frame",
    "torch._export",
    "torch._inductor.compile_fx",
    "torch.export",
    "torch.fx._symbolic_trace",
    "torch.jit._trace",
)


class _Inference:
    """An outermost call. A thread keeps its last one, which therefore holds no module."""

    __slots__ = ("caller", "checks_devices", "is_open", "searches", "span", "tree")
    is_open: bool
    span: Span
    caller: Layer | None  # the innermost open call; None if the timeline was off at the start
    # Set only with a `caller`.
    tree: LayerTree
    searches: Searches
    checks_devices: bool  # at each call of a layer, and not only at its first


class PyTorchAdapter(Adapter):
    """Times every call of a `torch.nn.Module`."""

    framework = "PyTorch"

    def install(self, module: ModuleType) -> None:
        self.require_version(module.__version__, (2, 7), (3,))
        self._torch = module
        self._last_inference: ContextVar[_Inference | None] = ContextVar("inference", default=None)
        self._tensor = module.Tensor
        # A tensor's subclass, or a mode, would otherwise see us read its properties.
        self._unobserved = module._C.DisableTorchFunction
        self._trees: ByModel[dict[str, LayerTree]] = ByModel()  # by prefix
        self._has_met_a_device = False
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
        # Not `get_eval_frame_callback`: in PyTorch 2.7 each call of it loses a reference, until the
        # process crashes.
        swap_compiler = dynamo.set_eval_frame
        last_inference = self._last_inference.get
        begin_inference = self._begin_inference
        begin_layer = self._begin_layer

        def call(self: Module, *args: Any, **kwargs: Any) -> Any:
            compiled = self._compiled_call_impl
            run = self._call_impl if compiled is None else compiled
            if is_being_compiled():  # Dynamo takes this for true, and so never reads further
                return run(*args, **kwargs)
            compiler = swap_compiler(None)
            if compiler is not None:  # between two graphs, it would compile our other functions
                swap_compiler(compiler)
                return run(*args, **kwargs)

            inference = last_inference()
            if inference is None or not inference.is_open:
                inference = begin_inference(self, args, kwargs)
                if inference is None:
                    return run(*args, **kwargs)
                try:
                    inference.is_open = True
                    with inference.span:
                        return run(*args, **kwargs)
                finally:
                    inference.is_open = False

            caller = inference.caller
            if caller is None:
                return run(*args, **kwargs)
            try:
                with begin_layer(self, args, kwargs, inference, caller):
                    return run(*args, **kwargs)
            finally:
                inference.caller = caller

        # Dynamo is to compile the module's `forward`, and not this function.
        actions = dynamo._FrameAction
        strategy = dynamo._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        dynamo.set_code_exec_strategy(call.__code__, strategy)
        # With PyTorch's globals, a filter on its module still matches the warnings that name this
        # frame. So `call` can use no global of this file.
        return FunctionType(call.__code__, original.__globals__, closure=call.__closure__)

    def _begin_inference(
        self, model: Module, args: Arguments, kwargs: Keywords
    ) -> _Inference | None:
        """Counts an outermost call and prepares its span, if it is an inference."""
        try:
            is_backward_pass = self._torch._C._current_graph_task_id() != -1
            if not self.on or is_backward_pass or self._is_tracing():
                return None
            inference = self._new_inference(model, (*args, *kwargs.values()))
            self._last_inference.set(inference)
            return inference
        except _EXHAUSTED:
            return None
        except Exception as error:
            self.fail(error)
            return None

    def _new_inference(self, model: Module, arguments: Arguments) -> _Inference:
        trees = self._trees.get(model)
        if trees is None:
            trees = {}
            self._trees.set(model, trees)
            self._explain_direct_forward()
        network = self._network_for(model)
        network.counter.add()
        inference = _Inference()
        inference.is_open = False
        if not self.runtime.recording:
            inference.caller = None
            inference.span = network.subject.span()
            return inference

        # Inside the program's span, the layers of several models share one network.
        prefix = network.name if self.runtime.in_span else ""
        if prefix not in trees:
            trees[prefix] = LayerTree(model, network.name, prefix)
        inputs = tuple(self._tensors_in(arguments, _INPUT_DEPTH))
        inference.tree = trees[prefix]
        inference.searches = {}
        inference.caller = inference.tree.root
        inference.span = self._span(inference.caller, model, inputs, _CPU)
        inference.checks_devices = self._may_use_a_device() or next(inference.tree.checks_due)
        network.attach_inputs(inference.span, self._shapes(inputs))
        return inference

    def _begin_layer(
        self, module: Module, args: Arguments, kwargs: Keywords, within: _Inference, caller: Layer
    ) -> AbstractContextManager[object]:
        """Prepares the span of an inner call, and makes its layer the caller of what follows."""
        try:
            layer = caller.callees.get(id(module))
            if layer is None or not layer.describes(module):
                if self._is_tracing():
                    return _UNTIMED
                layer = within.tree.find(module, caller, within.searches)
            within.caller = layer
            if layer.on_cpu is not None and not within.checks_devices:
                return layer.on_cpu.span()
            inputs = (*args, *kwargs.values()) if kwargs else args
            return self._span(layer, module, inputs, caller.backend)
        except _EXHAUSTED:
            return _UNTIMED
        except Exception as error:
            self.fail(error)
            return _UNTIMED

    def _network_for(self, model: Module) -> Network:
        """PyTorch's losses and activations are often made for one call, so they go by class."""
        kind = type(model)
        is_plain = kind.__module__.startswith("torch.nn.modules.") and not (
            model._parameters or model._modules
        )
        name = class_name(model)
        return self.network(kind if is_plain else model, name, type=name)

    def _span(self, layer: Layer, module: Module, inputs: Arguments, backend: str) -> Span:
        """A span on the device of the inputs and the module's own weights, or else on `backend`."""
        weights = module.__dict__.get("_parameters")
        with self._unobserved():
            for value in (*inputs, *weights.values()) if weights else inputs:
                if issubclass(type(value), self._tensor):
                    if not value.is_cpu:
                        backend = f"{value.device.type.upper()} launch"
                        break
                    backend = _CPU
        subject = layer.subjects.get(backend)
        if subject is None:
            subject = self.runtime.layer(layer.name, type=layer.type, backend=backend)
            layer.subjects[backend] = subject
            if backend == _CPU:
                layer.on_cpu = subject
            else:
                self._has_met_a_device = True
                self._explain_launch(backend)
        layer.backend = backend
        return subject.span()

    def _may_use_a_device(self) -> bool:
        """Whether a layer that has run on the CPU may have left it. Asking each one is dear."""
        torch = self._torch
        return bool(
            self._has_met_a_device or torch.cuda.is_initialized() or torch.xpu.is_initialized()
        )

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

    # Inputs

    def _shapes(self, tensors: Iterable[Any]) -> list[Shape]:
        with self._unobserved():
            shapes = [(each.numel(),) if each.is_nested else each.shape for each in tensors]
        # To read a symbolic length would fix its value.
        return [shape for shape in shapes if all(type(length) is int for length in shape)]

    def _tensors_in(self, values: Iterable[object], depth: int) -> Iterator[Any]:
        for value in values:
            if issubclass(type(value), self._tensor):
                yield value
            elif depth:
                items = _items(value)
                first = tuple(itertools.islice(items, _LONG_LIST + 1))
                if len(first) <= _LONG_LIST or issubclass(type(first[0]), self._tensor):
                    yield from self._tensors_in((*first, *items), depth - 1)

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


def _items(value: Any) -> Iterator[object]:
    """What a list, tuple or dict holds, without running any of the program's code.

    Even `isinstance` would: it asks a proxy for its class, which may load its target, or raise.
    """
    if issubclass(type(value), UserDict):
        value = value.data
    kind = type(value)
    if issubclass(kind, dict):
        return iter(dict.values(value))
    if issubclass(kind, list):
        return list.__iter__(value)
    if issubclass(kind, tuple):
        return tuple.__iter__(value)
    return iter(())


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
