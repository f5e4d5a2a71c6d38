"""What the ONNX Runtime adapter costs a service that runs all-MiniLM-L6-v2.

This file is also that service: `python -m benchmarks.onnx_runtime MODEL PAIRS`. With 0 pairs it has no adapter.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import time
from unittest import mock

from benchmarks.harness import Row, memory_mb, slowdown
from tests.processes import ROOT, Daemon

PAIRS = 1500
FIRST_RUNS = 200  # more than the stretch from which nodes are taken


def onnxruntime(bench, pairs=PAIRS):
    from tests.adapters.onnx_models import minilm
    from tests.reports import record, stop

    with bench.scene() as (processes, _):

        def served(pairs):
            service = processes.start([sys.executable, "-m", __name__, minilm(), str(pairs)], cwd=ROOT)
            assert service.wait() == 0, service.err()
            return json.loads(service.out())

        address = f"unix:{processes.home}/runtimes"
        with mock.patch.dict(os.environ, PROFILING_DAEMON_RUNTIME_ADDRESS=address):
            Daemon(processes).start()
            recorder = record(processes)
            plain = served(0)
            ours = served(pairs)
            stop(recorder)
    run_ns, share, margin = ours["slowdown"]
    yield Row(
        "ONNX Runtime, MiniLM: a run once its nodes are taken, timeline on",
        f"{share:+.2%} ± {margin:.2%}",
        f"no adapter, {run_ns / 1e6:.1f} ms",
        target="≤ 1%",
        met=share <= 0.01,
    )
    memory = ours["most_mb"] - plain["most_mb"]
    yield Row(
        "ONNX Runtime, MiniLM: memory added at its peak, with the library",
        f"{memory:.0f} MB",
        f"no adapter, {plain['most_mb']:.0f} MB",
        target="≤ 30 MB",
        met=memory <= 30,
    )
    yield Row(
        "ONNX Runtime, MiniLM: longest wait for the interpreter's lock",
        f"{ours['pause_ms']:.0f} ms",
        f"no adapter, {plain['pause_ms']:.0f} ms",
        target="≤ 50 ms",
        met=ours["pause_ms"] <= 50,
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
            self.most_mb = max(self.most_mb, memory_mb("self"))
            self.longest = max(self.longest, time.monotonic() - before)


def adapted():
    from profiling_daemon import Runtime

    return Runtime(adapters=True, timeline=True)


def serve(model, pairs):
    import numpy as np
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    plain_run = ort.InferenceSession.run

    def one_run(run):
        start = time.thread_time_ns()
        run(session, None, feed)
        return time.thread_time_ns() - start

    with adapted() if pairs else contextlib.nullcontext():
        our_run = ort.InferenceSession.run
        session = ort.InferenceSession(model, options)
        feed = {given.name: np.ones((1, 32), np.int64) for given in session.get_inputs()}
        observer = Observer()
        observer.start()
        for _ in range(FIRST_RUNS):
            one_run(our_run)
        observer.watching = False
        observer.join()
        found = {"pause_ms": 1000 * observer.longest}
        if pairs:
            from profiling_daemon.adapters.onnx_stretch import all_stretches

            assert [stretch.ended for stretch in all_stretches()] == [True]
            plain, ours = (functools.partial(one_run, run) for run in (plain_run, our_run))
            found["slowdown"] = slowdown(plain, ours, pairs)
            assert ort.InferenceSession.run is not plain_run  # the adapter has stayed on
        return {**found, "most_mb": max(observer.most_mb, memory_mb("self"))}


if __name__ == "__main__":
    print(json.dumps(serve(sys.argv[1], int(sys.argv[2]))))
