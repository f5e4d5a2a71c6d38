"""Every adapter's inferences carry evidence. `tests/runtime/test_evidence.py` checks what it says."""

from protocol.vocabulary import Evidence
from tests.adapters.helpers import require_framework
from tests.adapters.onnx_models import save
from tests.adapters.test_litert import adder
from tests.evidence import evidence_in

PRODUCT = "model (float[N, N] x) => (float[N, N] y) { a = MatMul(x, x)  y = MatMul(a, x) }"
PROGRAM = """
import gc, threading, time
import numpy as np, onnxruntime as ort, torch
from ai_edge_litert.interpreter import Interpreter

feed = {"x": np.zeros((700, 700), np.float32)}
options = ort.SessionOptions()
options.intra_op_num_threads = 2
ort.InferenceSession("postponed.onnx", options).run(None, feed)

done = threading.Event()
queued = ort.InferenceSession("queued.onnx", options)
queued.run_async(None, feed, lambda *_: done.set(), None)
done.wait()

options.enable_profiling = True  # so the adapter takes no nodes, and postpones nothing
ort.InferenceSession("plain.onnx", options).run(None, feed)

Interpreter("adder.tflite").get_signature_runner("double")(x=np.ones((1_000_000, 8), np.float32))

class Collects(torch.nn.Module):
    def forward(self, x):
        gc.collect()
        return x

torch.nn.Sequential(torch.nn.ReLU(), Collects())(torch.ones(1))
"""


def test_every_way_of_running_has_evidence(profiled, home):
    require_framework("onnx", "onnxruntime", "ai_edge_litert", "torch")
    for name in ("postponed", "queued", "plain"):
        save(f"{name}.onnx", PRODUCT)
    (home / "adder.tflite").write_bytes(adder())
    profiled(PROGRAM)
    inferences, _ = evidence_in(home / "recorded")
    seen = {name: inference.evidence for name, [inference] in inferences.items()}
    for found in seen.values():
        found.pop("profiler_ns", None)  # an earlier session's profile may have been read meanwhile

    # One of ONNX Runtime's own threads runs it, so the caller's readings would be wrong.
    assert seen.pop("queued.onnx").keys() == {"gc_ns", "own_gc_ns"}
    everything = {name.value for name in Evidence} - {"held_ns", "profiler_ns"}
    names = ("postponed.onnx", "plain.onnx", "adder.tflite", "Sequential")
    assert {name: found.keys() for name, found in seen.items()} == dict.fromkeys(names, everything)
    assert all(found["cpu_ns"] > 0 and not found["shared_thread"] for found in seen.values())
    assert seen["Sequential"]["own_gc_ns"] > 1_000_000


READ_DURING_A_SPAN = """
import numpy as np, onnxruntime as ort, profiling_daemon, time
from profiling_daemon.adapters.onnx_stretch import MAX_RUNS

runtime = profiling_daemon.Runtime(adapters=True)
session = ort.InferenceSession("product.onnx")
with runtime.span("request"):
    for _ in range(MAX_RUNS + 1):
        session.run(None, {"x": np.zeros((4, 4), np.float32)})
    time.sleep(0.002)
"""


def test_an_inference_knows_that_a_profile_was_taken_during_it(profiled, home):
    require_framework("onnx", "onnxruntime")
    save("product.onnx", PRODUCT)
    profiled(READ_DURING_A_SPAN, start=False)
    [request] = evidence_in(home / "recorded")[0]["request"]
    assert 0 < request.evidence["profiler_ns"] < request.duration
