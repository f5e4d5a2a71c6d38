"""Reads a runtime as seldom as is safe, and writes to it only in whole commands.

The problem. A busy runtime writes 100,000 small packets a second, and Arm NN drops what does not
fit its socket. Waking for each packet would slow the program, and reading late loses data. Also,
names are sent only once, so bytes that may hold some must survive if the daemon is killed.

The plan. Bytes go through up to three stages, and always keep their order:

    socket --> rescued --> gathered --> `on_data`

- *Pacing*. While a timeline flows, a timer makes the next read, when `pace.py` says.
- *Gathering*. After a pause the CPU's caches are cold, so most reads only put their bytes aside.
  They are passed on together, unless they are urgent.
- *Rescuing*. While the loop is busy, the lookout's signal handler moves bytes into memory (see
  `lookout.py`). Urgent ones are copied to the journal first.
- *Peeking*. While names are expected, bytes stay in the socket until `on_data` has saved them.
"""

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

# A runtime whose packets are slow to decode gets a fifth of the daemon's time at most.
_SLOW_READ_SECONDS = 0.05
_REST_PER_SECOND_OF_WORK = 4

# Gathered bytes are passed on when there are this many, or after this long.
_GATHERED_BYTES = 192 << 10
_GATHERED_SECONDS = 0.05

_SHORTEST_SLEEP_SECONDS = 0.00005

# What may wait in memory for a long job to end. Past it, bytes stay in the socket.
_RESCUED_BYTES = 8 << 20  # over a second of 5,000 inferences a second
_RESCUED_BYTES_IN_ALL = 32 << 20
# How much of that is passed on in one turn. A client's socket takes no more before the next.
_CATCH_UP_BYTES = 128 << 10

READ_SIZE = 1 << 19  # a read that returns less has emptied the socket
_BUFFER = mmap.mmap(-1, READ_SIZE, mmap.MAP_PRIVATE)
# A rescue may interrupt another socket's read, so it has a buffer of its own.
_RESCUE_BUFFER = mmap.mmap(-1, READ_SIZE, mmap.MAP_PRIVATE)


def would_fill(packets: int, size: int) -> bool:
    """Whether this many packets of this size fill a socket, or nearly.

    What a packet weighs varies by kernel, so this tries it.
    """
    try:
        sender, receiver = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with sender, receiver:
            for _ in range(packets + _OTHER_PACKETS):
                sender.send(bytes(size))
    except OSError:
        return True
    return False


class RuntimeSocket:
    """One runtime's socket.

    `on_data` is given its bytes, and returns how many timeline packets they held. Only a stream of
    those is paced and gathered. `on_end` is called when the runtime has hung up.

    The lookout's signal handler calls `is_urgent` and `keep_unread`, so they must change nothing
    that another job uses.
    """

    _rescued_bytes_in_all = 0

    def __init__(
        self, sock: socket.socket, on_data: Callable[[bytes], int], on_end: Callable[[], None]
    ) -> None:
        self.sock = sock
        self.peeks = True  # bytes stay in the socket until `on_data` is done with them
        self.resting_seconds = 0.0  # a fixed pause after each read
        # Whether bytes must be passed on without gathering.
        self.is_urgent: Callable[[bytes], bool] = lambda _: True
        # Saves urgent bytes for the next daemon before they are rescued, or returns False.
        # It is given no bytes once all have been passed on.
        self.keep_unread: Callable[[bytes], bool] = lambda _: False
        self._on_data = on_data
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()

        # When to read next.
        self._read_timer: asyncio.Handle | None = None
        self._wakes_on_data = False
        self._stopped = False
        self._resting = False  # the pause is meant to slow it down, so there is no rescue either
        self._pace = Pace()
        self._no_read_before = 0.0
        self._fill_per_byte = 0.0  # what the kernel counts for each byte; 0 while it is not paced

        self._gathered: list[bytes] = []
        self._gathered_bytes = 0
        self._passed_on_at = 0.0
        self._gathering_timer: asyncio.Handle | None = None

        self._rescued: deque[bytes] = deque()
        self._rescued_bytes = 0
        self._keeping_unread = False  # all that is rescued goes to `keep_unread` too
        self._peeked_bytes = 0  # that are being passed on, and are still in the socket
        self._reading = False  # a rescue now would disturb the order of bytes, or the fields above

        sock.setblocking(False)
        lookout.watch()  # taking a runtime back means reading its journal

    def start(self) -> None:
        lookout.add(self.sock.fileno(), self)
        self._read_after(0)

    def stop(self) -> None:
        """Reads no more, and drops what was rescued."""
        lookout.discard(self.sock.fileno())
        self._stopped = True
        self._read_after(None)
        if self._gathering_timer:
            self._gathering_timer.cancel()
        while self._rescued:
            self._take()

    def close(self) -> None:
        self.stop()
        self._loop.remove_writer(self.sock.fileno())
        self.sock.close()

    # Writing

    def send(self, commands: bytes, on_writable: Callable[[], None]) -> bool:
        """Writes all the commands, or else returns False and calls back when there is room.

        Arm NN aborts on half a command. Linux takes a write this small whole or not at all.
        """
        try:
            self.sock.send(commands, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            self._loop.add_writer(self.sock.fileno(), self._become_writable, on_writable)
            return False
        except OSError:  # it has gone, and reading will find that out
            pass
        return True

    def _become_writable(self, on_writable: Callable[[], None]) -> None:
        self._loop.remove_writer(self.sock.fileno())
        on_writable()

    # Reading

    def read(self) -> None:
        """Takes what is there, and passes everything on."""
        for _ in range(len(self._rescued) + 1):  # the last one takes what the socket holds now
            self._read_once()
        self._pass_on()

    def _read_once(self) -> None:
        if self._stopped:
            return
        # The loop's timers count milliseconds, so a shorter pause is slept out. Waking for every
        # packet instead would halve a busy program's speed.
        early = self._no_read_before - time.monotonic()
        if early > _SHORTEST_SLEEP_SECONDS and not self._rescued:
            time.sleep(early)
        self._resting = False
        data, was_rescued = self._take()
        if data:
            self._gather(data, was_rescued)
            return
        self._pass_on()
        self._pace.rest()
        if data is None:
            self._read_after(0)
        else:
            lookout.watch()
            self._on_end()

    def _take(self) -> tuple[bytes | None, bool]:
        """Returns the oldest unread bytes, and whether they were rescued.

        They are None if there are none yet, and empty if the runtime has hung up.
        """
        self._reading = True
        try:
            if self._rescued:
                self._count_rescued(-len(self._rescued[0]))
                return self._rescued.popleft(), True
            size = self.sock.recv_into(_BUFFER, 0, socket.MSG_PEEK if self.peeks else 0)
            self._peeked_bytes = size if self.peeks else 0
            return _BUFFER[:size], False
        except BlockingIOError:
            return None, False
        except ConnectionError:
            return b"", False
        finally:
            self._reading = False

    def _gather(self, data: bytes, was_rescued: bool) -> None:
        """Puts one read's bytes aside, passes all on if that is due, and plans the next read."""
        now = time.monotonic()
        self._gathered.append(data)
        self._gathered_bytes += len(data)
        if (
            self.peeks
            or self._keeping_unread
            or not self._fill_per_byte
            or self._gathered_bytes >= _GATHERED_BYTES
            or now - self._passed_on_at >= _GATHERED_SECONDS
            or self.is_urgent(data)
        ):
            self._pass_on()
        if self._peeked_bytes or (self._keeping_unread and not self._gathered):
            self._drop_copies()

        fill = len(data) * self._fill_per_byte
        if not fill:
            self._rest(work_seconds=time.monotonic() - now)
        elif was_rescued:
            self._pause(self._pace.after_rescue(fill), now)
        else:
            self._pause(self._pace.after(fill, now), now)

    def _pass_on(self) -> None:
        if not self._gathered:
            return
        lookout.watch()
        data = b"".join(self._gathered)
        self._gathered = []
        self._gathered_bytes = 0
        self._passed_on_at = time.monotonic()
        packets = self._on_data(data)
        if packets and not self.peeks:
            self._fill_per_byte = 1 + packets * _PACKET_OVERHEAD / len(data)
        else:
            self._fill_per_byte = 0

    def _drop_copies(self) -> None:
        """Lets go of bytes that were kept for the next daemon, now that they are passed on."""
        self._reading = True
        try:
            if self._peeked_bytes:
                self.sock.recv_into(_BUFFER, self._peeked_bytes)
            elif not self._rescued:
                self.keep_unread(b"")
                self._keeping_unread = False
        finally:
            self._peeked_bytes = 0
            self._reading = False

    # When to read next

    def _rest(self, work_seconds: float) -> None:
        """Plans the next read of a socket that is not paced."""
        if work_seconds > _SLOW_READ_SECONDS:
            seconds = _REST_PER_SECOND_OF_WORK * work_seconds
        else:
            seconds = self.resting_seconds
        self._resting = seconds > 0
        self._read_after(seconds)

    def _pause(self, seconds: float, now: float) -> None:
        """Plans the next read of a socket that is paced."""
        milliseconds = int(1000 * seconds)
        if milliseconds:
            self._read_after(milliseconds / 1000)
            return
        # So little time is in hand that a late wake-up needs half of it.
        self._no_read_before = now + seconds / 2
        if self._gathered and not self._gathering_timer:  # no byte may ever wake us again
            self._gathering_timer = self._loop.call_later(_GATHERED_SECONDS, self._end_gathering)
        self._read_after(0)

    def _end_gathering(self) -> None:
        self._gathering_timer = None
        self._pass_on()

    def _read_after(self, seconds: float | None) -> None:
        """Sets what wakes us: a timer, or the next byte if `seconds` is 0, or nothing if None."""
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = self._loop.call_later(seconds, self._read_once) if seconds else None
        wakes_on_data = seconds == 0
        if wakes_on_data and not self._wakes_on_data:
            self._loop.add_reader(self.sock.fileno(), self._read_once)
        elif self._wakes_on_data and not wakes_on_data:
            self._loop.remove_reader(self.sock.fileno())
        self._wakes_on_data = wakes_on_data

    # For the lookout

    def rescue(self) -> bool:
        """Moves the socket's bytes into memory, and says whether there were any.

        This runs in the middle of any other code.
        """
        memory_is_full = (
            self._rescued_bytes >= _RESCUED_BYTES
            or RuntimeSocket._rescued_bytes_in_all >= _RESCUED_BYTES_IN_ALL
        )
        if self._reading or self._resting or memory_is_full:
            return False
        try:
            size = self.sock.recv_into(_RESCUE_BUFFER, 0, socket.MSG_PEEK)
            if size <= self._peeked_bytes:
                return False
            data = _RESCUE_BUFFER[:size]
            if self._keeping_unread or self.peeks or self.is_urgent(data):
                if not self.keep_unread(data):
                    return False
                self._keeping_unread = True
            self.sock.recv_into(_RESCUE_BUFFER, size)
        except OSError:  # the loop's own read will find out why
            return False
        self._rescued.append(data[self._peeked_bytes :])
        self._count_rescued(size - self._peeked_bytes)
        self._peeked_bytes = 0
        return True

    def catch_up(self) -> bool:
        """Passes on some of what was rescued, read by read, and says whether that was all."""
        passed_bytes = 0
        for data in list(self._rescued):
            if self._resting or self._stopped or passed_bytes >= _CATCH_UP_BYTES:
                break
            passed_bytes += len(data)
            self._read_once()
        if self._rescued and not self._resting:
            lookout.watch()  # which calls again after the next turn
        return not self._rescued

    def _count_rescued(self, size: int) -> None:
        # These are safe, because CPython runs no signal's handler inside a sum of integers.
        self._rescued_bytes += size
        RuntimeSocket._rescued_bytes_in_all += size
