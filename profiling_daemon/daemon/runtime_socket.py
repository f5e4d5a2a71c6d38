"""Reads a runtime as seldom as is safe, and writes to it only in whole commands."""

import asyncio
import mmap
import socket
import time
from collections.abc import Callable

from profiling_daemon.daemon.pace import Pace

_PACKET_OVERHEAD = 900  # what the kernel counts for a packet beside its bytes
_OTHER_PACKETS = 8  # such as echoes, that may have taken room too
_SLOW_READ_SECONDS = 0.05

# After a pause the CPU's caches are cold, so most reads only put their bytes aside, until there is this much work.
_GATHERED_BYTES = 192 << 10
_GATHERED_SECONDS = 0.05

_SHORTEST_SLEEP = 0.00005

READ_SIZE = 1 << 19  # a read that returns less has emptied the socket
_BUFFER = mmap.mmap(-1, READ_SIZE, mmap.MAP_PRIVATE)


def would_fill(packets: int, size: int) -> bool:
    """Whether a socket that holds these is full, or nearly. What a packet weighs varies by kernel, so this tries it."""
    try:
        sender, receiver = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with sender, receiver:
            for _ in range(packets + _OTHER_PACKETS):
                sender.send(bytes(size))
    except OSError:
        return True
    return False


class RuntimeSocket:
    """`on_data` returns how many packets it found if more of their kind can wait, and 0 if not.

    Bytes for which `is_urgent` is true never wait.
    """

    def __init__(self, sock: socket.socket, on_data: Callable[[bytes], int], on_end: Callable[[], None]) -> None:
        self.sock = sock
        self.careful = True  # leave bytes in the socket until `on_data` is done, for the next daemon if we are killed
        self.resting_seconds = 0.0  # a fixed pause after each read
        self.is_urgent: Callable[[bytes], bool] = lambda _: True
        self._on_data, self._on_end = on_data, on_end
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._listening = False
        self._stopped = False
        self._pace = Pace()
        self._not_before = 0.0
        self._fill_per_byte = 0.0  # 0 while nothing can wait
        self._gathered: list[bytes] = []
        self._gathered_bytes = 0
        self._passed_on = 0.0
        self._reminder: asyncio.TimerHandle | None = None
        sock.setblocking(False)

    @property
    def closed(self) -> bool:
        return self.sock.fileno() < 0

    def start(self) -> None:
        self._wait(0)

    def stop(self) -> None:
        self._stopped = True
        self._wait(None)
        if self._reminder:
            self._reminder.cancel()

    def read(self) -> None:
        """Takes what is there, and passes everything on."""
        self._wake()
        self._pass_on()

    def _wake(self) -> None:
        if self._stopped:
            return None
        # The loop's timers count milliseconds. Waking for every packet instead would halve a busy program's speed.
        if (early := self._not_before - time.monotonic()) > _SHORTEST_SLEEP:
            time.sleep(early)
        careful = self.careful
        size = self._receive(socket.MSG_PEEK if careful else 0)
        if not size:
            self._pass_on()
            self._pace.rest()
            return self._wait(0) if size is None else self._on_end()

        now, data = time.monotonic(), _BUFFER[:size]
        self._gathered.append(data)
        self._gathered_bytes += size
        if (
            careful
            or not self._fill_per_byte
            or self._gathered_bytes >= _GATHERED_BYTES
            or now - self._passed_on >= _GATHERED_SECONDS
            or self.is_urgent(data)
        ):
            self._pass_on()
        if careful:
            self.sock.recv_into(_BUFFER, size)
        if not self._fill_per_byte:
            cost = time.monotonic() - now  # a runtime whose packets are slow to decode gets a fifth of our time at most
            return self._wait(4 * cost if cost > _SLOW_READ_SECONDS else self.resting_seconds)

        pause = self._pace.after(size * self._fill_per_byte, now)
        if pause >= 0.001:
            return self._wait(int(1000 * pause) / 1000)
        self._not_before = now + pause / 2  # so little time is in hand that a late wake-up needs most of it
        if self._gathered and not self._reminder:  # no byte may ever wake us again
            self._reminder = self._loop.call_later(_GATHERED_SECONDS, self._remind)
        return self._wait(0)

    def _pass_on(self) -> None:
        if self._gathered:
            data = b"".join(self._gathered)
            self._gathered, self._gathered_bytes, self._passed_on = [], 0, time.monotonic()
            packets = self._on_data(data)
            self._fill_per_byte = 1 + packets * _PACKET_OVERHEAD / len(data) if packets else 0

    def _remind(self) -> None:
        self._reminder = None
        self._pass_on()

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
        self._timer = self._loop.call_later(pause, self._wake) if pause else None
        if self._listening != (pause == 0):
            self._listening = pause == 0
            if self._listening:
                self._loop.add_reader(self.sock.fileno(), self._wake)
            else:
                self._loop.remove_reader(self.sock.fileno())
