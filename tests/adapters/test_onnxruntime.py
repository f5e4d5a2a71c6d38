"""The ONNX Runtime adapter, on the real ONNX Runtime."""

import json
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from profiling_daemon.adapters.onnx_stretch import MAX_RUNS, PROCESS_EVENTS, SESSION_EVENTS
from tests.adapters.helpers import counted, networks_by_name, require_framework
from tests.adapters.onnx_models import LOOP, PLAIN, chain, minilm, save
from tests.processes import cli
from tests.reports import record, stop
from tests.waiting import TIMEOUT, wait_until

PRELUDE = """
import gc, json, os, sys, threading, time, weakref
import numpy as np, onnxruntime as ort
FEED = {"x": np.ones((2, 4), np.float32)}
def turns(count):
    return {"x": np.zeros((4, 4), np.float32), "n": np.array(count), "c": np.array(True)}
def options(threads=1):
    made = ort.SessionOptions()
    made.intra_op_num_threads = threads
    return made
def load(name="plain.onnx", threads=1):
    return ort.InferenceSession(name, options(threads))
"""


@pytest.fixture(autouse=True)
def models(home):
    require_framework("onnx", "onnxruntime")
    save("plain.onnx", PLAIN)
    save("loop.onnx", LOOP)


@pytest.fixture
def run(profiled):
    return lambda source, *args, **options: profiled(PRELUDE + textwrap.dedent(source), *args, **options)


def inferences(report):
    return {name: network["inferences"]["count"] for name, network in networks_by_name(report).items()}


def layers(report, name):
    return {layer["name"]: layer for layer in networks_by_name(report)[name]["layers"]}


def counts(report, name):
    return {name: layer["count"] for name, layer in layers(report, name).items()}


def has_note(report, *parts):
    return any(all(part in note for part in parts) for note in report["notes"])


def test_every_way_of_running_is_one_inference_with_its_inputs(run):
    report = run("""
        from onnxruntime.capi import _pybind_state as native
        class Mine(ort.InferenceSession):
            def run(self, *args, **kwargs):
                return super().run(*args, **kwargs)
        session = Mine(open("plain.onnx", "rb").read(), options(2))
        value = ort.OrtValue.ortvalue_from_numpy(FEED["x"])
        for _ in range(2):  # in the stretch, and after it
            session.run(output_names=None, input_feed=FEED)
            session.run(None, {"x": FEED["x"].tolist()})
            session.run_with_ort_values(None, {"x": value})
            binding = session.io_binding()
            binding.bind_output("y")
            binding.bind_cpu_input("x", FEED["x"])
            session.run_with_iobinding(binding)
            binding.bind_input("x", "cpu", 0, np.float32, (2, 4), value.data_ptr())
            session.run_with_iobinding(binding)
            feeds = native.OrtValueVector()
            feeds.push_back(value._ortvalue)
            device = ort.OrtDevice.make("cpu", 0)._get_c_device()
            session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], native.OrtValueVector(), [device])
            answers = []
            session.run_async(None, FEED, lambda outputs, data, error: answers.append((data, error)), 7)
            while not answers:
                time.sleep(0.01)
            assert answers == [(7, "")]
            profiling_daemon.adapters.onnx_stretch.all_stretches()[0].hurry()
    """)
    assert inferences(report) == counted(report) == {"Mine": 14}
    assert counts(report, "Mine") == {"relu": 7, "softmax": 7}
    assert has_note(report, "Mine", "cover 7 inferences", "slowed")
    assert cli("export", "recorded", "-o", "table.csv").returncode == 0
    assert Path("table.csv").read_text().count("2x4") == 14


def test_queued_runs_whose_callbacks_queue_more_are_all_recorded(run):
    report = run("""
        session = load("loop.onnx", threads=2)
        feed = turns(50)
        finished = threading.Semaphore(0)
        def again(outputs, left, error):
            if left:
                session.run_async(None, feed, again, left - 1)
            else:
                finished.release()
        for _ in range(3):
            session.run_async(None, feed, again, 9)
        for _ in range(3):
            finished.acquire()
        time.sleep(0.1)  # ONNX Runtime cannot exit while its thread is leaving a callback
    """)
    assert inferences(report) == {"loop.onnx": 30}
    found = counts(report, "loop.onnx")
    assert found["matmul"] == 50 * found["loop"] > 0


def test_bodies_nest_and_a_run_is_in_the_programs_span(run):
    report = run(
        """
        from profiling_daemon import Runtime
        with Runtime(adapters=True) as runtime:
            alone, inner = load("loop.onnx"), load()
            alone.run(None, turns(3))
            for _ in range(150):
                with runtime.span("request"), runtime.span("model"):
                    inner.run(None, FEED)
            twin = load()
            with runtime.span("both"):
                inner.run(None, FEED)
                twin.run(None, FEED)
        """,
        start=False,
    )
    assert inferences(report) == {"loop.onnx": 1, "request": 150, "both": 1}
    assert layers(report, "both")["plain.onnx #2: relu"]["parent"] == "plain.onnx #2"
    loop = layers(report, "loop.onnx")
    assert {
        name: (layer["type"], layer["backend"], layer["parent"], layer["count"]) for name, layer in loop.items()
    } == {
        "relu": ("Relu", "CPU", None, 1),
        "loop": ("Loop", "CPU", None, 1),
        "identity": ("Identity", "CPU", "loop", 3),
        "if": ("If", "CPU", "loop", 3),
        "matmul": ("MatMul", "CPU", "if", 3),
    }
    assert counts(report, "request") == {"model": 150, "plain.onnx": 150, "relu": MAX_RUNS, "softmax": MAX_RUNS}
    assert layers(report, "request")["relu"]["parent"] == "plain.onnx"
    assert layers(report, "request")["plain.onnx"]["parent"] == "model"


def test_the_program_sees_no_change(run, home):
    source = """
        import profiling_daemon
        seen = []
        shared = options()
        shared.profile_file_prefix = "mine"
        sessions = [ort.InferenceSession("plain.onnx", given) for given in (shared, None)]
        sessions[0].set_providers(["CPUExecutionProvider"])
        for session in sessions:
            shown = session.get_session_options()
            seen += [shown.enable_profiling, shown.profile_file_prefix, session.get_profiling_start_time_ns()]
            seen += [session.run(None, FEED)[0].tobytes().hex(), session.end_profiling()]
        for wrong in ({}, None, {"x": np.ones(3, np.float32)}, {"x": object()}):
            try:
                session.run(None, wrong)
            except Exception as error:
                seen.append(repr(error))
        try:
            ort.InferenceSession(b"no model", shared)
        except Exception as error:
            seen.append(repr(error))
        seen += [shared.enable_profiling, shared.profile_file_prefix]
        references = [weakref.ref(session), weakref.ref(session._sess)]
        del session, sessions
        gc.collect()
        seen += [reference() is None for reference in references]
        print(json.dumps(seen))
    """
    report = run(source)
    assert counts(report, "plain.onnx") == {"relu": 1, "softmax": 1}
    assert counts(report, "plain.onnx #2")["softmax"] == 1  # though it was dropped
    assert not has_note(report, "not being profiled")
    Path("recorded").unlink()
    assert report["result"] == run(source, start=False)["result"]
    assert not list(home.glob("*.json"))


def test_a_session_that_the_program_profiles_is_left_alone(run):
    report = run(
        """
        from profiling_daemon import OnnxKernelTimer, Runtime
        own = options()
        own.enable_profiling = True
        with Runtime(adapters=True) as runtime:
            session = ort.InferenceSession("plain.onnx", own)
            for _ in range(120):
                session.run(None, FEED)
            events = json.load(open(session.end_profiling()))
            timed = ort.InferenceSession("loop.onnx", own)
            with runtime.span("all", [OnnxKernelTimer(timed, "timed")]):
                timed.run(None, turns(1))
        print([sum(event["name"] == "model_run" for event in events)])
        """,
        start=False,
    )
    assert report["result"] == [120]
    assert inferences(report) == {"plain.onnx": 120, "all": 1, "timed": 1}
    assert counts(report, "plain.onnx") == counts(report, "all") == {}
    assert has_note(report, "plain.onnx", "profiles this session itself")


def test_a_fallback_in_a_run_is_one_inference(run):
    report = run("""
        session = load()
        native = ort.capi._pybind_state
        real = native.InferenceSession.run
        def failing(*args):
            native.InferenceSession.run = real
            raise native.EPFail("the device has gone")
        native.InferenceSession.run = failing
        for _ in range(3):
            session.run(None, FEED)
    """)
    assert "Falling back" in report["out"]
    assert inferences(report) == counted(report) == {"plain.onnx": 3}


def test_threads_share_a_session_and_its_options(run):
    report = run("""
        from concurrent.futures import ThreadPoolExecutor
        shared = options()
        with ThreadPoolExecutor(4) as pool:
            sessions = list(pool.map(lambda _: ort.InferenceSession("plain.onnx", shared), range(4)))
            session = load("loop.onnx")
            list(pool.map(lambda _: session.run(None, turns(20)), range(400)))
        assert not shared.enable_profiling
    """)
    assert inferences(report) == {"loop.onnx": 400}
    found = counts(report, "loop.onnx")
    assert 1 <= found["loop"] <= MAX_RUNS
    assert found["matmul"] == 20 * found["loop"]
    assert not has_note(report, "itself")


def test_the_stretch_is_bounded_for_long_loops_and_many_sessions(run):
    save("chain.onnx", chain(500))
    report = run("""
        for count in (700, 7000):
            session = load("loop.onnx")
            for _ in range(3):
                session.run(None, turns(count))
            del session
            while profiling_daemon.adapters.onnx_stretch.all_stretches():
                time.sleep(0.01)
        sessions = [load("chain.onnx") for _ in range(12)]
        for session in sessions:
            for _ in range(20):
                session.run(None, {"v0": np.ones(4, np.float32)})
    """)
    assert counts(report, "loop.onnx")["loop"] == 1
    assert inferences(report)["loop.onnx #2"] == 3
    assert has_note(report, "loop.onnx #2", "no nodes", "35,0")
    chains = [name for name in inferences(report) if name.startswith("chain")]
    assert [inferences(report)[name] for name in chains] == [20] * 12
    nodes = [sum(counts(report, name).values()) for name in chains]
    assert 0 < max(nodes) <= SESSION_EVENTS
    assert sum(nodes) <= PROCESS_EVENTS
    assert has_note(report, "chain.onnx #12", "limit of 8,000 events")


def test_forked_children_and_pool_workers_take_their_own_nodes(run):
    report = run("""
        import multiprocessing
        session = load()
        session.run(None, FEED)
        def work(count):
            for _ in range(count):
                session.run(None, FEED)
        if not os.fork():
            work(2)
            sys.exit()
        os.wait()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, [3])
        work(4)
    """)
    found = [
        (network["inferences"]["count"], network["layers"][0]["count"])
        for runtime in report["runtimes"]
        for network in runtime["networks"]
    ]
    assert sorted(count for count, _ in found) == [2, 3, 5]
    assert sorted(found)[:2] == [(2, 2), (3, 3)]


def test_a_forked_child_has_notes_of_its_own(run):
    report = run("""
        import profiling_daemon
        ended, waiting = load(), load("loop.onnx")
        with profiling_daemon.Runtime():  # leaving it ends the stretch
            ended.run(None, FEED)
        waiting.run(None, turns(1))
        if not os.fork():
            ended.run(None, FEED)
            print(json.dumps([os.getpid()]))
            sys.exit()
        os.wait()
    """)
    [child] = report["result"]
    [note] = [note for note in report["notes"] if f"_{child}: " in note]
    assert "plain.onnx: it has no nodes, because its first runs were in the process that forked" in note


def test_a_networks_note_covers_all_its_sessions_and_a_failed_load_leaves_no_trace(run):
    report = run("""
        import contextlib
        with contextlib.suppress(Exception):
            load("missing/plain.onnx")
        session = load()
        session.run(None, FEED)
        session.set_providers(["CPUExecutionProvider"])
        session.run(None, FEED)
    """)
    assert counted(report) == {"plain.onnx": 2}
    assert counts(report, "plain.onnx") == {"relu": 2, "softmax": 2}
    assert has_note(report, "plain.onnx: its nodes cover 2 inferences")
    assert report["err"] == ""


def test_profiling_ends_after_a_run_that_a_closing_runtime_could_not_wait_for(run):
    report = run("""
        import profiling_daemon
        from profiling_daemon.adapters import onnx_stretch
        onnx_stretch._EXIT_PATIENCE_NS = 0
        class Slow(dict):
            def keys(self):  # ONNX Runtime's own `run` asks for them
                running.set()
                closed.wait()
                return super().keys()
        running, closed = threading.Event(), threading.Event()
        session = load()
        with profiling_daemon.Runtime():
            worker = threading.Thread(target=session.run, args=(None, Slow(FEED)))
            worker.start()
            running.wait()
        closed.set()
        worker.join()
        for _ in range(onnx_stretch.MAX_RUNS):
            session.run(None, FEED)
        print(json.dumps([stretch.ended for stretch in onnx_stretch.all_stretches()]))
    """)
    assert report["result"] == [True]
    assert inferences(report) == {"plain.onnx": 1 + MAX_RUNS}


def test_an_idle_program_gets_its_nodes_and_a_killed_one_leaves_no_file(daemon, processes, home, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(home))
    Path("app.py").write_text(PRELUDE + "idle, unused = load(), load()\nidle.run(None, FEED)\ntime.sleep(600)")
    recorder = record(processes)
    program = processes.cli("exec", "--timeline", "--", sys.executable, "app.py")
    wait_until(lambda: "cover 1 inference " in cli("status", "--json").stdout)
    program.kill()
    program.wait()
    assert counts(stop(recorder), "plain.onnx") == {"relu": 1, "softmax": 1}
    assert not list(home.rglob("*.json"))


def test_a_timeline_turned_on_later_has_whole_inferences_and_says_why(daemon, processes):
    Path("app.py").write_text(PRELUDE + "session = load()\nwhile True:\n session.run(None, FEED)\n time.sleep(0.002)")
    processes.cli("exec", "--", sys.executable, "app.py")
    wait_until(lambda: "no nodes" in cli("status", "--json").stdout)
    recorder = record(processes, "--timeline", "--duration", "1s")
    recorder.wait(TIMEOUT)
    report = stop(recorder)
    assert inferences(report)["plain.onnx"] > 0
    assert counts(report, "plain.onnx") == {}
    assert has_note(report, "plain.onnx", "no nodes", "timeline was off")


def test_minilm_agrees_with_onnx_runtimes_own_profile(run):
    require_framework("huggingface_hub")
    report = run(
        """
        own = options()
        own.enable_profiling = True
        sessions = [load(sys.argv[1]), ort.InferenceSession(sys.argv[1], own)]
        feed = {given.name: np.ones((1, 64), np.int64) for given in sessions[0].get_inputs()}
        for _ in range(12):
            ours, theirs = (session.run(None, feed)[0].tobytes() for session in sessions)
            assert ours == theirs
        print(json.dumps([sessions[1].end_profiling()]))
        """,
        minilm(),
    )
    events = json.loads(Path(report["result"][0]).read_text())
    nodes = [event for event in events if event["name"].endswith("_kernel_time")]
    ours = layers(report, "model.onnx")
    assert inferences(report) == {"model.onnx": 12, "model.onnx #2": 12}
    assert {name: layer["type"] for name, layer in ours.items()} == {
        node["name"].removesuffix("_kernel_time"): node["args"]["op_name"] for node in nodes
    }
    [covered] = set(counts(report, "model.onnx").values())
    assert has_note(report, f"model.onnx: its nodes cover {covered} inference")

    # A node's least time is its own, however busy the machine is.
    least = {}
    for node in nodes:
        name = node["name"].removesuffix("_kernel_time")
        least[name] = min(least.get(name, node["dur"]), node["dur"])
    their_times, our_times = Counter(), Counter()
    for name, layer in ours.items():
        their_times[layer["type"]] += least[name]
        our_times[layer["type"]] += layer["min_ns"]
    for kind in their_times:
        share = our_times[kind] / our_times.total()
        assert share == pytest.approx(their_times[kind] / their_times.total(), abs=0.1), kind
