"""Time of each of ONNX Runtime's kernels."""

import dataclasses
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from profiling_daemon.onnx_profile import EVENT_LIMIT, Event, nest, read_events
from profiling_daemon.runtime.execution import Execution
from profiling_daemon.runtime.instruments import Instrument, Measurement, Unit

_LIMIT_REACHED = (
    f"ONNX Runtime stopped recording at its limit of {EVENT_LIMIT:,} events, "
    "so later runs are missing"
)

# The `id` of each session whose runs a timer on a span will record, so that no adapter does too.
timed_sessions: set[int] = set()


class OnnxKernelTimer(Instrument):
    """Measures each node's time, summed over all the runs between `start` and `stop`.

    The time of a `Loop`, `If` or `Scan` leaves out the nodes of its body. On a span, each run also
    becomes an inference of `network`, with the nodes as its layers. ONNX Runtime gives up its
    timings only once for each session, so a timer can be stopped only once.

    If ONNX Runtime reached its limit of events, `stop` warns and sets `truncated`.
    """

    def __init__(self, session: Any, network: str = "onnx") -> None:
        if not session.get_session_options().enable_profiling:
            raise ValueError("make the session with SessionOptions.enable_profiling = True")
        self.truncated = False
        self._session = session
        self._network = network
        self._started: int | None = None
        self._runs: list[Execution] = []
        self._origin_ns = profile_origin_ns(session.get_profiling_start_time_ns())

    def start(self) -> None:
        self._started = time.monotonic_ns()
        self._runs = []
        if self._is_on_span:
            timed_sessions.add(id(self._session))

    def stop(self) -> None:
        started = self._started
        if started is None:
            raise RuntimeError(f"{self.name} was stopped without having been started")
        self._started = None
        timed_sessions.discard(id(self._session))
        file_name = self._session.end_profiling()
        if not file_name:
            raise RuntimeError(
                "ONNX Runtime profiles a session only once; make a new session to time it again"
            )
        with open(file_name, encoding="utf-8", errors="replace") as lines:
            Path(file_name).unlink()
            profile = nest(read_events(lines))
        runs = [self._inference(run) for run in profile.runs]
        self._runs = [run for run in runs if run.end_ns > started]
        self.truncated = profile.reached_limit
        if self.truncated:
            if self._runs:  # for whoever reads the timeline, and never sees the warning
                last = self._runs[-1]
                self._runs[-1] = dataclasses.replace(last, attributes={"note": _LIMIT_REACHED})
            warnings.warn(_LIMIT_REACHED, RuntimeWarning, stacklevel=2)

    def measurements(self) -> list[Measurement]:
        totals: Counter[str] = Counter()
        for run in self._runs:
            _add_self_times(run.layers, totals)
        return [Measurement(name, total // 1000, Unit.US) for name, total in totals.items()]

    def _inferences(self) -> Iterable[Execution]:
        return self._runs

    def _inference(self, run: Event) -> Execution:
        start_ns = self._origin_ns + 1000 * run.start_us
        end_ns = self._origin_ns + 1000 * max(event.end_us for event in (run, *run.nodes))
        layers = layers_of(run, self._origin_ns, start_ns, end_ns)
        return Execution(self._network, start_ns, end_ns, run.thread, layers=layers)


def profile_origin_ns(profiling_start_ns: int) -> int:
    """When a session's profile began, on the clock of `time.monotonic_ns()`.

    ONNX Runtime gives a time of day, which may be stepped later. So call this early.
    """
    return profiling_start_ns - time.time_ns() + time.monotonic_ns()


def layers_of(
    around: Event, origin_ns: int, earliest_ns: int, latest_ns: int, prefix: str = ""
) -> list[Execution]:
    """The nodes inside a run or a node, with any rounding past the given times cut off."""
    layers = []
    for node in around.nodes:
        start_ns = min(max(origin_ns + 1000 * node.start_us, earliest_ns), latest_ns)
        end_ns = min(max(origin_ns + 1000 * node.end_us, start_ns), latest_ns)
        layer = Execution(
            prefix + node.node_name,
            start_ns,
            end_ns,
            node.thread,
            backend=node.backend,
            layers=layers_of(node, origin_ns, start_ns, end_ns, prefix),
            type=node.operator,
        )
        layers.append(layer)
    return layers


def _add_self_times(layers: Iterable[Execution], totals: Counter[str]) -> None:
    for layer in layers:
        inside_ns = sum(inner.end_ns - inner.start_ns for inner in layer.layers)
        totals[layer.name] += layer.end_ns - layer.start_ns - inside_ns
        _add_self_times(layer.layers, totals)
