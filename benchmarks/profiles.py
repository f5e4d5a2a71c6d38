"""The largest profiles that real ONNX Runtime writes: a million events, as many runs or as one."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.reading import command
from tests.adapters.onnx_models import LOOP, chain, save

# Each event lists the pool's threads, so a large machine's pool brings the file to 2 GB.
PROFILED = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.enable_profiling = True
options.profile_file_prefix = sys.argv[1]
options.intra_op_num_threads = int(sys.argv[2])
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = onnxruntime.InferenceSession(sys.argv[1], options)
if len(session.get_inputs()) == 1:
    for _ in range(5000):
        session.run(None, {"v0": np.ones(4, np.float32)})
else:
    session.run(None, {"x": np.zeros((4, 4), np.float32), "n": np.array(199_000), "c": np.array(True)})
print(session.end_profiling())
"""
CASES = (("runs of 200 nodes", chain(200), 30), ("one run of a `Loop`", LOOP, 56))


def onnxruntime(bench):
    for title, text, threads in CASES:
        model = save(f"{bench.name}/model.onnx", text)
        program = [sys.executable, "-c", PROFILED, model, str(threads)]
        path = Path(subprocess.check_output(program, stderr=subprocess.DEVNULL, text=True).strip())
        size = f"{path.stat().st_size / 1e9:.2f} GB"
        for name, *options in (["report"], ["export", "-o", os.devnull, "--format", "perfetto"]):
            cpu, peak = command(name, path, *options)
            work = f"`{name}` on ONNX Runtime's profile, {size}, {title}"
            yield Row(work, f"{cpu:.1f} s, {peak:.0f} MB", target="300 MB", met=peak < 300)
        path.unlink()
