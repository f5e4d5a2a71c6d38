import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from protocol.codec import encode_capture, schemas
from protocol.directory import Section, join_sections
from protocol.fields import build, parse
from protocol.timeline import records_schema
from tests.protocol import strategies as s


def reread(packet, order="<"):
    data = p.encode(packet, order)
    header, length = struct.unpack_from(order + "II", data)
    assert length == len(data) - 8
    return p.decode(header, data[8:], order)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except p.PeerError:
        return "refused"


@given(s.standard_packets, s.orders)
def test_standard_packets_survive_a_round_trip(packet, order):
    assert reread(packet, order) == packet


@given(s.extension_packets)
def test_extension_packets_survive_a_round_trip_and_appended_fields(packet):
    data = p.encode(packet)
    assert reread(packet) == p.decode(struct.unpack_from("<I", data)[0], data[8:] + b"later") == packet


def test_halves_of_a_word_swap_places_in_big_endian():
    directory = p.CounterDirectory(devices=(p.Device(uid=7, name="npu", cores=4),))
    for order in "<>":
        words = struct.unpack_from(order + "12I", p.encode(directory, order))
        assert words[2:4] == (1 << 16, 24)
        assert words[8:12] == (4, 7 << 16 | 4, 8, 4)


@given(s.damaged(s.captures.map(lambda capture: p.encode(capture)[8:])), s.orders)
def test_fast_capture_decoding_equals_the_schema(body, order):
    assert outcome(p.decode, 0x0C000000, body, order) == outcome(parse, schemas(order)[0x0C000000], body)


@given(s.captures)
def test_fast_capture_encoding_equals_the_schema(capture):
    assert encode_capture(capture.timestamp, capture.values) == p.encode(capture)


@given(st.data(), s.tuples(s.records), s.orders, st.sampled_from([4, 8]))
def test_fast_records_equal_the_schema(data, records, order, size):
    schema = records_schema(order, size)
    body = b"".join(p.encode_record(record, order, size) for record in records)
    assert body == build(schema, records)
    assert tuple(p.decode_records(body, order, size)) == parse(schema, body) == records
    broken = data.draw(s.damaged(st.just(body)))
    assert outcome(lambda: tuple(p.decode_records(broken, order, size))) == outcome(parse, schema, broken)


@given(st.data(), s.standard_packets | s.extension_packets)
def test_damaged_bodies_give_a_packet_or_a_peer_error(data, packet):
    whole = p.encode(packet)
    result = outcome(p.decode, struct.unpack_from("<I", whole)[0], data.draw(s.damaged(st.just(whole[8:]))))
    assert result == "refused" or type(result) is type(packet)


@given(s.directories())
def test_sections_join_into_the_same_directory(directory):
    parts = [p.CounterDirectory(directory.devices, directory.counter_sets)]
    parts += [p.CounterDirectory(categories=(category,)) for category in directory.categories]
    assert join_sections([Section.of(part) for part in parts]) == p.encode(directory)[8:]


def test_offsets_that_all_point_at_one_long_string_are_refused():
    count, length = 20000, 500_000
    head = struct.pack("<6I", count << 16, 24, 0, 0, 0, 0)
    body = head + struct.pack("<I", 4 * count) * count + struct.pack("<3I", 1 << 16, 8, length) + b"x" * length
    with pytest.raises(p.PeerError, match="same bytes too many times"):
        p.decode(0x00020000, body)


@pytest.mark.parametrize(
    ("counters", "cause"),
    [
        ([p.CounterRecord(0, 2, "a"), p.CounterRecord(2, 2, "b")], "overlap"),
        ([p.CounterRecord(3, 2, "a")], "backwards"),
        ([p.CounterRecord(0, 0, "a", device=9)], "undeclared"),
        ([p.CounterRecord(0, 0, "a"), p.CounterRecord(1, 1, "a")], "twice"),
        ([p.CounterRecord(0, 0, "a", multiplier=float("nan"))], "nan"),
    ],
)
def test_inconsistent_directories_are_refused(counters, cause):
    with pytest.raises(p.PeerError, match=cause):
        reread(p.CounterDirectory(categories=(p.Category("c", tuple(counters)),)))


@pytest.mark.parametrize(
    ("string", "text"), [(b"\0\0\0\0", ""), (b"\4\0\0\0abcd", "abcd"), (b"\2\0\0\0\xff\0\0\0", "\ufffd")]
)
def test_strings_may_be_empty_unterminated_or_not_utf8(string, text):
    assert p.decode_records(struct.pack("<IQ", 0, 1) + string) == [p.Label(1, text)]


def test_a_value_that_does_not_fit_is_the_callers_fault():
    with pytest.raises(p.CallerError):
        p.encode(p.PeriodicSelection(1, (70000,)))
