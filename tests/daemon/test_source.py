"""Which packets the daemon decodes, and how it says their structure again."""

from protocol.sifting import is_marked
from tests.daemon.sources import decode, layer_names, layer_packet, new_source, sift, timeline_packet


def test_a_producer_that_marks_is_taken_at_its_word_and_restated_with_marks():
    source = new_source(1, abilities=("marks",))
    marked = layer_packet("conv", marked=True)
    assert sift(source, marked) == marked
    assert sift(source, layer_packet("looks like one")) == b""
    assert sift(source, timeline_packet(1)) == b""
    restated = decode(source.restated())
    assert layer_names(restated) == ["conv"]
    assert all(map(is_marked, restated))


def test_other_producers_are_searched_and_the_packets_behind_a_find_are_picked_too():
    source = new_source(1)
    assert sift(source, timeline_packet(1)) == b""
    assert sift(source, layer_packet("conv")) == layer_packet("conv")
    assert sift(source, timeline_packet(2)) == timeline_packet(2)
    restated = decode(source.restated())
    assert layer_names(restated) == ["conv"]
    assert not any(map(is_marked, restated))
