"""The library is at its host's service, and never at its mercy."""

import dataclasses
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

import protocol as p
from profiling_daemon import BackendContext, CounterValues, Runtime
from protocol import extension as x
from protocol.timeline import Event, decode_records
from tests.processes import cli
from tests.reports import inference_count, layer_counts, networks, record, report_of, stop
from tests.waiting import TIMEOUT, wait_until


def detect(runtime, count):
    for _ in range(count):
        with runtime.span("detect"), runtime.span("resize"):
            pass


def figures(report, name, key="total"):
    return [counter[key] for counter in report["counters"] if counter["name"] == name]


def test_counters_and_gauges_may_be_declared_at_any_time_and_from_any_thread(recorded):
    def program(runtime):
        def count():
            for _ in range(20_000):
                runtime.counter("camera", "Energy", units="joules", multiplier=0.001).add(2)

        threads = [threading.Thread(target=count) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        runtime.gauge("camera", "Queue depth").set(3)
        runtime.counter("camera", "Cycles").add(2**40)

    report = recorded(program)
    assert figures(report, "Energy") == [pytest.approx(160)]
    assert (figures(report, "Queue depth", "last"), figures(report, "Cycles")) == ([3], [2**40])


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda r: r.counter("a", "b").add(-1), ValueError),
        (lambda r: r.counter("a", "b").add(0.5), ValueError),
        (lambda r: r.counter("a", "b").add("1"), TypeError),
        (lambda r: r.gauge("a", "b").set(2**32), ValueError),
        (lambda r: (r.gauge("a", "b"), r.counter("a", "b")), ValueError),
        (lambda r: r.counter("a", "b", multiplier=float("nan")), ValueError),
        (lambda r: r.span(3), TypeError),
        (lambda r: r.span("a", [object()]), TypeError),
        (lambda r: r.span("a")(lambda: (yield)), TypeError),
        (lambda r: r.add_backend(BackendContext), TypeError),
        (lambda r: r.timeline.event(1, "start_of_life", -1), ValueError),
        (lambda r: r.timeline.mark("one", "name", "a"), TypeError),
        (lambda r: Runtime("somewhere"), ValueError),
    ],
)
def test_a_bad_argument_raises_at_the_call_even_with_nobody_listening(mistake, error):
    with Runtime() as runtime, pytest.raises(error):
        mistake(runtime)


def test_the_applications_own_backends_are_sampled_and_their_faults_reported(daemon, raw):
    class Npu(BackendContext):
        def register_counters(self, registry):
            self.jobs = registry.counter("npu", "Jobs")

        def report_counter_values(self):
            return [CounterValues({self.jobs: 2})]

    class Broken(Npu):
        def report_counter_values(self):
            raise OSError("no such device")

    with Runtime() as runtime:
        runtime.add_backend(Npu())
        runtime.add_backend(Broken())
        client = raw(x.FollowCounters(10_000, ("jobs",)))
        assert client.expect(x.Refusal).reason == "Broken: OSError: no such device"
        assert client.read_until("Jobs", client.sums()["Jobs"] + 6) % 2 == 0


def test_a_backends_mistakes_cost_the_runtime_nothing(daemon, raw):
    @dataclasses.dataclass(frozen=True)
    class Frozen(BackendContext):
        def register_counters(self, registry):
            registry.counter("npu", "Jobs")
            self.service.push(CounterValues({0: 1}, 1.5e9))

    class Refusing(BackendContext):
        def register_counters(self, registry):
            self.service.refuse(OSError("no device"))

    with Runtime() as runtime:
        runtime.add_backend(Frozen())
        runtime.add_backend(Refusing())
        reason = (
            "Frozen: ValueError: 1500000000.0 is no timestamp; take one from time.monotonic_ns(); Refusing: no device"
        )
        daemon.runtimes(1, reason=reason)
        runtime.counter("camera", "Frames").add(3)
        assert raw(x.FollowCounters(10_000, ())).read_until("Frames", 3) == 3


def test_it_works_with_no_daemon_and_delivers_when_one_appears(serve, home):
    with Runtime(timeline=True) as runtime:
        detect(runtime, 10)
        assert not runtime.connected
        daemon = serve()
        wait_until(lambda: runtime.connected)
    daemon.runtimes(0)
    cli("record", "--last", "1m", "-o", "past")
    assert layer_counts(report_of(home / "past")) == {"resize": 10}


@pytest.mark.parametrize("keeper_too", [False, True])
def test_it_declares_its_structure_again_after_a_loss(daemon, processes, keeper_too):
    with Runtime(timeline=True) as runtime:
        detect(runtime, 3)
        wait_until(lambda: any(status["timeline"] for status in daemon.status()["runtimes"]))
        daemon.stop(signal.SIGKILL)
        for process in processes.descendants() if keeper_too else ():
            process.kill()
            wait_until(lambda: not runtime.connected)
        daemon.start().runtimes(1, timeline="application")
        recorder = record(processes)
        detect(runtime, 5)
    report = stop(recorder)
    assert (networks(report)[0]["name"], layer_counts(report)) == ("detect", {"resize": 5})


def test_a_stalled_daemon_blocks_nothing_and_every_span_is_delivered_or_counted(daemon, processes):
    recorder = record(processes)
    with Runtime(timeline=True, buffer=100) as runtime:
        wait_until(lambda: runtime.connected)
        daemon.process.send_signal(signal.SIGSTOP)
        detect(runtime, 20_000)
        daemon.process.send_signal(signal.SIGCONT)
    report = stop(recorder)
    [loss] = report["losses"]
    assert inference_count(report) + layer_counts(report)["resize"] + loss["spans"] == 40_000
    assert figures(report, "Dropped spans") == [loss["spans"]]


def test_a_program_exits_though_the_daemon_is_stalled_and_says_what_it_left(daemon, processes):
    source = """
import profiling_daemon
runtime = profiling_daemon.Runtime(timeline=True)
input()
for _ in range(30_000):
    with runtime.span("detect"):
        pass
"""
    recorder, program = record(processes), processes.python(source, stdin=subprocess.PIPE)
    wait_until(lambda: any(status["timeline_bytes"] for status in daemon.status()["runtimes"]))
    daemon.process.send_signal(signal.SIGSTOP)
    program.communicate("\n", TIMEOUT)
    daemon.process.send_signal(signal.SIGCONT)
    daemon.runtimes(0)
    report = stop(recorder)
    assert (program.returncode, program.err()) == (0, "")
    [loss] = report["losses"]
    assert inference_count(report) + loss["spans"] == 30_000
    assert figures(report, "Dropped spans") == [loss["spans"]]


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 15)", "runtime.add_backend(Stuck())"])
def test_a_program_that_cannot_flush_leaves_a_loss_in_the_report(daemon, processes, ending):
    source = f"""
import os, threading, profiling_daemon
class Stuck(profiling_daemon.BackendContext):
    def register_counters(self, registry):
        threading.Event().wait()
runtime = profiling_daemon.Runtime(timeline=True)
input()
with runtime.span("last"):
    {ending}
"""
    recorder, program = record(processes), processes.python(source, stdin=subprocess.PIPE)
    daemon.runtimes(1, timeline="application")
    program.communicate("\n", TIMEOUT)
    [loss] = stop(recorder)["losses"]
    assert "the program ended before it had flushed" in loss["message"]


def test_spans_that_waited_in_the_socket_outlast_a_restart(daemon, home):
    with Runtime(timeline=True) as runtime:
        daemon.runtimes(1, timeline="application")
        daemon.stop()
        detect(runtime, 20)
        connection = runtime._station.sender.agent.connection
        runtime._station.sender.agent.dispatch(lambda: connection.write(p.encode(x.Refusal("", "why"))))
        wait_until(lambda: not runtime._station.sender.agent._calls and connection.drained)
        daemon.start()
    assert daemon.status()["totals"]["discarded_bytes"] == 0
    cli("record", "--last", "1m", "-o", "past")
    assert layer_counts(report_of(home / "past")) == {"resize": 20}


def test_a_new_host_is_not_sent_the_deltas_that_the_last_one_had(daemon, processes, raw):
    with Runtime() as runtime:
        frames = runtime.counter("camera", "Frames")
        frames.add(100)
        raw(x.FollowCounters(10_000, ())).read_until("Frames", 100)
        daemon.process.send_signal(signal.SIGSTOP)
        for process in processes.descendants():
            process.kill()
        wait_until(lambda: not runtime.connected)
        frames.add(5)
        daemon.start()
        assert raw(x.FollowCounters(10_000, ())).read_until("Frames", 5) == 5


def test_a_program_that_closes_every_descriptor_keeps_its_new_files_and_is_profiled_again(daemon, processes):
    source = """
import os, socket, profiling_daemon
runtime = profiling_daemon.Runtime(timeline=True)
input()
os.closerange(3, 64)
pairs = [socket.socketpair() for _ in range(4)]
with runtime.span("after"):
    runtime.counter("camera", "Frames")
print("closed", flush=True)
input()
runtime.close()
for one, other in pairs:
    one.send(b"a"), other.send(b"b")
    assert (one.recv(9), other.recv(9)) == (b"b", b"a")
"""
    recorder, program = record(processes), processes.python(source, stdin=subprocess.PIPE)
    [first] = daemon.runtimes(1, timeline="application")
    print(file=program.stdin, flush=True)
    wait_until(lambda: program.out() and daemon.runtimes(1, counters=2)[0]["id"] != first["id"])
    program.communicate("\n", TIMEOUT)
    assert (program.returncode, program.err(), inference_count(stop(recorder))) == (0, "", 1)


@pytest.mark.parametrize(
    "forking",
    [
        "if pid := os.fork(): os.waitpid(pid, 0)\n    else: work(); sys.exit()",
        "child = multiprocessing.get_context('fork').Process(target=work); child.start(); child.join()",
    ],
    ids=["fork", "multiprocessing"],
)
def test_a_forked_child_is_a_runtime_of_its_own(daemon, home, forking):
    source = f"""
import multiprocessing, os, sys, profiling_daemon
runtime = profiling_daemon.Runtime()
frames = runtime.counter("camera", "Frames")
def work():
    with runtime.span("child"):
        frames.add(2)
with runtime.span("parent"):
    frames.add(5)
    {forking}
"""
    cli("run", "-o", "both", sys.executable, "-c", source)
    report = report_of(home / "both")
    names = sorted([(n["name"], n["inferences"]["count"]) for n in r["networks"]] for r in report["runtimes"])
    assert (report["complete"], names) == (True, [[("child", 1)], [("parent", 1)]])
    assert sorted(figures(report, "Frames")) == [2, 5]


def test_a_host_that_it_does_not_know_gets_only_standard_packets():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        with Runtime(f"tcp:127.0.0.1:{server.getsockname()[1]}") as runtime:
            sock, _ = server.accept()
            sock.sendall(p.encode(p.Acknowledgement()) + p.encode(p.ActivateTimeline()))
            wait_until(lambda: runtime.timeline.enabled)
            detect(runtime, 100)
        with sock, sock.makefile("rb") as stream:
            frames = list(p.Host(limit=4096 - 8).receive(stream.read()))
    assert {type(frame) for frame in frames} == {p.Metadata, p.CounterDirectory, p.TimelineDirectory, p.TimelineRun}


@pytest.mark.parametrize("ours", [False, True])
def test_another_host_gets_the_raw_clock_and_every_host_a_large_directory(monkeypatch, ours):
    ahead_ns = 10**12
    read = time.clock_gettime_ns
    monkeypatch.setattr(time, "clock_gettime_ns", lambda clock: read(clock) + ahead_ns)
    clock = time.monotonic_ns if ours else lambda: time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    before = clock()
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        with Runtime(f"tcp:127.0.0.1:{server.getsockname()[1]}") as runtime:
            for number in range(200):
                runtime.counter("camera", f"Counter {number}").add(2**33)
            sock, _ = server.accept()
            greeting = [p.Acknowledgement(), x.Hello()] if ours else [p.Acknowledgement()]
            wait_until(lambda: not runtime._station._counters.stale)
            commands = [*greeting, p.PeriodicSelection(1000, tuple(range(9))), p.ActivateTimeline()]
            sock.sendall(b"".join(map(p.encode, commands)))
            wait_until(lambda: runtime.timeline.enabled)
            detect(runtime, 1)
            runtime.timeline.event(runtime.timeline.entity("DMA"), "interrupt")
        with sock, sock.makefile("rb") as stream:
            frames = list(p.Host().receive(stream.read()))
    bodies = [packet[8:] for run in frames if isinstance(run, p.TimelineRun) for packet in run.packets()]
    events = [record for body in bodies for record in decode_records(body) if isinstance(record, Event)]
    captures = [frame for frame in frames if isinstance(frame, p.PeriodicCapture)]
    assert (len(events), len(captures) >= 3) == (5, True)
    assert all(before <= each.timestamp <= clock() for each in events + captures)
    assert [len(frame.counters) for frame in frames if isinstance(frame, p.CounterDirectory)] == [201]


def test_importing_it_loads_neither_numpy_nor_the_command_line():
    source = "import sys; from profiling_daemon import *; Runtime().close(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", source], text=True).split())
    assert "profiling_daemon.runtime.runtime" in loaded
    assert not loaded & {"numpy", "typer", "rich", "profiling_daemon.cli", "pyopencl", "onnxruntime"}


def test_it_greets_with_the_tokens_of_the_runs_around_it(monkeypatch):
    monkeypatch.setenv("PROFILING_DAEMON_RUN", f"outer {'x' * 20_000} \udc80 inner")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        with Runtime(f"tcp:127.0.0.1:{server.getsockname()[1]}"), server.accept()[0] as sock:
            metadata = next(p.Host().receive(sock.recv(4096)))
    assert x.run_tokens(metadata) == ["outer", "inner"]
