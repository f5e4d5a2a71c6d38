"""Why an inference was slow, from written evidence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiling_daemon.analysis.causes.live import Threshold
from profiling_daemon.analysis.model import Outage
from profiling_daemon.client.events import Counter, Sample
from profiling_daemon.exports.cause_text import headline, shown, tail_sentence
from protocol.extension import Neighbour, Shortage
from protocol.vocabulary import Evidence
from tests.analysis.spikes import APP, MS, PERIOD_NS, START_NS, Run, in_ms, thread

FFMPEG = ("ffmpeg", 812)
QUIET = {"waited": 0, "stopped": 0}


def one_spike(ms, evidence, usual, **counted):
    """The explanation of one slow inference among 99 of 5 ms. A live reader must give the same."""
    run = Run()
    run.repeat(70, 5, usual, **QUIET)
    run.infer(ms, evidence, **counted)
    run.repeat(29, 5, usual, **QUIET)
    [item] = run.report()["slowest"]
    [live] = run.live()
    assert (in_ms(live), live["estimated"], live["notes"]) == (in_ms(item), item["estimated"], item["notes"])
    return item


@pytest.mark.parametrize(
    ("evidence", "causes"),
    [
        (thread(wait=30, preempted=4), {"cpu_wait": 30}),
        (thread(slept=1), {"blocked": 30}),
        (thread(cpu=35), {"work": 30}),
        (thread(cpu=35, system=26, faults=16_000), {"page_faults": 26, "work": 4}),
        (thread(cpu=35, system=30, faults=3), {"work": 30}),
        (thread(major=9, slept=9), {"page_faults": 30}),
        (thread(cpu=35, gc=30, own_gc=30), {"garbage_collection": 30}),
        (thread(gc=28, slept=6), {"garbage_collection": 28, "blocked": 2}),
        (thread(wait=18, gc=30, slept=6), {"garbage_collection": 25, "cpu_wait": 5}),
        (thread(wait=30, gc=30), {"cpu_wait": 30}),  # native code runs on during a collection
        (thread(cpu=15, wait=20, gc=30, own_gc=30), {"cpu_wait": 20, "garbage_collection": 10}),
        (thread(), {"unknown": 30}),  # it never slept, so a hypervisor may have taken the time
        (thread(wait=None, slept=1), {"blocked": 30}),
        (thread(wait=None, preempted=4), {"cpu_wait": 30}),
        (thread(wait=None, slept=1, preempted=4), {"unknown": 30}),
        (thread(cpu=35, slack=10), {"work": 20, "unknown": 10}),
        (None, {"unknown": 30}),
    ],
)
def test_a_threads_readings_divide_the_excess(evidence, causes):
    item = one_spike(35, evidence, thread())
    assert in_ms(item) == causes
    assert item["cause"] == next(iter(causes))
    assert not item["estimated"]


@pytest.mark.parametrize(
    ("evidence", "overlap", "causes"),
    [
        (thread(cpu=10, wait=10, slept=3), 35, {"profiler": 30}),
        (thread(slept=1), 10, {"blocked": 20, "profiler": 10}),
        (thread(gc=25, slept=6), 35, {"garbage_collection": 25, "profiler": 5}),
    ],
)
def test_the_profiler_owns_up_to_as_much_as_its_work_overlapped(evidence, overlap, causes):
    item = one_spike(35, {**evidence, Evidence.PROFILER: overlap * MS}, thread())
    assert (in_ms(item), item["estimated_causes"]) == (causes, ["profiler"])


def test_a_neighbour_of_our_own_is_called_the_profiler():
    item = one_spike(35, thread(wait=30), thread(), waited=30, beside=("profiling-daemo", 7))
    assert headline(item).endswith("while the profiler (pid 7) ran")


def test_the_sentence_marks_only_the_causes_that_are_estimated():
    run = Run()
    run.repeat(70, 5, thread(), **QUIET)
    run.infer(65, thread(wait=60), waited=60, stopped=60)
    run.repeat(70, 5, thread(), **QUIET)
    run.infer(45, thread(slept=1))
    assert tail_sentence(run.report()).endswith("60% of that was throttled by a CPU limit (estimated); 40% blocked.")


def test_a_usual_inference_needs_no_readings():
    assert in_ms(one_spike(35, thread(wait=30), None)) == {"cpu_wait": 25, "unknown": 5}


def test_counters_decide_whether_a_wait_lay_inside_the_inference_or_before_it():
    evidence = thread(cpu=10, wait=30, slack=20, slept=2)
    inside = one_spike(35, evidence, thread(), waited=30)
    assert (in_ms(inside), inside["estimated"]) == ({"cpu_wait": 30}, True)
    assert in_ms(one_spike(35, evidence, thread(), waited=10)) == {"unknown": 20, "cpu_wait": 10}


def test_a_few_usual_ones_with_readings_stand_for_all():
    run = Run()
    run.repeat(5, 5, thread())
    run.repeat(50, 5)
    run.infer(12, thread(wait=7))
    assert [in_ms(item) for item in run.report()["slowest"]] == [{"cpu_wait": 7}]


def test_a_neighbour_that_used_little_is_not_named():
    run = Run()
    run.repeat(50, 5, thread())
    start = run.infer(35, thread(wait=30))
    run.others.append(Shortage(APP.id, start, run.now, (Neighbour("cron", 7, 2 * MS),)))
    [item] = run.report()["slowest"]
    assert (item["cause"], item["neighbours"]) == ("cpu_wait", [])


def test_a_neighbour_that_changes_its_name_is_listed_once():
    run = Run()
    run.repeat(50, 5, thread())
    start = run.infer(35, thread(wait=30))
    run.others.append(Shortage(APP.id, start, start + 10 * MS, (Neighbour("sh", 812, 10 * MS),)))
    run.others.append(Shortage(APP.id, start + 10 * MS, start + 35 * MS, (Neighbour("ffmpeg", 812, 20 * MS),)))
    [item] = run.report()["slowest"]
    assert item["neighbours"] == [{"name": "ffmpeg", "pid": 812, "cpu_ns": 30 * MS}]


def test_a_wait_names_its_neighbour():
    item = one_spike(35, thread(wait=30), thread(), waited=30, beside=FFMPEG)
    assert (
        headline(item) == "took 35 ms, 29.9 ms more than usual: waiting for a core 29.9 ms, while ffmpeg (pid 812) ran"
    )


@pytest.mark.parametrize("usual", [thread(), None])
def test_a_throttled_one_is_not_blamed_on_a_neighbour(usual):
    item = one_spike(85, usual and thread(wait=80), usual, waited=80, stopped=80, beside=FFMPEG)
    assert (in_ms(item), item["neighbours"], item["estimated"]) == ({"throttled": 80}, [], True)


def test_a_wait_that_no_sample_covers_is_unknown_in_a_cgroup_that_throttles():
    run = Run()
    run.repeat(50, 5, thread(), waited=0, stopped=0.1)
    start = run.infer(85, thread(wait=80), beside=FFMPEG)
    [item] = run.report(sampled_until=start)["slowest"]
    assert (in_ms(item), item["neighbours"]) == ({"unknown": 80}, [])


def test_a_sleep_beside_a_busy_neighbour_is_not_blamed_on_it():
    item = one_spike(35, thread(slept=1), thread(), waited=2, beside=FFMPEG)
    assert (in_ms(item), item["neighbours"]) == ({"blocked": 30}, [])


@pytest.mark.parametrize("evidence", [thread(slept=1), thread(cpu=35)], ids=["sleeps", "spins"])
def test_workers_may_wait_for_a_core_while_the_caller_does_not(evidence):
    item = one_spike(35, evidence, thread(), waited=30, beside=FFMPEG)
    assert (in_ms(item), item["estimated_causes"]) == ({"cpu_wait": 30}, ["cpu_wait"])
    assert "(estimated), while ffmpeg" in headline(item)


def test_a_thread_that_polls_for_the_lock_is_blocked_unless_other_processes_had_the_cores():
    polling = thread(slept=6)
    assert in_ms(one_spike(35, polling, thread(), waited=30)) == {"blocked": 30}
    assert in_ms(one_spike(35, polling, thread(), waited=30, beside=FFMPEG)) == {"cpu_wait": 30}
    assert in_ms(one_spike(35, thread(slept=1), thread(), waited=30)) == {"cpu_wait": 30}


def test_a_wait_that_the_process_always_has_explains_no_spike():
    run = Run()
    run.repeat(100, 5, thread(), waited=3)
    run.infer(35, thread(slept=1), waited=18)
    run.repeat(50, 5, thread(), waited=3)
    assert [in_ms(item) for item in run.report()["slowest"]] == [{"blocked": 30}]


def test_counters_alone_explain_what_they_counted():
    item = one_spike(35, None, None, waited=20, beside=FFMPEG)
    assert (in_ms(item), item["estimated"]) == ({"cpu_wait": 20, "unknown": 10}, True)
    assert [neighbour["name"] for neighbour in item["neighbours"]] == ["ffmpeg"]


def test_spikes_in_one_sample_share_what_it_counted():
    run = Run()
    run.repeat(50, 5, **QUIET)
    run.now = START_NS + 4 * PERIOD_NS
    run.infer(35, waited=30)
    run.infer(35)
    assert sum(in_ms(item)["cpu_wait"] for item in run.report()["slowest"]) == 30


def test_a_wait_that_one_thread_measured_is_not_also_anothers():
    run = Run()
    run.repeat(50, 5, thread(), **QUIET)
    run.now = START_NS + 4 * PERIOD_NS
    run.infer(36, thread(wait=31), waited=31)
    run.infer(35, thread(slept=1))
    assert [in_ms(item) for item in run.report()["slowest"]] == [{"cpu_wait": 31}, {"blocked": 30}]


def test_a_task_is_not_charged_with_its_threads_time():
    item = one_spike(35, thread(cpu=35, faults=9000, system=20, shared=1), thread())
    assert (in_ms(item), item["notes"]) == ({"unknown": 30}, ["shared_thread"])
    collected = one_spike(35, thread(cpu=35, gc=25, own_gc=25, shared=1), thread())
    assert in_ms(collected) == {"garbage_collection": 25, "unknown": 5}


@pytest.mark.parametrize(
    ("held", "seen", "causes"),
    [
        (85, thread(cpu=95, shared=1), {"work": 80, "unknown": 10}),
        (5, thread(cpu=95, shared=1), {"unknown": 90}),
        (85, thread(cpu=95, system=80, faults=9000, shared=1), {"page_faults": 70, "unknown": 20}),
        (55, thread(cpu=95, system=40, faults=9000, shared=1), {"work": 10, "unknown": 80}),
        (94, thread(cpu=5, slept=9, shared=1), {"blocked": 89, "unknown": 1}),
        (55, thread(cpu=55, slept=1, shared=1), {"work": 10, "blocked": 35, "unknown": 45}),
        (94, thread(cpu=5, gc=90, slept=9, shared=1), {"garbage_collection": 90}),
    ],
    ids=["its work", "another's work", "its faults", "doubtful faults", "a lock", "work and a sleep", "a collection"],
)
def test_a_task_is_charged_with_what_must_have_fallen_while_it_held_its_thread(held, seen, causes):
    assert in_ms(one_spike(95, {**seen, Evidence.HELD: held * MS}, thread(shared=1))) == causes


def test_a_task_is_blocked_while_its_whole_thread_sleeps():
    item = one_spike(45, thread(cpu=15, slept=1, shared=1), thread(shared=1))
    assert in_ms(item) == {"blocked": 25, "unknown": 15}
    usually_computes = {**thread(shared=1), Evidence.HELD: 4 * MS}
    assert in_ms(one_spike(45, thread(cpu=15, slept=1, shared=1), usually_computes)) == {"blocked": 29, "unknown": 11}


times = st.integers(0, 200 * MS)
readings = st.dictionaries(st.sampled_from(Evidence), times | st.integers(0, 2))
counts = st.none() | st.integers(0, 300)
sizes = st.fixed_dictionaries({}, optional={"tokens": st.sampled_from([-5, 0, 16, 20, 64, 512, 2**62])})


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(times, readings, counts, counts, sizes), min_size=1, max_size=24))
def test_whatever_the_evidence_the_parts_make_up_the_excess(inferences):
    run = Run()
    for ns, evidence, waited, stopped, attributes in inferences:
        run.infer(ns / MS, evidence, {"a": ns // 2 / MS}, waited=waited, stopped=stopped, beside=FFMPEG, **attributes)
    network = run.report()
    tail_sentence(network)
    for item in network["slowest"]:
        assert item["excess_ns"] == item["duration_ns"] - network["inferences"]["p50_ns"]
    for item in network["slowest"] + run.live() + run.live(Threshold(ns=MS)):
        assert sum(item["causes"].values()) == item["excess_ns"]
        assert min(item["causes"].values(), default=0) >= 0
        assert headline(item)


def two_modes(short=90, long=10):
    run = Run()
    for _ in range(2):
        run.repeat(short // 2, 5, thread(), {"a": 4}, tokens=16)
        run.repeat(long // 2, 80, thread(cpu=80), {"a": 79}, tokens=512)
    return run


def test_a_long_input_is_the_cause_as_far_as_such_inputs_take_that_long():
    run = two_modes()
    run.infer(131, thread(cpu=80, slept=1), {"a": 79}, tokens=512)
    network = run.report()
    stalled, *rest = network["slowest"]
    assert in_ms(stalled) == {"input": 76, "blocked": 50}
    assert {(item["cause"], item["input"], item["attributes"]["tokens"]) for item in rest} == {("input", "tokens", 512)}
    assert tail_sentence(network).endswith("Another 10 took what such large inputs take.")


def test_a_long_input_that_is_usually_quick_is_not_the_cause():
    run = Run()
    run.repeat(50, 5, thread(), tokens=16)
    run.repeat(5, 5, thread(), tokens=512)
    run.infer(80, thread(cpu=80), tokens=512)
    assert [in_ms(item) for item in run.report()["slowest"]] == [{"work": 75}]


def test_an_input_like_no_other_is_only_noted():
    run = Run()
    run.repeat(50, 5, thread(), tokens=16)
    run.infer(80, thread(cpu=80), tokens=512)
    [item] = run.report()["slowest"]
    assert (in_ms(item), item["notes"]) == ({"work": 75}, ["unmatched_input"])


def test_a_trend_among_smaller_inputs_gives_an_estimate():
    run = Run()
    for tokens in list(range(40, 60)) * 3:
        run.infer(tokens / 10, thread(cpu=tokens / 10), tokens=tokens)
    run.infer(50, thread(cpu=50), tokens=500)
    [item] = run.report()["slowest"]
    assert (in_ms(item), item["estimated"]) == ({"input": 45}, True)


def test_a_request_number_is_no_size():
    run = Run()
    for number in range(100):
        ms = 35 if number >= 90 else 5
        run.infer(ms, thread(cpu=ms), request=number)
    assert {item["cause"] for item in run.report()["slowest"]} == {"work"}


def test_a_thousand_long_inputs_do_not_hide_a_short_ones_stall():
    run = two_modes(short=1400, long=1000)
    run.infer(35, thread(slept=1), {"a": 34}, tokens=16)
    network = run.report()
    assert [item["cause"] for item in shown(network, 3)] == ["input", "input", "blocked"]
    assert tail_sentence(network).startswith(
        "The slowest inference took 29.9 ms longer than usual: 100% of that was blocked."
    )


def test_a_second_mode_without_an_attribute_is_work():
    run = Run()
    for _ in range(40):
        run.repeat(3, 5, thread())
        run.repeat(2, 20, thread(cpu=20.1))
    assert tail_sentence(run.report()) == (
        "The slowest 40% (80 inferences) took 15 ms longer than usual: 100% of that was extra work."
    )


@pytest.mark.parametrize("durations", [[5, 5.2, 5.5, 6], [0.01, 0.01, 0.9], [10, 20, 30, 40, 50]])
def test_in_a_steady_run_nothing_stands_out(durations):
    run = Run()
    for ms in durations * 20:
        run.infer(ms, thread(cpu=ms))
    network = run.report()
    assert (network["slowest"], network["tail"], run.live()) == ([], None, [])
    assert tail_sentence(network) == "Nothing stands out among its inferences."


def test_one_sentence_sums_up_the_tail():
    run = Run()
    for _ in range(3):
        run.repeat(99, 5, thread())
        run.infer(36.05, thread(cpu=10.6, wait=25.45), beside=FFMPEG)
    assert tail_sentence(run.report()) == (
        "The slowest 1% (3 inferences) took 31 ms longer than usual: 82% of that was waiting for a core, "
        "mostly while ffmpeg (pid 812) ran; 18% extra work."
    )


def test_the_excess_is_placed_in_layers():
    run = Run()
    run.repeat(20, 5, None, {"a": 1, "b": 3})
    run.infer(35.05, None, {"a": 1, "b": 23, "retry": 4})
    [item] = run.report()["slowest"]
    layers = [(layer["name"], layer["excess_ns"] / MS) for layer in item["layers"]]
    assert layers == [("b", 20), (None, 6), ("retry", 4)]


def test_a_stretch_that_onnx_runtime_profiled_is_no_spike():
    run = Run()
    run.infer(5, thread(), input_shapes="1x64")
    run.repeat(10, 14, thread(cpu=14), {"MatMul": 13}, input_shapes="1x64")
    run.repeat(100, 5, thread(), input_shapes="1x64")
    assert run.report()["slowest"] == run.live() == []
    run.infer(44, thread(cpu=14, wait=30), {"MatMul": 43}, input_shapes="1x64")
    [item] = run.report()["slowest"]
    assert (in_ms(item), item["notes"]) == ({"cpu_wait": 30, "unknown": 9}, ["profiled"])


def test_notes_tell_of_a_pause_a_new_shape_and_lost_data():
    run = Run()
    run.repeat(20, input_shapes="1x8")
    run.now += 2000 * MS
    run.infer(40, input_shapes="1x8")
    run.infer(39, input_shapes="2x4")
    run.infer(38, input_shapes="2x4")
    start = run.infer(37, None, {"a": 30}, input_shapes="1x8")
    run.others.append(Outage(APP, [(start + MS, start + 2 * MS)]))
    run.others.append(Outage(APP, [(run.now, run.now + 2000 * MS)]))
    run.now += 2000 * MS
    run.infer(36, input_shapes="1x8")
    notes = [item["notes"] for item in run.report()["slowest"]]
    assert notes == [["first_after_pause"], ["new_input_shape"], [], ["profiled", "lost_data"], []]


@pytest.mark.parametrize(("slow_cores", "notes"), [([0], []), ([0, 1], ["frequency_drop"])])
def test_a_drop_in_frequency_is_noted_if_every_core_had_it(slow_cores, notes):
    run = Run()
    run.repeat(100)
    start = run.infer(300)
    for time in range(START_NS, run.now + PERIOD_NS, PERIOD_NS):
        for core in (0, 1):
            counter = Counter("host_sensors", "CPU frequency", "", "hertz", 1, True, "cpu", None, core, None, None)
            hertz = 6e8 if time > start and core in slow_cores else 2e9
            run.others.append(Sample(counter, time, hertz, PERIOD_NS))
    assert [item["notes"] for item in run.report()["slowest"]] == [notes]
