"""Opens the sockets that clients connect to, and accepts their connections."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from profiling_daemon.address import Address, user_address
from profiling_daemon.daemon import systemd
from profiling_daemon.daemon.clients.connection import ClientConnection, Shared
from profiling_daemon.daemon.clients.surroundings import ClientSurroundings
from profiling_daemon.daemon.config import Config
from profiling_daemon.daemon.logs import log
from profiling_daemon.daemon.peer import credentials
from profiling_daemon.errors import ProfilingError
from profiling_daemon.tcp import keep_alive
from profiling_daemon.tls import server_context

_RETRY_SECONDS = 0.2
_SEND_BUFFER_SIZE = 1 << 20  # so that a batch of timeline fits one write

# Listens on a Unix socket, given its name and its file's mode.
ListenUnix = Callable[[str, int], socket.socket]


@dataclass(frozen=True, slots=True)
class Listener:
    sock: socket.socket
    address: Address
    tls: ssl.SSLContext | None
    file: Path | None = None  # ours to remove

    def close(self) -> None:
        if self.file:
            self.file.unlink(missing_ok=True)
        self.sock.close()


def check_addresses(config: Config) -> None:
    """Raises `ProfilingError` for what can be seen to be wrong before anything is bound."""
    for address in config.runtime_sockets:
        if address.scheme != "unix":
            raise ProfilingError(
                f"runtimes connect over Unix sockets only, so {address} cannot be a runtime socket"
            )
        if address in config.listen:
            raise ProfilingError(f"{address} cannot be for both runtimes and clients")
    for address in config.listen:
        if address.scheme == "tcp":
            _family, host = _resolve(address)
            _require_loopback(address, host)
        elif address.scheme == "tls":
            server_context(config.tls)


def open_listeners(
    config: Config, stack: contextlib.ExitStack, listen_unix: ListenUnix
) -> list[Listener]:
    """Takes the sockets that systemd passed, and binds those that the settings name."""
    listeners = [_take_over(passed, config) for passed in systemd.passed_sockets()]
    addresses = list(config.listen)
    if not addresses and not listeners:
        addresses.append(user_address())
    for address in addresses:
        try:
            listener = _bind(address, config, listen_unix)
        except OSError as error:
            raise ProfilingError(_explain_failure(address, error)) from None
        stack.callback(listener.close)
        listeners.append(listener)
    return listeners


def _take_over(passed: systemd.PassedSocket, config: Config) -> Listener:
    bound = passed.sock.getsockname()
    if passed.sock.family == socket.AF_UNIX:
        address = Address("unix", os.fsdecode(bound).replace("\0", "@"))
    else:
        host, port, *_ = bound
        address = Address("tls" if passed.name == "tls" else "tcp", host, port)
    if address.scheme == "tcp":
        _require_loopback(address, address.location)
    return Listener(passed.sock, address, _tls_for(address, config))


def _tls_for(address: Address, config: Config) -> ssl.SSLContext | None:
    return server_context(config.tls) if address.scheme == "tls" else None


def _explain_failure(address: Address, error: OSError) -> str:
    message = f"cannot listen for clients on {address}: {os.strerror(error.errno or 0)}"
    if error.errno != errno.EADDRINUSE:
        return message
    if address.path and not address.path.is_socket():
        return f"{message}. That file is no socket; move it, or choose another with --listen"
    return f"{message}. Stop its owner, or choose another with --listen"


def _bind(address: Address, config: Config, listen_unix: ListenUnix) -> Listener:
    if address.scheme == "unix":
        if address == user_address() and address.path:
            address.path.parent.mkdir(mode=0o700, exist_ok=True)
            if address.path.parent.lstat().st_uid != os.geteuid():
                raise ProfilingError(
                    f"{address.path.parent} belongs to another user. Choose a socket with --listen"
                )
        return Listener(listen_unix(address.unix_name, 0o600), address, None, address.path)
    family, host = _resolve(address)
    sock = socket.create_server((host, address.port), family=family)
    _host, port, *_ = sock.getsockname()  # the kernel chooses the port if the address has 0
    bound = Address(address.scheme, address.location, port)
    return Listener(sock, bound, _tls_for(address, config))


def _resolve(address: Address) -> tuple[int, str]:
    """Returns the address family and the numeric host. IPv4 is preferred."""
    try:
        choices = socket.getaddrinfo(address.location, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ProfilingError(f"cannot listen for clients on {address}: {error}") from None
    family, *_, (host, *_) = min(choices)
    return family, str(host)


def _require_loopback(address: Address, host: str) -> None:
    if not ipaddress.ip_address(host).is_loopback:
        raise ProfilingError(
            f"{address} would let anyone on the network in, so plain TCP is for loopback only. "
            "Forward the Unix socket with `ssh -L`, "
            "or make certificates with `profiling-daemon certs` and listen on "
            f"{Address('tls', address.location, address.port)} with --tls"
        )


async def accept_clients(
    listener: Listener, shared: Shared, surroundings: ClientSurroundings
) -> None:
    """Makes a `ClientConnection` of everyone who connects, until it is cancelled."""
    loop = asyncio.get_running_loop()
    handshakes: dict[asyncio.Task[None], None] = {}
    listener.sock.setblocking(False)
    while True:
        try:
            sock, peer = await loop.sock_accept(listener.sock)
        except OSError as error:
            log.warning("cannot accept a client", cause=error.strerror)
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        # Silent strangers must not keep real clients out.
        if len(handshakes) >= 2 * shared.limits.clients:
            oldest = next(iter(handshakes))
            del handshakes[oldest]
            oldest.cancel()
        task = loop.create_task(_welcome(shared, surroundings, listener, sock, peer))
        handshakes[task] = None
        task.add_done_callback(lambda done: handshakes.pop(done, None))
        await asyncio.sleep(0)


async def _welcome(
    shared: Shared,
    surroundings: ClientSurroundings,
    listener: Listener,
    sock: socket.socket,
    peer: tuple[str, int],
) -> None:
    pid = 0
    uid = None
    if sock.family == socket.AF_UNIX:
        pid, uid = credentials(sock)
        name = f"pid {pid}, uid {uid}"
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_SIZE)
    else:
        name = str(Address(listener.address.scheme, *peer[:2]))
        keep_alive(sock)
    try:
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: ClientConnection(shared, surroundings, name, pid, uid),
            sock,
            ssl=listener.tls,
            ssl_handshake_timeout=shared.limits.handshake_time if listener.tls else None,
        )
    except OSError as error:
        log.warning(
            "refused a client", client=name, cause=str(error) or "it hung up during the handshake"
        )
    else:
        shared.on_change()
