"""`record`: saves what happens from now on, or the recent past, to a capture."""

import asyncio

from profiling_daemon.cli import loop
from profiling_daemon.cli.notices import Notices, mention_unmatched
from profiling_daemon.cli.text import say
from profiling_daemon.client.events import StreamEvent
from profiling_daemon.client.recorder import Recorder
from profiling_daemon.quantities import format_duration, format_size


async def record(
    recorder: Recorder,
    patterns: tuple[str, ...],
    period: float,
    timeline: bool,
    pid: int | None,
    duration: float | None,
) -> None:
    """Records until a stop signal, or for `duration` seconds."""
    connection = recorder.connection
    notices = Notices(connection)

    def tell(event: StreamEvent) -> None:
        for message in notices.lines(event):
            say(message)

    async with recorder:
        signalled = asyncio.Event()
        stop = loop.stop_event(signalled=signalled)
        await loop.until(stop, lambda: recorder.begin(patterns, period, timeline))
        if duration:
            asyncio.get_running_loop().call_later(duration, stop.set)
        mention_unmatched(connection, patterns, say)
        if pid and not connection.decoder.runtimes:
            say(
                f"no runtime of pid {pid} is connected yet; waiting for one. "
                "`profiling-daemon status` lists them"
            )
        say(f"recording to {recorder.writer.path}" + ("" if duration else "; Ctrl-C stops"))
        await recorder.follow(stop, tell, hurry=signalled)
    say(_saved(recorder))


async def save_past(recorder: Recorder, seconds: float) -> None:
    """Saves the flight recorder's last seconds, and tells the user how that went."""
    for message in await past(recorder, seconds):
        say(message)


async def past(recorder: Recorder, seconds: float) -> list[str]:
    """Saves the flight recorder, and returns what the user should know."""
    async with recorder:
        end = await recorder.replay(seconds)
    messages = [_saved(recorder)]
    if not end.timeline_bytes:
        pid = recorder.connection.scope.pid
        whose = f" of pid {pid}" if pid else ""
        messages.append(
            f"no timeline{whose} flowed in the last {format_duration(seconds * 1e9)}. "
            "Turn one on with `record --timeline` or `top`, "
            "or in the program: m_TimelineEnabled for Arm NN, Runtime(timeline=True) for Python"
        )
    elif end.covered_ns < round(seconds * 1e9):
        messages.append(
            f"the daemon holds only the last {format_duration(end.covered_ns)}: "
            "it started then, or limits.flight_recorder has no room for more"
        )
    return messages


def _saved(recorder: Recorder) -> str:
    return f"saved {recorder.writer.path} ({format_size(recorder.writer.size)})"
