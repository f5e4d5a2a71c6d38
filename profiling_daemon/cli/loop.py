"""Runs an async command until it ends or is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def stop_signals() -> list[signal.Signals]:
    """`nohup` is obeyed."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] + ([] if ignored else [signal.SIGHUP])


def run(command: Coroutine[Any, Any, T], signals: list[signal.Signals] | None = None) -> T:
    """A signal abandons the command, unless it has called `stop_event`. `signals` are by default `stop_signals`."""

    async def main() -> T:
        task = asyncio.ensure_future(command)
        for number in stop_signals() if signals is None else signals:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel, number)
        return await task

    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        return uvloop.run(main())
    except asyncio.CancelledError as cancelled:
        if not cancelled.args or cancelled.args[0] == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + int(cancelled.args[0])) from None
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def stop_event(
    duration: float | None = None, signalled: asyncio.Event | None = None
) -> asyncio.Event:
    """From now on, a signal or the end of the duration sets this event. Only a signal sets `signalled`."""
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
