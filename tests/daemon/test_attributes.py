"""Texts that differ for each execution pass through the daemon, and none stays in it."""

from pathlib import Path

import numpy as np
import psutil

import protocol as p
from protocol import extension as x
from protocol.vocabulary import TEXT_VALUE
from tests.daemon.sources import layer_names, layer_packet, packet_of

DIGITS = 7
TEXTS_IN_PACKET = 50
ATTRIBUTE = 99


def request_ids(first, count):
    """Packets of attributes whose texts are `first`, `first + 1` and so on, each in seven digits."""
    placeholder = "#" * DIGITS
    attribute = [p.Label(TEXT_VALUE, placeholder), p.Relationship(p.Link.DATA, 0, 5000, TEXT_VALUE, ATTRIBUTE)]
    template = np.frombuffer(packet_of(*attribute * TEXTS_IN_PACKET), np.uint8)
    packets = np.tile(template, (count // TEXTS_IN_PACKET, 1))
    digits = np.arange(first, first + count)[:, None] // 10 ** np.arange(DIGITS)[::-1] % 10
    packets[:, template == ord("#")] = (digits + ord("0")).reshape(len(packets), -1)
    return packets.tobytes()


def journal_size(daemon):
    descriptors = Path(f"/proc/{daemon.status()['keeper_pid']}/fd").iterdir()
    [journal] = [path for path in descriptors if "journal" in str(path.resolve())]
    return journal.stat().st_size


def test_a_million_distinct_texts_grow_nothing(serve, fake, raw):
    daemon = serve(config="[limits]\nflight_recorder = 1000000", warm=False)
    process = psutil.Process(daemon.process.pid)
    runtime = fake(hardware="can=marks can=monotonic")
    # A text in a packet that declares something is not remembered either.
    declarations = layer_packet("conv", marked=True)[8:] + request_ids(9_000_000, TEXTS_IN_PACKET)[8:]
    opening = p.encode(p.TimelineDirectory(8)) + p.encode(p.TimelineMessages(declarations))
    runtime.send(opening)
    sent = len(opening)

    def send_texts(first, count):
        nonlocal sent
        for start in range(first, first + count, 100_000):
            data = request_ids(start, 100_000)
            runtime.send(data)
            sent += len(data)
        daemon.runtimes(1, state="profiled", timeline_bytes=sent, malformed_packets=0)

    send_texts(0, 200_000)  # to fill the buffers that have a fixed size
    memory, journal = process.memory_info().rss, journal_size(daemon)
    send_texts(200_000, 1_000_000)

    assert journal_size(daemon) == journal
    assert process.memory_info().rss - memory < 10 << 20  # the texts' labels alone have 24 MB
    late = raw(x.FollowTimelines())
    late.sync()
    restated = [packet for run in late.all(p.TimelineRun) for packet in run.packets()]
    assert layer_names(restated) == ["conv"]
    records = [record for packet in restated for record in p.decode_records(packet[8:])]
    assert TEXT_VALUE not in [record.guid for record in records]
