"""The library's two ways of writing to a socket."""

import socket

import pytest

from profiling_daemon.runtime.sockets import OwnSocket
from profiling_daemon.runtime.write_buffer import WriteBuffer

PACKET_SIZE = 3000


@pytest.fixture(params=["send", "send_keeping_lock"])
def send_and_peer(request):
    ours, peer = socket.socketpair()
    own = OwnSocket(ours)
    with peer:
        yield getattr(own, request.param), peer
    own.close()


def test_a_full_socket_holds_whole_packets_and_the_rest_follow_in_order(send_and_peer):
    send, peer = send_and_peer
    packets = [bytes([number % 256]) * PACKET_SIZE for number in range(1000)]
    buffer = WriteBuffer()
    for packet in packets:
        buffer.add(packet)
    reads = []
    while not buffer.empty:
        buffer.write_with(send)
        reads.append(peer.recv(len(packets) * PACKET_SIZE))
    assert len(reads) > 1
    assert {len(data) % PACKET_SIZE for data in reads} == {0}
    assert b"".join(reads) == b"".join(packets)
    assert not buffer.behind


def test_writing_to_a_host_that_has_gone_raises(send_and_peer):
    send, peer = send_and_peer
    peer.close()
    with pytest.raises(BrokenPipeError):
        send(b"late")
