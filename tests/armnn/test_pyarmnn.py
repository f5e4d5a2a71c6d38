import os
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import tflite

from tests.processes import ROOT, cli, require
from tests.reports import layer_counts, report_of
from tests.viewers import perfetto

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
