"""A conversation with the daemon, which outlasts its sockets: handshake, requests and reconnection.

There is no task in the background. Whoever awaits an event or an answer reads the socket, under a
lock, and sorts what arrives: an answer goes to the oldest request that waits, and anything else
joins `events`. So a caller that stops reading holds the daemon back, and nothing piles up here.

When the socket is lost, the requests that wait fail, and a `Gap` joins the events. Iterating then
dials the same address again, with back-off. On success it repeats the subscriptions, and a
`Reconnected` joins the events.
"""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from profiling_daemon.address import TLS_VARIABLE, Address
from profiling_daemon.client.dial import Streams, candidates, dial, explain_silence
from profiling_daemon.client.events import Reconnected, StreamEvent
from profiling_daemon.client.stream import Decoder
from profiling_daemon.errors import DaemonUnavailableError, HungUpError
from protocol import extension as x
from protocol import packets as p
from protocol.codec import encode
from protocol.errors import PeerError

_PATIENCE_SECONDS = 15
_FIRST_RETRY_SECONDS = 0.05
# Well within the 5 s for which a restarted daemon keeps a timeline on, for its client to return.
_LONGEST_RETRY_SECONDS = 1.0
_ANSWER_TYPES: dict[type, type] = {
    x.StatusRequest: x.Status,
    x.SyncRequest: x.Clock,
    x.ReplayRequest: x.ReplayEnd,
}


@dataclass(frozen=True, slots=True)
class _PendingRequest:
    answer_type: type
    answer: asyncio.Future[StreamEvent | None]  # None if the socket is lost first


class DaemonConnection:
    """Asks the daemon questions, subscribes, and iterates over the events that follow.

    `tap` is given the bytes of every packet, and of a `Gap` wherever the socket was lost.
    """

    address: Address  # where the daemon was found, once `open` has found it

    def __init__(
        self,
        address: Address | str | None,
        tls: str | os.PathLike[str] | None = None,
        scope: x.Scope | None = None,
        reconnect: bool = True,
        tap: Callable[[bytes], None] | None = None,
    ) -> None:
        tls = tls or os.environ.get(TLS_VARIABLE)
        self.decoder = Decoder(tap)
        self.events: deque[StreamEvent] = deque()  # read, and not yet taken
        self.scope = scope or x.Scope()
        self._addresses = candidates(address)
        self._tls = Path(tls) if tls else None
        self._reconnects = reconnect
        self._tap = tap
        self._streams: Streams | None = None
        self._subscriptions: dict[type, p.Packet] = {}  # the latest of each kind
        self._pending: deque[_PendingRequest] = deque()  # the daemon answers in order
        self._reading = asyncio.Lock()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._why_ended = ""  # of the last socket, in the daemon's words or ours
        self._closed = False

    async def __aenter__(self) -> Self:
        if not self.connected:
            await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        self._hang_up()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        while not self.events:
            if self._closed:
                raise StopAsyncIteration
            if self.connected:
                await self._read_unless(lambda: bool(self.events))
            elif self._reconnects:
                await self._wait_and_retry()
            else:
                raise self._lost_error()
        return self.events.popleft()

    @property
    def connected(self) -> bool:
        return self._streams is not None

    @property
    def closed(self) -> bool:
        """Whether we have hung up for good."""
        return self._closed

    async def open(self) -> None:
        """Connects, and returns once the daemon has greeted us. Raises `DaemonUnavailableError`."""
        self.decoder.reconnect()
        self._why_ended = ""
        streams = None
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                self.address, streams = await dial(self._addresses, self._tls)
                await self._shake_hands(streams)
            self._streams = streams
        except TimeoutError:
            where = self.address if streams else self._addresses[-1]
            message = f"{where} did not answer in time. Is that the socket for clients?"
            raise DaemonUnavailableError(message) from None
        except PeerError as error:
            message = f"{self.address} is not a profiling daemon: {error}"
            raise DaemonUnavailableError(message) from None
        finally:
            if streams and streams is not self._streams:
                streams.abort()
        self._addresses = [self.address]  # another daemon would have other runtimes
        for command in self._subscriptions.values():
            self._send(command)

    def abandon(self, cause: str) -> None:
        """Hangs up for good, and marks what was still on its way as a gap."""
        self._closed = True
        if self.connected:
            self._break_off(cause)

    def watch(self, patterns: tuple[str, ...], period: float) -> None:
        """Subscribes to the counters that match a pattern, sampled every `period` seconds."""
        period_us = round(period * 1e6)
        if not 1 <= period_us <= p.MAX_VALUE:
            raise ValueError(
                f"a period of {period} s is out of range: PIPE allows 1 µs to 71 minutes"
            )
        self.subscribe(x.FollowCounters(period_us, patterns))

    def subscribe(self, command: x.FollowCounters | x.FollowTimelines | p.ActivateTimeline) -> None:
        """Sends a command, now and after each reconnection. It replaces the last of its kind."""
        if not self._subscriptions:
            self.events += self.decoder.runtimes.values()  # events start with who is present
        self._subscriptions[type(command)] = command
        self._send(command)

    async def status(self) -> dict[str, Any]:
        answer = await self.ask(x.StatusRequest())
        assert isinstance(answer, x.Status)
        return answer.document

    async def ask(self, request: x.StatusRequest | x.SyncRequest | x.ReplayRequest) -> StreamEvent:
        """Returns the daemon's answer to a request. What arrives meanwhile waits in `events`."""
        if not self.connected:
            await self._reopen()
        answer: asyncio.Future[StreamEvent | None] = asyncio.get_running_loop().create_future()
        self._pending.append(_PendingRequest(_ANSWER_TYPES[type(request)], answer))
        self._send(request)
        while not answer.done():
            position_before = self.decoder.position
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._read_unless(answer.done)
            except TimeoutError:
                if self.decoder.position == position_before:  # or else another task was reading
                    self._lose(f"it did not answer in {_PATIENCE_SECONDS} s")
        result = answer.result()
        if result is None:
            raise self._lost_error()
        return result

    async def _wait_and_retry(self) -> None:
        await asyncio.sleep(self._retry_seconds)
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        with contextlib.suppress(DaemonUnavailableError):
            await self._reopen()

    async def _reopen(self) -> None:
        async with self._reading:
            if self._closed or not self._reconnects:
                raise self._lost_error()
            if not self.connected:
                await self.open()
                self._retry_seconds = _FIRST_RETRY_SECONDS
                self._queue(Reconnected())

    async def _shake_hands(self, streams: Streams) -> None:
        # We speak first, so that a TLS listener or a stranger hangs up instead of waiting for us.
        opening = [x.Hello(), self.scope, p.Acknowledgement()]
        streams.write(b"".join(map(encode, opening)))
        while not self.decoder.greeted:
            data = await streams.read()
            if not data:
                raise HungUpError(self._explain_hang_up())
            self._sort_arrivals(data)
            metadata = self.decoder.metadata
            if metadata and metadata.info != x.DAEMON_INFO:
                raise PeerError(f"it calls itself {metadata.info!r}")

    def _explain_hang_up(self) -> str:
        if self.decoder.metadata:
            return f"{self.address} turned us away: {self._why_ended or 'it hung up'}"
        return explain_silence(self.address, self._tls)

    async def _read_unless(self, satisfied: Callable[[], bool]) -> None:
        """Reads once, unless the task that had the lock before us read what we are waiting for."""
        async with self._reading:
            streams = self._streams
            if streams is None or satisfied():
                return
            data = await streams.read()
            if not data:
                self._lose(self._why_ended or "it hung up")
            elif streams is self._streams:  # or else we hung up while waiting
                try:
                    self._sort_arrivals(data)
                except PeerError as error:
                    self._lose(f"its stream cannot be followed: {error}")

    def _sort_arrivals(self, data: bytes) -> None:
        for event in self.decoder.feed(data):
            if self._pending and isinstance(event, self._pending[0].answer_type):
                self._pending.popleft().answer.set_result(event)
            elif isinstance(event, x.Goodbye):
                self._why_ended = event.reason
            elif not isinstance(event, x.Clock | x.Machine):
                self._queue(event)

    def _queue(self, event: StreamEvent) -> None:
        if self._subscriptions:  # or else nobody is iterating, and events would pile up
            self.events.append(event)

    def _send(self, command: p.Packet) -> None:
        if self._streams:
            self._streams.write(encode(command))

    def _lose(self, cause: str) -> None:
        if self.connected:
            self._why_ended = cause
            self._break_off(f"the connection to the daemon was lost: {cause}")

    def _break_off(self, cause: str) -> None:
        """Hangs up, and puts a gap in the events and in the tap's stream."""
        self._hang_up()
        gap = x.Gap(0, cause)
        self.events += self.decoder.table.settle()
        self._queue(gap)
        if self._tap:
            self._tap(encode(gap))

    def _hang_up(self) -> None:
        if self._streams:
            self._streams.abort()
        self._streams = None
        while self._pending:
            self._pending.popleft().answer.set_result(None)

    def _lost_error(self) -> DaemonUnavailableError:
        cause = self._why_ended or "the client is closed"
        return DaemonUnavailableError(f"lost the daemon at {self.address}: {cause}")
