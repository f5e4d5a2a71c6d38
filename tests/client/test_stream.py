"""The decoder and its two readers, `read_events` and `dump`, on streams written packet by packet."""

import struct

import pytest

import protocol as p
from profiling_daemon import CaptureError, Sample
from profiling_daemon.cli.dump import dump
from profiling_daemon.client.capture import read_events
from profiling_daemon.client.events import Damage
from profiling_daemon.client.stream import Decoder
from protocol import extension as x
from protocol.codec import with_header
from protocol.packets import MAX_VALUE, CounterClass, Header
from tests.peers import directory
from tests.recorded import recording


def stream(*packets):
    return b"".join(map(p.encode, packets))


def greeting(*runtimes, instance=1):
    counters = directory("Frames", counter_class=CounterClass.DELTA)
    return stream(p.Metadata(1, "daemon", x.DAEMON_INFO), x.Clock(0, 0, instance), *runtimes, counters)


def values(data):
    return [event.value for event in Decoder().feed(data) if isinstance(event, Sample)]


def frames(timestamp, value):
    return p.encode(p.PeriodicCapture(timestamp, ((0, value),)))


@pytest.mark.parametrize(("instance", "expected"), [(1, 4), (2, 12)], ids=["same daemon", "another daemon"])
def test_a_delta_is_counted_once_across_a_reconnection(instance, expected):
    data = greeting() + frames(1, 5) + frames(2, 3) + greeting(instance=instance) + frames(3, 12)
    assert values(data) == [5, 3, expected]


def test_the_parts_of_a_large_delta_are_added_up():
    data = greeting() + frames(1, MAX_VALUE) + frames(1, 7) + frames(2, MAX_VALUE) + frames(3, 1)
    assert values(data) == [MAX_VALUE + 7, MAX_VALUE, 1]


def test_a_runtime_that_a_later_greeting_omits_has_left():
    stays, goes = x.RuntimeInfo(1, 10, "a_10", "a"), x.RuntimeInfo(2, 20, "b_20", "b")
    events = Decoder().feed(greeting(stays, goes) + greeting(stays))
    assert [event for event in events if isinstance(event, x.RuntimeLeft)] == [x.RuntimeLeft(2)]


def test_a_runtimes_own_stream_keeps_what_it_declared():
    [info] = Decoder().feed(stream(p.Metadata(42, "app", hardware="can=marks")))
    assert (info.name, info.abilities) == ("app_42", ("marks",))


def test_a_sequence_number_costs_only_what_follows_it(home, capsys):
    good = recording("conv.pipe")
    (home / "file").write_bytes(good + struct.pack("<II", Header.TIMELINE_MESSAGES, 1 << 24))
    *_, last = read_events(home / "file")
    assert isinstance(last, Damage)
    assert last.cause.startswith(f"the stream is corrupt at byte {len(good)},")
    dump(home / "file")
    assert capsys.readouterr().err == f"warning: {last.cause}\n"


@pytest.mark.parametrize("read", [lambda path: list(read_events(path)), dump], ids=["events", "dump"])
def test_an_unknown_record_layout_spoils_the_whole_file(home, read):
    (home / "file").write_bytes(stream(p.Metadata(42, "app"), p.TimelineDirectory(pointer_size=4)))
    with pytest.raises(CaptureError, match="unknown layout"):
        read(home / "file")


def test_dump_reads_each_runtimes_records_in_its_own_byte_order(home, capsys):
    data = greeting(x.RuntimeInfo(1, 10, "a_10", "a"), x.RuntimeInfo(2, 20, "b_20", "b", big_endian=True))
    for runtime, order in [(1, "<"), (2, ">")]:
        record = p.encode_record(p.Entity(100 + runtime), order)
        data += stream(x.Source(runtime)) + with_header(Header.TIMELINE_MESSAGES, record)
    (home / "file").write_bytes(data)
    dump(home / "file")
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith("entity")] == ["entity 101", "entity 102"]
