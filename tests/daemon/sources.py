"""Runtimes' timelines and clients' queues without a daemon round them."""

import pytest

import protocol as p
from profiling_daemon.daemon.source import TimelineSource
from protocol import extension as x
from protocol.framing import MAX_DAEMON_PACKET_SIZE
from protocol.structure import Structure
from protocol.vocabulary import DECLARATIONS, Word

WORDS = {word: guid for guid, word in enumerate((Word.TYPE, Word.NAME, Word.LAYER), 100)}


def new_source(runtime_id, abilities=()):
    return TimelineSource(x.RuntimeInfo(runtime_id, 1, "name", "process", abilities=abilities), None, pytest.fail)


def packet_of(*records):
    return p.encode(p.TimelineMessages(b"".join(p.encode_record(record) for record in records)))


def timeline_packet(number):
    """About a kilobyte that declares nothing."""
    return packet_of(*[p.Entity(10_000 + number)] * 80)


def layer_packet(name, marked=False):
    layer = 1000 + 2 * sum(name.encode())
    return packet_of(
        *([DECLARATIONS] if marked else []),
        *(p.Label(guid, word) for word, guid in WORDS.items()),
        p.Entity(layer),
        p.Label(layer + 1, name),
        p.Relationship(p.Link.LABEL, 0, layer, layer + 1, WORDS[Word.NAME]),
        p.Relationship(p.Link.LABEL, 0, layer, WORDS[Word.LAYER], WORDS[Word.TYPE]),
    )


def sift(source, packet):
    return source.sift(p.TimelineRun(packet, [len(packet)]))


def declare_layer(source, name):
    source.started = True
    sift(source, layer_packet(name))


def decode(stream):
    """What a client reads: timeline messages as the bytes of each packet, and the rest decoded."""
    greeting = p.Target().send(p.Metadata(1, "daemon"))
    host = p.Host(MAX_DAEMON_PACKET_SIZE)
    list(host.receive(greeting))
    host.send(p.Acknowledgement())
    packets = []
    for packet in host.receive(stream):
        packets += packet.packets() if isinstance(packet, p.TimelineRun) else [packet]
    return packets


def drain(outbox, taken=b""):
    return decode(taken + outbox.take(1 << 30))


def layer_names(packets):
    structure = Structure()
    for packet in packets:
        if isinstance(packet, bytes):
            structure.read(p.decode_records(packet[8:]))
    return [structure.property_of(layer, Word.NAME) for layer in structure.layers]
