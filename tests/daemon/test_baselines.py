"""Which counts are in a capture, with real programs and real commands."""

import json
import signal
import subprocess
import sys

import pytest

import protocol as p
from protocol import extension as x
from tests.processes import cli
from tests.reports import record, report_of, stop
from tests.waiting import TIMEOUT, wait_until

PROGRAM = """
import sys, profiling_daemon
with profiling_daemon.Runtime() as runtime:
    frames = runtime.counter("app", "Frames")
    for line in sys.stdin:
        frames.add(int(line))
        print(flush=True)
"""


class Program:
    def __init__(self, processes):
        self.process = processes.python(PROGRAM, stdin=subprocess.PIPE)
        self._lines = 0

    def add(self, amount):
        print(amount, file=self.process.stdin, flush=True)
        self._lines += 1
        wait_until(lambda: self.process.out().count("\n") == self._lines)

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(TIMEOUT) == 0


def row(report, name):
    [found] = [counter for counter in report["counters"] if counter["name"] == name]
    if found["total_in_capture"]:
        assert found["min_per_s"] <= found["mean_per_s"] <= found["max_per_s"]
        assert found["mean_per_s"] * found["counted_ns"] / 1e9 == pytest.approx(found["total_in_capture"], rel=1e-5)
        assert found["counted_ns"] <= report["duration_ns"]
    return found


def totals(report, name="Frames"):
    found = row(report, name)
    return found["total"], found["total_in_capture"]


def watch_until(raw, name, total):
    """A second client, which leaves once the daemon has had that much."""
    client = raw(x.FollowCounters(100_000, (name,)))
    client.read_until(name, total)
    client.sock.close()


def test_python_counts_between_two_captures_are_in_neither(daemon, processes, raw):
    first, program = record(processes, name="first"), Program(processes)
    program.add(5)
    watch_until(raw, "Frames", 5)
    report = stop(first)
    assert totals(report) == (5, 5)
    assert row(report, "Minor faults")["total_in_capture"] == row(report, "Minor faults")["total"] > 0
    program.add(1000)
    second = record(processes, name="second")
    watch_until(raw, "Frames", 1005)
    program.add(3)
    program.finish()
    assert totals(stop(second)) == (1008, 3)


def test_armnn_inferences_between_two_captures_are_in_neither(armnn, classifier, processes, raw):
    first, program = record(processes, name="first"), classifier()
    program.run(5)
    watch_until(raw, "Inferences run", 5)
    assert totals(stop(first), "Inferences run") == (5, 5)
    # It sleeps out a period before it stops sampling, and what it samples until then is history as well.
    program.run(100)
    second = record(processes, name="second")
    watch_until(raw, "Inferences run", 105)
    assert totals(stop(second), "Inferences run") == (105, 0)


def test_the_flight_recorder_holds_all_of_a_program_that_started_in_its_window(daemon, processes, raw, home):
    watcher, program = raw(x.FollowCounters(100_000, ())), Program(processes)
    program.add(42)
    watcher.read_until("Frames", 42)
    cli("record", "--last", "10m", "-o", "past")
    assert totals(report_of(home / "past")) == (42, 42)


def test_what_a_program_counted_before_there_was_a_daemon_is_not_in_the_capture(serve, processes, raw, home):
    program = Program(processes)
    program.add(1000)
    serve()
    raw(x.FollowCounters(100_000, ())).read_until("Frames", 1000)
    cli("record", "--last", "10m", "-o", "past")
    report = report_of(home / "past")
    assert totals(report) == (1000, 0)
    assert row(report, "Minor faults")["total_in_capture"] < row(report, "Minor faults")["total"] / 2


def test_run_holds_all_that_its_program_counted(daemon):
    cli("run", "-o", "whole", "--", sys.executable, "-c", PROGRAM, input="6\n")
    report = json.loads(cli("report", "whole", "--json").stdout)
    assert totals(report) == (6, 6)
    assert row(report, "CPU time")["total_in_capture"] == row(report, "CPU time")["total"] > 0


def test_a_capture_keeps_its_counts_across_a_restart(daemon, processes, raw):
    recorder, program = record(processes), Program(processes)
    program.add(5)
    watch_until(raw, "Frames", 5)
    daemon.restart(signal.SIGTERM)
    wait_until(lambda: len(daemon.status()["clients"]) == 2)
    program.add(7)
    watch_until(raw, "Frames", 7)
    assert totals(stop(recorder)) == (12, 12)


def test_a_runtime_that_was_taken_back_has_no_known_baseline(daemon, fake, raw):
    runtime = fake("Frames")
    daemon.runtimes(1, counters=1)
    daemon.restart()
    daemon.runtimes(1, counters=1)
    client = raw(x.FollowCounters(10_000, ("frames",)))
    runtime.selected()
    runtime.count(4)
    client.expect(p.PeriodicCapture)
    assert [baseline.since_ns for baseline in client.all(x.CountedSince)] == [x.UNKNOWN_TIME]
