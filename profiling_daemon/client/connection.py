"""A conversation with the daemon: handshake, requests, and reconnection with back-off."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from profiling_daemon.address import TLS_VARIABLE, Address
from profiling_daemon.client.dial import READ_SIZE, Streams, candidates, dial, explain_silence
from profiling_daemon.client.events import Reconnected, StreamEvent
from profiling_daemon.client.stream import Decoder
from profiling_daemon.errors import DaemonUnavailableError
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.errors import PeerError

_PATIENCE_SECONDS = 15
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = (
    1.0  # the daemon keeps a timeline on for 5 s after a restart, for its client to return
)
_ANSWERS: dict[type, type] = {
    x.StatusRequest: x.Status,
    x.SyncRequest: x.Clock,
    x.ReplayRequest: x.ReplayEnd,
}


class DaemonConnection:
    """It outlasts its connections, and reads only while someone awaits it."""

    address: Address

    def __init__(
        self,
        address: Address | str | None,
        tls: str | os.PathLike[str] | None = None,
        scope: x.Scope | None = None,
        reconnect: bool = True,
        tap: Callable[[bytes], None] | None = None,
    ) -> None:
        self.decoder = Decoder(tap)
        self.events: deque[StreamEvent] = deque()
        self.hung_up = False  # in the last handshake, as a daemon does that is stopping
        self._addresses = candidates(address)
        self._tls = Path(directory) if (directory := tls or os.environ.get(TLS_VARIABLE)) else None
        self.scope = scope or x.Scope()
        self._reconnects = reconnect
        self._tap = tap
        self._streams: Streams | None = None
        self._standing: dict[type, p.Packet] = {}  # said again on every connection
        self._awaited: deque[tuple[type, asyncio.Future[StreamEvent | None]]] = deque()
        self._reading = asyncio.Lock()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._farewell = ""
        self._closed = False

    async def __aenter__(self) -> Self:
        if not self.connected:
            await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        self._hang_up()

    @property
    def connected(self) -> bool:
        return self._streams is not None

    def abandon(self, cause: str) -> None:
        """Hangs up for good, and marks what was still on its way as a gap."""
        self._closed = True
        if self.connected:
            self._break_off(cause)

    @property
    def closed(self) -> bool:
        return self._closed

    def watch(self, patterns: tuple[str, ...], period: float) -> None:
        if not 1 <= round(period * 1e6) <= p.MAX_VALUE:
            raise ValueError(
                f"a period of {period} s is out of range: PIPE allows 1 µs to 71 minutes"
            )
        self.subscribe(x.FollowCounters(round(period * 1e6), patterns))

    def subscribe(self, command: x.FollowCounters | x.FollowTimelines | p.ActivateTimeline) -> None:
        if not self._standing:
            self.events += self.decoder.runtimes.values()
        self._standing[type(command)] = command
        self._send(command)

    async def status(self) -> dict[str, Any]:
        answer = await self.ask(x.StatusRequest())
        assert isinstance(answer, x.Status)
        return answer.document

    async def ask(self, request: x.StatusRequest | x.SyncRequest | x.ReplayRequest) -> StreamEvent:
        """What arrives meanwhile waits in `events`."""
        if not self.connected:
            async with self._reading:
                await self._reopen()
        answer: asyncio.Future[StreamEvent | None] = asyncio.get_running_loop().create_future()
        self._awaited.append((_ANSWERS[type(request)], answer))
        self._send(request)
        while not answer.done():
            position = self.decoder.position
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._read_unless(answer.done)
            except TimeoutError:
                if position == self.decoder.position:
                    self._lose(f"it did not answer in {_PATIENCE_SECONDS} s")
        if (result := answer.result()) is None:
            raise self._lost()
        return result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        while not self.events:
            if self._closed:
                raise StopAsyncIteration
            if self.connected:
                await self._read_unless(lambda: bool(self.events))
            elif not self._reconnects:
                raise self._lost()
            else:
                await asyncio.sleep(self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
                async with self._reading:
                    with contextlib.suppress(DaemonUnavailableError):
                        await self._reopen()
        return self.events.popleft()

    async def _reopen(self) -> None:
        if self._closed or not self._reconnects:
            raise self._lost()
        if not self.connected:
            await self.open()
            self._retry_seconds = _FIRST_RETRY_SECONDS
            self._queue(Reconnected())

    async def open(self) -> None:
        self.decoder.reconnect()
        self._farewell, self.hung_up, streams = "", False, None
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                self.address, streams = await dial(self._addresses, self._tls)
                await self._shake_hands(*streams)
            self._streams, streams = streams, None
        except TimeoutError:
            where = self.address if streams else self._addresses[-1]
            raise DaemonUnavailableError(
                f"{where} did not answer in time. Is that the socket for clients?"
            ) from None
        except PeerError as error:
            raise DaemonUnavailableError(
                f"{self.address} is not a profiling daemon: {error}"
            ) from None
        finally:
            if streams:
                streams[1].transport.abort()
        self._addresses = [self.address]  # another daemon would have other runtimes
        for command in self._standing.values():
            self._send(command)

    async def _shake_hands(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """We speak first, so that a TLS listener or a stranger hangs up at once instead of waiting for us."""
        writer.write(b"".join(map(encode, [x.Hello(), self.scope, p.Acknowledgement()])))
        while not self.decoder.greeted:
            if not (data := await _read(reader)):
                self.hung_up = True
                if self.decoder.metadata:
                    raise DaemonUnavailableError(
                        f"{self.address} turned us away: {self._farewell or 'it hung up'}"
                    )
                raise DaemonUnavailableError(explain_silence(self.address, self._tls))
            self._take(data)
            if (metadata := self.decoder.metadata) and metadata.info != x.DAEMON_INFO:
                raise PeerError(f"it calls itself {metadata.info!r}")

    async def _read_unless(self, satisfied: Callable[[], bool]) -> None:
        async with self._reading:
            if (streams := self._streams) and not satisfied():
                data = await _read(streams[0])
                try:
                    self._take(data if streams is self._streams else b"")
                except PeerError as error:
                    self._farewell, data = f"its stream cannot be followed: {error}", b""
                if not data:
                    self._lose(self._farewell or "it hung up")

    def _take(self, data: bytes) -> None:
        for event in self.decoder.feed(data):
            if self._awaited and isinstance(event, self._awaited[0][0]):
                self._awaited.popleft()[1].set_result(event)
            elif isinstance(event, x.Goodbye):
                self._farewell = event.reason
            elif not isinstance(event, x.Clock):
                self._queue(event)

    def _queue(self, event: StreamEvent) -> None:
        if self._standing:  # or else nobody is iterating, and they would pile up
            self.events.append(event)

    def _send(self, command: p.Packet) -> None:
        if self._streams and not self._streams[1].is_closing():
            self._streams[1].write(encode(command))

    def _lose(self, cause: str) -> None:
        if self._streams:
            self._farewell = cause
            self._break_off(f"the connection to the daemon was lost: {cause}")

    def _break_off(self, cause: str) -> None:
        self._hang_up()
        gap = x.Gap(0, cause)
        self.events += self.decoder.table.settle()
        self._queue(gap)
        if self._tap:
            self._tap(encode(gap))

    def _lost(self) -> DaemonUnavailableError:
        return DaemonUnavailableError(
            f"lost the daemon at {self.address}: {self._farewell or 'the client is closed'}"
        )

    def _hang_up(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None
        while self._awaited:
            self._awaited.popleft()[1].set_result(None)


async def _read(reader: asyncio.StreamReader) -> bytes:
    try:
        return await reader.read(READ_SIZE)
    except OSError:
        return b""
