"""PyTorch's adapter, on small models. Each program runs once, and many tests read its report."""

import contextlib
import csv
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.adapters.helpers import counted, networks_by_name, require_framework
from tests.processes import Daemon, Processes, cli
from tests.reports import networks, record, stop
from tests.waiting import TIMEOUT, wait_until

PROGRAMS = Path(__file__).parent / "pytorch_programs"
PYTHON = os.environ.get("PYTORCH_PYTHON", sys.executable)  # with the library, and another version of PyTorch

pytestmark = pytest.mark.xdist_group("pytorch")


@pytest.fixture(scope="module", autouse=True)
def pytorch():
    require_framework("torch")


@contextlib.contextmanager
def recording():
    """Like `profiled`, for a fixture that outlasts one test. It gives a function that runs a program."""
    with tempfile.TemporaryDirectory(prefix="pd-") as home, contextlib.chdir(home):
        variables = {
            "XDG_RUNTIME_DIR": home,
            "PROFILING_DAEMON_ADDRESS": f"unix:{home}/clients",
            "PROFILING_DAEMON_RUNTIME_ADDRESS": f"unix:{home}/runtimes",
            "PROFILING_DAEMON_TIMELINE": "1",
        }
        with mock.patch.dict(os.environ, variables), contextlib.closing(Processes(Path(home))) as processes:
            Daemon(processes).start()

            def run(name):
                recorder = record(processes)
                program = processes.start([PYTHON, PROGRAMS / name], cwd=tempfile.mkdtemp(dir=home))
                assert program.wait(12 * TIMEOUT) == 0, program.err()
                return {**stop(recorder), "out": program.out(), "path": recorder.path}

            yield run


def layers(report, network):
    """Each layer's type, parent and count."""
    found = networks_by_name(report)[network]["layers"]
    return {layer["name"]: (layer["type"], layer["parent"], layer["count"]) for layer in found}


def inference_counts(report):
    counts = {}
    for network in networks(report):
        counts[network["name"]] = counts.get(network["name"], 0) + network["inferences"]["count"]
    return counts


def notes(report):
    return [note for note in report["notes"] if "PyTorch" in note or "forward" in note]


@pytest.fixture(scope="module")
def models():
    with recording() as run:
        yield run("models.py")


LAYERS = {
    "Nested": {
        "blocks.0": ("Sequential", None, 3),
        "blocks.0.0": ("Linear", "blocks.0", 3),
        "blocks.0.1": ("ReLU", "blocks.0", 3),
        "blocks.1": ("Tanh", None, 3),
    },
    "Twin": {"fc": ("Linear", None, 1)},
    "Twin #2": {"fc": ("Linear", None, 2)},
    "Shared": {
        "left": ("Sequential", None, 1),
        "left.0": ("ReLU", "left", 1),
        "right": ("Sequential", None, 1),
        "right.0": ("ReLU", "right", 2),
    },
    "Lender": {"borrower": ("Borrower", None, 1), "fc": ("Linear", "borrower", 1)},
    "Changed": {"blocks.0": ("ReLU", None, 2), "blocks.1": ("Tanh", None, 1), "blocks.0 (Tanh)": ("Tanh", None, 1)},
    "Improvised": {
        "<ReLU>": ("ReLU", None, 50),
        "<Sequential>": ("Sequential", None, 50),
        "<Sequential>.0": ("Tanh", "<Sequential>", 50),
        "late": ("Linear", None, 50),
    },
    "Circular": {"fc": ("Linear", None, 1)},
    "Incomparable": {"fc": ("Linear", None, 1)},
    "Lazy": {"fc": ("Linear", None, 1)},
    "Whole": {"encoder": ("Encoder", None, 1), "encoder.fc": ("Linear", "encoder", 1)},
    "Encoder": {"fc": ("Linear", None, 1)},
    "Part": {"fc": ("Linear", None, 1)},
    "Threaded": {"fc": ("Linear", None, 3)},
    "request": {
        "Twin": ("Twin", None, 1),
        "Twin.fc": ("Linear", "Twin", 1),
        "Twin #2": ("Twin", None, 1),
        "Twin #2.fc": ("Linear", "Twin #2", 1),
    },
    "Spanning": {"prepare": (None, None, 1), "fc": ("Linear", "prepare", 1)},
}


@pytest.mark.parametrize("network", LAYERS)
def test_layers_are_named_by_path_and_typed_by_class(models, network):
    assert layers(models, network) == LAYERS[network]


def test_each_outermost_call_is_one_inference(models):
    once = dict.fromkeys([*LAYERS, "Inputs"], 1)
    several = {"Nested": 3, "Twin #2": 2, "Changed": 3, "Improvised": 50, "Threaded": 3, "Moved": 19}
    assert inference_counts(models) == once | several
    del once["request"]
    assert counted(models) == once | several | {"Twin": 2, "Twin #2": 3}


def test_inputs_are_found_in_lists_dicts_and_keywords(models):
    cli("export", models["path"], "-o", "models.csv")
    with open("models.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["network"] == "Inputs"]
    attributes = {row["name"]: row["text"] or row["number"] for row in rows if row["kind"] == "attribute"}
    assert attributes == {"input_shapes": "2x4, 3, scalar, 5", "input_size": "17"}


def test_layers_off_the_cpu_are_marked_as_launches(models):
    counts = {
        (layer["name"], layer["backend"]): layer["count"] for layer in networks_by_name(models)["Moved"]["layers"]
    }
    assert counts == {("near", "CPU"): 19, ("far", "CPU"): 17, ("far", "META launch"): 2}
    assert [note for note in notes(models) if '"META launch" are those of queueing work' in note]


def test_a_direct_call_of_forward_is_explained(models):
    assert [note for note in notes(models) if "Direct.forward was called directly" in note]


@pytest.fixture(scope="module")
def uses():
    with recording() as run:
        yield run("unchanged.py")


def test_pytorch_behaves_as_before(uses):
    *adapted, alone = map(json.loads, uses["out"].splitlines())
    assert len(adapted) == 2
    assert alone["lifetimes"] == [True] * 5
    assert len(alone["compile_fullgraph"][1]) == 1
    assert "nn.Module: Linear_0" in alone["own_profiler"]
    for seen in adapted:
        for use in alone:
            assert seen[use] == alone[use], use


INFERENCES_OF_USES = {
    **dict.fromkeys(["Plain", "Miscalled", "Uninitialized", "Warner", "Softmax", "Recursive", "Profiled"], 1),
    **dict.fromkeys(["Whole", "InPlace", "Hooked", "Partly", "Broken"], 3),
    **dict.fromkeys(["Ahead", "Traced", "Scripted", "Scripted #2", "Symbolic", "Dropped", "Handed"], 1),
    **dict.fromkeys(["GraphModule", "GraphModule #2"], 1),  # the exported programs, when they are run
    **dict.fromkeys(["Copied", "Copied #2", "Copied #3", "Copied #4"], 1),
    **dict.fromkeys(["Failing", "Watched", "Transform"], 2),
    **dict.fromkeys(["Trained", "CrossEntropyLoss"], 3),
}


def test_tracing_and_recomputing_are_no_inferences(uses):
    assert notes(uses) == []
    expected = dict(INFERENCES_OF_USES)
    if '"version": "2.7.' in uses["out"]:  # its strict export gives no sign of itself
        expected["Exported"] = 1
    assert inference_counts(uses) == {name: 2 * count for name, count in expected.items()}
    forks = [{"runtimes": [runtime]} for runtime in uses["runtimes"]]
    adapted = [fork for fork in forks if "Plain" in networks_by_name(fork)]  # the rest are loaders' workers
    assert len(adapted) == 2
    for report in adapted:
        for compiled in ("Whole", "InPlace", "Broken", "Traced", "Scripted"):
            assert layers(report, compiled) == {}
        assert layers(report, "Partly") == {"body": ("Sequential", None, 3), "head": ("Linear", None, 3)}
        assert layers(report, "Trained")["body.0"] == ("Linear", "body", 3)


LIFE = """
import time, torch
from torch import nn
from profiling_daemon import Runtime
from profiling_daemon.adapters import pytorch_layers

class Waiting(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        print("waiting", flush=True)
        while not runtime.recording:
            time.sleep(0.01)
        return self.fc(x)

del torch._C._dynamo.eval_frame.get_eval_frame_callback  # in 2.7 it crashes a process that calls it often
original = nn.Module.__call__
x = torch.ones(4)
with Runtime(adapters=True) as runtime:
    untimed = nn.Sequential(nn.ReLU())
    for _ in range(5):
        untimed(x)
    model = Waiting()
    model(x)
    expected = model(x)
    pytorch_layers.Layer.describes = lambda *_: 1 / 0
    assert model(x).equal(expected)
    assert nn.Module.__call__ is original
    model(x)

torch.__version__ = "3.0.0"
with Runtime(adapters=True) as runtime:
    while not runtime.connected:
        time.sleep(0.01)
    assert nn.Module.__call__ is original
    model(x)
"""


def test_counts_without_a_timeline_a_late_one_a_fault_and_an_unknown_version(daemon, processes):
    program = processes.start([PYTHON, "-c", LIFE])
    wait_until(lambda: program.out() or program.poll() is not None)
    recorder = record(processes, "--timeline")
    assert program.wait(TIMEOUT) == 0, program.err()
    report = stop(recorder)
    assert counted(report) == {"Sequential": 5, "Waiting": 3}
    # The call that was under way is left out whole, and its layer is not taken for a network.
    assert inference_counts(report) == {"Waiting": 2}
    assert layers(report, "Waiting") == {"fc": ("Linear", None, 1)}
    assert [note for note in notes(report) if "its adapter failed with ZeroDivisionError" in note]
    assert [note for note in notes(report) if "its version is 3.0.0" in note]
