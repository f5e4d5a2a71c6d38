import os
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import tflite

from tests.adapters.helpers import runtime_notes
from tests.processes import CLI, ROOT, cli, require
from tests.reports import layer_counts, record, report_of, stop
from tests.viewers import perfetto
from tests.waiting import TIMEOUT, wait_until

PYARMNN = Path("/usr/lib/python3/dist-packages/pyarmnn")


def softmax_model():
    builder = flatbuffers.Builder()

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return builder.EndObject()

    def tables(*offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def ints(*values):
        return builder.CreateNumpyVector(np.array(values, np.int32))

    tensors = [table("Tensor", Shape=ints(1, 20_000), Name=builder.CreateString(name)) for name in ("in", "out")]
    options = {
        "BuiltinOptionsType": tflite.BuiltinOptions.SoftmaxOptions,
        "BuiltinOptions": table("SoftmaxOptions", Beta=1),
    }
    operator = table("Operator", Inputs=ints(0), Outputs=ints(1), **options)
    graph = table("SubGraph", Tensors=tables(*tensors), Inputs=ints(0), Outputs=ints(1), Operators=tables(operator))
    code = table("OperatorCode", DeprecatedBuiltinCode=tflite.BuiltinOperator.SOFTMAX)
    model = table(
        "Model", Version=3, OperatorCodes=tables(code), Subgraphs=tables(graph), Buffers=tables(table("Buffer"))
    )
    builder.Finish(model, b"TFL3")
    return builder.Output()


def test_python_stages_and_armnn_layers_share_one_trace_and_one_clock(armnn, namespace, home):
    usable = list(PYARMNN.glob(f"_generated/_pyarmnn.{sys.implementation.cache_tag}-*"))
    require(usable, "pyarmnn is not installed for this version of Python (python3-pyarmnn)")
    (home / "pyarmnn").symlink_to(PYARMNN)
    (home / "model.tflite").write_bytes(softmax_model())
    program = [sys.executable, ROOT / "examples/armnn/pipeline.py", "model.tflite"]
    cli("run", "-o", "both", *program, prefix=namespace.command(), env={**os.environ, "PYTHONPATH": str(home)})

    report = report_of(home / "both")
    assert len({runtime["pid"] for runtime in report["runtimes"]}) == 1
    assert layer_counts(report) == dict.fromkeys(["capture", "model", "choose", "in", "Softmax:0:0", "out"], 20)
    with perfetto("both") as query:
        inside = "a.name = 'Softmax:0:0' and b.name = 'model' and a.ts > b.ts and a.ts + a.dur < b.ts + b.dur"
        assert query(f"select count() n from slice a, slice b where {inside}") == [(20,)]


UNEDITED = """
import numpy, os, time
import pyarmnn as ann

options = ann.CreationOptions()
armnn = ann.IRuntime(options)
assert not options.m_ProfilingOptions.m_EnableProfiling
parser = ann.ITfLiteParser()
network = parser.CreateNetworkFromBinaryFile("model.tflite")
optimized, _ = ann.Optimize(network, [ann.BackendId("CpuRef")], armnn.GetDeviceSpec(), ann.OptimizerOptions())
network_id, _ = armnn.LoadNetwork(optimized)
source = parser.GetNetworkInputBindingInfo(0, "in")
sink = parser.GetNetworkOutputBindingInfo(0, "out")
inputs = ann.make_input_tensors([source], [numpy.zeros(20_000, "float32")])
while not os.path.exists("enough"):
    armnn.EnqueueWorkload(network_id, inputs, ann.make_output_tensors([sink]))
    time.sleep(0.01)
"""


@pytest.fixture
def unedited(home):
    """A program that knows nothing of profiling, on the system's Python. It runs until `enough` exists."""
    require(PYARMNN.exists(), "pyarmnn is not installed (python3-pyarmnn)")
    (home / "model.tflite").write_bytes(softmax_model())
    return ["/usr/bin/python3", "-c", UNEDITED]


def test_run_turns_profiling_on(armnn, namespace, processes, home, unedited):
    run = processes.start(namespace.command(*CLI, "run", "-o", "unedited", *unedited))
    wait_until(lambda: any(runtime["timeline_bytes"] > 50_000 for runtime in armnn.status()["runtimes"]))
    (home / "enough").touch()
    assert run.wait(TIMEOUT) == 0, run.err()
    report = report_of(home / "unedited")
    [runtime] = report["runtimes"]
    assert runtime["software"].startswith("Armnn")
    assert layer_counts(report)["Softmax:0:0"] > 0


def test_exec_leaves_profiling_off_and_says_so(armnn, namespace, processes, home, unedited):
    (home / "enough").touch()
    recorder = record(processes)
    cli("exec", "--", *unedited, prefix=namespace.command())
    report = stop(recorder)
    [runtime] = report["runtimes"]
    assert runtime["software"].startswith("profiling-daemon")
    [note] = runtime_notes(report)
    assert "only `run` turns its profiling on" in note
