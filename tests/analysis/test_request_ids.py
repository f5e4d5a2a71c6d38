"""A text that differs for each execution reaches the exports, and takes no memory in a live view."""

import gc
import struct
import tracemalloc

import duckdb
import pytest

import protocol as p
from profiling_daemon.client.stream import Decoder
from protocol.timeline import STATIC, Link, pack_records
from protocol.vocabulary import DECLARATIONS, TEXT_VALUE, VOCABULARY
from tests.analysis.test_live import Exporter, Top
from tests.processes import cli
from tests.scripts import encoded
from tests.viewers import perfetto

WORDS = {word: STATIC | guid for guid, word in enumerate([*VOCABULARY, "detector", "text:id"], 10)}
NETWORK, START, END = (STATIC | guid for guid in (100, 101, 102))
GUIDS_IN_A_REQUEST = 8


def opening():
    """A producer's greeting, and the declaration of one network."""
    declarations = [
        *(p.Label(guid, word) for word, guid in WORDS.items()),
        p.EventClass(START, WORDS["start_of_life"]),
        p.EventClass(END, WORDS["end_of_life"]),
        p.Entity(NETWORK),
        p.Relationship(Link.LABEL, STATIC | 103, NETWORK, WORDS["detector"], WORDS["name"]),
        p.Relationship(Link.LABEL, STATIC | 104, NETWORK, WORDS["network"], WORDS["type"]),
    ]
    greeting = p.encode(p.Metadata(42, "app", hardware="can=marks")) + p.encode(p.TimelineDirectory())
    return greeting + b"".join(pack_records([encoded(DECLARATIONS, *declarations)]))


def link(kind, guid, head, tail, attribute):
    return struct.pack("<IIQQQQ", 3, kind, guid, head, tail, attribute)


def event(guid, execution, event_class, time):
    return struct.pack("<IQQQ", 4, time, 7, guid) + link(Link.EXECUTION, guid + 1, execution, guid, event_class)


def request(number):
    """An inference of 100 ns with an id of its own. It is packed by hand, which is quick enough for many."""
    guid = number * GUIDS_IN_A_REQUEST
    start = 1000 * (number + 1)
    records = [
        struct.pack("<IQ", 1, guid),
        link(Link.LABEL, guid + 1, guid, WORDS["inference"], WORDS["type"]),
        link(Link.RETENTION, guid + 2, NETWORK, guid, WORDS["execution_of"]),
        event(guid + 3, guid, START, start),
        struct.pack("<IQI16s", 0, TEXT_VALUE, 16, b"request-%07d" % number),
        link(Link.DATA, guid + 5, guid, TEXT_VALUE, WORDS["text:id"]),
        event(guid + 6, guid, END, start + 100),
    ]
    return b"".join(records)


def requests(first, count):
    return b"".join(pack_records([request(number) for number in range(first, first + count)]))


def inferences_seen(view):
    if isinstance(view, Top):
        return view.counts()["detector", None]
    [latency] = [family for family in view.metrics.families(None) if family.type == "histogram"]
    return next(sample.value for sample in latency.samples if sample.name.endswith("_count"))


def memory_after_each_round(view, rounds, count):
    """Each round brings `count` requests, and comes after the last has left `top`'s window."""
    decoder = Decoder()
    view.read(decoder.feed(opening()), 1)
    sizes = []
    tracemalloc.start()
    try:
        for index in range(rounds):
            view.read(decoder.feed(requests(index * count, count)), 10 * (index + 1))
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes


@pytest.mark.parametrize(("view", "inferences"), [(Top, 5000), (Exporter, 40_000)])
def test_distinct_ids_grow_nothing_in_a_live_view(view, inferences):
    view = view()
    sizes = memory_after_each_round(view, rounds=8, count=5000)
    assert inferences_seen(view) == inferences
    assert sizes[-1] - sizes[3] < 20_000  # less than a byte for each id that came meanwhile


def test_each_id_reaches_its_own_inference_in_the_exports(home):
    (home / "file").write_bytes(opening() + requests(0, 3000))
    expected = [(1000 * (number + 1), f"request-{number:07}") for number in range(3000)]
    cli("export", "file", "-o", "out.parquet")
    joined = "from 'out.parquet' inference join 'out.parquet' attribute on attribute.parent_id = inference.id"
    assert duckdb.sql(f"select inference.start_ns, attribute.text {joined} order by 1").fetchall() == expected
    with perfetto("file") as query:
        assert query("select ts, extract_arg(arg_set_id, 'debug.id') request from slice order by ts") == expected
