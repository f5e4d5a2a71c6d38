"""A client's queue: what gives way, what keeps its place, and that every loss is told."""

from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.daemon.clients.outbox import Outbox
from protocol import extension as x
from tests.daemon.sources import declare_layer, drain, layer_names, new_source, timeline_packet

ROOM_FOR_ONE = 1500


def test_everything_comes_out_in_order_and_each_timeline_is_attributed():
    outbox, first, second = Outbox(1 << 20), new_source(1), new_source(2)
    outbox.put_timeline(first, timeline_packet(1), 1)
    outbox.put(p.encode(x.RuntimeLeft(9)))
    outbox.put_timeline(first, timeline_packet(2), 1)
    outbox.put_timeline(second, timeline_packet(3), 1)
    second.clock.offset_ns = 7
    assert drain(outbox) == [
        x.Source(1),
        timeline_packet(1),
        x.RuntimeLeft(9),
        timeline_packet(2),
        x.Source(2, clock_offset_ns=7),
        timeline_packet(3),
    ]


def test_the_oldest_timeline_gives_way_and_nothing_else_does():
    outbox, source = Outbox(ROOM_FOR_ONE), new_source(1)
    outbox.put(p.encode(x.RuntimeLeft(8)))
    outbox.put_timeline(source, timeline_packet(1), 1)
    outbox.put_timeline(source, timeline_packet(2), 1)
    outbox.put(p.encode(x.RuntimeLeft(9)))
    outbox.put_timeline(source, timeline_packet(3), 1)
    gap = x.Gap(1, x.TOO_SLOW, 2 * len(timeline_packet(1)), 2)
    assert drain(outbox) == [x.RuntimeLeft(8), gap, x.RuntimeLeft(9), x.Source(1), timeline_packet(3)]


def test_structure_follows_a_gap_only_if_it_has_changed():
    outbox, source = Outbox(0), new_source(1)

    def names_after_a_loss():
        outbox.put_timeline(source, timeline_packet(1), 1)
        return layer_names(drain(outbox))

    declare_layer(source, "conv")
    assert names_after_a_loss() == ["conv"]
    assert names_after_a_loss() == []
    declare_layer(source, "relu")
    assert names_after_a_loss() == ["conv", "relu"]


def test_losses_elsewhere_are_added_up_by_cause_and_bring_no_structure():
    outbox, source = Outbox(0), new_source(1)
    declare_layer(source, "conv")
    for cause in ("torn", "restarted", "torn"):
        outbox.put_gap(source, cause, 10, 1)
    assert drain(outbox) == [x.Gap(1, "torn", 20, 2), x.Gap(1, "restarted", 10, 1)]
    assert outbox.dropped_bytes == 0


def test_taking_stops_at_the_first_item_that_passes_the_size():
    outbox, source = Outbox(1 << 20), new_source(1)
    for number in range(3):
        outbox.put_timeline(source, timeline_packet(number), 1)
    assert outbox.take(1) == p.encode(x.Source(1)) + timeline_packet(0)
    assert outbox.take(1) == timeline_packet(1)


@given(st.lists(st.sampled_from(["first", "second", "news", "take"]), max_size=40), st.integers(0, 5000))
def test_every_packet_is_delivered_or_counted_whenever_the_client_reads(steps, limit):
    outbox, sources = Outbox(limit), {"first": new_source(1), "second": new_source(2)}
    taken = b""
    for number, step in enumerate(steps):
        if step == "take":
            taken += outbox.take(1)
        elif step == "news":
            outbox.put(p.encode(x.RuntimeLeft(number)))
        else:
            outbox.put_timeline(sources[step], timeline_packet(number), 1)
        assert outbox.timeline_bytes <= limit
    packets = drain(outbox, taken)

    assert (outbox.timeline_bytes, outbox.lasting_bytes) == (0, 0)
    news = [packet.id for packet in packets if isinstance(packet, x.RuntimeLeft)]
    assert news == [number for number, step in enumerate(steps) if step == "news"]
    gaps = [packet for packet in packets if isinstance(packet, x.Gap)]
    assert sum(gap.bytes for gap in gaps) == outbox.dropped_bytes
    delivered = {1: [], 2: []}
    for packet in packets:
        if isinstance(packet, x.Source):
            runtime = packet.runtime
        elif isinstance(packet, bytes):
            delivered[runtime].append(packet)
    for name, source in sources.items():
        sent = [timeline_packet(number) for number, step in enumerate(steps) if step == name]
        got = delivered[source.info.id]
        assert got == [packet for packet in sent if packet in got]
        assert len(got) + sum(gap.packets for gap in gaps if gap.runtime == source.info.id) == len(sent)
