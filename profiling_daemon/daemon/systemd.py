"""The two things that systemd asks of a service: notifications, and taking the sockets that it opened."""

import asyncio
import contextlib
import os
import socket

_FIRST_PASSED_FD = 3


class Notifier:
    """Keeps its socket, so that the watchdog is fed even when descriptors have run out."""

    def __init__(self) -> None:
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._name = "\0" + name[1:] if name.startswith("@") else name
        self._sock = (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            if name
            else None
        )

    def send(self, message: str) -> None:
        if self._sock:
            with contextlib.suppress(OSError):
                self._sock.sendto(message.encode(), self._name)

    def feed_watchdog(self) -> None:
        """From the event loop, so that a stuck loop is noticed."""
        if period_us := int(os.environ.get("WATCHDOG_USEC", 0)):
            self.send("WATCHDOG=1")
            asyncio.get_running_loop().call_later(period_us / 3e6, self.feed_watchdog)


def passed_sockets() -> list[tuple[socket.socket, str]]:
    """Each with its `FileDescriptorName=`."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    names = dict(enumerate(os.environ.get("LISTEN_FDNAMES", "").split(":")))
    count = int(os.environ.get("LISTEN_FDS", 0))
    return [
        (socket.socket(fileno=_FIRST_PASSED_FD + index), names.get(index, ""))
        for index in range(count)
    ]
