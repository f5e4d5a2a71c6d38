"""What a report says of a delta counter, against a counter whose every count is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.stream import Decoder
from profiling_daemon.service.context import BackendContext, CounterValues
from profiling_daemon.service.schedule import Schedule
from profiling_daemon.service.service import ProfilingService
from protocol import extension as x
from tests.recorded import RECORDINGS
from tests.reports import report_of

MS = 1_000_000


class Frames(BackendContext):
    sampled_at_once = True

    def __init__(self):
        self.unreported = 0

    def register_counters(self, registry):
        registry.counter("app", "Frames")

    def report_counter_values(self):
        delta, self.unreported = self.unreported, 0
        return [CounterValues({0: delta})]


class Machine:
    """A service on a clock that the test moves, with one counter and a flight recorder."""

    def __init__(self):
        self.now = 10**12
        self.flight = []
        self.start_daemon()

    def start_daemon(self):
        self.instance = self.now
        self.service = ProfilingService(
            Schedule(lambda: self.now), on_values=lambda _, data: self.flight.append((self.now, data))
        )
        self.frames = Frames()
        self.backend = self.service.add(self.frames)

    def run(self, milliseconds, per_millisecond=0):
        for _ in range(milliseconds):
            self.now += MS
            self.frames.unreported += per_millisecond
            while self.service.schedule.run_one():
                pass

    def clock(self):
        return p.encode(x.Clock(self.now, self.now, self.instance))

    def last(self, milliseconds):
        """What `record --last` saves."""
        recorder = Recorder(self)
        recorder.stream += [data for when, data in self.flight if when >= self.now - milliseconds * MS]
        recorder.write(p.encode(x.ReplayEnd(milliseconds * MS, 0)))
        return recorder.stop()


class Recorder:
    ready = True

    def __init__(self, machine, period_ms=0, extended=True):
        self.stream = []
        self._machine, self._period_ms, self._extended = machine, period_ms, extended
        self.connect()

    def connect(self):
        self.write(p.encode(p.Metadata(1, "daemon", x.DAEMON_INFO)) + self._machine.clock())
        self.session = self._machine.service.attach(self)
        self.session.extended = self._extended
        self.session.follow(self._period_ms * 1000, x.matcher(()))
        self.session.flush(force=True)

    def write(self, data):
        self.stream.append(data)

    def stop(self):
        """The counter's row, with the capture's duration."""
        self.session.flush(force=True)
        self.write(self._machine.clock())
        self.session.close()
        report = document(Summary(PipeReader().read(Decoder().feed(b"".join(self.stream)))))
        return next(({**row, "duration_ns": report["duration_ns"]} for row in report["counters"]), None)


def check_agreement(row):
    assert 0 <= row["total_in_capture"] <= row["total"]
    assert row["counted_ns"] <= row["duration_ns"]
    if row["mean_per_s"] is None:
        assert row["total_in_capture"] == 0
    else:
        assert row["min_per_s"] <= row["mean_per_s"] <= row["max_per_s"]
        assert row["mean_per_s"] * row["counted_ns"] / 1e9 == pytest.approx(row["total_in_capture"], rel=1e-5)


@pytest.fixture
def machine():
    return Machine()


def test_what_built_up_unwatched_is_not_in_the_capture_and_its_first_period_is(machine):
    first = Recorder(machine, 100)
    machine.run(300, 1)
    assert first.stop()["total_in_capture"] == 300
    machine.run(1000, 1)
    second = Recorder(machine, 100)
    machine.run(7, 1)
    machine.run(993)
    assert second.stop().items() >= {"total": 1307, "total_in_capture": 7, "mean_per_s": 7}.items()


@pytest.mark.parametrize(("window_ms", "expected"), [(2000, 42), (500, 0)])
def test_a_replay_holds_a_first_delta_only_if_it_began_in_the_window(machine, window_ms, expected):
    Recorder(machine, 100)
    machine.run(42, 1)
    machine.run(958)
    assert machine.last(window_ms)["total_in_capture"] == expected


def test_a_slow_watcher_brings_no_earlier_counts_into_a_capture(machine):
    Recorder(machine, 5000)
    machine.run(5800, 1)
    recorder = Recorder(machine, 100)
    machine.run(1000)
    assert recorder.stop().items() >= {"total": 5800, "total_in_capture": 0}.items()


@pytest.mark.parametrize("outage", ["connection", "daemon", "values"])
def test_lost_time_is_not_in_the_rate(machine, outage):
    recorder = Recorder(machine, 100)
    machine.run(1000, 1)
    if outage == "values":
        machine.now += 2000 * MS
        machine.backend.values_lost()
    else:
        recorder.session.close()
        machine.run(2000, 1)
        if outage == "daemon":
            machine.start_daemon()
        recorder.connect()
    machine.run(1000, 1)
    row = recorder.stop()
    assert row["total_in_capture"] == (4000 if outage == "connection" else 2000)
    assert [row[f"{figure}_per_s"] for figure in ("min", "mean", "max")] == pytest.approx([1000] * 3)


def test_a_value_that_is_older_than_its_declaration_still_has_a_rate(machine):
    machine.service.remove(machine.backend)
    recorder = Recorder(machine, 100)
    machine.run(2000)
    machine.service.add(Frames()).take(machine.now - 1000 * MS, [(0, 6)])
    row = recorder.stop()
    assert row["total_in_capture"] == 6
    check_agreement(row)


def test_a_plain_host_is_sent_no_baseline(machine):
    Recorder(machine, 10)
    machine.run(50, 1)
    host = Recorder(machine, 10, extended=False)
    machine.run(50, 1)
    kinds = {type(packet) for packet in p.Host().receive(b"".join(host.stream))}
    assert p.PeriodicCapture in kinds
    assert x.CountedSince not in kinds


periods = st.sampled_from([10, 30, 100, 400])
runs = st.tuples(st.just("run"), st.tuples(st.integers(1, 500), st.sampled_from([0, 0, 1, 50])))
others = st.tuples(st.just("watch"), periods) | st.tuples(st.just("leave"), st.none())
troubles = st.tuples(st.sampled_from(["stall", "resume", "reconnect", "restart", "lose"]), st.none())


def play(machine, steps, watchers, recorder=None):
    """Returns how much was counted."""
    counted = 0
    for action, argument in steps:
        if action == "run":
            machine.run(*argument)
            counted += argument[0] * argument[1]
        elif action == "watch":
            watchers.append(Recorder(machine, argument))
        elif action == "leave" and watchers:
            watchers.pop().session.close()
        elif action in ("stall", "resume"):
            recorder.ready = action == "resume"
        elif action == "lose":
            machine.backend.values_lost()
        elif action in ("reconnect", "restart"):
            recorder.session.close()
            recorder.ready = True
            machine.run(150)
            if action == "restart":
                machine.start_daemon()
            recorder.connect()
    return counted


@settings(max_examples=60)
@given(st.lists(runs | others, max_size=6), periods, st.lists(runs | others | troubles, max_size=10))
def test_the_figures_of_a_row_agree_whatever_happens(before, period_ms, during):
    machine, watchers = Machine(), []
    play(machine, before, watchers)
    recorder = Recorder(machine, period_ms)
    play(machine, during, watchers, recorder)
    machine.run(2 * period_ms)
    check_agreement(recorder.stop())


@settings(max_examples=60)
@given(st.lists(runs | others, max_size=6), periods, st.lists(runs | others, max_size=8))
def test_a_capture_holds_exactly_what_was_counted_in_it(before, period_ms, during):
    """Nothing is counted within a period of the capture's start, where a sample may lie across it."""
    machine, watchers = Machine(), []
    earlier = play(machine, before, watchers)
    machine.run(period_ms)
    recorder = Recorder(machine, period_ms)
    machine.run(2 * period_ms)
    counted = play(machine, during, watchers)
    machine.run(2 * period_ms)
    row = recorder.stop()
    assert (row["total"], row["total_in_capture"]) == (earlier + counted, counted)


@settings(max_examples=60)
@given(st.lists(runs | others, max_size=10), st.integers(1, 3000))
def test_the_figures_of_a_replayed_row_agree(steps, window_ms):
    machine = Machine()
    counted = play(machine, steps, [])
    if row := machine.last(window_ms):
        assert row["total_in_capture"] <= counted
        check_agreement(row)


def test_a_capture_without_baselines_keeps_its_figures():
    report = report_of(RECORDINGS / "version-1.capture")
    keys = ("total", "total_in_capture", "mean_per_s", "max_per_s")
    rows = {row["name"]: [row.get(key) for key in keys] for row in report["counters"] if row["process"] == "camera"}
    assert rows["Frames"] == [3, 3, None, None]
    assert rows["Minor faults"] == [4663, 4663, None, None]
