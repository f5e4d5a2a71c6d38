"""Time of each of ONNX Runtime's kernels."""

import bisect
import json
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from profiling_daemon.runtime.instruments import Execution, Instrument, Measurement, Unit

_KERNEL_SUFFIX = "_kernel_time"


class OnnxKernelTimer(Instrument):
    """One measurement for each node: its time in all the runs between `start` and `stop`.

    On a span, each run also becomes an inference of `network`, with the nodes as its layers. ONNX Runtime gives up its
    timings only once for each `InferenceSession`, so a timer can be stopped only once.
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
        self._started, self._runs = time.monotonic_ns(), []

    def stop(self) -> None:
        if (started := self._started) is None:
            raise RuntimeError(f"{self.name} was stopped without having been started")
        self._started = None
        if not (name := self._session.end_profiling()):
            raise RuntimeError(
                "ONNX Runtime profiles a session only once; make a new session to time it again"
            )
        events = json.loads(Path(name).read_bytes())
        Path(name).unlink()
        kernels = [
            self._execution(e)
            for e in events
            if e["cat"] == "Node" and e["name"].endswith(_KERNEL_SUFFIX)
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
        start, name = (
            self._origin_ns + 1000 * event["ts"],
            event["name"].removesuffix(_KERNEL_SUFFIX),
        )
        backend = event["args"].get("provider", "").removesuffix("ExecutionProvider")
        return Execution(name, start, start + 1000 * event["dur"], event["tid"], backend)


def _gather(runs: list[Execution], kernels: list[Execution], network: str) -> list[Execution]:
    """A kernel belongs to the run around it on its own thread. On a worker's thread, to the last run that began."""
    runs.sort(key=lambda run: run.start_ns)
    layers: list[list[Execution]] = [[] for _ in runs]
    by_thread: dict[int, list[int]] = {}
    for index, run in enumerate(runs):
        by_thread.setdefault(run.thread, []).append(index)
    for kernel in kernels:
        candidates = by_thread.get(kernel.thread, range(len(runs)))
        place = bisect.bisect_right(
            candidates, kernel.start_ns, key=lambda index: runs[index].start_ns
        )
        if place and kernel.start_ns <= runs[candidates[place - 1]].end_ns:
            layers[candidates[place - 1]].append(kernel)
    return [
        Execution(network, run.start_ns, run.end_ns, run.thread, layers=own)
        for run, own in zip(runs, layers, strict=True)
    ]
