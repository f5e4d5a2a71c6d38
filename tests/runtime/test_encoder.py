"""The library's packets, held against a producer's rules in docs/protocol.md."""

import gc
import sys
import tracemalloc
from datetime import timedelta

import pytest

from profiling_daemon import CpuTimer, Execution, Runtime
from profiling_daemon.runtime.declarations import MAX_NAMES, OTHER
from profiling_daemon.runtime.encoder import Encoder
from profiling_daemon.service.guids import GuidGenerator
from protocol.packets import HEADER_SIZE, STANDARD_PACKET_SIZE
from protocol.sifting import is_marked
from protocol.structure import Structure
from protocol.timeline import STATIC, Event, Label, Link, Relationship, decode_records
from protocol.vocabulary import TEXT_VALUE


class Wire:
    """Stands in for a runtime's thread, and for a host that keeps only the marked packets."""

    def __init__(self, runtime, with_attributes=True):
        self.tracer = runtime._tracer
        self.encoder = Encoder(self.tracer, runtime.timeline.guids, with_attributes)
        self.packets = self.encoder.begin()[1:]

    def take(self):
        items = list(self.tracer.queue)
        self.tracer.queue.clear()
        return self.encoder.encode(items, everything=True)

    def records(self, marked):
        self.packets += self.take()
        return [r for p in self.packets if is_marked(p) == marked for r in decode_records(p[HEADER_SIZE:])]

    def structure(self):
        structure = Structure()
        structure.read(self.records(marked=True))
        return structure

    def layers(self):
        """The network, name, type and backend of each."""
        known = self.structure()
        return [
            (
                known.property_of(o.network, "name"),
                known.property_of(o.layer, "name"),
                known.layer_type(o.layer),
                known.property_of(w, "backendId"),
            )
            for w, o in known.owners().items()
        ]

    def attributes(self):
        labels = self.structure().labels
        found = []
        for packet in self.packets:
            records = decode_records(packet[HEADER_SIZE:])
            for before, link in zip([None, *records], records, strict=False):
                if isinstance(link, Relationship) and link.link is Link.DATA:
                    found.append((labels[link.attribute], before.text if link.tail == TEXT_VALUE else link.tail))
        # On a busy machine, any span may take long enough to get evidence as well.
        return [(name, value) for name, value in found if not name.startswith("evidence:")]


@pytest.fixture
def runtime(tmp_path):
    with Runtime(f"unix:{tmp_path}/nobody", timeline=True) as runtime:
        yield runtime


def test_declarations_are_marked_and_apart_and_no_number_is_skipped(runtime):
    wire = Wire(runtime)
    for number in range(40):
        block = runtime.layer("block", type="Sequential")
        conv = runtime.layer(f"conv{number % 2}", type="Conv2d", backend="NPU")
        with runtime.span("request", [CpuTimer()], id="🎉" * 999), block.span(), conv.span():
            pass
    assert wire.layers() == [
        ("request", "block", "Sequential", "Python"),
        ("request", "conv0", "Conv2d", "NPU"),
        ("request", "conv1", "Conv2d", "NPU"),
    ]
    assert all(record.guid >= STATIC for record in wire.records(marked=True))
    executions = wire.records(marked=False)
    numbers = sorted(record.guid for record in executions if record.guid != TEXT_VALUE)
    assert numbers == list(range(len(numbers)))
    assert sum(isinstance(record, Event) for record in executions) == 2 * 3 * 40
    assert {record.text for record in executions if isinstance(record, Label)} == {"🎉" * 256}
    assert max(map(len, wire.packets)) <= STANDARD_PACKET_SIZE


def test_attributes_have_types_and_can_be_replaced_and_removed(runtime):
    wire = Wire(runtime)
    with runtime.span("request", id="a41", offset=-2, cache="hit", user="ann", absent=None) as span:
        span.set(cache="miss", user=None, name=True, queued=timedelta(milliseconds=3))
    assert wire.attributes() == [
        ("text:id", "a41"),
        ("number:offset", 2**64 - 2),
        ("text:cache", "miss"),
        ("number:name", 1),
        ("time:queued", 3_000_000),
    ]


def test_a_host_that_is_not_trusted_gets_neither_names_nor_values_of_attributes(runtime):
    wire = Wire(runtime, with_attributes=False)
    with runtime.span("request", [CpuTimer()], secret="secret"):
        pass
    layer = Execution("conv", 1, 2, attributes={"secret": 1})
    runtime.record(Execution("net", 1, 2, layers=[layer], attributes={"secret": "secret"}))
    assert [name for name, _ in wire.attributes()] == ["measurement:CpuTimer/CPU time"]
    assert b"secret" not in b"".join(wire.packets)


def test_distinct_request_ids_grow_nothing(runtime):
    wire = Wire(runtime)

    def serve(numbers):
        for number in numbers:
            with runtime.span("request", id=f"request {number}"), runtime.layer("conv", type="Conv2d").span():
                pass
            packets = wire.take()
        return packets

    serve(range(10))
    tracemalloc.start()
    try:
        packets = serve(range(10, 3010))
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/profiling_daemon/*")])
    finally:
        tracemalloc.stop()
    assert len(ours.traces) < 300
    assert not any(map(is_marked, packets))


def test_a_million_distinct_ids_grow_nothing(runtime):
    wire = Wire(runtime)
    names = [f"id{number}" for number in range(25)]  # many on each span, to keep the test short

    def serve(numbers):
        ids_sent = 0
        for number in numbers:
            with runtime.span("request", **{name: f"#{name}.{number}" for name in names}):
                pass
            ids_sent += b"".join(wire.take()).count(b"#id")
        gc.collect()
        return ids_sent, sys.getallocatedblocks()

    _, before = serve(range(100))
    ids_sent, after = serve(range(100, 40_100))
    assert ids_sent >= 1_000_000
    assert after - before < 1000


def test_the_shortcut_for_plain_layers_sends_the_same_records(runtime, monkeypatch):
    def records():
        wire = Wire(runtime)
        for _ in range(3):
            with runtime.span("request"):
                for name in ("resize", "block", "resize"):
                    with runtime.span(name):
                        for _ in range(3 if name == "block" else 0):
                            with runtime.span("conv"):
                                pass
        for order, span in enumerate(wire.tracer.queue):
            span._start = wire.tracer.since + order
            span._end = span._start + 1000
            span._observation = None  # on a busy machine, a request may take long enough to have evidence
        wire.encoder = Encoder(wire.tracer, GuidGenerator())
        return wire.records(marked=False)

    with_shortcut = records()
    monkeypatch.setattr(Encoder, "_send_plain_layer", lambda *_: False)
    assert with_shortcut == records()


def test_every_kind_of_name_is_bounded(runtime):
    wire = Wire(runtime)
    for number in range(MAX_NAMES):
        name = f"name {number}"
        with runtime.network(name).span(), runtime.layer(name, type=name, backend=name).span() as span:
            span.set(**{name: 1})
    wire.take()
    with runtime.network("new").span(), runtime.layer("new", type="new", backend="new").span() as span:
        span.set(new=1)
    assert runtime.network("newer").name == OTHER
    assert not any(map(is_marked, wire.take()))


def test_a_restarted_host_is_told_the_names_of_a_span_that_is_still_open(runtime):
    wire = Wire(runtime)
    with runtime.span("request"):
        for _ in range(2):
            wire.packets = wire.encoder.begin()[1:]
            with runtime.span("conv", tokens=3):
                pass
            assert wire.layers() == [("request", "conv", None, "Python")]
            assert wire.attributes() == [("number:tokens", 3)]


def test_a_network_that_is_written_by_hand_is_marked_and_a_job_is_not(runtime):
    wire = Wire(runtime)
    writer = runtime.timeline
    network = writer.entity("net", type="network")
    layer = writer.entity("conv", type="layer")
    workload = writer.entity(type="workload")
    writer.mark(workload, "backendId", "DSP")
    writer.relationship(Link.RETENTION, network, layer, "child")
    writer.relationship(Link.RETENTION, layer, workload, "child")
    assert wire.layers() == [("net", "conv", None, "DSP")]
    job = writer.entity("job 1", type="inference")
    writer.relationship(Link.RETENTION, network, job, "execution_of")
    writer.event(job, "start_of_life")
    assert not any(map(is_marked, wire.take()))


def test_an_execution_may_be_deeper_than_the_recursion_limit(runtime):
    wire = Wire(runtime)
    execution = Execution("layer", 1, 2)
    for _ in range(2000):
        execution = Execution("layer", 1, 2, layers=[execution])
    runtime.record(execution)
    assert sum(isinstance(record, Event) for record in wire.records(marked=False)) == 2 * 2001


def test_a_dropped_execution_counts_with_all_its_layers(tmp_path):
    with Runtime(f"unix:{tmp_path}/nobody", timeline=True, buffer=1) as runtime:
        counts = []
        runtime._tracer.count_drops = counts.append
        runtime.record(Execution("net", 1, 2, layers=[Execution("block", 1, 2, layers=[Execution("conv", 1, 2)])]))
        runtime.record(Execution("net", 3, 4))
        assert counts == [3]
