import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from profiling_daemon import Execution, Runtime
from profiling_daemon.runtime import nesting
from profiling_daemon.runtime.declarations import MAX_NAMES, OTHER
from tests.reports import inference_count, layer_counts, networks, record, stop
from tests.viewers import perfetto
from tests.waiting import wait_until


def shape(report):
    return {
        n["name"]: (n["inferences"]["count"], {x["name"]: x["count"] for x in n["layers"]}) for n in networks(report)
    }


def test_nested_spans_report_total_and_self_time_and_nest_in_perfetto(recorded):
    def program(runtime):
        for _ in range(5):
            with runtime.span("detect"), runtime.span("model"):
                for name in ("conv", "pool"):
                    with runtime.span(name):
                        sum(range(5000))

    report = recorded(program)
    assert (report["complete"], shape(report)) == (True, {"detect": (5, {"model": 5, "conv": 5, "pool": 5})})
    model, *inner = networks(report)[0]["layers"]
    assert model["self_ns"] == model["total_ns"] - sum(layer["total_ns"] for layer in inner)
    with perfetto("recorded") as query:
        depths = query("select name, depth from slice group by 1, 2 order by 2, 1")
        assert depths == [("detect", 0), ("model", 1), ("conv", 2), ("pool", 2)]
        assert query("select sum(dur) d from slice where name = 'model'") == [(model["total_ns"],)]


def test_threads_keep_their_own_nesting(recorded):
    def program(runtime):
        together = threading.Barrier(4)

        def work(name):
            for _ in range(50):
                with runtime.span(name):
                    together.wait()
                    with runtime.span(f"in {name}"):
                        together.wait()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, "abcd"))

    report = recorded(program)
    assert (report["complete"], shape(report)) == (True, {name: (50, {f"in {name}": 50}) for name in "abcd"})


def test_asyncio_tasks_keep_their_own_nesting_and_overlap_in_perfetto(recorded):
    def program(runtime):
        @runtime.span("fetch")
        async def fetch():
            await asyncio.sleep(0.001)

        async def serve(name):
            with runtime.span(name):
                await asyncio.gather(fetch(), fetch(), fetch())

        async def main():
            await asyncio.gather(serve("a"), serve("b"))

        asyncio.run(main())

    report = recorded(program)
    assert shape(report) == {name: (1, {"fetch": 3}) for name in "ab"}
    layers = [network["layers"][0] for network in networks(report)]
    assert min(layer["min_ns"] for layer in layers) >= 1_000_000
    with perfetto("recorded") as query:
        total = sum(layer["total_ns"] for layer in layers)
        assert query("select count() n, sum(dur) d from slice where name = 'fetch'") == [(6, total)]


def test_recursion_and_exceptions(recorded):
    def program(runtime):
        @runtime.span("descend")
        def descend(depth):
            return descend(depth - 1) if depth else 1 / 0

        for _ in range(2):
            with pytest.raises(ZeroDivisionError), runtime.span("search"):
                descend(300)

    report = recorded(program)
    assert shape(report) == {"search": (2, {"descend": 602})}
    [network] = networks(report)
    assert network["layers"][0]["self_ns"] + network["between_layers"]["total_ns"] == network["inferences"]["total_ns"]


def test_activation_inside_a_span_invents_no_network(daemon, processes):
    with Runtime() as runtime:
        with runtime.span("unheard"):
            pass
        with runtime.span("detect"):
            recorder = record(processes, "--timeline")
            wait_until(lambda: runtime.timeline.enabled)
            with runtime.span("resize"):
                pass
        with runtime.span("detect"):
            pass
    assert shape(stop(recorder)) == {"detect": (1, {"resize": 1})}


def test_any_unicode_name_is_taken(recorded):
    names = {"слой 🎉": "слой 🎉", "nul\0": r"nul\0", "\udc80": r"\udc80", "é" * 9000: "é" * 512}

    def program(runtime):
        with runtime.span("网络"):
            for name in names:
                with runtime.span(name):
                    runtime.counter("счёт", name[:20]).add()

    report = recorded(program, name="caméra\udc80")
    assert shape(report) == {"网络": (1, dict.fromkeys(names.values(), 1))}
    assert [counter["total"] for counter in report["counters"] if counter["name"] == "слой 🎉"] == [1]


def test_names_made_in_a_loop_are_bounded_and_still_counted(recorded):
    def program(runtime):
        with runtime.span("loop"):
            for number in range(MAX_NAMES + 99):
                with runtime.span(f"frame {number}"):
                    pass
        wait_until(lambda: not runtime._tracer.queue)

    counts = layer_counts(recorded(program))
    assert (len(counts), counts[OTHER]) == (MAX_NAMES, 100)


def test_the_timeline_writer_makes_entities_of_the_applications_own(recorded):
    def program(runtime):
        job = runtime.timeline.entity("DMA", type="transfer")
        runtime.timeline.event(job, "start_of_life", 1000)
        runtime.timeline.event(job, "interrupt")
        runtime.timeline.event(job, "end_of_life", 4000)

    report = recorded(program)
    entities = [(e["name"], e["kind"], e["total_ns"]) for e in report["runtimes"][0]["entities"]]
    assert entities == [("DMA", "entity", 3000), ("interrupt", "instant", 0)]
    assert (report["complete"], inference_count(report)) == (True, 0)


@pytest.mark.parametrize("listening", [False, True])
def test_tasks_that_each_start_the_next_are_inferences_and_keep_no_chain(recorded, listening):
    def program(runtime):
        async def frame(number, tasks):
            with runtime.span("frame") as span:
                with runtime.span("decode"):
                    pass
                if number < 500:
                    tasks.create_task(frame(number + 1, tasks))
                await asyncio.sleep(0)
            assert span._parent is None

        async def main():
            async with asyncio.TaskGroup() as tasks:
                await frame(1, tasks)

        asyncio.run(main())

    if listening:
        assert shape(recorded(program)) == {"frame": (500, {"decode": 500})}
    else:
        with Runtime() as runtime:
            program(runtime)


@pytest.mark.parametrize("patient", [True, False])
def test_a_span_that_outlives_its_parent_is_an_inference(recorded, monkeypatch, patient):
    monkeypatch.setattr(nesting, "_PATIENCE_NS", 10**12 if patient else 0)

    def program(runtime):
        def upload():
            with runtime.span("upload"):
                with runtime.span("early"):
                    pass
                yield
                with runtime.span("late"):
                    pass

        task = upload()
        with runtime.span("request") as request:
            next(task)
            wait_until(lambda: runtime._station.sender.agent.connection._encoder.waiting if patient else request._sent)
        next(task, None)

    expected = {"request": (1, {}), "upload": (1, {"early": 1, "late": 1})}
    if not patient:
        expected = {"request": (1, {"early": 1}), "upload": (1, {"late": 1})}
    assert shape(recorded(program)) == expected


def test_one_name_on_two_backends_is_two_layers(recorded):
    layers = [Execution("conv", 10, 20, 7, "CPU"), Execution("conv", 20, 50, 7, "GPU")]
    [network] = networks(recorded(lambda runtime: runtime.record(Execution("net", 5, 60, 7, layers=layers))))
    assert {layer["backend"]: layer["total_ns"] for layer in network["layers"]} == {"CPU": 10, "GPU": 30}


def test_a_recorded_execution_keeps_its_nesting_and_is_a_layer_of_a_span_that_it_lies_within(recorded):
    def npu(start):
        conv = Execution("conv", start + 20, start + 50, backend="NPU", type="Conv2d")
        block = Execution("block", start + 10, start + 90, backend="NPU", layers=[conv])
        return Execution("npu", start, start + 100, layers=[block], attributes={"batch": 4})

    def program(runtime):
        earlier = npu(time.monotonic_ns())
        with runtime.span("request"):
            runtime.record(earlier)
            runtime.record(npu(time.monotonic_ns()))

    report = recorded(program)
    assert report["complete"]
    assert shape(report) == {"npu": (1, {"block": 1, "conv": 1}), "request": (1, {"npu": 1, "block": 1, "conv": 1})}
    for network in networks(report):
        own = {layer["name"]: (layer["backend"], layer["self_ns"]) for layer in network["layers"]}
        assert (own["block"], own["conv"]) == (("NPU", 50), ("NPU", 30))


def test_two_networks_of_one_name_stay_apart_alone_and_inside_a_span(recorded):
    def program(runtime):
        for model in (runtime.network("Net"), runtime.network("Net")):
            with model.span(), runtime.layer("fc", type="Linear").span():
                pass
            with runtime.span("request"), model.span():
                pass

    expected = {"Net": (1, {"fc": 1}), "Net #2": (1, {"fc": 1}), "request": (2, {"Net": 1, "Net #2": 1})}
    assert shape(recorded(program)) == expected


def test_recording_says_whether_a_timeline_flows(daemon, processes):
    with Runtime() as runtime:
        wait_until(lambda: runtime.connected)
        assert not runtime.recording
        recorder = record(processes, "--timeline")
        wait_until(lambda: runtime.recording)
        stop(recorder)
        wait_until(lambda: not runtime.recording)


def set_too_late(runtime):
    with runtime.span("request") as span:
        pass
    span.set(cache="miss")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda r: r.span("a", score=0.5), TypeError, "'score' must be a whole number, a timedelta or a string"),
        (lambda r: r.span("a", id=2**63), ValueError, "'id' does not fit in 64 bits"),
        (lambda r: r.span("a", wait=timedelta(-1)), ValueError, "'wait' must be a time from 0"),
        (lambda r: r.span("a", **dict.fromkeys(map(str, range(32)), 1)).set(more=1), ValueError, "32 attributes"),
        (set_too_late, RuntimeError, "has ended"),
        (lambda r: r.layer("a", type=int), TypeError, "type must be a string"),
        (lambda r: r.network(None), TypeError, "name must be a string"),
        (lambda r: r.record("a"), TypeError, "expected an Execution"),
        (lambda r: r.record(Execution("a", time.time_ns(), time.time_ns())), ValueError, "time.monotonic_ns"),
        (lambda _: Execution("a", 1.5, 2), TypeError, "start_ns of 'a' must be a whole number"),
        (lambda _: Execution("a", 5, 4), ValueError, "end_ns of 'a' must be at least 5"),
        (lambda _: Execution("a", 1, 2, backend=None), TypeError, "backend must be a string"),
        (lambda _: Execution("a", 1, 2, attributes={1: 1}), TypeError, "name must be a string"),
        (lambda _: Execution("a", 1, 2, layers=["b"]), TypeError, "must be an Execution"),
        (lambda _: Execution("a", 1, 2, layers=[Execution("b", 1, 3)]), ValueError, "'b' .* does not lie within 'a'"),
    ],
)
def test_bad_input_raises_at_the_call_though_nobody_listens(tmp_path, call, error, words):
    with Runtime(f"unix:{tmp_path}/nobody") as runtime, pytest.raises(error, match=words):
        call(runtime)
