"""What the flight recorder keeps, and that a replay can be read on its own."""

import gc
import weakref
from types import SimpleNamespace

import pytest

import protocol as p
from profiling_daemon.daemon.clients import flight_recorder
from profiling_daemon.daemon.clients.flight_recorder import FlightRecorder
from profiling_daemon.daemon.clients.outbox import Outbox
from protocol import extension as x
from protocol.directory import Section
from tests.daemon.sources import declare_layer, drain, layer_names, new_source, timeline_packet
from tests.peers import directory

ROOMY = 1 << 20


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still until a test sets `now`."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(flight_recorder, "time", SimpleNamespace(monotonic_ns=lambda: clock.now))
    return clock


def replay(recorder, duration_ns=1000, sees=lambda source: True):
    outbox = Outbox(0)  # nothing of a replay may be dropped, however short the queue
    recorder.replay(outbox, duration_ns, sees)
    return drain(outbox)


def timeline(packets):
    return [packet for packet in packets if isinstance(packet, bytes)]


def value(number):
    return p.encode(p.PeriodicCapture(1, ((0, number),)))


def test_a_replay_covers_the_stretch_that_was_asked_for(clock):
    recorder, source = FlightRecorder(ROOMY), new_source(1)
    for clock.now in (10, 20, 30):
        recorder.add_timeline(source, timeline_packet(clock.now))
    packets = replay(recorder, 10)
    assert timeline(packets) == [timeline_packet(20), timeline_packet(30)]
    assert packets[-1].covered_ns == 10


def test_the_oldest_gives_way_and_the_replay_says_how_much_it_covers(clock):
    recorder, source = FlightRecorder(2500), new_source(1)
    for clock.now in (10, 20, 30, 40):
        recorder.add_timeline(source, timeline_packet(clock.now))
        assert recorder.size <= 2500
    packets = replay(recorder)
    assert timeline(packets) == [timeline_packet(30), timeline_packet(40)]
    assert packets[-1].covered_ns == 20


def test_a_runtime_that_has_left_is_replayed_with_its_names_and_its_losses():
    recorder, source = FlightRecorder(ROOMY), new_source(1)
    declare_layer(source, "conv")
    recorder.add_timeline(source, timeline_packet(1))
    recorder.add_news(source, p.encode(x.Gap(1, "torn")))
    recorder.add_departure(source)
    _directory, info, *structure, data, gap, left, end = replay(recorder)
    assert (info, layer_names(structure)) == (source.info, ["conv"])
    assert (structure[0], structure[-1]) == (x.Source(1, remembered=True), x.Source(1))
    assert (data, gap, left) == (timeline_packet(1), x.Gap(1, "torn"), x.RuntimeLeft(1))
    assert end.timeline_bytes == len(data)


def test_a_client_is_replayed_only_its_own_runtimes_and_the_daemons_counters():
    recorder, ours, theirs = FlightRecorder(ROOMY), new_source(1), new_source(2)
    recorder.add_timeline(ours, timeline_packet(1))
    recorder.add_timeline(theirs, timeline_packet(2))
    recorder.add_values(theirs, Section.of(directory("secret")), value(2))
    recorder.add_values(None, Section.of(directory("load")), value(3))
    packets = replay(recorder, sees=lambda source: source is ours)
    assert timeline(packets) == [timeline_packet(1)]
    assert [packet.id for packet in packets if isinstance(packet, x.RuntimeInfo)] == [1]
    assert named_values(packets) == [("load", 3)]


def named_values(packets):
    values = []
    for packet in packets:
        if isinstance(packet, p.CounterDirectory):
            names = {uid: counter.name for counter in packet.counters for uid in counter.uids}
        elif isinstance(packet, p.PeriodicCapture):
            values += [(names[uid], number) for uid, number in packet.values]
    return values


def test_a_reused_id_is_replayed_under_the_name_that_it_had_then():
    recorder = FlightRecorder(ROOMY)
    recorder.add_values(None, Section.of(directory("old", category="a")), value(1))
    recorder.add_values(None, Section.of(directory("new", category="b")), value(2))
    assert named_values(replay(recorder)) == [("old", 1), ("new", 2)]


def test_names_are_freed_with_their_last_entry():
    recorder, untouched = FlightRecorder(20_000), FlightRecorder(20_000)
    departed, staying = new_source(1), new_source(2)
    recorder.add_values(departed, Section.of(directory("a")), value(1))
    recorder.add_departure(departed)
    departed = weakref.ref(departed)
    gc.collect()
    assert departed() is not None
    for number in range(30):
        recorder.add_timeline(staying, timeline_packet(number))
        untouched.add_timeline(staying, timeline_packet(number))
    gc.collect()
    assert departed() is None
    assert recorder.size == untouched.size
