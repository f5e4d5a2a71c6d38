import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from profiling_daemon import Runtime
from profiling_daemon.runtime import nesting
from profiling_daemon.runtime.encoder import MAX_NAMES, OTHER
from profiling_daemon.runtime.instruments import Execution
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
            wait_until(lambda: runtime._sender.agent.connection._encoder.waiting if patient else request._sent)
        next(task, None)

    expected = {"request": (1, {}), "upload": (1, {"early": 1, "late": 1})}
    if not patient:
        expected = {"request": (1, {"early": 1}), "upload": (1, {"late": 1})}
    assert shape(recorded(program)) == expected


def test_one_name_on_two_backends_is_two_layers(recorded):
    layers = [Execution("conv", 10, 20, 7, "CPU"), Execution("conv", 20, 50, 7, "GPU")]
    [network] = networks(recorded(lambda runtime: runtime._tracer.put(Execution("net", 5, 60, 7, layers=layers))))
    assert {layer["backend"]: layer["total_ns"] for layer in network["layers"]} == {"CPU": 10, "GPU": 30}
