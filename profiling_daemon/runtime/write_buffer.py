"""The packets that wait for room in a socket."""

import contextlib
from collections import deque
from collections.abc import Callable

# Linux takes a write this small on a Unix socket whole or not at all. The socket then always ends
# with a whole packet, which is how a restarted daemon finds its place in the stream.
_WRITE_SIZE = 32 << 10
_BEHIND_SIZE = 2 * _WRITE_SIZE


class WriteBuffer:
    """Joins packets into few writes, and keeps what the socket does not take."""

    def __init__(self) -> None:
        self._packets: deque[bytes] = deque()
        self._size = 0

    @property
    def empty(self) -> bool:
        return not self._packets

    @property
    def behind(self) -> bool:
        """Whether so much waits that nothing should be added which could be added later."""
        return self._size >= _BEHIND_SIZE

    def add(self, packets: bytes) -> None:
        self._packets.append(packets)
        self._size += len(packets)

    def write_with(self, send: Callable[[bytes], int]) -> None:
        """Writes until nothing waits or the socket is full. `send` acts as a socket's does."""
        while self._packets:
            data = self._take_one_write()
            sent = 0
            with contextlib.suppress(BlockingIOError):
                sent = send(data)
            self._size -= sent
            if sent < len(data):
                self._packets.appendleft(data[sent:])
                return

    def _take_one_write(self) -> bytes:
        parts = [self._packets.popleft()]
        size = len(parts[0])
        while self._packets and size + len(self._packets[0]) <= _WRITE_SIZE:
            parts.append(self._packets.popleft())
            size += len(parts[-1])
        return b"".join(parts)
