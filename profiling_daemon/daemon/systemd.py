"""Sends systemd its notifications, and takes the sockets that it has opened for us."""

import asyncio
import contextlib
import os
import socket
from typing import NamedTuple

_FIRST_PASSED_FD = 3
_FEEDS_PER_WATCHDOG_PERIOD = 3


class Notifier:
    """Tells systemd how the daemon is doing. It does nothing if systemd did not start us."""

    def __init__(self) -> None:
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._name = "\0" + name[1:] if name.startswith("@") else name
        # The socket is kept, so that the watchdog is fed even when descriptors have run out.
        self._sock: socket.socket | None = None
        if name:
            self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def send(self, message: str) -> None:
        if self._sock:
            with contextlib.suppress(OSError):
                self._sock.sendto(message.encode(), self._name)

    def feed_watchdog(self) -> None:
        """Feeds the watchdog now, and then from the event loop, so that a stuck loop is noticed."""
        period_seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
        if period_seconds:
            self.send("WATCHDOG=1")
            delay = period_seconds / _FEEDS_PER_WATCHDOG_PERIOD
            asyncio.get_running_loop().call_later(delay, self.feed_watchdog)


class PassedSocket(NamedTuple):
    sock: socket.socket
    name: str  # its `FileDescriptorName=`


def passed_sockets() -> list[PassedSocket]:
    """Returns the listening sockets that systemd has passed to this process."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    names = dict(enumerate(os.environ.get("LISTEN_FDNAMES", "").split(":")))
    count = int(os.environ.get("LISTEN_FDS", 0))
    return [
        PassedSocket(socket.socket(fileno=_FIRST_PASSED_FD + index), names.get(index, ""))
        for index in range(count)
    ]
