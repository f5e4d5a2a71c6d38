"""Runs an async command until it ends or is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that stop a command. Under `nohup`, SIGHUP is not one."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def run(command: Coroutine[Any, Any, T], signals: list[signal.Signals] | None = None) -> T:
    """Runs a command in an event loop, and returns its result.

    Any of `signals` (by default, `stop_signals`) cancels the command and ends the process, unless
    the command has taken them over with `stop_event`.
    """
    received: list[signal.Signals] = []

    async def main() -> T:
        task = asyncio.ensure_future(command)

        def cancel(number: signal.Signals) -> None:
            received.append(number)
            task.cancel()

        for number in stop_signals() if signals is None else signals:
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        return await task

    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        return uvloop.run(main())
    except asyncio.CancelledError:
        if not received or received[-1] == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + received[-1]) from None
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def stop_event(
    duration: float | None = None, signalled: asyncio.Event | None = None
) -> asyncio.Event:
    """Returns an event that is set by a stop signal, or after `duration` seconds.

    Only a signal sets `signalled`.
    """
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()

    def on_signal() -> None:
        stop.set()
        if signalled:
            signalled.set()

    for number in stop_signals():
        loop.add_signal_handler(number, on_signal)
    if duration:
        loop.call_later(duration, stop.set)
    return stop


async def until(stop: asyncio.Event, *jobs: Callable[[], Coroutine[Any, Any, object]]) -> None:
    """Runs the jobs until `stop` is set or one of them ends, and raises what that one raised."""
    tasks = [asyncio.create_task(job()) for job in (stop.wait, *jobs)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
