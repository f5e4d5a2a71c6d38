import asyncio
import os
import signal

import pytest

import profiling_daemon as pd
import protocol as p
from tests.peers import directory
from tests.waiting import TIMEOUT


async def following(client, kind):
    async with asyncio.timeout(TIMEOUT):
        while not isinstance(event := await anext(client), kind):
            pass
    return event


async def test_samples_have_names_units_multipliers_and_rates(daemon, fake):
    runtime = fake()
    runtime.send(directory("Energy", units="joules", multiplier=0.001))
    async with pd.connect() as client:
        client.watch("*/energy", period=0.01)
        await asyncio.to_thread(runtime.selected)
        runtime.count(9)
        first = await following(client, pd.Sample)
        runtime.count(500)
        second = await following(client, pd.Sample)
        assert [info.pid for info in client.runtimes] == [os.getpid()]
        assert (await client.status())["pid"] == daemon.process.pid
    assert (first.counter.name, first.counter.units, first.value, first.rate) == ("Energy", "joules", 0.009, None)
    assert second.rate == pytest.approx(0.5e9 / (second.timestamp_ns - first.timestamp_ns))


async def test_a_sum_past_32_bits_is_one_sample(daemon, fake):
    runtime = fake("Cycles")
    async with pd.connect() as client:
        client.watch("cycles", period=0.01)
        await asyncio.to_thread(runtime.selected)
        runtime.send(p.PeriodicCapture(0, ((0, 2**32 - 1), (0, 2**32 - 1), (0, 5))))
        assert (await following(client, pd.Sample)).value == 2**33 + 3


async def test_it_reconnects_marks_the_gap_and_keeps_its_selection(daemon, fake):
    runtime = fake("Frames")
    async with pd.connect() as client:
        client.watch("frames", period=0.01)
        await asyncio.to_thread(runtime.selected)
        runtime.count(5)
        before = await following(client, pd.Sample)
        daemon.stop(signal.SIGKILL)
        assert "connection to the daemon was lost" in (await following(client, pd.Gap)).cause
        assert not client.connected
        daemon.start()
        await following(client, pd.Reconnected)
        await asyncio.to_thread(runtime.selected)
        runtime.count(2)
        after = await following(client, pd.Sample)
    assert (after.counter, after.value, after.rate) == (before.counter, 2, None)


async def test_without_reconnection_a_lost_daemon_raises(daemon):
    async with pd.connect(reconnect=False) as client:
        client.watch()
        daemon.stop()
        with pytest.raises(pd.DaemonUnavailableError, match="lost the daemon"):
            await following(client, pd.Reconnected)


async def test_no_daemon_raises_with_advice():
    with pytest.raises(pd.DaemonUnavailableError, match="Start one with `profiling-daemon serve`"):
        async with pd.connect():
            pass
