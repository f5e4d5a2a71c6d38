"""The reader makes the model of all that a producer may send: parents, attributes and marks."""

import gc
import itertools
import sys
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.model import Attribute, Executions, Layer, Loss, RuntimeEnd, Topic, ValueType
from profiling_daemon.analysis.pipe import attributes as waiting_attributes
from profiling_daemon.analysis.pipe.missing_guids import MissingRanges, SharedNumbering
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.client.stream import Decoder
from protocol import extension as x
from protocol.sifting import FAR_PACKETS
from protocol.timeline import STATIC, pack_records
from protocol.vocabulary import DECLARATIONS
from tests.scripts import Script, Span, daemon_stream, encoded

MARKING = x.RuntimeInfo(1, 42, "app_42", "app", abilities=("marks",))
READERS = pytest.mark.parametrize("live", [False, True], ids=["one batch", "live"])


def packet(*pieces):
    return p.encode(p.TimelineMessages(b"".join(pieces)))


def declarations(script):
    """Marked packets of all that the script has declared since it was last asked."""
    pieces = script.vocabulary + script.texts + script.structure
    script.vocabulary, script.texts, script.structure = [], [], []
    return b"".join(pack_records(pieces, opening=encoded(DECLARATIONS)))


def opening(script):
    return daemon_stream({MARKING: p.encode(p.TimelineDirectory()) + declarations(script)})


def batches(chunks, live):
    """A live reader is asked for its results after each chunk."""
    reader, decoder, findings = PipeReader(), Decoder(), []
    for chunk in chunks:
        for event in decoder.feed(chunk):
            findings += reader.feed(event)
        if live:
            findings += reader.catch_up(0)
    findings += reader.read([])
    assert not [finding for finding in findings if isinstance(finding, Loss)]
    return [finding for finding in findings if isinstance(finding, Executions)]


def attributes_by_execution(found):
    attributes = defaultdict(dict)
    for batch in found:
        for column in batch.attributes:
            for index, value in column.items():
                attributes[batch.id[index]][column.attribute] = value
    return attributes


def layers_of(found):
    return {subject for batch in found for subject in batch.subjects if isinstance(subject, Layer)}


def parents(inferences, live):
    script = Script()
    for inference in inferences:
        script.run(inference)
    found = batches([opening(script), *map(packet, script.pieces)], live)
    return {layer.name: layer.parent and layer.parent.name for layer in layers_of(found)}


def nest(start, *names):
    """An inference in which each of these layers is inside the one before."""
    children = []
    for name in reversed(("net", *names)):
        children = [Span(name, start, start + 10, children=children)]
    return children[0]


@READERS
def test_each_type_of_attribute_reaches_its_own_execution(live):
    conv = Span("conv", 1, 2, attributes={"text:cache": "", "number:offset": -(2**63)}, measurements={"GPU (stop)": 9})
    first = Span("net", 1, 5, attributes={"text:id": "größe: 1", "time:queued": 40}, children=[conv])
    second = Span("net", 6, 9, attributes={"text:id": "b", "number:id": 2**63 - 1, "colour:id": 3})
    script = Script()
    script.run(first)
    script.run(second)
    found = batches([opening(script), *map(packet, script.pieces)], live)
    assert attributes_by_execution(found) == {
        script.guids[first]: {Attribute("id", ValueType.TEXT): "größe: 1", Attribute("queued", ValueType.TIME): 40},
        script.guids[second]: {Attribute("id", ValueType.TEXT): "b", Attribute("id", ValueType.NUMBER): 2**63 - 1},
        script.guids[conv]: {
            Attribute("cache", ValueType.TEXT): "",
            Attribute("offset", ValueType.NUMBER): -(2**63),
            Attribute("GPU (stop)", ValueType.MOMENT, measured=True): 9,
        },
    }


def test_a_link_without_its_text_does_not_take_another_executions():
    spans = [Span("net", 1, 2, attributes={"text:id": text}) for text in "ab"]
    script = Script()
    for span in spans:
        script.run(span)
    _, link = p.decode_records(script.pieces[-2], "<", 8)
    script.pieces[-2] = encoded(link)
    found = batches([opening(script), packet(*script.pieces)], live=False)
    assert attributes_by_execution(found) == {script.guids[spans[0]]: {Attribute("id", ValueType.TEXT): "a"}}


@READERS
def test_a_layers_parent_is_the_one_around_its_earliest_execution(live):
    inferences = [nest(200, "late", "conv"), nest(100, "early", "conv"), nest(300, "conv", "relu")]
    assert parents(inferences, live) == {"early": None, "late": None, "conv": "early", "relu": "conv"}


@READERS
def test_parents_never_lead_in_a_circle(live):
    assert parents([nest(100, "a", "b", "a")], live) == {"a": None, "b": "a"}
    early_child = Span("b", 101, 110, children=[Span("a", 100, 105)])
    inference = Span("net", 100, 110, children=[Span("a", 102, 110, children=[early_child])])
    assert parents([inference], live) == {"a": None, "b": "a"}


def test_a_marked_packet_is_read_however_far_it_is_from_a_layers_declaration():
    script = Script()
    script.run(nest(100, "conv"))
    [_, layer, _] = (p.decode_records(piece, "<", 8)[0].guid for piece in script.structure)
    chunks = [opening(script), packet(*script.pieces), packet(encoded(p.Entity(STATIC))) * FAR_PACKETS]
    script.structure.append(
        encoded(p.Relationship(p.Link.LABEL, STATIC, layer, script.text("Conv2d"), script.text("layerType")))
    )
    [conv] = layers_of(batches([*chunks, declarations(script)], live=True))
    assert (conv.name, conv.type) == ("conv", "Conv2d")


class Requests:
    """Inferences that each have an id of their own, made by counting on from the first two."""

    PER_PACKET = 10

    def __init__(self):
        script = Script()
        templates = []
        for start in (100, 200):
            script.pieces = []
            for offset in range(self.PER_PACKET):
                script.run(Span("net", start + offset, start + offset + 1, attributes={"text:id": "#######"}))
            templates.append(packet(*script.pieces))
        self.opening = opening(script)
        self._first, second = (np.frombuffer(template, np.uint32) for template in templates)
        self._step = second - self._first
        self._digits = np.flatnonzero(np.frombuffer(templates[0], "S4") == b"####")[:, None] * 4 + np.arange(7)

    def packets(self, first, count):
        numbers = np.arange(first, first + count, dtype=np.uint32)[:, None]
        data = (self._first + numbers * self._step).view(np.uint8)
        ids = numbers * self.PER_PACKET + np.arange(self.PER_PACKET)
        data[:, self._digits] = ids[:, :, None] // 10 ** np.arange(6, -1, -1) % 10 + ord("0")
        return data.tobytes()


def test_a_million_distinct_texts_grow_nothing_in_a_live_reader():
    requests, reader, decoder = Requests(), PipeReader(), Decoder()
    for event in decoder.feed(requests.opening):
        list(reader.feed(event))
    blocks = []
    for turn in range(20):
        events = decoder.feed(requests.packets(turn * 5000, 5000))
        findings = [*itertools.chain.from_iterable(map(reader.feed, events)), *reader.catch_up(turn)]
        texts = [text for batch in findings if isinstance(batch, Executions) for text in batch.attributes[0].values]
        assert (len(set(texts)), min(texts)) == (50_000, f"{turn * 50_000:07}")
        del events, findings, texts
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[1] < 2000


def test_an_attributes_name_outlasts_the_labels_that_a_live_reader_forgets():
    script = Script()
    script.run(Span("net", 1, 2, attributes={"number:tokens": 1}))
    chunks = [opening(script), script.take()]
    chunks += pack_records([encoded(p.Label(STATIC | 1 << 50 | number, "." * 4000)) for number in range(600)])
    script.run(Span("net", 3, 4, attributes={"number:tokens": 2}))
    found = attributes_by_execution(batches([*chunks, script.take()], live=True))
    assert list(found.values()) == [{Attribute("tokens", ValueType.NUMBER): tokens} for tokens in (1, 2)]


def notes_after(chunks):
    reader, decoder = PipeReader(), Decoder()
    for chunk in chunks:
        for event in decoder.feed(chunk):
            list(reader.feed(event))
        list(reader.catch_up(0))
    [end] = [finding for finding in reader.read([]) if isinstance(finding, RuntimeEnd)]
    return {note.topic: note.text for note in end.notes}


def test_attributes_that_wait_past_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr(waiting_attributes, "_MAX_WAITING", 2)
    script = Script()
    script.run(Span("net", 1, 2, attributes={f"number:{name}": 1 for name in "abcdef"}))
    chunks = [opening(script), *map(packet, script.pieces)]
    assert notes_after(chunks)[Topic.DROPPED_ATTRIBUTES].endswith(": 3 in all.")


def test_an_attribute_whose_name_was_lost_is_counted():
    script = Script()
    script.run(Span("net", 1, 2, attributes={"number:tokens": 1}))
    script.texts = [text for text in script.texts if b"number:tokens" not in text]
    notes = notes_after([opening(script), packet(*script.pieces)])
    assert notes[Topic.DROPPED_ATTRIBUTES].endswith(": 1 in all.")


@given(st.lists(st.integers(0, 3), max_size=200), st.data())
def test_runtimes_that_share_guids_lose_what_none_of_them_sent(senders, data):
    """GUID k was sent by runtime `senders[k]`, or lost if that is 3."""
    senders, shared, waiting = [0, 1, 2, *senders, 0, 1, 2], SharedNumbering(), {}
    for runtime in range(3):
        shared.join(runtime)
        sent = [guid for guid, sender in enumerate(senders) if sender == runtime]
        waiting[runtime] = [(before + 1, after) for before, after in itertools.pairwise(sent) if before + 1 < after]
    lost = []
    for runtime in data.draw(st.permutations([runtime for runtime, holes in waiting.items() for _ in holes])):
        first, past = waiting[runtime].pop(0)
        found = shared.lost(runtime, MissingRanges(*np.array([[first], [past], [0], [0]])))
        lost += itertools.chain.from_iterable(map(range, found.first, found.past))
    assert sorted(lost) == [guid for guid, sender in enumerate(senders) if sender == 3]
