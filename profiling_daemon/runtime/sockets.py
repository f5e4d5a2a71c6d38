"""Sockets that are safe to use inside someone else's program.

- A program that turns into a daemon closes every descriptor, and then reuses the numbers. So each
  socket checks that its descriptor is still its own, and never touches a file of the program's.
- gevent and eventlet replace `socket.socket`. These are built on `_socket`, which they leave alone.
- They never block, and never raise SIGPIPE.
"""

import _socket
import contextlib
import ctypes
import os
import socket
import struct

from profiling_daemon.address import Address

_SO_COOKIE = 57  # a number that no other socket has
_COOKIE_SIZE = 8
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid

# Unlike the `socket` module, a `PyDLL` keeps the interpreter's lock during a call.
_c_send = ctypes.PyDLL(None, use_errno=True).send
_c_send.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int)
_c_send.restype = ctypes.c_ssize_t
_SEND_FLAGS = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


class OwnSocket:
    """Takes over a socket. It acts as a closed one once the program has taken its descriptor."""

    def __init__(self, sock: _socket.socket) -> None:
        self._sock = _socket.socket(fileno=sock.detach())
        self._sock.setblocking(False)
        self._cookie = self._read_cookie()

    @property
    def lost(self) -> bool:
        """Whether it is closed, by us or by the program."""
        if self._read_cookie() != self._cookie:
            self._sock.detach()
        return self.fileno() < 0

    def fileno(self) -> int:
        return self._sock.fileno()

    def peer_uid(self) -> int:
        """The user who listens at the other end of a Unix socket."""
        option = self._checked().getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        _pid, uid, _gid = _CREDENTIALS.unpack(option)
        return int(uid)

    def send(self, data: bytes) -> int:
        return self._checked().send(data, _SEND_FLAGS)

    def send_keeping_lock(self, data: bytes) -> int:
        """Like `send`, but lets no other Python thread run meanwhile."""
        sent: int = _c_send(self._checked().fileno(), data, len(data), _SEND_FLAGS)
        if sent < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return sent

    def recv(self, size: int) -> bytes:
        return self._checked().recv(size)

    def enlarge_send_buffer(self) -> None:
        """Asks for more room than usual. The kernel gives as much as its limit allows."""
        self._checked().setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 << 20)

    def close(self) -> None:
        if not self.lost:
            self._sock.close()

    def _checked(self) -> _socket.socket:
        if self.lost:
            raise ConnectionAbortedError
        return self._sock

    def _read_cookie(self) -> bytes | int | None:
        """Identifies the descriptor's socket. Unlike `fstat`, it keeps the interpreter's lock."""
        try:
            return self._sock.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, _COOKIE_SIZE)
        except OSError as error:
            return error.errno


class Wakeup:
    """Lets any thread end another's `poll`."""

    def __init__(self) -> None:
        reader, writer = _socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._reader = OwnSocket(reader)
        self._writer = OwnSocket(writer)

    @property
    def lost(self) -> bool:
        return self._reader.lost or self._writer.lost

    def fileno(self) -> int:
        """The descriptor to poll. It is readable from `set` until `clear`."""
        return self._reader.fileno()

    def set(self) -> None:
        with contextlib.suppress(OSError):  # it is set already, or closed
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            while self._reader.recv(1):
                pass

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def dial(address: Address, tcp_timeout: float) -> OwnSocket:
    """Connects, or raises `OSError`. It never waits for a Unix address."""
    if address.scheme == "tcp":
        return _dial_tcp(address, tcp_timeout)
    sock = _socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        sock.connect(address.unix_name)
        return OwnSocket(sock)
    finally:
        sock.close()  # which does nothing once it has been taken over


def _dial_tcp(address: Address, timeout: float) -> OwnSocket:
    candidates = _socket.getaddrinfo(address.location, address.port, 0, socket.SOCK_STREAM)
    for family, kind, _protocol, _name, target in candidates:
        sock = _socket.socket(family, kind)
        sock.settimeout(timeout)
        if sock.connect_ex(target) == 0:
            return OwnSocket(sock)
        sock.close()
    raise ConnectionRefusedError
