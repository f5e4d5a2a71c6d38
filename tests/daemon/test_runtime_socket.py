"""What becomes of the bytes that were moved into memory during a long job. The test stands in for the timer signal."""

import asyncio
import select
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from profiling_daemon.daemon import lookout as lookouts
from profiling_daemon.daemon.runtimes import runtime_socket

READS = [bytes([number]) * (32 << 10) for number in range(64)]


@pytest.fixture
async def backlog(monkeypatch):
    """A socket from which 2 MiB have been rescued, in a turn of the loop that is about to end."""
    lookout = lookouts.Lookout()
    monkeypatch.setattr(lookouts, "signal", mock.Mock())
    monkeypatch.setattr(runtime_socket, "lookout", lookout)
    monkeypatch.setattr(runtime_socket, "_SLOW_READ_SECONDS", 3600)
    theirs, ours = socket.socketpair()
    turns = [[]]

    def fill():
        lookout.watch()
        for data in READS:
            theirs.sendall(data)
            lookout._interrupt()

    with theirs, ours, lookout.on_duty(after_turn=lambda: turns.append([])):
        reader = runtime_socket.RuntimeSocket(ours, lambda data: turns[-1].append(data) or 0, lambda: None)
        reader.peeks = False
        reader.keep_unread = lambda _: True
        reader.start()
        yield SimpleNamespace(theirs=theirs, ours=ours, turns=turns, fill=fill)
        reader.stop()


async def test_they_are_passed_on_over_many_turns_so_that_clients_can_keep_up(backlog):
    backlog.fill()
    for _ in READS:
        await asyncio.sleep(0)
    assert [data for turn in backlog.turns for data in turn] == READS
    assert max(map(len, backlog.turns)) == 4


async def test_the_socket_is_kept_empty_meanwhile(backlog):
    backlog.fill()
    backlog.theirs.sendall(b"newer")
    await asyncio.sleep(0)
    assert 0 < sum(map(len, backlog.turns)) < len(READS)
    assert select.select([backlog.ours], [], [], 0) == ([], [], [])
