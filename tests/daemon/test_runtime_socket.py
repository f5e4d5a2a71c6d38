"""What becomes of the bytes that were moved into memory during a long job."""

import socket
from unittest import mock

from profiling_daemon.daemon.runtimes import runtime_socket
from profiling_daemon.daemon.runtimes.runtime_socket import RuntimeSocket

READ_BYTES = 32 << 10


async def test_rescued_bytes_are_passed_on_over_many_turns_so_that_clients_can_keep_up(monkeypatch):
    monkeypatch.setattr(runtime_socket, "lookout", mock.Mock())
    monkeypatch.setattr(runtime_socket, "_SLOW_READ_SECONDS", 3600)
    reads = [bytes([number]) * READ_BYTES for number in range(64)]
    passed_on = []
    theirs, ours = socket.socketpair()
    with theirs, ours:
        reader = RuntimeSocket(ours, lambda data: passed_on.append(data) or 0, lambda: None)
        reader.peeks = False
        reader.keep_unread = lambda _: True
        for data in reads:
            theirs.sendall(data)
            assert reader.rescue()
        turns = 1
        while not reader.catch_up():
            turns += 1
        reader.stop()
    assert passed_on == reads
    assert turns == 16
