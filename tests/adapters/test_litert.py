import csv
import sys

import flatbuffers
import pytest

from tests.adapters.helpers import counted, networks_by_name, require_framework, runtime_notes
from tests.processes import cli
from tests.reports import layer_counts, report_of

INTERPRETER = """
import gc, pathlib, weakref
import numpy as np

x = np.random.default_rng(0).random((3, 8), np.float32)
interpreter = Interpreter("adder.tflite")
interpreter.allocate_tensors()
interpreter.set_tensor(0, x[:1])
interpreter.invoke()
print(interpreter.get_tensor(1).tobytes())

runner = interpreter.get_signature_runner("double")
for mistake in ({}, {"x": [1]}):
    try:
        runner(**mistake)
    except Exception as error:
        print(repr(error))
print(runner(x=x)["y"].tobytes())

content = pathlib.Path("adder.tflite").read_bytes()
for other in (Interpreter(model_path="adder.tflite"), Interpreter(model_content=content)):
    other.allocate_tensors()
    other.invoke()

alive = weakref.ref(interpreter)
del interpreter, runner
assert alive() is None
"""

COMPILED = """
from ai_edge_litert.compiled_model import CompiledModel

pathlib.Path("compiled.tflite").write_bytes(content)
model = CompiledModel.from_file("compiled.tflite")
inputs = model.create_input_buffers(0)
outputs = model.create_output_buffers(0)
inputs[0].write(x[1:2])
model.run_by_index(0, inputs, outputs)
model.run_by_name("double", input_map={"x": inputs[0]}, output_map={"y": outputs[0]})
model.run_by_index(0, iter(inputs), outputs)
print(outputs[0].read(8, np.float32).tobytes())
"""


def adder():
    """A model whose signature `double` computes y = x + x, for any number of rows."""
    from ai_edge_litert import schema_py_generated as schema

    def table(kind, **fields):
        made = getattr(schema, f"{kind}T")()
        vars(made).update(fields)
        return made

    tensors = [table("Tensor", name=name, shape=[1, 8], shapeSignature=[-1, 8]) for name in "xy"]
    add = table("Operator", inputs=[0, 0], outputs=[1])
    signature = table(
        "SignatureDef",
        signatureKey="double",
        inputs=[table("TensorMap", name="x", tensorIndex=0)],
        outputs=[table("TensorMap", name="y", tensorIndex=1)],
    )
    model = table(
        "Model",
        version=3,
        operatorCodes=[table("OperatorCode", builtinCode=schema.BuiltinOperator.ADD)],
        subgraphs=[table("SubGraph", tensors=tensors, inputs=[0], outputs=[1], operators=[add])],
        buffers=[table("Buffer")],
        signatureDefs=[signature],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


@pytest.fixture
def program(home):
    require_framework("ai_edge_litert")
    (home / "adder.tflite").write_bytes(adder())
    (home / "app.py").write_text("from ai_edge_litert.interpreter import Interpreter" + INTERPRETER + COMPILED)
    return [sys.executable, "app.py"]


def attributes(capture):
    """Each inference's attributes, in the order in which they ran."""
    cli("export", capture, "-o", "rows.csv")
    with open("rows.csv") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["start_ns"] or 0))
    found = {row["id"]: {} for row in rows if row["kind"] == "inference"}
    for row in rows:
        if row["kind"] == "attribute" and row["parent_id"] in found:  # a garbage collection has some too
            found[row["parent_id"]][row["name"]] = row["text"] or int(row["number"])
    return list(found.values())


def test_every_way_to_invoke_is_an_inference_and_nothing_changes(program, processes, home):
    plain = processes.start(program)
    profiled = cli("run", "-o", "litert", *program)
    assert plain.wait() == 0, plain.err()
    assert profiled.stdout.startswith(plain.out())

    report = report_of(home / "litert")
    timed = {name: network["inferences"]["count"] for name, network in networks_by_name(report).items()}
    assert timed == {"adder.tflite": 3, "adder.tflite #2": 1, "LiteRT model": 1, "compiled.tflite": 3}
    assert counted(report) == timed
    assert layer_counts(report) == {}
    [note] = runtime_notes(report)
    assert "LiteRT's Python API gives no times by operator" in note

    one_row = {"input_shapes": "1x8", "input_size": 8}
    signed = {"signature": "double"}
    three_rows = {"input_shapes": "3x8", "input_size": 24}
    interpreted = [one_row, signed, three_rows | signed, one_row, one_row]
    assert attributes("litert") == [*interpreted, one_row | signed, one_row | signed, signed]
