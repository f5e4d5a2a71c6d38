"""Uses PyTorch in every way that an adapter could disturb, and prints what it observed.

It does so three times, with the adapter and without, and the test compares. Each time is a fork,
so that PyTorch is imported once. Each use has a model class of its own, so that the report shows
which of them were taken for inferences.
"""

import copy
import gc
import hashlib
import importlib
import inspect
import io
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
import weakref
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
torch.set_num_threads(1)
X = torch.randn(2, 4)
uses = []


def observe(function):
    uses.append(function)


def bits(tensor):
    return hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x))


def net(name):
    globals()[name] = type(name, (Net,), {})
    return globals()[name]()


def compiled(run):
    """Calls `run` with a backend, and gives its result, the graphs, and what Dynamo counted."""
    from torch._dynamo.utils import counters

    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target).partition(" at 0x")[0] for node in graph.graph.nodes])
        return graph.forward

    torch.compiler.reset()
    counters.clear()
    function = run(backend)
    outputs = [bits(function(X)) for _ in range(3)]
    return outputs, graphs, dict(counters["frames"]), sum(counters["graph_break"].values())


@observe
def version():
    return torch.__version__


@observe
def outputs():
    model = net("Plain")
    before = [sorted(vars(module)) for module in model.modules()]
    return bits(model(X)), before, [sorted(vars(module)) for module in model.modules()]


@observe
def exceptions():
    model = net("Failing")
    try:
        model(torch.zeros(3))
    except RuntimeError as error:
        frames = traceback.extract_tb(error.__traceback__)
        return str(error), error.__context__, len(frames), frames[-1].line, bits(model(X))


@observe
def mistakes():
    class Uninitialized(nn.Module):
        def __init__(self):
            pass

    messages = []
    for call in (lambda: net("Miscalled")(), lambda: Uninitialized()(X)):
        try:
            call()
        except (TypeError, AttributeError) as error:
            messages.append(str(error))
    return messages


@observe
def warning_levels():
    class Warner(nn.Module):
        def forward(self):
            warnings.warn("for the caller", stacklevel=4)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="torch.nn.modules.module")
        Warner()()
        nn.Softmax()(X)
    return [(str(warning.message), warning.filename, warning.lineno) for warning in caught]


@observe
def recursion_depth():
    class Recursive(nn.Module):
        depth = 0

        def forward(self):
            self.depth += 1
            self()

    model = Recursive()
    try:
        model()
    except RecursionError:
        return model.depth


@observe
def signature():
    return str(inspect.signature(Net().__call__)), nn.Module.__call__.__qualname__


@observe
def compile_fullgraph():
    return compiled(lambda backend: torch.compile(net("Whole"), backend=backend, fullgraph=True))


@observe
def compile_in_place():
    def run(backend):
        model = net("InPlace")
        model.compile(backend=backend, fullgraph=True)
        return model

    return compiled(run)


@observe
def compile_a_function():
    model = net("Inlined")
    return compiled(lambda backend: torch.compile(lambda x: model(x) + 1, backend=backend, fullgraph=True))


@observe
def compile_with_hooks():
    model = net("Hooked")
    model.head.register_forward_hook(lambda module, args, output: output * 2)
    return compiled(lambda backend: torch.compile(model, backend=backend, fullgraph=True))


@observe
def compile_a_part():
    def run(backend):
        model = net("Partly")
        model.body = torch.compile(model.body, backend=backend, fullgraph=True)
        return model

    return compiled(run)


@observe
def compile_with_a_break():
    class Break(nn.Module):
        def forward(self, x):
            x = x + 1
            torch._dynamo.graph_break()
            return x * 2

    model = net("Broken")
    model.body.append(Break())
    return compiled(lambda backend: torch.compile(model, backend=backend))


@observe
def compile_for_training():
    model = net("Ahead")
    torch.compile(model, backend="aot_eager", fullgraph=True)(X).sum().backward()
    return bits(model.head.weight.grad)


@observe
def export():
    results = []
    for strict in (False, True):
        batch = {"x": {0: torch.export.Dim("batch")}}
        program = torch.export.export(net("Exported"), (X,), dynamic_shapes=batch, strict=strict)
        stacks = [list(node.meta.get("nn_module_stack", {}).values()) for node in program.graph.nodes]
        traces = [node.meta.get("stack_trace") for node in program.graph.nodes]
        results.append((program.graph_module.code, stacks, traces, bits(program.module()(X))))
    return results


@observe
def jit():
    traced = torch.jit.trace(net("Traced"), X)
    scripted = torch.jit.script(net("Scripted"))
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    return traced.code, scripted.code, bits(traced(X)), bits(scripted(X)), bits(loaded(X))


@observe
def fx():
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = torch.fx.symbolic_trace(net("Symbolic"))
    return graph.code, bits(graph(X)), make_fx(net("Proxied"))(X).code


@observe
def copies():
    model = net("Copied")
    model(X)
    file = io.BytesIO()
    torch.save(model, file)
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), pickle.loads(pickle.dumps(model.__call__))
    same_function = pickle.loads(pickle.dumps(nn.Module.__call__)) is nn.Module.__call__
    return hashlib.sha256(file.getvalue()).hexdigest(), [bits(other(X)) for other in others], same_function


@observe
def training():
    class Trained(Net):
        def forward(self, x):
            return self.head(nn.functional.dropout(checkpoint(self.body, x, use_reentrant=False)))

    model = Trained()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.CrossEntropyLoss()(model(X), torch.tensor([0, 1])).backward()
        optimizer.step()
    return [bits(weights) for weights in model.parameters()]


@observe
def data_loader():
    transform = net("Transform").requires_grad_(False)
    loader = torch.utils.data.DataLoader(
        list(X), num_workers=2, collate_fn=lambda rows: transform(torch.stack(rows)), multiprocessing_context="fork"
    )
    return [bits(batch) for batch in loader]


@observe
def own_profiler():
    model = net("Profiled")
    with torch.profiler.profile(with_stack=True) as profiler:
        model(X)
    with tempfile.NamedTemporaryFile() as file:  # only some versions have the modules in `events()` too
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    return [event["name"] for event in events if event["name"].startswith(("aten::", "nn.Module"))]


@observe
def tensor_modes():
    calls = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    model = net("Watched")
    with Watcher():
        model(X)
    return calls, torch.vmap(model)(X).shape


@observe
def arguments():
    """Looking for the inputs runs none of the program's code."""
    touched = []

    class Lazy:
        @property
        def __class__(self):
            touched.append("class")
            raise RuntimeError("outside of a request")

    class Batch(list):
        def __iter__(self):
            touched.append("iter")
            return super().__iter__()

    class Ignorer(nn.Module):
        def forward(self, *given):
            return None

    class Handed(nn.Module):
        def forward(self, *given):
            return Ignorer()(*given)

    Handed()(Lazy(), Batch([torch.ones(1), Lazy()]), weakref.proxy(Lazy()))
    return touched


@observe
def lifetimes():
    gc.disable()
    model = net("Dropped")
    batch = X.clone()
    things = [model, model.head, model.head.weight, batch, model(batch)]
    references = [weakref.ref(thing) for thing in things]
    del model, batch, things
    return [reference() is None for reference in references]


@observe
def files():
    return sorted(os.listdir())


def use_all(adapted):
    if adapted:
        import profiling_daemon.adapters

        profiling_daemon.adapters.start()
    print(json.dumps({use.__name__: use() for use in uses}))


def in_a_fork(adapted):
    gc.freeze()  # or each fork's collector would walk, and so copy, all of PyTorch
    child = multiprocessing.get_context("fork").Process(target=use_all, args=[adapted])
    child.start()
    child.join()
    assert child.exitcode == 0


# Dynamo remembers the `Module.__call__` that it finds, so the adapter starts before it and after.
assert "torch._dynamo" not in sys.modules
in_a_fork(adapted=True)
importlib.import_module("torch._dynamo")
importlib.import_module("torch._dynamo.backends.debugging")  # slow to load, and both forks need it
in_a_fork(adapted=True)
in_a_fork(adapted=False)
