"""Reading ONNX Runtime's profile, and `OnnxKernelTimer`, which shares that with the adapter."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from profiling_daemon import OnnxKernelTimer, onnx_profile
from profiling_daemon.adapters.onnx_model import most_events
from profiling_daemon.onnx_profile import Event, nest, read_events
from tests.adapters.helpers import require_framework
from tests.adapters.onnx_models import LOOP, PLAIN, chain, save

# Two runs of a Loop of two turns around an If, as ONNX Runtime 1.19.2 wrote them.
RECORDED = Path(__file__).with_name("profiles") / "onnxruntime-1.19.2.json"
AWKWARD_NAME = 'say "hi" \\n\\'


def tree(event):
    return [(node.operator, tree(node)) if node.nodes else node.operator for node in event.nodes]


def recorded_session():
    return SimpleNamespace(
        get_session_options=lambda: SimpleNamespace(enable_profiling=True),
        get_profiling_start_time_ns=time.time_ns,
        end_profiling=lambda: shutil.copy(RECORDED, "profile.json"),
    )


@pytest.mark.parametrize("order", [list, lambda events: list(events)[::-1]])
def test_nodes_nest_in_any_order_and_fences_are_left_out(order):
    runs = nest(order(read_events(RECORDED.read_text().splitlines(keepends=True)))).runs
    assert len(runs) == 2
    for run in runs:
        relu, (loop, body) = tree(run)
        assert (relu, loop) == ("Relu", "Loop")
        assert sorted(body, key=str) == [("If", ["MatMul"])] * 2 + ["Identity"] * 2


def test_a_name_may_hold_a_line_break():
    text = RECORDED.read_text().replace("loop_kernel_time", "lo\nop_kernel_time")
    [first, _] = nest(read_events(text.splitlines(keepends=True))).runs
    assert [node.node_name for node in first.nodes] == [AWKWARD_NAME, "lo\nop"]


def test_another_layout_is_refused():
    with pytest.raises(ValueError, match="not an event"):
        list(read_events(['[{"name": "model_run"}]']))


def test_a_workers_node_joins_the_run_and_one_without_a_run_is_left_out():
    events = [
        Event("Session", "model_run", 1, 10, 50),
        Event("Node", "a_kernel_time", 1, 12, 40, "Own"),
        Event("Node", "b_kernel_time", 2, 15, 20, "Workers"),
        Event("Node", "a_kernel_time", 1, 60, 70, "Late"),
    ]
    [run] = nest(events).runs
    assert tree(run) == ["Own", "Workers"]


def test_the_timer_survives_an_unescaped_name_and_counts_a_body_once():
    with OnnxKernelTimer(recorded_session()) as timer:
        pass
    times = {measurement.name: measurement.value for measurement in timer.measurements()}
    events = list(read_events(RECORDED.read_text().splitlines(keepends=True)))
    outermost = [event for event in events if event.is_node and event.operator in ("Relu", "Loop")]
    assert AWKWARD_NAME in times
    assert sum(times.values()) == sum(event.end_us - event.start_us for event in outermost)
    assert not timer.truncated


def test_the_timer_reports_the_limit_of_events(monkeypatch):
    monkeypatch.setattr(onnx_profile, "EVENT_LIMIT", RECORDED.read_text().count('{"cat"'))
    with pytest.warns(RuntimeWarning, match="limit of 1,000,000 events"), OnnxKernelTimer(recorded_session()) as timer:
        pass
    assert timer.truncated
    assert "later runs are missing" in list(timer._inferences())[-1].attributes["note"]


def test_a_runs_events_are_foreseen_unless_it_loops():
    require_framework("onnx", "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = onnxruntime.InferenceSession(save("chain.onnx", chain(200)), options)
    session.run(None, {"v0": np.ones(4, np.float32)})
    events = read_events(Path(session.end_profiling()).read_text().splitlines())
    assert most_events("chain.onnx") == sum(event.is_node for event in events) + 2 == 202

    plain = Path(save("plain.onnx", PLAIN)).read_bytes()
    assert most_events(plain) == 4
    assert [most_events(model) for model in (save("loop.onnx", LOOP), plain[:-30], b"", "missing")] == [None] * 4
