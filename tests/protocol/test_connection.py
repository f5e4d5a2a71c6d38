import dataclasses
import struct
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from protocol.framing import Framer, first_boundary
from tests.protocol import strategies as s
from tests.recorded import EXPECTED, recording

METADATA = p.Metadata(1, "app")


def read(data, step=None):
    host, packets = p.Host(), []
    for start in range(0, len(data), step or len(data)):
        for item in host.receive(data[start : start + (step or len(data))]):
            is_run = isinstance(item, p.TimelineRun)
            packets += [p.TimelineMessages(packet[8:]) for packet in item.packets()] if is_run else [item]
    return packets


@pytest.mark.parametrize("name", EXPECTED)
def test_recordings_decode_whole_and_byte_by_byte(name):
    packets = read(recording(name))
    assert packets == read(recording(name), step=1) == read(recording(name) + b"\0\0\1", step=1000)
    assert not [packet for packet in packets if isinstance(packet, p.Malformed | p.UnknownPacket)]
    assert packets[0].pid == EXPECTED[name]["pid"]
    sums = Counter()
    for packet in packets:
        if isinstance(packet, p.PeriodicCapture):
            sums.update({str(uid): value for uid, value in packet.values})
        elif isinstance(packet, p.TimelineMessages):
            assert b"".join(p.encode_record(r, "<", 4) for r in p.decode_records(packet.body, "<", 4)) == packet.body
        elif isinstance(packet, p.TimelineDirectory):
            assert packet == p.TimelineDirectory(thread_id_size=4)
    assert sums == EXPECTED[name].get("counter_sums_by_uid", {})


def test_rich_directory():
    expected = EXPECTED["rich-directory.pipe"]
    directory = read(recording("rich-directory.pipe"))[1]
    assert [dataclasses.asdict(device) for device in directory.devices] == expected["devices"][::-1]
    assert [dataclasses.asdict(group) for group in directory.counter_sets] == expected["counter_sets"][::-1]
    found = [dataclasses.asdict(c) | {"category": k.name} for k in directory.categories for c in k.counters]
    for counter in found:
        counter["class"] = counter.pop("counter_class")
    assert sorted(found, key=lambda counter: counter["uid"])[5:] == expected["backend_counters"]


@pytest.mark.parametrize("order", "<>")
def test_host_and_target_converse_in_the_targets_byte_order(order):
    host, target = p.Host(), p.Target(order)
    with pytest.raises(p.CallerError):
        host.send(p.Acknowledgement())
    assert list(host.receive(target.send(METADATA))) == [METADATA]
    with pytest.raises(p.CallerError):
        target.send(p.CounterDirectory())
    commands = [p.Acknowledgement(), p.PeriodicSelection(10_000, (1, 258))]
    assert list(target.receive(b"".join(map(host.send, commands)))) == commands
    assert host.state is target.state is p.State.ACTIVE
    (run,) = host.receive(target.send(p.TimelineMessages(b"abcd")))
    assert run.data == p.encode(p.TimelineMessages(b"abcd"), "<")
    with pytest.raises(p.CallerError):
        host.send(p.CounterDirectory())


def test_unknown_and_malformed_packets_do_not_end_the_stream():
    odd = [p.UnknownPacket(0x12340000, b"?"), p.UnknownPacket(0x0C000000, b"short"), p.Acknowledgement()]
    packets = read(b"".join(map(p.encode, [METADATA, *odd, p.PeriodicCapture(1, ())])))
    assert [type(packet) for packet in packets[1:]] == [p.UnknownPacket, p.Malformed, p.Malformed, p.PeriodicCapture]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n", "does not start with PIPE metadata"),
        (p.encode(METADATA) + struct.pack("<II", 0x20000, 2**31), "the limit is"),
        (p.encode(METADATA) + struct.pack("<II", 0x04010000, 2**21), "the limit is"),
        (p.encode(METADATA) + struct.pack("<II", 0x04010000, 1 << 24), "sequence numbers"),
        (p.encode(p.Metadata(1, "app", version=2 << 22)), "version 2"),
        (p.encode(p.Metadata(1, "app", software="Armnn 20.02")), "20.02 is unsupported"),
        (p.encode(METADATA) + struct.pack("<8I", 0x20000, 24, 0, 0, 0, 0, 1 << 16, 0), "20.02 is unsupported"),
        (
            p.encode(METADATA) + p.encode(p.TimelineDirectory(8, (p.MessageDeclaration(3, "", "", "Ippp", ""),))),
            "20.02 is unsupported",
        ),
    ],
    ids=range(8),
)
def test_streams_that_cannot_be_followed(data, cause):
    with pytest.raises(p.PeerError, match=cause):
        read(data)


@given(s.damaged(st.just(recording("tflite.pipe")[:3000])), st.integers(1, 500))
def test_framing_does_not_depend_on_how_bytes_arrive(data, step):
    def outcome(step):
        try:
            return read(data, step)
        except p.PeerError as error:
            return str(error)

    assert outcome(step) == outcome(5000)


@pytest.mark.parametrize("name", ["two-threads.pipe", "counters.pipe"])
def test_a_stream_joined_anywhere_resumes_at_its_next_packet(name):
    data = recording(name)
    boundaries = [0]
    for frame in Framer().feed(data):
        boundaries += [boundaries[-1] + end for end in getattr(frame, "ends", [len(frame.data)])]
    data = data[: next(end for end in boundaries if end > 5000)]
    for cut in range(0, len(data), 7):
        assert cut + first_boundary(data[cut:], "<") == next(end for end in boundaries if end >= cut)
