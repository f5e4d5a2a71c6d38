"""Reads a runtime as seldom as is safe, and writes to it only in whole commands."""

import asyncio
import mmap
import socket
import time
from collections import deque
from collections.abc import Callable

from profiling_daemon.daemon.lookout import lookout
from profiling_daemon.daemon.runtimes.pace import Pace

_PACKET_OVERHEAD = 900  # what the kernel counts for a packet beside its bytes
_OTHER_PACKETS = 8  # such as echoes, that may have taken room too
_SLOW_READ_SECONDS = 0.05

# After a pause the CPU's caches are cold, so most reads only put their bytes aside, until there is this much work.
_GATHERED_BYTES = 192 << 10
_GATHERED_SECONDS = 0.05

_SHORTEST_SLEEP = 0.00005

# What may wait in memory for a long job to end. Past it, bytes stay in the socket.
_RESCUED_BYTES = 8 << 20  # over a second of 5,000 inferences a second
_RESCUED_BYTES_IN_ALL = 32 << 20

READ_SIZE = 1 << 19  # a read that returns less has emptied the socket
_BUFFER = mmap.mmap(-1, READ_SIZE, mmap.MAP_PRIVATE)
_RESCUE_BUFFER = mmap.mmap(
    -1, READ_SIZE, mmap.MAP_PRIVATE
)  # a rescue may interrupt another socket's read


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

    Bytes for which `is_urgent` is true never wait, unless the loop is busy. Then `keep_unread` must save them for the
    next daemon before they leave the socket, or return False. It is given no bytes once all have been passed on.
    The lookout's signal handler calls both, so they must change nothing that another job uses.
    """

    _rescued_bytes_in_all = 0

    def __init__(
        self, sock: socket.socket, on_data: Callable[[bytes], int], on_end: Callable[[], None]
    ) -> None:
        self.sock = sock
        self.peeks = True  # leave bytes in the socket until `on_data` is done, for the next daemon if we are killed
        self.resting_seconds = 0.0  # a fixed pause after each read
        self.is_urgent: Callable[[bytes], bool] = lambda _: True
        self.keep_unread: Callable[[bytes], bool] = lambda _: False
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
        self._resting = False
        self._rescued: deque[bytes] = (
            deque()
        )  # newer than what is gathered, and older than what the socket holds
        self._rescued_bytes = 0
        self._keeping = False  # what is rescued goes to `keep_unread` too
        self._peeked = 0  # bytes that are being passed on, and are still in the socket
        self._reading = False  # a rescue now would disturb the order of bytes, or the fields above
        sock.setblocking(False)
        lookout.watch()  # taking a runtime back means reading its journal

    @property
    def closed(self) -> bool:
        return self.sock.fileno() < 0

    def start(self) -> None:
        lookout.add(self.sock.fileno(), self)
        self._wait(0)

    def stop(self) -> None:
        lookout.discard(self.sock.fileno())
        self._stopped = True
        self._wait(None)
        if self._reminder:
            self._reminder.cancel()
        while self._rescued:
            self._take()

    def read(self) -> None:
        """Takes what is there, and passes everything on."""
        for _ in range(len(self._rescued) + 1):  # the last one takes what the socket holds now
            self._wake()
        self._pass_on()

    def rescue(self) -> bool:
        """Moves the socket's bytes into memory, in the middle of any other code. Says whether there were any."""
        is_full = (
            self._rescued_bytes >= _RESCUED_BYTES
            or RuntimeSocket._rescued_bytes_in_all >= _RESCUED_BYTES_IN_ALL
        )
        if self._reading or self._resting or is_full:
            return False
        try:
            size = self.sock.recv_into(_RESCUE_BUFFER, 0, socket.MSG_PEEK)
            if size <= self._peeked:
                return False
            data = _RESCUE_BUFFER[:size]
            if self._keeping or self.peeks or self.is_urgent(data):
                if not self.keep_unread(data):
                    return False
                self._keeping = True
            self.sock.recv_into(_RESCUE_BUFFER, size)
        except OSError:  # the loop's own read will find out why
            return False
        self._rescued.append(data[self._peeked :])
        self._count_rescued(size - self._peeked)
        self._peeked = 0
        return True

    def catch_up(self) -> bool:
        """Passes on what was rescued, read by read, and says whether that was all of it."""
        for _ in range(len(self._rescued)):
            if not self._resting:
                self._wake()
        return not self._rescued

    def _wake(self) -> None:
        if self._stopped:
            return None
        # The loop's timers count milliseconds. Waking for every packet instead would halve a busy program's speed.
        if (early := self._not_before - time.monotonic()) > _SHORTEST_SLEEP and not self._rescued:
            time.sleep(early)
        self._resting = False
        data, was_rescued = self._take()
        if not data:
            self._pass_on()
            self._pace.rest()
            if data is None:
                return self._wait(0)
            lookout.watch()
            return self._on_end()

        now, size = time.monotonic(), len(data)
        self._gathered.append(data)
        self._gathered_bytes += size
        if (
            self.peeks
            or self._keeping
            or not self._fill_per_byte
            or self._gathered_bytes >= _GATHERED_BYTES
            or now - self._passed_on >= _GATHERED_SECONDS
            or self.is_urgent(data)
        ):
            self._pass_on()
        if self._peeked or (self._keeping and not self._gathered):
            self._release()
        if not self._fill_per_byte:
            cost = (
                time.monotonic() - now
            )  # a runtime whose packets are slow to decode gets a fifth of our time at most
            rest = 4 * cost if cost > _SLOW_READ_SECONDS else self.resting_seconds
            self._resting = rest > 0
            return self._wait(rest)

        fill = size * self._fill_per_byte
        pause = self._pace.after_rescue(fill) if was_rescued else self._pace.after(fill, now)
        if pause >= 0.001:
            return self._wait(int(1000 * pause) / 1000)
        self._not_before = (
            now + pause / 2
        )  # so little time is in hand that a late wake-up needs most of it
        if self._gathered and not self._reminder:  # no byte may ever wake us again
            self._reminder = self._loop.call_later(_GATHERED_SECONDS, self._remind)
        return self._wait(0)

    def _pass_on(self) -> None:
        if self._gathered:
            lookout.watch()
            data = b"".join(self._gathered)
            self._gathered, self._gathered_bytes, self._passed_on = [], 0, time.monotonic()
            packets = self._on_data(data)
            can_wait = packets and not self.peeks
            self._fill_per_byte = 1 + packets * _PACKET_OVERHEAD / len(data) if can_wait else 0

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

    def _take(self) -> tuple[bytes | None, bool]:
        """The oldest unread bytes, and whether they were rescued. They are None for now, and empty for good."""
        self._reading = True
        try:
            if self._rescued:
                self._count_rescued(-len(self._rescued[0]))
                return self._rescued.popleft(), True
            size = self.sock.recv_into(_BUFFER, 0, socket.MSG_PEEK if self.peeks else 0)
            self._peeked = size if self.peeks else 0
            return _BUFFER[:size], False
        except BlockingIOError:
            return None, False
        except ConnectionError:
            return b"", False
        finally:
            self._reading = False

    def _release(self) -> None:
        """Lets go of the copies that the next daemon would have needed, of bytes that have now been passed on."""
        self._reading = True
        try:
            if self._peeked:
                self.sock.recv_into(_BUFFER, self._peeked)
            elif not self._rescued:
                self.keep_unread(b"")
                self._keeping = False
        finally:
            self._peeked = 0
            self._reading = False

    def _count_rescued(self, size: int) -> None:
        self._rescued_bytes += size
        RuntimeSocket._rescued_bytes_in_all += (
            size  # CPython runs no signal's handler inside a sum of integers
        )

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
