"""Arm NN 23.08 aborts if its asynchronous `Execute` runs under a timeline, so the daemon turns that off."""

import signal

import pytest

import protocol as p
from profiling_daemon.daemon.runtimes.asynchronous import holds_empty_inference, may_hold_empty_inference
from protocol import extension as x
from protocol.framing import Framer
from protocol.timeline import guess_thread_id_size
from tests.peers import packets_of
from tests.recorded import EXPECTED
from tests.timelines import Player

PACKETS = packets_of("armnn-23.08-async.pipe")
OPENING, STRUCTURE, INFERENCES = PACKETS[:2], PACKETS[2:6], PACKETS[6:]


def run_of(packet):
    return p.TimelineRun(packet, [len(packet)])


def connect(fake):
    runtime = fake(process=None)
    runtime.send(OPENING[0])
    runtime.expect(p.Acknowledgement)
    runtime.send(OPENING[1])
    return runtime


def told_why(client):
    return client.expect(x.Refusal, lambda refusal: "asynchronous Execute" in refusal.reason)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("thread_id_size", [4, 8])
def test_it_is_recognised_in_every_layout(order, thread_id_size):
    records = p.decode_records(INFERENCES[0][8:], "<", 4)
    messages = p.TimelineMessages(b"".join(p.encode_record(record, order, thread_id_size) for record in records))
    data = p.encode(messages, order)
    [run] = Framer(order).feed(data)
    assert may_hold_empty_inference(data, order, thread_id_size)
    assert may_hold_empty_inference(data, order, None)
    assert holds_empty_inference(run, order)


def test_no_piece_of_a_normal_stream_is_taken_for_it():
    """A packet may end behind any record, and any packet may be the only one that arrives."""
    pieces = 0
    for name in EXPECTED:
        for packet in packets_of(name)[:60]:
            if packet[:4] == INFERENCES[0][:4] and (size := guess_thread_id_size(packet[8:], "<")):
                records = [p.encode_record(r, "<", size) for r in p.decode_records(packet[8:], "<", size)]
                for first in range(len(records)):
                    piece = p.encode(p.TimelineMessages(b"".join(records[first : first + 7])))
                    assert not holds_empty_inference(run_of(piece), "<")
                    pieces += 1
    assert pieces > 1000


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_first_inference_turns_the_timeline_off_for_good(daemon, fake, raw, number):
    client = raw(p.ActivateTimeline())
    client.sync()
    runtime = connect(fake)
    runtime.expect(p.ActivateTimeline)
    runtime.send(OPENING[1], *STRUCTURE, INFERENCES[0])
    runtime.expect(p.DeactivateTimeline)
    told_why(client)
    runtime.send(INFERENCES[1])  # it was under way

    daemon.restart(number)
    [status] = daemon.runtimes(1, state="profiled", timeline=None)
    assert "asynchronous Execute" in status["reason"]
    told_why(raw(p.ActivateTimeline(), x.FollowCounters(10_000, ())))
    runtime.selected()  # its counters are safe now
    assert len(runtime.all(p.ActivateTimeline)) == 1


def test_a_timeline_that_the_application_turned_on_is_turned_off_with_no_client(daemon, fake):
    runtime = connect(fake)
    runtime.send(*STRUCTURE, INFERENCES[0])
    runtime.expect(p.DeactivateTimeline)
    runtime.send(INFERENCES[1])
    daemon.runtimes(1, timeline=None, received_bytes=sum(map(len, PACKETS[:8])))


def test_it_is_caught_behind_many_normal_inferences(daemon, fake):
    runtime = connect(fake)
    Player(runtime).infer(500)
    daemon.runtimes(1, timeline="application")
    runtime.send(INFERENCES[0])
    runtime.expect(p.DeactivateTimeline)
