"""What the ONNX Runtime adapter costs a service that runs all-MiniLM-L6-v2.

This file is also that service: `python benchmarks/onnx_runtime.py MODEL TURNS`.
"""

import json
import os
import statistics
import sys
import threading
import time
from pathlib import Path
from unittest import mock

TURNS = 60
BLOCK = 20  # runs


def onnxruntime(bench):
    from benchmarks.harness import Row
    from tests.adapters.onnx_models import minilm
    from tests.processes import Daemon
    from tests.reports import record, stop

    with bench.scene() as (processes, _):
        address = f"unix:{processes.home}/runtimes"
        with mock.patch.dict(os.environ, PROFILING_DAEMON_RUNTIME_ADDRESS=address):
            Daemon(processes).start()
            recorder = record(processes)
            service = processes.start([sys.executable, "-P", __file__, minilm(), str(TURNS)])
            assert service.wait() == 0, service.err()
            stop(recorder)
            found = json.loads(service.out())
    ratio = found["ratio"]
    yield Row(
        "ONNX Runtime, MiniLM: CPU time of a run once its nodes are taken, with the timeline on",
        f"{found['plain_ms'] * ratio:.2f} ms",
        f"{found['plain_ms']:.2f} ms",
        ratio,
        "at most 1.01×",
        ratio <= 1.01,
    )
    memory = found["memory_mb"]
    yield Row("ONNX Runtime, MiniLM: memory added, at its peak", f"{memory:.0f} MB", "", None, "30 MB", memory <= 30)
    pause = found["pause_ms"]
    yield Row(
        "ONNX Runtime, MiniLM: longest wait for the interpreter's lock",
        f"{pause:.0f} ms",
        "",
        None,
        "50 ms",
        pause <= 50,
    )


class Observer(threading.Thread):
    """Wakes every millisecond, and notes the longest wait and the most memory."""

    def __init__(self):
        super().__init__()
        self.watching = True
        self.longest = 0
        self.most_mb = 0

    def run(self):
        while self.watching:
            before = time.monotonic()
            time.sleep(0.001)
            self.most_mb = max(self.most_mb, resident_mb())
            self.longest = max(self.longest, time.monotonic() - before)


def resident_mb():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def serve(model, turns):
    import numpy as np
    import onnxruntime as ort

    from profiling_daemon import Runtime

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    plain_run = ort.InferenceSession.run

    def block(run):
        """The process's CPU time for each run, with our thread's encoding of it."""
        before = time.process_time()
        for _ in range(BLOCK):
            run(session, None, feed)
        return (time.process_time() - before) / BLOCK

    with Runtime(adapters=True, timeline=True):
        from profiling_daemon.adapters.onnx_stretch import all_stretches

        session = ort.InferenceSession(model, options)
        feed = {given.name: np.ones((1, 32), np.int64) for given in session.get_inputs()}
        session.run(None, feed)  # ONNX Runtime takes its own working memory
        before_mb = resident_mb()
        observer = Observer()
        observer.start()
        for _ in range(10):
            block(ort.InferenceSession.run)
        observer.watching = False
        observer.join()
        assert all(stretch.ended for stretch in all_stretches())
        pairs = [(block(ort.InferenceSession.run), block(plain_run)) for _ in range(turns)]
        most_mb = max(observer.most_mb, resident_mb())
    return {
        "ratio": statistics.median(ours / plain for ours, plain in pairs),
        "plain_ms": 1000 * statistics.median(plain for _, plain in pairs),
        "memory_mb": most_mb - before_mb,
        "pause_ms": 1000 * observer.longest,
    }


if __name__ == "__main__":
    print(json.dumps(serve(sys.argv[1], int(sys.argv[2]))))
