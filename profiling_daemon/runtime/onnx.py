"""Time of each of ONNX Runtime's kernels."""

import bisect
import json
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from profiling_daemon.runtime.execution import Execution
from profiling_daemon.runtime.instruments import Instrument, Measurement, Unit

_KERNEL_SUFFIX = "_kernel_time"


class OnnxKernelTimer(Instrument):
    """Measures each node's time, summed over all the runs between `start` and `stop`.

    On a span, each run also becomes an inference of `network`, with the nodes as its layers. ONNX
    Runtime gives up its timings only once for each session, so a timer can be stopped only once.
    """

    def __init__(self, session: Any, network: str = "onnx") -> None:
        if not session.get_session_options().enable_profiling:
            raise ValueError("make the session with SessionOptions.enable_profiling = True")
        self._session = session
        self._network = network
        self._started: int | None = None
        self._runs: list[Execution] = []
        # ONNX Runtime counts from a reading of the time of day, which may be stepped later.
        self._origin_ns = (
            session.get_profiling_start_time_ns() - time.time_ns() + time.monotonic_ns()
        )

    def start(self) -> None:
        self._started = time.monotonic_ns()
        self._runs = []

    def stop(self) -> None:
        started = self._started
        if started is None:
            raise RuntimeError(f"{self.name} was stopped without having been started")
        self._started = None
        file_name = self._session.end_profiling()
        if not file_name:
            raise RuntimeError(
                "ONNX Runtime profiles a session only once; make a new session to time it again"
            )
        events = json.loads(Path(file_name).read_bytes())
        Path(file_name).unlink()
        kernels = [
            self._execution(event)
            for event in events
            if event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX)
        ]
        runs = [self._execution(event) for event in events if event["name"] == "model_run"]
        self._runs = [run for run in _gather(runs, kernels, self._network) if run.end_ns > started]

    def measurements(self) -> list[Measurement]:
        totals: Counter[str] = Counter()
        for run in self._runs:
            for kernel in run.layers:
                totals[kernel.name] += kernel.end_ns - kernel.start_ns
        return [Measurement(name, total // 1000, Unit.US) for name, total in totals.items()]

    def _inferences(self) -> Iterable[Execution]:
        return self._runs

    def _execution(self, event: dict[str, Any]) -> Execution:
        start_ns = self._origin_ns + 1000 * event["ts"]
        return Execution(
            name=event["name"].removesuffix(_KERNEL_SUFFIX),
            start_ns=start_ns,
            end_ns=start_ns + 1000 * event["dur"],
            thread=event["tid"],
            backend=event["args"].get("provider", "").removesuffix("ExecutionProvider"),
            type=event["args"].get("op_name", ""),
        )


def _gather(runs: list[Execution], kernels: list[Execution], network: str) -> list[Execution]:
    """Makes an inference of each run, with its kernels as layers.

    A kernel belongs to the run around it on its own thread. On a worker's thread, it belongs to the
    last run that began.
    """
    runs.sort(key=lambda run: run.start_ns)
    layers: list[list[Execution]] = [[] for _ in runs]
    by_thread: dict[int, list[int]] = {}
    for index, run in enumerate(runs):
        by_thread.setdefault(run.thread, []).append(index)
    for kernel in kernels:
        candidates = by_thread.get(kernel.thread, range(len(runs)))
        begun = bisect.bisect_right(
            candidates, kernel.start_ns, key=lambda index: runs[index].start_ns
        )
        if begun and kernel.start_ns <= runs[candidates[begun - 1]].end_ns:
            layers[candidates[begun - 1]].append(kernel)
    return [_inference(network, run, own) for run, own in zip(runs, layers, strict=True)]


def _inference(network: str, run: Execution, kernels: list[Execution]) -> Execution:
    # Times are cut to whole microseconds, so the last kernel may seem to end after its run.
    end_ns = max(execution.end_ns for execution in (run, *kernels))
    return Execution(network, run.start_ns, end_ns, run.thread, layers=kernels)
