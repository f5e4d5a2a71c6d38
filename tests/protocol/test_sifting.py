"""Picking packets loses no structure, and restating it keeps our own words."""

import pytest

import protocol as p
from protocol.sifting import Sifter, is_marked
from protocol.structure import Structure
from protocol.timeline import STATIC
from protocol.vocabulary import DECLARATIONS, TEXT_VALUE
from tests.recorded import RECORDINGS


@pytest.mark.parametrize("name", ["conv.pipe", "conv-late.pipe", "two-threads.pipe", "lossy.pipe"])
def test_picked_packets_name_the_same_layers_as_all_packets(name):
    whole, picked = Structure(), Structure()
    sifter = Sifter(picked, "<", marked=False)
    for item in p.Host().receive((RECORDINGS / name).read_bytes()):
        if isinstance(item, p.TimelineDirectory):
            sifter.begin()
        elif isinstance(item, p.TimelineRun):
            for packet in item.packets():
                records = p.decode_records(packet[8:], "<", 4)
                whole.read(records)
                if sifter.picks(packet):
                    picked.read(records)
                    sifter.learn()
    assert whole.layers
    assert (picked.layers, picked.owners()) == (whole.layers, whole.owners())


def test_a_restatement_is_marked_and_has_types_and_attribute_names_but_no_texts():
    guids = {text: STATIC | n for n, text in enumerate(["type", "layer", "layerType", "Conv2d", "text:id"], 10)}
    layer = STATIC | 99
    first, second = Structure(), Structure()
    first.read([DECLARATIONS, p.Label(TEXT_VALUE, "a41"), *(p.Label(guid, text) for text, guid in guids.items())])
    for tail, attribute in [("Conv2d", "layerType"), ("layer", "type")]:
        first.read([p.Relationship(p.Link.LABEL, STATIC, layer, guids[tail], guids[attribute])])
    for packet in first.restated_packets("<", marked=True):
        assert is_marked(packet)
        second.read(p.decode_records(packet[8:]))
    assert second.layer_type(layer) == "Conv2d"
    assert set(first.labels.values()) == set(second.labels.values()) == set(guids)
