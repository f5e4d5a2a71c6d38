"""Saves a conversation with the daemon to a capture file."""

import asyncio
import contextlib
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from profiling_daemon.address import Address
from profiling_daemon.client.capture import CaptureWriter
from profiling_daemon.client.connection import DaemonConnection
from profiling_daemon.client.events import StreamEvent
from profiling_daemon.errors import CaptureError, DaemonUnavailableError
from protocol import extension as x
from protocol.codec import encode
from protocol.packets import ActivateTimeline

_FLUSH_SECONDS = 0.5  # what a recorder that is killed loses, at most
_HURRIED_SECONDS = 3  # how long a recorder waits for the daemon's backlog, after a signal
_LONGEST_COMMAND = 4096  # characters; a glob can make megabytes of arguments


class Recorder:
    """A connection whose whole stream goes to a file.

    Use it with `async with`. Leaving the block without an error marks the file as whole.
    """

    def __init__(
        self, path: Path, force: bool, address: Address | None, tls: Path | None, scope: x.Scope
    ) -> None:
        self.writer = CaptureWriter(path, force)
        self.connection = DaemonConnection(address, tls, scope, tap=self.writer.write)

    async def __aenter__(self) -> Self:
        await self.connection.__aenter__()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self.connection.__aexit__()
        with contextlib.closing(self.writer):
            if error_type is None:
                self.writer.finish()
            elif self.writer.is_draft and not issubclass(error_type, CaptureError):
                # After a `CaptureError` the draft stays, since the message says where it is.
                self.writer.discard()

    def save_command(self, command: Sequence[str]) -> None:
        """Puts a command line into the file. The daemon, and so its other clients, never see it."""
        text = shlex.join(command)
        if len(text) > _LONGEST_COMMAND:
            text = text[: _LONGEST_COMMAND - 1] + "…"
        self.writer.write(encode(x.CommandLine(text)))

    async def begin(self, patterns: tuple[str, ...], period: float, activate: bool) -> None:
        """Makes the file, so that a bad path fails before anything is on, and then subscribes."""
        self.writer.flush()
        await subscribe(self.connection, patterns, period, activate)

    async def replay(self, seconds: float) -> x.ReplayEnd:
        """Saves the last `seconds` that the daemon's flight recorder holds."""
        duration_ns = min(round(seconds * 1e9), 2**63)
        end = await self.connection.ask(x.ReplayRequest(duration_ns))
        assert isinstance(end, x.ReplayEnd)
        return end

    async def follow(
        self,
        stop: asyncio.Event,
        on_event: Callable[[StreamEvent], None],
        hurry: asyncio.Event | None = None,
    ) -> None:
        """Records until `stop` is set, and then the backlog, which `hurry` cuts short."""

        async def read() -> None:
            async for event in self.connection:
                on_event(event)

        reading = asyncio.create_task(read())
        stopping = asyncio.create_task(stop.wait())
        try:
            while not (reading.done() or stopping.done()):
                await asyncio.wait(
                    [reading, stopping], timeout=_FLUSH_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                self.writer.flush()
            if reading.done():
                reading.result()
            await take_backlog(self.connection, hurry or asyncio.Event())
        finally:
            reading.cancel()
            stopping.cancel()
        while self.connection.events:
            on_event(self.connection.events.popleft())


async def subscribe(
    connection: DaemonConnection, patterns: tuple[str, ...], period: float, activate: bool
) -> None:
    """Subscribes to counters and timelines, and returns once the daemon has acted on that.

    With `activate`, timelines are turned on. Without it, those that flow are followed.
    """
    connection.subscribe(ActivateTimeline() if activate else x.FollowTimelines())
    connection.watch(patterns, period)
    await connection.ask(x.SyncRequest())


async def take_backlog(connection: DaemonConnection, hurry: asyncio.Event) -> None:
    """Reads all that the daemon still holds for us.

    On a slow link that can take minutes. Once `hurry` is set it gets a few seconds, and the rest
    is a gap.
    """

    async def sync() -> None:
        with contextlib.suppress(DaemonUnavailableError):  # the file then ends with a gap
            await connection.ask(x.SyncRequest())

    async def lose_patience() -> None:
        await hurry.wait()
        await asyncio.sleep(_HURRIED_SECONDS)

    syncing = asyncio.create_task(sync())
    waiting = asyncio.create_task(lose_patience())
    try:
        await asyncio.wait([syncing, waiting], return_when=asyncio.FIRST_COMPLETED)
        if syncing.done():
            syncing.result()
        else:
            connection.abandon(
                "a signal stopped the recording before the daemon had sent all that it held"
            )
    finally:
        syncing.cancel()
        waiting.cancel()
