import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.report import NO_TIMELINE, document
from profiling_daemon.analysis.statistics import Distribution
from profiling_daemon.analysis.summary import Summary
from profiling_daemon.client.stream import Decoder
from protocol import extension as x
from tests.peers import packets_of
from tests.recorded import EXPECTED, RECORDINGS
from tests.reports import inference_count, layer_counts, networks, record, report_of, stop
from tests.synthetic import BETWEEN_NS, write_inferences
from tests.timelines import LAYERS, Loop

WITH_TIMELINE = [name for name, expected in EXPECTED.items() if "layers" in expected]


def report_of_packets(packets, batch_size=1 << 20):
    decoder = Decoder()
    return document(Summary(PipeReader(batch_size).read(event for data in packets for event in decoder.feed(data))))


def check(report, name):
    expected = EXPECTED[name]
    layers = [layer for network in networks(report) for layer in network["layers"]]
    named = [{key: layer[key] for key in ("name", "count", "total_ns")} for layer in layers if layer["name"]]
    assert sorted(named, key=lambda layer: layer["name"]) == expected["layers"]
    assert layer_counts(report).get(None, 0) == expected["executions_of_unknown_layers"]
    assert inference_count(report) == expected["inferences"]
    assert report["complete"] == (name != "lossy.pipe")


@pytest.mark.parametrize("name", WITH_TIMELINE)
def test_recordings_match_an_independent_decoder(name):
    report = report_of(RECORDINGS / name)
    check(report, name)
    assert report["runtimes"][0]["pid"] == EXPECTED[name]["pid"]
    for network in networks(report):
        totals = [layer["total_ns"] for layer in network["layers"]]
        assert totals == sorted(totals, reverse=True)


@pytest.mark.parametrize("name", WITH_TIMELINE)
def test_the_result_does_not_depend_on_where_batches_end(name):
    check(report_of_packets(packets_of(name), batch_size=1), name)


@pytest.mark.parametrize("name", WITH_TIMELINE)
def test_a_recording_that_went_through_the_daemon_matches_too(name, daemon, fake, processes):
    recorder, runtime = record(processes), fake(process=None)
    runtime.send(*packets_of(name))
    runtime.expect(p.Acknowledgement)
    check(stop(recorder), name)


def test_thread_ids_of_either_size_are_read_without_a_directory():
    packets = [packet for packet in packets_of("conv.pipe") if not packet.startswith(b"\0\0\0\4")]
    check(report_of_packets(packets), "conv.pipe")
    wide = [
        p.encode(p.TimelineMessages(b"".join(map(p.encode_record, p.decode_records(packet[8:], "<", 4)))))
        for packet in packets[2:]
    ]
    check(report_of_packets(packets[:2] + wide), "conv.pipe")


def test_a_big_endian_runtime_reads_the_same():
    packets = [p.encode(p.Metadata(1, "be"), ">"), p.encode(p.TimelineDirectory(4), ">")]
    for packet in packets_of("conv.pipe")[3:]:
        body = b"".join(p.encode_record(record, ">", 4) for record in p.decode_records(packet[8:], "<", 4))
        packets.append(p.encode(p.TimelineMessages(body), ">"))
    check(report_of_packets(packets), "conv.pipe")


def test_every_figure(home):
    inferences = [[("a", 1000 * k), ("b", 50)] for k in [100, *range(1, 100)]]
    [network] = networks(report_of(write_inferences(home / "file", inferences)))
    rest = 50 + 2 * BETWEEN_NS
    figures = {"min_ns": 1000, "mean_ns": 50_500, "p50_ns": 50_000, "p99_ns": 99_000, "max_ns": 100_000}
    assert network["layers"][0].items() >= {**figures, "name": "a", "count": 100, "total_ns": 5_050_000}.items()
    assert network["inferences"].items() >= {key: value + rest for key, value in figures.items()}.items()
    assert network["inferences"]["first_ns"] == 100_000 + rest
    assert network["inferences"]["rate_per_s"] == pytest.approx(99e9 / (5_050_000 - 99_000 + 99 * (rest + 1000)))
    assert network["between_layers"]["total_ns"] == 200 * BETWEEN_NS
    assert network["layers"][0]["share"] == pytest.approx(5_050_000 / (5_050_000 + 100 * rest))


def test_two_layers_of_one_name_stay_two_rows():
    packets = [packet.replace(b"relu1\0", b"conv1\0") for packet in packets_of("conv.pipe")]
    layers = networks(report_of_packets(packets))[0]["layers"]
    assert [layer["total_ns"] for layer in layers if layer["name"] == "conv1"] == [579318, 48439]


def test_counters_are_summed_with_their_multipliers():
    report = report_of(RECORDINGS / "rich-directory.pipe")
    totals = [counter["total"] for counter in report["counters"] if counter["name"] == "Active cycles"]
    assert totals == [16120, 32120, 48120, 64120]
    [temperature] = [counter for counter in report["counters"] if counter["name"] == "Temperature"]
    assert temperature["mean"] * temperature["samples"] == pytest.approx(80.120)


def test_a_capture_with_no_timeline_says_how_to_get_one():
    report = report_of(RECORDINGS / "counters.pipe")
    assert (networks(report), report["notes"], report["complete"]) == ([], [NO_TIMELINE], True)


def test_a_hole_in_the_guids_is_counted_exactly():
    loop = Loop()
    packets = [
        loop.opening,
        loop.directory,
        loop.structure,
        loop.inferences(20),
        loop.inferences(5),
        loop.inferences(20),
    ]
    assert report_of_packets(packets)["complete"]
    del packets[4]
    [loss] = report_of_packets(packets)["losses"]
    assert (loss["source"], loss["places"], loss["records"]) == ("runtime", 1, 5 * 71)


def test_totals_tell_what_was_counted_before_the_capture(daemon, fake, processes, raw):
    old, client = fake("old"), raw(x.FollowCounters(10_000, ()))
    old.selected(), old.count(100), client.read_until("old", 100)
    recorder, new = record(processes), fake("new")
    new.selected(), new.count(7), old.count(5)
    totals = {c["name"]: (c.get("total"), c.get("total_in_capture")) for c in stop(recorder)["counters"]}
    assert (totals["old"], totals["new"]) == ((105, 5), (7, 7))


def test_a_late_activation_is_noted():
    assert "the first inferences may be missing" in report_of(RECORDINGS / "conv-late.pipe")["notes"][0]
    assert report_of(RECORDINGS / "conv.pipe")["notes"] == []


def test_an_unfinished_inference_is_counted_apart():
    *packets, last = packets_of("conv.pipe")[:8]
    records = p.decode_records(last[8:], "<", 4)[:-2]
    packets.append(p.encode(p.TimelineMessages(b"".join(p.encode_record(record, "<", 4) for record in records))))
    report = report_of_packets(packets)
    assert (inference_count(report), report["runtimes"][0]["unfinished"]) == (0, {"inferences": 1, "layers": 0})


def test_a_malformed_timeline_packet_costs_only_itself():
    packets = packets_of("conv.pipe")
    packets.insert(11, p.encode(p.TimelineMessages(struct.pack("<II", 9, 9))))
    report = report_of_packets(packets)
    assert layer_counts(report) == dict.fromkeys(LAYERS, 10)
    assert [loss["packets"] for loss in report["losses"]] == [1]


@given(st.data())
def test_late_structure_that_is_cut_short_never_gives_a_layer_the_wrong_name(data):
    packets = packets_of("conv-late.pipe")
    records = [
        (k, r) for k, pk in enumerate(packets) if pk.startswith(b"\0\0\1\4") for r in p.decode_records(pk[8:], "<", 4)
    ]
    inference = next(r.guid for _, r in records if isinstance(r, p.Label) and r.text == "inference")
    end = next(index for index, (_, r) in enumerate(records) if getattr(r, "tail", 0) == inference)
    start = next(index for index, (_, r) in enumerate(records) if isinstance(r, p.Entity))
    first = data.draw(st.integers(start, end - 1))
    del records[first : data.draw(st.integers(min(first + 40, end - 1), end - 1))]
    bodies = (
        b"".join(p.encode_record(r, "<", 4) for _, r in group)
        for _, group in itertools.groupby(records, lambda e: e[0])
    )
    head = [packet for packet in packets if not packet.startswith(b"\0\0\1\4")]
    report = report_of_packets(head + [p.encode(p.TimelineMessages(body)) for body in bodies])
    truth = {layer["name"]: layer["total_ns"] for layer in EXPECTED["conv-late.pipe"]["layers"]}
    for layer in (layer for network in networks(report) for layer in network["layers"]):
        if layer["name"] is not None and layer["count"] == 10:
            assert layer["total_ns"] == truth[layer["name"]]


def test_percentiles_of_a_long_capture_are_within_the_stated_error():
    values = np.random.default_rng(1).lognormal(13, 1, 1_000_000).astype(np.int64)
    distribution = Distribution()
    for part in np.array_split(values, 77):
        distribution.add(part)
    assert (distribution.total, distribution.percentile(100)) == (values.sum(), values.max())
    for percent in (50, 99):
        assert distribution.percentile(percent) == pytest.approx(np.percentile(values, percent), rel=0.0005)
