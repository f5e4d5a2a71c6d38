import threading
import time

import numpy as np
import onnx.parser
import onnxruntime
import pyopencl as cl
import pytest

from profiling_daemon import CpuTimer, Measurement, OnnxKernelTimer, OpenClTimer, Runtime, Unit, WallClockTimer
from tests.processes import cli, cli_json, require
from tests.reports import networks, record, stop
from tests.viewers import perfetto
from tests.waiting import wait_until

KERNELS = """
kernel void square(global float *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }
kernel void negate(global float *x) { x[get_global_id(0)] *= -1; }
"""
MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[256, 256] x) => (float[256, 256] y) { product = MatMul(x, x)  y = Softmax(product) }
"""


@pytest.fixture
def session():
    model = onnx.parser.parse_model(MODEL)
    for node in model.graph.node:
        node.name = node.op_type.lower()
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def infer(session):
    session.run(None, {"x": np.ones((256, 256), np.float32)})


def test_the_wall_clock_gives_elapsed_start_and_stop():
    timer, before = WallClockTimer(), time.monotonic_ns()
    assert timer.measurements() == []
    with timer:
        inside = time.monotonic_ns()
    elapsed, start, stop = (measurement.value for measurement in timer.measurements())
    assert before <= start <= inside <= stop <= time.monotonic_ns()
    assert elapsed == stop - start
    with pytest.raises(RuntimeError, match="without having been started"):
        timer.stop()


def test_the_cpu_timer_counts_only_its_own_thread():
    def spin():
        while time.thread_time() < 0.2:
            pass

    before = time.thread_time_ns()
    with CpuTimer() as timer:
        thread = threading.Thread(target=spin)
        thread.start(), thread.join()
    assert 0 < timer.measurements()[0].nanoseconds <= time.thread_time_ns() - before


def test_units():
    assert [Measurement("a", 1.5, unit).nanoseconds for unit in (Unit.US, Unit.MS)] == [1500, 1_500_000]


def test_measurements_reach_the_report_and_the_trace(recorded):
    timers = [CpuTimer() for _ in range(4)]

    def program(runtime):
        for timer in timers:
            with runtime.span("detect"), runtime.span("resize", [timer, WallClockTimer()]):
                sum(range(10_000))

    measured = {m["name"]: m for m in networks(recorded(program))[0]["layers"][0]["measurements"]}
    total = sum(timer.measurements()[0].value for timer in timers)
    assert (measured["CpuTimer/CPU time"]["total_ns"], measured["WallClockTimer/Wall clock time"]["count"]) == (
        total,
        4,
    )
    with perfetto("recorded") as query:
        assert query("select sum(int_value) v from slice join args using (arg_set_id) where key like '%CPU time%'") == [
            (total,)
        ]


def test_a_client_that_joins_late_knows_the_names_of_measurements(daemon, processes):
    with Runtime(timeline=True) as runtime:
        for instruments in [()] * 5000 + [[CpuTimer()]]:
            with runtime.span("detect", instruments):
                pass
        wait_until(
            lambda: (
                cli("record", "--last", "1m", "-o", "past", "--force")
                and "CPU time" in str(networks(cli_json("report", "past")))
            )
        )
        recorder = record(processes)
        with runtime.span("detect", [CpuTimer()]):
            pass
    [measurement] = networks(stop(recorder))[0]["inferences"]["measurements"]
    assert (measurement["name"], measurement["count"]) == ("CpuTimer/CPU time", 1)


def test_opencl_kernels_are_timed_by_their_own_events():
    try:
        context = cl.Context(cl.get_platforms()[0].get_devices())
    except cl.Error:
        require(False, "there is no OpenCL device (pocl-opencl-icd)")
    queue, other = (cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE) for _ in "ab")
    square, negate = (cl.Kernel(cl.Program(context, KERNELS).build(), name) for name in ("square", "negate"))
    data = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 << 16)
    square(queue, (1 << 16,), None, data).wait()

    with OpenClTimer(queue) as timer:
        events = [square(queue, (1 << 16,), None, data)]
        negate(other, (1 << 16,), None, data).wait()
        events.append(cl.enqueue_nd_range_kernel(queue, negate, (1 << 16,), None))
    square(queue, (1 << 16,), None, data).wait()
    times = [event.profile.end - event.profile.start for event in events]
    assert timer.measurements() == [Measurement("square", times[0]), Measurement("negate", times[1])]
    assert min(times) > 0
    with pytest.raises(ValueError, match="PROFILING_ENABLE"):
        OpenClTimer(cl.CommandQueue(context))


def test_onnx_kernels_are_timed_once_for_each_session(session, home):
    with OnnxKernelTimer(session) as timer:
        infer(session)
    assert [(m.name, m.unit, m.value > 0) for m in timer.measurements()] == [
        (n, "µs", True) for n in ("matmul", "softmax")
    ]
    assert list(home.iterdir()) == []
    with pytest.raises(RuntimeError, match="only once"), timer:
        infer(session)


def test_onnx_nodes_are_layers_of_their_inferences_on_our_clock(recorded, session):
    bounds = []

    def program(runtime):
        infer(session)
        with runtime.span("session", [OnnxKernelTimer(session, "model")]):
            for _ in range(5):
                before = time.monotonic_ns()
                infer(session)
                bounds.append((before, time.monotonic_ns()))

    [model] = [network for network in networks(recorded(program)) if network["name"] == "model"]
    assert model["inferences"]["count"] == 5
    assert {(x["name"], x["backend"], x["count"]) for x in model["layers"]} == {
        ("matmul", "CPU", 5),
        ("softmax", "CPU", 5),
    }
    with perfetto("recorded") as query:
        middles = query("select ts + dur / 2 t from slice where name = 'matmul' order by ts")
    assert all(before < middle < after for (middle,), (before, after) in zip(middles, bounds, strict=True))
