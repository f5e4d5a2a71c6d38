"""The lifecycle's timer, on the daemon's own kind of loop."""

import asyncio

import pytest
import uvloop

from profiling_daemon.daemon.runtimes.driver import Driver
from profiling_daemon.daemon.runtimes.events import Admitted, GiveUpWaiting, Signal
from profiling_daemon.daemon.runtimes.lifecycle import Lifecycle
from protocol.producer import Producer
from tests.waiting import TIMEOUT


def waiting_driver(seconds_left, effects):
    deadline = asyncio.get_running_loop().time() + seconds_left
    lifecycle = Lifecycle(deadline, returning=False, counters_with_timeline=False)
    driver = Driver(lifecycle, effects.put_nowait, read=lambda: None)
    driver.start_timers()
    return driver


@pytest.mark.parametrize("seconds_left", [-1, 0, 0.0001, 0.01])
def test_an_event_may_come_when_the_timer_is_all_but_due(seconds_left):
    async def first_effect():
        effects = asyncio.Queue()
        waiting_driver(seconds_left, effects).tell(Signal.SOCKET_WRITABLE)
        return await asyncio.wait_for(effects.get(), TIMEOUT)

    assert uvloop.run(first_effect()) == GiveUpWaiting(may_hang_up=True)


def test_an_overdue_timer_does_not_expire_once_it_is_no_longer_wanted():
    async def all_effects():
        effects = asyncio.Queue()
        waiting_driver(-1, effects).tell(Admitted(Producer()))
        await asyncio.sleep(0)
        return [effects.get_nowait() for _ in range(effects.qsize())]

    effects = uvloop.run(all_effects())
    assert effects
    assert GiveUpWaiting(may_hang_up=True) not in effects
