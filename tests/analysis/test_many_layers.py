"""What keeps thousands of layers cheap must not change what is said about them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import protocol as p
from profiling_daemon.analysis.pipe.declarations import KnownDeclarations
from profiling_daemon.analysis.pipe.reader import PipeReader
from profiling_daemon.analysis.pipe.subjects import Sighting, Subjects
from profiling_daemon.analysis.report import document
from profiling_daemon.analysis.statistics import Distribution, exact_sums
from profiling_daemon.analysis.summary import Summary
from tests.reports import networks
from tests.scripts import Script, Span, events_of


def read_in_batches(chunks):
    reader = PipeReader()
    for event in events_of(p.encode(p.Metadata(42, "app")), p.encode(p.TimelineDirectory()), *chunks):
        yield from reader.feed(event)
        yield from reader.catch_up(0)
    yield from reader.read([])


def test_a_layer_is_not_looked_up_again_for_each_batch_that_declares_others(monkeypatch):
    script = Script()
    chunks = []
    for batch in range(30):
        start = 1000 * (batch + 1)
        layers = [Span(f"{batch}.{index}", start + 10 * index, start + 10 * index + 3) for index in range(10)]
        script.run(Span("net", start, start + 100, children=layers))
        chunks.append(script.take())
    asked = []
    layer_type = KnownDeclarations.layer_type
    monkeypatch.setattr(KnownDeclarations, "layer_type", lambda *args: asked.append(args) or layer_type(*args))
    [network] = networks(document(Summary(read_in_batches(chunks))))
    figures = {layer["name"]: (layer["backend"], layer["count"], layer["self_ns"]) for layer in network["layers"]}
    assert figures == {f"{batch}.{index}": ("CPU", 1, 3) for batch in range(30) for index in range(10)}
    assert 300 <= len(asked) <= 600


def test_texts_that_come_long_after_a_layer_ran_still_name_it():
    script = Script()
    script.run(Span("net", 100, 200, children=[Span("conv", 110, 150, backend="NPU")]))
    texts, script.texts = script.texts, []
    chunks = [script.take(), *(p.encode(p.TimelineMessages(text)) for text in texts)]
    [network] = networks(document(Summary(read_in_batches(chunks))))
    assert [(layer["name"], layer["backend"]) for layer in network["layers"]] == [("conv", "NPU")]


SIGHTINGS = st.tuples(st.integers(0, 4), st.integers(0, 9), st.none() | st.integers(0, 4))


@settings(max_examples=200)
@given(st.lists(st.lists(SIGHTINGS, min_size=1, max_size=4), max_size=6))
def test_parents_are_the_earliest_seen_less_the_first_link_of_each_circle(batches):
    subjects = Subjects(KnownDeclarations(marked=True))
    layers = [subjects.layer(0, guid, 0) for guid in range(5)]
    earliest = {}
    for number, batch in enumerate(batches):
        sightings = [
            (layers[layer], Sighting(start, 10 * number + place, None if around is None else layers[around]))
            for place, (layer, start, around) in enumerate(batch)
        ]
        subjects.place_layers(sightings)
        for layer, sighting in sightings:
            earliest[layer] = min(sighting, earliest.get(layer, sighting), key=lambda each: each[:2])
        for layer, sighting in earliest.items():
            path = [layer]
            while path[-1] in earliest and earliest[path[-1]].around not in path:
                path.append(earliest[path[-1]].around)
            closes_circle = path[-1] in earliest and earliest[path[-1]].around is layer
            is_first = closes_circle and min(path, key=lambda each: earliest[each][:2]) is layer
            assert layer.parent is (None if is_first else sighting.around)


@pytest.mark.parametrize("count", [1, 64, 65, 2048, 2049, 10_000])
def test_small_and_large_distributions_agree_with_numpy(count):
    values = np.random.default_rng(count).integers(0, 10**9, count)
    distribution = Distribution()
    for part in np.array_split(values, min(count, 7)):
        distribution.add(part)
    percents = [0, 50, 99, 100]
    assert distribution.percentiles(percents) == np.percentile(values, percents, method="inverted_cdf").tolist()
    stride = {2049: 2, 10_000: 8}.get(count, 1)
    assert (distribution.total, list(distribution.thinned)) == (values.sum(), values[::stride].tolist())


def test_sums_of_parts_are_exact_past_64_bits():
    values = np.array([2**63 - 1, 2**63 - 1, -5, -(2**63), -(2**63), 7])
    assert exact_sums(values, np.array([0, 2, 3])) == [2**64 - 2, -5, 7 - 2**64]
