"""An inference's evidence, under real planted conditions. Every bound holds on a busy machine too."""

import asyncio
import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import resource
import subprocess
import sys
import threading
import time

import pytest
import uvloop

from profiling_daemon import CpuTimer, Execution, Runtime
from profiling_daemon.runtime import evidence as witnesses
from profiling_daemon.runtime import garbage, thread_usage
from profiling_daemon.runtime.encoder import Encoder
from protocol.vocabulary import Evidence
from tests.evidence import evidence_in
from tests.processes import cli
from tests.reports import report_of
from tests.synthetic import write_packets

MS = 1_000_000
EVERYTHING = {name.value for name in Evidence} - {"held_ns", "profiler_ns"}  # which only some inferences have
OF_COLLECTIONS = {"gc_ns", "own_gc_ns"}
OF_GETRUSAGE = {"system_ns", "minor_faults", "major_faults", "voluntary_switches", "involuntary_switches"}


def compute(milliseconds):
    end = time.thread_time_ns() + milliseconds * MS
    while time.thread_time_ns() < end:
        pass


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
    return thread.native_id


@pytest.fixture
def runtime(home):
    """Nobody listens, so its spans stay queued."""
    with Runtime(f"unix:{home}/nobody", timeline=True) as runtime:
        yield runtime


@pytest.fixture
def sent(runtime, home):
    """Encodes what the runtime has recorded, and reads it back."""

    def read():
        encoder = Encoder(runtime._tracer, runtime.timeline.guids)
        packets = encoder.begin() + encoder.collections() + encoder.encode(list(runtime._tracer.queue), True)
        write_packets(home / "sent.pipe", packets)
        assert report_of(home / "sent.pipe")["losses"] == []
        return evidence_in(home / "sent.pipe")

    return read


@pytest.fixture
def only(sent):
    """The one inference that was recorded."""

    def read():
        [[inference]] = sent()[0].values()
        return inference

    return read


@pytest.mark.parametrize("kind", ["with", "decorator", "instrument"])
def test_work_is_cpu_time_to_better_than_a_tick(runtime, only, kind):
    def work():
        with runtime.span("layer"):
            compute(3)

    if kind == "decorator":
        runtime.span("detect")(work)()
    else:
        with runtime.span("detect", [CpuTimer()] if kind == "instrument" else ()):
            work()
    inference = only()
    seen = inference.evidence
    assert seen.keys() == EVERYTHING
    assert 3 * MS <= seen["cpu_ns"] <= inference.duration + seen["slack_ns"]
    assert seen["system_ns"] <= seen["cpu_ns"]
    assert (seen["shared_thread"], seen["gc_ns"], seen["own_gc_ns"]) == (0, 0, 0)


def test_the_profilers_own_work_counts_once_and_only_where_it_overlaps(runtime, sent):
    with runtime.overhead(), runtime.overhead(), runtime.span("within"):
        compute(2)
    with runtime.span("after"):
        compute(2)
    with runtime.span("partly"):
        compute(2)
        with runtime.overhead():
            compute(2)
    inferences, _ = sent()
    [within], [after], [partly] = (inferences[name] for name in ("within", "after", "partly"))
    assert within.evidence["profiler_ns"] == within.duration
    assert "profiler_ns" not in after.evidence
    assert 2 * MS <= partly.evidence["profiler_ns"] <= partly.duration - 2 * MS


def test_a_sleep_is_neither_work_nor_a_wait_for_a_core(runtime, only):
    compute(20)  # before it, and so no part of it
    with runtime.span("detect"):
        time.sleep(0.05)
    inference = only()
    seen = inference.evidence
    assert seen["voluntary_switches"] >= 1
    assert seen["cpu_ns"] < 15 * MS
    assert seen["cpu_wait_ns"] < inference.duration + seen["slack_ns"] - 30 * MS


@contextlib.contextmanager
def beside_a_neighbour(processes):
    cores = os.sched_getaffinity(0)
    neighbour = processes.start(["sh", "-c", "while :; do :; done"])
    try:
        os.sched_setaffinity(neighbour.pid, {min(cores)})
        os.sched_setaffinity(0, {min(cores)})
        yield
    finally:
        os.sched_setaffinity(0, cores)
        neighbour.kill()


def test_readings_do_not_move_waits_out_of_inferences(runtime, sent, processes):
    with beside_a_neighbour(processes):
        for _ in range(80):
            with runtime.span("detect"):
                sum(range(100_000))  # unlike `compute`, it reads no CPU clock
    inferences = sent()[0]["detect"]
    gaps = [later.start - each.start - each.duration for each, later in itertools.pairwise(inferences)]
    assert sum(gap > MS for gap in gaps) < 15


def test_a_neighbour_on_its_core_is_a_wait(runtime, only, processes):
    with beside_a_neighbour(processes), runtime.span("detect"):
        compute(60)
    inference = only()
    seen = inference.evidence
    assert 15 * MS < seen["cpu_wait_ns"] < inference.duration + seen["slack_ns"] - 50 * MS
    assert seen["involuntary_switches"] >= 1


def test_fresh_memory_is_faults(runtime, only):
    pages = 8192
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        with runtime.span("detect"):
            memory[:: mmap.PAGESIZE] = bytes(pages)
    assert pages <= only().evidence["minor_faults"] < pages + 500


@pytest.fixture
def large_heap():
    """Makes a full collection long enough to be recorded."""
    return [[] for _ in range(300_000)]


def test_a_collection_counts_in_every_thread_and_as_its_own_in_one(runtime, sent, large_heap):
    with runtime.span("collects"):
        gc.collect()
    with runtime.span("waits"):
        collector = in_a_thread(gc.collect)
    with runtime.span("later"):
        compute(2)
    inferences, [first, second] = sent()
    found = {name: (each.evidence["gc_ns"], each.evidence["own_gc_ns"]) for name, [each] in inferences.items()}
    assert found == {"collects": (first.duration, first.duration), "waits": (second.duration, 0), "later": (0, 0)}
    assert (first.thread, second.thread) == (threading.get_native_id(), collector)
    assert first.attributes == second.attributes == {"generation": 2}


def test_a_collection_ends_before_a_waiting_thread_has_its_turn(runtime, sent, large_heap):
    with runtime.span("first"):
        pass
    moments = []
    done = threading.Event()
    gc.callbacks.append(lambda phase, _: phase == "stop" and time.sleep(0.001))  # a program's own, which yields

    def tick():
        while not done.is_set():
            moments.append(time.monotonic_ns())

    gc.collect()  # so that no finalizer is left to give up the lock
    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        gc.collect()
    finally:
        done.set()
        ticker.join()
        gc.callbacks.pop()
    collection = sent()[1][-1]
    assert moments[-1] > collection.start + collection.duration
    assert not [moment for moment in moments if 0 < moment - collection.start < collection.duration]


@pytest.mark.parametrize("ended", [True, False], ids=["ended", "still under way"])
def test_only_the_part_of_a_collection_within_the_inference_counts(runtime, sent, ended):
    inside = threading.Event()
    go_on = threading.Event()

    class Lingers:
        def __del__(self):
            inside.set()
            go_on.wait()

    with runtime.span("first"):
        pass
    cycle = Lingers()
    cycle.itself = cycle
    del cycle
    collector = threading.Thread(target=gc.collect, args=[0])
    collector.start()
    try:
        inside.wait()
        with runtime.span("detect"):
            compute(2)
        if ended:
            go_on.set()
            collector.join()
        [inference] = sent()[0]["detect"]
    finally:
        go_on.set()
        collector.join()
    assert (inference.evidence["gc_ns"], inference.evidence["own_gc_ns"]) == (inference.duration, 0)


@pytest.mark.parametrize("how", ["too many at once", "too long ago", "callbacks removed", "timeline off meanwhile"])
def test_collections_that_were_missed_are_unknown_and_not_zero(runtime, sent, monkeypatch, how):
    others = [callback for callback in gc.callbacks if callback not in runtime._tracer.collections._callbacks]
    with runtime.span("missed"):
        compute(2)
        if how == "too many at once":
            for _ in range(garbage._INBOX_SIZE + 1):
                gc.collect(0)
        elif how == "too long ago":
            monkeypatch.setattr(garbage, "_HISTORY_SIZE", 2)
            for _ in range(5):
                gc.collect(0)
        elif how == "callbacks removed":
            gc.callbacks[:] = others
        else:
            runtime._station.sender.agent.recording.switch(False)
            runtime._station.sender.agent.recording.switch(True)
    runtime._tracer.collections.take_long_ones()  # as the sending thread does at each look
    time.sleep(0.002)
    with runtime.span("next"):
        compute(2)
    found = {name: each.evidence.keys() for name, [each] in sent()[0].items()}
    assert found == {"missed": EVERYTHING - OF_COLLECTIONS, "next": EVERYTHING}


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_thread_is_shared_only_if_the_task_gave_way(runtime, sent, run):
    @runtime.span("never waits")
    async def blocking():
        compute(3)

    async def main():
        other = asyncio.create_task(blocking())
        with runtime.span("waits"):
            await other

    run(main())
    inferences, _ = sent()
    assert {name: each.evidence["shared_thread"] for name, [each] in inferences.items()} == {
        "never waits": 0,
        "waits": 1,
    }


@pytest.mark.parametrize("layer", ["span", "instrument", "postponed"])
def test_a_task_holds_its_thread_for_its_own_work_and_not_for_anothers(runtime, sent, layer):
    def own_work():
        if layer == "postponed":
            place = runtime.postpone()
            start = place.start()
            compute(10)
            place.settle(Execution("own", start, place.stop()))
        else:
            with runtime.span("own", [CpuTimer()] if layer == "instrument" else ()):
                compute(10)

    async def request():
        with runtime.span("request"):
            await asyncio.sleep(0)
            own_work()
            with runtime.span("waits"):
                asyncio.get_running_loop().call_soon(compute, 20)
                await asyncio.sleep(0)
            await asyncio.to_thread(own_work)  # a layer, whose thread is not the task's

    for _ in range(2):
        asyncio.run(request())
    first, later = sent()[0]["request"]
    assert "held_ns" not in first.evidence  # the thread was not yet known to have tasks
    assert 10 * MS <= later.evidence["held_ns"] <= later.duration - 20 * MS


def test_without_a_count_of_switches_every_thread_may_be_shared(runtime, only, monkeypatch):
    monkeypatch.setattr(witnesses, "switch_count", lambda: None)
    with runtime.span("detect"):
        compute(2)
    assert only().evidence["shared_thread"] == 1


def test_no_thread_is_charged_for_work_that_was_not_seen_to_be_its_own(runtime, sent):
    moved = runtime.span("moved").__enter__()
    compute(2)
    in_a_thread(lambda: moved.__exit__(None, None, None))
    with runtime.span("request"):
        upload = runtime.span("upload").__enter__()
    compute(2)
    upload.__exit__(None, None, None)
    now = time.monotonic_ns()
    runtime.record(Execution("npu", now - 2 * MS, now))
    inferences, _ = sent()
    found = [inferences[name][0].evidence.keys() for name in ("moved", "upload", "npu")]
    assert found == [OF_COLLECTIONS, OF_COLLECTIONS, set()]


def refuse(*_):
    raise PermissionError


@pytest.mark.parametrize(
    ("name", "stand_in", "missing"),
    [
        ("_SCHEDSTAT", b"absent", {"cpu_wait_ns"}),
        ("_SCHEDSTAT", b"zeros", {"cpu_wait_ns"}),
        ("_SCHEDSTAT", b"nonsense", {"cpu_wait_ns"}),
        ("getrusage", refuse, OF_GETRUSAGE),
        ("getrusage", lambda _: resource.struct_rusage([0] * 16), OF_GETRUSAGE),
        ("thread_time_ns", refuse, {"cpu_ns"}),
    ],
)
def test_a_hidden_source_is_absent_and_the_rest_work(runtime, only, home, monkeypatch, name, stand_in, missing):
    (home / "zeros").write_text("0 0 0\n")
    (home / "nonsense").write_text("a b c\n")
    monkeypatch.setattr(thread_usage, name, stand_in)
    thread_usage._kernel_counts.cache_clear()
    with runtime.span("detect"):
        time.sleep(0.02)
    thread_usage._kernel_counts.cache_clear()
    assert only().evidence.keys() == EVERYTHING - missing


def test_a_thread_that_has_kept_its_core_since_its_birth_still_counts_its_first_wait(monkeypatch):
    never_switched, _ = thread_usage.USAGE_AT_BIRTH
    monkeypatch.setattr(thread_usage, "_kernel_counts", lambda: True)
    monkeypatch.setattr(thread_usage, "getrusage", lambda _: never_switched)
    monkeypatch.setattr(thread_usage, "_read_file", lambda _: b"900 700 1")
    last = thread_usage.read_usage(thread_usage.USAGE_AT_BIRTH)
    assert thread_usage.used_between(thread_usage.USAGE_AT_BIRTH, last)[Evidence.CPU_WAIT] == 700


def test_a_reading_that_lives_until_the_program_ends_prints_no_error():
    """With the type in the oldest generation, Python's last collection clears it before its instances."""
    source = "import gc, resource; gc.collect(); import profiling_daemon.runtime.thread_usage"
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)
    assert result.stderr == ""


def test_it_never_gives_up_the_interpreters_lock(runtime, sent):
    sleep_keeping_lock = ctypes.PyDLL(None).usleep
    gate = threading.Lock()
    gate.acquire()
    turns = []
    waiter = threading.Thread(target=lambda: turns.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        time.sleep(0.05)  # any thread that was waiting with the old interval has its turn
        waiter.start()
        gate.release()
        for _ in range(5):
            sleep_keeping_lock(2000)
            with runtime.span("detect"):
                sleep_keeping_lock(5000)
                gc.collect(0)
        taken = list(turns)
    finally:
        sys.setswitchinterval(interval)
        waiter.join()
    assert taken == []
    assert any(each.evidence.keys() == EVERYTHING for each in sent()[0]["detect"])


def test_threads_hold_no_descriptors(runtime):
    def schedstats():
        paths = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        return [path for path in paths if path.endswith("schedstat")]

    held = []

    @runtime.span("request")
    def serve():
        time.sleep(0.002)
        held.extend(schedstats())

    for _ in range(10):
        in_a_thread(serve)
    assert (len(runtime._tracer.queue), held, schedstats()) == (10, [], [])


def test_nothing_is_read_or_watched_while_the_timeline_is_off(home, monkeypatch):
    before = list(gc.callbacks)
    with Runtime(f"unix:{home}/nobody", timeline=True) as runtime, runtime.span("detect"):
        assert gc.callbacks != before
    assert gc.callbacks == before
    monkeypatch.setattr(witnesses, "read_usage", refuse)
    with Runtime(f"unix:{home}/nobody") as runtime, runtime.span("detect"):
        compute(2)
        assert gc.callbacks == before


def test_the_budget_bounds_readings_and_keeps_them_for_the_slow(monkeypatch):
    """4,000 tasks a second that take 5 ms, and now and then 60, on a clock by which a reading takes 50 µs."""
    now = 10**12
    spent = 0

    def read_usage(earlier):
        nonlocal now, spent
        now += 50_000
        spent += 50_000
        return earlier

    monkeypatch.setattr(witnesses, "monotonic_ns", lambda: now)
    monkeypatch.setattr(witnesses, "read_usage", read_usage)
    witness = witnesses.Witness(witnesses.Budget(), garbage.Collections())
    began = now
    ending = {}
    slow_ones = []
    for step in range(80_000):
        now += 250_000
        is_slow = step % 1001 == 1000
        ending.setdefault(step + (240 if is_slow else 20), []).append((witness.open(), is_slow))
        for opening, was_slow in ending.pop(step, []):
            _, observation = witness.close(*opening, now)
            if was_slow:
                slow_ones.append(observation and witnesses.thread_evidence(observation))
    assert 0.003 < spent / (now - began) < 0.01
    assert len(slow_ones) == 79
    assert all(slow_ones)


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "old"])
def test_on_a_short_budget_a_thread_counts_from_its_birth_unless_that_is_long_ago(runtime, only, monkeypatch, is_old):
    monkeypatch.setattr(witnesses.Budget, "update", lambda *_: None)
    runtime._tracer.budget.grain_ns = 32 * MS  # at which no first reading is taken

    def request():
        compute(5)
        with runtime.span("detect") as span:
            compute(40)
            if not is_old:  # however busy the machine is, it now outlasts what came before
                time.sleep((span._start - before) / 1e9 + 0.02)

    before = time.monotonic_ns()
    if is_old:
        request()
    else:
        in_a_thread(request)
    inference = only()
    seen = inference.evidence
    if is_old:
        assert seen.keys() == OF_COLLECTIONS
    else:
        assert seen.keys() == EVERYTHING
        assert 45 * MS <= seen["cpu_ns"] <= inference.duration + seen["slack_ns"]
        assert 5 * MS <= seen["slack_ns"] <= time.monotonic_ns() - before - inference.duration + 10 * MS
        assert seen["shared_thread"] == 0


GREEN_AND_FORKED = """
from gevent import monkey, spawn; monkey.patch_all()
import gc, os, time
from profiling_daemon import Runtime

def compute():
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass

runtime = Runtime()
for task in [spawn(runtime.span("sleeps")(time.sleep), 0.03), spawn(runtime.span("computes")(compute))]:
    task.get()
with runtime.span("parent"):
    gc.collect()
callbacks = len(gc.callbacks)
if not os.fork():
    with runtime.span("child"):
        compute()
    assert len(gc.callbacks) == callbacks
    runtime.close()
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_greenlets_and_a_forked_child_through_the_daemon(home):
    cli("run", "-o", "capture", sys.executable, "-c", GREEN_AND_FORKED)
    inferences, collections = evidence_in(home / "capture")
    assert inferences.keys() == {"sleeps", "computes", "parent", "child"}
    [sleeps], [computes], [parent], [child] = (inferences[name] for name in ("sleeps", "computes", "parent", "child"))
    assert (sleeps.evidence["shared_thread"], computes.evidence["shared_thread"]) == (1, 0)
    assert child.evidence.keys() == EVERYTHING
    assert 20 * MS <= child.evidence["cpu_ns"] <= child.duration + child.evidence["slack_ns"]
    [collection] = [each for each in collections if 0 < each.start - parent.start < parent.duration]
    assert collection.duration == parent.evidence["own_gc_ns"]
