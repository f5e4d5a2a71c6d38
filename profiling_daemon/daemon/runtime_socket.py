"""Reads a runtime as seldom as is safe, and writes to it only in whole commands."""

import asyncio
import mmap
import socket
import time
from collections.abc import Callable

# A runtime drops packets once the kernel holds this much for it, counting each packet's bookkeeping.
_CAPACITY = 212_992
_PACKET_OVERHEAD = 900
_SAFE_FILL = _CAPACITY / 5  # the rest is for bursts, and for a late wake-up
_LONGEST_PAUSE_MS = 4
_SLOW_READ_SECONDS = 0.05
READ_SIZE = 1 << 19  # a read that returns less has emptied the socket
_BUFFER = memoryview(mmap.mmap(-1, READ_SIZE))


class RuntimeSocket:
    """`on_data` returns how many packets it found if more of their kind can wait, and 0 if not."""

    def __init__(self, sock: socket.socket, on_data: Callable[[bytes], int], on_end: Callable[[], None]) -> None:
        self.sock = sock
        self.careful = True  # leave bytes in the socket until `on_data` is done, for the next daemon if we are killed
        self.resting_seconds = 0.0  # a fixed pause after each read
        self._on_data, self._on_end = on_data, on_end
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._listening = False
        self._stopped = False
        self._last_read = 0.0
        sock.setblocking(False)

    @property
    def closed(self) -> bool:
        return self.sock.fileno() < 0

    def start(self) -> None:
        self._wait(0)

    def stop(self) -> None:
        self._stopped = True
        self._wait(None)

    def read(self) -> None:
        if self._stopped:
            return None
        careful = self.careful
        size = self._receive(socket.MSG_PEEK if careful else 0)
        if size is None:
            return self._wait(0)
        if not size:
            return self._on_end()
        began = time.monotonic()
        packets = self._on_data(bytes(_BUFFER[:size]))
        if careful:
            self.sock.recv_into(_BUFFER, size)
        elapsed, self._last_read = began - self._last_read, began
        if packets:
            safe_ms = int(1000 * elapsed * _SAFE_FILL / (size + packets * _PACKET_OVERHEAD))
            return self._wait(min(safe_ms, _LONGEST_PAUSE_MS) / 1000)
        cost = time.monotonic() - began  # a runtime whose packets are slow to decode gets a fifth of our time at most
        return self._wait(4 * cost if cost > _SLOW_READ_SECONDS else self.resting_seconds)

    def send(self, commands: bytes, retry: Callable[[], None]) -> bool:
        """Arm NN aborts on half a command. Linux takes a write this small whole or not at all."""
        try:
            self.sock.send(commands, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            self._loop.add_writer(self.sock.fileno(), self._writable, retry)
            return False
        except OSError:  # it has gone, and reading will find that out
            pass
        return True

    def close(self) -> None:
        self.stop()
        self._loop.remove_writer(self.sock.fileno())
        self.sock.close()

    def _writable(self, retry: Callable[[], None]) -> None:
        self._loop.remove_writer(self.sock.fileno())
        retry()

    def _receive(self, flags: int) -> int | None:
        try:
            return self.sock.recv_into(_BUFFER, 0, flags)
        except BlockingIOError:
            return None
        except ConnectionError:
            return 0

    def _wait(self, pause: float | None) -> None:
        """With a pause of 0, the next byte wakes us; with None, nothing does."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(pause, self.read) if pause else None
        if self._listening != (pause == 0):
            self._listening = pause == 0
            if self._listening:
                self._loop.add_reader(self.sock.fileno(), self.read)
            else:
                self._loop.remove_reader(self.sock.fileno())
