"""Explanations do not depend on batches, take bounded memory, and know which inference is the first."""

import json
import random
import signal
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import profiling_daemon
from profiling_daemon.analysis.causes import history, layer_times, whole
from profiling_daemon.analysis.causes.live import LiveCauses, Threshold
from profiling_daemon.analysis.model import Culprit, Loss, Note, RuntimeEnd, Topic
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.reading import read_file
from profiling_daemon.analysis.report import document, slow_inferences
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.events import Sample
from protocol.extension import WAIT_FOR_A_CORE, Clock
from protocol.vocabulary import COLLECTION
from tests.analysis.spikes import APP, MS, START_NS, Run, counter, in_ms, thread
from tests.processes import cli
from tests.reports import networks, record, stop
from tests.scripts import Script, Span, events_of
from tests.waiting import wait_until


def script_with_a_spike():
    script = Script()
    for number in range(30):
        start = START_NS + number * 100 * MS
        wait = 30 if number == 20 else 0
        attributes = {f"evidence:{kind}": value for kind, value in thread(wait=wait).items()}
        conv = Span("conv", start + MS, start + (3 + wait) * MS)
        block = Span("block", start, start + (4 + wait) * MS, children=[conv])
        attributes["text:id"] = f"request {number}"
        script.run(Span("net", start, start + (5 + wait) * MS, children=[block], attributes=attributes))
    return script


def test_a_file_gives_the_public_keys(home):
    path = home / "file"
    path.write_bytes(script_with_a_spike().file())
    report = profiling_daemon.load(path).report
    assert report == json.loads(cli("report", "--json", path).stdout)
    [item] = networks(report)[0]["slowest"]
    expected = {
        "start_ns": START_NS + 2000 * MS,
        "duration_ns": 35 * MS,
        "excess_ns": 30 * MS,
        "attributes": {"id": "request 20"},
        "cause": "cpu_wait",
        "causes": {"cpu_wait": 30 * MS},
        "estimated": False,
        "notes": [],
    }
    assert {key: item[key] for key in expected} == expected
    assert [(layer["name"], layer["excess_ns"]) for layer in item["layers"]] == [("conv", 30 * MS)]
    assert [slow.document() for slow in slow_inferences(read_file(path)).values()] == [item]
    assert networks(profiling_daemon.load(path, to="1.5s").report)[0]["slowest"] == []


def test_packets_may_be_cut_anywhere():
    def slowest(batch_size):
        script = script_with_a_spike()
        pieces, script.pieces = script.pieces, []
        chunks = [script.file()]
        for first in range(0, len(pieces), 11):
            script.pieces = pieces[first : first + 11]
            chunks.append(script.take())
        return networks(document(Summary(PipeReader(batch_size).read(events_of(*chunks)))))[0]["slowest"]

    assert slowest(1) == slowest(1 << 20) != []


@pytest.fixture
def small_limits(monkeypatch):
    limits = {"_GROUP": 32, "_SPARE_INFERENCES": 50, "_LAYERS_OF_GROUP": 60, "_SPARE_LAYERS": 100}
    for name, value in limits.items():
        monkeypatch.setattr(whole, name, value)


def eventful(count):
    chance = random.Random(1)
    run = Run()
    for number in range(count):
        tokens = chance.choice([16] * 8 + [64, 512])
        cpu = 4 + tokens / 16 + chance.random()
        wait = chance.uniform(10, 90) if chance.random() < 0.1 else 0
        layers = {"a": cpu - 1, chance.choice("bc"): wait + 0.5}
        run.infer(cpu + wait, thread(cpu, wait), layers, waited=wait, tokens=tokens, id=f"request {number}")
    return run


def test_batches_do_not_change_what_is_kept_or_said(small_limits):
    run = eventful(600)
    network = run.report()
    live = run.live()
    assert network["tail"]["at_least"]
    assert {bool(item["layers"]) for item in network["slowest"]} == {True, False}
    for batch_size in (13, 400):
        cut = run.report(batch_size=batch_size)
        assert (cut["slowest"], cut["tail"]) == (network["slowest"], network["tail"])
        assert run.live(batch_size=batch_size) == live


def test_an_inference_with_more_layer_runs_than_may_wait_keeps_them(monkeypatch):
    monkeypatch.setattr(layer_times, "_MAX_WAITING", 4)
    script = Script()
    for number, steps in enumerate([2, 2, 2, 300, 2]):
        start = START_NS + number * 1000 * MS
        children = [Span("step", start + step * MS, start + (step + 1) * MS) for step in range(steps)]
        script.run(Span("net", start, start + steps * MS, children=children))
    findings = PipeReader(1).read(events_of(*(bytes([byte]) for byte in script.file())))
    [item] = networks(document(Summary(findings)))[0]["slowest"]
    assert [(layer["name"], layer["excess_ns"]) for layer in item["layers"]] == [("step", 298 * MS)]


@pytest.mark.parametrize("kind", [whole.CaptureCauses, LiveCauses])
def test_memory_does_not_grow_with_the_stream(kind):
    run = Run()
    run.repeat(1999, 5, thread(), {"a": 1, "b": 3}, tokens=16, id="request")
    run.infer(35, thread(slept=1), {"a": 1, "b": 33}, tokens=16, id="request")
    info, batch = run.findings()
    causes = kind()
    causes.add(info)
    peaks = []
    tracemalloc.start()
    try:
        for number in range(50):
            ids = number * len(batch.id)
            parents = np.where(batch.parent < len(batch.id), batch.parent + ids, batch.parent)
            causes.add(replace(batch, id=batch.id + ids, parent=parents, start=batch.start + number * run.now))
            if kind is LiveCauses:
                assert len(causes.take_all()) == 1
            peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert peaks[-1] < 1.2 * peaks[12]


def test_a_long_history_of_a_counter_keeps_its_total_and_its_peaks(monkeypatch):
    monkeypatch.setattr(history, "_MAX_SAMPLES", 64)
    counted = history.History(0)
    for second in range(1, 5001):
        counted.add(second * 1000 * MS, 900 if second == 77 else 1)
    assert counted.window(75_500 * MS, 77_500 * MS) == (76_000 * MS, 77_000 * MS, 900)
    assert counted.window(0, 5_000_000 * MS).total == 5899
    assert counted.window(100_000 * MS, 100_500 * MS) is None


def test_collections_are_no_backend_events():
    script = script_with_a_spike()
    script.entity(COLLECTION, START_NS, START_NS + MS)
    script.entity("DMA", START_NS, START_NS + MS)
    [runtime] = document(Summary(PipeReader().read(events_of(script.file()))))["runtimes"]
    assert [entity["name"] for entity in runtime["entities"]] == ["DMA"]


def test_a_live_explanation_waits_for_its_counters_but_not_for_ever():
    run = Run()
    run.repeat(50, waited=0)
    start = run.infer(35)
    late = [each for each in run.findings() if isinstance(each, Sample) and each.timestamp_ns >= start + 35 * MS]

    def causes_after(samples, seconds):
        causes = LiveCauses()
        for finding in run.findings(sampled_until=start):
            causes.add(finding)
        assert causes.take(0) == causes.take(1) == []
        for sample in samples:
            causes.add(replace(sample, value=0.03))
        return [slow.cause for slow in causes.take(seconds) + causes.take(9)]

    assert late[0].counter.name == WAIT_FOR_A_CORE
    assert causes_after(late, 1.1) == ["cpu_wait"]
    assert causes_after([], 1.5) == ["unknown"]


@pytest.mark.parametrize(("threshold", "found"), [(Threshold(ns=7 * MS), [8, 35]), (Threshold(times=5), [35])])
def test_a_threshold_replaces_what_stands_out(threshold, found):
    run = Run()
    run.repeat(20)
    run.infer(8)
    run.infer(35)
    assert [item["duration_ns"] // MS for item in run.live(threshold)] == found


ACTIVATED = replace(APP, activated=True)
ARMNN = replace(ACTIVATED, software="Armnn 22.0")


def counted(count, after_ms):
    return Sample(counter("net", "app_42_network_inferences"), START_NS + after_ms * MS, count, None)


@pytest.mark.parametrize(
    ("runtime", "signs", "is_first"),
    [
        (APP, [], True),
        (ACTIVATED, [APP], True),  # the daemon then found that the program had it on
        (ACTIVATED, [], False),
        (ACTIVATED, [counted(2, 103)], True),
        (ACTIVATED, [counted(3, 103)], False),
        (APP, [counted(1, -50)], False),
        (APP, [Loss(Culprit.RUNTIME, "dropped", APP, [0], spans=5)], False),
        (APP, [Loss(Culprit.RUNTIME, "dropped", APP, [2 * START_NS], spans=5)], True),
        (ARMNN, [RuntimeEnd(ARMNN)], True),
        (ARMNN, [RuntimeEnd(ARMNN, notes=(Note(Topic.LATE_START, ""),))], False),
    ],
)
def test_first_run_is_only_for_the_first_that_ever_ran(runtime, signs, is_first):
    run = Run(runtime)
    run.others = signs
    run.infer(100, thread(cpu=100))
    run.repeat(20, 5, thread())
    network = run.report()
    assert network["inferences"]["first_is_cold"] == is_first
    expected = {"first_run" if is_first else "work": 95}
    assert [in_ms(item) for item in network["slowest"] + run.live()] == [expected, expected]


def test_a_live_reader_that_joins_a_running_program_sees_no_first_run():
    run = Run(replace(APP, connected_ns=5))
    run.infer(100)
    run.repeat(20)
    causes = LiveCauses()
    for finding in [Clock(9, 1, 1), *run.findings()]:
        causes.add(finding)
    assert [slow.cause for slow in causes.take_all()] == ["unknown"]


EARLY_INFERENCES = """
import profiling_daemon, time
with profiling_daemon.Runtime() as runtime:
    while True:
        with runtime.span("net"):
            time.sleep(0.002)
        print(runtime.recording, flush=True)
"""


def test_a_timeline_that_a_recorder_turned_on_has_no_cold_first(daemon, processes):
    recorder = record(processes, "--timeline")
    program = processes.python(EARLY_INFERENCES)
    wait_until(lambda: program.out().count("True") > 50)
    program.send_signal(signal.SIGINT)
    program.wait()
    [network] = networks(stop(recorder))
    assert not network["inferences"]["first_is_cold"]
