"""Sockets that notice when the program has taken their descriptors away.

They are built on `_socket`, which gevent and eventlet leave alone.
"""

import _socket
import socket
from typing import Any

from profiling_daemon.address import Address

_SO_COOKIE = 57  # a number that no other socket has


class OwnSocket(_socket.socket):
    """A program that turns into a daemon closes every descriptor, and then reuses the numbers.

    From then on this socket acts as a closed one, so that it never reads, writes or closes a file of the program's.
    """

    def __init__(self, sock: _socket.socket) -> None:
        super().__init__(fileno=sock.detach())
        self.setblocking(False)
        self._cookie = self._identify()

    @property
    def lost(self) -> bool:
        if self._identify() != self._cookie:
            self.detach()
        return self.fileno() < 0

    def send(self, *arguments: Any) -> int:
        self._check()
        return super().send(*arguments)

    def recv(self, *arguments: Any) -> bytes:
        self._check()
        return super().recv(*arguments)

    def close(self) -> None:
        if not self.lost:
            super().close()

    def _check(self) -> None:
        if self.lost:
            raise ConnectionAbortedError

    def _identify(self) -> bytes | int | None:
        """Unlike `fstat`, this keeps the interpreter's lock, which a busy program would be slow to give back."""
        try:
            return self.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8)
        except OSError as error:
            return error.errno


def own_pair() -> tuple[OwnSocket, OwnSocket]:
    one, other = _socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    return OwnSocket(one), OwnSocket(other)


def dial(address: Address, timeout: float) -> OwnSocket:
    if address.scheme == "tcp":
        return _dial_tcp(address, timeout)
    sock = OwnSocket(_socket.socket(socket.AF_UNIX))
    try:
        sock.connect(address.unix_name)
    except OSError:
        sock.close()
        raise
    return sock


def _dial_tcp(address: Address, timeout: float) -> OwnSocket:
    for family, kind, _, _, target in _socket.getaddrinfo(
        address.location, address.port, 0, socket.SOCK_STREAM
    ):
        sock = _socket.socket(family, kind)
        sock.settimeout(timeout)
        if sock.connect_ex(target) == 0:
            return OwnSocket(sock)
        sock.close()
    raise ConnectionRefusedError
